"""A file that does not run is never reported as a success."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant.base.children import SPAWN_VARIABLE
from ai_quant.errors import CheckError, InaccurateError
from ai_quant.evaluation import check
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.runtime import segments
from ai_quant.pipeline import build as pipeline
from tests.support import rules
from tests.support.nets import Net, endless_loop, two_layers


@pytest.fixture
def sabotage(monkeypatch):
    """Changes a tensor of the lowered graph, as a fault in a stage would."""

    def install(label, **changes):
        lower = pipeline.lower

        def faulty(*arguments):
            edit = Edit(lower(*arguments))
            edit.change_tensor(next(t.id for t in edit.tensors.values() if t.label == label), **changes)
            return edit.finish()

        monkeypatch.setattr(pipeline, "lower", faulty)

    return install


def test_a_kernel_that_aborts_fails_the_job_and_keeps_the_old_output(sabotage, cli, folder):
    net = Net()
    Path("add.tflite").write_bytes(net.model(net.binary("ADD", net.feed("x", (1, 64)), 1.0, name="sum")))
    Path("out.tflite").write_bytes(b"old")
    sabotage("sum", qparams=QParams.single(1e-12))
    _, err = cli("quantize add.tflite -r static_wi8_ai16 -d data.npz -o out.tflite --force", status=1)
    assert "the interpreter crashed" in err
    assert Path("out.tflite").read_bytes() == b"old" and not list(folder.glob(".*"))


def test_a_failure_in_one_mode_only_is_a_failure(sabotage):
    model, data = two_layers()
    sabotage("fc2", qparams=QParams.single(1e-9))
    with pytest.raises(CheckError, match="with XNNPACK"):
        ai_quant.quantize(model, "static_wi8_ai8", data)


@pytest.mark.parametrize("has_data", [True, False])
def test_outputs_that_turn_to_nan_are_a_failure(sabotage, has_data):
    model, data = two_layers()
    sabotage("fc2/bias", data=InMemory(np.full(8, np.nan, np.float32)))
    with pytest.raises(CheckError, match="NaN or infinity"):
        ai_quant.quantize(model, "fp16", data if has_data else None)


def test_an_op_without_a_kernel_is_a_failure():
    net = Net()
    model = net.model(net.op("HARD_SWISH", net.feed("x", (8,))))
    with pytest.raises(CheckError, match="HARD_SWISH"):
        ai_quant.quantize(model, [rules.static(16, skip_checks=True)], net.data)


def test_a_run_that_does_not_end_is_not_verified(monkeypatch):
    monkeypatch.setenv("AI_QUANT_RUN_SECONDS", "0.1")
    assert "did not finish" in ai_quant.quantize(endless_loop()[0], "fp16").report.check.detail


def test_without_a_fork_the_verdicts_are_the_same(monkeypatch, sabotage):
    model, data = two_layers()
    forked = ai_quant.quantize(model, "static_wi8_ai8", data).report.verdict
    monkeypatch.setenv(SPAWN_VARIABLE, "1")
    assert ai_quant.quantize(model, "static_wi8_ai8", data).report.verdict == forked
    sabotage("fc2", qparams=QParams.single(1e-9))
    with pytest.raises(CheckError, match="with XNNPACK"):
        ai_quant.quantize(model, "static_wi8_ai8", data)


def test_where_the_original_cannot_run_the_output_is_unverified():
    net = Net()
    model = net.model(net.op("CUSTOM", net.dense(net.feed("x", (1, 8))), custom_code="Unknown", shapes=[(1, 8)]))
    result = ai_quant.quantize(model, "dynamic_wi8_afp32")
    assert result.report.verdict.status == "unverified"
    assert any("unverified" in warning and "Unknown" in warning for warning in result.warnings)


def test_a_large_model_is_only_loaded_without_samples(monkeypatch, sabotage):
    monkeypatch.setattr(segments, "LARGE_MODEL_BYTES", 1000)
    model, data = two_layers()
    stats = ai_quant.calibrate(model, data)
    for recipe, given in (("static_wi8_ai8", stats), ("dynamic_wi8_afp32", None)):
        report = ai_quant.quantize(model, recipe, stats=given).report
        assert (report.verdict.status, report.snr_db) == ("loaded", None)
    sabotage("fc2/weights", shape=(16, 32))
    with pytest.raises(CheckError):
        ai_quant.quantize(model, "static_wi8_ai8", stats=stats)


def test_a_lost_signal_ruins_a_result():
    model, data = two_layers()
    statistics = ai_quant.calibrate(model, data)
    too_narrow = replace(statistics, ranges={**statistics.ranges, "fc2": (-1e-2, 1e-2)})
    with pytest.raises(InaccurateError, match="ruined"):
        ai_quant.quantize(model, "static_wi8_ai8", data, stats=too_narrow)


def test_a_result_without_a_path_lives_in_a_file_that_goes_with_it(tmp_path):
    result = ai_quant.quantize(two_layers()[0], "fp16")
    path = result.path
    result.export_model(tmp_path / "kept.tflite")
    assert (tmp_path / "kept.tflite").read_bytes() == result.quantized_model
    del result
    assert not path.parent.exists()


@pytest.mark.parametrize("has_data", [True, False])
def test_a_call_with_many_products_in_blocks_runs_only_with_xnnpack(monkeypatch, has_data):
    model, data = two_layers()
    arguments = model, "dynamic_wi4b32_afp32", data if has_data else None
    assert "with and without" in ai_quant.quantize(*arguments, allow_inaccurate=True).report.check.detail
    monkeypatch.setattr(check, "MOST_PLAIN_PRODUCTS", 1)
    found = ai_quant.quantize(*arguments, allow_inaccurate=True).report.check
    assert found.status == "verified" and "were not run" in found.detail
    assert "with and without" in ai_quant.quantize(model, "dynamic_wi8_afp32").report.check.detail
