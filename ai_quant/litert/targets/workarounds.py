"""Rewrites for devices: ops that compute the same as one of a lowered graph that a device refuses or gets wrong."""

import math
from dataclasses import replace

import numpy as np

from ai_quant.litert.model.edit import Operand
from ai_quant.litert.model.graph import ABSENT, Op
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.activations import fused_clamp
from ai_quant.litert.ops.kernel import has_known_rank
from ai_quant.litert.ops.rewriter import Declined, Rewrite, Rewriter
from ai_quant.litert.ops.rewrites import pool_as_mean
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.ops.versions import conversion_version
from ai_quant.litert.targets import weight_workarounds
from ai_quant.litert.targets.facts import FACTS, reduced_axes

_JOINED_AT_ONCE = 10  # kMaxInputNum, in TFLite Micro's concatenation.cc
_OPEN_SHAPE = Declined("its shape is not fixed")


def _is_fixed_image(new: Rewriter) -> bool:
    return len(new.source.shape) == len(new.result.shape) == 4 and not new.kernel.has_dynamic_shape


def subsample_first(op: Op, new: Rewriter) -> Declined | None:
    """Write a strided 1x1 convolution as an exact depthwise one that picks the pixels, and one without a stride.

    A 1x1 pool would do as well, but XNNPACK does not take it.
    """
    source = new.source
    window = new.kernel.window
    if not window or window.size != (1, 1) or window.strides == (1, 1):
        return Declined("it is no 1x1 convolution with a stride")
    if source.dtype not in ("float32", "int8") or len(source.shape) != 4 or len(new.result.shape) != 4:
        return Declined("it reads no float32 or int8 image")
    channels = source.shape[3]
    ones = np.ones((1, 1, 1, channels), source.dtype)
    if source.qparams and source.is_quantized:
        bias_qparams = QParams.single(source.qparams.scale[0])
        constants = [new.constant(ones, QParams.single(1)), new.constant(np.zeros(channels, np.int32), bias_qparams)]
    else:
        constants = [new.constant(ones), new.constant(np.zeros(channels, np.float32))]
    signature = new.result.shape_signature and (*new.result.shape_signature[:3], channels)
    picked = new.like(source, (*new.result.shape[:3], channels), shape_signature=signature)
    new.depthwise([source.id, *constants], picked, window.strides)
    new.keep(op.with_options(strideW=1, strideH=1), {0: picked})
    return None


def stride_by_slicing(op: Op, new: Rewriter) -> Declined | None:
    """Compute every column of a convolution, and pick those of its stride with a STRIDED_SLICE."""
    window = new.kernel.window
    if not window or window.strides[1] == 1:
        return Declined("it computes every column already")
    if not _is_fixed_image(new):
        return _OPEN_SHAPE
    image = new.source.shape
    unstrided = replace(window, strides=(1, 1))
    first = unstrided.padding(image)[2][0] - window.padding(image)[2][0]  # the two pad the left side differently
    batch, height, _, channels = new.result.shape
    shape = (batch, height, image[2] - (0 if window.is_same else window.extent[1] - 1), channels)
    columns = new.like(new.result, shape)
    new.keep(op.with_options(strideW=1), {}, outputs=(columns,))
    bounds = (np.array(values, np.int32) for values in ((0, 0, first, 0), shape, (1, 1, window.strides[1], 1)))
    any_batch = schema.StridedSliceOptionsT(endMask=1)
    new.add("STRIDED_SLICE", [columns, *bounds], new.result.id, any_batch)
    return None


def dense_on_rows(op: Op, new: Rewriter) -> Declined | None:
    """Give a FULLY_CONNECTED an input and a result of 2 axes, so that it has no others to flatten or to keep."""
    weights = new.kernel.second
    if not weights or len(weights.shape) != 2 or new.source.is_constant or not new.source.size:
        return Declined("it applies no matrix to an activation")
    if new.result.open_axes > 1:
        return _OPEN_SHAPE
    units, depth = weights.shape
    rows = new.reshape(new.source.id, new.rows(new.source, depth), free_axis=0)
    product = new.result.id if len(new.result.shape) == 2 else new.rows(new.result, units)
    new.keep(op, {0: rows}, outputs=(product,))
    if product != new.result.id:
        new.reshape(product, new.result.id, free_axis=0)
    return None


