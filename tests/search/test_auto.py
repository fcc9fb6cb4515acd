"""The `auto` recipe, and the latency model behind it and behind the warning about slow results."""

import numpy as np
import pytest

import ai_quant
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.targets import latency
from ai_quant.recipes.settings import CPUS
from tests.pipeline.equalization.test_recovery import wide_layers
from tests.support import litert
from tests.support.nets import RELU, Net, options, two_layers

GOAL_DB = 30  # as the manual promises
STATIC = "static_wi8_ai8"


def modes(result):
    explanation = result.report.explanation if hasattr(result, "report") else result
    return {row.name: row.mode for row in explanation.real_ops}


def slowness(result):
    return [warning for warning in result.warnings if "slower than float" in warning]


@pytest.fixture(scope="module")
def mobile():
    """Narrow and depthwise layers, which int8 speeds up only with dot products."""
    net = Net(samples=8)
    x = net.conv(net.feed("x", (1, 32, 32, 3)), 16, activation=RELU, name="stem")
    for block in range(2):
        x = net.conv(net.depthwise(x, name=f"depthwise{block}"), 16, 1, activation=RELU, name=f"point{block}")
    return net.model(x), net.data


def with_offset():
    """A large offset rides on one tensor, so that int8 steps swamp its signal."""
    net = Net(samples=32)
    x = net.dense(net.dense(net.feed("x", (16, 128)), 128, name="first"), 128, name="second")
    x = net.binary(
        "SUB",
        net.binary("ADD", net.op("TANH", x), net.feed("z", (16, 128), 200, 201), name="high"),
        net.feed("w", (16, 128), 200, 201),
    )
    return net.model(net.dense(net.dense(x, 128, name="third"), 128, name="fourth")), net.data


def test_a_model_that_int8_suits_is_all_int8():
    model, data = two_layers()
    result = ai_quant.quantize(model, "auto", data)
    assert set(modes(result).values()) == {"static"}
    assert (
        litert.worst_snr(model, result, data)
        >= litert.worst_snr(model, ai_quant.quantize(model, STATIC, data), data) - 0.5
    )


@pytest.mark.parametrize(
    ("count", "hold_out", "is_held_out"), [(32, None, True), (31, None, False), (32, False, False)]
)
def test_auto_is_judged_on_samples_that_it_did_not_fit_or_says_so(count, hold_out, is_held_out):
    model, data = wide_layers(count)
    result = ai_quant.quantize(model, "auto", data, hold_out=hold_out, cpu="dot-product")
    assert (result.report.measurement.evidence.count == 4) == is_held_out
    assert ("helped to make it" in result.report.verdict.reason) != is_held_out
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


def test_only_the_ops_that_need_it_leave_int8():
    model, data = with_offset()
    assert litert.worst_snr(model, ai_quant.quantize(model, STATIC, data, allow_inaccurate=True), data) < 10
    result = ai_quant.quantize(model, "auto", data, cpu="dot-product")
    assert litert.worst_snr(model, result, data) >= GOAL_DB
    found = modes(result)
    assert found["high"] == "float"
    assert {found[name] for name in ("first", "second", "third", "fourth")} <= {"static", "dynamic"}
    assert "needs more precision" in str(result.report.explanation)
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model
    assert (
        ai_quant.quantize(model, "auto", iter(litert.feeds_of(data)), cpu="dot-product").quantized_model
        == result.quantized_model
    )


def test_weights_that_int8_ruins_become_float16():
    net = Net(samples=32)
    x = net.dense(net.feed("x", (1, 128)), 256, name="large")
    # Each row has one huge weight, on an input that is always zero.
    weights, values = net.normal(8, 16, scale=0.1), net.normal(32, 1, 16)
    weights[:, 0], values[..., 0] = 50, 0
    model = net.model(x, net.dense(net.feed("z", values=values), weights=weights, name="small"))
    result = ai_quant.quantize(model, "auto", net.data, recovery="none")
    assert modes(result)["small"] == "float16" != modes(result)["large"]
    assert "recovery" not in result.recipe
    assert litert.worst_snr(model, result, net.data) >= GOAL_DB
    assert len(result.quantized_model) <= 1.25 * len(
        ai_quant.quantize(model, STATIC, net.data, allow_inaccurate=True).quantized_model
    )


def test_an_integer_target_gets_int16_where_int8_fails():
    net = Net(samples=32)
    quiet = net.dense(net.feed("z", (1, 16)), name="quiet")
    loud = net.binary("ADD", net.op("TANH", net.dense(net.feed("x", (1, 16)))), 100.0, name="high")
    model = net.model(net.binary("SUB", loud, 100.0), quiet)
    result = ai_quant.quantize(model, "auto", net.data, target="ethos-u")
    assert not litert.float_ops(result) and set(litert.port_types(result)) == {"int8"}
    types = {row.name: row.result for row in result.report.explanation.real_ops}
    assert "int16" in types["high"] and "int16" not in types["quiet"]
    assert litert.worst_snr(model, result, net.data) >= GOAL_DB


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("given", ["data", "stats", "nothing"])
def test_auto_is_never_slower_than_float(mobile, cpu, given):
    model, data = mobile
    inputs = {"data": {"data": data}, "stats": {"stats": ai_quant.calibrate(model, data)}, "nothing": {}}[given]
    result = ai_quant.quantize(model, "auto", cpu=cpu, **inputs)
    before, after = (latency.model_seconds(read_model(m), cpu) for m in (model, result.quantized_model))
    assert after <= 1.02 * before and not slowness(result)
    assert all(row.is_quantized for row in result.report.explanation.real_ops)
    assert set(litert.port_types(result)) == {"float32"}
    assert litert.worst_snr(model, result, data) > 28
    if given == "stats":
        assert (set(modes(result).values()) == {"static"}) == (cpu == "dot-product")


