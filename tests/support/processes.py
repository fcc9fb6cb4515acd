"""Start the command as a process of its own, and watch the processes that it starts."""

import os
import sys
import time

import psutil

from tests.support.outside import PROJECT

COMMAND = [sys.executable, "-m", "ai_quant"]
_PATIENCE_SECONDS = 60


def environment(**more):
    return {**os.environ, "PYTHONPATH": str(PROJECT), **{name: str(value) for name, value in more.items()}}


def wait_for(find):
    """Return the first true result of `find`."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def started_since(others, at_least):
    """The descendants of this process that are not among `others`, once there are that many."""
    family = set(psutil.Process().children(recursive=True)) - others
    return family if len(family) >= at_least else set()
