"""Notice samples that are scaled otherwise than the model was trained on.

A model says what it expects through its metadata or a quantized input. Failing that, its first layer does:
training leaves that layer's outputs with a spread near 1, and a factor of 255 moves them far from there.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ai_quant.data.first_layer import FirstLayer, first_layer
from ai_quant.data.kinds import channel_axis
from ai_quant.data.metadata import input_metadata
from ai_quant.data.normalization import IMAGENET, SIGNED, UNIT, Normalization
from ai_quant.model.calls import Sample
from ai_quant.model.graph import Graph, Tensor
from ai_quant.numerics import dtypes

PIXEL_SPREAD = 0.27  # the standard deviation of photographs, as a share of their range
# The spreads of a first layer's outputs that pass. Narrower bounds would catch more mistakes, and warn falsely more.
LEAST_SPREAD = 0.02
MOST_SPREAD = 25.0
MOST_FEATURE_SPREAD = 200.0  # for an input that is no image
# The normalizations that are applied to pixels, and those that are applied to values from 0 to 1.
_OF_PIXELS = {"dividing by 255": UNIT, "scaling to -1..1": SIGNED, "ImageNet's mean and std": IMAGENET}
_OF_UNIT_VALUES = {
    "a mean and std of 0.5": Normalization((0.5,), (0.5,)),
    "ImageNet's mean and std": Normalization([m / 255 for m in IMAGENET.mean], [s / 255 for s in IMAGENET.std]),
}
_END_TOLERANCE = 0.12  # of the width of a range: photographs reach black and white about this nearly


def scale_warnings(graph: Graph, samples: Sequence[Sample]) -> Iterator[str]:
    """Yield a warning for each float input whose samples look wrongly scaled."""
    for signature in graph.entry_points:
        for name, index in signature.inputs.items():
            given = (feed.get(name) for key, feed in samples if key == signature.key)
            values = [value for value in given if value is not None and value.dtype.kind == "f" and value.size]
            reason = _why_wrongly_scaled(graph, graph.tensors[index], values) if values else None
            if reason:
                yield f'the input "{name}" looks wrongly scaled: {reason}'


def takes_raw_pixels(graph: Graph, tensor: Tensor) -> bool:
    """Return whether the first layer would hardly notice pixels from 0 to 1."""
    layer = first_layer(graph, tensor)
    return layer is not None and layer.whole_gain * PIXEL_SPREAD < LEAST_SPREAD


def _why_wrongly_scaled(graph: Graph, tensor: Tensor, values: Sequence[np.ndarray]) -> str | None:
    low = min(float(value.min()) for value in values)
    high = max(float(value.max()) for value in values)
    if not -1e8 < low < high < 1e8:  # a constant, or an attention mask
        return None
    found = f"its values run from {low:.3g} to {high:.3g}"
    stated = _stated_range(graph, tensor)
    twice = _two_normalizations(low, high) if channel_axis(values[0].shape) else None
    if twice and not (stated and np.allclose(stated, (low, high), atol=_END_TOLERANCE * (high - low))):
        return f"{found}, as do pictures that were normalized twice (by {twice}); normalize them once"
    if stated:
        least, most = stated
        width = most - least
        are_several = len(values) >= 8
        is_beyond = low < least - 0.4 * width or high > most + 0.4 * width
        is_narrow = high - low < width / 40
        lacks_negatives = are_several and least < -0.4 * width and low >= 0 and high > 0.9 * most
        if is_beyond or is_narrow or lacks_negatives:
            return f"{found}, but the model states {least:.3g} to {most:.3g}; scale the samples to that"
        return None
    layer = first_layer(graph, tensor)
    if layer is None:
        return None
    spread = layer.gain * float(np.mean([_spread(value, layer) for value in values]))
    is_image = len(tensor.shape) > 2
    if is_image and low >= 0 and 32 < high <= 255 and spread > MOST_SPREAD:
        return f"{found}, but the first layer's weights suit values near 1; scale the pixels as in training"
    if is_image and low >= -3 and high <= 3 and spread < LEAST_SPREAD and takes_raw_pixels(graph, tensor):
        return f"{found}, but the first layer's weights suit 0 to 255; scale the pixels as in training"
    if spread > MOST_FEATURE_SPREAD and max(-low, high) > 32:
        return f"{found}, which is large for the first layer's weights; normalize the samples if training did"
    return None


def _spread(value: np.ndarray, layer: FirstLayer) -> np.floating:
    """Estimate the standard deviation after the model's own standardization, from a few thousand values."""
    if layer.scale.size > 1 or layer.offset.size > 1:
        value = value * layer.scale + layer.offset
    else:
        value = value * layer.scale.item()
    stride = 1 + 2 * (value.size >> 13)
    return value.ravel()[::stride].std()


def _stated_range(graph: Graph, tensor: Tensor) -> tuple[float, float] | None:
    """Return the range of an image input that the metadata or its quantization states, if any."""
    described = input_metadata(graph, tensor)
    if described.mean and len(tensor.shape) == 4:
        ends = [(pixel - mean) / std for pixel in (0, 255) for mean in described.mean for std in described.std]
        return min(ends), max(ends)
    return quantized_range(tensor) if len(tensor.shape) == 4 else None


def quantized_range(tensor: Tensor) -> tuple[float, float] | None:
    """Return the real values that an 8-bit input can hold, if it is quantized."""
    qparams = tensor.qparams
    if not (qparams and tensor.dtype in ("int8", "uint8") and len(qparams.scale) == 1 and 0 < qparams.scale[0] < 1e30):
        return None
    limits = np.iinfo(dtypes.to_numpy(tensor.dtype))
    scale = float(qparams.scale[0])
    zero = int(qparams.zero_point[0])
    return (limits.min - zero) * scale, (limits.max - zero) * scale


def _two_normalizations(low: float, high: float) -> str | None:
    """Name the two usual normalizations that, one after the other, give photographs this range."""
    for first_name, first in _OF_PIXELS.items():
        seconds = [*_OF_PIXELS.items(), *([] if first is UNIT else _OF_UNIT_VALUES.items())]
        for second_name, second in seconds:
            black_and_white = second(first(np.array([[0], [255]], np.float32)))
            least, most = black_and_white.min(), black_and_white.max()
            if max(abs(low - least), abs(high - most)) < _END_TOLERANCE * (most - least):
                return f"{first_name}, and then {second_name}"
    return None
