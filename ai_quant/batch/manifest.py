"""What a batch remembers in its output folder: each finished step, and the digests of the files that it has read.

Workers write only into the scratch folder of one run. This process alone moves files into place, so a worker
that outlives its run harms nothing.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ai_quant.base.files import PathLike, files_under
from ai_quant.errors import OutputError

FOLDER, FORMAT_VERSION = ".ai_quant", 1
_SETTLED_NANOSECONDS = 10**8  # a file that is younger could change again without a new time


def is_recorded(output: Path) -> bool:
    """Whether a batch wrote the file, so that another may replace it."""
    return os.path.exists(_record_of(output))


def key_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_digest(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Manifest:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch = folder, scratch
        self.cache = folder / FOLDER / "cache"  # converted models and statistics
        self._known: dict[str, Any] = _load(folder / FOLDER / "digests.json").get("files", {})
        self._seen: dict[str, Any] = {}
        self._digests: dict[str, str] = {}

    def digest(self, path: PathLike) -> str:
        """Of the content of a file or a tree. What cannot be read is left for its job to report."""
        name = os.path.abspath(path)
        if name not in self._digests:
            if os.path.isdir(name):
                files = (file for file in files_under(name) if not is_recorded(file))
                self._digests[name] = key_of({str(f.relative_to(name)): self._file_digest(str(f)) for f in files})
            else:
                self._digests[name] = self._file_digest(name)
        return self._digests[name]

    def _file_digest(self, name: str) -> str:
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
        """The summary of the step that made the file, if it had this key and the file is as it left it."""
        record = _load(_record_of(output))
        is_current = record.get("key") == key and record.get("digest") == self.digest(output)
        return record["summary"] if is_current and isinstance(record.get("summary"), dict) else None

    def commit(self, made: Path, output: Path, key: str, digest: str, summary: dict[str, Any]) -> None:
        """The record goes first. A kill between the two leaves a file that does not match it, which is made again."""
        self._write(_record_of(output), {"key": key, "digest": digest, "summary": summary})
        try:
            output.parent.mkdir(exist_ok=True)
            made.replace(output)
        except OSError as cause:
            raise OutputError(f"{output}: cannot be written ({cause.strerror}); choose another place") from None
        self._seen[os.path.abspath(output)] = [_stamp(output), digest]

    def write_text(self, output: Path, content: str) -> None:
        made = self.scratch / output.name
        made.write_text(content, encoding="utf-8", errors="backslashreplace", newline="")
        self.commit(made, output, "", file_digest(made), {})

    def save_digests(self) -> None:
        if not self._seen.items() <= self._known.items():
            self._known = {name: entry for name, entry in (self._known | self._seen).items() if os.path.exists(name)}
            self._write(self.folder / FOLDER / "digests.json", {"files": self._known})

    def _write(self, path: Path, values: dict[str, Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.scratch / "record").write_text(json.dumps({"version": FORMAT_VERSION, **values}), encoding="utf-8")
        (self.scratch / "record").replace(path)


@contextlib.contextmanager
def open_manifest(folder: Path) -> Iterator[Manifest]:
    """Hold the folder against other batches, and clear away what killed runs left in it."""
    state = folder / FOLDER
    try:
        state.mkdir(parents=True, exist_ok=True)
        lock = (state / "lock").open("w")
    except OSError as cause:
        raise OutputError(f"{folder}: cannot be written ({cause.strerror}); choose another output folder") from None
    with lock:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OutputError(f"{folder}: another batch is writing there; wait for it, or choose another") from None
            except OSError:
                pass  # some network file systems have no locks
        for stale in state.glob("run-*"):
            shutil.rmtree(stale, ignore_errors=True)
        (scratch := state.absolute() / f"run-{os.urandom(4).hex()}").mkdir()
        manifest = Manifest(folder, scratch)
        try:
            yield manifest
        finally:
            with contextlib.suppress(OSError):
                manifest.save_digests()
            shutil.rmtree(scratch, ignore_errors=True)


def _record_of(output: Path) -> Path:
    is_cached = output.parent.parent.name == FOLDER
    return (output.parent if is_cached else output.parent / FOLDER / "records") / f"{output.name}.record"


def _stamp(path: PathLike) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _load(path: Path) -> dict[str, Any]:
    """A record that is damaged, or of another version, only costs the work again."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return values if isinstance(values, dict) and values.get("version") == FORMAT_VERSION else {}
