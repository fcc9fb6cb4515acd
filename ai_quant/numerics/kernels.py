"""The inner loops, each on a float32 matrix with one group a row: in C where it was built, else in NumPy.

The C kernel reads each value from memory once and makes no temporaries. Both give the same bits.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ai_quant.numerics import affine, dtypes, packing

KERNEL_VARIABLE = "AI_QUANT_KERNEL"
NUMPY = "numpy"
# The loops, as _kernels.c numbers them.
_CHANNELS, _BLOCKS, _WITH_QPARAMS, _EXTREMES, _HALVES, _ERRORS, _FEED_BACK, _LATTICE = range(8)
_NATIVE_VERSION = 3
_NATIVE_TYPES = ("int8", "uint8", "int4", "uint4", "int2")
_NATIVE_BLOCKS = (32, 64, 128, 256)
_NUMPY_ELEMENTS = 1 << 17  # at a time, so that its temporaries stay in the cache

_native: Any
try:
    _native = importlib.import_module("ai_quant.numerics._kernels")
except ImportError:  # it was installed where there is no compiler
    _native = None
if _native and getattr(_native, "VERSION", 0) != _NATIVE_VERSION:  # left by the build of an older checkout
    _native = None

AVAILABLE = (*(_native.variants() if _native and sys.byteorder == "little" else ()), NUMPY)  # the fastest first
_wanted = os.environ.get(KERNEL_VARIABLE, "").lower()
_variant = AVAILABLE.index(_wanted) if _wanted in AVAILABLE else 0


class NotFiniteError(ValueError):
    """A value is NaN or infinite."""


def name() -> str:
    """Return the name of the kernel in use: an instruction set, "portable" C, or "numpy"."""
    return AVAILABLE[_variant]


def encode_channels(groups: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed symmetric values, and the float32 scale that each group's peak asks for."""
    return _encode(_CHANNELS, groups, dtype, np.empty(len(groups), np.float32))


