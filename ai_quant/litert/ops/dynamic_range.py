"""Find the layers whose small values matter, which a dynamic op, with one scale for a row, would lose."""

from functools import partial

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.table import LAYERS, OPS

_POWERS = ("SQUARE", "POW", "COMPLEX_ABS")
_AVERAGES = ("SUM", "MEAN", "AVERAGE_POOL_2D")
_ADDING = ("ADD", "SUB", *_AVERAGES, "SQRT", "ABS", "NEG", "RFFT2D", "REAL", "IMAG")
_LARGEST_FILTER = 1 << 16  # weights; more are learned, and are not worth reading to find that out


def wide_range_layers(graph: Graph) -> set[int]:
    """Return the ids of the layers that read a power or an exponential, that feed a LOG one, or that make moments."""
    widened = [i for op in graph.ops(*_POWERS, "MUL", "EXP") if op.kind == "EXP" or _is_power(op) for i in op.outputs]
    found = list(graph.downstream(widened, partial(_keeps_range, graph)))
    found += (layer for log in graph.ops("LOG") for layer in power_layers(graph, log, log.inputs[0]))
    found += (op for difference in graph.ops("SUB") for op in moment_ops(graph, difference))
    return {op.origin for op in found if op.kind in LAYERS}


def power_layers(graph: Graph, op: Op, operand: int) -> list[Op]:
    """Return the layers that sum the powers in an operand of `op`, and for a LOG also those that make them.

    Both occur in the front ends of audio models: a Fourier basis, its power, a mel filter bank, and a logarithm.
    """

    def is_front_end(other: Op) -> bool:
        return _is_linear_layer(other) or _is_power(other) or _keeps_range(graph, other)

    def reads_power(layer: Op) -> bool:
        return any(map(_is_power, graph.upstream(layer.inputs, partial(_keeps_range, graph))))

    if op.kind == "LOG":
        front_end = list(graph.upstream([operand], is_front_end))
        return list(filter(_is_linear_layer, front_end)) if any(map(_is_power, front_end)) else []
    layers = filter(_is_linear_layer, graph.upstream([operand], partial(_keeps_range, graph)))
    return list(filter(reads_power, layers))


def moment_ops(graph: Graph, difference: Op) -> list[Op]:
    """Return the ops that make the two terms, if the SUB is mean(x * y) - mean(x) * mean(y), in either order."""
    for first, second in (difference.inputs[:2], difference.inputs[1::-1]):
        between, product = _back_to_source(graph, second)
        if not (product and _is_product(graph, product)):
            continue
        factors = [_back_to_source(graph, i)[0] for i in product.inputs if not graph.constant(i)]
        averaging, inner = _back_to_source(graph, first)
        is_averaged = all(any(_averages(graph, op) for op in ops) for ops in (averaging, *factors))
        if inner and _is_product(graph, inner) and is_averaged:
            return list(dict.fromkeys([*averaging, inner, *between, product, *(op for ops in factors for op in ops)]))
    return []


def _back_to_source(graph: Graph, tensor: int) -> tuple[list[Op], Op | None]:
    """Return the chain of ops that average, scale or move values into a tensor, and the op before them."""
    chain = []
    op = graph.producers.get(tensor)
    while op:
        computed = [i for i in op.inputs if i in graph.producers and graph.tensors[i].is_float]
        is_affine = op.kind in ("ADD", "MUL", "DIV") or (op.kind in OPS and OPS[op.kind].keeps_values)
        if len(computed) != 1 or not (is_affine or _averages(graph, op)):
            break
        chain.append(op)
        op = graph.producers[computed[0]]
    return chain, op


def _averages(graph: Graph, op: Op) -> bool:
    """Tell whether the op takes a mean, perhaps as a layer whose weights are a window such as a box or a bell."""
    weights = graph.constant(op.inputs[1]) if _is_linear_layer(op) else None
    return op.kind in _AVERAGES or bool(weights and weights.size <= _LARGEST_FILTER and weights.bounds()[0] >= 0)


def _keeps_range(graph: Graph, op: Op) -> bool:
    is_scaling = op.kind in ("MUL", "DIV") and any(graph.tensors[i].is_constant for i in op.inputs)
    return is_scaling or op.kind in _ADDING or (op.kind in OPS and OPS[op.kind].keeps_values)


def _is_linear_layer(op: Op) -> bool:
    return op.kind in LAYERS and not op.fused_activation


def _is_power(op: Op) -> bool:
    return op.kind in _POWERS or (op.kind == "MUL" and len(set(op.inputs)) == 1)


def _is_product(graph: Graph, op: Op) -> bool:
    return _is_power(op) or (op.kind == "MUL" and not any(map(graph.constant, op.inputs)))
