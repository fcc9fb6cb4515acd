"""When other int8 ops can stand for an op. `lowering.rewrites` writes them."""

import math
from collections.abc import Callable

from ai_quant.model.constants import Shape
from ai_quant.model.graph import Graph, Op, Tensor
from ai_quant.model.schema import schema

MAX_RESCALE = 100.0  # XNNPACK takes ratios of scales from 2^-8 to 2^7
_FUSED = "fusedActivationFunction"
_MAX_WINDOW = 64


def can_rewrite(graph: Graph, op: Op) -> bool:
    """Tell whether other int8 ops can stand for this one."""
    return op.kind in _CONDITIONS and not graph.constant(op.inputs[0]) and _CONDITIONS[op.kind](graph, op)


def pool_window(op: Op) -> Shape:
    return op.option("filterHeight"), op.option("filterWidth")


def is_global_pool(source: Tensor, op: Op) -> bool:
    return (
        source.shape[1:3] == pool_window(op) and -1 not in (source.shape_signature or ())[1:] and not op.option(_FUSED)
    )


def _has_channels(graph: Graph, op: Op) -> bool:
    source = graph.tensors[op.inputs[0]]
    return len(source.shape) == 4 and (source.shape_signature or source.shape)[-1] > 0


def _has_channel_slopes(graph: Graph, op: Op) -> bool:
    alpha, channels = graph.constant(op.inputs[1]), graph.tensors[op.inputs[0]].shape[-1:]
    if not alpha or len(alpha.shape) > 4 or max(map(abs, alpha.bounds())) > MAX_RESCALE:
        return False
    return _has_channels(graph, op) and (alpha.size == 1 or (alpha.size,) == alpha.shape[-1:] == channels)


def _is_unpadded(graph: Graph, op: Op) -> bool:
    """An average over a padded window counts only the real values, which no convolution does."""
    source, result = graph.tensors[op.inputs[0]], graph.tensors[op.outputs[0]]
    if not _has_channels(graph, op) or len(result.shape) != 4:
        return False
    spans = zip(
        source.shape[1:3], result.shape[1:3], pool_window(op), (op.option("strideH"), op.option("strideW")), strict=True
    )
    fits = all((count - 1) * stride + window <= size for size, count, window, stride in spans)
    is_certain = op.option("padding") == schema.Padding.VALID or (fits and -1 not in (source.shape_signature or ())[1:])
    return is_certain and (is_global_pool(source, op) or math.prod(pool_window(op)) <= _MAX_WINDOW)


_CONDITIONS: dict[str, Callable[[Graph, Op], bool]] = {
    "PRELU": _has_channel_slopes,
    "HARD_SWISH": _has_channels,
    "AVERAGE_POOL_2D": _is_unpadded,
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1"), lambda graph, op: True),
}
