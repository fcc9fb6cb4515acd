"""Small models that quantization hurts in one known place."""

from dataclasses import replace

import numpy as np

from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from tests.support.nets import RELU, Net, ints


def with_outlier(names=("first", "spiky", "third", "last")):
    """Four layers. One unit of the second is 200 times as large as the others, and the third ignores it."""
    net = Net(samples=24)
    weights, after = net.normal(32, 32, scale=0.2), net.normal(32, 32, scale=0.2)
    weights[0] *= 200
    after[:, 0] = 0
    x = net.dense(net.feed("x", (1, 32)), 32, activation=RELU, name=names[0])
    x = net.dense(x, weights=weights, name=names[1])
    x = net.dense(x, weights=after, activation=RELU, name=names[2])
    return net.model(net.dense(x, 8, name=names[3])), net.data


def boxes_and_scores(is_reshaped=False):
    net = Net()
    x = net.feed("x", (1, 6, 16))
    boxes = net.dense(x, weights=net.normal(4, 16, scale=200), name="boxes")
    both = net.concat(boxes, net.op("LOGISTIC", net.dense(x, 3), name="scores"), name="both")
    return net.model(net.reshape(both, 6, 7) if is_reshaped else both), net.data


def language_model(vocabulary=64, length=8):
    net = Net()
    tokens = net.feed("tokens", values=net.random.integers(0, vocabulary, (6, 1, length)).astype(np.int32))
    table = net.const(net.normal(vocabulary, 32, scale=0.4), "table")
    embedded = net.op("EMBEDDING_LOOKUP", net.op("RESHAPE", tokens, ints(length), out="int32"), table)
    return net.model(net.dense(net.reshape(embedded, 1, length, 32), weights=table, bias=None)), net.data


def renamed(model, rename):
    """The model with `rename(tensor)` as the name of each tensor."""
    graph = read_model(model)
    return model_bytes(replace(graph, tensors={i: replace(t, name=rename(t)) for i, t in graph.tensors.items()}))
