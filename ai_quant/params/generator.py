"""Make a Plan from a graph, each op's rule and the statistics."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ai_quant.calibration.statistics import Statistics
from ai_quant.errors import DataError, ModelError, PlanError, listing
from ai_quant.model.calls import StatePairs
from ai_quant.model.graph import ABSENT, Graph, Op
from ai_quant.ops.links import Link, ends, find_links
from ai_quant.ops.table import OPS
from ai_quant.params.boundaries import settle_boundaries
from ai_quant.params.encoders import Encoders
from ai_quant.params.modes import UNBOUNDED, decide, refuse_bad_weights, with_weight_formats, without_activations
from ai_quant.params.plan import OpPlan, Plan
from ai_quant.params.requests import CanRewrite, Request, make_requests
from ai_quant.params.scales import solve_scales, wrong_comparisons
from ai_quant.params.sensitive_ops import SensitiveOp, find_sensitive_ops
from ai_quant.params.sharing import check_shared_buffers
from ai_quant.params.weights import encode_weights
from ai_quant.recipes.config import Mode
from ai_quant.recipes.rules import RuleMatches
from ai_quant.recipes.settings import Settings


def make_plan(
    graph: Graph,
    choices: RuleMatches,
    statistics: Statistics,
    state: StatePairs | None = None,
    strict: bool = False,
    settings: Settings | None = None,
    can_rewrite: CanRewrite = lambda graph, op: False,
) -> Plan:
    settings = settings or Settings()
    ranges, links = statistics.ranges, find_links(graph)
    plans = decide_ops(graph, make_requests(graph, choices, settings, can_rewrite), statistics)
    hazards = find_sensitive_ops(graph, plans, ranges)
    for hazard in hazards:
        for op in hazard.protected if hazard.is_fatal else ():
            if plans[op.id].mode is Mode.STATIC and not plans[op.id].formats:
                why = hazard.why if op is hazard.op else "it feeds a DIV that stays float"
                plans[op.id] = without_activations(plans[op.id], why, warn=op is hazard.op)
    plans, floats = settle_boundaries(graph, plans, links, ranges)
    links += _state_links(graph, state or {})
    while True:
        activations = solve_scales(graph, plans.values(), ranges, links, floats, not settings.takes_any_type)
        if not (wrong := wrong_comparisons(plans.values(), activations)):
            break
        for plan in wrong:
            fallback = without_activations(plan, "its integer kernel is wrong at this scale")
            plans[plan.op.id] = with_weight_formats(graph, fallback)
    encoders = Encoders(graph, statistics, settings.memory)
    encoded = encode_weights(graph, plans.values(), activations, encoders, settings.bias_scale_factor)
    finished = check_shared_buffers(graph, encoded, strict)
    warnings = (*_departures(graph, finished), *_idle_forms(finished), *_hazard_warnings(graph, hazards))
    return Plan(graph, {plan.op.id: plan for plan in finished}, warnings)


def decide_ops(graph: Graph, requests: Mapping[int, Request], statistics: Statistics) -> dict[int, OpPlan]:
    """Each op's mode, before any scale is chosen."""
    _check_structure(graph)
    for op in graph.ops():
        if (choice := requests[op.id].choice).mode is not Mode.FLOAT:
            refuse_bad_weights(graph, op, OPS.get(op.kind), choice)
    _check_inputs(graph, statistics)
    return {op.id: _plan_op(graph, op, requests[op.id], statistics) for op in graph.ops(virtual=True)}


def refuse_unless_pristine(graph: Graph) -> None:
    """What strict mode asks of a model: unique tensor names, and nothing quantized yet."""
    seen: set[str] = set()
    for tensor in graph.tensors.values():
        if tensor.is_quantized:
            raise ModelError(
                f'{graph.source}: the tensor "{tensor.label}" is already quantized; '
                f"pass a float model, or turn strict mode off"
            )
        if tensor.name in seen:
            raise ModelError(
                f'{graph.source}: the tensor name "{tensor.name}" is not unique; rename one, or turn strict mode off'
            )
        seen.add(tensor.name)


def refuse_unrelated_statistics(graph: Graph, statistics: Statistics) -> None:
    activations = [tensor.label for tensor in graph.tensors.values() if tensor.is_float and not tensor.is_constant]
    if activations and not statistics:
        raise PlanError(f"{graph.source}: the recipe needs calibration, but the statistics are empty; calibrate first")
    if activations and statistics.ranges.keys().isdisjoint(activations):
        raise DataError(f"{graph.source}: the statistics name none of its tensors; calibrate this model")


