"""Put an op's result on the grid of its operands, where the op then has nothing to round.

The sum of two multiples of one step is a multiple of it too, and a PRELU passes positive values on as they are. So
such an op adds no noise if each operand's step is the result's, or a power of two times that. The ranges pay for this,
as their widths must then agree. Dynamic programming over the tree of these ops finds where it is worth that.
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
class Member:
    """Tensors that share qparams, and whose range may be stretched to suit their neighbours."""

    span: Range  # the best by itself
    noises: Mapping[int, Noise]  # at each level that it may take
    operands: tuple[int, ...]  # the members on whose grid its producer is exact
    inexact_share: float  # of its rounding noise, which remains even then


class Alignment(NamedTuple):
    """A member's place on a grid."""

    member: int
    span: Range
    is_exact: bool  # or else it only serves its reader


class _Way(NamedTuple):
    """One way to make a member at some level."""

    loss: float  # with that of all members before it
    operand_levels: tuple[int, ...] = ()  # none if its producer rounds


_Ways = dict[int, _Way]  # the best at each level


def noises_by_level(span: Range, loss: RangeLoss, may_narrow: bool) -> dict[int, Noise]:
    """Return the noise at each level near the width of `span`."""
    width = span[1] - span[0]
    octaves = np.array([own for own in _OCTAVES if may_narrow or own >= 0])
    measured = _PER_OCTAVE * (math.log2(width) + octaves)
    clipped = np.sqrt([loss.of_clipping(_at_level(span, level)) for level in measured])
    # Rounding noise grows with the square of the step, so one measure of it serves for all levels.
    rounding = max(loss.total(span) - loss.of_clipping(span), 0) / width**2
    levels = range(math.ceil(measured[0]), math.floor(measured[-1]) + 1)
    return {i: Noise(rounding * _width(i) ** 2, float(np.interp(i, measured, clipped)) ** 2) for i in levels}


def alignments(members: Mapping[int, Member]) -> Iterator[Alignment]:
    """Yield the members that join a grid. `members` are in running order."""
    operands = _forest(members)
    ways: dict[int, _Ways] = {}
    for key, member in members.items():
        ways[key] = _ways(member, [ways[i] for i in operands.get(key, ())])
    asked: dict[int, int] = {}  # the level that a member's reader needs
    for key in reversed(ways):
        level = asked.get(key, _best_level(ways[key]))
        operand_levels = ways[key][level].operand_levels
        asked.update(zip(operands.get(key, ()), operand_levels, strict=False))
        if operand_levels or key in asked:
            yield Alignment(key, _at_level(members[key].span, level), bool(operand_levels))


def _forest(members: Mapping[int, Member]) -> dict[int, tuple[int, ...]]:
    """Return the operands of each member that may be exact. One that several read serves only the first."""
    free: set[int] = set()
    operands = {}
    for key, member in members.items():
        own = member.operands
        if len(set(own)) == len(own) and free.issuperset(own):
            free.difference_update(own)
            operands[key] = own
        free.add(key)
    return operands


def _ways(member: Member, operands: list[_Ways]) -> _Ways:
    before = sum(own[_best_level(own)].loss for own in operands)
    share = max(member.inexact_share, _LEAST_SHARE)
    ways = {}
    for level, noise in member.noises.items():
        ways[level] = _Way(before + noise.rounding + noise.clipping)
        levels = tuple(found for own in operands if (found := _best_level_on_grid(own, level)) is not None)
        if operands and len(levels) == len(operands):
            on_grid = sum(own[found].loss for own, found in zip(operands, levels, strict=True))
            ways[level] = min(ways[level], _Way(on_grid + share * noise.rounding + noise.clipping, levels))
    return ways


def _best_level(ways: _Ways) -> int:
    return min(ways, key=ways.__getitem__)


def _best_level_on_grid(ways: _Ways, level: int) -> int | None:
    """Return an operand's best level among those whose step is a multiple of the step at `level`, if it has one."""
    levels = (level + octaves * _PER_OCTAVE for octaves in _OPERAND_OCTAVES)
    return min((own for own in levels if own in ways), key=ways.__getitem__, default=None)


def _width(level: float) -> float:
    return float(2 ** (level / _PER_OCTAVE))


def _at_level(span: Range, level: float) -> Range:
    """Return the range of that level's width which has zero at the same place."""
    factor = _width(level) / (span[1] - span[0])
    return span[0] * factor, span[1] * factor
