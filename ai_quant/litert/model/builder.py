"""Build a graph from nothing, op by op."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ai_quant.litert.model.constants import Constant, InMemory, Shape
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Signature, Subgraph, Tensor


class Builder:
    """Collects tensors and ops into the current subgraph, until `end_subgraph` starts the next."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._op_ids = itertools.count()
        self._subgraphs: list[Subgraph] = []
        self._signatures: list[Signature] = []
        self._ops: list[Op] = []
        self._inputs: dict[str, int] = {}
        self._first_tensor = 0
        self._labels: set[str] = set()

    def tensor(self, name: str, shape: Shape, dtype: str = "float32", **fields: Any) -> int:
        index = len(self.tensors)
        label = f"{name}_{index}" if name in self._labels else name
        self._labels.add(label)
        self.tensors[index] = Tensor(index, label, label, dtype, tuple(shape), has_rank=True, **fields)
        return index

    def input(self, name: str, shape: Shape, dtype: str = "float32", **fields: Any) -> int:
        self._inputs[name] = self.tensor(name, shape, dtype, **fields)
        return self._inputs[name]

    def constant(self, name: str, value: np.ndarray | Constant, **fields: Any) -> int:
        data = value if isinstance(value, Constant) else InMemory(value)
        return self.tensor(name, data.shape, data.dtype, data=data, **fields)

    def add_op(self, kind: str, inputs: Sequence[int | None], outputs: Sequence[int], **fields: Any) -> Op:
        """Append an op. An input of None is an optional operand that is left out."""
        operands = tuple(ABSENT if tensor is None else tensor for tensor in inputs)
        self._ops.append(Op(next(self._op_ids), kind, operands, tuple(outputs), **fields))
        return self._ops[-1]

    def end_subgraph(self, outputs: Mapping[str, int], signature: str | None = None) -> None:
        """Close the current subgraph with these outputs, and give it a signature if a key is given."""
        index = len(self._subgraphs)
        tensors = tuple(range(self._first_tensor, len(self.tensors)))
        inputs = tuple(self._inputs.values())
        self._subgraphs.append(
            Subgraph(index, tensors, tuple(self._ops), inputs, tuple(outputs.values()), name=signature)
        )
        if signature:
            self._signatures.append(Signature(signature, index, self._inputs, dict(outputs)))
        self._ops = []
        self._inputs = {}
        self._first_tensor = len(self.tensors)

    def graph(self) -> Graph:
        return Graph(dict(self.tensors), tuple(self._subgraphs), tuple(self._signatures))
