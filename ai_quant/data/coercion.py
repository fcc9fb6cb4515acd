"""Bring one user's array to the type and shape of one model input, or say why it does not fit."""

import math
from typing import Any

import numpy as np

from ai_quant.errors import DataError
from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Tensor
from ai_quant.numerics import dtypes


def matches(shape: Shape, accepted: Shape) -> bool:
    """Return whether a shape is the accepted one, in which -1 stands for any size."""
    return len(shape) == len(accepted) and all(b in (a, -1) for a, b in zip(shape, accepted, strict=True))


def coerced_shape(shape: Shape, tensor: Tensor) -> Shape | None:
    """Return the shape to feed a sample in, or None. It may lack the batch axis, or differ by axes of size 1."""
    accepted = tensor.stated_shape
    without_batch = shape[1:] if shape[:1] == (1,) else shape
    for candidate in (shape, (1, *shape), (1, *shape, 1), without_batch):
        if matches(candidate, accepted):
            return candidate
    same_but_ones = [size for size in shape if size != 1] == [size for size in accepted if size != 1]
    if same_but_ones and not _is_channels_first(shape, accepted):
        return accepted
    # Without a stored shape the rank is unknown, not zero.
    takes_any_rank = not accepted and not tensor.has_rank and tensor.shape_signature is None
    return shape if takes_any_rank else None


def row_shape(tensor: Tensor) -> Shape:
    """Return the shape of a sample without the batch axis. At most one axis is -1, for any size."""
    accepted = tensor.stated_shape
    shape = accepted[1:] if len(accepted) > 1 or accepted == (-1,) else accepted
    return tuple(1 if size == -1 and -1 in shape[i + 1 :] else size for i, size in enumerate(shape))


def rows_per_feed(shape: Shape, tensor: Tensor) -> int | None:
    """Return how many rows of an array are stacked into one feed: 0 if each is a feed as it is, None if none fit."""
    accepted = tensor.stated_shape
    if coerced_shape(shape[1:], tensor) is not None:
        return 0
    if accepted and accepted[0] > 1 and matches(shape[1:], accepted[1:]):
        return accepted[0]
    return shape[0] if coerced_shape(shape, tensor) is not None else None


def differs_by_flattening(shape: Shape, tensor: Tensor) -> bool:
    """Return whether an array's rows are the input's samples, but that one of the two has them in a single axis."""
    wanted = row_shape(tensor)
    if len(shape) < 2 or -1 in wanted or rows_per_feed(shape, tensor) is not None:
        return False
    size = math.prod(wanted)
    return math.prod(shape[1:]) == size and size in (*shape[1:], *wanted)


def holds_samples(shape: Shape, tensor: Tensor) -> bool:
    """Return whether an array of this shape can feed the input, as one sample or as several."""
    return rows_per_feed(shape or (1,), tensor) is not None or differs_by_flattening(shape, tensor)


def shape_error(shape: Shape, tensor: Tensor, where: str) -> DataError:
    """Return the error for a sample of the wrong shape, with the likeliest fix."""
    accepted = tensor.stated_shape
    fix = "give one array per input, with samples along its first axis"
    if _is_channels_first(shape, accepted):
        fix = "the data looks channels-first, so move that axis last, as with numpy.moveaxis(data, -3, -1)"
    elif len(shape) >= 3 and len(accepted) == 4 and matches((shape[-1], *shape[-3:-1]), accepted[1:]):
        fix = "the model looks channels-first, so move the data's last axis with numpy.moveaxis(data, -1, -3)"
    wanted = str(list(accepted)).replace("-1", "any")
    return DataError(f"{where}: a sample has shape {list(shape)}, but the model takes {wanted}; {fix}")


def _is_channels_first(shape: Shape, accepted: Shape) -> bool:
    return len(shape) >= 3 and len(accepted) == 4 and shape[-3] > 1 and matches((*shape[-2:], shape[-3]), accepted[1:])


def as_array(value: Any, where: str) -> np.ndarray:
    """Return a framework's tensor, or nested lists, as a NumPy array."""
    if hasattr(value, "detach"):  # a PyTorch tensor, perhaps on a GPU or with a gradient
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value  # which NumPy lacks
    try:
        return np.asarray(value)
    except (ValueError, TypeError):
        raise DataError(f"{where}: not an array of one shape; give a NumPy array") from None


def coerced_values(array: np.ndarray, tensor: Tensor, where: str) -> np.ndarray:
    """Return the array in the input's type. Floats stay real values for a quantized input."""
    if tensor.dtype == "string" and array.dtype.kind in "SUO":
        return np.char.encode(array, "utf-8") if array.dtype.kind == "U" else array.astype("S")
    kinds = "biufc" if tensor.dtype.startswith("complex") else "biuf"
    if array.dtype.kind not in kinds or not dtypes.is_numeric(tensor.dtype):
        raise DataError(f"{where}: the values are {array.dtype}, but the model takes {tensor.dtype}; convert them")
    target = np.dtype("float32") if tensor.is_quantized and array.dtype.kind == "f" else dtypes.to_numpy(tensor.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(target, order="C")
    # Minus infinity passes, as it is how attention masks are written.
    checked = converted if target.kind == "f" else array  # a narrower float may have overflowed
    if array.dtype.kind == "f" and array.size and not checked.max() < np.inf:
        raise DataError(f"{where}: it holds NaN or infinity; remove or repair that sample")
    if target.kind in "biu" and not np.array_equal(converted, array):
        raise DataError(f"{where}: some values are fractional or out of range for {tensor.dtype}; convert them")
    return converted
