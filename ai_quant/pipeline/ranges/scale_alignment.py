"""Scale alignment for ADD, SUB, PRELU and the RELUs: choose scales so that the op needs no requantization.

If input_scale = output_scale * 2**k, with k in 0..2, an integer sum is exact, and a PRELU passes positive values on as
they are. Aligned scales widen some ranges, so dynamic programming over the tree of such ops weighs both errors. The
method is our own; benchmarks/ablation.py has its gain.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.ranges.range_losses import RangeLoss

_PER_OCTAVE = 8  # a range at a level has the width 2 ** (level / _PER_OCTAVE)
_OCTAVES = (-0.75, -0.5, -0.25, 0, 0.5, 1, 2)  # from a range's own width, where its clipping is measured
_OPERAND_OCTAVES = (0, 1, 2)  # by which an operand's step may exceed the result's
_LEAST_SHARE = 0.1  # of its rounding noise that an exact op is still charged, so that a near tie changes nothing


class Noise(NamedTuple):
    rounding: float
    clipping: float


@dataclass(frozen=True)
class Candidate:
    """A qparams group whose range may be stretched to suit its neighbours."""

    bounds: Range  # the best by itself
    noises: Mapping[int, Noise]  # at each level that it may take
    operands: tuple[int, ...]  # the candidates whose scales make its producer exact, if they are aligned
    inexact_share: float  # of its rounding noise, which remains even then


class Alignment(NamedTuple):
    """A candidate's aligned range."""

    candidate: int
    bounds: Range
    is_exact: bool  # or else it only serves its reader


class _Choice(NamedTuple):
    """How a candidate gets some level: by rounding, or exactly from aligned operands."""

    loss: float  # with that of all candidates before it
    operand_levels: tuple[int, ...] = ()  # none if its producer rounds


_Choices = dict[int, _Choice]  # the best at each level


def noises_by_level(bounds: Range, loss: RangeLoss, may_narrow: bool) -> dict[int, Noise]:
    """Return the noise at each level near the width of `bounds`."""
    width = bounds[1] - bounds[0]
    octaves = np.array([octave for octave in _OCTAVES if may_narrow or octave >= 0])
    measured = _PER_OCTAVE * (math.log2(width) + octaves)
    clipped = np.sqrt([loss.of_clipping(_at_level(bounds, level)) for level in measured])
    # Rounding noise grows with the square of the step, so one measure of it serves for all levels.
    rounding = max(loss.total(bounds) - loss.of_clipping(bounds), 0) / width**2
    levels = range(math.ceil(measured[0]), math.floor(measured[-1]) + 1)
    return {i: Noise(rounding * _width(i) ** 2, float(np.interp(i, measured, clipped)) ** 2) for i in levels}


def alignments(candidates: Mapping[int, Candidate]) -> Iterator[Alignment]:
    """Yield the candidates whose scales are aligned. `candidates` are in running order."""
    operands = _forest(candidates)
    choices: dict[int, _Choices] = {}
    for key, candidate in candidates.items():
        choices[key] = _choices(candidate, [choices[i] for i in operands.get(key, ())])
    asked: dict[int, int] = {}  # the level that a candidate's reader needs
    for key in reversed(choices):
        level = asked.get(key, _best_level(choices[key]))
        operand_levels = choices[key][level].operand_levels
        asked.update(zip(operands.get(key, ()), operand_levels, strict=False))
        if operand_levels or key in asked:
            yield Alignment(key, _at_level(candidates[key].bounds, level), bool(operand_levels))


def _forest(candidates: Mapping[int, Candidate]) -> dict[int, tuple[int, ...]]:
    """Return the operands of each candidate that may be exact. One that several read serves only the first."""
    free: set[int] = set()
    operands = {}
    for key, candidate in candidates.items():
        wanted = candidate.operands
        if len(set(wanted)) == len(wanted) and free.issuperset(wanted):
            free.difference_update(wanted)
            operands[key] = wanted
        free.add(key)
    return operands


def _choices(candidate: Candidate, operands: list[_Choices]) -> _Choices:
    before = sum(by_level[_best_level(by_level)].loss for by_level in operands)
    share = max(candidate.inexact_share, _LEAST_SHARE)
    choices = {}
    for level, noise in candidate.noises.items():
        choices[level] = _Choice(before + noise.rounding + noise.clipping)
        levels = tuple(found for by_level in operands if (found := _best_aligned_level(by_level, level)) is not None)
        if operands and len(levels) == len(operands):
            aligned_loss = sum(by_level[found].loss for by_level, found in zip(operands, levels, strict=True))
            choices[level] = min(
                choices[level], _Choice(aligned_loss + share * noise.rounding + noise.clipping, levels)
            )
    return choices


def _best_level(choices: _Choices) -> int:
    return min(choices, key=choices.__getitem__)


def _best_aligned_level(choices: _Choices, level: int) -> int | None:
    """Return an operand's best level among those whose step is a multiple of the step at `level`, if it has one."""
    levels = (level + octaves * _PER_OCTAVE for octaves in _OPERAND_OCTAVES)
    return min((aligned for aligned in levels if aligned in choices), key=choices.__getitem__, default=None)


def _width(level: float) -> float:
    return float(2 ** (level / _PER_OCTAVE))


def _at_level(bounds: Range, level: float) -> Range:
    """Return the range of that level's width which has zero at the same place."""
    factor = _width(level) / (bounds[1] - bounds[0])
    return bounds[0] * factor, bounds[1] * factor
