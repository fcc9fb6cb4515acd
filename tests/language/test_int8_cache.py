"""The setting `kv_cache`: an int8 cache that changes the predictions little, or a short refusal."""

import json
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import ai_quant
from ai_quant.errors import RecipeError
from ai_quant.language import batched_ops, cache_ranges
from ai_quant.litert.model.reader import read_model
from tests.support import chat, litert
from tests.support.containers import contents
from tests.support.nets import Net, ints, options, two_layers

VOCABULARY, HEADS, DEPTH, CONTEXT = 200, 2, 16, 2048
WIDTH = HEADS * DEPTH
FLOAT_WEIGHTS = {"version": 1, "rules": [{"regex": ".*", "operation": "*", "algorithm_key": "no_quantize"}]}

pytestmark = pytest.mark.usefixtures("little_text")


def attention(form="rows"):
    """One layer with RoPE. Its keys have a loud channel, and a large bias in the pair that turns most slowly."""
    net = Net()
    x = net.op("EMBEDDING_LOOKUP", net.argument("tokens", (1,), "int32"), net.normal(VOCABULARY, WIDTH))
    position = net.argument("input_pos", (1,), "int32")
    mask = net.argument("mask", (1, 1, 1, CONTEXT))
    rates = np.tile(np.geomspace(1, 1e-3, DEPTH // 2, dtype=np.float32), 2)
    angles = net.binary("MUL", net.op("CAST", position), rates)
    cos, sin = net.op("COS", angles), net.op("SIN", angles)

    def heads(gains=1.0, bias=0.0):
        weights = net.normal(WIDTH, WIDTH, scale=WIDTH**-0.5) * np.resize(np.float32(gains), WIDTH)[:, None]
        return net.reshape(net.dense(x, weights=weights, bias=np.resize(np.float32(bias), WIDTH)), 1, HEADS, 1, DEPTH)

    def turned(rows):
        size = ints(1, HEADS, 1, DEPTH // 2)
        first, second = (net.op("SLICE", rows, ints(0, 0, 0, start), size) for start in (0, DEPTH // 2))
        swapped = net.op("CONCATENATION", net.op("NEG", second), first, options=options("Concatenation", axis=3))
        return net.binary("ADD", net.binary("MUL", rows, cos), net.binary("MUL", swapped, sin))

    def remembered(name, entries, axis):
        """Return the cache, what the product reads, and whether that has the positions as its last axis."""
        shape = [1, HEADS, DEPTH, DEPTH]
        shape[axis] = CONTEXT
        parts = [position if own == axis else ints(0) for own in range(4)]
        start = net.op("CONCATENATION", *parts, options=options("Concatenation", axis=0), out="int32")
        entries = entries if axis == 2 else net.reshape(entries, 1, HEADS, DEPTH, 1)
        cache = net.op("DYNAMIC_UPDATE_SLICE", net.argument(name, tuple(shape)), entries, start)
        if form == "transposed":
            return cache, net.op("TRANSPOSE", cache, ints(0, 1, 3, 2)), axis == 2
        return cache, net.binary("MUL", cache, 1.0) if form == "other reader" else cache, axis == 3

    gains, bias = np.ones(DEPTH), np.zeros(DEPTH)
    gains[[2, 2 + DEPTH // 2]], bias[DEPTH // 2 - 1] = 100, 8
    queries = turned(heads(0.4 / gains))
    keys, read_keys, are_keys_swapped = remembered("kv_cache_k_0", turned(heads(gains, bias)), 2 + (form == "columns"))
    values, read_values, are_values_swapped = remembered("kv_cache_v_0", heads(gains, 30), 2 + (form != "rows"))
    scores = net.matmul(queries, read_keys, transposed=not are_keys_swapped)
    if form == "capped":
        scores = net.binary("MUL", net.op("TANH", net.binary("MUL", scores, 0.2)), 5.0)
    attended = net.matmul(net.softmax(net.binary("ADD", scores, mask)), read_values, transposed=are_values_swapped)
    attended = net.binary("DIV", net.binary("SUB", attended, 30.0), np.float32(gains))
    logits = net.dense(net.reshape(attended, 1, WIDTH), VOCABULARY)
    return net.model(signature="decode", logits=logits, kv_cache_k_0=keys, kv_cache_v_0=values)


def logits_from(model, start):
    """Decode some tokens from this position on, with all earlier ones hidden."""
    decode = Interpreter(model_content=model).get_signature_runner()
    caches = {n: np.zeros(d["shape"], d["dtype"]) for n, d in decode.get_input_details().items() if "kv_cache" in n}
    rows = []
    for position, token in enumerate(np.random.default_rng(5).integers(0, 40, 24), start):
        mask = np.full((1, 1, 1, CONTEXT), -1e9, np.float32)
        mask[..., start : position + 1] = 0
        caches = decode(tokens=ints(token), input_pos=ints(position), mask=mask, **caches)
        rows.append(caches.pop("logits"))
    return np.concatenate(rows)


def snr_from(model, start):
    quantized = ai_quant.quantize(model, FLOAT_WEIGHTS, kv_cache="int8").quantized_model
    return litert.snr_db(logits_from(model, start), logits_from(quantized, start))


@pytest.mark.parametrize("form", ["rows", "columns", "transposed", "capped", "other reader"])
def test_each_form_of_attention_keeps_its_values_at_both_ends_of_the_context(form):
    model = attention(form)
    assert 28 < snr_from(model, 0) < 70 and snr_from(model, CONTEXT - 30) > 28


def test_keys_that_were_not_turned_across_the_context_would_be_clipped_at_its_end(monkeypatch):
    monkeypatch.setattr(cache_ranges, "_TURNS", 0)
    assert snr_from(attention(), 0) > 28 > snr_from(attention(), CONTEXT - 30) + 8


def cache_ports(decoder):
    graph = read_model(decoder)
    ports = [item for own in graph.signatures for side in (own.inputs, own.outputs) for item in side.items()]
    return {(graph.tensors[i].dtype, graph.tensors[i].qparams) for name, i in ports if "kv_cache" in name}


@pytest.mark.parametrize(
    ("recipe", "separate_embedder"), [("llm_wi8", False), ("dynamic_wi8_afp32", True), ("static_wi8_ai16", False)]
)
def test_the_cache_is_int8_with_one_meaning_in_prefill_and_decode(folder, recipe, separate_embedder):
    bundle = chat.bundle(separate_embedder)
    Path("notes.txt").write_text(chat.text(300))
    plain, result = (ai_quant.quantize(bundle, recipe, "notes.txt", kv_cache=own) for own in ("float", "int8"))
    ((dtype, _),) = cache_ports(contents(result.quantized_model)[2])
    assert dtype == "int8"
    assert chat.divergence(bundle, result.quantized_model) < chat.divergence(bundle, plain.quantized_model) + 1e-3
    assert result.report.language.kl_divergence != plain.report.language.kl_divergence
    assert "int8 KV cache for 48 tokens: 49.2 kB -> 12.3 kB" in str(result.report)
    assert "kv_cache" not in result.report.details() and "KV cache" not in str(plain.report)
    assert ai_quant.quantize(bundle, result.recipe, "notes.txt").quantized_model == result.quantized_model


def test_every_command_takes_it(cli, folder):
    Path("m.litertlm").write_bytes(chat.bundle(True))
    report, _ = cli("tune m.litertlm --max-size 230kB --kv-cache int8 --json")
    assert report["kv_cache"] == {"context": 48, "float_bytes": 49152, "quantized_bytes": 12288, "kept_bytes": 0}
    assert 210_000 < Path("m_tuned.litertlm").stat().st_size <= 230_000
    assert "KL divergence" in cli("compare m.litertlm m_tuned.litertlm")[0]
    assert "int8 KV cache" in cli("explain m.litertlm -r dynamic_wi8_afp32 --kv-cache int8")[0]
    job = {"model": "m.litertlm", "recipe": "dynamic_wi8_afp32", "kv_cache": "int8"}
    Path("jobs.json").write_text(json.dumps({"version": 1, "output": "out", "jobs": [job]}))
    cli("batch jobs.json")
    (written,) = Path("out").glob("*.litertlm")
    assert {dtype for dtype, _ in cache_ports(contents(written.read_bytes())[2])} == {"int8"}


def test_what_cannot_have_one_is_refused(monkeypatch):
    def refusal(model, data=None, **settings):
        with pytest.raises(RecipeError, match="cannot have an int8 KV cache") as caught:
            ai_quant.quantize(model, "dynamic_wi8_afp32", data, kv_cache="int8", **settings)
        return str(caught.value)

    assert "no float KV cache" in refusal(two_layers()[0])
    assert "the target is gpu" in refusal(chat.bundle(), target="cpu,gpu")
    assert "pass text or no data" in refusal(chat.decoder(takes_embeddings=True))
    monkeypatch.delitem(batched_ops.KERNELS, "LOGISTIC")
    assert "cannot be measured" in refusal(chat.bundle())
