"""Find the codes again in float weights that quantization-aware training left on a grid."""

import functools
from dataclasses import replace

import numpy as np

from ai_quant.algorithms import mse
from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.algorithms.groups import encode_with, nearest_codes, storable
from ai_quant.errors import PlanError

# The largest error that still counts as recovered: a share of the group's peak that allows for weights that were
# kept as float16, or else the peer's absolute limit.
_RELATIVE, _ABSOLUTE = 2.0**-10, 1e-4
_EXACT = 2.0**-20  # of the peak: float32's own rounding


def encode(request: WeightRequest) -> Encoding:
    missed: list[int] = []
    encoding = encode_with(functools.partial(_choose, missed if request.skip_checks else None), request)
    if any(missed):
        note = "some of its weights lie on no grid, so a search chose their scales"
        return replace(encoding, note=note, is_warned=True)
    return replace(encoding, note="its codes were recovered from the float weights")


def _choose(missed: list[int] | None, values: np.ndarray, mass: np.ndarray | None, form: WeightFormat) -> np.ndarray:
    peaks = np.abs(values).max(1)
    steps, errors = _grids(values, peaks, form)
    is_lost = errors > np.maximum(_RELATIVE * peaks, _ABSOLUTE)
    if is_lost.any():
        if missed is None:
            unit = "block" if form.block else "tensor" if form.axis is None else "channel"
            raise PlanError(
                f"they lie on no symmetric {form.dtype} grid per {unit}, so no codes can be recovered; give the bits "
                "and the granularity that the model was trained with, or use another algorithm"
            )
        missed.append(int(is_lost.sum()))
        steps[is_lost] = mse.choose(values[is_lost], None if mass is None else mass[is_lost], form)
    return steps


def _grids(values: np.ndarray, peaks: np.ndarray, form: WeightFormat) -> tuple[np.ndarray, np.ndarray]:
    """The step of each group and its largest error. A group's peak is a whole number of steps, so each is tried."""
    low, high = form.quantized_range
    exact = replace(form, block=0)
    steps, errors = np.ones_like(peaks), np.full_like(peaks, np.inf)
    pending = np.arange(len(values))
    for peak_code in (high, *range(-low, high, -1), *range(high - 1, 0, -1)):
        rows, step = values[pending], storable(peaks[pending] / peak_code, exact)
        error = np.abs(nearest_codes(rows, step, form) * step[:, None] - rows).max(1)
        is_better = error < errors[pending]
        steps[pending[is_better]], errors[pending[is_better]] = step[is_better], error[is_better]
        if not len(pending := pending[error > _EXACT * peaks[pending]]):
            break
    # Codes with a common factor fit a finer grid too, but the coarsest is the one that training used.
    codes = np.abs(nearest_codes(values, steps, form)).astype(np.uint8)
    may_divide = ~(codes == 1).any(1)
    steps[may_divide] *= np.maximum(np.gcd.reduce(codes[may_divide], 1), 1)
    return steps, errors