def encode_blocks(groups: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed symmetric values, and each group's scale as `affine.block_scales` gives it."""
    return _encode(_BLOCKS, groups, dtype, np.empty(len(groups), np.float16))


def encode_with_qparams(
    groups: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, dtype: str, narrow: bool = False
) -> np.ndarray:
    """Return the packed result of `affine.quantize`, with one scale and one zero point for each group."""
    if not _is_native(groups, dtype):
        return packing.pack(affine.quantize(groups, scale[:, None], zero_point[:, None], dtype, narrow), dtype)
    packed = _packed_buffer(groups, dtype)
    low, high = dtypes.integer_range(dtype)
    qparams = scale.astype(np.float32), zero_point.astype(np.int32)
    _run(_WITH_QPARAMS, groups, packed, *qparams, dtypes.bits(dtype), low + narrow, high)
    return packed


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """Convert values to `dtype`. For float16, the kernel is ten times faster than `astype`."""
    if dtype == "float16":
        flat = values.reshape(1, -1)
        halves = np.empty(values.shape, np.float16)
        if _is_native(flat) and _run(_HALVES, flat, halves, bytearray()):
            return halves
    return values.astype(dtypes.to_numpy(dtype))


def extremes(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest value of each group, or NaN for a group that holds one."""
    if not _is_native(groups):
        return groups.min(1), groups.max(1)
    lows = np.empty(len(groups), np.float32)
    highs = np.empty(len(groups), np.float32)
    _run(_EXTREMES, groups, lows, highs)
    return lows, highs


def bounds_of_each(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    """Return a row for each array, with its lowest and highest value other than NaN, or infinities if it is empty."""
    bounds = np.full((len(arrays), 2), np.nan, np.float32)
    if name() != NUMPY:
        _native.bounds(_variant, [a if a is not None and a.dtype == np.float32 else None for a in arrays], bounds)
    # NumPy does what is left: other types, empty arrays, and those that hold NaN.
    for index in np.flatnonzero(np.isnan(bounds[:, 0])).tolist():
        values = arrays[index]
        if values is None or not values.size:
            bounds[index] = np.inf, -np.inf
            continue
        low = values.min()
        if np.isnan(low):
            bounds[index] = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        else:
            bounds[index] = low, values.max()
    return bounds


def rounding_errors(values: np.ndarray, mass: np.ndarray, inverses: np.ndarray, low: int, high: int) -> np.ndarray:
    """Return the weighted sum of squared rounding errors, in steps, as [trial, group].

    `values` and `mass` are contiguous, as [place, group]. `inverses` holds the reciprocal scales of each trial.
    """
    sums = np.zeros(inverses.shape, np.float32)
    if _is_native(values):
        _run(_ERRORS, values.reshape(-1, len(values)), sums, inverses, mass, 0, low, high)
        return sums
    for row, masses in zip(values, mass, strict=True):
        scaled = row * inverses
        scaled -= np.clip(np.rint(scaled), low, high)
        sums += np.square(scaled) * masses
    return sums


def feed_back(gains: np.ndarray, wanted: np.ndarray, weights: np.ndarray, grid: np.ndarray) -> None:
    """Round a strip of columns in their order. `wanted` becomes the quantized values, and `weights` their errors.

    Column k first takes `gains[:, k, j]` of the error of each earlier column j. The other arrays are contiguous, as
    [group, column, row]. `grid` has the scales, and two more columns for the lowest and the highest quantized value.
    """
    width = gains.shape[1]
    if _is_native(wanted):
        _run(_FEED_BACK, np.reshape(gains, (-1, width)), wanted, weights, grid)
        return
    for k in range(width):
        wanted[:, k] = np.clip(np.rint(wanted[:, k] / grid[:, k]), grid[:, -2], grid[:, -1])
        weights[:, k] -= wanted[:, k] * grid[:, k]
        wanted[:, k + 1 :] += gains[:, k + 1 :, k, None] * weights[:, None, k]


def feed_back_on_lattice(
    terms: np.ndarray, wanted: np.ndarray, weights: np.ndarray, length: int, low: int, high: int
) -> np.ndarray:
    """As `feed_back` for one group with the scale 1, where each run of `length` columns shares a spare value.

    `terms` has the gains, and then for each column the cost of its squared error, and the step by which the spare value
    moves it. Every spare value is tried. It returns the quantized values, followed by the spare ones.
    """
    width = len(terms)
    levels = np.concatenate([wanted, np.empty((width // length, wanted.shape[1]), np.float32)])
    if _is_native(levels):
        _run(_LATTICE, terms, levels, weights, b"", length, low, high)
        return levels
    spares = np.arange(low, high + 1, dtype=np.float32)[:, None]
    rows = np.arange(wanted.shape[1])
    for first in range(0, width, length):
        tried, errors = np.empty((2, length, len(spares), len(rows)), np.float32)
        costs = np.zeros(tried.shape[1:], np.float32)
        for k, column in enumerate(range(first, first + length)):
            sums = levels[column]
            for earlier in range(k):
                sums = sums + terms[column, first + earlier] * errors[earlier]
            shifts = spares * terms[column, -1]
            tried[k] = np.clip(np.rint(sums - shifts), low, high)
            stored = tried[k] + shifts
            errors[k] = weights[column] - stored
            costs += np.square(sums - stored) * terms[column, -2]
        best = costs.argmin(0)
        levels[width + first // length] = spares[best, 0]
        for k, column in enumerate(range(first, first + length)):
            levels[column], weights[column] = tried[k, best, rows], errors[k, best, rows]
            levels[first + length : width] += terms[first + length :, column, None] * weights[column]
    return levels


def _encode(loop: int, groups: np.ndarray, dtype: str, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill `scales` from the groups' peaks, and return the packed values with them."""
    packed = _packed_buffer(groups, dtype)
    if _is_native(groups, dtype) and (loop == _CHANNELS or groups.shape[1] in _NATIVE_BLOCKS):
        if not _run(loop, groups, packed, scales, b"", dtypes.bits(dtype), *dtypes.integer_range(dtype)):
            raise NotFiniteError
        return packed, scales
    height = max(_NUMPY_ELEMENTS // groups.shape[1] // 4, 1) * 4  # four rows fill whole bytes, even at 2 bits
    for start in range(0, len(groups), height):
        rows = slice(start, start + height)
        peaks = _peaks(groups[rows])
        if not np.isfinite(peaks).all():
            raise NotFiniteError
        if loop == _BLOCKS:
            scales[rows] = affine.block_scales(peaks, dtype)
        else:
            scales[rows], _ = affine.choose_scale(0, peaks, dtype, symmetric=True)
        piece = packing.pack(affine.quantize(groups[rows], scales[rows, None].astype(np.float32), 0, dtype), dtype)
        offset = dtypes.byte_size(dtype, start * groups.shape[1])
        packed[offset : offset + len(piece)] = piece
    return packed, scales


def _peaks(groups: np.ndarray) -> np.ndarray:
    """Return the largest magnitude in each group."""
    magnitudes = np.abs(groups).reshape(-1)
    width = groups.shape[1]
    # NumPy reduces short rows slowly, but takes the larger of each pair of neighbours fast.
    while width % 2 == 0 and width <= max(_NATIVE_BLOCKS):
        magnitudes = np.maximum(magnitudes[::2], magnitudes[1::2])
        width //= 2
    return magnitudes.reshape(-1, width).max(1) if width > 1 else magnitudes


def _packed_buffer(groups: np.ndarray, dtype: str) -> np.ndarray:
    return np.empty(dtypes.byte_size(dtype, groups.size), np.uint8)


def _is_native(groups: np.ndarray, dtype: str = "int8") -> bool:
    """Tell whether the C kernel takes these groups. Each must fill whole bytes."""
    if name() == NUMPY or groups.dtype != np.float32 or dtype not in _NATIVE_TYPES or not groups.size:
        return False
    return groups.shape[1] * dtypes.bits(dtype) % 8 == 0


def _run(loop: int, groups: np.ndarray, first: Any, second: Any, third: Any = b"", *limits: int) -> bool:
    """Run one loop of the C kernel, with the buffers and limits that it takes. Return False if it refuses a value."""
    if not (groups.flags.c_contiguous and groups.flags.aligned):
        groups = groups.copy()
    return bool(_native.run(_variant, loop, groups, groups.shape[1], first, second, third, *(limits or (0, 0, 0))))
