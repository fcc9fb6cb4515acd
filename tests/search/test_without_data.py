"""`auto` without data, which measures on synthetic samples, and the timing of its choices on this CPU."""

import numpy as np
import pytest

import ai_quant
from ai_quant.evaluation.footprint import Footprint
from ai_quant.litert.targets import latency
from ai_quant.recipes import settings
from ai_quant.search import without_data
from ai_quant.search.footprint_meter import FootprintMeter
from tests.search.test_auto import modes
from tests.support import litert
from tests.support.nets import RELU, Net, ints, options, two_layers


def with_lopsided_layer():
    """One hidden unit is tiny and has huge weights after it, so that int8 rounds their neighbours away."""
    net = Net()
    first, second = net.normal(16, 64, scale=0.12), net.normal(8, 16, scale=0.25)
    first[0] /= 500
    second[:, 0] *= 500
    hidden = net.dense(net.dense(net.feed("x", (1, 128)), 64, name="large"), weights=first, bias=None, name="before")
    return net.model(net.dense(hidden, weights=second, name="lopsided")), net.data


def convolutions():
    net = Net(samples=8)
    x = net.feed("x", (1, 24, 24, 32))
    for number in range(2):
        x = net.conv(x, 64, activation=RELU, name=f"conv{number}")
    return net.model(x), net.data


@pytest.mark.parametrize("data", [None, "synthetic"])
def test_only_the_weights_that_int8_ruins_become_float16(data):
    model, real = with_lopsided_layer()
    assert litert.worst_snr(model, ai_quant.quantize(model, "weight_only_wi8_afp32"), real) < 15
    result = ai_quant.quantize(model, data=data)
    found = modes(result)
    assert found["lopsided"] == "float16" != found["large"] and "static" not in found.values()
    assert litert.worst_snr(model, result, real) > 28
    assert "synthetic samples" in result.report.verdict.reason and result.report.snr_db is None
    assert ai_quant.quantize(model, result.recipe).quantized_model == result.quantized_model
    assert modes(ai_quant.explain(model, data=data)) == found


def test_a_model_that_synthetic_samples_break_is_quantized_unmeasured():
    net = Net()
    x = net.dense(net.feed("x", (1, 64)), 64)
    shape = net.feed("shape", values=np.full((4, 2), 8, np.int32))
    result = ai_quant.quantize(net.model(net.op("RESHAPE", x, shape)))
    assert modes(result)["dense"] == "dynamic" and result.report.measurement is None


def test_effort_bounds_the_samples_and_a_slow_model_is_not_run(monkeypatch):
    model, _ = two_layers()
    assert "on 8 synthetic samples" in str(ai_quant.quantize(model, effort="quick").report)
    monkeypatch.setattr(latency, "model_seconds", lambda *_: 1.0)
    monkeypatch.setattr(without_data, "_Search", None)
    assert str(ai_quant.quantize(model).report).startswith("undecided: nothing was measured")


@pytest.mark.parametrize("power", ["MUL", "SQUARE"])
def test_no_layer_of_an_audio_front_end_is_dynamic(power):
    net = Net()
    basis = net.dense(net.feed("x", (4, 64)), 64, bias=None, name="basis")
    squared = net.binary("MUL", basis, basis) if power == "MUL" else net.op("SQUARE", basis)
    mel = net.dense(squared, weights=np.abs(net.normal(64, 64)), bias=None, name="mel")
    model = net.model(net.dense(net.op("LOG", net.binary("ADD", mel, 1e-6)), 64, name="head"))
    for data in (None, net.data):
        found = modes(ai_quant.quantize(model, data=data, effort="quick"))
        assert "dynamic" not in (found["basis"], found["mel"])
    assert modes(ai_quant.explain(model))["head"] == "dynamic"


@pytest.mark.parametrize("cpu", latency.CPUS)
@pytest.mark.parametrize(("stride", "mode"), [(2, "dynamic"), (4, "weight-only")])
def test_a_transposed_convolution_is_dynamic_only_if_xnnpack_takes_it(cpu, stride, mode):
    net = Net()
    operands = ints(1, 8 * stride, 8 * stride, 8), net.normal(8, 3, 3, 64, scale=0.1), net.feed("x", (1, 8, 8, 64))
    table = options("TransposeConv", strideW=stride, strideH=stride)
    model = net.model(net.op("TRANSPOSE_CONV", *operands, options=table, version=3, name="up"))
    assert modes(ai_quant.explain(model, cpu=cpu))["up"] == mode


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize("slow", ["dynamic", "int8", None])
def test_the_clock_overrules_the_cost_model_on_this_cpu(monkeypatch, has_data, slow):
    def measure(self, graph):
        kernels = {latency.kernel_of(graph, op) for op in graph.ops("CONV_2D")}
        return Footprint(3.0 if slow in kernels else 0.5, 1.0, is_timed=True)

    model, data = convolutions()
    given = {"data": data if has_data else None, "recovery": "none"}
    monkeypatch.setattr(settings, "host_cpu", lambda: latency.DOT_PRODUCT)
    monkeypatch.setattr(FootprintMeter, "_measure", measure)
    result = ai_quant.quantize(model, **given)
    kernels = {{"static": "int8"}.get(mode, mode) for mode in modes(result).values()}
    assert slow not in kernels and (slow or kernels <= {"int8", "dynamic"})
    monkeypatch.setattr(FootprintMeter, "_measure", None)  # neither the recipe nor a named CPU is timed
    assert ai_quant.quantize(model, result.recipe, given["data"]).quantized_model == result.quantized_model
    assert "timed" not in str(ai_quant.quantize(model, cpu="dot-product", **given).report)


def test_a_model_that_takes_too_long_to_load_is_not_run(monkeypatch):
    model, _ = two_layers()
    monkeypatch.setattr(without_data, "_LOADED_BYTES_A_SECOND", len(model) // 2)
    assert str(ai_quant.quantize(model).report).startswith("undecided: nothing was measured")
    assert "synthetic samples" in str(ai_quant.quantize(model, effort="thorough").report)
