"""Scales and codes for every type that a file can state, unsigned and float8 ones included."""

import numpy as np
from numpy.typing import ArrayLike

from ai_quant.numerics import affine, dtypes

FLOAT8 = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}  # the largest value of each
TYPES = ("int2", "int4", "uint4", "int8", "uint8", "int16", "uint16", *FLOAT8)


def quantized_range(dtype: str, reduced: bool = False) -> tuple[int, int]:
    """The lowest and the highest code. A reduced range leaves the top bit unused."""
    first, last = (-int(FLOAT8[dtype]), int(FLOAT8[dtype])) if dtype in FLOAT8 else dtypes.integer_range(dtype)
    return (first // 2, last // 2) if reduced else (first, last)


def centre(dtype: str, reduced: bool = False) -> int:
    """The zero point of a symmetric grid."""
    return (quantized_range(dtype, reduced)[1] + 1) // 2 if dtype.startswith("u") else 0


def signed(dtype: str) -> str:
    """An unsigned type is its signed twin with another zero point."""
    return dtype.removeprefix("u")


def choose_qparams(
    low: ArrayLike, high: ArrayLike, dtype: str, symmetric: bool, reduced: bool = False, min_range: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The scales and zero points that cover each range, widened to hold zero and to be `min_range` wide."""
    bottom = np.minimum(np.asarray(low, np.float64), 0).reshape(-1)
    top = np.maximum(np.asarray(high, np.float64), 0).reshape(-1)
    first, last = quantized_range(dtype, reduced)
    if symmetric or dtype in FLOAT8:
        reach = np.maximum(np.maximum(-bottom, top), min_range / 2)
        scale = np.maximum(reach / max(last - centre(dtype, reduced), 1), affine.MIN_SCALE)
        return scale.astype(np.float32), np.full(len(scale), centre(dtype, reduced), np.int64)
    scale = np.maximum(np.maximum(top - bottom, min_range) / (last - first), affine.MIN_SCALE)
    return scale.astype(np.float32), np.clip(np.rint(first - bottom / scale), first, last).astype(np.int64)


def to_float8(values: np.ndarray, dtype: str) -> np.ndarray:
    """The bytes of the nearest float8 values, saturating."""
    import ml_dtypes

    return np.clip(values, -FLOAT8[dtype], FLOAT8[dtype]).astype(getattr(ml_dtypes, dtype)).view(np.uint8)
