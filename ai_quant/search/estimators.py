"""Put the noise of each choice into a problem: measured where the ops run apart, and otherwise guessed."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from absl import logging

from ai_quant.data.subset import evenly
from ai_quant.errors import CrashError, InterpreterError
from ai_quant.evaluation.metrics import Output
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.runtime.isolation import run_isolated
from ai_quant.litert.targets import latency
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.params.plan import Plan
from ai_quant.recipes.config import Mode
from ai_quant.recipes.precisions import DYNAMIC_8, Precision
from ai_quant.search import sensitivity
from ai_quant.search.op_groups import OpGroup, has_any_weights, has_floats, results_of
from ai_quant.search.problem import NOISE, Problem
from ai_quant.search.sensitivity import Probe
from ai_quant.search.space import SearchSpace

Change = tuple[int, Precision | None]  # of a group: its weights get a precision, or else its activations are rounded

_STEP_SECONDS = 40e-6  # to call one group from Python
# More samples give steadier estimates, and each costs a partial run for every probe.
_LEAST_PROBED = 3
_STEADY_VALUES = 512  # of an output; one sample then shows its noise to a fraction of a decibel
_PROBING_BYTES = 512 << 20  # of all their activations
_GUESSED_NOISE = 1e-4  # from rounding one tensor to 8 bits


def with_noise(
    space: SearchSpace, problem: Problem, outputs: Sequence[Output], samples: Sequence[Sample], seconds: float
) -> Problem:
    """Return the problem with the noise of each allowed choice, probed on as many samples as `seconds` allow.

    The time is that of the cost model, never of a clock, so every machine probes the same samples.
    """
    shares = {
        (group, index): _sources(space, problem, group, index)
        for group, index in np.argwhere(problem.is_allowed).tolist()
    }
    around = [space.groups_at(index, *results_of(space.graph, group)) for index, group in enumerate(space.groups)]
    rounded = [
        index for index, groups in enumerate(around) if problem.is_allowed[list(groups)][:, problem.is_int8].any()
    ]
    changes = list(dict.fromkeys([*((index, None) for index in rounded), *itertools.chain(*shares.values())]))
    found = dict(zip(changes, _noises(space, changes, outputs, samples, seconds), strict=True))
    costs = np.zeros((*problem.is_allowed.shape, len(outputs)))
    for (group, index), sources in shares.items():
        costs[group, index] = sum(share * found[change] for change, share in sources.items())
    roundings: dict[tuple[int, ...], np.ndarray] = {}
    for index in rounded:
        # No probe rounds the tensors of a call that stays whole.
        unprobed = sum(has_floats(space.graph, op) for op in space.groups[index].inner)
        rounding = found[index, None] + _GUESSED_NOISE * unprobed
        roundings[around[index]] = roundings.get(around[index], 0) + rounding
    return problem.with_columns(NOISE, costs, roundings)


def _sources(space: SearchSpace, problem: Problem, group: int, index: int) -> dict[Change, float]:
    """Return the changes whose noises add up to that of a group's weights in a precision, with their shares."""
    own = space.groups[group]
    has_weights = any(has_any_weights(space.graph, op) for op in own.members)
    if not has_weights or space.stored_as(own) is space.precisions[index]:
        return {}
    may_be_dynamic = problem.is_allowed[group, space.marks(DYNAMIC_8)].any()
    like = space.precisions[index].noise_like or {space.precisions[index]: 1}
    return {(group, source): share for source, share in like.items() if source is not DYNAMIC_8 or may_be_dynamic}


def _noises(
    space: SearchSpace, changes: Sequence[Change], outputs: Sequence[Output], samples: Sequence[Sample], seconds: float
) -> np.ndarray:
    """Return the noise of each change at each output: probed where that works, and otherwise guessed."""
    guesses = np.repeat([_guess(space, *change) for change in changes], len(outputs)).reshape(-1, len(outputs))
    if not (changes and samples):
        return guesses
    probes = [Probe(group, space.lowered(precision) if precision else None) for group, precision in changes]
    affordable = min(seconds / _probing_seconds(space, probes), space.effort.probed_samples)
    noises = probe(space.job, space.reference.plan, space.groups, probes, outputs, samples, affordable)
    return np.where(np.isnan(noises), guesses, noises)


def probe(
    job: Job,
    plan: Plan,
    groups: Sequence[OpGroup],
    probes: Sequence[Probe],
    outputs: Sequence[Output],
    samples: Sequence[Sample],
    affordable: float,
) -> np.ndarray:
    """Return the noise of each probe at each output, on about so many samples of each signature, or else NaN."""
    activations = 4 * sum(tensor.size for tensor in plan.graph.tensors.values() if not tensor.is_constant)
    sizes = (plan.graph.tensors[i].size for own in plan.graph.entry_points for i in own.outputs.values())
    least = 1 if min(sizes, default=0) >= _STEADY_VALUES and not any(job.state.values()) else _LEAST_PROBED
    count = max(int(min(affordable, _PROBING_BYTES / max(activations, 1))), least)
    keys = dict.fromkeys(key for key, _ in samples)
    chosen = [sample for key in keys for sample in evenly([own for own in samples if own[0] == key], count)]
    logging.debug("probing %d changes on %d samples", len(probes), len(chosen))

    def work(stream: Iterator[Sample]) -> np.ndarray:
        # A stream that is not used up keeps its time limit, which ends a loop that noise has made endless.
        taken = list(itertools.islice(stream, len(chosen)))
        return sensitivity.measure(job, plan, groups, probes, outputs, taken)

    try:
        return run_isolated(job.original, work, chosen)
    except CrashError:
        raise
    except InterpreterError as cause:
        logging.debug("the ops do not run apart: %s", cause)
        return np.full((len(probes), len(outputs)), np.nan)


def _guess(space: SearchSpace, index: int, precision: Precision | None) -> float:
    group = space.groups[index]
    if precision is None:
        return _GUESSED_NOISE * sum(space.reference.plan.ops[op.id].mode is Mode.STATIC for op in group.ops)
    weighted = sum(has_any_weights(space.graph, op) for op in group.members)
    return _GUESSED_NOISE / 2 * weighted * 4.0 ** (8 - precision.config.weights.num_bits)


def _probing_seconds(space: SearchSpace, probes: Sequence[Probe]) -> float:
    """Estimate the time of all probes on one sample. Copying between groups about doubles their time."""
    own = [
        _STEP_SECONDS + 2 * sum(latency.op_seconds(space.graph, op) for op in group.members) for group in space.groups
    ]
    onwards = np.cumsum(own[::-1])[::-1]
    starts: dict[OpGroup, int] = {}  # a probe inside a loop runs all of the loop
    for index, group in enumerate(space.groups):
        starts.setdefault(group.host or group, index)
    probed = (space.groups[probe.group] for probe in probes)
    return float(sum(onwards[starts[group.host or group]] for group in probed))
