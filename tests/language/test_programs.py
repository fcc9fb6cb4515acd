"""Encoder-decoders and other programs of several signatures: their links, their recorded calls and their check."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import ai_quant
from ai_quant.app.api.inputs import read_recipe
from ai_quant.app.api.model_file import open_job
from ai_quant.base.shared_arrays import is_shared, place_of
from ai_quant.errors import DataError, RecipeError
from ai_quant.language.programs.model import loaded
from ai_quant.language.programs.transcripts import edit_distance
from ai_quant.litert.model.source import ModelSource
from tests.support import rules
from tests.support.encoder_decoder import CONTEXT, DECODING, FRAMES, PROMPT, STOP, Model, features, step, transcribe
from tests.support.litert import ops, snr_db
from tests.support.nets import Net, options

X = features()
HELD_OUT = (3, 5, 11, 12)
NUMBERED = {
    "features": "args_0",
    "out_cross_k": "output_0",
    "out_cross_v": "output_1",
    "out_logits": "output_0",
    "in_cross_k": "args_0",
    "in_cross_v": "args_1",
    "tokens": "args_2",
    "causal_mask": "args_3",
    "input_pos": "args_4",
    "kv_cache_k": "args_5",
    "kv_cache_v": "args_6",
    "out_kv_cache_k": "output_1",
    "out_kv_cache_v": "output_2",
}
SIMILAR = {"in_cross_k": "encoder_keys", "in_cross_v": "encoder_values"}
UNLIKE = {"in_cross_k": "first", "in_cross_v": "second"}


@functools.cache
def usual():
    return Model().encoder().decoder().content()


def program_of(model, data=X, **settings):
    return open_job(ModelSource.open(model), read_recipe(None, DECODING | settings), data)[0].driver


def transcripts(program):
    with loaded(program.original) as model, program.running(model) as run:
        return [run(item).tokens for item in program.items.at(range(len(X)))]


def table_buffers(result):
    tables = [op.inputs[1] for op in ops(result, "EMBEDDING_LOOKUP", "FULLY_CONNECTED") if op.inputs[1].shape[0] == 48]
    assert len(tables) == 2 and all(table.dtype.startswith("int") for table in tables)
    return {table.buffer for table in tables}


def figures_of(result):
    (task,) = result.report.tasks.values()
    return task.figures


@functools.cache
def expected_tokens():
    tokens = [transcribe(usual(), sample)[0] for sample in X]
    assert len(set(map(tuple, tokens))) > 8 and all(own[-1] == STOP for own in tokens)
    return tokens


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("names", [{}, NUMBERED, SIMILAR], ids=["equal", "numbered", "similar"])
def test_each_form_is_linked_and_decoded_alike(names, cached):
    assert transcripts(program_of(Model(names).encoder().decoder(cached).content())) == expected_tokens()


def test_the_encoders_padding_mask_reaches_the_decoder():
    masks = np.broadcast_to(np.arange(FRAMES) < 4, (len(X), 1, FRAMES)).astype(np.float32)
    program = program_of(Model(padded=True).encoder().decoder().content(), {"features": X, "mask": masks})
    assert program.roles.links["mask"] == "mask" and list(program.roles.masks) == ["causal_mask"]
    assert all(np.array_equal(feed["mask"], masks[0]) for _, feed in program.calls)


def test_a_text_model_whose_decoder_takes_any_length():
    net = Net()
    table = net.normal(20, 8)

    def looked_up(ids):
        return net.op("GATHER", table, ids, options=options("Gather"))

    hidden, mask = looked_up(net.argument("args_0", (1, 4), "int32")), net.argument("args_1", (1, 4), "int32")
    net.end(signature="encode", output_0=net.binary("MUL", hidden, net.reshape(net.op("CAST", mask), 1, 4, 1)))
    weights = net.reshape(net.op("CAST", net.argument("args_0", (1, 4), "int32")), 1, 1, 4)
    summary = net.matmul(weights, net.argument("args_1", (1, 4, 8)))
    tokens = net.feed("args_2", values=np.ones((1, 1, 2), np.int32), shape_signature=(1, -1))
    head = net.normal(20, 8)
    logits = net.dense(net.binary("ADD", looked_up(tokens), summary), weights=head, bias=None)
    net.end(signature="decode", output_0=logits)

    ids, mask = np.array([[3, 4, 5, 6]], np.int32), np.array([[1, 1, 1, 0]], np.int32)
    expected = list(PROMPT)
    for _ in range(3):
        expected.append(int((head @ (table[expected[-1]] + table[3:6].sum(0))).argmax()))
    program = program_of(net.model(), {"args_0": ids, "args_1": mask}, stop=expected[-1])
    assert program.roles.links == {"args_0": "args_1", "args_1": "output_0"}
    assert transcripts(program) == [expected[: expected.index(expected[-1], 2) + 1]]


def test_links_that_nothing_tells_need_the_flag():
    model = Model(UNLIKE).encoder().decoder().content()
    with pytest.raises(DataError, match="pass --link first=OUTPUT"):
        program_of(model)
    assert transcripts(program_of(model, link={"first": "cross_k"})) == expected_tokens()


@pytest.mark.usefixtures("each_start_method")
def test_calls_hold_the_first_step_and_each_linked_tensor_once():
    program = program_of(usual())
    steps = [feed for key, feed in program.calls if key == "decode"]
    assert sum(feed["input_pos"].item() == 0 for feed in steps) == 12 < len(steps) / 3
    assert len({place_of(feed["cross_k"]) for feed in steps}) == 12
    assert all(feed["kv_cache_k"].any(-1).sum() == feed["input_pos"].item() for feed in steps)
    fitted = {feed["features"].tobytes() for key, feed in program.calls if key == "encode"}
    assert fitted == {sample.tobytes() for number, sample in enumerate(X) if number not in HELD_OUT}


def test_a_fit_from_hessians_gets_every_step_unless_memory_is_short():
    def steps(name, memory=10**9):
        recipe = read_recipe(name, DECODING)
        job, _ = open_job(
            ModelSource.open(usual()), replace(recipe, settings=replace(recipe.settings, memory=memory)), X
        )
        return sum(key == "decode" for key, _ in job.driver.calls)

    every = sum(len(own) - 1 for number, own in enumerate(expected_tokens()) if number not in HELD_OUT)
    assert steps("llm_wi4") == every > steps("llm_wi4", memory=1)


def test_no_step_of_the_pipeline_copies_a_recorded_array():
    job, _ = open_job(ModelSource.open(usual()), read_recipe(None, DECODING), X)
    assert all(is_shared(value) for _, feed in job.split(True).fit_subset for value in feed.values())


@pytest.mark.parametrize("recipe", ["llm_wi4", "static_wi8_ai8"])
def test_the_check_has_the_figures_of_the_whole_chain_on_held_out_samples(recipe):
    result = ai_quant.quantize(usual(), recipe, X, allow_inaccurate=True, **DECODING)
    nats, edits, lengths = [], 0, 0
    for sample in X[list(HELD_OUT)]:
        tokens, expected = transcribe(usual(), sample)
        p, q = (z - np.log(np.exp(z).sum(1, keepdims=True)) for z in (expected, transcribe(result, sample, tokens)[1]))
        nats += list(np.sum(np.exp(p) * (p - q), 1))
        edits += min(edit_distance(tokens, transcribe(result, sample)[0]), len(p))
        lengths += len(p)
    figures = figures_of(result)
    assert figures["kl_divergence"] == pytest.approx(np.mean(nats), rel=1e-3)
    assert figures["token_errors"] == pytest.approx(edits / lengths)
    assert result.report.measured_on == "4 held-out samples" and list(result.report.output_snr_db) == ["decode/logits"]


def test_a_decoder_that_never_stops_is_ruined():
    found = ai_quant.compare(usual(), Model(stops=False).encoder().decoder().content(), X, layers=0, **DECODING)
    assert found.verdict.outcome == "ruined" and found.measurement.tasks["decode/logits"].figures["endless"] == 16


def test_a_stop_token_that_never_comes_leaves_the_verdict_open():
    result = ai_quant.quantize(Model(stops=False).encoder().decoder().content(), "dynamic_wi8_afp32", X, **DECODING)
    assert result.report.verdict.outcome == "undecided" and "never gives the stop token" in result.warnings[-1]


def test_the_commands_take_one_file_or_two(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    halves = {"encoder": Model().encoder("main"), "decoder": Model().decoder(key="main")}
    for name, half in halves.items():
        (tmp_path / f"{name}.tflite").write_bytes(half.content())
    np.save("x.npy", features(48))
    decoding = "-d x.npy --prompt 1,2 --stop 0"
    for name, other in (("encoder", "decoder"), ("decoder", "encoder")):
        out, _ = cli(f"quantize {name}.tflite {decoding} --companion {other}.tflite -o small_{name}.tflite")
        assert "on 12 held-out samples" in out and "endless transcripts 0" in out
    found, _ = cli(f"compare decoder.tflite small_decoder.tflite {decoding} --companion encoder.tflite --json")
    assert "on 48 samples" in str(found["verdict"])
    _, error = cli(f"quantize decoder.tflite {decoding} --companion encoder.tflite -o encoder.tflite --force", 2)
    assert "this file is an input" in error


def test_auto_stores_the_table_once_and_compare_knows_how_to_decode():
    result = ai_quant.quantize(usual(), data=X, **DECODING)
    assert len(table_buffers(result)) == 1
    assert figures_of(result)["kl_divergence"] < 0.005
    assert "on 8 samples" in str(ai_quant.compare(usual(), result, features(8, seed=2), layers=0).verdict)


@pytest.mark.parametrize("recipe", ["llm_wi4", "dynamic_wi8_afp32"])
def test_a_table_is_stored_once_though_the_head_has_a_factor_in_it(recipe):
    models = Model(head_factor=0.7).encoder().decoder().content(), usual()
    scaled, plain = (ai_quant.quantize(model, recipe, X, **DECODING) for model in models)
    assert len(table_buffers(scaled)) == 1
    tokens, logits = transcribe(plain, X[0])
    assert snr_db(0.7 * logits, transcribe(scaled, X[0], tokens)[1]) > 80


def test_a_gate_that_int8_fails_makes_auto_try_float16_next():
    result = ai_quant.quantize(usual(), data=features(64), min_snr=50, **DECODING)
    assert sum("auto gave up" in own for own in result.warnings) == 1 and result.report.snr_db > 50


def test_tune_spends_a_size_where_the_chain_gains_most():
    plain = [ai_quant.quantize(usual(), recipe, X, **DECODING) for recipe in ("llm_wi4", "llm_wi8")]
    sizes = [len(own.quantized_model) for own in plain]
    result = ai_quant.tune(usual(), X, max_size=sum(sizes) // 2, **DECODING)
    assert len(result.quantized_model) <= sum(sizes) // 2 and len(table_buffers(result)) == 1
    assert result.report.measured_on == "4 held-out samples"
    assert {"int8" in layer.precision for layer in result.tuning.layers} == {True, False}
    assert figures_of(result)["kl_divergence"] < 0.75 * figures_of(plain[0])["kl_divergence"]
    with pytest.raises(RecipeError, match="gate the result"):
        ai_quant.tune(usual(), X, max_drop=1, **DECODING)


def decode(model, sample):
    cross = model("encode", features=sample)
    tokens = list(PROMPT)
    for position in range(CONTEXT):
        logits = model("decode", **cross, **step(tokens[position], position))["logits"]
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
        if tokens[-1] == STOP:
            break
    return {"tokens": tokens[2:], "text": " ".join(f"w{token}" for token in tokens[2:]), "last": logits}


def test_a_users_function_is_recorded_and_judged_as_the_built_in_loop_is():
    built_in = ai_quant.quantize(usual(), "llm_wi4", X, allow_inaccurate=True, **DECODING)
    driven = ai_quant.quantize(usual(), "llm_wi4", ai_quant.Driven(decode, iter(X)), allow_inaccurate=True)
    assert [op.inputs[1].data.tobytes() for op in ops(driven, "EMBEDDING_LOOKUP")] == [
        op.inputs[1].data.tobytes() for op in ops(built_in, "EMBEDDING_LOOKUP")
    ]
    tasks, errors = driven.report.tasks, figures_of(built_in)["token_errors"]
    assert tasks["tokens"].figures["token_errors"] == tasks["text"].figures["word_errors"] == errors > 0
    assert list(driven.report.output_snr_db) == ["last"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, x: model("encoder", features=x), 'did you mean "encode"'),
        (lambda model, x: model("encode", feature=x), 'did you mean "features"'),
        (lambda model, x: model("encode", features=x[:, :2]), r"has shape \[1, 2, 16\]"),
        (lambda model, x: model("decode", **step(1, 0)), 'the call has no input "cross_k"'),
        (lambda model, x: model("encode", features=x) and None, "returns a NoneType"),
        (lambda model, x: 1, "never calls the model"),
    ],
)
def test_a_function_that_miscalls_the_model_is_told_how(function, message):
    with pytest.raises(DataError, match=message):
        ai_quant.quantize(usual(), [rules.static()], ai_quant.Driven(function, X))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"stop": None}, "pass --prompt and --stop"),
        ({"stop": 48}, "48 tokens, and so no 48"),
        ({"prompt": "1,two"}, "give the ids of tokens"),
        ({"prompt": [1] * 13}, "reads only 12 tokens"),
        ({"link": {"cross_k": "cross_j"}}, 'did you mean "cross_'),
        ({"link": {"cross_k": "features"}}, "differs from"),
        ({"labels": np.zeros(16, int)}, "leave out the labels"),
        ({"data": None}, "name those with -d"),
    ],
)
def test_decoding_that_cannot_work_is_refused(given, message):
    with pytest.raises((DataError, RecipeError), match=message):
        ai_quant.quantize(usual(), **({"data": X} | DECODING | given))


def test_saved_statistics_give_the_same_model():
    stats = ai_quant.calibrate(usual(), X, **DECODING)
    direct = ai_quant.quantize(usual(), "static_wi8_ai8", X, allow_inaccurate=True, **DECODING)
    assert ai_quant.quantize(usual(), "static_wi8_ai8", stats=stats).quantized_model == direct.quantized_model


def test_samples_that_end_at_the_encoder_get_a_warning():
    assert any("pass --prompt and --stop" in own for own in ai_quant.quantize(usual(), "dynamic_wi8_afp32", X).warnings)


def test_half_a_model_asks_for_its_companion():
    for half in (Model().encoder(), Model().decoder()):
        with pytest.raises(DataError, match="--companion"):
            program_of(half.content())


@pytest.mark.parametrize(
    ("expected", "actual", "edits"), [("kitten", "sitting", 3), ("", "ab", 2), ("ab", "", 2), ("abc", "xabcx", 2)]
)
def test_edit_distance(expected, actual, edits):
    assert edit_distance(list(expected), list(actual)) == edits
