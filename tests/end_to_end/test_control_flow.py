"""Loops, branches, composites, variables, and state that the caller feeds back."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import DataError
from ai_quant.litert.model.schema import schema
from ai_quant.litert.runtime.session import Session
from tests.support import litert, op_cases, rules
from tests.support.nets import Net, ints, options

STATIC = ["static_wi8_ai8", "static_wi8_ai16"]
ALL = [*STATIC, "auto", "dynamic_wi8_afp32", "weight_only_wi8_afp32", "fp16"]


def loop(counter="int32", passes_weights=False, signature="main"):
    """Five rounds that each halve the state, so the first round has the widest range."""
    net = Net()
    weights = np.linalg.qr(net.normal(16, 16))[0].astype(np.float32) / 2
    shapes, types = [(), (1, 16), (16, 16)][: 2 + passes_weights], [counter, "float32", "float32"][: 2 + passes_weights]
    operands = [np.zeros((), counter), net.dense(net.feed("x", (1, 16)), 16), weights][: len(shapes)]
    table = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    net.end(net.dense(net.op("WHILE", *operands, options=table, out=types, shapes=shapes)[1]), signature=signature)
    step = np.ones((), counter) if counter == "int32" else np.float32(0.001)
    count, *_ = (net.argument(f"c{i}", *pair) for i, pair in enumerate(zip(shapes, types, strict=True)))
    net.end(net.op("LESS", count, np.asarray(step * 4.5 + (counter == "int32"), counter), out="bool"))
    count, state, *passed = (net.argument(f"b{i}", *pair) for i, pair in enumerate(zip(shapes, types, strict=True)))
    state = net.dense(state, weights=passed[0] if passed else weights, name="inner")
    net.end(net.binary("ADD", count, step, out=counter), state, *passed)
    return net.model(), net.data


@pytest.mark.parametrize("signature", ["main", None])
def test_every_iteration_is_calibrated(signature):
    model, data = loop(signature=signature)
    ranges = ai_quant.calibrate(model, data).ranges
    assert ranges["b1"] == pytest.approx(ranges["dense"])
    last_iteration = ranges[litert.ops(model, "WHILE")[0].outputs[1].name]
    assert ranges["inner"][1] > 2 * last_iteration[1]


def test_a_result_of_a_loop_that_nothing_reads_is_not_observed(monkeypatch):
    model, data = loop(passes_weights=True)
    unread = litert.ops(model, "WHILE")[0].outputs[2].name
    monkeypatch.setattr(Session, "activation", lambda *_: np.float32([1e9]))  # as memory that was never written
    assert ai_quant.calibrate(model, data).ranges[unread] == (0, 0)


@pytest.mark.parametrize("recipe", ALL)
@pytest.mark.parametrize("counter", ["int32", "float32"])
@pytest.mark.parametrize("passes_weights", [False, True])
def test_while(recipe, counter, passes_weights):
    model, data = loop(counter, passes_weights)
    result = ai_quant.quantize(model, recipe, data)
    assert litert.worst_snr(model, result, data) > 25
    inner = next(op for op in litert.ops(result, "FULLY_CONNECTED", "CONV_2D") if op.subgraph == 2)
    if recipe.startswith("static"):
        (op,) = litert.ops(result, "WHILE")
        assert op.inputs[0].dtype == counter  # a float counter is never rounded
        assert (
            op.inputs[1].qparams
            == op.outputs[1].qparams
            == inner.inputs[0].qparams
            == inner.outputs[0].qparams
            != ((), ())
        )
    assert inner.inputs[1].dtype == "int8" or "DEQUANTIZE" in litert.kinds(result)


def test_a_float_loop_around_an_integer_body():
    model, data = loop()
    result = ai_quant.quantize(model, [rules.static(), rules.skip(operation="WHILE")], data)
    assert litert.float_ops(result) == ["WHILE"]
    assert litert.worst_snr(model, result, data) > 25


def branch(takes_both):
    net = Net()
    flag = net.feed("flag", values=(np.arange(net.sample_count) % 2 * takes_both == 0).reshape(-1, 1))
    table = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    y = net.op("IF", flag, net.feed("x", (1, 16)), net.normal(8, 16, scale=0.3), options=table, shapes=[(1, 8)])
    net.end(net.dense(y), signature="main")
    net.end(net.op("TANH", net.dense(net.argument("t", (1, 16)), weights=net.argument("tw", (8, 16)))))
    net.end(net.dense(net.argument("e", (1, 16)), weights=net.argument("ew", (8, 16)), name="otherwise"))
    return net.model(), net.data


@pytest.mark.parametrize("recipe", ALL)
def test_if(recipe):
    model, data = branch(takes_both=True)
    result = ai_quant.quantize(model, recipe, data)
    assert litert.worst_snr(model, result, data) > 30
    assert bool(litert.float_ops(result)) != recipe.startswith(("static", "auto"))


def test_a_branch_that_no_sample_took_keeps_float_activations():
    model, data = branch(takes_both=False)
    result = ai_quant.quantize(model, "static_wi8_ai8", data)
    assert '"otherwise": no calibration sample reached it' in result.warnings[0]
    assert litert.worst_snr(model, result, data) > 25


def composite(calls=1):
    net = Net()
    y = net.feed("x", (2, 16))
    mask = np.float32([[0] * 12 + [-1e9] * 4])
    for _ in range(calls):
        table = schema.StableHLOCompositeOptionsT("mine.block", 1, [0], 0, 1)
        y = net.op("STABLEHLO_COMPOSITE", y, mask, options=table, shapes=[(2, 16)], name="block")
    net.end(net.dense(y), signature="main")
    scores = net.dense(net.argument("inner", (2, 16)), 16, name="scores")
    net.end(net.softmax(net.binary("ADD", scores, net.argument("mask", (1, 16)))))
    return net.model(), net.data


@pytest.mark.parametrize("recipe", ALL)
@pytest.mark.parametrize("calls", [1, 2])
def test_composite(recipe, calls):
    model, data = composite(calls)
    result = ai_quant.quantize(model, recipe, data, allow_inaccurate=True)
    assert litert.worst_snr(model, result, data) > 30
    assert recipe == "auto" or bool(litert.float_ops(result)) != recipe.startswith("static")


def test_the_body_of_an_excluded_composite_stays_float():
    model, data = composite()
    result = ai_quant.quantize(model, [rules.static(), rules.skip("block")], data)
    assert litert.float_ops(result) == ["STABLEHLO_COMPOSITE", "FULLY_CONNECTED", "ADD", "SOFTMAX"]
    assert litert.worst_snr(model, result, data) > 30


def variable():
    net = Net()

    def handle():
        return net.op("VAR_HANDLE", options=options("VarHandle", sharedName="memory"), out="resource", shapes=[()])

    net.op("CALL_ONCE", options=options("CallOnce", initSubgraphIndex=1), out=[], shapes=[])
    memory = handle()
    old = net.op("READ_VARIABLE", memory, shapes=[(1, 8)], name="old")
    new = net.binary("ADD", net.binary("MUL", old, 0.5), net.dense(net.feed("x", (1, 16))))
    net.op("ASSIGN_VARIABLE", memory, new, out=[], shapes=[])
    net.end(net.dense(new), signature="main")
    net.op("ASSIGN_VARIABLE", handle(), np.full((1, 8), 2, np.float32), out=[], shapes=[])
    net.end()
    return net.model(), net.data


@pytest.mark.parametrize("recipe", STATIC)
def test_a_variable_has_one_scale(recipe):
    model, data = variable()
    result = ai_quant.quantize(model, recipe, data)
    accesses = [(op.inputs + op.outputs)[1] for op in litert.ops(result, "READ_VARIABLE", "ASSIGN_VARIABLE")]
    assert len(accesses) == 3 and len({tensor.qparams for tensor in accesses}) == 1
    assert not litert.float_ops(result)
    assert litert.worst_snr(model, result, data) > 30


def test_one_float_access_keeps_the_whole_variable_float():
    model, data = variable()
    result = ai_quant.quantize(model, [rules.static(), rules.skip("old")], data)
    assert {op.inputs[1].dtype for op in litert.ops(result, "ASSIGN_VARIABLE")} == {"float32"}
    assert litert.worst_snr(model, result, data) > 30


def test_stacked_lstms_are_all_integer():
    net = Net()
    model = net.model(net.dense(op_cases.lstm(net, op_cases.lstm(net))))
    result = ai_quant.quantize(model, "static_wi8_ai8", net.data)
    assert not litert.float_ops(result)
    assert litert.worst_snr(model, result, net.data) > 28


def streaming(source, result):
    net = Net(samples=40)
    x, state = net.feed("x", (1, 16), 0, 1), net.feed(source, (1, 8), 0, 0)
    new = net.binary("ADD", net.binary("MUL", state, 0.9), net.dense(x))
    return net.model(y=net.dense(new, 4), **{result: new}), net.data["x"]


@pytest.mark.parametrize(
    ("source", "result", "named"),
    [("state_in", "state_out", False), ("h", "new_h", False), ("cache_0", "output_1", False), ("arg1", "out1", True)],
)
def test_state_is_fed_back_while_calibrating_and_has_one_scale(source, result, named):
    model, frames = streaming(source, result)
    small = ai_quant.quantize(model, "static_wi8_ai8", frames, state={source: result} if named else None)
    ports = {port.name: (port.scale, port.zero_point) for port in small.report.ports}
    assert ports[source] == ports[result]
    feeds = [lambda last, x=x: {"x": x, source: last[result] if last else np.zeros((1, 8), np.float32)} for x in frames]
    assert litert.worst_snr(model, small, feeds) > 28


def test_unknown_state_is_named():
    model, frames = streaming("arg1", "out1")
    with pytest.raises(DataError, match='no array for the input "x"'):
        ai_quant.calibrate(model, frames)
    with pytest.raises(DataError, match='did you mean "out1"'):
        ai_quant.calibrate(model, frames, state={"arg1": "out2"})
    with pytest.raises(DataError, match="differs"):
        ai_quant.calibrate(model, frames, state={"arg1": "y"})


def test_signatures_share_weights_and_one_scale_for_their_cache():
    net, weights, data = Net(), None, {}
    for key, tokens, span in (("prefill", 4, 1), ("decode", 1, 3)):
        weights = net.alias(weights) if weights is not None else net.const(net.normal(8, 16, scale=0.3))
        x, cache = net.feed("x", (1, tokens, 16), -span, span), net.feed("kv", (1, 6, 8), 0, 0)
        keys = net.dense(x, weights=weights, bias=None)
        cache = net.op("DYNAMIC_UPDATE_SLICE", cache, keys, ints(0, 4 - tokens + (tokens == 1), 0))
        net.end(y=net.matmul(keys, cache, transposed=True), kv=cache, signature=key)
        data[key] = dict(net.data)
    model = net.model()
    result = ai_quant.quantize(model, "static_wi8_ai8", {key: {"x": arrays["x"]} for key, arrays in data.items()})
    caches = [(port.scale, port.zero_point) for port in result.report.ports if port.name == "kv"]
    assert len(caches) == 4 and len(set(caches)) == 1
    assert len({op.inputs[1].buffer for op in litert.ops(result, "FULLY_CONNECTED")}) == 1
    assert min(litert.worst_snr(model, result, arrays, key) for key, arrays in data.items()) > 25
