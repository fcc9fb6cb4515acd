"""Layer-wise reconstruction: make one layer give the float model's result from the quantized model's input.

It minimizes |W @ x - Q @ x' - b|^2, where x is the float input and x' the quantized one. A ridge regression moves W
towards that, GPTQ (Frantar et al., 2022) rounds it to Q, and bias correction (Nagel et al., 2019) sets b to the mean
error. The regression is followed only as far as its fit on one half of the samples helps the other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ai_quant.algorithms.gptq_solver import DAMPING, GptqSolver
from ai_quant.base.parallel import mapped
from ai_quant.litert.model.constants import Shape
from ai_quant.litert.ops.layer import Layer

# How many of a layer's positions to sample. More rows give a truer Hessian, and take memory and time.
_FEWEST_ROWS = 4096
_FEWEST_INT8_ROWS = 2048
_FEWEST_PLAIN_ROWS = 1024  # for a mean alone, or for a depthwise filter, which has few columns
_ROWS_PER_COLUMN = 32
_ROWS_PER_INT8_COLUMN = 8
_MOST_VALUES = 1 << 25
_PIECE_VALUES = 1 << 18  # that one thread gathers at a time, within its cache
_RIDGES = (10.0, 1.0, 1e-1, 1e-2, 1e-3)  # as shares of the mean variance of the inputs
_PRIOR_ROWS = 16  # by so many rows, the mean of all errors counts beside those of the active rows
LARGEST = 1e15  # a sample beyond it, or with NaN, would overflow the sums of squares


@dataclass(frozen=True)
class Rows:
    """What a layer sees at some of its positions."""

    inputs: np.ndarray  # [group, row, column]: in the quantized model
    errors: np.ndarray  # [group, row, output]: what the float weights' result lacks on those inputs
    half: int  # the rows before this one and the others come from different samples

    @cached_property
    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Those of the inputs and of the errors, each as one row."""
        shares = np.full((1, self.inputs.shape[1]), 1 / self.inputs.shape[1], np.float32)
        return shares @ self.inputs, shares @ self.errors


