"""Affine quantization: real = scale * (code - zero_point)."""

import numpy as np
from numpy.typing import ArrayLike

from ai_quant.numerics import dtypes, quantized_types

# XNNPACK refuses zero and subnormal scales. The product of two of these is still a normal float32.
MIN_SCALE = 2.0**-60
FLOAT_MAX = float(np.finfo(np.float32).max)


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
    """Positive float16 scales that are exact in bfloat16 too, to which XNNPACK rounds them."""
    wanted = np.clip(peaks.astype(np.float32) / dtypes.integer_range(dtype)[1], 2.0**-24, 65280.0)
    rounded_up = (wanted.view(np.uint32) + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)
    return rounded_up.view(np.float32).astype(np.float16)


def quantize(
    values: np.ndarray, scale: ArrayLike, zero_point: ArrayLike, dtype: str, narrow: bool = False
) -> np.ndarray:
    """Round to the nearest code, saturating. `narrow` leaves the lowest code unused."""
    first, last = dtypes.integer_range(dtype)
    precision = np.float64 if dtypes.bits(dtype) > 16 else np.float32
    with np.errstate(over="ignore"):
        codes = np.asarray(np.divide(values, scale, dtype=precision))
    np.rint(codes, out=codes)
    if np.any(zero_point):
        codes += np.asarray(zero_point, precision)
    # float64 cannot hold the largest int64.
    np.clip(codes, first + narrow, min(last, 2**62), out=codes)
    return codes.astype(dtypes.to_numpy(dtype))


def dequantize(codes: np.ndarray, scale: ArrayLike, zero_point: ArrayLike) -> np.ndarray:
    real = (codes.astype(np.float32) - np.asarray(zero_point, np.float32)) * np.asarray(scale, np.float32)
    return np.asarray(real)
