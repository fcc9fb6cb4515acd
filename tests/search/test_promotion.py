"""`int16_share` and `int8_share`: the most sensitive ops get wider types."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import PlanError, RecipeError
from ai_quant.model.reader import read_model
from ai_quant.search.promotion import int16_share
from tests.equalization.test_recovery import norm, recovered_float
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
    for _ in range(22):  # enough that the norm and the ADD fit into a quarter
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
    plain = ai_quant.quantize(model, "static_wi8_ai8_best", data, effort="quick")
    result = ai_quant.quantize(model, "static_mixed_best", data, effort="quick")
    assert litert.worst_snr(model, result, data) > max(litert.worst_snr(model, plain, data) + 10, 20)
    assert 0 < int16_share(read_model(result.path)) <= 0.25 and not litert.float_ops(result)
    assert "int16_share" not in result.recipe and "values are int16" in str(result.report)
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


@pytest.mark.parametrize(("io", "types"), [(None, {"int8", "int16"}), ("int8", {"int8"})])
def test_an_output_of_tiny_scores_becomes_int16_unless_its_type_is_given(io, types):
    net = Net(samples=32)
    hidden = net.dense(net.feed("x", (1, 256)), 256)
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
    assert int16_share(built(model, STATIC, data, int16_share=0.5, target=target).graph) == 0


def test_a_share_needs_samples_and_a_valid_number():
    model, data = residual_blocks()
    with pytest.raises(PlanError, match="samples"):
        ai_quant.quantize(model, [rules.static()], stats=ai_quant.calibrate(model, data), int16_share=0.2)
    with pytest.raises(RecipeError, match="from 0 to 1"):
        ai_quant.quantize(model, STATIC, data, int16_share=25)
