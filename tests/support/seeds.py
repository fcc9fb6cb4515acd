"""Sound models, each with samples, for the fuzzer to damage."""

import json
from dataclasses import replace

import numpy as np

from ai_quant.data.sources.synthetic.calls import SyntheticCalls
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from benchmarks.outside import PROJECT, SHARED
from tests.end_to_end.test_control_flow import branch, loop
from tests.litert.model.test_model_files import with_labels
from tests.pipeline.passes.test_passes import sparse_model
from tests.support import op_cases
from tests.support.damaged import language_model
from tests.support.fast import quantized
from tests.support.nets import RELU, Net, options, two_layers

_MAX_OUTSIDE_BYTES = 60_000


def single_ops():
    for case in op_cases.CASES:
        net = Net(samples=2)
        yield case, op_cases.build(net, case), net.data


def networks():
    """Between them they reach every pass."""
    yield "loop", *loop(passes_weights=True)
    yield "branch", *branch(True)
    yield "sparse", *sparse_model(blocked=True)
    yield "language", *language_model()
    yield "labelled", with_labels(two_layers()[0]), two_layers()[1]
    for maker in (_vision, _attention, _trained):
        net = Net(samples=2)
        yield maker.__name__[1:], net.model(maker(net)), net.data
    net = Net(samples=2)
    model = net.model(_vision(net))
    for recipe in ("fp16", "weight_only_wi8_afp32", "dynamic_wi8_afp32", "static_wi8_ai8"):
        yield recipe, quantized(model, recipe, net.data), net.data
    yield "blocks", quantized(two_layers()[0], "dynamic_wi4b32_afp32"), two_layers()[1]
    yield "unsigned", model_bytes(replace(read_model(model), signatures=())), net.data


def outside_models():
    for path in sorted(SHARED.glob("models/*/*.tflite")):
        if path.stat().st_size < _MAX_OUTSIDE_BYTES and path.stem != "embedding_lookup":
            (_, feed), *_ = SyntheticCalls.plain(read_model(path))
            yield path.stem, path.read_bytes(), {name: value[None] for name, value in feed.items()}


def _vision(net):
    x = net.conv(net.op("PAD", net.feed("x", (1, 8, 8, 3)), np.array([[0, 0], [1, 1], [1, 1], [0, 0]], np.int32)))
    x = net.op("RELU", net.binary("ADD", net.binary("MUL", x, net.normal(8)), net.normal(8)))
    x = net.op("PRELU", net.binary("ADD", x, net.depthwise(x, activation=RELU)), net.normal(1, 1, 8))
    x = net.concat(net.pool("MAX_POOL_2D", x), net.conv(x, stride=2))
    return net.softmax(net.dense(net.reshape(net.reduce("MEAN", net.transpose_conv(x), 1, 2), 1, 4)))


def _attention(net):
    x = net.feed("x", (1, 4, 32))
    weights = net.op("TRANSPOSE", net.reshape(net.const(net.normal(1024)), 32, 32), np.array([1, 0], np.int32))
    scores = net.binary("DIV", net.matmul(net.dense(x, weights=weights), x, transposed=True), 4.0)
    mask = np.triu(np.full((1, 4, 4), -1e9, np.float32), 1)
    return net.matmul(net.softmax(net.binary("ADD", scores, mask)), x)


def _trained(net):
    def fake(x):
        return net.op("FAKE_QUANT", x, options=options("FakeQuant", min=-2.0, max=2.0, numBits=8))

    return fake(net.dense(fake(net.feed("x", (1, 16))), weights=fake(net.const(net.normal(8, 16)))))


def full_recipes():
    """For the vision model. Between them they use most keys of the object form."""
    static, dynamic = (
        json.loads((PROJECT / f"recipes/{n}.json").read_text()) for n in ("static_wi8_ai8", "dynamic_wi8_afp32")
    )
    static, dynamic = (recipe["rules"] if isinstance(recipe, dict) else recipe for recipe in (static, dynamic))
    skip = {"regex": "dense", "operation": "FULLY_CONNECTED", "algorithm_key": "no_quantize", "after": "x"}
    overrides = {
        "x": {"scale": 0.01, "zero_point": 3},
        "dense/weights": {"axis": 0, "type": "int8", "symmetric": True},
        "mean": {"min": -1.0, "max": 1.0, "min_real_range": 0.1},
    }
    custom = {
        "Mine": {
            "inputs": {"0": {"type": "int8"}, "1": {"axis": 0}, "2": {"bias_of": [0, 1]}},
            "outputs": {"0": {"same_as": {"input": 0}}},
        }
    }
    target = json.loads((PROJECT / "ai_quant/litert/targets/tflite-micro.json").read_text())
    target["ops"] = dict(list(target["ops"].items())[:6])
    recipes = [
        {
            "rules": [*static, skip],
            "masks": "everywhere",
            "mask_floor": -100,
            "rewrites": "all",
            "memory": "50MB",
            "bias_scale_factor": 1.0,
            "state": {},
        },
        {"rules": static, "overrides": overrides, "adjust_convolutions": True, "recovery": ["equalize"]},
        {
            "rules": static,
            "format": "qdq",
            "overrides": overrides,
            "export_only": True,
            "qdq": {"biases": "int32", "axes": {"CONV_2D": 0}, "no_output_pair": ["ADD"]},
        },
        {"rules": static, "target": target, "custom_ops": custom},
        {
            "rules": [
                {**dynamic[0], "algorithm_key": "HADAMARD_ROTATION"},
                {**dynamic[0], "regex": "conv", "algorithm_key": "OCTAV"},
            ]
        },
    ]
    return [{"version": 1, **recipe} for recipe in recipes]
