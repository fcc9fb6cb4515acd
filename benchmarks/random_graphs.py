"""Small seeded graphs whose shapes, options and integer types lie on both sides of the limits of devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from ai_quant.pipeline.passes.dead_ops import drop_dead_ops
from tests.support import op_cases
from tests.support.nets import RELU, RELU6, SAME, VALID, Net, ints, options

_MOST_VALUES = 300_000  # in a tensor; a graph ends there
_ACTIVATIONS = ("RELU", "RELU6", "LOGISTIC", "TANH", "HARD_SWISH", "ABS", "NEG", "EXP", "ELU")
_USUAL_SHAPES = ((1, 8, 8, 4), (1, 12, 9, 3), (1, 16, 16, 8), (1, 20, 20, 2), (1, 4, 4, 4), (1, 1, 12, 4), (1, 6, 16))
_ODD_SHAPES = ((2, 4, 4, 4), (1, 128), (1, 127), (3, 32), (1, 5000, 4), (1, 2, 2, 2, 4), (1, 300, 2, 2), (1, 70000))
_LARGE_SHAPE = (2, 260, 260, 2)
_PLAIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
_PHONE_SHAPES = (
    *((1, 8, 8, 8), (1, 12, 9, 3), (1, 6, 6, 16), (1, 6, 6, 12), (2, 4, 4, 4), (1, 1, 12, 32), (1, 4, 6, 32)),
    *((1, 8, 64), (1, 6, 32), (2, 5, 32), (1, 1, 64), (1, 64), (3, 32), (64,), (1, 2, 3, 4, 8)),
)

Step = Callable[[int, tuple[int, ...]], Any]


class RandomGraph:
    """Grows a chain of ops. LiteRT raises on a step that does not suit the tensor at hand."""

    MOST_STEPS = 3
    SAMPLES = 2
    COMPUTED_SHARE = 0.1  # of the parameters of ops

    def __init__(self, seed: int) -> None:
        self.net: Any = Net(seed, samples=self.SAMPLES)
        self.random = np.random.default_rng([seed, 1])

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def parameter(self, values: Sequence[Any], may_be_wide: bool = False) -> Any:
        """Return integers as an int32 constant, or now and then as a model input or an int64 constant."""
        array = np.array(values, np.int32)
        form = self.random.random()
        if form < self.COMPUTED_SHARE:
            return self.net.feed(f"parameter{len(self.net.data)}", values=np.stack([array] * self.SAMPLES))
        return array.astype(np.int64) if may_be_wide and form < 0.3 else array

    def convolution(self, x: int, shape: tuple[int, ...]) -> Any:
        window = {"size": self.pick(1, 3, 3, 5, 7), "stride": self.pick(1, 1, 2, 3, 4), "dilation": self.pick(1, 1, 2)}
        padding = self.pick(SAME, VALID)
        if self.pick(True, False):
            return self.net.depthwise(x, padding=padding, multiplier=self.pick(1, 1, 2), **window)
        groups = 2 if shape[-1] % 2 == 0 and self.pick(0, 0, 0, 1) else 1
        return self.net.conv(x, self.pick(2, 4, 8), padding=padding, groups=groups, **window)

    def pool(self, x: int, shape: tuple[int, ...]) -> Any:
        kind = self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
        return self.net.pool(kind, x, self.pick(2, 3, 5, 8, 9), self.pick(1, 2, 3, 4), self.pick(SAME, VALID))

    def transposed_convolution(self, x: int, shape: tuple[int, ...]) -> Any:
        batch, height, width, depth = shape
        down, across = self.pick((1, 1), (2, 2), (2, 2), (1, 2), (2, 1), (3, 3))
        rows = self.pick(1, 3)
        is_valid = self.pick(False, True)
        extra = (max(rows - down, 0), max(3 - across, 0)) if is_valid else (0, 0)
        size = ints(batch, height * down + extra[0], width * across + extra[1], 4)
        table = options("TransposeConv", padding=VALID if is_valid else SAME, strideH=down, strideW=across)
        return self.net.op("TRANSPOSE_CONV", size, self.net.normal(4, rows, 3, depth, scale=0.3), x, options=table)

    def resize(self, x: int, shape: tuple[int, ...]) -> Any:
        kind, table = self.pick(
            ("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")
        )
        flags = self.pick({}, {"halfPixelCenters": True}, {"alignCorners": True})
        corner = 1 if "alignCorners" in flags else 0
        factor = self.pick(2, 2, 3, 4)
        size = self.parameter([(length - corner) * factor + corner for length in shape[1:3]])
        return self.net.op(kind, x, size, options=options(table, **flags), version=3)

    def dense(self, x: int, shape: tuple[int, ...]) -> Any:
        if self.pick(True, False):
            return self.net.dense(x, 2, np.ones((2, shape[-1]), np.float32) / shape[-1])
        return self.net.dense(x, self.pick(2, 8), bias=self.pick(True, None))

    def matmul(self, x: int, shape: tuple[int, ...]) -> Any:
        if self.pick(True, False) and shape[-2] <= 300:
            return self.net.matmul(x, x, transposed=True)
        return self.net.matmul(x, self.net.normal(shape[-1], 4))

    def reduction(self, x: int, shape: tuple[int, ...]) -> Any:
        kind = self.pick("MEAN", "MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
        axes = self.parameter(sorted({self.between(0, len(shape) - 1) for _ in range(self.between(1, 2))}))
        return self.net.op(kind, x, axes, options=options("Reducer", keepDims=self.pick(True, False)))

    def arg_max(self, x: int, shape: tuple[int, ...]) -> Any:
        out, code = self.pick(("int32", 2), ("int32", 2), ("int64", 4))
        axis = self.parameter([self.pick(len(shape) - 1, self.between(0, len(shape) - 1))], True)
        return self.net.op("ARG_MAX", x, axis, out=out, options=options("ArgMax", outputType=code))

    def strided_slice(self, x: int, shape: tuple[int, ...]) -> Any:
        begin, end, strides = [0] * len(shape), list(shape), [1] * len(shape)
        axis = self.between(0, len(shape) - 1)
        strides[axis] = self.pick(1, 2, 2, -1)
        if strides[axis] < 0:
            begin[axis], end[axis] = shape[axis] - 1, 0
        table = options("StridedSlice")
        return self.net.op("STRIDED_SLICE", x, self.parameter(begin), ints(*end), ints(*strides), options=table)

    def slice(self, x: int, shape: tuple[int, ...]) -> Any:
        begin = [self.between(0, length // 2) for length in shape]
        return self.net.op("SLICE", x, self.parameter(begin), ints(*(max(length // 2, 1) for length in shape)))

    def pad(self, x: int, shape: tuple[int, ...]) -> Any:
        amounts = self.parameter([[self.pick(0, 0, 1), self.pick(0, 0, 1)] for _ in shape], True)
        if self.pick(True, False, False):
            return self.net.op("MIRROR_PAD", x, amounts, options=options("MirrorPad", mode=self.pick(0, 1)))
        return self.net.op("PAD", x, amounts)

    def transpose(self, x: int, shape: tuple[int, ...]) -> Any:
        return self.net.op("TRANSPOSE", x, self.parameter(self.random.permutation(len(shape)).tolist()))

    def reshape(self, x: int, shape: tuple[int, ...]) -> Any:
        size = int(np.prod(shape))
        new = self.pick((1, size), (1, 1, size // shape[-1], shape[-1]), (1, *shape))
        return self.net.op("RESHAPE", x, self.parameter(new))

    def gather(self, x: int, shape: tuple[int, ...]) -> Any:
        axis = self.between(0, len(shape) - 1)
        positions = self.random.integers(0, shape[axis], 3).astype(self.pick(np.int32, np.int64))
        if self.pick(True, False):
            positions = self.net.feed(f"positions{len(self.net.data)}", values=np.stack([positions] * self.SAMPLES))
        return self.net.op("GATHER", x, positions, options=options("Gather", axis=axis))

    def join(self, x: int, shape: tuple[int, ...]) -> Any:
        table = options("Concatenation", axis=self.between(0, len(shape) - 1))
        return self.net.op("CONCATENATION", *[x] * self.pick(2, 3, 11), options=table)

    def split(self, x: int, shape: tuple[int, ...]) -> Any:
        axis = np.int32(self.between(0, len(shape) - 1))
        return self.net.op("SPLIT", axis, x, options=options("Split", numSplits=2), out=["float32"] * 2)[1]

    def tile(self, x: int, shape: tuple[int, ...]) -> Any:
        return self.net.op("TILE", x, self.parameter([self.pick(1, 1, 2) for _ in shape], True))

    def arithmetic(self, x: int, shape: tuple[int, ...]) -> Any:
        other = self.pick(x, self.net.normal(shape[-1]), self.net.normal(1))
        kind = self.pick("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")
        return self.net.binary(kind, x, other) if len(kind) == 3 else self.net.op(kind, x, other)

    def activation(self, x: int, shape: tuple[int, ...]) -> Any:
        kind = self.pick(*_ACTIVATIONS, "SOFTMAX", "L2_NORMALIZATION", "PRELU")
        if kind == "SOFTMAX":
            return self.net.softmax(x)
        if kind == "PRELU":
            return self.net.op(kind, x, self.net.normal(shape[-1], scale=0.3))
        return self.net.op(kind, x, options=options("L2Norm") if kind == "L2_NORMALIZATION" else None)

    def integer_branch(self, x: int, shape: tuple[int, ...]) -> Any:
        """Add a term that is computed on plain integers."""
        dtype = self.pick("int32", "int64")
        counts = self.net.feed(f"counts{len(self.net.data)}", values=np.full((self.SAMPLES, shape[-1]), 7, dtype))
        kind = self.pick("ADD", "SUB", "MUL", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM")
        table = options(kind.capitalize()) if len(kind) == 3 else None
        result = self.net.op(kind, counts, np.array([2], dtype), out=dtype, options=table)
        return self.net.binary("ADD", x, self.net.op("CAST", result))

    def steps(self, shape: tuple[int, ...]) -> tuple[Step, ...]:
        """Return the steps that may follow a tensor of this shape, the likelier ones more than once."""
        on_images = (self.convolution, self.convolution, self.pool, self.pool, self.transposed_convolution, self.resize)
        return (
            *(self.dense, self.matmul, self.reduction, self.reduction, self.arg_max, self.strided_slice, self.slice),
            *(self.pad, self.transpose, self.reshape, self.gather, self.join, self.split, self.tile, self.arithmetic),
            *(self.activation, self.activation, self.integer_branch),
            *(on_images * 2 if len(shape) == 4 else ()),
        )

    def start(self) -> Any:
        return self.net.feed("x", self.pick(*_USUAL_SHAPES * 3, *_ODD_SHAPES, _LARGE_SHAPE))

    def model(self) -> bytes:
        """Return a model of up to `MOST_STEPS` steps. Its samples are in `net.data`."""
        x = self.start()
        steps = self.between(1, self.MOST_STEPS)
        while steps and self.net.tensors[x].is_float and self.net.tensors[x].size <= _MOST_VALUES:
            shape = self.net.shape(x)
            step = self.pick(*self.steps(shape))
            try:
                result = step(x, shape)
            except (RuntimeError, ValueError, IndexError):
                continue
            if not (self.net.tensors[result].size and self.net.shape(result)):
                continue
            x = result
            steps -= 1
        self.net.end(x, signature="serving_default")
        return model_bytes(drop_dead_ops(self.net.graph()))


class PhoneGraph(RandomGraph):
    """Longer chains, with the forms that Keras and litert-torch write, and those that a GPU delegate tells apart."""

    MOST_STEPS = 6
    SAMPLES = 8
    COMPUTED_SHARE = 0.03

    def start(self) -> Any:
        if self.between(0, 5):
            return self.net.feed("x", self.pick(*_PHONE_SHAPES))
        table = self.net.normal(self.pick(40, 100), self.pick(32, 33, 64))
        shape = self.pick((6,), (6,), (1, 6), (2, 5))
        ids = self.random.integers(0, len(table), (self.SAMPLES, *shape))
        kind = self.pick("GATHER", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP" if len(shape) == 1 else "GATHER")
        if kind == "EMBEDDING_LOOKUP":
            return self.net.op(kind, self.net.feed("ids", values=ids.astype(np.int32)), table)
        ids = ids.astype(self.pick(np.int32, np.int32, np.int64))
        if kind == "GATHER_ND":
            return self.net.op(kind, table, self.net.feed("ids", values=ids[..., None]))
        return self.net.op(kind, table, self.net.feed("ids", values=ids), options=options("Gather"))

    def steps(self, shape: tuple[int, ...]) -> tuple[Step, ...]:
        return (
            *(step for step in super().steps(shape) if step != self.arg_max),  # a near tie is no fault of a device
            *(self.linear,) * 6,
            *(self.product, self.product, self.branches, self.branches, self.broadcast, self.broadcast, self.function),
            *(self.function, self.stack, self.select, self.index, self.shape_of, self.norm),
            *(self.recurrent,) * (self.between(0, 3) == 0),
            *((self.grouped, self.grouped, self.pointwise, self.rearrange) * 2 if len(shape) == 4 else ()),
        )

    def model(self) -> bytes:
        """Return the model. Some have an open batch, as Keras writes by default."""
        model = super().model()
        return _with_open_batch(model) if self.between(0, 2) == 0 else model

    def some_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return a shape that broadcasts against this one."""
        return tuple(self.pick(size, size, 1) for size in shape[self.between(0, len(shape) - 1) :])

    def linear(self, x: int, shape: tuple[int, ...]) -> Any:
        keeps = self.pick(True, False)
        depth = shape[-1] if keeps or self.between(0, 3) else int(np.prod(shape[self.between(0, len(shape) - 1) :]))
        units = self.pick(1, 8, 32, 32, 64)
        table = options("FullyConnected", keepNumDims=keeps, fusedActivationFunction=self.pick(0, 0, RELU, RELU6))
        operands = self.net.normal(units, depth, scale=depth**-0.5), self.pick(self.net.normal(units), None)
        return self.net.op("FULLY_CONNECTED", x, *operands, options=table, version=5)

    def product(self, x: int, shape: tuple[int, ...]) -> Any:
        if self.pick(True, False) and shape[-2] <= 300:
            other = self.net.dense(x, shape[-1], activation=self.pick(0, RELU))
            return self.net.matmul(x, self.pick(other, other, self.net.op("LOGISTIC", other)), transposed=True)
        is_transposed = self.pick(True, False)
        matrix = (8, shape[-1]) if is_transposed else (shape[-1], 8)
        batches = self.pick((), (1,), shape[:-2], shape[1:-2])
        return self.net.matmul(x, self.net.normal(*batches, *matrix, scale=shape[-1] ** -0.5), is_transposed)

    def grouped(self, x: int, shape: tuple[int, ...]) -> Any:
        groups = self.pick(*(count for count in (2, 3, 4, shape[-1]) if shape[-1] % count == 0 and count <= 16), 1)
        window = {"size": self.pick(1, 3), "stride": self.pick(1, 1, 2), "activation": self.pick(0, RELU)}
        return self.net.conv(x, groups * self.pick(1, 2, 4), groups=groups, **window)

    def pointwise(self, x: int, shape: tuple[int, ...]) -> Any:
        return self.net.conv(x, self.pick(4, 16), size=1, stride=self.pick(1, 2), activation=self.pick(0, RELU6))

    def rearrange(self, x: int, shape: tuple[int, ...]) -> Any:
        kind, table = self.pick(("SPACE_TO_DEPTH", "SpaceToDepth"), ("DEPTH_TO_SPACE", "DepthToSpace"))
        return self.net.op(kind, x, options=options(table, blockSize=2))

    def branches(self, x: int, shape: tuple[int, ...]) -> Any:
        """Join the tensor with a function of it, or with its mean along an axis."""
        axis = self.between(0, len(shape) - 1)
        if self.pick(True, False):
            other = self.activation(x, shape)
        else:
            other = self.net.reduce("MEAN", x, axis, keep=axis > 0 or len(shape) == 1)
        kind = self.pick("ADD", "MUL", "SUB", "ADD_N")
        if kind == "ADD_N":
            return self.net.op(kind, x, *[self.net.op("TANH", x)] * self.pick(1, 2))
        return self.net.binary(kind, *self.pick((x, other), (other, x)))

    def broadcast(self, x: int, shape: tuple[int, ...]) -> Any:
        constant = 1 + np.abs(self.net.normal(*self.some_axes(shape)))
        kind = self.pick("ADD", "SUB", "MUL", "DIV")
        return self.net.binary(kind, *((x, constant) if kind == "DIV" else self.pick((x, constant), (constant, x))))

    def function(self, x: int, shape: tuple[int, ...]) -> Any:
        kind = self.pick(
            "GELU", "LEAKY_RELU", "SOFTMAX", "LOG_SOFTMAX", "PRELU", "SQUARE", "SIN", "CUMSUM", "REVERSE_V2"
        )
        axis = self.pick(-1, self.between(0, len(shape) - 1))
        if kind == "SQUARE":
            return self.net.op(self.pick("LOG", "SQRT", "RSQRT"), self.net.binary("ADD", self.net.op(kind, x), 0.5))
        if kind == "PRELU":
            return self.net.op(kind, x, self.net.normal(*self.pick((1,), self.some_axes(shape)), scale=0.3))
        if kind == "CUMSUM":
            flags = {"exclusive": self.pick(False, False, True), "reverse": self.pick(False, False, True)}
            return self.net.op(kind, x, np.int32(axis), options=options("Cumsum", **flags))
        if kind == "REVERSE_V2":
            return self.net.op(kind, x, ints(axis))
        tables = {
            "GELU": options("Gelu", approximate=self.pick(True, False)),
            "LEAKY_RELU": options("LeakyRelu", alpha=0.2),
            "SOFTMAX": options("Softmax", beta=self.pick(1.0, 0.5)),
        }
        return self.net.op(kind, x, options=tables.get(kind))

    def stack(self, x: int, shape: tuple[int, ...]) -> Any:
        axis = self.between(0, len(shape) - 1)
        if self.pick(True, False) and shape[axis] <= 8:
            table = options("Unpack", num=shape[axis], axis=axis)
            return self.net.op("UNPACK", x, options=table, out=["float32"] * shape[axis])[-1]
        return self.net.op("PACK", x, self.net.op("TANH", x), options=options("Pack", valuesCount=2, axis=axis))

    def select(self, x: int, shape: tuple[int, ...]) -> Any:
        marks = self.random.integers(0, 2, (self.SAMPLES, *self.pick(shape, self.some_axes(shape)))).astype(np.int32)
        mask = self.net.op("GREATER", self.net.feed(f"mask{len(self.net.data)}", values=marks), ints(0), out="bool")
        if self.pick(True, False):
            return self.net.binary("MUL", x, self.net.op("CAST", mask))
        return self.net.op("SELECT_V2", mask, x, self.pick(np.float32(-1), self.net.normal(*shape)))

    def index(self, x: int, shape: tuple[int, ...]) -> Any:
        """Drop or add an axis, as indexing in Python does."""
        axis = self.between(0, len(shape) - 1)
        if self.pick(True, False):
            return self.net.op("EXPAND_DIMS", x, np.int32(axis))
        table = options("StridedSlice", shrinkAxisMask=1 << axis)
        return self.net.op(
            "STRIDED_SLICE", x, ints(*[0] * len(shape)), ints(*shape), ints(*[1] * len(shape)), options=table
        )

    def shape_of(self, x: int, shape: tuple[int, ...]) -> Any:
        """Flatten all but the batch, by a shape that is computed as Keras does it, or as litert-torch does."""
        sizes = self.net.op("SHAPE", x, out="int32", options=options("Shape", outType=2))
        is_keras = self.pick(True, False)
        table = options("StridedSlice", shrinkAxisMask=int(is_keras))
        batch = self.net.op("STRIDED_SLICE", sizes, ints(0), ints(1), ints(1), out="int32", options=table)
        rest = np.prod(shape[1:], dtype=np.int32)
        if is_keras:
            new = self.net.op("PACK", batch, rest, out="int32", options=options("Pack", valuesCount=2))
        else:
            new = self.net.op("CONCATENATION", batch, ints(rest), out="int32", options=options("Concatenation"))
        return self.net.op("RESHAPE", x, new)

    def recurrent(self, x: int, shape: tuple[int, ...]) -> Any:
        return op_cases.lstm(self.net, self.net.reshape(x, 2, -1, shape[-1]))

    def norm(self, x: int, shape: tuple[int, ...]) -> Any:
        """A layer norm, as converters spell it out."""
        net = self.net
        centred = net.binary("SUB", x, net.reduce("MEAN", x, -1))
        variance = net.reduce("MEAN", net.binary("MUL", centred, centred), -1)
        return net.binary("MUL", centred, net.op("RSQRT", net.binary("ADD", variance, np.float32(0.1))))


def _with_open_batch(model: bytes) -> bytes:
    """Mark as open each axis that follows the batch of the model's one input, if LiteRT takes another batch."""
    graph = read_model(model)
    (main,) = graph.subgraphs
    shape = graph.tensors[main.inputs[0]].shape
    if len(main.inputs) > 1 or len(shape) < 2 or any(graph.ops("SHAPE", "SLICE")):  # these are sized by a run
        return model
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=_PLAIN)
    try:
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], [shape[0] + 1, *shape[1:]])
        interpreter.allocate_tensors()
    except RuntimeError:
        return model
    tensors = dict(graph.tensors)
    for tensor, details in zip(
        map(graph.tensors.__getitem__, main.tensors), interpreter.get_tensor_details(), strict=False
    ):
        signature = tuple(old if old == new else -1 for old, new in zip(tensor.shape, details["shape"], strict=True))
        tensors[tensor.id] = replace(tensor, shape_signature=signature if -1 in signature else None)
    return model_bytes(replace(graph, tensors=tensors))
