"""Packing of 4- and 2-bit integers: the first value takes the lowest bits of a byte."""

import numpy as np

from ai_quant.numerics import dtypes


def pack(values: np.ndarray, dtype: str) -> np.ndarray:
    """Return the bytes that store `values` as `dtype`."""
    flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    width = dtypes.bits(dtype)
    if width >= 8:
        return flat
    per_byte = 8 // width
    mask = 2**width - 1
    if spare := -len(flat) % per_byte:
        flat = np.concatenate([flat, np.zeros(spare, np.uint8)])
    packed = flat[::per_byte] & mask
    for place in range(1, per_byte):
        packed |= (flat[place::per_byte] & mask) << (place * width)
    return packed


def unpack(stored: np.ndarray, dtype: str, start: int, stop: int) -> np.ndarray:
    """Return values `start` to `stop` of the bytes `stored`. It is a view, unless the type is packed."""
    holder = dtypes.to_numpy(dtype)
    width = dtypes.bits(dtype)
    if width >= 8:
        return stored[start * holder.itemsize : stop * holder.itemsize].view(holder)
    per_byte = 8 // width
    part = stored[start // per_byte : -(-stop // per_byte)]
    # Shifting up and then down again extends the sign.
    raised = part[:, None] << np.arange(8 - width, -1, -width, dtype=np.uint8)
    values = raised.view(holder).reshape(-1) >> (8 - width)
    return values[start % per_byte :][: stop - start]
