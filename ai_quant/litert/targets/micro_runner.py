"""Run a model in TFLite Micro's own interpreter, where the package tflite-micro is installed."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ai_quant.errors import one_line
from ai_quant.litert.targets.compilers import CompilerUnavailableError, environments, run_tool

TITLE = "TFLite Micro"


@dataclass(frozen=True)
class MicroRun:
    """What the interpreter made of a model."""

    arena_bytes: int = 0  # the smallest that loads it
    outputs: Sequence[np.ndarray] = ()  # stored values, with samples along the first axis
    error: str | None = None


def run_in_micro(model: Path, inputs: Sequence[np.ndarray], output_count: int, folder: Path) -> MicroRun:
    """Run a model on the stored values of its inputs, with samples along the first axis. `folder` is empty."""
    python = _python()
    np.savez(folder / "inputs.npz", *inputs)
    script = Path(__file__).parent / "micro" / "in_interpreter.py"
    # With one thread, the script may fork.
    log = run_tool([python, script, model, folder, str(output_count)], {**os.environ, "OPENBLAS_NUM_THREADS": "1"})
    if not (folder / "results.npz").exists():
        lines = log.strip().splitlines() or ["it crashed"]
        if lines[-1].startswith(("ImportError", "ModuleNotFoundError")):
            raise CompilerUnavailableError(f"does not start ({one_line(lines[-1])})")
        return MicroRun(error=one_line(lines[-1] if lines[0].startswith("Traceback") else lines[0]))
    with np.load(folder / "results.npz") as results:
        return MicroRun(int(results["arena"]), [results[name] for name in results.files if name != "arena"])


def _python() -> str | Path:
    for root in environments():
        if any(root.glob("lib/python*/site-packages/tflite_micro")) and (root / "bin/python").exists():
            return root / "bin/python"
    if find_spec("tflite_micro"):
        return sys.executable
    raise CompilerUnavailableError("is not installed (pip install tflite-micro)")
