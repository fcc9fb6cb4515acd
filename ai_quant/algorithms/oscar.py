"""OSCAR: widen the columns that meet large inputs, then clip, both to lessen the error at the layer's output.

Input channels are taken to be uncorrelated, so that error is the sum of `mu2 * (error of the weight)^2`. The
scaling is searched as in Lin et al., "AWQ: Activation-aware Weight Quantization", 2023.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ai_quant.algorithms import mse
from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.algorithms.groups import encode_with, round_to_nearest, weighted_sums
from ai_quant.algorithms.transforms import ColumnScaling, transformed
from ai_quant.litert.model.constants import Constant

# A column is widened by (its input's energy / its own energy) to one of these powers. Where the rounding noise
# follows the energy of a group, 1/4 is the best.
_POWERS = (0.125, 0.25, 0.375)
_TRIAL_VALUES = 1 << 17  # of the weights, on which the powers are compared; more take longer
_MAX_FACTOR = 1e3  # that a column is widened or narrowed by


def encode(request: WeightRequest) -> Encoding:
    if request.hessian is None:
        return mse.encode(request)
    weights = request.weights
    mu2 = importance(request.hessian.mu2)
    energy = column_energy([weights])
    trial_rows = _some_rows(weights)
    options = [None, *(balancing(mu2, energy, power) for power in _POWERS)]
    scaling = min(options, key=lambda option: _output_error(trial_rows, mu2, option, request.format))
    scaled = replace(request, weights=transformed(weights, scaling))
    encoding = encode_with(mse.choose, scaled, _scaled_mu2(mu2, scaling))
    note = "OSCAR scaled its columns and chose its clipping" if scaling else "OSCAR chose its clipping"
    return replace(encoding, transform=scaling, note=note)


def importance(mu2: np.ndarray) -> np.ndarray:
    """Return what each column's error costs, around 1. None is free, as a silent channel may yet be used."""
    mean = np.mean(mu2, dtype=np.float64)
    return np.maximum(mu2 / mean, 1e-6).astype(np.float32) if mean > 0 else np.ones(len(mu2), np.float32)


def column_energy(matrices: Sequence[Constant]) -> np.ndarray:
    """Return each column's sum of squares over all these matrices, normalized to a mean of 1."""
    sums = (np.einsum("ij,ij->j", rows, rows, dtype=np.float64) for matrix in matrices for _, rows in matrix.chunks())
    return importance(np.asarray(sum(sums)))


def balancing(mu2: np.ndarray, energy: np.ndarray, power: float) -> ColumnScaling:
    """Return the scaling that widens columns with strong inputs and weak weights. Its geometric mean is 1."""
    logs = power * np.log(energy / mu2)
    return ColumnScaling(np.clip(np.exp(logs - logs.mean()), 1 / _MAX_FACTOR, _MAX_FACTOR).astype(np.float32))


def _scaled_mu2(mu2: np.ndarray, scaling: ColumnScaling | None) -> np.ndarray:
    """Return the mean square of each input channel after `scaling`."""
    return mu2 * np.square(scaling.multiplier) if scaling else mu2


def _some_rows(weights: Constant) -> np.ndarray:
    """Return evenly spaced rows with about `_TRIAL_VALUES` values in all."""
    stride = -(-weights.size // _TRIAL_VALUES)
    return np.concatenate([rows[-start % stride :: stride].copy() for start, rows in weights.chunks()])


def _output_error(
    rows: np.ndarray, mu2: np.ndarray, scaling: ColumnScaling | None, weight_format: WeightFormat
) -> float:
    """Return the squared error at the layer's output, if these rows are scaled and then quantized."""
    if weight_format.block:
        width = weight_format.block
    elif weight_format.axis is None:
        width = rows.size
    else:
        width = rows.shape[1]
    values = (scaling.apply(rows) if scaling else rows).reshape(-1, width)
    mass = np.tile(_scaled_mu2(mu2, scaling), len(rows)).reshape(-1, width)
    scales = mse.choose(values, mass, weight_format)
    errors = round_to_nearest(values, scales, weight_format) * scales[:, None] - values
    return float(weighted_sums(np.square(errors, dtype=np.float64), mass).sum())
