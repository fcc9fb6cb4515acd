"""With no target named, results are right on the GPU and on each release that their summary names."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import ai_quant
from ai_quant.app.report.deployment import deployment_of
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from benchmarks.judges import snrs_db
from benchmarks.target_rules import judge_claims, phone_pairs
from tests.support import hazards, litert, op_cases, outside, rules
from tests.support.fast import quantized
from tests.support.nets import Net, ints, options

STATIC, DYNAMIC, WEIGHTS = "static_wi8_ai8", "dynamic_wi8_afp32", "weight_only_wi8_afp32"
BLOCKS = "dynamic_wi4b32_afp32"


def image(net):
    return net.feed("x", (1, 8, 8, 8))


def rows(net):
    return net.feed("x", (1, 6, 32))


def constant_product(net):
    return net.matmul(rows(net), net.normal(32, 8))


def embedded(*arguments):
    return lambda net: net.op("TANH", hazards.table(net, *arguments))


HAZARDS = {
    "gpu": [
        (DYNAMIC, hazards.flattening),
        (STATIC, hazards.flattening),
        (BLOCKS, hazards.flattening),
        ("fp16", lambda net: hazards.flattening(net, (1, 4, 4, 8), 128)),
        (DYNAMIC, lambda net: net.conv(image(net), size=1, stride=2)),
        (STATIC, lambda net: net.conv(image(net), size=1, groups=2)),
        (WEIGHTS, lambda net: net.conv(image(net), groups=2)),
        (WEIGHTS, lambda net: net.depthwise(image(net), multiplier=2)),
        (WEIGHTS, lambda net: net.dense(rows(net))),
        (WEIGHTS, constant_product),
        (DYNAMIC, embedded("GATHER", (40, 32), (1, 6))),
        (DYNAMIC, embedded("GATHER_ND", (40, 64), (6, 1))),
        ("dynamic_wi4_afp32", embedded("GATHER", (40, 32), (1, 6))),
        ("dynamic_wi4_afp32", embedded("GATHER", (40, 33), (6,))),
        ("weight_only_wi8_asymmetric_afp32", op_cases.embedding),
        ([rules.dynamic(granularity="TENSORWISE")], op_cases.embedding),
        (STATIC, hazards.unequal_ranks),
        (STATIC, lambda net: hazards.one_part(net, "UNPACK")),
        (DYNAMIC, lambda net: net.dense(hazards.keras_flatten(net))),
    ],
    "1.2": [
        ("fp16", lambda net: net.conv(image(net))),
        ("fp16", lambda net: net.depthwise(image(net))),
    ],
    "2.14": [(DYNAMIC, constant_product)],
    "2.1": [(STATIC, hazards.product_of_probabilities)],
    "2.1-plain": [(BLOCKS, hazards.rectified_dense)],
}


def made(make):
    net = Net(samples=4)
    return net.model(make(net)), net.data


@pytest.mark.parametrize("judge", HAZARDS)
def test_each_safe_form_is_right_where_the_plain_one_is_not(judge):
    files = []
    plain = {"target": "tflite-micro"} if judge == "2.1" else hazards.LITERAL  # every other centres products
    for recipe, make in HAZARDS[judge]:
        model, data = made(make)
        files += [(quantized(model, recipe, data, **settings), data) for settings in (plain, {})]
    outcomes = zip(outside.judged("cpu", files), outside.judged(judge, files), strict=True)
    agrees = [not there.error and min(snrs_db(on_cpu, there)) > 25 for on_cpu, there in outcomes]
    assert agrees == [False, True] * len(HAZARDS[judge])


@pytest.mark.parametrize("weights", [(8, 4), (2, 3, 8, 4), (3, 8, 4)])
def test_a_dynamic_product_with_several_batch_axes_is_right_without_xnnpack_or_said_not_to_be(weights):
    model, data = made(lambda net: net.matmul(net.feed("x", (2, 3, 4, 8), 0, 2), net.normal(*weights)))
    result = ai_quant.quantize(model, DYNAMIC)
    is_right = litert.worst_snr(model, result, data) > 35
    assert is_right == (weights != (3, 8, 4)) == (not result.report.deployment.runtime_faults)
    for other in (quantized(model, "auto"), quantized(model, DYNAMIC, runtime="2.4")):
        assert litert.worst_snr(model, other, data) > 35


def test_what_the_summary_says_of_random_graphs_holds_on_the_gpu():
    outside.judged("gpu", [])  # it skips without the judge
    tally = judge_claims("gpu", list(islice(phone_pairs(0), 26)))
    assert tally.passes() and tally.refused, tally


@pytest.mark.parametrize("make", [hazards.product_of_rectified, hazards.product_of_probabilities])
@pytest.mark.parametrize(("target", "is_centred"), [(None, True), ("gpu", True), ("tflite-micro", False)])
def test_the_second_operand_of_a_product_has_no_zero_point_where_xnnpack_may_run_it(make, target, is_centred):
    model, data = made(make)
    result = quantized(model, STATIC, data, target=target)
    (product,) = litert.ops(result, "BATCH_MATMUL")
    assert (product.inputs[1].zero_point == (0,)) == is_centred and litert.worst_snr(model, result, data) > 28
    assert ("QUANTIZE" in litert.kinds(result)) == (is_centred and make is hazards.product_of_probabilities)


def test_small_probabilities_lose_nothing_to_the_zero_point():
    net = Net()
    x = net.feed("x", (1, 8, 64))
    model = net.model(net.matmul(x, net.softmax(net.dense(x, 64)), transposed=True))
    centred, plain = (quantized(model, STATIC, net.data, target=target) for target in (None, "tflite-micro"))
    assert litert.worst_snr(plain, centred, net.data) > 45


@pytest.mark.parametrize(
    "make", [lambda net: net.conv(image(net), 32, groups=4), lambda net: net.depthwise(image(net), multiplier=2)]
)
def test_auto_takes_another_precision_before_a_safe_form_that_is_slow(make):
    model, _ = made(make)
    result = ai_quant.quantize(model, cpu="avx2")
    assert len(litert.float_ops(result)) == 1 and result.report.deployment.devices[0].runs


def test_explain_shows_a_safe_form_and_the_cpu_alone_gets_none():
    model, _ = made(lambda net: net.dense(rows(net)))
    assert "written in a safe form, as a 1x1 CONV_2D, for gpu" in str(ai_quant.explain(model, WEIGHTS))
    assert litert.kinds(quantized(model, WEIGHTS, target="cpu")) == ["DEQUANTIZE", "FULLY_CONNECTED"]
    saved = ai_quant.quantize(model, WEIGHTS, target="cpu")
    assert ai_quant.quantize(model, saved.recipe).quantized_model == saved.quantized_model


def test_shared_weights_are_stored_and_dequantized_once_and_keep_their_name():
    net = Net()
    weights = net.const(net.normal(32, 32, scale=0.2), "shared")
    result = quantized(net.model(net.dense(net.dense(rows(net), weights=weights), weights=weights)), WEIGHTS)
    (unpacking,) = litert.ops(result, "DEQUANTIZE")
    assert unpacking.inputs[0].name == "shared" and litert.kinds(result).count("CONV_2D") == 2
    assert litert.kinds(result).count("RESHAPE") == 2  # none between the layers


@pytest.mark.parametrize("signature", [None, (-1, 6, 32), (1, -1, 32), (-1, -1, 32)])
def test_a_weight_only_dense_layer_takes_the_sizes_that_its_original_does(signature):
    net = Net()
    y = net.dense(net.feed("x", (1, 6, 32), shape_signature=signature))
    net.tensors[y] = replace(net.tensors[y], shape_signature=signature and (*signature[:2], 8))
    model = net.model(y)
    result = quantized(model, WEIGHTS)
    shape = [3 if size < 0 else size for size in signature or (-1, 6, 32)]
    assert litert.worst_snr(model, result, [{"x": net.normal(*shape)}]) > 35
    assert deployment_of(read_model(result), ["gpu"]).devices[0].runs


@pytest.mark.parametrize("recipe", ["fp16", WEIGHTS])
@pytest.mark.parametrize("unstated", [1, 2])
def test_no_shape_is_fixed_that_the_file_leaves_out(recipe, unstated):
    net = Net()
    hidden = net.op("TANH", rows(net))
    product = net.dense(hidden)
    y = net.op("TANH", product)
    for tensor in (hidden, product)[:unstated]:
        net.tensors[tensor] = replace(net.tensors[tensor], shape=(), has_rank=False)
    model = net.model(y)
    assert litert.worst_snr(model, quantized(model, recipe), net.data) > 30


def gpu_fit(model):
    return deployment_of(read_model(model), ["gpu"]).devices[0]


def test_the_ops_outside_the_largest_partition_are_counted():
    net = Net(samples=1)
    x = net.op("L2_NORMALIZATION", net.conv(net.conv(image(net))), options=options("L2Norm"))
    model = net.model(net.conv(net.conv(net.conv(x))))
    files = [model, quantized(model, "fp16"), quantized(model, WEIGHTS)]
    counted = [gpu_fit(content).cpu_ops for content in files]
    assert counted[0] == 3
    assert counted == [there.cpu_ops for there in outside.judged("gpu", [(content, net.data) for content in files])]


@pytest.mark.parametrize("make", [lambda net: net.dense(hazards.keras_flatten(net)), op_cases.lstm])
def test_a_model_that_no_delegate_loads_is_said_not_to_load(make):
    model, data = made(make)
    (_, line) = deployment_of(read_model(model), ["gpu"]).lines()
    assert line.startswith("gpu: does not load") and "pass --target" not in line
    assert outside.judged("gpu", [(model, data)])[0].error


def test_a_runtime_before_litert_2_brings_the_limits_of_its_own_gpu_delegate():
    model, _ = made(op_cases.embedding)
    for runtime, devices in (("1.2", ["gpu", "tflite-gpu"]), ("2.20", ["gpu", "tflite-gpu"]), ("2.0", ["gpu"])):
        fits = ai_quant.quantize(model, DYNAMIC, target="gpu", runtime=runtime).report.deployment.devices
        assert [fit.device for fit in fits if fit.is_target] == devices
    dense, _ = made(hazards.rectified_dense)
    versions = [litert.ops(quantized(dense, DYNAMIC, target="gpu", runtime=r))[0].version for r in ("1.2", "2.0")]
    assert versions == [9, 12]


@pytest.mark.parametrize(
    ("version", "need"),
    [(4, "TFLite 2.14 or LiteRT 1.0"), (5, "LiteRT 2.4"), (6, "a runtime newer than any known release")],
)
def test_an_op_version_is_not_dated_earlier_than_it_is(version, need):
    graph = read_model(made(constant_product)[0])
    (main,) = graph.subgraphs
    newer = replace(graph, subgraphs=(replace(main, ops=(replace(main.ops[0], version=version),)),))
    assert deployment_of(read_model(model_bytes(newer)), []).runtime == need


def test_the_lowest_int4_weight_raises_the_runtime_that_is_named():
    model, _ = made(hazards.rectified_dense)
    recipe = [{**rules.dynamic(4), "algorithm_key": "MSE"}]
    narrow, full = (ai_quant.quantize(model, recipe, runtime=r).report.deployment for r in (None, "2.4"))
    assert (narrow.runtime, full.runtime) == ("TFLite 2.17 or LiteRT 1.0", "LiteRT 2.4")


@pytest.mark.parametrize(
    ("make", "cpu_ops"),
    [
        (lambda net: net.op("REVERSE_V2", image(net), ints(1)), 0),
        (lambda net: net.op("REVERSE_V2", image(net), ints(1, 2)), 1),
        (lambda net: net.op("TRANSPOSE", rows(net), net.feed("order", values=np.stack([ints(0, 2, 1)] * 4))), 1),
    ],
)
def test_qualcomms_builders_have_conditions(make, cpu_ops):
    assert deployment_of(read_model(made(make)[0]), ["qualcomm"]).devices[0].cpu_ops == cpu_ops


def test_tflite_micro_has_the_head_of_an_ssd():
    net = Net()
    operands = net.feed("boxes", (1, 8, 4)), net.feed("scores", (1, 8, 3)), net.normal(8, 4)
    found = net.op("CUSTOM", *operands, custom_code="TFLite_Detection_PostProcess", shapes=[(1, 4, 4)])
    assert deployment_of(read_model(net.model(found)), ["tflite-micro"]).devices[0].runs
