"""The bias of a head over tokens goes by most rows, and not by the few that are far off."""

import numpy as np

import ai_quant
from tests.support import litert, rules
from tests.support.nets import Net


def test_a_few_huge_rows_do_not_move_the_others():
    net = Net(samples=8)
    values = np.random.default_rng(1).normal(size=(8, 32, 16)).astype(np.float32)
    values[:, 0] += 300
    model = net.model(net.dense(net.feed("x", values=values), 4))
    plain, fitted = (
        ai_quant.quantize(model, [rules.weight_only(bits=4)], net.data, recovery=own, allow_inaccurate=True)
        for own in ("none", "bias")
    )
    usual = {"x": values[:, 1:].take(range(32), 1, mode="wrap")}
    assert fitted.quantized_model != plain.quantized_model
    assert litert.worst_snr(model, fitted, usual) > litert.worst_snr(model, plain, usual) - 0.5
