import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ai_quant
from ai_quant.errors import DataError, RecipeError
from ai_quant.pipeline.calibration.histograms import Histogram
from ai_quant.pipeline.calibration.statistics import Statistics
from tests.support import litert, rules
from tests.support.nets import Net


def with_method(method=None, regex=".*", bits=8, **params):
    rule = rules.static(bits, regex=regex)
    named = {"range_method": method} if method else {}
    rule["op_config"]["activation_tensor_config"]["algorithm_params"] = named | params
    return rule


@pytest.fixture(scope="module")
def tailed():
    """Laplace noise, and a few values far beyond it."""
    net = Net()
    values = net.random.laplace(size=(16, 64, 128)).astype(np.float32)
    values[3, 0, 0], values[9, 1, 1] = 60, -50
    model = net.model(net.dense(net.dense(net.feed("x", values=values), name="first"), name="second"))
    return model, net.data


def span(model, layer=0, side="inputs"):
    (scale,), (zero,) = getattr(litert.ops(model, "FULLY_CONNECTED")[layer], side)[0].qparams
    return (-128 - zero) * scale, (127 - zero) * scale


@pytest.mark.parametrize("percentile", [99, 99.9, 100])
def test_percentile_is_numpys(tailed, percentile):
    model, data = tailed
    found = span(ai_quant.quantize(model, [with_method(percentile=percentile)], data))
    expected = np.percentile(data["x"], [100 - percentile, percentile])
    assert found == pytest.approx(expected, abs=0.03 + np.ptp(expected) / 255)


def test_mse_is_near_the_least_squared_error(tailed):
    model, data = tailed

    def error(low, high):
        step = (high - low) / 255
        return np.mean((np.rint(np.clip(data["x"], low, high) / step) * step - data["x"]) ** 2)

    least = min(error(-50 * a, 60 * b) for a in np.linspace(0.2, 1, 9) for b in np.linspace(0.2, 1, 9))
    found = error(*span(ai_quant.quantize(model, [with_method("MSE")], data)))
    assert found < 1.03 * least
    assert found < 0.8 * error(-50, 60)


def test_entropy_drops_the_outliers_and_keeps_the_bulk(tailed):
    model, data = tailed
    result = ai_quant.quantize(model, [with_method("entropy")], data)
    low, high = span(result)
    assert -25 < low < -5 and 5 < high < 25
    assert litert.worst_snr(model, result, {"x": data["x"][:3]}) > 27


def test_moving_average_is_the_peers(tailed):
    model, data = tailed
    ends = np.stack([data["x"].min((1, 2)), data["x"].max((1, 2))], 1)
    average = ends[0]
    for latest in ends[1:]:
        average = 0.95 * average + 0.05 * latest
    assert span(ai_quant.quantize(model, [with_method("moving_average")], data)) == pytest.approx(average, abs=0.06)


def test_each_rule_has_its_own_method(tailed):
    model, data = tailed
    plain = ai_quant.quantize(model, [rules.static()], data)
    mixed = ai_quant.quantize(model, [rules.static(), with_method(regex="first", percentile=99)], data)
    assert span(mixed) == span(plain) and span(mixed, 1, "outputs") == span(plain, 1, "outputs")
    assert np.ptp(span(mixed, 0, "outputs")) < 0.7 * np.ptp(span(plain, 0, "outputs"))
    assert not mixed.warnings


@pytest.mark.parametrize("method", ["mse", "entropy"])
def test_sixteen_bits_need_no_clipping(tailed, method):
    model, data = tailed
    assert litert.worst_snr(model, ai_quant.quantize(model, [with_method(method, bits=16)], data), data) > 40


@pytest.mark.parametrize("method", ["percentile", "mse", "entropy", "moving_average"])
def test_saved_and_merged_statistics_give_the_same_model(tailed, tmp_path, method):
    model, data = tailed
    recipe = [with_method(method)]
    for name, part in (("a", slice(5)), ("b", slice(5, None))):
        ai_quant.calibrate(model, {"x": data["x"][part]}, recipe).save(tmp_path / name)
    merged = ai_quant.quantize(model, recipe, stats=Statistics.load(tmp_path / "a").merge(tmp_path / "b"))
    assert merged.quantized_model == ai_quant.quantize(model, recipe, data).quantized_model


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=2, max_size=12), st.integers(1, 11))
def test_histograms_merge_exactly(values, cut):
    values, cut = np.array(values, np.float32), min(cut, len(values) - 1)
    whole, parts = Histogram.of(values), Histogram.of(values[:cut]).then(Histogram.of(values[cut:]))
    again = Histogram.from_entry(json.loads(json.dumps({k: v.tolist() for k, v in parts.to_entry().items()})))
    assert (again.exponent, again.zeros) == (whole.exponent, whole.zeros)
    assert np.array_equal(again.counts, whole.counts)


@pytest.mark.parametrize(
    "damage", [None, {"histogram": "x"}, {"histogram_layout": [9, 99999, 0, 1]}, {"histogram": [-1]}]
)
def test_statistics_without_sound_histograms_are_refused(tailed, damage):
    model, data = tailed
    made = ai_quant.calibrate(model, data, [with_method("mse")] if damage else "static_wi8_ai8")
    with pytest.raises(DataError, match="calibrate with this recipe"):
        ai_quant.quantize(model, [with_method("mse")], stats={k: v | (damage or {}) for k, v in made.items()})


@pytest.mark.parametrize(
    ("rule", "message"),
    [(with_method("entrophy"), 'rule 1.*range_method.*"entropy"'), (with_method(percentile=0.9999), "such as 99.99")],
)
def test_mistakes_name_the_rule(tailed, rule, message):
    with pytest.raises(RecipeError, match=message):
        ai_quant.quantize(tailed[0], [rule], tailed[1])


@pytest.mark.parametrize("method", ["percentile", "mse", "entropy", "moving_average"])
def test_masks_keep_their_floor(method):
    net = Net()
    mask = np.triu(np.full((8, 8), np.finfo(np.float32).min, np.float32), 1)
    model = net.model(net.softmax(net.binary("ADD", net.feed("x", (32, 8, 8)), mask)))
    assert litert.worst_snr(model, ai_quant.quantize(model, [with_method(method)], net.data), net.data) > 30
