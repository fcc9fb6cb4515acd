"""Affine quantization: real = scale * (quantized - zero_point)."""

import numpy as np
from numpy.typing import ArrayLike

from ai_quant.numerics import dtypes, quantized_types

# XNNPACK refuses zero and subnormal scales. The product of two of these is still a normal float32.
MIN_SCALE = 2.0**-60
FLOAT_MAX = float(np.finfo(np.float32).max)
# The smallest float16, and the largest that is a bfloat16 too.
BLOCK_SCALE_RANGE = (2.0**-24, 65280.0)


def choose_scale(
    low: ArrayLike, high: ArrayLike, dtype: str, symmetric: bool, reduced: bool = False, min_range: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scales and zero points that cover each range, widened to hold zero and to be `min_range` wide.

    `reduced` leaves the top bit unused. Float8 types are always symmetric.
    """
    bottom = np.minimum(np.asarray(low, np.float64), 0).reshape(-1)
    top = np.maximum(np.asarray(high, np.float64), 0).reshape(-1)
    first, last = quantized_types.quantized_range(dtype, reduced)
    if symmetric or dtype in quantized_types.FLOAT8:
        centre = quantized_types.centre(dtype, reduced)
        peak = np.maximum(np.maximum(-bottom, top), min_range / 2)
        scale = np.maximum(peak / max(last - centre, 1), MIN_SCALE)
        return scale.astype(np.float32), np.full(len(scale), centre, np.int64)
    scale = np.maximum(np.maximum(top - bottom, min_range) / (last - first), MIN_SCALE)
    zero_point = np.clip(np.rint(first - bottom / scale), first, last)
    return scale.astype(np.float32), zero_point.astype(np.int64)


def block_scales(peaks: np.ndarray, dtype: str) -> np.ndarray:
    """Return positive float16 scales that cover the peaks, and are exact in bfloat16, to which XNNPACK rounds them."""
    wanted = np.clip(peaks.astype(np.float32) / dtypes.integer_range(dtype)[1], *BLOCK_SCALE_RANGE)
    rounded_up = (wanted.view(np.uint32) + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)
    return rounded_up.view(np.float32).astype(np.float16)


def quantize(
    values: np.ndarray, scale: ArrayLike, zero_point: ArrayLike, dtype: str, narrow: bool = False
) -> np.ndarray:
    """Round to the nearest quantized value, saturating. `narrow` leaves the lowest one unused."""
    first, last = dtypes.integer_range(dtype)
    precision = np.float64 if dtypes.bits(dtype) > 16 else np.float32
    with np.errstate(over="ignore"):
        quantized = np.asarray(np.divide(values, scale, dtype=precision))
    np.rint(quantized, out=quantized)
    if np.any(zero_point):
        quantized += np.asarray(zero_point, precision)
    # float64 cannot hold the largest int64.
    np.clip(quantized, first + narrow, min(last, 2**62), out=quantized)
    return quantized.astype(dtypes.to_numpy(dtype))


def dequantize(quantized: np.ndarray, scale: ArrayLike, zero_point: ArrayLike) -> np.ndarray:
    """Return the float32 values that the quantized ones stand for."""
    real = (quantized.astype(np.float32) - np.asarray(zero_point, np.float32)) * np.asarray(scale, np.float32)
    return np.asarray(real)
