"""How channels, the slices of the last axis, pass through ops."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ai_quant.model.constants import Constant
from ai_quant.model.graph import ABSENT, Graph, Op
from ai_quant.model.schema import schema
from ai_quant.ops.roles import Bias
from ai_quant.ops.table import OPS

FRESH = -1  # a channel that comes from no channel of the source
Routes = list[tuple[int, np.ndarray]]  # each source tensor, with its channel for every channel of the result

_SPATIAL = (
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
)
_RECTIFIERS = ("RELU", "RELU6", "RELU_N1_TO_1", "LEAKY_RELU", "PRELU")
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_GATES = ("LOGISTIC", "TANH", "RELU6", "RELU_0_TO_1", "RSQRT")


@dataclass(frozen=True)
class Layer:
    """A convolution or a fully connected op with float weights."""

    op: Op
    source: int
    weights: Constant
    bias_at: int
    groups: int

    @classmethod
    def of(cls, graph: Graph, op: Op) -> "Layer | None":
        if op.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"):
            return None
        bias_at, role = next((at, role) for at, role in enumerate(OPS[op.kind].inputs) if isinstance(role, Bias))
        source, weights = graph.tensors[op.input(role.input)], graph.constant(op.input(1))
        is_dense = op.kind == "FULLY_CONNECTED"
        if not (weights and weights.dtype == "float32" and len(weights.shape) == (2 if is_dense else 4)):
            return None
        has_usable_bias = op.input(bias_at) == ABSENT or graph.constant(op.input(bias_at))
        if not (source.is_float and source.shape and has_usable_bias) or source.is_constant:
            return None
        channels, depth = source.shape[-1], 1 if op.kind == "DEPTHWISE_CONV_2D" else weights.shape[-1]
        layer = cls(op, source.id, weights, bias_at, 1 if is_dense else channels // depth)
        return layer if layer.groups and layer.outputs % layer.groups == 0 else None

    @property
    def is_depthwise(self) -> bool:
        return self.op.kind == "DEPTHWISE_CONV_2D"

    @property
    def result(self) -> int:
        return self.op.outputs[0]

    @property
    def bias(self) -> int:
        return self.op.input(self.bias_at)

    @property
    def outputs(self) -> int:
        return self.weights.shape[3 if self.is_depthwise else 0]

    @property
    def channels(self) -> int:
        return self.groups * (1 if self.is_depthwise else self.weights.shape[-1])

    def grouped(self, values: np.ndarray) -> np.ndarray:
        """Weights as [group, output, tap, input]."""
        if self.is_depthwise:
            return values.reshape(-1, self.groups, self.outputs // self.groups, 1).transpose(1, 2, 0, 3)
        return values.reshape(self.groups, self.outputs // self.groups, -1, values.shape[-1])

    def ungrouped(self, values: np.ndarray) -> np.ndarray:
        """The way back, also from [group, output, tap * input]."""
        by_output = values.reshape(self.outputs, -1)
        return (by_output.T if self.is_depthwise else by_output).reshape(self.weights.shape)


def pointwise(activation: int = 0) -> Any:
    """The options of a depthwise convolution that gives each channel a gain and an offset."""
    steps = {"strideW": 1, "strideH": 1, "depthMultiplier": 1}
    return schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, fusedActivationFunction=activation, **steps)


def routes(graph: Graph, op: Op) -> Routes:
    """The operands whose channels, if scaled by positive factors, scale the result's alike.

    Constants among them must be scaled too. Operands that are not listed must stay as they are.
    """
    found = _routes(graph, op)
    # LiteRT works shapes out anew, so those in a file that runs can still be wrong.
    computed = ((graph.tensors[i].shape, channels) for i, channels in found if not graph.constant(i))
    return found if all(shape and channels.max() < shape[-1] for shape, channels in computed) else []


def _routes(graph: Graph, op: Op) -> Routes:
    result = graph.tensors[op.outputs[0]] if len(op.outputs) == 1 and op.inputs else None
    if not (result and result.is_float and result.shape and result.size):
        return []
    count, first = result.shape[-1], graph.tensors[op.inputs[0]]
    same = np.arange(count)

    def is_as_wide(tensor: int) -> bool:
        return graph.tensors[tensor].shape[-1:] == (count,)

    if op.kind in ("ADD", "SUB", "MAXIMUM", "MINIMUM"):
        return [(i, same) for i in op.inputs] if all(is_as_wide(i) or graph.constant(i) for i in op.inputs) else []
    if op.kind == "MUL" and op.inputs[0] != op.inputs[1]:
        carrier = max(op.inputs, key=lambda i: _carrying(graph, i))
        return [(carrier, same)] if is_as_wide(carrier) else []
    if op.kind == "CONCATENATION":
        if op.option("axis") % len(result.shape) != len(result.shape) - 1:
            return [(i, same) for i in op.inputs]
        widths = [graph.tensors[i].shape[-1] for i in op.inputs]
        starts = np.cumsum([0, *widths]).tolist()
        return [(i, _placed(width, start, count)) for i, width, start in zip(op.inputs, widths, starts, strict=False)]
    table = op.input(op.kind == "EMBEDDING_LOOKUP")
    if op.kind in ("EMBEDDING_LOOKUP", "GATHER") and not op.option("axis") and graph.constant(table):
        return [(table, same)] if len(graph.tensors[table].shape) > 1 else []
    if not (first.shape and first.size):
        return []
    if op.kind in _RESHAPES:
        return [(first.id, same % first.shape[-1])] if count % first.shape[-1] == 0 else []
    if op.kind in ("PAD", "MIRROR_PAD") and (padding := graph.constant(op.inputs[1])):
        before, after = padding.values()[-1].tolist()
        return [(first.id, _placed(first.shape[-1], before, count))] if op.kind == "PAD" or not before + after else []
    if op.kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN") and (axes := graph.constant(op.inputs[1])):
        return [] if len(first.shape) - 1 in axes.values().reshape(-1) % len(first.shape) else [(first.id, same)]
    is_on_channels = op.kind in _RECTIFIERS or (op.kind in _SPATIAL and len(first.shape) == 4)
    return [(first.id, same)] if is_on_channels and is_as_wide(first.id) else []


def clips(op: Op) -> bool:
    """Whether its result has limits other than zero, which a factor would move."""
    fused = op.option("fusedActivationFunction")
    return op.kind in ("RELU6", "RELU_N1_TO_1") or fused not in (0, schema.ActivationFunctionType.RELU)


def _carrying(graph: Graph, tensor: int) -> tuple[bool, int, bool]:
    """Ranks the operands of a product: the signal comes before a constant or a gate."""
    own, producer = graph.tensors[tensor], graph.producers.get(tensor)
    return not own.is_constant, own.size, not (producer and producer.kind in _GATES)


def _placed(width: int, start: int, count: int) -> np.ndarray:
    channels = np.arange(count) - start
    return np.where((channels >= 0) & (channels < width), channels, FRESH)
