"""Each algorithm, judged by LiteRT with and without XNNPACK."""

import json

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import ai_quant
from ai_quant import algorithm_manager, qtyping
from ai_quant.algorithms import groups, mse, octav, products, registry
from ai_quant.algorithms.base import HESSIAN, MU2, Algorithm, WeightFormat, WeightRequest
from ai_quant.base import parallel
from ai_quant.calibrator import Calibrator
from ai_quant.errors import DataError, PlanError, RecipeError
from ai_quant.litert.model.constants import InMemory
from ai_quant.params_generator import ParamsGenerator
from ai_quant.pipeline.calibration import hessians
from ai_quant.quantizer import Quantizer
from ai_quant.recipe_manager import RecipeManager
from tests.support import litert, rules
from tests.support.language import Decoder, layer
from tests.support.nets import Net

ROTATIONS = ("HADAMARD_ROTATION", "DECOMPOSED_HADAMARD_ROTATION")
DATA_AWARE = ("GPTQ", "OSCAR", "layerwise_feedback")
RECOVERY = "dequantized_weight_recovery"
Step = qtyping.QuantTransformation


def under(algorithm, rule, **params):
    rule["op_config"]["weight_tensor_config"]["algorithm_params"] = params
    return rule | {"algorithm_key": algorithm}


def snr(model, recipe, data, **options):
    return litert.worst_snr(model, ai_quant.quantize(model, recipe, data, **options, allow_inaccurate=True), data)


FORMATS = {
    "per tensor": lambda: rules.dynamic(4, "TENSORWISE"),
    "per channel": lambda: rules.dynamic(4),
    "blockwise": lambda: rules.dynamic(4, "BLOCKWISE_32"),
    "2 bits": lambda: rules.dynamic(2),
    "weight-only": lambda: rules.weight_only(4),
    "static": lambda: rules.static(16, 4),
}


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("algorithm", ["OCTAV", "MSE", *ROTATIONS, *DATA_AWARE])
def test_each_algorithm_beats_min_max(algorithm, weight_format):
    model, data = layer()
    gain = snr(model, [under(algorithm, FORMATS[weight_format]())], data) - snr(model, [FORMATS[weight_format]()], data)
    assert gain > (3 if algorithm in DATA_AWARE else 0.1)


def test_gptq_takes_asymmetric_weights_and_the_others_decline_them():
    model, data = layer()
    plain = rules.weight_only(4, operation="FULLY_CONNECTED", symmetric=False)
    assert snr(model, [plain | {"algorithm_key": "GPTQ"}], data) > snr(model, [plain], data) + 6
    for algorithm in ("OCTAV", "MSE", "OSCAR", RECOVERY, *ROTATIONS):
        with pytest.raises(RecipeError, match="only symmetric"):
            ai_quant.quantize(model, [plain | {"algorithm_key": algorithm}], data)


