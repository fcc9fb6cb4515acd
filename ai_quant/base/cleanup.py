"""What must not outlive this process: its temporary files and its child processes.

Each is registered before it exists, and is released by the code that made it. What is still registered when the
process exits or is interrupted is released then, wherever the interruption came.
"""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator

_pending: dict["Cleanup", None] = {}  # in the order of registration
_open_blocks: list[None] = []  # a list, as threads may append to one without a lock
_deferred: list[Callable[[], object]] = []


class Cleanup:
    """An action that is due when this is called, or else when the process ends. It must be safe to repeat."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action
        self._owner = os.getpid()  # a fork inherits the registration, but not the duty
        _pending[self] = None

    def __call__(self) -> None:
        if self in _pending and self._owner == os.getpid():
            self._action()
            self.cancel()

    def cancel(self) -> None:
        _pending.pop(self, None)


def release_all() -> None:
    """Do every pending action, the newest first, so that a child ends before its folder goes."""
    for cleanup in reversed(list(_pending)):
        with contextlib.suppress(OSError):
            cleanup()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off `when_interruptible` within a short block, in which a library makes a file that we cannot register."""
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()
        if _deferred:
            when_interruptible(_deferred.pop())


def when_interruptible(action: Callable[[], object]) -> None:
    """Call `action` now, or else at the end of the open `uninterrupted` blocks."""
    if _open_blocks:
        _deferred.append(action)
    else:
        action()


atexit.register(release_all)
