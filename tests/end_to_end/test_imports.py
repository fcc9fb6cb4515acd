"""Every module imports on this Python, and what the package says it accepts is what is tested."""

import importlib
import pkgutil

import pytest
import tomli

import ai_quant
from tests.support.outside import PROJECT

NAMES = [module.name for module in pkgutil.walk_packages(ai_quant.__path__, "ai_quant.")]


def test_every_module_imports():
    assert len(NAMES) > 200
    for name in NAMES:
        if not name.endswith("._kernels"):  # it is optional, and may have been built for another Python
            importlib.import_module(name)


@pytest.mark.parametrize("pins", ["oldest", "peer"])
def test_the_oldest_runtime_that_is_accepted_is_the_one_that_is_tested(pins):
    required = tomli.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    (oldest,) = (line.partition(">=")[2] for line in required if line.startswith("ai-edge-litert"))
    assert f"ai-edge-litert=={oldest}.0" in (PROJECT / f"third_party/{pins}.txt").read_text()
