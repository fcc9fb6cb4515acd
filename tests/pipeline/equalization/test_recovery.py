import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ai_quant
from ai_quant.data.augmentation import augmented
from ai_quant.data.subset import spread_subset
from ai_quant.errors import InterpreterError, NothingToQuantizeError, PlanError, RecipeError
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.pooling import pooled_tensors
from ai_quant.pipeline.build import prepare
from ai_quant.pipeline.calibration.channel_statistics import ChannelObserver
from ai_quant.pipeline.reconstruction.layer_solver import Rows, bias_shift, gather_rows, matrix_of
from ai_quant.recipes.settings import RECOVERY_STEPS
from benchmarks.coverage import OWN_SAMPLES, few_samples
from benchmarks.tools.samples import samples_for
from tests.end_to_end import test_random_graphs as random_graphs
from tests.support import litert, outside, rules
from tests.support.fast import open_job
from tests.support.nets import RELU, RELU6, SAME, VALID, Net, ints, options

STATIC, BEST = "static_wi8_ai8", "static_wi8_ai8_best"


def uneven(net, x, channels=8, activation=0, name="uneven"):
    """A convolution whose channels differ in size by 24 times."""
    sizes = np.geomspace(1, 1 / 24, channels, dtype=np.float32)
    weights = net.normal(channels, 1, 1, net.shape(x)[-1], scale=0.4) * sizes[:, None, None, None]
    return net.conv(x, channels, 1, weights=weights, bias=0.2 * sizes, activation=activation, name=name)


