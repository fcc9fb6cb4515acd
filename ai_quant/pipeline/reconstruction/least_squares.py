"""The solver of the recovery steps `rounding` and `bias`, which compares the float and the quantized model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.data.augmentation import WANTED_PICTURES
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.qparams import Decoded, Encoded
from ai_quant.litert.ops import limits
from ai_quant.litert.ops.activations import rectifies
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.pooling import pooled_tensors
from ai_quant.litert.ops.roles import Slot
from ai_quant.litert.runtime.activation_cache import ActivationCache
from ai_quant.litert.runtime.by_segment import CachedInputs
from ai_quant.numerics import affine
from ai_quant.pipeline.params.plan import Plan
from ai_quant.pipeline.reconstruction.layer_solver import (
    Rows,
    bias_shift,
    gather_rows,
    matrix_of,
    round_weights,
    rows_wanted,
)

_ROWS_PER_COLUMN = 3  # on ResNet-18 at 4 bits, three gain 0.8 dB over one
MAX_COLUMNS = 4608  # a layer with more inputs per output keeps its rounding, as the work grows with their cube
_MAX_INT8_COLUMNS = 1152  # wider layers lose too little to int8 for that work to pay


@dataclass(frozen=True)
class LayerSolution:
    """New constants for a layer. What is None stays as the plan has it."""

    quantized_weights: np.ndarray | None
    bias: np.ndarray | None


class LeastSquaresSolver:
    """Makes each layer give the float model's result from the quantized model's input. Layers go by their op's id."""

    reads_quantized_inputs = True

    def __init__(self, plan: Plan, steps: Collection[str], fitted: Collection[int] = ()) -> None:
        self._plan = plan
        self._steps = steps
        self._pooled = pooled_tensors(plan.graph)
        self._layers = {layer.op.id: layer for layer in reconstructable_layers(plan) if layer.op.id not in fitted}

    def inputs(self) -> dict[int, list[int]]:
        return {op_id: [layer.source] for op_id, layer in self._layers.items()}

    def samples_wanted(self) -> float:
        """Return how many samples give each convolution of under 8 bits a few rows for each column of its weights."""
        wanted = [WANTED_PICTURES / 2]  # int8 gains nothing from the other half
        for layer in self._layers.values():
            if not self._is_int8(layer) and layer.op.kind == "CONV_2D":
                positions = self._plan.graph.tensors[layer.result].size / layer.outputs
                wanted += WANTED_PICTURES, _ROWS_PER_COLUMN * layer.weights.size / layer.outputs / max(positions, 1)
        return max(wanted)

    def solve(self, inputs: CachedInputs[int]) -> dict[int, LayerSolution]:
        assert inputs.quantized
        solutions = {}
        for op_id in inputs.ready:
            layer = self._layers[op_id]
            rows = self._rows(layer, inputs.floats, inputs.quantized)
            if rows and (solution := self._solve_layer(layer, rows)):
                solutions[op_id] = solution
        return solutions

    def apply(self, plan: Plan, solutions: Mapping[int, LayerSolution]) -> Plan:
        """Return `plan` with these solutions. Its float constants change too, since the QDQ form may keep those."""
        tensors = dict(plan.graph.tensors)
        ops = dict(plan.ops)
        for op_id in solutions.keys() & ops.keys():
            layer = self._layers[op_id]
            solution = solutions[op_id]
            encodings = dict(ops[op_id].encodings)
            done = []
            if solution.quantized_weights is not None:
                old = encodings[weight_slot(layer)]
                assert old.qparams
                weights = InMemory(solution.quantized_weights, old.dtype)
                encodings[weight_slot(layer)] = replace(old, data=weights)
                tensors[layer.op.inputs[1]] = replace(tensors[layer.op.inputs[1]], data=Decoded(weights, old.qparams))
                done.append("rounding")
            if solution.bias is not None:
                bias = InMemory(solution.bias)
                tensors[layer.bias] = replace(tensors[layer.bias], data=bias)
                old_bias = encodings.get(_bias_slot(layer))
                if old_bias and old_bias.qparams:
                    quantized_bias = Encoded(bias, old_bias.dtype, old_bias.qparams)
                    encodings[_bias_slot(layer)] = replace(old_bias, data=quantized_bias)
                done.append("bias")
            reason = f"{' and '.join(done)} fitted to the samples"
            ops[op_id] = replace(ops[op_id], encodings=encodings).because(reason)
        return replace(plan, graph=replace(plan.graph, tensors=tensors), ops=ops)

    def _rows(self, layer: Layer, floats: ActivationCache, quantized: ActivationCache) -> Rows | None:
        # Segments hand floats to each other, so the layer's own rounding of its input is still to come.
        encoding = self._plan.ops[layer.op.id].encodings.get(Slot(layer.op.id, False, 0))
        numbers = floats.numbers(layer.source)

        def pair_at(place: int) -> tuple[np.ndarray, np.ndarray]:
            return floats.value(layer.source, numbers[place]), quantized.value(layer.source, numbers[place])

        wanted = rows_wanted(layer, self._is_rounded(layer), self._is_int8(layer))
        return gather_rows(layer, pair_at, len(numbers), wanted, partial(_fake_quantize, encoding=encoding))

    def _is_int8(self, layer: Layer) -> bool:
        return self._plan.ops[layer.op.id].encodings[weight_slot(layer)].dtype == "int8"

    def _is_rounded(self, layer: Layer) -> bool:
        most_columns = _MAX_INT8_COLUMNS if self._is_int8(layer) else MAX_COLUMNS
        return "rounding" in self._steps and layer.weights.size // layer.outputs <= most_columns

    def _solve_layer(self, layer: Layer, rows: Rows) -> LayerSolution | None:
        op_plan = self._plan.ops[layer.op.id]
        encoding = op_plan.encodings[weight_slot(layer)]
        assert encoding.qparams and encoding.data
        scale = _per_output(layer, encoding.qparams.scale)
        zero_point = _per_output(layer, encoding.qparams.zero_point)
        weights = matrix_of(layer, layer.weights.values())
        corrects_bias = "bias" in self._steps and self._can_change_bias(layer)

        # `levels` are the quantized values less their zero points.
        if self._is_rounded(layer):
            low, high = op_plan.formats[weight_slot(layer)].quantized_range
            levels = round_weights(weights, rows, scale, (low - zero_point, high - zero_point), corrects_bias)
            quantized = np.ascontiguousarray(layer.ungrouped(levels + zero_point), np.int8)
        elif corrects_bias:
            levels = matrix_of(layer, encoding.data.values()) - zero_point
            quantized = None
        else:
            return None
        if not corrects_bias:
            return LayerSolution(quantized, None)
        bias = self._plan.graph.constant(layer.bias)
        assert bias
        is_gated = layer.result in self._pooled and _is_rectified(self._plan.graph, layer.op)
        rectified_bias = bias.values() if is_gated else None
        shift = bias_shift(weights, (levels * scale).astype(np.float32), rows, rectified_bias)
        return LayerSolution(quantized, self._shifted_bias(layer, shift))

    def _can_change_bias(self, layer: Layer) -> bool:
        """Tell whether the layer has a constant bias of its own, for which no override gives a spec."""
        graph = self._plan.graph
        is_own = graph.constant(layer.bias) is not None and graph.sole_consumer(layer.bias) is not None
        return is_own and _bias_slot(layer) not in self._plan.ops[layer.op.id].quant_specs

    def _shifted_bias(self, layer: Layer, shift: np.ndarray) -> np.ndarray:
        """Return the bias plus `shift`, kept within what the kernel's accumulator allows."""
        bias = self._plan.graph.constant(layer.bias)
        assert bias
        values = bias.values() + shift
        encoding = self._plan.ops[layer.op.id].encodings.get(_bias_slot(layer))
        if encoding and encoding.qparams:
            allowed = limits.MAX_QUANTIZED_BIAS.get(encoding.dtype, 0) * encoding.qparams.scale
            limit = np.maximum(allowed, np.abs(bias.values()))
            values = np.clip(values, -limit, limit)
        return np.asarray(values, np.float32)


