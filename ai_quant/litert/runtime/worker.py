"""Child processes for work that calls the interpreter, so that a native crash or an endless run becomes an error.

A child is a fork where that is possible, and otherwise a spawned Python. Either way it has one pipe for requests and
one for answers, which carry what `wire.send` takes. `worker` hosts an object in the child, and `in_child` a function.
"""

import builtins
import contextlib
import gc
import importlib
import os
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

from ai_quant import errors
from ai_quant.base.children import Watchdog, can_fork, end_with_thread, reuse_freed_memory
from ai_quant.base.cleanup import Cleanup
from ai_quant.base.scratch import scratch_folder
from ai_quant.base.spawn import spawn
from ai_quant.litert.runtime import wire
from ai_quant.litert.runtime.limits import death, limit_time, out_of_memory
from ai_quant.litert.runtime.session import quiet

Item = TypeVar("Item")
Result = TypeVar("Result")
Stream = IO[bytes]

_PIPE_BYTES = 1 << 20  # the most that Linux grants by default
_is_child = False  # of `in_child`


class _Process(Protocol):
    def wait(self) -> int: ...

    def kill(self) -> None: ...


class Worker:
    """The parent's end of a child process. Between `start` and `result` the caller is free, so workers run at once."""

    def __init__(self, process: _Process, requests: Stream, answers: Stream) -> None:
        self._process = process
        self._requests = requests
        self._answers = answers
        self._cleanup = Cleanup(process.kill)

    def call(self, method: str, *arguments: Any) -> Any:
        self.start(method, *arguments)
        return self.result()

    def start(self, method: str, *arguments: Any) -> None:
        self.send([method, arguments])

    def send(self, message: Any) -> bool:
        """Send a message, and return whether the child still reads. If it does not, `result` tells why."""
        try:
            wire.send(self._requests, message)
        except OSError:  # a broken pipe, which Windows reports as an invalid argument
            return False
        return True

    def result(self) -> Any:
        """Wait for the child's next answer. Its warnings and its error are raised here, and so is its `death`."""
        try:
            value, error, messages = wire.receive(self._answers)
        except EOFError:
            raise death(self._process.wait()) from None
        for message in messages:
            warnings.warn(message, errors.QuantizationWarning, stacklevel=3)
        if error:
            name, *arguments = error
            kind = getattr(errors, name, None) or getattr(builtins, name)
            raise kind(*arguments)
        return value

    def kill(self) -> None:
        """End the child without waiting for it."""
        self._process.kill()

    def close(self) -> None:
        self._cleanup()
        self._process.wait()
        for stream in (self._requests, self._answers):
            with contextlib.suppress(OSError):  # from flushing a request that the child never read
                stream.close()


def worker(host: type, seconds: float, *arguments: Any) -> "contextlib.closing[Worker]":
    """Start a child that holds `host(*arguments)`, for a `with` block. Each call of a method gets `seconds` of CPU."""
    # A fork has its imports done. But in it, a lock that another thread held would never open.
    if can_fork() and threading.active_count() == 1:
        return contextlib.closing(_fork(partial(_serve_calls, host, partial(limit_time, seconds), arguments)))
    return spawned_worker(host.__module__, host.__name__, seconds, *arguments)


def spawned_worker(module: str, name: str, seconds: float, *arguments: Any) -> "contextlib.closing[Worker]":
    """Start a fresh Python that holds an object of that class, which this process then need not import."""
    child = _spawn(module, name, seconds)
    child.send(arguments)
    return contextlib.closing(child)


def works_in_place() -> bool:
    """Tell whether `in_child` uses this process: it is such a child already, or there are no forks."""
    return _is_child or not can_fork()


def in_child(work: Callable[[Iterator[Item]], Result], items: Iterable[Item] = (), seconds: float = 0.0) -> Result:
    """Return `work(items)`, computed in a fork, unless it `works_in_place`.

    The child sees all that this process holds, but only its result, warnings and error come back. The items
    are drawn here, since a user's loader may need its threads, and each may take `seconds` of CPU time.
    """
    if works_in_place():
        return work(_each_within(items, seconds) if _is_child else iter(items))

    def serve(requests: Stream, answers: Stream) -> None:
        global _is_child
        _is_child = True
        reuse_freed_memory()
        tempfile.tempdir = str(folder)  # so that a crash leaves no files
        answer = _answer(partial(work, _each_within(_received_items(requests), seconds)))
        requests.close()  # or a parent with items left would wait to send them
        wire.send(answers, answer)

    with scratch_folder() as folder, contextlib.closing(_fork(serve)) as child:
        if all(child.send([item]) for item in items):
            child.send([])  # the end is marked, as a loader's own forks may keep the pipe open
        return child.result()