def dense_as_product(op: Op, new: Rewriter) -> Declined | None:
    """Write a float FULLY_CONNECTED that keeps its input's axes as a BATCH_MATMUL, and an ADD of its bias."""
    if new.kernel.types != ("float32",) or (op.fused_activation and not fused_clamp(op)):
        return Declined("it is not float, or an ADD cannot take its activation")
    if FACTS["regroups"](new.kernel) or len(new.source.shape) != len(new.result.shape):
        return Declined("it does not keep its input's axes")
    is_all = op.input(2) == ABSENT and not op.fused_activation
    product = new.result.id if is_all else new.like(new.result)
    new.add("BATCH_MATMUL", op.inputs[:2], product, schema.BatchMatMulOptionsT(adjY=True))
    if not is_all:
        bias: Operand = np.zeros(1, np.float32) if op.input(2) == ABSENT else op.inputs[2]
        new.add("ADD", [product, bias], new.result.id, schema.AddOptionsT(op.fused_activation))
    return None


def separate_activation(op: Op, new: Rewriter) -> Declined | None:
    """Write the activation that is fused into a float FULLY_CONNECTED as an op of its own."""
    kind = "TANH" if op.fused_activation == schema.ActivationFunctionType.TANH else fused_clamp(op)
    if kind is None or not new.result.is_float:
        return Declined("it has no float activation")
    linear = new.like(new.result)
    new.keep(op.with_options(fusedActivationFunction=0), {}, outputs=(linear,))
    new.add(kind, [linear], new.result.id)
    return None


def with_four_axes(op: Op, new: Rewriter) -> Declined | None:
    """Give all operands of an op that broadcasts 4 axes, but for single values."""
    if len(new.result.shape) > 4:
        return Declined("it has more axes")
    if any(t and (t.open_axes > 1 or not has_known_rank(t)) for t in (*new.kernel.inputs, new.result)):
        return _OPEN_SHAPE
    inputs = {}
    for position, (read, stored) in enumerate(zip(new.kernel.inputs, new.kernel.stored, strict=True)):
        if not (read and stored) or len(read.shape) == 4 or (stored.dense and stored.size == 1):
            continue
        if stored.dense:
            wide = new.with_unit_axes(stored, 0, 4 - len(stored.shape))
            inputs[position] = wide if stored is read else new.dequantize(wide)
        else:
            inputs[position] = new.reshape(read.id, new.widened(read, 4), 4 - len(read.shape) if read.shape else None)
    result = new.result.id if len(new.result.shape) == 4 else new.widened(new.result, 4)
    new.keep(op, inputs, outputs=(result,))
    if result != new.result.id:
        new.reshape(result, new.result.id, free_axis=0)
    return None


def crop_valid(op: Op, new: Rewriter) -> Declined | None:
    """Write a SAME TRANSPOSE_CONV as a VALID one, and a slice that cuts off the padding."""
    window = new.kernel.window
    if not (window and window.is_same):
        return Declined("it is VALID already")
    if not _is_fixed_image(new) or new.kernel.integers(0) is None:
        return _OPEN_SHAPE
    batch, height, width, channels = new.result.shape
    _, (top, bottom), (left, right), _ = window.padding(new.result.shape)
    shape = (batch, top + height + bottom, left + width + right, channels)
    full = new.like(new.result, shape)
    size = new.constant(np.array(shape, np.int32))
    new.keep(op.with_options(padding=schema.Padding.VALID), {0: size}, outputs=(full,))
    new.cut(full, new.result.id, {1: (top, height), 2: (left, width)})
    return None


def repeat_channels(op: Op, new: Rewriter) -> Declined | None:
    """Write a DEPTHWISE_CONV_2D with a multiplier as one without, of an input in which each channel is repeated."""
    source = new.source
    count = op.option("depthMultiplier")
    if count < 2:
        return Declined("it has no multiplier")
    if not _is_fixed_image(new):
        return _OPEN_SHAPE
    batch, height, width, depth = source.shape
    column = new.reshape(source.id, new.like(source, (batch, height, width * depth, 1)), free_axis=0)
    joined = new.like(source, (batch, height, width * depth, count))
    new.add("CONCATENATION", [column] * count, joined, schema.ConcatenationOptionsT(3))
    repeated = new.reshape(joined, new.like(source, (batch, height, width, depth * count)), free_axis=0)
    new.keep(op.with_options(depthMultiplier=1), {0: repeated})
    return None


def slice_what_is_read(op: Op, new: Rewriter) -> Declined | None:
    """Write a SPLIT, a SPLIT_V or an UNPACK as a slice for each of its results that is read."""
    source = new.edit.tensors[op.inputs[1 if op.kind == "SPLIT" else 0]]
    axes = [op.option("axis")] if op.kind == "UNPACK" else new.kernel.integers(0 if op.kind == "SPLIT" else 2)
    if not (axes and source.shape) or source.stated_shape[axes[0]] < 0 or source.open_axes > 1:
        return _OPEN_SHAPE
    if len(new.kernel.unread_outputs) == len(op.outputs):
        return Declined("none of its results is read")
    axis = axes[0] % len(source.shape)
    start = 0
    for position, result in enumerate(new.kernel.outputs):
        size = 1 if op.kind == "UNPACK" else result.shape[axis]
        if position not in new.kernel.unread_outputs:
            part = new.resized(source, {axis: 1}) if op.kind == "UNPACK" else result.id
            new.cut(source.id, part, {axis: (start, size)})
            if part != result.id:
                new.reshape(part, result.id, free_axis=0)
        start += size
    return None


