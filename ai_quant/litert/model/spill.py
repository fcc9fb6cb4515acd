"""Results that are too large to hold and too slow to make twice wait in a nameless temporary file."""

import math
import mmap
import os
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from ai_quant.base.scratch import scratch_file
from ai_quant.litert.model.constants import Constant, Shape
from ai_quant.numerics import dtypes

Key = TypeVar("Key")


class _File:
    """A temporary file in which threads reserve, write and read their own spans."""

    def __init__(self) -> None:
        self._file = scratch_file()
        self._lock = threading.Lock()
        self._end = 0

    def reserve(self, size: int) -> int:
        with self._lock:
            self._end += size
            return self._end - size

    def write(self, offset: int, array: np.ndarray) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.write(array.data)
            self._file.flush()

    def read(self, offset: int, array: np.ndarray) -> np.ndarray:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array.data)
        return array


# One file serves all the constants of a process, and goes with the last of them.
_files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()


class Spilled(Constant):
    """A constant that is filled once: from its first row to its last, or by threads in any order."""

    def __init__(self, dtype: str, shape: Shape, chunks: Iterable[np.ndarray] = (), key: Hashable = None) -> None:
        super().__init__(dtype, shape, key or object())
        self._file = _files[os.getpid()] = _files.get(os.getpid()) or _File()
        self._holder = dtypes.to_numpy(dtype)
        self._start = self._file.reserve(self.size * self._holder.itemsize)
        filled = 0
        for chunk in chunks:
            self.put(filled, chunk)
            filled += len(chunk)

    def put(self, start: int, rows: np.ndarray) -> None:
        self._file.write(self._offset(start), np.ascontiguousarray(rows, self._holder))

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._file.read(self._offset(start), np.empty((stop - start, *self.shape[1:]), self._holder))

    def _offset(self, row: int) -> int:
        return self._start + row * math.prod(self.shape[1:]) * self._holder.itemsize


class SideBySide(Constant):
    """Matrices with equal numbers of rows, joined along their columns."""

    def __init__(self, parts: Sequence[Constant]) -> None:
        shape = parts[0].shape[0], sum(part.shape[1] for part in parts)
        super().__init__(parts[0].dtype, shape, tuple(part.key for part in parts))
        self._parts = parts

    def rows(self, start: int, stop: int) -> np.ndarray:
        return np.hstack([part.rows(start, stop) for part in self._parts])


def mapped_arrays(arrays: Iterable[tuple[Key, Shape, Iterable[np.ndarray]]]) -> dict[Key, np.ndarray]:
    """Write float32 arrays, each given in pieces, to a temporary file, and return read-only views of it."""
    places = {}
    with scratch_file() as file:
        for key, shape, pieces in arrays:
            places[key] = file.tell() // 4, shape
            file.writelines(np.ascontiguousarray(piece, np.float32).data for piece in pieces)
        file.flush()
        flat = np.memmap(file, np.float32, "r") if file.tell() else np.zeros(0, np.float32)
    return {key: flat[start : start + math.prod(shape)].reshape(shape) for key, (start, shape) in places.items()}


def copied(array: np.ndarray, index: Any = ...) -> np.ndarray:
    """Return a float32 copy of a part. If the array is a read-only mapped file, give back the pages that it took."""
    copy = np.array(array[index], np.float32)
    mapping = getattr(array, "_mmap", None)
    if mapping is not None and getattr(array, "mode", None) == "r" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
    return copy
