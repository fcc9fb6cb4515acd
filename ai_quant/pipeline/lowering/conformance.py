"""Check that the target takes each op of a lowered graph."""

from collections.abc import Iterator

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.ops.table import CONVERSIONS
from ai_quant.litert.targets.placement import Kernels
from ai_quant.litert.targets.target import Target
from ai_quant.pipeline.lowering.workarounds import work_around
from ai_quant.pipeline.params.plan import Plan


def violations(plan: Plan, lowered: Graph, target: Target) -> Iterator[tuple[Op, str]]:
    """Yield each op that the target cannot take, with the reason. An op that may fall to the CPU is not among them."""
    if target.is_open:
        return
    lowered = work_around(lowered, target)  # a search asks before that step
    refusals = Kernels(lowered).refusals(target.refusals)
    for op in lowered.ops(virtual=True):
        why = None
        if target.integer_only and any(lowered.tensors[i].dtype.startswith("float") for i in op.operands):
            why = _why_float(plan, op, target)
        elif op in refusals and refusals[op].effect.is_fatal:
            why = target.reason(refusals[op])
        if why:
            yield op, why


def _why_float(plan: Plan, op: Op, target: Target) -> str | None:
    """Explain a float op on an integer target. Return None for an added op, as the op that it serves is named."""
    if op.is_boundary:
        return "it is float, so pass --io int8"
    planned = plan.ops.get(op.id)
    if planned is None or (op.kind in CONVERSIONS and planned.op.kind != op.kind):
        return None
    reason = planned.reasons[0] if planned.reasons else "its rule is not static"
    return target.why_not(Kernel(op.title)) or f"it computes in float: {reason}"
