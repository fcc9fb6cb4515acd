"""Estimate what a range costs on new samples, by rounding and clipping the rows that a tensor's statistics keep."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ai_quant.litert.model.graph import Op
from ai_quant.litert.ops.activations import ANY, FLAT_OUTSIDE, rectifies, result_limits
from ai_quant.litert.ops.layer import Layer
from ai_quant.numerics.mask_values import MASK_MAGNITUDE
from ai_quant.pipeline.calibration.channel_statistics import ChannelStatistics
from ai_quant.pipeline.calibration.clipping import rounded
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.equalization.importance import channel_importance
from ai_quant.pipeline.ranges.tensor_uses import TensorUses

_STEPS = 255
# New samples are taken to be the known ones times a log-normal gain. These are the upper points of Gauss-Hermite's
# rule of five, each with its chance; weaker samples are never clipped, so they count as the middle one.
_DEVIATIONS = {0.0: 0.767, 1.36: 0.222, 2.86: 0.011}
# Hidden features have heavier tails than that. Outputs, which are never narrowed, only lose by this point.
_HEAVY_TAIL = {5.0: 0.0004}
_CLASS_TOKEN_SHARE = 0.5  # of a tensor's importance. The other tokens reach the output only as averages.

View = Callable[[np.ndarray], np.ndarray]
Use = tuple[int, Op]  # a tensor, and an op that reads it


@dataclass(frozen=True)
class _Reading:
    """How one reader sees a tensor's rows."""

    view: View  # what the reader makes of rows
    row_weights: np.ndarray
    channel_weights: np.ndarray


@dataclass(frozen=True)
class _NewSamples:
    """What new samples are taken to be: the known rows, stretched away from a centre by each of some gains."""

    chances: Mapping[float, float]  # by gain
    centre: float
    possible: Range


class _ReaderLoss:
    """One reader's expected squared error on new samples."""

    def __init__(self, known: np.ndarray, new: _NewSamples, reading: _Reading) -> None:
        self._reading = reading
        chances = new.chances
        stretched = [new.centre + (known - new.centre) * gain for gain in chances]
        self._rows = np.concatenate(stretched).clip(*new.possible)
        self._row_weights = np.outer(list(chances.values()), reading.row_weights).reshape(-1)
        self._wanted = reading.view(self._rows)
        self.growth = max(chances)
        self.extremes = float(self._rows.min()), float(self._rows.max())

    def at(self, bounds: Range, symmetric: bool, rounds: bool) -> float:
        rows = self._rows
        abs_max = max(-bounds[0], bounds[1])
        low, high = (-abs_max, abs_max) if symmetric else bounds
        stored = rounded(rows, bounds, _STEPS, symmetric) if rounds else rows.clip(low, high)
        errors = self._reading.view(stored)
        errors -= self._wanted
        return float(self._row_weights @ (np.square(errors, out=errors) @ self._reading.channel_weights))


class RangeLoss:
    """The expected output noise from the range of tensors that share qparams, summed over their readers."""

    def __init__(self, parts: Sequence[_ReaderLoss], symmetric: bool) -> None:
        self._parts = parts
        self._symmetric = symmetric
        self.growth = max(part.growth for part in parts)  # of the strongest samples that are expected
        self.extremes = min(part.extremes[0] for part in parts), max(part.extremes[1] for part in parts)

    def total(self, bounds: Range) -> float:
        return sum(part.at(bounds, self._symmetric, rounds=True) for part in self._parts)

    def of_clipping(self, bounds: Range) -> float:
        return sum(part.at(bounds, self._symmetric, rounds=False) for part in self._parts)


class RangeLosses:
    """Makes the losses of one graph's tensors."""

    def __init__(self, calibrated: CalibratedGraph, uses: TensorUses) -> None:
        self._calibrated = calibrated
        self._graph = calibrated.graph
        self.importance = channel_importance(calibrated)
        self._uses = uses

    def of(self, producer: Op, uses: Sequence[Use], bounds: Range, symmetric: bool) -> RangeLoss | None:
        """Return the loss of the producer's result, or None if one of the readers needs all of `bounds`."""
        parts = []
        for tensor, reader in uses:
            stats = self._calibrated.statistics_of(tensor)
            reading = self._reading(tensor, stats, reader, bounds) if stats else None
            if not (stats and reading):
                return None
            parts.append(_ReaderLoss(stats.rows, self._new_samples(producer, tensor, stats), reading))
        return RangeLoss(parts, symmetric)

    def _new_samples(self, producer: Op, tensor: int, stats: ChannelStatistics) -> _NewSamples:
        reaches_output = self._uses.reaches_output(tensor)
        possible = result_limits(producer)
        centre = 0.0
        bandwidth = stats.bandwidth
        if reaches_output and possible == ANY and (Layer.of(self._graph, producer) or producer.kind == "CONCATENATION"):
            # A score that was negative on all samples is positive on the first that has what the model looks for.
            centre = stats.mean
            bandwidth = stats.spread_bandwidth
        chances: defaultdict[float, float] = defaultdict(float)  # without a bandwidth, all gains are one
        for deviation, chance in (_DEVIATIONS if reaches_output else _DEVIATIONS | _HEAVY_TAIL).items():
            chances[math.exp(bandwidth * deviation)] += chance
        return _NewSamples(chances, centre, possible)

    def _reading(self, tensor: int, stats: ChannelStatistics, reader: Op, bounds: Range) -> _Reading | None:
        importance = self.importance.get(tensor)
        if importance is None:
            return None
        weights = stats.weights_with_first(_CLASS_TOKEN_SHARE if self._uses.has_class_token else 0)
        if stats.low.min() < min(-MASK_MAGNITUDE, 2 * bounds[0]) or stats.high.max() > max(
            MASK_MAGNITUDE, 2 * bounds[1]
        ):
            return None  # a mask
        channel_weights = np.minimum(importance, 1e30).astype(np.float32)
        return _Reading(self._view(tensor, reader, len(stats.low)), weights, channel_weights)

    def _view(self, tensor: int, reader: Op, channels: int) -> View:
        """Return what an op makes of its input, as far as that decides which errors matter."""
        slopes = self._graph.constant(reader.input(1)) if reader.kind == "PRELU" else None
        if slopes and slopes.size == channels == slopes.shape[-1]:
            slope = slopes.values().reshape(-1)
            return lambda rows: np.maximum(rows, 0) + slope * np.minimum(rows, 0)
        if reader.kind in FLAT_OUTSIDE:
            return lambda rows: np.clip(rows, *FLAT_OUTSIDE[reader.kind])
        if (floor := self._floor_in_sum(tensor, reader, channels)) is not None:
            return lambda rows: np.maximum(rows, floor)
        return lambda rows: rows

    def _floor_in_sum(self, tensor: int, reader: Op, channels: int) -> np.ndarray | None:
        """Return, by channel, the value under which a term of a rectified sum outweighs any value of the other term."""
        others = [i for i in reader.inputs if i != tensor]
        if reader.kind != "ADD" or not rectifies(reader) or not others:
            return None
        stats = self._calibrated.statistics_of(others[0])
        if not stats or len(stats.high) != channels:
            return None
        return -np.minimum(stats.high, np.float32(self._calibrated.range_of(others[0])[1]))
