"""Merge an op into the one before it, which saves a rounding and a trip through memory."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from ai_quant.litert.model.constants import Constant, Mapped, along_axis
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.activations import FUSIBLE_CLAMPS
from ai_quant.litert.ops.rewriter import ARITHMETIC_OPTIONS
from ai_quant.litert.ops.table import BIASED_LAYERS, OPS
from ai_quant.numerics.mask_values import MASK_MAGNITUDE

MayMerge = Callable[[Op, Op], bool]

# The op versions of TRANSPOSE_CONV that take a bias, and a fused activation.
_TRANSPOSE_CONV_WITH_BIAS = 3
_TRANSPOSE_CONV_WITH_ACTIVATION = 4


def fuse_ops(graph: Graph, may_merge: MayMerge = lambda first, second: True) -> Graph:
    """Fold per-channel MUL, ADD and SUB of constants into the layer before, and fuse lone RELUs."""
    edit = Edit(graph)
    uses = graph.buffer_uses()
    for op in graph.ops(*FUSIBLE_CLAMPS, *ARITHMETIC_OPTIONS):
        computed = [i for i in op.inputs if not graph.constant(i)]
        before = edit.producers.get(computed[0]) if len(computed) == 1 else None
        if not before or before.fused_activation or not graph.sole_consumer(computed[0]) or not may_merge(before, op):
            continue
        if not all(graph.tensors[i].is_float for i in op.operands):
            continue
        merged = _with_activation(before, op) if op.kind in FUSIBLE_CLAMPS else _with_constant(edit, before, op, uses)
        if merged:
            merged = replace(merged, outputs=op.outputs)
            edit.producers[op.outputs[0]] = merged
            edit.absorb(op, merged, f"merged into the {before.kind} before it")
    return edit.finish_if_changed()


def _with_activation(before: Op, op: Op) -> Op | None:
    """Return `before` with the activation `op` fused into it, or None if it takes none."""
    if before.kind in ARITHMETIC_OPTIONS and before.options is None:
        before = replace(before, options=ARITHMETIC_OPTIONS[before.kind]())
    if before.kind not in (*BIASED_LAYERS, *ARITHMETIC_OPTIONS) or before.options is None:
        return None
    return _activated(before, getattr(schema.ActivationFunctionType, op.kind))


def _activated(op: Op, activation: int) -> Op:
    if op.kind == "TRANSPOSE_CONV" and activation:
        op = replace(op, version=max(op.version, _TRANSPOSE_CONV_WITH_ACTIVATION))
    return op.with_options(fusedActivationFunction=activation)


def _with_constant(edit: Edit, layer: Op, op: Op, uses: Counter[Hashable]) -> Op | None:
    """Return `layer` with the constant of the MUL, ADD or SUB after it folded in, or None if that cannot be done."""
    if layer.kind not in BIASED_LAYERS or layer.options is None:
        return None
    spec = OPS[layer.kind]
    bias_at = spec.bias_position
    result = edit.tensors[layer.outputs[0]]
    constant_first = op.inputs[1] == result.id
    operand = edit.tensors[op.inputs[0 if constant_first else 1]].dense
    weights = edit.tensors[layer.inputs[1]].dense
    if not (operand and weights and spec.weight and weights.dtype == "float32"):
        return None
    has_bias = layer.input(bias_at) != ABSENT
    bias = edit.tensors[layer.inputs[bias_at]].dense if has_bias else None
    if has_bias and not bias:
        return None
    axis = spec.weight.channel_axis(edit.graph, layer) or 0
    channels = weights.shape[axis]
    is_per_channel = operand.size == 1 or operand.size == operand.shape[-1] == channels
    if not is_per_channel or len(operand.shape) > len(result.shape):
        return None
    values = np.resize(operand.values(), channels)
    if not np.abs(values).max() < MASK_MAGNITUDE:
        return None  # masks have a pass of their own

    inputs = [layer.input(position) for position in range(bias_at + 1)]
    offset = bias.values().reshape(-1) if bias else np.zeros(channels, np.float32)
    if op.kind == "MUL" or (op.kind == "SUB" and constant_first):
        if uses[weights.key] > 1:
            return None  # scaling would make a second copy of shared weights
        factor = values if op.kind == "MUL" else np.full(channels, -1, np.float32)
        inputs[1] = edit.add_constant("scaled", _scaled(weights, factor, axis))
        offset = offset * factor
    if op.kind != "MUL":
        offset = offset + (-values if op.kind == "SUB" and not constant_first else values)
    if bias or op.kind != "MUL":
        inputs[bias_at] = edit.add_constant("bias", offset)
        if layer.kind == "TRANSPOSE_CONV":
            layer = replace(layer, version=max(layer.version, _TRANSPOSE_CONV_WITH_BIAS))
    elif len(layer.inputs) <= bias_at:
        inputs.pop()
    return _activated(replace(layer, inputs=tuple(inputs)), op.fused_activation)


def _scaled(weights: Constant, factor: np.ndarray, axis: int) -> Constant:
    def scale(rows: np.ndarray, first_row: int) -> np.ndarray:
        return rows * along_axis(factor, axis, rows, first_row)

    return Mapped(weights, "float32", ("scaled", axis, factor.tobytes()), scale)


def multiply_by_reciprocals(graph: Graph, wanted: Callable[[Op], bool]) -> Graph:
    """Turn division by a constant into MUL, since the integer DIV kernel is wrong for quotients near zero."""
    divisions = [op for op in graph.ops("DIV") if wanted(op) and graph.constant(op.inputs[1])]
    if not divisions:
        return graph
    edit = Edit(graph)
    for op in divisions:
        divisor = graph.constant(op.inputs[1])
        if divisor and divisor.dtype == "float32" and np.abs(divisor.values()).min() > 1e-30:
            inputs = (op.inputs[0], edit.add_constant("reciprocal", np.asarray(1 / divisor.values())))
            product = replace(op, kind="MUL", inputs=inputs, options=schema.MulOptionsT(op.fused_activation), version=1)
            edit.replace_op(op, [product], "was a DIV by a constant")
    return edit.finish_if_changed()


def multiply_for_squares(graph: Graph, is_static: Callable[[Op], bool]) -> Graph:
    """Turn SQUARE, which has no integer kernel and so no rule, into MUL under the rule of a static op beside it."""
    edit = Edit(graph)
    for op in graph.ops("SQUARE"):
        beside = (*graph.consumers(op.outputs[0]), graph.producers.get(op.inputs[0]))
        if host := next((other for other in beside if other and not other.is_boundary and is_static(other)), None):
            product = replace(op, kind="MUL", inputs=op.inputs * 2, options=schema.MulOptionsT(), version=1)
            edit.replace_op(op, [replace(product, made_from=host.origin)], "was a SQUARE")
    return edit.finish_if_changed()
