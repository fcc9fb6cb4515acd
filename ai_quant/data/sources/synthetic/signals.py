"""Random signals with the statistics of real ones, as far as the noise of quantization depends on them."""

import math

import numpy as np

Shape = tuple[int, ...]

_MOST_SIDE = 384  # a larger picture is drawn at this size, and then enlarged
_PIXELS_A_LEAF = 40
_LEAST_RADIUS = 1.5
_SPARSE_SHARE = 0.125  # of the pictures, which have a few leaves on black or on white, as digits and documents do
_SAMPLE_RATE = 16000
_HARMONICS = 8
_SPECTRUM_DB = 15.0  # the standard deviation of a spectrum's level
_RESERVED = 20  # a vocabulary starts with about this many ids that are equally common


def dead_leaves(random: "np.random.Generator", height: int, width: int, channels: int) -> np.ndarray:
    """Return pixels from 0 to 255 that show overlapping discs of random colour, with a power law of sizes.

    Such pictures have the edges and the falling spectrum of photographs, at every scale.
    """
    from PIL import Image, ImageDraw

    shrink = max(height, width, _MOST_SIDE) / _MOST_SIDE
    size = np.maximum(np.array([width, height]) / shrink, 1).astype(int)
    is_sparse = random.random() < _SPARSE_SHARE
    count = 12 if is_sparse else max(int(size.prod() / _PIXELS_A_LEAF * random.uniform(0.1, 1)), 24)
    least = _LEAST_RADIUS * 2 ** random.uniform(0, 2.5)
    most = max(size.max() / (8 if is_sparse else 2), 2 * least)
    radii = random.uniform(most**-2, least**-2, (count, 1)) ** -0.5  # the density falls with the cube of the radius
    centres = random.random((count, 2)) * size
    colours = _colours(random, count + 1)
    if is_sparse:
        background = 255 * int(random.random() < 0.3)
        colours = np.abs(background - (128 + colours // 2))
        colours[-1] = background
    picture = Image.new("RGB", tuple(size.tolist()), tuple(colours[-1].tolist()))
    pen = ImageDraw.Draw(picture)
    boxes = np.hstack([centres - radii, centres + radii]).tolist()
    for box, colour in zip(boxes, colours.tolist(), strict=False):
        pen.ellipse(box, tuple(colour))
    # Resampling from a box that is off the grid softens the edges, as a lens does.
    view = (0.5, 0.5, picture.width, picture.height)
    picture = picture.resize((width, height), Image.Resampling.BILINEAR, view)
    converted = picture.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
    return np.asarray(converted, np.float32).reshape(height, width, channels)


def _colours(random: "np.random.Generator", count: int) -> np.ndarray:
    """Return the colours of one scene, which differ more in brightness than in hue."""
    brightness = random.normal(random.uniform(70, 170), random.uniform(35, 80), (count, 1))
    hue = random.normal(random.normal(0, 15, 3), random.uniform(5, 45), (count, 3))
    return np.clip(brightness + hue, 0, 255).astype(int)


def waveform(random: "np.random.Generator", shape: Shape) -> np.ndarray:
    """Return a sound within -1 and 1 along the longest axis: a few gliding notes with harmonics, over faint noise."""
    axis = int(np.argmax(shape))
    moved = (*shape[:axis], *shape[axis + 1 :], shape[axis])
    time = np.arange(math.prod(shape), dtype=np.float32) / _SAMPLE_RATE
    sound = random.standard_normal(len(time), np.float32) * 10 ** random.uniform(-3, -1)
    for _ in range(3):
        pitch = 80 * 2 ** random.uniform(0, 3.5)
        phase = 2 * np.pi * pitch * (time + 0.002 * np.sin(random.uniform(2, 20) * time))
        envelope = np.maximum(np.sin(random.uniform(3, 15) * time + random.uniform(0, np.pi)), 0)
        for harmonic in range(1, _HARMONICS + 1):
            sound += envelope * random.random() / harmonic * np.sin(harmonic * phase)
    loudness = 10 ** random.uniform(-1.3, 0)
    return np.moveaxis((sound * loudness / np.abs(sound).max()).reshape(moved), -1, axis)


def smooth_noise(random: "np.random.Generator", shape: Shape) -> np.ndarray:
    """Return noise of unit variance in which neighbours along every axis are alike, as in a log spectrogram."""
    values = random.standard_normal(shape)
    for axis, size in enumerate(shape):
        if size > 2:
            values = (np.roll(values, 1, axis) + values + np.roll(values, -1, axis)) / math.sqrt(3)
    return 0.8 * values + 0.4 * random.standard_normal(shape) + 0.45 * random.standard_normal()


def magnitudes(random: "np.random.Generator", shape: Shape) -> np.ndarray:
    """Return spectra along the last axis that is longer than 1. They fall with frequency, and span many decades."""
    axis = max(place for place, size in enumerate(shape) if size > 1) if math.prod(shape) > 1 else 0
    bins = np.indices(shape, sparse=True)[axis] / shape[axis] if shape else 0
    return 10 ** (_SPECTRUM_DB / 20 * smooth_noise(random, shape)) * 0.02 / (bins + 0.02)


def features(random: "np.random.Generator", shape: Shape) -> np.ndarray:
    """Return independent features: mostly standardized ones, and sometimes ones from 0 to 1."""
    return random.random(shape) if random.random() < 0.25 else random.standard_normal(shape)


def token_ids(random: "np.random.Generator", shape: Shape, vocabulary: int) -> np.ndarray:
    """Return ids by Zipf's law: the chance of each falls as one over its rank."""
    ranks = _RESERVED * (1 + vocabulary / _RESERVED) ** random.random(shape) - _RESERVED
    return np.minimum(np.asarray(ranks, np.int64), vocabulary - 1)
