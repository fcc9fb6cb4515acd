"""Read the arrays of .npy and .npz files one sample at a time, and never unpickle them."""

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from ai_quant.errors import AiQuantError, DataError, one_line

MAX_SAMPLE_BYTES = 1 << 31
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    OSError,
    NotImplementedError,
    RuntimeError,
    SyntaxError,
    struct.error,
    tokenize.TokenError,
)


class Column:
    """An array whose rows are read or made when it is iterated."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, rows: Callable[[], Iterator[np.ndarray]]) -> None:
        self.shape = shape
        self.dtype = dtype
        self._rows = rows

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._rows()


class StoredArray(Column):
    """An array in a file, whose header gives its shape and type."""

    def __init__(self, opener: Callable[[], AbstractContextManager[IO[bytes]]], where: str) -> None:
        self._open = opener
        self._where = where
        with self._reading():  # which reads the header
            pass

    def __iter__(self) -> Iterator[np.ndarray]:
        with self._reading() as file:
            if self._is_fortran:
                yield from self._read(file, self.shape[::-1]).T
            else:
                for _ in range(len(self)):
                    yield self._read(file, self.shape[1:])

    def _read(self, file: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        if self.dtype.hasobject:
            raise DataError(f"{self._where}: it holds pickled objects; save a plain numeric array")
        size = math.prod(shape) * self.dtype.itemsize
        if size > MAX_SAMPLE_BYTES:
            raise DataError(f"{self._where}: a sample is over the limit of 2 GiB; put samples along the first axis")
        return np.frombuffer(file.read(size), self.dtype).reshape(shape)

    @contextmanager
    def _reading(self) -> Iterator[IO[bytes]]:
        """Open the file, read its header, and yield it at the start of the values."""
        with readable(self._where), self._open() as file:
            is_first_format = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if is_first_format else np.lib.format.read_array_header_2_0
            shape, self._is_fortran, self.dtype = header(file)
            self.shape = shape or (1,)
            self.end = file.tell() + math.prod(self.shape) * self.dtype.itemsize  # the offset after its values
            yield file


def open_arrays(path: Path) -> dict[str, Column]:
    """Return a file's arrays by name. That of a .npy file is named after the file."""
    with readable(str(path)), path.open("rb") as file:
        magic = file.read(6)
    if magic == np.lib.format.MAGIC_PREFIX:
        if saves := appended_arrays(path):
            raise DataError(f"{path}: {len(saves):,} arrays were saved into it in turn; stack them, and save that once")
        return {path.stem: StoredArray(lambda: path.open("rb"), str(path))}
    if not magic.startswith(b"PK"):
        raise DataError(f"{path}: not a .npz or .npy file; save the samples with numpy.savez, or name a table .csv")
    with readable(str(path)), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy") and not name.startswith("__MACOSX")]
    arrays: dict[str, Column] = {}
    for member in names:
        name = member.removesuffix(".npy")
        arrays[name] = StoredArray(partial(_open_member, path, member), f'{path}, array "{name}"')
    return arrays


def appended_arrays(path: Path) -> list[StoredArray]:
    """Return the arrays of a .npy file that several calls of `numpy.save` wrote in turn. Any other file has none."""
    arrays: list[StoredArray] = []
    offset = 0
    with readable(str(path)), path.open("rb") as file:
        while file.read(6) == np.lib.format.MAGIC_PREFIX:
            arrays.append(StoredArray(partial(_open_at, path, offset), str(path)))
            if arrays[-1].dtype.hasobject or not offset < arrays[-1].end < path.stat().st_size:
                break
            offset = file.seek(arrays[-1].end)
    return arrays if len(arrays) > 1 else []


@contextmanager
def _open_at(path: Path, offset: int) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        file.seek(offset)
        yield file


@contextmanager
def _open_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as member:
        yield member


@contextmanager
def readable(where: str) -> Iterator[None]:
    """Turn the errors of a missing or damaged file into a `DataError` that names `where`."""
    try:
        yield
    except AiQuantError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as cause:
        raise DataError(f"{where}: cannot be read ({cause.strerror}); check the path") from None
    except _DAMAGE as cause:
        raise DataError(f"{where}: truncated or damaged ({one_line(cause, 80)}); save it again") from None
