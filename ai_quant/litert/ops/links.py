"""Operands that hold the same bytes on two sides of a call or a variable, and so need one type and scale."""

from collections.abc import Hashable, Iterator

from ai_quant.base.disjoint import DisjointSets
from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.ops.roles import Slot

CALLS = ("WHILE", "IF", "STABLEHLO_COMPOSITE")
End = tuple[Slot, int]  # an operand and its tensor
Link = list[End]


def ends(op: Op, is_output: bool) -> list[End]:
    """Return the op's outputs, or its inputs, each with its slot."""
    tensors = op.outputs if is_output else op.inputs
    return [(Slot(op.id, is_output, position), tensor) for position, tensor in enumerate(tensors)]


def find_links(graph: Graph) -> list[Link]:
    """Return the links between float operands, across calls and variables."""
    linked: DisjointSets[End] = DisjointSets()
    handles: DisjointSets[Hashable] = DisjointSets()
    for op in graph.ops(*CALLS):
        for link in _call_links(graph, op):
            linked.union(*link)
            handles.union(*(tensor for _, tensor in link))
    for op in graph.ops("VAR_HANDLE"):
        handles.union(op.outputs[0], (op.option("container") or b"", op.option("sharedName") or b""))
    first_access: dict[Hashable, End] = {}
    for op in graph.ops("READ_VARIABLE", "ASSIGN_VARIABLE"):
        end = ends(op, op.kind == "READ_VARIABLE")[-1]
        linked.union(first_access.setdefault(handles.find(op.inputs[0]), end), end)
    return [link for link in linked.sets() if all(t != ABSENT and graph.tensors[t].is_float for _, t in link)]


def _call_links(graph: Graph, op: Op) -> Iterator[tuple[End, ...]]:
    """Yield the operands that one call ties together, position by position."""
    called = [graph.subgraphs[index] for index in op.called_subgraphs]
    passed = ends(op, False)
    if op.kind == "IF":
        passed = passed[1:]  # the first input is the condition
    arguments = [passed, *(ends(subgraph.input_op, True) for subgraph in called)]
    returning = called[1:] if op.kind == "WHILE" else called
    results = [ends(op, True), *(ends(subgraph.output_op, False) for subgraph in returning)]
    if op.kind == "WHILE":  # the results of one round are the arguments of the next
        yield from zip(*arguments, *results, strict=False)
    else:
        yield from zip(*arguments, strict=False)
        yield from zip(*results, strict=False)


def loop_deciders(graph: Graph, links: list[Link]) -> set[int]:
    """Return the tensors inside loops that their conditions depend on. Rounding one could make a loop endless."""
    linked = {tensor: link for link in links for _, tensor in link}
    deciders: set[int] = set()
    for loop in graph.ops("WHILE"):
        inside = {tensor for index in graph.subgraphs_called([loop]) for tensor in graph.subgraphs[index].tensors}
        pending = [tensor for index in loop.called_subgraphs[:1] for tensor in graph.subgraphs[index].outputs]
        seen = set()
        # Unlike Graph.upstream, this walk follows links from one subgraph into another.
        while pending:
            tensor = pending.pop()
            if tensor in inside and tensor not in seen:
                seen.add(tensor)
                pending += [other for _, other in linked.get(tensor, ())]
                producer = graph.producers.get(tensor)
                if producer and producer.kind not in ("SHAPE", "RANK"):
                    pending += producer.inputs
        deciders |= seen
    return deciders


def ops_after(graph: Graph, tensor: int) -> set[int]:
    """Return the ids of the ops that depend on a tensor, and of all ops in the subgraphs that they call."""
    ops = list(graph.downstream([tensor]))
    for index in graph.subgraphs_called(ops):
        ops += graph.subgraphs[index].all_ops
    return {op.id for op in ops}


def state_links(graph: Graph, state: StatePairs) -> list[Link]:
    """Return one link for each piece of state, across all signatures that call it by one name."""
    links: dict[str, Link] = {}
    for signature in graph.entry_points:
        subgraph = graph.subgraphs[signature.subgraph]
        for source, result in state.get(signature.key, {}).items():
            links.setdefault(source, []).extend(
                end for end in ends(subgraph.output_op, False) if end[1] == signature.outputs[result]
            )
    for signature in graph.entry_points:
        inputs = ends(graph.subgraphs[signature.subgraph].input_op, True)
        for name in links.keys() & signature.inputs.keys():
            links[name].extend(end for end in inputs if end[1] == signature.inputs[name])
    return list(links.values())