def rows_wanted(layer: Layer, is_rounded: bool, is_int8: bool) -> int:
    """Return at how many positions to sample a layer. Unless it `is_rounded`, only their mean counts."""
    columns = layer.weights.size // layer.outputs
    fewest = _FEWEST_INT8_ROWS if is_int8 else _FEWEST_ROWS
    fewest = fewest if is_rounded and not layer.is_depthwise else _FEWEST_PLAIN_ROWS
    per_column = is_rounded * (_ROWS_PER_INT8_COLUMN if is_int8 else _ROWS_PER_COLUMN)
    return min(max(fewest, per_column * columns), _MOST_VALUES // (layer.groups * columns))


def gather_rows(
    layer: Layer,
    pair_at: Callable[[int], tuple[np.ndarray, np.ndarray]],
    count: int,
    wanted: int = _FEWEST_ROWS,
    as_seen: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Rows | None:
    """Return about `wanted` rows, at random positions of each usable sample, or None if there is none.

    `pair_at` gives the layer's inputs in the float and in the quantized model, for each of `count` samples.
    `as_seen` is the layer's own rounding of the second.
    """
    weights = matrix_of(layer, layer.weights.values())
    groups, _, columns = weights.shape
    each = max(wanted // max(count, 1), 1)
    pixels_under = cache(lambda shape: _pixels_under(layer, shape))

    def windows(number: int) -> tuple[np.ndarray, np.ndarray] | None:
        exact, actual = pair_at(number)
        if exact.shape != actual.shape or not exact.size:
            return None
        pixels = pixels_under(exact.shape)
        if each < len(pixels):
            pixels = pixels[np.random.default_rng(number).choice(len(pixels), each, replace=False, shuffle=False)]
        exact, actual = (values.reshape(-1, layer.channels).take(pixels, 0) for values in (exact, actual))
        exact[pixels < 0] = actual[pixels < 0] = 0
        is_tame = all(max(values.max(), -values.min()) < LARGEST for values in (exact, actual))
        return (exact, actual) if is_tame else None

    def grouped(seen: np.ndarray) -> np.ndarray:
        """From [row, tap, channel] to [group, row, column], in the weights' order."""
        return seen.reshape(*seen.shape[:2], groups, -1).transpose(2, 0, 1, 3).reshape(groups, len(seen), columns)

    def piece(numbers: range) -> tuple[np.ndarray, np.ndarray] | None:
        found = list(filter(None, map(windows, numbers)))
        if not found:
            return None
        exact, actual = (np.concatenate(side) for side in zip(*found, strict=True))
        actual = as_seen(actual)
        exact -= actual
        return np.ascontiguousarray(grouped(actual)), grouped(exact) @ weights.transpose(0, 2, 1)

    step = max(min(_PIECE_VALUES // (each * groups * columns), count // 8), 1)
    pieces = list(filter(None, mapped(piece, [range(count)[at : at + step] for at in range(0, count, step)])))
    if not pieces:
        return None
    inputs, errors = zip(*pieces, strict=True)
    half = sum(part.shape[1] for part in inputs[: len(inputs) // 2])
    return Rows(np.concatenate(inputs, 1), np.concatenate(errors, 1), half)


def matrix_of(layer: Layer, values: np.ndarray) -> np.ndarray:
    """Return weights as [group, output, column]."""
    grouped = layer.grouped(values)
    return grouped.reshape(*grouped.shape[:2], -1)


def _pixels_under(layer: Layer, shape: Shape) -> np.ndarray:
    """Return the numbers of the pixels that the filter covers, as [position, tap], with -1 for padding."""
    window = layer.window
    pixels = np.arange(np.prod(shape) // layer.channels, dtype=np.int32)
    if window is None:
        return pixels[:, None]
    image = np.pad(pixels.reshape(shape[:3]), window.padding(shape)[:3], constant_values=-1)
    views = sliding_window_view(image, window.extent, (1, 2))
    views = views[:, :: window.strides[0], :: window.strides[1], :: window.dilations[0], :: window.dilations[1]]
    return views.reshape(-1, window.size[0] * window.size[1])


def round_weights(
    weights: np.ndarray, rows: Rows, scales: np.ndarray, bounds: tuple[np.ndarray, np.ndarray], is_centred: bool
) -> np.ndarray:
    """Return the quantized values less their zero points. `is_centred` leaves the mean error to the bias.

    A ridge regression first corrects the weights for the errors in their input, and GPTQ then rounds them.
    """
    hessians, crossed = _second_moments(rows, is_centred)
    ridge = _best_ridge(hessians, crossed)
    hessian = hessians.pop() + hessians.pop()  # which frees the halves
    if ridge:
        weights = weights + _ridge_solution(hessian, crossed[0] + crossed[1], ridge).transpose(0, 2, 1)
    return GptqSolver.of(hessian, damping_for(*rows.inputs.shape[1:])).round(weights, scales, *bounds)


def damping_for(row_count: int, column_count: int) -> float:
    """With few rows for its columns, a Hessian wrongly shows most directions as idle."""
    return DAMPING + 0.1 * min(column_count / row_count, 10)


def _second_moments(rows: Rows, is_centred: bool) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return, for each half of the rows, the Hessian of the inputs and their product with the errors."""
    input_means, error_means = rows.means if is_centred else (0, 0)

    def moments(half: slice) -> tuple[np.ndarray, np.ndarray]:
        inputs = rows.inputs[:, half] - input_means
        columns = inputs.transpose(0, 2, 1)
        return columns @ inputs, columns @ (rows.errors[:, half] - error_means)

    hessians, crossed = zip(*mapped(moments, (slice(rows.half), slice(rows.half, None))), strict=True)
    return list(hessians), list(crossed)


def _ridge_solution(hessian: np.ndarray, crossed: np.ndarray, ridge: float) -> np.ndarray:
    """Return the change of weights, as [group, column, output], that best gives the errors from the inputs."""
    damped = hessian.copy()
    diagonal = np.einsum("gii->gi", damped)
    mean = diagonal.mean(1, keepdims=True)
    diagonal += np.where(mean > 0, ridge * mean, 1)
    return np.linalg.solve(damped, crossed)


def _best_ridge(hessians: list[np.ndarray], crossed: list[np.ndarray]) -> float | None:
    """Return the ridge whose correction, fitted on one half, helps the other most, or None if none helps."""
    best = None
    best_gain = 0.0
    # The gain has one peak, so the walk from the safest ridge can end where it falls.
    for ridge in _RIDGES:
        change = _ridge_solution(hessians[0], crossed[0], ridge)
        gain = float(np.sum(change * (2 * crossed[1] - hessians[1] @ change), dtype=np.float64))
        if not gain > best_gain:
            break
        best = ridge
        best_gain = gain
    return best


def bias_shift(weights: np.ndarray, encoded: np.ndarray, rows: Rows, rectified_bias: np.ndarray | None) -> np.ndarray:
    """Return, by output, the mean of what the layer's result lacks with `encoded` in the place of `weights`.

    `rectified_bias` is the bias of a layer whose result goes through a ReLU into an average. Only its positive results
    count then: errors often shrink a result, so that the negative ones would pull the bias the wrong way.
    """
    lost = (weights - encoded).transpose(0, 2, 1)
    input_means, error_means = rows.means
    mean = (error_means + input_means @ lost)[:, 0]
    if rectified_bias is None:
        return mean.reshape(-1)
    errors = rows.errors + rows.inputs @ lost
    results = rows.errors + rows.inputs @ weights.transpose(0, 2, 1) + rectified_bias.reshape(len(weights), 1, -1)
    is_active = results > 0
    # An output that is seldom active takes the mean of all its rows instead.
    sums = np.where(is_active, errors, 0).sum(1, np.float64) + _PRIOR_ROWS * mean
    return (sums / (is_active.sum(1) + _PRIOR_ROWS)).reshape(-1)
