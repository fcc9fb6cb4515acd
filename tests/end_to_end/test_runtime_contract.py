"""What LiteRT-LM and XNNPACK expect of a model survives, and layers inside composites are fitted."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import ai_quant
from ai_quant.litert.model.schema import schema
from tests.support import language, litert, rules
from tests.support.nets import Net, ints


@pytest.mark.parametrize(
    ("size", "key", "is_magic"), [(131, "decode", True), (128, "decode", False), (131, "x", False)]
)
def test_ops_on_a_magic_size_are_not_folded(size, key, is_magic):
    net = Net()
    steps = net.op("RANGE", np.int32(0), np.int32(size), np.int32(1), out="int32")
    ramp = net.op("CAST", net.op("BROADCAST_TO", steps, ints(4, size), out="int32", version=2))
    model = net.model(signature=key, y=net.dense(net.binary("ADD", net.feed("mask", (1, 1, 4, size)), ramp), 16))
    kinds = litert.kinds(ai_quant.quantize(model, "dynamic_wi8_afp32"))
    assert [kind in kinds for kind in ("RANGE", "BROADCAST_TO", "CAST")] == [is_magic] * 3


def attention():
    net, shape = Net(), (1, 8, 2, 16)
    attributes = list(flexbuffers.Dumps({"scale": 0.25}))
    table = schema.StableHLOCompositeOptionsT("odml.scaled_dot_product_attention", 1, attributes, 0, 1)
    attended = net.op("STABLEHLO_COMPOSITE", *(net.feed(n, shape) for n in "qkv"), options=table, shapes=[shape])
    net.end(net.dense(attended, 16), signature="main")
    q, k, v = (net.op("TRANSPOSE", net.argument(name, shape), ints(0, 2, 1, 3)) for name in "abc")
    weights = net.softmax(net.binary("MUL", net.matmul(q, k, transposed=True), 0.25))
    net.end(net.op("TRANSPOSE", net.matmul(weights, v), ints(0, 2, 1, 3)))
    return net.model(), net.data


def test_the_attention_composite_stays_float_and_on_xnnpack_unless_a_rule_names_it():
    model, data = attention()
    result = ai_quant.quantize(model, "static_wi8_ai8", data)
    (composite,) = litert.ops(result, "STABLEHLO_COMPOSITE")
    assert {tensor.dtype for tensor in (*composite.inputs, *composite.outputs)} == {"float32"}
    assert "STABLEHLO_COMPOSITE" not in result.report.check.outside_xnnpack
    assert "FULLY_CONNECTED" not in litert.float_ops(result) and litert.worst_snr(model, result, data) > 30
    named = ai_quant.quantize(model, [rules.static(), {**rules.static(), "operation": "STABLEHLO_COMPOSITE"}], data)
    assert litert.ops(named, "STABLEHLO_COMPOSITE")[0].inputs[0].dtype == "int8"


@pytest.mark.parametrize("is_operand", [False, True])
def test_a_layer_inside_a_composite_is_fitted(is_operand):
    _, data = language.layer()
    weights = np.random.default_rng(0).standard_t(3, (48, 128)).astype(np.float32) / 20
    net = Net()
    table = schema.StableHLOCompositeOptionsT("mine.block", 1, [0], 0, 1)
    operands = [net.op("TANH", net.feed("x", values=data["x"] / 20)), *([weights] if is_operand else [])]
    net.end(net.op("STABLEHLO_COMPOSITE", *operands, options=table, shapes=[(8, 48)]), signature="main")
    inner = net.argument("inner", (8, 128))
    net.end(net.dense(inner, weights=net.argument("w", weights.shape) if is_operand else net.const(weights), bias=None))
    model = net.model()
    rounded, fitted = (ai_quant.quantize(model, recipe, net.data) for recipe in ("dynamic_wi4b32_afp32", "llm_wi4"))
    assert not [warning for warning in fitted.warnings if "no sample" in warning]
    assert litert.worst_snr(model, fitted, net.data) > litert.worst_snr(model, rounded, net.data) + 6
