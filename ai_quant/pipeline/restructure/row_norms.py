"""Write a norm in two stages, for rows whose sizes differ too much for one scale.

Squares span twice the bits of their values, so even int16 rounds those of ordinary rows to zero beside a huge row.
A norm ignores any positive gain on a row. So the first stage divides each row by roughly its own spread, and the second
normalizes that, which also cancels the first stage's errors. Each stage may have a precision of its own.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.schema import schema
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.restructure.norm_matching import Norm, find_norms
from ai_quant.pipeline.restructure.writer import OpWriter, Rewrite

ROTATED_KINDS = ("REDUCE_MAX", "RSQRT", "MUL", "MEAN")  # the ops of a norm of rotated rows
WHY = "its norm scales each row before it squares it, so that the squares of small rows survive"
_GAIN_OPS = 5  # between a row and its rough gain


def write_int16_norms(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Write each norm whose rules are int16 in two stages."""
    edit = Rewrite(calibrated)
    for norm in _int16_norms(calibrated):
        writer = OpWriter(edit, norm.last, "int16")
        unit = normalize(writer, norm, norm.source, is_rotated=False)
        # Even a gamma of ones stays, since equalization can put its factors there.
        writer.add("MUL", [unit, norm.gamma])
        if norm.beta.any():
            writer.add("ADD", [writer.last, norm.beta])
        writer.finish(WHY)
    return edit.finish_calibrated()


def _int16_norms(calibrated: CalibratedGraph) -> Iterator[Norm]:
    for norm in find_norms(calibrated):
        is_given = any(calibrated.is_given(tensor) for op in norm.ops for tensor in op.operands)
        if all(map(calibrated.is_int16, (norm.root, norm.last))) and not (is_given or norm.has_flat_rows):
            yield norm


def normalize(writer: OpWriter, norm: Norm, source: int, is_rotated: bool) -> int:
    """Write the rows of `source` over their root mean square, and return that tensor.

    Rotated rows are centred already, and reach about as far below zero as above it.
    The first stage falls under the rule of the norm's square root, and the second under that of its last op.
    """

    def reduced(kind: str, tensor: int) -> int:
        return writer.add(kind, [tensor, np.array([-1], np.int32)], schema.ReducerOptionsT(keepDims=True), channels=1)

    with writer.standing_for(norm.root):
        spread = reduced("REDUCE_MAX", source)
        if not is_rotated:
            spread = writer.add("SUB", [spread, reduced("REDUCE_MIN", source)])
        root = writer.add("RSQRT", [spread])
        if norm.mean and not is_rotated:
            source = writer.add("SUB", [source, reduced("MEAN", source)])
        scaled = writer.add("MUL", [source, writer.add("MUL", [root, root])])
    squares = writer.add("MUL", [scaled, scaled])
    gain = writer.add("RSQRT", [reduced("MEAN", squares)])
    return writer.add("MUL", [scaled, gain])


def gain_ops(graph: Graph, op: Op) -> list[Op]:
    """Return the ops that find each row's rough gain, if `op` is the product that ends a first stage."""
    if op.kind != "MUL" or op.made_from is None:
        return []
    ops = list(islice(graph.upstream(op.inputs[1:], borders=op.inputs[:1]), _GAIN_OPS))
    return ops if any(other.kind == "REDUCE_MAX" and other.inputs[0] == op.inputs[0] for other in ops) else []
