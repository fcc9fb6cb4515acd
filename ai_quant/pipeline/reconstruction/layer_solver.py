"""Layer-wise reconstruction: make one layer give the float model's result from the quantized model's input.

It minimizes |W @ x - Q @ x' - b|^2, where x is the float input and x' the quantized one. A ridge regression moves W
towards that, GPTQ (Frantar et al., 2022) rounds it to Q, and bias correction (Nagel et al., 2019) sets b to the mean
error. The regression is followed only as far as its fit on one half of the samples helps the other.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ai_quant.algorithms.gptq_solver import DAMPING, GptqSolver
from ai_quant.litert.ops.layer import Layer

# How many of a layer's positions to sample. More rows give a truer Hessian, and take memory and time.
_FEWEST_ROWS = 8192
_ROWS_PER_COLUMN = 32
_MOST_VALUES = 1 << 25
_RIDGES = (10.0, 1.0, 1e-1, 1e-2, 1e-3)  # as shares of the mean variance of the inputs
_PRIOR_ROWS = 16  # by so many rows, the mean of all errors counts beside those of the active rows
_LARGEST = 1e15  # a sample beyond it, or with NaN, would overflow the sums of squares


@dataclass(frozen=True)
class Rows:
    """What a layer sees at some of its positions."""

    inputs: np.ndarray  # [group, row, column]: in the quantized model
    errors: np.ndarray  # [group, row, output]: what the float weights' result lacks on those inputs
    half: int  # the rows before this one and the others come from different samples


def gather_rows(layer: Layer, pairs: Iterable[tuple[np.ndarray, np.ndarray]], count: int) -> Rows | None:
    """Return the rows at random positions of each usable sample, or None if there is none.

    `pairs` are the layer's inputs in the float and in the quantized model, for each of `count` samples.
    """
    weights = matrix_of(layer, layer.weights.values())
    groups, _, columns = weights.shape
    wanted = min(max(_FEWEST_ROWS, _ROWS_PER_COLUMN * columns), _MOST_VALUES // (groups * columns))
    random = np.random.default_rng(0)
    inputs = []
    errors = []
    for exact, actual in pairs:
        if exact.shape != actual.shape or not exact.size:
            continue
        windows = _windows(layer, np.stack([actual, exact - actual]))
        positions = int(np.prod(windows.shape[1:4]))
        chosen = random.choice(positions, min(positions, max(wanted // count, 1)), replace=False)
        batch, y, x = np.unravel_index(chosen, windows.shape[1:4])
        seen = windows[:, batch, y, x]
        # From [stack, row, channel, tap y, tap x] to [stack, group, row, column], in the weights' order.
        seen = seen.reshape(2, len(chosen), groups, -1, seen.shape[-2] * seen.shape[-1])
        seen = seen.transpose(0, 2, 1, 4, 3).reshape(2, groups, len(chosen), columns)
        if np.abs(seen).max() < _LARGEST:
            inputs.append(seen[0])
            errors.append(seen[1] @ weights.transpose(0, 2, 1))
    if not inputs:
        return None
    half = sum(part.shape[1] for part in inputs[: len(inputs) // 2])
    return Rows(np.concatenate(inputs, 1), np.concatenate(errors, 1), half)


def matrix_of(layer: Layer, values: np.ndarray) -> np.ndarray:
    """Return weights as [group, output, column]."""
    grouped = layer.grouped(values)
    return grouped.reshape(*grouped.shape[:2], -1)


def _windows(layer: Layer, stacked: np.ndarray) -> np.ndarray:
    """Return what the filter covers at each position, as a view [stack, batch, y, x, channel, tap y, tap x]."""
    window = layer.window
    if window is None:
        return stacked.reshape(len(stacked), -1, 1, 1, layer.channels, 1, 1)
    if window.is_padded(stacked.shape[1:]):
        stacked = np.pad(stacked, [[0, 0], *window.padding(stacked.shape[1:])])
    views = sliding_window_view(stacked, window.extent, (2, 3))
    return views[:, :, :: window.strides[0], :: window.strides[1], :, :: window.dilations[0], :: window.dilations[1]]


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
    # With few rows for its columns, a Hessian wrongly shows most directions as idle.
    _, row_count, column_count = rows.inputs.shape
    damping = DAMPING + 0.1 * min(column_count / row_count, 10)
    return GptqSolver.of(hessian, damping).round(weights, scales, *bounds)


def _second_moments(rows: Rows, is_centred: bool) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return, for each half of the rows, the Hessian of the inputs and their product with the errors."""
    hessians = []
    crossed = []
    for half in (slice(rows.half), slice(rows.half, None)):
        inputs = rows.inputs[:, half]
        errors = rows.errors[:, half]
        if is_centred:
            inputs = inputs - rows.inputs.mean(1, keepdims=True)
            errors = errors - rows.errors.mean(1, keepdims=True)
        hessians.append(inputs.transpose(0, 2, 1) @ inputs)
        crossed.append(inputs.transpose(0, 2, 1) @ errors)
    return hessians, crossed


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
    mean = rows.errors.mean(1, np.float64) + (rows.inputs.mean(1, np.float64, keepdims=True) @ lost)[:, 0]
    if rectified_bias is None:
        return mean.reshape(-1)
    errors = rows.errors + rows.inputs @ lost
    results = rows.errors + rows.inputs @ weights.transpose(0, 2, 1) + rectified_bias.reshape(len(weights), 1, -1)
    is_active = results > 0
    # An output that is seldom active takes the mean of all its rows instead.
    sums = np.where(is_active, errors, 0).sum(1, np.float64) + _PRIOR_ROWS * mean
    return (sums / (is_active.sum(1) + _PRIOR_ROWS)).reshape(-1)
