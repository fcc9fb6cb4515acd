"""The NumPy form of a signature, against LiteRT and against finite differences."""

import numpy as np
import pytest

from ai_quant.language.batched import BatchedGraph
from ai_quant.language.batched_decoder import BatchedDecoder, NoBatchedForm
from ai_quant.language.batched_ops import KERNELS, softmax
from ai_quant.language.gradients import backpropagate
from ai_quant.language.model import LanguageModel
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from tests.support import chat, litert
from tests.support.nets import RELU, Net, ints, options

ROW = np.float32([0.5, 0.9, 1.3, 0.7])


def chosen_by(kind):
    def build(net, x):
        condition = net.op(kind, x, ROW, out="bool")
        if kind == "EQUAL":
            either = net.op("LOGICAL_OR", net.op("LOGICAL_NOT", condition, out="bool"), condition, out="bool")
            condition = net.op("LOGICAL_AND", either, net.op("LESS", x, ROW, out="bool"), out="bool")
        return net.op("SELECT_V2", condition, x, net.op("NEG", x))

    return build


CASES = {
    **{k: lambda net, x, k=k: net.op(k, x) for k in ["NEG", "SQUARE", "RSQRT", "TANH", "LOGISTIC", "RELU"]},
    **{k: lambda net, x, k=k: net.binary(k, x, net.reduce("MEAN", x, 1)) for k in ["ADD", "SUB", "MUL", "DIV"]},
    **{k: lambda net, x, k=k: net.op(k, x, ROW) for k in ["MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"]},
    **{k: chosen_by(k) for k in ["LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL"]},
    "GELU": lambda net, x: net.op("GELU", net.binary("SUB", x, ROW), options=options("Gelu")),
    "approximate GELU": lambda net, x: net.op("GELU", x, options=options("Gelu", approximate=True)),
    "SUM": lambda net, x: net.reduce("SUM", x, 0, -1, keep=False),
    "SOFTMAX": lambda net, x: net.op("SOFTMAX", x, options=options("Softmax", beta=2.0)),
    "TRANSPOSE": lambda net, x: net.op("TRANSPOSE", x, ints(2, 0, 1)),
    "SLICE": lambda net, x: net.op("SLICE", x, ints(1, 0, 1), ints(-1, 2, 2)),
    "CONCATENATION": lambda net, x: net.concat(x, net.const(net.normal(2, 3, 1)), net.op("SQUARE", x)),
    "PACK": lambda net, x: net.op("PACK", x, net.op("SQUARE", x), options=options("Pack", valuesCount=2, axis=1)),
    "BATCH_MATMUL": lambda net, x: net.matmul(x, net.op("TANH", x), transposed=True),
    "shared BATCH_MATMUL": lambda net, x: net.matmul(x, net.const(net.normal(2, 4, 5))),
    "FULLY_CONNECTED": lambda net, x: net.dense(x, 5, activation=RELU),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kernel_gives_litert_s_values_and_its_rule_the_gradient(name):
    net = Net(samples=3)
    model = net.model(CASES[name](net, net.feed("x", (2, 3, 4), 0.2, 1.5)))
    graph = read_model(ModelSource(model))
    (source,), (result,) = graph.subgraphs[0].inputs, graph.subgraphs[0].outputs
    program, x = BatchedGraph(graph, 0, result), net.data["x"]
    assert not program.unsupported()
    values = program.run({source: x}, keep=True)
    assert np.allclose(values[result], litert.run(model, net.data, xnnpack=False)["y0"], atol=1e-5)
    weights, direction = net.normal(*values[result].shape), net.normal(*x.shape, scale=1e-4).astype(np.float64)
    gradient = dict(backpropagate(program, values, weights))[source]
    after, before = (program.run({source: x + step})[result] for step in (direction, -direction))
    assert np.sum(gradient * direction) == pytest.approx(np.sum(weights * (after - before)) / 2, rel=0.02)


def test_gradients_pass_through_a_kv_cache_to_earlier_tokens():
    batched = BatchedDecoder.of(LanguageModel.open(ModelSource(chat.bundle(True))), 10**9)
    assert batched.is_cut_short
    program, random = batched.program, np.random.default_rng(0)
    inputs = batched.passage_inputs(np.arange(5, 12, dtype=np.int32))
    source = batched.model.predictor.signature.inputs["embeddings"]
    weights = np.zeros((7, 1, 1, chat.VOCABULARY), np.float32)
    weights[-1] = random.standard_normal(chat.VOCABULARY)
    direction = np.zeros_like(inputs[source])
    direction[:3] = 1e-2 * random.standard_normal(direction[:3].shape)
    gradient = dict(backpropagate(program, program.run(dict(inputs), keep=True), weights))[source]
    after, before = (
        program.run(inputs | {source: inputs[source] + d})[program.output] for d in (direction, -direction)
    )
    assert np.sum(gradient * direction) == pytest.approx(np.sum(weights * (after - before)) / 2, rel=0.03)


def test_a_sliding_window_runs_with_caches_cut_short():
    model = LanguageModel.open(ModelSource(chat.decoder(window=6)))
    batched, tokens = BatchedDecoder.of(model, 10**9), np.arange(5, 30, dtype=np.int32)
    assert batched.is_cut_short
    values = batched.program.run(batched.passage_inputs(tokens), keep=True)
    logits = values[batched.program.output]
    expected = chat.log_probabilities(chat.decoder(window=6), tokens)
    assert np.allclose(softmax(logits[chat.PREFILL :, 0, 0]), np.exp(expected), atol=1e-4)
    assert all(np.isfinite(own).all() for _, own in backpropagate(batched.program, values, logits))


def test_a_form_that_differs_from_litert_is_not_used(monkeypatch):
    monkeypatch.setitem(KERNELS, "LOGISTIC", KERNELS["TANH"])
    with pytest.raises(NoBatchedForm, match="does not compute the logits"):
        BatchedDecoder.of(LanguageModel.open(ModelSource(chat.bundle())), 10**9)
