"""Cut a log, which has one row for each time step, into windows of the length that a model takes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ai_quant.data.sources.classes import plain_name
from ai_quant.litert.model.constants import Shape

_CLOCK_NAMES = re.compile(r"(t|ts|time|time ?stamp|date ?time|date|millis|ms|seconds?|elapsed|sample|step)([ _(\[].*)?")


class Layout(NamedTuple):
    """How a window fills an input."""

    steps: int
    is_time_last: bool  # the input has its channels first, as from PyTorch


def is_clock(name: str) -> bool:
    """Tell whether a column's name, in lower case, is that of the time."""
    return bool(_CLOCK_NAMES.fullmatch(name))


def layout_of(shape: Shape, channels: int, may_be_flat: bool) -> Layout | None:
    """Return how rows of so many channels fill an input of this shape, or None if they do not.

    An input of one axis says nothing of its channels, so it counts only if it `may_be_flat`.
    """
    axes = [size for size in shape if size != 1]
    if not axes or min(axes) < 0 or not channels:
        return None
    if len(axes) == 2 and channels in axes:
        return Layout(axes[axes[1] != channels], is_time_last=axes[1] != channels)
    is_series = may_be_flat or (channels == 1 and len(shape) > 1)
    if len(axes) == 1 and is_series and axes[0] > channels and axes[0] % channels == 0:
        return Layout(axes[0] // channels, is_time_last=False)
    return None


def evenly_spelled(labels: Sequence[str], steps: int) -> Iterator[str]:
    """Yield the labels, so that a few rows of "Walk" do not cut a run of "walk". A whole window of them may differ."""
    for _, alike in groupby(labels, plain_name):
        run = list(alike)
        ((usual, _),) = Counter(run).most_common(1)
        for name, rows in groupby(run):
            length = sum(1 for _ in rows)
            yield from [name if length >= steps else usual] * length


def window_starts(count: int, steps: int, stride: int, labels: Sequence[str]) -> list[int]:
    """Return the first row of each window. None spans two labels, unless labels change too often for that."""
    starts: list[int] = []
    first = covered = 0
    for _, run in groupby(labels):
        length = sum(1 for _ in run)
        starts += range(first, first + length - steps + 1, stride)
        covered += length * (length >= steps)
        first += length
    return starts if 2 * covered > count else list(range(0, count - steps + 1, stride))
