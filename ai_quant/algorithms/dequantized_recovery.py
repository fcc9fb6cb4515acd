"""Recover the quantized values from float weights that quantization-aware training has rounded already."""

from dataclasses import replace

import numpy as np

from ai_quant.algorithms import mse
from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.algorithms.groups import encode_with, round_to_nearest, storable_scales
from ai_quant.errors import PlanError

# The largest error that still counts as recovered: a share of the group's peak that allows for weights that were
# kept as float16, or else litert-quantizer's absolute limit.
_RELATIVE_TOLERANCE = 2.0**-10
_ABSOLUTE_TOLERANCE = 1e-4
_EXACT = 2.0**-20  # of the peak: float32's own rounding


def encode(request: WeightRequest) -> Encoding:
    """Recover the quantized values. Other weights are an error, or with `skip_checks` get searched scales."""
    has_searched = False

    def choose(values: np.ndarray, mass: np.ndarray | None, weight_format: WeightFormat) -> np.ndarray:
        nonlocal has_searched
        peaks = np.abs(values).max(1)
        scales, errors = _recover_scales(values, peaks, weight_format)
        is_lost = errors > np.maximum(_RELATIVE_TOLERANCE * peaks, _ABSOLUTE_TOLERANCE)
        if is_lost.any():
            if not request.skip_checks:
                raise _not_recoverable(weight_format)
            has_searched = True
            scales[is_lost] = mse.choose(values[is_lost], None if mass is None else mass[is_lost], weight_format)
        return scales

    encoding = encode_with(choose, request)
    if has_searched:
        note = "some of its weights lie on no grid, so a search chose their scales"
        return replace(encoding, note=note, is_warned=True)
    return replace(encoding, note="its codes were recovered from the float weights")


def _not_recoverable(weight_format: WeightFormat) -> PlanError:
    if weight_format.block:
        granularity = "block"
    elif weight_format.axis is None:
        granularity = "tensor"
    else:
        granularity = "channel"
    return PlanError(
        f"they lie on no symmetric {weight_format.dtype} grid per {granularity}, so no codes can be recovered; "
        "give the bits and the granularity that the model was trained with, or use another algorithm"
    )


def _recover_scales(
    values: np.ndarray, peaks: np.ndarray, weight_format: WeightFormat
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's scale and its largest error. A peak is a whole multiple of the scale, so each is tried."""
    low, high = weight_format.quantized_range
    float32_scales = replace(weight_format, block=0)  # training did not round its scales to bfloat16
    scales = np.ones_like(peaks)
    errors = np.full_like(peaks, np.inf)
    unsolved = np.arange(len(values))
    for multiple in (high, *range(-low, high, -1), *range(high - 1, 0, -1)):
        rows = values[unsolved]
        trial = storable_scales(peaks[unsolved] / multiple, float32_scales)
        error = np.abs(round_to_nearest(rows, trial, weight_format) * trial[:, None] - rows).max(1)
        is_better = error < errors[unsolved]
        scales[unsolved[is_better]] = trial[is_better]
        errors[unsolved[is_better]] = error[is_better]
        unsolved = unsolved[error > _EXACT * peaks[unsolved]]
        if not len(unsolved):
            break
    # A finer scale fits too, and gives values with a common factor. The coarsest is the one that training used.
    magnitudes = np.abs(round_to_nearest(values, scales, weight_format)).astype(np.uint8)
    may_divide = ~(magnitudes == 1).any(1)
    scales[may_divide] *= np.maximum(np.gcd.reduce(magnitudes[may_divide], 1), 1)
    return scales, errors
