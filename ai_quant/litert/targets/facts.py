"""The named facts about a kernel that a target's rules can test. A fact is None where it does not apply."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Tensor
from ai_quant.litert.model.one_pass import OnePass
from ai_quant.litert.model.qparams import Encoded
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.composites import COMPOSITE, name_in
from ai_quant.litert.ops.kernel import LANES, Kernel, granularity_of, has_known_rank
from ai_quant.litert.ops.table import OPS

Fact = Callable[[Kernel], Any]  # a tuple stands for several values, of which any may meet a condition
OPTION_PREFIX = "options."
_ROWS_AT_ONCE = 64


def fact_named(name: str) -> Fact:
    """Return one of `FACTS`, or for "options.NAME" the fact that reads this field of the op's options."""
    if name in FACTS:
        return FACTS[name]
    field = name.removeprefix(OPTION_PREFIX)
    return lambda kernel: None if kernel.options is None else kernel.option(field)


def _of_source(measure: Callable[[Shape], Any], least_rank: int = 1) -> Fact:
    def fact(kernel: Kernel) -> Any:
        source = kernel.source
        return measure(source.shape) if source and len(source.shape) >= least_rank else None

    return fact


def _of_window(measure: Callable[[Shape], int]) -> Fact:
    return lambda kernel: kernel.window and measure(kernel.window.size)


def _largest_option(*names: str) -> Fact:
    return lambda kernel: max(map(kernel.option, names)) if hasattr(kernel.options, names[0]) else None


def _padding(kernel: Kernel) -> str | None:
    if not hasattr(kernel.options, "padding"):
        return None
    return "SAME" if kernel.options.padding == schema.Padding.SAME else "VALID"


def _is_padded(kernel: Kernel) -> bool | None:
    window = kernel.window
    image = kernel.source
    return window.is_padded(image.shape) if window and image and len(image.shape) == 4 else None


def _groups(kernel: Kernel) -> int | None:
    if kernel.kind != "CONV_2D" or len(kernel.inputs) < 2:
        return None
    source, weights = kernel.inputs[:2]
    if not (source and weights and source.shape and weights.size and weights.shape):
        return None
    return source.shape[-1] // weights.shape[-1]


def _is_dequantized(kernel: Kernel) -> bool | None:
    weights = kernel.weights
    return None if weights is None else weights not in kernel.inputs


def _has_equal_scales(kernel: Kernel) -> bool | None:
    qparams = kernel.weights and kernel.weights.qparams
    return len(set(qparams.scale.tolist())) == 1 if qparams else None


def _channel_axis(kernel: Kernel) -> int | None:
    spec = OPS.get(kernel.kind)
    return spec.weight.axis if spec and spec.weight and isinstance(spec.weight.axis, int) else None


def _blocks_per_row(kernel: Kernel) -> int | None:
    weights = kernel.weights
    block = weights.qparams.block if weights and weights.qparams else 0
    return weights.shape[-1] // block if weights and block else None


def _weights_per_output(kernel: Kernel) -> int | None:
    weights = kernel.weights
    axis = _channel_axis(kernel)
    if weights is None or axis is None or axis >= len(weights.shape) or not weights.size:
        return None
    return weights.size // weights.shape[axis]


def _weight_sum(kernel: Kernel) -> int | None:
    """Return the largest sum of absolute quantized values that any output channel has."""
    data = kernel.weights and kernel.weights.dense
    if not data or "int" not in data.dtype or not _weights_per_output(kernel):
        return None
    if _channel_axis(kernel):
        return int(np.abs(data.values().astype(np.int32)).reshape(-1, data.shape[-1]).sum(0).max())
    largest = 0
    for start in range(0, data.shape[0], _ROWS_AT_ONCE):
        rows = data.rows(start, min(start + _ROWS_AT_ONCE, data.shape[0])).astype(np.int16)
        largest = max(largest, int(np.abs(rows).reshape(len(rows), -1).sum(1, np.int64).max()))
    return largest


