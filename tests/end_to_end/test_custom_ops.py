"""Custom ops: the registry, and the user's own kernels."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, load_delegate

import ai_quant
from ai_quant import CustomOps
from ai_quant.errors import InterpreterError, RecipeError
from tests.support import litert, outside, rules
from tests.support.custom_kernel import NAME, build_library, custom_net
from tests.support.fast import quantized
from tests.support.nets import Net

OWN = {0: {}, 1: {}}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("kernels") / "custom_op.so")


@pytest.fixture
def net():
    return custom_net()


def run(model, data, library):
    runner = Interpreter(model_content=litert.content(model), experimental_delegates=[load_delegate(str(library))])
    runner = runner.get_signature_runner()
    return np.array([np.concatenate(list(runner(x=x).values()), -1) for x in data["x"]])


def custom_op(net, library, registry, recipe="static_wi8_ai8"):
    with ai_quant.custom_kernels(library):
        model = quantized(net.content, recipe, net.data, io="float", custom_ops=registry)
    assert litert.snr_db(run(net.content, net.data, library), run(model, net.data, library)) > 25
    return litert.ops(model, "CUSTOM")[0]


@pytest.mark.parametrize("route", ["delegates", "registerers"])
def test_a_real_custom_op_is_calibrated_quantized_and_checked(net, library, route):
    registry = CustomOps().register(NAME, inputs={**OWN, 2: {}}, outputs=OWN).register("Other", inputs=OWN)
    with ai_quant.custom_kernels(**{route: [library if route == "delegates" else (library, "RegisterTestOp")]}):
        result = ai_quant.quantize(net.content, "static_wi8_ai8", net.data, io="float", custom_ops=registry)
    assert result.report.verdict.status == "verified" and not litert.float_ops(result)
    (op,) = litert.ops(result, "CUSTOM")
    assert [tensor.dtype for tensor in op.inputs + op.outputs] == ["int8", "int8", "int32", "int8", "int8"]
    assert len({tensor.qparams for tensor in op.inputs[:2] + op.outputs}) == 4
    assert litert.snr_db(run(net.content, net.data, library), run(result, net.data, library)) > 35
    assert result.warnings == ['the model has no custom op "Other"; `ai-quant inspect` lists its ops']
    assert not any(name.startswith(("AI_QUANT_DELEGATES", "AI_QUANT_REGISTERERS")) for name in os.environ)


def test_the_json_form_and_the_command_line_give_the_same_bytes(net, library, cli, folder):
    with ai_quant.custom_kernels(library):
        result = ai_quant.quantize(
            net.content, "static_wi8_ai8", net.data, custom_ops=CustomOps().register(NAME, OWN, OWN)
        )
    Path("custom.tflite").write_bytes(net.content)
    Path("recipe.json").write_text(json.dumps(result.recipe))
    np.savez("custom.npz", **net.data)
    line = "quantize custom.tflite -r recipe.json -d custom.npz -o out.tflite --force"
    for flag in (f"--delegate {library}", f"--registerer {library}=RegisterTestOp"):
        cli(f"{line} {flag}")
        assert Path("out.tflite").read_bytes() == result.quantized_model
    assert "LiteRT cannot run it to calibrate" in cli(line, status=2)[1]
    assert "cannot load Absent" in cli(f"{line} --registerer {library}=Absent", status=2)[1]
    assert "cannot load" in cli(f"{line} --delegate recipe.json", status=2)[1]


def test_operands_share_a_spec_in_separate_sets(net, library):
    first, second = ({"same_as": {"input": index}} for index in (0, 1))
    op = custom_op(net, library, CustomOps().register(NAME, OWN, {0: first, 1: second}))
    assert op.outputs[0].qparams == op.inputs[0].qparams != op.inputs[1].qparams == op.outputs[1].qparams


def test_inputs_share_a_spec_with_an_output(net, library):
    same = {"same_as": {"output": 0}}
    op = custom_op(net, library, CustomOps().register(NAME, {0: same, 1: same}, {0: {"symmetric": True}, 1: {}}))
    assert op.inputs[0].qparams == op.inputs[1].qparams == op.outputs[0].qparams != op.outputs[1].qparams
    assert op.outputs[0].zero_point == (0,)


def test_fixed_grids_are_kept_and_unlisted_operands_stay_float(net, library):
    op = custom_op(net, library, CustomOps().register(NAME, {1: {"scale": 0.03125, "zero_point": 5}}, {0: {}}))
    assert [tensor.dtype for tensor in op.inputs + op.outputs] == ["float32", "int8", "int32", "int8", "float32"]
    assert op.inputs[1].qparams == ((0.03125,), (5,))


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", [rules.static(), rules.skip(operation="CUSTOM_OP")]])
def test_a_registered_op_stays_float_unless_its_rule_is_static(net, library, recipe):
    assert custom_op(net, library, CustomOps().register(NAME, OWN, OWN), recipe).outputs[0].dtype == "float32"


def test_weights_and_a_bias_of_a_custom_op():
    net = Net()
    weights = net.normal(4, 8) * np.float32([[1], [2], [4], [8]])
    model = net.model(
        net.op("CUSTOM", net.feed("x", (1, 8)), weights, net.normal(4), shapes=[(1, 4)], custom_code="Layer")
    )
    specs = {0: {}, 1: {"axis": 0, "symmetric": True}, 2: {"bias_of": [0, 1]}}
    ranges = {name: {"min": -1, "max": 1} for name in ("x", "custom")}
    result = ai_quant.quantize(
        model, "static_wi8_ai8", stats=ranges, custom_ops=CustomOps().register("Layer", specs, {0: {}})
    )
    x, stored, bias = litert.ops(result, "CUSTOM")[0].inputs
    assert stored.scale == pytest.approx(np.abs(weights).max(1) / 127) and result.report.verdict.status == "unverified"
    assert bias.dtype == "int32" and bias.scale == pytest.approx(x.scale[0] * np.array(stored.scale))


@pytest.mark.parametrize(("inputs", "outputs"), [({3: {}}, {}), ({}, {2: {}}), ({-1: {}}, {})])
def test_an_index_out_of_range_names_the_op(net, library, inputs, outputs):
    with pytest.raises(RecipeError, match=f"{NAME}.*out of range"):
        custom_op(net, library, CustomOps().register(NAME, inputs, outputs))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({0: {"same_as": {"input": 1}}, 1: {"same_as": {"input": 0}}}, "circle"),
        ({0: {"same_as": {"output": 0}}}, "refers to output 0"),
        ({0: {}, 1: {"same_as": {"input": 0}, "scale": 1}}, "contradict"),
        ({0: {"symetric": True}}, 'did you mean "symmetric"'),
        ({}, "lists no operand"),
    ],
)
def test_a_faulty_spec_is_refused(inputs, message):
    with pytest.raises(RecipeError, match=message):
        CustomOps().register(NAME, inputs)


def test_a_missing_library_is_named():
    with pytest.raises(InterpreterError, match=r"absent\.so: no such library"), ai_quant.custom_kernels("absent.so"):
        pass


@outside.needed
def test_selfie_segmentation_is_quantized_around_its_custom_op():
    path = outside.model("selfie_segmentation")
    result = ai_quant.quantize(path, "static_wi8_ai8", {k: v[:4] for k, v in outside.samples(path)[0].items()})
    assert litert.float_ops(result) == ["CUSTOM"] and result.report.verdict.status == "verified"
