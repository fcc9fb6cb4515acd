"""Correct the estimates of time by this machine's clock, since its kernels may be unlike the cost model's."""

from dataclasses import replace

import numpy as np
from absl import logging

from ai_quant.litert.targets import latency
from ai_quant.recipes.precisions import DYNAMIC_8, STATIC_8, WEIGHTS_8
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.footprint_meter import MOST_TIMED_RATIO
from ai_quant.search.problem import SECONDS, Problem
from ai_quant.search.space import SearchSpace

_FACTOR_LIMITS = (0.1, 30.0)
_STEPS_AN_OCTAVE = 4  # factors are rounded, so that the noise of a clock seldom changes a choice


def most_ram(original_bytes: int) -> float:
    """Return the RAM up to which a result counts as no hungrier than its original, given the error of estimates."""
    return 1.03 * original_bytes + (1 << 18)


def is_hungry(candidate: Candidate) -> bool:
    """Return whether a candidate holds more RAM than its original, as unpacked weights do."""
    footprint = candidate.footprint
    return (footprint.ram_bytes or 0) > most_ram(footprint.original_ram_bytes or 0)


def is_slow(candidate: Candidate, most_ratio: float = MOST_TIMED_RATIO) -> bool:
    """Return whether a candidate is timed over a share of float's time. One that computes on floats is not timed."""
    graph = candidate.built.graph
    if all(latency.kernel_of(graph, op) == latency.FLOAT for op in graph.ops()):
        return False
    return candidate.footprint.is_timed and (candidate.footprint.time_ratio or 0) > most_ratio


def timing_remarks(candidate: Candidate) -> tuple[str, ...]:
    if not candidate.footprint.is_timed:
        return ()
    return (f"timed on this CPU beside the original, it takes {candidate.footprint}",)


def retimed(space: SearchSpace, problem: Problem, candidates: Candidates) -> Problem:
    """Return the problem with the times of static and of dynamic ops scaled, to match a model full of each."""
    costs = problem.costs.copy()
    times = problem.columns(SECONDS)
    floats = np.array(problem.uniform(space.precisions.index(WEIGHTS_8)))
    float_seconds = problem.total(tuple(floats), SECONDS).sum() + latency.CALL_SECONDS
    for index in np.flatnonzero(space.marks(STATIC_8, DYNAMIC_8)).tolist():
        takers = problem.is_allowed[:, index]
        own_seconds = problem.costs[takers, index][:, times].sum()
        if own_seconds > 0:
            assignment = tuple(np.where(takers, index, floats).tolist())
            estimated = problem.total(assignment, SECONDS).sum() + latency.CALL_SECONDS
            measured = float_seconds * (candidates.get(space.recipe(assignment, ())).footprint.time_ratio or 1)
            factor = _rounded(1 + (measured - estimated) / own_seconds)
            logging.debug("%s takes %.2f times its estimate", space.precisions[index].name, factor)
            costs[:, index, times] *= factor
    return replace(problem, costs=costs)


def _rounded(factor: float) -> float:
    steps = np.rint(_STEPS_AN_OCTAVE * np.log2(np.clip(factor, *_FACTOR_LIMITS)))
    return float(2 ** (steps / _STEPS_AN_OCTAVE))