def _largest_bias(kernel: Kernel) -> int | None:
    data = kernel.bias and kernel.bias.dense
    return int(np.abs(data.values()).max()) if data and "int" in data.dtype else None


def reduced_axes(kernel: Kernel) -> list[int] | None:
    """Return the axes that a reduction's constant second input names, in rising order."""
    axes = kernel.integers(1)
    rank = len(kernel.source.shape) if kernel.source else 0
    return sorted({axis % rank for axis in axes}) if axes and rank else None


def _of_reduction(measure: Callable[[Shape, list[int]], Any]) -> Fact:
    def fact(kernel: Kernel) -> Any:
        axes = reduced_axes(kernel)
        return measure(kernel.source.shape, axes) if axes and kernel.source else None

    return fact


def _slice_strides(kernel: Kernel) -> tuple[int, ...] | None:
    strides = kernel.integers(3)
    return tuple(strides) if strides else None


def _outer_slice_stride(kernel: Kernel) -> int | None:
    strides = kernel.integers(3)
    return max(strides[:-3] + strides[-1:]) if strides else None


def _resize_factor(kernel: Kernel) -> tuple[float, ...] | None:
    """Return the factors on height and width, unless the op copies its input or repeats one pixel."""
    if not kernel.shapes or len(kernel.shapes[0]) != 4 or len(kernel.shapes[-1]) != 4 or kernel.resizes_by(1):
        return None
    corner = 1 if kernel.option("alignCorners") else 0
    sizes = zip(kernel.shapes[0][1:3], kernel.shapes[-1][1:3], strict=True)
    return tuple((after - corner) / max(before - corner, 1) for before, after in sizes)


def _pads_last_axis(kernel: Kernel) -> bool | None:
    amounts = kernel.integers(1)
    return any(amounts[-2:]) if amounts else None


def _pads_first_axis(kernel: Kernel) -> bool | None:
    amounts = kernel.integers(1)
    return any(amounts[:2]) if amounts else None


def _strides_one_axis_of_an_image(kernel: Kernel) -> bool | None:
    """Tell whether the strides differ, although the input or the window has some extent along the unstrided axis."""
    window = kernel.window
    if not (window and kernel.source and len(kernel.source.shape) == 4):
        return None
    strides = window.strides
    other = strides.index(min(strides))
    return strides[0] != strides[1] and (window.size[other], kernel.source.shape[1 + other]) != (1, 1)


def _has_usual_output_size(kernel: Kernel) -> bool | None:
    """Tell whether a transposed convolution's output is input * stride, plus window - stride if it is VALID."""
    window = kernel.window
    if not (window and kernel.source and kernel.outputs):
        return None
    axes = zip(kernel.source.shape[1:3], kernel.outputs[0].shape[1:3], window.size, window.strides, strict=False)
    return all(after == before * step + (0 if window.is_same else size - step) for before, after, size, step in axes)


def _gathers_after_batch_axes(kernel: Kernel) -> bool | None:
    rank = len(kernel.source.shape) if kernel.source else 0
    return kernel.option("axis") % rank == kernel.option("batchDims") if rank else None


def _flattens(kernel: Kernel) -> bool | None:
    """Tell whether a FULLY_CONNECTED may join axes between its input's first and last to the first."""
    source = kernel.source
    if kernel.kind != "FULLY_CONNECTED" or not source:
        return None
    inner = source.stated_shape[1:-1]
    return not kernel.option("keepNumDims") and (any(size != 1 for size in inner) or not has_known_rank(source))


def _regroups(kernel: Kernel) -> bool | None:
    """Tell whether the rows that a FULLY_CONNECTED multiplies are other than those of its input."""
    if not (kernel.kind == "FULLY_CONNECTED" and kernel.source and kernel.second and kernel.source.shape):
        return None
    shape = kernel.source.stated_shape
    return len(shape) < 2 or shape[-1:] not in (kernel.second.shape[-1:], (-1,))


def _broadcasts_batches(kernel: Kernel) -> bool | None:
    """Tell whether the operands of a BATCH_MATMUL hold different numbers of matrices."""
    if not (kernel.kind == "BATCH_MATMUL" and kernel.source and kernel.second):
        return None
    return math.prod(kernel.source.shape[:-2]) != math.prod(kernel.second.shape[:-2])


