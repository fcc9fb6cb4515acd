"""Constants as lazy sources: a shape, a type, and rows on demand. No step holds a model's weights."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from ai_quant.numerics import dtypes, kernels, packing

Shape = tuple[int, ...]

CHUNK_ELEMENTS = 1 << 18  # 1 MiB of float32, which stays in the cache
COPY_BYTES = 1 << 22  # copied at a time: more takes memory, and less takes system calls
WORTH_SHARING = 1 << 10  # values; copies of a smaller constant do not count beside a model's weights
_RELEASE_FROM_BYTES = 1 << 16  # less is not worth a system call
_NEIGHBOURS_BYTES = 1 << 21  # one huge page, the most that a page fault maps


class Constant(ABC):
    """The data of a tensor. Constants with equal keys hold equal bytes, and share a buffer when written."""

    is_thread_safe = False  # several threads may read its rows at once
    is_verbatim = False  # `stored_bytes` copies bytes that its rows may not describe
    # Planning may leave it to the encoder, which reads the weights anyway, to refuse them in these words.
    if_not_finite = "some weights hold NaN or infinity; export a sound checkpoint"

    def __init__(self, dtype: str, shape: Shape, key: Hashable) -> None:
        self.dtype = dtype
        self.shape = shape
        self.key = key
        self._extremes: dict[int | None, tuple[np.ndarray, np.ndarray]] = {}

    @abstractmethod
    def rows(self, start: int, stop: int) -> np.ndarray:
        """Return a slice along the first axis, where a scalar counts as one row. The caller must not change it."""

    def release(self, start: int, stop: int) -> None:  # noqa: B027 (most sources hold nothing to give back)
        """Give back the memory that reading these rows took."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_count(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return dtypes.byte_size(self.dtype, self.size)

    def values(self) -> np.ndarray:
        """Return the whole array, which may take as much memory as the tensor."""
        return self.rows(0, self.row_count).reshape(self.shape)

    def bytes_before(self, row: int) -> int:
        """Return the offset of a row within the stored bytes."""
        return dtypes.byte_size(self.dtype, row * math.prod(self.shape[1:]))

    def row_runs(
        self, elements: int = CHUNK_ELEMENTS, start: int = 0, stop: int | None = None
    ) -> list[tuple[int, int]]:
        """Return the start and the stop of runs of rows that have about so many elements each."""
        if stop is None:
            stop = self.row_count
        width = math.prod(self.shape[1:])
        fewest_rows = 1 if width % 4 == 0 else 4  # four values fill whole bytes, even at 2 bits
        height = max(elements // max(width, 1) // 4 * 4, fewest_rows)
        return [(first, min(first + height, stop)) for first in range(start, stop, height)]

    def chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each cache-sized run of rows, after the index of its first."""
        for start, stop in self.row_runs():
            yield start, self.rows(start, stop)
            self.release(start, stop)

    def stored_rows(self, start: int, stop: int) -> np.ndarray:
        """Return the bytes of one of the `spans`, as a model file holds them."""
        return packing.pack(self.rows(start, stop), self.dtype)

    def stored_bytes(self) -> Iterator[np.ndarray]:
        """Yield all the stored bytes, in pieces."""
        for start, stop in self.row_runs():
            yield self.stored_rows(start, stop)
            self.release(start, stop)

    def extremes(self, axis: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and the highest value of each slice along `axis`, or of the whole."""
        if axis not in self._extremes:
            parts = [_extremes(rows, axis) for _, rows in self.chunks()]
            lows, highs = zip(*parts, strict=True)
            if len(parts) == 1:
                self._extremes[axis] = parts[0]
            elif axis == 0:
                self._extremes[axis] = np.concatenate(lows), np.concatenate(highs)
            else:
                self._extremes[axis] = np.min(lows, 0), np.max(highs, 0)
        return self._extremes[axis]

    def bounds(self) -> tuple[float, float]:
        """Return the lowest and the highest value, or NaN if there is one."""
        # The extremes along any axis will do, if they are known already.
        lows, highs = next(iter(self._extremes.values()), None) or self.extremes()
        if len(lows) == 1:  # a reduction costs microseconds, which add up over many small constants
            return float(lows[0]), float(highs[0])
        return float(lows.min()), float(highs.max())


def _extremes(rows: np.ndarray, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    if axis is None:
        return kernels.extremes(rows.reshape(1, -1))
    if axis == 0:
        return kernels.extremes(rows.reshape(len(rows), -1))
    others = tuple(other for other in range(rows.ndim) if other != axis)
    return rows.min(others), rows.max(others)


class Stored(Constant):
    """Bytes of the source file, usually a view of its memory map."""

    is_thread_safe = is_verbatim = True

    def __init__(
        self, dtype: str, shape: Shape, key: Hashable, raw: np.ndarray, mapping: mmap.mmap | None = None
    ) -> None:
        super().__init__(dtype, shape, key)
        self.raw = raw
        self._mapping = mapping

    @property
    def nbytes(self) -> int:
        return len(self.raw)

    def rows(self, start: int, stop: int) -> np.ndarray:
        width = math.prod(self.shape[1:])
        values = packing.unpack(self.raw, self.dtype, start * width, stop * width)
        return values.reshape(stop - start, *self.shape[1:])

    def release(self, start: int, stop: int) -> None:
        self._release_bytes(self.nbytes * start // self.row_count, self.nbytes * stop // self.row_count)

    def stored_bytes(self) -> Iterator[np.ndarray]:
        # Copied as they are, so strings and sparse data survive too.
        for start in range(0, self.nbytes, COPY_BYTES):
            yield self.raw[start : start + COPY_BYTES]
            self._release_bytes(start, min(start + COPY_BYTES, self.nbytes))

    def _release_bytes(self, start: int, stop: int) -> None:
        if self._mapping is not None and stop - start >= _RELEASE_FROM_BYTES:
            release_pages(self._mapping, self.raw[start:stop])


def release_pages(mapping: mmap.mmap, view: np.ndarray, ahead: bool = False) -> None:
    """Unmap the pages of a view of `mapping`. They stay in the system's cache, and come back when read.

    `ahead` releases the pages that follow too, for a caller that will not read on.
    """
    if hasattr(mmap, "MADV_DONTNEED"):
        start = _address(view) - _address(np.frombuffer(mapping, np.uint8))
        # Reading a page maps its neighbours too, among them some that were released before.
        first = max(start - _NEIGHBOURS_BYTES, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        stop = start + view.nbytes + (_NEIGHBOURS_BYTES if ahead else 0)
        mapping.madvise(mmap.MADV_DONTNEED, first, stop - first)


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class InMemory(Constant):
    """An array that a pass or a user made."""

    is_thread_safe = True

    def __init__(self, array: np.ndarray, dtype: str | None = None, key: Hashable = None) -> None:
        super().__init__(dtype or array.dtype.name, array.shape, key or object())
        self._array = np.atleast_1d(array)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._array[start:stop]


def computed_constant(array: np.ndarray) -> Constant:
    """Wrap what a pass computed. Large equal arrays get one key, so a shared constant stays shared through the pass."""
    if array.size < WORTH_SHARING:
        return InMemory(array)
    import hashlib

    return InMemory(array, key=(array.dtype.name, hashlib.sha256(array.tobytes()).digest()))


class Mapped(Constant):
    """Another constant, put through `function(rows, first_row)`. `tag` tells functions apart in the key."""

    def __init__(
        self,
        source: Constant,
        dtype: str,
        tag: Hashable,
        function: Callable[[np.ndarray, int], np.ndarray],
        is_pure: bool = False,  # the function keeps no state, so threads may share it
    ) -> None:
        super().__init__(dtype, source.shape, (source.key, source.dtype, dtype, tag))
        self.source = source
        self._function = function
        self.is_thread_safe = is_pure and source.is_thread_safe

    def rows(self, start: int, stop: int) -> np.ndarray:
        with np.errstate(over="ignore"):  # planning refuses weights that have become infinite
            return self._function(self.source.rows(start, stop), start)

    def release(self, start: int, stop: int) -> None:
        self.source.release(start, stop)


class Cast(Mapped):
    """Another constant, converted to `dtype` as it is read."""

    def __init__(self, source: Constant, dtype: str) -> None:
        super().__init__(source, dtype, "cast", lambda rows, _: kernels.cast(rows, dtype), is_pure=True)


class Reshaped(Constant):
    """The same bytes under another shape."""

    def __init__(self, source: Constant, shape: Shape) -> None:
        super().__init__(source.dtype, shape, source.key)
        self.source = source
        self.is_thread_safe = source.is_thread_safe

    def rows(self, start: int, stop: int) -> np.ndarray:
        width = math.prod(self.shape[1:])
        source_width = math.prod(self.source.shape[1:])
        first, skipped = divmod(start * width, source_width)
        flat = self.source.rows(first, -(-stop * width // source_width)).reshape(-1)
        return flat[skipped : skipped + (stop - start) * width].reshape(stop - start, *self.shape[1:])

    def release(self, start: int, stop: int) -> None:
        source_rows = self.source.row_count
        self.source.release(source_rows * start // self.row_count, source_rows * stop // self.row_count)


def along_axis(per_slice: np.ndarray, axis: int | None, rows: np.ndarray, first_row: int) -> np.ndarray:
    """Return one value per slice along `axis`, shaped to broadcast against a chunk of rows."""
    if axis is None or per_slice.size == 1:
        return per_slice.reshape(())
    if axis == 0:
        per_slice = per_slice[first_row : first_row + len(rows)]
    return per_slice.reshape(-1, *(1,) * (rows.ndim - axis - 1))
