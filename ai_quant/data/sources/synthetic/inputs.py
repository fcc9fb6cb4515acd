"""Make the values of one input: a signal of its kind, in the range that is stated or else in each plausible one."""

import math

import numpy as np

from ai_quant.data import scaling
from ai_quant.data.first_layer import FirstLayer, first_layer
from ai_quant.data.metadata import input_metadata
from ai_quant.data.normalization import RAW, Normalization
from ai_quant.data.sources.picture_source import PictureSource
from ai_quant.data.sources.synthetic import signals
from ai_quant.data.sources.synthetic.makers import Bounds, Maker, Turn
from ai_quant.data.sources.synthetic.signals import Shape
from ai_quant.litert.model.graph import Graph, Tensor
from ai_quant.litert.ops.inputs import Kind, channel_axis, input_roles
from ai_quant.numerics.mask_values import SYNTHETIC_MASK_VALUE

# The sizes of axes that the model leaves open.
_OPEN_SIDE = 224
_OPEN_LENGTHS = {Kind.WAVEFORM: 16000, Kind.SPECTROGRAM: 96, Kind.MAGNITUDES: 96}
_OPEN_TOKENS = 32
_FULL_SCALE = 32767  # of sound in 16 bits
_USUAL_GAINS = (0.25, 4.0)  # of a first layer that was trained on values with a spread near 1
_SIGMAS = 3  # of a normal signal, between the middle of a stated range and its ends


def maker_of(graph: Graph, tensor: Tensor, options: PictureSource, bounds: Bounds | None) -> Maker:
    """Return the maker for an input. `options` and `bounds` are the user's, and outrank what the model states."""
    role = input_roles(graph)[tensor.id]
    kind = role.kind
    if kind is Kind.PICTURE:
        return _pictures(graph, tensor, options, bounds)
    shape = _shape(tensor, _OPEN_LENGTHS.get(kind, _OPEN_TOKENS))
    if kind is Kind.TOKENS:
        return Maker(
            kind, shape, lambda turn: signals.token_ids(turn.random, shape, role.vocabulary) * _unpadded(shape, turn)
        )
    if kind is Kind.MASK:
        return Maker(kind, shape, lambda turn: _mask(graph, tensor, shape, turn))
    if kind is Kind.POSITIONS:
        positions = np.broadcast_to(np.arange(shape[-1]), shape) if shape else np.zeros(())
        return Maker(kind, shape, lambda turn: positions)
    if kind is Kind.OTHER:
        return Maker(kind, shape, lambda turn: np.zeros(shape))
    bounds = bounds or scaling.quantized_range(tensor)
    if kind is Kind.WAVEFORM:
        return _waveforms(graph, tensor, shape, bounds)
    if kind is Kind.MAGNITUDES:
        top = bounds[1] if bounds else np.inf
        guess = None if bounds else "from 0 to about 100"
        return Maker(kind, shape, lambda turn: np.minimum(signals.magnitudes(turn.random, shape), top), guess)
    return _features(kind, first_layer(graph, tensor), shape, bounds)


def _shape(tensor: Tensor, length: int) -> Shape:
    """Return the input's shape, with `length` for each open axis, but the batch, that the file stores as 1."""
    sizes = enumerate(zip(tensor.shape, tensor.stated_shape, strict=False))
    is_batched = len(tensor.shape) > 1
    return tuple(
        length if (size, accepted) == (1, -1) and (axis or not is_batched) else size for axis, (size, accepted) in sizes
    )


