"""What the step `ranges` does to the range of each activation."""

import numpy as np
import pytest

import ai_quant
from ai_quant.pipeline.ranges import scale_alignment
from tests.pipeline.equalization.test_recovery import STATIC, gain, image_net
from tests.support import litert
from tests.support.nets import RELU, RELU6, Net, ints, options


@pytest.mark.parametrize("reader", ["LOGISTIC", "TANH", "HARD_SWISH"])
def test_ranges_end_where_the_reader_goes_flat(reader):
    net = image_net()
    bias = np.array([-200, 0, 0, 0, 0, 0, 0, 0], np.float32)
    model = net.model(net.op(reader, net.conv(net.input_image, bias=bias)))
    assert gain(model, net.data, "ranges")[0] > 12


def test_ranges_clip_a_channel_that_nothing_needs_but_never_an_output():
    net = image_net()
    hidden = net.conv(net.input_image, bias=np.array([0] * 7 + [50], np.float32))
    model = net.model(net.conv(hidden, weights=net.normal(8, 3, 3, 8) * (np.arange(8) < 7)))
    won, result = gain(model, net.data, "ranges")
    assert won > 10
    plain = ai_quant.quantize(model, STATIC, {"x": net.data["x"][::2]})
    (ours, _), (observed, _) = (litert.ops(own)[-1].outputs[0].qparams for own in (result, plain))
    assert observed[0] <= ours[0] < 1.2 * observed[0]


def test_ranges_leave_room_for_stronger_samples_than_the_few_that_were_seen():
    net = Net()
    gains = np.exp(0.6 * net.normal(212, 1, 1, 1))
    model = net.model(net.dense(net.dense(net.feed("x", values=gains * net.normal(212, 1, 8, 16)), 16), 16))
    seen, unseen = ({"x": values} for values in np.split(net.data["x"], [12]))
    plain, result = (ai_quant.quantize(model, STATIC, seen, recovery=own, io="float") for own in ("none", "ranges"))
    assert litert.worst_snr(model, result, unseen) > litert.worst_snr(model, plain, unseen) + 3


@pytest.mark.parametrize("average", ["AVERAGE_POOL_2D", "RESIZE_BILINEAR"])
def test_ranges_do_not_clip_what_an_average_reads_to_the_size_of_its_result(average):
    net = image_net()
    hidden = net.conv(net.input_image)
    if average == "AVERAGE_POOL_2D":
        hidden = net.pool(average, hidden, 8, 8)
    else:
        hidden = net.op(
            average, hidden, ints(4, 4), options=options("ResizeBilinear", halfPixelCenters=True), version=3
        )
    assert gain(net.model(net.conv(hidden, size=1)), net.data, "ranges", rewrites="off")[0] > -1


def test_ranges_never_grow_past_what_an_activation_allows():
    net = Net()
    values = np.geomspace(0.5, 3, 16, dtype=np.float32).reshape(-1, 1, 1, 1) * net.normal(16, 1, 8, 16)
    model = net.model(net.dense(net.dense(net.feed("x", values=values), 16, activation=RELU6)))
    result = ai_quant.quantize(model, STATIC, net.data, recovery="ranges")
    assert litert.ops(result)[0].outputs[0].scale[0] <= 6.001 / 255


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("ending", [None, "LOGISTIC"])
def test_a_score_of_one_sign_on_all_samples_keeps_room_for_the_other(sign, ending):
    net = Net()
    values = sign * np.linspace(0.5, 6, 16, dtype=np.float32).reshape(-1, 1, 1) * np.ones(8, np.float32)
    score = net.dense(net.feed("x", values=values), weights=np.full((1, 8), 1 / 8, np.float32))
    result = ai_quant.quantize(
        net.model(net.op(ending, score) if ending else score), STATIC, net.data, recovery="ranges"
    )
    stored = litert.ops(result, "FULLY_CONNECTED")[0].outputs[0]
    ends = (np.array([-128, 127]) - stored.zero_point[0]) * stored.scale[0]
    assert (-sign * ends).max() > 1


