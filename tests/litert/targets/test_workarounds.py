"""Each workaround computes what the op that it replaces did."""

import re
from dataclasses import replace

import numpy as np
import pytest

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.targets.legalizer import Legalizer
from ai_quant.litert.targets.target import Target
from ai_quant.litert.targets.workarounds import WORKAROUNDS
from ai_quant.pipeline.passes.dead_ops import drop_dead_ops
from tests.support import hazards, litert, op_cases, rules
from tests.support.fast import built
from tests.support.nets import RELU6, SAME, VALID, Net, ints, options

STATIC, WIDE, DYNAMIC, WEIGHTS = "static_wi8_ai8", "static_wi8_ai16", "dynamic_wi8_afp32", "weight_only_wi8_afp32"
EXACT = 100


def image(net, shape=(2, 9, 10, 4)):
    return net.feed("x", shape, -2, 3, shape_signature=(-1, *shape[1:]))


def fixed(net, shape=(2, 9, 10, 4)):
    return net.feed("x", shape, -2, 3)


def uneven_dense(net, bias):
    """Rows whose scales lie a million times apart."""
    weights = net.normal(8, 16) * np.logspace(-6, 0, 8, dtype=np.float32)[:, None]
    return net.dense(net.feed("x", (3, 16)), weights=weights, bias=np.full(8, bias, np.float32), activation=RELU6)


def gather(net):
    return net.op("GATHER", fixed(net), np.array([3, 0], np.int64), options=options("Gather", axis=1))


CASES = [
    ("subsample_first", STATIC, lambda net: net.conv(image(net), size=1, stride=2), EXACT),
    ("subsample_first", DYNAMIC, lambda net: net.conv(image(net), size=1, stride=3, padding=VALID), 40),
    *(
        ("stride_by_slicing", STATIC, lambda net, a=a: net.conv(image(net), 4, *a), EXACT)
        for a in ((4, 2, SAME), (3, 2, SAME), (5, 3, SAME), (3, 2, VALID), (3, 2, SAME, 2))
    ),
    *(
        ("split_scales", WEIGHTS, op_cases.CASES[kind], EXACT)
        for kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL/transposed", "EMBEDDING_LOOKUP")
    ),
    *(
        ("split_scales", DYNAMIC, op_cases.CASES[k], 40)
        for k in ("FULLY_CONNECTED", "BATCH_MATMUL", "EMBEDDING_LOOKUP")
    ),
    ("split_scales", WEIGHTS, lambda net: uneven_dense(net, 0.0), EXACT),
    ("split_scales", WEIGHTS, lambda net: uneven_dense(net, 5.5), EXACT),
    ("dense_as_convolution", WEIGHTS, lambda net: uneven_dense(net, 5.5), EXACT),
    ("dense_as_convolution", "weight_only_wi4_afp32", op_cases.CASES["FULLY_CONNECTED/odd"], EXACT),
    ("dense_as_convolution", WEIGHTS, op_cases.CASES["FULLY_CONNECTED/no bias"], EXACT),
    ("float16_bias", "fp16", op_cases.CASES["CONV_2D"], 70),
    ("dequantize_weights", DYNAMIC, op_cases.CASES["CONV_2D"], 35),
    *(
        ("pad_by_concatenation", r, lambda net: net.op("PAD", fixed(net), ints(*[[0, 0]] * 3, [1, 3])), EXACT)
        for r in (STATIC, WIDE, WEIGHTS)
    ),
    ("pool_as_mean", WIDE, lambda net: net.pool("AVERAGE_POOL_2D", fixed(net, (1, 9, 9, 4)), 9, 9, SAME), 70),
    ("explicit_padding", STATIC, lambda net: net.conv(image(net), size=7, stride=4), EXACT),
    ("explicit_padding", STATIC, lambda net: net.pool("MAX_POOL_2D", image(net), 5, 4, SAME), EXACT),
    ("requantize_through_float", STATIC, op_cases.CASES["HARD_SWISH"], EXACT),
    ("logistic_by_exp", WEIGHTS, op_cases.unary("LOGISTIC", -20, 20), EXACT),
    ("copy_input", STATIC, op_cases.CASES["CONV_2D"], EXACT),
    ("reshape_mean", WIDE, lambda net: net.reduce("MEAN", fixed(net), 1, 2, keep=False), 70),
    ("reshape_mean", WIDE, lambda net: net.reduce("MEAN", fixed(net), -1), 70),
    *(
        ("gather_first", recipe, lambda net, a=a: hazards.table(net, *a), EXACT)
        for recipe in (WEIGHTS, "weight_only_wi8_asymmetric_afp32", "weight_only_wi4_asymmetric_afp32")
        for a in (("GATHER", (40, 32), (2, 5)), ("GATHER", (40, 64), (6,)), ("GATHER_ND", (40, 64), (2, 5, 1)))
    ),
    *(
        ("gather_first", "weight_only_wi8_asymmetric_afp32", lambda net, a=a: hazards.table(net, "GATHER", *a), EXACT)
        for a in (((64, 20), (2, 5), 1), ((8, 200), (2, 5), 1), ((4, 20, 16), (3,), 1), ((200, 2, 3), (2, 5), 0))
    ),
    ("gather_first", [rules.dynamic(granularity="TENSORWISE")], op_cases.embedding, EXACT),
    *(
        ("dense_on_rows", recipe, lambda net, a=a: hazards.flattening(net, *a), floor)
        for recipe, floor in ((STATIC, EXACT), (DYNAMIC, EXACT))
        for a in (((1, 8, 64), 64), ((2, 4, 4, 8), 128))
    ),
    ("dense_on_rows", WIDE, lambda net: net.dense(image(net)), EXACT),
    ("dense_as_product", WEIGHTS, lambda net: uneven_dense(net, 5.5), EXACT),
    ("separate_activation", "dynamic_wi4b32_afp32", hazards.rectified_dense, EXACT),
    *(
        ("batch_weights", WEIGHTS, lambda net, a=a: net.matmul(net.feed("x", a[0]), net.normal(*a[1])), EXACT)
        for a in (((4, 16), (16, 8)), ((2, 4, 16), (16, 8)), ((2, 4, 16), (2, 16, 8)))
    ),
    *(
        ("join_batches", DYNAMIC, lambda net, a=a: net.matmul(net.feed("x", a[0]), net.normal(*a[1])), EXACT)
        for a in (((1, 3, 4, 16), (16, 8)), ((1, 3, 4, 16), (1, 3, 16, 8)))
    ),
    ("unpack_as_image", WEIGHTS, op_cases.CASES["LSTM"], EXACT),
    *(
        ("split_groups", recipe, lambda net: net.conv(image(net), size=1, groups=2, activation=RELU6), floor)
        for recipe, floor in ((WEIGHTS, EXACT), (STATIC, EXACT), (DYNAMIC, 35))
    ),
    ("repeat_channels", WEIGHTS, lambda net: net.depthwise(image(net), multiplier=3), EXACT),
    ("with_four_axes", STATIC, lambda net: net.binary("SUB", net.feed("x", (3, 8)), net.normal(3, 1)), EXACT),
    ("with_four_axes", STATIC, hazards.unequal_ranks, EXACT),
    *(("slice_what_is_read", STATIC, lambda net, k=k: hazards.one_part(net, k), EXACT) for k in ("SPLIT", "UNPACK")),
    ("crop_valid", STATIC, lambda net: net.transpose_conv(fixed(net)), EXACT),
    ("constant_shape", WEIGHTS, hazards.keras_flatten, EXACT),
    ("constant_shape", WEIGHTS, lambda net: net.op("RESHAPE", net.feed("x", (1,)), ints()), EXACT),
    ("int32_constants", STATIC, gather, EXACT),
    ("nested_concatenation", STATIC, lambda net: net.concat(fixed(net), *[net.normal(2, 9, 10, 1)] * 21), EXACT),
]


