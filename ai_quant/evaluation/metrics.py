"""How close two models' outputs are, accumulated one sample at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ai_quant.model.calls import Sample

SNR_LIMIT_DB = 100.0
_CHUNK = 1 << 15  # values widened at a time, which then stay in the cache


def decibels(signal: float, noise: float) -> float:
    """The ratio of two powers, held within 100 dB either way."""
    if not math.isfinite(noise) or (noise and not signal):
        return -SNR_LIMIT_DB
    exact = 10 * (math.log10(signal) - math.log10(noise)) if noise else SNR_LIMIT_DB
    return round(min(max(exact, -SNR_LIMIT_DB), SNR_LIMIT_DB), 2)


def rounded(value: float) -> float | None:
    """To six digits, or None for what JSON cannot hold."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def power(values: np.ndarray) -> float:
    return float(np.vdot(values, values).real)


@dataclass
class ErrorStats:
    signal: float = 0.0
    noise: float = 0.0
    agreeing: int = 0
    rows: int = 0
    fault: str | None = None  # a difference that rounding cannot explain
    elements: int = 0
    samples: int = 0
    cosines: float = 0.0  # added up over the samples

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if expected.shape != actual.shape:
            self.fault = f"has shape {list(actual.shape)} in place of {list(expected.shape)}"
            return
        if expected.dtype.kind == "f" and expected.ndim and expected.shape[-1] > 1 and expected.size:
            same = expected.argmax(-1) == actual.argmax(-1)
            self.agreeing, self.rows = self.agreeing + int(same.sum()), self.rows + same.size
        if not (finite := np.isfinite(expected)).all():
            expected, actual = expected[finite], actual[finite]
        signal, noise, other = _powers(expected.reshape(-1), actual.reshape(-1))
        self.signal, self.noise = self.signal + signal, self.noise + noise
        self.elements, self.samples = self.elements + expected.size, self.samples + 1
        norms = math.sqrt(signal) * math.sqrt(other)
        self.cosines += (signal + other - noise) / (2 * norms) if norms else float(not noise)
        if not math.isfinite(self.noise):
            self.fault = "holds NaN or infinity where the original does not"

    @property
    def snr_db(self) -> float:
        """Held within 100 dB either way."""
        return -SNR_LIMIT_DB if self.fault else decibels(self.signal, self.noise)

    @property
    def mse(self) -> float | None:
        return None if self.fault else rounded(self.noise / max(self.elements, 1))

    @property
    def cosine(self) -> float | None:
        """The mean over the samples."""
        return None if self.fault or not self.samples else rounded(self.cosines / self.samples)

    @property
    def top1_agreement(self) -> float | None:
        """The share of rows along the last axis whose largest value is in the same place."""
        return round(self.agreeing / self.rows, 4) if self.rows else None


@np.errstate(invalid="ignore", over="ignore")  # the caller sees a NaN or an infinity in the sums
def _powers(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float, float]:
    """The sums of the squares of `expected`, of the difference, and of `actual`."""
    wide = np.result_type(expected, actual, np.float64)
    signal = noise = other = 0.0
    for start in range(0, expected.size, _CHUNK):
        wanted, got = (side[start : start + _CHUNK].astype(wide) for side in (expected, actual))
        signal, noise, other = signal + power(wanted), noise + power(wanted - got), other + power(got)
    return signal, noise, other


def closeness(expected: Iterable[Sample], actual: Iterable[Sample], qualify: bool) -> dict[str, ErrorStats]:
    """Per output, over the samples that both runs have. `qualify` puts the signature's key before each name."""
    results: dict[str, ErrorStats] = {}
    for (key, wanted), (_, got) in zip(expected, actual, strict=False):
        for name, value in wanted.items():
            results.setdefault(f"{key}/{name}" if qualify else name, ErrorStats()).add(value, got[name])
    return results
