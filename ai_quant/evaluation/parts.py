"""Find the parts that a model computes apart and joins into an output, such as the scores beside the boxes."""

import numpy as np

from ai_quant.litert.model.graph import Graph

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE")
_MOST_VALUES = 1 << 22  # of an output that is cut into parts
_MOST_STEPS = 256  # ops that are followed back from an output


def parts_of(graph: Graph, tensor: int) -> np.ndarray:
    """Return, for each element of a tensor, the id of the tensor that it was joined from."""
    return _Parts(graph).of(tensor)


class _Parts:
    """Follows an output back through the ops that join and rearrange values."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._steps = 0

    def of(self, tensor: int) -> np.ndarray:
        """Return, for each element of a tensor, the id of the tensor that it was joined from."""
        shape = self._graph.tensors[tensor].shape
        if min(shape, default=0) < 0 or self._graph.tensors[tensor].size > _MOST_VALUES:
            return np.zeros(0, np.int64)
        self._steps += 1
        try:
            parts = self._from_inputs(tensor) if self._steps < _MOST_STEPS else None
        except ValueError:  # the stored shapes do not fit, as where they are known only in a run
            parts = None
        return parts if parts is not None and parts.shape == shape else np.broadcast_to(tensor, shape)

    def _from_inputs(self, tensor: int) -> np.ndarray | None:
        op = self._graph.producers.get(tensor)
        if op is None:
            return None
        if op.kind in ("CONCATENATION", "PACK"):
            parts = [self.of(i) for i in op.inputs]
            return np.stack(parts, op.option("axis")) if op.kind == "PACK" else np.concatenate(parts, op.option("axis"))
        if op.kind in _RESHAPES:
            return self.of(op.inputs[0]).reshape(self._graph.tensors[tensor].shape)
        order = self._graph.constant(op.input(1)) if op.kind == "TRANSPOSE" else None
        return self.of(op.inputs[0]).transpose(order.values().tolist()) if order else None
