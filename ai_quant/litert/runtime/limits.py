"""How long a child process may run a model, and what its exit status says of its end."""

import contextlib
import ctypes
import errno
import math
import os
import signal

from ai_quant.base.children import OUT_OF_TIME
from ai_quant.errors import AiQuantError, CrashError, InterpreterError, ResourceError

SECONDS_VARIABLE = "AI_QUANT_RUN_SECONDS"
# A longer limit delays the report of an endless loop. A shorter one ends sound runs on a slow machine.
_RUN_SECONDS = 1800.0
_LOOP_SECONDS = 20.0
_LOOP_SECONDS_PER_MB = 5.0
_WINDOWS_FAULTS = 0xC0000000  # and above: the exit statuses of processes that crashed
_FAULT_NAMES = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL", "SIGBUS", "SIGTRAP")  # which native code brings on itself
_FAULT_SIGNALS = {getattr(signal, name) for name in _FAULT_NAMES if hasattr(signal, name)}
_FIX = "nothing was written, so free some memory or raise its limit, and try again"


def run_seconds(has_loop: bool = False, model_bytes: int = 0) -> float:
    """Return the CPU time after which one run of a model counts as endless. Only a loop really can be."""
    with contextlib.suppress(KeyError, ValueError):
        given = float(os.environ[SECONDS_VARIABLE])
        if 0 < given < math.inf:
            return min(given, 1e9)  # or the timer would overflow
    if not has_loop:
        return _RUN_SECONDS
    return min(_LOOP_SECONDS + _LOOP_SECONDS_PER_MB * model_bytes / 1e6, _RUN_SECONDS)


def limit_time(seconds: float) -> None:
    """End this fork after that much more CPU time. Zero lifts the limit. A spawned child has a `Watchdog` instead."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def death(status: int) -> AiQuantError:
    """Return the error for a child that gave no result, from its exit status, which is negative for a signal."""
    if status == OUT_OF_TIME or (status < 0 and -status == signal.SIGPROF):
        return InterpreterError(f"a run did not finish within its time limit, which {SECONDS_VARIABLE} sets")
    if status >= _WINDOWS_FAULTS:
        return CrashError(f"the interpreter crashed (code {status:#x})")
    if status < 0 and -status in _FAULT_SIGNALS:
        return CrashError(f"the interpreter crashed ({signal.strsignal(-status)})")
    how = f"with status {status}" if status >= 0 else f"by a signal ({signal.strsignal(-status)})"
    return ResourceError(f"a child process ended {how}, perhaps for lack of memory; {_FIX}")


def out_of_memory() -> ResourceError:
    return ResourceError(f"memory ran out; {_FIX}")


def has_allocation_failed() -> bool:
    """Tell whether the C library's last error in this thread is a lack of memory.

    XNNPACK has the same words for that as for an op that it refuses.
    """
    try:
        ctypes.pythonapi.PyErr_SetFromErrno(ctypes.py_object(OSError))
    except OSError as error:
        return error.errno == errno.ENOMEM
    return False
