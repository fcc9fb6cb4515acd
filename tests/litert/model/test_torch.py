"""PyTorch input, and ai_quant as the converter's own step, with the real litert-torch in an environment of its own."""

import json
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import ai_quant
from tests.support import litert, outside, processes


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    command = [outside.python_with("torch"), outside.PROJECT / "tests/support/with_torch.py"]
    done = subprocess.run(command, cwd=folder, env=processes.environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    notes = json.loads((folder / "notes.json").read_text())
    with np.load(folder / "values.npz") as values:
        return SimpleNamespace(folder=folder, notes=notes, values=dict(values))


def snr_to_torch(made, name, expected, **inputs):
    feeds = {key: made.values[value][:, None] for key, value in inputs.items()}
    (found,) = litert.run(made.folder / f"{name}.tflite", feeds).values()
    return litert.snr_db(made.values[expected], found[:, 0])


def test_each_form_of_model_and_data_gives_what_torch_computes(made):
    for name in ("loader", "dataset", "generator", "exported", "converted"):
        assert 25 < snr_to_torch(made, name, "net", args_0="images") < 90, name
        assert made.notes[name][:2] == ["verified", 24], name
        assert not [warning for warning in made.notes[name][2] if "fork" in warning]
    assert made.notes["untouched"] and made.notes["labels"] == 24


def test_several_inputs_go_by_name_or_by_position(made):
    assert snr_to_torch(made, "by_name", "shifted", first="first", second="second", shift="shift") > 25
    assert snr_to_torch(made, "by_position", "plain", args_0="second", args_1="first") > 25
    assert any('"shift" is optional' in warning for warning in made.notes["by_position"][2])


def test_the_converters_own_step_gives_the_bytes_of_ai_quant(made):
    assert 30 < snr_to_torch(made, "own_step", "net", args_0="images") < 90
    assert (made.folder / "own_step.tflite").read_bytes() == (made.folder / "dynamic.tflite").read_bytes()


def test_what_cannot_be_converted_is_refused_with_its_cause(made):
    for cause, message in made.notes["refusals"].items():
        assert cause in message


def test_without_the_extra_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "litert_torch", None)
    members = {"__module__": "torch.export", "example_inputs": ((1,), {}), "module": lambda self: None}
    with pytest.raises(ai_quant.AiQuantError, match=r"ai-quant\[torch\]"):
        ai_quant.quantize(type("ExportedProgram", (), members)())


def test_a_saved_pytorch_file_is_never_loaded(folder, cli):
    with zipfile.ZipFile("net.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    assert "load it yourself" in cli("quantize net.pt", 2)[1]
    (folder / "model.tflite").rename("misnamed.pt")
    cli("inspect misnamed.pt")