@pytest.mark.parametrize("cpu", CPUS)
def test_without_data_ops_are_dynamic_only_where_that_is_fast(cpu):
    net = Net()
    features = net.conv(net.depthwise(net.conv(net.feed("x", (1, 8, 8, 3)), 128)), 64, name="deep")
    found = modes(ai_quant.explain(net.model(net.dense(net.reshape(features, 1, -1), 64)), cpu=cpu))
    assert found == {
        "conv": "weight-only" if cpu == "avx2" else "dynamic",
        "depthwise": "weight-only",
        "deep": "dynamic",
        "reshape": "float",
        "dense": "dynamic",
    }


@pytest.mark.parametrize(
    ("recipe", "named"),
    [
        ("static_wi8_ai16", 'CONV_2D "stem"'),
        ("dynamic_wi8_afp32", 'CONV_2D "point0"'),
        ("weight_only_wi4_afp32", '"stem"'),
    ],
)
@pytest.mark.parametrize("cpu", CPUS)
def test_a_slow_result_gets_a_warning_that_names_the_ops(mobile, recipe, named, cpu):
    (warning,) = slowness(ai_quant.quantize(*mobile[:1], recipe, mobile[1], cpu=cpu))
    assert named in warning


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("fp16", {}),
        ("weight_only_wi8_afp32", {}),
        (STATIC, {"cpu": "dot-product"}),
        ("static_wi8_ai16", {"target": "ethos-u"}),
    ],
)
def test_no_warning_where_it_is_as_fast_or_for_other_hardware(mobile, recipe, settings):
    assert not slowness(ai_quant.quantize(*mobile[:1], recipe, mobile[1], **settings))


def test_time_grows_with_the_work():
    def seconds(side):
        net = Net()
        return latency.model_seconds(read_model(net.model(net.conv(net.feed("x", (1, side, side, 32)), 32))))

    assert seconds(32) / seconds(16) == pytest.approx(4, rel=0.1)
    assert np.isclose(seconds(32), 32 * 32 * 32 * 32 * 9 / 40e9, rtol=0.5)  # some 40 multiplications a nanosecond


def with_trained_range(pair=True):
    """`with_offset`, with a layer between two trained ranges in front."""

    def trained(x):
        return net.op("FAKE_QUANT", x, options=options("FakeQuant", min=-2.0, max=2.0, numBits=8)) if pair else x

    net = Net(samples=32)
    x = trained(net.dense(trained(net.feed("x", (16, 128))), 128, name="first"))
    high = net.binary("ADD", net.op("TANH", x), net.feed("z", (16, 128), 200, 201), name="high")
    return net.model(net.dense(net.binary("SUB", high, net.feed("w", (16, 128), 200, 201)), 128, name="last")), net.data


@pytest.mark.parametrize("pin", ["training", "training, without data", "override"])
def test_auto_searches_around_what_is_pinned(pin):
    model, data = with_trained_range(pair=pin != "override")
    overrides = {"first": {"min": -2, "max": 2}} if pin == "override" else None
    given = None if "without data" in pin else data
    result = ai_quant.quantize(model, "auto", given, overrides=overrides, cpu="dot-product")
    assert (modes(result)["first"], modes(result)["high"]) == ("static", "float")
    assert litert.worst_snr(model, result, data) > 28
    assert ai_quant.quantize(model, result.recipe, given).quantized_model == result.quantized_model


def test_auto_rather_grows_than_writes_an_inaccurate_model():
    net = Net(samples=32)
    # Each row has one huge weight, on an input that is always zero.
    weights, values = net.normal(64, 64, scale=0.1), net.normal(32, 1, 64)
    weights[:, 0], values[..., 0] = 50, 0
    model = net.model(net.dense(net.feed("x", values=values), weights=weights))
    assert litert.worst_snr(model, ai_quant.quantize(model, "auto", net.data, recovery="none"), net.data) > 30


@pytest.mark.parametrize("has_data", [False, True])
def test_a_tied_table_is_stored_once_in_whatever_precision(has_data):
    net = Net(samples=48)
    rows = net.normal(4000, 64)
    rows[:, :2] *= 30
    table = net.const(rows, "table")
    ids = net.feed("ids", values=net.random.integers(0, 4000, (48, 4)).astype(np.int32))
    hidden = net.op("TANH", net.dense(net.binary("MUL", net.op("EMBEDDING_LOOKUP", ids, table), np.float32([0.1])), 64))
    model = net.model(net.op("FULLY_CONNECTED", hidden, table, None, options=options("FullyConnected")))
    result = ai_quant.quantize(model, data=net.data if has_data else None, cpu="avx2")
    assert len(result.quantized_model) < 0.55 * len(model)
