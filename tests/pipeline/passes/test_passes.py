"""Clean-up of the float graph, models that come compressed or partly quantized, and masks."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import ModelError, NothingToQuantizeError
from ai_quant.litert.model.constants import Stored
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.schema import schema
from ai_quant.litert.model.validation import check_graph
from ai_quant.litert.model.writer import model_bytes
from ai_quant.pipeline.passes.expand import expand_constants
from ai_quant.pipeline.passes.simplify import fold_and_fuse
from ai_quant.recipes.library import load_recipe
from tests.support import litert, rules
from tests.support.fast import quantized
from tests.support.nets import RELU, Net, Ref, ints, two_layers

LOWEST = float(np.finfo(np.float32).min)


def cleaned(model, data, recipe="static_wi8_ai8"):
    """The kinds of the ops after the clean-up, which must change neither its input nor the results."""
    graph = read_model(model)
    before = model_bytes(graph)
    result = fold_and_fuse(expand_constants(graph), load_recipe(recipe).match(graph))
    check_graph(result)
    assert model_bytes(graph) == before
    assert litert.worst_snr(model, model_bytes(result), data) > 99
    return [op.kind for op in result.ops()]


LAYERS = {
    "CONV_2D": lambda net, x: net.conv(x, 4),
    "DEPTHWISE_CONV_2D": lambda net, x: net.depthwise(x),
    "FULLY_CONNECTED": lambda net, x: net.dense(x, 4, bias=None),
    "TRANSPOSE_CONV": lambda net, x: net.transpose_conv(x, bias=False),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("activation", ["RELU", "RELU6", "RELU_N1_TO_1"])
def test_constants_and_an_activation_fold_into_the_layer(layer, activation):
    net = Net()
    y = net.binary("MUL", net.normal(4), LAYERS[layer](net, net.feed("x", (1, 4, 4, 4), -4, 4)))
    y = net.binary("SUB", 0.5, net.binary("SUB", net.binary("ADD", y, net.normal(1, 1, 1, 4)), 0.25))
    assert cleaned(net.model(net.op(activation, y)), net.data) == [layer]


@pytest.mark.parametrize(
    "build",
    [
        lambda net, x: [net.binary("MUL", net.conv(x, 4, activation=RELU), -2.0)],
        lambda net, x: [net.binary("ADD", net.conv(x, 4), net.normal(4, 1))],
        lambda net, x: [net.binary("ADD", net.conv(x, 1), net.normal(4))],
        lambda net, x: [net.binary("ADD", net.conv(x, 4), net.normal(1, 1, 1, 1, 4))],
        lambda net, x: [y := net.conv(x), net.op("RELU", y)],
        lambda net, x: [net.op("RELU", net.op("TANH", x))],
        lambda net, x: [
            net.binary("MUL", net.dense(net.dense(x, weights=(w := net.const(net.normal(4, 4)))), weights=w), 2.0)
        ],
    ],
    ids=["after an activation", "per row", "broadcast", "higher rank", "also an output", "no layer", "shared weights"],
)
def test_what_must_not_be_merged(build):
    net = Net()
    model = net.model(*build(net, net.feed("x", (1, 4, 4, 4))))
    assert cleaned(model, net.data) == litert.kinds(model)


def test_ops_under_different_rules_are_not_merged_and_merged_ops_keep_their_rule():
    net = Net()
    model = net.model(net.op("RELU", net.dense(net.feed("x", (1, 8)), name="layer"), name="activation"))
    assert cleaned(model, net.data, [rules.static(), rules.skip("activation")]) == ["FULLY_CONNECTED", "RELU"]
    (op,) = litert.ops(quantized(model, [rules.dynamic(), rules.dynamic(4, regex="layer")]))
    assert op.inputs[1].dtype == "int4"


def test_constants_are_folded_and_dead_ops_dropped():
    net = Net()
    x = net.feed("x", (1, 8))
    net.op("TANH", net.dense(x))
    weights = net.op("TRANSPOSE", net.reshape(net.const(net.normal(32)), 8, 4), ints(1, 0))
    model = net.model(net.dense(x, weights=net.op("SIN", weights)))
    assert cleaned(model, net.data) == ["FULLY_CONNECTED"]
    assert litert.ops(quantized(model, "dynamic_wi8_afp32"))[0].inputs[1].dtype == "int8"


def test_a_constant_is_not_folded_into_a_far_larger_one():
    net = Net()
    wide = net.op("BROADCAST_TO", net.normal(8), ints(1000, 8), version=2)
    assert cleaned(net.model(net.binary("ADD", net.feed("x", (1, 8)), wide)), net.data) == ["BROADCAST_TO", "ADD"]


def test_division_by_a_constant_becomes_a_product():
    net = Net()
    assert cleaned(net.model(net.binary("DIV", net.feed("x", (8,)), 3.0)), net.data) == ["MUL"]


def test_float16_model_is_quantized_as_usual_and_an_excluded_op_keeps_float16():
    model, data = two_layers()
    half = quantized(model, "fp16")
    result = ai_quant.quantize(half, "static_wi8_ai8", data)
    assert litert.kinds(result) == ["FULLY_CONNECTED"] * 2
    assert litert.worst_snr(model, result, data) > 33
    partly = quantized(half, [rules.dynamic(regex="fc2")])
    assert [op.inputs[0].dtype for op in litert.ops(partly, "DEQUANTIZE")] == ["float16"]
    assert "float16 already" in ai_quant.quantize(half, "fp16").warnings[0]


def sparse_model(blocked):
    net = Net()
    dense = net.normal(64, 64) * np.kron(net.random.random((64, 16)) < 0.05, np.ones((1, 4), np.float32))
    units = dense.reshape(64, -1, 4 if blocked else 1)
    rows, columns = np.nonzero(units.any(-1))
    segments, kind = np.searchsorted(rows, np.arange(65)), schema.SparseIndexVector.Int32Vector
    compressed = (schema.Int32VectorT(vector.astype(np.int32)) for vector in (segments, columns))
    levels = [
        schema.DimensionMetadataT(0, 64),
        schema.DimensionMetadataT(1, 0, kind, next(compressed), kind, next(compressed)),
    ]
    levels += [schema.DimensionMetadataT(0, 4)] * blocked
    sparsity = schema.SparsityParametersT(list(range(len(levels))), [1] * blocked, levels)
    data = Stored("float32", (64, 64), "sparse", units[rows, columns].astype(np.float32).reshape(-1).view(np.uint8))
    weights = net.op("DENSIFY", Ref(net.constant("sparse", data, sparsity=sparsity)), shapes=[(64, 64)])
    return net.model(net.dense(net.feed("x", (1, 64)), weights=weights)), net.data


@pytest.mark.parametrize("blocked", [False, True])
def test_sparse_model_is_made_dense_with_a_warning_if_it_grows(blocked):
    model, data = sparse_model(blocked)
    assert cleaned(model, data) == ["FULLY_CONNECTED"]
    assert any("the file grows" in warning for warning in ai_quant.quantize(model, "dynamic_wi8_afp32").warnings)


@pytest.mark.parametrize("first", ["dynamic_wi8_afp32", "weight_only_wi8_afp32", [rules.dynamic(8, "TENSORWISE")]])
def test_integer_weights_become_static_with_their_codes_unchanged(first):
    model, data = two_layers()
    partly = quantized(model, first, target="cpu")
    result = ai_quant.quantize(partly, "static_wi8_ai8", data)
    assert litert.kinds(result) == ["FULLY_CONNECTED"] * 2 and not litert.float_ops(result)

    def codes(content):
        return [
            t.data.tobytes()
            for op in litert.ops(content)
            for t in op.inputs
            if t.dtype == "int8" and t.data is not None
        ]

    assert codes(result) == codes(partly)
    assert litert.worst_snr(model, result, data) > 33
    with pytest.raises(NothingToQuantizeError, match=r"already quantized|computed"):
        ai_quant.quantize(partly, "dynamic_wi8_afp32")
    with pytest.raises(ModelError, match="already quantized"):
        ai_quant.quantize(partly, "static_wi8_ai8", data, strict=True)


@pytest.mark.parametrize("done", ["fc1", "fc2"])
def test_the_rest_of_a_partly_static_model_is_quantized_without_needless_conversions(done):
    model, data = two_layers()
    partly = quantized(model, [rules.static(regex=done)], data, io="float")
    result = ai_quant.quantize(partly, "static_wi8_ai8", data)
    assert "DEQUANTIZE" not in litert.kinds(result) and not litert.float_ops(result)
    assert litert.kinds(result).count("QUANTIZE") <= 1
    assert litert.worst_snr(model, result, data) > 33
    with pytest.raises(NothingToQuantizeError, match="already quantized"):
        ai_quant.quantize(result.quantized_model, "static_wi8_ai8", data)


def attention(how, value):
    net = Net()
    x = net.feed("x", (1, 8, 16))
    scores = net.matmul(net.dense(x, 16), net.dense(x, 16), transposed=True)
    hidden = np.triu(np.ones((1, 8, 8), bool), 1)
    padded = np.arange(8) >= net.random.integers(2, 9, (net.sample_count, 1, 1, 1))
    mask = np.where(hidden, np.float32(value), np.float32(0))
    masked = {
        "ADD": lambda: net.binary("ADD", scores, mask),
        "SUB": lambda: net.binary("SUB", scores, -mask),
        "MUL": lambda: net.binary(
            "ADD", net.binary("MUL", net.feed("pad", values=padded.astype(np.float32)), value), scores
        ),
        "DIV": lambda: net.binary("DIV", net.binary("ADD", scores, mask), 2.0),
        "SELECT": lambda: net.op("SELECT_V2", net.feed("pad", values=padded), value, scores),
        "input": lambda: net.binary(
            "ADD", scores, net.feed("mask", values=np.where(padded, value, 0).astype(np.float32))
        ),
        "both": lambda: net.op("SELECT_V2", net.feed("pad", values=padded), value, net.binary("ADD", scores, mask)),
    }[how]()
    return net.model(net.matmul(net.softmax(net.reshape(masked, 1, 8, 8)), x)), net.data


def lowest_constant(result):
    constants = [t for op in litert.ops(result) for t in op.inputs if t and t.data is not None and len(t.scale) == 1]
    return min((int(t.data.view(t.dtype).min()) - t.zero_point[0]) * t.scale[0] for t in constants)


@pytest.mark.parametrize(("bits", "floor_db"), [(8, 27), (16, 40)])
@pytest.mark.parametrize("value", [LOWEST, -np.inf, -1e9, -1e4, -255.0])
@pytest.mark.parametrize("how", ["ADD", "SUB", "MUL", "DIV", "SELECT", "input", "both"])
def test_mask_before_a_softmax_leaves_the_scores_their_precision(how, value, bits, floor_db):
    if (how, value) in (("MUL", -np.inf), ("input", -255.0)):
        pytest.skip("0 times infinity is NaN in the float model too, and an input of -255 is no sure sign of a mask")
    model, data = attention(how, value)
    result = quantized(model, [rules.static(bits)], data)
    assert not litert.float_ops(result)
    assert litert.worst_snr(model, result, data) > floor_db


def test_the_floor_is_minus_255_or_tighter_at_8_bits_or_as_given():
    model, data = attention("MUL", LOWEST)
    assert lowest_constant(quantized(model, "static_wi8_ai16", data)) == pytest.approx(-255)
    assert -40 < lowest_constant(quantized(model, "static_wi8_ai8", data)) < -8
    assert lowest_constant(quantized(model, "static_wi8_ai8", data, mask_floor=-77)) == pytest.approx(-77)


def test_masks_can_be_left_alone():
    model, data = attention("ADD", LOWEST)
    result = ai_quant.quantize(model, "static_wi8_ai8", data, masks="off")
    assert "ADD" in litert.float_ops(result) and "no scale can cover" in result.warnings[0]
    assert litert.worst_snr(model, result, data) > 25


@pytest.mark.parametrize("kind", ["ADD", "SUB", "MUL", "DIV", "SELECT_V2"])
@pytest.mark.parametrize(
    "constant", [np.float32(LOWEST), np.float32([[-np.inf, 2, -1e9, 3]])], ids=["scalar", "tensor"]
)
def test_masks_elsewhere_are_floored_only_when_forced(kind, constant):
    def build(value):
        net = Net()
        x = net.dense(net.feed("x", (1, 8)), 4, activation=RELU)
        y = net.op(kind, np.array([True, False] * 2), value, x) if kind == "SELECT_V2" else net.binary(kind, x, value)
        return net.model(y), net.data

    model, data = build(constant)
    floored, _ = build(np.maximum(constant, np.float32(-255)))
    assert litert.worst_snr(floored, quantized(model, "fp16", masks="everywhere"), data) > 55
    assert (
        quantized(model, "fp16")
        == quantized(model, "fp16", masks="off")
        != quantized(model, "fp16", masks="everywhere")
    )


@pytest.mark.parametrize("value", [LOWEST, -np.inf, -1e9])
@pytest.mark.parametrize("bits", [8, 16])
def test_infinite_padding_before_a_max_pool(value, bits):
    net = Net()
    padded = net.op("PADV2", net.feed("x", (1, 4, 4, 2), -3, 1), ints([0, 0], [1, 1], [1, 1], [0, 0]), value)
    model = net.model(net.pool("MAX_POOL_2D", padded))
    result = quantized(model, [rules.static(bits)], net.data)
    assert not litert.float_ops(result)
    assert litert.worst_snr(model, result, net.data) > 40
