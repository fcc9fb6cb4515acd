"""Give each op its first OpPlan: from its rule and its operands, or from a function that a user registered."""

from collections.abc import Mapping
from dataclasses import replace

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.params.modes import decide, refuse_bad_weights
from ai_quant.pipeline.params.nearest import nearest_plan
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.pipeline.params.preconditions import refuse_second_producers, refuse_unbounded_inputs
from ai_quant.pipeline.params.requests import Request
from ai_quant.pipeline.params.tied_tables import rejoin_tables
from ai_quant.recipes.config import Mode


def decide_ops(graph: Graph, requests: Mapping[int, Request], statistics: Statistics) -> dict[int, OpPlan]:
    """Return each op's mode, by op id, before its neighbours or any scale are looked at."""
    refuse_second_producers(graph)
    for op in graph.ops():
        match = requests[op.id].match
        if match.mode is not Mode.FLOAT:
            refuse_bad_weights(graph, op, OPS.get(op.kind), match)
    refuse_unbounded_inputs(graph, statistics)
    plans = {op.id: _plan_op(graph, op, requests[op.id], statistics) for op in graph.ops(virtual=True)}
    return plans | rejoin_tables(graph, plans, requests, lambda op, other: _plan_op(graph, op, other, statistics))


def _plan_op(graph: Graph, op: Op, request: Request, statistics: Statistics) -> OpPlan:
    match = request.match
    plugin = match.plugin_for(op)
    if not (plugin and match.rule):
        if request.target:
            return nearest_plan(
                graph, request, request.target, lambda other: decide(graph, op, other, statistics.ranges)
            )
        return decide(graph, op, request, statistics.ranges)
    result = plugin.plan(graph, op, match.rule.op_config, statistics)
    if any(slot.is_output or not encoding.data for slot, encoding in result.encodings.items()):
        mode = Mode.STATIC
    elif result.encodings:
        mode = Mode.WEIGHT_ONLY if result.dequantized >= result.encodings.keys() else Mode.DYNAMIC
    else:
        mode = Mode.FLOAT
    reasons = (f"planned by the function registered for {match.rule.algorithm_key}",)
    plan = OpPlan(op, OPS.get(op.kind), match.rule, mode, reasons, plugin_result=result)
    return replace(plan, encodings=result.encodings, dequantized=result.dequantized)
