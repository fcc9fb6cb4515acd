"""Run a signature for many calls at once, in NumPy, so that a decode step does the work of a whole text or of many.

LiteRT's decode reads every weight for each token, and a prefill computes neither the last layer nor the logits. This
runs the decode signature as matrix products, reads each weight as it is needed, and can pause at any layer.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ai_quant.algorithms.products import share
from ai_quant.language.batched_ops import KERNELS, aligned
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.runtime.packed import PackedMatrix

LAYER, LOOKUP = "FULLY_CONNECTED", "EMBEDDING_LOOKUP"
_STRIP_VALUES = 1 << 19  # of the weights, in one product; the cores share the strips, whose size fixes the bits
_KEPT_VALUES = 1 << 14  # of a constant that is read once; reading takes longer than its op on one token
_PACKED_ROWS = 128  # that a packed matrix takes at a time
_RELU = 1  # among the schema's fused activations

Values = dict[int, np.ndarray]  # by tensor, each with a first axis for the calls
Product = Callable[[np.ndarray], np.ndarray]  # from a layer's input to its result without the bias, both as rows


class BatchedGraph:
    """The ops that compute one output, in running order."""

    def __init__(self, graph: Graph, subgraph: int, output: int) -> None:
        self.graph = graph
        self.output = output
        needed = set(graph.upstream([output]))
        self.ops = [op for op in graph.subgraphs[subgraph].ops if op in needed]
        self._last_reader = {i: op for op in self.ops for i in op.inputs}
        self._products: Mapping[Op, Product] = {}
        self._small_constants: Values = {}

    def with_products(self, products: Mapping[Op, Product]) -> "BatchedGraph":
        """Return the same program, in which these layers multiply in another way, or by other weights."""
        other = copy.copy(self)
        other._products = products
        return other

    def unsupported(self) -> list[Op]:
        """Return the ops that it has no kernel for."""
        return [op for op in self.ops if not self._has_kernel(op)]

    def run(self, values: Values, ops: Iterable[Op] | None = None, keep: bool = False) -> Values:
        """Run some ops, or all, and add their results to `values`. Unless `keep`, drop what nothing reads later."""
        with np.errstate(over="ignore"):  # the logistic function of a large negative number is rightly zero
            for op in self.ops if ops is None else ops:
                self._store(values, op, self._compute(op, values), keep)
        return values

    def _store(self, values: Values, op: Op, result: np.ndarray, keep: bool) -> None:
        """Store the result of an op. That of a layer is the bare product, as rows."""
        if op.kind == LAYER:
            result = result.reshape(-1, *self.graph.tensors[op.outputs[0]].shape)
            if op.input(2) != ABSENT:
                result = np.add(*aligned(result, self.operand(op.inputs[2], values)))
        values[op.outputs[0]] = np.maximum(result, 0) if op.option("fusedActivationFunction") else result
        for i in op.inputs:
            if not keep and self._last_reader[i] is op:
                values.pop(i, None)

    def operand(self, tensor: int, values: Mapping[int, np.ndarray]) -> np.ndarray:
        value = values.get(tensor, self._small_constants.get(tensor))
        if value is None:
            data = self.graph.tensors[tensor].data
            value = data.values()[None] if data and data.size else np.zeros((1, 0), np.int32)
            if data and data.size <= _KEPT_VALUES:
                self._small_constants[tensor] = value
        return value

    def weights(self, op: Op) -> Constant:
        """Return the matrix of a layer or the table of a lookup."""
        data = self.graph.constant(op.inputs[1])
        assert data
        return data

    def _compute(self, op: Op, values: Values) -> np.ndarray:
        result = self.graph.tensors[op.outputs[0]]
        if op.kind == LAYER:
            weights = self.weights(op)
            rows = self.operand(op.inputs[0], values).reshape(-1, weights.shape[1])
            return self._products[op](rows) if op in self._products else product(rows, weights)
        if op.kind == LOOKUP:
            return look_up(self.weights(op), self.operand(op.inputs[0], values).ravel()).reshape(-1, *result.shape)
        return KERNELS[op.kind](op, result, *(self.operand(i, values) for i in op.inputs))

    def _has_kernel(self, op: Op) -> bool:
        if op.option("fusedActivationFunction") > _RELU or any(self.graph.tensors[i].is_quantized for i in op.operands):
            return False
        if op.kind in (LAYER, LOOKUP):
            weights = self.graph.constant(op.input(1))
            return weights is not None and len(weights.shape) == 2 and weights.dtype == "float32"
        return op.kind in KERNELS


def product(rows: np.ndarray, weights: Constant) -> np.ndarray:
    """Return `rows @ weights.T`, with only a strip of the weights in memory."""
    result = np.empty((len(rows), weights.shape[0]), np.float32)

    def multiply(span: tuple[int, int]) -> None:
        result[:, span[0] : span[1]] = rows @ weights.rows(*span).T
        weights.release(*span)

    spans = weights.row_runs(_STRIP_VALUES)
    if weights.is_thread_safe:
        share(multiply, spans)
    else:
        for span in spans:
            multiply(span)
    return result


def packed(weights: Constant, is_int8: bool = False, height: int = _PACKED_ROWS) -> Product:
    """Return a quicker `product` for many calls, which holds the weights twice over."""
    return PackedMatrix(weights, height, is_int8, share)


def look_up(table: Constant, indices: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return these rows of a table."""
    rows = np.concatenate([table.rows(int(index), int(index) + 1) for index in indices])
    table.release(0, table.row_count)
    return rows
