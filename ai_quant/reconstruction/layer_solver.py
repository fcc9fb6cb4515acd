"""Fit one layer's codes and bias, so that it gives the float model's result from the quantized model's input."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ai_quant.algorithms.gptq_solver import DAMPING, GptqSolver
from ai_quant.model.schema import schema
from ai_quant.ops.layer import Layer

_FEWEST_ROWS, _ROWS_PER_COLUMN, _MOST_VALUES = 8192, 32, 1 << 23
_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)  # as shares of the mean variance of the inputs
_LARGEST = 1e15  # a sample beyond it, or with NaN, would overflow the sums of squares
_FEW_COLUMNS = 64  # up to here, all groups are rounded side by side


@dataclass(frozen=True)
class Rows:
    """What a layer sees at some of its positions, as [group, row, column]."""

    inputs: np.ndarray  # in the quantized model
    errors: np.ndarray  # what the float weights' result lacks for that, by output
    half: int  # the rows before this one and the others come from different samples


def gather_rows(layer: Layer, pairs: Iterable[tuple[np.ndarray, np.ndarray]], count: int) -> Rows | None:
    """`pairs` are the layer's inputs in the float and in the quantized model, for each of `count` samples."""
    weights = matrix_of(layer, layer.weights.values())
    groups, _, columns = weights.shape
    wanted = min(max(_FEWEST_ROWS, _ROWS_PER_COLUMN * columns), _MOST_VALUES // (groups * columns))
    random = np.random.default_rng(0)
    inputs, errors = [], []
    for exact, actual in pairs:
        if exact.shape == actual.shape and exact.size:
            views = _windows(layer, np.stack([actual, exact - actual]))
            positions = int(np.prod(views.shape[1:4]))
            chosen = random.choice(positions, min(positions, max(wanted // count, 1)), replace=False)
            batch, y, x = np.unravel_index(chosen, views.shape[1:4])
            seen = views[:, batch, y, x]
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
    """Weights as [group, output, column]."""
    grouped = layer.grouped(values)
    return grouped.reshape(*grouped.shape[:2], -1)


def _windows(layer: Layer, stacked: np.ndarray) -> np.ndarray:
    """A view as [stack, batch, y, x, channel, tap y, tap x]."""
    op = layer.op
    if op.kind == "FULLY_CONNECTED":
        return stacked.reshape(len(stacked), -1, 1, 1, layer.channels, 1, 1)
    strides = op.option("strideH"), op.option("strideW")
    dilations = op.option("dilationHFactor"), op.option("dilationWFactor")
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(layer.weights.shape[1:3], dilations, strict=True)]
    if op.option("padding") == schema.Padding.SAME and max(spans) > 1:
        sizes = zip(stacked.shape[2:4], spans, strides, strict=True)
        totals = [max((-(-size // stride) - 1) * stride + span - size, 0) for size, span, stride in sizes]
        stacked = np.pad(stacked, [(0, 0), (0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)])
    views = sliding_window_view(stacked, spans, (2, 3))
    return views[:, :, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]


def round_weights(
    weights: np.ndarray, rows: Rows, steps: np.ndarray, bounds: tuple[np.ndarray, np.ndarray], is_centred: bool
) -> np.ndarray:
    """Codes less their zero points. `is_centred` leaves the mean error to the bias."""
    inputs, errors = (part - part.mean(1, keepdims=True) if is_centred else part for part in (rows.inputs, rows.errors))
    halves = [(inputs[:, part], errors[:, part]) for part in (slice(rows.half), slice(rows.half, None))]
    hessians, crossed = ([_product(half[0], half[side]) for half in halves] for side in (0, 1))
    hessian = hessians[0].astype(np.float64) + hessians[1]
    if ridge := _best_ridge(hessians, crossed):
        weights = weights + np.linalg.solve(_damped(hessian, ridge), crossed[0] + crossed[1]).transpose(0, 2, 1)
    # With few rows for its columns, a Hessian wrongly shows most directions as idle.
    damping = DAMPING + 0.1 * min(inputs.shape[2] / inputs.shape[1], 10)
    if weights.shape[2] <= _FEW_COLUMNS:
        return _round_side_by_side(weights, _damped(hessian, damping), steps, *bounds)
    parts = zip(weights, hessian, steps, *bounds, strict=True)
    return np.stack([GptqSolver.of(h, damping).round(w, s, low[:, 0], high[:, 0]) for w, h, s, low, high in parts])


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left.transpose(0, 2, 1) @ right


def _damped(hessian: np.ndarray, share: float) -> np.ndarray:
    mean = np.einsum("gii->g", hessian) / hessian.shape[1]
    return hessian + np.where(mean > 0, share * mean, 1)[:, None, None] * np.eye(hessian.shape[1])


def _best_ridge(hessians: list[np.ndarray], crossed: list[np.ndarray]) -> float | None:
    """The ridge whose correction, fitted on one half, helps the other most. None if none helps."""
    values, vectors = np.linalg.eigh(hessians[0])
    mean = np.maximum(values.mean(1, keepdims=True), 1e-30)
    fitted, wanted = (_product(vectors, side).astype(np.float64) for side in crossed)
    # In the basis of the eigenvectors a ridge only scales rows, so each costs no further product.
    gain = np.einsum("gio,gio->gi", fitted, wanted)
    cost = _product(vectors, hessians[1] @ vectors) * (fitted @ fitted.transpose(0, 2, 1))
    gains = {}
    for ridge in _RIDGES:
        shrink = 1 / (np.maximum(values, 0, dtype=np.float64) + ridge * mean)
        gains[ridge] = np.sum(shrink * (2 * gain - np.einsum("gij,gj->gi", cost, shrink)))
    best = max(gains, key=lambda ridge: gains[ridge])
    return best if gains[best] > 0 else None


def _round_side_by_side(
    weights: np.ndarray, hessian: np.ndarray, steps: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """`Feedback.round` for many small groups at once, as a depthwise convolution has them."""
    factor = np.linalg.cholesky(hessian[:, ::-1, ::-1])[:, ::-1, ::-1]
    gains = factor / np.einsum("gii->gi", factor)[:, None, :]
    codes, errors = np.empty_like(weights), np.array(weights)
    for k in range(weights.shape[2]):
        own = np.s_[:, :, k : k + 1]
        codes[own] = np.clip(np.rint((weights[own] + errors[:, :, :k] @ gains[:, :k, k : k + 1]) / steps), low, high)
        errors[own] -= codes[own] * steps
    return codes


def bias_shift(weights: np.ndarray, encoded: np.ndarray, rows: Rows) -> np.ndarray:
    """By output: the mean of what the layer's result lacks, with `encoded` in the place of `weights`."""
    drift = np.einsum("goc,gc->go", weights - encoded, rows.inputs.mean(1, np.float64))
    return (drift + rows.errors.mean(1, np.float64)).reshape(-1)
