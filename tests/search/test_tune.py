"""`ai_quant.tune` and its command."""

import json

import numpy as np
import pytest

import ai_quant
from ai_quant import example
from ai_quant.data.samples import Samples
from ai_quant.data.split import Split
from ai_quant.errors import BudgetError, DataError, OutputError, RecipeError
from ai_quant.litert.model.reader import read_model
from ai_quant.recipes.library import builtin_json
from tests.end_to_end.test_control_flow import loop
from tests.support import litert
from tests.support.nets import Net, two_layers


@pytest.fixture(scope="module")
def uneven():
    """Two layers of one size, of which one counts thirty times as much."""
    net = Net(samples=48)
    x = net.feed("x", (1, 128))
    faint = net.dense(x, weights=net.normal(64, 128, scale=0.003), bias=None, name="faint<b>")
    return net.model(net.binary("ADD", faint, net.dense(x, 64, name="loud"))), net.data


@pytest.fixture(scope="module")
def halfway(uneven):
    model, data = uneven
    sizes = [len(ai_quant.quantize(model, f"weight_only_wi{bits}_afp32").quantized_model) for bits in (4, 8)]
    return ai_quant.tune(model, data, max_size=sum(sizes) // 2 + 200), sum(sizes) // 2 + 200


def fresh(data):
    return {"x": np.random.default_rng(5).uniform(-1, 1, data["x"].shape).astype(np.float32)}


def held_out_of(model, data):
    return np.array([is_held_out for _, is_held_out in Split(Samples(read_model(model), data), True).marked()])


def test_a_size_limit_spends_its_bits_on_the_sensitive_layer(uneven, halfway):
    (model, data), (result, limit) = uneven, halfway
    assert len(result.quantized_model) == result.tuning.chosen.bytes <= limit
    faint, loud = result.tuning.layers
    assert "int4" in faint.precision and "int8" in loud.precision
    assert faint.snr_db["int4"] - loud.snr_db["int4"] == pytest.approx(29.4, abs=2)
    assert litert.worst_snr(model, result, fresh(data)) > 38


def test_the_recipe_gives_the_same_bytes(uneven, halfway, tmp_path):
    (model, data), (result, limit) = uneven, halfway
    result.save_recipe(tmp_path / "recipe.json")
    assert ai_quant.quantize(model, tmp_path / "recipe.json", data).quantized_model == result.quantized_model
    assert ai_quant.tune(model, iter(data["x"]), max_size=limit).quantized_model == result.quantized_model


def test_the_held_out_samples_are_measured_and_shape_nothing(uneven, halfway):
    (model, data), (result, limit) = uneven, halfway
    marks = held_out_of(model, data)
    check = result.tuning.held_out
    assert check.samples == marks.sum() == 12
    assert check.snr_db == pytest.approx(
        litert.worst_snr(model, result, {"x": data["x"][marks]}, modes=[True]), abs=0.02
    )
    changed = {"x": np.where(marks[:, None, None], 3 * data["x"], data["x"])}
    assert ai_quant.tune(model, changed, max_size=limit).quantized_model == result.quantized_model


def test_the_views_show_the_plot_and_escape_names(halfway, tmp_path):
    result, _ = halfway
    result.save_report(tmp_path / "page.html")
    for html in (result._repr_html_(), (tmp_path / "page.html").read_text()):
        assert "<svg" in html and "size limit" in html and "faint&lt;b&gt;" in html and "faint<b>" not in html
    assert "held-out" in result.details() and "chosen" in result.details()
    with pytest.raises(OutputError, match="is an input"):
        result.save_report(result.path, overwrite=True)


@pytest.fixture(scope="module")
def wide():
    """Layers whose weights take 8 MB, and most of its time."""
    net = Net(samples=8)
    x = net.feed("x", (8, 512))
    for index in range(8):
        x = net.dense(x, weights=net.normal(512, 512, scale=512**-0.5), name=f"fc{index}")
    return net.model(x), net.data


@pytest.mark.parametrize(
    ("budget", "field", "limit"), [({"max_ram": "5MB"}, "ram_bytes", 5e6), ({"max_latency": "80%"}, "time_ratio", 0.8)]
)
def test_a_limit_on_ram_or_time_leaves_some_layers_float(wide, budget, field, limit):
    result = ai_quant.tune(*wide, cpu="dot-product", recovery="none", **budget)
    assert 0.7 * limit < getattr(result.tuning.chosen.footprint, field) <= limit
    assert {"float16"} < {layer.precision for layer in result.tuning.layers}
    assert f"{'RAM' if 'max_ram' in budget else 'time'} limit" in result._repr_html_()


def test_budgets_hold_together_as_measured_here(wide):
    result = ai_quant.tune(*wide, max_ram="5MB", max_size="3MB", max_latency="1s", min_snr=25, recovery="none")
    chosen = result.tuning.chosen
    assert chosen.footprint.is_timed and chosen.footprint.ram_bytes <= 5e6 and chosen.bytes <= 3e6
    assert litert.worst_snr(wide[0], result, wide[1]) >= 25


def test_a_higher_floor_takes_a_larger_model_and_holds_on_new_samples(uneven):
    model, data = uneven
    results = {floor: ai_quant.tune(model, data, min_snr=floor) for floor in (10, 35, 55)}
    sizes = [len(result.quantized_model) for result in results.values()]
    assert sizes[0] < sizes[1] < sizes[2] < 0.55 * len(model)
    for floor, result in results.items():
        assert litert.worst_snr(model, result, fresh(data)) >= floor


def test_a_candidate_that_fails_on_the_held_out_samples_gives_way():
    net = Net(samples=32)
    weights = net.normal(32, 64)
    weights[:, 32:] /= 40  # int4 rounds these to zero, and only the held-out samples lean on them
    model = net.model(net.dense(net.feed("x", (1, 64)), weights=weights, bias=None))
    marks = held_out_of(model, net.data)
    net.data["x"][marks, :, :32] = 0
    result = ai_quant.tune(model, net.data, min_snr=12)
    assert result.tuning.checks > 1
    assert litert.worst_snr(model, result, {"x": net.data["x"][marks]}) >= 12


@pytest.mark.parametrize("budget", [{"max_size": "1kB"}, {"min_snr": 120}])
def test_an_unreachable_budget_names_the_nearest_result(budget, tmp_path):
    model, data = two_layers()
    with pytest.raises(BudgetError, match=r"the nearest has .* \(([\d,]+) bytes\), with SNR") as caught:
        ai_quant.tune(model, data, output=tmp_path / "out.tflite", **budget)
    assert not list(tmp_path.iterdir())
    if "max_size" in budget:
        nearest = int(str(caught.value).split("the nearest")[1].split("(")[1].split()[0].replace(",", ""))
        assert len(ai_quant.tune(model, data, max_size=nearest).quantized_model) <= nearest


def test_an_allowed_drop_holds_on_both_sets_of_samples():
    images, labels = (part[:200] for part in example.held_out())
    result = ai_quant.tune(example.MODEL, {"image": images, "labels": labels}, max_drop=1)
    before, after = (
        next(iter(litert.run(m, {"image": images}).values())).argmax(-1).ravel() for m in (example.MODEL, result)
    )
    marks = held_out_of(example.MODEL, images)
    assert (before == labels).mean() - (after == labels).mean() <= 0.01
    assert result.tuning.held_out.score.after == pytest.approx((after == labels)[marks].mean())
    assert any("cannot confirm" in warning for warning in result.warnings)
    assert "quality floor" in result._repr_html_()


def test_a_metric_of_the_user_sets_the_drop(uneven):
    model, data = uneven
    wanted = list(litert.run(model, data)["y0"][:, 0])

    def closeness(outputs, labels):
        return -float(np.abs(outputs - np.array(labels)).mean())

    loose, tight = (ai_quant.tune(model, data, max_drop=drop, labels=wanted, metric=closeness) for drop in (1, 0.005))
    assert len(loose.quantized_model) < len(tight.quantized_model)
    assert -closeness(litert.run(tight, data)["y0"][:, 0], wanted) <= 0.005


@pytest.mark.parametrize(("target", "narrow"), [("ethos-u", set()), ("xnnpack", {"FULLY_CONNECTED"})])
def test_a_target_is_obeyed(target, narrow):
    net = Net()
    model = net.model(net.dense(net.reshape(net.conv(net.depthwise(net.feed("x", (1, 6, 6, 8)))), 1, -1), 32))
    result = ai_quant.tune(model, net.data, min_snr=10, target=target)
    assert all("held-out samples" in warning for warning in result.warnings)
    assert {layer.op for layer in result.tuning.layers if "int4" in layer.precision} == narrow
    assert not (result.report.check.outside_xnnpack if target == "xnnpack" else litert.float_ops(result))


def test_a_layer_that_is_quantized_already_is_taken_as_it_is():
    model, data = two_layers()
    rule = {**builtin_json("dynamic_wi8_afp32")[0], "regex": "fc1"}
    result = ai_quant.tune(ai_quant.quantize(model, [rule]).quantized_model, data, max_size="1MB")
    assert [layer.precision for layer in result.tuning.layers] == ["dynamic int8", "float16"]


def test_loops_and_several_signatures():
    net = Net()
    net.end(net.dense(net.feed("a", (1, 32)), 32), signature="one")
    net.end(net.dense(net.feed("b", (1, 32)), 32), signature="two")
    model = net.model()
    assert set(ai_quant.tune(model, net.data, min_snr=35).tuning.held_out.output_snr_db) == {"one/y0", "two/y0"}
    model, data = loop()
    assert litert.worst_snr(model, ai_quant.tune(model, data, min_snr=40), data) >= 40


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, RecipeError, "a budget"),
        ({"max_size": 1000, "min_snr": 3}, BudgetError, "at most 1.0 kB .* and an SNR"),
        ({"max_ram": "1kB"}, BudgetError, "RAM of at most 1.0 kB.* of private RAM"),
        ({"max_latency": "0.001x"}, BudgetError, "0.001 of the original's time.* us"),
        ({"max_latency": 5}, RecipeError, "such as 5ms"),
        ({"max_latency": "0ms"}, RecipeError, "above 0"),
        ({"max_latency": "1ms", "target": "ethos-u"}, RecipeError, "its time on the target ethos-u is not known"),
        ({"max_size": "big"}, RecipeError, "not a size"),
        ({"min_snr": float("nan")}, RecipeError, "not a number"),
        ({"max_drop": -1}, RecipeError, "negative"),
        ({"max_drop": 1}, DataError, "needs labels"),
        ({"max_drop": 1, "labels": [1, 2, 3]}, DataError, "3 for 16 samples"),
        ({"max_drop": 1, "labels": [99] * 16}, DataError, "a label 99"),
        ({"min_snr": 20, "data": np.zeros((3, 1, 64), np.float32)}, DataError, "at least 4"),
        ({"min_snr": 20, "data": None}, DataError, "needs samples"),
        ({"min_snr": 20, "cpu": "z80"}, RecipeError, "avx2"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    model, data = two_layers()
    with pytest.raises(error, match=message):
        ai_quant.tune(model, **{"data": data, **options})


def test_the_command(folder, cli):
    line = "tune model.tflite -d data.npz --min-snr 30dB -o out.tflite --save-recipe r.json --report r.html"
    answer, _ = cli(f"{line} --json")
    assert answer["tuning"]["held_out"]["worst_snr_db"] >= 30
    assert answer["quantized_bytes"] == (folder / "out.tflite").stat().st_size
    assert json.loads((folder / "r.json").read_text())["version"] == 1 and "<svg" in (folder / "r.html").read_text()
    cli("quantize model.tflite -d data.npz -r r.json -o again.tflite")
    assert (folder / "again.tflite").read_bytes() == (folder / "out.tflite").read_bytes()
    assert "already exists" in cli(line, status=2)[1]
    assert "the nearest has" in cli("tune model.tflite -d data.npz --max-size 100 --save-recipe n.json", status=1)[1]
    assert "two outputs" in cli("tune model.tflite -d data.npz --max-size 1MB -o x --report x", status=2)[1]
    assert (
        "is an input" in cli("tune model.tflite -d data.npz --max-size 1MB --save-recipe data.npz --force", status=2)[1]
    )
    cli("tune model.tflite -d data.npz", status=2)
    assert not {"model_tuned.tflite", "n.json", "x"} & {path.name for path in folder.iterdir()}
