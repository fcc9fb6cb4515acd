"""Build float models in a few lines. Output shapes come from running each op as it is added."""

import numpy as np

from ai_quant.litert.model.builder import Builder
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.schema import schema
from ai_quant.litert.model.writer import model_bytes
from tests.support.litert import call

RELU, RELU6, TANH = 1, 3, 4
SAME, VALID = 0, 1


class Ref(int):
    """A tensor, as opposed to a number that is to become a constant."""


def ints(*values):
    return np.array(values, np.int32)


def options(table, **fields):
    return getattr(schema, f"{table}OptionsT")(**fields)


class Net(Builder):
    def __init__(self, seed=0, samples=16):
        super().__init__()
        self.random, self.sample_count = np.random.default_rng(seed), samples
        self.data = {}
        self._values = {}

    def normal(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(np.float32)

    def feed(self, name, shape=None, low=-1.0, high=1.0, values=None, **fields):
        """A model input, with samples for it in `data`."""
        if values is None:
            values = self.random.uniform(low, high, (self.sample_count, *shape)).astype(np.float32)
        self.data[name] = values
        return self._known(self.input(name, values.shape[1:], values.dtype.name, **fields), values[0])

    def argument(self, name, shape, dtype="float32"):
        """An input of a called subgraph."""
        return self._known(self.input(name, shape, dtype), np.ones(shape, dtype))

    def const(self, value, name="constant", **fields):
        array = np.asarray(value, np.float32) if isinstance(value, float | list) else np.asarray(value)
        return Ref(self.constant(name, array, **fields))

    def alias(self, constant, name="alias"):
        """A second tensor on the same buffer."""
        return Ref(self.constant(name, self.tensors[constant].data))

    def state(self, *shape):
        return Ref(self.tensor("state", shape, is_variable=True))

    def op(self, kind, *inputs, name=None, out="float32", shapes=None, **fields):
        """Add an op. `out` is the type of its output, or a list of them."""
        operands = [x if x is None or isinstance(x, Ref) else self.const(x) for x in inputs]
        types = [out] if isinstance(out, str) else out
        if shapes is None:
            values = self._evaluate(kind, operands, types, fields)
        else:
            values = [np.ones(s, "uint8" if t == "resource" else t) for s, t in zip(shapes, types, strict=True)]
        outputs = [
            self._known(self.tensor(name or kind.lower(), value.shape, dtype), value)
            for value, dtype in zip(values, types, strict=True)
        ]
        self.add_op(kind, operands, outputs, **fields)
        return outputs[0] if isinstance(out, str) else outputs

    def shape(self, x):
        return self.tensors[x].shape

    def dense(self, x, units=8, weights=None, bias=True, activation=0, name="dense"):
        depth = self.shape(x)[-1]
        if weights is None:
            weights = self.const(self.normal(units, depth, scale=depth**-0.5), f"{name}/weights")
        if bias is True:
            count = self.shape(weights)[0] if isinstance(weights, Ref) else len(weights)
            bias = self.const(self.normal(count, scale=0.1), f"{name}/bias")
        table = options("FullyConnected", fusedActivationFunction=activation, keepNumDims=True)
        return self.op("FULLY_CONNECTED", x, weights, bias, options=table, name=name, version=5)

    def conv(self, x, channels=8, size=3, stride=1, padding=SAME, dilation=1, groups=1, name="conv", **more):
        depth = self.shape(x)[-1] // groups
        weights = more.get("weights", self.normal(channels, size, size, depth, scale=(depth * size**2) ** -0.5))
        table = options("Conv2D", **_window(stride, padding, dilation, more.get("activation", 0)))
        bias = more.get("bias", self.normal(channels, scale=0.1))
        return self.op("CONV_2D", x, weights, bias, options=table, name=name)

    def depthwise(
        self, x, size=3, stride=1, padding=SAME, dilation=1, multiplier=1, activation=0, name="depthwise", bias=True
    ):
        channels = self.shape(x)[-1] * multiplier
        table = options("DepthwiseConv2D", depthMultiplier=multiplier, **_window(stride, padding, dilation, activation))
        weights, bias = self.normal(1, size, size, channels, scale=1 / size), self.normal(channels, scale=0.1 * bias)
        return self.op("DEPTHWISE_CONV_2D", x, weights, bias, options=table, name=name)

    def transpose_conv(self, x, channels=4, bias=True):
        batch, height, width, depth = self.shape(x)
        operands = [ints(batch, 2 * height, 2 * width, channels), self.normal(channels, 3, 3, depth, scale=0.3), x]
        operands += [self.normal(channels, scale=0.1)] if bias else []
        table = options("TransposeConv", strideW=2, strideH=2)
        return self.op("TRANSPOSE_CONV", *operands, options=table, version=3)

    def pool(self, kind, x, size=2, stride=2, padding=VALID):
        window = {"strideW": stride, "strideH": stride, "filterWidth": size, "filterHeight": size}
        return self.op(kind, x, options=options("Pool2D", padding=padding, **window))

    def binary(self, kind, a, b, activation=0, **fields):
        return self.op(kind, a, b, options=options(kind.capitalize(), fusedActivationFunction=activation), **fields)

    def reduce(self, kind, x, *axes, keep=True):
        return self.op(kind, x, ints(*axes), options=options("Reducer", keepDims=keep))

    def reshape(self, x, *shape):
        return self.op("RESHAPE", x, ints(*shape))

    def concat(self, *parts, name=None):
        return self.op("CONCATENATION", *parts, options=options("Concatenation", axis=-1), name=name)

    def softmax(self, x, name=None):
        return self.op("SOFTMAX", x, options=options("Softmax", beta=1.0), name=name)

    def matmul(self, a, b, transposed=False):
        return self.op("BATCH_MATMUL", a, b, options=options("BatchMatMul", adjY=transposed))

    def end(self, *outputs, signature=None, **named):
        self.end_subgraph({f"y{i}": y for i, y in enumerate(outputs)} | named, signature)

    def model(self, *outputs, signature="serving_default", **named):
        """The file's bytes. Any outputs end the current subgraph."""
        if outputs or named:
            self.end(*outputs, signature=signature, **named)
        return model_bytes(self.graph())

    def _known(self, tensor, value):
        self._values[tensor] = value
        return Ref(tensor)

    def _evaluate(self, kind, operands, types, fields):
        alone = Builder()
        inputs = []
        for operand in operands:
            tensor = None if operand is None else self.tensors[operand]
            if tensor and tensor.is_variable:
                inputs.append(alone.tensor("state", tensor.shape, is_variable=True))
            elif tensor:
                data = tensor.data or InMemory(np.asarray(self._values[operand]))
                inputs.append(alone.constant("operand", data, qparams=tensor.qparams))
            else:
                inputs.append(None)
        outputs = [alone.tensor("result", (), dtype) for dtype in types]
        alone.add_op(kind, inputs, outputs, **fields)
        alone.end_subgraph({f"{i:02}": y for i, y in enumerate(outputs)})
        return list(call(model_bytes(alone.graph()), [{}], xnnpack=False)[0].values())


def _window(stride, padding, dilation, activation):
    steps = {"strideW": stride, "strideH": stride, "dilationWFactor": dilation, "dilationHFactor": dilation}
    return {"padding": padding, "fusedActivationFunction": activation, **steps}


def two_layers(seed=0):
    """A model and its data, for tests that need just any."""
    net = Net(seed)
    hidden = net.dense(net.feed("x", (1, 64)), 64, activation=RELU, name="fc1")
    return net.model(net.dense(hidden, 8, name="fc2")), net.data


def endless_loop():
    """A model whose WHILE never ends, and its data."""
    net = Net()
    table = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    net.end(net.op("WHILE", net.dense(net.feed("x", (1, 16)), 16), options=table, shapes=[(1, 16)]), signature="main")
    net.argument("state", (1, 16))
    net.end(net.op("LESS", np.float32(0), np.float32(1), out="bool"))
    net.end(net.op("TANH", net.argument("before", (1, 16))))
    return net.model(), net.data
