"""Where steps run: in worker processes on this machine, or on a Dask cluster."""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

from ai_quant.app.batch.process import Worker
from ai_quant.base.parallel import core_count, machine_memory
from ai_quant.errors import AiQuantError, one_line

Reply = dict[str, Any]

CONNECT_SECONDS = 20
_KEPT_BYTES = 256 << 20  # an idle worker that holds more makes way for a new one


class ClusterError(AiQuantError, RuntimeError):
    """Dask is missing, or its cluster cannot be reached."""


class Pool(Protocol):
    """Workers that take up to `slots` requests at once."""

    slots: int

    def submit(self, request: Mapping[str, Any]) -> Future[Reply]: ...

    def reply(self, future: Future[Reply]) -> Reply: ...

    def memory(self, future: Future[Reply]) -> int:
        """Return the bytes that the step holds now, or 0 where that is not known."""

    def evict(self, future: Future[Reply]) -> None:
        """Stop the step, whose reply then says "evicted"."""

    def watch_workers(self) -> None:
        """Say so, or raise, if there is no worker to do the steps."""


class LocalPool:
    """Worker processes on this machine. A thread waits for each."""

    def __init__(self, workers: int, threads: ThreadPoolExecutor) -> None:
        self.slots = workers
        self._threads = threads
        self._workers = [Worker(max(core_count() // workers, 1)) for _ in range(workers)]
        self._busy: dict[Future[Reply], Worker] = {}

    def submit(self, request: Mapping[str, Any]) -> Future[Reply]:
        worker = next(worker for worker in self._workers if worker not in self._busy.values())
        future = self._threads.submit(worker.perform, request)
        self._busy[future] = worker
        return future

    def reply(self, future: Future[Reply]) -> Reply:
        worker = self._busy.pop(future)
        if worker.memory() > _KEPT_BYTES:
            worker.close()
        return future.result()

    def memory(self, future: Future[Reply]) -> int:
        return self._busy[future].memory()

    def evict(self, future: Future[Reply]) -> None:
        self._busy[future].kill({"evicted": True})

    def watch_workers(self) -> None:
        pass  # each step starts a process if it finds none

    def close(self) -> None:
        for future, worker in self._busy.items():
            while not future.done():  # its thread may not have started the process yet
                worker.kill()
                wait([future], 0.05)
        for worker in self._workers:
            worker.close()


@contextlib.contextmanager
def local_pool(workers: int) -> Iterator[LocalPool]:
    with ThreadPoolExecutor(workers) as threads, contextlib.closing(LocalPool(workers, threads)) as pool:
        yield pool


class DaskPool:
    """A cluster, on which Dask places the steps, and runs one again if its worker is lost."""

    slots = sys.maxsize

    def __init__(self, client: Any, timeout: float | None) -> None:
        self._client = client
        self._timeout = timeout  # a worker times its own step, so without one this pool must
        self._empty_since: float | None = None
        self._executor = client.get_executor(pure=False)

    def submit(self, request: Mapping[str, Any]) -> Future[Reply]:
        try:
            # As text, since Dask would search a mapping for tasks of its own.
            return self._executor.submit(perform_on_dask, json.dumps(request))
        except Exception as cause:
            raise _lost(cause) from None

    def reply(self, future: Future[Reply]) -> Reply:
        from distributed import KilledWorker

        if future.cancelled():
            raise _lost("its scheduler has gone")
        try:
            return future.result()
        except KilledWorker:
            return {"error": "each Dask worker that ran it died; check their logs and their memory"}
        except Exception as cause:
            if self._client.status != "running":
                raise _lost(cause) from None
            return {"error": f"Dask could not run it ({one_line(cause)}); install ai_quant on each worker"}

    def memory(self, future: Future[Reply]) -> int:
        return 0

    def evict(self, future: Future[Reply]) -> None:
        raise AssertionError("no step holds memory that is known")

    def watch_workers(self) -> None:
        try:
            has_workers = bool(self._client.nthreads())
        except Exception as cause:
            raise _lost(cause) from None
        if has_workers:
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = time.monotonic()
            limit = f" for up to {self._timeout:g} s" if self._timeout else ""
            print(f"the Dask cluster has no worker, so the batch waits for one{limit}", file=sys.stderr)
        elif self._timeout and time.monotonic() - self._empty_since > self._timeout:
            fix = "start one, and run the batch again to resume it"
            raise ClusterError(f"the Dask cluster has had no worker for {self._timeout:g} s (--timeout); {fix}")

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._executor.shutdown(wait=False)


@contextlib.contextmanager
def dask_pool(scheduler: Any, timeout: float | None) -> Iterator[DaskPool]:
    """Open a pool on `scheduler`: an address, or a client that stays open. A client listens on no port."""
    try:
        from distributed import Client
    except ImportError:
        raise ClusterError('--scheduler needs Dask; run pip install "ai-quant[dask]"') from None
    with contextlib.ExitStack() as stack:
        client = scheduler
        if not isinstance(client, Client):
            try:
                connect: Any = Client
                client = stack.enter_context(connect(scheduler, timeout=CONNECT_SECONDS, set_as_default=False))
            except (OSError, ValueError, TypeError, RuntimeError) as cause:
                fix = "check the address, such as tcp://127.0.0.1:8786"
                raise ClusterError(f"{scheduler}: no Dask scheduler answers ({one_line(cause, 100)}); {fix}") from None
        yield stack.enter_context(contextlib.closing(DaskPool(client, timeout)))


_ON_DASK = threading.local()


def perform_on_dask(request: str) -> Reply:
    """Do one step on a Dask worker. Each of its threads keeps a process, so that a crash costs the cluster nothing."""
    if not hasattr(_ON_DASK, "worker"):
        _ON_DASK.worker = Worker(threads=1)
    reply = _ON_DASK.worker.perform(json.loads(request))
    if _ON_DASK.worker.memory() > _KEPT_BYTES:
        _ON_DASK.worker.close()
    return reply


def _lost(cause: object) -> ClusterError:
    return ClusterError(f"the Dask cluster was lost ({one_line(cause, 100)}); run the batch again to resume it")


def default_budget() -> int:
    """Return three quarters of the machine's memory, or of its container's."""
    return machine_memory() * 3 // 4
