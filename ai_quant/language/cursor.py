"""Take passages through a decoder's batched program together, and stop at each input of its layers."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache

import numpy as np

from ai_quant.algorithms import gptq
from ai_quant.algorithms.base import Hessian
from ai_quant.algorithms.products import gram, share
from ai_quant.language.batched import LAYER, BatchedGraph, Product, packed
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.model import Tokens
from ai_quant.litert.model.graph import Op
from ai_quant.litert.model.spill import Spilled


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
    """The activations of all passages, at one place in the program.

    `replaced` gives the product of a layer that is not to multiply by its float weights, and None for any other.
    """

    def __init__(
        self,
        batched: BatchedDecoder,
        passages: Sequence[Tokens],
        replaced: Callable[[Op], Product | None] = lambda _: None,
    ) -> None:
        self._program = batched.program
        self._replaced = replaced
        self._values = [batched.passage_inputs(passage) for passage in passages]
        self._inputs = set(self._values[0])
        self._place = 0

    def advance_to(self, op: Op) -> None:
        """Run the ops before this one."""
        place = self._program.ops.index(op)
        ops = self._program.ops[self._place : place]
        products = {own: self._replaced(own) or packed(self._program.weights(own)) for own in ops if own.kind == LAYER}
        program = self._program.with_products(products)

        def run(values: dict[int, np.ndarray]) -> None:
            program.run(values, ops)
            # As they would come back from a file, since sums take their order from the layout.
            values.update({i: np.ascontiguousarray(values[i]) for i in values.keys() - self._inputs})

        share(run, self._values)
        self._place = place

    def holds(self, tensor: int) -> bool:
        return tensor in self._values[0]

    def rows(self, tensor: int, width: int) -> list[np.ndarray]:
        """Return a tensor's rows for each passage."""
        return [self._program.operand(tensor, values).reshape(-1, width) for values in self._values]

    def activations(self) -> dict[str, np.ndarray]:
        """Return all that has been computed and is still needed, by names that `resume_at` reads."""
        return {
            f"{number}.{i}": value
            for number, values in enumerate(self._values)
            for i, value in values.items()
            if i not in self._inputs
        }

    def resume_at(self, op: Op, activations: Mapping[str, np.ndarray]) -> None:
        """Take the place of a cursor that had advanced to this op."""
        self._place = self._program.ops.index(op)
        for name, value in activations.items():
            number, tensor = map(int, name.split("."))
            self._values[number][tensor] = value


def hessian_of(passages: Sequence[np.ndarray], memory: int) -> Hessian:
    """Return the Hessian of these rows. If the memory does not hold it, its parts wait in a temporary file."""
    width = passages[0].shape[1]
    count = np.float32(sum(map(len, passages)))
    if len(gptq.column_parts(width, memory)) == 1:
        return Hessian.of(gram(passages, width) / count)

    @cache
    def part(start: int, stop: int) -> Spilled:
        matrix = gram((rows[:, start:stop] for rows in passages), stop - start) / count
        return Spilled("float32", matrix.shape, [matrix])

    squares = [np.einsum("ij,ij->j", rows, rows) for rows in passages]
    return Hessian(np.sum(squares, 0) / count, lambda columns: part(columns.start, columns.stop).values())
