"""Move constants that are passed to a loop, a branch or a composite into it, where they can be quantized as weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op, Subgraph
from ai_quant.litert.ops.composites import COMPOSITE, has_kernel


def sink_constants(graph: Graph) -> Graph:
    """Sink the constants of one call at a time until none is left, so that they also reach nested loops."""
    while True:
        found = _next_sinkable(graph)
        if found is None:
            return graph
        graph = _sink(graph, *found)


def _next_sinkable(graph: Graph) -> tuple[Op, list[int]] | None:
    """Find a call that alone uses its subgraphs, and the positions of the constants that can move into them."""
    calls = Counter(index for op in graph.ops() for index in op.called_subgraphs)
    calls.update(signature.subgraph for signature in graph.entry_points)
    for op in graph.ops("WHILE", "IF", COMPOSITE):
        if all(calls[index] == 1 for index in op.called_subgraphs):
            positions = _sinkable(graph, op)
            if positions:
                return op, positions
    return None


def _sinkable(graph: Graph, op: Op) -> list[int]:
    """Return the positions among the called subgraphs' inputs that always hold one float constant."""
    arguments = op.inputs[1:] if op.kind == "IF" else op.inputs
    called = [graph.subgraphs[index] for index in op.called_subgraphs]
    if op.kind == COMPOSITE:
        # A runtime's own kernel counts on the operands being there.
        return [] if has_kernel(op) or len(called) != 1 else _matrix_operands(graph, op, called[0])
    if len(called) != 2 or any(len(subgraph.inputs) != len(arguments) for subgraph in called):
        return []
    positions = [p for p, tensor in enumerate(arguments) if graph.constant(tensor) and graph.tensors[tensor].is_float]
    if op.kind == "WHILE":
        body = called[1]
        return [
            p
            for p in positions
            if body.outputs[p : p + 1] == body.inputs[p : p + 1]
            and body.outputs.count(body.inputs[p]) == 1
            and not graph.consumers(op.outputs[p])
        ]
    return [p for p in positions if not any(subgraph.inputs[p] in subgraph.outputs for subgraph in called)]


def _matrix_operands(graph: Graph, composite: Op, body: Subgraph) -> list[int]:
    """Return the positions of a composite's float constants that only layers read, as their weights."""

    def is_weights(outer: int, inner: int) -> bool:
        readers = graph.consumers(inner)
        is_matrix = readers and all(op.kind == "FULLY_CONNECTED" and op.input(1) == inner for op in readers)
        return bool(is_matrix and graph.constant(outer) and graph.tensors[outer].is_float)

    return [p for p, pair in enumerate(zip(composite.inputs, body.inputs, strict=False)) if is_weights(*pair)]


def _sink(graph: Graph, op: Op, positions: list[int]) -> Graph:
    def without(tensors: Sequence[int], shift: int = 0) -> tuple[int, ...]:
        return tuple(tensor for p, tensor in enumerate(tensors, -shift) if p not in positions)

    edit = Edit(graph)
    is_loop = op.kind == "WHILE"
    shift = 1 if op.kind == "IF" else 0  # an IF's first input is its condition
    for order, index in enumerate(op.called_subgraphs):
        subgraph = graph.subgraphs[index]
        for position in positions:
            data = graph.constant(op.inputs[position + shift])
            assert data
            edit.make_constant(subgraph.inputs[position], data)
        outputs = without(subgraph.outputs) if is_loop and order == 1 else subgraph.outputs
        edit.set_subgraph(replace(subgraph, inputs=without(subgraph.inputs), outputs=outputs))
    shorter = replace(op, inputs=without(op.inputs, shift), outputs=without(op.outputs) if is_loop else op.outputs)
    edit.replace_op(op, [shorter], "its constant operands moved into the subgraphs that it calls")
    return edit.finish()
