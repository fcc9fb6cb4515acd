"""Run parts of a model on their own, with values from elsewhere. This isolates a layer's own error."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.extract import extract
from ai_quant.litert.model.graph import Graph, Op, Subgraph
from ai_quant.litert.model.schema import schema
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.session import Session
from ai_quant.numerics import dtypes

Values = Callable[[int], np.ndarray | None]  # the real values of a tensor, by its id
_PART_BYTES = 48 << 20  # of weights and activations in one interpreter


class Submodel:
    """Runs some ops as a model of their own, whose inputs are the tensors that they read and do not make."""

    def __init__(self, graph: Graph, ops: Sequence[Op], outputs: Mapping[int, int]) -> None:
        """Cut out the ops. `outputs` maps the id to return each result under to the tensor that holds it."""
        self._graph = extract(graph, ops, list(dict.fromkeys(outputs.values())))
        self._inputs = [graph.tensors[i] for i in self._graph.subgraphs[0].inputs]
        self._outputs = {key: graph.tensors[i].label for key, i in outputs.items()}
        made = {i for op in ops for i in op.outputs}
        self.has_state = any(graph.tensors[i].is_variable for op in ops for i in op.operands if i not in made)
        self._session: Session | None = None

    def run(self, values: Values) -> dict[int, np.ndarray]:
        """Return the results for the inputs that `values` knows. The first run loads an interpreter."""
        if self._session is None:
            self._session = Session(model_bytes(self._graph), signature_specs(self._graph))
        given = {tensor.label: values(tensor.id) for tensor in self._inputs}
        feed = {label: value for label, value in given.items() if value is not None}
        results = self._session.run("", feed)
        return {key: results[label] for key, label in self._outputs.items()}

    def unload(self) -> None:
        """Free the interpreter, and any state with it."""
        self._session = None


def layers_apart(graph: Graph, layers: Mapping[int, Sequence[Op]], cut: Collection[int]) -> Iterator[Submodel]:
    """Yield models that compute each layer's tensor, and take every tensor of `cut` that they read as an input.

    Each op writes copies of its outputs, so that no layer sees another's result.
    """
    edit = Edit(graph)
    copies = {i: edit.copy_tensor(graph.tensors[i], "own") for i in cut}
    whole = replace(graph, tensors=edit.tensors)
    runnable = {i: ops for i, ops in layers.items() if ops and can_run_apart(graph, ops)}
    for part in _parts(graph, runnable):
        ops = sorted({op for i in part for op in layers[i]}, key=lambda op: op.id)
        ops = [replace(op, outputs=tuple(copies.get(i, i) for i in op.outputs)) for op in ops]
        yield Submodel(whole, ops, {i: copies[i] for i in part})


def with_noise(graph: Graph, subgraph: Subgraph, tensors: Collection[int]) -> tuple[Submodel, dict[int, int]]:
    """Return the subgraph with a new input added to each of `tensors`, and the tensor that each such input disturbs."""
    edit = Edit(graph)
    ops: list[Op] = []
    noisy: dict[int, int] = {}
    targets: dict[int, int] = {}
    for op in subgraph.all_ops:
        if not op.is_boundary:
            ops.append(replace(op, inputs=tuple(noisy.get(i, i) for i in op.inputs)))
        for tensor in op.outputs:
            if tensor not in tensors:
                continue
            noise = edit.copy_tensor(graph.tensors[tensor], "noise")
            noisy[tensor] = edit.copy_tensor(graph.tensors[tensor], "noisy")
            ops.append(edit.emit(op, "ADD", [tensor, noise], [noisy[tensor]], options=schema.AddOptionsT()))
            targets[noise] = tensor
    made = {i for op in ops for i in op.outputs}
    outputs = {i: noisy.get(i, i) for i in subgraph.outputs if noisy.get(i, i) in made}
    return Submodel(replace(graph, tensors=edit.tensors), ops, outputs), targets


def can_run_apart(graph: Graph, ops: Sequence[Op]) -> bool:
    """Tell whether these ops need only numbers. Resources and external buffers hold what comes from elsewhere."""
    called = graph.subgraphs_called(ops)
    if 0 in called:  # a submodel takes the place of the first subgraph
        return False
    inner = [op for index in called for op in graph.subgraphs[index].ops]
    tensors = (graph.tensors[i] for op in (*ops, *inner) for i in op.operands)
    return all(dtypes.is_numeric(tensor.dtype) and not tensor.external_buffer for tensor in tensors)


def bytes_touched(graph: Graph, ops: Iterable[Op]) -> int:
    """Return the size of all operands of these ops as float32."""
    return sum(4 * graph.tensors[i].size for op in ops for i in op.operands)


def _parts(graph: Graph, layers: Mapping[int, Sequence[Op]]) -> list[list[int]]:
    """Split the layers into runs that each fit one interpreter's share of memory."""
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
