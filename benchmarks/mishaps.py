"""Interrupt or kill commands at random moments, and look for what they leave behind.

    python -m benchmarks.mishaps [--runs N] [--seed N]

It fails if a run leaves a partial output, a traceback, a child process or, unless it was killed outright, a temporary
file. Signals go only to the commands that it starts. It needs Linux, whose /proc tells when a command has begun.
"""

import argparse
import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ai_quant import example
from ai_quant.base.children import SPAWN_VARIABLE
from benchmarks.outside import PROJECT

COMMANDS = (
    "quantize ../digits.tflite -r static_wi8_ai8 -d ../calibration.npz -o out.tflite --export-scales scales.json",
    "quantize ../digits.tflite -d ../calibration.npz -o out.tflite",
    "quantize ../digits.tflite -r llm_wi4 -d ../calibration.npz -o out.tflite",
    "calibrate ../digits.tflite -d ../calibration.npz -o statistics.json",
    "batch ../digits.tflite -r static_wi8_ai8 -r dynamic_wi8_afp32 -d ../calibration.npz -o . --workers 2",
    "demo",
)
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL")
_GRACE_SECONDS = 5.0  # for a child to notice that its parent has gone, on a busy machine


def survivors(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return the processes that still run after a short while, and end them."""
    alive = list(processes)
    deadline = time.monotonic() + _GRACE_SECONDS
    while (alive := list(filter(_runs, alive))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in alive:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return alive


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Run:
    """What one command did and left."""

    status: int
    seconds: float
    errors: str
    outputs: dict[str, bytes]
    temporary: list[str]
    children: int


def run(command: str, root: Path, spawns: bool, stop: tuple[str, float] | None = None) -> Run:
    """Run a command in a new folder. `stop` is a signal, and the seconds from the command's start until it is sent."""
    folder, scratch = (Path(tempfile.mkdtemp(dir=root)) for _ in range(2))
    variables = {"PYTHONPATH": str(PROJECT), "TMPDIR": str(scratch), SPAWN_VARIABLE: str(int(spawns))}
    family: list[psutil.Process] = []
    with tempfile.TemporaryFile("w+") as log:
        words = [sys.executable, "-m", "ai_quant", *command.split()]
        with subprocess.Popen(words, cwd=folder, env=os.environ | variables, stdout=log, stderr=log) as process:
            _wait_for_start(process)
            start = time.monotonic()
            if stop:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(stop[1])
                if process.returncode is None:
                    family = psutil.Process(process.pid).children(recursive=True)
                    process.send_signal(getattr(signal, stop[0]))
        seconds = time.monotonic() - start
        children = survivors(family)
        log.seek(0)
        errors = log.read()
    outputs = {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}
    temporary = [*scratch.iterdir(), *folder.glob(".*.partial"), *folder.glob(".ai_quant/run-*")]
    return Run(process.returncode, seconds, errors, outputs, [path.name for path in temporary], len(children))


def _wait_for_start(process: "subprocess.Popen[bytes]") -> None:
    """Wait until the command catches signals. Before that, only Python's own start-up has run."""
    while process.poll() is None:
        caught = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())
        if int(caught[0], 16) >> (signal.SIGTERM - 1) & 1:
            return
        time.sleep(0.002)


def faults_of(stopped: Run, whole: Run, signal_name: str) -> list[str]:
    """Return what is wrong with a run that got a signal, beside one that did not."""
    faults = [f"a partial {name}" for name, content in stopped.outputs.items() if content != whole.outputs.get(name)]
    if "Traceback" in stopped.errors or "Exception" in stopped.errors:
        faults.append(f"a traceback: {stopped.errors}")
    if stopped.children:
        faults.append(f"{stopped.children} child processes")
    if stopped.temporary and signal_name != "SIGKILL":
        faults.append(f"the temporary files {stopped.temporary}")
    # A signal that comes while Python shuts down ends it in the system's way.
    if stopped.status not in (0, 130, -getattr(signal, signal_name)):
        faults.append(f"the exit status {stopped.status}: {stopped.errors}")
    return faults


def measure(count: int, seed: int, commands: Iterable[str] = COMMANDS) -> tuple[Counter[str], list[str]]:
    """Stop `count` runs before their end. Return how many each signal stopped, and the faults."""
    chance = random.Random(seed)
    cases = [(command, spawns) for command in commands for spawns in (False, True)]
    stopped: Counter[str] = Counter()
    faults = []
    for name in SIGNALS[:-1]:  # a shell's background job ignores some, and its children would too
        if signal.getsignal(getattr(signal, name)) is signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda *_: None)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for file in (example.MODEL, example.CALIBRATION):
            shutil.copy(file, root)
        whole = {case: run(case[0], root, case[1]) for case in cases}
        faults += [f"{case}: {result.errors}" for case, result in whole.items() if result.status or result.temporary]
        while stopped.total() < count and not faults:
            case = chance.choice(cases)
            name = SIGNALS[stopped.total() % len(SIGNALS)]
            result = run(case[0], root, case[1], (name, chance.uniform(0, whole[case].seconds)))
            stopped[name] += result.status != 0
            faults += [f"{case} under {name} left {fault}" for fault in faults_of(result, whole[case], name)]
    return stopped, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    stopped, faults = measure(arguments.runs, arguments.seed)
    print(f"{stopped.total()} runs were stopped before their end: {dict(stopped)}")
    print(*faults or ["none left a partial output, a traceback, a child process or a temporary file"], sep="\n")
    return int(bool(faults) or not stopped.total())


if __name__ == "__main__":
    sys.exit(main())
