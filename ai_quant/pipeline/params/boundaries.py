"""Which operands of calls, variables, inputs and outputs are quantized.

The two sides of a link hold the same bytes, so either all of its operands are integer or none is.
"""

from collections.abc import Mapping, Set
from dataclasses import replace

from ai_quant.litert.model.graph import INPUT, Graph, Op, Subgraph
from ai_quant.litert.ops.composites import COMPOSITE, composite_name, has_float_kernel
from ai_quant.litert.ops.indices import find_indices
from ai_quant.litert.ops.links import CALLS, Link, loop_deciders
from ai_quant.litert.ops.roles import Slot
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.params.modes import (
    UNCALIBRATED,
    activation_operands,
    range_problem,
    with_weight_formats,
    without_activations,
)
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.recipes.config import Mode

_LINKED = (*CALLS, "READ_VARIABLE", "ASSIGN_VARIABLE")
_FEEDS_FRAGILE = "a fragile op needs its values as they are"
_BECOMES_INDEX = "its floats become indices, sizes or counts, which rounding would change"


def settle_boundaries(
    graph: Graph, plans: Mapping[int, OpPlan], links: list[Link], ranges: Mapping[str, Range], exact: Set[int]
) -> tuple[dict[int, OpPlan], set[Slot]]:
    """Return the plans with called subgraphs following their callers, and the operands that stay float.

    No input or link that carries a tensor of `exact` is quantized, nor one that carries indices or counts.
    """
    plans = dict(plans)
    _follow_callers(graph, plans)
    deciders = loop_deciders(graph, links)
    for tensor in deciders:
        op = graph.producers.get(tensor)
        if op and plans[op.id].mode is Mode.STATIC and not op.is_boundary and op.kind not in _LINKED:
            fallback = without_activations(plans[op.id], "a loop's end depends on it, and rounding could move that")
            plans[op.id] = with_weight_formats(graph, fallback)
    indices, index_ops = find_indices(graph, links, ranges)
    _keep_exact(graph, plans, index_ops)
    why_exact = dict.fromkeys(exact, _FEEDS_FRAGILE) | dict.fromkeys(indices, _BECOMES_INDEX)
    floats: set[Slot] = set()
    for link in links:
        kernels = {plans[slot.op].kernel for slot, _ in link}
        is_blocked = any(t in deciders or t in why_exact or range_problem(graph.tensors[t], ranges) for _, t in link)
        if is_blocked or kernels not in ({"int8"}, {"int16"}):
            floats.update(slot for slot, _ in link)
    linked = {slot for link in links for slot, _ in link}
    for plan in plans.values():
        if plan.mode is Mode.STATIC and (plan.op.is_boundary or plan.op.kind in _LINKED):
            operands = activation_operands(graph, plan)
            problems = {slot: range_problem(t, ranges) for slot, t, _ in operands if slot not in linked}
            if plan.op.kind == INPUT:
                problems |= {slot: why_exact[t.id] for slot, t, _ in operands if t.id in why_exact and slot in problems}
            floats.update(slot for slot, problem in problems.items() if problem or not plan.op.is_boundary)
            if all(slot in floats for slot, _, _ in operands):
                found = [problem for problem in problems.values() if problem]
                reason = found[0] if found else "what it hands over is float on the other side"
                plans[plan.op.id] = plan.because(reason, Mode.FLOAT, warn=reason == UNCALIBRATED)
    return plans, floats


def _keep_exact(graph: Graph, plans: dict[int, OpPlan], index_ops: list[Op]) -> None:
    """Leave the ops float that compute indices, whether their rules quantize activations or only a table."""
    for op in index_ops:
        plan = plans[op.id]
        if plan.mode is not Mode.FLOAT and plan.plugin_result is None and not (op.is_boundary or op.kind in _LINKED):
            plans[op.id] = with_weight_formats(graph, plan.because(_BECOMES_INDEX, Mode.FLOAT))


def _follow_callers(graph: Graph, plans: dict[int, OpPlan]) -> None:
    """Make called subgraphs follow their callers. Rules for INPUT and OUTPUT are only about the model's own."""
    public = {signature.subgraph for signature in graph.entry_points}
    callers = {index: op for op in graph.ops() for index in op.called_subgraphs}
    for op in graph.ops():
        plan = plans[op.id]
        is_opaque = op.called_subgraphs and op.kind not in (*CALLS, "CALL_ONCE")
        is_excluded = op.kind == COMPOSITE and plan.rule is not None and plan.rule.mode is Mode.FLOAT
        if has_float_kernel(op) and plan.mode is Mode.STATIC and plan.rule and plan.rule.operation != COMPOSITE:
            why = f"the runtime's kernel for {composite_name(op)} takes only floats"
            plans[op.id] = plan.because(why, Mode.FLOAT)
            is_excluded = True
        if not (is_opaque or is_excluded):
            continue
        for index in graph.subgraphs_called([op]):
            for inner in graph.subgraphs[index].ops:
                reason = f"it is inside a {op.kind} that stays float"
                plans[inner.id] = OpPlan(inner, plans[inner.id].spec, plan.rule, reasons=(reason,))
    for subgraph in graph.subgraphs:
        if subgraph.index not in public:
            _follow(subgraph, plans[callers[subgraph.index].id] if subgraph.index in callers else None, plans)


def _follow(subgraph: Subgraph, caller: OpPlan | None, plans: dict[int, OpPlan]) -> None:
    for op in (subgraph.input_op, subgraph.output_op):
        is_static = caller is not None and caller.mode is Mode.STATIC and bool(op.inputs or op.outputs)
        plans[op.id] = replace(
            plans[op.id],
            rule=caller.rule if caller else None,
            mode=Mode.STATIC if is_static else Mode.FLOAT,
            reasons=("it follows the op that calls its subgraph",),
        )
