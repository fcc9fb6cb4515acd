"""llm_wi4, and the segments that it and the moments of GPTQ and OSCAR run in."""

import os

import numpy as np
import pytest

import ai_quant
from ai_quant.base.children import can_fork
from ai_quant.base.sizes import parse_size
from ai_quant.data.sources.synthetic import source as synthetic
from ai_quant.errors import InterpreterError, RecipeError
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.ops.state import state_pairs
from ai_quant.litert.runtime.activation_cache import ActivationCache
from ai_quant.litert.runtime.by_segment import run_by_segment
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.segments import cut_into_segments
from ai_quant.litert.runtime.session import Session
from tests.support import language, litert
from tests.support.language import Decoder
from tests.support.nets import Net, ints, options

MIN_MAX = "dynamic_wi4b32_afp32"


@pytest.fixture(autouse=True)
def _less_made_up_text(monkeypatch):
    monkeypatch.setattr(synthetic, "_FITTED_TOKENS", 1024)
    monkeypatch.setattr(synthetic, "_MOST_FITTED_CALLS", 96)


def graph_of(model):
    return read_model(ModelSource.open(model))


def conversation(seed):
    random = np.random.default_rng(seed)
    steps = [("decode", language.cached_call(random, start, 1)) for start in range(8, 14)]
    return [("prefill", language.cached_call(random, 0, 8)), *steps]


def whole_run(model, calls, xnnpack=True):
    graph = graph_of(model)
    session = Session(model, signature_specs(graph, state_pairs(graph)), xnnpack)
    return [session.run(key, feed) for key, feed in calls]


def assert_segments_give_the_models_outputs(model, calls, tmp_path, budget=1 << 30):
    graph, expected = graph_of(model), whole_run(model, calls)
    results = {
        entry.key: entry.outputs.get("logits", next(iter(entry.outputs.values()))) for entry in graph.entry_points
    }
    wanted = {*results.values(), *(op.inputs[0] for op in graph.ops("FULLY_CONNECTED"))}
    cache = ActivationCache(graph, calls, tmp_path)
    segments = list(cut_into_segments(graph, set(cache.keys), state_pairs(graph), wanted, budget))
    for segment in segments:
        cache.run(segment)
        cache.drop(segment.spent - set(results.values()))
    streams = {key: cache.values(results[key]) for key in set(cache.keys)}
    for (key, _), outputs in zip(calls, expected, strict=True):
        assert litert.snr_db(outputs.get("logits", next(iter(outputs.values()))), next(streams[key])) > 90
    return segments


@pytest.mark.parametrize("budget", [1, 1 << 30])
def test_segments_carry_kv_caches_from_one_signature_to_another(budget, tmp_path):
    segments = assert_segments_give_the_models_outputs(
        Decoder().cached(), conversation(0) + conversation(1), tmp_path, budget
    )
    if budget > 1:
        assert len(segments) == 10
    else:
        assert len(segments) > 14


def test_xnnpack_runs_the_segments():
    graph = graph_of(Decoder(layers=1).whole())
    wanted = {op.inputs[0] for op in graph.ops("FULLY_CONNECTED")}
    _, *segments = cut_into_segments(graph, {"serving_default"}, {}, wanted, 1 << 30)
    assert segments
    for segment in segments:
        session = Session(model_bytes(segment.graph), signature_specs(segment.graph))
        session.allocate()
        assert any(op.kind == "FULLY_CONNECTED" for op in segment.graph.subgraphs[0].ops)
        assert not session.undelegated_ops()


