"""The QDQ form, its options and types, and the way back from it."""

import json

import ml_dtypes
import numpy as np
import pytest

import ai_quant
from ai_quant.errors import RecipeError
from tests.support import litert, op_cases, outside, rules
from tests.support.fast import quantized
from tests.support.nets import RELU, RELU6, Net, options

STATIC = "static_wi8_ai8"


@pytest.fixture(scope="module")
def net():
    net = Net()
    a = net.conv(net.feed("x", (1, 6, 6, 4)), activation=RELU, name="a")
    b = net.depthwise(a, activation=RELU6, name="b")
    pooled = net.op("RELU", net.pool("MAX_POOL_2D", net.binary("SUB", a, b, name="difference")), name="positive")
    net.content = net.model(net.dense(net.reshape(pooled, 1, 72), name="c"))
    return net


def qdq(net, floor=28, recipe=STATIC, **chosen):
    result = ai_quant.quantize(net.content, recipe, net.data, io="float", format="qdq", qdq=chosen)
    assert result.report.verdict.status == "verified" and litert.worst_snr(net.content, result, net.data) > floor
    return result


def behind(model, tensor):
    """The op that writes a tensor."""
    return next((op for op in litert.ops(model) if op.outputs[0].name == tensor.name), None)


def grids(model):
    """The grids at which each computing op reads and writes."""
    computing = (op for op in litert.ops(model) if op.kind not in litert.CONVERSIONS)
    return [(op.kind, [(t.dtype, t.qparams) for t in op.inputs + op.outputs if t]) for op in computing]


def test_every_op_is_float_between_pairs(net):
    result = qdq(net)
    for op in (op for op in litert.ops(result) if op.kind not in litert.CONVERSIONS):
        assert op.outputs[0].dtype == "float32" and behind(result, op.inputs[0]).kind == "DEQUANTIZE"
        assert [other.kind for other in litert.ops(result) if other.inputs[0].name == op.outputs[0].name] == [
            "QUANTIZE"
        ]
    (conv,) = litert.ops(result, "CONV_2D")
    assert (weights := behind(result, conv.inputs[1]).inputs[0]).dtype == "int8" and weights.data is not None
    assert litert.port_types(quantized(net.content, STATIC, net.data, format="qdq")) == ["int8", "int8"]


@pytest.mark.parametrize("case", [*op_cases.WEIGHTLESS, *op_cases.WEIGHTED])
def test_each_op_runs_between_pairs(case):
    net = Net()
    model = op_cases.build(net, case)
    statistics = ai_quant.calibrate(model, net.data)
    fused, pairs = (quantized(model, STATIC, stats=statistics, format=form) for form in ("fused", "qdq"))
    assert litert.worst_snr(model, pairs, net.data) > min(litert.worst_snr(model, fused, net.data) - 3, 35)


def test_weights_stay_float_behind_a_pair(net):
    result = qdq(net, weights="float")
    stored = behind(result, behind(result, litert.ops(result, "CONV_2D")[0].inputs[1]).inputs[0])
    assert stored.kind == "QUANTIZE" and np.array_equal(
        stored.inputs[0].data, litert.ops(net.content)[0].inputs[1].data
    )
    assert litert.worst_snr(qdq(net), result, net.data) > 40


def test_a_pair_per_consumer(net):
    readers = [
        [op for op in litert.ops(qdq(net, pairs=pairs)) if op.inputs[0].name == "a"]
        for pairs in ("shared", "per_consumer")
    ]
    assert [len(found) for found in readers] == [1, 2] and readers[1][0].outputs[0].qparams == readers[1][1].outputs[
        0
    ].qparams


def test_biases_are_float_rounded_or_int32(net):
    original, fused = (
        litert.ops(m, "CONV_2D")[0].inputs[2] for m in (net.content, quantized(net.content, STATIC, net.data))
    )
    plain, rounded = (
        litert.ops(qdq(net, biases=b), "CONV_2D")[0].inputs[2].data.view(np.float32) for b in ("float", "rounded")
    )
    assert np.array_equal(plain, original.data.view(np.float32))
    assert np.array_equal(rounded, fused.data.view(np.int32).astype(np.float32) * np.float32(fused.scale))
    with pytest.raises(RecipeError, match=r"DEQUANTIZE of int32.*--export-only"):
        qdq(net, biases="int32")
    result = ai_quant.quantize(net.content, STATIC, net.data, format="qdq", qdq={"biases": "int32"}, export_only=True)
    stored = behind(result, litert.ops(result, "CONV_2D")[0].inputs[2]).inputs[0]
    assert np.array_equal(stored.data, fused.data) and result.report.verdict.status == "unverified"


