"""Operands that hold the same bytes on two sides of a call or a variable, and so need one type and scale."""

from collections.abc import Hashable, Iterator

from ai_quant.base.disjoint import DisjointSets
from ai_quant.model.calls import StatePairs
from ai_quant.model.graph import ABSENT, Graph, Op
from ai_quant.ops.roles import Slot

CALLS = ("WHILE", "IF", "STABLEHLO_COMPOSITE")
End = tuple[Slot, int]  # an operand and its tensor
Link = list[End]


def ends(op: Op, is_output: bool) -> list[End]:
    tensors = op.outputs if is_output else op.inputs
    return [(Slot(op.id, is_output, position), tensor) for position, tensor in enumerate(tensors)]


def find_links(graph: Graph) -> list[Link]:
    """The links between float operands."""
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
    called = [graph.subgraphs[index] for index in op.called_subgraphs]
    arguments = [ends(op, False)[op.kind == "IF" :], *(ends(subgraph.input_op, True) for subgraph in called)]
    returning = called[1:] if op.kind == "WHILE" else called
    results = [ends(op, True), *(ends(subgraph.output_op, False) for subgraph in returning)]
    for sides in [arguments + results] if op.kind == "WHILE" else [arguments, results]:
        yield from zip(*sides, strict=False)


def loop_deciders(graph: Graph, links: list[Link]) -> set[int]:
    """The tensors inside loops that their conditions depend on. Rounding one could keep a loop from ending."""
    linked = {tensor: link for link in links for _, tensor in link}
    deciders: set[int] = set()
    for loop in graph.ops("WHILE"):
        inside = {tensor for index in subgraphs_under(graph, loop) for tensor in graph.subgraphs[index].tensors}
        pending = [tensor for index in loop.called_subgraphs[:1] for tensor in graph.subgraphs[index].outputs]
        seen = set()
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


def subgraphs_under(graph: Graph, op: Op) -> set[int]:
    """The subgraphs that an op calls, directly or not."""
    found, pending = set(), list(op.called_subgraphs)
    while pending:
        if (index := pending.pop()) not in found:
            found.add(index)
            pending += [inner for step in graph.subgraphs[index].ops for inner in step.called_subgraphs]
    return found


def ops_after(graph: Graph, tensor: int) -> set[int]:
    """The ids of the ops that depend on a tensor, with all ops of the subgraphs that they call."""
    found: set[int] = set()
    pending = [tensor]
    while pending:
        for op in graph.consumers(pending.pop()):
            if op.id not in found:
                found.add(op.id)
                found.update(
                    inner.id for index in subgraphs_under(graph, op) for inner in graph.subgraphs[index].all_ops
                )
                pending += [output for output in op.outputs if output != ABSENT]
    return found


def state_links(graph: Graph, state: StatePairs) -> list[Link]:
    """One link per piece of state, across all signatures that call it by one name."""
    links: dict[str, Link] = {}
    for entry in graph.entries:
        subgraph = graph.subgraphs[entry.subgraph]
        for source, result in state.get(entry.key, {}).items():
            links.setdefault(source, []).extend(
                end for end in ends(subgraph.output_op, False) if end[1] == entry.outputs[result]
            )
    for entry in graph.entries:
        inputs = ends(graph.subgraphs[entry.subgraph].input_op, True)
        for name in links.keys() & entry.inputs.keys():
            links[name].extend(end for end in inputs if end[1] == entry.inputs[name])
    return list(links.values())
