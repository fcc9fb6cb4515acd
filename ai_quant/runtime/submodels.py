"""Parts of a float model, run on their own with values from elsewhere. This tells a layer's own error apart."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ai_quant.model.edit import Edit
from ai_quant.model.graph import ABSENT, Graph, Op, Subgraph
from ai_quant.model.schema import schema
from ai_quant.model.writer import model_bytes
from ai_quant.numerics import dtypes
from ai_quant.runtime.ports import signature_specs
from ai_quant.runtime.session import Session

Values = Callable[[int], np.ndarray | None]  # the real values of a tensor, by its id
_PART_BYTES = 48 << 20  # of weights and activations in one interpreter


class Submodel:
    """Some ops as a model of their own. Its inputs are the tensors that they read and do not make."""

    def __init__(self, graph: Graph, ops: Sequence[Op], outputs: Mapping[int, int]) -> None:
        """`outputs` maps the id to return each result under to the tensor that holds it."""
        made = {i for op in ops for i in op.outputs}
        read = dict.fromkeys(graph.tensors[i] for op in ops for i in op.inputs if i != ABSENT and i not in made)
        self._inputs = [tensor for tensor in read if not tensor.is_constant and not tensor.is_variable]
        self._outputs = {key: graph.tensors[i].label for key, i in outputs.items()}
        self.has_state = any(tensor.is_variable for tensor in read)
        main = Subgraph(0, (), tuple(ops), tuple(t.id for t in self._inputs), tuple(dict.fromkeys(outputs.values())))
        called = graph.subgraphs_called(ops)
        rest = (s if s.index in called else Subgraph(s.index, (), (), (), ()) for s in graph.subgraphs[1:])
        self._graph = Edit(Graph(graph.tensors, (main, *rest))).finish()
        self._session: Session | None = None

    def run(self, values: Values) -> dict[int, np.ndarray]:
        if self._session is None:
            self._session = Session(model_bytes(self._graph), signature_specs(self._graph))
        feed = {tensor.label: value for tensor in self._inputs if (value := values(tensor.id)) is not None}
        results = self._session.run("", feed)
        return {key: results[label] for key, label in self._outputs.items()}

    def unload(self) -> None:
        self._session = None


def layers_apart(graph: Graph, layers: Mapping[int, Sequence[Op]], cut: Collection[int]) -> Iterator[Submodel]:
    """Models that compute each layer's tensor, and take every tensor of `cut` that they read as an input.

    Each op writes copies of its outputs, so that no layer sees another's result.
    """
    edit = Edit(graph)
    copies = {i: edit.copy_tensor(graph.tensors[i], "own") for i in cut}
    whole = replace(graph, tensors=edit.tensors)
    for part in _parts(graph, {i: ops for i, ops in layers.items() if ops and can_run_apart(graph, ops)}):
        ops = sorted({op for i in part for op in layers[i]}, key=lambda op: op.id)
        ops = [replace(op, outputs=tuple(copies.get(i, i) for i in op.outputs)) for op in ops]
        yield Submodel(whole, ops, {i: copies[i] for i in part})


def with_noise(graph: Graph, subgraph: Subgraph, tensors: Collection[int]) -> tuple[Submodel, dict[int, int]]:
    """The subgraph with an input added to each of `tensors`, and for each such input the tensor that it disturbs."""
    edit = Edit(graph)
    ops: list[Op] = []
    noisy: dict[int, int] = {}
    targets: dict[int, int] = {}
    for op in subgraph.all_ops:
        if not op.is_boundary:
            ops.append(replace(op, inputs=tuple(noisy.get(i, i) for i in op.inputs)))
        for tensor in (i for i in op.outputs if i in tensors):
            noise, noisy[tensor] = (edit.copy_tensor(graph.tensors[tensor], name) for name in ("noise", "noisy"))
            ops.append(edit.new_op("ADD", [tensor, noise], [noisy[tensor]], options=schema.AddOptionsT()))
            targets[noise] = tensor
    made = {i for op in ops for i in op.outputs}
    outputs = {i: noisy.get(i, i) for i in subgraph.outputs if noisy.get(i, i) in made}
    return Submodel(replace(graph, tensors=edit.tensors), ops, outputs), targets


def can_run_apart(graph: Graph, ops: Sequence[Op]) -> bool:
    """Resources hold what ops elsewhere wrote."""
    inner = [op for index in graph.subgraphs_called(ops) for op in graph.subgraphs[index].ops]
    tensors = (graph.tensors[i] for op in (*ops, *inner) for i in op.operands)
    return all(dtypes.is_numeric(tensor.dtype) and not tensor.external_buffer for tensor in tensors)


def bytes_touched(graph: Graph, ops: Iterable[Op]) -> int:
    return sum(4 * graph.tensors[i].size for op in ops for i in op.operands)


def _parts(graph: Graph, layers: Mapping[int, Sequence[Op]]) -> list[list[int]]:
    parts: list[list[int]] = []
    room = 0
    for tensor, ops in layers.items():
        needed = bytes_touched(graph, ops)
        if not parts or needed > room:
            parts.append([])
            room = _PART_BYTES
        parts[-1].append(tensor)
        room -= needed
    return parts