def _plan_op(graph: Graph, op: Op, request: Request, statistics: Statistics) -> OpPlan:
    choice = request.choice
    plugin = choice.plugin_for(op)
    if not (plugin and choice.rule):
        return decide(graph, op, request, statistics.ranges)
    result = plugin.plan(graph, op, choice.rule.op_config, statistics)
    if any(slot.is_output or not encoding.data for slot, encoding in result.encodings.items()):
        mode = Mode.STATIC
    elif result.encodings:
        mode = Mode.WEIGHT_ONLY if result.dequantized >= result.encodings.keys() else Mode.DYNAMIC
    else:
        mode = Mode.FLOAT
    reasons = (f"planned by the function registered for {choice.rule.algorithm_key}",)
    plan = OpPlan(op, OPS.get(op.kind), choice.rule, mode, reasons, plugin_result=result)
    return replace(plan, encodings=result.encodings, dequantized=result.dequantized)


def _check_structure(graph: Graph) -> None:
    written: set[int] = set()
    for op in graph.ops():
        for tensor in op.outputs:
            if tensor in written and tensor != ABSENT:
                label = graph.tensors[tensor].label
                raise PlanError(
                    f'{graph.source}: the tensor "{label}" has more than one producer; export the model again'
                )
            written.add(tensor)


def _check_inputs(graph: Graph, statistics: Statistics) -> None:
    for entry in graph.entries:
        for name, tensor in entry.inputs.items():
            is_read_by_layer = any(op.kind in OPS and OPS[op.kind].weight for op in graph.consumers(tensor))
            if is_read_by_layer and statistics.ranges.get(graph.tensors[tensor].label, (0,))[0] <= -UNBOUNDED:
                raise DataError(f'the data of the input "{name}" holds minus infinity; remove or repair that sample')


def _state_links(graph: Graph, state: StatePairs) -> list[Link]:
    """One link per piece of state, across all signatures that call it by one name."""
    links: dict[str, Link] = {}
    for entry in graph.entries:
        subgraph = graph.subgraphs[entry.subgraph]
        for source, result in state.get(entry.key, {}).items():
            links.setdefault(source, []).extend(
                end for end in ends(subgraph.output_op, False) if end[1] == entry.outputs[result]
            )
    for entry in graph.entries:
        inputs = ends(graph.subgraphs[entry.subgraph].input_op, True)
        for name in links.keys() & entry.inputs.keys():
            links[name].extend(end for end in inputs if end[1] == entry.inputs[name])
    return list(links.values())


def _departures(graph: Graph, plans: Iterable[OpPlan]) -> Iterator[str]:
    by_reason: dict[tuple[str, Mode], list[Op]] = {}
    for plan in plans:
        if plan.is_warned and (not plan.op.is_boundary or plan.mode is Mode.STATIC):
            for reason in dict.fromkeys((plan.reasons[0], *plan.surprises)):
                by_reason.setdefault((reason, plan.mode), []).append(plan.op)
    for (reason, mode), ops in by_reason.items():
        yield f"{listing(map(graph.describe, ops), 2)}: {reason}; the result is {mode}"


def _idle_forms(plans: list[OpPlan]) -> Iterator[str]:
    uses = [(form.where, slot in plan.encodings) for plan in plans for slot, form in plan.forms.items()]
    used = {where for where, is_used in uses if is_used}
    if idle := list(dict.fromkeys(where for where, _ in uses if where not in used)):
        yield f"{listing(idle, 2)}: no effect, as no op quantizes that operand; see `ai-quant explain`"


def _hazard_warnings(graph: Graph, hazards: Iterable[SensitiveOp], most: int = 5) -> Iterator[str]:
    fragile = [hazard for hazard in hazards if not hazard.is_fatal]
    fix = "use the auto recipe, 16-bit activations or a no_quantize rule"
    for hazard in fragile[:most]:
        yield f"{graph.describe(hazard.op)} is fragile, as {hazard.why}; {fix}"
    if len(fragile) > most:
        yield f"{listing((graph.describe(hazard.op) for hazard in fragile[most:]), 2)} are fragile too; {fix}"
