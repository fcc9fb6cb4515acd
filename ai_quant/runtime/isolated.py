"""Run models in a child process, where a kernel that aborts or never returns harms nothing."""

import dataclasses
import json
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np

from ai_quant.base.frozen import frozen
from ai_quant.base.parallel import thread_count
from ai_quant.model.calls import Sample
from ai_quant.runtime import child
from ai_quant.runtime.forked import CAN_FORK, Fork, cause_of_death, run_seconds
from ai_quant.runtime.ports import SignatureSpec

_SIDE_BY_SIDE_BYTES = 32 << 20


@frozen
class RunRequest:
    model: Path
    entries: Sequence[SignatureSpec]
    xnnpack: bool = True
    load_only: bool = False
    timed: bool = False
    sample_limit: int | None = None
    has_loop: bool = False  # so that a long run may be an endless one


@frozen
class Outcome:
    trial: RunRequest
    _keys: Sequence[str]
    _results: Path
    error: str | None = None
    seconds: float = 0.0  # the best time of one call of each signature, added up
    undelegated: Sequence[int] = ()

    def outputs(self) -> Iterator[Sample]:
        """The real values of each sample's outputs, read one sample at a time."""
        entries = {entry.key: entry for entry in self.trial.entries}
        with self._results.open("rb") as file:
            for key in self._keys[: self.trial.sample_limit]:
                yield key, {name: np.load(file, allow_pickle=False) for name in entries[key].outputs}


class Child(Protocol):
    def wait(self) -> int: ...

    def kill(self) -> None: ...


class Sandbox:
    """Holds samples on disk, and runs trials on them."""

    def __init__(self, folder: Path, samples: Iterable[Sample]) -> None:
        self.folder = folder
        self._samples = []
        self._trial_count = self._largest_sample = 0
        with (folder / "samples").open("wb") as file:
            for key, feed in samples:
                self._samples.append((key, list(feed)))
                self._largest_sample = max(self._largest_sample, sum(value.nbytes for value in feed.values()))
                for value in feed.values():
                    np.save(file, value, allow_pickle=False)

    @property
    def sample_count(self) -> int:
        return len(self._samples)

    def file_of(self, model: Path | bytes) -> Path:
        if isinstance(model, Path):
            return model
        handle, name = tempfile.mkstemp(".tflite", dir=self.folder)
        with os.fdopen(handle, "wb") as file:
            file.write(model)
        return Path(name)

    def run(self, *trials: RunRequest) -> list[Outcome]:
        """Each trial has a process of its own. Small ones that are not timed run side by side."""
        first, self._trial_count = self._trial_count, self._trial_count + len(trials)
        load = max((trial.model.stat().st_size for trial in trials), default=0) + self._largest_sample
        is_light = load < _SIDE_BY_SIDE_BYTES and not any(trial.timed for trial in trials)
        width = thread_count() if is_light else 1
        children: list[Child] = []
        try:
            for number, trial in enumerate(trials, first):
                if len(children) >= width:
                    children[-width].wait()
                children.append(self._start(number, trial))
            statuses = [process.wait() for process in children]
        finally:
            for process in children:
                process.kill()
                process.wait()
        return [self._outcome(first + i, trial, statuses[i]) for i, trial in enumerate(trials)]

    def _start(self, number: int, trial: RunRequest) -> Child:
        job = {**dataclasses.asdict(trial), "samples": self._samples[: trial.sample_limit]}
        job["seconds"] = run_seconds(trial.has_loop, trial.model.stat().st_size + self._largest_sample)
        (self.folder / f"{number}.job").write_text(json.dumps(job, default=os.path.abspath), encoding="utf-8")
        # A fork has its imports done. But in it, a lock that another thread held would never open.
        if CAN_FORK and threading.active_count() == 1:
            return Fork(lambda: child.main(self.folder, number))
        import subprocess

        # The child must import this copy of the package, however the parent found it.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment["OPENBLAS_NUM_THREADS"] = "1"  # it does no algebra, and starts faster without the pool
        command = [sys.executable, "-P", "-m", child.__name__, str(self.folder), str(number)]
        nothing = subprocess.DEVNULL
        return subprocess.Popen(command, env=environment, stdin=nothing, stdout=nothing, stderr=nothing)

    def _outcome(self, number: int, trial: RunRequest, status: int) -> Outcome:
        record = self.folder / f"{number}.json"
        values = json.loads(record.read_bytes()) if record.exists() else {"error": cause_of_death(status)}
        if "errno" in values:  # such as a full disk, which is no verdict on the model
            raise OSError(values["errno"], values["error"], str(self.folder))
        return Outcome(trial, [key for key, _ in self._samples], self.folder / f"{number}.outputs", **values)


@contextmanager
def sandbox(samples: Iterable[Sample]) -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="ai_quant_") as folder:
        yield Sandbox(Path(folder), samples)
