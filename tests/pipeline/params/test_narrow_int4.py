"""Dynamic int4 layers compute the same with and without XNNPACK, on every runtime that is accepted."""

import numpy as np
import pytest

import ai_quant
from tests.support import litert, rules
from tests.support.language import Decoder
from tests.support.nets import Net

CLIPPING = ["OCTAV", "MSE", "GPTQ", "OSCAR", "HADAMARD_ROTATION", "DECOMPOSED_HADAMARD_ROTATION", "layerwise_feedback"]


def layer(weights=None):
    net = Net(samples=32)
    return net.model(net.dense(net.feed("x", (4, 64)), 64, weights, bias=None)), net.data


def holds_lowest(result):
    (packed,) = (t.data for op in litert.ops(result) for t in op.inputs if t and t.dtype == "int4")
    return bool(((packed & 15) == 8).any() or (packed >> 4 == 8).any())


@pytest.mark.parametrize("granularity", ["CHANNELWISE", "TENSORWISE"])
@pytest.mark.parametrize("algorithm", CLIPPING)
def test_no_algorithm_gives_a_dynamic_layer_the_lowest_value(algorithm, granularity):
    model, data = layer()
    result = ai_quant.quantize(model, [rules.dynamic(4, granularity) | {"algorithm_key": algorithm}], data)
    assert not holds_lowest(result)
    assert litert.worst_snr(model, result, data) > 17


@pytest.mark.parametrize("rule", [rules.dynamic(4, "BLOCKWISE_32"), rules.weight_only(4), rules.static(8, 4)])
def test_other_kernels_keep_all_sixteen_values(rule):
    model, data = layer()
    result = ai_quant.quantize(model, [rule | {"algorithm_key": "MSE"}], data)
    assert holds_lowest(result)
    assert litert.worst_snr(model, result, data) > 17


@pytest.mark.parametrize("lowest", [-8, -7])
def test_trained_values_are_kept_with_a_warning(lowest):
    trained = np.random.default_rng(0).integers(lowest, 8, (64, 64)).astype(np.float32) / 32
    model, data = layer(trained)
    result = ai_quant.quantize(model, [rules.dynamic(4) | {"algorithm_key": "dequantized_weight_recovery"}])
    assert litert.worst_snr(model, result, data, modes=(True,)) > 35
    assert any("hold -8" in warning for warning in result.warnings) == (lowest == -8)


def test_a_tied_table_stays_one_buffer():
    result = ai_quant.quantize(Decoder(layers=0).whole(), [rules.dynamic(4) | {"algorithm_key": "MSE"}])
    assert len({op.inputs[1].buffer for op in litert.ops(result, "EMBEDDING_LOOKUP", "FULLY_CONNECTED")}) == 1
