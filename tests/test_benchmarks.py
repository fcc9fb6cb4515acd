"""A benchmark that measured nothing, or lost a model to an error, does not pass."""

import importlib
import sys

import pytest

import ai_quant
from tests.support import outside

pytestmark = outside.needed
MODEL = "conv_fc_mnist"


def run(name, model, monkeypatch):
    module = importlib.import_module(f"benchmarks.{name}")
    monkeypatch.setattr(sys, "argv", [name, "--models", model])
    return module.main([model]) if name == "coverage" else module.main()


@pytest.mark.parametrize("name", ["accuracy", "auto", "coverage", "latency", "recovery", "tune", "worst_outputs"])
def test_it_fails_if_it_finds_no_model(name, monkeypatch):
    with pytest.raises(SystemExit, match="no model matches"):
        run(name, "absent", monkeypatch)


@pytest.mark.parametrize("name", ["accuracy", "auto", "latency", "recovery", "tune", "worst_outputs"])
def test_it_fails_if_a_model_raises(name, monkeypatch):
    def refuse(*arguments, **options):
        raise ai_quant.errors.InterpreterError("refused")

    for function in ("calibrate", "quantize"):
        monkeypatch.setattr(ai_quant, function, refuse)
    with pytest.raises(ai_quant.AiQuantError, match="refused"):
        run(name, MODEL, monkeypatch)


def test_recovery_passes_while_short_of_its_aims_and_fails_under_a_floor(monkeypatch, capsys):
    module = importlib.import_module("benchmarks.recovery")
    monkeypatch.setattr(module.Subject, "peer", lambda subject, count: subject.model)
    monkeypatch.setattr(sys, "argv", ["recovery", "--models", "tiny_anomaly", "--samples", "16"])
    assert module.main() == 0 and "short of the aim" in capsys.readouterr().out
    monkeypatch.setattr(module, "BEST", "dynamic_wi4_afp32")
    assert module.main() == 1 and "under its floor" in capsys.readouterr().out
