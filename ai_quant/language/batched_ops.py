"""The float ops of decoders in NumPy, for many calls at once.

Every value has one more axis than its tensor, the first, which counts the calls. It has size 1 if they share the value.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ai_quant.language.batched_state import DELTA, SHIFT, delta_rule, shift
from ai_quant.litert.model.graph import Op, Tensor

Kernel = Callable[..., np.ndarray]  # from the op, its output tensor and its inputs
TOP_VALUES, TOP_INDICES = "TOP_VALUES", "TOP_INDICES"  # the two outputs of a TOPK_V2, as an op each
_GELU_CUBE = 0.044715
_GELU_SLOPE = math.sqrt(2 / math.pi)
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)  # Abramowitz and Stegun, 7.1.26


def aligned(*values: np.ndarray) -> list[np.ndarray]:
    """Give values the same rank, as broadcasting would, but behind the axis of the calls."""
    rank = max(value.ndim for value in values)
    return [value.reshape(len(value), *(1,) * (rank - value.ndim), *value.shape[1:]) for value in values]


def cut_alike(*values: np.ndarray) -> list[np.ndarray]:
    """Align the operands of an elementwise op, and cut their last axes to the shortest.

    A sliding window's mask comes from a constant of the cache's whole length, and meets one that is cut short.
    """
    if len(values) == 1 or (len(values) == 2 and values[0].shape == values[1].shape):  # most ops, and quickly told
        return list(values)
    rows = aligned(*values)
    length = min((value.shape[-1] for value in rows if value.ndim > 1 and value.shape[-1] > 1), default=None)
    return [value[..., :length] if value.ndim > 1 else value for value in rows]


def axis_of(axis: int) -> int:
    """Return the axis of a value that an axis of its tensor has become."""
    return int(axis) + 1 if axis >= 0 else int(axis)


def window_of(begin: np.ndarray, size: Any) -> tuple[slice, ...]:
    """Return the index of a slice within one call's value. A size of -1 reaches to the end, and -2 one less far."""
    return tuple(slice(b, (n + 1 or None) if n < 0 else b + n) for b, n in zip(begin.tolist(), size, strict=True))


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply matrices. Against a shared right side, the rows of all calls make one product."""
    left, right = aligned(left, right)
    if len(right) > 1 or len(left) == 1:
        return left @ right
    rows = np.moveaxis(left, 0, -3)
    product = rows.reshape(*rows.shape[:-3], -1, rows.shape[-1]) @ right[0]
    return np.moveaxis(product.reshape(*product.shape[:-2], len(left), left.shape[-2], -1), -3, 0)


def matmul_operands(op: Op, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the operands of a BATCH_MATMUL, transposed as its options say."""
    return left.swapaxes(-1, -2) if op.option("adjX") else left, right.swapaxes(-1, -2) if op.option("adjY") else right


def softmax(scores: np.ndarray) -> np.ndarray:
    result = scores - scores.max(-1, keepdims=True)
    np.exp(result, out=result)
    result /= result.sum(-1, keepdims=True)
    return result


def gelu(op: Op, x: np.ndarray) -> np.ndarray:
    if op.option("approximate"):
        return 0.5 * x * (1 + np.tanh(_GELU_SLOPE * x * (1 + _GELU_CUBE * x * x)))
    distance = np.abs(x) / math.sqrt(2)
    tail = np.polyval(np.array(_ERF_TERMS, np.float32), 1 / (1 + 0.3275911 * distance)) * np.exp(-distance * distance)
    return 0.5 * x * (1 + np.sign(x) * (1 - tail))


