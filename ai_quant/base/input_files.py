"""The record of the user's files that a piece of work has read. No output of that work may replace one.

A command or an exported function opens a record with `InputFiles().recording()`. Whatever opens a user's file calls
`record_inputs`, and `files.check_destination` and `files.replacing` consult the records that are open.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from ai_quant.errors import OutputError

PathLike = str | os.PathLike[str]
Identity = tuple[int, int]  # a file's device and inode, which all its names and links share

# Outputs may be kept in a folder of samples. No reader of a folder opens a file whose name ends so.
_OUTPUT_ENDINGS = (".tflite", ".litertlm", ".task", ".json", ".html", "results.csv")
_MAX_NESTING = 3  # data may be keyed by model type, then by signature, and then be a list of paths
# Archivers, Windows and network drives keep thumbnails, old versions and deleted files in these.
_HIDDEN_FOLDERS = (
    *(".", "__macosx", "__pycache__", "$recycle.bin", "system volume information"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),
)

_open_records: ContextVar[tuple["InputFiles", ...]] = ContextVar("open_records", default=())


class InputFiles:
    """A set of input files and folders. Paths are absolute, since a script may change its folder before it saves."""

    def __init__(self, *named: object) -> None:
        self._paths: set[Path] = set()
        self._planned_outputs: list[PathLike] = []
        self.add(*named)

    def __iter__(self) -> Iterator[Path]:
        return iter(self._paths)

    def add(self, *named: object) -> None:
        """Add the existing paths among the arguments, which may be nested in lists and dictionaries."""
        for value in named:
            self._paths.update(Path(path).absolute() for path in _paths_in(value) if os.path.exists(path))

    @contextmanager
    def recording(self) -> Iterator["InputFiles"]:
        """Within this block, add each file that is opened, and keep all outputs off the recorded files."""
        token = _open_records.set((*_open_records.get(), self))
        try:
            yield self
        finally:
            _open_records.reset(token)
            self._planned_outputs.clear()

    def refuse(self, outputs: Iterable[PathLike]) -> None:
        """Raise if writing one of `outputs` would replace a recorded file, under any of its names."""
        existing = {_identity(os.path.realpath(output)): output for output in outputs}
        existing.pop(None, None)
        if not existing:
            return
        for file in self._files():
            output = existing.get(_identity(file))
            if output is not None:
                raise OutputError(f"{output}: this file is an input; choose another output path")

    def _files(self) -> Iterator[Path]:
        for path in self._paths:
            yield path
            if os.path.isdir(path):
                yield from (file for file in files_under(path) if not file.name.endswith(_OUTPUT_ENDINGS))


def record_inputs(*named: object) -> None:
    """Add the paths among the arguments to every open record."""
    for record in _open_records.get():
        record.add(*named)


def recorded_inputs() -> tuple[Path, ...]:
    """Return the paths in all open records, for a result that may be saved after they close."""
    return tuple({path for record in _open_records.get() for path in record})


def plan_output(path: PathLike) -> None:
    """Announce an output. If it later turns out to be an input, no other output is written either."""
    records = _open_records.get()
    if records:
        records[-1]._planned_outputs.append(path)
    _refuse_inputs(path)


def release_output(path: PathLike) -> None:
    """Check an output for the last time, just before it is moved into place. The work may then read it."""
    _refuse_inputs(path)
    place = os.path.realpath(path)
    for record in _open_records.get():
        record._planned_outputs = [other for other in record._planned_outputs if os.path.realpath(other) != place]


def files_under(folder: PathLike, on_unreadable: Callable[[OSError], None] | None = None) -> Iterator[Path]:
    """Yield the files of a tree, without hidden ones. Links are followed, but each folder is entered once."""
    entered = set()
    for parent, folders, names in os.walk(folder, onerror=on_unreadable, followlinks=True):
        place = os.path.realpath(parent)
        if place in entered:
            folders.clear()
            continue
        entered.add(place)
        folders[:] = sorted(name for name in folders if not name.lower().startswith(_HIDDEN_FOLDERS))
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _refuse_inputs(output: PathLike) -> None:
    records = _open_records.get()
    planned = [path for record in records for path in record._planned_outputs]
    for record in records:
        record.refuse([*planned, output])


def _paths_in(value: object, depth: int = 0) -> Iterator[PathLike]:
    if isinstance(value, str | os.PathLike):
        yield value
        yield from getattr(value, "side_files", ())  # a source of data may name more than its own path
    elif depth < _MAX_NESTING and isinstance(value, dict | list | tuple | InputFiles):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item, depth + 1)


def _identity(path: PathLike) -> Identity | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
