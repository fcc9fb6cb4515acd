"""What is measured of one layer, one sample at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ai_quant.evaluation.metrics import ErrorStats, decibels, power, rounded
from ai_quant.litert.model.graph import Tensor
from ai_quant.numerics import dtypes
from ai_quant.numerics.mask_values import MASKED_SCORE_BELOW

BINS = 64
_BINNED_PER_SAMPLE = 1 << 14
_MIN_ROWS_TO_FIT = 8


@dataclass(frozen=True)
class ScalarQParams:
    """The real values that a tensor's integers stand for."""

    low: float
    high: float
    scale: float

    @classmethod
    def of(cls, tensor: Tensor) -> "ScalarQParams | None":
        if not (tensor.is_quantized and tensor.qparams and len(tensor.qparams.scale) == 1):
            return None
        scale = float(tensor.qparams.scale[0])
        zero_point = int(tensor.qparams.zero_point[0])
        low, high = (scale * (value - zero_point) for value in dtypes.integer_range(tensor.dtype))
        return cls(low, high, scale) if 0 < scale < np.inf else None


class Rescaling:
    """The gain and the offset of each channel of an equalized tensor, by least squares."""

    def __init__(self) -> None:
        self._rows = 0
        self._sums = np.zeros(())

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        x, y = (side.reshape(-1, expected.shape[-1]).astype(np.float64) for side in (expected, actual))
        self._rows += len(x)
        self._sums = self._sums + np.array([x.sum(0), y.sum(0), (x * x).sum(0), (x * y).sum(0)])

    def fit(self) -> tuple[np.ndarray, np.ndarray]:
        x, y, xx, xy = self._sums / self._rows
        gain = (xy - x * y) / (xx - x * x)
        # A channel that is constant on either side tells nothing of its gain.
        is_known = (xx - x * x > 1e-9 * xx) & (gain > 1e-9)
        gain = np.where(is_known, gain, 1)
        return gain.astype(np.float32), (y - gain * x).astype(np.float32)

    @property
    def is_sound(self) -> bool:
        """Whether there were enough rows. A fit to a few values would explain their error away."""
        return self._rows >= _MIN_ROWS_TO_FIT


class LayerMeter:
    """The running sums of one layer. `survey` sees all samples first, so that `add` can bin the values."""

    def __init__(self, qparams: ScalarQParams | None, is_masked: bool) -> None:
        self._qparams = qparams
        self._is_masked = is_masked
        self._low = np.inf
        self._high = -np.inf
        self._total = ErrorStats()
        self._counts = np.zeros((2, BINS), np.int64)
        self._clipped = 0
        self._signal = self._own = self._inherited = self._clipping = self._rounding = 0.0
        self._has_own = False

    def survey(self, expected: np.ndarray) -> None:
        (values,) = self._counted(expected)
        if values.size:
            self._low = min(self._low, float(values.min()))
            self._high = max(self._high, float(values.max()))

    def add(self, expected: np.ndarray, actual: np.ndarray, local: np.ndarray | None) -> None:
        """Take in one sample. `local` is what the float layer makes of the quantized model's inputs to it."""
        if local is None:
            expected, actual = self._counted(expected, actual)
        else:
            expected, actual, local = self._counted(expected, actual, local)
        if not expected.size:
            return
        self._total.add(expected, actual)
        self._bin(expected, actual)
        if qparams := self._qparams:
            is_clipped = (expected < qparams.low - qparams.scale) | (expected > qparams.high + qparams.scale)
            self._clipped += int(is_clipped.sum())
        if local is None:
            return
        # The float layer can fail on what it inherits, as RSQRT does on a value that was rounded to zero.
        is_finite = np.isfinite(local)
        local = self._saturated(local, expected)
        if is_finite.all():
            self._split(expected, actual, local)
        elif is_finite.any():
            self._split(expected[is_finite], actual[is_finite], local[is_finite])

    def _split(self, expected: np.ndarray, actual: np.ndarray, local: np.ndarray) -> None:
        """Split the error into the inherited and the own, and the own into clipping and rounding."""
        self._has_own = True
        self._signal += _power(expected)
        self._own += _power(actual - local)
        self._inherited += _power(local - expected)
        if qparams := self._qparams:
            kept = local.clip(qparams.low, qparams.high)
            self._clipping += _power(local - kept)
            self._rounding += _power(kept - np.rint(kept / qparams.scale) * qparams.scale)

    def _saturated(self, local: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Clip the values that only inherited error pushes out of the range, as they are no fault of the range."""
        if qparams := self._qparams:
            return np.clip(local, np.minimum(expected, qparams.low), np.maximum(expected, qparams.high))
        return local

    def noise(self, expected: np.ndarray, actual: np.ndarray, local: np.ndarray) -> np.ndarray:
        """Return the layer's own error in one sample."""
        error = np.nan_to_num(actual - self._saturated(local, expected), posinf=0, neginf=0)
        return np.where(expected > MASKED_SCORE_BELOW, error, np.float32(0)) if self._is_masked else error

    @property
    def own_snr_db(self) -> float | None:
        return decibels(self._signal, self._own) if self._has_own else None

    def result(self) -> dict[str, Any] | None:
        """Return fields of `layers.Layer`, or None if the tensor never held a value."""
        total = self._total
        qparams = self._qparams
        if not total.elements:
            return None
        p, q = (self._counts + 0.5) / (self._counts + 0.5).sum(1, keepdims=True)
        is_split = qparams and 0 < self._own < np.inf
        return {
            "snr_db": total.snr_db,
            "mse": total.mse,
            "cosine": total.cosine,
            "histogram_kl": rounded(float(p @ np.log(p / q))),
            "own_snr_db": self.own_snr_db,
            "inherited_snr_db": decibels(self._signal, self._inherited) if self._has_own else None,
            "clipped": rounded(self._clipped / total.elements) if qparams else None,
            "clipping_share": rounded(min(self._clipping / self._own, 1)) if is_split else None,
            "rounding_share": rounded(min(self._rounding / self._own, 1)) if is_split else None,
            "value_range": list(map(rounded, self._span)),
            "chosen_range": [rounded(qparams.low), rounded(qparams.high)] if qparams else None,
            "histogram": self._counts[0].tolist(),
        }

    @property
    def _span(self) -> tuple[float, float]:
        return (self._low, self._high) if self._low <= self._high else (0.0, 0.0)

    def _bin(self, *sides: np.ndarray) -> None:
        low, high = self._span
        # An odd stride does not stay on a few channels, whose count is mostly a power of two.
        stride = sides[0].size // _BINNED_PER_SAMPLE | 1
        for counts, side in zip(self._counts, sides, strict=True):
            places = (side[::stride].astype(np.float64) - low) * (BINS / (high - low or 1))
            counts += np.bincount(np.fmin(np.fmax(places, 0), BINS - 1).astype(np.intp), minlength=BINS)

    def _counted(self, expected: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
        """Return the arrays flat, and without the places where the float model holds a mask or no number."""
        kept = np.isfinite(expected)
        if self._is_masked:
            kept &= expected > MASKED_SCORE_BELOW
        return [side.reshape(-1) if kept.all() else side[kept] for side in (expected, *others)]


def _power(values: np.ndarray) -> float:
    """Return the sum of squares, in float64 only where float32 underflows or overflows."""
    quick = power(values)
    return quick if 1e-20 < quick < np.inf else power(values.astype(np.float64))
