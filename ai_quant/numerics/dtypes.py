"""Tensor types, named as in LiteRT's schema but in lower case."""

import numpy as np

# Types narrower than a byte are unpacked to one value per byte.
_PACKED = {"int4": (4, "int8"), "uint4": (4, "uint8"), "int2": (2, "int8")}
_NUMPY: dict[str, np.dtype] = {
    name: np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
} | {name: np.dtype(holder) for name, (_, holder) in _PACKED.items()}
# Floats that NumPy lacks are held as their bits.
_HOLDERS: dict[str, np.dtype] = _NUMPY | {
    "float8_e4m3fn": np.dtype("uint8"),
    "float8_e5m2": np.dtype("uint8"),
    "bfloat16": np.dtype("uint16"),
}
_BITS = {name: _PACKED[name][0] if name in _PACKED else 8 * holder.itemsize for name, holder in _HOLDERS.items()}


def is_numeric(dtype: str) -> bool:
    """Tell whether NumPy can hold this type's values, unlike strings, resources and exotic floats."""
    return dtype in _NUMPY


def to_numpy(dtype: str) -> np.dtype:
    """Return the NumPy type that holds one unpacked value."""
    return _HOLDERS[dtype]


def bits(dtype: str) -> int:
    return _BITS[dtype]


def byte_size(dtype: str, count: int) -> int:
    """Return the bytes that `count` packed values take."""
    return -(-count * bits(dtype) // 8)


def integer_range(dtype: str) -> tuple[int, int]:
    """Return the lowest and the highest value of an integer type."""
    width = bits(dtype)
    if dtype.startswith("u"):
        return 0, 2**width - 1
    return -(2 ** (width - 1)), 2 ** (width - 1) - 1
