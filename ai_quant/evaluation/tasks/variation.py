"""Set the error of an output against how much it varies over the samples: the measure of plain values.

An SNR counts a constant offset as signal, and lets one huge sample or one large channel hide all the others.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ai_quant.evaluation.metrics import decibels
from ai_quant.evaluation.tasks.loss import VARIATION, Loss, noise_share

_MOST_KEPT, _FEWEST_KEPT = 8192, 32  # values of each sample, at the same places
_KEPT_IN_ALL = 1 << 19  # past which each sample keeps half as many
_FEWEST_SAMPLES = 4  # fewer show no variation, so their whole size stands in for it
_OUTLIER_SHARE = 0.1  # of the samples, which count only as much as the largest of the others
_MOST_CHANNELS = 128  # a longer axis holds positions, classes or an embedding, not unlike quantities
_LEAST_VALUES = 16  # of a channel, over all samples, to tell its error
# The variance, as a share of the power, under which an output carries nothing, or a slice of it next to nothing.
_CONSTANT, _CONSTANT_SLICE = 1e-10, 1e-6


@dataclass(frozen=True)
class Slice:
    """A part that the model joins into an output, or one of its channels."""

    name: str
    is_joined: bool
    snr_db: float
    loss: Loss


@dataclass(frozen=True)
class Variation:
    """The error of one output as a share of its variance."""

    pooled: Loss
    robust: Loss  # with outliers counted as ordinary samples
    slices: tuple[Slice, ...]  # the worst part, and the worst channel along each short axis
    is_constant: bool

    @property
    def whole(self) -> Loss:
        """The worse of the two, so that neither outliers nor ordinary samples hide the others."""
        return max(self.robust, self.pooled, key=lambda loss: loss.points)

    @property
    def centred_db(self) -> float:
        """The SNR about the mean."""
        return decibels(100, self.pooled.points)


class _Kept(NamedTuple):
    shape: tuple[int, ...]
    values: np.ndarray
    errors: np.ndarray

    def cut_to(self, width: int) -> "_Kept":
        return _Kept(self.shape, self.values[:width].copy(), self.errors[:width].copy())


class VariationMeter:
    """Keeps some values of each sample of one output. `parts` names, for each element, the part that it is of."""

    def __init__(self, parts: np.ndarray, part_names: Mapping[int, str], has_channels: bool) -> None:
        self._parts = parts
        self._part_names = part_names
        self._has_channels = has_channels
        self._places: dict[int, np.ndarray] = {}  # by the size of the output, in random order
        self._width = _MOST_KEPT
        self._kept: dict[int, _Kept] = {}

    def add(self, number: int, expected: np.ndarray, actual: np.ndarray) -> None:
        if expected.shape != actual.shape or not expected.size:
            return
        if expected.size not in self._places:
            count = min(expected.size, _MOST_KEPT)
            self._places[expected.size] = np.random.default_rng(0).choice(expected.size, count, replace=False)
        places = self._places[expected.size][: self._width]
        wanted, got = (side.reshape(-1)[places].astype(np.float32) for side in (expected, actual))
        is_finite = np.isfinite(wanted)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.nan_to_num(np.where(is_finite, got - wanted, 0), nan=1e18, posinf=1e18, neginf=-1e18)
        self._kept[number] = _Kept(expected.shape, np.where(is_finite, wanted, 0), errors)
        if len(self._kept) * len(places) > _KEPT_IN_ALL and len(places) >= 2 * _FEWEST_KEPT:
            self._width = len(places) // 2
            self._kept = {number: own.cut_to(self._width) for number, own in self._kept.items()}

    def result(self, counted: Sequence[int]) -> Variation | None:
        """Return the figures of the samples with these numbers. All samples tell the mean."""
        is_counted = np.isin(list(self._kept), counted)
        if not is_counted.any():
            return None
        kept = list(self._kept.values())
        shape = kept[0].shape
        is_steady = all(own.shape == shape for own in kept)
        width = max(len(own.values) for own in kept)
        values, errors = np.zeros((2, len(kept), width))
        for row, own in enumerate(kept):
            # Places mean nothing where the shape changes, so each sample's own mean is all that is taken away.
            values[row, : len(own.values)] = own.values if is_steady else own.values - own.values.mean()
            errors[row, : len(own.errors)] = own.errors
        table = _Table(values, errors, is_counted, is_steady and len(kept) >= _FEWEST_SAMPLES)
        everywhere = np.ones(width, bool)
        slices = self._slices(table, shape) if is_steady else ()
        return Variation(table.loss(everywhere, False), table.loss(everywhere), slices, table.is_constant(everywhere))

    def _slices(self, table: "_Table", shape: tuple[int, ...]) -> tuple[Slice, ...]:
        places = self._places[math.prod(shape)][: self._width]
        found = []
        if self._parts.shape == shape and len(self._part_names) > 1:
            parts = self._parts.reshape(-1)[places]
            found.append(
                table.worst({f'the part "{name}"': parts == part for part, name in self._part_names.items()}, True)
            )
        axes = [len(shape) - 1] if shape and self._has_channels else []
        if axes and len(shape) > 2 and shape[1] < shape[-1]:  # as in a detector's [1, 84, 8400]
            axes.append(1)
        for axis in axes:
            if 1 < shape[axis] <= _MOST_CHANNELS and table.counted_values >= _LEAST_VALUES * shape[axis]:
                channels = np.unravel_index(places, shape)[axis]
                found.append(table.worst({f"channel {at}": channels == at for at in range(shape[axis])}, False))
        return tuple(own for own in found if own)


class _Table:
    """The powers of the values, of their deviations and of their errors, by sample and place."""

    def __init__(self, values: np.ndarray, errors: np.ndarray, is_counted: np.ndarray, is_centred: bool) -> None:
        self._is_counted = is_counted
        self._outliers = math.ceil(_OUTLIER_SHARE * len(values)) if is_centred else 0
        self._powers = np.square(values)
        self._noises = np.square(errors)
        self._deviations = self._robust_deviations = self._powers
        if is_centred:
            self._deviations = np.square(values - values.mean(0))
            ordinary = np.argsort(self._deviations.sum(1), kind="stable")[: -self._outliers]
            self._robust_deviations = np.square(values - values[ordinary].mean(0))

    @property
    def counted_values(self) -> int:
        return int(self._is_counted.sum()) * self._powers.shape[1]

    def is_constant(self, places: np.ndarray, least: float = _CONSTANT) -> bool:
        return bool(self._deviations[:, places].sum() <= least * self._powers[:, places].sum())

    def loss(self, places: np.ndarray, is_robust: bool = True) -> Loss:
        noises = self._noises[:, places].sum(1)
        signals = (self._robust_deviations if is_robust else self._deviations)[:, places].sum(1)
        if self.is_constant(places):
            signals = self._powers[:, places].sum(1)
        elif is_robust and (most := np.sort(signals)[-1 - self._outliers]) > 0:
            weights = most / np.maximum(signals, most)
            noises, signals = weights * noises, weights * signals
        # The float model's variation is known from all samples, so only the noise has the scatter of the counted ones.
        noises = noises[self._is_counted]
        counted = signals[self._is_counted] if self._is_counted.all() else np.full(len(noises), signals.mean())
        return noise_share(VARIATION, "SNR about its mean", noises, counted)

    def worst(self, slices: Mapping[str, np.ndarray], is_joined: bool) -> Slice | None:
        """Return the slice that loses most, of those that vary."""
        losses = {name: self.loss(own) for name, own in slices.items() if not self.is_constant(own, _CONSTANT_SLICE)}
        if not losses:
            return None
        name = max(losses, key=lambda own: losses[own].points)
        signal, noise = (side[self._is_counted][:, slices[name]].sum() for side in (self._powers, self._noises))
        return Slice(name, is_joined, decibels(signal, noise), losses[name])
