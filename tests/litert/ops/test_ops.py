"""Every kernel that the op table claims gives right values in LiteRT, with and without XNNPACK."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import RecipeError
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.recording import record
from ai_quant.recipes.parsing import parse_rules
from tests.support import litert, op_cases, rules
from tests.support.fast import quantized
from tests.support.nets import Net

CALLS = {"WHILE", "IF", "STABLEHLO_COMPOSITE", "READ_VARIABLE", "ASSIGN_VARIABLE", "INPUT", "OUTPUT"}
WEIGHT_FLOOR_DB = {8: 35, 4: 12, 2: -4}
MODES = {
    "dynamic": rules.dynamic,
    "weight_only": rules.weight_only,
    "asymmetric": lambda *arguments, **keywords: rules.weight_only(*arguments, symmetric=False, **keywords),
    "int8": lambda *arguments, **keywords: rules.static(8, *arguments, **keywords),
    "int16": lambda *arguments, **keywords: rules.static(16, *arguments, **keywords),
}


def accepted(rule):
    try:
        parse_rules([rule], "test")
    except RecipeError:
        return False
    return True


def test_each_row_has_a_case():
    assert OPS.keys() - CALLS <= op_cases.CASES.keys()  # calls are tested in test_control_flow.py


@pytest.mark.parametrize(
    ("kind", "bits"), [(k, b) for k in op_cases.WEIGHTLESS if k in OPS for b in (8, 16) if f"int{b}" in OPS[k].versions]
)
def test_weightless_op(kind, bits):
    net = Net()
    model = op_cases.build(net, kind)
    result = quantized(model, [rules.static(bits)], net.data)
    assert litert.worst_snr(model, result, net.data) > (38 if bits == 8 else 55)
    if bits == 8 or OPS[kind].outputs:  # at int16 the scale of these comparisons is one that the kernel gets wrong
        (op,) = (op for op in litert.ops(result) if op.kind != "QUANTIZE")
        assert op.kind == ("MUL" if kind == "NEG" else kind)
        assert "float32" not in {tensor.dtype for tensor in op.inputs + op.outputs if tensor}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", [*op_cases.WEIGHTED, *op_cases.WEIGHTED_VARIANTS])
def test_weighted_op(case, mode):
    net = Net()
    model, kind = op_cases.build(net, case), case.partition("/")[0]
    tried = [
        (bits, MODES[mode](bits, granularity, operation=kind))
        for bits in (8, 4, 2)
        for granularity in ("CHANNELWISE", "TENSORWISE", "BLOCKWISE_32")
    ]
    usable = [(bits, rule) for bits, rule in tried if accepted(rule)]
    assert usable
    for bits, rule in usable:
        result = quantized(model, [rule], net.data)
        floor = WEIGHT_FLOOR_DB[bits] - 6 * case.endswith("projection")  # its recurrence has a gain above 1
        assert litert.worst_snr(model, result, net.data) > floor, rule
        stored = {t.dtype for op in litert.ops(result) for t in op.inputs if t and t.data is not None}
        assert stored & {"int8", "int4", "int2"}, rule
        # At few bits a wrong kernel hides in the rounding noise, so compare with the same codes in float.
        granularity = rule["op_config"]["weight_tensor_config"]["granularity"]
        same_codes = rules.weight_only(bits, granularity, operation=kind)
        if bits < 8 and f"int{bits}" in stored and mode != "asymmetric" and accepted(same_codes):
            reference = quantized(model, [same_codes])
            result = quantized(model, [rule], stats=ai_quant.calibrate(reference, net.data), trust_data=True)
            assert litert.worst_snr(reference, result, net.data) > 33, rule


@pytest.mark.parametrize("case", op_cases.WEIGHTED)
def test_float16(case):
    net = Net()
    model = op_cases.build(net, case)
    result = quantized(model, "fp16")
    assert {op.inputs[0].dtype for op in litert.ops(result, "DEQUANTIZE")} == {"float16"}
    assert litert.worst_snr(model, result, net.data) > 60


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_the_table_lacks_no_kernel(dtype):
    """Each op that the table leaves float does fail in LiteRT when its tensors are made integer."""
    missing = [kind for kind in op_cases.WEIGHTLESS if kind not in OPS or dtype not in OPS[kind].versions]
    assert len(missing) > 10
    for kind in missing:
        net = Net(samples=1)
        op_cases.build(net, kind)
        edit = Edit(net.graph())
        for tensor in net.tensors.values():
            if tensor.is_float:
                edit.change_tensor(tensor.id, dtype=dtype, qparams=QParams.single(1 / 128))
        graph = edit.finish()
        request = RunRequest(model_bytes(graph), signature_specs(graph), xnnpack=False)
        assert record(request, [("serving_default", litert.feeds_of(net.data)[0])]).error, kind


@pytest.mark.parametrize(
    ("case", "rule", "version"),
    [
        ("CONV_2D", rules.static(), 3),
        ("CONV_2D", rules.dynamic(), 5),
        ("CONV_2D", rules.dynamic(8, "TENSORWISE"), 2),
        ("CONV_2D", rules.static(8, 4), 7),
        ("DEPTHWISE_CONV_2D", rules.dynamic(operation="DEPTHWISE_CONV_2D"), 6),
        ("FULLY_CONNECTED", rules.dynamic(), 12),
        ("FULLY_CONNECTED", rules.static(8, 4), 10),
        ("FULLY_CONNECTED", rules.static(16, 4), 13),
        ("EMBEDDING_LOOKUP", rules.dynamic(), 4),
        ("SOFTMAX", rules.static(), 2),
        ("SOFTMAX", rules.static(16), 3),
        ("SUB", rules.static(16), 5),
        ("RESIZE_BILINEAR", rules.static(), 3),  # it keeps the version that half-pixel centres need
    ],
)
def test_op_version(case, rule, version):
    net = Net()
    (op,) = litert.ops(quantized(op_cases.build(net, case), [rule], net.data))
    assert op.version == version


@pytest.mark.parametrize(
    ("kind", "bits", "scale", "zero_point"),
    [
        ("SOFTMAX", 8, 1 / 256, -128),
        ("LOGISTIC", 8, 1 / 256, -128),
        ("TANH", 8, 1 / 128, 0),
        ("L2_NORMALIZATION", 8, 1 / 128, 0),
        ("LOG_SOFTMAX", 8, 16 / 256, 127),
        ("SOFTMAX", 16, 1 / 32768, 0),
        ("TANH", 16, 1 / 32768, 0),
    ],
)
def test_fixed_output_range(kind, bits, scale, zero_point):
    net = Net()
    (op,) = litert.ops(quantized(op_cases.build(net, kind), [rules.static(bits)], net.data))
    assert op.outputs[0].qparams == ((scale,), (zero_point,))


@pytest.mark.parametrize(("bits", "bias_type"), [(8, "int32"), (16, "int64")])
def test_weights_and_bias_follow_the_spec(bits, bias_type):
    net = Net()
    (op,) = litert.ops(quantized(op_cases.build(net, "DEPTHWISE_CONV_2D"), [rules.static(bits)], net.data))
    source, weights, bias = op.inputs
    assert (weights.axis, len(weights.scale), set(weights.zero_point)) == (3, 4, {0})
    assert np.abs(weights.data.view(np.int8).astype(int)).max() == 127
    assert bias.dtype == bias_type
    np.testing.assert_array_equal(np.float32(bias.scale), np.float32(source.scale) * np.float32(weights.scale))


def test_negation_saturates_beyond_the_calibrated_range():
    net = Net()
    result = quantized(op_cases.build(net, "NEG"), [rules.static(symmetric=True)], net.data)
    assert (litert.run(result, {"x": np.full((1, *op_cases.IMAGE), -100, np.float32)})["y0"] > 3).all()


@pytest.mark.parametrize("spread", [1e-3, 1, 1e3])
@pytest.mark.parametrize("bits", [8, 16])
def test_comparison_is_right_at_any_scale(spread, bits):
    net = Net()
    x, z = (net.feed(n, values=net.random.integers(-2, 3, (8, 64)).astype(np.float32) * spread) for n in "xz")
    model = net.model(net.op("LESS", x, z, out="bool"))
    assert litert.worst_snr(model, ai_quant.quantize(model, [rules.static(bits)], net.data), net.data) == 100


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "BATCH_MATMUL"])
@pytest.mark.parametrize("bits", [8, 16])
def test_computed_weights(kind, bits):
    net = Net()
    x, w = net.feed("x", (4, 16)), net.feed("w", (6, 16), -0.5, 1.5)
    model = net.model(net.dense(x, weights=w) if kind == "FULLY_CONNECTED" else net.matmul(x, w, True))
    result = quantized(model, [rules.static(bits)], net.data)
    assert not litert.float_ops(result)
    assert litert.worst_snr(model, result, net.data) > 35


@pytest.mark.parametrize("kind", ["PRELU", "HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1", "global pool", "pool"])
def test_rewrite_keeps_the_values_and_stays_in_xnnpack(kind):
    net = Net()
    if kind.endswith("pool"):
        model = net.model(net.pool("AVERAGE_POOL_2D", op_cases.image(net), *(6, 6) if "global" in kind else (3, 2)))
    else:
        model = op_cases.build(net, kind)
    native = ai_quant.quantize(model, "static_wi8_ai8", net.data)
    rewritten = ai_quant.quantize(model, "static_wi8_ai8", net.data, rewrites="all")
    assert litert.kinds(native) == litert.kinds(model) != litert.kinds(rewritten)
    assert rewritten.report.check.outside_xnnpack == ()
    assert litert.worst_snr(model, rewritten, net.data) > litert.worst_snr(model, native, net.data) - 2


def test_only_large_ops_are_rewritten_by_default():
    net = Net(samples=2)
    model = net.model(net.op("HARD_SWISH", net.feed("x", (1, 64, 64, 8), -4, 4)))
    assert "HARD_SWISH" not in litert.kinds(quantized(model, "static_wi8_ai8", net.data))
    kept = ai_quant.quantize(model, "static_wi8_ai8", net.data, rewrites="off")
    assert "XNNPACK does not accelerate 1 HARD_SWISH" in kept.details()


def test_padded_average_pool_is_not_rewritten():
    net = Net()
    result = quantized(op_cases.build(net, "AVERAGE_POOL_2D"), "static_wi8_ai8", net.data, rewrites="all")
    assert litert.kinds(result) == ["AVERAGE_POOL_2D"]
