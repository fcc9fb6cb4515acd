"""Take passages through a decoder's batched program together, and stop at each input of its layers."""

from collections.abc import Collection, Hashable, Iterator, Sequence

import numpy as np

from ai_quant.algorithms import gptq
from ai_quant.algorithms.base import Hessian
from ai_quant.algorithms.products import gram
from ai_quant.language.batched import LAYER, BatchedGraph
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.model import Tokens
from ai_quant.litert.model.graph import Op


def layer_groups(program: BatchedGraph, keys: Collection[Hashable]) -> list[list[Op]]:
    """Return, in running order, the first layer to use each of these weights, grouped by their input."""
    groups: dict[tuple[int, int], list[Op]] = {}
    seen = set()
    for op in program.ops:
        if op.kind == LAYER and (weights := program.weights(op)).key in keys and weights.key not in seen:
            seen.add(weights.key)
            groups.setdefault((op.inputs[0], weights.shape[1]), []).append(op)
    return list(groups.values())


class LayerCursor:
    """The activations of all passages, at one place in the program."""

    def __init__(self, batched: BatchedDecoder, program: BatchedGraph, passages: Sequence[Tokens]) -> None:
        self._program = program
        self._values = [batched.passage_inputs(passage) for passage in passages]
        self._place = 0

    def advance_to(self, op: Op) -> None:
        """Run the ops before this one."""
        place = self._program.ops.index(op)
        for values in self._values:
            self._program.run(values, self._program.ops[self._place : place])
        self._place = place

    def holds(self, tensor: int) -> bool:
        return tensor in self._values[0]

    def rows(self, tensor: int, width: int) -> Iterator[np.ndarray]:
        """Yield a tensor's rows for each passage."""
        return (self._program.operand(tensor, values).reshape(-1, width) for values in self._values)

    def hessian(self, tensor: int, width: int, memory: int) -> Hessian:
        """Return the Hessian of an input. It is valid until the walk goes on."""
        count = np.float32(sum(map(len, self.rows(tensor, width))))

        def matrix(columns: slice) -> np.ndarray:
            return gram((rows[:, columns] for rows in self.rows(tensor, width)), columns.stop - columns.start) / count

        if len(gptq.column_parts(width, memory)) == 1:
            return Hessian.of(matrix(slice(0, width)))
        squares = [np.einsum("ij,ij->j", rows, rows) for rows in self.rows(tensor, width)]
        return Hessian(np.sum(squares, 0) / count, matrix)
