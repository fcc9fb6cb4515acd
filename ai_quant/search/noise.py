"""Put the noise of each choice into a problem: measured where the ops run apart, and otherwise guessed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from absl import logging

from ai_quant.errors import InterpreterError
from ai_quant.evaluation.metrics import Output
from ai_quant.model.calls import Sample
from ai_quant.recipes.config import Mode
from ai_quant.recipes.precisions import DYNAMIC_8, Precision
from ai_quant.runtime.isolation import run_isolated
from ai_quant.search import sensitivity
from ai_quant.search.op_groups import has_weights, results_of
from ai_quant.search.problem import NOISE, ConversionCost, Problem
from ai_quant.search.sensitivity import Probe
from ai_quant.search.space import Space
from ai_quant.targets import latency

Change = tuple[int, Precision | None]  # of a unit: its weights get a precision, or else its activations are rounded

_STEP_SECONDS = 40e-6  # to call one unit from Python
_LEAST_PROBED, _MOST_PROBED, _PROBING_BYTES = 3, 24, 512 << 20  # samples, and all their activations
_GUESSED_NOISE = 1e-4  # from rounding one tensor to 8 bits


def with_noise(
    space: Space, problem: Problem, outputs: Sequence[Output], samples: Sequence[Sample], seconds: float
) -> Problem:
    """With the noise of what it allows, measured on as many of `samples` as take about that long."""
    shares = {
        (unit, index): _sources(space, problem, unit, index) for unit, index in np.argwhere(problem.is_allowed).tolist()
    }
    around = [space.units_at(index, *results_of(space.graph, unit)) for index, unit in enumerate(space.units)]
    rounded = [index for index, units in enumerate(around) if problem.is_allowed[list(units)][:, problem.is_int8].any()]
    changes = list(dict.fromkeys([*((index, None) for index in rounded), *itertools.chain(*shares.values())]))
    found = dict(zip(changes, _noises(space, changes, outputs, samples, seconds), strict=True))
    costs = np.pad(problem.costs, ((0, 0), (0, 0), (0, len(outputs))))
    for (unit, index), sources in shares.items():
        costs[unit, index, NOISE] = sum(share * found[change] for change, share in sources.items())
    junctions = [
        ConversionCost(j.units, *np.pad([j.if_any, j.if_mixed], ((0, 0), (0, len(outputs))))) for j in problem.junctions
    ]
    for index in rounded:
        # No probe rounds the tensors of a subgraph that the unit calls.
        rounding = np.pad(found[index, None] + _GUESSED_NOISE * len(space.units[index].inner), (NOISE.start, 0))
        junctions.append(ConversionCost(around[index], rounding, 0 * rounding))
    return replace(problem, costs=costs, junctions=_merged(junctions))


def _sources(space: Space, problem: Problem, unit: int, index: int) -> dict[Change, float]:
    """The changes whose noises add up to that of a unit's weights in a precision, each with its share."""
    own = space.units[unit]
    if not any(map(has_weights, own.members)) or space.stored_as(own) is space.precisions[index]:
        return {}
    may_be_dynamic = problem.is_allowed[unit, space.marks(DYNAMIC_8)].any()
    like = space.precisions[index].noise_like or {space.precisions[index]: 1}
    return {(unit, source): share for source, share in like.items() if source is not DYNAMIC_8 or may_be_dynamic}


def _noises(
    space: Space, changes: Sequence[Change], outputs: Sequence[Output], samples: Sequence[Sample], seconds: float
) -> np.ndarray:
    guesses = np.repeat([_guess(space, *change) for change in changes], len(outputs)).reshape(-1, len(outputs))
    if not (changes and samples):
        return guesses
    probes = [Probe(unit, space.lowered(precision) if precision else None) for unit, precision in changes]
    chosen = _spread(space, samples, seconds / _probing_seconds(space, probes))
    logging.debug("probing %d changes on %d samples", len(probes), len(chosen))

    def work(stream: Iterator[Sample]) -> np.ndarray:
        # A stream that is not used up keeps its time limit, which ends a loop that noise has made endless.
        taken = list(itertools.islice(stream, len(chosen)))
        return sensitivity.measure(space.reference.plan, space.units, probes, outputs, taken)

    try:
        noises = run_isolated(space.job.original, work, chosen)
    except InterpreterError as cause:
        logging.debug("the ops do not run apart: %s", cause)
        return guesses
    return np.where(np.isnan(noises), guesses, noises)


def _guess(space: Space, index: int, precision: Precision | None) -> float:
    unit = space.units[index]
    if precision is None:
        return _GUESSED_NOISE * sum(space.reference.plan.ops[op.id].mode is Mode.STATIC for op in unit.ops)
    return _GUESSED_NOISE / 2 * sum(map(has_weights, unit.members)) * 4.0 ** (8 - precision.config.weights.num_bits)


def _probing_seconds(space: Space, probes: Sequence[Probe]) -> float:
    """For one sample. Copying between units about doubles their time."""
    own = [_STEP_SECONDS + 2 * sum(latency.op_seconds(space.graph, op) for op in unit.members) for unit in space.units]
    onwards = np.cumsum(own[::-1])[::-1]
    return float(sum(onwards[probe.unit] for probe in probes))


def _spread(space: Space, samples: Sequence[Sample], affordable: float) -> list[Sample]:
    """Evenly spaced samples of each signature."""
    activations = 4 * sum(tensor.size for tensor in space.graph.tensors.values() if not tensor.is_constant)
    count = max(int(min(affordable, _MOST_PROBED, _PROBING_BYTES / max(activations, 1))), _LEAST_PROBED)
    chosen = []
    for key in dict.fromkeys(key for key, _ in samples):
        own = [sample for sample in samples if sample[0] == key]
        chosen += [own[place * len(own) // count] for place in range(count)] if len(own) > count else own
    return chosen


def _merged(junctions: Sequence[ConversionCost]) -> list[ConversionCost]:
    by_units: dict[tuple[int, ...], ConversionCost] = {}
    for new in junctions:
        old = by_units.get(new.units)
        by_units[new.units] = (
            ConversionCost(new.units, old.if_any + new.if_any, old.if_mixed + new.if_mixed) if old else new
        )
    return list(by_units.values())
