"""Results for GPUs, Qualcomm NPUs, older runtimes and small devices, on the real judges."""

import json
import os
import subprocess
import sys

import pytest

import ai_quant
from benchmarks.judges import WITHOUT_NETWORK, is_right, snrs_db
from benchmarks.target_rules import judge_rules
from tests.support import hazards, litert, op_cases, outside, rules
from tests.support.fast import quantized
from tests.support.nets import RELU6, SAME, Net, ints

STATIC, WIDE, DYNAMIC, WEIGHTS = "static_wi8_ai8", "static_wi8_ai16", "dynamic_wi8_afp32", "weight_only_wi8_afp32"
RECIPES = (DYNAMIC, WEIGHTS, STATIC, "fp16")


def traps():
    """A model with the layers that some device or runtime gets wrong in their plain form, and its samples."""
    net = Net(samples=4)
    x = net.conv(net.feed("x", (1, 16, 16, 3)), 16, size=9, stride=2, activation=RELU6)
    x = net.depthwise(net.conv(x, 16, size=1, stride=2))
    x = net.conv(net.conv(x, 16, groups=2), 16, size=1, groups=2)
    x = net.transpose_conv(net.pool("AVERAGE_POOL_2D", x, 3, 2, SAME))
    rows = net.matmul(net.dense(net.reshape(x, 1, 2, 32), 16), net.normal(1, 16, 8, scale=0.3))
    return net.model(rows, op_cases.embedding(net)), net.data


def faults(judge, model, data, files):
    """The names of the files that fail on the judge, are wrong there, or leave more ops on the CPU than the model."""
    contents = [(content, data) for content in (model, *files.values())]
    expected, *on_cpu = outside.judged("cpu", contents)
    original, *there = outside.judged(judge, contents)
    found = {}
    for name, own, cpu in zip(files, there, on_cpu, strict=True):
        if own.error or own.cpu_ops > original.cpu_ops:
            found[name] = own
        elif not all(map(is_right, snrs_db(expected, own), snrs_db(expected, cpu))):
            found[name] = snrs_db(expected, own), snrs_db(expected, cpu)
    return found


@pytest.mark.parametrize(
    ("judge", "settings", "recipes", "unsafe"),
    [
        ("gpu", {"target": "gpu"}, (*RECIPES, WIDE, "dynamic_wi4_afp32"), (DYNAMIC, WEIGHTS, STATIC)),
        ("gpu", {"target": "cpu,gpu,qualcomm", "runtime": "2.14"}, (DYNAMIC, STATIC), ()),
        ("qualcomm", {"target": "qualcomm"}, (DYNAMIC, STATIC, WIDE), (WEIGHTS,)),
        ("2.14", {"runtime": "2.14"}, (*RECIPES, WIDE, "dynamic_wi4_afp32", "llm_wi4"), (DYNAMIC, WIDE)),
        ("1.2", {"runtime": "1.2"}, (*RECIPES, WIDE, "dynamic_wi4_afp32", "llm_wi4"), ("fp16", "llm_wi4")),
        ("1.2", {"runtime": "2.14"}, ("fp16",), ()),  # every later release must run it too
    ],
)
def test_results_are_right_where_they_were_not(judge, settings, recipes, unsafe):
    model, data = traps()
    files = {name: quantized(model, name, data, **settings) for name in recipes}
    controls = {f"plain {name}": quantized(model, name, data, **hazards.LITERAL) for name in unsafe}
    found = faults(judge, model, data, files | controls)
    assert list(found) == list(controls), found


@outside.needed
@pytest.mark.parametrize(
    ("judge", "settings"),
    [("gpu", {"target": "cpu,gpu"}), ("qualcomm", {"target": "qualcomm"}), ("2.14", {"runtime": "2.14"})],
)
def test_a_published_resnet(judge, settings):
    path = outside.model("tiny_resnet")
    data = {name: values[:2] for name, values in outside.samples(path)[1].items()}
    assert not faults(judge, path.read_bytes(), data, {DYNAMIC: quantized(path, DYNAMIC, **settings)})


def test_channels_of_a_partitions_input_are_not_padded():
    net = Net(samples=2)
    x = net.feed("x", (1, 8, 8, 36))
    model = net.model(net.binary("ADD", net.conv(x, 42), net.op("PAD", x, ints([0, 0], [0, 0], [0, 0], [0, 6]))))
    result = quantized(model, WEIGHTS, target="qualcomm")
    assert "PAD" not in litert.kinds(result) and not faults("qualcomm", model, net.data, {WEIGHTS: result})


