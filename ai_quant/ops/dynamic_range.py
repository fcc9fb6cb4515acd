"""Find the layers whose values span so many decades that a dynamic op, with a scale for a row, loses the small ones."""

from ai_quant.model.graph import Graph, Op
from ai_quant.ops.table import LAYERS, OPS

_POWERS = ("SQUARE", "POW", "COMPLEX_ABS")
_ADDING = ("ADD", "SUB", "SUM", "MEAN", "SQRT", "ABS", "NEG", "AVERAGE_POOL_2D", "RFFT2D", "REAL", "IMAG")


def wide_range_layers(graph: Graph) -> set[int]:
    """Return the ids of the layers that read a power or an exponential, or that make a power whose LOG is taken.

    Both occur in the front ends of audio models: a Fourier basis, its power, a mel filter bank, and a logarithm.
    """

    def keeps_range(op: Op) -> bool:
        is_scaling = op.kind in ("MUL", "DIV") and any(graph.tensors[i].is_constant for i in op.inputs)
        return is_scaling or op.kind in _ADDING or (op.kind in OPS and OPS[op.kind].keeps_values)

    def is_front_end(op: Op) -> bool:
        is_linear_layer = op.kind in LAYERS and not op.option("fusedActivationFunction")
        return is_linear_layer or _is_power(op) or keeps_range(op)

    widened = [i for op in graph.ops(*_POWERS, "MUL", "EXP") if op.kind == "EXP" or _is_power(op) for i in op.outputs]
    found = list(graph.downstream(widened, keeps_range))
    for log in graph.ops("LOG"):
        front_end = [op for op in graph.upstream(log.inputs, is_front_end) if is_front_end(op)]
        if any(map(_is_power, front_end)):
            found += front_end
    return {op.origin for op in found if op.kind in LAYERS}


def _is_power(op: Op) -> bool:
    return op.kind in _POWERS or (op.kind == "MUL" and len(set(op.inputs)) == 1)
