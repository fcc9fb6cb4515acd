"""Each form in which chat models are exported takes text, gets the full fit and `tune`, and is measured."""

import functools
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import DataError, ModelError
from ai_quant.language import answers, batched_ops, check_text
from ai_quant.language import chat as runtime_chat
from ai_quant.language import fit as decoder_fit
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.batched_ops import softmax
from ai_quant.language.batched_state import delta_rule
from ai_quant.language.gradients import backpropagate
from ai_quant.language.model import LanguageModel
from ai_quant.language.readings import readings_of, sliding_window
from ai_quant.language.stand_ins import with_builtin_delta_rule
from ai_quant.language.text import Text
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import model_bytes
from tests.support import chat, exports, litert
from tests.support.nets import Net

PLAIN = "dynamic_wi4b32_afp32"
TOKENS = np.random.default_rng(0).integers(5, chat.VOCABULARY, 41, np.int32)


@pytest.fixture(autouse=True)
def _little_text(monkeypatch):
    monkeypatch.setitem(decoder_fit._TOKENS, "normal", 768)
    monkeypatch.setattr(check_text, "PASSAGES", [chat.text(45, seed) for seed in range(50, 54)])
    monkeypatch.setattr(runtime_chat, "is_installed", lambda: False)  # it may report its use over the network


@functools.cache
def batched(form):
    return BatchedDecoder.of(LanguageModel.open(ModelSource(exports.bundle(form))).dequantized(), 10**9)


def predicted(model, *readings):
    samples = [sample for reading in readings for sample, _ in model.calls_scoring(*reading)]
    return np.concatenate(list(model.predict(samples, 10**9)))


@pytest.mark.parametrize("form", exports.FORMS)
def test_padded_prefills_after_another_text_give_the_logits_of_the_batched_form(form):
    places = np.array([5, 6, 26, 27, 28])
    expected = np.concatenate(list(batched(form).logits(TOKENS[:30], places)))
    assert batched(form).is_cut_short
    model = batched(form).model
    for own in (model, model.for_tokens(39)):
        logits = predicted(own, (TOKENS[::-1], np.array([20])), (TOKENS[:30], places))
        assert np.allclose(logits[1:], expected, atol=1e-3)
    assert model.for_tokens(39).decoder.context == 39


@pytest.mark.parametrize("form", [*exports.PLAIN, *exports.WINDOWED])
def test_another_form_of_the_same_weights_gives_their_predictions(form):
    expected = chat.log_probabilities(chat.decoder(window=exports.WINDOW * (form in exports.WINDOWED)), TOKENS)
    logits = np.concatenate(list(batched(form).logits(TOKENS, np.arange(chat.PREFILL, len(TOKENS)))))
    assert np.allclose(softmax(logits), np.exp(expected), atol=1e-4)


