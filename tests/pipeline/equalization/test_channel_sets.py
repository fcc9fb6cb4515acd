"""Dead channels go, and sensitive ones are repeated."""

import numpy as np
import pytest

import ai_quant
from ai_quant import example
from ai_quant.litert.model.writer import model_bytes
from tests.support import litert, rules
from tests.support.fast import built, quantized
from tests.support.nets import RELU, RELU6, VALID, Net, ints

STATIC = "static_wi8_ai8"
INT8_ONLY = {"version": 1, "name": "int8", "types": ["int8"], "weights": ["int8"], "integer_only": True}


def writer(net, x, fate):
    """A layer of 16 channels, whose last 8 have this fate."""
    weights, bias = net.normal(16, 1, 1, net.shape(x)[-1], scale=0.5), net.normal(16, scale=0.1)
    if fate == "decayed":
        weights[8:] *= 1e-30
        bias[8:] = -np.abs(bias[8:])
    elif fate == "constant":
        weights[8:], bias[8:] = 0, 0.7
    elif fate in ("shut", "rare"):  # an input of 0 to 6 never lifts the first, and could lift the second
        weights[8:] = np.abs(weights[8:])
        bias[8:] = -weights[8:].sum((1, 2, 3)) * (6.1 if fate == "shut" else 5.9)
    return net.conv(x, 16, size=1, weights=weights, bias=bias, activation=RELU, name="writer")


def model_with(fate, after):
    net = Net()
    x = writer(net, net.conv(net.feed("x", (1, 6, 6, 3)), 8, activation=RELU6), fate)
    return net.model(AFTER[after](net, x)), net.data


AFTER = {
    "pointwise": lambda net, x: net.conv(x, 4, size=1),
    "valid": lambda net, x: net.conv(x, 4, padding=VALID),
    "same": lambda net, x: net.conv(x, 4),
    "depthwise": lambda net, x: net.conv(net.depthwise(x, padding=VALID, activation=RELU), 4, size=1),
    "flatten": lambda net, x: net.dense(net.reshape(net.pool("MAX_POOL_2D", x), 1, -1), bias=None),
    "mean": lambda net, x: net.dense(net.reduce("MEAN", x, 1, 2, keep=False)),
    "join": lambda net, x: net.conv(net.concat(x, net.op("PAD", x, ints([0, 0], [0, 0], [0, 0], [4, 0]))), 4, size=1),
    "output": lambda net, x: x,
    "softmax": lambda net, x: net.conv(net.softmax(x), 4, size=1),
}
KEPT = {("constant", "same"), ("constant", "join")}


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("fate", ["decayed", "constant", "shut", "rare"])
def test_only_provably_dead_channels_go_and_no_result_changes(fate, after):
    model, data = model_with(fate, after)
    graph = built(model, "fp16").prepared.graph
    is_kept = fate == "rare" or after in ("output", "softmax") or (fate, after) in KEPT
    assert graph.by_name["writer"].shape[-1] == (16 if is_kept else 8)
    wild = {"x": data["x"] * 1000}
    assert min(litert.worst_snr(model, model_bytes(graph), own) for own in (data, wild)) > 90


@pytest.mark.parametrize(
    "recipe", [STATIC, "static_wi8_ai8_best", "dynamic_wi8_afp32", "weight_only_wi4_afp32", "auto"]
)
def test_every_recipe_drops_them(recipe):
    model, data = model_with("constant", "depthwise")
    result = ai_quant.quantize(model, recipe, data, allow_inaccurate=True)
    assert litert.ops(result, "DEPTHWISE_CONV_2D")[0].outputs[0].shape[-1] == 8
    assert litert.worst_snr(model, result, data) > (12 if "wi4" in recipe else 28)


def test_a_layer_that_stays_float_keeps_its_channels():
    model, data = model_with("constant", "pointwise")
    result = quantized(model, [rules.static(), rules.skip("writer", "CONV_2D")], data)
    assert litert.ops(result, "CONV_2D")[1].outputs[0].shape[-1] == 16


