"""A model that one set of LiteRT's kernels computes wrongly is not passed in silence."""

import numpy as np
import pytest

import ai_quant
from ai_quant.base.children import can_fork
from ai_quant.litert.runtime.model_process import ModelHost
from tests.support import litert, rules
from tests.support.nets import Net, two_layers


def on_modes(result):
    return [warning for warning in result.warnings if "dB with XNNPACK" in warning]


@pytest.mark.skipif(not can_fork(), reason="only a fork sees the patch")
@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize("wrong_mode", [True, False])
def test_a_wrong_kernel_in_either_mode_is_told(monkeypatch, wrong_mode, has_data):
    model, data = two_layers()
    run = ModelHost.run

    def faulty(host, key, feed):
        is_wrong = host._request.xnnpack == wrong_mode and host._request.model_bytes < len(model)
        return {name: value * np.float32(0.5 if is_wrong else 1) for name, value in run(host, key, feed).items()}

    monkeypatch.setattr(ModelHost, "run", faulty)
    (warning,) = on_modes(
        ai_quant.quantize(model, "dynamic_wi8_afp32", data if has_data else None, allow_inaccurate=True)
    )
    assert ("6.0 dB with XNNPACK" if wrong_mode else "6.0 dB without") in warning


@pytest.mark.parametrize("has_data", [True, False])
def test_the_int4_value_that_older_runtimes_misread(has_data):
    net = Net()
    trained = np.random.default_rng(0).integers(-8, 8, (64, 64)).astype(np.float32) / 32
    model = net.model(net.dense(net.feed("x", (4, 64)), 64, trained, bias=None))
    recipe = [rules.dynamic(4) | {"algorithm_key": "dequantized_weight_recovery"}]
    result = ai_quant.quantize(model, recipe, net.data if has_data else None)
    is_wrong_here = litert.worst_snr(model, result, net.data, modes=(False,)) < 20
    assert bool(on_modes(result)) == is_wrong_here


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "dynamic_wi4_afp32", "static_wi8_ai8"])
def test_rounding_alone_is_no_disagreement(recipe):
    for seed in range(6):
        net = Net(seed)
        model = net.model(net.dense(net.dense(net.feed("x", (1, 64)), 64), 1))
        assert not on_modes(ai_quant.quantize(model, recipe, net.data))
