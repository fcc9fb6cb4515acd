"""Overrides per tensor, rules that start after a tensor, and exported scales."""

import json
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import RecipeError
from tests.support import litert, outside, rules
from tests.support.fast import quantized
from tests.support.nets import RELU, Net

STATIC = "static_wi8_ai8"
both_forms = pytest.mark.parametrize("form", ["fused", "qdq"])


@pytest.fixture(scope="module")
def net():
    """x -> a -> b -> c, with `side` and the RESHAPE `flat` reading a too."""
    net = Net()
    a = net.dense(net.feed("x", (1, 32)), 16, name="a")
    c = net.dense(net.dense(a, 16, activation=RELU, name="b"), 8, name="c")
    flat = net.op("RESHAPE", a, np.int32([16]), name="flat")
    net.content = net.model(c, net.dense(a, 4, name="side"), net.softmax(flat, "probabilities"))
    return net


def build(net, overrides, form="fused", recipe=STATIC, floor=25):
    result = ai_quant.quantize(net.content, recipe, net.data, overrides=overrides, format=form)
    assert result.report.verdict.status == "verified" and litert.worst_snr(net.content, result, net.data) > floor
    return result


def codes(model, name, reader=None):
    """The quantized tensor that stands for `name`: as written, or as the op that makes `reader` gets it."""
    ops = litert.ops(model)
    makers = {op.outputs[0].name: op for op in ops}
    if reader:
        tensor = makers[reader].inputs[0]
        return tensor if tensor.scale else makers[tensor.name].inputs[0]
    tensor = next(t for op in ops for t in op.inputs + op.outputs if t and t.name == name)
    return tensor if tensor.scale else next(op for op in ops if op.inputs[0].name == name).outputs[0]


@both_forms
@pytest.mark.parametrize(
    ("override", "scale", "zero_point"),
    [
        ({"scale": 0.02, "zero_point": -7}, 0.02, -7),
        ({"scale": 0.02}, 0.02, 0),
        ({"min": -2.0, "max": 3.1}, 0.02, -28),
        ({"min": -2.0, "max": 2.54, "symmetric": True}, 0.02, 0),
        ({"min": -2.0, "max": 3.08, "reduced_range": True}, 0.04, -14),
        ({"min_real_range": 7.62, "symmetric": True}, 0.03, 0),
    ],
)
def test_the_grid_of_an_activation(net, form, override, scale, zero_point):
    tensor = codes(build(net, {"a": override}, form), "a")
    assert tensor.dtype == "int8" and tensor.scale == pytest.approx([scale]) and tensor.zero_point == (zero_point,)


@both_forms
def test_what_is_left_out_comes_from_calibration(net, form):
    low, high = ai_quant.calibrate(net.content, net.data).ranges["a"]
    assert codes(build(net, {"a": {"max": 4.0}}, form), "a").scale == pytest.approx([(4 - low) / 255])
    centred = codes(build(net, {"a": {"symmetric": True}}, form), "a")
    assert centred.qparams == (pytest.approx([max(-low, high) / 127]), (0,))


@both_forms
@pytest.mark.parametrize("recipe", [STATIC, "dynamic_wi8_afp32", "weight_only_wi8_afp32"])
def test_the_grid_of_weights(net, form, recipe):
    scales = np.linspace(0.006, 0.01, 16, dtype=np.float32)
    overrides = {
        "a/weights": {"scale": scales, "axis": 0},
        "b/weights": {"min": -1.27, "max": 1.27},
        "c/weights": {"reduced_range": True},
        "side/weights": {"type": "int4"},
    }
    result = build(net, overrides, form, recipe, floor=12)
    assert codes(result, "a/weights").scale == tuple(scales.tolist())
    assert codes(result, "b/weights").scale == pytest.approx([0.01])
    assert np.abs(codes(result, "c/weights").data.view(np.int8)).reshape(8, 16).max(1).tolist() == [63] * 8
    assert (side := codes(result, "side/weights")).dtype == "int4" and len(side.scale) == 4
    assert json.loads(json.dumps(result.recipe))["overrides"]["a/weights"]["scale"] == scales.tolist()


@both_forms
def test_an_int16_island(net, form):
    overrides = {
        "a": {"convert": {"type": "int16", "consumers": ["b"]}},
        "b": {"type": "int16", "convert": {"type": "int8"}},
    }
    result = build(net, overrides, form)
    assert [codes(result, name).dtype for name in ("a", "b")] == ["int8", "int16"]
    readers = {op.outputs[0].name: op.outputs[0].name for op in litert.ops(result, "FULLY_CONNECTED")}
    assert [codes(result, "", reader).dtype for reader in readers] == ["int8", "int16", "int8", "int8"]


