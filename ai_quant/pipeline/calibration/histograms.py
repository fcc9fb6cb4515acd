"""Each activation's histogram and moving average, as they stream in and as the statistics store them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

BINS = 8192  # the stored layout depends on it
SMOOTHING = 0.95  # litert-quantizer's
COUNTS, LAYOUT, MOVING = "histogram", "histogram_layout", "moving_average"
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -100, 50  # larger values are masks, and are not counted
_CHUNK = 1 << 16  # values binned at a time, so that the temporaries stay in the cache


@dataclass(frozen=True, eq=False)
class Histogram:
    """The counts of a tensor's values. Its bins split the span of +-2^exponent, so that any two merge exactly."""

    counts: np.ndarray
    exponent: int
    zeros: int  # counted apart, as any qparams hold them exactly
    average: np.ndarray  # of the samples' minima and maxima
    first: np.ndarray  # the first sample's, with which a later run's average continues an earlier one's
    samples: int

    @classmethod
    def of(cls, values: np.ndarray) -> "Histogram":
        """Return the histogram of one sample."""
        values = values.reshape(-1)
        ends = np.nan_to_num(np.array([np.fmin.reduce(values), np.fmax.reduce(values)])).astype(np.float64)
        if not np.abs(values).max() < 2.0**_HIGHEST_EXPONENT:
            values = values[np.abs(values) < 2.0**_HIGHEST_EXPONENT]
        abs_max = max(float(values.max(initial=0)), -float(values.min(initial=0)), 2.0**_LOWEST_EXPONENT)
        _, exponent = math.frexp(abs_max)
        counts = np.zeros(BINS, np.int64)
        for start in range(0, values.size, _CHUNK):
            bins = np.floor(values[start : start + _CHUNK].astype(np.float64) * (BINS / 2 * 2.0**-exponent))
            counts += np.bincount(bins.astype(np.intp) + BINS // 2, minlength=BINS)
        zeros = values.size - int(np.count_nonzero(values))
        counts[BINS // 2] -= zeros
        return cls(counts, exponent, zeros, ends, ends, 1)

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(-1, 1, BINS + 1) * 2.0**self.exponent

    def then(self, later: "Histogram") -> "Histogram":
        """Return the histogram of these samples followed by those of `later`."""
        exponent = max(self.exponent, later.exponent)
        counts = self._counts_at(exponent) + later._counts_at(exponent)
        average = later.average + SMOOTHING**later.samples * (self.average - later.first)
        if later.samples == 1:  # the same, but huge values cannot cancel
            average = SMOOTHING * self.average + (1 - SMOOTHING) * later.first
        return Histogram(counts, exponent, self.zeros + later.zeros, average, self.first, self.samples + later.samples)

    def _counts_at(self, exponent: int) -> np.ndarray:
        """Return the counts in the wider bins of a larger exponent."""
        merged = self.counts.reshape(-1, min(1 << (exponent - self.exponent), BINS // 2)).sum(1)
        return np.pad(merged, (BINS - len(merged)) // 2)

    def to_entry(self) -> dict[str, np.ndarray]:
        """Return the keys that statistics store. Empty bins at both ends are left out."""
        used = np.flatnonzero(self.counts)
        start, stop = (used[0], used[-1] + 1) if used.size else (0, 0)
        layout = np.array([self.exponent, start, self.zeros, self.samples])
        return {COUNTS: self.counts[start:stop], LAYOUT: layout, MOVING: np.concatenate([self.average, self.first])}

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> "Histogram | None":
        """Read a tensor's entry in the statistics. Return None if it has no histogram, or a damaged one."""
        try:
            exponent, start, zeros, samples = map(int, entry[LAYOUT])
            used = np.asarray(entry[COUNTS], np.int64)
            moving = np.asarray(entry[MOVING], np.float64).reshape(2, 2)
        except (KeyError, TypeError, ValueError, OverflowError):
            return None
        is_placed = used.ndim == 1 and 0 <= start <= BINS - len(used) and _LOWEST_EXPONENT <= exponent <= 128
        amounts = (zeros, samples, used.min(initial=0), used.max(initial=0))
        if not (is_placed and all(0 <= amount < 2**48 for amount in amounts) and np.isfinite(moving).all()):
            return None
        return cls(np.pad(used, (start, BINS - start - len(used))), exponent, zeros, moving[0], moving[1], samples)


class HistogramObserver:
    """Collects a histogram for each tensor, sample by sample."""

    def __init__(self) -> None:
        self._histograms: dict[str, Histogram] = {}

    def add(self, label: str, values: np.ndarray) -> None:
        latest = Histogram.of(values)
        self._histograms[label] = self._histograms[label].then(latest) if label in self._histograms else latest

    def entries(self) -> dict[str, dict[str, np.ndarray]]:
        return {label: histogram.to_entry() for label, histogram in self._histograms.items()}


def merged_entries(first: Mapping[str, Any], second: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
    """Return the stored form of two entries' joint histogram, or nothing unless both have one."""
    earlier = Histogram.from_entry(first)
    later = Histogram.from_entry(second)
    return earlier.then(later).to_entry() if earlier and later else {}
