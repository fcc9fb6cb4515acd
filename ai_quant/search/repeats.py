"""Tell the step that repeats channels where rounding hurts, as the probes of a search have measured it."""

import numpy as np

from ai_quant.litert.ops.table import OPS
from ai_quant.search.problem import NOISE, Assignment, Problem
from ai_quant.search.space import SearchSpace


def rounding_noises(space: SearchSpace, problem: Problem, assignment: Assignment) -> dict[str, float]:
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
