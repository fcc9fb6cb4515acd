"""Published models and the trap cases, judged by the outside judge."""

import csv
import json

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import InterpreterError, NothingToQuantizeError
from benchmarks.coverage import few_samples
from benchmarks.outside import BUILTINS
from benchmarks.tools.judge import judge
from tests.support import litert, outside

WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "EMBEDDING_LOOKUP")


def runs(model, data, xnnpack):
    try:
        litert.run(model, data, xnnpack)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("path", outside.each("models/*/*.tflite", lambda path: f"{path.parent.name}/{path.stem}"))
def test_every_builtin_runs_in_each_mode_in_which_the_original_runs(path):
    data = few_samples(path)
    modes = [xnnpack for xnnpack in (True, False) if runs(path, data, xnnpack)]
    ops = litert.ops(path)
    has_floats = any(tensor.dtype == "float32" for op in ops for tensor in op.inputs + op.outputs if tensor)
    has_weights = any(
        op.kind in WEIGHTED and op.inputs[1].dtype == "float32" and op.inputs[1].data is not None for op in ops
    )
    for recipe in BUILTINS:
        is_static = recipe.startswith(("static", "auto"))
        # The full search of `auto` takes most of a minute on the large networks; benchmarks/ runs that.
        is_long = recipe == "auto" and modes and len(ops) > 100
        given = {"stats": ai_quant.calibrate(path, data)} if is_long else {"data": data if modes or is_static else None}
        try:
            result = ai_quant.quantize(path, recipe, **given, allow_inaccurate=True)
        except NothingToQuantizeError:
            assert not has_weights and not (has_floats and recipe.startswith("static")), recipe
        except InterpreterError:
            assert is_static and not modes, recipe
        else:
            assert result.report.verdict.status == ("verified" if modes else "unverified"), recipe
            assert all(runs(result, data, xnnpack) for xnnpack in modes), recipe
            if path.parent.name == "small" and litert.run(path, data):
                assert litert.worst_snr(path, result, data) > (10 if "wi4" in recipe else 20), recipe


def judged(path, result, evaluation, tmp_path):
    np.savez(tmp_path / "evaluation.npz", **evaluation)
    return judge(path, result.path, tmp_path)


def peer_results():
    with (outside.SHARED / "peer-results.csv").open() as file:
        return {(row["model"], row["recipe"]): row for row in csv.DictReader(file) if row["snr_db"]}


@pytest.mark.parametrize("path", outside.each("models/real/*.tflite"))
def test_real_model_is_as_accurate_and_as_small_as_the_peers(path, tmp_path):
    rows = {recipe: row for (model, recipe), row in peer_results().items() if model == path.stem}
    calibration, evaluation = outside.samples(path)
    if not runs(path, few_samples(path), xnnpack=True):
        pytest.skip("LiteRT cannot run the original")
    kinds = set(litert.kinds(path))
    is_float32 = kinds.isdisjoint({"DEQUANTIZE"}) and path.stem != "tiny_keywords"
    statistics = ai_quant.calibrate(path, calibration)
    assert "static_wi8_ai8" in rows
    for recipe in rows if is_float32 else ["static_wi8_ai8"]:
        # The peer keeps biases float32, which only later runtimes compute right beside float16 weights.
        result = ai_quant.quantize(path, recipe, stats=statistics, runtime="1.4" if recipe == "fp16" else None)
        verdict = judged(path, result, evaluation, tmp_path)
        assert verdict["snr_db"] >= float(rows[recipe]["snr_db"]) - (1 if is_float32 else 1.5), recipe
        assert verdict["bytes"] <= 1.02 * int(rows[recipe]["bytes"]), recipe
        if recipe == "static_wi8_ai8":
            assert set(litert.float_ops(result)) <= {"CUSTOM", "PRELU"}
            if "PRELU" in kinds:
                integer = ai_quant.quantize(path, recipe, stats=statistics, rewrites="large")
                assert set(litert.float_ops(integer)) <= {"CUSTOM"}
            assert result.report.verdict.status == "verified"  # or the list below would be empty, having seen nothing
            assert set(result.report.check.outside_xnnpack) <= {"SOFTMAX", "AVERAGE_POOL_2D"}
            # A sparse or partly quantized original is small already, so its result need only not grow much.
            is_compressed = "DENSIFY" in kinds or "int8 constants" in ai_quant.inspect(path).bytes_by_kind
            assert verdict["size_ratio"] <= (1.02 if is_compressed else 0.75 if "CUSTOM" in kinds else 0.70)


@pytest.mark.parametrize("folder", outside.each("cases/*"))
def test_trap_case_meets_its_floor(folder):
    case, model = json.loads((folder / "case.json").read_text()), folder / "model.tflite"
    result = ai_quant.quantize(model, case["recipe"], folder / "calibration.npz", allow_inaccurate=True)
    if case["fragile"]:
        assert any("fragile" in warning or "the result is float" in warning for warning in result.warnings)
        result = ai_quant.quantize(model, "auto", folder / "calibration.npz")
    layers = [row for row in result.report.explanation.real_ops if row.op in WEIGHTED]
    assert len(layers) == sum(kind in WEIGHTED for kind in litert.kinds(model))
    assert all(row.is_quantized for row in layers)
    for xnnpack in (True, False):
        assert judge(model, result.path, folder, xnnpack)["worst_snr_db"] >= case["min_snr_db"]


@outside.needed
def test_the_published_kv_cache_has_one_scale():
    path = outside.model("toy_model_with_kv_cache_multi_signature")
    result = ai_quant.quantize(path, "static_wi8_ai8", outside.samples(path)[0])
    for names in (("cache_0", "output_1_0"), ("cache_1", "output_1_1")):
        qparams = [(port.scale, port.zero_point) for port in result.report.ports if port.name in names]
        assert len(qparams) == 4 and len(set(qparams)) == 1
    assert result.report.quantized_bytes < 0.4 * result.report.float_bytes
