"""The verdict on accuracy: the first line of a report, which claims no more than was measured."""

import numpy as np
import pytest

import ai_quant
from ai_quant import SyntheticData
from tests.data.test_synthetic import picture_model
from tests.support.nets import Net, ints, two_layers

STATIC = "static_wi8_ai8"


def verdict(*arguments, **settings):
    report = ai_quant.quantize(*arguments, **settings).report
    values = report.to_json()
    assert str(report).splitlines()[0] == f"{values['verdict']}: {values['verdict_detail']}"
    return values


def test_each_kind_of_evidence_has_its_verdict():
    model, data = two_layers()
    measured = verdict(model, STATIC, data)
    assert measured["verdict"] == "accurate on your samples" and measured["worst_snr_db"] == measured["snr_db"]
    assert verdict(model, "dynamic_wi2c_afp32", data)["verdict"] == "inaccurate"
    unmeasured = verdict(model, "dynamic_wi8_afp32")
    assert (unmeasured["verdict"], unmeasured["worst_snr_db"]) == ("runs, accuracy unknown", None)
    guessed = verdict(model, "dynamic_wi8_afp32", "synthetic")
    assert guessed["verdict"] == "accurate on synthetic samples" and guessed["check"] == "verified"
    assert guessed["snr_db"] is None and guessed["synthetic_snr_db"] == {"y0": guessed["worst_snr_db"]}


def test_static_ranges_from_synthetic_samples_prove_something_only_for_pictures():
    assert verdict(two_layers()[0], STATIC, SyntheticData(range=(-1, 1)))["verdict"] == "runs, accuracy unknown"
    assert verdict(picture_model(), STATIC, SyntheticData(range=(0, 1)))["verdict"] == "accurate on synthetic samples"


def test_the_worst_output_decides():
    net = Net()
    x = net.feed("x", (1, 16))
    ruined = net.binary("SUB", net.binary("ADD", net.op("TANH", x), 1000.0), 1000.0)
    found = verdict(net.model(net.dense(x), ruined, net.dense(x)), STATIC, net.data)
    assert found["snr_db"] > 20 and found["verdict"] == "inaccurate" and '"y1"' in found["verdict_detail"]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_dead_part_makes_an_output_inaccurate(is_transposed):
    net = Net()
    x = net.feed("x", (1, 8, 16))
    joined = net.concat(net.binary("MUL", net.dense(x, 4), 600.0), net.op("LOGISTIC", net.dense(x, 1), name="score"))
    output = net.op("TRANSPOSE", joined, ints(0, 2, 1)) if is_transposed else net.reshape(joined, 1, 40)
    model = net.model(output)
    found = verdict(model, STATIC, net.data)
    assert found["worst_snr_db"] > 30 and found["verdict"] == "inaccurate" and '"score"' in found["verdict_detail"]
    assert verdict(model, "auto", net.data, effort="quick")["verdict"] == "accurate on your samples"


def test_a_dead_channel_withholds_the_word_accurate():
    net = Net()
    weights = net.normal(5, 16) * np.float32([[600], [600], [1], [600], [600]])
    found = verdict(net.model(net.dense(net.feed("x", (1, 8, 16)), weights=weights)), STATIC, net.data)
    assert found["verdict"] == "runs, accuracy unknown" and found["worst_slice"]["slice"] == "channel 2"


def test_samples_that_cannot_be_right_prove_nothing():
    model, data = two_layers()
    for samples, cause in ((data["x"][[0] * 16], "hardly differ"), (1e-5 * data["x"], "one answer")):
        found = verdict(model, STATIC, samples)
        assert found["worst_snr_db"] > 20 and found["verdict"] == "runs, accuracy unknown"
        assert any(cause in warning for warning in found["warnings"])


def test_samples_of_one_class_get_a_warning_but_sorted_classes_do_not():
    net = Net()
    model = net.model(net.softmax(net.dense(net.feed("x", (1, 4)), weights=4 * np.eye(4, dtype=np.float32))))
    samples = np.repeat(np.eye(4, dtype=np.float32), 40, axis=0) + net.normal(160, 4, scale=0.05)
    assert verdict(model, STATIC, samples)["verdict"] == "accurate on your samples"
    assert "one answer" in verdict(model, STATIC, samples[:40])["verdict_detail"]
