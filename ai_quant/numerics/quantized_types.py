"""The range and the centre of every quantized type that a file can state, unsigned and float8 ones included."""

import numpy as np

from ai_quant.numerics import dtypes

FLOAT8 = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}  # the largest value of each
TYPES = ("int2", "int4", "uint4", "int8", "uint8", "int16", "uint16", *FLOAT8)


def quantized_range(dtype: str, reduced: bool = False) -> tuple[int, int]:
    """Return the lowest and the highest quantized value. A reduced range leaves the top bit unused."""
    first, last = (-int(FLOAT8[dtype]), int(FLOAT8[dtype])) if dtype in FLOAT8 else dtypes.integer_range(dtype)
    return (first // 2, last // 2) if reduced else (first, last)


def centre(dtype: str, reduced: bool = False) -> int:
    """Return the zero point of symmetric quantization."""
    return (quantized_range(dtype, reduced)[1] + 1) // 2 if dtype.startswith("u") else 0


def signed(dtype: str) -> str:
    """Return the signed type of the same width, which differs from an unsigned one only in its zero point."""
    return dtype.removeprefix("u")


def to_float8(values: np.ndarray, dtype: str) -> np.ndarray:
    """Return the bytes of the nearest float8 values, saturating."""
    import ml_dtypes

    return np.clip(values, -FLOAT8[dtype], FLOAT8[dtype]).astype(getattr(ml_dtypes, dtype)).view(np.uint8)