def constant_shape(op: Op, new: Rewriter) -> Declined | None:
    """Give a RESHAPE whose result has just one open axis a constant shape, in the place of one that is computed.

    The empty shape of a scalar has no data, so it counts as computed. It is left out.
    """
    if [new.edit.tensors[i].shape for i in op.inputs[1:]] == [(0,)]:
        new.add("RESHAPE", [new.source.id], new.result.id, schema.ReshapeOptionsT(newShape=[]))
        return None
    if new.result.open_axes != 1 or not new.result.size:
        return Declined("its result has not just one open axis")
    new.reshape(new.source.id, new.result.id)
    return None


def requantize_through_float(op: Op, new: Rewriter) -> Declined | None:
    """Write a QUANTIZE between two integer types as a DEQUANTIZE and a QUANTIZE."""
    if not new.source.is_quantized:
        return Declined("it reads floats already")
    real = new.edit.copy_tensor(new.result, "dequantized", dtype="float32", qparams=None)
    new.add("DEQUANTIZE", [new.source.id], real, version=conversion_version(new.source, new.edit.tensors[real]))
    new.keep(op, {0: real})
    return None


def pad_by_concatenation(op: Op, new: Rewriter) -> Declined | None:
    """Write a PAD of the last axis alone as a CONCATENATION with zeros."""
    amounts = new.kernel.integers(1)
    source = new.source
    if not amounts or source.open_axes:
        return _OPEN_SHAPE
    if any(amounts[:-2]):
        return Declined("it pads other axes than the last")
    qparams = source.qparams if source.is_quantized else None
    zero = qparams.zero_point[0] if qparams else 0

    def zeros(count: int) -> list[int]:
        return [new.constant(np.full((*source.shape[:-1], count), zero, source.dtype), qparams)] if count else []

    parts = [*zeros(amounts[-2]), source.id, *zeros(amounts[-1])]
    new.add("CONCATENATION", parts, new.result.id, schema.ConcatenationOptionsT(len(source.shape) - 1))
    return None


def logistic_by_exp(op: Op, new: Rewriter) -> Declined | None:
    """LOGISTIC(x)  ->  exp(min(x, 0)) / (1 + exp(-|x|)), which keeps small results and cannot overflow."""
    if not new.result.is_float:
        return Declined("it is not float")

    def step(kind: str, *inputs: Operand) -> int:
        return new.add(kind, inputs, new.like(new.result))

    above = step("EXP", step("MINIMUM", new.source.id, np.zeros(1, np.float32)))
    tail = step("EXP", step("NEG", step("ABS", new.source.id)))
    below = step("ADD", tail, np.ones(1, np.float32))
    new.add("DIV", [above, below], new.result.id, schema.DivOptionsT())
    return None


def explicit_padding(op: Op, new: Rewriter) -> Declined | None:
    """Write a SAME integer convolution or pool as a VALID one, after the padding that it implies."""
    source = new.source
    window = new.kernel.window
    if not (window and window.is_same and source.is_quantized):
        return Declined("it is float, or VALID already")
    if not _is_fixed_image(new):
        return _OPEN_SHAPE
    padded = source.id
    if window.is_padded(source.shape):
        if op.kind == "AVERAGE_POOL_2D":
            return Declined("its average leaves the padding out")
        amounts = np.array(window.padding(source.shape), np.int32)
        padded = new.like(source, tuple(map(int, source.shape + amounts.sum(1))))
        if op.kind == "CONV_2D":
            new.add("PAD", [source.id, amounts], padded)
        else:
            lowest = new.constant(np.array(np.iinfo(source.dtype).min, source.dtype), source.qparams)
            new.add("PADV2", [source.id, amounts, lowest], padded)
    new.keep(op.with_options(padding=schema.Padding.VALID), {0: padded})
    return None


def copy_input(op: Op, new: Rewriter) -> None:
    """Put a 1x1 pool before a convolution, which keeps a compiler from merging it with the op that feeds it."""
    copy = new.add("MAX_POOL_2D", [new.source.id], options=schema.Pool2DOptionsT(schema.Padding.VALID, 1, 1, 1, 1))
    new.keep(op, {0: copy})


def reshape_mean(op: Op, new: Rewriter) -> Declined | None:
    """Write a MEAN of adjacent axes as one over the width of a single image."""
    axes = reduced_axes(new.kernel)
    shape = new.source.shape
    if not axes or new.source.open_axes:
        return _OPEN_SHAPE
    if axes[-1] - axes[0] >= len(axes):
        return Declined("its axes are not adjacent")
    outer, length, inner = map(math.prod, (shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]))
    image = new.reshape(new.source.id, new.like(new.source, (1, outer, length, inner)))
    means = new.reduce("MEAN", image, [2], new.like(new.result, (1, outer, 1, inner)))
    new.reshape(means, new.result.id)
    return None


