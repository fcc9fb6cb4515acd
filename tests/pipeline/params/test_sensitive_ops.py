"""What integers would ruin stays float, or is named: phases, counts, clipped results and local moments."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import ai_quant
from tests.search.test_auto import modes
from tests.support import litert
from tests.support.nets import VALID, Net, options

STATIC, DYNAMIC = "static_wi8_ai8", "dynamic_wi8_afp32"


def fragile_ops(result):
    return {warning.split()[0] for warning in result.warnings if " is fragile, as " in warning}


def quantized_with_a_head(net, features, recipe=STATIC):
    """The result for a model that ends in a dense layer, which must be quantized, and its worst SNR."""
    model = net.model(net.dense(features, 16, name="head"))
    result = ai_quant.quantize(model, recipe, net.data)
    assert modes(result)["head"] != "float"
    return result, litert.worst_snr(model, result, net.data)


FREQUENCIES = np.geomspace(1, 1e-3, 16, dtype=np.float32)[None]
PHASES = {
    "steps": lambda net: net.binary("MUL", net.feed("t", (1, 1), 0, 999), FREQUENCIES),
    "unit times": lambda net: net.binary("MUL", net.binary("MUL", net.feed("t", (1, 1), 0, 1), 1e3), FREQUENCIES),
    "positions": lambda net: net.binary(
        "MUL", net.op("CAST", net.feed("t", values=net.random.integers(0, 2048, (16, 1, 1), np.int32))), FREQUENCIES
    ),
    "an input": lambda net: net.feed("t", (1, 16), 0, 500),
    "a small layer": lambda net: net.dense(net.feed("t", (1, 3)), weights=net.normal(16, 3, scale=60), bias=None),
    "a product": lambda net: net.matmul(net.feed("t", (1, 1), 0, 999), net.const(FREQUENCIES)),
    "an outer product": lambda net: net.matmul(net.feed("f", (16, 1), 0, 1), net.feed("t", (1, 4), 0, 999)),
    "a running sum": lambda net: net.op(
        "CUMSUM", net.feed("f", (1, 256), 0, 2), np.int32(1), options=options("Cumsum")
    ),
}


@pytest.mark.parametrize("kind", ["SIN", "COS"])
@pytest.mark.parametrize("phase", PHASES)
def test_a_wide_phase_stays_float(phase, kind):
    net = Net()
    result, snr = quantized_with_a_head(net, net.op(kind, PHASES[phase](net)))
    assert snr > 35 and fragile_ops(result) == {kind}


def test_a_narrow_phase_and_other_inputs_are_quantized():
    net = Net()
    wide, narrow = net.op("SIN", PHASES["steps"](net)), net.op("COS", net.binary("MUL", net.feed("x", (1, 16)), 3.0))
    result, snr = quantized_with_a_head(net, net.concat(wide, narrow))
    assert snr > 33 and fragile_ops(result) == {"SIN"} and litert.port_types(result) == ["float32", "int8", "int8"]


def test_a_table_of_frequencies_stays_float_without_samples():
    net = Net()
    result, snr = quantized_with_a_head(net, net.op("SIN", PHASES["a small layer"](net)), DYNAMIC)
    assert snr > 35 and fragile_ops(result) == {"SIN"}


def test_a_large_layer_before_a_wide_phase_keeps_its_integer_weights():
    net = Net()
    phase = net.dense(net.feed("x", (1, 64)), weights=net.normal(64, 64, scale=1.5), name="large")
    result, snr = quantized_with_a_head(net, net.op("SIN", phase))
    assert snr > 20 and modes(result)["large"] == "weight-only"


@pytest.mark.parametrize(("gain", "is_clipped"), [(1.0, False), (25.0, True)])
@pytest.mark.parametrize("is_last", [True, False])
def test_a_log_softmax_that_int8_would_clip_stays_float(gain, is_clipped, is_last):
    net = Net()
    y = net.op("LOG_SOFTMAX", net.dense(net.feed("x", (4, 16), -gain, gain), 32), name="log")
    model = net.model(y if is_last else net.reduce("SUM", y, 0))
    result = ai_quant.quantize(model, STATIC, net.data)
    assert (modes(result)["log"] == "float") == is_clipped == bool(fragile_ops(result))
    assert litert.worst_snr(model, result, net.data) > 33 and litert.port_types(result) == ["int8", "int8"]


def test_a_target_without_floats_gets_the_warning_alone():
    net = Net()
    model = net.model(net.op("LOG_SOFTMAX", net.dense(net.feed("x", (4, 16), -25, 25), 32), name="log"))
    result = ai_quant.quantize(model, STATIC, net.data, target={"version": 1, "name": "npu", "integer_only": True})
    assert modes(result)["log"] == "static" and fragile_ops(result) == {"LOG_SOFTMAX"}


WITH_AN_OUTLIER = np.float32([1] * 15 + [600])
COARSE = {
    "tiny scores": ("LOGISTIC", lambda net, x: net.binary("SUB", x, 7.0), "fixed"),
    "tiny values": ("TANH", lambda net, x: net.binary("MUL", x, 0.01), "fixed"),
    "a wide exponent": ("EXP", lambda net, x: net.binary("MUL", net.op("ABS", x), -WITH_AN_OUTLIER), "steps"),
}


@pytest.mark.parametrize("case", COARSE)
def test_a_function_that_int8_is_too_coarse_for_is_named_and_auto_mends_it(case):
    net = Net(samples=32)
    kind, argument, word = COARSE[case]
    model = net.model(net.op(kind, argument(net, net.dense(net.feed("x", (4, 16)), 16))))
    named = ai_quant.quantize(model, STATIC, net.data, allow_inaccurate=True)
    assert litert.worst_snr(model, named, net.data) < 20
    assert any(warning.startswith(kind) and "is fragile" in warning and word in warning for warning in named.warnings)
    assert litert.worst_snr(model, ai_quant.quantize(model, "auto", net.data, effort="quick"), net.data) > 28


@pytest.mark.parametrize("kind", ["LOGISTIC", "TANH"])
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_gate_does_not_spend_its_steps_where_it_is_flat(kind, is_moved):
    net = Net()
    x = net.dense(net.feed("x", (4, 16)), weights=net.normal(16, 16, scale=0.25) * WITH_AN_OUTLIER[:, None])
    model = net.model(net.op(kind, net.reshape(x, 8, 8) if is_moved else x))
    assert litert.worst_snr(model, ai_quant.quantize(model, STATIC, net.data), net.data) > 25


def test_a_difference_of_nearly_equal_values_is_named():
    net = Net()
    x = net.feed("x", (4, 16), 1000, 1010)
    model = net.model(net.dense(net.binary("SUB", x, net.reduce("MEAN", x, 1))))
    assert fragile_ops(ai_quant.quantize(model, STATIC, net.data, allow_inaccurate=True)) == {"SUB"}
    assert litert.worst_snr(model, ai_quant.quantize(model, "auto", net.data, effort="quick"), net.data) > 28


def blurred(net, x, *taps):
    """Each channel, filtered by each of the windows in turn."""
    for window in taps:
        table = options("DepthwiseConv2D", padding=VALID, depthMultiplier=1, strideW=1, strideH=1)
        margins = np.int32([[side // 2] * 2 for side in (1, *window.shape, 1)])
        weights = np.float32(window / window.sum())[None, ..., None].repeat(4, -1)
        x = net.op(
            "DEPTHWISE_CONV_2D",
            net.op("MIRROR_PAD", x, margins, options=options("MirrorPad")),
            weights,
            np.zeros(4, np.float32),
            options=table,
        )
    return x


BELL = np.array([[1.0, 2.7, 1.0]])
AVERAGES = {
    "box": lambda net, x: blurred(net, x, np.ones((3, 3))),
    "separable": lambda net, x: blurred(net, x, BELL, BELL.T),
    "convolution": lambda net, x: net.conv(
        x, 4, padding=VALID, weights=np.full((4, 3, 3, 4), 1 / 36, np.float32), bias=np.zeros(4, np.float32)
    ),
    "pool": lambda net, x: net.pool("AVERAGE_POOL_2D", x, 3, 1, padding=0),
    "mean": lambda net, x: net.reduce("MEAN", x, 1, 2),
}
SQUARES = {
    "MUL": lambda net, x: net.binary("MUL", x, x),
    "SQUARE": lambda net, x: net.op("SQUARE", x),
    "POW": lambda net, x: net.op("POW", x, 2.0),
}


def smooth_pictures(net):
    levels = net.random.uniform(0.2, 1, (16, 1, 1, 1, 1))
    return net.feed("x", values=np.float32(levels + net.normal(16, 1, 8, 8, 4, scale=0.03)))


@pytest.mark.parametrize("recipe", [DYNAMIC, STATIC, "weight_only_wi8_afp32"])
@pytest.mark.parametrize(("average", "square"), [*((a, "MUL") for a in AVERAGES), ("box", "SQUARE"), ("box", "POW")])
def test_a_variance_from_moments_stays_float(average, square, recipe):
    net = Net()
    x = smooth_pictures(net)
    has_filters = average not in ("pool", "mean")
    average, square = AVERAGES[average], SQUARES[square]
    variance = net.binary("SUB", average(net, square(net, x)), square(net, average(net, x)))
    result, snr = quantized_with_a_head(net, net.binary("MUL", variance, 500.0), recipe)
    assert snr > 28 and fragile_ops(result) == ({"SUB"} if has_filters or recipe == STATIC else set())


def test_learned_layers_of_that_form_are_left_dynamic():
    net = Net()
    x, factors = net.feed("x", (1, 32)), net.normal(8, 32)
    of_squares = net.dense(net.binary("MUL", x, x), weights=factors**2, bias=None)
    pairs = net.binary("SUB", net.op("SQUARE", net.dense(x, weights=factors, bias=None)), of_squares)
    result, snr = quantized_with_a_head(net, pairs, DYNAMIC)
    assert snr > 30 and not fragile_ops(result)


@pytest.mark.parametrize("kind", ["LOG", "RSQRT", "DIV"])
def test_a_layer_that_sums_powers_for_a_singular_op_is_not_dynamic(kind):
    net = Net()
    x = net.feed("x", values=net.normal(16, 1, 32) * np.geomspace(1, 0.01, 32, dtype=np.float32))
    bands = np.kron(np.eye(8), np.ones((1, 4))).astype(np.float32)
    energy = net.binary("ADD", net.dense(net.op("SQUARE", x), weights=bands, bias=None, name="bands"), 1e-6)
    y = net.binary("DIV", 1.0, net.op("SQRT", energy)) if kind == "DIV" else net.op(kind, energy)
    result, snr = quantized_with_a_head(net, y, DYNAMIC)
    assert snr > 30 and fragile_ops(result) == {kind} and modes(result)["bands"] != "dynamic"


def frames_of(net, counts):
    """Which of the tokens each frame copies."""
    ends = net.op("CUMSUM", counts, np.int32(1), options=options("Cumsum"))
    frames = np.arange(160, dtype=np.float32)[:, None]
    has_begun = net.op("GREATER_EQUAL", frames, net.binary("SUB", ends, counts), out="bool")
    return net.op("CAST", net.op("LOGICAL_AND", has_begun, net.op("LESS", frames, ends, out="bool"), out="bool"))


def bells_of(net, counts):
    ends = net.op("CUMSUM", counts, np.int32(1), options=options("Cumsum"))
    distances = net.binary("SUB", np.arange(160, dtype=np.float32)[:, None], net.binary("ADD", ends, -0.5))
    return net.op("EXP", net.binary("MUL", net.binary("MUL", distances, distances), -0.5))


def durations(net):
    return net.op("EXP", net.feed("x", (1, 40), 0, 2.5))


def seconds(net):
    return net.feed("x", (1, 40), 0, 5000)


def floor_of(net, x, period):
    return net.binary("MUL", net.op("FLOOR", net.binary("DIV", x, period)), period)


COUNTS = {
    **{
        kind: lambda net, kind=kind: frames_of(net, net.op(kind, durations(net))) for kind in ("ROUND", "CEIL", "FLOOR")
    },
    "FLOOR_DIV": lambda net: frames_of(net, net.op("FLOOR_DIV", net.binary("MUL", durations(net), 3.0), 2.0)),
    "clamped": lambda net: frames_of(net, net.op("MAXIMUM", net.op("ROUND", durations(net)), 2.0)),
    "at a pace": lambda net: frames_of(
        net, net.binary("MUL", net.op("ROUND", durations(net)), net.feed("pace", (1,), 0.8, 1.2))
    ),
    "given as integers": lambda net: frames_of(
        net, net.op("CAST", net.feed("x", values=net.random.integers(1, 12, (16, 1, 40), np.int32)))
    ),
    "soft frames": lambda net: bells_of(net, net.op("ROUND", durations(net))),
    "one hot": lambda net: net.op(
        "CAST", net.op("EQUAL", net.op("ROUND", net.feed("x", (8, 1), 0, 99)), np.float32(range(100)), out="bool")
    ),
    "few levels": lambda net: net.op("ROUND", net.binary("MUL", net.op("TANH", net.feed("x", (8, 16), -3, 3)), 1.4)),
    "FLOOR_MOD": lambda net: net.op("FLOOR_MOD", seconds(net), 24.0),
    "a remainder": lambda net: net.binary("SUB", x := seconds(net), floor_of(net, x, 24.0)),
}


@pytest.mark.parametrize("case", COUNTS)
def test_floats_that_become_counts_stay_exact(case):
    net = Net()
    assert quantized_with_a_head(net, COUNTS[case](net))[1] > 35


def test_values_that_are_rounded_to_pixels_are_quantized():
    net = Net()
    picture = net.binary("ADD", net.feed("x", (8, 16), 0, 1), net.feed("detail", (8, 16), -0.1, 0.1), name="sum")
    result, snr = quantized_with_a_head(net, net.op("ROUND", net.binary("MUL", picture, 255.0)))
    assert snr > 35 and modes(result)["sum"] == "static"


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *itertools.product(["FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "BATCH_MATMUL"], [DYNAMIC, STATIC]),
        *itertools.product(["FULLY_CONNECTED"], ["auto", "dynamic_wi4b32_afp32", "dynamic_wi8c_hr_afp32"]),
    ],
)
def test_a_layer_whose_input_has_no_stated_rank_runs(kind, recipe):
    net = Net(samples=4)
    ids = net.feed("ids", values=net.random.integers(0, 8, (4, 1)).astype(np.int32))
    shape = (4, 4, 32) if "CONV" in kind else (32,)
    x = net.op("GATHER", net.normal(8, *shape), ids, options=options("Gather"))
    layers = {"CONV_2D": net.conv, "DEPTHWISE_CONV_2D": net.depthwise, "FULLY_CONNECTED": net.dense}
    y = layers[kind](x) if kind in layers else net.matmul(x, net.const(net.normal(32, 8)))
    net.tensors[x] = replace(net.tensors[x], shape=(), has_rank=False)
    model = net.model(y)
    result = ai_quant.quantize(model, recipe, net.data if recipe == STATIC else None)
    assert litert.worst_snr(model, result, net.data) > (15 if "wi4" in recipe else 30)