def test_a_type_without_a_conversion_reaches_the_readers(net):
    result = build(net, {"b": {"type": "int16"}})
    assert [op.inputs[0].dtype for op in litert.ops(result, "FULLY_CONNECTED")] == ["int8", "int16", "int16", "int8"]
    assert litert.port_types(result) == ["int8"] * 4
    assert 'the override of "b" makes it int16' in str(result.report.explanation)


@both_forms
def test_a_conversion_to_another_grid_for_one_reader(net, form):
    result = build(net, {"a": {"convert": {"type": "int8", "scale": 0.03, "consumers": "b"}}}, form)
    assert codes(result, "", "b").scale == pytest.approx([0.03]) != codes(result, "a").scale


@both_forms
def test_an_unsigned_input(net, form):
    result = build(net, {"x": {"type": "uint8", "scale": 1 / 128, "zero_point": 128}}, form)
    assert litert.port_types(result)[0] == "uint8" and codes(result, "x").qparams == ((1 / 128,), (128,))


def test_an_op_that_moves_codes_is_requantized_between_two_grids(net):
    result = build(net, {"a": {"scale": 0.02}, "flat": {"scale": 0.03}})
    (reshape,) = litert.ops(result, "RESHAPE")
    assert reshape.inputs[0].scale == reshape.outputs[0].scale == pytest.approx([0.03])
    assert codes(result, "a").scale == pytest.approx([0.02])


def test_a_narrow_result_does_not_clip_what_other_ops_read(net):
    model = quantized(net.content, STATIC, net.data, overrides={"flat": {"min": -0.1, "max": 0.1}})
    assert codes(model, "a").qparams == codes(quantized(net.content, STATIC, net.data), "a").qparams


def test_an_activation_per_channel_is_for_the_qdq_form(net):
    override = {"a": {"min": [-2.0] * 16, "max": np.linspace(2, 3, 16), "axis": -1}}
    tensor = codes(build(net, override, "qdq"), "a")
    assert tensor.axis == 1 and tensor.scale == pytest.approx(np.linspace(4, 5, 16) / 255)
    with pytest.raises(RecipeError, match="fused activations per channel"):
        build(net, override)


def test_an_overridden_tensor_is_not_merged_away():
    net = Net()
    net.content = net.model(net.op("RELU", net.dense(net.feed("x", (1, 32)), name="a")))
    assert codes(build(net, {"a": {"scale": 0.02}}), "a").scale == pytest.approx([0.02])


def test_an_override_that_no_op_uses_is_a_warning(net):
    result = ai_quant.quantize(net.content, "dynamic_wi8_afp32", overrides={"a": {"scale": 0.1}})
    assert any('"a": no effect' in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"flatt": {}}, 'no such tensor.*did you mean "flat"'),
        ({"a": {"scale": 0.1, "min": 0}}, "scale and min contradict"),
        ({"a": {"scale": 0.1, "zero_point": 3, "symmetric": True}}, "contradicts zero_point"),
        ({"a": {"scale": 0.1, "zero_point": 200}}, "outside int8"),
        ({"a": {"zero_point": 1}}, "needs a scale"),
        ({"a": {"scale": 0}}, "too small"),
        ({"a": {"scale": "0.1"}}, "give a finite number"),
        ({"a": {"min": 1, "max": -1}}, "min is above max"),
        ({"a": {"scale": 1e-9}}, "fails at so fine a scale"),
        ({"a": {"symetric": True}}, 'did you mean "symmetric"'),
        ({"a/weights": {"scale": [0.1, 0.2]}}, "no axis"),
        ({"a/weights": {"scale": [0.1, 0.2], "axis": 0}}, "2 values for 16 channels"),
        ({"a/weights": {"axis": 2}}, "has no axis 2"),
        ({"a/weights": {"axis": 1}}, "scales along axis 1"),
        ({"a/weights": {"scale": 1e-12}}, "needs a scale of up to"),
        ({"a/weights": {"symmetric": False}}, "weights with a zero point"),
        ({"a/bias": {"scale": 0.5}}, "not that of input times weights"),
        ({"a": {"convert": {"type": "int16", "consumers": ["c"]}}}, 'no consumer of the tensor is named "c"'),
        ({"a": {"convert": [{"type": "int16"}, {"type": "int8"}]}}, "same consumers"),
        ({"a": {"type": "int8"}, "b": {"type": "int16"}}, "mixes int8 and int16"),
        ({"b": {"type": "int16", "scale": 0.001, "zero_point": 9}}, "zero point"),
        ({"probabilities": {"scale": 0.01}}, "other than the fixed one"),
        ({"c": {"scale": 0.1}, "y0": {"scale": 0.2}}, "contradicts"),
        ([{"a": {"scale": 0.1}}, {"a": {"scale": 0.2}}], "contradicts"),
        ("absent.json", "cannot be read"),
    ],
)
def test_faulty_overrides_are_refused(net, overrides, message):
    with pytest.raises(RecipeError, match=message):
        ai_quant.quantize(net.content, STATIC, net.data, overrides=overrides)


