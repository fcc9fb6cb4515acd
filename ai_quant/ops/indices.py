"""Floats that become indices, sizes or token ids. One that is rounded picks another row, so it must stay exact."""

from ai_quant.model.graph import ABSENT, Graph, Op
from ai_quant.ops.links import Link
from ai_quant.ops.stored_weights import STORED_WEIGHTS, TABLE_READERS
from ai_quant.ops.table import COMPARISONS, OPS

_INDEX_TYPES = ("int32", "int64", "int16", "uint32")  # a cast to 8 bits makes pixels
_ROUNDINGS = ("FLOOR", "CEIL", "ROUND")


def index_floats(graph: Graph, links: list[Link]) -> set[int]:
    """Return the float tensors from which a CAST computes integers, back to the nearest layers and inputs."""
    casts = (op for op in graph.ops("CAST") if graph.tensors[op.outputs[0]].dtype in _INDEX_TYPES)
    pending = [op.inputs[0] for op in casts]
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
        if maker and not (_is_layer(maker) or maker.called_subgraphs):
            pending += maker.inputs
    return found


def index_ops(graph: Graph, floats: set[int]) -> list[Op]:
    """Return the ops that compute these floats, that compare them, or that take their fractions."""
    makers = (graph.producers.get(tensor) for tensor in sorted(floats))
    ops = [op for op in makers if op and not _is_layer(op)]
    computed = [tensor for tensor in sorted(floats) if not graph.tensors[tensor].is_constant]
    ops += [op for tensor in computed for op in graph.consumers(tensor) if op.kind in COMPARISONS]
    for rounding in [op for op in ops if op.kind in _ROUNDINGS]:
        ops += [op for op in graph.consumers(rounding.outputs[0]) if op.kind == "SUB"]
    return ops


def _is_layer(op: Op) -> bool:
    if op.kind in (*TABLE_READERS, "EMBEDDING_LOOKUP"):
        return False  # its table may hold the indices themselves
    return op.kind in STORED_WEIGHTS or (op.kind in OPS and OPS[op.kind].weight is not None)
