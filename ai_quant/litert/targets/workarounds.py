"""Workarounds: ops that compute the same as one that a device refuses or gets wrong.

Each takes an op of a lowered graph. It emits the replacement and returns True, or returns False if it does not apply.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.litert.model.edit import Operand
from ai_quant.litert.model.graph import ABSENT
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.activations import fused_clamp
from ai_quant.litert.ops.rewrites import is_global_pool
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.ops.versions import conversion_version
from ai_quant.litert.targets import weight_workarounds as of_weights
from ai_quant.litert.targets.facts import FACTS, implied_padding, reduced_axes, transposed_padding, window
from ai_quant.litert.targets.kernel import has_known_rank
from ai_quant.litert.targets.rewriter import FUSED, Rewriter, open_axes

_JOINED_AT_ONCE = 10  # kMaxInputNum, in TFLite Micro's concatenation.cc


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


def dense_on_rows(new: Rewriter) -> bool:
    """Give a FULLY_CONNECTED an input and a result of 2 axes, so that it has no others to flatten or to keep."""
    op = new.origin
    if op.kind != "FULLY_CONNECTED" or not (new.kernel.second and new.source.size) or open_axes(new.result) > 1:
        return False
    if new.source.is_constant or len(new.kernel.second.shape) != 2:
        return False
    units, depth = new.kernel.second.shape
    rows = new.reshape(new.source.id, new.rows(new.source, depth), free_axis=0)
    product = new.result.id if len(new.result.shape) == 2 else new.rows(new.result, units)
    new.keep(op, {0: rows.id}, outputs=(product,))
    if product != new.result.id:
        new.reshape(product, new.result.id, free_axis=0)
    return True


def dense_as_product(new: Rewriter) -> bool:
    """Write a float FULLY_CONNECTED that keeps its input's axes as a BATCH_MATMUL, and an ADD of its bias."""
    op = new.origin
    if op.kind != "FULLY_CONNECTED" or new.kernel.types != ("float32",) or FACTS["regroups"](new.kernel):
        return False
    if len(new.source.shape) != len(new.result.shape) or (op.option(FUSED) and not fused_clamp(op)):
        return False
    is_all = op.input(2) == ABSENT and not op.option(FUSED)
    product = new.result.id if is_all else new.like(new.result)
    new.add("BATCH_MATMUL", op.inputs[:2], product, schema.BatchMatMulOptionsT(adjY=True))
    if not is_all:
        bias: Operand = np.zeros(1, np.float32) if op.input(2) == ABSENT else op.inputs[2]
        new.add("ADD", [product, bias], new.result.id, schema.AddOptionsT(op.option(FUSED)))
    return True


def separate_activation(new: Rewriter) -> bool:
    """Write the activation that is fused into a float FULLY_CONNECTED as an op of its own."""
    op = new.origin
    kind = "TANH" if op.option(FUSED) == schema.ActivationFunctionType.TANH else fused_clamp(op)
    if op.kind != "FULLY_CONNECTED" or kind is None or not new.result.is_float:
        return False
    linear = new.like(new.result)
    new.keep(op.with_options(**{FUSED: 0}), {}, outputs=(linear,))
    new.add(kind, [linear], new.result.id)
    return True


def with_four_axes(new: Rewriter) -> bool:
    """Give all operands of an op that broadcasts 4 axes, but for single values."""
    op = new.origin
    if not (op.kind in OPS and OPS[op.kind].broadcasts) or len(new.result.shape) > 4:
        return False
    if any(
        tensor and (open_axes(tensor) > 1 or not has_known_rank(tensor)) for tensor in (*new.kernel.inputs, new.result)
    ):
        return False
    inputs = {}
    for position, (read, stored) in enumerate(zip(new.kernel.inputs, new.kernel.stored, strict=True)):
        if not (read and stored) or len(read.shape) == 4 or (stored.dense and stored.size == 1):
            continue
        if stored.dense:
            wide = new.with_unit_axes(stored, 0, 4 - len(stored.shape))
            inputs[position] = wide if stored is read else new.dequantize(wide)
        else:
            inputs[position] = new.reshape(
                read.id, new.widened(read, 4), 4 - len(read.shape) if read.shape else None
            ).id
    result = new.result.id if len(new.result.shape) == 4 else new.widened(new.result, 4)
    new.keep(op, inputs, outputs=(result,))
    if result != new.result.id:
        new.reshape(result, new.result.id, free_axis=0)
    return True


