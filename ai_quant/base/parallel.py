"""Work on all cores, in threads. It pays where the work leaves Python's lock: kernels, NumPy and files."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS_VARIABLE = "AI_QUANT_THREADS"
_MOST_THREADS = 8  # these fill the memory bus, and each more would only add its chunks to the peak


def core_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def machine_memory() -> int:
    """Return the bytes of the machine's memory, or of its container's."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def thread_count(most: int = _MOST_THREADS) -> int:
    """Return how many threads to work in: as the environment says, or one for each core up to a limit."""
    given = os.environ.get(THREADS_VARIABLE, "")
    if given.isdecimal() and int(given):
        return int(given)
    return min(core_count(), most)


def mapped(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return the result of `function` for each item, in their order."""
    if len(items) == 1:
        return [function(items[0])]
    results: dict[int, Result] = {}
    for_each(lambda index: results.update({index: function(items[index])}), range(len(items)))
    return [results[index] for index in range(len(items))]


def for_each(function: Callable[[Item], object], items: Iterable[Item], thread_limit: int | None = None) -> None:
    """Call `function` on the items, starting them in order. Of several errors, the earliest item's is raised."""
    stream = enumerate(items)
    lock = threading.Lock()
    stop = threading.Event()
    errors: dict[int, Exception] = {}

    def serve() -> None:
        index = -1
        try:
            while not stop.is_set():
                with lock:
                    taken = next(stream, None)
                if taken is None:
                    return
                index, item = taken
                function(item)
        except Exception as error:
            errors[index] = error
            stop.set()

    threads = []
    try:
        for _ in range((thread_limit or thread_count()) - 1):
            thread = threading.Thread(target=serve)
            try:
                thread.start()
            except RuntimeError:  # a limit on threads or memory; fewer will do
                break
            threads.append(thread)
        serve()
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[min(errors)]
