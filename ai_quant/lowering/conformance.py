"""Check that the target takes each op of a lowered graph."""

from collections.abc import Iterator

from ai_quant.model.graph import Graph, Op
from ai_quant.params.plan import Plan
from ai_quant.targets.kernel import Kernel
from ai_quant.targets.target import Target


def violations(plan: Plan, lowered: Graph, target: Target) -> Iterator[tuple[Op, str]]:
    """Yield each op that the target cannot take, with the reason."""
    if target.is_open:
        return
    for op in lowered.ops(virtual=True):
        if target.integer_only and any(lowered.tensors[i].dtype.startswith("float") for i in op.operands):
            why = _why_float(plan, op, target)
        elif op.is_boundary:
            continue
        else:
            why = target.why_not(Kernel.of(lowered, op))
        if why:
            yield op, why


def _why_float(plan: Plan, op: Op, target: Target) -> str | None:
    """Explain a float op on an integer target. Return None for an added op, as the op that it serves is named."""
    if op.is_boundary:
        return "it is float, so pass --io int8"
    planned = plan.ops.get(op.id)
    if planned is None or (op.kind in ("QUANTIZE", "DEQUANTIZE") and planned.op.kind != op.kind):
        return None
    reason = planned.reasons[0] if planned.reasons else "its rule is not static"
    return target.why_not(Kernel(op.title)) or f"it computes in float: {reason}"
