"""A model that is loaded in a child process, and is called one sample at a time."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ai_quant.base.children import private_bytes
from ai_quant.errors import InterpreterError
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.runtime.limits import run_seconds
from ai_quant.litert.runtime.ports import SignatureSpec
from ai_quant.litert.runtime.session import Session
from ai_quant.litert.runtime.worker import Worker, worker

# More or longer turns give a steadier latency, and make `compare` slower.
_TIMING_TURNS = 3
_TURN_SECONDS = 0.015
_TURN_RUNS = 100
# Waiting for a core is no part of a model's time, but only Linux counts a thread's own time finely.
_clock = time.thread_time if sys.platform == "linux" else time.perf_counter


@dataclass(frozen=True)
class RunRequest:
    """A model, and how to run it."""

    model: Path | bytes
    signatures: Sequence[SignatureSpec]
    xnnpack: bool = True
    load_only: bool = False  # prepare the kernels at the model's own shapes, and run nothing
    sample_limit: int | None = None
    has_loop: bool = False  # so that a long run may be an endless one
    name: str = "the model"  # in messages
    is_large: bool = False  # so that a recording takes the samples through it a segment at a time

    @property
    def model_bytes(self) -> int:
        return self.model.stat().st_size if isinstance(self.model, Path) else len(self.model)


def cannot_run(name: str, cause: InterpreterError) -> InterpreterError:
    return cause.reworded(f"{name}: LiteRT cannot run it ({cause.reason}); check it and the data")


class ModelProcess:
    """The parent's end of a model's process. Make one with `running`."""

    def __init__(self, request: RunRequest, child: Worker) -> None:
        self.request = request
        self._child = child

    def submit(self, number: int, sample: Sample) -> Callable[[], Feed]:
        """Start the run of a stream's next sample. Return a function that waits for its numeric outputs."""
        return self.start("run", *sample)

    def start(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Start a method of `ModelHost`, and return a function that waits for its result."""
        self._child.start(method, *arguments)
        return self._result

    def kill(self) -> None:
        self._child.kill()

    def _result(self) -> Any:
        try:
            return self._child.result()
        except InterpreterError as cause:
            raise cannot_run(self.request.name, cause) from None


@contextlib.contextmanager
def running(request: RunRequest, extra_bytes: int = 0) -> Iterator[ModelProcess]:
    """Hold a process for the model within a block. A loop's time grows with the model's size and `extra_bytes`."""
    seconds = run_seconds(request.has_loop, request.model_bytes + extra_bytes)
    with worker(ModelHost, seconds, request) as child:
        yield ModelProcess(request, child)


def best_seconds(models: Sequence[ModelProcess]) -> list[float]:
    """Return each model's best time for one call on one thread, added up over the signatures that it has run."""
    # The models take turns, so that a busy spell of the machine hits all.
    turns = [[model.start("seconds")() for model in models] for _ in range(_TIMING_TURNS)]
    return [min(times) for times in zip(*turns, strict=True)]


class ModelHost:
    """The child's end of a model's process. The model is loaded by the first call, which reports a failure."""

    def __init__(self, request: RunRequest) -> None:
        self._request = request
        self._last_feeds: dict[str, Feed] = {}

    @cached_property
    def _session(self) -> Session:
        return Session(self._request.model, self._request.signatures, self._request.xnnpack)

    def allocate(self) -> None:
        self._session.allocate()

    def run(self, key: str, feed: Feed) -> Feed:
        self._last_feeds[key] = feed
        outputs = self._session.run(key, feed)
        return {name: value for name, value in outputs.items() if value.dtype.kind in "biufc"}

    def run_changed(self, key: str, changed: Feed, wanted: Sequence[str] | None) -> Feed:
        """Run with the inputs of the last such call, but for those that have changed. State is carried."""
        spec = self._session.entry_points[key]
        last = {name: value for name, value in self._last_feeds.get(key, {}).items() if name not in spec.state}
        outputs = self.run(key, last | {name: spec.inputs[name].to_stored(value) for name, value in changed.items()})
        return {name: outputs[name] for name in wanted or outputs}

    def private_bytes(self, samples: Sequence[Sample]) -> int:
        """Load the model, run the samples, and return the private RAM that this has taken."""
        before = private_bytes()
        for key, feed in samples:
            self.run(key, feed)
        return private_bytes() - before

    def undelegated_ops(self) -> list[int]:
        return self._session.undelegated_ops()

    def seconds(self) -> float:
        return sum(self._best_time(key, feed) for key, feed in self._last_feeds.items())

    def _best_time(self, key: str, feed: Feed) -> float:
        stored = self._session.to_stored(key, feed)
        times: list[float] = []
        while sum(times) < _TURN_SECONDS and len(times) < _TURN_RUNS:
            start = _clock()
            self._session.run_stored(key, stored)
            times.append(_clock() - start)
        return min(times)
