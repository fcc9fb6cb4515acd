"""A loss on a task, in points of a hundred, with the interval that the samples leave for it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ai_quant.evaluation.metrics import decibels

# What a loss is a share of. The verdict has limits for each.
AGREEMENT = "agreement"  # the float model's answers
BOXES = "boxes"  # its detections
ACCURACY = "accuracy"  # the labels
COSINE = "cosine"
VARIATION = "variation"  # the variance of an output over the samples
PERPLEXITY = "perplexity"
TRANSCRIPT = "transcript"  # the tokens or words that the float model generates

Z = 1.645  # each end of an interval holds with 95%
_HARD_SAMPLES = 8  # a few hard samples hold most of the noise, and so many others seldom include one


@dataclass(frozen=True)
class Loss:
    """How much of one measure is lost. `name` is what a user calls the figure, such as "top-1 agreement"."""

    measure: str
    name: str
    points: float
    low: float
    high: float
    samples: int

    @property
    def figure(self) -> str:
        """The figure as users know it, with its interval."""
        values = self.points, self.high, self.low
        if self.measure == VARIATION:
            return "{:.1f} dB ({:.1f} to {:.1f})".format(*(decibels(100, points) for points in values))
        if self.measure == COSINE:
            return "{:.4f} ({:.4f} to {:.4f})".format(*(1 - points / 100 for points in values))
        if self.measure == PERPLEXITY:
            return f"{self.points / 100:.3g} ({self.low / 100:.2g} to {self.high / 100:.2g})"
        if self.measure == TRANSCRIPT:
            return f"{self.points:.1f}% ({self.low:.1f} to {self.high:.1f})"
        if self.measure == ACCURACY:
            return f"{self.points + 0:.1f} points ({self.low:.1f} to {self.high:.1f})"
        return "{:.1f}% ({:.1f} to {:.1f})".format(*(100 - points for points in values))

    def at_most(self, high: float) -> "Loss":
        """Return the loss under a bound that is known from elsewhere."""
        return replace(self, high=max(min(self.high, high), self.points))

    def to_json(self) -> dict[str, Any]:
        figures = {"points": self.points, "low": self.low, "high": self.high}
        return {"name": self.name, "measure": self.measure, **{key: round(value, 4) for key, value in figures.items()}}


def critical_value(samples: int) -> float:
    """Return Student's t at the level of `Z`, by the first terms of its expansion."""
    freedom = max(samples - 1, 1)
    return Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)


def unseen_noise(samples: int) -> float:
    """Return how many times the noise on so many samples that on others may be, beyond their own scatter."""
    return 1 + _HARD_SAMPLES / max(samples, 1)


def share_lost(measure: str, name: str, lost: np.ndarray, totals: np.ndarray) -> Loss:
    """Return the share of things that are lost, from each sample's counts, with Wilson's interval.

    The things of one sample, such as its pixels, fail together. So they count as only as many as would give the scatter
    that the samples show (Kish's effective sample size).
    """
    count = len(lost)
    total = float(totals.sum())
    if not total:
        return Loss(measure, name, 0, 0, 100, count)
    share = float(lost.sum()) / total
    size, z = total, Z
    if totals.max() > 1:
        variance = np.square(lost - share * totals).sum() / total**2 * count / max(count - 1, 1)
        size = min(total, share * (1 - share) / variance) if variance > 1e-30 else total
        z = critical_value(count)
    middle = (share + z**2 / (2 * size)) / (1 + z**2 / size)
    half = z * math.sqrt(share * (1 - share) / size + z**2 / (4 * size**2)) / (1 + z**2 / size)
    return Loss(measure, name, 100 * share, 100 * max(middle - half, 0), 100 * min(middle + half, 1), count)


def noise_share(measure: str, name: str, noises: np.ndarray, signals: np.ndarray) -> Loss:
    """Return the ratio of two powers, from each sample's own, with an interval that is even in decibels."""
    count = len(noises)
    noise, signal = float(noises.sum()), float(signals.sum())
    if not (noise and signal):
        points = 100.0 if noise else 0.0
        return Loss(measure, name, points, points, points, count)
    scatter = float(np.linalg.norm(noises / noise - signals / signal)) * math.sqrt(count / max(count - 1, 1))
    factor = math.exp(critical_value(count) * scatter)
    points = 100 * noise / signal
    return Loss(measure, name, points, points / factor, points * factor * unseen_noise(count), count)


def paired_drop(name: str, lost: int, won: int, count: int) -> Loss:
    """Return the drop in accuracy from the labels that only one model gets right, by Agresti and Min (2005)."""
    middle = (lost - won) / (count + 2)
    half = Z * math.sqrt(max(lost + won + 1 - (lost - won) ** 2 / (count + 2), 0)) / (count + 2)
    points = 100 * (lost - won) / count
    return Loss(ACCURACY, name, points, min(100 * (middle - half), points), max(100 * (middle + half), points), count)
