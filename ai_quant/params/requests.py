"""What is asked of each op: its rule, as overrides, the model's own ranges and the target amend it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace

from ai_quant.base.frozen import frozen
from ai_quant.model.graph import ABSENT, Graph, Op
from ai_quant.ops.roles import Act, OpSpec, Slot, Weight
from ai_quant.ops.table import OPS
from ai_quant.params.custom import custom_spec
from ai_quant.params.given_ranges import qparams_in_model
from ai_quant.params.quant_specs import as_signed, resolve_overrides
from ai_quant.recipes.config import Mode, OpQuantizationConfig, QuantGranularity, TensorQuantizationConfig
from ai_quant.recipes.quant_spec import QuantSpec
from ai_quant.recipes.rules import RuleMatch
from ai_quant.recipes.settings import Settings
from ai_quant.targets.target import Limits, Target

CanRewrite = Callable[[Graph, Op], bool]
_FUSED_TYPES = ("int8", "int16")
_GRANULARITIES = {"tensor": QuantGranularity.TENSORWISE, "channel": QuantGranularity.CHANNELWISE}


@frozen
class Request:
    choice: RuleMatch
    spec: OpSpec | None
    forms: Mapping[Slot, QuantSpec] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()
    is_warned: bool = False

    @property
    def config(self) -> OpQuantizationConfig:
        assert self.choice.rule
        return self.choice.rule.op_config

    def with_config(self, config: OpQuantizationConfig, reason: str, warn: bool = False) -> "Request":
        assert self.choice.rule
        choice = replace(self.choice, rule=replace(self.choice.rule, op_config=config))
        return replace(self, choice=choice, reasons=(*self.reasons, reason), is_warned=self.is_warned or warn)


def make_requests(
    graph: Graph,
    choices: Mapping[int, RuleMatch],
    settings: Settings,
    can_rewrite: CanRewrite = lambda graph, op: False,
) -> dict[int, Request]:
    """By op id, in running order."""
    overrides = resolve_overrides(graph, settings.overrides)
    has_ranges = any(graph.ops("QUANTIZE"))
    is_fused = settings.format == "fused"
    requests = {}
    for op in graph.ops(virtual=True):
        request = Request(choices[op.origin], OPS.get(op.kind), overrides.get(op.id, {}))
        if op.kind == "CUSTOM" and (entry := settings.custom_ops.get(op.title)):
            spec, forms = custom_spec(graph, op, entry)
            request = replace(request, spec=spec, forms={**request.forms, **forms})
        elif request.spec and request.choice.mode is Mode.STATIC and not op.is_boundary:
            if request.forms and is_fused and not settings.export_only:
                request = replace(request, forms=dict(_signed_inside(graph, op, request.forms)))
            if (request.forms and is_fused) or has_ranges:
                request = _retyped(graph, op, request, is_fused)
        if not is_fused and request.spec and op.kind in settings.qdq.axes:
            request = replace(request, spec=_with_axis(request.spec, settings.qdq.axes[op.kind]))
        if not settings.target.is_open and is_fused and request.choice.mode is not Mode.FLOAT:
            request = _fitted(op, request, settings.target, can_rewrite(graph, op))
        requests[op.id] = request
    return requests


def _signed_inside(graph: Graph, op: Op, forms: Mapping[Slot, QuantSpec]) -> Iterator[tuple[Slot, QuantSpec]]:
    """A model's uint8 input or output is int8 on the side of the ops."""
    for slot, form in forms.items():
        tensor = (op.outputs if slot.is_output else op.inputs)[slot.position]
        is_port = any(other and other.is_boundary for other in (graph.producers.get(tensor), *graph.consumers(tensor)))
        yield slot, as_signed(form) if is_port and form.type == "uint8" else form


def _retyped(graph: Graph, op: Op, request: Request, follows_overrides: bool) -> Request:
    """A fused kernel has one type for its activations, so an op takes the type that one of them must have."""
    assert request.spec
    wanted: dict[str, tuple[str, QuantSpec | None]] = {}
    for slot, tensor, role in request.spec.roles(op):
        role = role.if_computed if isinstance(role, Weight) and not graph.constant(tensor) else role
        if not isinstance(role, Act) or role.dtype or tensor == ABSENT:
            continue
        form, label = request.forms.get(slot), graph.tensors[tensor].label
        if form and form.type and follows_overrides:
            wanted[form.type] = f'the override of "{label}"', form
        elif slot.is_output and (given := qparams_in_model(graph, tensor, as_result=True)) and given[0] in _FUSED_TYPES:
            wanted.setdefault(given[0], (f'the range of "{label}" in the model', None))
    activations = request.config.activations
    if len(wanted) != 1 or activations.storage in wanted:
        return request  # an op with two types is refused once it is planned, unless it is for export
    (dtype, (source, _)) = wanted.popitem()
    changed = replace(activations.as_type(dtype), symmetric=dtype == "int16")
    return request.with_config(replace(request.config, activation_tensor_config=changed), f"{source} makes it {dtype}")


def _with_axis(spec: OpSpec, axis: int) -> OpSpec:
    def placed(graph: Graph, op: Op) -> int:
        return axis + len(graph.tensors[op.inputs[1]].shape) * (axis < 0)

    roles = (replace(r, axis=placed, static_per_channel=True) if isinstance(r, Weight) else r for r in spec.inputs)
    return replace(spec, inputs=tuple(roles))


def _fitted(op: Op, request: Request, target: Target, can_rewrite: bool) -> Request:
    """The nearest config that the target has. What cannot be helped here is reported once the model is lowered."""
    limits, spec = target.limits("QUANTIZE" if op.is_boundary else op.title), request.spec
    if limits is None or spec is None:
        return request
    types = (*limits.types, "int8") if can_rewrite else limits.types

    def depart(config: OpQuantizationConfig, lack: str) -> Request:
        return request.with_config(config, f"{target.name} has no {lack} for it", warn=True)

    if request.config.mode is Mode.STATIC and (kernel := request.config.activations.storage) not in types:
        if "int8" in types:
            activations = replace(request.config.activations.as_type("int8"), symmetric=False)
            request = depart(replace(request.config, activation_tensor_config=activations), f"{kernel} kernel")
        elif "float32" in types:
            config = replace(request.config, activation_tensor_config=None) if spec.weight else OpQuantizationConfig()
            request = depart(config, f"{kernel} kernel")
    if request.config.mode is Mode.DYNAMIC and "dynamic" not in types:
        request = depart(request.config.as_weight_only(), "dynamic kernel")
    if request.config.mode in (Mode.WEIGHT_ONLY, Mode.FLOAT16):
        limits = target.limits("DEQUANTIZE") or limits
    if spec.weight and request.config.mode not in (Mode.FLOAT, Mode.FLOAT16):
        for weights, lack in _fitted_weights(request.config.weights, limits):
            request = depart(replace(request.config, weight_tensor_config=weights), lack)
    return request


def _fitted_weights(config: TensorQuantizationConfig, limits: Limits) -> Iterator[tuple[TensorQuantizationConfig, str]]:
    if config.storage not in limits.weights and "int8" in limits.weights:
        lack, config = f"{config.storage} weights", config.as_type("int8")
        yield config, lack
    own = "block" if config.block else "tensor" if config.granularity is QuantGranularity.TENSORWISE else "channel"
    nearest = next((name for name in ("channel", "tensor") if name in limits.granularities), None)
    if own not in limits.granularities and nearest:
        yield replace(config, granularity=_GRANULARITIES[nearest]), f"scales per {own}"
