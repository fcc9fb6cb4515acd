"""Read a user's small files within limits, and write outputs atomically."""

import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ai_quant.base.cleanup import Cleanup, uninterrupted
from ai_quant.base.encoding import decoded
from ai_quant.base.input_files import InputFiles, plan_output, record_inputs, release_output
from ai_quant.base.input_files import PathLike as PathLike
from ai_quant.base.input_files import files_under as files_under
from ai_quant.base.scratch import NO_ROOM
from ai_quant.errors import AiQuantError, OutputError

_RESERVE_FROM_BYTES = 1 << 22  # a smaller file is written before a full disk could waste any time
_NO_TEXT = "not UTF-8, nor UTF-16 with a byte-order mark; check the file, and save it as UTF-8"


def read_text(path: PathLike, error: type[AiQuantError], max_bytes: int) -> str:
    """Return the text of a user's file, in whichever encoding it was saved, and record the file as an input."""
    text = decoded(read_bytes(path, error, max_bytes))
    if text is None:
        raise error(f"{path}: {_NO_TEXT}")
    return text


def read_bytes(path: PathLike, error: type[AiQuantError], max_bytes: int) -> bytes:
    """Return the content of a user's file, and record the file as an input."""
    record_inputs(path)
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size or max_bytes  # a pipe has no size
            content = file.read(size + 1) if size <= max_bytes else b""
    except OSError as cause:
        raise error(f"{path}: cannot be read ({cause.strerror}); check the path") from None
    if max(size, len(content)) > max_bytes:
        raise error(f"{path}: larger than the limit of {max_bytes >> 20} MiB; check that it is the right file")
    return content


def parse_json(text: str | bytes, where: PathLike, error: type[AiQuantError]) -> Any:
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
    except UnicodeDecodeError:
        raise error(f"{where}: {_NO_TEXT}") from None
    except (RecursionError, ValueError):
        raise error(f"{where}: nested too deeply, or holds a huge number; check that it is the right file") from None


def check_destination(path: PathLike, overwrite: bool, inputs: Iterable[PathLike | None] = ()) -> Path:
    """Refuse an output path that is an input, a folder, a file that may not be replaced, or in a read-only folder.

    The inputs are those of the open records, and `inputs`, which a result has kept from the work that made it.
    """
    plan_output(path)
    InputFiles(*inputs).refuse([path])
    check_replaceable(path, overwrite)
    folder = next(filter(os.path.exists, Path(os.path.realpath(path)).parents), None)
    if folder and not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise OutputError(f"{path}: cannot be written ({folder} is no writable folder); choose another place")
    return Path(path)


def check_replaceable(path: PathLike, overwrite: bool) -> None:
    """Refuse an output path that is a folder, or an existing file unless `overwrite` is set."""
    # Writing resolves the path, so "missing/../model.tflite" is a file that exists.
    place = os.path.realpath(path)
    if os.fspath(path).endswith(("/", os.sep)) or (os.path.exists(place) and not os.path.isfile(place)):
        raise OutputError(f"{path}: not a regular file; give the path of the file to write")
    if os.path.exists(place) and not overwrite:
        raise OutputError(f"{path}: already exists; choose another path, or pass --force (overwrite=True)")


def check_destinations(paths: Iterable[PathLike | None], overwrite: bool) -> None:
    """Check the outputs of one piece of work, and refuse two that are the same file. None stands for no output."""
    places = set()
    for path in paths:
        if path is None:
            continue
        place = os.path.realpath(check_destination(path, overwrite))
        if place in places:
            raise OutputError(f"{path}: named for two outputs, and cannot hold both; give each its own file")
        places.add(place)


@contextmanager
def replacing(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it into place only if the block succeeds.

    A file that the open records list as an input is never replaced, even if it was first read within the block. Without
    `overwrite`, neither is one that another process has written in the meantime.
    """
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        remove = Cleanup(partial(_remove_if_present, scratch))
        try:
            scratch.touch(0o600 if target.exists() else 0o666, exist_ok=False)  # what it replaces may be private
            yield scratch
            release_output(path)
            move_into_place(scratch, target, overwrite)
        finally:
            remove()
    except OSError as cause:
        fix = "free some space, or choose another place" if cause.errno in NO_ROOM else "choose another place"
        raise OutputError(f"{path}: cannot be written ({cause.strerror}); {fix}") from None


def move_into_place(made: Path, target: Path, overwrite: bool) -> None:
    """Rename a finished file. Without `overwrite`, only one of several processes can take a new name."""
    if overwrite:
        _copy_permissions(target, made)
        made.replace(target)
        return
    try:
        _move_to_new_name(made, target)
    except FileExistsError:
        raise OutputError(
            f"{target}: another run has written it in the meantime, and it is left so; "
            "choose another path, or pass --force (overwrite=True)"
        ) from None


def _copy_permissions(old: Path, new: Path) -> None:
    """Give a file the mode, the access list and the owners of the one that it replaces, where the system allows."""
    with suppress(OSError):  # there is no old file, or its disk keeps no permissions
        status = old.stat()
        shutil.copystat(old, new)
        os.utime(new)
        if hasattr(os, "chown"):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)  # which only root may change


def _move_to_new_name(made: Path, target: Path) -> None:
    try:
        os.link(made, target)
    except FileExistsError:
        raise
    except OSError:  # FAT and some network drives have no links, so an empty file holds the name for an instant
        with uninterrupted():
            target.touch(exist_ok=False)
            made.replace(target)
    else:
        made.unlink()


def _remove_if_present(path: Path) -> None:
    if os.path.exists(path):  # which is false too where its folder cannot be entered
        path.unlink()


def open_for_writing(path: PathLike) -> BinaryIO:
    """Open a file to write from its start, without truncating one that is empty."""
    # ext4 writes a truncated file out to the disk before it closes it, even one that was empty.
    is_empty = os.path.isfile(path) and not os.path.getsize(path)
    return open(path, "r+b" if is_empty else "wb")


def reserve(file: BinaryIO, size: int) -> None:
    """Take the room for a large file now, so that a full disk shows before the work and not after it."""
    if size < _RESERVE_FROM_BYTES or not hasattr(os, "posix_fallocate"):
        return
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except io.UnsupportedOperation:
        pass
    except OSError as cause:
        if cause.errno in NO_ROOM:
            raise


def write_json(path: PathLike, value: Any, overwrite: bool = False) -> None:
    """Write `value` atomically, as indented JSON."""
    with replacing(path, overwrite) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
