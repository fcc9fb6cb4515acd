"""What `restructure` does to residual streams and to attention."""

import numpy as np
import pytest

import ai_quant
from ai_quant.pipeline.restructure.rotation import rotated
from tests.pipeline.equalization.test_recovery import STATIC, gain, norm, recovered_float
from tests.support import litert, rules
from tests.support.nets import Net, ints, options

WIDTH = 64
FORMS = ["layer", "rms", "keras", "divided", "pytorch", "summed"]


def block(net, stream, form, gains=None):
    hidden = net.op("GELU", net.dense(norm(net, stream, form), WIDTH), options=options("Gelu"))
    written = net.dense(hidden, WIDTH, name="written")
    return net.binary("ADD", stream, written if gains is None else net.binary("MUL", written, gains))


def encoder(form="pytorch", entry="layer", ending="layer", gains=None, huge_token=1, **fields):
    """Three blocks on a stream with a huge channel, whose first token may be huge too."""
    net = Net(samples=32)
    sizes = np.where(np.arange(WIDTH) == 3, 6, 1).astype(np.float32)
    if entry == "table":
        ids = net.feed("ids", values=net.random.integers(0, 50, (32, 1, 16), dtype=np.int32))
        stream = net.op("GATHER", net.normal(50, WIDTH) * sizes, ids, options=options("Gather"))
    else:
        stream = net.dense(net.feed("x", (1, 16, 32), **fields), weights=net.normal(WIDTH, 32, scale=0.3))
        stream = net.op("TANH", stream) if entry == "other" else stream
    positions = net.normal(1, 16, WIDTH) * sizes
    positions[0, 0] *= huge_token
    stream = net.binary("ADD", stream, positions)
    for _ in range(3):
        stream = block(net, stream, form, gains)
    normal = norm(net, stream, form)
    outputs = {"layer": lambda: [net.dense(normal)], "norm": lambda: [normal], "stream": lambda: [normal, stream]}
    return net.model(*outputs[ending]()), net.data


def is_rotated(result):
    return any("rotat" in reason for row in result.report.explanation.ops for reason in row.reasons)


@pytest.mark.parametrize("width", [64, 96, 385])
def test_a_rotation_keeps_lengths_and_spreads_each_channel(width):
    matrix = rotated(np.eye(width, dtype=np.float32))
    assert np.allclose(matrix @ matrix.T, np.eye(width), atol=1e-5)
    assert np.abs(matrix).max() < 1.42 / np.sqrt(width)


@pytest.mark.parametrize(
    "variant",
    [
        *({"form": form} for form in FORMS),
        {"entry": "table"},
        {"entry": "other"},
        {"ending": "norm", "form": "keras"},
        {"gains": np.linspace(-1, 1, WIDTH, dtype=np.float32)},
        {"form": "layer", "shape_signature": (-1, 16, 32)},
    ],
    ids=lambda variant: "-".join(f"{key}={value}"[:16] for key, value in variant.items()),
)
def test_a_rotated_stream_keeps_its_function_and_wins_accuracy(variant):
    model, data = encoder(**variant)
    assert litert.worst_snr(model, recovered_float(model, data, "restructure"), data) > 80
    result = ai_quant.quantize(model, STATIC, data, recovery="restructure")
    plain = ai_quant.quantize(model, STATIC, data)
    assert is_rotated(result) and not litert.float_ops(result)
    # Where an op has no int8 kernel, the plain model keeps it float, and so is no fair baseline.
    floor = 26 if litert.float_ops(plain) else litert.worst_snr(model, plain, data) + 3
    assert litert.worst_snr(model, result, data) > floor


@pytest.mark.parametrize("obstacle", ["output", "excluded", "dynamic"])
def test_a_stream_that_something_else_depends_on_is_not_rotated(obstacle):
    model, data = encoder(ending="stream" if obstacle == "output" else "layer")
    recipes = {"excluded": [rules.static(), rules.skip("^dense")], "dynamic": [rules.dynamic()]}
    result = ai_quant.quantize(model, recipes.get(obstacle, STATIC), data, recovery="restructure")
    assert not is_rotated(result)


@pytest.mark.parametrize("name", ["written", "add_32", "written_58", "add_59", "written_85"])
def test_a_tensor_with_an_override_keeps_its_values_and_its_range(name):
    """The stream before it or after it may still be rotated."""
    model, data = encoder()
    overrides = {name: {"min": -40, "max": 40}}
    result = ai_quant.quantize(model, STATIC, data, recovery="restructure", overrides=overrides)
    (tensor,) = (op.outputs[0] for op in litert.ops(result) if op.outputs[0].name == name)
    assert tensor.scale == pytest.approx([80 / 255])
    layers = ai_quant.compare(model, result.quantized_model, data).to_json()["layers"]
    (snr,) = (layer["snr_db"] for layer in layers if layer["name"] == name)
    assert snr > 15  # the values in another basis would have -3 dB
    assert litert.worst_snr(model, recovered_float(model, data, "restructure", overrides=overrides), data) > 80


