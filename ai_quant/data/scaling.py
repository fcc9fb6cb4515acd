"""Notice samples that are scaled otherwise than the model was trained on.

A model says what it expects through its metadata or a quantized input. Failing that, its first layer does:
training leaves that layer's outputs with a spread near 1, and a factor of 255 moves them far from there.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ai_quant.data.metadata import input_metadata
from ai_quant.model.calls import Sample
from ai_quant.model.graph import Graph, Tensor
from ai_quant.numerics import dtypes
from ai_quant.ops.table import BIASED_LAYERS

PIXEL_SPREAD = 0.27  # the standard deviation of photographs, as a share of their range
# The spreads of a first layer's outputs that pass. Narrower bounds would catch more mistakes, and warn falsely more.
LEAST_SPREAD = 0.02
MOST_SPREAD = 25.0
MOST_FEATURE_SPREAD = 200.0  # for an input that is no image
_MOVERS = ("PAD", "PADV2", "MIRROR_PAD", "RESHAPE", "TRANSPOSE", "EXPAND_DIMS", "SQUEEZE", "ADD", "SUB")
_LAYERS = tuple(kind for kind in BIASED_LAYERS if kind != "TRANSPOSE_CONV")  # whose data is their first input
_MOST_WEIGHTS = 1 << 18  # enough to tell their typical size
_MAX_OPS_BEFORE_LAYER = 8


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
    gain = _first_gain(graph, tensor)
    return gain is not None and gain * PIXEL_SPREAD < LEAST_SPREAD


def _why_wrongly_scaled(graph: Graph, tensor: Tensor, values: Sequence[np.ndarray]) -> str | None:
    low = min(float(value.min()) for value in values)
    high = max(float(value.max()) for value in values)
    if not -1e8 < low < high < 1e8:  # a constant, or an attention mask
        return None
    found = f"its values run from {low:.3g} to {high:.3g}"
    stated = _stated_range(graph, tensor)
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
    gain = _first_gain(graph, tensor)
    if not gain:
        return None
    spread = gain * float(np.mean([_spread(value) for value in values]))
    is_image = len(tensor.shape) > 2
    if is_image and low >= 0 and 32 < high <= 255 and spread > MOST_SPREAD:
        return f"{found}, but the first layer's weights suit values near 1; scale the pixels as in training"
    if is_image and low >= -3 and high <= 3 and spread < LEAST_SPREAD and gain * PIXEL_SPREAD < LEAST_SPREAD:
        return f"{found}, but the first layer's weights suit 0 to 255; scale the pixels as in training"
    if spread > MOST_FEATURE_SPREAD and max(-low, high) > 32:
        return f"{found}, which is large for the first layer's weights; normalize the samples if training did"
    return None


def _spread(value: np.ndarray) -> np.floating:
    """Estimate the standard deviation from a few thousand values, taken at an odd stride."""
    stride = 1 + 2 * (value.size >> 13)
    return value.ravel()[::stride].std()


def _stated_range(graph: Graph, tensor: Tensor) -> tuple[float, float] | None:
    """Return the range of an image input that the metadata or its quantization states, if any."""
    described = input_metadata(graph, tensor)
    if described.mean and len(tensor.shape) == 4:
        ends = [(pixel - mean) / std for pixel in (0, 255) for mean in described.mean for std in described.std]
        return min(ends), max(ends)
    qparams = tensor.qparams
    if qparams and tensor.dtype in ("int8", "uint8") and len(qparams.scale) == 1 and len(tensor.shape) == 4:
        limits = np.iinfo(dtypes.to_numpy(tensor.dtype))
        scale = float(qparams.scale[0])
        zero = int(qparams.zero_point[0])
        return (limits.min - zero) * scale, (limits.max - zero) * scale
    return None


def _first_gain(graph: Graph, tensor: Tensor) -> float | None:
    """Return by how much the first layer widens the spread of the input, if only simple ops lie before it."""
    gain = 1.0
    current = tensor.id
    for _ in range(_MAX_OPS_BEFORE_LAYER):
        readers = [op for op in graph.consumers(current) if op.kind != "SHAPE"]
        if len(readers) != 1 or readers[0].is_boundary or not readers[0].outputs:
            return None
        op = readers[0]
        if op.kind in (*_LAYERS, "MUL", "DIV"):
            weights = _float_rows(graph, op.input(1)) if op.input(0) == current else None
            if weights is None:
                return None
            typical = float(np.sqrt(np.mean(weights**2)))
            if not 0 < typical < np.inf:
                return None
            if op.kind in _LAYERS:
                shape = graph.tensors[op.inputs[1]].shape
                summed_axes = shape[1:-1] if op.kind == "DEPTHWISE_CONV_2D" else shape[1:]
                return gain * typical * float(np.sqrt(np.prod(summed_axes)))
            gain *= typical if op.kind == "MUL" else 1 / typical
        elif op.kind not in _MOVERS:
            return None
        current = op.outputs[0]
    return None


def _float_rows(graph: Graph, tensor: int) -> np.ndarray | None:
    """Return the first rows of a float constant, which may lie behind the DEQUANTIZE of a float16 model."""
    producer = graph.producers.get(tensor)
    constant = graph.constant(producer.input(0) if producer and producer.kind == "DEQUANTIZE" else tensor)
    if constant is None or constant.dtype not in ("float32", "float16"):
        return None
    count = max(1, min(constant.row_count, _MOST_WEIGHTS * constant.row_count // constant.size))
    return constant.rows(0, count).astype(np.float64)