def reconstructable_layers(plan: Plan) -> list[Layer]:
    """Return the layers with integer weights of their own, and a scale per output or one in all."""
    buffer_uses = plan.graph.buffer_uses()
    layers = []
    for op in plan.graph.ops():
        layer = Layer.of(plan.graph, op)
        # The outputs of a transposed convolution are no product of a window of its input with one matrix.
        if layer is None or op.kind == "TRANSPOSE_CONV" or buffer_uses[layer.weights.key] != 1:
            continue
        op_plan = plan.ops[op.id]
        slot = weight_slot(layer)
        encoding = op_plan.encodings.get(slot)
        if not (encoding and encoding.qparams and slot in op_plan.formats) or slot in op_plan.quant_specs:
            continue
        output_axis = 3 if layer.is_depthwise else 0
        if op_plan.formats[slot].axis in (None, output_axis) and encoding.dtype in ("int8", "int4", "int2"):
            layers.append(layer)
    return layers


def _fake_quantize(values: np.ndarray, encoding: Encoding | None) -> np.ndarray:
    """Return the values as an op sees them under `encoding`, if that has one scale, and else as they are."""
    if encoding is None or encoding.qparams is None or encoding.qparams.per_channel:
        return values
    scale = float(encoding.qparams.scale[0])
    zero_point = int(encoding.qparams.zero_point[0])
    return affine.dequantize(affine.quantize(values, scale, zero_point, encoding.dtype), scale, zero_point)


def _is_rectified(graph: Graph, op: Op) -> bool:
    """Tell whether a ReLU takes the op's result, by itself or in a sum."""
    if rectifies(op):
        return True
    reader = graph.sole_consumer(op.outputs[0], "ADD", "RELU", "RELU6")
    return reader is not None and op.kind != "ADD" and _is_rectified(graph, reader)


def _per_output(layer: Layer, values: np.ndarray) -> np.ndarray:
    """Return one value, or one for each output, as [group, output, 1]."""
    return np.resize(values, layer.outputs).reshape(layer.groups, -1, 1)


def weight_slot(layer: Layer) -> Slot:
    return Slot(layer.op.id, False, 1)


def _bias_slot(layer: Layer) -> Slot:
    return Slot(layer.op.id, False, layer.bias_at)