def top_indices(x: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.argsort(-x, -1, "stable")[..., : count.item()].astype(np.int32)


def _logistic(x: np.ndarray) -> np.ndarray:
    result = np.exp(-x)
    result += 1
    return np.reciprocal(result, out=result)


def _elementwise(function: Callable[..., np.ndarray]) -> Kernel:
    return lambda op, result, *values: function(*cut_alike(*values))


def _reduction(function: Callable[..., np.ndarray]) -> Kernel:
    def reduce(op: Op, result: Tensor, x: np.ndarray, axes: np.ndarray) -> np.ndarray:
        return function(x, tuple(map(axis_of, axes.ravel())), keepdims=bool(op.option("keepDims")))

    return reduce


def _for_all_calls(values: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    count = max(map(len, values))
    return [np.broadcast_to(value, (count, *value.shape[1:])) for value in values]


def _update_slice(op: Op, result: Tensor, cache: np.ndarray, update: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Write in place. Calls that share a cache are the tokens of one text, and a causal mask hides the later ones."""
    target = cache if cache.flags.writeable else cache.copy()
    window = window_of(starts[0], update.shape[1:])
    if len(starts) == 1 and len(update) in (1, len(target)):
        target[(slice(None), *window)] = update
        return target
    moving = np.flatnonzero((starts != starts[0]).any(0))
    axis = int(moving[0]) if len(moving) == 1 else None
    if len(target) == 1 and axis is not None and update.shape[1 + axis] == 1:  # each token has its place on that axis
        places = np.moveaxis(target[0][(*window[:axis], slice(None), *window[axis + 1 :])], axis, 0)
        places[starts[:, axis]] = update.squeeze(1 + axis)
        return target
    for call, (rows, start) in enumerate(zip(*_for_all_calls((update, starts)), strict=True)):
        target[call % len(target)][window_of(start, rows.shape)] = rows
    return target


def _reshape(op: Op, result: Tensor, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
    is_cut_short = x.size != len(x) * result.size  # a mask, along its last axis
    return x.reshape(len(x), *((*result.shape[:-1], -1) if is_cut_short else result.shape))


def _depthwise(op: Op, result: Tensor, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Convolve an input of just the filter's size, as a decoder's last few tokens are."""
    return np.add(*aligned((x * weights).sum((2, 3)), bias)).reshape(len(x), *result.shape)


KERNELS: dict[str, Kernel] = {
    "ADD": _elementwise(np.add),
    "SUB": _elementwise(np.subtract),
    "MUL": _elementwise(np.multiply),
    "DIV": _elementwise(np.divide),
    "SQUARED_DIFFERENCE": _elementwise(lambda a, b: np.square(a - b)),
    "MAXIMUM": _elementwise(np.maximum),
    "MINIMUM": _elementwise(np.minimum),
    "NEG": _elementwise(np.negative),
    "SQUARE": _elementwise(np.square),
    "RSQRT": _elementwise(lambda x: 1 / np.sqrt(x)),
    "COS": _elementwise(np.cos),
    "SIN": _elementwise(np.sin),
    "EXP": _elementwise(np.exp),
    "LOG": _elementwise(np.log),
    "SQRT": _elementwise(np.sqrt),
    "FLOOR_MOD": _elementwise(np.mod),
    "TANH": _elementwise(np.tanh),
    "LOGISTIC": _elementwise(_logistic),
    "RELU": _elementwise(lambda x: np.maximum(x, 0)),
    "LESS": _elementwise(np.less),
    "LESS_EQUAL": _elementwise(np.less_equal),
    "GREATER": _elementwise(np.greater),
    "GREATER_EQUAL": _elementwise(np.greater_equal),
    "EQUAL": _elementwise(np.equal),
    "NOT_EQUAL": _elementwise(np.not_equal),
    "LOGICAL_AND": _elementwise(np.logical_and),
    "LOGICAL_OR": _elementwise(np.logical_or),
    "LOGICAL_NOT": _elementwise(np.logical_not),
    "SELECT_V2": _elementwise(np.where),
    "SELECT": _elementwise(np.where),
    "MEAN": _reduction(np.mean),
    "SUM": _reduction(np.sum),
    "GELU": lambda op, result, x: gelu(op, x),
    "SOFTMAX": lambda op, result, x: softmax(x if op.option("beta") == 1 else x * op.option("beta")),
    "CAST": lambda op, result, x: x.astype(result.dtype, copy=False),
    "RESHAPE": _reshape,
    "SQUEEZE": _reshape,
    "EXPAND_DIMS": _reshape,
    "TRANSPOSE": lambda op, result, x, order: x.transpose(0, *map(axis_of, order[0])),
    "SLICE": lambda op, result, x, begin, size: x[(slice(None), *window_of(begin[0], size[0]))],
    "CONCATENATION": lambda op, result, *parts: np.concatenate(_for_all_calls(parts), axis_of(op.option("axis"))),
    "PACK": lambda op, result, *parts: np.stack(_for_all_calls(parts), axis_of(op.option("axis"))),
    "BATCH_MATMUL": lambda op, result, left, right: matmul(*matmul_operands(op, left, right)),
    "DEPTHWISE_CONV_2D": _depthwise,
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    TOP_VALUES: lambda op, result, x, count: np.take_along_axis(x, top_indices(x, count), -1),
    TOP_INDICES: lambda op, result, x, count: top_indices(x, count),
    SHIFT: shift,
    DELTA: delta_rule,
}
