"""Spend spare bytes on repeated channels, where the probes of a search have measured that rounding hurts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ai_quant.litert.ops.table import OPS
from ai_quant.recipes.repeats import Repeats
from ai_quant.recipes.rules import Recipe
from ai_quant.search.candidates import Candidate
from ai_quant.search.effort import without_reconstruction
from ai_quant.search.goals import is_within
from ai_quant.search.loop import Trial
from ai_quant.search.problem import BYTES, NOISE, RAM, Assignment, Costs, Problem
from ai_quant.search.space import SearchSpace

_ATTEMPTS = 4  # builds that may pass a limit
_FIRST_SHARE = 0.97  # of the spare bytes, as their estimate is not exact
_LEAST_SHARE = 0.03  # of the file


def can_repeat(steps: tuple[str, ...]) -> bool:
    """Tell whether these steps of recovery make copies of channels, and fit the weights that read them."""
    return bool(without_reconstruction(steps)) and "rounding" in steps


def with_repeats(recipe: Recipe, repeats: Repeats | None) -> Recipe:
    return replace(recipe, settings=replace(recipe.settings, repeats=repeats))


def try_repeats(
    space: SearchSpace,
    problem: Problem,
    trial: Trial[Candidate],
    limits: Costs,
    try_out: Callable[[Repeats], Trial[Candidate]],
) -> Trial[Candidate]:
    """Spend what the limits leave of a trial on copies of its sensitive int8 channels, or else return it."""
    size = trial.made.bytes
    spare = min(float(limits.get(BYTES, np.inf)), 2 * size) - size
    noises = _rounding_noises(space, problem, trial.assignment)
    if not noises or problem.is_int8[list(trial.assignment)].mean() <= 0.5:
        return trial
    ram = float(limits[RAM]) - (trial.made.footprint.ram_bytes or 0) if RAM in limits else None
    share = _FIRST_SHARE
    for _ in range(_ATTEMPTS):
        if share * spare < _LEAST_SHARE * size or space.job.deadline.has_passed:
            break
        tried = try_out(Repeats(int(share * spare), ram and int(share * ram / 2), noises))
        if is_within(tried, limits):
            return tried
        grown = tried.made.bytes - size
        share *= _FIRST_SHARE * spare / grown if grown > spare else 0.5
    return trial


def _rounding_noises(space: SearchSpace, problem: Problem, assignment: Assignment) -> dict[str, float]:
    """Return, by the name of each int8 op, its result's share of the noise that rounding activations adds.

    The weights' noise does not count, as the fit removes most of it.
    """
    original = space.job.original
    names = {op.id: original.label_of(op) for op in original.ops()}
    rounded = [own for own in problem.conversions if space.precisions[assignment[own.groups[0]]].is_int8]
    columns = problem.columns(NOISE)
    totals = sum(own.if_any[columns] for own in rounded) + 1e-12
    noises: dict[str, float] = {}
    for conversion in rounded:
        ops = [op for op in space.groups[conversion.groups[0]].ops if op.kind in OPS and not OPS[op.kind].keeps_values]
        share = np.mean(conversion.if_any[columns] / totals)
        noises |= {names[op.origin]: float(f"{share / len(ops):.2g}") for op in ops if share and op.origin in names}
    return noises