@pytest.mark.parametrize("form", ["keras", "layer", "pytorch"])
def test_a_stream_may_start_from_the_last_norm_of_another(form):
    net = Net(samples=16)
    stream = net.dense(net.feed("x", (1, 16, 32)), WIDTH)
    for _ in range(2):
        stream = norm(net, block(net, block(net, net.binary("ADD", stream, net.normal(WIDTH)), form), form), form)
    model = net.model(net.dense(stream))
    recovered = recovered_float(model, net.data, "restructure")
    assert litert.kinds(recovered).count("REDUCE_MAX") == 5  # one reads what has yet to enter the second stream
    assert litert.worst_snr(model, recovered, net.data) > 80


@pytest.mark.parametrize(("size", "rotates"), [(2e-4, True), (2e-5, False)])
def test_a_first_norm_that_feels_its_epsilon_a_little_does_not_keep_the_stream_from_rotating(size, rotates):
    net = Net(samples=16)
    stream = net.dense(net.feed("x", (1, 16, 32)), weights=net.normal(WIDTH, 32, scale=0.3 * size), bias=None)
    stream = block(net, stream, "pytorch")
    model = net.model(net.dense(norm(net, stream, "pytorch")))
    assert is_rotated(ai_quant.quantize(model, STATIC, net.data, recovery="restructure")) == rotates
    assert litert.worst_snr(model, recovered_float(model, net.data, "restructure"), net.data) > 30


def test_a_huge_token_needs_int16_only_on_the_stream():
    model, data = encoder(huge_token=100)
    plain, result = (
        ai_quant.quantize(model, STATIC, data, recovery="restructure", int16_share=s, allow_inaccurate=True)
        for s in (0, 0.45)
    )
    assert litert.worst_snr(model, result, data) > litert.worst_snr(model, plain, data) + 8
    assert {op.outputs[0].dtype for op in litert.ops(result, "GELU")} == {"int8"}
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


def test_compare_leaves_out_the_tensors_that_are_rotated():
    model, data = encoder()
    result = ai_quant.quantize(model, STATIC, data, recovery="restructure")
    layers = ai_quant.compare(model, result.quantized_model, data).to_json()["layers"]
    snrs = [layer["snr_db"] for layer in layers]
    assert len(snrs) > 4 and min(snrs) > 20


def attention(transposed, keys=192, key_offset=0.0, value_offset=0.0, splits_channels=True):
    """Two heads. The offsets are the sizes of the biases, which are the same for all tokens."""
    net = Net(samples=16)
    x = net.feed("x", (1, keys, 16))

    def heads(offset, order, splits_channels=True):
        made = net.dense(x, weights=net.normal(16, 16, scale=0.25), bias=net.normal(16, scale=offset))
        if not splits_channels:
            return net.reshape(made, 2, 8, keys)
        return net.op("TRANSPOSE", net.reshape(made, keys, 2, 8), ints(*order))

    rows, columns = (1, 0, 2), (1, 2, 0)
    scores = net.matmul(heads(0, rows), heads(key_offset, rows if transposed else columns, splits_channels), transposed)
    probabilities = net.softmax(net.reshape(net.binary("MUL", scores, 2.0), 1, 2, keys, keys))
    values = heads(value_offset, columns if transposed else rows)
    return net.model(net.matmul(net.reshape(probabilities, 2, keys, keys), values, transposed)), net.data


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("offsets", [{"key_offset": 20, "keys": 8}, {"value_offset": 1}], ids=["keys", "values"])
def test_centred_attention_keeps_its_function_and_wins_accuracy(transposed, offsets):
    model, data = attention(transposed, **offsets)
    assert litert.worst_snr(model, recovered_float(model, data, "restructure"), data) > 80
    assert gain(model, data, "restructure")[0] > 5


def test_keys_whose_channels_mix_with_their_tokens_are_not_centred():
    model, data = attention(False, keys=8, key_offset=3, splits_channels=False)
    assert litert.worst_snr(model, recovered_float(model, data, "restructure"), data) > 80


@pytest.mark.parametrize("settings", [{}, {"recovery": "restructure"}, {"target": "xnnpack"}], ids=str)
def test_xnnpack_takes_the_products_of_attention(settings):
    model, data = attention(False, keys=8, key_offset=0.1, value_offset=2)
    assert "BATCH_MATMUL" in ai_quant.quantize(model, STATIC, data, target="tflite-micro").report.check.outside_xnnpack
    result = ai_quant.quantize(model, STATIC, data, **settings)
    assert "BATCH_MATMUL" not in result.report.check.outside_xnnpack
    assert litert.worst_snr(model, result, data) > 28


def test_ranges_spare_a_class_token_that_is_larger_than_the_others():
    net = Net(samples=32)
    values = net.normal(32, 1, 2048, 16)
    values[:, :, 0] *= 3
    hidden = net.dense(net.dense(net.feed("x", values=values), 16), 16)
    token = net.op("SLICE", hidden, ints(0, 0, 0), ints(1, 1, 16), options=options("Slice"))
    assert gain(net.model(net.dense(token)), net.data, "ranges", io="float")[0] > -1.5
