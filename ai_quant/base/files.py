"""Reading small user files within limits, and writing outputs atomically."""

import errno
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ai_quant.errors import AiQuantError, OutputError

PathLike = str | os.PathLike[str]

_RESERVE_FROM_BYTES = 1 << 22
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_WRITTEN_SUFFIXES = (".tflite", ".litertlm", ".json", ".html")


def read_text(path: PathLike, error: type[AiQuantError], max_bytes: int) -> str:
    """The text of a JSON file, in whichever of UTF-8, UTF-16 and UTF-32 it was saved."""
    try:
        with open(path, "rb") as file:
            content = file.read(min(os.fstat(file.fileno()).st_size or max_bytes, max_bytes) + 1)
    except OSError as cause:
        raise error(f"{path}: cannot be read ({cause.strerror}); check the path") from None
    if len(content) > max_bytes:
        raise error(f"{path}: larger than the limit of {max_bytes >> 20} MiB; check that it is the right file")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise error(f"{path}: not UTF-8 or UTF-16 text; check that it is the right file, saved as UTF-8") from None


def parse_json(text: str, where: PathLike, error: type[AiQuantError]) -> Any:
    """Parse JSON, and refuse a key given twice with two values, of which `json` would keep the last."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key, value) is not value and result[key] != value:
                raise error(f'{where}: the key "{key}" has two different values; keep one')
        return result

    try:
        return json.loads(text, object_pairs_hook=unique)
    except AiQuantError:
        raise
    except json.JSONDecodeError as cause:
        place = f"line {cause.lineno}, column {cause.colno}"
        raise error(f"{where}, {place}: not valid JSON ({cause.msg}); correct it there") from None
    except (RecursionError, ValueError):
        raise error(f"{where}: nested too deeply, or holds a huge number; check that it is the right file") from None


def check_destination(path: PathLike, overwrite: bool, inputs: Iterable[PathLike | None] = ()) -> Path:
    """Refuse an output path that is an input, a folder, or an existing file that may not be replaced."""
    target = Path(path)
    if not target.exists():
        return target
    if any(os.path.exists(file) and target.samefile(file) for source in inputs if source for file in _files(source)):
        raise OutputError(f"{target}: this file is an input; choose another output path")
    if not target.is_file():
        raise OutputError(f"{target}: not a regular file; give the path of the file to write")
    if not overwrite:
        raise OutputError(f"{target}: already exists; choose another path, or pass --force (overwrite=True)")
    return target


def _files(source: PathLike) -> Iterator[PathLike]:
    """An input, and if it is a folder of samples or a SavedModel, each file in it that is not of a kind we write."""
    yield source
    if os.path.isdir(source):
        yield from (file for file in files_under(source) if file.suffix not in _WRITTEN_SUFFIXES)


def files_under(folder: PathLike) -> Iterator[Path]:
    """The files of a tree, without hidden ones. Links are followed, but each folder is entered once."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in names if is_new and not name.startswith("."))


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it into place only if the block succeeds."""
    target = Path(path).resolve()
    scratch = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch(exist_ok=False)
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as cause:
        fix = "free some space, or choose another place" if cause.errno in _NO_ROOM else "choose another place"
        raise OutputError(f"{path}: cannot be written ({cause.strerror}); {fix}") from None


def open_for_writing(path: PathLike) -> BinaryIO:
    # ext4 writes a truncated file out to the disk before it closes it, even one that was empty.
    return open(path, "r+b" if os.path.isfile(path) and not os.path.getsize(path) else "wb")


def reserve(file: BinaryIO, size: int) -> None:
    """Take the room for a large file now, so that a full disk shows before the work and not after it."""
    if size < _RESERVE_FROM_BYTES or not hasattr(os, "posix_fallocate"):
        return
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except io.UnsupportedOperation:
        pass
    except OSError as cause:
        if cause.errno in _NO_ROOM:
            raise


def write_json(path: PathLike, value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
