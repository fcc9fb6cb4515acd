"""The arena of TFLite Micro, and the plans and forms that shrink it and the file."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import TargetError
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.targets.compilers import ENVIRONMENTS
from ai_quant.litert.targets.micro.arena import OFFLINE_PLAN, Arena, Buffer, arena_bytes
from ai_quant.litert.targets.micro.planner import _placements
from tests.support import litert, op_cases, outside
from tests.support.fast import quantized
from tests.support.nets import RELU, Net, ints, options

STATIC = "static_wi8_ai8"
MICRO = {"target": "tflite-micro"}


@pytest.fixture
def _with_tools(monkeypatch):
    monkeypatch.setenv(ENVIRONMENTS, str(outside.python_with("judges").parents[1]))


def funnel(net):
    """Tensors of 3, 2, 2 and 4 parts, for which first fit takes 8 where 6 are enough."""
    x = net.feed("x", (1, 16, 16, 12))
    return net.model(net.conv(net.depthwise(net.conv(x, 8, activation=RELU), activation=RELU), 16))


def branches(net):
    """All wide tensors are made before any is narrowed."""
    x = net.feed("x", (1, 8, 8, 2))
    wide = [net.conv(x, 32, size=1) for _ in range(3)]
    return net.model(net.concat(*(net.conv(own, 2, size=1) for own in wide)))


def keras_conv1d(net):
    x = net.feed("x", (1, 16, 4))
    for _ in range(2):
        x = net.reshape(net.conv(net.op("EXPAND_DIMS", x, np.int32(1)), 8), 1, 16, 8)
    rows = net.reshape(x, 1, 128)
    return net.model(net.op("FULLY_CONNECTED", rows, net.normal(4, 128), None, options=options("FullyConnected")))


def head_bytes(model):
    return Arena(read_model(model), "reference").head_bytes({})


@pytest.mark.usefixtures("_with_tools")
@pytest.mark.parametrize("recipe", [STATIC, "static_wi8_ai16"])
@pytest.mark.parametrize("case", [funnel, branches, keras_conv1d, "MEAN", "TRANSPOSE_CONV", "BATCH_MATMUL", "SOFTMAX"])
def test_the_estimate_is_never_under_the_true_arena_nor_a_tenth_over(case, recipe):
    net = Net(samples=4)
    model = op_cases.build(net, case) if isinstance(case, str) else case(net)
    result = ai_quant.quantize(model, recipe, net.data, **MICRO)
    assert "checked by TFLite Micro" in str(result)
    true = result.report.to_json()["arena_bytes"]
    assert true <= ai_quant.inspect(result.quantized_model).to_json()["arena_bytes"] <= 1.1 * true


@pytest.mark.usefixtures("_with_tools")
def test_a_model_that_fails_in_the_interpreter_is_not_written(tmp_path):
    net = Net(samples=4)
    model = op_cases.build(net, "UNIDIRECTIONAL_SEQUENCE_LSTM/projection")
    with pytest.raises(TargetError, match="TFLite Micro fails on the result"):
        ai_quant.quantize(model, STATIC, net.data, output=tmp_path / "out.tflite", **MICRO)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("_with_tools")
def test_vela_gives_the_arena_of_what_it_compiles():
    net = Net(samples=4)
    result = ai_quant.quantize(funnel(net), STATIC, net.data, target="ethos-u")
    assert f"checked by Vela; needs an arena of {result.report.arena_bytes:,} bytes" in str(result)
    assert 16 * 16 * 16 < result.report.arena_bytes != arena_bytes(read_model(result.quantized_model), "ethos-u")


def test_the_arena_is_stated_only_for_targets_that_have_one():
    net = Net(samples=4)
    model = funnel(net)
    targets = (None, "tflite-micro", "cmsis-nn", "ethos-u85")
    none, *arenas = (ai_quant.quantize(model, STATIC, net.data, target=own).report.arena_bytes for own in targets)
    assert none is None and all(arenas) and arenas[1] > arenas[0]  # CMSIS-NN has scratch buffers
    assert "needs an arena of" in str(ai_quant.inspect(model))


def test_an_offline_plan_beats_the_runtime_s_own():
    net = Net(samples=4)
    result = quantized(funnel(net), STATIC, net.data, **MICRO)
    graph = read_model(result)
    assert [name for name, _ in graph.metadata] == [OFFLINE_PLAN]
    saved = Arena(graph, "reference").total_bytes({}) - arena_bytes(graph, "reference")
    assert (head_bytes(result), saved) == (8 * 1024, 2 * 1024)


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_never_overlap(seed):
    random = np.random.default_rng(seed)
    buffers = [Buffer(16 * int(random.integers(1, 9)), step, step + int(random.integers(1, 4))) for step in range(25)]
    for offsets in _placements(buffers):
        for step in range(30):
            alive = [(at, b.size) for at, b in zip(offsets, buffers, strict=True) if b.first <= step <= b.last]
            places = [place for at, size in alive for place in range(at, at + size, 16)]
            assert len(places) == len(set(places)) and min(places, default=0) >= 0


def test_ops_run_in_the_order_of_least_peak():
    net = Net(samples=4)
    model = branches(net)
    plain, ordered = (quantized(model, STATIC, net.data, target=target) for target in ("cpu", "tflite-micro"))
    assert head_bytes(ordered) < 0.45 * head_bytes(plain)
    assert litert.worst_snr(plain, ordered, net.data) == 100


def test_needless_reshapes_names_and_scales_are_left_out():
    net = Net(samples=4)
    model = keras_conv1d(net)
    plain, lean = (quantized(model, STATIC, net.data, target=target) for target in ("cpu", "tflite-micro"))
    assert litert.kinds(lean) == ["RESHAPE", "CONV_2D", "CONV_2D", "FULLY_CONNECTED"]
    assert not any(tensor.name or tensor.scale for op in litert.ops(lean, "CONV_2D") for tensor in op.inputs[2:])
    assert len(lean) < 0.8 * len(plain) and litert.worst_snr(plain, lean, net.data, modes=(False,)) == 100


def test_a_dense_layer_takes_int4_weights_with_one_scale():
    net = Net(samples=4)
    model = op_cases.build(net, "FULLY_CONNECTED")
    recipe = ai_quant.quantize(model, STATIC, net.data).recipe
    for granularity, dtype in (("TENSORWISE", "int4"), ("CHANNELWISE", "int8")):
        rules = recipe["rules"] if isinstance(recipe, dict) else recipe
        rules[0]["op_config"]["weight_tensor_config"] |= {"num_bits": 4, "granularity": granularity}
        (layer,) = litert.ops(quantized(model, rules, net.data, **MICRO), "FULLY_CONNECTED")
        assert layer.inputs[1].dtype == dtype


def test_the_layer_norm_of_keras_3_needs_no_float():
    net = Net()
    x = net.dense(net.feed("x", (1, 4, 16)), 16)
    mean = net.op("MEAN", x, ints(2), options=options("Reducer", keepDims=True))
    centred = net.binary("SUB", x, mean)
    variance = net.reduce("MEAN", net.op("SQUARE", centred), 2)
    model = net.model(net.binary("MUL", centred, net.op("RSQRT", net.binary("ADD", variance, np.float32(1e-3)))))
    for recipe in (STATIC, "auto"):
        result = ai_quant.quantize(model, recipe, net.data, target="ethos-u", effort="quick")
        assert not litert.float_ops(result) and litert.worst_snr(model, result, net.data) > 25


def test_tune_keeps_the_arena_within_a_limit():
    net = Net(samples=32)
    model = funnel(net)
    least = ai_quant.quantize(model, STATIC, net.data, **MICRO).report.arena_bytes
    tight, loose = (
        ai_quant.tune(model, net.data, max_ram=limit, effort="quick", **MICRO).report for limit in (least, 4 * least)
    )
    assert tight.arena_bytes <= least < loose.arena_bytes <= 4 * least and loose.snr_db > tight.snr_db + 3


def sensor(net, spread):
    """A classifier whose input channels differ in range by this factor, and are normalized in the model."""
    ranges = np.geomspace(1, spread, 6).astype(np.float32)
    x = net.feed("x", values=net.normal(net.sample_count, 1, 1, 16, 6) * ranges)
    hidden = net.conv(net.binary("MUL", x, 1 / ranges), 8, activation=RELU)
    return net.model(net.dense(net.dense(net.reshape(hidden, 1, 128), 32, activation=RELU), 4))


@pytest.mark.parametrize(("spread", "port"), [(1, "int8"), (15, "int16"), (100, "float32")])
def test_auto_spends_arena_on_int16_only_where_the_task_needs_it(spread, port):
    net = Net(samples=64)
    model = sensor(net, spread)
    result = ai_quant.quantize(model, "auto", net.data, task={"*": "values"}, **MICRO)
    assert litert.port_types(result)[0] == port and litert.worst_snr(model, result, net.data) > 28
    assert ("bytes of arena on int16" in str(result)) == (port == "int16")
    if port == "int8":
        assert {len(op.inputs[1].scale) for op in litert.ops(result, "FULLY_CONNECTED")} == {1}
    assert quantized(model, result.recipe, net.data) == result.quantized_model


@pytest.mark.parametrize("target", ["tflite-micro", "cmsis-nn"])
@pytest.mark.parametrize("gathered", ["int8", "float32"])
def test_an_op_without_int16_bars_it_for_no_other_op_of_a_loop(target, gathered):
    net = Net(samples=32)
    table = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    shapes, types = [(), (1, 8), (6, 1, 8)], ["int32", "float32", "float32"]
    operands = np.int32(0), np.zeros((1, 8), np.float32), net.feed("x", shapes[2])
    net.end(net.op("WHILE", *operands, options=table, out=types, shapes=shapes)[1], signature="main")
    for name in "cb":
        count, state, steps = (
            net.argument(f"{name}{i}", *pair) for i, pair in enumerate(zip(shapes, types, strict=True))
        )
        if name == "c":
            net.end(net.op("LESS", count, np.int32(6), out="bool"))
    row = net.op("GATHER", steps, count, options=options("Gather"))
    state = net.op("TANH", net.binary("ADD", net.dense(row), net.dense(state)))
    net.end(net.binary("ADD", count, np.int32(1), out="int32"), state, steps)
    target = {"version": 1, "name": "own", "extends": target, "integer_only": gathered == "int8"}
    result = ai_quant.tune(net.model(), net.data, max_size="1MB", target=target, effort="quick")
    types = {op.kind: op.outputs[0].dtype for op in litert.ops(result, "GATHER", "FULLY_CONNECTED", "TANH")}
    assert types == {"GATHER": gathered, "FULLY_CONNECTED": "int16", "TANH": "int16"}
