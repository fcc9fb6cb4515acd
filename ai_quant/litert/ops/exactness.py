"""The integer ops that have little or nothing to round where their operands lie on their result's grid."""

from ai_quant.litert.model.graph import Op

_SUMS = ("ADD", "SUB")
_RECTIFIERS = ("RELU", "RELU6")
LEAKY = ("PRELU", "LEAKY_RELU")  # exact on positive values only


def exact_operands(op: Op) -> tuple[int, ...]:
    """Return the operands whose scales must be multiples of the result's for that. They are the op's first ones."""
    if op.kind in _SUMS:
        return op.inputs
    return op.inputs[:1] if op.kind in (*_RECTIFIERS, *LEAKY) else ()
