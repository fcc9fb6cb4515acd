"""Choose the integer ops that give way to those of `litert.ops.rewrites`."""

from collections import Counter
from dataclasses import replace

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.ops.rewriter import Rewrite
from ai_quant.litert.ops.rewrites import FLOAT_PRELU, FOR_CORRECTNESS, FOR_SPEED, MAX_RESCALE, can_rewrite
from ai_quant.litert.ops.roles import Slot
from ai_quant.litert.targets.latency import CPUS, FLOAT, op_seconds
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.recipes.rules import ALL_OPS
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
    chosen = {op: (FOR_CORRECTNESS[op.op.kind], "") for op in builtin if op.op.kind in FOR_CORRECTNESS}
    for op_plan in slow:
        kind = op_plan.op.kind
        rewrite = FLOAT_PRELU if _is_prelu_for_floats(graph, op_plan, settings) else FOR_SPEED[kind]
        if not target.accepts(Kernel(kind, types=("int8",))):
            chosen[op_plan] = rewrite, f", as {target.name} has no int8 kernel for it"
        elif mode == "all" or (mode == "large" and values[kind] >= LARGE_VALUES):
            chosen[op_plan] = rewrite, ", which XNNPACK accelerates"
    ops = dict(plan.ops)
    for op_plan, (rewrite, why) in chosen.items():
        ops[op_plan.op.id] = replace(op_plan.because(f"written as {rewrite.result}{why}"), rewrite=rewrite)
    return replace(plan, ops=ops)


def _is_slow(graph: Graph, plan: OpPlan) -> bool:
    """Tell whether the op has a slow int8 kernel, and a replacement that XNNPACK takes at these scales."""
    op = plan.op
    if plan.kernel != "int8" or not can_rewrite(graph, op):
        return False
    source, result = (plan.encodings[Slot(op.id, side, 0)].qparams for side in (False, True))
    assert source and result
    return 1 / MAX_RESCALE < float(source.scale[0]) / float(result.scale[0]) < MAX_RESCALE


def _is_prelu_for_floats(graph: Graph, plan: OpPlan, settings: Settings) -> bool:
    """Tell whether the op is a PRELU that may be computed in float, and is faster so than as int8 ops.

    It may not if a rule names it, if `float_prelu` is off, or if `rewrites` asks for the int8 ops.
    """
    op, target = plan.op, settings.target
    is_general = plan.rule is not None and plan.rule.operation == ALL_OPS
    if op.kind != "PRELU" or not is_general or settings.rewrites is not None or not settings.float_prelu:
        return False
    if not all(device.runs_on_xnnpack for device in target.devices) or not target.accepts(Kernel(op.kind, (FLOAT,))):
        return False

    def seconds(cpu: str, *kinds: str) -> float:
        return sum(op_seconds(graph, replace(op, kind=kind), cpu, "int8") for kind in kinds)

    # Both forms have one more QUANTIZE. The host's CPU is not asked, so that the bytes do not depend on it.
    return all(
        seconds(cpu, "DEQUANTIZE") + op_seconds(graph, op, cpu, FLOAT)
        < seconds(cpu, "QUANTIZE", "DEPTHWISE_CONV_2D", "ADD")
        for cpu in ([settings.cpu] if settings.cpu else CPUS)
    )


def rewritten(edit: Edit, op: Op, rewrite: Rewrite) -> list[Op]:
    """Return the ops that stand for a lowered op that `mark_rewrites` chose."""
    new = rewrite.write(edit, op)
    assert new, "it has passed its check"
    return new.finish()
