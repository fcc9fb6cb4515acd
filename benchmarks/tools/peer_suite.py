"""Run litert-quantizer's own tests of its public API against ai_quant.

    python -m benchmarks.tools.peer_suite PACKAGE RESULTS.json

PACKAGE is the installed `litert_quantizer` folder. Only its tests, their base class and their JSON files are copied,
so no name can come from the peer. RESULTS.json gets each test's error, or null if it passed.
"""

import importlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest

from ai_quant.quantizer import Quantizer
from ai_quant.standing_in import SHARED_MODULES
from benchmarks.outside import SHARED

PUBLIC = ("quantizer", "recipe", "recipe_manager", "params_generator", "calibrator", "model_validator")
TESTS = (*(f"{name}_test.py" for name in PUBLIC), "tests/mnist_test.py", "tests/end_to_end_tests")
_SCAFFOLDING = ("conftest.py", "utils/test_utils.py", "recipes", "policies")


class Results:
    """A plugin of pytest that keeps the first error of each test."""

    def __init__(self) -> None:
        self.errors: dict[str, str | None] = {}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """The tests of the recipe manager swap a private registry. Here they use the real one, so they run last."""
        items.sort(key=lambda item: hasattr(item.cls, "_setup_algorithm_manager"))
        for case in {item.cls for item in items if hasattr(item.cls, "_setup_algorithm_manager")}:
            case._setup_algorithm_manager = case._restore_algorithm_manager = lambda self: None

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.errors[report.nodeid] = report.longreprtext

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped:
            self.errors.pop(report.nodeid, None)
        elif report.failed and not self.errors.get(report.nodeid):
            self.errors[report.nodeid] = " ".join(re.findall(r"^E +(.*)", report.longreprtext, re.MULTILINE))
        elif report.when == "call":
            self.errors.setdefault(report.nodeid, None)


class _NoResult:
    quantized_model = None

    def __bool__(self) -> bool:
        return False


def _add_private_fields() -> None:
    """Give each `Quantizer` the two private fields that the tests' set-up reads."""
    original = Quantizer.__init__

    def start(self: Any, float_model: Any, *arguments: Any, **keywords: Any) -> None:
        original(self, float_model, *arguments, **keywords)
        self._float_model_buffer = float_model
        self._result = _NoResult()

    Quantizer.__init__ = start  # type: ignore[method-assign]


def _copy_tests(source: Path, package: Path) -> None:
    for name in (*TESTS, *_SCAFFOLDING):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        copy: Any = shutil.copytree if (source / name).is_dir() else shutil.copyfile
        copy(source / name, package / name)
    for folder in (package, package / "utils", package / "tests"):
        (folder / "__init__.py").touch()
    models = package / "tests/models"
    models.mkdir()
    (models / "dequantized_weights").symlink_to(SHARED / "models/small")
    for model in [*(SHARED / "models/small").iterdir(), SHARED / "models/real/conv_fc_mnist.tflite"]:
        (models / model.name).symlink_to(model)


def main() -> None:
    source, output = map(Path, sys.argv[1:])
    results = Results()
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, source.name)
        _copy_tests(source, package)
        sys.path.insert(0, scratch)
        for name in set(SHARED_MODULES) - {"utils", "utils.test_utils"}:
            sys.modules[f"{package.name}.{name}"] = importlib.import_module(f"ai_quant.{name}")
        _add_private_fields()
        options = ["-q", "--tb=short", "--no-summary", "--continue-on-collection-errors", f"--rootdir={package}"]
        pytest.main([*options, *(str(package / test) for test in TESTS)], [results])
    output.write_text(json.dumps(results.errors))


if __name__ == "__main__":
    main()