def _batch_axes(kernel: Kernel) -> int | None:
    """Return how many axes before the last two of the result may be longer than 1."""
    if not kernel.outputs:
        return None
    result = kernel.outputs[0]
    return sum(size != 1 for size in result.stated_shape[:-2])


def _slopes(kernel: Kernel) -> str | None:
    """Tell whether a PRELU has a slope for each "channel", for each "value" of an image, or some "other" number."""
    if not (kernel.kind == "PRELU" and kernel.source and kernel.second):
        return None
    slopes = kernel.second
    if (slopes.size,) == slopes.shape[-1:] == kernel.source.shape[-1:]:
        return "channel"
    return "value" if slopes.shape[-3:] == (1, 1, *kernel.source.shape[1:])[-3:] else "other"


def _pads_unlike_its_input(kernel: Kernel) -> bool | None:
    """Tell whether a TRANSPOSE_CONV's padding at the top or the left is other than its input's size would give."""
    window = kernel.window if kernel.kind == "TRANSPOSE_CONV" else None
    images = [tensor.shape for tensor in (kernel.source, *kernel.outputs) if tensor and len(tensor.shape) == 4]
    if not (window and window.is_same and len(images) == 2):
        return None
    given, true = ([before for before, _ in window.padding(image)] for image in images)
    return given != true


def _short_operands(kernel: Kernel) -> tuple[str, ...]:
    """Describe each input with fewer axes than the result, unless its first axis has size 1."""
    rank = len(kernel.outputs[0].shape) if kernel.outputs else 0
    found = []
    for tensor in kernel.stored:
        if not tensor or len(tensor.shape) >= rank or tensor.shape[:1] == (1,):
            continue
        if not tensor.is_constant:
            found.append("computed" if tensor.shape else "scalar")
        elif tensor.shape:
            found.append("constant" if _is_real(tensor) else "integers")
    return tuple(found)


def _has_constant_along_first_axis(kernel: Kernel) -> bool:
    """Tell whether a constant of real values varies along the first axis of a result of under 4 axes."""
    ranks = [len(result.shape) for result in kernel.outputs if 0 < len(result.shape) < 4]
    constants = (tensor for tensor in kernel.stored if tensor and tensor.is_constant and _is_real(tensor))
    return any(len(tensor.shape) in ranks and tensor.shape[0] > 1 for tensor in constants)


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_quantized or "float" in tensor.dtype


def _holds_lowest_int4(kernel: Kernel) -> bool | None:
    data = kernel.weights and kernel.weights.dense
    if not data or data.dtype != "int4":
        return None
    # These encoders never give it, which saves a pass over the weights.
    is_ruled_out = isinstance(data, OnePass) or (isinstance(data, Encoded) and data.is_narrow)
    return not is_ruled_out and any(rows.min() == -8 for _, rows in data.chunks())


def _has_second_zero_point(kernel: Kernel) -> bool | None:
    qparams = kernel.second and kernel.second.qparams
    return bool(qparams.zero_point.any()) if qparams else None