def test_two_results_of_one_split_cannot_differ():
    net = Net()
    table = litert.schema.SplitOptionsT(2)
    model = net.model(*net.op("SPLIT", np.int32(1), net.feed("x", (1, 8)), out=["float32"] * 2, options=table))
    with pytest.raises(RecipeError, match="contradicts the scale of another operand of SPLIT"):
        quantized(model, STATIC, net.data, overrides={"y0": {"scale": 0.1}, "y1": {"scale": 0.2}})


@both_forms
@pytest.mark.parametrize(
    "recipe", [STATIC, "static_wi8_ai16", "dynamic_wi4b32_afp32", "weight_only_wi4_asymmetric_afp32"]
)
def test_exported_scales_give_the_same_file_without_data(net, tmp_path, form, recipe):
    scales = tmp_path / "scales.json"
    first = ai_quant.quantize(net.content, recipe, net.data, export_scales=scales, format=form)
    assert {"a/weights", "side/weights"} <= json.loads(scales.read_text())["tensors"].keys()
    again = ai_quant.quantize(net.content, recipe, overrides=scales, format=form)
    assert again.quantized_model == first.quantized_model and again.warnings == first.warnings


@pytest.mark.parametrize(
    "path", outside.each("models/real/[fhst]*[ers].tflite") + outside.each("models/real/[st]*n.tflite")
)
def test_exported_scales_of_a_real_model_load_again(path, tmp_path):
    data, scales = {k: v[:4] for k, v in outside.samples(path)[0].items()}, tmp_path / "scales.json"
    first = ai_quant.quantize(path, STATIC, data, export_scales=scales, allow_inaccurate=True)
    assert quantized(path, STATIC, overrides=scales) == first.quantized_model


def test_the_scales_of_an_equalized_model_are_refused(tmp_path):
    net, gains = Net(), np.float32([100, *[1] * 15])
    uneven = net.dense(net.feed("x", (1, 32)), weights=net.normal(16, 32) * gains[:, None], activation=RELU)
    model = net.model(net.dense(uneven, weights=net.normal(8, 16) / gains, name="last"))
    ai_quant.quantize(model, STATIC, net.data, recovery="equalize", export_scales=tmp_path / "scales.json")
    with pytest.raises(RecipeError, match=r"scales\.json: .* equalized.*--recovery none"):
        ai_quant.quantize(model, STATIC, overrides=tmp_path / "scales.json")


def test_scales_on_the_command_line(cli, folder):
    cli("quantize model.tflite -r static_wi8_ai8 -d data.npz -o first.tflite --export-scales scales.json")
    Path("recipes").mkdir()
    Path("recipes/own.json").write_text(json.dumps({"version": 1, "rules": STATIC, "overrides": "../scales.json"}))
    for options in ("-r static_wi8_ai8 --overrides scales.json", "-r recipes/own.json"):
        cli(f"quantize model.tflite {options} -o again.tflite --force")
        assert Path("again.tflite").read_bytes() == Path("first.tflite").read_bytes()
    assert "is an input" in cli("quantize model.tflite --overrides scales.json -o scales.json --force", status=2)[1]


def test_a_rule_selects_the_ops_after_a_tensor(net):
    head = {"after": "b", "operation": "*", "algorithm_key": "no_quantize"}
    result = build(net, None, recipe=[rules.static(), head])
    assert [op.inputs[1].dtype for op in litert.ops(result, "FULLY_CONNECTED")] == ["int8", "int8", "float32", "int8"]
    assert ai_quant.quantize(net.content, result.recipe, net.data).quantized_model == result.quantized_model
    with pytest.raises(RecipeError, match=r'rule 2, after: no tensor is named "sid"; did you mean "side"'):
        build(net, None, recipe=[rules.static(), head | {"after": "sid"}])


@pytest.mark.parametrize("regex", ["(a+)+$x", "(a|aa)+;x", "(a{1000}){1000}", "(.*){30}z", "(a|a)" * 40 + "x"])
def test_a_regex_is_either_searched_quickly_or_refused(regex):
    net = Net()
    model = net.model(net.dense(net.feed("x", (1, 8)), name="a" * 60))
    try:
        outcome = ai_quant.explain(model, [rules.dynamic(regex=regex)]).warnings[0]
    except RecipeError as error:
        outcome = str(error)
    assert "would take too long" in outcome or "matches no op" in outcome