def recurrent(kind):
    """Two layers, with state between them."""
    net = Net()
    x = net.dense(net.feed("x", (2, 32)), 32)
    if kind == "fed back":
        state = net.op("TANH", net.binary("ADD", x, net.dense(net.argument("state_in", (2, 32)), 32)))
        return net.model(net.dense(state, 32), state_out=state), net.data
    if kind == "variable tensor":
        weights = [net.normal(32, 32, scale=0.2), net.normal(32, 32, scale=0.2), net.normal(32)]
        table = options("RNN", fusedActivationFunction=4)
        return net.model(
            net.dense(net.op("RNN", x, *weights, net.state(2, 32), options=table, shapes=[(2, 32)]), 32)
        ), net.data

    def handle():
        return net.op("VAR_HANDLE", options=options("VarHandle", sharedName="v"), out="resource", shapes=[()])

    net.add_op("CALL_ONCE", [], [], options=options("CallOnce", initSubgraphIndex=1))
    state = net.op("TANH", net.binary("ADD", x, net.dense(net.op("READ_VARIABLE", handle(), shapes=[(2, 32)]), 32)))
    net.add_op("ASSIGN_VARIABLE", [handle(), state], [])
    net.end(net.dense(state, 32), signature="serving_default")
    net.add_op("ASSIGN_VARIABLE", [handle(), net.const(net.normal(2, 32))], [])
    net.end()
    return net.model(), net.data


@pytest.mark.parametrize("kind", ["fed back", "variable tensor", "resource"])
def test_segments_keep_every_kind_of_state(kind, tmp_path):
    model, data = recurrent(kind)
    calls = [("serving_default", feed) for feed in litert.feeds_of(data)]
    if kind == "fed back":
        graph = graph_of(model)
        assert state_pairs(graph) == {"serving_default": {"state_in": "state_out"}}
    assert_segments_give_the_models_outputs(model, calls, tmp_path, budget=1)
    result = ai_quant.quantize(model, "llm_wi4", data)
    assert not [warning for warning in result.report.warnings if "no sample" in warning]
    first = next(iter(graph_of(model).entry_points[0].outputs))
    expected, actual = (np.stack([o[first] for o in whole_run(m, calls)]) for m in (model, result.quantized_model))
    assert litert.snr_db(expected, actual) > 16


def test_llm_wi4_beats_min_max_on_unseen_tokens_with_samples_statistics_or_neither():
    decoder = Decoder(layers=1)
    model, data = decoder.whole(), decoder.net.data
    unseen = {"tokens": np.random.default_rng(5).integers(0, language.VOCABULARY, (16, 16)).astype(np.int32)}
    sources = ({"data": iter(litert.feeds_of(data))}, {"stats": ai_quant.calibrate(model, data, "llm_wi4")}, {})
    results = [ai_quant.quantize(model, MIN_MAX), *(ai_quant.quantize(model, "llm_wi4", **given) for given in sources)]
    plain, from_samples, from_statistics, synthetic = (litert.worst_snr(model, result, unseen) for result in results)
    assert plain + 3 < synthetic < from_samples == pytest.approx(from_statistics, abs=0.5)
    assert results[3].quantized_model == ai_quant.quantize(model, "llm_wi4").quantized_model


@pytest.mark.skipif(not can_fork(), reason="only a child process can crash safely")
def test_a_crash_of_the_interpreter_is_an_error(monkeypatch):
    model = Decoder(layers=1).whole()
    monkeypatch.setattr(Session, "run", lambda *arguments: os.abort())
    with pytest.raises(InterpreterError, match=r"cannot run its layers \(the interpreter crashed"):
        ai_quant.quantize(model, "llm_wi4")


@pytest.mark.parametrize("samples", ["both", "prefill", "none"])
def test_signatures_with_kv_caches_share_their_fitted_weights(samples):
    model, calls = Decoder().cached(), [call for seed in range(1, 12) for call in conversation(seed)]
    keys = ("prefill", "decode") if samples == "both" else (samples,)
    data = None if samples == "none" else {key: [feed for k, feed in calls if k == key] for key in keys}

    def decoded(content, xnnpack=True):
        return np.concatenate([outputs["logits"] for outputs in whole_run(content, conversation(0), xnnpack)])

    plain, fitted = ai_quant.quantize(model, MIN_MAX), ai_quant.quantize(model, "llm_wi4", data)
    assert ["on random tokens" in warning for warning in fitted.report.warnings] == [True] * (data is None)
    assert len({op.inputs[1].buffer for op in litert.ops(fitted, "FULLY_CONNECTED", "EMBEDDING_LOOKUP")}) == 13
    floor = litert.snr_db(decoded(model), decoded(plain.quantized_model)) + 3
    assert all(litert.snr_db(decoded(model), decoded(fitted.quantized_model, mode)) > floor for mode in (True, False))


