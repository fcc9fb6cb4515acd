"""A constant that many ops read is stored once, whichever pass or kernel it goes through."""

import numpy as np
import pytest

import ai_quant
from tests.support import litert
from tests.support.fast import quantized
from tests.support.nets import Net, ints, options

STATIC, DYNAMIC = "static_wi8_ai8", "dynamic_wi8_afp32"
SIDE, USES = 64, 4


def copies(model):
    """How many large buffers the model holds."""
    return sum(buffer.data is not None and len(buffer.data) >= SIDE**2 for buffer in litert.tables(model).buffers)


def gather(net, table, name="ids"):
    ids = net.feed(name, values=net.random.integers(0, SIDE, (net.sample_count, 1, 8)).astype(np.int32))
    return net.op("GATHER", table, ids, options=options("Gather"))


def faked(net, weights):
    return net.op("FAKE_QUANT", weights, options=options("FakeQuant", min=-2.0, max=2.0, numBits=8))


def masked(net, x, number):
    return net.softmax(net.binary("ADD", net.binary("MUL", x, 1.0 + number / 4), net.alias(net.mask)))


USE = {
    "divisor": lambda net, x, shared, _: net.binary("DIV", x, shared),
    "addend": lambda net, x, shared, _: net.binary("ADD", x, shared),
    "reshaped divisor": lambda net, x, shared, _: net.binary("DIV", x, net.reshape(shared, 1, SIDE, SIDE)),
    "transposed weights": lambda net, x, shared, _: net.dense(x, weights=net.op("TRANSPOSE", shared, ints(1, 0))),
    "root as a divisor": lambda net, x, shared, _: net.binary("DIV", x, net.op("SQRT", shared)),
    "scaled anew each time": lambda net, x, shared, n: net.binary("ADD", x, net.binary("MUL", shared, 1.0 + n / 4)),
    "trained range": lambda net, x, shared, _: net.dense(x, weights=faked(net, shared)),
    "floor": lambda net, x, shared, _: net.op("MAXIMUM", net.binary("MUL", x, 3.0), shared),
    "joined": lambda net, x, shared, _: net.concat(net.binary("MUL", x, 2.0), shared),
    "table": lambda net, x, shared, n: gather(net, shared, f"ids{n}"),
    "weights of two kinds of layer": lambda net, x, shared, n: (
        net.matmul(x, shared, transposed=True) if n % 2 else net.dense(x, weights=shared)
    ),
    "mask": lambda net, x, _, n: masked(net, x, n),
}


@pytest.mark.parametrize("recipe", [STATIC, "static_wi8_ai16", DYNAMIC])
@pytest.mark.parametrize("is_one_tensor", [True, False])
@pytest.mark.parametrize("use", USE)
def test_a_shared_constant_is_stored_once(use, is_one_tensor, recipe):
    net = Net(samples=4)
    shared = net.const(net.random.uniform(0.5, 1.5, (SIDE, SIDE)).astype(np.float32))
    net.mask = net.const(np.float32(-1e9) * (net.random.random((SIDE, SIDE)) > 0.1).astype(np.float32))
    x = net.feed("x", (SIDE, 16))
    uses = [
        USE[use](net, net.dense(x, SIDE), shared if is_one_tensor else net.alias(shared), number)
        for number in range(USES)
    ]
    model = net.model(*uses)
    result = quantized(model, recipe, net.data)
    assert copies(result) == 1
    assert litert.worst_snr(model, result, net.data) > 28


def test_uses_whose_ranges_are_unlike_keep_their_own_scales():
    net = Net(samples=4)
    shared = net.const(net.normal(SIDE, SIDE))
    x = net.feed("x", (SIDE, SIDE))
    model = net.model(*(net.op("MAXIMUM", net.binary("MUL", x, gain), shared) for gain in (1.0, 100.0)))
    result = quantized(model, STATIC, net.data)
    assert copies(result) == 2 and litert.worst_snr(model, result, net.data) > 35


@pytest.mark.parametrize("recipe", [STATIC, DYNAMIC, "weight_only_wi8_afp32", "auto"])
@pytest.mark.parametrize("width", [32, SIDE])
def test_a_table_that_is_also_the_weights_of_the_head_is_stored_once(recipe, width):
    net = Net()
    table = net.const(net.normal(4 * SIDE, width))
    model = net.model(net.dense(net.op("TANH", gather(net, table)), weights=table, bias=None))
    result = ai_quant.quantize(model, recipe, net.data, effort="quick")
    assert copies(result) == 1 and litert.worst_snr(model, result, net.data) > 30


def test_a_head_whose_rows_are_unlike_keeps_a_scale_for_each():
    net = Net()
    table = net.const(net.normal(SIDE, SIDE) * np.float32([30] + [1] * (SIDE - 1))[:, None])
    model = net.model(net.dense(gather(net, table), weights=table, bias=None))
    assert "per channel" in str(ai_quant.explain(model, STATIC, net.data))
