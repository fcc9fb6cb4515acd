"""Workarounds: ops that compute the same as one that a device refuses or gets wrong.

Each takes an op of a lowered graph. It emits the replacement and returns True, or returns False if it does not apply.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.model.constants import Cast, InMemory, Reshaped, Shape
from ai_quant.model.edit import Edit, Emitter, Operand
from ai_quant.model.graph import ABSENT, Op, Tensor
from ai_quant.model.qparams import QParams
from ai_quant.model.schema import schema
from ai_quant.ops.rewrites import is_global_pool
from ai_quant.ops.table import OPS
from ai_quant.ops.versions import conversion_version, kernel_version
from ai_quant.targets.facts import FACTS, implied_padding, reduced_axes, window
from ai_quant.targets.kernel import DYNAMIC, Kernel, granularity_of

_FUSED = "fusedActivationFunction"
_FLOAT16_MAX = 65504.0
_LARGEST_DIVIDED_BIAS = 1024.0  # far below the limit of float16, in which NPUs compute float ops
_JOINED_AT_ONCE = 10  # kMaxInputNum, in TFLite Micro's concatenation.cc


class Rewriter(Emitter):
    """Collects the ops that stand for one op of a lowered graph."""

    def __init__(self, edit: Edit, origin: Op, kernel: Kernel) -> None:
        super().__init__(edit, origin)
        self.kernel = kernel
        self.source = kernel.source or kernel.outputs[0]
        self.result = kernel.outputs[0]

    def like(self, tensor: Tensor, shape: Shape | None = None) -> int:
        """Add an activation like `tensor`. Under another shape, only a batch size stays unknown."""
        if shape is None:
            return self.edit.copy_tensor(tensor, "part")
        has_open_batch = tensor.shape_signature and tensor.shape_signature[0] == -1
        signature = (-1, *shape[1:]) if has_open_batch else None
        return self.edit.copy_tensor(tensor, "part", shape=shape, shape_signature=signature, data=None)

    def constant(self, values: np.ndarray, qparams: QParams | None = None) -> int:
        return self.edit.add_tensor("part", values.dtype.name, values.shape, data=InMemory(values), qparams=qparams)

    def add(self, kind: str, inputs: Sequence[Operand], output: int, options: Any = None) -> Tensor:
        """Append an op, in the version that its type needs."""
        version = OPS[kind].versions.get(self.edit.tensors[output].dtype, 1)
        return self.emit(kind, inputs, output, options=options, version=version)

    def keep(self, op: Op, inputs: dict[int, int], **changes: Any) -> None:
        """Append the op itself, with other inputs at these positions."""
        operands = tuple(inputs.get(position, tensor) for position, tensor in enumerate(op.inputs))
        self.ops.append(replace(op, inputs=operands, **changes))

    def dequantize(self, constant: int) -> int:
        """Append the DEQUANTIZE of a constant, and return its result."""
        stored = self.edit.tensors[constant]
        result = self.edit.add_tensor("dequantized", "float32", stored.shape)
        version = conversion_version(stored, self.edit.tensors[result])
        return self.emit("DEQUANTIZE", [constant], result, version=version).id

    def reshape(self, tensor: Tensor, output: int) -> Tensor:
        result = self.edit.tensors[output]
        return self.add("RESHAPE", [tensor.id, np.array(result.shape_signature or result.shape, np.int32)], output)


def subsample_first(new: Rewriter) -> bool:
    """Write a strided 1x1 convolution as an exact depthwise one that picks the pixels, and one without a stride.

    A 1x1 pool would do as well, but XNNPACK does not take it.
    """
    op = new.origin
    source = new.source
    if op.kind != "CONV_2D" or window(new.kernel) != (1, 1) or FACTS["stride"](new.kernel) == 1:
        return False
    if source.dtype not in ("float32", "int8") or len(source.shape) != 4 or len(new.result.shape) != 4:
        return False
    channels = source.shape[3]
    ones = np.ones((1, 1, 1, channels), source.dtype)
    if source.qparams and source.is_quantized:
        bias_qparams = QParams.single(source.qparams.scale[0])
        constants = [new.constant(ones, QParams.single(1)), new.constant(np.zeros(channels, np.int32), bias_qparams)]
    else:
        constants = [new.constant(ones), new.constant(np.zeros(channels, np.float32))]
    signature = new.result.shape_signature and (*new.result.shape_signature[:3], channels)
    picked = new.edit.copy_tensor(source, "part", shape=(*new.result.shape[:3], channels), shape_signature=signature)
    strides = op.option("strideW"), op.option("strideH")
    options = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, *strides, depthMultiplier=1)
    new.add("DEPTHWISE_CONV_2D", [source.id, *constants], picked, options)
    new.keep(op.with_options(strideW=1, strideH=1), {0: picked})
    return True


def stride_by_slicing(new: Rewriter) -> bool:
    """Compute every column of a convolution, and pick those of its stride with a STRIDED_SLICE."""
    op = new.origin
    totals = implied_padding(new.kernel)
    stride = op.option("strideW")
    if op.kind != "CONV_2D" or totals is None or stride == 1 or new.kernel.has_dynamic_shape:
        return False
    overhang = (new.edit.tensors[op.inputs[1]].shape[2] - 1) * op.option("dilationWFactor")
    is_same = FACTS["padding"](new.kernel) == "SAME"
    first = overhang // 2 - totals[1] // 2 if is_same else 0  # the two strides pad the left side differently
    batch, height, _, channels = new.result.shape
    shape = (batch, height, new.source.shape[2] - (0 if is_same else overhang), channels)
    columns = new.like(new.result, shape)
    new.keep(op.with_options(strideW=1), {}, outputs=(columns,))
    bounds = (np.array(values, np.int32) for values in ((0, 0, first, 0), shape, (1, 1, stride, 1)))
    new.add(
        "STRIDED_SLICE", [columns, *bounds], new.result.id, schema.StridedSliceOptionsT(endMask=1)
    )  # any batch size
    return True


def split_scales(new: Rewriter) -> bool:
    """Keep per-channel quantized values under their largest scale alone, and give each channel its own by a MUL."""
    op = new.origin
    weights = new.kernel.weights
    is_dynamic = new.kernel.types == (DYNAMIC,)
    if not (weights and weights.qparams and weights.dense and new.result.is_float and op.kind in OPS):
        return False
    spec = OPS[op.kind]
    if granularity_of(weights) != "channel" or not (spec.is_layer or op.kind == "EMBEDDING_LOOKUP"):
        return False
    if is_dynamic and op.kind.endswith("CONV_2D"):
        return False  # under one scale, their kernels round the input more coarsely
    qparams = weights.qparams
    if qparams.zero_point.any() or qparams.axis != _output_axis(op, weights) or not qparams.scale.min() > 0:
        return False
    factors = qparams.scale / qparams.scale.max()
    single = new.edit.copy_tensor(weights, "part", qparams=QParams.single(qparams.scale.max()))
    inputs = {1: single if is_dynamic else new.dequantize(single)}
    version = kernel_version(spec, DYNAMIC, [(weights.dtype, False)]) if is_dynamic else op.version
    late_bias = None
    if new.kernel.bias:
        divided = _divided_bias(new.kernel.bias, factors)
        if divided is None:
            late_bias = op.inputs[spec.bias_position]
        inputs[spec.bias_position] = new.constant(np.zeros_like(factors) if divided is None else divided)
    activation = op.option(_FUSED)
    unscaled = new.like(new.result)
    new.keep(op.with_options(**{_FUSED: 0}) if activation else op, inputs, outputs=(unscaled,), version=version)
    multiplier: Operand = factors
    if op.kind == "EMBEDDING_LOOKUP":
        tail = (1,) * (len(weights.shape) - 1)
        multiplier = new.like(new.result, (*new.result.shape[:1], *tail))
        new.add(op.kind, [op.inputs[0], factors.reshape(-1, *tail)], multiplier)
    if late_bias is None:
        new.add("MUL", [unscaled, multiplier], new.result.id, schema.MulOptionsT(activation))
    else:
        scaled = new.add("MUL", [unscaled, multiplier], new.like(new.result), schema.MulOptionsT())
        new.add("ADD", [scaled.id, late_bias], new.result.id, schema.AddOptionsT(activation))
    return True


def _output_axis(op: Op, weights: Tensor) -> int | None:
    if op.kind == "BATCH_MATMUL":
        return len(weights.shape) - (2 if op.option("adjY") else 1)
    role = OPS[op.kind].weight
    return role.axis if role and isinstance(role.axis, int) else None


def _divided_bias(bias: Tensor, factors: np.ndarray) -> np.ndarray | None:
    """Return the bias over the factors, or None if it is not a float constant or would grow too large."""
    if not bias.dense or not bias.dtype.startswith("float"):
        return None
    divided = bias.dense.values().reshape(-1).astype(np.float64) / factors
    return divided.astype(np.float32) if np.abs(divided).max() <= _LARGEST_DIVIDED_BIAS else None


def dense_as_convolution(new: Rewriter) -> bool:
    """Write a weight-only FULLY_CONNECTED as a 1x1 convolution between two RESHAPE ops."""
    op = new.origin
    weights = new.kernel.weights
    source = new.source
    if op.kind != "FULLY_CONNECTED" or not (weights and weights.dense and FACTS["dequantized"](new.kernel)):
        return False
    units, depth = weights.shape
    batch = source.shape[0] if len(source.shape) > 1 else 1
    if new.kernel.has_dynamic_shape or not source.size or source.size % (batch * depth):
        return False
    rows = source.size // (batch * depth)
    image = new.reshape(source, new.like(source, (batch, 1, rows, depth)))
    shape = (units, 1, 1, depth)
    filters = new.dequantize(new.edit.copy_tensor(weights, "part", shape=shape, data=Reshaped(weights.dense, shape)))
    bias = op.input(2) if op.input(2) != ABSENT else new.constant(np.zeros(units, np.float32))
    options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1, op.option(_FUSED))
    product = new.add("CONV_2D", [image.id, filters, bias], new.like(source, (batch, 1, rows, units)), options)
    new.reshape(product, new.result.id)
    return True


def float16_bias(new: Rewriter) -> bool:
    """Store the bias as float16, like the weights beside it."""
    bias = new.kernel.bias
    if not (bias and bias.dense and bias.is_float and FACTS["weights"](new.kernel) == "float16"):
        return False
    if max(map(abs, bias.dense.bounds())) > _FLOAT16_MAX:
        return False
    half = new.edit.copy_tensor(bias, "part", dtype="float16", data=Cast(bias.dense, "float16"))
    new.keep(new.origin, {OPS[new.origin.kind].bias_position: new.dequantize(half)})
    return True


def dequantize_weights(new: Rewriter) -> bool:
    """Make a layer that came dynamic weight-only, with the same quantized values."""
    weights = new.kernel.weights
    spec = OPS.get(new.origin.kind)
    if not (weights and spec and spec.is_layer and new.kernel.types == (DYNAMIC,)):
        return False
    if weights.dtype not in ("int8", "int4") or granularity_of(weights) == "block":
        return False
    version = new.origin.version
    if new.origin.kind == "FULLY_CONNECTED":  # its later versions are all for quantized kernels
        version = min(version, spec.versions[DYNAMIC])
    new.keep(new.origin, {1: new.dequantize(weights.id)}, version=version)
    return True


def requantize_through_float(new: Rewriter) -> bool:
    """Write a QUANTIZE between two integer types as a DEQUANTIZE and a QUANTIZE."""
    if new.origin.kind != "QUANTIZE" or not new.source.is_quantized:
        return False
    real = new.edit.copy_tensor(new.result, "dequantized", dtype="float32", qparams=None)
    new.emit("DEQUANTIZE", [new.source.id], real, version=conversion_version(new.source, new.edit.tensors[real]))
    new.keep(new.origin, {0: real})
    return True


def pad_by_concatenation(new: Rewriter) -> bool:
    """Write a PAD of the last axis alone as a CONCATENATION with zeros."""
    amounts = new.kernel.integers(1) if new.origin.kind == "PAD" else None
    source = new.source
    if not amounts or any(amounts[:-2]) or -1 in (source.shape_signature or ()):
        return False
    qparams = source.qparams if source.is_quantized else None
    zero = qparams.zero_point[0] if qparams else 0

    def zeros(count: int) -> list[int]:
        return [new.constant(np.full((*source.shape[:-1], count), zero, source.dtype), qparams)] if count else []

    parts = [*zeros(amounts[-2]), source.id, *zeros(amounts[-1])]
    new.add("CONCATENATION", parts, new.result.id, schema.ConcatenationOptionsT(len(source.shape) - 1))
    return True


def logistic_by_exp(new: Rewriter) -> bool:
    """Write a float LOGISTIC as exp(min(x, 0)) / (1 + exp(-|x|)), which keeps small results and cannot overflow."""
    if new.origin.kind != "LOGISTIC" or not new.result.is_float:
        return False

    def step(kind: str, *inputs: Operand, options: Any = None) -> int:
        return new.add(kind, inputs, new.like(new.result), options).id

    above = step("EXP", step("MINIMUM", new.source.id, np.zeros(1, np.float32)))
    tail = step("EXP", step("NEG", step("ABS", new.source.id)))
    below = step("ADD", tail, np.ones(1, np.float32), options=schema.AddOptionsT())
    new.add("DIV", [above, below], new.result.id, schema.DivOptionsT())
    return True


def pool_as_mean(new: Rewriter) -> bool:
    """Write a global average pool as a MEAN."""
    if new.origin.kind != "AVERAGE_POOL_2D" or new.result.shape[1:3] != (1, 1):
        return False
    if not is_global_pool(new.source, new.origin) or FACTS["padded"](new.kernel):
        return False
    new.add("MEAN", [new.source.id, np.array([1, 2], np.int32)], new.result.id, schema.ReducerOptionsT(keepDims=True))
    return True


def explicit_padding(new: Rewriter) -> bool:
    """Write a SAME convolution or integer maximum pool as a VALID one, after the padding that it implies."""
    op = new.origin
    source = new.source
    totals = implied_padding(new.kernel)
    if op.kind not in ("CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D") or FACTS["padding"](new.kernel) != "SAME":
        return False
    if totals is None or new.kernel.has_dynamic_shape or not source.is_quantized:
        return False
    if any(totals):
        if op.kind == "AVERAGE_POOL_2D":
            return False  # its average leaves the padding out
        amounts = np.array([[0, 0], *([total // 2, total - total // 2] for total in totals), [0, 0]], np.int32)
        padded = new.like(source, tuple(map(int, source.shape + amounts.sum(1))))
        if op.kind == "CONV_2D":
            source = new.add("PAD", [source.id, amounts], padded)
        else:
            lowest = new.constant(np.array(np.iinfo(source.dtype).min, source.dtype), source.qparams)
            source = new.add("PADV2", [source.id, amounts, lowest], padded)
    new.keep(op.with_options(padding=schema.Padding.VALID), {0: source.id})
    return True


def copy_input(new: Rewriter) -> bool:
    """Put a 1x1 pool before a convolution, which keeps a compiler from merging it with the op that feeds it."""
    if new.origin.kind != "CONV_2D":
        return False
    copy = new.add(
        "MAX_POOL_2D", [new.source.id], new.like(new.source), schema.Pool2DOptionsT(schema.Padding.VALID, 1, 1, 1, 1)
    )
    new.keep(new.origin, {0: copy.id})
    return True


def reshape_mean(new: Rewriter) -> bool:
    """Write a MEAN of adjacent axes as one over the width of a single image."""
    axes = reduced_axes(new.kernel) if new.origin.kind == "MEAN" else None
    shape = new.source.shape
    if not axes or axes[-1] - axes[0] >= len(axes) or -1 in (new.source.shape_signature or ()):
        return False
    outer, length, inner = map(math.prod, (shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]))
    image = new.reshape(new.source, new.like(new.source, (1, outer, length, inner)))
    means = new.like(new.result, (1, outer, 1, inner))
    new.add("MEAN", [image.id, np.array([2], np.int32)], means, schema.ReducerOptionsT(keepDims=True))
    new.reshape(new.edit.tensors[means], new.result.id)
    return True


def int32_constants(new: Rewriter) -> bool:
    """Store int64 indices, axes and sizes as int32."""
    if "int64" in new.kernel.plain_integers(constant=False):
        return False
    inputs = {}
    for position, tensor in enumerate(new.kernel.inputs):
        if tensor and tensor.dense and tensor.dtype == "int64" and not tensor.is_quantized:
            values = tensor.dense.values().reshape(tensor.shape)
            if not np.array_equal(values, values.astype(np.int32)):
                return False
            inputs[position] = new.constant(values.astype(np.int32))
    new.keep(new.origin, inputs)
    return bool(inputs)


def nested_concatenation(new: Rewriter) -> bool:
    """Join the inputs of a CONCATENATION a few at a time."""
    op = new.origin
    if op.kind != "CONCATENATION" or len(op.inputs) <= _JOINED_AT_ONCE or new.kernel.has_dynamic_shape:
        return False
    axis = op.option("axis") % len(new.result.shape)
    parts = list(op.inputs)
    while len(parts) > _JOINED_AT_ONCE:
        first = parts[:_JOINED_AT_ONCE]
        shape = list(new.result.shape)
        shape[axis] = sum(new.edit.tensors[part].shape[axis] for part in first)
        joined = new.add(op.kind, first, new.like(new.result, tuple(shape)), schema.ConcatenationOptionsT(axis))
        parts[:_JOINED_AT_ONCE] = [joined.id]
    new.ops.append(replace(op, inputs=tuple(parts)))
    return True


# Each workaround, and what `explain` says that the op is written as.
WORKAROUNDS: dict[str, tuple[Callable[[Rewriter], bool], str]] = {
    "subsample_first": (subsample_first, "a DEPTHWISE_CONV_2D that strides and a CONV_2D that does not"),
    "stride_by_slicing": (stride_by_slicing, "a CONV_2D of every column and a STRIDED_SLICE"),
    "split_scales": (split_scales, "an op with one scale and a MUL by the scale of each channel"),
    "dense_as_convolution": (dense_as_convolution, "a 1x1 CONV_2D"),
    "float16_bias": (float16_bias, "an op with a float16 bias"),
    "dequantize_weights": (dequantize_weights, "a weight-only op"),
    "requantize_through_float": (requantize_through_float, "a DEQUANTIZE and a QUANTIZE"),
    "pad_by_concatenation": (pad_by_concatenation, "a CONCATENATION with zeros"),
    "logistic_by_exp": (logistic_by_exp, "a quotient of two EXP ops"),
    "pool_as_mean": (pool_as_mean, "a MEAN"),
    "explicit_padding": (explicit_padding, "a VALID op on padded input"),
    "copy_input": (copy_input, "an op on a copy of its input"),
    "reshape_mean": (reshape_mean, "a MEAN between two RESHAPE ops"),
    "int32_constants": (int32_constants, "an op with int32 constants"),
    "nested_concatenation": (nested_concatenation, "several CONCATENATION ops"),
}
