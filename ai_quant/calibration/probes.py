"""Record ranges inside loop bodies, branches and decompositions.

The interpreter keeps only the last iteration of a loop, and stale values in a branch that did not run.
So each called subgraph gets ops that fold its tensors' extremes into a resource variable as it runs.
Two added signatures set those variables and read them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.base.frozen import frozen
from ai_quant.model.edit import Edit
from ai_quant.model.graph import Graph, Op, Signature, Subgraph
from ai_quant.model.schema import schema
from ai_quant.ops.links import CALLS

RESET, READ = "ai_quant/reset_probes", "ai_quant/read_probes"
_SIDES = {"low": ("REDUCE_MIN", "MINIMUM", np.inf), "high": ("REDUCE_MAX", "MAXIMUM", -np.inf)}


@frozen
class Probed:
    graph: Graph
    tensors: dict[int, list[int]]  # by subgraph, in the order of its outputs `low/N` and `high/N` of READ


def float_activations(graph: Graph, subgraph: Subgraph) -> list[int]:
    used = {tensor for op in subgraph.all_ops for tensor in op.operands}
    tensors = (graph.tensors[i] for i in subgraph.tensors if i in used)
    return [tensor.id for tensor in tensors if tensor.is_float and not tensor.is_constant]


def add_probes(graph: Graph) -> Probed:
    called = sorted({index for op in graph.ops(*CALLS, "CALL_ONCE") for index in op.called_subgraphs})
    watched = {index: found for index in called if (found := float_activations(graph, graph.subgraphs[index]))}
    if not watched:
        return Probed(graph, {})
    edit = Edit(graph)
    reset, read, results = _Ops(edit), _Ops(edit), {}
    for index, tensors in watched.items():
        probe = _Ops(edit)
        flat = [probe.add("RESHAPE", [i, probe.constant([-1])], (graph.tensors[i].size,)) for i in tensors]
        for side, (reduce, combine, start) in _SIDES.items():
            name, shape = f"{side}/{index}", (len(tensors),)
            axis, keep = probe.constant([0]), schema.ReducerOptionsT(keepDims=True)
            extremes = [probe.add(reduce, [tensor, axis], (1,), keep) for tensor in flat]
            latest = probe.add("CONCATENATION", extremes, shape, schema.ConcatenationOptionsT())
            probe.assign(name, probe.add(combine, [latest, probe.read(name, shape)], shape))
            reset.assign(name, edit.add_constant("probe", np.full(shape, start, np.float32)))
            results[name] = read.read(name, shape)
        subgraph = graph.subgraphs[index]
        edit.set_subgraph(replace(subgraph, ops=(*subgraph.ops, *probe.ops)))
    for index, (key, ops, outputs) in enumerate(((RESET, reset, {}), (READ, read, results)), len(graph.subgraphs)):
        edit.set_subgraph(Subgraph(index, (), tuple(ops.ops), (), tuple(outputs.values())))
        edit.signatures.append(Signature(key, index, {}, outputs))
    return Probed(edit.finish(), watched)


class _Ops:
    """A growing list of ops for one subgraph."""

    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self.ops: list[Op] = []

    def constant(self, values: Sequence[int]) -> int:
        return self._edit.add_constant("probe", np.array(values, np.int32))

    def add(
        self, kind: str, inputs: Sequence[int], shape: tuple[int, ...], options: Any = None, dtype: str = "float32"
    ) -> int:
        output = self._edit.add_tensor("probe", dtype, shape)
        self.ops.append(self._edit.new_op(kind, inputs, [output], options=options))
        return output

    def read(self, name: str, shape: tuple[int, ...]) -> int:
        return self.add("READ_VARIABLE", [self._handle(name)], shape)

    def assign(self, name: str, value: int) -> None:
        handle = self._handle(name)
        self.ops.append(self._edit.new_op("ASSIGN_VARIABLE", [handle, value], []))

    def _handle(self, name: str) -> int:
        return self.add("VAR_HANDLE", [], (), schema.VarHandleOptionsT("ai_quant", name), "resource")
