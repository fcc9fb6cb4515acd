"""Drop ops whose results nothing reads."""

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.effects import is_pure


def drop_dead_ops(graph: Graph) -> Graph:
    """Return the graph without the pure ops that no output depends on."""
    dead = []
    live = {tensor for signature in graph.signatures for tensor in signature.outputs.values()}
    for subgraph in graph.subgraphs:
        live.update(subgraph.outputs)
        for op in reversed(subgraph.ops):
            if live.isdisjoint(op.outputs) and is_pure(graph, op):
                dead.append(op)
            else:
                live.update(op.inputs)
    if not dead:
        return graph
    edit = Edit(graph)
    for op in dead:
        edit.remove_op(op, "dropped: nothing reads its result")
    return edit.finish()
