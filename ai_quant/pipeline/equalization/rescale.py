"""Scale the channels of tensors, and change the constants around them to match."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ai_quant.litert.model.constants import Constant, InMemory, Mapped
from ai_quant.litert.model.graph import ABSENT, EQUALIZED, Op
from ai_quant.litert.ops.layer import Layer
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.pipeline.equalization.channels import FRESH, routes

Factors = Mapping[int, np.ndarray]  # by tensor


def rescaled(calibrated: CalibratedGraph, ends: Mapping[Op, Layer | None], factors: Factors) -> CalibratedGraph:
    """Multiply tensors by their `factors`. The ops in `ends` absorb them, so the model computes the same."""
    graph = calibrated.graph
    edit = CalibratedEdit(calibrated)
    for op in graph.ops():
        if not factors.keys().isdisjoint(op.operands):
            _rescale_constants(edit, op, ends, factors)
    for tensor, factor in factors.items():
        old = graph.tensors[tensor]
        stats = calibrated.statistics_of(tensor)
        assert stats
        name, label = (text.removesuffix(EQUALIZED) + EQUALIZED for text in (old.name, old.label))
        edit.change_tensor(tensor, name=name, label=label)
        edit.set_statistics(tensor, scaled_range(calibrated, tensor, factor), stats.mapped(factor))
    return edit.finish_calibrated()


def _rescale_constants(edit: CalibratedEdit, op: Op, ends: Mapping[Op, Layer | None], factors: Factors) -> None:
    """Change the op's constants, so that it turns its scaled inputs into its scaled output."""
    graph = edit.graph
    inputs = list(op.inputs)
    is_output_scaled = op.outputs[0] in factors
    behind = factors.get(op.outputs[0], np.ones(1, np.float32))
    layer = ends.get(op)
    changes = {}  # from the position of a constant to its factors
    if layer:
        inputs[1] = edit.add_constant("equalized", scaled_weights(layer, factors.get(layer.source), behind))
        if is_output_scaled and layer.bias != ABSENT:
            changes = {layer.bias_at: behind}
    elif op in ends:  # a MUL by a constant
        source, _ = routes(graph, op)[0]
        ratio = behind / factors.get(source, np.float32(1))
        changes = {at: ratio for at, i in enumerate(inputs) if graph.constant(i)}
    elif is_output_scaled:
        routed = {i: channels for i, channels in routes(graph, op) if graph.constant(i)}
        changes = {at: behind[routed[i] != FRESH] for at, i in enumerate(inputs) if i in routed}
    for position, factor in changes.items():
        data = graph.constant(inputs[position])
        assert data
        inputs[position] = edit.add_constant("equalized", _scaled(data, factor))
    why = "it undoes the equalization of its input"
    if is_output_scaled:
        why = f"its channels are equalized, by factors from {behind.min():.3g} to {behind.max():.3g}"
    edit.replace_op(op, [replace(op, inputs=tuple(inputs))], why)


def scaled_range(calibrated: CalibratedGraph, tensor: int, factor: np.ndarray) -> Range:
    """Return the range of a tensor once its channels are multiplied by `factor`."""
    stats = calibrated.statistics_of(tensor)
    assert stats
    low, high = calibrated.range_of(tensor)
    below = float((np.maximum(stats.low, low) * factor).min())
    above = float((np.minimum(stats.high, high) * factor).max())
    # Channel statistics may come from fewer samples than the range, so it narrows only if some channel shrinks.
    if factor.min() >= 1:
        return min(below, low), max(above, high)
    return min(below, 0.0), max(above, 0.0)


def _scaled(data: Constant, factor: np.ndarray) -> Constant:
    if len(data.shape) < 2 or data.shape[-1] != len(factor):
        return InMemory(data.values() * factor)
    return Mapped(data, "float32", ("equalized", factor.tobytes()), lambda rows, _: rows * factor, is_pure=True)


def scaled_weights(layer: Layer, before: np.ndarray | None, behind: np.ndarray) -> Constant:
    """Return the layer's weights for an input multiplied by `before` and an output multiplied by `behind`."""
    outputs = np.resize(behind, layer.outputs)
    inputs = np.ones(layer.channels, np.float32) if before is None else before
    group_of = np.arange(layer.outputs) // (layer.outputs // layer.groups)

    def scale(rows: np.ndarray, first_row: int) -> np.ndarray:
        if layer.is_depthwise:
            return rows * (outputs / inputs[group_of])
        row_slice = slice(first_row, first_row + len(rows))
        ratios = outputs[row_slice, None] / inputs.reshape(layer.groups, -1)[group_of[row_slice]]
        return rows * ratios.reshape(len(rows), *(1,) * (rows.ndim - 2), -1)

    return Mapped(layer.weights, "float32", ("equalized", inputs.tobytes(), outputs.tobytes()), scale, is_pure=True)