def _pictures(graph: Graph, tensor: Tensor, options: PictureSource, bounds: Bounds | None) -> Maker:
    accepted = tensor.stated_shape
    axis = channel_axis(accepted)
    assert axis is not None
    shape = list(tensor.shape)
    size = options.given_size or input_metadata(graph, tensor).size
    side_axes = (-3, -2) if axis == -1 else (-2, -1)
    for place, side_axis in enumerate(side_axes):
        if accepted[side_axis] == -1 and (size or shape[side_axis] <= 1):
            shape[side_axis] = size[place] if size else _OPEN_SIDE
    height, width = (shape[side_axis] for side_axis in side_axes)
    channels = shape[axis]
    stated = options.given_normalization(channels) or _stated_normalization(graph, tensor, channels, bounds)
    normalizations = [stated] if stated else scaling.plausible_normalizations(graph, tensor, channels)

    def make(turn: Turn) -> np.ndarray:
        frames = [signals.dead_leaves(turn.random, height, width, channels) for _ in range(math.prod(shape[:-3]))]
        values = normalizations[turn.number % len(normalizations)](np.stack(frames))
        return np.moveaxis(values, -1, axis).reshape(shape)

    return Maker(Kind.PICTURE, tuple(shape), make, None if stated else " and ".join(map(str, normalizations)))


def _stated_normalization(graph: Graph, tensor: Tensor, channels: int, bounds: Bounds | None) -> Normalization | None:
    if "int" in tensor.dtype and not tensor.is_quantized:
        return Normalization((128,), (1,)) if tensor.dtype == "int8" else RAW
    if bounds is None and (stated := scaling.stated_normalization(graph, tensor, channels)):
        return stated
    bounds = bounds or scaling.quantized_range(tensor)
    if bounds is None:
        return None
    std = 255 / (bounds[1] - bounds[0])
    return Normalization((-bounds[0] * std,), (std,))


def _waveforms(graph: Graph, tensor: Tensor, shape: Shape, bounds: Bounds | None) -> Maker:
    if bounds:
        peak = max(map(abs, bounds))
    elif tensor.dtype == "int16":
        peak = _FULL_SCALE
    else:
        layer = first_layer(graph, tensor)
        peak = _FULL_SCALE if layer and layer.whole_gain * math.sqrt(_FULL_SCALE) < 1 else 1
    guess = None if bounds or tensor.dtype == "int16" else f"from -{peak} to {peak}"
    return Maker(Kind.WAVEFORM, shape, lambda turn: peak * signals.waveform(turn.random, shape), guess)


def _features(kind: Kind, layer: FirstLayer | None, shape: Shape, bounds: Bounds | None) -> Maker:
    """Return the maker of values that fill the stated range, or else suit the first layer."""
    signal = signals.smooth_noise if kind is Kind.SPECTROGRAM else signals.features
    if bounds:
        low, high = bounds
        middle = (low + high) / 2
        spread = (high - middle) / _SIGMAS
        return Maker(kind, shape, lambda turn: np.clip(middle + spread * signal(turn.random, shape), low, high))
    if layer is None:
        return Maker(kind, shape, lambda turn: signal(turn.random, shape), "with a spread of 1")
    spread = 1.0 if _USUAL_GAINS[0] < layer.gain < _USUAL_GAINS[1] else 1 / layer.gain

    def make(turn: Turn) -> np.ndarray:
        return (layer.mean + spread * signal(turn.random, shape) - layer.offset) / layer.scale

    guess = None if layer.standardizes_each_feature else "in a range that suits the first layer"
    return Maker(kind, shape, make, guess)


def _unpadded(shape: Shape, turn: Turn) -> np.ndarray:
    """Return whether each place along the last axis holds a token."""
    if not shape:
        return np.ones((), bool)
    return np.broadcast_to(np.arange(shape[-1]) < math.ceil(turn.filled * shape[-1]), shape)


def _mask(graph: Graph, tensor: Tensor, shape: Shape, turn: Turn) -> np.ndarray:
    """Return ones for the tokens and zeros for padding. A mask that is added to scores has 0 and a huge negative."""
    is_token = _unpadded(shape, turn)
    is_added = tensor.is_float and len(shape) > 2 and any(op.kind == "ADD" for op in graph.consumers(tensor.id))
    return np.where(is_token, 0.0, SYNTHETIC_MASK_VALUE) if is_added else is_token
