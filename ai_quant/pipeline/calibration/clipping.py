"""Search for the range at which rounding and clipping together do the least harm."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from ai_quant.pipeline.calibration.statistics import Range

# For a coarse and then a fine round: the ratio by which an end shrinks, and the trials in a row that may be no better.
# Ratios nearer to 1, and more patience, find a slightly better range with more trials.
_ROUNDS = ((0.8, 3), (0.94, 2))
_MOST_TRIALS = 40

Ends = Literal["low", "high", "both"]


def rounded(values: np.ndarray, bounds: Range, steps: int, symmetric: bool = False) -> np.ndarray:
    """Return the values after fake quantization to `steps` intervals that cover `bounds`."""
    low, high = bounds
    if symmetric:
        high = max(-low, high)
        low = -high
        steps -= 1  # the lowest value stays unused
    scale = np.float32(max((high - low) / steps, 1e-30))
    first = round(low / scale)
    levels = values / scale
    np.rint(levels, out=levels)
    np.clip(levels, first, first + steps, out=levels)
    return np.asarray(np.multiply(levels, scale, out=levels))


def narrowed(bounds: Range, loss: Callable[[Range], float], symmetric: bool = False) -> Range:
    """Return the part of `bounds`, which includes zero, with the least loss. Each end moves inward while that helps."""
    best = min(bounds[0], 0.0), max(bounds[1], 0.0)
    least = loss(best)
    for ratio, patience in _ROUNDS:
        for ends in _order_of_ends(best, symmetric):
            trial = best
            failures = 0
            for _ in range(_MOST_TRIALS):
                shrunk = _shrunk(trial, ends, ratio)
                if shrunk == trial or failures == patience:
                    break
                trial = shrunk
                trial_loss = loss(trial)
                if trial_loss < least:
                    best, least = trial, trial_loss
                    failures = 0
                else:
                    failures += 1
    return best


def _order_of_ends(bounds: Range, symmetric: bool) -> tuple[Ends, ...]:
    """Return the ends to move, the one farther from zero first."""
    if symmetric:
        return ("both",)
    return ("low", "high") if -bounds[0] > bounds[1] else ("high", "low")


def _shrunk(bounds: Range, ends: Ends, ratio: float) -> Range:
    low, high = bounds
    if ends == "low":
        return low * ratio, high
    if ends == "high":
        return low, high * ratio
    peak = ratio * max(-low, high)
    return max(low, -peak), min(high, peak)
