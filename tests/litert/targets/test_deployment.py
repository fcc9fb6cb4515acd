"""The runtime that a file needs, several targets at once, and what reports say of devices."""

import json
from dataclasses import replace

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import RecipeError, TargetError
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from ai_quant.recipes.library import load_recipe
from tests.support import litert, op_cases, rules
from tests.support.fast import quantized
from tests.support.nets import Net, two_layers
from tests.support.task_metadata import metadata_bytes, with_metadata

STATIC, DYNAMIC, WEIGHTS = "static_wi8_ai8", "dynamic_wi8_afp32", "weight_only_wi8_afp32"


def stated_version(model):
    data = dict(read_model(model).metadata).get("min_runtime_version")
    return data and data.values().tobytes()


@pytest.mark.parametrize(
    ("recipe", "settings", "version", "need"),
    [
        (DYNAMIC, {}, b"2.17.0", "TFLite 2.17 or LiteRT 1.0"),
        (DYNAMIC, {"runtime": "2.14"}, b"2.3.0", "TFLite 2.14 or LiteRT 1.0"),
        ("weight_only_wi4_afp32", {}, b"2.18.0", "TFLite 2.18 or LiteRT 1.0"),
        ([rules.dynamic(2)], {}, b"2.22.0", "TFLite 2.22 or LiteRT 2.1.3"),
        ("llm_wi4", {}, b"2.21.0", "TFLite 2.21 or LiteRT 2.1"),  # older ones load it, and are wrong
    ],
)
def test_the_file_and_the_summary_name_the_runtime_that_it_needs(recipe, settings, version, need):
    graph = read_model(two_layers()[0])
    stale = InMemory(np.frombuffer(b"1.5.0".ljust(16, b"\0"), np.uint8))
    model = model_bytes(replace(graph, metadata=(("min_runtime_version", stale),)))
    result = ai_quant.quantize(model, recipe, **settings)
    assert stated_version(result.quantized_model) == version.ljust(16, b"\0")
    assert f"runtime: needs {need}" in result.details()
    assert ("older ones may load it, and be WRONG" in str(result.report)) == (recipe == "llm_wi4")


def test_only_the_runtime_setting_adds_the_entry():
    model, _ = two_layers()
    assert stated_version(quantized(model, DYNAMIC)) is None
    assert stated_version(quantized(model, DYNAMIC, runtime="1.2")).startswith(b"2.17.0\0")


@pytest.mark.parametrize(
    ("given", "read"),
    [
        *(("2.14", "tflite-2.14"), ("2.14.0", "tflite-2.14"), ("TFLite 2.3", "tflite-2.3"), ("2.20", "tflite-2.20")),
        *(("1.2", "litert-1.2"), ("2.2", "litert-2.2"), (" v2.4.1", "litert-2.4"), ("litert-2.14", "litert-2.14")),
        *(("2.1.2", "litert-2.1"), ("2.1.6", "litert-2.1.3"), ("2.22", "tflite-2.22")),
    ],
)
def test_a_release_is_read_and_saved(given, read):
    recipe = load_recipe(DYNAMIC, options={"runtime": given})
    assert recipe.to_json()["runtime"] == read and load_recipe(recipe.to_json()).settings == recipe.settings
    assert recipe.settings.target.runtime == recipe.settings.runtime


@pytest.mark.parametrize("given", ["", "2", "3.0", "1.9", "latest", "tflite-1.2", 2.1, True])
def test_an_unknown_release_is_refused(given):
    with pytest.raises(RecipeError, match="not a known release"):
        load_recipe(DYNAMIC, options={"runtime": given})


def test_an_op_that_the_runtime_lacks_in_any_form_is_named():
    net = Net()
    model = net.model(net.dense(op_cases.CASES["DILATE"](net)))
    with pytest.raises(TargetError, match=r"DILATE.*needs TFLite 2\.15"):
        ai_quant.quantize(model, DYNAMIC, runtime="2.14")


def test_an_old_runtime_keeps_dense_layers_dynamic_and_as_precise():
    model, data = two_layers()
    plain, old = (ai_quant.quantize(model, DYNAMIC, runtime=runtime) for runtime in (None, "2.14"))
    assert litert.kinds(old) == ["FULLY_CONNECTED", "MUL"] * 2 and not old.warnings
    assert litert.worst_snr(model, old, data) > litert.worst_snr(model, plain, data) - 0.5


