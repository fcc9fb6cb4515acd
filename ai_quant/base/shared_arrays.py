"""Read-only arrays in a temporary file. Samples, caches and child processes refer to them, and make no copy."""

import mmap
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ai_quant.base.scratch import blaming_scratch

_ALIGNMENT = 64


class _Mapping(mmap.mmap):
    path: str


_open: "weakref.WeakValueDictionary[str, _Mapping]" = weakref.WeakValueDictionary()


def share(arrays: Iterable[np.ndarray], path: Path) -> dict[int, np.ndarray]:
    """Store each array of numbers once in a new file, and return the shared arrays by the ids of the given ones."""
    distinct = {id(array): array for array in arrays if array.size and not array.dtype.hasobject}
    offsets = {}
    with blaming_scratch(), path.open("xb") as file:
        for key, array in distinct.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[key] = file.tell()
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return {key: at(str(path), offsets[key], array.dtype.str, array.shape) for key, array in distinct.items()}


def at(path: str, offset: int, dtype: str, shape: Iterable[int]) -> np.ndarray:
    """Return the shared array at a place that `place_of` gave, in this process or another."""
    mapping = _open.get(path)
    if mapping is None:
        with open(path, "rb") as file:
            mapping = _open[path] = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.path = path
    return np.ndarray(tuple(shape), dtype, mapping, offset)


def is_shared(array: np.ndarray) -> bool:
    """Tell whether it is a whole shared array. The base of a view is the array, and not the mapping."""
    return isinstance(array.base, _Mapping)


def place_of(array: np.ndarray) -> tuple[str, int, str, tuple[int, ...]]:
    mapping = array.base
    assert isinstance(mapping, _Mapping)
    offset = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    return mapping.path, offset, array.dtype.str, array.shape


def kept(array: np.ndarray) -> np.ndarray:
    """Return an array that cannot change: a copy, since a loader may fill one array again, unless it is shared."""
    return array if is_shared(array) else array.copy()
