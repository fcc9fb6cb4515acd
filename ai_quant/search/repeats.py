"""Tell the step that repeats channels where rounding hurts, as the probes of a search have measured it."""

from collections import Counter

import numpy as np

from ai_quant.litert.ops.table import OPS
from ai_quant.search.problem import NOISE, Assignment, Problem
from ai_quant.search.space import SearchSpace


def rounding_noises(space: SearchSpace, problem: Problem, assignment: Assignment) -> dict[str, float]:
    """Return, by the name of each int8 op, the share of the outputs' noise that rounding its result adds."""
    original = space.job.original
    names = {op.id: original.label_of(op) for op in original.ops()}
    totals = np.maximum(problem.total(assignment, NOISE), 1e-12)
    noises: Counter[str] = Counter()
    for conversion in problem.conversions:
        maker = conversion.groups[0]
        ops = [op for op in space.groups[maker].ops if op.kind in OPS and not OPS[op.kind].keeps_values]
        share = float(np.mean(conversion.if_any[problem.columns(NOISE)] / totals))
        if space.precisions[assignment[maker]].is_int8:
            noises.update({names[op.origin]: share / len(ops) for op in ops if op.origin in names})
    return {name: float(f"{share:.2g}") for name, share in noises.items() if share}
