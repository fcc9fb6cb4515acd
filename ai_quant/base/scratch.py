"""Temporary files and folders. They go when the process ends, and a full disk under them is a `ScratchError`."""

import contextlib
import errno
import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ai_quant.base.cleanup import Cleanup, uninterrupted
from ai_quant.errors import ScratchError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PREFIX = "ai_quant_"
_REMOVAL_TRIES = 3  # a child that was just killed may still finish making a file


class ScratchFolder:
    """A private folder that lasts until `remove`, or else as long as this object."""

    def __init__(self, parent: Path | None = None) -> None:
        name = _PREFIX + os.urandom(6).hex()
        self.path = _temporary_folder() / name if parent is None else parent / f".{name}.partial"
        self.remove = Cleanup(partial(remove_tree, self.path))
        weakref.finalize(self, self.remove)
        with blaming_scratch() if parent is None else contextlib.nullcontext():
            self.path.mkdir(0o700)


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Hold a folder within a block: in the temporary folder, or hidden in `parent`, which is an output's."""
    folder = ScratchFolder(parent)
    try:
        with blaming_scratch() if parent is None else contextlib.nullcontext():
            yield folder.path
    finally:
        folder.remove()


def scratch_file() -> io.BufferedRandom:
    """Return a nameless temporary file, which goes when it is closed or dropped."""
    with blaming_scratch(), uninterrupted(), tempfile.TemporaryFile(prefix=_PREFIX, buffering=0) as file:
        return _Buffered(_Raw(os.dup(file.fileno()), "r+"))


class SpooledFile:
    """A file that stays in memory up to `max_bytes`, and is a `scratch_file` from then on."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._file: io.BytesIO | io.BufferedRandom = io.BytesIO()

    def for_appending(self, size: int) -> io.BytesIO | io.BufferedRandom:
        """Return the file, placed at its end, where about `size` more bytes are to be written."""
        if self._file.seek(0, os.SEEK_END) + size > self._max_bytes and isinstance(self._file, io.BytesIO):
            content = self._file.getvalue()
            self._file = scratch_file()
            self._file.write(content)
        return self._file

    def at(self, offset: int) -> io.BytesIO | io.BufferedRandom:
        """Return the file, placed for reading at `offset`."""
        self._file.seek(offset)
        return self._file


@contextlib.contextmanager
def blaming_scratch() -> Iterator[None]:
    """Name the temporary folder if a write within the block finds no room."""
    try:
        yield
    except OSError as cause:
        if cause.errno not in NO_ROOM:
            raise
        folder = _temporary_folder()
        while folder.name.startswith(_PREFIX):  # a child works in a folder of ours
            folder = folder.parent
        raise ScratchError(
            f"{folder}: the temporary folder has no room ({cause.strerror}); "
            "free some space there, or name a larger one in TMPDIR"
        ) from None


def remove_tree(path: Path) -> None:
    for _ in range(_REMOVAL_TRIES):
        if os.path.exists(path):
            shutil.rmtree(path, ignore_errors=True)


def _temporary_folder() -> Path:
    with uninterrupted():  # the first call tries each candidate by writing a file there
        return Path(tempfile.gettempdir())


class _Raw(io.FileIO):
    def write(self, content: Any) -> int:
        with blaming_scratch():
            return super().write(content)

    def __del__(self) -> None:
        self.close()  # in a cycle of references, the collector may come here before its buffer


class _Buffered(io.BufferedRandom):
    def close(self) -> None:
        with contextlib.suppress(ScratchError):  # nobody can read what is left to flush
            super().close()

    def __del__(self) -> None:
        self.close()
