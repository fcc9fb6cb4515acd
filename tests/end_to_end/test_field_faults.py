"""Faults from users' files, each as a whole kind: indices, weights without kernels, and unlike quantities."""

import numpy as np
import pytest

import ai_quant
from ai_quant.evaluation.footprint import Footprint
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.ops.state import state_pairs
from ai_quant.litert.targets import latency
from ai_quant.search.footprint_meter import FootprintMeter
from benchmarks.default_command import failures_of
from tests.search.test_auto import modes
from tests.support import litert, outside
from tests.support.nets import Net, ints, options

STATIC = "static_wi8_ai8"
WEIGHT_RECIPES = ["auto", "dynamic_wi8_afp32", "weight_only_wi8_afp32"]


def gather(net, table, indices):
    return net.op("GATHER", table, indices, options=options("Gather"), name="rows")


# Where `auto` goes by the clock: the share of float's time that integer kernels take on an x86 CPU with VNNI.
TIMED = {"raw_pixels_instance_norm": 0.95, "argmax_mask": 1.5}


@pytest.mark.parametrize("case", [*outside.each("field/cases/*"), *outside.each("field/more-cases/*")])
def test_a_case_from_the_field_meets_its_floor(case, monkeypatch):
    monkeypatch.setattr("benchmarks.default_command.measured_ratios", lambda *_: [0])  # no test reads a clock
    if case.name in TIMED:
        monkeypatch.setattr("ai_quant.recipes.settings.host_cpu", lambda: latency.DOT_PRODUCT)
        monkeypatch.setattr(FootprintMeter, "_measure", lambda *_: Footprint(TIMED[case.name], 1.0, is_timed=True))
    assert not failures_of(case)


@pytest.mark.parametrize("recipe", [STATIC, "static_wi8_ai16"])
def test_token_ids_that_arrive_as_floats_stay_exact(recipe):
    net = Net()
    ids = net.random.integers(0, 1500, (16, 1, 12)) // net.random.choice([1, 500], (16, 1, 12))
    x = net.feed("ids", values=ids.astype(np.float32))
    rows = gather(net, net.normal(1500, 8), net.op("CAST", net.reshape(x, 12), out="int32"))
    is_token = net.op("CAST", net.op("NOT_EQUAL", x, 0.0, out="bool"), name="mask")
    model = net.model(net.dense(rows), is_token)
    result = ai_quant.quantize(model, recipe, net.data)
    assert litert.worst_snr(model, result, net.data) > 30
    assert modes(result)["rows"] == modes(result)["dense"] == "static"


def test_a_table_of_indices_stays_exact():
    net = Net()
    remapped = gather(
        net, net.random.integers(0, 900, (600, 2)).astype(np.float32), net.feed("ids", values=ints(3, 77, 500)[None])
    )
    model = net.model(net.dense(gather(net, net.normal(900, 8), net.op("CAST", remapped, out="int32"))))
    for recipe in ("weight_only_wi8_afp32", STATIC):
        assert litert.worst_snr(model, ai_quant.quantize(model, recipe, net.data), net.data) > 30


@pytest.mark.parametrize("recipe", [*WEIGHT_RECIPES, "fp16"])
@pytest.mark.parametrize(("kind", "width"), [("GATHER", 16), ("GATHER", 128), ("GATHER_ND", 16)])
def test_a_gathered_table_shrinks(recipe, kind, width):
    net = Net()
    ids = net.feed("ids", values=net.random.integers(0, 500, (16, 6, 1)).astype(np.int32))
    table = net.normal(500, width)
    model = net.model(gather(net, table, ids) if kind == "GATHER" else net.op(kind, table, ids))
    result = ai_quant.quantize(model, recipe)
    assert len(result.quantized_model) < (0.55 if recipe == "fp16" else 0.3) * len(model)
    assert litert.worst_snr(model, result, net.data) > 38


