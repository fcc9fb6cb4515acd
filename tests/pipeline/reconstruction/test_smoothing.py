"""Dynamic int8 for transformers: the step `smooth`, slices that move up, and `auto`'s use of both."""

import numpy as np
import pytest

import ai_quant
from ai_quant.litert.model.source import ModelSource
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.passes import hoist_slices
from tests.search.test_auto import modes
from tests.support import litert
from tests.support.nets import Net, ints, options

DYNAMIC = "dynamic_wi8_afp32"
TOKENS, WIDTH, HEADS = 24, 128, 4


def norm(net, x):
    centred = net.binary("SUB", x, net.reshape(net.reduce("MEAN", x, 0, 2, keep=False), 1, TOKENS, 1))
    variance = net.binary("ADD", net.reduce("MEAN", net.op("SQUARE", centred), 2), 1e-6)
    return net.binary("MUL", centred, net.op("RSQRT", variance))


def encoder(ending=None):
    """One block, with a few large channels and a mask. `ending` takes the rows that the head reads."""
    net = Net(samples=16)
    sizes = np.where(np.arange(WIDTH) % 40 == 3, 30, 1).astype(np.float32)
    x = net.binary("ADD", net.binary("MUL", net.feed("x", (1, TOKENS, WIDTH)), sizes), net.normal(1, TOKENS, 1) + sizes)

    def heads(*order):
        split = net.reshape(net.dense(x, weights=net.normal(WIDTH, WIDTH, scale=0.1) / sizes), 1, TOKENS, HEADS, -1)
        return net.op("TRANSPOSE", split, ints(*order))

    scores = net.binary("ADD", net.matmul(heads(0, 2, 1, 3), heads(0, 2, 3, 1)), net.normal(1, 1, TOKENS, TOKENS))
    mixed = net.op("TRANSPOSE", net.matmul(net.softmax(scores), heads(0, 2, 1, 3)), ints(0, 2, 1, 3))
    stream = net.binary(
        "ADD", net.dense(net.reshape(mixed, TOKENS, WIDTH), WIDTH, bias=None), net.binary("DIV", x, sizes)
    )
    hidden = net.op("GELU", net.dense(norm(net, stream), 2 * WIDTH), options=options("Gelu"))
    stream = net.binary("ADD", stream, net.dense(hidden, WIDTH))
    return net.model(net.dense(ending(net, stream) if ending else stream, 16)), net.data


def strided(begin, end, **masks):
    table = options("StridedSlice", beginMask=5, endMask=5 | masks.pop("endMask", 0), **masks)
    return lambda net, x: net.op("STRIDED_SLICE", x, ints(0, begin, 0), ints(0, end, 0), ints(1, 1, 1), options=table)


def sliced(begin, size):
    return lambda net, x: net.op("SLICE", x, ints(0, begin, 0), ints(1, size, -1))


@pytest.mark.parametrize(
    ("ending", "rows"),
    [
        (sliced(0, 1), 1),
        (sliced(20, -1), 4),
        (strided(-1, 0, shrinkAxisMask=2), 1),
        (strided(3, 5), 2),
        (strided(-3, 0, endMask=2), 3),
        (lambda net, x: net.binary("ADD", sliced(0, 1)(net, x), sliced(1, 1)(net, x)), TOKENS),
        (lambda net, x: net.binary("ADD", sliced(0, 1)(net, x), net.reduce("MEAN", x, 1)), TOKENS),
    ],
)
def test_a_slice_moves_up_to_the_queries_and_changes_no_value(ending, rows, monkeypatch):
    model, data = encoder(ending)
    result = ai_quant.quantize(model, "fp16")
    assert litert.ops(result, "SOFTMAX")[0].outputs[0].shape[-2:] == (rows, TOKENS)
    monkeypatch.setattr(hoist_slices, "_LEAST_PRODUCTS", np.inf)
    assert litert.worst_snr(ai_quant.quantize(model, "fp16"), result, data) > 90


def test_smoothing_gains_on_other_samples_with_the_same_bytes_on_any_threads(monkeypatch):
    model, data = encoder()
    fitted, other = ({"x": data["x"][part]} for part in (slice(8), slice(8, None)))
    plain = litert.worst_snr(model, ai_quant.quantize(model, DYNAMIC, allow_inaccurate=True), other)
    result = ai_quant.quantize(model, DYNAMIC, fitted, recovery="smooth")
    assert litert.worst_snr(model, result, other) > plain + 10
    for threads in "13":
        monkeypatch.setenv("AI_QUANT_THREADS", threads)
        assert ai_quant.quantize(model, result.recipe, fitted).quantized_model == result.quantized_model


def test_an_input_that_needs_no_smoothing_gets_no_op():
    net = Net()
    model = net.model(net.dense(net.feed("x", (1, 32, 64)), 64))
    assert litert.kinds(ai_quant.quantize(model, DYNAMIC, net.data, recovery="smooth")) == ["FULLY_CONNECTED"]


@pytest.mark.parametrize("has_data", [False, True])
def test_auto_smooths_a_transformer_and_its_recipe_gives_the_same_bytes(has_data):
    model, data = encoder(sliced(0, 1))
    given = data if has_data else None
    result = ai_quant.quantize(model, data=given, cpu="dot-product")
    assert result.recipe["recovery"] == ["smooth"] and ("synthetic_fit" in result.recipe) != has_data
    assert "static" not in modes(result).values() and litert.worst_snr(model, result, data) > 30
    assert ai_quant.quantize(model, result.recipe, given).quantized_model == result.quantized_model


def test_the_synthetic_samples_of_a_fit_are_not_those_that_judge_it():
    job = Job(ModelSource.open(encoder()[0]), data="synthetic")
    judging = {feed["x"].tobytes() for _, feed in job.samples}
    assert judging.isdisjoint(feed["x"].tobytes() for _, feed in job.synthetic_split(16).fit())
