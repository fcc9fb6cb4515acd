"""What a walk back from the outputs tells of each tensor's use, and so of which errors in it matter."""

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.activations import FLAT_OUTSIDE
from ai_quant.litert.ops.roles import Shared
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.restructure.row_norms import gain_ops

_TOLERANT = ("ADD", "SUB", "MUL", "PRELU", "LEAKY_RELU", "SOFTMAX", *FLAT_OUTSIDE)
_MIXING = ("MEAN", "SUM", "L2_NORMALIZATION")  # like layers, they pass no single value on
_PICKS = ("SLICE", "STRIDED_SLICE", "GATHER")


class TensorUses:
    """The findings on all tensors of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.has_class_token = any(_picks_first_row(graph, op) for op in graph.ops(*_PICKS))
        # A norm's second stage cancels any error in the gain of its first, so these ops depend on no value.
        self.gain_ops = {other for op in graph.ops("MUL") for other in gain_ops(graph, op)}
        self._reaching_output: set[int] = set()
        for op in reversed(list(graph.ops(virtual=True))):
            self._note_output_path(op)

    def reaches_output(self, tensor: int) -> bool:
        """Tell whether the tensor's rare extremes may be the very thing that a user looks for."""
        return tensor in self._reaching_output

    def _note_output_path(self, op: Op) -> None:
        """Mark the op's inputs if a single extreme value of theirs can reach an output, or an op that needs it."""
        spec = OPS.get(op.kind)
        if op.kind in _MIXING or (spec is not None and spec.weight is not None):
            return
        if op in self.gain_ops and op.kind.startswith("REDUCE"):
            return
        is_moving = spec is not None and any(isinstance(role, Shared) for role in spec.outputs)
        is_tolerant = is_moving or op.kind in _TOLERANT
        if not is_tolerant or not self._reaching_output.isdisjoint(op.outputs):
            self._reaching_output.update(op.inputs)


def _picks_first_row(graph: Graph, op: Op) -> bool:
    """Tell whether the op takes the first of several rows and no other, as for a transformer's class token."""
    source = graph.tensors[op.inputs[0]]
    start = graph.constant(op.input(1))
    is_one_row = source.shape[-1:] == (graph.tensors[op.outputs[0]].size,) != (source.size,)
    return source.is_float and is_one_row and start is not None and not start.values().any()
