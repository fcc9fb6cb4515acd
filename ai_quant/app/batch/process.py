"""A worker process, from outside. Its crash is one step's error, and the next step starts another."""

import contextlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import psutil

from ai_quant.base.children import kill_tree, memory_of_tree
from ai_quant.base.cleanup import Cleanup
from ai_quant.base.parallel import THREADS_VARIABLE
from ai_quant.base.scratch import scratch_file
from ai_quant.base.spawn import spawn
from ai_quant.errors import one_line

_LAST_WORDS_BYTES = 2000


class Worker:
    """A process that runs `batch.worker`, started when it is first needed."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._verdict: dict[str, Any] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._process is None:
                limits = dict.fromkeys((THREADS_VARIABLE, "OPENBLAS_NUM_THREADS"), str(self._threads))
                self._log = scratch_file()
                process = spawn(
                    "ai_quant.app.batch.worker",
                    (),
                    {**limits, **os.environ},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    start_new_session=True,  # out of the reach of Ctrl-C, which the batch answers
                )
                self._tree = psutil.Process(process.pid)
                self._cleanup = Cleanup(partial(kill_tree, self._tree))
                self._process = process
                self._verdict = None
            return self._process

    def perform(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Send one step, and return its reply. A death or a timeout is a reply with an error."""
        if self._process and self._process.poll() is not None:  # it died while idle, by no fault of this step
            self.close()
        process = self.start()
        assert process.stdin and process.stdout
        timer = None
        seconds = request["timeout"]
        if seconds:
            late = {"error": f"it did not finish within {seconds:g} s; raise --timeout (timeout=)"}
            timer = threading.Timer(seconds, self.kill, [late])
            timer.start()
        try:
            with contextlib.suppress(OSError):
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
            line = process.stdout.readline()
        finally:
            if timer:
                timer.cancel()
        if line.endswith(b"\n"):
            return json.loads(line)
        status = process.wait()
        reply = self._verdict or {"error": self._death(status), "died": True}
        self.close()
        return reply

    def kill(self, verdict: dict[str, Any] | None = None) -> None:
        """End it and its children, from any thread. `verdict` becomes the reply to the running step."""
        with self._lock:
            if self._process and self._process.returncode is None:
                self._verdict = verdict
                kill_tree(self._tree)

    def close(self) -> None:
        self.kill()
        with self._lock:
            if process := self._process:
                self._process = None
                self._cleanup.cancel()
                # Leaving the block closes the log and the pipes, and waits for the process.
                with contextlib.suppress(OSError), self._log, process:
                    pass

    def memory(self) -> int:
        """Return the bytes that it and its children hold and the system cannot drop, or 0 if unknown."""
        return memory_of_tree(self._tree) if self._process else 0

    def _death(self, status: int) -> str:
        if status < 0:
            return f"its worker process died ({signal.strsignal(-status)}); check the model, and the free memory"
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES, 0))
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"its worker process ended with status {status} ({one_line(last_words)}); check the installation"
