"""A rule for all ops gives no slow form where a fast one computes the same."""

import numpy as np
import pytest

import ai_quant
from ai_quant.litert.model.qparams import QParams
from ai_quant.recipes.precisions import DYNAMIC_4, DYNAMIC_8, STATIC_4, STATIC_8
from tests.pipeline.restructure.test_transformers import encoder
from tests.search.test_auto import modes
from tests.support import litert
from tests.support.nets import RELU, Net, ints, options

STATIC = "static_wi8_ai8"


def rule(precision, operation):
    return [precision.rule(".*", operation, "").to_dict()]


def depthwise(net, x):
    return net.depthwise(x, name="layer")


def leaky(slopes):
    net = Net(samples=4)
    x = net.op("PRELU", net.conv(net.feed("x", (1, 64, 64, 8)), 8, size=1), net.normal(*slopes, scale=0.3))
    return net.model(net.conv(x, 8, size=1)), net.data


def upsampler(net, x):
    shape = net.binary(
        "MUL", net.op("SHAPE", x, out="int32", options=options("Shape", outType=2)), ints(1, 2, 2, 1), out="int32"
    )
    table = options("TransposeConv", strideW=2, strideH=2)
    return net.op("TRANSPOSE_CONV", shape, net.normal(8, 3, 3, 8), x, options=table, name="layer")


@pytest.mark.parametrize(("layer", "kind"), [(depthwise, "DEPTHWISE_CONV_2D"), (upsampler, "CONV_2D_TRANSPOSE")])
def test_a_layer_that_xnnpack_would_leave_is_dynamic_only_by_name(layer, kind):
    net = Net(samples=4)
    model = net.model(layer(net, net.feed("x", (1, 8, 8, 8))))
    general, named = (ai_quant.quantize(model, rule(DYNAMIC_8, operation)) for operation in ("*", kind))
    assert (modes(general)["layer"], modes(named)["layer"]) == ("weight-only", "dynamic")
    assert litert.worst_snr(model, general, net.data) > 38


@pytest.mark.parametrize("precision", [STATIC_4, DYNAMIC_4])
def test_a_pointwise_int4_convolution_is_a_dense_layer(precision):
    net = Net(samples=4)
    x = net.conv(net.feed("x", (1, 16, 16, 32)), 32, size=1, activation=RELU)
    model = net.model(net.conv(x, 32, size=1, stride=2))
    general, named = (
        ai_quant.quantize(model, rule(precision, name), net.data, allow_inaccurate=True) for name in ("*", "CONV_2D")
    )
    assert [len(litert.ops(own, "FULLY_CONNECTED")) for own in (general, named)] == [1, 0]
    assert litert.worst_snr(model, general, net.data) > litert.worst_snr(model, named, net.data) - 1.5 > 10


def test_a_trained_uint8_pair_leaves_no_conversion():
    net = Net(samples=4)
    x = net.conv(net.feed("x", (1, 8, 8, 8)))
    codes = net.tensor("codes", net.shape(x), "uint8", qparams=QParams.single(0.02, 120))
    net.add_op("QUANTIZE", [x], [codes])
    rounded = net.tensor("rounded", net.shape(x))
    net.add_op("DEQUANTIZE", [codes], [rounded])
    y = net.tensor("y", net.shape(x))
    weights, bias = net.const(net.normal(8, 1, 1, 8)), net.const(np.zeros(8, np.float32))
    net.add_op("CONV_2D", [rounded, weights, bias], [y], options=options("Conv2D", strideW=1, strideH=1))
    model = net.model(y)
    result = ai_quant.quantize(model, STATIC, net.data)
    assert litert.kinds(result) == ["CONV_2D", "CONV_2D"] and litert.worst_snr(model, result, net.data) > 30


def test_xnnpack_takes_a_norm_with_a_tiny_epsilon():
    model, data = encoder("layer")
    result = ai_quant.quantize(model, STATIC, data, target="xnnpack", allow_inaccurate=True)
    assert not result.report.check.outside_xnnpack and "not take it at these scales" in str(result.report.explanation)


@pytest.mark.parametrize("slopes", [(1, 1, 8), (8,), (1,)])
def test_a_large_prelu_runs_in_float(slopes):
    model, data = leaky(slopes)
    result, integer = (ai_quant.quantize(model, STATIC, data, **own) for own in ({}, {"rewrites": "large"}))
    assert litert.kinds(result) == ["CONV_2D", "DEQUANTIZE", "PRELU", "QUANTIZE", "CONV_2D"]
    assert not result.report.check.outside_xnnpack and "float PRELU" in str(result.report.explanation)
    assert not litert.float_ops(integer)
    assert litert.worst_snr(model, result, data) > litert.worst_snr(model, integer, data) - 0.5 > 25


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("static_wi8_ai8_best", {}),
        ("static_wi8_ai8_best", {"recovery": "none"}),
        ("static_mixed_best", {}),
        (STATIC, {"target": "ethos-u"}),
        (STATIC, {"target": "cpu,tflite-micro"}),
        (rule(STATIC_8, "*") + rule(STATIC_8, "PRELU"), {}),
    ],
)
def test_a_prelu_stays_integer_where_that_is_asked_for(recipe, settings):
    model, data = leaky((1, 1, 8))
    result = ai_quant.quantize(model, recipe, data, **settings)
    assert not litert.float_ops(result)
    assert not litert.float_ops(ai_quant.quantize(model, result.recipe, data))
