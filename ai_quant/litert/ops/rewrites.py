"""When other int8 ops can stand for an op. `lowering.rewrites` writes them."""

import math
from collections.abc import Callable

from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.model.schema import schema

MAX_RESCALE = 100.0  # XNNPACK takes ratios of scales from 2^-8 to 2^7
_FUSED = "fusedActivationFunction"
_MAX_WINDOW = 64  # a larger pool stays, since the convolution stores a weight for each place in the window


def can_rewrite(graph: Graph, op: Op) -> bool:
    """Tell whether other int8 ops can stand for this one."""
    return op.kind in _CONDITIONS and not graph.constant(op.inputs[0]) and _CONDITIONS[op.kind](graph, op)


def pool_window(op: Op) -> Shape:
    return op.option("filterHeight"), op.option("filterWidth")


def is_global_pool(source: Tensor, op: Op) -> bool:
    """Tell whether a pool's window is always its whole input, and it has no fused activation."""
    return source.shape[1:3] == pool_window(op) and _has_fixed_size(source) and not op.option(_FUSED)


def _has_fixed_size(tensor: Tensor) -> bool:
    return -1 not in (tensor.shape_signature or ())[1:]


def _has_channels(graph: Graph, op: Op) -> bool:
    """Tell whether the op's input is an image with a known number of channels."""
    source = graph.tensors[op.inputs[0]]
    return len(source.shape) == 4 and (source.shape_signature or source.shape)[-1] > 0


def _has_channel_slopes(graph: Graph, op: Op) -> bool:
    """Tell whether a PRELU has one constant slope for each channel, or one for all."""
    alpha = graph.constant(op.inputs[1])
    if not alpha or len(alpha.shape) > 4 or max(map(abs, alpha.bounds())) > MAX_RESCALE:
        return False
    channels = graph.tensors[op.inputs[0]].shape[-1:]
    return _has_channels(graph, op) and (alpha.size == 1 or (alpha.size,) == alpha.shape[-1:] == channels)


def _is_unpadded(graph: Graph, op: Op) -> bool:
    """Tell whether a pool never pads. Its average counts only the real values, which no convolution can do."""
    source = graph.tensors[op.inputs[0]]
    result = graph.tensors[op.outputs[0]]
    if not _has_channels(graph, op) or len(result.shape) != 4:
        return False
    strides = op.option("strideH"), op.option("strideW")
    axes = zip(source.shape[1:3], result.shape[1:3], pool_window(op), strides, strict=True)
    stays_inside = all((count - 1) * stride + window <= size for size, count, window, stride in axes)
    is_certain = op.option("padding") == schema.Padding.VALID or (stays_inside and _has_fixed_size(source))
    return is_certain and (is_global_pool(source, op) or math.prod(pool_window(op)) <= _MAX_WINDOW)


_CONDITIONS: dict[str, Callable[[Graph, Op], bool]] = {
    "PRELU": _has_channel_slopes,
    "HARD_SWISH": _has_channels,
    "AVERAGE_POOL_2D": _is_unpadded,
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1"), lambda graph, op: True),
}
