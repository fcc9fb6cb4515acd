"""A small summary of each activation: how far each channel reaches, and a weighted choice of its rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ai_quant.base.frozen import frozen

_MOST_VALUES, _FEWEST_ROWS, _MOST_ROWS = 1 << 16, 96, 4096  # that one sketch keeps
_ROWS_SEEN = 1024  # of one sample, as candidates for the sketch
_WIDE_ROW = 512
_HEADROOM = 4.0  # standard deviations of a channel's per-sample peak
_PLAIN_ROW = 0.002  # the chance that a quiet row is kept, beside one that holds a peak
_MASK = 1e15  # values beyond it are masks; it keeps their squares finite


@frozen(eq=False)
class ChannelStatistics:
    low: np.ndarray  # per channel of the last axis, with headroom for samples not seen
    high: np.ndarray
    rows: np.ndarray
    weights: np.ndarray  # the share of all rows that each stands for
    margin: float  # by which other samples may exceed these; the fewer there were, the more

    @cached_property
    def power(self) -> np.ndarray:
        """The mean square of each channel."""
        return np.einsum("r,rc,rc->c", self.weights, self.rows, self.rows, dtype=np.float64)

    @cached_property
    def typical_power(self) -> float:
        """The geometric mean of the rows' mean squares, which a few huge rows do not move."""
        return float(np.exp(self.weights @ np.log(np.square(self.rows, dtype=np.float64).mean(1) + 1e-30)))

    def clipped(self, bottom: float, top: float) -> "ChannelStatistics":
        low, high, rows = (np.clip(part, bottom, top) for part in (self.low, self.high, self.rows))
        return replace(self, low=low, high=high, rows=rows)

    def picked(self, channels: np.ndarray) -> "ChannelStatistics":
        return replace(self, low=self.low[channels], high=self.high[channels], rows=self.rows[:, channels])

    def normalized(self) -> "ChannelStatistics":
        """With rows of length one."""
        lengths, ones = np.linalg.norm(self.rows, axis=1, keepdims=True) + np.float32(1e-30), np.ones_like(self.low)
        return replace(self, low=-ones, high=ones, rows=self.rows / lengths)

    def mapped(self, gain: np.ndarray | float = 1.0, offset: np.ndarray | float = 0.0) -> "ChannelStatistics":
        """The sketch of `gain * tensor + offset`, for a positive gain."""
        low, high, rows = ((part * gain + offset).astype(np.float32) for part in (self.low, self.high, self.rows))
        return replace(self, low=low, high=high, rows=rows)


ChannelStatisticsByTensor = Mapping[str, ChannelStatistics]  # by tensor label


class ChannelObserver:
    """Makes the sketches, sample by sample, in about `memory` bytes."""

    def __init__(self, tensor_count: int, memory: int) -> None:
        self._values = min(_MOST_VALUES, memory // (16 * max(tensor_count, 1)))
        self._random = np.random.default_rng(0)
        self._growing: dict[str, _Growing | None] = {}

    def add(self, label: str, values: np.ndarray) -> None:
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        if label not in self._growing:
            count = min(max(self._values // rows.shape[1], _FEWEST_ROWS), _MOST_ROWS)
            is_affordable = count * rows.shape[1] <= 16 * self._values
            self._growing[label] = _Growing(rows.shape[1], count) if is_affordable else None
        if (growing := self._growing[label]) and not growing.add(rows, self._random):
            self._growing[label] = None

    def channel_statistics(self) -> dict[str, ChannelStatistics]:
        return {label: growing.finish() for label, growing in self._growing.items() if growing}


class _Growing:
    """Priority sampling (Duffield, Lund and Thorup, 2007) keeps the rare large rows, and weighs them without bias."""

    def __init__(self, channels: int, count: int) -> None:
        self._count, self._samples = count, 0
        self._peaks = np.zeros((2, channels), np.float32)  # below zero and above it
        self._sums = np.zeros((2, 2, channels))  # of the samples' peaks, and of their squares
        self._rows: list[np.ndarray] = []
        self._draws: list[np.ndarray] = []  # for each row: its priority, its interest, and the rows it was drawn from
        self._threshold = 0.0

    def add(self, rows: np.ndarray, random: "np.random.Generator") -> bool:
        """False if the tensor has no fixed channels, or holds NaN."""
        if rows.shape[1] != self._peaks.shape[1] or np.isnan(peaks := _peaks(rows)).any():
            return False
        self._samples += 1
        self._sums += peaks, np.square(peaks, dtype=np.float64)
        reach = np.maximum(self._peaks, peaks, out=self._peaks).max(0)
        seen = rows if len(rows) <= _ROWS_SEEN else rows[random.integers(len(rows), size=_ROWS_SEEN)]
        yardstick = np.sqrt(reach) * np.sqrt(reach.max()) + np.float32(1e-30)
        interest = _PLAIN_ROW + (np.minimum(np.abs(seen), _MASK) / yardstick).max(1) ** 4
        priority = interest / (1 - random.random(len(seen)))
        kept = priority > self._threshold
        self._rows.append(np.clip(seen[kept], -_MASK, _MASK))
        self._draws.append(np.stack([priority, interest, np.full(len(seen), len(rows) / len(seen))], 1)[kept])
        if sum(map(len, self._rows)) > 2 * self._count:
            self._thin()
        return True

    def _thin(self) -> None:
        rows, draws = np.concatenate(self._rows), np.concatenate(self._draws)
        order = np.argsort(-draws[:, 0], kind="stable")
        if len(order) > self._count:
            self._threshold = draws[order[self._count], 0]
        self._rows, self._draws = [rows[order[: self._count]]], [draws[order[: self._count]]]

    def finish(self) -> ChannelStatistics:
        self._thin()
        _, interest, drawn_from = self._draws[0].T
        weights = drawn_from * np.maximum(1, self._threshold / interest)
        mean, squares = self._sums / self._samples
        margin = 1 + 2 / self._samples
        expected = mean + _HEADROOM * np.sqrt(np.maximum(squares - mean**2, 0))
        below, above = (np.maximum(self._peaks, expected) * margin).astype(np.float32)
        return ChannelStatistics(-below, above, self._rows[0], (weights / weights.sum()).astype(np.float32), margin)


def _peaks(rows: np.ndarray) -> np.ndarray:
    # NumPy reduces narrow rows slowly, so several go side by side.
    channels = rows.shape[1]
    abreast = np.gcd(len(rows), 1 << max(_WIDE_ROW // channels, 1).bit_length())
    wide = rows.reshape(-1, abreast * channels)
    low, high = wide.min(0).reshape(-1, channels).min(0), wide.max(0).reshape(-1, channels).max(0)
    return np.clip(np.stack([-low, high]), 0, _MASK)
