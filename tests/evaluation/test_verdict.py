"""The verdict: the first line of a report, which claims no more than was measured, and what follows from it."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant import SyntheticData
from ai_quant.errors import InaccurateError
from ai_quant.evaluation.tasks.loss import AGREEMENT, paired_drop, share_lost
from ai_quant.evaluation.tasks.margins import Changes, expected_changes, narrowed
from tests.data.test_synthetic import picture_model
from tests.support import litert
from tests.support.nets import Net, ints, two_layers

STATIC = "static_wi8_ai8"
HOPELESS = "dynamic_wi2c_afp32"


def verdict(*arguments, **settings):
    report = ai_quant.quantize(*arguments, allow_inaccurate=True, **settings).report
    values = report.to_json()
    assert str(report).splitlines()[0] == f"{values['verdict']}: {values['verdict_detail']}"
    return values


def regression(count=100):
    net = Net(samples=count)
    return net.model(net.dense(net.dense(net.dense(net.feed("x", (1, 32)), 32), 32), 8)), net.data


def classifier(count=200, noise=0.5):
    """A model that finds the nearest of ten patterns, with its samples and their labels."""
    net = Net()
    patterns = net.normal(10, 32)
    labels = np.arange(count) % 10
    model = net.model(net.softmax(net.dense(net.feed("x", (1, 32)), weights=patterns / 4, bias=None)))
    return model, patterns[labels] + net.normal(count, 32, scale=noise), labels


def test_the_three_outcomes_and_their_figures():
    model, data = regression()
    found = [verdict(model, recipe, data) for recipe in (STATIC, "dynamic_wi4_afp32", HOPELESS)]
    assert [own["verdict"] for own in found] == ["kept", "degraded", "ruined"]
    for own in found:
        assert own["loss"]["low"] < own["loss"]["points"] < own["loss"]["high"] and own["samples"] == 100


def test_without_real_samples_nothing_is_kept():
    model, _ = two_layers()
    unmeasured = verdict(model, "dynamic_wi8_afp32")
    assert (unmeasured["verdict"], unmeasured["worst_snr_db"]) == ("undecided", None)
    guessed = verdict(model, "dynamic_wi8_afp32", "synthetic")
    assert guessed["verdict"] == "undecided" and guessed["check"] == "verified"
    assert guessed["snr_db"] is None and guessed["synthetic_snr_db"] == {"y0": guessed["worst_snr_db"]}
    assert verdict(picture_model(), STATIC, SyntheticData(range=(0, 1)))["verdict"] == "undecided"


@pytest.mark.parametrize("count", [1, 4, 16])
@pytest.mark.parametrize("recipe", [STATIC, "auto", "static_wi8_ai8_best"])
def test_samples_that_made_a_result_cannot_vouch_for_it(recipe, count):
    model, data = regression(count)
    found = verdict(model, recipe, data, effort="quick")
    assert found["verdict"] != "kept" or "held-out" in found["verdict_detail"]
    assert count > 4 or "helped to make it" in found["verdict_detail"]


def test_too_few_samples_say_how_many_would_tell():
    model, samples, _ = classifier(noise=2)
    few = verdict(model, "dynamic_wi8_afp32", samples[:3])
    assert few["verdict"] == "undecided" and f"about {few['samples_needed']} samples" in few["verdict_detail"]
    assert verdict(model, "dynamic_wi8_afp32", samples[: few["samples_needed"]])["verdict"] == "kept"


def test_the_worst_output_decides():
    net = Net()
    x = net.feed("x", (1, 16))
    ruined = net.binary("SUB", net.binary("ADD", net.op("TANH", x), 1000.0), 1000.0)
    found = verdict(net.model(net.dense(x), ruined, net.dense(x)), STATIC, net.data)
    assert found["snr_db"] > 20 and found["verdict"] == "ruined" and '"y1"' in found["verdict_detail"]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_dead_part_ruins_an_output(is_transposed):
    net = Net(samples=64)
    x = net.feed("x", (1, 8, 16))
    joined = net.concat(net.binary("MUL", net.dense(x, 4), 600.0), net.op("LOGISTIC", net.dense(x, 1), name="score"))
    output = net.op("TRANSPOSE", joined, ints(0, 2, 1)) if is_transposed else net.reshape(joined, 1, 40)
    model = net.model(output)
    found = verdict(model, STATIC, net.data)
    assert found["worst_snr_db"] > 30 and found["verdict"] == "ruined" and '"score"' in found["verdict_detail"]
    assert verdict(model, "auto", net.data, effort="quick")["verdict"] == "kept"


def test_a_dead_channel_degrades_an_output():
    net = Net()
    weights = net.normal(5, 16) * np.float32([[600], [600], [1], [600], [600]])
    found = verdict(net.model(net.dense(net.feed("x", (1, 8, 16)), weights=weights)), STATIC, net.data)
    assert found["verdict"] == "degraded" and found["worst_slice"]["slice"] == "channel 2"


@pytest.mark.parametrize("offset", [1e3, 1e4])
def test_an_offset_is_no_signal(offset):
    net = Net(samples=64)
    model = net.model(net.binary("ADD", net.dense(net.feed("x", (1, 16))), offset))
    found = verdict(model, STATIC, net.data)
    assert found["worst_snr_db"] > 45 and found["verdict"] == "ruined"
    result = ai_quant.quantize(model, "auto", net.data)
    assert result.report.verdict.outcome == "kept"
    assert np.abs(litert.run(result, net.data)["y0"] - litert.run(model, net.data)["y0"]).max() < 0.1


def test_one_huge_sample_hides_no_others():
    model, data = regression()
    data["x"][7] *= 3000
    found = verdict(model, STATIC, data, trust_data=True)
    assert found["worst_snr_db"] > 20 and found["verdict"] == "ruined"


def test_samples_come_from_all_over_a_sorted_set():
    net = Net()
    weights = np.hstack([np.sign(net.normal(8, 16)), net.normal(8, 16, scale=0.2)]).astype(np.float32)
    model = net.model(net.dense(net.feed("x", (1, 32)), weights=weights, bias=None))
    samples = net.normal(6000, 32)
    samples[:2500, 16:] = samples[2500:, :16] = 0  # only the later ones meet the weights that round to nothing
    assert verdict(model, HOPELESS, samples[:2500])["verdict"] == "kept"
    found = verdict(model, HOPELESS, samples)
    assert found["verdict"] in ("degraded", "ruined") and found["samples"] < 6000


def test_samples_that_cannot_be_right_prove_nothing():
    model, data = regression()
    for samples, cause in ((data["x"][[0] * 64], "hardly differ"), (1e-7 * data["x"], "one answer")):
        found = verdict(model, STATIC, samples)
        assert found["worst_snr_db"] > 20 and found["verdict"] == "undecided"
        assert any(cause in warning for warning in found["warnings"])


def test_samples_of_one_class_get_a_warning_but_sorted_classes_do_not():
    net = Net()
    model = net.model(net.softmax(net.dense(net.feed("x", (1, 4)), weights=4 * np.eye(4, dtype=np.float32))))
    samples = np.repeat(np.eye(4, dtype=np.float32), 40, axis=0) + net.normal(160, 4, scale=0.05)
    assert verdict(model, STATIC, samples)["verdict"] == "kept"
    assert "one answer" in verdict(model, STATIC, samples[:40])["verdict_detail"]


@pytest.mark.parametrize("recipe", [STATIC, "dynamic_wi4_afp32", HOPELESS])
def test_quantize_and_compare_agree_and_use_the_labels_of_the_data(recipe):
    model, samples, labels = classifier(noise=2)
    data = {"x": samples, "labels": labels}
    result = ai_quant.quantize(model, recipe, data, allow_inaccurate=True)
    assert ai_quant.compare(model, result, data, layers=False).verdict == result.report.verdict
    values = result.report.to_json()
    for key, own in (("float_accuracy", model), ("accuracy", result)):
        assert values[key] == pytest.approx(np.mean(litert.run(own, {"x": samples})["y0"].argmax(-1).ravel() == labels))


def test_a_ruined_result_is_not_written_but_the_error_carries_it(tmp_path):
    model, data = regression()
    output = tmp_path / "out.tflite"
    output.write_bytes(b"the last good one")
    with pytest.raises(InaccurateError, match=r"ruined.*nothing was written") as caught:
        ai_quant.quantize(model, HOPELESS, data, output=output, overwrite=True)
    assert list(tmp_path.iterdir()) == [output] and output.read_bytes() == b"the last good one"
    allowed = ai_quant.quantize(model, HOPELESS, data, allow_inaccurate=True)
    assert caught.value.result.quantized_model == allowed.quantized_model
    assert "allow" not in json.dumps(allowed.recipe)


def test_the_commands_fail_a_ruined_result_but_the_peers_writes_it(folder, cli):
    line = f"quantize model.tflite -r {HOPELESS} -d data.npz -o out.tflite"
    values, error = cli(f"{line} --json", 1)
    assert values["verdict"] == "ruined" and "--allow-inaccurate" in error
    cli(f"{line} --allow-inaccurate --min-snr -50", 1)
    assert not Path("out.tflite").exists()
    cli(f"{line} --allow-inaccurate")
    cli("compare model.tflite out.tflite -d data.npz")
    cli("compare model.tflite out.tflite -d data.npz --min-snr -50", 1)
    batch = f"batch model.tflite -r {HOPELESS} -r {STATIC} -d data.npz --workers 1"
    assert "1 of 2 jobs failed" in cli(batch, 1)[1]
    cli(f"{batch} --allow-inaccurate")
    quantizer = ai_quant.Quantizer("model.tflite", HOPELESS)
    assert quantizer.quantize().quantized_model == Path("out.tflite").read_bytes()


@pytest.mark.parametrize("has_labels", [False, True])
def test_the_gates(has_labels):
    model, samples, labels = classifier(400, noise=2.5)
    options = {"labels": labels} if has_labels else {}
    result = ai_quant.quantize(model, "dynamic_wi4_afp32", samples, max_drop=15, min_snr=5, **options)
    before, after = (litert.run(own, {"x": samples})["y0"].argmax(-1).ravel() for own in (model, result))
    truth = labels if has_labels else before
    drop = 100 * (np.mean(before == truth) - np.mean(after == truth))
    assert result.report.verdict.drop.points == pytest.approx(drop) and drop > 0
    for gate, cause in (({"max_drop": drop / 2}, "over the limit"), ({"min_snr": 60}, "under the goal")):
        with pytest.raises(InaccurateError, match=cause):
            ai_quant.quantize(model, "dynamic_wi4_afp32", samples, **gate, **options)
        assert cause in ai_quant.compare(model, result, samples, layers=False, **gate, **options).failure


@pytest.mark.parametrize("gate", [{"max_drop": 50}, {"min_snr": 0}])
def test_no_gate_passes_without_evidence(gate):
    model, samples, labels = classifier()
    result = ai_quant.quantize(model, "fp16")
    for evidence in ({}, {"data": "synthetic"}, {"data": samples, "labels": (labels + 1) % 10}):
        assert "no gate can pass" in ai_quant.compare(model, result, layers=False, **evidence, **gate).failure
        with pytest.raises(InaccurateError, match="no gate can pass"):
            ai_quant.quantize(model, "fp16", **evidence, **gate)
    assert ai_quant.compare(model, result, samples, labels=labels, layers=False, **gate).failure is None


@pytest.mark.parametrize("count", [30, 100])
@pytest.mark.parametrize("share", [0.02, 0.1])
def test_the_intervals_hold_the_truth(count, share):
    rng = np.random.default_rng(0)
    misses = np.zeros(3)
    for _ in range(300):
        lost, won = rng.multinomial(count, [2 * share, share, 1 - 3 * share])[:2]
        counted = share_lost(AGREEMENT, "", rng.random(count) < share, np.ones(count))
        margins = rng.uniform(0, 1, count)
        expected = expected_changes(margins, rng.normal(0, share * np.sqrt(2 * np.pi), count), count)
        highs = paired_drop("", lost, won, count).high, counted.high, expected.points * expected.factor
        misses += np.array(highs) < 100 * share
        assert max(highs) < 100 * share + 300 / np.sqrt(count)
    assert misses.max() < 0.08 * 300


@pytest.mark.parametrize("is_function", [False, True])
def test_a_stream_that_repeats_for_ever_is_judged_on_its_start(is_function):
    model, data = regression()

    def endless():
        for number in itertools.count():
            assert number < 5000
            yield {"x": data["x"][number % len(data["x"])]}

    assert verdict(model, "dynamic_wi8_afp32", endless if is_function else endless())["verdict"] == "kept"


@pytest.mark.parametrize("changed", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("expected", [0.5, 2, 4, 8])
def test_no_interval_ends_at_its_own_estimate(changed, expected):
    counted = share_lost(AGREEMENT, "agreement", np.arange(100) < changed, np.ones(100))
    loss = narrowed(counted, Changes(expected, 1.4))
    assert counted.low <= loss.low < loss.points < loss.high <= counted.high