FACTS: dict[str, Fact] = {
    "type": lambda kernel: kernel.types,
    "input_type": lambda kernel: kernel.source and kernel.source.dtype,
    # The first input's type before any DEQUANTIZE.
    "input_stored_as": lambda kernel: tuple(tensor.dtype for tensor in kernel.stored[:1] if tensor),
    "weights": lambda kernel: kernel.weights.dtype if kernel.weights else kernel.weight_types,
    "granularity": lambda kernel: granularity_of(kernel.weights) if kernel.weights else kernel.granularities,
    "dequantized": _is_dequantized,  # the weights come through a DEQUANTIZE
    "computed_weights": lambda kernel: kernel.weights is None if kernel.inputs else None,
    "equal_scales": _has_equal_scales,
    "weight_rank": lambda kernel: kernel.weights and len(kernel.weights.shape),
    "blocks_per_row": _blocks_per_row,
    "weights_per_output": _weights_per_output,
    "weight_sum": _weight_sum,
    "bias": lambda kernel: kernel.bias and kernel.bias.dtype,
    "largest_bias": _largest_bias,
    "holds_lowest_int4": _holds_lowest_int4,
    # Of the first input, read as NHWC.
    "rank": _of_source(len, 0),
    "first_axis": _of_source(lambda shape: shape[0]),
    "batch": _of_source(lambda shape: math.prod(shape[:-3])),
    "area": _of_source(lambda shape: math.prod(shape[-3:-1])),
    "depth": _of_source(lambda shape: shape[-1]),
    "fills_lanes": _of_source(lambda shape: shape[-1] % LANES == 0),
    "shortest_axis": _of_source(lambda shape: min((1, 1, 1, *shape)[-3:])),
    "longest_axis": _of_source(max),
    "product_of_longest_axes": _of_source(lambda shape: math.prod(sorted(shape)[2:])),
    "output_depth": lambda kernel: kernel.shapes[-1][-1:] if kernel.shapes else None,
    "padding": _padding,
    "padded": _is_padded,  # the window leaves the input
    "stride": _largest_option("strideH", "strideW"),
    "dilation": _largest_option("dilationHFactor", "dilationWFactor"),
    "window": _of_window(max),
    "window_height": _of_window(lambda sizes: sizes[0]),
    "window_area": _of_window(math.prod),
    "groups": _groups,
    "uneven_strides": _strides_one_axis_of_an_image,
    "usual_output_size": _has_usual_output_size,
    "reduces_depth": _of_reduction(lambda shape, axes: len(shape) - 1 in axes),
    # The values that go into each result, and the longest axis that is reduced.
    "reduced_values": _of_reduction(lambda shape, axes: math.prod(shape[axis] for axis in axes)),
    "reduced_length": _of_reduction(lambda shape, axes: max(shape[axis] for axis in axes)),
    "slice_stride": _slice_strides,
    "batch_or_depth_stride": _outer_slice_stride,  # the largest stride of a STRIDED_SLICE outside H and W
    "resize_factor": _resize_factor,
    "pads_depth": _pads_last_axis,
    "pads_first_axis": _pads_first_axis,
    "gathers_first_axis": _gathers_after_batch_axes,
    "flattens": _flattens,
    "regroups": _regroups,
    "broadcasts_batches": _broadcasts_batches,
    "batch_axes": _batch_axes,
    "slopes": _slopes,
    "second_rank": lambda kernel: kernel.second and len(kernel.second.shape),
    "second_size": lambda kernel: kernel.second and kernel.second.size,
    "second_zero_point": _has_second_zero_point,
    "second_values": lambda kernel: tuple(kernel.integers(1) or ()),
    "short_operand": _short_operands,
    "constant_along_first_axis": _has_constant_along_first_axis,
    "pads_unlike_its_input": _pads_unlike_its_input,
    "has_state": lambda kernel: any(tensor and tensor.is_variable for tensor in kernel.inputs),
    "mixed_ranks": lambda kernel: len({len(t.shape) for t in kernel.inputs if t and not t.is_constant}) > 1,
    "unread_output": lambda kernel: bool(kernel.unread_outputs),
    "open_result": lambda kernel: any(tensor.open_axes for tensor in kernel.outputs),
    "reads_pole": lambda kernel: kernel.reads_pole,  # its channels, no multiple of 4, come from a DIV, LOG or RSQRT
    "same_inputs": lambda kernel: kernel.second and kernel.second is kernel.inputs[0],
    "constant_input": lambda kernel: tuple(at for at, t in enumerate(kernel.stored) if t and t.is_constant),
    "late_input": lambda kernel: kernel.late_inputs,  # the positions of inputs whose integers are unknown at loading
    "composite": lambda kernel: name_in(kernel.options) if kernel.kind == COMPOSITE else None,
    "after": lambda kernel: kernel.after,  # the kind of the op that feeds it
    "starts_partition": lambda kernel: kernel.starts_partition,  # a PAD's input may come from the CPU
}
