"""The process of the command: its signals and its standard streams."""

import contextlib
import errno
import os
import signal
import sys
from typing import NoReturn, TextIO

from ai_quant.base import cleanup

INTERRUPTED = 130  # as a shell reports Ctrl-C
_READER_HAS_GONE = (errno.EPIPE, errno.EINVAL)  # the second is Windows' word for it


class Interruption:
    """Ends the program at once on Ctrl-C, a kill or a closed terminal, after releasing its files and children.

    It raises no KeyboardInterrupt, which may land where Python cannot unwind it: a finalizer prints and drops it, and
    an import turns it into another error. And once one has left an `exec`, as each dataclass and named tuple has,
    `python -m` ends by SIGINT whatever status was asked for.
    """

    def __init__(self, as_json: bool) -> None:
        self.prints_json = as_json
        self._owner = os.getpid()
        self._stderr = os.dup(2)  # the descriptor itself leads nowhere while LiteRT's log is hidden
        self._signals = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
        for number in self._signals:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: cleanup.when_interruptible(self._end))

    def _end(self) -> NoReturn:
        try:
            for number in self._signals:
                signal.signal(number, signal.SIG_IGN)
        except ValueError:  # it was put off to another thread, and a second signal only repeats the work
            pass
        try:
            if os.getpid() == self._owner:
                cleanup.release_all()
                new_line = b"\n" if os.isatty(self._stderr) else b""  # after "^C" or a progress bar
                os.write(self._stderr, new_line + b"error: interrupted\n")
                if self.prints_json:
                    os.write(1, b'{"error": "interrupted", "warnings": []}\n')
        finally:
            os._exit(INTERRUPTED)


def open_streams() -> None:
    """Point each closed standard stream at nothing, so that no file that is opened later takes its place."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _discard(number)
            setattr(sys, name, open(number, "w" if number else "r", encoding="utf-8", closefd=False))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def write(stream: TextIO, text: str) -> None:
    """Write and flush. A reader that has seen enough, such as `head`, is no error, and changes no exit status."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as cause:
        _discard(stream.fileno())  # or Python would try again at its exit, and complain
        if cause.errno not in _READER_HAS_GONE:
            raise


def complain(line: str) -> None:
    """Write a line to standard error, if that can be done."""
    with contextlib.suppress(OSError):
        write(sys.stderr, line + "\n")


def _discard(descriptor: int) -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    if nowhere != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
    os.set_inheritable(descriptor, True)
