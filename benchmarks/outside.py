"""The published models and the sources of their samples, none of which is part of the project."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("AI_QUANT_SHARED", PROJECT.parent / "shared"))
ABSENT = "the outside models are absent; set AI_QUANT_SHARED to their folder (see third_party/README.md)"
IS_PRESENT = (SHARED / "models").is_dir()
# A script that runs a command, and prints its CPU seconds and its peak of kibibytes. A child's peak memory starts at
# its parent's, so this small process stands between.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""

BUILTINS = (
    *("dynamic_wi8_afp32", "weight_only_wi8_afp32", "weight_only_wi4_afp32"),
    *("static_wi8_ai8", "static_wi8_ai16", "fp16", "auto"),
)


def published_models(names: Iterable[str] = ("*",), folder: str = "real") -> list[Path]:
    """Return the outside models whose names match. A name that matches none ends the benchmark with an error."""
    if not IS_PRESENT:
        raise SystemExit(ABSENT)
    models: set[Path] = set()
    for name in names:
        found = set(SHARED.glob(f"models/{folder}/{name}.tflite"))
        if not found:
            raise SystemExit(f"no model matches models/{folder}/{name}.tflite in {SHARED}")
        models |= found
    if not models:
        raise SystemExit("no model was named")
    return sorted(models)


def runnable_models(names: Iterable[str] = ("*",)) -> list[Path]:
    """Return the published models that LiteRT itself can load. From there on, any error is a failure of ours."""
    models = []
    for model in published_models(names):
        if _loads(model):
            models.append(model)
        else:
            print(f"{model.stem} is left out, as LiteRT cannot load the original", file=sys.stderr)
    if not models:
        raise SystemExit("LiteRT can load none of those models")
    return models


def _loads(model: Path) -> bool:
    from ai_edge_litert.interpreter import Interpreter

    try:
        Interpreter(str(model)).allocate_tensors()
    except (RuntimeError, ValueError):
        return False
    return True


def run_tool(python: Path, name: str, *arguments: object) -> None:
    """Run a module of benchmarks.tools with the interpreter of another environment."""
    command = [str(python), "-B", "-m", f"benchmarks.tools.{name}", *map(str, arguments)]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(PROJECT)}, check=True)
