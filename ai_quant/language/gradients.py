"""Take a gradient back through a batched run, to learn how much the output depends on each layer's result."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ai_quant.language.batched import LAYER, LOOKUP, BatchedGraph, Values
from ai_quant.language.batched_ops import (
    TOP_VALUES,
    aligned,
    axis_of,
    cut_alike,
    gelu,
    matmul,
    matmul_operands,
    top_indices,
    window_of,
)
from ai_quant.language.batched_state import DELTA, SHIFT, delta_rule_gradient, shift_gradient
from ai_quant.litert.model.graph import Op

# From the op, the gradient of its result, that result and its inputs, to the gradients of its first inputs.
Rule = Callable[..., Sequence[np.ndarray | None]]
_STEP = 1e-2  # of the central difference that stands for GELU's derivative


def backpropagate(program: BatchedGraph, values: Values, gradient: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each float activation with its gradient, from the last to the first. `values` holds a whole run."""
    gradients = {program.output: gradient}
    learned = _learned(program, values)
    for op in reversed(program.ops):
        result = values.pop(op.outputs[0])
        if op.outputs[0] not in gradients:
            continue
        own = gradients.pop(op.outputs[0])
        if op.option("fusedActivationFunction"):
            own = own * (result > 0)
        yield op.outputs[0], own
        parts: Sequence[np.ndarray | None] = ()
        if op.kind == LAYER:
            weights = program.weights(op)
            rows = own.reshape(-1, weights.shape[0])
            total = sum(rows[:, start : start + len(strip)] @ strip for start, strip in weights.chunks())
            parts = [np.reshape(total, program.operand(op.inputs[0], values).shape)]
        elif op.kind != LOOKUP and op.kind in _RULES:
            parts = _RULES[op.kind](op, own, result, *(program.operand(i, values) for i in op.inputs))
        for tensor, part in zip(op.inputs, parts, strict=False):
            if part is not None and tensor in learned:
                part = _summed_to(part, values[tensor].shape)
                gradients[tensor] = gradients[tensor] + part if tensor in gradients else part
    yield from gradients.items()


def _learned(program: BatchedGraph, values: Values) -> set[int]:
    """Return the float activations that depend on weights or on float inputs, and not on positions alone."""
    made = {i for op in program.ops for i in op.outputs}
    found = {i for i in values if i not in made and program.graph.tensors[i].is_float}
    for op in program.ops:
        if op.kind in (LAYER, LOOKUP) or not found.isdisjoint(op.inputs):
            found.update(i for i in op.outputs if program.graph.tensors[i].is_float)
    return found