def int32_constants(op: Op, new: Rewriter) -> Declined | None:
    """Store int64 indices, axes and sizes as int32."""
    if "int64" in new.kernel.plain_integers(constant=False):
        return Declined("it has int64 operands that are computed")
    inputs = {}
    for position, tensor in enumerate(new.kernel.inputs):
        if tensor and tensor.dense and tensor.dtype == "int64" and not tensor.is_quantized:
            values = tensor.dense.values().reshape(tensor.shape)
            if not np.array_equal(values, values.astype(np.int32)):
                return Declined("a value does not fit")
            inputs[position] = new.constant(values.astype(np.int32))
    new.keep(op, inputs)
    return None if inputs else Declined("it has no int64 constant")


def nested_concatenation(op: Op, new: Rewriter) -> Declined | None:
    """Join the inputs of a CONCATENATION a few at a time."""
    if len(op.inputs) <= _JOINED_AT_ONCE:
        return Declined("it has few inputs")
    if new.kernel.has_dynamic_shape:
        return _OPEN_SHAPE
    axis = op.option("axis") % len(new.result.shape)
    parts = list(op.inputs)
    while len(parts) > _JOINED_AT_ONCE:
        first = parts[:_JOINED_AT_ONCE]
        shape = list(new.result.shape)
        shape[axis] = sum(new.edit.tensors[part].shape[axis] for part in first)
        joined = new.add(op.kind, first, new.like(new.result, tuple(shape)), schema.ConcatenationOptionsT(axis))
        parts[:_JOINED_AT_ONCE] = [joined]
    new.ops.append(replace(op, inputs=tuple(parts)))
    return None


_CONV = ("CONV_2D",)
_DENSE = ("FULLY_CONNECTED",)
_POOL = ("AVERAGE_POOL_2D",)
_BROADCASTING = tuple(spec.name for spec in OPS.values() if spec.broadcasts)
_SPLITS = ("SPLIT", "SPLIT_V", "UNPACK")
_OF_OPS: tuple[Rewrite, ...] = (
    Rewrite("subsample_first", subsample_first, "a DEPTHWISE_CONV_2D that strides and a CONV_2D that does not", _CONV),
    Rewrite("stride_by_slicing", stride_by_slicing, "a CONV_2D of every column and a STRIDED_SLICE", _CONV),
    Rewrite("dense_on_rows", dense_on_rows, "an op on the rows of a RESHAPE", _DENSE),
    Rewrite("dense_as_product", dense_as_product, "a BATCH_MATMUL", _DENSE),
    Rewrite("separate_activation", separate_activation, "an op with its activation apart", _DENSE),
    Rewrite("with_four_axes", with_four_axes, "an op on tensors of 4 axes", _BROADCASTING),
    Rewrite("crop_valid", crop_valid, "a VALID op and a STRIDED_SLICE", ("TRANSPOSE_CONV",)),
    Rewrite(
        "repeat_channels", repeat_channels, "an op without a multiplier, on repeated channels", ("DEPTHWISE_CONV_2D",)
    ),
    Rewrite("slice_what_is_read", slice_what_is_read, "a STRIDED_SLICE for each result that is read", _SPLITS),
    Rewrite("constant_shape", constant_shape, "a RESHAPE to a constant shape", ("RESHAPE",)),
    Rewrite("requantize_through_float", requantize_through_float, "a DEQUANTIZE and a QUANTIZE", ("QUANTIZE",)),
    Rewrite("pad_by_concatenation", pad_by_concatenation, "a CONCATENATION with zeros", ("PAD",)),
    Rewrite("logistic_by_exp", logistic_by_exp, "a quotient of two EXP ops", ("LOGISTIC",)),
    Rewrite("pool_as_mean", pool_as_mean, "a MEAN", _POOL),
    Rewrite("explicit_padding", explicit_padding, "a VALID op on padded input", (*_CONV, *_POOL, "MAX_POOL_2D")),
    Rewrite("copy_input", copy_input, "an op on a copy of its input", _CONV),
    Rewrite("reshape_mean", reshape_mean, "a MEAN between two RESHAPE ops", ("MEAN",)),
    Rewrite("int32_constants", int32_constants, "an op with int32 constants"),
    Rewrite("nested_concatenation", nested_concatenation, "several CONCATENATION ops", ("CONCATENATION",)),
)
WORKAROUNDS = {rewrite.name: rewrite for rewrite in (*_OF_OPS, *weight_workarounds.OF_WEIGHTS)}