def test_some_kinds_get_no_pair_on_their_output(net):
    result = qdq(net, no_output_pair=["conv_2d", "SUB"])
    readers = {
        name: [op.kind for op in litert.ops(result) if op.inputs[0].name == name] for name in ("a", "b", "difference")
    }
    assert readers == {"a": ["DEPTHWISE_CONV_2D", "SUB"], "b": ["QUANTIZE"], "difference": ["MAX_POOL_2D"]}


def test_the_axis_of_the_scales_per_kind(net):
    result = qdq(net, axes={"FULLY_CONNECTED": 1, "CONV_2D": -1})
    found = [behind(result, op.inputs[1]).inputs[0] for op in litert.ops(result, "CONV_2D", "FULLY_CONNECTED")]
    assert [(weights.axis, len(weights.scale)) for weights in found] == [(3, 4), (1, 72)]


def test_activations_are_kept_or_folded_into_the_range(net):
    def clips(model):
        return [op.options.fusedActivationFunction for op in litert.ops(model, "CONV_2D", "DEPTHWISE_CONV_2D")]

    kept, folded = qdq(net), qdq(net, activations="fold")
    assert (clips(kept), clips(folded)) == ([RELU, RELU6], [0, 0])
    assert "RELU" in litert.kinds(kept) and "RELU" not in litert.kinds(folded)
    assert litert.worst_snr(kept, folded, net.data) == 100
    symmetric = qdq(net, recipe="static_wi8_ai16", activations="fold")  # its range goes below zero
    assert clips(symmetric) == [RELU, RELU6] and "RELU" in litert.kinds(symmetric)


def typed(activations, weights):
    def config(name):
        family = name.rstrip("0123456789")
        return {
            "dtype": family.removesuffix("_") + "_E5M2" * family.endswith("_"),
            "num_bits": int(name[len(family) :]),
        }

    both = {"activation_tensor_config": config(activations) | {"symmetric": activations == "int16"}}
    both["weight_tensor_config"] = config(weights) | {"granularity": "TENSORWISE"}
    return [rules.rule({**both, "compute_precision": "INTEGER"})]


@pytest.mark.parametrize(
    ("activations", "weights", "floor"),
    [("int4", "int8", 8), ("uint4", "uint4", 6), ("uint8", "uint8", 28), ("int8", "int4", 10), ("int16", "int16", 65)],
)
def test_types_that_run(net, activations, weights, floor):
    result = qdq(net, floor, typed(activations, weights))
    (conv,) = litert.ops(result, "CONV_2D")
    assert [behind(result, tensor).inputs[0].dtype for tensor in conv.inputs[:2]] == [activations, weights]


@pytest.mark.parametrize("form", ["fused", "qdq"])
@pytest.mark.parametrize(
    ("name", "stored"), [("uint16", "uint16"), ("float8", "float8_e4m3fn"), ("float_8", "float8_e5m2")]
)
def test_types_for_export_need_the_option_and_are_unverified(net, form, name, stored):
    with pytest.raises((RecipeError, ai_quant.errors.NothingToQuantizeError), match="export"):
        ai_quant.quantize(net.content, typed(name, name), net.data, format=form)
    result = ai_quant.quantize(net.content, typed(name, name), net.data, format=form, export_only=True)
    assert result.report.verdict.status == "unverified" and "unverified" in result.warnings[-1]
    (conv,) = litert.ops(result, "CONV_2D")
    x, weights = (tensor if form == "fused" else behind(result, tensor).inputs[0] for tensor in conv.inputs[:2])
    assert x.dtype == weights.dtype == stored
    values = weights.data.view(getattr(ml_dtypes, stored, np.uint16)).astype(np.float32) - weights.zero_point[0]
    assert litert.snr_db(litert.ops(net.content)[0].inputs[1].data.view(np.float32), values * weights.scale[0]) > 24


def test_a_factor_on_the_bias_scale_is_for_export(net):
    with pytest.raises(RecipeError, match="a factor on the bias scale"):
        ai_quant.quantize(net.content, STATIC, net.data, bias_scale_factor=4)
    result = ai_quant.quantize(net.content, STATIC, net.data, bias_scale_factor=4, export_only=True)
    x, weights, bias = litert.ops(result, "CONV_2D")[0].inputs
    assert bias.scale == pytest.approx(4 * x.scale[0] * np.array(weights.scale))
    assert result.report.verdict.status == "unverified"


def test_a_file_that_runs_is_checked_even_for_export(net):
    assert ai_quant.quantize(net.content, STATIC, net.data, export_only=True).report.verdict.status == "verified"


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "dynamic_wi4b32_afp32", "fp16"])
def test_recipes_without_activations(recipe):
    net = Net()
    net.content = net.model(net.dense(net.feed("x", (1, 64))))
    assert litert.kinds(qdq(net, 15, recipe)) == ["DEQUANTIZE"] * ("b32" not in recipe) + ["FULLY_CONNECTED"]