def test_overrides_fit_whether_they_were_exported_or_are_for_all_channels(tmp_path):
    model, data = model_with("constant", "pointwise")
    first = ai_quant.quantize(model, STATIC, data, export_scales=tmp_path / "scales.json")
    again = quantized(model, STATIC, data, overrides=str(tmp_path / "scales.json"))
    assert again == first.quantized_model
    name = litert.ops(model, "CONV_2D")[1].inputs[1].name
    whole = quantized(model, STATIC, data, overrides={name: {"scale": [0.02] * 16, "axis": 0}})
    assert litert.ops(whole, "CONV_2D")[1].outputs[0].shape[-1] == 16


def bottleneck():
    """Narrow layers, whose channels are cheap to repeat, before wide ones."""
    net = Net(samples=32)
    x = net.feed("x", values=net.random.integers(0, 256, (32, 1, 8, 8, 16)).astype(np.float32) / 255)
    narrow = net.conv(net.conv(x, 4, size=1), 4, size=1)
    wide = net.conv(net.conv(net.binary("ADD", narrow, net.conv(narrow, 4, size=1)), 64, size=1), 64, size=1)
    return net.model(wide), net.data


def test_tune_repeats_channels_within_its_limits_and_its_recipe_gives_them_again():
    model, data = bottleneck()
    plain = ai_quant.quantize(
        model, STATIC, data, target=INT8_ONLY, recovery=["equalize", "ranges", "rounding", "bias"]
    )
    limit = int(1.4 * len(plain.quantized_model))
    result = ai_quant.tune(model, data, max_size=limit, target=INT8_ONLY)
    assert len(result.quantized_model) <= limit and litert.ops(result, "ADD")[0].outputs[0].shape[-1] > 4
    assert litert.worst_snr(model, result, data) > litert.worst_snr(model, plain, data) + 1
    assert quantized(model, result.recipe, data) == result.quantized_model


def test_repeats_leave_the_largest_activations_alone_under_a_limit_on_ram():
    model, data = bottleneck()
    options = {"recovery": ["equalize", "rounding"], "target": "tflite-micro"}
    plain, free, bound = (
        ai_quant.quantize(model, STATIC, data, repeats=repeats, **options)
        for repeats in (None, {"bytes": 8000}, {"bytes": 8000, "ram": 0})
    )
    widths = [litert.ops(result, "CONV_2D")[-1].inputs[0].shape[-1] for result in (plain, free, bound)]
    assert widths[0] == widths[2] < widths[1] and len(bound.quantized_model) > len(plain.quantized_model)


@pytest.mark.parametrize("target", [INT8_ONLY, "tflite-micro"])
@pytest.mark.parametrize(("depth", "is_repeated"), [(1, False), (16, True)])
def test_auto_repeats_channels_before_int16_and_only_where_int8_harms_the_task(target, depth, is_repeated):
    net = Net(samples=32)
    x = net.feed("x", values=net.random.integers(0, 256, (32, 1, 8, 8, 16)).astype(np.float32) / 255)
    narrow = net.conv(x, 4, size=1)
    for _ in range(depth):
        narrow = net.binary("ADD", narrow, net.conv(narrow, 4, size=1))
    model = net.model(net.conv(net.conv(narrow, 64, size=1), 128, size=1))
    result = ai_quant.quantize(model, "auto", net.data, target=target, task={"*": "values"})
    assert {op.outputs[0].dtype for op in litert.ops(result)} == {"int8"}
    assert any(op.outputs[0].shape[-1] > 4 for op in litert.ops(result, "ADD")) == is_repeated
    if is_repeated:
        plain = quantized(model, STATIC, net.data, target=target, recovery=["equalize", "ranges", "rounding", "bias"])
        assert len(result.quantized_model) <= 1.2 * len(plain)
        assert litert.worst_snr(model, result, net.data) > litert.worst_snr(model, plain, net.data) + 1
        assert quantized(model, result.recipe, net.data) == result.quantized_model


def test_compare_tells_the_layers_apart_where_dead_channels_are_gone():
    result = ai_quant.quantize(example.MODEL, "static_wi8_ai8", example.CALIBRATION)
    assert "as the others are dead" in str(result.report.explanation)
    layers = ai_quant.compare(example.MODEL, result, example.CALIBRATION).layers
    assert {"hidden_1", "hidden_2", "logits"} <= {layer.name for layer in layers}
