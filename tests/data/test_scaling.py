"""No range comes from a guess, from samples that are surely wrong, or from statistics that do not fit."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ai_quant
from ai_quant import ImageFolder, SyntheticData
from ai_quant.calibrator import Calibrator
from ai_quant.data.normalization import IMAGENET, SIGNED, UNIT
from ai_quant.data.samples import Samples
from ai_quant.errors import DataError, QuantizationWarning
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from tests.data.test_synthetic import columns, picture_model
from tests.support import litert, outside
from tests.support.nets import RELU, Net, two_layers
from tests.support.task_metadata import metadata_bytes, with_metadata

STATIC = "static_wi8_ai8"
PIXELS = columns(picture_model(), SyntheticData(range=(0, 255), count=16))[0]["x"]


def network(gain=1.0, bias=1.0, last=1.0, before=None, after=None, ends="softmax"):
    """A classifier of PIXELS. Large biases stand for folded batch norms, and `last` scales its logits."""
    net = Net()
    x = net.feed("x", values=UNIT(PIXELS))
    x = before(net, x) if before else x
    x = net.conv(x, weights=net.normal(8, 3, 3, 3, scale=0.4 * gain), bias=net.normal(8, scale=bias))
    x = net.op("RELU", after(net, x) if after else x)
    x = net.conv(x, stride=4, bias=net.normal(8, scale=bias), activation=RELU)
    if ends == "picture":
        return net.model(x)
    logits = net.dense(net.reshape(x, 1, -1), weights=net.normal(6, 288, scale=0.15 * last), bias=None)
    return net.model(net.softmax(logits) if ends == "softmax" else logits)


def instance_norm(net, x):
    centred = net.binary("SUB", x, net.reduce("MEAN", x, 1, 2))
    variance = net.reduce("MEAN", net.binary("MUL", centred, centred), 1, 2)
    return net.binary("MUL", centred, net.op("RSQRT", net.binary("ADD", variance, 1e-5)))


def standardizing(mean, std):
    return lambda net, x: net.binary("MUL", net.binary("SUB", x, np.float32(mean)), 1 / np.float32(std))


def finding(model, data):
    samples = Samples(read_model(model), data)
    try:
        samples.refuse_if_wrong()
    except DataError as error:
        return "refused" if "--trust-data" in str(error) else error
    return "warned" if samples.warnings else "taken"


MODEL = network()
STATES_SIGNED = with_metadata(read_model(MODEL), metadata_bytes([127.5], [127.5]))
NOISE = np.random.default_rng(0).standard_normal(PIXELS.shape, np.float32)
DARK_START = np.concatenate([SIGNED(PIXELS / 100)] * 3 + [SIGNED(PIXELS)])
CASES = {
    "batch norms": (MODEL, UNIT(PIXELS), PIXELS),
    "batch norms and logits": (network(ends="logits"), SIGNED(PIXELS), PIXELS),
    "no batch norms": (network(bias=0.02, last=6), UNIT(PIXELS), PIXELS),
    "trained on raw pixels": (network(gain=1 / 255), PIXELS, UNIT(PIXELS)),
    "raw pixels without batch norms": (network(bias=0.02, last=1 / 255), PIXELS, None),
    "raw pixels of one class": (
        network(bias=0.02, last=1 / 20),
        PIXELS[:1] + 3 * np.abs(NOISE) * (PIXELS[:1] < 200),
        None,
    ),
    "an instance norm": (network(after=instance_norm), PIXELS, None),
    "an instance norm after small weights": (network(gain=0.02, after=instance_norm), UNIT(PIXELS), None),
    "normal noise": (MODEL, NOISE * 1.1 - 0.4, IMAGENET(255 * IMAGENET(PIXELS))),
    "metadata": (STATES_SIGNED, DARK_START, UNIT(PIXELS)),
    "metadata, and bright pictures": (STATES_SIGNED, SIGNED(160 + PIXELS * 0.37), PIXELS),
    "its own rescaling": (network(before=standardizing(127.5, 127.5)), PIXELS, UNIT(PIXELS)),
    "its own mean and std": (network(before=standardizing([0.5] * 3, 0.25)), UNIT(PIXELS), IMAGENET(PIXELS)),
    "zeros": (MODEL, np.concatenate([0 * PIXELS] * 3 + [UNIT(PIXELS)]), 0 * PIXELS),
}


@pytest.mark.parametrize(("model", "right", "wrong"), CASES.values(), ids=CASES)
def test_wrong_samples_are_refused_and_right_ones_get_no_word(model, right, wrong):
    assert finding(model, right) == "taken"
    assert wrong is None or finding(model, wrong) == "refused"


def test_a_model_that_works_alike_at_any_scale_gets_only_a_warning():
    assert finding(network(bias=0.02, ends="picture"), PIXELS) == "warned"


def test_raw_features_are_refused_if_they_leave_a_classifier_one_answer():
    net = Net()
    features = net.normal(32, 1, 6)
    model = net.model(net.softmax(net.dense(net.feed("x", values=features), weights=net.normal(4, 6, scale=2))))
    assert finding(model, features) == "taken"
    assert finding(model, features * 100 + np.float32([9e3, 0, 0, 0, 0, 0])) == "refused"


@pytest.mark.parametrize("path", outside.each("**/calibration.npz", lambda path: path.parent.name))
def test_the_samples_of_outside_models_raise_no_alarm(path):
    samples = Samples(read_model(path.with_name("model.tflite")), path)
    samples.head()
    assert not samples.doubts


@pytest.fixture
def _files(folder):
    Path("model.tflite").write_bytes(MODEL)
    np.save("right.npy", UNIT(PIXELS))
    np.save("wrong.npy", PIXELS)
    for number, pixels in enumerate(PIXELS):
        Path(f"photos/{number % 6}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[0].astype(np.uint8)).save(f"photos/{number % 6}/{number}.png")
    Path("int8.tflite").write_bytes(ai_quant.quantize(MODEL, STATIC, "right.npy").quantized_model)


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(
    ("data", "message", "remedy"),
    [
        ("photos", "--normalize imagenet", "--scale 1/255"),
        ("synthetic", "--normalize imagenet", "--scale 1/255"),
        ("wrong.npy", "wrongly scaled", "--trust-data"),
    ],
    ids=["photos", "synthetic", "wrong"],
)
@pytest.mark.parametrize(
    "command",
    [
        f"quantize model.tflite -r {STATIC} -o out",
        "quantize model.tflite --io int8 --effort quick -o out",
        "quantize model.tflite --target tflite-micro --effort quick -o out",
        "calibrate model.tflite -o out",
        "tune model.tflite --min-snr 1 --effort quick -o out",
        f"explain model.tflite -r {STATIC}",
    ],
)
def test_each_command_refuses_and_names_the_way_out(cli, command, data, message, remedy):
    assert message in cli(f"{command} -d {data}", 2)[1]
    assert not Path("out").exists()
    if "effort" not in command:
        cli(f"{command} -d {data} {remedy}")


@pytest.mark.usefixtures("_files")
def test_compare_and_batches_refuse_too(cli):
    assert "--normalize" in cli("compare model.tflite int8.tflite -d photos", 2)[1]
    assert "wrongly scaled" in cli("compare model.tflite int8.tflite -d wrong.npy", 2)[1]
    cli("compare model.tflite int8.tflite -d wrong.npy --trust-data --layers 0")
    with pytest.raises(DataError, match="--normalize"):
        ai_quant.compare(MODEL, MODEL, "photos", labels=[0] * 16)
    assert ai_quant.compare(MODEL, MODEL, "photos", layers=False).score is None
    assert ai_quant.compare(MODEL, MODEL, ImageFolder("photos", scale=1 / 255), layers=False).score
    data = ["photos", "wrong.npy", {"path": "synthetic", "range": [0, 1]}, "wrong.npy"]
    jobs = [{"model": "model.tflite", "data": own, "name": f"{n}", "trust_data": n == 3} for n, own in enumerate(data)]
    found = ai_quant.run_batch({"version": 1, "recipe": STATIC, "jobs": jobs}, workers=1).jobs
    assert "--normalize" in found[0].error and "wrongly scaled" in found[1].error
    assert not found[2].error and not found[3].error


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize("recipe", ["auto", "weight_only_wi8_afp32"])
def test_a_result_without_ranges_is_judged_by_its_worst_scaling(recipe):
    result = ai_quant.quantize(MODEL, recipe, "photos")
    assert "static" not in {row["mode"] for row in result.report.explanation.to_json()["ops"]}
    snrs = [litert.worst_snr(MODEL, result, {"x": scaled(np.floor(PIXELS))}) for scaled in (UNIT, SIGNED)]
    # Under auto, the verdict reads only the samples that the search left alone.
    assert result.report.snr_db == pytest.approx(min(snrs), abs=1 if recipe == "auto" else 0.2)
    assert recipe == "auto" or abs(snrs[0] - snrs[1]) > 0.5
    assert "in the worst of 2 scalings" in str(result.report).splitlines()[0]


@pytest.mark.usefixtures("_files")
def test_streams_and_recovery_are_no_way_around():
    recovering = {"recovery": "bias", "recipe": "weight_only_wi4_afp32"}
    for options, data, message in (
        ({"recipe": STATIC}, iter([Path("photos")]), "--normalize"),
        ({"recipe": STATIC}, lambda: iter(PIXELS), "wrongly scaled"),
        ({}, iter(PIXELS), "wrongly scaled"),
        (recovering, PIXELS, "wrongly scaled"),
    ):
        with pytest.raises(DataError, match=message):
            ai_quant.quantize(MODEL, data=data, **options)
    unaffected = ai_quant.quantize(MODEL, "dynamic_wi8_afp32", PIXELS)
    assert any("wrongly scaled" in warning for warning in unaffected.warnings)
    assert unaffected.report.verdict.outcome != "kept"


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(("mean", "std", "white"), [(0, 255, 255), (127.5, 127.5, 255), ([0.5] * 3, 0.25, 1)])
def test_a_model_that_scales_its_own_pixels_needs_no_flag(mean, std, white):
    model = network(before=standardizing(mean, std))
    values, samples = columns(model, "photos")
    assert values["x"].max() == white and values["x"].min() == 0 and not samples.warnings
    assert ai_quant.calibrate(model, "photos").ranges["x"] == (0, white)


def test_synthetic_features_need_a_range_for_static_ops_only():
    model, _ = two_layers()
    with pytest.raises(DataError, match="--range"):
        ai_quant.quantize(model, STATIC, "synthetic")
    assert ai_quant.quantize(model, "dynamic_wi8_afp32", "synthetic").quantized_model


def as_first_release(path):
    content = json.loads(Path(path).read_text())
    del content["metadata"]["ai_quant.provenance"]
    Path(path).write_text(json.dumps(content))


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(
    ("model", "options", "is_old", "message"),
    [
        (network(last=1.01), "-d right.npy", False, "other weights"),
        (network(last=1.01), "-d right.npy", True, "another file"),
        (MODEL, "-d synthetic --range 0,1", False, "synthetic samples"),
        (MODEL, "-d right.npy -d alike.npy", False, "doubtful samples (the samples hardly differ"),
        (MODEL, "-d wrong.npy --trust-data", True, "is wrongly scaled"),
    ],
    ids=range(5),
)
def test_unfit_statistics_are_refused(cli, model, options, is_old, message):
    Path("other.tflite").write_bytes(model)
    np.save("alike.npy", UNIT(PIXELS[[0] * 8]))
    cli(f"calibrate other.tflite {options} -o s.json")
    if is_old:
        as_first_release("s.json")
    for command in (f"quantize model.tflite -r {STATIC} -o out", "explain model.tflite"):
        error = cli(f"{command} --stats s.json", 2)[1]
        assert "s.json" in error and message in error
        cli(f"{command} --stats s.json --trust-data")
    if model is MODEL:
        merged = ai_quant.calibrate(MODEL, "right.npy").merge("s.json")
        with pytest.raises(DataError, match=message.split()[0]):
            ai_quant.quantize(MODEL, STATIC, stats=merged)


@pytest.mark.usefixtures("_files")
def test_fit_statistics_are_taken():
    expected = Path("int8.tflite").read_bytes()
    ai_quant.calibrate(MODEL, "right.npy").save("s.json")
    same_weights = model_bytes(replace(read_model(MODEL), description="exported again"))
    assert not ai_quant.quantize(same_weights, STATIC, stats="s.json").warnings
    assert ai_quant.calibrate(same_weights, "right.npy").merge("s.json").sample_count == 32
    assert ai_quant.quantize(MODEL, STATIC, stats=ai_quant.calibrate(MODEL, PIXELS, trust_data=True)).quantized_model
    as_first_release("s.json")
    assert ai_quant.quantize(MODEL, STATIC, stats="s.json").quantized_model == expected


def test_a_changed_head_of_a_large_model_is_other_weights():
    def model(head):
        net = Net()
        hidden = net.dense(net.dense(net.feed("x", (1, 1024)), 1024), 1024)
        return net.model(net.dense(hidden, weights=head * net.normal(1, 1024))), net.data

    with pytest.raises(DataError, match="other weights"):
        ai_quant.quantize(model(2)[0], STATIC, stats=ai_quant.calibrate(*model(1)))


@pytest.mark.usefixtures("_files")
def test_scripts_for_litert_quantizer_get_a_warning_and_their_files_a_record():
    data = {"serving_default": [{"x": pixels} for pixels in PIXELS]}
    quantizer, calibrator = ai_quant.Quantizer(MODEL, STATIC), Calibrator(MODEL)
    with pytest.warns(QuantizationWarning, match="wrongly scaled"):
        assert quantizer.quantize(quantizer.calibrate(data), enable_progress_report=False).quantized_model
    with pytest.warns(QuantizationWarning, match="wrongly scaled"):
        calibrator.calibrate(data)
    calibrator.save_calibration_result("s.json")
    with pytest.raises(DataError, match="doubtful samples"):
        ai_quant.quantize(MODEL, STATIC, stats="s.json")
    for calibrate in (quantizer.calibrate, calibrator.calibrate):
        for path, message in (("photos", "--normalize"), ("wrong.npy", "wrongly scaled")):
            with pytest.raises(DataError, match=message):
                calibrate(path)
