"""Notice samples that are scaled otherwise than the model was trained on.

A model may state what it expects. Failing that, its first layer raises a suspicion: training usually leaves that
layer's outputs with a spread near 1, and a factor of 255 moves them far from there. That is no proof, as a model may
have been trained on raw values, or may normalize them later. So `rescaling` runs the model to confirm or to clear it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ai_quant.data import scaling
from ai_quant.data.doubts import Doubt
from ai_quant.data.first_layer import FirstLayer, first_layer
from ai_quant.data.metadata import input_metadata
from ai_quant.data.normalization import IMAGENET, SIGNED, UNIT, Normalization
from ai_quant.data.rescaling import Finding, Rescaling, try_rescaled
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph, Tensor
from ai_quant.litert.ops.inputs import Kind, channel_axis, input_roles

# The spreads of a first layer's outputs. Published image models have up to 8.
_MOST_SPREAD = 25.0
_MOST_FEATURE_SPREAD = 200.0  # for an input that is no picture
_MOST_SIGMAS = 30.0  # of a typical sample, from the means that the model itself subtracts
_LARGE = 32  # no normalized value is
_SEVERAL = 8  # pictures, among which some pixel is black and some white
_END_TOLERANCE = 0.05  # of the width of a range: several photographs reach black and white this nearly
# The normalizations that are applied to pixels, and those that are applied to values from 0 to 1.
_OF_PIXELS = {"dividing by 255": UNIT, "scaling to -1..1": SIGNED, "ImageNet's mean and std": IMAGENET}
_OF_UNIT_VALUES = {
    "a mean and std of 0.5": Normalization((0.5,), (0.5,)),
    "ImageNet's mean and std": Normalization([m / 255 for m in IMAGENET.mean], [s / 255 for s in IMAGENET.std]),
}
_BLACK_AND_WHITE = np.array([[0], [255]], np.float32)


class Suspicion(NamedTuple):
    """Why an input's values look wrongly scaled. Unless it has a rescaling to try, it is certain."""

    reason: str
    rescaling: Rescaling | None = None
    is_strong: bool = True  # no first layer with a folded batch norm would spread the values so far


def scale_doubts(graph: Graph, state: StatePairs, samples: Sequence[Sample]) -> Iterator[Doubt]:
    """Yield a doubt for each float input whose samples look wrongly scaled."""
    for key, name, suspicion in suspicions(graph, samples):
        finding = Finding.WRONG
        if suspicion.rescaling:
            own = [sample for sample in samples if sample[0] == key]
            finding = try_rescaled(graph, state, own, name, suspicion.rescaling, suspicion.is_strong)
        if finding is Finding.WRONG:
            yield Doubt(f'the input "{name}" is wrongly scaled: {suspicion.reason}', is_sure=True)
        elif finding is Finding.UNCLEAR and suspicion.is_strong:
            yield Doubt(f'the input "{name}" may be wrongly scaled: {suspicion.reason}')


def suspicions(graph: Graph, samples: Sequence[Sample]) -> Iterator[tuple[str, str, Suspicion]]:
    """Yield the signature's key, the name and the suspicion of each input that raises one. No model is run."""
    for signature in graph.entry_points:
        for name, index in signature.inputs.items():
            given = (feed.get(name) for key, feed in samples if key == signature.key)
            values = [value for value in given if value is not None and value.dtype.kind == "f" and value.size]
            suspicion = _suspicion(graph, graph.tensors[index], values) if values else None
            if suspicion:
                yield signature.key, name, suspicion


