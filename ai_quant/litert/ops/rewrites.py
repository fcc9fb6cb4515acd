"""Rewrites for speed: integer ops that give way to others, because their own kernel is slow or wrong.

XNNPACK takes no int8 PRELU, HARD_SWISH, AVERAGE_POOL_2D or lone RELU. Their reference kernels can make
a model several times slower than float. The replacements keep the op's input and output qparams.
"""

import math
from typing import Any

import numpy as np

from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.model.qparams import Encoded, QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops import limits
from ai_quant.litert.ops.activations import FUSIBLE_CLAMPS
from ai_quant.litert.ops.rewriter import Declined, Rewrite, Rewriter
from ai_quant.litert.ops.versions import conversion_version
from ai_quant.litert.ops.window import Window
from ai_quant.numerics import affine

MAX_RESCALE = 100.0  # XNNPACK takes ratios of scales from 2^-8 to 2^7
_MAX_WINDOW = 64  # a larger pool stays, since the convolution stores a weight for each place in the window
_LOWEST = -128
_HIGHEST = 127


def pool_as_mean(op: Op, new: Rewriter[Any]) -> Declined | None:
    """AVERAGE_POOL_2D(x) over all of x  ->  MEAN(x). The lists for accuracy and for devices have it too."""
    if not _is_global(op, new.kernel.window, new.source, new.result):
        return Declined("its window is not its whole input, or it has a fused activation")
    new.reduce("MEAN", new.source.id, (1, 2), new.result.id)
    return None


def _is_global(pool: Op, window: Window | None, source: Tensor, result: Tensor) -> bool:
    is_whole = window is not None and window.size == source.stated_shape[1:3]
    return is_whole and result.shape[1:3] == (1, 1) and not pool.fused_activation


def _average_pool(op: Op, new: Rewriter) -> None:
    """AVERAGE_POOL_2D(x)  ->  MEAN(x), or else a depthwise convolution with equal weights."""
    window = new.kernel.window
    if window and pool_as_mean(op, new):
        weights = np.full((1, *window.size, new.source.shape[-1]), 1 / math.prod(window.size))
        _depthwise(new, new.source.id, weights, strides=window.strides, activation=op.fused_activation)


def _check_pool(graph: Graph, op: Op) -> Declined | None:
    source = graph.tensors[op.inputs[0]]
    result = graph.tensors[op.outputs[0]]
    window = Window.of(graph, op)
    if _check_image(graph, op) or window is None or len(result.shape) != 4:
        return Declined("it pools no image with a known number of channels")
    if window.is_same and (window.is_padded(source.shape) or -1 in source.stated_shape[1:]):
        return Declined("its average leaves the padding out, which no convolution can do")
    if math.prod(window.size) > _MAX_WINDOW and not _is_global(op, window, source, result):
        return Declined("its window is too large")
    return None


def _prelu(op: Op, new: Rewriter) -> None:
    """PRELU(x, alpha)  ->  max(x, 0) + alpha * min(x, 0). A QUANTIZE with its zero point at one end clamps exactly."""
    alpha = new.edit.tensors[op.inputs[1]].data
    assert isinstance(alpha, Encoded)

    def clamped(zero_point: int) -> int:
        qparams = QParams.single(_scale(new.source.qparams), zero_point)
        return new.add("QUANTIZE", [new.source.id], new.like(new.result, qparams=qparams))

    slopes = np.resize(alpha.source.values(), (1, 1, 1, new.result.shape[-1]))
    leaked = _depthwise(new, clamped(_HIGHEST), slopes, qparams=new.result.qparams)
    new.add("ADD", [clamped(_LOWEST), leaked], new.result.id)


def _prelu_in_float(op: Op, new: Rewriter) -> None:
    """PRELU(x, alpha)  ->  QUANTIZE(PRELU(DEQUANTIZE(x), alpha))"""
    alpha = new.edit.tensors[op.inputs[1]].data
    assert isinstance(alpha, Encoded)
    source, result = (new.like(tensor, dtype="float32", qparams=None) for tensor in (new.source, new.result))
    new.add("DEQUANTIZE", [new.source.id], source, version=conversion_version(new.source, new.edit.tensors[source]))
    new.add("PRELU", [source, new.constant(alpha.source.values().astype(np.float32))], result)
    new.add("QUANTIZE", [result], new.result.id)


