"""Targets, judged by the tools of their makers, and the adjustment of convolution sizes."""

import functools
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from hypothesis import given, settings
from hypothesis import strategies as st

import ai_quant
from ai_quant.errors import RecipeError, TargetError
from ai_quant.litert.model.schema import schema
from ai_quant.litert.model.writer import model_bytes
from ai_quant.pipeline.lowering.conformance import violations
from ai_quant.recipes.library import load_recipe
from benchmarks.judges import WITHOUT_NETWORK
from tests.support import litert, op_cases, outside, rules
from tests.support.fast import built, quantized
from tests.support.nets import SAME, VALID, Net, ints, two_layers

STATIC = "static_wi8_ai8"
RULE = {"ops": "FULLY_CONNECTED", "why": "it is too odd"}
TINY = outside.each("models/real/tiny_*.tflite")


def judge(tool, *models):
    command = [outside.python_with("judges"), outside.PROJECT / "tests/support/judges.py", tool, *models]
    outside.need_isolation()
    done = subprocess.run([*WITHOUT_NETWORK, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def for_target(path, target, folder, recipe=STATIC):
    data = {name: values[:16] for name, values in outside.samples(path)[0].items()}
    return ai_quant.quantize(path, recipe, data, target=target, output=folder / path.name).path


@functools.cache
def calibrated(case):
    net = Net()
    model = op_cases.build(net, case)
    return net, model, ai_quant.calibrate(model, net.data)


def each_conforming_op(target, folder):
    """A file per op and width that the target takes as integers."""
    files = {}
    for name in (STATIC, "static_wi8_ai16"):
        recipe = load_recipe(name, options={"target": target})
        for case in (*op_cases.WEIGHTLESS, *op_cases.WEIGHTED):
            net, model, statistics = calibrated(case)
            result = built(model, recipe, stats=statistics)
            plan, lowered = result.plan, result.graph
            if not any(violations(plan, lowered, recipe.settings.target)) and not litert.float_ops(
                content := model_bytes(lowered)
            ):
                files[path := folder / f"{case}.{name}.tflite"] = net
                path.write_bytes(content)
    return files


def steps_from_litert(models, data):
    """How far TFLite Micro's first output is from that of LiteRT's reference kernels, in steps for integers."""
    expected = []
    for path, samples in zip(models, data, strict=True):
        interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        interpreter.allocate_tensors()
        inputs = interpreter.get_input_details()
        stored = [
            np.stack([litert.to_stored(v, d) for v in column[:4]])
            for column, d in zip(samples.values(), inputs, strict=True)
        ]
        np.savez(f"{path}.npz", *stored)
        expected.append([])
        for values in zip(*stored, strict=True):
            for details, value in zip(inputs, values, strict=True):
                interpreter.set_tensor(details["index"], value)
            interpreter.invoke()
            expected[-1].append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    pairs = zip(expected, judge("micro", *models), strict=True)
    return [np.abs(np.ravel(wanted).astype(float) - np.ravel(found)).max() for wanted, found in pairs]


def one_step(path):
    """In steps of the output. It spans many int16 steps where the target has only an int8 kernel for the op."""
    last = litert.ops(path)[-1]
    source, result = last.inputs[0], last.outputs[0]
    is_widened = (last.kind, source.dtype, result.dtype) == ("QUANTIZE", "int8", "int16")
    return np.ceil(source.scale[0] / result.scale[0]) if is_widened else 1


@pytest.mark.parametrize("path", TINY)
def test_vela_leaves_no_op_on_the_cpu(path, tmp_path):
    model = for_target(path, "ethos-u", tmp_path, "auto")
    assert judge("vela", model) == [0]
    assert not any(t.dtype == "float32" for op in litert.ops(model) for t in op.inputs + op.outputs if t)


@pytest.mark.parametrize("path", TINY)
def test_tflite_micro_is_within_one_step_of_litert(path, tmp_path):
    assert steps_from_litert([for_target(path, "tflite-micro", tmp_path)], [outside.samples(path)[1]])[0] <= 1


@pytest.mark.parametrize("path", TINY)
def test_the_tosa_converter_leaves_no_op_and_adds_no_slice(path, tmp_path):
    model = for_target(path, "tosa", tmp_path)
    (kinds,) = judge("tosa", model)
    assert "tosa.conv2d" in kinds and not [kind for kind in kinds if kind.startswith(("tfl.", "tosa.custom"))]
    assert kinds.count("tosa.slice") == litert.kinds(model).count("SLICE")


def test_the_tosa_converter_slices_what_is_not_adjusted(tmp_path):
    net = Net()
    model = net.model(net.pool("MAX_POOL_2D", net.conv(net.feed("x", (1, 12, 12, 4)), stride=2, padding=VALID)))
    paths = [tmp_path / "as_it_is.tflite", tmp_path / "adjusted.tflite"]
    for path, adjust in zip(paths, (False, None), strict=True):
        path.write_bytes(quantized(model, STATIC, net.data, target="tosa", adjust_convolutions=adjust))
    assert [kinds.count("tosa.slice") for kinds in judge("tosa", *paths)] == [2, 2]
    assert [litert.kinds(path).count("SLICE") for path in paths] == [0, 2]


def test_each_op_of_tflite_micro_agrees_with_litert(tmp_path):
    files = each_conforming_op("tflite-micro", tmp_path)
    steps = steps_from_litert(list(files), [net.data for net in files.values()])
    far = {path.name: step for path, step in zip(files, steps, strict=True) if step > one_step(path)}
    assert len(files) > 100 and not far


def test_each_op_of_tosa_is_converted(tmp_path):
    files = each_conforming_op("tosa", tmp_path)
    left = [[kind for kind in kinds if kind.startswith(("tfl.", "tosa.custom"))] for kinds in judge("tosa", *files)]
    assert len(files) > 100 and not {path.name: kinds for path, kinds in zip(files, left, strict=True) if kinds}


def test_each_op_of_ethos_u_runs_on_the_npu(tmp_path):
    files = each_conforming_op("ethos-u", tmp_path)
    assert len(files) > 80 and not [
        path.name for path, count in zip(files, judge("vela", *files), strict=True) if count
    ]


@pytest.mark.parametrize("recipe", [STATIC, "static_wi8_ai16", "dynamic_wi4_afp32", "weight_only_wi4_afp32", "auto"])
def test_xnnpack_takes_every_op(recipe):
    net = Net()
    x = net.op("HARD_SWISH", net.depthwise(net.conv(net.feed("x", (1, 8, 8, 4)))))
    model = net.model(net.softmax(net.dense(net.reshape(net.op("ABS", x), 1, 512))))
    result = ai_quant.quantize(model, recipe, net.data, target="xnnpack")
    assert result.report.check.outside_xnnpack == () and litert.worst_snr(model, result, net.data) > 15


def test_a_target_departs_from_the_recipe_and_says_so():
    model, data = two_layers()
    result = ai_quant.quantize(model, "dynamic_wi4_afp32", data, target="tflite-micro")
    weights = litert.ops(result, "DEQUANTIZE")[0].inputs[0]
    assert (weights.dtype, len(weights.scale)) == ("int8", 1)  # Micro's DEQUANTIZE reads only the first scale
    assert "tflite-micro has no dynamic kernel for it" in result.warnings[0]


def test_each_op_that_cannot_conform_is_named_and_nothing_is_written(cli, folder):
    net = Net()
    x = net.op("SIN", net.dense(net.feed("x", (1, 64)), name="layer"), name="wave")
    Path("sine.tflite").write_bytes(net.model(net.dense(net.op("COS", x, name="other"), name="last")))
    Path("recipe.json").write_text(json.dumps([rules.static(), rules.skip("last", "FULLY_CONNECTED")]))
    line = "sine.tflite -r recipe.json -d data.npz --target ethos-u"
    _, error = cli(f"quantize {line} -o out.tflite", status=1)
    assert 'SIN "wave", COS "other" (the target does not have this op)' in error and not Path("out.tflite").exists()
    assert "(it computes in float: rule 2 is no_quantize)" in error
    assert sum("cannot take" in warning for warning in cli(f"explain {line} --json")[0]["warnings"]) == 3
    assert "pass --io int8" in cli("quantize model.tflite -d data.npz --target tosa --io float", status=1)[1]


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"granularities": ["tensor"]}, "per tensor"),
        ({"ops": {"FULLY_CONNECTED": ["int8"]}, "extends": "tosa"}, "static int8"),
        ({"ops": {"FULLY_CONNECTED": False}, "extends": "tosa"}, "does not have this op"),
        ({"ops": {"FULLY_CONNECTED": {"max_version": 4}}}, "needs version 7, and the target has 4"),
        ({"ops": {"FULLY_CONNECTED": {"max_version": 5}}, "extends": "cpu"}, "static int8"),
        ({"ops": {"ADD": False}, "extends": "cpu"}, "static int16"),
        ({"ops": {"FULLY_CONNECTED": False}, "extends": "cpu"}, "does not have this op"),
        ({"ops": {"ADD": True}}, "does not have this op"),
        ({"max_inputs": 2}, "more than 2 inputs"),
        ({"constant_inputs": [0]}, "its input 0 is not a constant"),
        ({"rules": [{**RULE, "when": {"type": "int16", "depth": {"over": 63}}}]}, "static int8"),
        ({"rules": [{**RULE, "when": {"type": "int16", "depth": {"over": 64}}}]}, "static int16"),
        ({"rules": [{**RULE, "when": {"options.keepNumDims": True}}]}, "it is too odd"),
        ({"rules": [{**RULE, "when": {"dept": 3}}]}, 'did you mean "depth"'),
        ({"rules": [{**RULE, "when": {"depth": {"above": 3}}}]}, 'the key "above" is unknown'),
        ({"workarounds": ["split_scale"]}, 'did you mean "split_scales"'),
        ({"compiler": "rm -rf"}, "is unknown"),
        ({"max_rank": 1}, "more than 1 axes"),
        ({"ops": {"FULLY_CONNECTED": {"max_options": {"fusedActivationFunction": 0}}}}, "is over 0"),
        ({"weights": ["int4"]}, "float"),
        ({"weights": ["int4"], "integer_only": True}, "no int8 weights"),
        ({"ops": {"FULY_CONNECTED": True}}, 'did you mean "FULLY_CONNECTED"'),
        ({"version": 2}, "upgrade ai_quant"),
    ],
)
def test_a_target_of_the_users_own(changes, outcome, tmp_path):
    (tmp_path / "npu.json").write_text(json.dumps({"version": 1, "name": "npu", **changes}))
    model, data = two_layers()
    try:
        result = ai_quant.quantize(model, "static_wi8_ai16", data, target=tmp_path / "npu.json")
    except (TargetError, RecipeError) as error:
        found = str(error)
    else:
        found = result.report.explanation.real_ops[0].result
        assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model
    assert outcome in found


