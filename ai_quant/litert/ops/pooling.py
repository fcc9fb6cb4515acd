"""Find the tensors that reach a model's outputs only as averages over a whole picture, as in a classifier.

Rounding errors cancel in such an average. Errors that lean one way do not, so they matter far more there.
"""

from ai_quant.litert.model.graph import Graph, Op


def pooled_tensors(graph: Graph) -> set[int]:
    """Return the tensors from which every way to an output leads through a global average."""
    pooled: set[int] = set()
    for op in reversed(list(graph.ops(virtual=True))):
        for tensor in op.outputs:
            readers = graph.consumers(tensor)
            if readers and all(_is_global_average(graph, reader) or _only_feeds(reader, pooled) for reader in readers):
                pooled.add(tensor)
    return pooled


def _only_feeds(op: Op, tensors: set[int]) -> bool:
    return bool(op.outputs) and tensors.issuperset(op.outputs)


def _is_global_average(graph: Graph, op: Op) -> bool:
    if op.kind not in ("MEAN", "AVERAGE_POOL_2D"):
        return False
    shape = graph.tensors[op.inputs[0]].shape
    result = graph.tensors[op.outputs[0]]
    return len(shape) == 4 and shape[1] * shape[2] > 1 and result.size == shape[0] * shape[3]
