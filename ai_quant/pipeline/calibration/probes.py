"""Record ranges inside loop bodies, branches and decompositions.

The interpreter keeps only the last iteration of a loop, and stale values in a branch that did not run.
So each called subgraph gets ops that fold its tensors' extremes into a resource variable as it runs.
Two added signatures set those variables and read them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.edit import Edit, Emitter, Operand
from ai_quant.litert.model.graph import Graph, Signature, Subgraph
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.links import CALLS

RESET, READ = "ai_quant/reset_probes", "ai_quant/read_probes"
MAIN = "ai_quant/main"  # of a model without signatures; LiteRT calls a model either by those, or without any
# For each end of a range: the op that finds it, the op that joins two, and the value to start from.
_SIDES = {"low": ("REDUCE_MIN", "MINIMUM", np.inf), "high": ("REDUCE_MAX", "MAXIMUM", -np.inf)}


@dataclass(frozen=True)
class Probed:
    """A graph with probes, and the tensors that they watch."""

    graph: Graph
    tensors: dict[int, list[int]]  # by subgraph, in the order of its outputs `low/N` and `high/N` of READ


def float_activations(graph: Graph, subgraph: Subgraph) -> list[int]:
    """Return the float tensors that the subgraph's ops use, other than constants."""
    used = {tensor for op in subgraph.all_ops for tensor in op.operands}
    tensors = (graph.tensors[i] for i in subgraph.tensors if i in used)
    return [tensor.id for tensor in tensors if tensor.is_float and not tensor.is_constant]


def add_probes(graph: Graph) -> Probed:
    """Return the graph with probes in every called subgraph that has float activations."""
    called = sorted({index for op in graph.ops(*CALLS, "CALL_ONCE") for index in op.called_subgraphs})
    activations = {index: float_activations(graph, graph.subgraphs[index]) for index in called}
    watched = {index: tensors for index, tensors in activations.items() if tensors}
    if not watched:
        return Probed(graph, {})

    edit = Edit(graph)
    reset = Emitter(edit, graph.subgraphs[0].input_op)
    read = Emitter(edit, graph.subgraphs[0].output_op)
    results = {}
    for index, tensors in watched.items():
        subgraph = graph.subgraphs[index]
        probe = Emitter(edit, subgraph.output_op)
        flat = [_compute(probe, "RESHAPE", [i, np.array([-1], np.int32)], (graph.tensors[i].size,)) for i in tensors]
        shape = (len(tensors),)
        for side, (reduce, combine, start) in _SIDES.items():
            name = f"{side}/{index}"
            latest = _reduce_each(probe, reduce, flat)
            _assign(probe, name, _compute(probe, combine, [latest, _read(probe, name, shape)], shape))
            _assign(reset, name, np.full(shape, start, np.float32))
            results[name] = _read(read, name, shape)
        edit.set_subgraph(replace(subgraph, ops=(*subgraph.ops, *probe.ops)))
    if not graph.signatures:
        edit.signatures.append(replace(graph.entry_points[0], key=MAIN))
    _add_signature(reset, RESET, len(graph.subgraphs), {})
    _add_signature(read, READ, len(graph.subgraphs) + 1, results)
    return Probed(edit.finish(), watched)


def _add_signature(emitter: Emitter, key: str, index: int, outputs: dict[str, int]) -> None:
    emitter.edit.set_subgraph(Subgraph(index, (), tuple(emitter.ops), (), tuple(outputs.values())))
    emitter.edit.signatures.append(Signature(key, index, {}, outputs))


def _reduce_each(emitter: Emitter, kind: str, vectors: Sequence[int]) -> int:
    """Return a tensor with the minimum or the maximum of each vector."""
    axis = emitter.edit.add_constant("probe", np.array([0], np.int32))
    options = schema.ReducerOptionsT(keepDims=True)
    extremes = [_compute(emitter, kind, [vector, axis], (1,), options) for vector in vectors]
    return _compute(emitter, "CONCATENATION", extremes, (len(vectors),), schema.ConcatenationOptionsT())


def _compute(emitter: Emitter, kind: str, inputs: Sequence[Operand], shape: Shape, options: Any = None) -> int:
    return emitter.emit(kind, inputs, emitter.edit.add_tensor("probe", "float32", shape), options=options).id


def _read(emitter: Emitter, variable: str, shape: Shape) -> int:
    return _compute(emitter, "READ_VARIABLE", [_handle(emitter, variable)], shape)


def _assign(emitter: Emitter, variable: str, value: Operand) -> None:
    handle = _handle(emitter, variable)
    emitter.ops.append(emitter.edit.emit(emitter.origin, "ASSIGN_VARIABLE", [handle, value], []))


def _handle(emitter: Emitter, variable: str) -> int:
    handle = emitter.edit.add_tensor("probe", "resource", ())
    return emitter.emit("VAR_HANDLE", [], handle, options=schema.VarHandleOptionsT("ai_quant", variable)).id
