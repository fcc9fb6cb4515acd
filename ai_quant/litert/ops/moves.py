"""Follow values through reshapes and transposes, by moving an array of marks as the ops would move the values."""

import numpy as np

from ai_quant.litert.model.graph import Graph, Op

MOST_TRACED_VALUES = 1 << 22


def moved(graph: Graph, op: Op, marks: np.ndarray) -> np.ndarray | None:
    """Return the marks as the op's result has them, or None if the file's shapes or axes do not fit.

    Any op but a TRANSPOSE is taken to keep their order.
    """
    result = graph.tensors[op.outputs[0]]
    if result.size != marks.size:
        return None
    if op.kind == "TRANSPOSE":
        order = graph.constant(op.input(1))
        if order is None or sorted(order.values().tolist()) != list(range(marks.ndim)):
            return None
        marks = marks.transpose(order.values())
    return marks.reshape(result.shape)