def _spawn(module: str, name: str, seconds: float) -> Worker:
    from subprocess import DEVNULL, PIPE

    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # it does little algebra, and starts faster so
    arguments = module, name, str(seconds)
    process = spawn(__name__, arguments, environment, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
    assert process.stdin and process.stdout
    return Worker(process, process.stdin, process.stdout)


def _fork(serve: Callable[[Stream, Stream], None]) -> Worker:
    child_requests, requests = _pipe()
    answers, child_answers = _pipe()

    def run_child() -> None:
        requests.close()  # or it would wait for ever if the parent were killed
        answers.close()
        serve(child_requests, child_answers)

    with child_requests, child_answers:
        return Worker(_Fork(run_child), requests, answers)


def _pipe() -> tuple[Stream, Stream]:
    import fcntl

    reader, writer = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return os.fdopen(reader, "rb"), os.fdopen(writer, "wb")


class _Fork:
    """A child that calls `work` and exits. It has the `kill` and `wait` of a `Popen`."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._status: int | None = None
        parent = os.getpid()
        # `quiet` leaves the child a silent standard error.
        with quiet(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of NumPy's idle threads
            warnings.filterwarnings("ignore", ".*JAX is multithreaded")  # litert-torch imports it, and no child does
            self._pid = os.fork()
            if self._pid == 0:
                status = 1
                try:
                    end_with_thread(parent)
                    _become_child()
                    work()
                    status = 0
                finally:
                    os._exit(status)

    def wait(self) -> int:
        if self._status is None:
            try:
                self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            except ChildProcessError:  # the host program ignores SIGCHLD, so the status is lost
                self._status = 0
        return self._status

    def kill(self) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)


def _become_child() -> None:
    """Drop what a fork must not share with its parent: garbage, signal handlers and core dumps."""
    import faulthandler
    import resource

    gc.freeze()  # the parent's garbage may own files, and a collection would copy every page
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If a damaged shape asks for all memory, the system should end this process and no other.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _received_items(requests: Stream) -> Iterator[Any]:
    while message := wire.receive(requests):
        yield message[0]


def _each_within(items: Iterable[Item], seconds: float) -> Iterator[Item]:
    for item in items:
        limit_time(seconds)
        yield item
    limit_time(0)


def _serve_calls(
    host: type, start_clock: Callable[[], None], arguments: Sequence[Any], requests: Stream, answers: Stream
) -> None:
    os.dup2(2, 1)  # what native code prints must get into neither the answers nor the command's output
    instance = host(*arguments)
    while True:
        method, given = wire.receive(requests)
        start_clock()
        wire.send(answers, _answer(partial(_call, instance, method, given)))


def _call(instance: object, method: str, arguments: Sequence[Any]) -> Any:
    try:
        return getattr(instance, method)(*arguments)
    except (errors.ResourceError, MemoryError):
        raise
    except errors.AiQuantError as cause:
        raise errors.InterpreterError(str(cause)) from None
    except Exception as cause:  # the bindings raise all kinds on a damaged model
        raise errors.InterpreterError(f"{type(cause).__name__}: {errors.one_line(cause)}") from None


def _answer(work: Callable[[], Any]) -> tuple[Any, list[Any] | None, list[str]]:
    """Do the work, and return its value, its error, and its warnings for the user."""
    value = error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", errors.QuantizationWarning)
        try:
            value = work()
        except Exception as cause:
            error = _describe_error(cause)
    return value, error, [str(warning.message) for warning in caught if warning.category is errors.QuantizationWarning]


def _describe_error(cause: Exception) -> list[Any]:
    """Return the name of the class that the parent is to raise, followed by its arguments."""
    if isinstance(cause, MemoryError):
        cause = out_of_memory()
    if isinstance(cause, errors.AiQuantError):
        public_name = next(kind.__name__ for kind in type(cause).__mro__ if hasattr(errors, kind.__name__))
        reasons = [cause.reason] if isinstance(cause, errors.InterpreterError) else []
        return [public_name, str(cause), *reasons]
    if isinstance(cause, OSError):
        return ["OSError", cause.errno, cause.strerror or str(cause)]
    return ["RuntimeError", f"in a child process:\n{traceback.format_exc()}"]


def _main() -> None:
    """Serve as a spawned child. The first message holds the host's arguments."""
    _, module, name, seconds = sys.argv
    start_clock = partial(Watchdog().limit_time, float(seconds))
    host = getattr(importlib.import_module(module), name)
    requests = sys.stdin.buffer
    answers = os.fdopen(os.dup(1), "wb")
    _serve_calls(host, start_clock, wire.receive(requests), requests, answers)


if __name__ == "__main__":
    _main()