def _summed_to(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Undo broadcasting: sum over the axes along which a value of this shape was repeated."""
    padded = (shape[0], *(1,) * (gradient.ndim - len(shape)), *shape[1:])
    repeated = tuple(axis for axis, size in enumerate(padded) if size < gradient.shape[axis])
    return (gradient.sum(repeated, keepdims=True) if repeated else gradient).reshape(shape)


def _elementwise(rule: Callable[..., Sequence[np.ndarray | None]]) -> Rule:
    return lambda op, g, y, *inputs: rule(g, y, *cut_alike(g, *inputs)[1:])


def _reduction(op: Op, g: np.ndarray, y: np.ndarray, x: np.ndarray, axes: np.ndarray) -> list[np.ndarray]:
    kept = g if op.option("keepDims") else np.expand_dims(g, tuple(map(axis_of, axes.ravel())))
    return [np.broadcast_to(kept * (y.size / x.size if op.kind == "MEAN" else 1), x.shape)]


def _slice(
    op: Op, g: np.ndarray, y: np.ndarray, x: np.ndarray, begin: np.ndarray, size: np.ndarray
) -> list[np.ndarray]:
    whole = np.zeros(x.shape, np.float32)
    whole[(slice(None), *window_of(begin[0], size[0]))] = g
    return [whole]


def _concatenation(op: Op, g: np.ndarray, y: np.ndarray, *parts: np.ndarray) -> list[np.ndarray]:
    axis = axis_of(op.option("axis"))
    return np.split(g, np.cumsum([part.shape[axis] for part in parts[:-1]]), axis)


def _batch_matmul(op: Op, g: np.ndarray, y: np.ndarray, *operands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    left, right = aligned(*matmul_operands(op, *operands))
    if len(right) == 1:  # the sum over the calls is part of the product
        rows, gradient_rows = (np.moveaxis(value, 0, -3) for value in (left, g))
        rows = rows.reshape(*rows.shape[:-3], -1, rows.shape[-1])
        gradient_rows = gradient_rows.reshape(*gradient_rows.shape[:-3], -1, gradient_rows.shape[-1])
        of_right = (rows.swapaxes(-1, -2) @ gradient_rows)[None]
    else:
        of_right = left.swapaxes(-1, -2) @ g
    return matmul_operands(op, matmul(g, right.swapaxes(-1, -2)), of_right)


def _update_slice(
    op: Op, g: np.ndarray, y: np.ndarray, cache: np.ndarray, update: np.ndarray, starts: np.ndarray
) -> list[np.ndarray | None]:
    windows = [g[call % len(g)][window_of(start, update.shape[1:])] for call, start in enumerate(starts)]
    return [None, np.stack(windows)]


def _reshape(op: Op, g: np.ndarray, y: np.ndarray, x: np.ndarray, *_: np.ndarray) -> list[np.ndarray]:
    return [g.reshape(x.shape)]


def _top_values(op: Op, g: np.ndarray, y: np.ndarray, x: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
    whole = np.zeros(x.shape, np.float32)
    np.put_along_axis(whole, top_indices(x, count), g, -1)
    return [whole]


# The ops without a rule compute positions and masks, on which no weight acts.
_RULES: dict[str, Rule] = {
    "ADD": _elementwise(lambda g, y, a, b: (g, g)),
    "SUB": _elementwise(lambda g, y, a, b: (g, -g)),
    "MUL": _elementwise(lambda g, y, a, b: (g * b, g * a)),
    "DIV": _elementwise(lambda g, y, a, b: (g / b, -g * y / b)),
    "SQUARED_DIFFERENCE": _elementwise(lambda g, y, a, b: (2 * g * (a - b), 2 * g * (b - a))),
    "MAXIMUM": _elementwise(lambda g, y, a, b: (g * (a >= b), g * (a < b))),
    "MINIMUM": _elementwise(lambda g, y, a, b: (g * (a <= b), g * (a > b))),
    "SELECT_V2": _elementwise(lambda g, y, chosen, a, b: (None, g * chosen, g * ~chosen)),
    "SELECT": _elementwise(lambda g, y, chosen, a, b: (None, g * chosen, g * ~chosen)),
    "NEG": lambda op, g, y, x: [-g],
    "SQUARE": lambda op, g, y, x: [2 * g * x],
    "RSQRT": lambda op, g, y, x: [-0.5 * g * y**3],
    "SQRT": lambda op, g, y, x: [0.5 * g / y],
    "EXP": lambda op, g, y, x: [g * y],
    "LOG": lambda op, g, y, x: [g / x],
    "TANH": lambda op, g, y, x: [g * (1 - y * y)],
    "LOGISTIC": lambda op, g, y, x: [g * y * (1 - y)],
    "RELU": lambda op, g, y, x: [g * (y > 0)],
    "GELU": lambda op, g, y, x: [g * (gelu(op, x + _STEP) - gelu(op, x - _STEP)) / (2 * _STEP)],
    "SOFTMAX": lambda op, g, y, x: [op.option("beta") * y * (g - (g * y).sum(-1, keepdims=True))],
    "CAST": lambda op, g, y, x: [g],
    "MEAN": _reduction,
    "SUM": _reduction,
    "RESHAPE": _reshape,
    "SQUEEZE": _reshape,
    "EXPAND_DIMS": _reshape,
    "TRANSPOSE": lambda op, g, y, x, order: [g.transpose(0, *(np.argsort(order[0]) + 1))],
    "SLICE": _slice,
    "CONCATENATION": _concatenation,
    "PACK": lambda op, g, y, *parts: list(np.moveaxis(g, axis_of(op.option("axis")), 0)),
    "BATCH_MATMUL": _batch_matmul,
    "DEPTHWISE_CONV_2D": lambda op, g, y, x, weights, bias: [g * weights],
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    TOP_VALUES: _top_values,
    SHIFT: shift_gradient,
    DELTA: delta_rule_gradient,
}
