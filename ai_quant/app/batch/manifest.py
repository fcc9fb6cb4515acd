"""What a batch remembers in its output folder: each finished step, and the digests of the files that it has read.

Workers write only into the scratch folder of one run. This process alone moves files into place, so a worker
that outlives its run harms nothing.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ai_quant.base.cleanup import Cleanup
from ai_quant.base.files import PathLike, check_replaceable, files_under, move_into_place
from ai_quant.base.scratch import remove_tree
from ai_quant.errors import OutputError

FOLDER = ".ai_quant"
FORMAT_VERSION = 1
_SETTLED_NANOSECONDS = 10**8  # a file that is younger could change again without a new time


def is_recorded(output: Path) -> bool:
    """Return whether a batch has written a file of this name."""
    return os.path.exists(_record_of(output))


def key_of(*values: Any) -> str:
    """Return a digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_digest(path: PathLike) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 18):
            digest.update(chunk)
    return digest.hexdigest()


class Manifest:
    """The records of an output folder, while one batch holds it."""

    def __init__(self, folder: Path, scratch: Path, overwrite: bool) -> None:
        self.folder = folder
        self._overwrite = overwrite  # files that no batch wrote, or that were changed since
        self.scratch = scratch
        self.cache = folder / FOLDER / "cache"  # converted models and statistics
        self._known: dict[str, Any] = _load(folder / FOLDER / "digests.json").get("files", {})
        self._seen: dict[str, Any] = {}
        self._digests: dict[str, str] = {}

    def digest(self, path: PathLike) -> str:
        """Return a digest of the content of a file or a tree. What cannot be read is left for its job to report."""
        name = os.path.abspath(path)
        if name not in self._digests:
            if os.path.isdir(name):
                files = (file for file in files_under(name) if not is_recorded(file))
                self._digests[name] = key_of({str(f.relative_to(name)): self._file_digest(str(f)) for f in files})
            else:
                self._digests[name] = self._file_digest(name)
        return self._digests[name]

    def _file_digest(self, name: str) -> str:
        """Return a file's digest, without reading it if its size, times and inode are as they were."""
        try:
            if not os.path.isfile(name):
                return "absent"
            stamp = _stamp(name)
            known = self._known.get(name)
            digest = known[1] if isinstance(known, list) and known[:-1] == [stamp] else file_digest(name)
        except (OSError, ValueError):
            return "unreadable"
        if time.time_ns() - stamp[1] > _SETTLED_NANOSECONDS:
            self._seen[name] = [stamp, digest]
        return digest

    def recall(self, output: Path, key: str) -> dict[str, Any] | None:
        """Return the summary of the step that made the file, if it had this key and the file is as it left it."""
        record = _load(_record_of(output))
        is_current = record.get("key") == key and record.get("digest") == self.digest(output)
        return record["summary"] if is_current and isinstance(record.get("summary"), dict) else None

    def why_kept(self, output: Path) -> str | None:
        """Return the reason not to replace an earlier output, if someone has changed it."""
        if self._may_replace(output) or not (is_recorded(output) and os.path.isfile(output)):
            return None
        return (
            f"{output}: it was changed after a batch wrote it, and is left as it is; "
            "move it away, or pass --force (overwrite=True) to replace it"
        )

    def check_replaceable(self, output: Path) -> None:
        """Refuse to replace any file but one that is as a batch left it, unless overwriting was asked for."""
        if refusal := self.why_kept(output):
            raise OutputError(refusal)
        check_replaceable(output, self._may_replace(output))

    def _may_replace(self, output: Path) -> bool:
        return self._overwrite or output.parent == self.cache or self._own_digest(output) is not None

    def _own_digest(self, output: Path) -> str | None:
        """Return the present digest of a file, if a batch wrote those very bytes there."""
        record = _load(_record_of(output))
        if not record:
            return None
        digest = self._file_digest(os.path.abspath(output))
        return digest if digest in (record.get("digest"), record.get("replaces")) else None

    def commit(self, made: Path, output: Path, key: str, digest: str, summary: dict[str, Any]) -> None:
        """Move a step's file into place, and record the step.

        The record goes first. A kill between the two leaves the earlier file, which the record names as replaceable.
        """
        self.check_replaceable(output)  # another program may have written it since the batch began
        may_replace = self._may_replace(output)
        record = {"key": key, "digest": digest, "replaces": self._own_digest(output), "summary": summary}
        self._write(_record_of(output), record)
        try:
            output.parent.mkdir(exist_ok=True)
            move_into_place(made, output, may_replace)
        except OSError as cause:
            raise OutputError(f"{output}: cannot be written ({cause.strerror}); choose another place") from None
        self._seen[os.path.abspath(output)] = [_stamp(output), digest]

    def write_text(self, output: Path, content: str) -> None:
        made = self.scratch / output.name
        made.write_text(content, encoding="utf-8", errors="backslashreplace", newline="")
        self.commit(made, output, "", file_digest(made), {})

    def save_digests(self) -> None:
        """Keep the digests for the next run, and drop those of files that have gone."""
        if not self._seen.items() <= self._known.items():
            self._known = {name: entry for name, entry in (self._known | self._seen).items() if os.path.exists(name)}
            self._write(self.folder / FOLDER / "digests.json", {"files": self._known})

    def _write(self, path: Path, values: dict[str, Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.scratch / "record").write_text(json.dumps({"version": FORMAT_VERSION, **values}), encoding="utf-8")
        (self.scratch / "record").replace(path)


@contextlib.contextmanager
def open_manifest(folder: Path, overwrite: bool = False) -> Iterator[Manifest]:
    """Hold the folder against other batches, and clear away what killed runs left in it.

    A batch that is refused, or that ends before its first step does, leaves none of the folders that it made.
    """
    state = folder.absolute() / FOLDER
    scratch = state / f"run-{os.urandom(4).hex()}"
    new_folders = [path for path in (state, *state.parents) if not os.path.exists(path)]
    remove_empty = Cleanup(partial(_remove_empty, new_folders))
    try:
        with _locked(folder):
            tidy = Cleanup(partial(_tidy, scratch, is_new=bool(new_folders)))
            try:
                for stale in state.glob("run-*"):
                    remove_tree(stale)
                scratch.mkdir()
                manifest = Manifest(folder, scratch, overwrite)
                try:
                    yield manifest
                finally:
                    with contextlib.suppress(OSError):
                        manifest.save_digests()
            finally:
                tidy()
    finally:
        remove_empty()


def _tidy(scratch: Path, is_new: bool) -> None:
    """Remove a run's scratch folder, and the files of a new state folder in which no step is recorded."""
    remove_tree(scratch)
    state = scratch.parent
    if is_new and not any(state.glob("*/*.record")):
        # The lock goes while it is held, so that no other batch can be holding it. On Windows, filelock removes it.
        for name in ("digests.json", "lock"):
            with contextlib.suppress(OSError):
                (state / name).unlink()


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold the lock of an output folder. The system frees it if this process is killed."""
    import filelock

    lock = filelock.FileLock(folder / FOLDER / "lock")
    try:
        (folder / FOLDER).mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OutputError(f"{folder}: another batch is writing there; wait for it, or choose another") from None
    except NotImplementedError:
        pass  # some network file systems have no locks
    except OSError as cause:
        raise OutputError(f"{folder}: cannot be written ({cause.strerror}); choose another output folder") from None
    try:
        yield
    finally:
        lock.release()


def _record_of(output: Path) -> Path:
    is_cached = output.parent.parent.name == FOLDER
    folder = output.parent if is_cached else output.parent / FOLDER / "records"
    return folder / f"{output.name}.record"


def _stamp(path: PathLike) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _load(path: Path) -> dict[str, Any]:
    """Return a record, or nothing if it is damaged or of another version, so that it vouches for no file."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return values if isinstance(values, dict) and values.get("version") == FORMAT_VERSION else {}
