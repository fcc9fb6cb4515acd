"""Scale the channels of tensors, and change the constants around them to match."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ai_quant.calibration.statistics import Range
from ai_quant.equalization.calibrated_graph import CalibratedGraph, Rebuild
from ai_quant.equalization.channels import FRESH, Layer, routes
from ai_quant.model.constants import Constant, InMemory, Mapped
from ai_quant.model.graph import ABSENT, EQUALIZED, Op

Factors = Mapping[int, np.ndarray]  # by tensor


def rescaled(subject: CalibratedGraph, ends: Mapping[Op, Layer | None], factors: Factors) -> CalibratedGraph:
    graph, rebuild = subject.graph, Rebuild(subject)
    edit = rebuild.edit
    for op in graph.ops():
        if factors.keys().isdisjoint(op.operands):
            continue
        inputs, behind = list(op.inputs), factors.get(op.outputs[0], np.ones(1, np.float32))
        if layer := ends.get(op):
            inputs[1] = edit.add_constant("equalized", scaled_weights(layer, factors.get(layer.source), behind))
            changes = {layer.bias_at: behind} if layer.result in factors and layer.bias != ABSENT else {}
        elif op in ends:
            ratio = behind / factors.get(routes(graph, op)[0][0], np.float32(1))
            changes = {at: ratio for at, i in enumerate(inputs) if graph.constant(i)}
        else:
            routed = {
                i: channels for i, channels in routes(graph, op) if graph.constant(i) and op.outputs[0] in factors
            }
            changes = {at: behind[routed[i] != FRESH] for at, i in enumerate(inputs) if i in routed}
        for position, factor in changes.items():
            data = graph.constant(inputs[position])
            assert data
            inputs[position] = edit.add_constant("equalized", _scaled(data, factor))
        spread = f"its channels are equalized, by factors from {behind.min():.3g} to {behind.max():.3g}"
        why = spread if op.outputs[0] in factors else "it undoes the equalization of its input"
        edit.replace_op(op, [replace(op, inputs=tuple(inputs))], why)
    for tensor, factor in factors.items():
        old, sketch = graph.tensors[tensor], subject.sketch(tensor)
        assert sketch
        name, label = (text.removesuffix(EQUALIZED) + EQUALIZED for text in (old.name, old.label))
        edit.change_tensor(tensor, name=name, label=label)
        rebuild.describe(tensor, scaled_span(subject, tensor, factor), sketch.mapped(factor))
    return rebuild.finish()


def scaled_span(subject: CalibratedGraph, tensor: int, factor: np.ndarray) -> Range:
    sketch, (low, high) = subject.sketch(tensor), subject.span(tensor)
    assert sketch
    # The sketch may have seen fewer samples than the range, so only huge channels' shrinking narrows that.
    floor = float(factor.min() >= 1)
    below, above = (np.maximum(sketch.low, low) * factor).min(), (np.minimum(sketch.high, high) * factor).max()
    return min(float(below), floor * low), max(float(above), floor * high)


def _scaled(data: Constant, factor: np.ndarray) -> Constant:
    if len(data.shape) < 2 or data.shape[-1] != len(factor):
        return InMemory(data.values() * factor)
    return Mapped(data, "float32", ("equalized", factor.tobytes()), lambda rows, _: rows * factor, is_pure=True)


def scaled_weights(layer: Layer, before: np.ndarray | None, behind: np.ndarray) -> Constant:
    outputs = np.resize(behind, layer.outputs)
    inputs = np.ones(layer.channels, np.float32) if before is None else before
    group_of = np.arange(layer.outputs) // (layer.outputs // layer.groups)

    def scale(rows: np.ndarray, first_row: int) -> np.ndarray:
        if layer.is_depthwise:
            return rows * (outputs / inputs[group_of])
        own = slice(first_row, first_row + len(rows))
        ratios = outputs[own, None] / inputs.reshape(layer.groups, -1)[group_of[own]]
        return rows * ratios.reshape(len(rows), *(1,) * (rows.ndim - 2), -1)

    return Mapped(layer.weights, "float32", ("equalized", inputs.tobytes(), outputs.tobytes()), scale, is_pure=True)
