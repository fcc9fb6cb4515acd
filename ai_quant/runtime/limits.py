"""How long a child process may run a model, and what its exit status says of its end."""

import contextlib
import math
import os
import signal

from ai_quant.base.children import OUT_OF_TIME

SECONDS_VARIABLE = "AI_QUANT_RUN_SECONDS"
# A longer limit delays the report of an endless loop. A shorter one ends sound runs on a slow machine.
_RUN_SECONDS = 1800.0
_LOOP_SECONDS = 20.0
_LOOP_SECONDS_PER_MB = 5.0
_WINDOWS_FAULTS = 0xC0000000  # and above: the exit statuses of processes that crashed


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


def cause_of_death(status: int) -> str:
    """Say why a child gave no result, from its exit status, which is negative for a signal."""
    if status == OUT_OF_TIME or (status < 0 and -status == signal.SIGPROF):
        return f"a run did not finish within its time limit, which {SECONDS_VARIABLE} sets"
    if status >= _WINDOWS_FAULTS:
        return f"the interpreter crashed (code {status:#x})"
    if status >= 0:
        return f"the interpreter's process ended with status {status}"
    if -status == signal.SIGKILL:
        return "the interpreter's process was killed, perhaps for lack of memory"
    return f"the interpreter crashed ({signal.strsignal(-status)})"
