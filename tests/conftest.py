import json

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from ai_quant.algorithms import registry
from ai_quant.app.cli.main import main
from ai_quant.base.children import SPAWN_VARIABLE, can_fork
from tests.support.nets import two_layers

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Tests that leave threads behind go last: beside a thread, each check starts a new Python in place of a fork."""
    items.sort(key=lambda item: "cluster" in item.name or item.path.stem in ("test_notebooks", "test_report"))


@pytest.fixture(autouse=True)
def _forget_registrations():
    yield
    registry.PLUGINS.clear()
    registry.CONFIG_CHECKS.clear()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with model.tflite and data.npz in it."""
    model, data = two_layers()
    (tmp_path / "model.tflite").write_bytes(model)
    np.savez(tmp_path / "data.npz", **data)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(params=["fork", "spawn"] if can_fork() else ["spawn"])
def each_start_method(request, monkeypatch):
    """Runs a test with forked children, as on Linux, and with spawned ones, as on Windows and macOS."""
    monkeypatch.setenv(SPAWN_VARIABLE, "1" if request.param == "spawn" else "0")


@pytest.fixture
def cli(capfd):
    """Runs a command line, checks its exit status, and returns its output and its error output."""

    def run(line, status=0):
        capfd.readouterr()
        words = line.split() if isinstance(line, str) else list(map(str, line))
        code = main(words)
        out, err = capfd.readouterr()
        assert code == status, err
        return json.loads(out) if "--json" in words else out, err

    return run
