"""One small float graph per op: a function from a `Net` to the op's outputs."""

import numpy as np

from ai_quant.litert.model.schema import schema
from tests.support.nets import RELU, SAME, TANH, ints, options

IMAGE = (1, 6, 6, 4)


def image(net, low=-1.0, high=3.0, name="x"):
    return net.feed(name, IMAGE, low, high)


def other(net):
    return image(net, -2.0, 0.5, "z")


def flags(net):
    return net.feed("flags", values=net.random.random((net.sample_count, *IMAGE)) < 0.5)


def levels(net, name):
    """Few distinct values, far enough apart that rounding keeps their order."""
    return net.feed(name, values=net.random.integers(-2, 3, (net.sample_count, *IMAGE)).astype(np.float32) * 50)


def cell(net, depth, units, gates=4):
    """The 17 weights and biases of an LSTM. With three gates, the input gate is coupled to the forget gate."""
    missing = [None] * (4 - gates)
    groups = ((units, depth), (units, units), (units,))
    inner, recurrent, biases = ([*missing, *(net.normal(*s, scale=0.4) for _ in range(gates))] for s in groups)
    return [*inner, *recurrent, None, None, None, *biases, None, None]


def lstm(net, x=None, gates=4, kind="UNIDIRECTIONAL_SEQUENCE_LSTM", projection=False):
    x = net.feed("x", (2, 8) if kind == "LSTM" else (2, 5, 8)) if x is None else x
    table = options("LSTM" if kind == "LSTM" else "UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
    operands = cell(net, net.shape(x)[-1], 12, gates)
    if projection:
        operands[15] = net.normal(12, 12, scale=0.4)
    return net.op(kind, x, *operands, net.state(2, 12), net.state(2, 12), *[None] * 4, options=table)


def bidirectional_lstm(net):
    states = [net.state(2, 12) for _ in range(4)]
    table = options("BidirectionalSequenceLSTM", fusedActivationFunction=TANH, mergeOutputs=True, timeMajor=True)
    operands = [net.feed("x", (5, 2, 8)), *cell(net, 8, 12), *cell(net, 8, 12), *states, *[None] * 9]
    return net.op("BIDIRECTIONAL_SEQUENCE_LSTM", *operands, options=table)


def rnn_operands(net):
    return [net.normal(12, 8, scale=0.3), net.normal(12, 12, scale=0.2), net.normal(12), net.state(2, 12)]


def rnn(net, kind, table, shape, directions=1, **fields):
    operands = [operand for _ in range(directions) for operand in rnn_operands(net)] + [None] * 3 * (directions - 1)
    return net.op(kind, net.feed("x", shape), *operands, options=options(table, fusedActivationFunction=TANH, **fields))


def svdf(net, activation=RELU):
    operands = [net.normal(12, 8), net.normal(12, 4), net.normal(6), net.state(2, 48)]
    return net.op(
        "SVDF", net.feed("x", (2, 8)), *operands, options=options("SVDF", rank=2, fusedActivationFunction=activation)
    )


def embedding(net, width=32):
    ids = net.feed("ids", values=net.random.integers(0, 20, (net.sample_count, 5)).astype(np.int32))
    return net.op("EMBEDDING_LOOKUP", ids, net.normal(20, width))


def unary(kind, low=-1.0, high=3.0, table=None, **fields):
    return lambda net: net.op(kind, image(net, low, high), options=table and options(table, **fields))


def with_ints(kind, *constants, table=None, out="float32", version=1, **fields):
    arrays = [np.array(values, np.int32) for values in constants]
    settings = {"out": out, "version": version}
    return lambda net: net.op(kind, image(net), *arrays, options=table and options(table, **fields), **settings)


PADDING = [[0, 0], [1, 2], [2, 1], [0, 0]]
TWO = ["float32"] * 2

WEIGHTED = {
    "FULLY_CONNECTED": lambda net: net.dense(net.feed("x", (3, 64)), 12),
    "CONV_2D": lambda net: net.conv(image(net)),
    "DEPTHWISE_CONV_2D": lambda net: net.depthwise(image(net)),
    "TRANSPOSE_CONV": lambda net: net.transpose_conv(image(net)),
    "BATCH_MATMUL": lambda net: net.matmul(net.feed("x", (2, 3, 16)), net.normal(2, 16, 6)),
    "EMBEDDING_LOOKUP": embedding,
    "LSTM": lambda net: lstm(net, kind="LSTM"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm,
    "BIDIRECTIONAL_SEQUENCE_LSTM": bidirectional_lstm,
    "RNN": lambda net: rnn(net, "RNN", "RNN", (2, 8)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": lambda net: rnn(net, "UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN", (2, 5, 8)),
    "BIDIRECTIONAL_SEQUENCE_RNN": lambda net: rnn(
        net, "BIDIRECTIONAL_SEQUENCE_RNN", "BidirectionalSequenceRNN", (2, 5, 8), 2, mergeOutputs=True
    ),
    "SVDF": svdf,
}

# Shapes and options that take other paths through the weighted kernels.
WEIGHTED_VARIANTS = {
    "FULLY_CONNECTED/no bias": lambda net: net.dense(net.feed("x", (3, 64)), 12, bias=None),
    "FULLY_CONNECTED/odd": lambda net: net.dense(net.feed("x", (2, 3, 7)), 5),
    "FULLY_CONNECTED/one unit": lambda net: net.dense(net.feed("x", (3, 64), 0, 1), 1),
    "CONV_2D/odd": lambda net: net.conv(net.feed("x", (2, 7, 7, 3)), 5, stride=2),
    "CONV_2D/pointwise": lambda net: net.conv(image(net), size=1),
    "CONV_2D/one channel": lambda net: net.conv(image(net), 1),
    "CONV_2D/dilated": lambda net: net.conv(image(net), dilation=2),
    "CONV_2D/grouped": lambda net: net.conv(image(net), groups=2),
    "DEPTHWISE_CONV_2D/multiplier": lambda net: net.depthwise(net.feed("x", (2, 7, 7, 3)), stride=2, multiplier=3),
    "DEPTHWISE_CONV_2D/one channel": lambda net: net.depthwise(net.feed("x", (1, 7, 7, 1))),
    "DEPTHWISE_CONV_2D/dilated": lambda net: net.depthwise(net.feed("x", (1, 9, 9, 8)), dilation=2),
    "TRANSPOSE_CONV/no bias": lambda net: net.transpose_conv(image(net), bias=False),
    "TRANSPOSE_CONV/one channel": lambda net: net.transpose_conv(image(net), 1),
    "BATCH_MATMUL/transposed": lambda net: net.matmul(net.feed("x", (2, 3, 16)), net.normal(2, 6, 16), True),
    "BATCH_MATMUL/broadcast": lambda net: net.matmul(net.feed("x", (2, 3, 16)), net.normal(16, 6)),
    "SVDF/linear": lambda net: svdf(net, 0),
    "EMBEDDING_LOOKUP/odd": lambda net: embedding(net, 7),
    "UNIDIRECTIONAL_SEQUENCE_LSTM/coupled": lambda net: lstm(net, gates=3),
    "UNIDIRECTIONAL_SEQUENCE_LSTM/projection": lambda net: lstm(net, projection=True),
}

WEIGHTLESS = {
    **{k: lambda net, k=k: net.binary(k, image(net), other(net)) for k in ("ADD", "SUB", "MUL")},
    "DIV": lambda net: net.binary("DIV", image(net, 1, 3), image(net, 1, 2, "z")),
    **{
        k: lambda net, k=k: net.op(k, image(net), other(net))
        for k in ("SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM", "ADD_N", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")
    },
    "PRELU": lambda net: net.op("PRELU", image(net, -3), net.normal(1, 1, 4, scale=0.5)),
    **{
        k: unary(k, -4, 7)
        for k in (
            *("RELU", "RELU6", "HARD_SWISH", "ELU", "ABS", "NEG", "SQUARE", "LOGISTIC", "CEIL", "FLOOR", "ROUND"),
            "SIGN",
        )
    },
    **{k: unary(k, -2, 2) for k in ("RELU_N1_TO_1", "RELU_0_TO_1", "SIN", "COS", "EXP", "TANH", "LOG_SOFTMAX")},
    **{k: unary(k, 0.5, 4) for k in ("LOG", "SQRT", "RSQRT")},
    "POW": lambda net: net.op("POW", image(net, 0.5, 2), image(net, 0.5, 2, "z")),
    "LEAKY_RELU": unary("LEAKY_RELU", -4, table="LeakyRelu", alpha=0.2),
    "GELU": unary("GELU", table="Gelu"),
    "SOFTMAX": unary("SOFTMAX", table="Softmax", beta=1.0),
    "L2_NORMALIZATION": unary("L2_NORMALIZATION", table="L2Norm"),
    "CUMSUM": with_ints("CUMSUM", 1, table="Cumsum"),
    **{k: lambda net, k=k: net.reduce(k, image(net), 1) for k in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")},
    "REDUCE_PROD": lambda net: net.reduce("REDUCE_PROD", image(net, 0.5, 1.5), 3),
    **{
        k: lambda net, k=k: net.pool(k, image(net), 3, 2, SAME)
        for k in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
    },
    "RESIZE_BILINEAR": with_ints("RESIZE_BILINEAR", [9, 12], table="ResizeBilinear", halfPixelCenters=True, version=3),
    "RESIZE_NEAREST_NEIGHBOR": with_ints("RESIZE_NEAREST_NEIGHBOR", [9, 12], table="ResizeNearestNeighbor"),
    "SCATTER_ND": lambda net: net.op("SCATTER_ND", ints([4], [0], [2]), net.feed("x", (3, 8), -1, 3), ints(6, 8)),
    "RESHAPE": with_ints("RESHAPE", [12, 12]),
    "SQUEEZE": unary("SQUEEZE", table="Squeeze", squeezeDims=[0]),
    "EXPAND_DIMS": with_ints("EXPAND_DIMS", 0),
    "TRANSPOSE": with_ints("TRANSPOSE", [0, 3, 1, 2]),
    "SLICE": with_ints("SLICE", [0, 1, 2, 0], [1, 3, 3, 4]),
    "STRIDED_SLICE": with_ints("STRIDED_SLICE", [0, 1, 0, 0], [1, 6, 6, 4], [1, 2, 2, 1], table="StridedSlice"),
    "GATHER": with_ints("GATHER", [5, 0, 2], table="Gather", axis=1),
    "GATHER_ND": with_ints("GATHER_ND", [[0, 1], [0, 4]]),
    "HASHTABLE_LOOKUP": lambda net: net.op(
        "HASHTABLE_LOOKUP", ints(7, 4, 1), ints(1, 3, 7), net.feed("x", (3, 8), -1, 3), out=["float32", "uint8"]
    )[0],
    "TILE": with_ints("TILE", [2, 1, 2, 1]),
    "BROADCAST_TO": with_ints("BROADCAST_TO", [3, 6, 6, 4], version=2),
    "FILL": lambda net: net.op("FILL", ints(3, 4), net.feed("x", (), -1, 3)),
    "REVERSE_V2": with_ints("REVERSE_V2", [1]),
    "REVERSE_SEQUENCE": with_ints("REVERSE_SEQUENCE", [4], table="ReverseSequence", seqDim=1),
    "PAD": with_ints("PAD", PADDING),
    "PADV2": lambda net: net.op("PADV2", image(net), ints(*PADDING), -2.5),
    "MIRROR_PAD": with_ints("MIRROR_PAD", PADDING, table="MirrorPad"),
    "DILATE": lambda net: net.op("DILATE", image(net), ints(1, 2, 2, 1), 0.5),
    "SPACE_TO_DEPTH": unary("SPACE_TO_DEPTH", table="SpaceToDepth", blockSize=2),
    "DEPTH_TO_SPACE": unary("DEPTH_TO_SPACE", table="DepthToSpace", blockSize=2),
    "SPACE_TO_BATCH_ND": with_ints("SPACE_TO_BATCH_ND", [2, 2], [[1, 1], [0, 2]]),
    "BATCH_TO_SPACE_ND": lambda net: net.op(
        "BATCH_TO_SPACE_ND", net.feed("x", (4, 3, 3, 2), -1, 3), ints(2, 2), ints([0, 1], [1, 0])
    ),
    "TOPK_V2": lambda net: net.op("TOPK_V2", image(net), np.int32(2), out=["float32", "int32"])[0],
    **{k: lambda net, k=k: net.op(k, flags(net), image(net), other(net)) for k in ("SELECT", "SELECT_V2")},
    "DYNAMIC_UPDATE_SLICE": lambda net: net.op(
        "DYNAMIC_UPDATE_SLICE", image(net), net.feed("z", (1, 2, 6, 4), -3, 1), ints(0, 3, 0, 0)
    ),
    "ONE_HOT": lambda net: net.op(
        "ONE_HOT", ints(2, 0, 1), np.int32(4), net.feed("x", (), 1, 3), -0.5, options=options("OneHot", axis=-1)
    ),
    "SPARSE_TO_DENSE": lambda net: net.op(
        "SPARSE_TO_DENSE", ints(0, 3, 4), ints(8), net.feed("x", (3,), 1, 3), -0.5, options=options("SparseToDense")
    ),
    "MATRIX_DIAG": lambda net: net.op("MATRIX_DIAG", net.feed("x", (3, 4), -1, 3)),
    "MATRIX_SET_DIAG": lambda net: net.op("MATRIX_SET_DIAG", net.feed("x", (3, 4, 4), -1, 3), net.feed("z", (3, 4))),
    "STABLEHLO_PAD": lambda net: net.op(
        "STABLEHLO_PAD", net.feed("x", (3, 4), -1, 3), 0.5, options=schema.StablehloPadOptionsT([1, 0], [0, 2], [1, 0])
    ),
    "STABLEHLO_GATHER": lambda net: net.op(
        "STABLEHLO_GATHER",
        net.feed("x", (5, 4), -1, 3),
        ints([3], [1]),
        options=schema.StablehloGatherOptionsT([1], [0], [0], 1, [1, 4]),
        shapes=[(2, 4)],
    ),
    "CONCATENATION": lambda net: net.concat(image(net), other(net), net.normal(*IMAGE)),
    "PACK": lambda net: net.op("PACK", image(net), other(net), options=options("Pack", valuesCount=2, axis=1)),
    "UNPACK": lambda net: net.op("UNPACK", image(net), options=options("Unpack", num=4, axis=3), out=TWO * 2),
    "SPLIT": lambda net: net.op("SPLIT", np.int32(3), image(net), options=options("Split", numSplits=2), out=TWO),
    "SPLIT_V": with_ints("SPLIT_V", [1, 3], 3, table="SplitV", numSplits=2, out=TWO),
    **{
        k: lambda net, k=k: net.op(k, levels(net, "x"), levels(net, "z"), out="bool")
        for k in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    },
    **{
        k: lambda net, k=k, table=table: net.op(
            k, levels(net, "x"), ints(3), out="int32", options=options(table, outputType=schema.TensorType.INT32)
        )
        for k, table in (("ARG_MAX", "ArgMax"), ("ARG_MIN", "ArgMin"))
    },
    "SHAPE": lambda net: net.op("SHAPE", image(net), out="int32", options=options("Shape", outType=2)),
    "RANK": lambda net: net.op("RANK", image(net), out="int32"),
    "ZEROS_LIKE": unary("ZEROS_LIKE"),
}

CASES = WEIGHTED | WEIGHTED_VARIANTS | WEIGHTLESS


def build(net, case):
    outputs = CASES[case](net)
    return net.model(*outputs if isinstance(outputs, list) else [outputs])
