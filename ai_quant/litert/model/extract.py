"""Cut some ops out of a graph, as a model of their own. Tensors and ops keep their ids."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ai_quant.litert.model.graph import ABSENT, Graph, Op, Subgraph


class Part(NamedTuple):
    """Some ops in running order, and the tensors that they are to return."""

    ops: Sequence[Op]
    outputs: Sequence[int]


def extract(graph: Graph, ops: Sequence[Op], outputs: Sequence[int]) -> Graph:
    """Return a model that runs `ops` and returns `outputs`. Its inputs are the activations that they do not make.

    The model has no signature, so the ops must not call the first subgraph, whose place they take.
    """
    model, _ = extract_parts(graph, [Part(ops, outputs)])
    return model


def extract_parts(graph: Graph, parts: Sequence[Part]) -> tuple[Graph, list[Subgraph]]:
    """Return a model without signatures or metadata, and the subgraph that each part has become in it."""
    # Options name subgraphs by index, so those that are called keep their places, with empty ones between them.
    called = graph.subgraphs_called(op for part in parts for op in part.ops)
    subgraphs = {index: graph.subgraphs[index] for index in called}
    extracted = []
    for part in parts:
        # LiteRT applies XNNPACK to no subgraph if the first is empty.
        index = max(subgraphs) + 1 if 0 in subgraphs else 0
        subgraphs[index] = _subgraph_of(graph, part, index)
        extracted.append(subgraphs[index])
    count = max(subgraphs, default=0) + 1
    model = replace(
        graph,
        tensors={i: graph.tensors[i] for index in sorted(subgraphs) for i in subgraphs[index].tensors},
        subgraphs=tuple(subgraphs.get(index) or Subgraph(index, (), (), (), ()) for index in range(count)),
        signatures=(),
        metadata=(),
        unnamed_metadata=(),
        archive=None,
        notes=(),
    )
    return model, extracted


def _subgraph_of(graph: Graph, part: Part, index: int) -> Subgraph:
    operands = {i for op in part.ops for i in op.operands}
    written = {i for op in part.ops for i in op.outputs}
    read_only = (graph.tensors[i] for i in sorted(operands - written))
    inputs = tuple(tensor.id for tensor in read_only if not tensor.is_constant and not tensor.is_variable)
    tensors = operands.union(part.outputs, *(op.intermediates for op in part.ops)) - {ABSENT}
    tensors |= _block_scale_tensors(graph, tensors)
    return Subgraph(index, tuple(sorted(tensors)), tuple(part.ops), inputs, tuple(part.outputs))


def _block_scale_tensors(graph: Graph, tensors: Iterable[int]) -> set[int]:
    """Return the tensors that hold the blockwise scales and zero points of these tensors."""
    all_qparams = (graph.tensors[i].qparams for i in tensors)
    return {i for qparams in all_qparams if qparams for i in qparams.tensor_ids}
