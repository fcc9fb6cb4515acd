"""What is asked of each op: its rule, as overrides and the model's own ranges amend it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.roles import Act, OpSpec, Slot, Weight
from ai_quant.litert.ops.stored_weights import STORED_WEIGHTS, has_stored_weights
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.targets.latency import is_slow_if_dynamic
from ai_quant.litert.targets.target import Target
from ai_quant.pipeline.params.custom import custom_spec
from ai_quant.pipeline.params.quant_specs import as_signed, resolve_overrides
from ai_quant.pipeline.passes.trained_ranges import qparams_in_model
from ai_quant.recipes.config import Mode, OpQuantizationConfig
from ai_quant.recipes.quant_spec import QuantSpec
from ai_quant.recipes.rules import ALL_OPS, RuleMatch
from ai_quant.recipes.settings import Settings

_FUSED_TYPES = ("int8", "int16")


@dataclass(frozen=True)
class Request:
    """An op's rule and row after all amendments, with the reason for each amendment."""

    match: RuleMatch
    spec: OpSpec | None
    quant_specs: Mapping[Slot, QuantSpec] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()
    is_warned: bool = False
    target: Target | None = None  # if it may refuse the config

    @property
    def config(self) -> OpQuantizationConfig:
        assert self.match.rule
        return self.match.rule.op_config

    def with_config(
        self, config: OpQuantizationConfig, reason: str, warn: bool = False, algorithm: str = ""
    ) -> "Request":
        """Return the request with another config, and the reason for the change."""
        assert self.match.rule
        rule = replace(self.match.rule, op_config=config, algorithm_key=algorithm or self.match.rule.algorithm_key)
        match = replace(self.match, rule=rule)
        return replace(self, match=match, reasons=(*self.reasons, reason), is_warned=self.is_warned or warn)


def make_requests(graph: Graph, rules: Mapping[int, RuleMatch], settings: Settings) -> dict[int, Request]:
    """Return the request for each op by its id, in running order."""
    overrides = resolve_overrides(graph, settings.overrides)
    has_ranges = any(graph.ops("QUANTIZE"))
    is_fused = settings.format == "fused"
    target = settings.target if is_fused and not settings.target.is_open else None
    requests = {}
    for op in graph.ops(virtual=True):
        request = Request(rules[op.origin], OPS.get(op.kind), overrides.get(op.id, {}), target=target)
        if op.kind == "CUSTOM" and op.title in settings.custom_ops:
            spec, quant_specs = custom_spec(graph, op, settings.custom_ops[op.title])
            request = replace(request, spec=spec, quant_specs={**request.quant_specs, **quant_specs})
        elif has_stored_weights(graph, op) and not (request.spec and request.match.mode is Mode.STATIC):
            request = _as_stored_weights(op, request)
        elif request.spec and request.match.mode is Mode.STATIC and not op.is_boundary:
            if request.quant_specs and is_fused and not settings.export_only:
                request = replace(request, quant_specs=dict(_signed_inside(graph, op, request.quant_specs)))
            if (request.quant_specs and is_fused) or has_ranges:
                request = _retyped(graph, op, request, is_fused)
        elif settings.cost and _is_needlessly_slow(graph, op, request.match):
            why = "XNNPACK leaves its dynamic form to a slow kernel, which only a rule that names the op gets"
            request = request.with_config(request.config.as_weight_only(), why)
        if not is_fused and request.spec and op.kind in settings.qdq.axes:
            request = replace(request, spec=_with_axis(request.spec, settings.qdq.axes[op.kind]))
        requests[op.id] = request
    return requests


def _is_needlessly_slow(graph: Graph, op: Op, match: RuleMatch) -> bool:
    """Tell whether a rule for all ops makes a layer dynamic, whose weights run faster behind a DEQUANTIZE."""
    is_general = match.rule is not None and match.rule.operation == ALL_OPS and not match.plugin_for(op)
    return is_general and match.mode is Mode.DYNAMIC and is_slow_if_dynamic(graph, op)


def _as_stored_weights(op: Op, request: Request) -> Request:
    """Make the request weight-only, for an op that reads its weights only as floats."""
    request = replace(request, spec=STORED_WEIGHTS[op.kind])
    if request.match.mode not in (Mode.STATIC, Mode.DYNAMIC):
        return request
    return request.with_config(request.config.as_weight_only(), "LiteRT has no kernel for its quantized weights")


def _signed_inside(graph: Graph, op: Op, quant_specs: Mapping[Slot, QuantSpec]) -> Iterator[tuple[Slot, QuantSpec]]:
    """Yield the op's overrides, with int8 in place of the uint8 of a model's input or output."""
    for slot, quant_spec in quant_specs.items():
        tensor = (op.outputs if slot.is_output else op.inputs)[slot.position]
        is_port = any(other and other.is_boundary for other in (graph.producers.get(tensor), *graph.consumers(tensor)))
        yield slot, as_signed(quant_spec) if is_port and quant_spec.type == "uint8" else quant_spec


def _retyped(graph: Graph, op: Op, request: Request, follows_overrides: bool) -> Request:
    """Give the op the type that one of its activations must have, since a fused kernel has one type for all."""
    assert request.spec
    demands: dict[str, str] = {}  # from a type to what asks for it
    for slot, tensor, role in request.spec.roles(op):
        if isinstance(role, Weight) and not graph.constant(tensor):
            role = role.if_computed
        if not isinstance(role, Act) or role.dtype:
            continue
        quant_spec = request.quant_specs.get(slot)
        label = graph.tensors[tensor].label
        if quant_spec and quant_spec.type and follows_overrides:
            demands[quant_spec.type] = f'the override of "{label}"'
        elif slot.is_output:
            given = qparams_in_model(graph, tensor, as_result=True)
            if given and given.dtype in _FUSED_TYPES:
                demands.setdefault(given.dtype, f'the range of "{label}" in the model')
    activations = request.config.activations
    if len(demands) != 1 or activations.storage in demands:
        return request  # an op with two types is refused once it is planned, unless it is for export
    dtype, source = demands.popitem()
    changed = replace(activations.as_type(dtype), symmetric=dtype == "int16")
    return request.with_config(replace(request.config, activation_tensor_config=changed), f"{source} makes it {dtype}")


def _with_axis(spec: OpSpec, axis: int) -> OpSpec:
    """Return the op's row with the weights' scales along `axis`, which may count from the end."""

    def placed(graph: Graph, op: Op) -> int:
        return axis if axis >= 0 else axis + len(graph.tensors[op.inputs[1]].shape)

    roles = (replace(r, axis=placed, static_per_channel=True) if isinstance(r, Weight) else r for r in spec.inputs)
    return replace(spec, inputs=tuple(roles))