def test_a_decoder_with_large_inputs_gets_fewer_synthetic_calls(monkeypatch):
    graph = graph_of(Decoder(layers=1).cached())
    monkeypatch.setattr(synthetic, "_MOST_FITTED_VALUES", 20 * (language.CONTEXT + 2))
    calls, _ = synthetic.calls_for_fitting(graph, state_pairs(graph))
    assert sum(key == "decode" for key, _ in calls) == 20


def test_synthetic_calls_have_valid_tokens_positions_and_masks():
    graph = graph_of(Decoder(layers=1).cached())
    calls, warnings = synthetic.calls_for_fitting(graph, state_pairs(graph))
    assert not warnings
    for _, feed in calls:
        start, length = feed["input_pos"][0], len(feed["tokens"])
        assert 0 <= feed["tokens"].min() <= feed["tokens"].max() < language.VOCABULARY
        assert np.array_equal(feed["input_pos"], ints(*range(start, start + length)))
        assert start + length <= language.CONTEXT
        assert np.array_equal(feed["mask"], language.causal_mask(start, length))
    assert {feed["input_pos"][0] for key, feed in calls if key == "decode"} == set(range(language.CONTEXT))


def test_layers_that_no_sample_reaches_and_inputs_that_are_noise_are_warned_of():
    net = Net()
    net.end(net.dense(net.feed("x", (4, 64)), 32), signature="first")
    net.end(net.dense(net.argument("z", (4, 32)), 32, name="other"), signature="second")
    model = net.model()
    (warning,) = ai_quant.quantize(model, "llm_wi4", {"first": litert.feeds_of(net.data)}).report.warnings
    assert '"other": no sample shows their input' in warning
    assert "fitted to noise" in ai_quant.quantize(model, "llm_wi4").report.warnings[0]


def test_sizes_are_read_as_people_write_them():
    written = (2_000_000, 2e6, "2000000", "2MB", "2 mb", " 2M ", "0.002GB", "2\xa0MB", "1953.125KiB")
    assert {parse_size(value, "memory") for value in written} == {2_000_000}
    for bad in ("", "lots", "-1GB", "1,5GB", "2 MBs", True, float("inf"), [1], "9" * 400, 512):
        with pytest.raises(RecipeError, match="memory: "):
            parse_size(bad, "memory", 10**6)


def test_a_reader_waits_for_all_its_tensors_and_spent_ones_leave_the_cache():
    net = Net(samples=3)
    model = net.model(net.dense(net.dense(net.dense(net.dense(net.feed("x", (2, 8)), 8), 8), 8), 8))
    graph = graph_of(model)
    first, second, third, fourth = (op.inputs[0] for op in graph.ops("FULLY_CONNECTED"))
    calls = [(graph.entry_points[0].key, feed) for feed in litert.feeds_of(net.data)]
    readers = {"first": [first], "pair": [second, fourth], "third": [third]}
    rounds = [
        (list(inputs.ready), [inputs.floats.sample_count(i) for i in (first, second, third, fourth)])
        for inputs in run_by_segment(graph, calls, {}, readers, 1 << 30)
    ]
    assert rounds == [
        (["first"], [3, 0, 0, 0]),
        ([], [3, 3, 0, 0]),
        (["third"], [0, 3, 3, 0]),
        (["pair"], [0, 3, 3, 3]),
    ]
