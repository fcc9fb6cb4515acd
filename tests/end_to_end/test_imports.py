"""Every module imports on this Python, and what the package says it accepts is what is tested."""

import importlib
import pkgutil
import subprocess
import sys

import pytest
import tomli

import ai_quant
from tests.support.outside import PROJECT

NAMES = [module.name for module in pkgutil.walk_packages(ai_quant.__path__, "ai_quant.")]


def test_every_module_imports():
    assert len(NAMES) > 200
    for name in NAMES:
        if name.endswith("._kernels"):  # it is optional, and may have been built for another Python
            continue
        importlib.import_module(name)


@pytest.mark.parametrize("pins", ["oldest", "peer"])
def test_the_oldest_runtime_that_is_accepted_is_the_one_that_is_tested(pins):
    required = tomli.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    (oldest,) = (line.partition(">=")[2] for line in required if line.startswith("ai-edge-litert"))
    assert f"ai-edge-litert=={oldest}.0" in (PROJECT / f"third_party/{pins}.txt").read_text()


def test_a_build_holds_every_file_that_the_package_reads(tmp_path):
    command = [sys.executable, "setup.py", "--quiet", "egg_info", "--egg-base", tmp_path, "build_py", "-d", tmp_path]
    subprocess.run(command, cwd=PROJECT, capture_output=True, check=True)
    files = (path for path in (PROJECT / "ai_quant").rglob("*") if path.is_file())
    needed = [path.relative_to(PROJECT) for path in files if path.suffix not in (".c", ".pyc", ".pyd", ".so")]
    assert [path for path in needed if not (tmp_path / path).exists()] == []
