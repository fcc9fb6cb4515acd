"""Give an op the nearest config that its target runs correctly, and tell a search which configs are safe."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import WeightFormat
from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op, Subgraph, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.ops.rewrites import can_rewrite
from ai_quant.litert.ops.roles import Bias, Weight
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.ops.versions import conversion_version, kernel_version
from ai_quant.litert.targets.hazards import COSTLY_FORMS, Hazards
from ai_quant.litert.targets.legalizer import Legalizer, Replacement, severity
from ai_quant.litert.targets.rules import Refusal
from ai_quant.litert.targets.target import Target
from ai_quant.litert.targets.workarounds import WORKAROUNDS
from ai_quant.pipeline.params.modes import activation_operands, decide, weight_operands
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.pipeline.params.requests import Request
from ai_quant.recipes.config import Mode, OpQuantizationConfig, QuantGranularity, TensorQuantizationConfig
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, Precision
from ai_quant.recipes.rules import ALL_OPS, RuleMatch
from ai_quant.recipes.support import operation_name, why_unsupported

_ANY_SCALE = QParams.single(1)


def nearest_plan(graph: Graph, request: Request, target: Target, plan_of: Callable[[Request], OpPlan]) -> OpPlan:
    """Return the plan of the first config against which the target has least. What remains is reported later."""
    best = plan_of(request)
    if best.mode is Mode.FLOAT:
        return best
    asked = outcome = _outcome(graph, best, target)
    for other in _other_requests(request, best.op, target, asked.refusals):
        if not outcome.refusals:
            break
        plan = plan_of(other)
        candidate = _outcome(graph, plan, target)
        if severity(candidate.refusals) < severity(outcome.refusals):
            best = plan
            outcome = candidate
    for name in outcome.workarounds:
        best = best.because(f"written as {WORKAROUNDS[name].result}, for {target.name}")
    return best


class SafePrecisions:
    """Keeps a search from a layer's forms that are wrong somewhere, or whose safe form would slow the CPU down."""

    def __init__(self, hazards: Hazards) -> None:
        self._hazards = hazards
        self._free_forms = [name for name in hazards.safe_forms if name not in COSTLY_FORMS]
        self._known: dict[Hashable, Precision] = {}

    def nearest(self, graph: Graph, op: Op, wished: Precision) -> Precision:
        """Return `wished`, which has float activations, or else float16 weights if those are safer."""
        if not (self._free_forms and op.kind in OPS and OPS[op.kind].is_layer):
            return wished
        operands = (graph.tensors[i] for i in op.operands)
        shapes = tuple((t.dtype, t.shape, t.shape_signature, t.is_constant) for t in operands)
        key = wished, op.kind, op.options and str(vars(op.options)), shapes
        if key not in self._known:
            self._known[key] = min(wished, FLOAT16, key=lambda precision: self._severity(graph, op, precision))
        return self._known[key]

    def _severity(self, graph: Graph, op: Op, precision: Precision) -> tuple[int, int]:
        request = Request(RuleMatch(precision.rule(".*", ALL_OPS, "")), OPS[op.kind])
        sketch = _sketch(graph, decide(graph, op, request, {}))
        legalizer = Legalizer(sketch, self._hazards.refusals)
        return severity(legalizer.best(sketch.subgraphs[0].ops[-1], self._free_forms).refusals)


def _other_requests(request: Request, op: Op, target: Target, refusals: list[Refusal]) -> Iterator[Request]:
    """Yield the request under each config that the op can take in place of its own, nearest first."""
    rule = request.match.rule
    if not (rule and refusals):
        return
    reason = _as_reason(max(refusals, key=lambda refusal: refusal.effect))
    has_weights = request.spec is not None and request.spec.weight is not None
    for config in dict.fromkeys(_configs(request.config, has_weights)):
        is_allowed = config.mode is Mode.STATIC or not target.integer_only
        if not is_allowed or config == request.config:
            continue
        algorithm = FLOAT16.algorithm if config.mode is Mode.FLOAT16 else rule.algorithm_key
        if config.mode is not Mode.FLOAT and op.kind != "CUSTOM":
            usable = (algorithm, AlgorithmName.MIN_MAX_UNIFORM_QUANT)
            algorithm = next((key for key in usable if not why_unsupported(operation_name(op.kind), key, config)), "")
        if algorithm:
            yield request.with_config(config, reason, warn=True, algorithm=algorithm)


def _as_reason(refusal: Refusal) -> str:
    if "the target" in refusal.why:
        return refusal.why.replace("the target", refusal.device)
    return f"for {refusal.device}, {refusal.why}"