def crop_valid(new: Rewriter) -> bool:
    """Write a SAME TRANSPOSE_CONV as a VALID one, and a slice that cuts off the padding."""
    op = new.origin
    totals = transposed_padding(new.kernel, new.result)
    if totals is None or new.kernel.has_dynamic_shape or new.kernel.integers(0) is None:
        return False
    batch, height, width, channels = new.result.shape
    full = new.like(new.result, (batch, height + totals[0], width + totals[1], channels))
    size = new.constant(np.array(new.edit.tensors[full].shape, np.int32))
    new.keep(op.with_options(padding=schema.Padding.VALID), {0: size}, outputs=(full,))
    new.cut(full, new.result.id, {1: (totals[0] // 2, height), 2: (totals[1] // 2, width)})
    return True


def repeat_channels(new: Rewriter) -> bool:
    """Write a DEPTHWISE_CONV_2D with a multiplier as one without, of an input in which each channel is repeated."""
    op = new.origin
    source = new.source
    count = op.option("depthMultiplier")
    if op.kind != "DEPTHWISE_CONV_2D" or count < 2 or len(source.shape) != 4 or new.kernel.has_dynamic_shape:
        return False
    batch, height, width, depth = source.shape
    column = new.reshape(source.id, new.like(source, (batch, height, width * depth, 1)), free_axis=0)
    joined = new.like(source, (batch, height, width * depth, count))
    new.add("CONCATENATION", [column.id] * count, joined, schema.ConcatenationOptionsT(3))
    repeated = new.reshape(joined, new.like(source, (batch, height, width, depth * count)), free_axis=0)
    new.keep(op.with_options(depthMultiplier=1), {0: repeated.id})
    return True


def slice_what_is_read(new: Rewriter) -> bool:
    """Write a SPLIT, a SPLIT_V or an UNPACK as a slice for each of its results that is read."""
    op = new.origin
    if op.kind == "UNPACK":
        source, axes = new.source, [op.option("axis")]
    elif op.kind in ("SPLIT", "SPLIT_V"):
        data, place = (1, 0) if op.kind == "SPLIT" else (0, 2)
        source, axes = new.edit.tensors[op.inputs[data]], new.kernel.integers(place) or []
    else:
        return False
    if not (axes and source.shape) or (source.shape_signature or source.shape)[axes[0]] < 0 or open_axes(source) > 1:
        return False
    axis = axes[0] % len(source.shape)
    start = 0
    for position, result in enumerate(new.kernel.outputs):
        size = 1 if op.kind == "UNPACK" else result.shape[axis]
        if position not in new.kernel.unread_outputs:
            part = new.resized(source, axis, 1) if op.kind == "UNPACK" else result.id
            new.cut(source.id, part, {axis: (start, size)})
            if part != result.id:
                new.reshape(part, result.id, free_axis=0)
        start += size
    return True


def constant_shape(new: Rewriter) -> bool:
    """Give a RESHAPE whose result has just one open axis a constant shape, in the place of one that is computed."""
    if new.origin.kind != "RESHAPE" or open_axes(new.result) != 1 or not new.result.size:
        return False
    new.reshape(new.source.id, new.result.id)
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
    image = new.reshape(new.source.id, new.like(new.source, (1, outer, length, inner)))
    means = new.like(new.result, (1, outer, 1, inner))
    new.add("MEAN", [image.id, np.array([2], np.int32)], means, schema.ReducerOptionsT(keepDims=True))
    new.reshape(means, new.result.id)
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
    "split_scales": (of_weights.split_scales, "an op with one scale and a MUL by the scale of each channel"),
    "dense_as_convolution": (of_weights.dense_as_convolution, "a 1x1 CONV_2D"),
    "dense_on_rows": (dense_on_rows, "an op on the rows of a RESHAPE"),
    "dense_as_product": (dense_as_product, "a BATCH_MATMUL"),
    "separate_activation": (separate_activation, "an op with its activation apart"),
    "with_four_axes": (with_four_axes, "an op on tensors of 4 axes"),
    "crop_valid": (crop_valid, "a VALID op and a STRIDED_SLICE"),
    "repeat_channels": (repeat_channels, "an op without a multiplier, on repeated channels"),
    "slice_what_is_read": (slice_what_is_read, "a STRIDED_SLICE for each result that is read"),
    "constant_shape": (constant_shape, "a RESHAPE to a constant shape"),
    "gather_first": (of_weights.gather_first, "a lookup of integers, and a DEQUANTIZE of what it finds"),
    "batch_weights": (of_weights.batch_weights, "an op whose weights have one more axis"),
    "join_batches": (of_weights.join_batches, "an op with one batch axis"),
    "split_groups": (of_weights.split_groups, "a CONV_2D for each group"),
    "unpack_as_image": (of_weights.unpack_as_image, "an op whose weights are dequantized with 4 axes, and reshaped"),
    "float16_bias": (of_weights.float16_bias, "an op with a float16 bias"),
    "dequantize_weights": (of_weights.dequantize_weights, "a weight-only op"),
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