@pytest.mark.parametrize("recipe", [STATIC, "static_wi8_ai16", [rules.static(8, 4)]])
@pytest.mark.parametrize("chosen", [{}, {"pairs": "per_consumer", "biases": "rounded"}, {"weights": "float"}])
def test_the_way_back_needs_no_data_and_gives_the_fused_file(net, recipe, chosen):
    if chosen.get("weights") and isinstance(recipe, list):
        recipe = [rules.static(8, 4, "TENSORWISE")]  # QUANTIZE has no int4 per channel
    fused = quantized(net.content, recipe, net.data, io="float")
    back = ai_quant.quantize(qdq(net, 10, recipe, **chosen).quantized_model, recipe, io="float")
    assert grids(back) == grids(fused) and litert.kinds(back) == litert.kinds(fused)
    assert litert.worst_snr(fused, back, net.data, modes=(False,)) > 60


def test_auto_lowers_the_types_that_the_model_has(net):
    overrides = {"b": {"type": "int16", "convert": {"type": "int8"}}, "c/weights": {"type": "int4"}}
    trained = quantized(net.content, STATIC, net.data, io="float", format="qdq", overrides=overrides)
    back = ai_quant.quantize(trained, "auto")
    assert not litert.float_ops(back) and litert.worst_snr(trained, back, net.data) > 30
    assert litert.ops(back, "DEPTHWISE_CONV_2D")[0].outputs[0].dtype == "int16"
    assert litert.ops(back, "FULLY_CONNECTED")[0].inputs[1].dtype == "int4"


@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize("bits", [8, 4, 16])
def test_fake_quant_ranges_are_used_as_they_are(bits, with_data):
    def fake(x, low, high, width=bits, narrow=False):
        table = options("FakeQuant", min=low, max=high, numBits=width, narrowRange=narrow)
        return net.op("FAKE_QUANT", x, options=table, shapes=[net.shape(x)])

    def trained(narrow):
        weights = fake(net.const(net.normal(8, 32, scale=0.2)), -0.635 - 0.005 * (not narrow), 0.635, 8, narrow)
        return net.model(fake(net.op("RELU", net.dense(fake(net.feed("x", (1, 32)), -1, 1), weights=weights)), 0, 1.02))

    net = Net()
    reference = trained(narrow=False)  # LiteRT runs no narrow FAKE_QUANT
    net = Net()
    result = ai_quant.quantize(trained(narrow=True), STATIC, net.data if with_data else None, io="float")
    assert not litert.float_ops(result) and "FAKE_QUANT" not in litert.kinds(result)
    assert litert.worst_snr(reference, result, net.data) > (30 if bits > 4 else 20)
    x, weights, _ = (op := litert.ops(result, "FULLY_CONNECTED")[0]).inputs
    assert weights.scale == pytest.approx([0.005]) and x.dtype == ("int16" if bits == 16 else "int8")
    if bits == 8:
        assert (x.scale, op.outputs[0].qparams) == (pytest.approx([2 / 255]), (pytest.approx([0.004]), (-128,)))


def test_the_options_survive_in_the_saved_recipe(net):
    result = qdq(net, pairs="per_consumer", axes={"CONV_2D": 3}, no_output_pair="SUB")
    again = ai_quant.quantize(net.content, json.loads(json.dumps(result.recipe)), net.data)
    assert again.quantized_model == result.quantized_model


@pytest.mark.parametrize("path", outside.each("models/real/*.tflite"))
def test_both_forms_of_a_real_model_agree(path):
    if "attention" in path.stem:
        pytest.skip("LiteRT cannot run the original")
    calibration, evaluation = ({k: v[:8] for k, v in part.items()} for part in outside.samples(path))
    common = {"stats": ai_quant.calibrate(path, calibration), "io": "float", "rewrites": "off"}
    fused, pairs = (quantized(path, STATIC, format=form, **common) for form in ("fused", "qdq"))
    expected, first, second = (litert.run(model, evaluation).values() for model in (path, fused, pairs))
    # Rounding differently, the two have independent noise of one power at worst, which costs 3 dB.
    agreement = np.mean([litert.snr_db(a, b) for a, b in zip(first, second, strict=True)])
    margin = agreement - np.mean([litert.snr_db(a, b) for a, b in zip(expected, first, strict=True)])
    print(f"{path.stem}: {margin:+.1f} dB")
    assert margin > -3
    assert grids(quantized(pairs, STATIC, io="float", rewrites="off")) == grids(fused)