def test_several_targets_are_met_at_once_and_saved(tmp_path):
    model, _ = two_layers()
    own = tmp_path / "a,b.json"
    own.write_text(
        json.dumps(
            {
                "version": 1,
                "name": "own",
                "extends": "cpu",
                "ops": {"CONV_2D": False, "RESHAPE": False, "BATCH_MATMUL": False},
            }
        )
    )
    assert "CONV_2D" in litert.kinds(quantized(model, WEIGHTS, target="cpu, GPU"))
    result = ai_quant.quantize(model, WEIGHTS, target=["gpu", str(own)])
    assert litert.kinds(result) == ["FULLY_CONNECTED"] * 2 and "the result is dynamic" in result.warnings[0]
    assert ai_quant.quantize(model, result.recipe).quantized_model == result.quantized_model
    for bad in (",", [], "cpu,gppu"):
        with pytest.raises(RecipeError, match="target"):
            ai_quant.quantize(model, WEIGHTS, target=bad)


def test_an_op_that_the_device_lacks_falls_to_the_cpu_with_a_warning():
    net = Net()
    result = ai_quant.quantize(
        net.model(net.op("LOG_SOFTMAX", net.dense(net.feed("x", (1, 64))))), DYNAMIC, target="gpu"
    )
    assert "gpu leaves 1 op on the CPU: 1 LOG_SOFTMAX" in result.warnings[-1]


def test_inspect_and_the_reports_show_where_any_file_runs(cli, folder):
    net = Net()
    model = net.model(net.op("LOG_SOFTMAX", net.conv(net.feed("x", (1, 8, 8, 4)), size=1, stride=2)))
    (folder / "model.tflite").write_bytes(model)
    np.savez("data.npz", **net.data)
    summary = cli(f"quantize model.tflite -r {DYNAMIC} -d data.npz -o out.tflite --target cpu --report page.html -v")[0]
    fits = {fit["device"]: fit for fit in cli("inspect out.tflite --json")[0]["deployment"]["devices"]}
    assert [(found["effect"], found["ops"]) for found in fits["gpu"]["findings"]] == [
        ("wrong", {"CONV_2D": 1}),
        ("cpu", {"LOG_SOFTMAX": 1}),
    ]
    assert {name: fit["runs"] for name, fit in fits.items() if fit["runs"]} == {"qualcomm": True}
    for shown in (summary, cli("inspect out.tflite")[0], (folder / "page.html").read_text()):
        assert "WRONG results: 1 CONV_2D" in shown
    assert "pass --target gpu" in summary


def test_the_stride_of_a_pointwise_convolution_is_taken_out_at_any_size():
    net = Net(samples=2)
    model = net.model(net.conv(net.feed("x", (1, 8, 8, 8)), size=1, stride=2))
    safe = ai_quant.quantize(model, STATIC, net.data)
    plain = quantized(model, STATIC, net.data, target="cpu")
    assert litert.kinds(safe) == ["DEPTHWISE_CONV_2D", *litert.kinds(plain)] and not safe.report.check.outside_xnnpack
    assert np.array_equal(litert.run(safe, net.data)["y0"], litert.run(plain, net.data)["y0"])


@pytest.mark.parametrize(
    ("mean", "std", "is_held"),
    [([127.5], [127.5], True), ([0], [255], True), ([124, 116, 104], [58, 57, 57], False), ([300], [255], False)],
)
def test_a_uint8_input_takes_its_scale_from_the_metadata(mean, std, is_held):
    net = Net()
    low, high = ((pixel - mean[0]) / std[0] for pixel in (64, 192))
    net.end(net.conv(net.feed("x", (1, 8, 8, 3), low, high)), signature="serving_default")
    model = with_metadata(net.graph(), metadata_bytes(mean, std))
    result = ai_quant.quantize(model, STATIC, net.data, io="uint8")
    assert any("MediaPipe feeds" in warning for warning in result.warnings) != is_held
    assert litert.port_types(result) == ["uint8" if is_held else "float32", "float32"]
    insisted = ai_quant.quantize(model, STATIC, net.data, io="uint8,uint8")
    assert litert.port_types(insisted) == ["uint8", "uint8"] and "refuse integer outputs" in str(insisted.warnings)
    assert any("MediaPipe feeds" in warning for warning in insisted.warnings) != is_held
    assert litert.port_types(ai_quant.quantize(model, STATIC, net.data, io="uint8", target="ethos-u")) == ["uint8"] * 2
    if is_held:
        real = net.data["x"]
        pixels = np.rint(real * std[0] + mean[0]).astype(np.uint8)  # as MediaPipe feeds them
        assert litert.snr_db(litert.run(model, {"x": real})["y0"], litert.run(result, {"x": pixels})["y0"]) > 30
