"""Small seeded graphs whose shapes, options and integer types lie on both sides of the limits of small devices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tests.support.nets import SAME, VALID, Net, ints, options

_MOST_VALUES = 300_000  # in a tensor; a graph ends there
_ACTIVATIONS = ("RELU", "RELU6", "LOGISTIC", "TANH", "HARD_SWISH", "ABS", "NEG", "EXP", "ELU")
_USUAL_SHAPES = ((1, 8, 8, 4), (1, 12, 9, 3), (1, 16, 16, 8), (1, 20, 20, 2), (1, 4, 4, 4), (1, 1, 12, 4), (1, 6, 16))
_ODD_SHAPES = ((2, 4, 4, 4), (1, 128), (1, 127), (3, 32), (1, 5000, 4), (1, 2, 2, 2, 4), (1, 300, 2, 2), (1, 70000))
_LARGE_SHAPE = (2, 260, 260, 2)


class RandomGraph:
    """Grows a chain of ops. LiteRT raises on a step that does not suit the tensor at hand."""

    def __init__(self, seed: int) -> None:
        self.net: Any = Net(seed, samples=2)
        self.random = np.random.default_rng([seed, 1])

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def parameter(self, values: Sequence[Any], may_be_wide: bool = False) -> Any:
        """Return integers as an int32 constant, or now and then as a model input or an int64 constant."""
        array = np.array(values, np.int32)
        form = self.random.random()
        if form < 0.1:
            return self.net.feed(f"parameter{len(self.net.data)}", values=np.stack([array] * 2))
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
            positions = self.net.feed(f"positions{len(self.net.data)}", values=np.stack([positions] * 2))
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
        counts = self.net.feed(f"counts{len(self.net.data)}", values=np.full((2, shape[-1]), 7, dtype))
        kind = self.pick("ADD", "SUB", "MUL", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM")
        table = options(kind.capitalize()) if len(kind) == 3 else None
        result = self.net.op(kind, counts, np.array([2], dtype), out=dtype, options=table)
        return self.net.binary("ADD", x, self.net.op("CAST", result))

    def model(self) -> bytes:
        """Return a model of up to three steps. Its samples are in `net.data`."""
        on_images = (self.convolution, self.convolution, self.pool, self.pool, self.transposed_convolution, self.resize)
        on_any: tuple[Callable[[int, tuple[int, ...]], Any], ...] = (
            *(self.dense, self.matmul, self.reduction, self.reduction, self.arg_max, self.strided_slice, self.slice),
            *(self.pad, self.transpose, self.reshape, self.gather, self.join, self.split, self.tile, self.arithmetic),
            *(self.activation, self.activation, self.integer_branch),
        )
        start = self.pick(*_USUAL_SHAPES * 3, *_ODD_SHAPES, _LARGE_SHAPE)
        x = self.net.feed("x", start)
        steps = self.between(1, 3)
        while steps and self.net.tensors[x].is_float and self.net.tensors[x].size <= _MOST_VALUES:
            shape = self.net.shape(x)
            step = self.pick(*on_any, *(on_images * 2 if len(shape) == 4 else ()))
            try:
                result = step(x, shape)
            except (RuntimeError, ValueError, IndexError):
                continue
            if not (self.net.tensors[result].size and self.net.shape(result)):
                continue
            x = result
            steps -= 1
        return self.net.model(x)