@pytest.mark.parametrize("algorithm", ["OCTAV", "MSE"])
@pytest.mark.parametrize("rule", [rules.weight_only(8), rules.dynamic(8), rules.static(8)])
def test_clipping_serves_every_kind_of_filter(algorithm, rule):
    net = Net()
    x = net.transpose_conv(net.depthwise(net.conv(net.feed("x", (1, 6, 6, 4)))))
    model = net.model(net.matmul(net.reshape(x, 1, 36, 16), net.normal(1, 16, 8)))
    result = ai_quant.quantize(model, [rule | {"algorithm_key": algorithm}], net.data)
    assert litert.worst_snr(model, result, net.data) > 28
    reasons = {row.op: " ".join(row.reasons) for row in result.report.explanation.real_ops}
    assert all("chose" in reasons[kind] for kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"))
    assert ("chose" in reasons["BATCH_MATMUL"]) == (algorithm == "OCTAV")


def test_octav_finds_the_minimum_of_the_papers_noise_model():
    magnitudes = np.abs(np.random.default_rng(0).laplace(size=(1, 20000))).astype(np.float32)
    clips = np.linspace(1, 10, 901)
    noise = [np.where(magnitudes > s, (magnitudes - s) ** 2, 4.0**-4 / 3 * s**2).mean() for s in clips]
    assert octav.clipping(magnitudes, None, 4)[0] == pytest.approx(clips[np.argmin(noise)], rel=0.03)


@pytest.mark.parametrize("dtype", ["int2", "int4", "int8"])
@pytest.mark.parametrize("degrees", [2, 4, 100])
def test_the_search_comes_close_to_trying_every_step(dtype, degrees):
    values, weight_format = (
        np.random.default_rng(0).standard_t(degrees, (8, 2048)).astype(np.float32),
        WeightFormat(dtype, 0),
    )

    def errors(scales):
        return np.square(groups.round_to_nearest(values, scales, weight_format) * scales[:, None] - values).sum(1)

    least = np.min(
        [errors(groups.covering_scales(values, weight_format) * f) for f in np.geomspace(0.005, 1.2, 500)], 0
    )
    assert errors(mse.choose(values, None, weight_format)).sum() < 1.03 * least.sum()


@pytest.mark.parametrize("axis", [None, 1, 2])
def test_groups_that_do_not_fit_in_memory_get_the_same_steps(axis, monkeypatch):
    weights = InMemory(np.random.default_rng(0).standard_t(4, (40, 30, 50)).astype(np.float32))
    request = WeightRequest(weights, WeightFormat("int4", axis))
    whole = mse.encode(request).qparams.scale
    monkeypatch.setattr(groups, "_GATHERED_VALUES", 5000)
    assert mse.encode(request).qparams.scale == pytest.approx(whole, rel=1e-3)


@pytest.mark.parametrize("granularity", ["TENSORWISE", "CHANNELWISE", "BLOCKWISE_32"])
@pytest.mark.parametrize("algorithm", ["OCTAV", "MSE", *ROTATIONS, *DATA_AWARE])
def test_zero_tiny_and_constant_weights_and_silent_inputs_run(algorithm, granularity):
    weights = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    weights[0], weights[1], weights[2, :32], weights[3], weights[:, 5] = 0, 1e-30, 0, -0.5, 0
    model, data = layer((4, 64), weights=weights)
    recipe = [under(algorithm, rules.dynamic(4, granularity))]
    data["x"][..., ::3] = 0
    assert snr(model, recipe, data) > 12
    silent = ai_quant.quantize(model, recipe, {"x": 0 * data["x"]}, trust_data=True)
    assert litert.worst_snr(model, silent, data) > 12


@pytest.mark.parametrize(
    ("bits", "granularity"),
    [(8, "TENSORWISE"), (8, "CHANNELWISE"), (4, "CHANNELWISE"), (2, "CHANNELWISE"), (4, "BLOCKWISE_32")],
)
def test_recovery_finds_the_codes_of_training(bits, granularity):
    random, high = np.random.default_rng(0), 2 ** (bits - 1) - 1
    codes = random.integers(-high - (bits < 8), high + 1, (8, 64))
    codes[1], codes[2], codes[3] = np.clip(codes[1], -1, 1), 0, np.resize([2, -3] if bits > 2 else [1, -2], 64)
    shape = {"TENSORWISE": (1, 1), "CHANNELWISE": (8, 1)}.get(granularity, (8, 2))
    scales = np.repeat(random.integers(128, 256, shape) / 2**13, 64 // shape[1], 1)
    model, data = layer((4, 64), weights=(codes * scales).astype(np.float32))
    manager = RecipeManager()
    manager.add_dynamic_config(".*", "FULLY_CONNECTED", bits, granularity, RECOVERY)
    (use,) = ParamsGenerator(model).generate_quantization_parameters(manager)["weights"].consumers
    assert np.array_equal(use.parameters.quantized_data, codes)
    assert snr(model, manager.get_quantization_recipe(), data) > 30


def test_recovery_refuses_weights_on_no_grid_unless_checks_are_skipped():
    model, _ = layer()
    with pytest.raises(PlanError, match=r'FULLY_CONNECTED "dense".*no symmetric int4 grid per channel'):
        ai_quant.quantize(model, [under(RECOVERY, rules.dynamic(4))])
    result = ai_quant.quantize(model, [under(RECOVERY, rules.dynamic(4, skip_checks=True))])
    assert "no grid" in " ".join(result.report.warnings)


@pytest.mark.parametrize("shape", [(96,), (2, 512), (1, 3, 6), (2, 2, 3, 256), (1, 2048)])
@pytest.mark.parametrize("algorithm", [*ROTATIONS, "OSCAR"])
def test_a_change_of_basis_is_undone_at_every_rank_and_size(algorithm, shape):
    model, data = layer(shape, units=8)
    result = ai_quant.quantize(model, [under(algorithm, rules.weight_only(8))], data)
    assert litert.worst_snr(model, result, data) > 35
    assert ("CUSTOM" in litert.kinds(result)) == (algorithm == ROTATIONS[0])
    assert len(result.quantized_model) < 60_000


@pytest.mark.parametrize("algorithm", [*ROTATIONS, "OSCAR", "layerwise_feedback"])
def test_a_change_of_basis_follows_open_shapes_and_flattened_inputs(algorithm):
    net = Net()
    x = net.feed("x", values=net.normal(16, 1, 2, 64) * np.exp(net.normal(64)), shape_signature=(-1, -1, 64))
    table = litert.schema.FullyConnectedOptionsT()
    flat = net.op("FULLY_CONNECTED", x, net.normal(8, 128), None, options=table, version=6)
    model = net.model(net.dense(x), flat)
    result = ai_quant.quantize(model, [under(algorithm, rules.weight_only(8))], net.data)
    assert litert.worst_snr(model, result, {"x": net.normal(2, 3, 6, 64)}) > 30


def test_a_rotation_does_not_clip_the_weights_that_meet_the_inputs_mean():
    net = Net()
    model = net.model(net.dense(net.feed("x", (4, 128), 0, 1), weights=net.normal(32, 128) + 0.5))
    assert snr(model, "dynamic_wi4c_hr_afp32", net.data) > 24


def test_max_hadamard_size_is_obeyed_and_checked():
    def reasons(width, **params):
        recipe = [under(ROTATIONS[0], rules.dynamic(8, operation="FULLY_CONNECTED"), **params)]
        return " ".join(ai_quant.explain(layer((1, width))[0], recipe).real_ops[0].reasons)

    assert "runs of 64" in reasons(192, max_hadamard_size=0)
    assert "runs of 16" in reasons(192, max_hadamard_size=20)
    assert "no Hadamard matrix fits" in reasons(27)
    for bad in (-1, 2.5, "16", True, [4], float("nan")):
        with pytest.raises(RecipeError, match="max_hadamard_size must be a whole number"):
            reasons(192, max_hadamard_size=bad)


@pytest.mark.parametrize("granularity", ["CHANNELWISE", "BLOCKWISE_32"])
@pytest.mark.parametrize("algorithm", [rules.MIN_MAX, "OCTAV", "MSE", *ROTATIONS, *DATA_AWARE])
def test_a_tied_table_stays_one_buffer(algorithm, granularity):
    decoder = Decoder(layers=1)
    model, data = decoder.whole(), decoder.net.data
    own = under(algorithm, rules.dynamic(4, granularity, operation="FULLY_CONNECTED"))
    for recipe in ([own | {"operation": "*"}], [rules.dynamic(4, granularity), own]):
        result = ai_quant.quantize(model, recipe, data, strict=True)
        tables = [op.inputs[1] for op in litert.ops(result, "EMBEDDING_LOOKUP", "FULLY_CONNECTED")]
        assert [(t.buffer, t.dtype) for t in tables if t.shape == (200, 64)] == [(tables[0].buffer, "int4")] * 2
        assert litert.worst_snr(model, result, data) > 13


@pytest.mark.parametrize("algorithm", DATA_AWARE)
def test_hessians_survive_the_peers_calls_and_a_file(algorithm, tmp_path, monkeypatch):
    model, data = layer()
    recipe, feeds = [under(algorithm, rules.dynamic(4))], litert.feeds_of(data)
    quantizer = Quantizer(model, recipe)
    assert quantizer.need_calibration == (algorithm == "GPTQ")
    stats = quantizer.calibrate({"serving_default": iter(feeds[:10])})
    stats = quantizer.calibrate({"serving_default": iter(feeds[10:])}, stats)
    rows = data["x"].reshape(-1, 128)
    assert stats["x"]["mu2"] == pytest.approx(np.square(rows).mean(0), rel=1e-4)
    if algorithm != "OSCAR":
        assert stats["x"]["hessian"] == pytest.approx(2 / 48 * rows.T @ rows, rel=1e-3, abs=1e-2)
    expected = litert.worst_snr(model, quantizer.quantize(stats, enable_progress_report=False), data)
    assert expected == pytest.approx(snr(model, recipe, data), abs=0.7)

    calibrator, manager = Calibrator(model), RecipeManager()
    manager.load_quantization_recipe(recipe)
    for part in (feeds[:10], feeds[10:]):
        calibrator.calibrate({"serving_default": iter(part)}, manager)
    for limit in (1 << 20, 100):
        monkeypatch.setattr(hessians, "MAX_JSON_VALUES", limit)
        calibrator.save_calibration_result(path := tmp_path / f"{limit}.json")
        assert snr(model, recipe, data, stats=path) == pytest.approx(expected, abs=0.1)
    if algorithm != "OSCAR":
        (tmp_path / "100.json.hessians.npy").unlink()
        with pytest.raises(DataError, match="keep it beside"):
            ai_quant.quantize(model, recipe, stats=path)


@pytest.mark.parametrize(
    "entry",
    [{"mu2": "x"}, {"mu2": [-1]}, {"mu2": []}, {"hessian": [[1, 2]]}, {"hessian": 3}, {"hessian": [[float("nan")]]},
     {"mu2": [1], "num_samples": "a"}, {"mu2": [1], "num_samples": 0}],
)  # fmt: skip
def test_damaged_hessians_are_refused(entry):
    with pytest.raises(DataError, match='of "x" is not valid'):
        ai_quant.quantize(layer()[0], [under("GPTQ", rules.dynamic(4))], stats=json.loads(json.dumps({"x": entry})))


def test_missing_hessians_are_an_error_or_a_warning():
    model, data = layer()
    gptq, oscar = ([under(key, rules.dynamic(4))] for key in ("GPTQ", "OSCAR"))
    with pytest.raises(PlanError, match="needs calibration"):
        ai_quant.quantize(model, gptq)
    assert "no hessian" in ai_quant.quantize(model, gptq, stats=ai_quant.calibrate(model, data)).report.warnings[0]
    assert "no mu2" in ai_quant.quantize(model, oscar).report.warnings[0]


@pytest.mark.parametrize("algorithm", ["GPTQ", "layerwise_feedback"])
def test_a_small_memory_budget_splits_the_columns_and_still_helps(algorithm):
    model, data = layer((16, 640), units=16)
    recipe = [under(algorithm, rules.dynamic(4, "BLOCKWISE_64"))]
    plain, split, whole = (
        snr(model, "dynamic_wi4b64_afp32", data),
        snr(model, recipe, data, memory="2MB"),
        snr(model, recipe, data),
    )
    assert plain + 6 < split != whole


@pytest.mark.parametrize(
    ("algorithm", "step"),
    [(ROTATIONS[0], Step.INSERT_HADAMARD_ROTATION), (ROTATIONS[1], Step.INSERT_DECOMPOSED_HADAMARD_ROTATION),
     ("OSCAR", Step.INSERT_MULTIPLY)],
)  # fmt: skip
def test_transforms_appear_in_the_peers_parameters_and_come_back_from_them(algorithm, step, monkeypatch):
    model, data = layer()
    recipe, manager = [under(algorithm, rules.dynamic(4))], RecipeManager()
    manager.load_quantization_recipe(recipe)
    stats = dict(ai_quant.calibrate(model, data, recipe))
    first, second = (ParamsGenerator(model).generate_quantization_parameters(manager, stats) for _ in range(2))
    (use,) = first["x"].consumers
    assert use.transformations == [step] and first == second
    assert (
        use.parameters.hadamard.hadamard_size == 128
        if step != Step.INSERT_MULTIPLY
        else use.parameters.hadamard is None
    )

    monkeypatch.setitem(registry.PLUGINS, ("mine", "FULLY_CONNECTED"), None)
    builtin = algorithm_manager.get_quantization_func(algorithm, "FULLY_CONNECTED", qtyping.QuantizeMode.MATERIALIZE)
    algorithm_manager.register_quantized_op("mine", "FULLY_CONNECTED", materialize_func=builtin)
    mine = snr(model, [under("mine", rules.dynamic(4))], data, stats=stats)
    assert mine == pytest.approx(snr(model, recipe, data, stats=stats), abs=0.01)


@pytest.mark.parametrize("algorithm", [*DATA_AWARE, ROTATIONS[0]])
def test_the_bytes_do_not_depend_on_the_number_of_threads(algorithm, monkeypatch):
    net = Net(samples=4)
    x = net.op("TANH", net.dense(net.feed("x", (100, 512)), 512))
    model, results = net.model(net.dense(x, 300)), set()
    for threads in (1, 3):
        monkeypatch.setenv(parallel.THREADS_VARIABLE, str(threads))
        with threadpool_limits(threads):
            recipe = [under(algorithm, rules.dynamic(4, "BLOCKWISE_32"))]
            results.add(ai_quant.quantize(model, recipe, net.data).quantized_model)
    assert len(results) == 1


@pytest.mark.parametrize("part", [slice(None), slice(0, 1), slice(150, 420), slice(400, 999)])
def test_a_gram_matrix_in_strips_is_the_plain_product(part):
    rows = np.random.default_rng(0).normal(size=(30, 450)).astype(np.float32)
    assert np.allclose(products.gram([rows[:7], rows[7:]], 450, part), (rows.T @ rows)[part], atol=1e-4)


@pytest.mark.parametrize("algorithm", ["GPTQ", "layerwise_feedback"])
def test_one_huge_channel_does_not_switch_feedback_off_and_silent_ones_keep_their_weights(algorithm):
    model, data = layer()
    seen, recipe = data["x"].copy(), [under(algorithm, rules.weight_only(4, "CHANNELWISE"))]
    seen[0, 0, 5], seen[..., 100:] = 3e4, 0
    result, plain = ai_quant.quantize(model, recipe, {"x": seen}), ai_quant.quantize(model, [rules.weight_only(4)])
    like_seen, unseen = ({"x": part[1:]} for part in (seen, data["x"] * (seen == 0)))
    assert litert.worst_snr(model, result, like_seen) > litert.worst_snr(model, plain, like_seen) + 3
    assert litert.worst_snr(model, result, unseen) > 6


@pytest.mark.parametrize("reads", [MU2, HESSIAN])
def test_a_row_in_the_registry_is_all_that_an_algorithm_needs_to_get_its_statistics(reads, monkeypatch):
    requests = []

    def encode(request):
        requests.append(request)
        return mse.encode(request)

    monkeypatch.setitem(registry.ALGORITHMS, "new", Algorithm("new", encode, reads=reads))
    model, data = layer()
    assert snr(model, [under("new", rules.dynamic(8))], data) > 15
    hessian = requests[0].hessian
    energy = np.square(data["x"].reshape(-1, len(hessian.mu2))).mean(0)
    assert hessian.mu2 / hessian.mu2.sum() == pytest.approx(energy / energy.sum(), rel=1e-3)
    assert (hessian.matrix is not None) == (reads == HESSIAN)
