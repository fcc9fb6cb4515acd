"""A container and a text file in, a model that chats out."""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import ai_quant
from ai_quant.algorithms.products import _libraries
from ai_quant.base.deadline import Deadline
from ai_quant.errors import BudgetError, CheckError, DataError, InterpreterError, RecipeError
from ai_quant.language import batched_ops, own_text
from ai_quant.language import chat as runtime_chat
from ai_quant.language.cursor import LayerCursor
from tests.support import chat, litert, outside
from tests.support.containers import contents

PLAIN = "dynamic_wi4b32_afp32"

pytestmark = pytest.mark.usefixtures("little_text")


@pytest.fixture
def notes(folder):
    Path("notes.txt").write_text(chat.text(700))
    Path("m.litertlm").write_bytes(chat.bundle())
    return "notes.txt"


@functools.cache
def divergence_under(recipe, separate_embedder=False):
    bundle = chat.bundle(separate_embedder)
    return chat.divergence(bundle, ai_quant.quantize(bundle, recipe).quantized_model)


@pytest.mark.parametrize("separate_embedder", [False, True])
def test_llm_wi4_on_text_beats_plain_int4_and_its_check_tells_by_how_much(notes, separate_embedder):
    bundle = chat.bundle(separate_embedder)
    result = ai_quant.quantize(bundle, "llm_wi4", notes)
    measured = chat.divergence(bundle, result.quantized_model)
    assert measured < 0.7 * divergence_under(PLAIN, separate_embedder)
    reported = result.report.to_json()["language"]
    assert reported["text"] == "held-out parts of notes.txt" and reported["tokens"] > 40
    assert reported["kl_divergence"] == pytest.approx(measured, rel=0.6)
    assert str(result.report).startswith("kept: KL divergence")
    layers = litert.ops(contents(result.quantized_model)[2], "FULLY_CONNECTED", "EMBEDDING_LOOKUP")
    assert len({op.inputs[1].buffer for op in layers if op.inputs[1].dtype == "int4"}) == 7 * chat.LAYERS + 1


def test_without_text_the_model_writes_its_own_and_threads_do_not_change_the_bytes(monkeypatch):
    results = []
    for threads in "12":
        monkeypatch.setenv("AI_QUANT_THREADS", threads)
        results.append(ai_quant.quantize(chat.bundle(), "llm_wi4"))
    assert results[0].quantized_model == results[1].quantized_model
    assert chat.divergence(chat.bundle(), results[0].quantized_model) < 0.7 * divergence_under(PLAIN)
    assert results[0].report.language.text == "built-in text"


def test_auto_is_llm_wi8_which_spares_the_activations():
    assert divergence_under("auto") == divergence_under("llm_wi8") < 0.5 * divergence_under("dynamic_wi8_afp32")


def test_a_decoder_with_an_op_that_numpy_lacks_is_fitted_by_segment(notes, monkeypatch):
    monkeypatch.delitem(batched_ops.KERNELS, "LOGISTIC")
    result = ai_quant.quantize(chat.bundle(), "llm_wi4", notes)
    assert chat.divergence(chat.bundle(), result.quantized_model) < 0.7 * divergence_under(PLAIN)


def test_two_bits_degrade_a_model():
    result = ai_quant.quantize(chat.bundle(), "dynamic_wi2c_afp32")
    score = result.report.language
    assert result.report.to_json()["verdict"] == "degraded" and score.top_token_agreement < 0.9


@pytest.mark.parametrize("separate_embedder", [False, True])
def test_tune_spends_the_bytes_where_they_gain_most(notes, separate_embedder):
    bundle = chat.bundle(separate_embedder)
    fitted = ai_quant.quantize(bundle, "llm_wi4", notes).quantized_model
    limit = len(fitted) + 65_000
    result = ai_quant.tune(bundle, notes, max_size=limit)
    assert limit - 25_000 < len(result.quantized_model) <= limit
    assert len({layer.precision for layer in result.tuning.layers}) > 1
    assert len(result.tuning.layers) == 7 * chat.LAYERS + 1 + separate_embedder
    again = ai_quant.quantize(bundle, json.loads(json.dumps(result.recipe)), notes)
    assert again.quantized_model == result.quantized_model
    assert chat.divergence(bundle, result.quantized_model) < 0.5 * chat.divergence(bundle, fitted)


def test_a_fit_on_text_that_runs_out_of_time_can_be_repeated(notes, monkeypatch):
    asked = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(Deadline, "has_passed", property(lambda _: next(asked) >= 3))
        result = ai_quant.quantize(chat.bundle(), "llm_wi4", notes, time_budget=60)
    assert any("ended recovery after 3 of its rounds" in warning for warning in result.warnings)
    assert ai_quant.quantize(chat.bundle(), result.recipe, notes).quantized_model == result.quantized_model
    whole = ai_quant.quantize(chat.bundle(), "llm_wi4", notes).quantized_model
    assert chat.divergence(chat.bundle(), whole) < chat.divergence(chat.bundle(), result.quantized_model) < 1


def test_tune_without_time_probes_no_layer_and_still_spends_its_bytes_well(notes, monkeypatch):
    monkeypatch.delattr(LayerCursor, "advance_to")
    plain = ai_quant.quantize(chat.bundle(), PLAIN).quantized_model
    limit = len(plain) + 65_000
    result = ai_quant.tune(chat.bundle(), notes, max_size=limit, time_budget=1e-6)
    assert limit - 25_000 < len(result.quantized_model) <= limit
    assert any("time budget" in warning for warning in result.warnings)
    assert chat.divergence(chat.bundle(), result.quantized_model) < 0.8 * divergence_under(PLAIN)