def test_the_targets_are_listed(cli, folder):
    assert list(cli("targets --json")[0]["targets"]) == [
        *("cmsis-nn", "cpu", "ethos-u", "ethos-u85", "gpu", "qualcomm", "tflite-gpu", "tflite-micro", "tosa", "xnnpack")
    ]
    assert json.loads(cli("targets tosa")[0])["adjust_convolutions"] is True
    assert 'did you mean "ethos-u"' in cli("explain model.tflite --target ethos", status=2)[1]


@settings(max_examples=40)
@given(
    st.tuples(st.integers(9, 16), st.integers(9, 16)),
    st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 2)),
    st.sampled_from([VALID, SAME]) | st.lists(st.integers(0, 3), min_size=4, max_size=4),
    st.sampled_from(["conv", "depthwise"]),
    st.sampled_from([(STATIC, "fused"), (STATIC, "qdq"), ("static_wi8_ai16", "fused"), ("fp16", "fused")]),
    st.booleans(),
)
def test_adjusted_convolutions_fit_exactly_and_give_the_same_bits(size, window, padding, kind, form, is_shared):
    net, (kernel, stride, dilation) = Net(samples=2), window
    x = net.feed("x", (1, *size, 2), -1, 3)
    if isinstance(padding, list):
        x, padding = net.op("PAD", x, ints([0, 0], padding[:2], padding[2:], [0, 0])), VALID
    y = getattr(net, kind)(x, size=kernel, stride=stride, padding=padding, dilation=dilation)
    model = net.model(y, *([net.op("ABS", x)] if is_shared else []))
    plain, adjusted = (
        quantized(model, form[0], net.data, format=form[1], adjust_convolutions=a, target="cpu") for a in (False, True)
    )
    for xnnpack in (True, False):
        before, after = (litert.run(result, net.data, xnnpack) for result in (plain, adjusted))
        assert all(np.array_equal(before[name], after[name]) for name in before)
    (op,) = litert.ops(adjusted, "CONV_2D", "DEPTHWISE_CONV_2D")
    for length, count in zip(op.inputs[0].shape[1:3], op.outputs[0].shape[1:3], strict=True):
        reached = (count - 1) * stride + dilation * (kernel - 1) + 1
        assert length == reached or (padding == schema.Padding.SAME and length < reached)
    assert all(cut.inputs[0].qparams == cut.outputs[0].qparams for cut in litert.ops(adjusted, "SLICE"))


def test_uneven_same_padding_and_dynamic_ops_get_no_slice():
    net = Net()
    model = net.model(net.conv(net.conv(net.feed("x", (1, 8, 8, 4)), stride=2), 8, 1, stride=2))
    adjusted = quantized(model, STATIC, net.data, adjust_convolutions=True, target="cpu")
    assert litert.kinds(adjusted) == ["CONV_2D", "SLICE", "CONV_2D"]
    result = ai_quant.quantize(model, "dynamic_wi8_afp32", adjust_convolutions=True)
    assert "SLICE" not in litert.kinds(result) and "dynamic" in str(result.report.explanation)
