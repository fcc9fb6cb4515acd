"""Ranges that need no samples: those of the model's own QUANTIZE and DEQUANTIZE ops, and those of overrides."""

from collections.abc import Mapping

from ai_quant.calibration.statistics import Range
from ai_quant.model.graph import Graph, Op
from ai_quant.model.qparams import Decoded, QParams
from ai_quant.numerics import quantized_types
from ai_quant.ops.roles import Fixed, Shared
from ai_quant.ops.table import OPS
from ai_quant.params.groups import ScalarQParams
from ai_quant.recipes.overrides import Override
from ai_quant.recipes.quant_spec import QuantSpec


def qparams_in_model(graph: Graph, tensor: int, as_result: bool = False) -> tuple[str, ScalarQParams] | None:
    """The signed type and the grid of the quantized tensor that this one comes from, or that all its readers make."""
    producer, readers, data = graph.producers.get(tensor), graph.consumers(tensor), graph.constant(tensor)
    twins: set[tuple[str, QParams | None]]
    if isinstance(data, Decoded):
        twins = {(data.source.dtype, data.qparams)}
    elif producer and producer.kind == "DEQUANTIZE" and not as_result:
        twins = {((twin := graph.tensors[producer.inputs[0]]).dtype, twin.qparams)}
    elif readers and all(reader.kind == "QUANTIZE" for reader in readers):
        twins = {((twin := graph.tensors[reader.outputs[0]]).dtype, twin.qparams) for reader in readers}
    elif len(readers) == 1 and readers[0].made_from is not None and readers[0].kind in ("MAXIMUM", "MINIMUM"):
        return qparams_in_model(graph, readers[0].outputs[0], as_result=True)  # through the clamp of a FAKE_QUANT
    else:
        return None
    dtype, qparams = twins.pop()
    if twins or qparams is None or len(qparams.scale) != 1 or dtype not in quantized_types.TYPES:
        return None
    return quantized_types.signed(dtype), ScalarQParams(
        float(qparams.scale[0]), int(qparams.zero_point[0]) - quantized_types.centre(dtype)
    )


def has_own_ranges(graph: Graph) -> bool:
    """Whether the model simulates quantized activations, as after quantization-aware training."""
    quantized = (op.outputs[0] for op in graph.ops("QUANTIZE") if not graph.constant(op.inputs[0]))
    return any(reader.kind == "DEQUANTIZE" for tensor in quantized for reader in graph.consumers(tensor))


def has_given_ranges(graph: Graph, overrides: Mapping[str, Override]) -> bool:
    """Tell whether training or the overrides give a range to any activation."""
    if has_own_ranges(graph):
        return True
    return bool(overrides) and any(graph.by_name[label].data is None for label in given_ranges(graph, overrides))


def given_ranges(graph: Graph, overrides: Mapping[str, Override]) -> dict[str, Range]:
    """By label. An op that only moves values, or has a fixed output range, passes a range on."""
    spans: dict[int, Range] = {}
    known = graph.by_name if overrides else {}
    for name, override in overrides.items():
        if name in known and (span := _span_of_form(override.form)):
            spans[known[name].id] = span
    for op in graph.ops(virtual=True):
        for tensor in op.outputs:
            given = qparams_in_model(graph, tensor)
            if span := spans.get(tensor) or (_span(*given) if given else _passed_on(graph, op, spans)):
                spans[tensor] = span
    # Such as a convolution's, when a lone RELU stands between it and the QUANTIZE.
    for op in reversed(list(graph.ops("RELU", "RELU6", "RELU_N1_TO_1", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"))):
        if op.outputs[0] in spans and len(graph.consumers(op.inputs[0])) == 1:
            spans.setdefault(op.inputs[0], spans[op.outputs[0]])
    return {graph.tensors[tensor].label: span for tensor, span in spans.items() if graph.tensors[tensor].is_float}


def _span(dtype: str, qparams: ScalarQParams) -> Range:
    first, last = quantized_types.quantized_range(dtype)
    return (first - qparams.zero_point) * qparams.scale, (last - qparams.zero_point) * qparams.scale


def _span_of_form(form: QuantSpec) -> Range | None:
    if form.scale:
        dtype = form.type or "int8"
        return _span(
            dtype,
            ScalarQParams(max(form.scale), form.zero_point[0] if form.zero_point else quantized_types.centre(dtype)),
        )
    return (min(form.low), max(form.high)) if form.low and form.high else None


def _passed_on(graph: Graph, op: Op, spans: Mapping[int, Range]) -> Range | None:
    spec = OPS.get(op.kind)
    result = spec.outputs[0] if spec and spec.outputs else None
    if isinstance(result, Fixed):
        return _span("int8", ScalarQParams(*result.qparams_by_type["int8"]))
    if not (spec and isinstance(result, Shared)):
        return None
    sources = [t for slot, t, role in spec.roles(op) if isinstance(role, Shared) and not slot.is_output]
    found = [data.bounds() if (data := graph.constant(tensor)) else spans.get(tensor) for tensor in sources]
    known = [span for span in found if span]
    return (min(low for low, _ in known), max(high for _, high in known)) if known and known == found else None
