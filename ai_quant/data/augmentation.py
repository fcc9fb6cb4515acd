"""More pictures from few: random crops and mirror images.

No label is involved, as every fit aims at the float model's own outputs. So a variant need only look like a real input.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ai_quant.litert.model.calls import Feed, Sample

WANTED_PICTURES = 96  # more give a little more accuracy, and take as much more time
MOST_PICTURES = 288  # for the fits that gain most from more
_MOST_PER_PICTURE = 24
_MIN_SIDE = 16  # a smaller array may well be no picture
_SMALLEST_CROP = 0.5  # of each side


def augmented(samples: Sequence[Sample], wanted: int = WANTED_PICTURES, seed: int = 0) -> Iterator[Sample]:
    """Yield each sample and then its variants, so that few pictures become about `wanted`.

    A picture and its variants stay together, so the two halves of the stream share no picture.
    """
    random = np.random.default_rng(seed)
    count = min(wanted // max(len(samples), 1), _MOST_PER_PICTURE) - 1
    for key, feed in samples:
        yield key, feed
        if can_crop(feed):
            yield from ((key, variant) for variant in _variants(feed, count, random))


def picture_axes(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the axes of height and width, if the shape is that of a batch of colour pictures in either layout."""
    if len(shape) != 4:
        return None
    if shape[3] == 3 and min(shape[1:3]) >= _MIN_SIDE:
        return 1, 2
    if shape[1] == 3 and min(shape[2:]) >= _MIN_SIDE:
        return 2, 3
    return None


def can_crop(feed: Feed) -> bool:
    """Tell whether a sample is one float picture. Other inputs, such as boxes or masks, would not follow a crop."""
    values = list(feed.values())
    return len(values) == 1 and values[0].dtype.kind == "f" and picture_axes(values[0].shape) is not None


def _variants(feed: Feed, count: int, random: "np.random.Generator") -> Iterator[Feed]:
    """Yield `count` variants of a sample that `can_crop` accepts."""
    ((name, picture),) = feed.items()
    axes = picture_axes(picture.shape)
    assert axes
    for _ in range(count):
        variant = picture
        for axis in axes:
            variant = _cropped(variant, axis, random)
        if random.random() < 0.5:
            variant = np.flip(variant, axes[1])
        yield {name: np.ascontiguousarray(variant)}


def _cropped(picture: np.ndarray, axis: int, random: "np.random.Generator") -> np.ndarray:
    """Stretch a random part of an axis to its full length, with linear interpolation."""
    last = picture.shape[axis] - 1
    length = last * random.uniform(_SMALLEST_CROP, 1)
    start = random.uniform(0, last - length)
    places = np.linspace(start, start + length, last + 1)
    before = np.minimum(places.astype(np.intp), last - 1)
    shares = (places - before).astype(picture.dtype).reshape(-1, *[1] * (picture.ndim - 1 - axis))
    return picture.take(before, axis) * (1 - shares) + picture.take(before + 1, axis) * shares