def _configs(config: OpQuantizationConfig, has_weights: bool) -> Iterator[OpQuantizationConfig]:
    """Yield configs that keep, for as long as they can, integer activations, then the bits, then the mode."""
    widths = list(_weight_configs(config.weights)) if has_weights and config.mode is not Mode.FLOAT16 else []
    if config.mode is Mode.STATIC:
        int8 = replace(config.activations.as_type("int8"), symmetric=False)
        for activations in (config.activations, int8):
            for weights in [weights for width in widths for weights in width] or [config.weights]:
                yield replace(config, activation_tensor_config=activations, weight_tensor_config=weights)
    dynamic = replace(DYNAMIC_8.config, min_weight_elements=config.min_weight_elements)
    for width in widths:
        dynamics = [replace(dynamic, weight_tensor_config=replace(weights, symmetric=True)) for weights in width]
        weight_only = [replace(config, weight_tensor_config=weights).as_weight_only() for weights in width]
        yield from weight_only + dynamics if config.mode is Mode.WEIGHT_ONLY else dynamics + weight_only
    if has_weights:
        yield FLOAT16.config
    yield OpQuantizationConfig()


def _weight_configs(config: TensorQuantizationConfig) -> Iterator[list[TensorQuantizationConfig]]:
    """Yield, for the weights' own type and each wider one, the granularities from their own on."""
    wider = [f"int{bits}" for bits in (4, 8) if bits > config.num_bits]
    granularities = (config.granularity, QuantGranularity.CHANNELWISE, QuantGranularity.TENSORWISE)
    for dtype in dict.fromkeys((config.storage, *wider, "int8")):
        # Under 8 bits, one scale for all channels loses more than wider weights cost.
        keeps_channels = dtype in ("int2", "int4") and config.granularity is not QuantGranularity.TENSORWISE
        kept = granularities[:2] if keeps_channels else granularities
        yield [replace(config.as_type(dtype), granularity=granularity) for granularity in dict.fromkeys(kept)]


def _outcome(graph: Graph, plan: OpPlan, target: Target) -> Replacement:
    """Return what the target has against the op as it is planned, after the workarounds that help."""
    op = plan.op
    if op.is_boundary:
        types = (plan.kernel,) if plan.kernel else ()
        return Replacement([op], target.refusals(Kernel("QUANTIZE", types)), [])
    if plan.kernel == "int8" and can_rewrite(graph, op) and not target.accepts(Kernel(op.kind, ("int8",))):
        return Replacement([op], [], [])  # `mark_rewrites` will choose it
    sketch = _sketch(graph, plan)
    # Making the op weight-only is the planner's own choice, and is no workaround here.
    workarounds = [name for name in target.workarounds if name != "dequantize_weights"]
    return Legalizer(sketch, target.refusals).best(sketch.subgraphs[0].ops[-1], workarounds)


def _sketch(graph: Graph, plan: OpPlan) -> Graph:
    """Return the op alone as lowering will write it, with the right types and made-up scales."""
    op = plan.op
    alone = Subgraph(0, op.operands, (op,), (), op.outputs)
    edit = Edit(Graph({i: graph.tensors[i] for i in op.operands}, (alone,)))
    if plan.mode is Mode.STATIC and plan.spec:
        for slot, tensor, role in activation_operands(graph, plan):
            given = plan.quant_specs.get(slot)
            edit.change_tensor(tensor.id, dtype=(given and given.type) or role.dtype or plan.kernel, qparams=_ANY_SCALE)
        for _, bias, use in plan.spec.roles(op):
            if isinstance(use, Bias):
                edit.change_tensor(bias, dtype="int64" if plan.kernel == "int16" else "int32", qparams=_ANY_SCALE)
    ops = []
    inputs = list(op.inputs)
    forms = []
    for slot, tensor, weight in weight_operands(graph, plan):
        if slot not in plan.formats:
            continue
        stored = _stored_weights(graph, plan, tensor, weight, plan.formats[slot])
        inputs[slot.position] = edit.copy_tensor(stored, "stored")
        if plan.kernel is None:
            unpacked = edit.copy_tensor(tensor, "unpacked", data=None)
            version = conversion_version(stored, tensor)
            ops.append(edit.emit(op, "DEQUANTIZE", [inputs[slot.position]], [unpacked], version=version))
            inputs[slot.position] = unpacked
        forms.append((stored.dtype, bool(stored.qparams and (stored.qparams.per_channel or stored.qparams.details))))
    version = kernel_version(plan.spec, plan.kernel, forms) if plan.spec and plan.kernel else 1
    ops.append(replace(op, inputs=tuple(inputs), version=max(op.version, version)))
    return Graph(edit.tensors, (replace(alone, ops=tuple(ops)),))


def _stored_weights(graph: Graph, plan: OpPlan, tensor: Tensor, role: Weight, form: WeightFormat) -> Tensor:
    """Return the weights' tensor in this format. Its data stays float."""
    if form.dtype == "float16":
        return replace(tensor, dtype=form.dtype)
    axis = form.axis
    if axis is None and plan.mode is Mode.DYNAMIC and role.repeats_scale and role.repeats_scale(graph, plan.op):
        axis = role.channel_axis(graph, plan.op)
    count = 1 if axis is None else tensor.shape[axis]
    scales = np.linspace(1, 1 if form.axis is None else 2, count, dtype=np.float32)
    zero_points = np.full(count, 0 if form.symmetric else 1, np.int64)
    blocks = schema.BlockwiseQuantizationT(-1, -1, form.block) if form.block else None
    return replace(tensor, dtype=form.dtype, qparams=QParams(scales, zero_points, axis or 0, blocks))