def test_a_term_of_a_rectified_sum_ends_where_it_outweighs_the_other():
    net = Net(samples=64)
    x = net.feed("x", (1, 64, 16))
    term = net.dense(x, 16, bias=np.resize(np.float32([0, -60]), 16))
    model = net.model(net.dense(net.binary("ADD", net.dense(x, 16, activation=RELU), term, activation=RELU)))
    won, result = gain(model, net.data, "ranges")
    stored = litert.ops(result, "ADD")[0].inputs[1]
    assert (-128 - stored.zero_point[0]) * stored.scale[0] > -8  # its values go down to -60
    assert won > 3


def residual_stage(kind="ADD", between=None):
    """Six blocks that each turn a stream by 60 degrees, so that the stream and the branches are all equally large."""
    net = Net(samples=64)
    stream = net.conv(net.feed("x", values=net.normal(64, 1, 8, 8, 16)), 16)
    turn = np.kron(np.eye(8), [[0.5, 0.866], [-0.866, 0.5]])
    for _ in range(6):
        basis = np.linalg.qr(net.normal(16, 16))[0]
        change = (basis @ turn @ basis.T - np.eye(16)) * (1 if kind == "ADD" else -1)
        branch = net.conv(stream, 16, 1, weights=change.astype(np.float32).reshape(16, 1, 1, 16))
        stream = net.binary(kind, stream, branch)
        if between == "PRELU":
            stream = net.op(between, stream, np.full((1, 1, 16), 0.9, np.float32))
        elif between:
            stream = net.op(between, stream, options=options("LeakyRelu", alpha=0.9))
    return net.model(net.conv(stream, 16, 1)), net.data


def is_aligned(op):
    ratios = np.array([tensor.scale[0] / op.outputs[0].scale[0] for tensor in op.inputs])
    return np.allclose(ratios, ratios.round(), atol=1e-5)


@pytest.mark.parametrize(("kind", "between"), [("ADD", None), ("SUB", None), ("ADD", "PRELU"), ("ADD", "LEAKY_RELU")])
def test_sums_with_aligned_scales_lose_less(kind, between, monkeypatch):
    model, data = residual_stage(kind, between)
    won, result = gain(model, data, "ranges", rewrites="off")
    assert sum(map(is_aligned, litert.ops(result, kind))) >= 3
    assert any("less to round" in reason for row in result.report.explanation.ops for reason in row.reasons)
    monkeypatch.setattr(scale_alignment, "alignments", lambda candidates: ())
    assert won > gain(model, data, "ranges", rewrites="off")[0] + 0.5


@pytest.mark.parametrize("kind", ["ADD", "SUB"])
def test_a_sum_with_aligned_scales_is_exact_in_litert(kind):
    net = Net()
    model = net.model(net.binary(kind, net.feed("a", (1, 256)), net.feed("b", (1, 256))))
    steps = {"a": 1 / 128, "b": 1 / 64, "y0": 1 / 128}
    overrides = {name: {"scale": step, "zero_point": -7} for name, step in steps.items()}
    result = ai_quant.quantize(model, STATIC, net.data, overrides=overrides)
    data = {name: (net.random.integers(-30, 30, (4, 1, 256)) * steps[name]).astype(np.float32) for name in "ab"}
    assert litert.worst_snr(model, result, data) > 90


def test_a_tensor_that_matters_elsewhere_is_not_coarsened_for_alignment():
    net = Net(samples=64)
    x = net.feed("x", (1, 64, 16))
    fine = net.dense(x, weights=net.normal(16, 16, scale=0.5))
    total = net.binary("ADD", net.dense(x, weights=net.normal(16, 16, scale=1.5)), fine)
    result = ai_quant.quantize(net.model(net.dense(total), net.dense(fine)), STATIC, net.data, recovery="ranges")
    assert not is_aligned(litert.ops(result, "ADD")[0])


def test_alignment_leaves_an_overridden_range_alone():
    model, data = residual_stage()
    name = litert.ops(model, "ADD")[2].outputs[0].name
    result = ai_quant.quantize(model, STATIC, data, recovery="ranges", overrides={name: {"min": -7, "max": 7}})
    assert litert.ops(result, "ADD")[2].outputs[0].scale == pytest.approx([14 / 255])
