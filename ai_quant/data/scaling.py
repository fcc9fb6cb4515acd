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

PIXEL_SPREAD = 0.27  # the standard deviation of photographs, as a share of their range
LEAST_SPREAD, MOST_SPREAD, MOST_FEATURE_SPREAD = 0.02, 25.0, 200.0
_MOVERS = ("PAD", "PADV2", "MIRROR_PAD", "RESHAPE", "TRANSPOSE", "EXPAND_DIMS", "SQUEEZE", "ADD", "SUB")
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_MOST_WEIGHTS = 1 << 18


def scale_warnings(graph: Graph, samples: Sequence[Sample]) -> Iterator[str]:
    for entry in graph.entries:
        for name, index in entry.inputs.items():
            given = (feed.get(name) for key, feed in samples if key == entry.key)
            values = [value for value in given if value is not None and value.dtype.kind == "f" and value.size]
            if values and (doubt := _doubt(graph, graph.tensors[index], values)):
                yield f'the input "{name}" looks wrongly scaled: {doubt}'


def takes_raw_pixels(graph: Graph, tensor: Tensor) -> bool:
    """Whether the first layer would hardly notice pixels from 0 to 1."""
    gain = _first_gain(graph, tensor)
    return gain is not None and gain * PIXEL_SPREAD < LEAST_SPREAD


def _doubt(graph: Graph, tensor: Tensor, values: Sequence[np.ndarray]) -> str | None:
    low, high = min(float(value.min()) for value in values), max(float(value.max()) for value in values)
    if not -1e8 < low < high < 1e8:  # a constant, or an attention mask
        return None
    found = f"its values run from {low:.3g} to {high:.3g}"
    if stated := _stated_range(graph, tensor):
        least, most = stated
        width, are_several = most - least, len(values) >= 8
        is_beyond = low < least - 0.4 * width or high > most + 0.4 * width
        is_narrow = high - low < width / 40
        lacks_negatives = are_several and least < -0.4 * width and low >= 0 and high > 0.9 * most
        if is_beyond or is_narrow or lacks_negatives:
            return f"{found}, but the model states {least:.3g} to {most:.3g}; scale the samples to that"
        return None
    if not (gain := _first_gain(graph, tensor)):
        return None
    spread = gain * float(np.mean([value.ravel()[:: 1 + 2 * (value.size >> 13)].std() for value in values]))
    is_image = len(tensor.shape) > 2
    if is_image and low >= 0 and 32 < high <= 255 and spread > MOST_SPREAD:
        return f"{found}, but the first layer's weights suit values near 1; scale the pixels as in training"
    if is_image and low >= -3 and high <= 3 and spread < LEAST_SPREAD and gain * PIXEL_SPREAD < LEAST_SPREAD:
        return f"{found}, but the first layer's weights suit 0 to 255; scale the pixels as in training"
    if spread > MOST_FEATURE_SPREAD and max(-low, high) > 32:
        return f"{found}, which is large for the first layer's weights; normalize the samples if training did"
    return None


def _stated_range(graph: Graph, tensor: Tensor) -> tuple[float, float] | None:
    described = input_metadata(graph, tensor)
    if described.mean and len(tensor.shape) == 4:
        ends = [(pixel - mean) / std for pixel in (0, 255) for mean in described.mean for std in described.std]
        return min(ends), max(ends)
    qparams = tensor.qparams
    if qparams and tensor.dtype in ("int8", "uint8") and len(qparams.scale) == 1 and len(tensor.shape) == 4:
        limits, scale, zero = (
            np.iinfo(dtypes.to_numpy(tensor.dtype)),
            float(qparams.scale[0]),
            int(qparams.zero_point[0]),
        )
        return (limits.min - zero) * scale, (limits.max - zero) * scale
    return None


def _first_gain(graph: Graph, tensor: Tensor) -> float | None:
    """By how much the first layer widens the spread of the input, if only simple ops lie before it."""
    gain, current = 1.0, tensor.id
    for _ in range(8):
        readers = [op for op in graph.consumers(current) if op.kind != "SHAPE"]
        if len(readers) != 1 or readers[0].is_boundary or not readers[0].outputs:
            return None
        op = readers[0]
        if op.kind in (*_LAYERS, "MUL", "DIV"):
            weights = _float_rows(graph, op.input(1)) if op.input(0) == current else None
            if weights is None or not 0 < (typical := float(np.sqrt(np.mean(weights**2)))) < np.inf:
                return None
            if op.kind in _LAYERS:
                shape = graph.tensors[op.inputs[1]].shape
                return gain * typical * float(np.sqrt(np.prod(shape[1:-1] if "DEPTH" in op.kind else shape[1:])))
            gain *= typical if op.kind == "MUL" else 1 / typical
        elif op.kind not in _MOVERS:
            return None
        current = op.outputs[0]
    return None


def _float_rows(graph: Graph, tensor: int) -> np.ndarray | None:
    """The first rows of a float constant, which may lie behind the DEQUANTIZE of a float16 model."""
    producer = graph.producers.get(tensor)
    constant = graph.constant(producer.input(0) if producer and producer.kind == "DEQUANTIZE" else tensor)
    if constant is None or constant.dtype not in ("float32", "float16"):
        return None
    count = max(1, min(constant.row_count, _MOST_WEIGHTS * constant.row_count // constant.size))
    return constant.rows(0, count).astype(np.float64)
