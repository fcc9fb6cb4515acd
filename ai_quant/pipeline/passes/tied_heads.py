"""Tie an output layer to its embedding table again, where the converter has folded a constant factor into one."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ai_quant.litert.model.constants import WORTH_SHARING, Constant
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.model.schema import schema

_TOLERANCE = 1e-6  # a few roundings of float32


def tie_scaled_heads(graph: Graph, may_share: Callable[[Op, Op], bool]) -> Graph:
    """x @ (c * T).T + b  ->  (x @ T.T + b / c) * c, where a lookup that `may_share` with the layer reads T."""
    tables = {op: graph.constant(op.input(1)) for op in graph.ops("EMBEDDING_LOOKUP")}
    if not tables:
        return graph
    edit = Edit(graph)
    for layer in graph.ops("FULLY_CONNECTED"):
        weights, bias = graph.constant(layer.input(1)), graph.constant(layer.input(2))
        if not _is_table(weights) or layer.fused_activation or (bias is None and layer.input(2) != ABSENT):
            continue
        assert weights
        alike = {
            table.key: table
            for lookup, table in tables.items()
            if table and _is_table(table) and table.shape == weights.shape and may_share(layer, lookup)
        }
        factors = ((table, _factor(weights, table)) for table in alike.values() if weights.key not in alike)
        table, factor = next(((table, factor) for table, factor in factors if factor), (None, 0.0))
        if table is None:
            continue
        inputs = {1: edit.copy_tensor(graph.tensors[layer.inputs[1]], "table", data=table)}
        if bias:
            inputs[2] = edit.add_constant("bias", bias.values() / np.float32(factor))
        unscaled = edit.copy_tensor(graph.tensors[layer.outputs[0]], "unscaled")
        operands = unscaled, np.array(factor, np.float32)
        scaling = edit.emit(layer, "MUL", operands, layer.outputs, options=schema.MulOptionsT())
        tied = replace(layer.with_inputs(inputs), outputs=(unscaled,))
        edit.replace_op(layer, [tied, scaling], "its weights are a multiple of an embedding table, which it now reads")
    return edit.finish_if_changed()


def _is_table(weights: Constant | None) -> bool:
    return weights is not None and weights.dtype == "float32" and weights.size >= WORTH_SHARING


@np.errstate(all="ignore")
def _factor(weights: Constant, table: Constant) -> float:
    """Return the number by which the table must be multiplied to give the weights, or 0 if there is none."""
    factor = 0.0
    for (_, own), (_, rows) in zip(weights.chunks(), table.chunks(), strict=True):
        if not factor and rows.any():
            largest = np.abs(rows).argmax()
            factor = float(own.flat[largest] / rows.flat[largest])
        if not np.isfinite(factor) or not np.allclose(own, factor * rows, _TOLERANCE, 0) or (rows.any() and not factor):
            return 0.0
    return factor
