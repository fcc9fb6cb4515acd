"""What the first layer of a model, and the simple ops before it, tell of the values that an input expects.

Training leaves a layer's outputs with a spread near 1, and often with a mean near 0.
"""

import math
from dataclasses import dataclass

import numpy as np

from ai_quant.litert.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.litert.model.qparams import Decoded
from ai_quant.litert.ops.table import BIASED_LAYERS

_MOVERS = ("PAD", "PADV2", "MIRROR_PAD", "RESHAPE", "TRANSPOSE", "EXPAND_DIMS", "SQUEEZE", "ADD", "SUB")
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV")
_LAYERS = tuple(kind for kind in BIASED_LAYERS if kind != "TRANSPOSE_CONV")  # whose data is their first input
_MOST_WEIGHTS = 1 << 18  # enough to tell their typical size
_MAX_OPS_BEFORE_LAYER = 8
_LEAST_CHANNELS = 16  # with fewer, the biases fit some mean by chance
_LEAST_EXPLAINED = 0.5  # of the power of the biases


@dataclass(frozen=True, eq=False)
class FirstLayer:
    """The model first standardizes its input as `x * scale + offset`, and its first layer reads the result."""

    op: Op
    scale: np.ndarray
    offset: np.ndarray
    gain: float  # by which the layer widens the spread of the standardized values
    mean: float  # of the standardized values that the layer's biases cancel, or else 0

    @property
    def whole_gain(self) -> float:
        """By how much the spread widens from the input itself to the layer's outputs."""
        return self.gain * float(np.sqrt(np.mean(self.scale**2)))

    @property
    def standardizes_each_feature(self) -> bool:
        """Whether the model holds the mean and the spread of each feature, and so states their ranges."""
        return self.scale.size > 1 and self.offset.size > 1


def first_layer(graph: Graph, tensor: Tensor) -> FirstLayer | None:
    """Return the layer that reads an input, if only simple ops lie before it."""
    scale, offset, current = standardization(graph, tensor)
    gain = 1.0
    for _ in range(_MAX_OPS_BEFORE_LAYER):
        op = _only_reader(graph, current)
        if op is None:
            return None
        if op.kind in (*_LAYERS, "MUL", "DIV"):
            weights = _real_rows(graph, op.input(1)) if op.input(0) == current else None
            if weights is None:
                return None
            typical = float(np.sqrt(np.mean(weights**2)))
            if not 0 < typical < np.inf:
                return None
            if op.kind in _LAYERS:
                shape = graph.tensors[op.inputs[1]].shape
                summed_axes = shape[1:-1] if op.kind == "DEPTHWISE_CONV_2D" else shape[1:]
                mean = _cancelled_mean(graph, op, weights) / gain
                return FirstLayer(op, scale, offset, gain * typical * math.sqrt(math.prod(summed_axes)), mean)
            gain *= typical if op.kind == "MUL" else 1 / typical
        elif op.kind not in _MOVERS:
            return None
        current = op.outputs[0]
    return None


def typical_bias(graph: Graph) -> float:
    """Return the size of a middling layer's biases. Folded batch norms leave them near 1, and training far less."""
    biases = (_real_rows(graph, op.input(2)) for op in graph.ops(*_LAYERS))
    sizes = [np.sqrt(np.mean(bias**2)) for bias in biases if bias is not None and bias.any()]
    return float(np.median(sizes)) if sizes else 0.0


def _only_reader(graph: Graph, tensor: int) -> Op | None:
    readers = [op for op in graph.consumers(tensor) if op.kind != "SHAPE"]
    return readers[0] if len(readers) == 1 and readers[0].outputs else None


def standardization(graph: Graph, tensor: Tensor) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the scale and the offset that arithmetic with constants gives an input, and the tensor that results."""
    scale = np.ones(())
    offset = np.zeros(())
    current = tensor.id
    while (op := _only_reader(graph, current)) and op.kind in _ARITHMETIC and len(op.inputs) == 2:
        is_swapped = op.inputs[1] == current
        other = op.inputs[0 if is_swapped else 1]
        values = _real_rows(graph, other)
        if values is None or (is_swapped and op.kind in ("SUB", "DIV")) or not _is_per_feature(values, tensor):
            break
        if op.kind in ("MUL", "DIV"):
            if not values.all():
                break
            factor = values if op.kind == "MUL" else 1 / values
            scale = scale * factor
            offset = offset * factor
        else:
            offset = offset + (values if op.kind == "ADD" else -values)
        current = op.outputs[0]
    return scale, offset, current


def _is_per_feature(values: np.ndarray, tensor: Tensor) -> bool:
    """Return whether a constant is finite, and applies to the input without changing its shape."""
    sizes = zip(values.shape[::-1], tensor.shape[::-1], strict=False)
    fits = values.ndim <= len(tensor.shape) and all(size in (1, own) for size, own in sizes)
    return fits and bool(np.isfinite(values).all())


def _cancelled_mean(graph: Graph, layer: Op, weights: np.ndarray) -> float:
    """Return the input value at which the layer's outputs are nearest to 0, as a folded batch norm leaves them."""
    bias = _real_rows(graph, layer.input(2))
    if bias is None or layer.kind == "DEPTHWISE_CONV_2D" or min(bias.size, len(weights)) < _LEAST_CHANNELS:
        return 0.0
    count = min(bias.size, len(weights))
    sums = weights.reshape(len(weights), -1).sum(1)[:count]
    biases = bias.reshape(-1)[:count]
    product = float(sums @ biases)
    if not product**2 > _LEAST_EXPLAINED * (sums @ sums) * (biases @ biases):
        return 0.0
    return -product / float(sums @ sums)


def _real_rows(graph: Graph, tensor: int) -> np.ndarray | None:
    """Return the first rows of a constant as real values. It may lie behind a DEQUANTIZE."""
    producer = graph.producers.get(tensor)
    stored = producer.input(0) if producer and producer.kind == "DEQUANTIZE" else tensor
    constant = graph.constant(stored)
    if stored == ABSENT or constant is None:
        return None
    qparams = graph.tensors[stored].qparams
    if constant.dtype == "int8" and qparams and qparams.details is None and len(constant.shape) > 1:
        constant = Decoded(constant, qparams)
    if constant.dtype not in ("float32", "float16"):
        return None
    if constant.size <= _MOST_WEIGHTS:
        return constant.values().astype(np.float64)
    count = max(1, _MOST_WEIGHTS * constant.row_count // constant.size)
    return constant.rows(0, count).astype(np.float64)
