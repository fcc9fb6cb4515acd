"""What a user reads first, and what a result does beside being a file."""

import pickle
import re

import numpy as np
import pytest
from PIL import Image

import ai_quant
from tests.evaluation.test_verdict import classifier
from tests.support import damaged, litert
from tests.support.nets import Net, two_layers

STATIC = "static_wi8_ai8"


def with_many_troubles():
    net = Net()
    x = net.feed("x", (1, 16))
    squares = [net.op("SQUARE", net.dense(x, 16)) for _ in range(12)]
    return net.model(*(net.op("RSQRT", net.binary("ADD", square, 1e-6)) for square in squares)), net.data


@pytest.mark.parametrize(
    "line",
    [
        f"quantize -r {STATIC} --report page.html --allow-inaccurate",
        "quantize --target cpu,gpu,qualcomm --runtime 2.14 --io int8 --effort quick --allow-inaccurate",
        "quantize --effort quick",
        "tune --min-snr -50 --effort quick --allow-inaccurate --save-recipe recipe.json",
    ],
)
def test_a_summary_has_eight_lines_and_few_warnings(folder, cli, line):
    model, data = with_many_troubles()
    (folder / "model.tflite").write_bytes(model)
    np.savez("data.npz", **data)
    short, warnings = cli(f"{line} model.tflite -d data.npz")
    assert len(short.splitlines()) <= 8 and warnings.count("is fragile") <= 1


@pytest.mark.parametrize("target", [None, "tflite-micro", "gpu"])
def test_only_named_devices_are_spoken_of(target):
    model, data = two_layers()
    result = ai_quant.quantize(model, STATIC, data, target=target)
    for name in ("gpu", "qualcomm", "tflite-micro", "XNNPACK"):
        assert (name in str(result)) == (name == target)
    assert "qualcomm" in result.details() and "verified" in result.details()


def test_an_output_has_one_figure(folder, cli):
    line = "quantize model.tflite -r static_wi8_ai8_best -d data.npz --force"
    assert len(re.findall(r"\d dB", cli(line)[0])) == 1


@pytest.mark.parametrize("command", ["quantize", "compare", "tune", "batch"])
def test_help_opens_with_examples_and_the_main_flags(command, capfd, cli):
    with pytest.raises(SystemExit):
        cli(f"{command} --help")
    opening = capfd.readouterr().out.partition("other options:")[0]
    assert f"  ai-quant {command} " in opening and len(opening.splitlines()) < 40
    assert 5 < len(re.findall(r"^  -", opening, re.MULTILINE)) <= 10


@pytest.mark.parametrize("io", ["float", "int8", "uint8", "int16"])
def test_predict_takes_and_gives_real_values(io):
    net = Net()
    x = net.feed("x", (1, 8), low=0, high=200)
    model = net.model(net.dense(x, 4))
    result = ai_quant.quantize(model, "static_wi8_ai16" if io == "int16" else STATIC, net.data, io=io)
    whole = np.floor(net.data["x"]).reshape(-1, 8)
    expected = litert.run(model, {"x": whole[:, None]})["y0"][:, 0]
    for given in (whole, whole.astype(np.uint8), {"x": whole}):
        assert litert.snr_db(expected, result.predict(given)) > 35
    assert np.array_equal(pickle.loads(pickle.dumps(result)).predict(whole[3]), result.predict(whole)[3:4])
    with pytest.raises(ai_quant.errors.DataError, match="shape"):
        result.predict(np.ones((2, 5)))


def test_predict_names_several_outputs():
    model, data = with_many_troubles()
    outputs = ai_quant.quantize(model, "fp16").predict(data)
    assert len(outputs) == 12 and outputs["y0"].shape == (16, 16)


def test_the_report_has_accuracy_by_class_and_the_samples_that_changed():
    model, samples, labels = classifier(noise=2.5)
    result = ai_quant.quantize(model, "dynamic_wi2c_afp32", allow_inaccurate=True)
    found = ai_quant.compare(model, result, samples, labels=labels, layers=False)
    before, after = (litert.run(own, {"x": samples})["y0"].argmax(-1).ravel() for own in (model, result))
    assert [own["sample"] for own in found.changed_samples] == np.flatnonzero(before != after).tolist() != []
    for own in found.by_class:
        assert own["accuracy"] == pytest.approx(np.mean(after[labels == int(own["class"])] == int(own["class"])))
    assert "Accuracy by class" in found._repr_html_() and "Samples whose answer changed" in found._repr_html_()


def test_classes_and_samples_go_by_the_names_of_folders_and_files(tmp_path):
    net = Net()
    weights = net.normal(2, 48)
    model = net.model(net.softmax(net.dense(net.reshape(net.feed("x", (1, 4, 4, 3)), 1, 48), weights=weights)))
    for number in range(60):
        path = tmp_path / ("cats", "dogs")[number % 2] / f"{number}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)).save(path)
    photos = ai_quant.ImageFolder(tmp_path, mean=127.5, std=127.5)
    result = ai_quant.quantize(model, "dynamic_wi2c_afp32")
    found = ai_quant.compare(model, result, photos, layers=False)
    assert {own["class"] for own in found.by_class} == {"cats", "dogs"} and found.changed_samples
    for own in found.changed_samples:
        pixels = np.asarray(Image.open(tmp_path / own["file"]), np.float32) / 127.5 - 1
        assert result.predict(pixels).argmax() != litert.run(model, {"x": pixels[None, None]})["y0"].argmax()


@pytest.mark.parametrize("target", ["tflite-micro", "ethos-u"])
def test_the_fixes_for_a_microcontroller_stay_in_integers_and_work(target):
    model, data = damaged.boxes_and_scores()
    result = ai_quant.quantize(model, STATIC, data, target=target, allow_inaccurate=True)
    found = ai_quant.compare(model, result, data)
    assert found.rules and all("float" not in layer.fix.remedy for layer in found.layers if layer.fix)
    fixed = ai_quant.quantize(model, found.fixed_recipe(), data)
    assert not litert.float_ops(fixed) and fixed.report.snr_db > result.report.snr_db


def test_recovery_is_not_advised_for_a_file_that_had_it(tmp_path):
    model, data = damaged.with_outlier()
    for name, recovery, is_advised in (("a", "none", True), ("b", "rounding", False), ("c_best", "none", False)):
        path = tmp_path / f"{name}.tflite"
        ai_quant.quantize(model, STATIC, data, recovery=recovery, output=path, allow_inaccurate=True)
        assert ai_quant.compare(model, path, data).may_recover == is_advised


def test_a_range_that_was_cut_on_purpose_is_not_blamed():
    net = Net(samples=64)
    model = net.model(net.op("LOGISTIC", net.dense(net.feed("x", (1, 16)), weights=net.normal(8, 16, scale=5))))
    found = ai_quant.compare(model, ai_quant.quantize(model, STATIC, net.data, recovery="ranges"), net.data)
    (cut,) = (layer for layer in found.layers if (layer.clipped or 0) > 0.2)
    assert not cut.is_bad and "no longer tells values apart" in cut.fix.cause