@pytest.mark.parametrize(("name", "recipe", "make", "floor"), CASES)
def test_a_workaround_keeps_the_values(name, recipe, make, floor):
    net = Net(samples=4)
    settings = {"io": "int16"} if name == "requantize_through_float" else {}
    before = built(net.model(make(net)), recipe, net.data, rewrites="off", **hazards.LITERAL, **settings).graph
    legalizer = Legalizer(before, Target().refusals)
    op = list(before.ops())[-1]
    ops = legalizer.rewritten(op, name, Kernel.of(before, op))
    assert ops
    legalizer.edit.replace_op(op, ops)
    after = drop_dead_ops(legalizer.edit.finish())
    for xnnpack in (True, False):
        assert litert.worst_snr(model_bytes(before), model_bytes(after), net.data, modes=(xnnpack,)) >= floor


def test_every_workaround_has_a_case():
    assert {name for name, *_ in CASES} == set(WORKAROUNDS)


def test_a_bias_is_not_divided_beyond_the_range_of_float16():
    net = Net()
    graph = built(net.model(uneven_dense(net, 5.5)), WEIGHTS, target="qualcomm").graph
    assert [op.kind for op in graph.ops()] == ["DEQUANTIZE", "FULLY_CONNECTED", "MUL", "ADD"]
    assert max(abs(t.data.values()).max() for t in graph.tensors.values() if t.data and t.is_float) <= 5.5


@pytest.mark.parametrize("target", [None, "gpu", "qualcomm"])
def test_the_batch_size_stays_free(target):
    net = Net()
    y = net.conv(net.conv(image(net, (1, 20, 20, 3)), size=9, stride=2), size=1, stride=2)
    net.end(net.dense(y), signature="serving_default")
    graph = net.graph()
    free = {i: replace(t, shape_signature=(-1, *t.shape[1:])) for i, t in graph.tensors.items() if not t.data}
    model = model_bytes(replace(graph, tensors={**graph.tensors, **free}))
    feeds = [{"x": net.data["x"][:3, 0]}]
    for recipe in (WEIGHTS, DYNAMIC):
        result = model_bytes(built(model, recipe, target=target).graph)
        assert litert.worst_snr(model, result, feeds) > 30


def test_a_rewrite_that_declines_says_why_and_writes_nothing(caplog):
    net = Net()
    graph = built(
        net.model(net.pool("AVERAGE_POOL_2D", fixed(net), 2, 2, VALID)), STATIC, net.data, rewrites="off"
    ).graph
    with caplog.at_level("DEBUG", "absl"):
        assert WORKAROUNDS["pool_as_mean"].write(Edit(graph), next(graph.ops("AVERAGE_POOL_2D"))) is None
    assert re.search('pool_as_mean declines ".+": its window is not its whole input', caplog.text)
