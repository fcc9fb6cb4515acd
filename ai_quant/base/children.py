"""End and measure child processes, and let a child end with its parent, on every system."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

SPAWN_VARIABLE = "AI_QUANT_SPAWN"  # "1" makes Linux behave as Windows and macOS do
PARENT_VARIABLE = "AI_QUANT_PARENT"  # `spawn` sets it, since on Windows a launcher may stand between the two
OUT_OF_TIME = 124  # the exit status of a child that has used up its time, as that of the command `timeout`
_WATCH_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
_SIGKILL = 9
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # of glibc's mallopt


def can_fork() -> bool:
    """Return whether children may be forks. Windows has none, and the system libraries of macOS do not survive one."""
    return sys.platform == "linux" and os.environ.get(SPAWN_VARIABLE) != "1"


def kill_tree(process: "psutil.Process") -> None:
    """End a process and all its descendants, without waiting for them."""
    import psutil

    for member in [process, *_descendants(process)]:
        with contextlib.suppress(psutil.Error):
            member.kill()


def memory_of_tree(process: "psutil.Process") -> int:
    """Return the bytes that a process and its descendants hold, as far as may be without those of mapped files."""
    import psutil

    total = 0
    for member in [process, *_descendants(process)]:
        with contextlib.suppress(psutil.Error, OSError):
            total += _proportional_memory(member.pid) if can_fork() else _private_memory(member)
    return total


def private_bytes() -> int:
    """Return the bytes that this process holds beside mapped files, once its heap has given back its free pages."""
    import psutil

    give_back_freed_memory()
    return _private_memory(psutil.Process())


def give_back_freed_memory() -> None:
    """Have the heap return its free pages. Large arrays are mapped apart from it, and could not use them."""
    import ctypes

    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def reuse_freed_memory() -> None:
    """Have the heap keep what is freed. Fresh pages for each large array take as long as the arithmetic on them."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 256 << 20), (_M_ARENA_MAX, 1)):
            mallopt(option, value)


def end_with_thread(parent: int) -> None:
    """Have Linux kill this process when the thread that started it ends. Unlike a `Watchdog`, it allows forks."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    if os.getppid() != parent:  # it has gone already
        os._exit(1)


def parent_id() -> int:
    """Return the id of the process that spawned this one."""
    return int(os.environ[PARENT_VARIABLE])


class Watchdog:
    """A thread that ends this spawned process, with its descendants, once its parent has gone or its time is up."""

    def __init__(self) -> None:
        import psutil

        self._deadline = 0.0
        try:
            self._parent = psutil.Process(parent_id())
        except psutil.NoSuchProcess:
            os._exit(1)
        threading.Thread(target=self._watch, daemon=True).start()

    def limit_time(self, seconds: float) -> None:
        """End this process after that much more CPU time. Zero lifts the limit."""
        self._deadline = seconds and time.process_time() + seconds

    def _watch(self) -> None:
        import psutil

        status = 1
        with contextlib.suppress(psutil.NoSuchProcess):
            while self._parent.is_running() and self._parent.status() != psutil.STATUS_ZOMBIE:
                if 0 < self._deadline < time.process_time():
                    status = OUT_OF_TIME
                    break
                time.sleep(_WATCH_SECONDS)
        for child in psutil.Process().children():
            kill_tree(child)
        os._exit(status)


def _descendants(process: "psutil.Process") -> "list[psutil.Process]":
    import psutil

    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def _proportional_memory(pid: int) -> int:
    """Count each page by the share of it that the process has, since a fork shares most of them with its parent."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss_Anon:"))


def _private_memory(process: "psutil.Process") -> int:
    info = process.memory_info()
    # Windows counts private pages, and Linux the shared ones. macOS tells only the sum.
    return getattr(info, "private", info.rss - getattr(info, "shared", 0))
