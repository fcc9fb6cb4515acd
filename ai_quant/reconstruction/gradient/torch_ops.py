"""LiteRT's float ops in PyTorch, for one sample. Operands are in LiteRT's layouts, and integer ones may be arrays."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ai_quant.reconstruction.gradient.program import Node

_SAME = 0  # the schema's Padding
# By the schema's ActivationFunctionType.
_ACTIVATIONS: dict[int, Callable[[Any], Any]] = {
    0: lambda x: x,
    1: torch.relu,
    2: lambda x: x.clamp(-1, 1),
    3: lambda x: x.clamp(0, 6),
    4: torch.tanh,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "ADD": torch.add,
    "SUB": torch.sub,
    "MUL": torch.mul,
    "DIV": torch.div,
    "MAXIMUM": torch.maximum,
    "MINIMUM": torch.minimum,
    "SQUARED_DIFFERENCE": lambda x, y: (x - y).square(),
    "PRELU": lambda x, slope: torch.where(x >= 0, x, slope * x),
    "RELU": _ACTIVATIONS[1],
    "RELU6": _ACTIVATIONS[3],
    "LOGISTIC": torch.sigmoid,
    "TANH": torch.tanh,
    "HARD_SWISH": functional.hardswish,
    "RSQRT": lambda x: x.clamp(min=1e-30).rsqrt(),
    "SQRT": lambda x: x.clamp(min=1e-30).sqrt(),
    "EXP": torch.exp,
    "ABS": torch.abs,
    "L2_NORMALIZATION": lambda x: functional.normalize(x, dim=-1, eps=1e-6),
}
_REDUCTIONS = {"MEAN": torch.mean, "SUM": torch.sum, "REDUCE_MAX": torch.amax, "REDUCE_MIN": torch.amin}


def run(node: Node, operands: list[Any]) -> Any:
    """Return the op's result. An absent operand is None."""
    if node.kind in _ELEMENTWISE:
        result = _ELEMENTWISE[node.kind](*operands)
    elif node.kind in _REDUCTIONS:
        result = _REDUCTIONS[node.kind](operands[0], sorted(set(operands[1].reshape(-1).tolist())))
    else:
        result = _WITH_OPTIONS[node.kind](node, *operands)
    return _ACTIVATIONS[node.options.get("fusedActivationFunction", 0)](result.reshape(node.shape))


def _padded(node: Node, image: Any, spans: tuple[int, int], value: float = 0.0) -> Any:
    """Return an image with its channels first, padded as the op's options say."""
    image = image.permute(0, 3, 1, 2)
    if node.options["padding"] != _SAME:
        return image
    padding: list[int] = []
    for size, outputs, span, stride in zip(image.shape[2:], node.shape[1:3], spans, _strides(node), strict=True):
        total = max((outputs - 1) * stride + span - size, 0)
        padding = [total // 2, total - total // 2, *padding]
    return functional.pad(image, padding, value=value) if any(padding) else image


def _strides(node: Node) -> tuple[int, int]:
    return node.options["strideH"], node.options["strideW"]


def _convolution(node: Node, image: Any, weights: Any, bias: Any = None) -> Any:
    weights = weights.permute(3, 0, 1, 2) if node.kind == "DEPTHWISE_CONV_2D" else weights.permute(0, 3, 1, 2)
    dilations = node.options["dilationHFactor"], node.options["dilationWFactor"]
    height, width = ((taps - 1) * dilation + 1 for taps, dilation in zip(weights.shape[2:], dilations, strict=True))
    groups = image.shape[3] // weights.shape[1]
    result = functional.conv2d(
        _padded(node, image, (height, width)), weights, bias, _strides(node), 0, dilations, groups
    )
    return result.permute(0, 2, 3, 1)


def _pool(node: Node, image: Any) -> Any:
    window = node.options["filterHeight"], node.options["filterWidth"]
    if node.kind == "MAX_POOL_2D":
        result = functional.max_pool2d(_padded(node, image, window, -torch.inf), window, _strides(node))
    else:
        # An average counts only the real values in its window.
        sums, counts = (
            functional.avg_pool2d(_padded(node, values, window), window, _strides(node))
            for values in (image, torch.ones_like(image[..., :1]))
        )
        result = sums / counts
    return result.permute(0, 2, 3, 1)


def _matmul(node: Node, left: Any, right: Any) -> Any:
    return (left.mT if node.options.get("adjX") else left) @ (right.mT if node.options.get("adjY") else right)


def _pad(node: Node, values: Any, padding: Any, fill: Any = None) -> Any:
    return functional.pad(values, padding.flip(0).reshape(-1).tolist(), value=0 if fill is None else fill.item())


def _slice(node: Node, values: Any, begin: Any, size: Any) -> Any:
    return values[tuple(slice(start, start + count) for start, count in zip(begin.tolist(), node.shape, strict=True))]


def _gather(node: Node, table: Any, indices: Any) -> Any:
    return table.index_select(node.options.get("axis", 0), indices.reshape(-1).long())


def _resize(node: Node, image: Any, size: Any) -> Any:
    for axis in (1, 2):
        count, wanted = image.shape[axis], node.shape[axis]
        places = torch.arange(wanted, device=image.device, dtype=image.dtype)
        if node.options.get("alignCorners") and wanted > 1:
            places = places * (count - 1) / (wanted - 1)
        elif node.options.get("halfPixelCenters"):
            places = ((places + 0.5) * count / wanted - 0.5).clamp(min=0)
        else:
            places = places * count / wanted
        before = places.long()
        shares = (places - before).reshape(-1, *[1] * (3 - axis))
        after = (before + 1).clamp(max=count - 1)
        image = image.index_select(axis, before) * (1 - shares) + image.index_select(axis, after) * shares
    return image


_WITH_OPTIONS: dict[str, Callable[..., Any]] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "FULLY_CONNECTED": lambda node, x, weights, bias=None: functional.linear(
        x.reshape(-1, weights.shape[1]), weights, bias
    ),
    "BATCH_MATMUL": _matmul,
    "MAX_POOL_2D": _pool,
    "AVERAGE_POOL_2D": _pool,
    "LEAKY_RELU": lambda node, x: functional.leaky_relu(x, node.options["alpha"]),
    "GELU": lambda node, x: functional.gelu(x, approximate="tanh" if node.options.get("approximate") else "none"),
    "SOFTMAX": lambda node, x: torch.softmax(x * node.options.get("beta", 1.0), -1),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), lambda node, x, *_: x),
    "TRANSPOSE": lambda node, x, order: x.permute(order.tolist()),
    "CONCATENATION": lambda node, *parts: torch.cat(parts, node.options["axis"]),
    "PAD": _pad,
    "PADV2": _pad,
    "SLICE": _slice,
    "GATHER": _gather,
    "EMBEDDING_LOOKUP": lambda node, indices, table: _gather(node, table, indices),
    "RESIZE_BILINEAR": _resize,
}
