"""The ops inside a loop are choices of their own."""

import numpy as np
import pytest

import ai_quant
from ai_quant.search import estimators
from tests.support import litert, outside
from tests.support.fast import quantized
from tests.support.nets import Net, options

STEPS, WIDTH, GATES = 100, 8, 512


def integrator():
    """A state that adds up small steps, which int8 would round away, from wide layers that int8 does not harm."""
    net = Net(samples=32)
    table = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    shapes, types = [(), (1, WIDTH), (1, WIDTH)], ["int32", "float32", "float32"]
    operands = np.int32(0), np.zeros(shapes[1], np.float32), net.feed("x", shapes[2])
    net.end(net.op("WHILE", *operands, options=table, out=types, shapes=shapes)[1], signature="main")
    for name in "cb":
        count, state, x = (net.argument(f"{name}{i}", *pair) for i, pair in enumerate(zip(shapes, types, strict=True)))
        if name == "c":
            net.end(net.op("LESS", count, np.int32(STEPS), out="bool"))
    step = net.dense(net.op("TANH", net.dense(x, GATES)), WIDTH)
    net.end(net.binary("ADD", count, np.int32(1), out="int32"), net.binary("ADD", state, step), x)
    return net.model(), net.data


def float_types(result):
    return [
        op.outputs[0].dtype for op in litert.ops(result, "FULLY_CONNECTED", "ADD") if op.outputs[0].dtype != "int32"
    ]


@pytest.fixture(scope="module")
def mixed():
    model, data = integrator()
    return model, data, ai_quant.quantize(model, "auto", data, target="tflite-micro", task={"*": "values"})


def test_auto_keeps_the_layers_of_a_loop_in_int8_and_its_state_in_int16(mixed):
    model, data, result = mixed
    assert float_types(result) == ["int8", "int8", "int16"]
    plain = quantized(model, "static_wi8_ai8", data, target="tflite-micro")
    assert litert.worst_snr(model, result, data) > 30 > 20 > litert.worst_snr(model, plain, data)
    assert quantized(model, result.recipe, data) == result.quantized_model


def test_tflite_micro_computes_the_mixed_loop(mixed):
    model, data, result = mixed
    (expected,) = litert.run(model, data).values()
    (outcome,) = outside.judged("tflite-micro", [(result.quantized_model, data)])
    assert litert.snr_db(expected.ravel(), outcome.outputs[0]) > 30


@pytest.mark.parametrize("target", ["tflite-micro", "cpu"])
def test_tune_measures_each_op_of_a_loop(target, monkeypatch):
    found = []
    probe = estimators.probe
    monkeypatch.setattr(estimators, "probe", lambda *given: found.append((*given[2:4], probe(*given))) or found[-1][2])
    model, data = integrator()
    result = ai_quant.tune(model, data, min_snr=30, target=target, effort="quick")
    assert litert.worst_snr(model, result, data) > 29
    ((groups, probes, noises),) = found
    inner = [
        (groups[own.group].ops[0].kind, own, noise)
        for own, (noise,) in zip(probes, noises, strict=True)
        if groups[own.group].host
    ]
    assert any(own.lowered for _, own, _ in inner) and all(noise > 0 for *_, noise in inner)
    rounded = {kind: noise for kind, own, noise in inner if not own.lowered}
    assert rounded["ADD"] > 30 * max(rounded["FULLY_CONNECTED"], rounded["TANH"])
