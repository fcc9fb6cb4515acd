"""Large constants of ops that have no kernel for quantized weights. They are stored behind a DEQUANTIZE."""

import math

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.roles import OpSpec, Weight

TABLE_READERS = ("GATHER", "GATHER_ND")
_LEAST_TABLE = 1024  # values; a smaller table is hardly worth an op
_LEAST_ROW = 64  # values; a scale and a zero point for each shorter row would undo much of the gain


def _table_axis(graph: Graph, op: Op) -> int:
    """Return the axis of a table's scales: that of its rows if those are long, and else that of its columns."""
    shape = graph.tensors[op.inputs[0]].shape
    rows = op.option("axis") % len(shape)
    if math.prod(shape) >= _LEAST_ROW * shape[rows]:
        return rows
    return min((axis for axis in range(len(shape)) if axis != rows), key=lambda axis: (shape[axis] == 1, shape[axis]))


STORED_WEIGHTS = {
    name: OpSpec(name, inputs, (), {})
    for name, inputs in {
        "GATHER": (Weight(_table_axis),),
        "GATHER_ND": (Weight(_table_axis),),
        "CONV_3D": (None, Weight(4)),
        "CONV_3D_TRANSPOSE": (None, Weight(3)),
    }.items()
}


def has_stored_weights(graph: Graph, op: Op) -> bool:
    """Return whether the op is a 3D convolution, or reads rows of a large constant table of floats."""
    if op.kind not in TABLE_READERS:
        return op.kind in STORED_WEIGHTS
    table = graph.tensors.get(op.input(0))
    if table is None or not table.is_float or len(table.shape) < 2 or table.size < _LEAST_TABLE:
        return False
    maker = graph.producers.get(table.id)
    if maker and maker.kind == "DEQUANTIZE":  # as in a float16 model
        table = graph.tensors[maker.inputs[0]]
    return table.dense is not None and "float" in table.dtype
