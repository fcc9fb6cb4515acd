"""Two models in a child process each, called in step on one stream of samples."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ai_quant.errors import InterpreterError
from ai_quant.model.calls import Feed
from ai_quant.runtime.ports import SignatureSpec
from ai_quant.runtime.session import Session
from ai_quant.runtime.worker import Worker, worker

# The models take turns, so that a busy spell of the machine hits both.
_TIMING_TURNS, _TURN_SECONDS, _TURN_RUNS = 3, 0.05, 100


@dataclasses.dataclass(frozen=True)
class Runnable:
    name: str  # in messages
    path: Path
    entries: Sequence[SignatureSpec]


class Pair:
    def __init__(self, models: Sequence[Runnable], workers: Sequence[Worker]) -> None:
        self._sides = list(zip(models, workers, strict=True))

    def load(self, xnnpack: bool) -> None:
        for model, side in self._sides:
            side.start("load", model.path, list(model.entries), xnnpack)
        for model, side in self._sides:
            _result(model, side)

    def run(self, key: str, feed: Feed) -> list[Feed]:
        """The real values of each model's outputs."""
        for _, side in self._sides:
            side.start("run", key, feed)
        return [_result(model, side) for model, side in self._sides]

    def seconds(self) -> list[float]:
        """Per model, the best time of one call on one thread, added up over the signatures that ran."""
        best = []
        for model, side in self._sides * _TIMING_TURNS:
            side.start("seconds")
            best.append(_result(model, side))
        return [min(best[0::2]), min(best[1::2])]


@contextlib.contextmanager
def running(first: Runnable, second: Runnable, xnnpack: bool, seconds: float) -> Iterator[Pair]:
    """`seconds` is the CPU time after which one call counts as endless."""
    with worker(_Host, seconds) as one, worker(_Host, seconds) as other:
        pair = Pair((first, second), (one, other))
        pair.load(xnnpack)
        yield pair


def _result(model: Runnable, side: Worker) -> Any:
    try:
        return side.result()
    except InterpreterError as cause:
        raise InterpreterError(f"{model.name}: LiteRT cannot run it ({cause}); check it and the data") from None


class _Host:
    """The child's side."""

    def load(self, path: Path, entries: list[SignatureSpec], xnnpack: bool) -> None:
        self._session = Session(path, entries, xnnpack)
        self._last_feeds: dict[str, Feed] = {}

    def run(self, key: str, feed: Feed) -> Feed:
        self._last_feeds[key] = feed
        return {name: value for name, value in self._session.run(key, feed).items() if value.dtype.kind in "biufc"}

    def seconds(self) -> float:
        return sum(self._best_time(key, self._session.to_stored(key, feed)) for key, feed in self._last_feeds.items())

    def _best_time(self, key: str, stored: Feed) -> float:
        times: list[float] = []
        while sum(times) < _TURN_SECONDS and len(times) < _TURN_RUNS:
            start = time.perf_counter()
            self._session.run_stored(key, stored)
            times.append(time.perf_counter() - start)
        return min(times)
