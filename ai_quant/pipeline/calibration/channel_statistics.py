"""A small summary of each activation: how far each channel reaches, and a weighted choice of its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

# What the statistics of one tensor keep. More rows estimate errors better, and take memory and time.
_MOST_VALUES = 1 << 16
_FEWEST_ROWS = 96
_MOST_ROWS = 4096
_ROWS_SEEN = 1024  # of one sample, as candidates to keep
_FIRST_ROWS = 24  # samples whose first row is kept as well, as that may be a class token
_WIDEST_BANDWIDTH = 0.25  # a range then grows by about one bit at most
_WIDE_ROW = 512  # values, from which NumPy reduces at full speed
_PLAIN_ROW = 0.002  # the chance that an ordinary row is kept, beside one that holds a peak
_MASK = 1e15  # values beyond it are masks; it keeps their squares finite


@dataclass(frozen=True, eq=False)
class ChannelStatistics:
    """The range of each channel of one activation, and a weighted sample of its rows."""

    low: np.ndarray  # per channel of the last axis, with headroom for samples not seen
    high: np.ndarray
    rows: np.ndarray
    weights: np.ndarray  # the share of all rows that each stands for
    bandwidth: float  # of the logarithm of a gain, by which other samples may be like these but stronger or weaker
    spread_bandwidth: float  # the same for a gain on the values' distances from their mean
    first_rows: int = 0  # so many of `rows` come first, with no weight, and are each the first row of a sample

    @property
    def mean(self) -> float:
        return float(self.weights @ self.rows.mean(1))

    @cached_property
    def power(self) -> np.ndarray:
        """The mean square of each channel."""
        return np.einsum("r,rc,rc->c", self.weights, self.rows, self.rows, dtype=np.float64)

    @cached_property
    def typical_power(self) -> float:
        """The geometric mean of the rows' mean squares, which a few huge rows do not move."""
        return float(np.exp(self.weights @ np.log(np.square(self.rows, dtype=np.float64).mean(1) + 1e-30)))

    def weights_with_first(self, share: float) -> np.ndarray:
        """Return the weights of the rows, where the first row of a sample has this share of all."""
        weights = self.weights * np.float32(1 - share)
        weights[: self.first_rows] = share / max(self.first_rows, 1)
        return weights

    def clipped(self, bottom: float, top: float) -> "ChannelStatistics":
        """Return the statistics of the tensor after clipping."""
        low, high, rows = (np.clip(part, bottom, top) for part in (self.low, self.high, self.rows))
        return replace(self, low=low, high=high, rows=rows)

    def picked(self, channels: np.ndarray) -> "ChannelStatistics":
        """Return the statistics of these channels, in this order."""
        return replace(self, low=self.low[channels], high=self.high[channels], rows=self.rows[:, channels])

    def normalized(self) -> "ChannelStatistics":
        """Return the statistics of the tensor with each row scaled to length one."""
        lengths = np.linalg.norm(self.rows, axis=1, keepdims=True) + np.float32(1e-30)
        ones = np.ones_like(self.low)
        return replace(self, low=-ones, high=ones, rows=self.rows / lengths)

    def mapped(self, gain: np.ndarray | float = 1.0, offset: np.ndarray | float = 0.0) -> "ChannelStatistics":
        """Return the statistics of `gain * tensor + offset`, for a positive gain."""
        low, high, rows = ((part * gain + offset).astype(np.float32) for part in (self.low, self.high, self.rows))
        return replace(self, low=low, high=high, rows=rows)


ChannelStatisticsByTensor = Mapping[str, ChannelStatistics]  # by tensor label


