"""Weights of 4.5, 5 and 6 bits, and the widening of scales that keeps clipping from ruining a row."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ai_quant
from ai_quant.algorithms import gptq, lattice, layerwise
from ai_quant.algorithms.base import Hessian, WeightFormat, WeightRequest
from ai_quant.algorithms.gptq_solver import GptqSolver
from ai_quant.errors import RecipeError
from ai_quant.litert.model.constants import InMemory
from ai_quant.numerics import kernels
from tests.numerics.test_kernels import assert_same_bits, each_variant
from tests.support import chat, litert
from tests.support.containers import contents
from tests.support.nets import Net


def recipe(bits=None, granularity="CHANNELWISE", regex=".*"):
    weights = {"num_bits": 4, "granularity": granularity, "algorithm_params": {"bits": bits} if bits else {}}
    config = {"weight_tensor_config": weights, "compute_precision": "INTEGER"}
    return [{"regex": regex, "operation": "*", "algorithm_key": "layerwise_feedback", "op_config": config}]


def int4(length=0):
    return WeightFormat("int4", 0, narrow_int4=True, lattice=length)


def weights_of(encoding):
    return encoding.transform.undo(encoding.data.values() * encoding.qparams.scale[:, None])


@each_variant
@given(
    st.sampled_from([2, 4, 8]), st.integers(1, 4), st.integers(1, 150), st.sampled_from([-8, -7]), st.integers(0, 99)
)
def test_the_kernels_agree(variant, length, count, rows, low, seed):
    def rounded():
        random, width = np.random.default_rng(seed), length * count
        terms = random.random((width, width + 2), np.float32) / 3
        wanted, weights = 4 * random.standard_normal((2, width, rows), np.float32)
        return kernels.feed_back_on_lattice(terms, wanted, weights, length, low, 7).astype(np.int8), weights

    assert_same_bits(variant, rounded)


@pytest.mark.parametrize(("length", "least_db"), [(8, 22.5), (4, 25), (2, 30)])
def test_normal_weights_gain_more_than_six_decibels_a_bit_and_the_estimate_is_true(length, least_db):
    weights = np.random.default_rng(0).standard_normal((70, 512), np.float32)
    request = WeightRequest(InMemory(weights), int4(length))
    (encoding,) = layerwise.encode_together([request], Hessian.of(np.eye(512, dtype=np.float32)))
    levels = encoding.data.values()
    assert levels.shape == (70, 512 + 512 // length) and np.abs(levels).max() == 7
    measured = litert.snr_db(weights, weights_of(encoding))
    estimated = litert.snr_db(weights, weights + lattice.rounding_errors(weights, int4(length)))
    assert measured > least_db and measured == pytest.approx(estimated, abs=0.3)


def test_the_losses_that_the_solver_adds_up_are_those_of_the_hessian():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(600, 300)) + random.normal(size=(600, 1))
    hessian, weights = inputs.T @ inputs, 3 * random.standard_normal((1, 5, 300), np.float32)
    losses = np.zeros((1, 5), np.float32)
    errors = (weights - GptqSolver.of(hessian[None], 0).round(weights, np.ones((1, 5, 1)), -7, 7, losses))[0]
    assert np.allclose(losses[0], (errors @ hessian * errors).sum(1) / np.diag(hessian).mean(), 1e-3)


@pytest.mark.parametrize("length", [0, 8, 4])
def test_a_row_that_meets_a_massive_input_is_not_clipped(monkeypatch, length):
    random = np.random.default_rng(0)
    inputs = random.standard_normal((2000, 256), np.float32)
    inputs[:10, 7] = 5000
    weights = random.standard_normal((256, 256), np.float32)
    weights[0, 7] = 40

    def error():
        request = WeightRequest(InMemory(weights), int4(length))
        (encoding,) = layerwise.encode_together([request], Hessian.of(inputs.T @ inputs / 2000))
        return np.linalg.norm(inputs @ (weights_of(encoding) - weights)[0])

    widened = error()
    monkeypatch.setattr(gptq, "_WIDENINGS", 0)
    assert widened <= error() and widened < 0.01 * np.linalg.norm(inputs @ weights[0])


@pytest.mark.parametrize("shape", [(6, 128), (2, 3, 128), (2, 3, 2, 64)])
@pytest.mark.parametrize("memory", [None, "1MB"])
def test_each_bit_shows_in_litert_with_and_without_xnnpack(monkeypatch, shape, memory):
    monkeypatch.setattr(gptq, "_PART_MULTIPLE", 64)
    monkeypatch.setattr(gptq, "_BYTES_PER_ENTRY", 200)
    net = Net(samples=64)
    x, weights = net.feed("x", shape), net.normal(40, 128)
    model = net.model(net.op("FULLY_CONNECTED", x, weights, None, shapes=[(6, 40)]))
    snrs = []
    for bits in (None, 4.5, 5, 6):
        result = ai_quant.quantize(model, recipe(bits), net.data, memory=memory, allow_inaccurate=True)
        snrs.append(litert.worst_snr(model, result.quantized_model, net.data))
    assert np.all(np.diff(snrs) > [1.5, 1.5, 3])


@pytest.mark.usefixtures("little_text")
def test_layers_of_one_input_and_a_tied_table_may_each_have_their_own_bits():
    rules = recipe(6) + recipe(5, regex="[02468];?$") + recipe(granularity="BLOCKWISE_32", regex="[13];?$")
    mixed, six, plain = (ai_quant.quantize(chat.bundle(), own).quantized_model for own in (rules, recipe(6), "llm_wi4"))
    layers = litert.ops(contents(six)[2], "FULLY_CONNECTED", "EMBEDDING_LOOKUP")
    assert len({op.inputs[1].buffer for op in layers if op.inputs[1].dtype == "int4"}) == 7 * chat.LAYERS + 1
    divergences = [chat.divergence(chat.bundle(), own) for own in (six, mixed, plain)]
    assert divergences[0] < 0.4 * divergences[2] and divergences[0] < divergences[1] < 1.2 * divergences[2]


def test_an_input_with_several_open_axes_is_widened_at_any_shape():
    net = Net(samples=64)
    x = net.feed("x", (2, 3, 64), shape_signature=(-1, -1, 64))
    model = net.model(net.dense(x, 40))
    result = ai_quant.quantize(model, recipe(6), net.data).quantized_model
    for shape in [(2, 3, 64), (5, 1, 64)]:
        assert litert.worst_snr(model, result, {"x": net.normal(4, *shape)}) > 27


def test_other_bits_are_refused():
    net = Net()
    with pytest.raises(RecipeError, match=r"bits must be one of 4\.5, 5, 6"):
        ai_quant.quantize(
            net.model(net.dense(net.feed("x", (1, 64)), 64)), [recipe(7)[0] | {"operation": "FULLY_CONNECTED"}]
        )


@pytest.mark.parametrize("rules", ["llm_wi4", recipe(6)])
@pytest.mark.usefixtures("little_text")
def test_a_table_is_shrunk_only_as_far_as_that_gains(monkeypatch, rules):
    def divergence(*powers):
        monkeypatch.setattr(layerwise, "_SHRINKING_POWERS", powers)
        return chat.divergence(chat.bundle(), ai_quant.quantize(chat.bundle(), rules).quantized_model)

    assert divergence(*layerwise._SHRINKING_POWERS) < min(0.3 * divergence(1), 1.2 * divergence(0))