@pytest.mark.parametrize("recipe", [*WEIGHT_RECIPES, STATIC])
@pytest.mark.parametrize("kind", ["CONV_3D", "CONV_3D_TRANSPOSE"])
def test_3d_filters_shrink(recipe, kind):
    net = Net(samples=4)
    x = net.feed("x", (1, 3, 4, 4, 16))
    filters = net.normal(3, 3, 3, 16, 16, scale=0.05)
    operands = (x, filters) if kind == "CONV_3D" else (ints(1, 3, 4, 4, 16), filters, x)
    model = net.model(net.op(kind, *operands, options=options("Conv3D", strideD=1, strideW=1, strideH=1)))
    result = ai_quant.quantize(model, recipe, net.data)
    assert len(result.quantized_model) < 0.35 * len(model) and litert.worst_snr(model, result, net.data) > 35


def test_old_uint8_weights_become_static():
    net = Net()
    stored = net.random.integers(-127, 128, (8, 32)).astype(np.int8)
    qparams = QParams(np.float32([0.01]), np.zeros(1, np.int64))
    weights = net.constant("old", InMemory(stored.view(np.uint8)), qparams=qparams)
    x = net.feed("x", (1, 32))
    y = net.tensor("y", (1, 8), "float32")
    net.add_op("FULLY_CONNECTED", [x, weights, None], [y], options=options("FullyConnected"))
    result = ai_quant.quantize(net.model(y), STATIC, net.data, io="float")
    assert modes(result) == {"y": "static"} and "int8 weights per tensor" in str(result.report.explanation)
    (actual,) = litert.call(result.quantized_model, litert.feeds_of(net.data)[:1])[0].values()
    assert np.allclose(actual, net.data["x"][0] @ stored.T * 0.01, atol=0.1)


def test_explain_names_a_large_constant_that_remains():
    net = Net()
    model = net.model(
        net.binary("ADD", net.dense(net.feed("x", (1, 64, 16)), 128), net.const(net.normal(64, 128), "positions"))
    )
    assert '"positions" (32.8 kB of float32, in ADD)' in str(ai_quant.explain(model, "dynamic_wi8_afp32"))
    assert "large constants" not in str(ai_quant.explain(model, STATIC, net.data))


def test_a_tensor_that_packs_unlike_quantities_is_named_and_protected():
    net = Net()
    packed = net.feed("packed", values=net.normal(16, 2, 16) * np.float32([[1], [500]]))
    small, large = net.op("UNPACK", packed, out=["float32"] * 2, options=options("Unpack", num=2))
    model = net.model(net.dense(net.reshape(small, 1, 16)), net.dense(net.reshape(large, 1, 16)))
    assert any(
        '"packed" packs values' in warning
        for warning in ai_quant.quantize(model, STATIC, net.data, allow_inaccurate=True).warnings
    )
    from_statistics = ai_quant.quantize(model, stats=ai_quant.calibrate(model, net.data), cpu="dot-product")
    assert litert.worst_snr(model, from_statistics, net.data) > 30


def test_raw_features_of_unlike_sizes_are_named():
    net = Net()
    means, spreads = np.float32([1e5, 50, 3]), np.float32([500, 10, 0.1])
    x = net.feed("raw", values=means + spreads * net.normal(16, 1, 3))
    model = net.model(net.dense(net.binary("MUL", net.binary("SUB", x, means), 1 / spreads)))
    assert any(
        '"raw" holds features of unlike' in w
        for w in ai_quant.quantize(model, STATIC, net.data, allow_inaccurate=True).warnings
    )


def test_a_gated_state_is_found_without_names_but_a_masked_input_is_not():
    net = Net()
    x, h = net.feed("a", (1, 8)), net.feed("b", (1, 8))
    gate = net.op("LOGISTIC", net.dense(x))
    updated = net.binary("ADD", net.binary("MUL", gate, h), net.binary("MUL", gate, net.op("TANH", net.dense(h))))
    graph = read_model(net.model(net.binary("MUL", x, gate), updated))
    assert state_pairs(graph) == {"serving_default": {"b": "y1"}}
