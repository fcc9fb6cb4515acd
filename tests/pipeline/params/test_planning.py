"""Shared scales and buffers, numerical traps, and fragile ops."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import ModelError, PlanError
from ai_quant.litert.model.schema import schema
from tests.support import litert, rules
from tests.support.fast import quantized
from tests.support.nets import RELU, RELU6, Net, options, two_layers

STATIC = {8: "static_wi8_ai8", 16: "static_wi8_ai16"}


def test_a_chain_of_moving_ops_has_one_scale():
    net = Net()
    pooled = net.pool("MAX_POOL_2D", net.conv(net.feed("x", (1, 6, 6, 3))))
    conv, *moves = litert.ops(quantized(net.model(net.reshape(pooled, 1, 72)), STATIC[8], net.data))
    assert {t.qparams for op in moves for t in (op.inputs[0], op.outputs[0])} == {conv.outputs[0].qparams}


def test_branches_that_only_a_concatenation_reads_need_no_requantizing():
    net = Net()
    x = net.feed("x", (1, 16))
    result = quantized(
        net.model(net.concat(net.dense(x), net.dense(x, weights=net.normal(8, 16)))), STATIC[8], net.data
    )
    assert litert.kinds(result) == ["FULLY_CONNECTED", "FULLY_CONNECTED", "CONCATENATION"]


def test_a_concatenation_does_not_coarsen_a_branch_that_others_read():
    net = Net()
    x = net.feed("x", (1, 16))
    fine = net.dense(x)
    model = net.model(net.concat(fine, net.dense(x, weights=net.normal(8, 16, scale=5))), net.dense(fine))
    result = quantized(model, STATIC[8], net.data)
    assert litert.kinds(result).count("QUANTIZE") == 1
    assert litert.worst_snr(model, result, net.data) > 35


@pytest.mark.parametrize(("second", "conversions"), [("LOGISTIC", 0), ("TANH", 2), ("ABS", 1)])
def test_a_fixed_range_is_requantized_only_in_a_conflict(second, conversions):
    net = Net()
    x = net.feed("x", (1, 32), -3, 3)
    model = net.model(net.concat(net.op("LOGISTIC", x), net.op(second, x)))
    result = quantized(model, STATIC[8], net.data)
    assert litert.kinds(result).count("QUANTIZE") == conversions
    assert litert.worst_snr(model, result, net.data) > 38


@pytest.mark.parametrize(
    ("recipe", "io", "types"),
    [
        (STATIC[8], None, "int8"),
        (STATIC[8], "float", "float32"),
        (STATIC[8], "uint8", "uint8"),
        (STATIC[8], "int16", "int16"),
        (STATIC[16], None, "int16"),
        (STATIC[16], "int8", "int8"),
        (STATIC[16], "uint8", "uint8"),
        ("dynamic_wi8_afp32", "int8", "int8"),
        ("auto", None, "float32"),
        ("auto", "int8", "int8"),
        ([rules.static(), rules.skip(operation="INPUT"), rules.skip(operation="OUTPUT")], None, "float32"),
    ],
)
def test_type_of_inputs_and_outputs(recipe, io, types):
    model, data = two_layers()
    result = ai_quant.quantize(model, recipe, data, io=io)
    assert litert.port_types(result) == [types, types]
    assert litert.worst_snr(model, result, data) > 33
    root = litert.tables(result)
    assert root.subgraphs[0].tensors[root.subgraphs[0].outputs[0]].name == b"fc2"
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


@pytest.mark.parametrize("recipe", [STATIC[8], STATIC[16], "dynamic_wi8_afp32", "auto"])
@pytest.mark.parametrize("io", ["uint8,float", "float,int8", "int8,int16", "uint8,int8"])
def test_inputs_and_outputs_of_different_types(recipe, io):
    model, data = two_layers()
    result = ai_quant.quantize(model, recipe, data, io=io)
    assert litert.port_types(result) == io.replace("float", "float32").split(",")
    assert litert.worst_snr(model, result, data) > 33
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


def test_the_types_are_the_same_by_flag_recipe_keyword_and_batch(folder, cli):
    wanted = ai_quant.quantize("model.tflite", STATIC[8], "data.npz", io=("uint8", "float"))
    assert isinstance(wanted.recipe, list)  # which litert-quantizer reads too
    (folder / "own.json").write_text('{"version": 1, "rules": "static_wi8_ai8", "io": "uint8, float"}')
    (folder / "jobs.json").write_text('{"version": 1, "model": "model.tflite", "io": ["uint8", "float"]}')
    cli("quantize model.tflite -d data.npz -r static_wi8_ai8 --io uint8,float -o flag.tflite")
    cli("quantize model.tflite -d data.npz -r own.json")
    cli("batch jobs.json -d data.npz -r static_wi8_ai8 -o .")
    for name in ("flag", "model_own", "model_static_wi8_ai8"):
        assert (folder / f"{name}.tflite").read_bytes() == wanted.quantized_model
    cli("tune model.tflite -d data.npz --min-snr 20 --io uint8,float")
    assert litert.port_types(folder / "model_tuned.tflite") == ["uint8", "float32"]
    assert litert.port_types(ai_quant.quantize("model.tflite", "own.json", "data.npz", io="int8")) == ["int8"] * 2
    assert "it names 3 types" in cli("quantize model.tflite --io int8,int8,float", 2)[1]


def test_outputs_that_are_inputs_constants_or_repeats():
    net = Net()
    x = net.feed("x", (1, 16))
    y = net.dense(x)
    model = net.model(x, y, y, net.op("SIN", y))
    for io in (None, "float", "uint8", "uint8,float", "float,int8"):
        assert litert.worst_snr(model, ai_quant.quantize(model, STATIC[8], net.data, io=io), net.data) > 33


def test_mixed_widths_convert_once_per_border():
    model, data = two_layers()
    result = quantized(model, [rules.static(), rules.static(16, regex="fc2")], data)
    assert litert.kinds(result) == ["FULLY_CONNECTED", "QUANTIZE", "FULLY_CONNECTED"]
    assert litert.worst_snr(model, result, data) > 35


def tied(same_tensor):
    net = Net()
    weights = net.const(net.normal(16, 16, scale=0.25), "w1")
    hidden = net.dense(net.feed("x", (1, 16)), weights=weights, name="fc1")
    return net.model(
        net.dense(hidden, weights=weights if same_tensor else net.alias(weights, "w2"), name="fc2")
    ), net.data


def weight_buffers(result):
    return {t.buffer for op in litert.ops(result) for t in op.inputs if t.shape == (16, 16) and t.data is not None}


@pytest.mark.parametrize("same_tensor", [True, False])
@pytest.mark.parametrize(
    "second", [rules.dynamic(regex="fc2"), rules.weight_only(regex="fc2"), rules.static(regex="fc2")]
)
def test_compatible_uses_keep_one_buffer(same_tensor, second):
    model, data = tied(same_tensor)
    result = ai_quant.quantize(model, [rules.dynamic(), second], data, strict=True)
    assert len(weight_buffers(result)) == 1
    assert litert.worst_snr(model, result, data) > 35


@pytest.mark.parametrize("same_tensor", [True, False])
@pytest.mark.parametrize("second", [rules.skip("fc2"), rules.dynamic(8, "TENSORWISE", "fc2"), rules.fp16("fc2")])
def test_incompatible_uses_are_split_or_refused(same_tensor, second):
    model, data = tied(same_tensor)
    result = ai_quant.quantize(model, [rules.dynamic(), second])
    assert len(weight_buffers(result)) == 2
    assert litert.worst_snr(model, result, data) > 35
    assert "shared buffer is split" in str(result.report.explanation)
    with pytest.raises(PlanError, match='"w1" and "w1"' if same_tensor else '"w1" and "w2"'):
        ai_quant.quantize(model, [rules.dynamic(), second], strict=True)


@pytest.mark.parametrize("bits", [8, 16])
def test_shared_bias_is_duplicated_but_pruned_shared_weights_are_not(bits):
    net = Net()
    values = net.normal(16, 16)
    values[3] = 0
    weights, bias = net.const(values), net.const(net.normal(16))
    outputs = [
        net.dense(net.feed(name, (1, 16), -span, span), weights=weights, bias=bias)
        for name, span in (("a", 1), ("b", 30))
    ]
    model = net.model(*outputs)
    result = quantized(model, STATIC[bits], net.data)
    assert len(weight_buffers(result)) == 1
    assert len({op.inputs[2].buffer for op in litert.ops(result)}) == 2
    assert litert.worst_snr(model, result, net.data) > 35


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("granularity", ["CHANNELWISE", "TENSORWISE"])
@pytest.mark.parametrize("tiny", [0, 1e-30, 1e-12, 1e-7])
@pytest.mark.parametrize("layer", ["dense", "conv"])
def test_tiny_weights_keep_their_bias_and_stay_in_xnnpack(bits, granularity, tiny, layer):
    net = Net()
    weights = net.normal(4, 1, 1, 8, scale=0.3)
    weights[slice(2) if granularity == "CHANNELWISE" else slice(4)] *= tiny
    x, bias = net.feed("x", (1, 2, 2, 8)), np.float32([1.5, -1, 0.5, 1])
    y = (
        net.conv(x, 4, 1, weights=weights, bias=bias)
        if layer == "conv"
        else net.dense(x, weights=weights[:, 0, 0], bias=bias)
    )
    model = net.model(y)
    result = ai_quant.quantize(model, [rules.static(bits, 8, granularity)], net.data)
    assert litert.worst_snr(model, result, net.data) > 38
    assert bits == 16 or not result.report.check.outside_xnnpack


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("residue", [0, 1e-9, 1e-5])
@pytest.mark.parametrize(
    "kind", ["ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "HARD_SWISH", "RELU", "MEAN", "dense", "matmul"]
)
def test_an_output_far_smaller_than_its_inputs_breaks_no_kernel(bits, residue, kind):
    net = Net()
    values = -net.random.uniform(4, 50, (8, 1, 2, 2, 8)).astype(np.float32)
    values[0, 0, 0, 0, 0] = residue
    x = net.feed("x", values=values)
    opposite, nudged = net.feed("o", values=-values), net.feed("n", values=values + np.float32(residue))
    quiet = {
        "ADD": lambda: net.binary("ADD", x, x, RELU),
        "SUB": lambda: net.binary("SUB", x, opposite, RELU),
        "MUL": lambda: net.binary("MUL", x, opposite, RELU),
        "SQUARED_DIFFERENCE": lambda: net.op(kind, x, nudged),
        "MEAN": lambda: net.reduce(kind, net.concat(nudged, opposite), 3),
        "dense": lambda: net.dense(x, weights=np.ones((8, 8), np.float32), activation=RELU),
        "matmul": lambda: net.matmul(net.concat(nudged, opposite), np.ones((16, 8), np.float32)),
    }.get(kind, lambda: net.op(kind, x))()
    model = net.model(net.binary("ADD", quiet, opposite))
    result = ai_quant.quantize(model, STATIC[bits], net.data)
    assert litert.worst_snr(model, result, net.data) > 35


@pytest.mark.parametrize("value", [0.0, 2.5, -1e-20])
@pytest.mark.parametrize("bits", [8, 16])
def test_constant_activations_get_valid_scales(value, bits):
    net = Net()
    model = net.model(net.dense(net.feed("x", values=np.full((2, 1, 16), value, np.float32))))
    result = ai_quant.quantize(model, STATIC[bits], net.data, trust_data=True)
    assert litert.worst_snr(model, result, net.data) > 35


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "weight_only_wi4_afp32", "fp16", "static_wi8_ai8", "auto"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["weights", "bias"])
def test_weights_that_are_not_finite_are_refused(recipe, value, where):
    net = Net()
    operands = {"weights": net.normal(4, 8), "bias": net.normal(4)}
    operands[where].flat[2] = value
    model = net.model(net.dense(net.feed("x", (1, 8)), **{key: net.const(v, key) for key, v in operands.items()}))
    with pytest.raises(ModelError, match=f'"{where}" hold NaN or infinity'):
        ai_quant.quantize(model, recipe, net.data)


def test_weights_too_large_for_float16_stay_float():
    net = Net()
    model = net.model(net.dense(net.dense(net.feed("x", (1, 8))), weights=net.normal(4, 8, scale=1e6)))
    result = ai_quant.quantize(model, "fp16")
    assert "too large for float16" in result.warnings[0]
    assert litert.worst_snr(model, result, net.data) > 55


def test_static_recipe_shrinks_an_embedding_table():
    net = Net()
    ids = net.feed("ids", values=net.random.integers(0, 500, (8, 4)).astype(np.int32))
    model = net.model(net.dense(net.op("EMBEDDING_LOOKUP", ids, net.normal(500, 64))))
    for recipe in STATIC.values():
        result = quantized(model, recipe, net.data)
        assert len(result) < 0.35 * len(model)
        assert litert.worst_snr(model, result, net.data) > 33


def boxes_and_scores(net, x):
    return net.reshape(net.concat(net.binary("MUL", net.dense(x), 500.0), net.op("LOGISTIC", net.dense(x))), 4, 16)


def near_zero(kind):
    def build(net, x):
        hidden = net.dense(x)
        small = net.binary("ADD", net.reduce("MEAN", net.binary("MUL", hidden, hidden), 2), 1e-7)
        if kind == "DIV":
            return net.binary("DIV", net.binary("MUL", hidden, hidden), small)
        return net.op("LOG", small) if kind == "LOG" else net.binary("MUL", hidden, net.op("RSQRT", small))

    return build


FRAGILE = {
    "CONCATENATION": boxes_and_scores,
    "SOFTMAX": lambda net, x: net.softmax(net.dense(x, 2000)),
    **{kind: near_zero(kind) for kind in ("DIV", "LOG", "RSQRT")},
}


@pytest.mark.parametrize("kind", FRAGILE)
def test_a_named_recipe_warns_of_a_fragile_op_and_auto_protects_it(kind):
    net = Net()
    loudness = np.float32([1, 0.3, 0.02, 0.004])[:, None] if kind in ("DIV", "LOG", "RSQRT") else 1
    x = net.feed("x", values=net.normal(16, 1, 4, 16) * loudness)
    net.dense = lambda x, units=8, dense=net.dense: dense(x, units, bias=None)
    model = net.model(FRAGILE[kind](net, x))
    named = ai_quant.quantize(model, STATIC[8], net.data, allow_inaccurate=True)
    assert any(warning.startswith(kind) for warning in named.warnings)
    auto = ai_quant.quantize(model, "auto", net.data)
    expected, actual = (litert.run(m, net.data)["y0"] for m in (model, auto))
    assert litert.snr_db(expected[..., -8:], actual[..., -8:]) > 28
    assert "auto protects" in str(auto.report.explanation)
    assert all(row.is_quantized for row in auto.report.explanation.ops if row.op == "FULLY_CONNECTED")
    assert ai_quant.quantize(model, auto.recipe, net.data).quantized_model == auto.quantized_model


@pytest.mark.parametrize("bits", [8, 16])
def test_quotients_near_zero_are_right(bits):
    net = Net()
    model = net.model(net.binary("DIV", net.feed("x", (256,)), net.feed("z", (256,), 20, 100)))
    assert litert.worst_snr(model, ai_quant.quantize(model, STATIC[bits], net.data), net.data) > 35


CLAMPED = {
    "ADD": lambda net, x, fused: net.binary("ADD", x, x, activation=fused),
    "MUL": lambda net, x, fused: net.binary("MUL", x, np.full(8, 0.5, np.float32), activation=fused),
    "CONV_2D": lambda net, x, fused: net.conv(x, bias=np.zeros(8, np.float32), activation=fused),
    "MAX_POOL_2D": lambda net, x, fused: net.op(
        "MAX_POOL_2D", x, options=options("Pool2D", **WINDOW, fusedActivationFunction=fused)
    ),
    "alone": lambda net, x, fused: net.op("RELU6" if fused == RELU6 else "RELU_N1_TO_1", x),
}
WINDOW = {"strideW": 1, "strideH": 1, "filterWidth": 2, "filterHeight": 2}


@pytest.mark.parametrize("recipe", ["static_wi8_ai8", "static_wi8_ai16"])
@pytest.mark.parametrize("fused", [RELU6, schema.ActivationFunctionType.RELU_N1_TO_1])
@pytest.mark.parametrize("kind", CLAMPED)
def test_a_clamp_far_beyond_tiny_values_still_fits_the_kernel(kind, fused, recipe):
    """A kernel turns the clamp's limit into an int32 on its result's scale."""
    net = Net()
    model = net.model(CLAMPED[kind](net, net.feed("x", (1, 4, 4, 8), low=-2e-7, high=2e-7), fused))

    assert litert.worst_snr(model, ai_quant.quantize(model, recipe, net.data), net.data) > 15
