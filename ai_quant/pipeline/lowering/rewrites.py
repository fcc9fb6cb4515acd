"""Choose the integer ops that give way to those of `litert.ops.rewrites`."""

from collections import Counter
from dataclasses import replace

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.ops.rewrites import FOR_CORRECTNESS, FOR_SPEED, MAX_RESCALE, can_rewrite
from ai_quant.litert.ops.roles import Slot
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.recipes.settings import Settings

# Under "large", a kind of op is rewritten if a run puts this many values through ops of that kind.
LARGE_VALUES = 1 << 15


def mark_rewrites(plan: Plan, settings: Settings) -> Plan:
    """Choose the ops to rewrite: as the `rewrites` setting says, and those that the target lacks."""
    graph = plan.graph
    target = settings.target
    mode = settings.rewrites or target.rewrites
    builtin = [op for op in plan.ops.values() if op.plugin_result is None and op.kernel in ("int8", "int16")]
    slow = [op_plan for op_plan in builtin if _is_slow(graph, op_plan)]
    values: Counter[str] = Counter()
    for op_plan in slow:
        values[op_plan.op.kind] += graph.tensors[op_plan.op.inputs[0]].size
    reasons = {op: FOR_CORRECTNESS[op.op.kind].result for op in builtin if op.op.kind in FOR_CORRECTNESS}
    for op_plan in slow:
        kind = op_plan.op.kind
        if not target.accepts(Kernel(kind, types=("int8",))):
            reasons[op_plan] = f"{FOR_SPEED[kind].result}, as {target.name} has no int8 kernel for it"
        elif mode == "all" or (mode == "large" and values[kind] >= LARGE_VALUES):
            reasons[op_plan] = f"{FOR_SPEED[kind].result}, which XNNPACK accelerates"
    ops = dict(plan.ops)
    for op_plan, why in reasons.items():
        ops[op_plan.op.id] = replace(op_plan.because(f"written as {why}"), is_rewritten=True)
    return replace(plan, ops=ops)


def _is_slow(graph: Graph, plan: OpPlan) -> bool:
    """Tell whether the op has a slow int8 kernel, and a replacement that XNNPACK takes at these scales."""
    op = plan.op
    if plan.kernel != "int8" or not can_rewrite(graph, op):
        return False
    source, result = (plan.encodings[Slot(op.id, side, 0)].qparams for side in (False, True))
    assert source and result
    return 1 / MAX_RESCALE < float(source.scale[0]) / float(result.scale[0]) < MAX_RESCALE


def rewrite(edit: Edit, op: Op) -> list[Op]:
    """Return the ops that stand for a lowered op that `mark_rewrites` chose."""
    new = (FOR_SPEED | FOR_CORRECTNESS)[op.kind].write(edit, op)
    assert new, "it has passed its check"
    return new.finish()