def _suspicion(graph: Graph, tensor: Tensor, values: Sequence[np.ndarray]) -> Suspicion | None:
    low = min(float(value.min()) for value in values)
    high = max(float(value.max()) for value in values)
    if not -1e8 < low < high < 1e8:  # a constant, or an attention mask
        return None
    found = f"its values run from {low:.3g} to {high:.3g}"
    axis = channel_axis(values[0].shape)
    is_picture = axis is not None and input_roles(graph)[tensor.id].kind is Kind.PICTURE
    stated = _stated_range(graph, tensor, values[0].shape[axis or -1] if values[0].ndim else 1, is_picture)
    if stated and np.allclose(stated, (low, high), atol=_END_TOLERANCE * (high - low), rtol=0):
        return None
    twice = _two_normalizations(values, axis, low, high) if axis and is_picture else None
    if twice:
        return Suspicion(f"{found}, as do pictures that were normalized twice (by {twice}); normalize them once")
    if stated:
        if not _contradicts(stated, low, high, len(values)):
            return None
        return Suspicion(f"{found}, but the model takes {stated[0]:.3g} to {stated[1]:.3g}; scale the samples to that")
    layer = first_layer(graph, tensor)
    if layer is None:
        return None
    standardized = [_standardized(value, layer) for value in values]
    if layer.standardizes_each_feature and np.median([np.abs(own).mean() for own in standardized]) > _MOST_SIGMAS:
        return Suspicion(f"{found}, far from the means that the model itself subtracts; give the raw features")
    spread = layer.gain * float(np.mean([own.std() for own in standardized]))
    peak = max(-low, high)
    if is_picture and _LARGE < peak <= 255 and not scaling.takes_raw_pixels(graph, tensor):
        reason = f"{found}, but the first layer's weights suit values near 1; scale the pixels as in training"
        return Suspicion(reason, Rescaling.TO_UNIT, is_strong=spread > _MOST_SPREAD)
    if is_picture and peak <= 3 and spread < scaling.LEAST_SPREAD and scaling.takes_raw_pixels(graph, tensor):
        reason = f"{found}, but the first layer's weights suit 0 to 255; scale the pixels as in training"
        return Suspicion(reason, Rescaling.TO_PIXELS)
    if peak > _LARGE and spread > _MOST_FEATURE_SPREAD:
        reason = f"{found}, which is large for the first layer's weights; normalize the samples if training did"
        return Suspicion(reason, Rescaling.TO_UNIT if is_picture else Rescaling.STANDARDIZED)
    return None


def _stated_range(graph: Graph, tensor: Tensor, channels: int, is_picture: bool) -> tuple[float, float] | None:
    """Return the range that the model states for an input of pictures, if it does."""
    if not is_picture and not (len(tensor.shape) == 4 and input_metadata(graph, tensor).mean):
        return None
    normalization = scaling.stated_normalization(graph, tensor, channels)
    return normalization.bounds() if normalization else scaling.quantized_range(tensor)


def _contradicts(stated: tuple[float, float], low: float, high: float, count: int) -> bool:
    """Return whether pictures with these extremes pass the stated range, fill a speck of it, or fill another."""
    least, most = stated
    width = most - least
    if low < least - 0.4 * width or high > most + 0.4 * width or (count > 1 and high - low < width / 40):
        return True
    others = [usual.bounds() for usual in _OF_PIXELS.values() if np.ptp(usual.bounds()) < 0.6 * width]
    fills_another = any(np.allclose(other, (low, high), atol=0.01 * np.ptp(other), rtol=0) for other in others)
    return count >= _SEVERAL and fills_another


def _standardized(value: np.ndarray, layer: FirstLayer) -> np.ndarray:
    """Return a few thousand of the values, after the model's own standardization."""
    stride = 1 + 2 * (value.size >> 13)
    if layer.scale.size > 1 or layer.offset.size > 1:
        return np.ravel(value * layer.scale + layer.offset)[::stride]
    return np.asarray(value.ravel()[::stride] * layer.scale.item() + layer.offset.item())


def _two_normalizations(values: Sequence[np.ndarray], axis: int, low: float, high: float) -> str | None:
    """Name two usual normalizations that, one after the other, give black and white the extremes of each channel."""
    channels = values[0].shape[axis]
    for first_name, first in _OF_PIXELS.items():
        for second_name, second in [*_OF_PIXELS.items(), *([] if first is UNIT else _OF_UNIT_VALUES.items())]:
            ends = second(first(_BLACK_AND_WHITE))
            tolerance = _END_TOLERANCE * np.ptp(ends)
            if ends.shape[1] not in (1, channels) or max(abs(ends.min() - low), abs(ends.max() - high)) > tolerance:
                continue
            # Noise may have those extremes by chance, but not in each channel.
            by_channel = [np.moveaxis(value, axis, 0).reshape(value.shape[axis], -1) for value in values]
            lows = np.min([own.min(1) for own in by_channel], 0)
            highs = np.max([own.max(1) for own in by_channel], 0)
            if (np.abs(np.stack([lows, highs]) - ends) < tolerance).all():
                return f"{first_name}, and then {second_name}"
    return None
