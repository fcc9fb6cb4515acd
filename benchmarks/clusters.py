"""A real Dask cluster on loopback, and batches that are killed midway."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.outside import PROJECT

_WAIT_SECONDS = 120
# Dask's commands always start an HTTP server, which these addresses and routes keep local and empty.
_LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
_NO_ROUTES = {f"DASK_DISTRIBUTED__{node}__HTTP__ROUTES": "[]" for node in ("SCHEDULER", "WORKER")}


@dataclass(frozen=True)
class Cluster:
    address: str
    scheduler: subprocess.Popen[bytes]
    workers: Sequence[subprocess.Popen[bytes]]

    def listening_hosts(self) -> set[str]:
        import psutil

        sockets = (s for node in (self.scheduler, *self.workers) for s in psutil.Process(node.pid).net_connections())
        return {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}


@contextlib.contextmanager
def cluster(workers: int, search_path: Sequence[Path] = ()) -> Iterator[Cluster]:
    """Workers of one thread each. None is restarted when it dies."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        paths = {"PYTHONPATH": os.pathsep.join(map(str, (*search_path, PROJECT))), "TMPDIR": str(folder)}

        def start(node: str, *words: str | Path) -> subprocess.Popen[bytes]:
            log = stack.enter_context(tempfile.TemporaryFile())
            command = [sys.executable, "-m", f"distributed.cli.dask_{node}", *_LOCAL, *words]
            process = subprocess.Popen(command, env=os.environ | paths | _NO_ROUTES, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", "0", "--scheduler-file", file := folder / "scheduler.json")
        options = ("--nthreads", "1", "--no-nanny", "--scheduler-file", file)
        started = [start("worker", *options) for _ in range(workers)]
        from distributed import Client

        with Client(scheduler_file=str(file), timeout=_WAIT_SECONDS, set_as_default=False) as client:  # type: ignore[no-untyped-call]
            client.wait_for_workers(workers, timeout=_WAIT_SECONDS)
        yield Cluster(json.loads(file.read_text())["address"], scheduler, started)


def kill_after(
    command: Sequence[str | Path], folder: Path, count: int, victim: subprocess.Popen[bytes] | None = None
) -> None:
    """Run a batch until `count` models are in `folder`. Then kill it, or kill `victim` and let it finish."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as batch:
        while len(list(folder.glob("*.tflite"))) < count and batch.poll() is None:
            time.sleep(0.005)
        if batch.poll() is not None:
            raise RuntimeError(f"the batch ended with status {batch.returncode} before the kill")
        (victim or batch).kill()
    if victim and batch.returncode:
        raise RuntimeError(f"the batch ended with status {batch.returncode}")


def outputs_of(folder: Path) -> dict[str, str]:
    """The digest of each file that a batch left in a folder."""
    files = sorted(file for file in folder.iterdir() if file.is_file())
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
