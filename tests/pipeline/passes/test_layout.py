"""The pads and transposes that converters from PyTorch leave."""

import numpy as np
import pytest

import ai_quant
from tests.support import litert
from tests.support.nets import RELU, VALID, Net, ints

STATIC = "static_wi8_ai8"


def padded(net, x, before, after, fill=None):
    padding = ints(0, 0, before, after, before, after, 0, 0).reshape(4, 2)
    return net.op("PAD", x, padding) if fill is None else net.op("PADV2", x, padding, np.float32([fill]))


def kinds_after(net, *outputs):
    model = net.model(*outputs)
    result = ai_quant.quantize(model, STATIC, net.data)
    assert litert.worst_snr(model, result, net.data) > 30
    return litert.kinds(result)


@pytest.mark.parametrize(
    ("before", "after", "stride", "is_folded"), [(1, 1, 1, True), (0, 1, 2, True), (1, 1, 2, False)]
)
def test_a_pad_that_equals_same_is_folded(before, after, stride, is_folded):
    net = Net()
    x = padded(net, net.feed("x", (1, 8, 8, 4)), before, after)
    assert ("PAD" not in kinds_after(net, net.conv(x, 4, 3, stride=stride, padding=VALID))) == is_folded


@pytest.mark.parametrize(("activation", "after", "expected"), [(RELU, 2, "PAD"), (0, 2, "PADV2"), (0, 1, None)])
def test_padding_for_a_max_pool(activation, after, expected):
    net = Net()
    x = padded(net, net.conv(net.feed("x", (1, 8, 8, 4)), activation=activation), 1, after, -np.inf)
    kinds = kinds_after(net, net.pool("MAX_POOL_2D", x, 3, 1, padding=VALID))
    assert [kind for kind in kinds if "PAD" in kind] == ([expected] if expected else [])


@pytest.mark.parametrize(("order", "transposes"), [((0, 2, 1), 0), ((2, 0, 1), 0), ((1, 0, 2), 2)])
def test_transposes_that_undo_each_other_go(order, transposes):
    net = Net()
    first = net.op("TRANSPOSE", net.conv(net.feed("x", (1, 4, 4, 3)), 8), ints(0, 3, 1, 2))
    second = net.op("TRANSPOSE", net.reshape(first, 1, 8, 16), ints(*order))
    assert kinds_after(net, net.op("TANH", second)).count("TRANSPOSE") == transposes


@pytest.mark.parametrize("recipe", [STATIC, "dynamic_wi8_afp32"])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_a_channels_last_input(recipe, is_transposed):
    net = Net()
    x = net.feed("x", (1, 3, 6, 8))
    model = net.model(net.conv(net.op("TRANSPOSE", x, ints(0, 2, 3, 1))) if is_transposed else net.dense(x))
    plain, result = (ai_quant.quantize(model, recipe, net.data, channels_last=own) for own in (False, True))
    assert result.report.ports[0].shape == (1, 6, 8, 3)
    assert litert.kinds(result).count("TRANSPOSE") == (not is_transposed)
    expected, actual = litert.run(plain, net.data), litert.run(result, {"x": net.data["x"].transpose(0, 1, 3, 4, 2)})
    assert all(np.array_equal(expected[name], actual[name]) for name in expected)
    assert result.report.snr_db == plain.report.snr_db > 30
    assert ai_quant.compare(model, result, net.data, layers=True).snr_db > 30


@pytest.mark.parametrize(("fill", "from_input", "sums"), [(0, False, 0), (0.5, False, 1), (0, True, 1)])
def test_a_mask_goes_only_if_it_is_always_zero(fill, from_input, sums):
    net = Net()
    x = net.feed("x", (1, 64, 64))
    seed = net.feed("mask", values=np.zeros((16, 1), np.float32)) if from_input else np.float32([fill])
    mask = net.op("BROADCAST_TO", seed, ints(1, 1, 64, 64), version=2)
    kinds = kinds_after(net, net.dense(net.binary("ADD", net.op("TANH", x), mask)))
    assert kinds.count("ADD") == kinds.count("BROADCAST_TO") == sums
