"""Small float graphs whose plain quantized form a GPU or a runtime release gets wrong. Each takes a `Net`."""

from dataclasses import replace

import numpy as np

from tests.support.nets import RELU, ints, options

LITERAL = {"target": "cpu", "runtime": "2.4"}  # settings that leave no hazard to avoid


def table(net, kind, shape, ids_shape, axis=0):
    ids = net.random.integers(0, shape[axis], (net.sample_count, *ids_shape)).astype(np.int32)
    chosen = options("Gather", axis=axis) if kind == "GATHER" else None
    return net.op(kind, net.normal(*shape) + 0.5, net.feed("ids", values=ids), options=chosen)


def flattening(net, shape=(1, 8, 64), depth=64):
    """A dense layer as litert-torch writes the second of an MLP."""
    operands = net.normal(32, depth, scale=depth**-0.5), net.normal(32)
    return net.op("FULLY_CONNECTED", net.feed("x", shape), *operands, options=options("FullyConnected"))


def rectified_dense(net):
    return net.dense(net.feed("x", (1, 64)), 64, activation=RELU)


def product_of_rectified(net):
    x = net.feed("x", (1, 8, 32))
    return net.matmul(x, net.dense(x, 32, activation=RELU), transposed=True)


def product_of_probabilities(net):
    """The second operand has the fixed scale and zero point of a LOGISTIC."""
    x = net.feed("x", (1, 8, 32))
    return net.matmul(x, net.op("LOGISTIC", net.dense(x, 32)), transposed=True)


def unequal_ranks(net):
    return net.binary("ADD", net.feed("x", (2, 5, 8)), net.feed("z", (8,)))


def one_part(net, kind):
    """The fifth of six parts, of which nothing reads the others."""
    x = net.feed("x", (1, 6, 8))
    if kind == "SPLIT":
        return net.op(kind, np.int32(1), x, options=options("Split", numSplits=6), out=["float32"] * 6)[4]
    return net.op(kind, x, options=options("Unpack", num=6, axis=1), out=["float32"] * 6)[4]


def keras_flatten(net):
    x = net.feed("x", (1, 4, 8), shape_signature=(-1, 4, 8))
    sizes = net.op("SHAPE", x, out="int32", options=options("Shape", outType=2))
    first = options("StridedSlice", shrinkAxisMask=1)
    batch = net.op("STRIDED_SLICE", sizes, ints(0), ints(1), ints(1), out="int32", options=first)
    shape = net.op("PACK", batch, np.int32(32), out="int32", options=options("Pack", valuesCount=2))
    flat = net.op("RESHAPE", x, shape)
    net.tensors[flat] = replace(net.tensors[flat], shape_signature=(-1, 32))
    return flat