@pytest.mark.parametrize("length", [1, 13])
def test_both_forms_of_the_delta_rule_are_its_recurrence(length):
    net = Net(samples=1)
    shapes = {"q": (2, length, 4), "k": (2, length, 4), "v": (4, length, 3), "beta": (4, length), "g": (4, length)}
    bounds = {"beta": (0, 1), "g": (-1, 0)}
    inputs = [net.feed(name, (1, *shape), *bounds.get(name, (-0.7, 0.7))) for name, shape in shapes.items()]
    graph = read_model(ModelSource(net.model(*exports.delta_rule(net, *inputs, net.feed("state", (1, 4, 4, 3))))))
    q, k, v, beta, g, first = (values[0, 0] for values in net.data.values())

    def recurrence(state):
        results = np.zeros_like(v)
        for head, token in np.ndindex(beta.shape):
            key = k[head // 2, token]
            state[head] *= np.exp(g[head, token])
            state[head] += np.outer(key, beta[head, token] * (v[head, token] - key @ state[head]))
            results[head, token] = q[head // 2, token] @ state[head]
        return results, state

    outputs = litert.run(model_bytes(with_builtin_delta_rule(graph)), net.data)
    for actual, expected in zip((outputs["y0"], outputs["y1"]), recurrence(first.copy()), strict=True):
        assert np.allclose(actual[0, 0], expected, atol=1e-5)
    calls = [np.moveaxis(own, 1, 0)[:, None, :, None] for own in (q, k, v, beta, g)]
    result = graph.tensors[graph.subgraphs[0].outputs[0]]
    whole = delta_rule(None, type("Result", (), {"shape": (1, 4, 1, result.shape[-1])}), *calls, 0 * first[None, None])
    assert np.allclose(whole[:, 0, :, 0].swapaxes(0, 1), recurrence(0 * first)[0], atol=1e-5)


@pytest.mark.parametrize("form", ["split", "ring", "convolution", "delta", "experts"])
def test_gradients_reach_earlier_tokens_through_each_kind_of_state(form):
    program, random = batched(form).program, np.random.default_rng(0)
    values = program.run(batched(form).passage_inputs(TOKENS[:5]), keep=True)
    layers = [op for op in program.ops if op.kind == "FULLY_CONNECTED"][:3]  # the queries, keys and values
    weights = np.zeros_like(values[program.output])
    weights[-1] = random.standard_normal(chat.VOCABULARY)
    gradients = dict(backpropagate(program, dict(values), weights))
    for layer in layers:
        (source,) = layer.outputs
        direction = np.float32(1e-2 * random.standard_normal(values[source].shape))
        after, before = (
            program.with_products({layer: lambda _, moved=values[source] + step: moved}).run(
                batched(form).passage_inputs(TOKENS[:5])
            )[program.output]
            for step in (direction, -direction)
        )
        assert np.sum(gradients[source] * direction) == pytest.approx(np.sum(weights * (after - before)) / 2, rel=0.03)


@pytest.mark.parametrize("form", exports.FORMS)
def test_each_form_gets_the_full_fit_and_is_measured(form):
    plain, fitted = (ai_quant.quantize(exports.bundle(form), recipe).report for recipe in (PLAIN, "llm_wi4"))
    assert fitted.language.kl_divergence < 0.7 * plain.language.kl_divergence
    assert fitted.language.answers.tokens > 0
    assert fitted.check.status == ("unverified" if form == "delta" else "verified")
    assert ("built-in ops for gated_delta_update" in str(fitted)) == (form == "delta")
    assert len(fitted.warnings) == (form == "delta")


@pytest.mark.parametrize("form", ["split", "per_layer", "half"])
def test_tune_weighs_the_tables_of_all_embedders(form):
    fitted = ai_quant.quantize(exports.bundle(form), "llm_wi4")
    limit = len(fitted.quantized_model) + 65_000
    result = ai_quant.tune(exports.bundle(form), max_size=limit)
    assert len(result.quantized_model) <= limit
    assert len(result.tuning.layers) == 7 * chat.LAYERS + 2 + (form == "per_layer")
    assert result.report.language.kl_divergence < 0.6 * fitted.report.language.kl_divergence


@pytest.mark.parametrize("form", ["delta", "half"])
def test_compare_takes_an_original_that_litert_cannot_run(form):
    result = ai_quant.quantize(exports.bundle(form), PLAIN)
    comparison = ai_quant.compare(exports.bundle(form), result)
    (logits,) = comparison.outputs.values()
    assert logits.kl_divergence == result.report.language.kl_divergence


def test_calibration_sees_split_caches_and_the_last_positions(folder):
    Path("notes.txt").write_text(chat.text(30))
    split, plain = (Text(batched(form).model, 10**9, "notes.txt") for form in ("split", "gpu"))
    *_, (_, last) = split.samples()
    filled = np.abs(last["kv_cache_k_1"]).sum((0, 1, 3)) > 0
    assert filled.tolist() == (last["mask"][0, 0, 0, :-1] == 0).tolist() and filled.sum() == 29
    assert {key for key, feed in plain.samples() if feed["input_pos"].max() == chat.CONTEXT - 1} == {
        "decode",
        "prefill_16",
    }


def test_a_weaker_path_is_named_with_its_cause(folder, monkeypatch):
    unknown = ai_quant.quantize(exports.bundle("unknown"), "llm_wi4")
    assert any("only rounded" in warning and "a_new_kernel" in warning for warning in unknown.warnings)
    assert "not measured on text, as LiteRT cannot run it" in str(unknown.report)
    with pytest.raises(ModelError, match="a_new_kernel"):
        ai_quant.tune(exports.bundle("unknown"), max_size="1MB")
    unfed = exports.bundle("per_layer", without="tf_lite_per_layer_embedder")
    assert any("per_layer_embeddings" in warning for warning in ai_quant.quantize(unfed, PLAIN).warnings)
    Path("notes.txt").write_text(chat.text(100))
    with pytest.raises(DataError, match=r"cannot read text.*per_layer_embeddings"):
        ai_quant.quantize(unfed, "llm_wi4", "notes.txt")
    monkeypatch.delitem(batched_ops.KERNELS, "LOGISTIC")
    (warning,) = ai_quant.quantize(chat.bundle(), "llm_wi4", "notes.txt").warnings
    assert "less accurate" in warning and "LOGISTIC" in warning


@pytest.mark.parametrize(
    ("form", "rise", "outcome"), [("unknown", 0.0, "kept"), ("unknown", 0.3, "degraded"), ("delta", 0.3, "degraded")]
)
def test_litert_lm_judges_what_only_it_can_run(folder, monkeypatch, form, rise, outcome):
    Path("m.litertlm").write_bytes(exports.bundle(form))
    noise = np.random.default_rng(0).normal(rise, 0.05, 200)
    monkeypatch.setattr(runtime_chat, "is_installed", lambda: True)
    monkeypatch.setattr(runtime_chat, "reply_of", lambda path: "w5")
    monkeypatch.setattr(runtime_chat, "answer_of", lambda *_: list(range(99)))
    monkeypatch.setattr(runtime_chat, "log_likelihoods", lambda path, _: -3 - noise * (path.name != "m.litertlm"))
    report = ai_quant.quantize("m.litertlm", "dynamic_wi8_afp32", output="q.litertlm").report
    assert (report.verdict.outcome, report.check.status, report.warnings) == (outcome, "verified", ())
    assert "in LiteRT-LM" in report.verdict.reason


def test_the_check_reads_past_a_window_whoever_makes_its_mask(monkeypatch):
    monkeypatch.setattr("ai_quant.language.readings.DECODED", 4)
    model = LanguageModel.open(ModelSource(chat.decoder(window=30)))
    assert [sliding_window(own) for own in (model, batched("ring").model, batched("split").model)] == [30, 6, None]
    short, other = readings_of(model, [TOKENS[:9]]), readings_of(model, [TOKENS[:21], TOKENS[20:]])
    for (reading,), scored in ((short, TOKENS[5:9]), (other, TOKENS[[17, 18, 19, 20, 37, 38, 39, 40]])):
        assert reading.places[-4] >= 30 and reading.tokens[reading.places + 1].tolist() == scored.tolist()


def test_a_loop_is_three_rounds_of_nearly_the_same_tokens():
    fresh = list(range(100, 200))
    counted = [token for item in range(5) for token in (item, *fresh[:15])]
    assert answers.loops([*fresh, *[7] * 49]) and answers.loops([*fresh[:40]] * 3) and answers.loops(counted)
    assert not any(map(answers.loops, ([], fresh, fresh[:45] * 2, [*[7] * 60, *fresh])))


@pytest.mark.parametrize(
    ("own", "original", "is_degraded"), [(3, 0, True), (3, 3, False), (1, 0, False), (0, 0, False)]
)
def test_loops_that_the_original_lacks_degrade_a_model(monkeypatch, own, original, is_degraded):
    def answerer(model, tokenizer):
        looping = answers.REQUESTS[: original if isinstance(model, BatchedDecoder) else own]
        return lambda request: [7] * 99 if request in looping else list(range(99))

    monkeypatch.setattr("ai_quant.app.api.language.answerer", answerer)
    report = ai_quant.quantize(chat.bundle(), "dynamic_wi8_afp32").report
    assert report.verdict.outcome == ("degraded" if is_degraded else "kept")
    assert ("end in a loop, where the original's do not" in str(report)) == is_degraded


@pytest.mark.parametrize("form", ["ring", "convolution", "split"])
def test_litert_and_numpy_give_the_same_long_answer(form):
    tokenizer = Text(batched(form).model, 10**9).tokenizer
    first, second = (answers.answerer(own, tokenizer)("w9 w8") for own in (batched(form), batched(form).model))
    assert first == second and len(first) > 20
    assert answers._end_of_turn(tokenizer) == chat.WORDS.index("</s>")
