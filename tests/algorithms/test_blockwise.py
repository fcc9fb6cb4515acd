"""Blockwise and narrow weights, and every recipe of the peer, judged by LiteRT with and without XNNPACK."""

import ml_dtypes
import numpy as np
import pytest

import ai_quant
from ai_quant.recipes.library import builtin_names
from tests.support import containers, litert, outside, rules
from tests.support.language import Decoder
from tests.support.nets import Net

# In dB. Min-max at 2 bits rounds most of a long row to zero, so little more than running can be asked of it.
FLOORS = {"int2": -1, "int4": 11, "int8": 28, "float16": 60}
SCALE_CHOOSERS = (rules.MIN_MAX, "OCTAV", "MSE", "GPTQ", "OSCAR", "HADAMARD_ROTATION", "layerwise_feedback")


def dense(width, units=8, weights=None):
    net = Net()
    weights = None if weights is None else net.const(weights)
    return net.model(net.dense(net.feed("x", (4, width)), units, weights, bias=None)), net.data


def lookup(width):
    net = Net()
    ids = net.feed("ids", values=np.arange(16, dtype=np.int32).reshape(2, 8))
    return net.model(net.op("EMBEDDING_LOOKUP", ids, net.normal(16, width))), net.data


def weights_of(result):
    """The weights of the one layer, with the scales of its blocks or None."""
    (op,) = litert.ops(result, "FULLY_CONNECTED", "EMBEDDING_LOOKUP")
    weights, root = op.inputs[1], litert.tables(result)
    if weights.details is None:
        return weights, None
    table = root.subgraphs[0].tensors[weights.details.scales]
    return weights, root.buffers[table.buffer].data.view(np.float16).reshape(table.shape)


@pytest.mark.parametrize("block", [32, 64, 128, 256])
@pytest.mark.parametrize(("make", "bits", "floor"), [(dense, 4, 16), (lookup, 4, 17), (lookup, 2, 0.5)])
def test_each_block_size_runs(make, bits, floor, block):
    model, data = make(512)
    result = ai_quant.quantize(model, f"dynamic_wi{bits}b{block}_afp32")
    weights, scales = weights_of(result)
    assert (weights.dtype, weights.details.blockSize, scales.shape[1]) == (f"int{bits}", block, 512 // block)
    assert litert.worst_snr(model, result, data) > floor
    assert not result.warnings
    assert "FULLY_CONNECTED" not in result.report.check.outside_xnnpack


@pytest.mark.parametrize("algorithm", SCALE_CHOOSERS)
def test_xnnpack_takes_the_scales_of_blocks_exactly(algorithm):
    sizes = np.r_[0, 10.0 ** np.arange(-12, 3)][:, None]
    model, data = dense(64, weights=(np.random.default_rng(0).normal(size=(16, 64)) * sizes).astype(np.float32))
    result = ai_quant.quantize(model, [rules.dynamic(4, "BLOCKWISE_32") | {"algorithm_key": algorithm}], data)
    scales = weights_of(result)[1].astype(np.float32)
    assert scales.min() > 0 and np.array_equal(scales, scales.astype(ml_dtypes.bfloat16).astype(np.float32))
    assert "FULLY_CONNECTED" not in result.report.check.outside_xnnpack
    expected = litert.run(model, data)["y0"]
    for xnnpack in (True, False):
        actual = litert.run(result, data, xnnpack)["y0"]
        assert min(litert.snr_db(expected[..., row], actual[..., row]) for row in range(8, 16)) > 8


@pytest.mark.parametrize("algorithm", [rules.MIN_MAX, "layerwise_feedback"])
@pytest.mark.parametrize(
    ("case", "bits", "dtype", "is_blockwise", "message"),
    [
        (lambda: dense(96), 4, "int4", False, "blocks of 64 do not divide its rows, so its scales are per channel"),
        (lambda: dense(64), 8, "int8", False, "no 8-bit blockwise kernel, so its scales are per channel"),
        (lambda: dense(64), 2, "int4", True, "no 2-bit blockwise kernel, so it takes 4 bits"),
        (lambda: dense(64, units=1), 4, "int4", False, "blockwise weights need"),
        (lambda: lookup(33), 4, "int8", False, "its rows do not fill whole bytes at 4 bits, so it takes 8"),
    ],
)
def test_what_no_kernel_takes_falls_back_and_says_so(case, bits, dtype, is_blockwise, message, algorithm):
    model, data = case()
    result = ai_quant.quantize(model, [rules.dynamic(bits, "BLOCKWISE_64") | {"algorithm_key": algorithm}], data)
    weights, scales = weights_of(result)
    assert (weights.dtype, scales is not None) == (dtype, is_blockwise)
    assert message in " ".join(result.warnings)
    assert litert.worst_snr(model, result, data) > 15


@pytest.mark.parametrize("granularity", ["CHANNELWISE", "BLOCKWISE_32", "BLOCKWISE_128"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_tied_table_stays_one_buffer_through_every_fallback(bits, granularity):
    result = ai_quant.quantize(Decoder(layers=0).whole(), [rules.dynamic(bits, granularity)])
    assert len({op.inputs[1].buffer for op in litert.ops(result, "EMBEDDING_LOOKUP", "FULLY_CONNECTED")}) == 1


@pytest.fixture(scope="module")
def mixed():
    net = Net()
    image = net.reshape(net.conv(net.feed("x", (1, 4, 4, 4)), 16), 1, 256)
    words = net.op(
        "EMBEDDING_LOOKUP", net.feed("ids", values=np.arange(16, dtype=np.int32)[:, None]), net.normal(16, 256)
    )
    return net.model(net.dense(net.binary("ADD", image, words), 32)), net.data


@pytest.mark.parametrize(
    "recipe", [*(name for name in builtin_names() if not name.startswith("gemma")), *outside.each("recipes/*.json")]
)
def test_every_recipe_gives_a_model_that_runs(recipe, mixed):
    model, data = mixed
    result = ai_quant.quantize(model, recipe, data, allow_inaccurate=True)
    narrowest = min(
        {tensor.dtype for op in litert.ops(result) for tensor in op.inputs if tensor} & FLOORS.keys(), key=FLOORS.get
    )
    assert litert.worst_snr(model, result, data) > FLOORS[narrowest]


@pytest.mark.parametrize("recipe", ["llm_wi4", *(name for name in builtin_names() if name.startswith("gemma"))])
def test_the_recipes_for_containers_give_sections_that_run(recipe):
    sections = {"tf_lite_embedder": lookup(128), "tf_lite_prefill_decode": dense(128, 32)}
    whole = containers.container(*((containers.MODEL, kind, model) for kind, (model, _) in sections.items()))
    results = containers.contents(ai_quant.quantize(whole, recipe).quantized_model)
    for (model, data), result in zip(sections.values(), results, strict=True):
        assert "int4" in {op.inputs[1].dtype for op in litert.ops(result, "FULLY_CONNECTED", "EMBEDDING_LOOKUP")}
        assert litert.worst_snr(model, result, data) > 16
