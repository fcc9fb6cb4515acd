"""`int16_share` and `int8_share`: the most sensitive ops get wider types."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import PlanError, RecipeError
from ai_quant.litert.model.reader import read_model
from ai_quant.search.goals import LeastNoise
from ai_quant.search.problem import NOISE, ConversionCost, Problem
from ai_quant.search.promotion.activations import int16_shares
from tests.pipeline.equalization.test_recovery import norm, recovered_float
from tests.pipeline.restructure.test_transformers import encoder
from tests.support import litert, rules
from tests.support.fast import built
from tests.support.nets import Net

STATIC = "static_wi8_ai8"


def residual_blocks(form="pytorch"):
    """Two rows of the residual stream are a hundred times the others, as in a vision transformer."""
    net = Net(samples=32)
    hidden = net.feed("x", (1, 16, 64))
    for _ in range(6):
        hidden = net.dense(hidden, weights=np.linalg.qr(net.normal(64, 64))[0])
    huge = np.zeros((1, 16, 64), np.float32)
    huge[0, :2] = 100 * net.normal(2, 64)
    hidden = norm(net, net.binary("ADD", hidden, huge), form)
    for _ in range(60):  # enough that the norm and the ADD fit into a quarter
        hidden = net.dense(hidden, weights=np.linalg.qr(net.normal(64, 64))[0])
    return net.model(hidden), net.data


@pytest.mark.parametrize("form", ["pytorch", "layer", "keras", "rms"])
def test_a_norm_in_int16_keeps_its_function_and_its_small_rows(form):
    net = Net(samples=32)
    values = net.normal(32, 1, 16, 64) * np.geomspace(1, 60, 16, dtype=np.float32)[:, None] + 0.3
    model = net.model(norm(net, net.feed("x", values=values), form))
    plain, result = (ai_quant.quantize(model, "static_wi8_ai16", net.data, recovery=s) for s in ("none", "restructure"))
    assert litert.worst_snr(model, result, net.data) > max(litert.worst_snr(model, plain, net.data) + 6, 38)
    assert not litert.float_ops(result) and not any("fragile" in warning for warning in result.warnings)


def test_int16_goes_where_int8_fails_and_stays_within_its_share():
    model, data = residual_blocks()
    assert litert.worst_snr(model, recovered_float(model, data, "restructure"), data) > 80
    plain = ai_quant.quantize(model, "static_wi8_ai8_best", data, effort="quick", allow_inaccurate=True)
    result = ai_quant.quantize(model, "static_mixed_best", data, effort="quick")
    assert litert.worst_snr(model, result, data) > max(litert.worst_snr(model, plain, data) + 10, 20)
    assert 0 < int16_shares(read_model(result.path)).max() <= 0.25 and not litert.float_ops(result)
    assert "int16_share" not in result.recipe and "are int16" in result.details()
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


@pytest.mark.parametrize(("io", "types"), [(None, {"int8", "int16"}), ("int8", {"int8"})])
def test_an_output_of_tiny_scores_becomes_int16_unless_its_type_is_given(io, types):
    net = Net(samples=32)
    hidden = net.feed("x", (1, 256))
    for _ in range(12):  # enough that the last tensors fit into a quarter
        hidden = net.dense(hidden, weights=np.linalg.qr(net.normal(256, 256))[0])
    model = net.model(
        net.op("LOGISTIC", net.dense(hidden, weights=net.normal(4, 256, scale=0.02), bias=np.float32([-7] * 4)))
    )
    result = ai_quant.quantize(model, STATIC, net.data, int16_share=0.25, io=io)
    assert set(litert.port_types(result)) == types
    assert (litert.worst_snr(model, result, net.data) > 20) == (io is None)


def test_the_layer_with_the_hardest_weights_keeps_8_bits():
    net = Net(samples=32)
    hidden = net.feed("x", (1, 64))
    for index in range(8):
        weights = np.linalg.qr(net.normal(64, 64))[0]
        if index == 5:
            weights[:, 0] = 3  # one column sets every row's scale
        hidden = net.dense(hidden, weights=weights)
    model = net.model(hidden)
    result = ai_quant.quantize(model, "static_wi4_ai8_best", net.data, recovery="none")
    assert [op.inputs[1].dtype for op in litert.ops(result, "FULLY_CONNECTED")] == ["int4"] * 5 + ["int8"] + [
        "int4"
    ] * 2
    assert not litert.float_ops(result)


def test_a_target_without_int16_gets_none():
    model, data = residual_blocks()
    target = {"version": 1, "name": "mine", "types": ["int8"]}
    assert not int16_shares(built(model, STATIC, data, int16_share=0.5, target=target).graph).any()


def test_a_share_needs_samples_and_a_valid_number():
    model, data = residual_blocks()
    with pytest.raises(PlanError, match="samples"):
        ai_quant.quantize(model, [rules.static()], stats=ai_quant.calibrate(model, data), int16_share=0.2)
    with pytest.raises(RecipeError, match="from 0 to 1"):
        ai_quant.quantize(model, STATIC, data, int16_share=25)


@pytest.mark.parametrize("earlier", [[], [rules.static()]])
def test_a_promotion_of_the_only_op_of_its_kind_beats_every_rule_of_the_recipe(earlier):
    net = Net(samples=16)
    hidden = net.conv(net.conv(net.feed("x", (1, 4, 4, 8)), 32), 32)
    weights = net.normal(4, 32)
    weights[:, 0] = 30
    model = net.model(
        net.dense(net.binary("MUL", net.reduce("MEAN", hidden, 1, 2), np.float32(np.arange(32) > 0)), weights=weights)
    )
    result = ai_quant.quantize(model, [*earlier, rules.static(bits=4) | {"regex": "."}], net.data, int8_share=0.05)
    assert [op.inputs[1].dtype for op in litert.ops(result, "CONV_2D", "FULLY_CONNECTED")] == ["int4", "int4", "int8"]


def test_many_small_tensors_count_against_the_share_too():
    net = Net(samples=16)
    hidden = net.reduce("MEAN", net.conv(net.feed("x", (1, 32, 32, 8))), 1, 2)
    for _ in range(24):
        hidden = net.dense(hidden, weights=np.linalg.qr(net.normal(8, 8))[0])
    result = ai_quant.quantize(net.model(hidden), STATIC, net.data, int16_share=0.25)
    types = [op.outputs[0].dtype for op in litert.ops(result)]
    assert 0 < types.count("int16") <= (len(types) + 1) / 4


def test_a_swish_becomes_int16_with_its_layer():
    net = Net(samples=16)
    model = net.model(net.conv(net.op("HARD_SWISH", net.conv(net.feed("x", (1, 8, 8, 8), -4, 4)))))
    result = ai_quant.quantize(model, "static_wi8_ai16", net.data, recovery="restructure")
    assert "HARD_SWISH" not in litert.kinds(result) and not litert.float_ops(result)
    assert litert.worst_snr(model, result, net.data) > 38


def test_on_xnnpack_alone_the_share_is_float():
    model, data = encoder(huge_token=100)
    plain, result = (
        ai_quant.quantize(
            model, STATIC, data, recovery="restructure", target="xnnpack", int16_share=share, allow_inaccurate=True
        )
        for share in (0, 0.5)
    )
    assert litert.worst_snr(model, result, data) > litert.worst_snr(model, plain, data) + 6
    assert not result.report.check.outside_xnnpack and "promoted to float" in result.details()


def test_a_large_group_that_cannot_fit_does_not_keep_the_small_ones_narrow():
    """The first two groups share the noisiest tensor, and the last two another."""
    costs = np.zeros((4, 2, 3))
    costs[:, 1, 0] = 0.2, 0.2, 0.1, 0.1
    conversions = [
        ConversionCost(groups, np.array([0, 0, noise]), np.zeros(3)) for groups, noise in (((0, 1), 9), ((2, 3), 1))
    ]
    problem = Problem(("values", "tensors", NOISE), costs, np.ones((4, 2), bool), np.array([True, False]), conversions)
    assert LeastNoise({"values": 0.25, "tensors": 0.25}).solve(problem, ()) == (0, 0, 1, 1)
