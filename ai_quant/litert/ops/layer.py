"""A view of a convolution or a fully connected op, which hides how each kind lays out its weights."""

from dataclasses import dataclass

import numpy as np

from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.ops.table import BIASED_LAYERS, OPS
from ai_quant.litert.ops.window import Window


@dataclass(frozen=True)
class Layer:
    """A convolution or a fully connected op with constant float weights."""

    op: Op
    source: int  # the tensor that the weights are applied to
    weights: Constant
    bias_at: int  # the position of the bias among the inputs
    groups: int
    window: Window | None  # of a convolution

    @classmethod
    def of(cls, graph: Graph, op: Op) -> "Layer | None":
        """Return the op as a Layer, or None unless its input is computed and its weights and bias are constant."""
        if op.kind not in BIASED_LAYERS:
            return None
        spec = OPS[op.kind]
        weights = graph.constant(op.input(1))
        if not weights or weights.dtype != "float32" or len(weights.shape) != spec.weight_rank:
            return None
        source = graph.tensors[op.input(spec.data_position)]
        if not source.is_float or not source.shape or source.is_constant:
            return None
        bias = op.input(spec.bias_position)
        if bias != ABSENT and not graph.constant(bias):
            return None
        if op.kind == "FULLY_CONNECTED":
            groups = 1
        elif op.kind == "DEPTHWISE_CONV_2D":
            groups = source.shape[-1]
        else:
            groups = source.shape[-1] // weights.shape[-1]
        layer = cls(op, source.id, weights, spec.bias_position, groups, Window.of(graph, op))
        return layer if groups and layer.outputs % groups == 0 else None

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
        """The number of output channels."""
        return self.weights.shape[3 if self.is_depthwise else 0]

    @property
    def channels(self) -> int:
        """The number of input channels."""
        return self.groups * (1 if self.is_depthwise else self.weights.shape[-1])

    def grouped(self, values: np.ndarray) -> np.ndarray:
        """Reshape weights from the file's layout to [group, output, tap, input]."""
        if self.is_depthwise:
            return values.reshape(-1, self.groups, self.outputs // self.groups, 1).transpose(1, 2, 0, 3)
        return values.reshape(self.groups, self.outputs // self.groups, -1, values.shape[-1])

    def ungrouped(self, values: np.ndarray) -> np.ndarray:
        """Reshape weights from [group, output, tap, input], or [group, output, tap * input], to the file's layout."""
        by_output = values.reshape(self.outputs, -1)
        return (by_output.T if self.is_depthwise else by_output).reshape(self.weights.shape)