def _check_slopes(graph: Graph, op: Op) -> Declined | None:
    alpha = graph.constant(op.inputs[1])
    channels = graph.tensors[op.inputs[0]].shape[-1:]
    if not alpha or len(alpha.shape) > 4 or not (alpha.size == 1 or (alpha.size,) == alpha.shape[-1:] == channels):
        return Declined("it has no constant slope for each channel, or for all")
    if max(map(abs, alpha.bounds())) > MAX_RESCALE:
        return Declined("a slope is too steep")
    return _check_image(graph, op)


def _hard_swish(op: Op, new: Rewriter) -> None:
    """HARD_SWISH(x)  ->  x * clip(x / 6 + 0.5, 0, 1), where saturation at the gate's range does the clipping."""
    sixths = np.full((1, 1, 1, new.source.shape[-1]), 1 / 6)
    gate = _depthwise(new, new.source.id, sixths, bias=0.5, qparams=QParams.single(1 / 255, _LOWEST))
    new.add("MUL", [new.source.id, gate], new.result.id)


def _check_image(graph: Graph, op: Op) -> Declined | None:
    shape = graph.tensors[op.inputs[0]].stated_shape
    return None if len(shape) == 4 and shape[-1] > 0 else Declined("it reads no image with a known number of channels")


def _relu(op: Op, new: Rewriter) -> None:
    """RELU(x)  ->  ADD(x, 0) with that activation fused."""
    zero = _encoded(new, np.zeros(1), "int8", QParams.single(_scale(new.source.qparams)))
    activation = getattr(schema.ActivationFunctionType, op.kind)
    new.add("ADD", [new.source.id, zero], new.result.id, schema.AddOptionsT(activation))


def _negate(op: Op, new: Rewriter) -> None:
    """NEG(x)  ->  x * -1"""
    scale, _ = affine.choose_scale(-1, 1, new.result.dtype, symmetric=True)
    minus_one = _encoded(new, np.array(-1.0), new.result.dtype, QParams.single(scale[0]))
    new.add("MUL", [new.source.id, minus_one], new.result.id)


def _depthwise(
    new: Rewriter, source: int, weights: np.ndarray, bias: float = 0.0, qparams: QParams | None = None, **options: Any
) -> int:
    """Append a depthwise convolution, which writes the op's result unless it has `qparams` of its own.

    Each channel of `weights` must hold one value, so that int8 is exact.
    """
    input_scale = _scale(new.edit.tensors[source].qparams)
    floor = limits.MIN_MULTIPLIER * _scale(qparams or new.result.qparams) / input_scale
    scale = np.maximum(np.abs(weights).max((0, 1, 2)) / _HIGHEST, floor).astype(np.float32)
    zeros = np.zeros(len(scale), np.int64)
    filters = _encoded(new, weights, "int8", QParams(scale, zeros, 3))
    biases = _encoded(new, zeros + bias, "int32", QParams(scale * np.float32(input_scale), zeros))
    output = new.like(new.result, qparams=qparams) if qparams else new.result.id
    return new.depthwise([source, filters, biases], output, **options)


def _encoded(new: Rewriter, values: np.ndarray, dtype: str, qparams: QParams) -> int:
    data = Encoded(InMemory(values.astype(np.float32)), dtype, qparams)
    return new.edit.add_tensor("part", dtype, values.shape, data=data, qparams=qparams)


def _scale(qparams: QParams | None) -> float:
    assert qparams
    return float(qparams.scale[0])


def _by_kind(*rewrites: Rewrite) -> dict[str, Rewrite]:
    return {kind: rewrite for rewrite in rewrites for kind in rewrite.kinds}


FOR_SPEED = _by_kind(
    Rewrite("prelu", _prelu, "two clamps, a DEPTHWISE_CONV_2D and an ADD", ("PRELU",), check=_check_slopes),
    Rewrite("hard_swish", _hard_swish, "a DEPTHWISE_CONV_2D and a MUL", ("HARD_SWISH",), check=_check_image),
    Rewrite("average_pool", _average_pool, "a MEAN or a DEPTHWISE_CONV_2D", ("AVERAGE_POOL_2D",), check=_check_pool),
    Rewrite("relu", _relu, "an ADD of zero with a fused activation", FUSIBLE_CLAMPS),
)
FLOAT_PRELU = Rewrite("float_prelu", _prelu_in_float, "a float PRELU between a DEQUANTIZE and a QUANTIZE")
FOR_CORRECTNESS = _by_kind(
    Rewrite("negate", _negate, "a MUL by -1, since its own kernel wraps around at the lowest code", ("NEG",))
)


def can_rewrite(graph: Graph, op: Op) -> bool:
    """Tell whether other int8 ops can stand for this one."""
    return op.kind in FOR_SPEED and not graph.constant(op.inputs[0]) and FOR_SPEED[op.kind].passes_check(graph, op)
