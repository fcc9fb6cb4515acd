"""How often noise changes a decision, from the margins of the decisions and the size of the noise.

Counting changed answers needs some 60 samples before it can promise 95% agreement. But every sample shows how far noise
moves a margin, and the float model's margins show how many decisions are that close.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ai_quant.evaluation.tasks.loss import Loss, critical_value, unseen_noise

_CLOSEST_SHARE = 0.2  # of the margins, which are taken to be spread evenly from zero up
_MISFIT = 1.25  # margins and shifts are not quite independent, and this widens the interval for that
_FEWEST = 4  # margins or shifts from which anything is concluded


class Changes(NamedTuple):
    """The share of decisions that noise is expected to change, in points, and the factor by which that may be off."""

    points: float
    factor: float


def expected_changes(margins: np.ndarray, shifts: np.ndarray, samples: int) -> Changes | None:
    """Estimate it from the float model's `margins`, and from how far quantizing has moved those of some samples."""
    sizes = np.abs(shifts[np.isfinite(shifts)])
    margins = np.sort(margins[np.isfinite(margins)])
    if min(len(sizes), len(margins), samples) < _FEWEST:
        return None
    closest = max(math.ceil(_CLOSEST_SHARE * len(margins)), _FEWEST)
    edges = np.concatenate([[0], np.maximum(margins[closest - 1 :], 1e-30)])
    shares = np.concatenate([[0], np.arange(closest, len(margins) + 1) / len(margins)])
    chances = np.interp(sizes, edges, shares) / 2  # half of the shifts widen their margin
    mean = float(chances.mean())
    if not mean:
        return Changes(0, 1)
    count = min(len(sizes), samples)
    scatter = _MISFIT * math.sqrt(1 / closest + (chances.std() / mean) ** 2 / (count - 1))
    return Changes(100 * mean, math.exp(critical_value(count) * scatter) * math.sqrt(unseen_noise(count)))


def narrowed(counted: Loss, expected: Changes | None) -> Loss:
    """Return the counted loss, within the interval of the expected one if the counts do not speak against that."""
    if expected is None:
        return counted
    low = max(counted.low, expected.points / expected.factor)
    high = min(counted.high, expected.points * expected.factor)
    if not low <= high or counted.points > 2 * high:
        return counted
    # The further the count is from what was expected, the more its own interval counts on that side.
    points = counted.points
    if points > expected.points:
        doubt = (points - expected.points) / (2 * high - min(expected.points, high))
        high = max(high, points + doubt * (counted.high - points))
    elif points < expected.points:
        low = min(low, points - (1 - points / expected.points) * (points - counted.low))
    return replace(counted, low=min(low, points), high=max(high, points))
