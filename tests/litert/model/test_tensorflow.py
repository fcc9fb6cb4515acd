"""Keras, SavedModel and tf.data input, with real TensorFlow in an environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import litert, outside


def run(folder, *words, status=0):
    environment = os.environ | {"PYTHONPATH": str(outside.PROJECT)}
    command = [outside.python_with("tensorflow"), "-P", *words]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr[-2000:]
    return done


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    run(folder, outside.PROJECT / "tests/support/with_tensorflow.py")
    return folder


def snr_to_keras(folder, name, expected):
    with np.load(folder / "data.npz") as data, np.load(folder / "expected.npz") as outputs:
        (found,) = litert.run((folder / name).read_bytes(), {"image": data["image"][:, None]}).values()
        signal = outputs[expected]
    return 10 * np.log10(np.sum(signal**2) / (np.sum((found.reshape(signal.shape) - signal) ** 2) + 1e-20))


def test_each_format_computes_what_keras_does(made):
    for name, expected in {"net.h5": "net", "saved": "net", "recurrent.keras": "recurrent"}.items():
        assert snr_to_keras(made, f"{name}.tflite", expected) > 90
    assert 25 < snr_to_keras(made, "live.tflite", "live") < 90


def test_the_command_and_a_batch_give_the_same_model(made):
    options = ("-r", "static_wi8_ai8", "-d", "data.npz", "--json")
    done = run(made, "-m", "ai_quant", "quantize", "net.keras", *options)
    assert json.loads(done.stdout)["model"] == "net.keras" and "tensorflow" not in done.stderr.lower()
    assert 25 < snr_to_keras(made, "net_static_wi8_ai8.tflite", "net") < 90
    done = run(made, "-m", "ai_quant", "batch", "net.keras", "lambda.h5", *options, status=1)
    good, bad = json.loads(done.stdout)["jobs"]
    assert (made / good["output"]).read_bytes() == (made / "net_static_wi8_ai8.tflite").read_bytes()
    assert "lambda.h5: its Lambda layer" in bad["error"]


def test_code_in_a_file_is_never_run_and_bad_files_are_named(made):
    refusals = json.loads((made / "notes.json").read_text())["refusals"]
    causes = {"lambda.keras": "Lambda", "lambda.h5": "Lambda", "net.weights.h5": "no model", "cut.keras": "damaged"}
    for name, cause in (causes | {"custom.keras": "Keras cannot load"}).items():
        assert refusals[name].startswith(name) and cause in refusals[name]
    assert not (made / "trace").exists()


def test_datasets_stream_with_their_labels(made):
    streams = json.loads((made / "notes.json").read_text())["streams"]
    assert streams.pop("representative") == streams.pop("keyed") == [True, None]
    assert list(streams.values()) == [[True, [n % 3 for n in range(10)]]] * 3
    assert 25 < snr_to_keras(made, "streamed.tflite", "net") < 90


def test_lists_feed_the_inputs_as_in_the_converter_and_an_endless_dataset_is_refused(made):
    notes = json.loads((made / "notes.json").read_text())
    ours, theirs = zip(*notes["tops"], strict=True)
    assert ours == pytest.approx(theirs) and sorted(ours) == [1, 10, 100]
    assert "take(" in notes["endless"]


@pytest.mark.parametrize("name", ["net.keras", "net.H5", "saved", "saved/saved_model.pb"])
@pytest.mark.parametrize("command", ["quantize", "inspect", "explain", "compare model.tflite"])
def test_without_the_extra_the_message_says_how_to_get_it(folder, cli, monkeypatch, name, command):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    Path("saved").mkdir()
    for file in ("net.keras", "net.H5", "saved/saved_model.pb"):
        Path(file).touch()
    assert 'pip install "ai-quant[tensorflow]"' in cli(f"{command} {name}", 2)[1]
