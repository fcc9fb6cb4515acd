"""Harder samples from few: a stretch of one sample in the place of another's.

A classifier is sure of most real samples, and then hides its errors. Nearly all its noise comes from the few of which
it is unsure, and a handful of samples seldom has one. It is often unsure of a splice of two.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice, permutations

import numpy as np

from ai_quant.litert.model.calls import Feed, Sample

_SHORTEST_AXIS = 8  # a shorter input may well be a size or a list of indices, which a splice would spoil


def spliced(samples: Sequence[Sample], wanted: int, seed: int) -> Iterator[Sample]:
    """Yield the samples, and then splices of each with each, up to `wanted` in all."""
    random = np.random.default_rng(seed)
    yield from samples
    pairs = list(permutations(samples, 2))
    # Neighbours are often of one class, so the pairs come in random order.
    usable = (pairs[place] for place in random.permutation(len(pairs)) if can_splice(*pairs[place]))
    for (key, feed), (_, other) in islice(cycle(usable), max(wanted - len(samples), 0)):
        yield key, _splice(feed, other, random)


def can_splice(one: Sample, other: Sample) -> bool:
    """Tell whether two samples differ, and all their inputs have one shape, as tokens and their mask do."""
    inputs = [*one[1].values(), *other[1].values()]
    shapes = {values.shape for values in inputs}
    if one[0] != other[0] or len(shapes) != 1 or any(values.dtype.kind not in "biuf" for values in inputs):
        return False
    return max(shapes.pop()[1:], default=0) >= _SHORTEST_AXIS and len(_differences(one[1], other[1])) > 1


def _longest_axis(feed: Feed) -> int:
    """Return the longest axis after the batch, such as that of tokens or of time."""
    return 1 + int(np.argmax(next(iter(feed.values())).shape[1:]))


def _differences(feed: Feed, other: Feed) -> np.ndarray:
    """Return the places along the longest axis at which two samples differ, and so not their common padding."""
    differs = np.any([feed[name] != other[name] for name in feed], 0)
    return np.unique(np.nonzero(differs)[_longest_axis(feed)])


def _splice(feed: Feed, other: Feed, random: "np.random.Generator") -> Feed:
    places = _differences(feed, other)
    length = random.integers(1, len(places))
    start = random.integers(len(places) - length + 1)
    stretch: tuple[slice | np.ndarray, ...] = (*[slice(None)] * _longest_axis(feed), places[start : start + length])
    splice = {name: values.copy() for name, values in feed.items()}
    for name, values in splice.items():
        values[stretch] = other[name][stretch]
    return splice
