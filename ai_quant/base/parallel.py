"""Work on all cores, in threads. It pays where the work leaves Python's lock: kernels, NumPy and files."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")

THREADS_VARIABLE = "AI_QUANT_THREADS"
_MOST_THREADS = 8  # these fill the memory bus, and each more would only add its chunks to the peak


def thread_count() -> int:
    given = os.environ.get(THREADS_VARIABLE, "")
    if given.isdecimal() and int(given):
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def for_each(function: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `function` on the items, starting them in order. Of several errors, the earliest item's is raised."""
    stream, lock, stop = enumerate(items), threading.Lock(), threading.Event()
    errors: dict[int, Exception] = {}

    def serve() -> None:
        index = -1
        try:
            while not stop.is_set():
                with lock:
                    if (taken := next(stream, None)) is None:
                        return
                index, item = taken
                function(item)
        except Exception as error:
            errors[index] = error
            stop.set()

    helpers = []
    try:
        for _ in range(thread_count() - 1):
            helper = threading.Thread(target=serve)
            try:
                helper.start()
            except RuntimeError:  # a limit on threads or memory; fewer will do
                break
            helpers.append(helper)
        serve()
    finally:
        stop.set()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[min(errors)]
