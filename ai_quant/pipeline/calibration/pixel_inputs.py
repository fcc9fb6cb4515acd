"""The qparams that MediaPipe assumes of a uint8 image input. It feeds each pixel as it is, and reads no scale."""

from collections.abc import Iterator

import numpy as np

from ai_quant.data.metadata import input_metadata
from ai_quant.litert.model.graph import Graph, Tensor

_HIGHEST_PIXEL = 255


def pixel_qparams(graph: Graph, tensor: Tensor) -> tuple[float, int] | None:
    """Return the scale and the zero point under which a pixel means `(pixel - mean) / std`, if metadata gives those."""
    described = input_metadata(graph, tensor)
    if not described.std:
        return None
    zero_point = min(max(round(float(np.mean(described.mean))), 0), _HIGHEST_PIXEL)
    return 1 / float(np.mean(described.std)), zero_point


def has_task_metadata(graph: Graph) -> bool:
    return any(name == "TFLITE_METADATA" for name, _ in graph.metadata)


def why_no_pixels(graph: Graph, tensor: Tensor) -> str | None:
    """Return why MediaPipe could not feed a float input as uint8, if it could not."""
    qparams = pixel_qparams(graph, tensor)
    if qparams:
        return _misreading(graph, tensor, *qparams)
    return None if len(tensor.shape) == 4 else f'"{tensor.label}" is no image, and MediaPipe feeds only those as uint8'


def pixel_warnings(original: Graph, quantized: Graph) -> Iterator[str]:
    """Yield a warning for each new uint8 input whose pixels do not mean what the metadata's normalization says."""
    for i in quantized.subgraphs[0].inputs:
        tensor = quantized.tensors[i]
        if tensor.dtype != "uint8" or not tensor.qparams or not original.tensors[i].is_float:
            continue
        if why := _misreading(quantized, tensor, float(tensor.qparams.scale[0]), int(tensor.qparams.zero_point[0])):
            yield f"{why}; for MediaPipe, pass --io float"


def _misreading(graph: Graph, tensor: Tensor, scale: float, zero_point: int) -> str | None:
    described = input_metadata(graph, tensor)
    has_scale = all(abs(scale * std - 1) < 1 / _HIGHEST_PIXEL for std in described.std)
    if has_scale and all(abs(mean - zero_point) <= 0.5 for mean in described.mean):
        return None
    return (
        f'MediaPipe feeds "{tensor.label}" its pixels as they are, but its scale and zero point cannot stand '
        f"for the metadata's mean {_shown(described.mean)} and std {_shown(described.std)}"
    )


def _shown(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:g}" for value in values[:4])
