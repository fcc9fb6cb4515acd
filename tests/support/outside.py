"""Published models, recipes and tools that are not part of the project. Tests skip where they are absent."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks import judges
from benchmarks.environments import vulkan_folder
from benchmarks.outside import ABSENT, IS_PRESENT, PROJECT, SHARED
from benchmarks.tools.samples import samples_for

__all__ = ["PROJECT", "SHARED"]

needed = pytest.mark.skipif(not IS_PRESENT, reason=ABSENT)


def each(pattern, name=lambda path: path.stem):
    """Test parameters for the paths that match, or one that skips."""
    found = [pytest.param(path, id=name(path)) for path in sorted(SHARED.glob(pattern))]
    return found or [pytest.param(None, marks=pytest.mark.skip(reason=ABSENT))]


def model(name):
    return next(SHARED.glob(f"models/[rs]*/{name}.tflite"))


@functools.lru_cache(maxsize=2)
def samples(path):
    """Calibration and evaluation arrays for a model."""
    arrays, _ = samples_for(path)
    return {k: v[:64] for k, v in arrays.items()}, {k: v[64:] for k, v in arrays.items()}


def python_with(name):
    """The interpreter of the environment for third_party/NAME.txt. The test skips if there is none."""
    python = Path(os.environ.get(f"AI_QUANT_{name.upper()}_PYTHON", PROJECT / f".venv-{name}" / "bin" / "python"))
    if not python.exists():
        pytest.skip(f"no environment with third_party/{name}.txt; .ci/run builds it")
    return python


def judged(judge, models):
    """The outcomes of `benchmarks.judges.run_on`. The test skips if that judge is not installed."""
    _, environment = judges.JUDGES[judge]
    if environment:
        python_with(environment)
    if judge == "gpu" and not (vulkan_folder() / "share/vulkan").is_dir():
        pytest.skip("no Vulkan driver; .ci/run installs one")
    need_isolation()
    return judges.run_on(judge, models)


def need_isolation():
    """Skip the test unless vendors' tools can be run without a network."""
    if not shutil.which("unshare") or subprocess.run([*judges.WITHOUT_NETWORK, "true"]).returncode:
        pytest.skip("vendors' tools run only without a network, and `unshare` cannot take it away here")
