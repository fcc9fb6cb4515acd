"""Write a norm in two stages, for rows whose sizes differ too much for one scale.

Squares span twice the bits of their values, so even int16 rounds those of ordinary rows to zero beside a huge row.
A norm ignores any positive gain on a row. So the first stage divides each row by roughly its own spread, and the second
normalizes that, which also cancels the first stage's errors. Each stage may have a precision of its own.
"""

from itertools import islice

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.rewriter import Declined, Rewriter
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit
from ai_quant.pipeline.restructure.norm_matching import Norm, norm_around

ROTATED_KINDS = ("REDUCE_MAX", "RSQRT", "MUL", "MEAN")  # the ops of a norm of rotated rows
WHY = "its norm scales each row before it squares it, so that the squares of small rows survive"
_GAIN_OPS = 5  # between a row and its rough gain


def stage_int16_norm(op: Op, new: Rewriter[CalibratedEdit]) -> Declined | None:
    """norm(x)  ->  norm(x / (max(x) - min(x)))"""
    calibrated = new.edit.calibrated
    norm = norm_around(calibrated, op) if calibrated.is_int16(op) else None
    if not (norm and calibrated.is_int16(norm.last)):
        return Declined("it is not part of an int16 norm")
    is_given = any(calibrated.is_given(tensor) for part in norm.ops for tensor in part.operands)
    if norm.has_flat_rows or norm.is_rough or is_given:
        return Declined("its norm needs its epsilon, or has given scales")
    new.move_to(norm.last)
    # Even a gamma of ones stays, since equalization can put its factors there.
    scaled = new.add("MUL", [normalize(new, norm, norm.source, is_rotated=False), norm.gamma])
    if norm.beta.any():
        new.add("ADD", [scaled, norm.beta])
    return None


def normalize(new: Rewriter[CalibratedEdit], norm: Norm, source: int, is_rotated: bool) -> int:
    """Write the rows of `source` over their root mean square, and return that tensor.

    Rotated rows are centred already, and reach about as far below zero as above it.
    The first stage falls under the rule of the norm's square root, and the second under that of its last op.
    """
    with new.under_rule_of(norm.root):
        spread = new.reduce("REDUCE_MAX", source, [-1])
        if not is_rotated:
            spread = new.add("SUB", [spread, new.reduce("REDUCE_MIN", source, [-1])])
        root = new.add("RSQRT", [spread])
        if norm.mean and not is_rotated:
            source = new.add("SUB", [source, new.reduce("MEAN", source, [-1])])
        scaled = new.add("MUL", [source, new.add("MUL", [root, root])])
    squares = new.add("MUL", [scaled, scaled])
    gain = new.add("RSQRT", [new.reduce("MEAN", squares, [-1])])
    return new.add("MUL", [scaled, gain])


def gain_ops(graph: Graph, op: Op) -> list[Op]:
    """Return the ops that find each row's rough gain, if `op` is the product that ends a first stage."""
    if op.kind != "MUL" or op.made_from is None:
        return []
    ops = list(islice(graph.upstream(op.inputs[1:], borders=op.inputs[:1]), _GAIN_OPS))
    return ops if any(other.kind == "REDUCE_MAX" and other.inputs[0] == op.inputs[0] for other in ops) else []