def test_the_qdq_form_loads_on_the_gpu():
    net = Net(samples=2)
    model = net.model(net.dense(net.conv(net.feed("x", (1, 4, 4, 4)))))
    assert not faults("gpu", model, net.data, {"qdq": quantized(model, STATIC, net.data, format="qdq", target="gpu")})


@pytest.mark.parametrize("target", ["ethos-u", "ethos-u85", "tflite-micro"])
def test_what_the_rules_accept_the_tool_accepts(target):
    outside.python_with("judges")
    outside.need_isolation()
    tally = judge_rules(target, range(40))
    assert tally.accepted >= 15 and tally.refused and not tally.faults


def test_cmsis_nn_gets_one_scale_for_an_int16_dense_layer():
    net = Net()
    model = net.model(net.dense(net.feed("x", (1, 64))))
    scales = {}
    for target, recipe in (("cmsis-nn", WIDE), ("cmsis-nn", STATIC), ("tflite-micro", WIDE)):
        (op,) = litert.ops(quantized(model, recipe, net.data, target=target), "FULLY_CONNECTED")
        scales[target, op.inputs[0].dtype] = len(op.inputs[1].scale)
    assert scales == {("cmsis-nn", "int16"): 1, ("cmsis-nn", "int8"): 8, ("tflite-micro", "int16"): 8}


def with_compiler(environment, *words):
    """Run a command line without a network, and with the compiler of this environment in reach."""
    root = outside.python_with(environment).parents[1]
    outside.need_isolation()
    command = [*WITHOUT_NETWORK, sys.executable, "-m", "ai_quant", "quantize", "model.tflite", "-d", "data.npz"]
    variables = {**os.environ, "AI_QUANT_COMPILERS": str(root), "PYTHONPATH": str(outside.PROJECT)}
    return subprocess.run([*command, *words, "-o", "out.tflite"], env=variables, capture_output=True, text=True)


def test_vela_confirms_a_result(folder):
    done = with_compiler("judges", "-r", STATIC, "--target", "ethos-u")
    assert "ethos-u: runs every op; checked by Vela" in done.stdout, done.stderr


def test_vela_overrules_rules_that_allow_too_much(folder):
    (folder / "lax.json").write_text(json.dumps({"version": 1, "name": "lax", "compiler": "vela-u55"}))
    done = with_compiler("judges", "-r", STATIC, "--io", "float", "--target", "lax.json")
    assert done.returncode == 1 and "Vela leaves 1 QUANTIZE, 1 DEQUANTIZE on the CPU" in done.stderr
    assert not (folder / "out.tflite").exists()


def test_qualcomms_compiler_names_the_ops_that_it_leaves_and_refuses_what_it_cannot_compile(folder):
    lax = {"version": 1, "name": "lax", "compiler": "qualcomm", "cpu_fallback": True}
    (folder / "lax.json").write_text(json.dumps(lax))
    (folder / "mixed.json").write_text(json.dumps([rules.dynamic(), rules.skip("fc2", "FULLY_CONNECTED")]))
    done = with_compiler("qualcomm", "-r", WEIGHTS, "--target", "lax.json")
    assert done.returncode == 1 and "per-channel" in done.stderr and not (folder / "out.tflite").exists()
    done = with_compiler("qualcomm", "-r", "mixed.json", "--target", "lax.json", "--json")
    fit = json.loads(done.stdout)["deployment"]["devices"][0]
    assert (fit["checked_by"], fit["findings"][0]["ops"]) == ("Qualcomm's compiler", {"FULLY_CONNECTED": 1})


def test_without_a_compiler_the_summary_says_that_only_rules_were_checked(folder, monkeypatch):
    monkeypatch.setattr("ai_quant.litert.targets.compilers.environments", list)
    monkeypatch.setenv("PATH", "")
    report = ai_quant.quantize("model.tflite", STATIC, "data.npz", target="ethos-u,qualcomm").report
    assert "ethos-u: runs every op; only its rules were checked, as Vela is not installed" in str(report)
    assert "qualcomm: runs every op; only its rules were checked, as Qualcomm's compiler is not" in str(report)