def evening(net, x, groups=1):
    """A layer to which all channels of `uneven` matter alike."""
    depth = net.shape(x)[-1]
    sizes = np.resize(np.geomspace(1, 24, 8, dtype=np.float32), depth).reshape(groups, 1, 1, 1, -1)
    return net.conv(
        x, 8, 1, weights=(net.normal(groups, 8 // groups, 1, 1, depth // groups) * sizes).reshape(8, 1, 1, -1)
    )


def flattened(net, x):
    flat = net.reshape(net.pool("MAX_POOL_2D", x, 4, 4), 1, 32)
    return net.dense(flat, weights=net.normal(8, 32) * np.tile(np.geomspace(1, 24, 8, dtype=np.float32), 4))


BETWEEN = {
    "nothing": lambda net, x: evening(net, x),
    "grouped": lambda net, x: evening(net, x, groups=2),
    "depthwise": lambda net, x: evening(net, net.op("RELU", net.depthwise(x, bias=False))),
    "prelu": lambda net, x: evening(net, net.op("PRELU", x, net.normal(1, 1, 8, scale=0.3))),
    "pool": lambda net, x: evening(net, net.pool("AVERAGE_POOL_2D", net.pool("MAX_POOL_2D", x))),
    "mean": lambda net, x: evening(net, net.reduce("MEAN", net.op("RELU", x), 1)),
    "residual": lambda net, x: evening(net, net.binary("ADD", x, uneven(net, net.input_image))),
    "concat": lambda net, x: evening(net, net.concat(x, uneven(net, net.input_image))),
    "pad": lambda net, x: evening(net, net.op("PAD", x, ints(0, 0, 1, 1, 1, 1, 8, 0).reshape(4, 2))),
    "gate": lambda net, x: evening(net, net.binary("MUL", net.op("LOGISTIC", net.conv(net.input_image)), x)),
    "flatten": flattened,
}


def image_net(samples=32):
    net = Net(samples=samples)
    net.input_image = net.feed("x", (1, 8, 8, 8))
    return net


def gain(model, data, steps, recipe=STATIC, **more):
    """In dB on samples that recovery has not seen, with the recovered model."""
    seen, unseen = ({name: values[part::2] for name, values in data.items()} for part in (0, 1))
    plain, result = (
        ai_quant.quantize(model, recipe, seen, recovery=own, **more, allow_inaccurate=True) for own in ("none", steps)
    )
    return litert.worst_snr(model, result, unseen) - litert.worst_snr(model, plain, unseen), result


def recovered_float(model, data, steps, **settings):
    job, recipe = open_job(model, STATIC, data, recovery=steps, **settings)
    return model_bytes(prepare(job, recipe).graph)


@pytest.mark.parametrize("between", BETWEEN)
def test_equalization_keeps_the_function_and_wins_accuracy(between):
    net = image_net()
    model = net.model(BETWEEN[between](net, uneven(net, net.input_image)))
    assert litert.worst_snr(model, recovered_float(model, net.data, "equalize"), net.data) > 90
    won, result = gain(model, net.data, "equalize")
    assert won > 4
    assert any("equalized" in reason for row in result.report.explanation.ops for reason in row.reasons)


def test_equalization_stays_under_a_relu6():
    net = image_net()
    loud = net.binary("MUL", net.input_image, 9.0)
    model = net.model(evening(net, uneven(net, loud, activation=RELU6)))
    assert litert.worst_snr(model, recovered_float(model, net.data, "equalize"), net.data) > 90
    assert gain(model, net.data, "equalize")[0] > 3


def test_equalization_helps_weights_with_one_scale():
    net = image_net()
    model = net.model(evening(net, uneven(net, net.input_image, activation=RELU)))
    assert gain(model, net.data, "equalize", [rules.weight_only(granularity="TENSORWISE")])[0] > 6


def test_smoothing_moves_outliers_from_a_norms_gain_into_the_weights():
    net = Net(samples=32)
    sizes = np.where(np.arange(64) % 16, 1, 25).astype(np.float32)
    hidden = net.binary("ADD", net.binary("MUL", net.op("TANH", net.feed("x", (1, 16, 64))), sizes), 0.1 * sizes)
    model = net.model(*(net.dense(hidden, weights=net.normal(16, 64) / sizes) for _ in range(2)))
    assert litert.worst_snr(model, recovered_float(model, net.data, "equalize"), net.data) > 90
    assert gain(model, net.data, "equalize")[0] > 10


@pytest.mark.parametrize("obstacle", ["output", "tanh", "override", "excluded"])
def test_what_others_depend_on_is_not_equalized(obstacle):
    net = image_net()
    hidden = uneven(net, net.input_image)
    others = {"output": lambda: [hidden], "tanh": lambda: [net.op("TANH", hidden)]}.get(obstacle, list)()
    model = net.model(evening(net, hidden), *others)
    more = {"overrides": {"uneven": {"min": -3, "max": 3}}} if obstacle == "override" else {}
    recipe = [rules.static(), *[rules.skip("^conv")] * (obstacle == "excluded")]
    plain, result = (ai_quant.quantize(model, recipe, net.data, recovery=own, **more) for own in ("none", "equalize"))
    assert result.quantized_model == plain.quantized_model


def pytorch_norm(net, x):
    """As litert-torch writes it: the statistics have one axis, and gamma and beta are in the next layer."""

    def row_means(values):
        return net.op("MEAN", values, ints(0, 2), options=options("Reducer"))

    mean = row_means(x)
    variance = row_means(net.op("SQUARED_DIFFERENCE", x, net.reshape(mean, 1, 16, 1)))
    gain = net.op("RSQRT", net.binary("ADD", variance, 1e-9))
    shift = net.binary("SUB", np.float32([0]), net.binary("MUL", gain, mean))
    return net.binary("ADD", net.binary("MUL", x, net.reshape(gain, 1, 16, 1)), net.reshape(shift, 1, 16, 1))


def norm(net, x, form):
    if form == "pytorch":
        return pytorch_norm(net, x)
    if form == "summed":
        power = net.binary("MUL", net.reduce("SUM", net.op("SQUARE", x), 2), 1 / 64)
        return net.binary("MUL", x, net.op("RSQRT", power))
    gamma, beta = 1 + net.normal(64, scale=0.1), net.normal(64, scale=0.1)
    mean = net.reduce("MEAN", x, -1)
    centred = x if form == "rms" else net.binary("SUB", x, mean)
    square = net.op("SQUARED_DIFFERENCE", x, mean) if form == "keras" else net.binary("MUL", centred, centred)
    variance = net.binary("ADD", net.reduce("MEAN", square, 2), 1e-9)
    if form == "divided":
        return net.binary("DIV", centred, net.op("SQRT", variance))
    if form != "keras":
        return net.binary("MUL", net.binary("MUL", net.op("RSQRT", variance), centred), gamma)
    factor = net.binary("MUL", net.op("RSQRT", variance), gamma)
    return net.binary("ADD", net.binary("MUL", x, factor), net.binary("SUB", beta, net.binary("MUL", mean, factor)))


@pytest.mark.parametrize("form", ["layer", "rms", "keras", "divided", "pytorch", "summed"])
def test_norms_lose_their_squares(form):
    net = Net()
    values = net.normal(32, 1, 16, 64) * np.geomspace(1, 16, 16, dtype=np.float32)[:, None] + 0.3
    model = net.model(norm(net, net.feed("x", values=values), form))
    assert litert.worst_snr(model, recovered_float(model, net.data, "restructure"), net.data) > 90
    won, result = gain(model, net.data, "restructure")
    assert won > 4 and "L2_NORMALIZATION" in litert.kinds(result) and not litert.float_ops(result)


@pytest.mark.parametrize("twist", ["other axis", "other input", "free batch"])
def test_what_only_looks_like_a_norm_stays(twist):
    net = Net()
    x = net.feed("x", values=net.normal(16, 1, 16, 16) ** 3, shape_signature=(-1, 16, 16))
    axes = {"other axis": [1], "other input": [2], "free batch": [0, 2]}[twist]
    squares = net.binary("MUL", x, x)
    gain = net.op("RSQRT", net.op("MEAN", squares, ints(*axes), options=options("Reducer", keepDims=True)))
    model = net.model(net.binary("MUL", squares if twist == "other input" else x, gain))
    assert "L2_NORMALIZATION" not in litert.kinds(recovered_float(model, net.data, "restructure"))


def test_a_norm_with_a_real_epsilon_or_a_target_without_the_op_stays():
    net = Net()
    tiny = net.model(norm(net, net.feed("x", values=1e-5 * net.normal(16, 1, 16, 64) ** 3), "rms"))
    assert "L2_NORMALIZATION" not in litert.kinds(recovered_float(tiny, net.data, "restructure"))
    net = Net()
    model = net.model(norm(net, net.feed("x", values=net.normal(16, 1, 16, 64) ** 3), "rms"))
    assert "L2_NORMALIZATION" in litert.kinds(recovered_float(model, net.data, "restructure"))
    target = {"version": 1, "name": "mine", "extends": "tflite-micro", "ops": {"L2_NORMALIZATION": False}}
    result = ai_quant.quantize(model, STATIC, net.data, recovery="restructure", target=target)
    assert "L2_NORMALIZATION" not in litert.kinds(result)


@pytest.mark.parametrize("form", ["layer", "rms", "keras"])
@pytest.mark.parametrize("dynamic", [{}, {"shape_signature": (-1, 16, 64)}])
def test_a_huge_channel_is_split_for_its_norm(form, dynamic):
    net = Net()
    values = net.normal(32, 1, 16, 64)
    values[:, :, 0, 5], values[:, :, 1:, 5] = 4, 0  # a first token that one unit answers with a huge value
    weights = net.normal(64, 64, scale=1 / 8)
    weights[9, 5] = 20
    x = net.feed("x", values=values, **dynamic)
    hidden = net.dense(x, weights=weights)
    model = net.model(net.dense(norm(net, hidden, form), weights=net.normal(8, 64) * (np.arange(64) != 9)))
    assert litert.worst_snr(model, recovered_float(model, net.data, "restructure"), net.data) > 80
    won, result = gain(model, net.data, "restructure")
    assert won > 10 and "GATHER" in litert.kinds(result) and not litert.float_ops(result)


def test_a_swish_lets_equalization_pass():
    net = image_net()
    model = net.model(evening(net, net.op("HARD_SWISH", uneven(net, net.input_image))))
    assert litert.worst_snr(model, recovered_float(model, net.data, ["restructure", "equalize"]), net.data) > 90
    assert gain(model, net.data, ["restructure", "equalize"])[0] > 4


def test_a_table_takes_factors_in():
    net = Net(samples=32)
    sizes = np.geomspace(1, 1 / 12, 16, dtype=np.float32)
    rows = net.op(
        "GATHER",
        net.normal(20, 16) * sizes,
        net.feed("ids", values=net.random.integers(20, size=(32, 40), dtype=np.int32)),
        options=options("Gather"),
    )
    model = net.model(net.dense(rows, weights=net.normal(8, 16) / sizes))
    assert litert.worst_snr(model, recovered_float(model, net.data, "equalize"), net.data) > 90
    assert gain(model, net.data, "equalize")[0] > 3


@settings(max_examples=20)
@given(st.integers(0, 999), random_graphs.steps, random_graphs.later_rules)
def test_random_graphs_keep_their_function_and_stay_close(seed, plan, later):
    model, data = random_graphs.build(seed, plan)
    assert litert.worst_snr(model, recovered_float(model, data, ["restructure", "equalize"]), data) > 80
    recipe = [rules.static(), *(rule for rule in later if rule["regex"] != ".*")]
    assert litert.worst_snr(model, ai_quant.quantize(model, recipe, data, recovery=RECOVERY_STEPS), data) > 28


@pytest.mark.parametrize("path", outside.each("models/small/*.tflite"))
def test_every_step_takes_the_small_published_models(path):
    data = few_samples(path)
    try:
        plain = ai_quant.quantize(path, STATIC, data)
    except (NothingToQuantizeError, InterpreterError):
        pytest.skip("it has no static form")
    result = ai_quant.quantize(path, STATIC, data, recovery=RECOVERY_STEPS)
    assert result.report.verdict.status == plain.report.verdict.status
    if plain.report.snr_db is not None:
        # Ranges leave room for new samples, so it is those that must not lose.
        unseen = data if path.stem in OWN_SAMPLES else {name: own[-32:] for name, own in samples_for(path)[0].items()}
        before, after = (litert.worst_snr(path, own, unseen, modes=(True,)) for own in (plain, result))
        assert after > min(before - 3, 60)


def test_a_global_pool_gets_its_own_scale():
    net = image_net()
    model = net.model(net.pool("AVERAGE_POOL_2D", net.conv(net.input_image, bias=np.zeros(8, "f")), 8, 8))
    assert gain(model, net.data, "restructure")[0] > 3


@given(st.data())
@settings(max_examples=25)
def test_gathered_rows_are_what_the_kernel_sees(data):
    draw, net = (lambda *values: data.draw(st.sampled_from(values))), Net()
    x = net.feed("x", (2, draw(7, 8), draw(6, 9), 4))
    window = {"size": draw(1, 2, 3), "stride": draw(1, 2), "padding": draw(SAME, VALID), "dilation": draw(1, 2)}
    if draw(True, False):
        y = net.conv(x, groups=draw(1, 2), bias=np.zeros(8, "f"), **window)
    else:
        y = net.depthwise(x, multiplier=draw(1, 2), bias=False, **window)
    model, graph, sample = net.model(y), net.graph(), net.data["x"][0]
    layer = Layer.of(graph, next(graph.ops()))
    rows = gather_rows(layer, lambda _: (2 * sample, sample), 1)
    expected = litert.run(model, {"x": sample[None]}, xnnpack=False)["y0"].reshape(-1, layer.outputs)
    for found in (rows.errors, rows.inputs @ matrix_of(layer, layer.weights.values()).transpose(0, 2, 1)):
        by_output = found.transpose(1, 0, 2).reshape(expected.shape)
        assert np.sort(by_output, 0) == pytest.approx(np.sort(expected, 0), abs=1e-4)


def smooth_images():
    """Neighbours and channels move together, as in real data."""
    net = Net()
    values = 1 + net.normal(32, 1, 8, 1, 1) + net.normal(32, 1, 1, 8, 8) * 0.2 + net.normal(32, 1, 8, 8, 8) * 0.05
    hidden = net.depthwise(net.conv(net.feed("x", values=values), 16, activation=RELU), activation=RELU)
    return net.model(net.dense(net.conv(hidden, 96, 1, activation=RELU), 16)), net.data


@pytest.mark.parametrize(
    "recipe", [rules.static(bits=4), rules.dynamic(4), rules.weight_only(4), rules.weight_only(4, symmetric=False)]
)
def test_fitting_wins_at_four_bits(recipe):
    model, data = smooth_images()
    bias, both = (gain(model, data, steps, [recipe])[0] for steps in (["bias"], ["rounding", "bias"]))
    assert bias > 1 and both > bias + 3


def test_the_qdq_form_keeps_the_fitted_values_as_floats():
    model, data = smooth_images()
    floats = {"format": "qdq", "qdq": {"weights": "float", "biases": "float"}}
    fused, qdq = (
        ai_quant.quantize(model, STATIC, data, recovery=["rounding", "bias"], **more) for more in ({}, floats)
    )
    _, codes, bias = litert.ops(fused, "FULLY_CONNECTED")[0].inputs
    weights = next(op.inputs[0] for op in litert.ops(qdq, "QUANTIZE") if op.inputs[0].shape == codes.shape)
    scales = np.array(codes.scale, np.float32)[:, None]
    assert np.array_equal(
        weights.data.view("f").reshape(codes.shape), codes.data.view("b").reshape(codes.shape) * scales
    )
    kept = litert.ops(qdq, "FULLY_CONNECTED")[0].inputs[2].data.view("f")
    assert kept / bias.scale == pytest.approx(bias.data.view("i"), abs=0.51)


def test_fitting_sees_hidden_values_beyond_the_outputs_range():
    net = Net(samples=64)
    hidden = net.dense(net.feed("x", (8, 16), 0, 50), 16, activation=RELU)
    model = net.model(net.softmax(net.dense(hidden, weights=net.normal(8, 16, scale=0.01))))
    assert gain(model, net.data, ["rounding", "bias"])[0] > -0.5


def test_shared_weights_stay_one_buffer():
    net = Net()
    x, table = net.feed("x", (4, 32)), net.const(net.normal(32, 32, scale=0.2))
    model = net.model(net.dense(net.dense(x, weights=table, activation=RELU), weights=table))
    result = ai_quant.quantize(model, STATIC, net.data, recovery=RECOVERY_STEPS)
    assert len({op.inputs[1].buffer for op in litert.ops(result, "FULLY_CONNECTED")}) == 1
    assert litert.worst_snr(model, result, net.data) > 30


def test_best_says_what_it_chose_and_its_recipe_gives_the_same_bytes():
    net = image_net()
    model = net.model(evening(net, uneven(net, net.input_image)))
    result = ai_quant.quantize(model, BEST, iter(litert.feeds_of(net.data)))
    assert "equalize" in result.recipe["recovery"] and "recovery by" in result.details()
    assert not litert.float_ops(result) and set(litert.port_types(result)) == {"int8"}
    assert ai_quant.quantize(model, result.recipe, net.data).quantized_model == result.quantized_model


def lead_of_best(model, data, unseen):
    def mean_snr(recipe):
        expected, actual = (
            litert.run(model, unseen),
            litert.run(ai_quant.quantize(model, recipe, data, allow_inaccurate=True), unseen),
        )
        return np.mean([litert.snr_db(expected[name], actual[name]) for name in expected])

    return mean_snr(BEST) - mean_snr(STATIC)


@pytest.mark.parametrize("case", outside.each("cases/*/model.tflite", lambda path: path.parent.name))
def test_best_is_no_worse_than_min_max_on_new_samples(case):
    data, unseen = (dict(np.load(case.parent / f"{name}.npz")) for name in ("calibration", "evaluation"))
    assert lead_of_best(case, data, unseen) > -0.5


@outside.needed
def test_best_rescues_the_face_detector():
    model = outside.model("face_detection_short_range")
    data, unseen = ({name: values[:16] for name, values in side.items()} for side in outside.samples(model))
    assert lead_of_best(model, data, unseen) > 6


def wide_layers(samples):
    """Far more inputs than samples, so a fit can learn its samples by heart."""
    net = Net(samples=samples)
    values = net.normal(samples, 1, 12) @ net.normal(12, 128) + net.normal(samples, 1, 128)
    return net.model(net.dense(net.dense(net.feed("x", values=values), 128, activation=RELU), 16)), net.data


def test_best_prints_the_figure_of_samples_that_it_did_not_fit():
    model, data = wide_layers(128)
    recipe = {"version": 1, "rules": [rules.static(bits=4)], "recovery": "best"}
    result = ai_quant.quantize(model, recipe, {"x": data["x"][:64]})
    assert result.recipe["hold_out"] and "on 8 held-out samples" in result.report.verdict.reason
    assert result.report.snr_db == pytest.approx(litert.worst_snr(model, result, {"x": data["x"][64:]}), abs=1)


@pytest.mark.parametrize(
    ("count", "hold_out", "words"),
    [(32, None, "32 samples that helped"), (3, True, "3 samples that helped"), (16, True, "4 held-out samples")],
)
def test_a_figure_from_fitted_or_few_samples_says_so(count, hold_out, words):
    model, data = wide_layers(count)
    assert words in ai_quant.quantize(model, STATIC, data, recovery="rounding", hold_out=hold_out).report.verdict.reason


def test_best_without_a_winning_step_is_min_max_on_all_samples():
    net = Net(samples=16)
    model = net.model(net.reshape(net.feed("x", (1, 64)), 8, 8))
    result = ai_quant.quantize(model, BEST, iter(litert.feeds_of(net.data)))
    assert result.quantized_model == ai_quant.quantize(model, STATIC, net.data).quantized_model
    assert result.quantized_model == ai_quant.quantize(model, result.recipe, net.data).quantized_model


def test_channels_that_rarely_fire_keep_room_for_new_samples():
    """Each channel of a late layer answers its own kind of input, which a few samples mostly lack."""
    net = Net(samples=256)
    values = np.abs(net.normal(256, 1, 4, 4, 64, scale=0.05))
    for sample in values:
        sample[0, 0, 0, net.random.integers(64, size=2)] += 4
    identity = np.eye(64, dtype=np.float32)[:, None, None]
    hidden = net.conv(net.feed("x", values=values), 64, 1, weights=identity, bias=np.zeros(64, np.float32))
    model = net.model(net.conv(hidden, 8, 1))
    few, unseen = {"x": values[:12]}, {"x": values[12:]}
    plain, result = (ai_quant.quantize(model, STATIC, few, recovery=steps) for steps in ("none", "equalize"))
    assert litert.worst_snr(model, result, unseen) > litert.worst_snr(model, plain, unseen) - 0.5


@pytest.mark.parametrize("shape", [(1, 16, 20, 3), (1, 3, 16, 20)])
def test_few_pictures_get_variants_for_the_fit(shape):
    pictures = [("", {"x": picture}) for picture in Net().normal(4, *shape)]
    found = [feed["x"] for _, feed in augmented(pictures)]
    assert len({picture.tobytes() for picture in found}) == 96 and {picture.shape for picture in found} == {shape}
    assert found[24] is pictures[1][1]["x"] and np.abs(found[25]).max() <= np.abs(found[24]).max()
    assert len(list(augmented([("", {"x": np.zeros((1, 16, 16, 1), np.float32)})]))) == 1


def test_recovery_needs_samples_and_known_steps():
    model, data = smooth_images()
    with pytest.raises(PlanError, match="needs the samples themselves"):
        ai_quant.quantize(model, BEST, stats=ai_quant.calibrate(model, data))
    with pytest.raises(RecipeError, match='"equalize"'):
        ai_quant.quantize(model, STATIC, data, recovery=["equalise"])
    with pytest.raises(RecipeError, match="stand alone"):
        ai_quant.quantize(model, STATIC, data, recovery=["best", "bias"])


def test_a_sketch_keeps_rare_rows_at_their_true_weight():
    random, channel_observer = np.random.default_rng(0), ChannelObserver(1, 1 << 18)
    values = random.standard_normal((50, 1000, 16)).astype(np.float32)
    values[::10, 7, 3] = 300
    for sample in values:
        channel_observer.add("x", sample)
    sketch = channel_observer.channel_statistics()["x"]
    assert len(sketch.rows) - sketch.first_rows <= 1024 and sketch.high[3] >= 300
    assert sketch.power == pytest.approx(np.mean(values**2, (0, 1)), rel=0.3)


def test_the_subset_spans_sorted_data_unless_the_model_has_state():
    samples = [("", {"x": np.array(i)}) for i in range(1000)]
    spread, run = ([int(feed["x"]) for _, feed in spread_subset(samples, is_stream)] for is_stream in (False, True))
    assert spread == list(range(0, 1000, 8)) and run == list(range(128))


def test_a_bias_is_corrected_where_its_relu_is_active():
    """Errors that shrink a result lean one way where it is negative, and the other way where it counts."""
    random = np.random.default_rng(0)
    exact = random.normal(-1, 1, (1, 4096, 1)).astype(np.float32)
    rows = Rows(0.9 * exact, 0.1 * exact, 2048)
    weights = np.ones((1, 1, 1), np.float32)
    assert bias_shift(weights, weights, rows, None) == pytest.approx(-0.1, abs=0.01)
    assert bias_shift(weights, weights, rows, np.zeros(1)) == pytest.approx(0.1 * exact[exact > 0].mean(), abs=0.01)


def test_only_what_reaches_the_outputs_through_a_global_average_is_pooled():
    net = image_net()
    shared = net.conv(net.input_image, name="shared")
    classes = net.dense(net.reduce("MEAN", net.conv(shared, name="averaged"), 1, 2))
    graph = read_model(net.model(classes, net.conv(shared)))
    assert [graph.tensors[i].name for i in pooled_tensors(graph)] == ["averaged"]


def test_few_held_out_pictures_choose_with_their_crops_and_the_report_says_so():
    net = Net()
    model = net.model(evening(net, uneven(net, net.feed("x", (1, 16, 16, 3)))))
    result = ai_quant.quantize(model, BEST, net.data, effort="quick")
    assert "4 held-out samples and their crops" in result.report.explanation.remarks[0]
