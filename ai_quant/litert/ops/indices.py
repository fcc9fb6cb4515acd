"""Floats that become indices, sizes, token ids or counts. Rounding one picks another row, so it must be exact."""

from collections.abc import Callable, Iterable, Mapping

from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.ops.links import Link
from ai_quant.litert.ops.stored_weights import STORED_WEIGHTS, TABLE_READERS
from ai_quant.litert.ops.table import COMPARISONS, OPS

_INDEX_TYPES = ("int32", "int64", "int16", "uint32")  # a cast to 8 bits makes pixels
_COUNT_TYPES = ("int32", "int64")  # a cast from 16 bits makes sound
_ROUNDINGS = ("FLOOR", "CEIL", "ROUND")
_DIVISIONS = ("FLOOR_DIV", "FLOOR_MOD")
_FEW_LEVELS = 64  # a rounding to more makes pixels, or imitates int8, and one level more or less is mere noise there


def find_indices(
    graph: Graph, links: list[Link], ranges: Mapping[str, tuple[float, float]]
) -> tuple[set[int], list[Op]]:
    """Return the float tensors that must be exact, back to the nearest layers and inputs, and the ops that must be.

    Those ops compute the tensors, compare them, or take their fractions.
    """

    def has_few_levels(rounding: Op) -> bool:
        bounds = ranges.get(graph.tensors[rounding.outputs[0]].label)
        return bounds is not None and bounds[1] - bounds[0] < _FEW_LEVELS

    ends = [op for op in graph.ops("CAST") if graph.tensors[op.outputs[0]].dtype in _INDEX_TYPES]
    ends += [*graph.ops(*_DIVISIONS), *filter(has_few_levels, graph.ops(*_ROUNDINGS)), *_counting_ops(graph)]
    floats = float_sources(graph, links, (tensor for op in ends for tensor in op.inputs))
    makers = (graph.producers.get(tensor) for tensor in sorted(floats))
    ops = [*ends, *(op for op in makers if op and not is_layer(op))]
    computed = [tensor for tensor in sorted(floats) if not graph.tensors[tensor].is_constant]
    ops += [op for tensor in computed for op in graph.consumers(tensor) if op.kind in COMPARISONS]
    for rounding in [op for op in ops if op.kind in _ROUNDINGS]:
        ops += [op for op in graph.consumers(rounding.outputs[0]) if op.kind == "SUB"]
    return floats, ops


def _counting_ops(graph: Graph) -> list[Op]:
    """Return the ops that compare whole numbers held as floats, compute with their running sums, or take remainders."""
    casts = [op for op in graph.ops("CAST") if graph.tensors[op.inputs[0]].dtype in _COUNT_TYPES]
    roundings = list(graph.ops(*_ROUNDINGS, *_DIVISIONS))
    if not (casts or roundings):
        return []
    counts = _computed_from(graph, [*casts, *roundings])
    rounded = _computed_from(graph, roundings)
    sums = [op for op in graph.ops("CUMSUM") if op.inputs[0] in counts]
    found = [op for op in graph.ops(*COMPARISONS) if not counts.isdisjoint(op.inputs)]
    remainders = (op for op in graph.ops("SUB") if op.inputs[1] in rounded and op.inputs[0] not in rounded)
    found += [op for op in remainders if not graph.constant(op.inputs[0])]
    after = graph.downstream([op.outputs[0] for op in sums], through=lambda op: counts.issuperset(op.outputs))
    return [*found, *sums, *(op for op in after if not counts.isdisjoint(op.outputs))]


def _computed_from(graph: Graph, ops: list[Op]) -> set[int]:
    """Return the float results of these ops, and all floats that follow from them with only constants and scalars."""
    found = {tensor for op in ops for tensor in op.outputs if graph.tensors[tensor].is_float}
    for op in graph.ops():
        if found.isdisjoint(op.inputs) or is_layer(op) or op.called_subgraphs:
            continue
        others = (graph.tensors[i] for i in op.inputs if i != ABSENT and i not in found)
        if all(tensor.is_constant or tensor.size == 1 or not tensor.is_float for tensor in others):
            found.update(i for i in op.outputs if i != ABSENT and graph.tensors[i].is_float)
    return found


def is_layer(op: Op) -> bool:
    """Tell whether the op applies weights to its input. A lookup does not, and its table may hold indices."""
    if op.kind in (*TABLE_READERS, "EMBEDDING_LOOKUP"):
        return False
    return op.kind in STORED_WEIGHTS or (op.kind in OPS and OPS[op.kind].weight is not None)


def float_sources(
    graph: Graph, links: list[Link], tensors: Iterable[int], is_end: Callable[[Op], bool] = is_layer
) -> set[int]:
    """Return the float tensors that these are computed from, themselves included, back to the ops that are ends."""
    pending = list(tensors)
    linked = {tensor: link for link in links for _, tensor in link}
    found: set[int] = set()
    # Unlike Graph.upstream, this walk follows links from one subgraph into another.
    while pending:
        tensor = pending.pop()
        if tensor == ABSENT or tensor in found or not graph.tensors[tensor].is_float:
            continue
        found.add(tensor)
        pending += [other for _, other in linked.get(tensor, ())]
        maker = graph.producers.get(tensor)
        if maker and not (is_end(maker) or maker.called_subgraphs):
            pending += maker.inputs
    return found
