"""Make a changed copy of a graph."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ai_quant.litert.model.constants import Constant, Shape, computed_constant
from ai_quant.litert.model.graph import ABSENT, Graph, Note, Op, Signature, Subgraph, Tensor

Operand = int | np.ndarray  # the id of a tensor, or the values of a new constant


class Edit:
    """Collects changes to `graph`, which stays as it is. Tensors that nothing uses any more are dropped."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors = dict(graph.tensors)
        self.signatures = list(graph.signatures)
        self.variants: dict[tuple[int, str], int] = {}  # from a constant and what differs, to its copy
        self._subgraphs = list(graph.subgraphs)
        self._replacements: dict[int, Sequence[Op]] = {}
        self._aliases: dict[int, int] = {}
        self._notes = list(graph.notes)
        self._labels = {tensor.label for tensor in graph.tensors.values()}
        self._tensor_ids = itertools.count(max(graph.tensors, default=-1) + 1)
        known_ops = itertools.chain(graph.ops(), (note.op for note in graph.notes))
        self._op_ids = itertools.count(max((op.id for op in known_ops), default=-1) + 1)

    @cached_property
    def producers(self) -> dict[int, Op]:
        """The producer of each tensor before any change. Whoever asks for that of a new tensor adds it here."""
        return dict(self.graph.producers)

    def consumers(self, tensor: int) -> list[Op]:
        """Return the readers of a tensor before any change."""
        return self.graph.consumers(tensor)

    def add_tensor(self, name: str, dtype: str, shape: Shape, **fields: Any) -> int:
        return self.copy_tensor(Tensor(ABSENT, "", "", dtype, shape, has_rank=True), name, **fields)

    def add_constant(self, name: str, value: np.ndarray | Constant) -> int:
        data = value if isinstance(value, Constant) else computed_constant(value)
        return self.add_tensor(name, data.dtype, data.shape, data=data)

    def copy_tensor(self, tensor: Tensor, name: str, **changes: Any) -> int:
        """Add a tensor like `tensor`. Its name is `name` and a number, which keeps files small."""
        new_id = next(self._tensor_ids)
        label = f"{name}_{new_id}"
        while label in self._labels:
            label += "_"
        self._labels.add(label)
        self.tensors[new_id] = replace(tensor, id=new_id, name=label, label=label, **changes)
        return new_id

    def variant(self, constant: Tensor, what: str, **changes: Any) -> int:
        """Return a copy of a constant with these changes, which all ops that ask for the same `what` share."""
        if (constant.id, what) not in self.variants:
            self.variants[constant.id, what] = self.copy_tensor(constant, "part", **changes)
        return self.variants[constant.id, what]

    def change_tensor(self, tensor: int, **changes: Any) -> None:
        self.tensors[tensor] = replace(self.tensors[tensor], **changes)

    def make_constant(self, tensor: int, data: Constant) -> None:
        self.change_tensor(tensor, data=data, shape=data.shape, shape_signature=None, sparsity=None)

    def emit(self, origin: Op, kind: str, inputs: Sequence[Operand], outputs: Sequence[int], **fields: Any) -> Op:
        """Return a new op that stands for `origin`, and so falls under its rule. Arrays become constants.

        The op joins the graph when it is passed to `replace_op` or `set_subgraph`.
        """
        ids = tuple(self.add_constant("part", i) if isinstance(i, np.ndarray) else i for i in inputs)
        return Op(next(self._op_ids), kind, ids, tuple(outputs), made_from=origin.origin, **fields)

    def replace_op(self, op: Op, ops: Sequence[Op], why: str | None = None) -> None:
        """Put `ops`, in running order, in the place of `op`. `explain` shows `why` beside it."""
        self._replacements[op.id] = ops
        if why:
            self.note(op, why)

    def remove_op(self, op: Op, why: str | None = None) -> None:
        self.replace_op(op, (), why)

    def absorb(self, op: Op, merged: Op, why: str) -> None:
        """Drop `op`, and put `merged` in the place of the op with its id."""
        self.replace_op(merged, [merged])
        self.remove_op(op)
        self._notes.append(Note(op, why, merged.id))

    def note(self, op: Op, why: str) -> None:
        self._notes.append(Note(op, why))

    def redirect(self, old: int, new: int) -> None:
        """Make every op that reads or writes `old` use `new`."""
        self._aliases[old] = new

    def set_subgraph(self, subgraph: Subgraph) -> None:
        """Replace the subgraph of that index, or add it if the index is the next one."""
        self._subgraphs[subgraph.index : subgraph.index + 1] = [subgraph]

    def finish_if_changed(self) -> Graph:
        """Return the changed graph, or the original if no op was replaced. Other changes do not count."""
        return self.finish() if self._replacements else self.graph

    def finish(self) -> Graph:
        """Return the changed graph."""
        subgraphs = tuple(self._rebuild(subgraph) for subgraph in self._subgraphs)
        return replace(
            self.graph,
            tensors={i: self.tensors[i] for subgraph in subgraphs for i in subgraph.tensors},
            subgraphs=subgraphs,
            signatures=tuple(map(self._redirected_signature, self.signatures)),
            notes=tuple(self._notes),
        )

    def _resolve(self, tensor: int) -> int:
        while tensor in self._aliases:
            tensor = self._aliases[tensor]
        return tensor

    def _resolve_all(self, tensors: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self._resolve, tensors))

    def _redirected_signature(self, signature: Signature) -> Signature:
        return replace(signature, outputs={name: self._resolve(i) for name, i in signature.outputs.items()})

    def _rebuild(self, subgraph: Subgraph) -> Subgraph:
        ops = [new for op in subgraph.ops for new in self._replacements.get(op.id, (op,))]
        outputs = self._resolve_all(subgraph.outputs)
        if self._aliases:
            ops = [
                replace(op, inputs=self._resolve_all(op.inputs), outputs=self._resolve_all(op.outputs)) for op in ops
            ]
        used = {*subgraph.inputs, *outputs}
        for op in ops:
            used.update(op.inputs, op.outputs, op.intermediates)
        for signature in self.signatures:
            if signature.subgraph == subgraph.index:
                used.update(signature.inputs.values(), self._resolve_all(list(signature.outputs.values())))
        used.discard(ABSENT)
        for tensor in list(used):
            qparams = self.tensors[tensor].qparams
            if qparams:
                used.update(qparams.tensor_ids)  # blockwise scales are tensors that no op reads
        return replace(subgraph, ops=tuple(ops), outputs=outputs, tensors=tuple(sorted(used)))


class Emitter:
    """Collects, in running order, the new ops that stand for one op."""

    def __init__(self, edit: Edit, origin: Op) -> None:
        self.edit = edit
        self.origin = origin
        self.ops: list[Op] = []

    def emit(self, kind: str, inputs: Sequence[Operand], output: int, **fields: Any) -> Tensor:
        """Append an op with one output, and return that tensor."""
        self.ops.append(self.edit.emit(self.origin, kind, inputs, [output], **fields))
        return self.edit.tensors[output]