def test_tune_refuses_what_it_cannot_meet():
    with pytest.raises(BudgetError, match="the smallest has"):
        ai_quant.tune(chat.bundle(), max_size="50kB")
    with pytest.raises(RecipeError, match="give --max-size"):
        ai_quant.tune(chat.bundle(), min_snr=30)


@pytest.mark.parametrize("separate_embedder", [False, True])
def test_a_static_recipe_keeps_what_the_runtime_feeds_float(notes, separate_embedder):
    bundle = chat.bundle(separate_embedder)
    result = ai_quant.quantize(bundle, "static_wi8_ai16", notes)
    assert {port.dtype for port in result.report.ports} == {"float32", "int32"}
    assert result.report.to_json()["ops"]["static"] > 10
    assert chat.divergence(bundle, result.quantized_model) < 0.1
    with pytest.raises(RecipeError, match="LiteRT-LM feeds a float mask"):
        ai_quant.quantize(bundle, "static_wi8_ai8", notes, io="int8")


def test_every_command_takes_text(cli, notes):
    Path("m.litertlm").write_bytes(chat.bundle(True))
    cli("calibrate m.litertlm -r llm_wi4 -d notes.txt -o stats.json")
    cli("quantize m.litertlm -r llm_wi4 --stats stats.json -o q.litertlm")
    measured = chat.divergence(chat.bundle(True), Path("q.litertlm").read_bytes())
    assert measured < 0.7 * divergence_under(PLAIN, True)
    values, _ = cli("compare m.litertlm q.litertlm -d notes.txt --report page.html --json")
    (logits,) = values["outputs"].values()
    assert logits["kl_divergence"] == pytest.approx(measured, rel=0.5) and logits["float_perplexity"] > 1
    out, _ = cli("tune m.litertlm -d notes.txt --max-size 1MB --report tuned.html")
    assert "wrote m_tuned.litertlm" in out and "layer 1 down_proj" in Path("tuned.html").read_text()
    cli(f"batch m.litertlm -r {PLAIN} -d notes.txt -o out")
    assert len(list(Path("out").glob("*.litertlm"))) == 1
    assert "is an input" in cli("quantize m.litertlm -d notes.txt -o notes.txt --force", status=2)[1]


def test_a_lone_decoder_takes_a_tokenizer(cli, notes):
    Path("m.tflite").write_bytes(chat.decoder())
    Path("tokenizer.json").write_text(chat.TOKENIZER)
    assert "--tokenizer" in cli("quantize m.tflite -r llm_wi4 -d notes.txt", status=2)[1]
    values, _ = cli("quantize m.tflite -r llm_wi4 -d notes.txt --tokenizer tokenizer.json -o q.tflite --json")
    assert values["language"]["tokens"] > 40
    assert chat.divergence(chat.decoder(), Path("q.tflite").read_bytes()) < 0.7 * divergence_under(PLAIN)
    with pytest.raises(DataError, match="does not turn tokens into logits"):
        ai_quant.quantize("model.tflite", "llm_wi4", ai_quant.TextFile("notes.txt", "tokenizer.json"))


def test_weights_are_shown_by_layer_and_role_and_composites_by_name(cli, notes):
    values, _ = cli("inspect m.litertlm --json")
    assert values["composites"] == {"odml.rms_norm": 8}
    assert {"role": "down_proj", "layers": [0, 1], "shape": [64, 96], "form": "float32"} in values["weight_groups"]
    names = [constant["name"] for constant in values["largest_constants"]]
    assert names[0] == "embedding and output layer" and "layer 1 up_proj" in names
    out, _ = cli("explain m.litertlm -r llm_wi4")
    assert "layer 1 q_proj" in out and "8 odml.rms_norm" in out
    assert any(line.split()[:2] == ["gate_proj", "0-1"] and "blocks of 32" in line for line in out.split("\n"))


def test_a_container_that_only_the_runtime_refuses_is_not_written(notes, monkeypatch):
    def reply_of(path):
        if path.name != "m.litertlm":
            raise InterpreterError("no")
        return "w5"

    monkeypatch.setattr(runtime_chat, "is_installed", lambda: True)
    monkeypatch.setattr(runtime_chat, "reply_of", reply_of)
    with pytest.raises(CheckError, match="LiteRT-LM refuses"):
        ai_quant.quantize("m.litertlm", PLAIN, output="q.litertlm")
    assert not Path("q.litertlm").exists()


@pytest.mark.parametrize("recipe", ["llm_wi4", "static_wi8_ai8", "llm_wi8 --kv-cache int8"])
def test_the_result_chats_in_litert_lm(notes, folder, recipe):
    python = outside.python_with("chat")
    offline = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*offline, "true"], capture_output=True).returncode:
        pytest.skip("LiteRT-LM may report its use, and no process without a network can be started here")
    (folder / "extra").mkdir()
    (folder / "extra" / "litert_lm").symlink_to(next(python.parents[1].glob("lib/*/site-packages/litert_lm")))
    paths = [str(Path(ai_quant.__file__).parents[1]), str(folder / "extra")]
    words = f"quantize m.litertlm -r {recipe} -d notes.txt --effort quick --json".split()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([*offline, sys.executable, "-m", "ai_quant", *words], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    reply = json.loads(done.stdout)["reply"]
    assert reply and np.isin(reply.split(), chat.WORDS).all()


def test_the_model_writes_its_text_on_one_thread_of_blas(notes, monkeypatch):
    threads, write = set(), own_text._continue

    def watched(*arguments):
        threads.update(own["num_threads"] for own in _libraries().info() if own["user_api"] == "blas")
        return write(*arguments)

    monkeypatch.setattr(own_text, "_continue", watched)
    with threadpool_limits(2, "blas"):
        ai_quant.quantize(chat.bundle(), "llm_wi4", notes)
    assert threads == {1}