class ChannelObserver:
    """Collects channel statistics sample by sample, in about `memory` bytes. It skips tensors that are too wide."""

    def __init__(self, tensor_count: int, memory: int) -> None:
        self._values = min(_MOST_VALUES, memory // (16 * max(tensor_count, 1)))
        self._random = np.random.default_rng(0)
        self._samplers: dict[str, _RowSampler | None] = {}

    def add(self, label: str, values: np.ndarray) -> None:
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        if label not in self._samplers:
            count = min(max(self._values // rows.shape[1], _FEWEST_ROWS), _MOST_ROWS)
            is_affordable = count * rows.shape[1] <= 16 * self._values
            self._samplers[label] = _RowSampler(rows.shape[1], count) if is_affordable else None
        sampler = self._samplers[label]
        if sampler and not sampler.add(rows, self._random):
            self._samplers[label] = None

    def channel_statistics(self) -> dict[str, ChannelStatistics]:
        return {label: sampler.finish() for label, sampler in self._samplers.items() if sampler}


class _RowSampler:
    """Priority sampling (Duffield, Lund and Thorup, 2007) keeps the rare large rows, and weighs them without bias."""

    def __init__(self, channels: int, count: int) -> None:
        self._count = count  # of the rows to keep
        self._samples = 0
        self._peaks = np.zeros((2, channels), np.float32)  # below zero and above it
        self._second_peaks = np.zeros((2, channels), np.float32)  # the same, without each one's own sample
        self._sample_ends: list[np.ndarray] = []  # each sample's lowest value, negated, and its highest
        self._first_rows: list[np.ndarray] = []
        self._rows: list[np.ndarray] = []
        self._draws: list[np.ndarray] = []  # for each row: its priority, its interest, and the rows it was drawn from
        self._threshold = 0.0

    def add(self, rows: np.ndarray, random: "np.random.Generator") -> bool:
        """Take in one sample's rows. Return False if the tensor has no fixed channels, or holds NaN."""
        if rows.shape[1] != self._peaks.shape[1]:
            return False
        ends = _ends(rows)
        if np.isnan(ends).any():
            return False
        peaks = np.maximum(ends, 0)
        self._samples += 1
        self._sample_ends.append(ends.max(1))
        if self._samples <= _FIRST_ROWS:
            self._first_rows.append(np.clip(rows[:1], -_MASK, _MASK))
        np.maximum(self._second_peaks, np.minimum(self._peaks, peaks), out=self._second_peaks)
        np.maximum(self._peaks, peaks, out=self._peaks)
        abs_max = self._peaks.max(0)
        seen = rows if len(rows) <= _ROWS_SEEN else rows[random.integers(len(rows), size=_ROWS_SEEN)]
        # A value is judged against the geometric mean of its channel's peak and the tensor's.
        yardstick = np.sqrt(abs_max) * np.sqrt(abs_max.max()) + np.float32(1e-30)
        interest = _PLAIN_ROW + (np.minimum(np.abs(seen), _MASK) / yardstick).max(1) ** 4
        priority = interest / (1 - random.random(len(seen)))
        kept = priority > self._threshold
        self._rows.append(np.clip(seen[kept], -_MASK, _MASK))
        self._draws.append(np.stack([priority, interest, np.full(len(seen), len(rows) / len(seen))], 1)[kept])
        if sum(map(len, self._rows)) > 2 * self._count:
            self._thin()
        return True

    def _thin(self) -> None:
        """Keep the rows of the highest priority. The next priority becomes the threshold for later rows."""
        rows = np.concatenate(self._rows)
        draws = np.concatenate(self._draws)
        order = np.argsort(-draws[:, 0], kind="stable")
        if len(order) > self._count:
            self._threshold = draws[order[self._count], 0]
        kept = order[: self._count]
        self._rows = [rows[kept]]
        self._draws = [draws[kept]]

    def finish(self) -> ChannelStatistics:
        self._thin()
        _, interest, drawn_from = self._draws[0].T
        weights = drawn_from * np.maximum(1, self._threshold / interest)
        margin = 1 + 2 / self._samples
        likely = np.stack(
            [_peaks_of_like_channels(*side) for side in zip(self._peaks, self._second_peaks, strict=True)]
        )
        below, above = np.maximum(self._peaks * margin, likely).astype(np.float32)
        rows = np.concatenate([*self._first_rows, self._rows[0]])
        weights = np.pad(weights / weights.sum(), (len(self._first_rows), 0)).astype(np.float32)
        under, over = np.array(self._sample_ends, np.float64).T
        stats = ChannelStatistics(
            -below, above, rows, weights, _bandwidth(np.maximum(under, over)), 0, len(self._first_rows)
        )
        return replace(stats, spread_bandwidth=_bandwidth(np.maximum(under + stats.mean, over - stats.mean)))


def _bandwidth(peaks: np.ndarray) -> float:
    """Return the width of a kernel that smooths the samples' peaks, on a logarithmic scale, by Scott's rule.

    Only the upper half of the peaks counts, as weak samples say nothing of how strong others get.
    """
    if len(peaks) < 2 or peaks.max() <= 0:
        return 0.0
    logarithms = np.log(peaks[peaks > 0])
    excess = np.maximum(logarithms - np.median(logarithms), 0)
    deviation = np.sqrt(2 * np.square(excess).mean())
    return float(min(deviation * len(peaks) ** -0.2, _WIDEST_BANDWIDTH))


def _peaks_of_like_channels(peaks: np.ndarray, second_peaks: np.ndarray) -> np.ndarray:
    """Return, for each channel, the highest peak of any channel that looked no larger until one sample raised it.

    A channel that fires on few inputs looks small on a few samples, and its own peaks cannot tell. But the other
    channels of its tensor show how far such a one goes once the right input comes.
    """
    order = np.argsort(second_peaks, kind="stable")
    reached = np.maximum.accumulate(peaks[order])
    return reached[np.searchsorted(second_peaks[order], peaks, side="right") - 1]


def _ends(rows: np.ndarray) -> np.ndarray:
    """Return each channel's lowest value, negated, and its highest, as [2, channels]."""
    # NumPy reduces narrow rows slowly, so several go side by side.
    channels = rows.shape[1]
    abreast = np.gcd(len(rows), 1 << max(_WIDE_ROW // channels, 1).bit_length())
    wide = rows.reshape(-1, abreast * channels)
    low = wide.min(0).reshape(-1, channels).min(0)
    high = wide.max(0).reshape(-1, channels).max(0)
    return np.clip(np.stack([-low, high]), -_MASK, _MASK)
