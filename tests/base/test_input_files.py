"""No output of any command or function replaces a file that the work reads."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant.base.files import check_destination, read_text, replacing
from ai_quant.base.input_files import InputFiles
from ai_quant.calibrator import Calibrator
from ai_quant.errors import DataError, OutputError
from ai_quant.pipeline.calibration import hessians
from ai_quant.recipe_manager import RecipeManager

# For each kind of input: its file, and the options that make a command read it.
INPUTS = {
    "model": ("model.tflite", "-d data.npz"),
    "data": ("data.npz", "-d data.npz"),
    "file in a folder": ("samples/a.npy", "-d samples"),
    "classes": ("classes.txt", "-d samples --classes classes.txt"),
    "labels": ("labels.txt", "-d data.npz --labels labels.txt"),
    "recipe": ("outer.json", "-d data.npz -r outer.json"),
    "recipe that another names": ("inner.json", "-d data.npz -r outer.json"),
    "overrides that a recipe names": ("overrides.json", "-d data.npz -r outer.json"),
    "overrides": ("overrides.json", "-d data.npz -r fp16 --overrides overrides.json"),
    "target": ("target.json", "-d data.npz --target target.json"),
    "statistics": ("stats.json", "-d data.npz -r gptq.json --stats stats.json"),
    "hessians": ("stats.json.hessians.npy", "-d data.npz -r gptq.json --stats stats.json"),
    "registerer": ("ops.so", "-d data.npz --registerer ops.so=register"),
    "delegate": ("ops.so", "-d data.npz --delegate ops.so"),
}
# For each output: its command line, and the options of INPUTS that the command does not have.
OUTPUTS = {
    "quantize model.tflite -o": ("--labels",),
    "quantize model.tflite --report": ("--labels",),
    "quantize model.tflite --export-scales": ("--labels",),
    "calibrate model.tflite -o": ("--labels", "--overrides", "--target"),
    "tune model.tflite --max-size 1MB -o": ("-r", "--stats"),
    "tune model.tflite --max-size 1MB --report": ("-r", "--stats"),
    "tune model.tflite --max-size 1MB --save-recipe": ("-r", "--stats"),
    "compare model.tflite model.tflite --report": ("-r", "--stats", "--target"),
    "compare model.tflite model.tflite --node-data": ("-r", "--stats", "--target"),
}
MATRIX = [
    (command, kind)
    for command, lacks in OUTPUTS.items()
    for kind, (_, options) in INPUTS.items()
    if set(lacks).isdisjoint(options.split())
]


@pytest.fixture(autouse=True)
def _any_name_will_do(monkeypatch):
    """An input is safe whatever its name, so the refusal of misleading names must not be what saves it here."""
    monkeypatch.setattr("ai_quant.litert.model.file_names._CONTENTS", {})


@pytest.fixture
def files(folder, monkeypatch):
    """Writes one input of each kind, and returns a function that reads all the files back."""
    rule = json.loads(json.dumps(ai_quant.recipe.weight_only_wi8_afp32()[0]))
    contents = {
        "inner.json": [rule],
        "outer.json": {"version": 1, "rules": "inner.json", "overrides": "overrides.json"},
        "gptq.json": [{**rule, "algorithm_key": "GPTQ"}],
        "overrides.json": {},
        "target.json": {"version": 1, "name": "mine", "extends": "cpu"},
    }
    for name, content in contents.items():
        Path(name).write_text(json.dumps(content))
    samples = np.load("data.npz")["x"]
    Path("samples").mkdir()
    np.save("samples/a.npy", samples)
    Path("classes.txt").write_text("a\nb\n")
    Path("labels.txt").write_text("0\n" * len(samples))
    Path("ops.so").write_bytes(b"a library")
    monkeypatch.setattr(hessians, "MAX_JSON_VALUES", 0)
    ai_quant.Statistics(extras={"x": {"hessian": np.eye(samples.shape[-1])}}).save("stats.json")
    return lambda: {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("command", "kind"), MATRIX)
def test_no_command_replaces_an_input(files, cli, command, kind):
    path, options = INPUTS[kind]
    before = files()
    assert "is an input" in cli(f"{command} {path} {options} --force", status=2)[1]
    assert files() == before


@pytest.mark.parametrize("path", ["missing/../model.tflite", "samples/../model.tflite", "soft", "hard", "here/soft"])
@pytest.mark.parametrize("force", ["", "--force"])
def test_an_input_is_known_under_any_name(files, cli, path, force):
    os.symlink("model.tflite", "soft")
    os.link("model.tflite", "hard")
    os.symlink(".", "here")
    before = Path("model.tflite").read_bytes()
    error = cli(f"quantize model.tflite -r fp16 -o {path} {force}", status=2)[1]
    assert ("is an input" if force else "already exists") in error
    assert Path("model.tflite").read_bytes() == before


def test_a_path_through_a_missing_folder_is_an_output_like_any_other(files, cli):
    result = ai_quant.quantize("model.tflite", "fp16", output="missing/../new.tflite")
    assert result.quantized_model == Path("new.tflite").read_bytes()
    assert "already exists" in cli("quantize model.tflite -r fp16 -o missing/../new.tflite", status=2)[1]
    assert "two outputs" in cli("quantize model.tflite --report a --export-scales missing/../a", status=2)[1]


@pytest.mark.parametrize("kind", [kind for kind in INPUTS if kind != "labels"])
@pytest.mark.parametrize("output", ["results.json", "model_mine.tflite"])
def test_no_batch_replaces_an_input(files, cli, kind, output):
    path, options = INPUTS[kind]
    Path("jobs.json").write_text(json.dumps({"version": 1, "model": "model.tflite", "name": "mine"}))
    Path("out").mkdir()
    os.link(path, Path("out", output))
    assert "is an input" in cli(f"batch jobs.json {options} -o out --force", status=2)[1]
    assert os.path.samefile(path, Path("out", output))


def test_no_result_is_saved_over_an_input_of_the_work_that_made_it(files, monkeypatch, folder):
    data = ai_quant.ArrayFolder("samples", classes="classes.txt")
    quantized = ai_quant.quantize("model.tflite", "outer.json", data, target="target.json")
    statistics = ai_quant.calibrate("model.tflite", data, "outer.json", target="target.json")
    comparison = ai_quant.compare("model.tflite", quantized, data, labels="labels.txt", layers=True)
    quantizer = ai_quant.Quantizer("model.tflite", "outer.json")
    quantizer.calibrate(data)
    manager = RecipeManager()
    manager.load_quantization_recipe("outer.json")
    calibrator = Calibrator("model.tflite")
    calibrator.calibrate(data, manager)
    shared = ["model.tflite", "samples/a.npy", "classes.txt", "outer.json", "inner.json", "overrides.json"]
    writers = [
        (lambda path: quantized.export_model(path, overwrite=True), ["target.json"]),
        (statistics.save, ["target.json"]),
        (lambda path: comparison.save_report(path, overwrite=True), ["target.json", "labels.txt"]),
        (lambda path: comparison.save_node_data(path, overwrite=True), ["target.json", "labels.txt"]),
        (lambda path: quantizer.quantize(serialize_to_path=path), []),
        (lambda path: quantizer.quantize().export_model(path, overwrite=True), []),
        (calibrator.save_calibration_result, []),
    ]
    before = files()
    monkeypatch.chdir(folder.parent)
    for write, own in writers:
        for name in shared + own:
            with pytest.raises(OutputError, match="is an input"):
                write(folder / name)
    assert files() == before


def test_an_input_that_is_opened_after_the_check_of_the_destination(files):
    def paths():
        yield Path("data.npz")

    before = files()
    with pytest.raises(OutputError, match="is an input"):
        ai_quant.quantize("model.tflite", "static_wi8_ai8", paths(), output="data.npz", overwrite=True)
    with InputFiles().recording():
        check_destination("labels.txt", overwrite=True)
        with pytest.raises(OutputError, match="is an input"), replacing("labels.txt", overwrite=True) as scratch:
            scratch.write_text(read_text("labels.txt", DataError, 1 << 20) + "more")
    assert files() == before


def test_an_output_that_was_read_later_may_be_written_again(files):
    quantizer = ai_quant.Quantizer("model.tflite", "fp16")
    quantizer.quantize(serialize_to_path="out.tflite")
    quantizer.validate()
    ai_quant.inspect("out.tflite")
    quantizer.load_quantization_recipe("dynamic_wi8_afp32")
    size = Path("out.tflite").stat().st_size
    quantizer.quantize(serialize_to_path="out.tflite")
    assert Path("out.tflite").stat().st_size < size
