"""Ranges that need no samples: those of the model's own QUANTIZE and DEQUANTIZE ops, and those of overrides."""

from collections.abc import Container, Mapping

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.activations import FUSIBLE_CLAMPS
from ai_quant.litert.ops.roles import Fixed, Shared
from ai_quant.litert.ops.table import OPS, RESHAPES
from ai_quant.numerics import quantized_types
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.passes.trained_ranges import ScalarQParams, qparams_in_model
from ai_quant.recipes.overrides import Override
from ai_quant.recipes.quant_spec import QuantSpec


def has_own_ranges(graph: Graph) -> bool:
    """Tell whether the model simulates quantized activations, as after quantization-aware training."""
    quantized = (op.outputs[0] for op in graph.ops("QUANTIZE") if not graph.constant(op.inputs[0]))
    return any(reader.kind == "DEQUANTIZE" for tensor in quantized for reader in graph.consumers(tensor))


def has_given_ranges(graph: Graph, overrides: Mapping[str, Override]) -> bool:
    """Tell whether training or the overrides give a range to any activation."""
    if has_own_ranges(graph):
        return True
    return bool(overrides) and any(graph.by_name[label].data is None for label in given_ranges(graph, overrides))


def given_ranges(graph: Graph, overrides: Mapping[str, Override]) -> dict[str, Range]:
    """Return the ranges that need no samples, by label. They spread through ops that only move values."""
    ranges: dict[int, Range] = {}
    for name, override in overrides.items():
        bounds = _range_of_spec(override.quant_spec) if name in graph.by_name else None
        if bounds:
            ranges[graph.by_name[name].id] = bounds
    for op in graph.ops(virtual=True):
        for tensor in op.outputs:
            if tensor in ranges:
                continue
            given = qparams_in_model(graph, tensor)
            bounds = _range_of(given.dtype, given.qparams) if given else _passed_on(graph, op, ranges)
            if bounds:
                ranges[tensor] = bounds
    # A range also spreads back, as to a convolution when a lone RELU stands between it and the QUANTIZE.
    for op in reversed(list(graph.ops(*FUSIBLE_CLAMPS, *RESHAPES))):
        if op.outputs[0] in ranges and graph.sole_consumer(op.inputs[0]):
            ranges.setdefault(op.inputs[0], ranges[op.outputs[0]])
    return {graph.tensors[tensor].label: bounds for tensor, bounds in ranges.items() if graph.tensors[tensor].is_float}


def _range_of(dtype: str, qparams: ScalarQParams) -> Range:
    first, last = quantized_types.quantized_range(dtype)
    return (first - qparams.zero_point) * qparams.scale, (last - qparams.zero_point) * qparams.scale


def _range_of_spec(spec: QuantSpec) -> Range | None:
    if spec.scale:
        dtype = spec.type or "int8"
        zero_point = spec.zero_point[0] if spec.zero_point else quantized_types.centre(dtype)
        return _range_of(dtype, ScalarQParams(max(spec.scale), zero_point))
    return (min(spec.low), max(spec.high)) if spec.low and spec.high else None


def _passed_on(graph: Graph, op: Op, ranges: Mapping[int, Range]) -> Range | None:
    """Return the range of the op's result, if its kernel fixes it or it follows from the known ranges."""
    spec = OPS.get(op.kind)
    if spec is None or not spec.outputs:
        return None
    result = spec.outputs[0]
    if isinstance(result, Fixed):
        return _range_of("int8", ScalarQParams(*result.qparams_by_type["int8"]))
    if not isinstance(result, Shared):
        return None
    known = []
    for tensor in spec.shared_inputs(op):
        data = graph.constant(tensor)
        bounds = data.bounds() if data else ranges.get(tensor)
        if bounds is None:
            return None
        known.append(bounds)
    return (min(low for low, _ in known), max(high for _, high in known)) if known else None


def pinned_ops(graph: Graph, overrides: Mapping[str, Override], custom_ops: Container[str]) -> set[int]:
    """Return the ids of the ops that are meant to be static: by trained ranges all round, an override or a kernel."""
    ranged = given_ranges(graph, overrides) if has_given_ranges(graph, overrides) else {}
    overridden = {graph.by_name[name].id for name in overrides if name in graph.by_name}
    pinned = set()
    for op in graph.ops():
        operands = (graph.tensors[i] for i in op.operands if not _is_stored(graph, i))
        labels = {tensor.label for tensor in operands if tensor.is_float}
        is_trained = bool(labels) and labels <= ranged.keys()
        if is_trained or overridden.intersection(op.operands) or (op.kind == "CUSTOM" and op.title in custom_ops):
            pinned.add(op.origin)
    return pinned


def _is_stored(graph: Graph, tensor: int) -> bool:
    """Tell whether a tensor is a constant, or a constant that is dequantized."""
    maker = graph.producers.get(tensor)
    return graph.tensors[maker.inputs[0] if maker and maker.kind == "DEQUANTIZE" else tensor].is_constant
