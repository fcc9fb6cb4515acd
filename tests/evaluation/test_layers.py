"""Where `compare` says that the error arises, and whether its rules then remove it."""

import json
from dataclasses import replace

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import RecipeError
from ai_quant.evaluation.matching import match_tensors
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.runtime import submodels
from ai_quant.pipeline.passes.expand import expand_constants
from tests.support import damaged, litert, outside, rules
from tests.support.fast import quantized
from tests.support.nets import Net, two_layers

STATIC = "static_wi8_ai8"


def by_name(comparison):
    return {layer.name: layer for layer in comparison.layers}


def test_own_and_inherited_error_are_those_of_numpy():
    net = Net()
    first, second = net.normal(16, 16), net.normal(16, 16)
    hidden = net.dense(net.feed("x", (1, 16)), weights=first, bias=None, name="a")
    model = net.model(net.dense(hidden, weights=second, bias=None, name="b"))
    layers = by_name(ai_quant.compare(model, quantized(model, [rules.weight_only(4)]), net.data))

    def rounded(weights):
        step = np.abs(weights).max(1, keepdims=True) / 7
        return np.rint(weights / step) * step

    x = net.data["x"][:, 0]
    exact, local, actual = x @ first.T @ second.T, *(x @ rounded(first).T @ w.T for w in (second, rounded(second)))
    found = layers["b"]
    assert found.snr_db == pytest.approx(litert.snr_db(exact, actual), abs=0.02)
    assert found.mse == pytest.approx(np.mean((exact - actual) ** 2), rel=1e-3)
    assert found.inherited_snr_db == pytest.approx(litert.snr_db(exact, local), abs=0.02)
    assert found.own_snr_db == pytest.approx(litert.snr_db(exact, exact + actual - local), abs=0.02)
    assert found.weight_snr_db == pytest.approx(litert.snr_db(second, rounded(second)), abs=0.02)
    assert layers["a"].output_snr_db == pytest.approx(litert.snr_db(exact, local), abs=0.02)
    assert found.form == "float32, int4 weights per channel" and found.clipped is None
    assert found.histogram_kl > layers["x"].histogram_kl == 0


@pytest.mark.parametrize("settings", [{}, {"io": "float"}, {"io": "uint8"}, {"format": "qdq"}], ids=str)
def test_the_layer_at_fault_is_blamed_and_not_those_after_it(settings):
    model, data = damaged.with_outlier()
    found = ai_quant.compare(model, quantized(model, STATIC, data, **settings), data)
    layers = by_name(found)
    assert list(layers) == ["x", "first", "spiky", "third", "last"]
    assert [layer.name for layer in found.layers if layer.is_bad] == ["spiky"] == [found.worst_layers[0].name]
    assert layers["third"].snr_db < 15 < 35 < layers["third"].own_snr_db
    assert "too coarse" in layers["spiky"].fix.cause


def test_clipping_is_counted_and_named_as_the_cause():
    model, data = two_layers()
    narrow = quantized(model, STATIC, {"x": data["x"] / 4})
    layer = ai_quant.compare(model, narrow, data).layers[0]
    assert layer.chosen_range == pytest.approx([-0.25, 0.25], abs=0.01)
    assert layer.clipped == pytest.approx(np.mean(np.abs(data["x"]) > 0.25), abs=0.01)
    assert "leave the chosen range" in layer.fix.cause and "inputs become float" in layer.fix.remedy


NAMINGS = {
    "plain": lambda tensor: tensor.name,
    "missing": lambda tensor: "",
    "repeated": lambda tensor: "same",
    "joined": lambda tensor: f"model;{tensor.name};more",
    "nested": lambda tensor: "a;" * (tensor.id + 1),
    "regex": lambda tensor: f'(.*)[\\ "#$é\n{tensor.name}',
}


@pytest.mark.parametrize("naming", NAMINGS)
def test_rules_reach_their_ops_alone_whatever_the_names(naming):
    model, data = damaged.with_outlier()
    model = damaged.renamed(model, NAMINGS[naming])
    found = ai_quant.compare(model, quantized(model, STATIC, data), data)
    recipe = json.loads(json.dumps(found.fixed_recipe(STATIC)))
    modes = [row.mode for row in ai_quant.explain(model, recipe, data).ops]
    assert modes == ["static", "static", "float16", "weight-only", "static", "static"]
    assert found.snr_db < 15 < 30 < litert.worst_snr(model, quantized(model, recipe, data), data)


@pytest.mark.parametrize(
    "recipe",
    [[rules.static(bits=4)], [rules.static(16, 4)], [rules.dynamic(4, "BLOCKWISE_32")], [rules.weight_only(2)]],
    ids=["static", "int16", "blocks", "weight-only"],
)
def test_each_rule_fixes_its_layer(recipe):
    model, data = two_layers()
    found = ai_quant.compare(model, quantized(model, recipe, data), data)
    bad = [layer for layer in found.layers if layer.is_bad]
    assert [layer.name for layer in bad] == ["fc1", "fc2"]
    for layer in bad:
        after = by_name(ai_quant.compare(model, quantized(model, [*recipe, *layer.fix.rules], data), data))
        assert after[layer.name].own_snr_db > layer.own_snr_db + 12
        assert after[layer.name].form == layer.form.split()[0] + " int8 weights per channel"
        assert sum(a.form != b.form for a, b in zip(after.values(), found.layers, strict=True)) == 1


@pytest.mark.parametrize("is_reshaped", [False, True])
def test_the_fix_of_a_lost_channel_reaches_the_output(is_reshaped):
    model, data = damaged.boxes_and_scores(is_reshaped)
    result = ai_quant.quantize(model, STATIC, data, allow_inaccurate=True)
    found = ai_quant.compare(model, result, data)
    (bad,) = (layer for layer in found.layers if layer.is_bad)
    assert bad is found.worst_layers[0] and bad.name == "both" and not found.may_recover
    assert "the small ones round away" in bad.fix.cause and "outputs become float" in bad.fix.remedy
    assert ai_quant.compare(model, quantized(model, found.fixed_recipe(), data), data).verdict.grade == "good"
    with pytest.raises(RecipeError, match="result's `recipe`"):
        found.fixed_recipe("auto")


@pytest.mark.parametrize("recipe", [STATIC, "weight_only_wi8_afp32"])
def test_twins_are_found_without_names_across_fused_ops_and_branches(recipe):
    net = Net()
    x = net.feed("x", (1, 6, 6, 4))
    scaled = net.op("RELU", net.binary("ADD", net.binary("MUL", net.conv(x, 4), net.normal(4)), net.normal(4)))
    left, right = net.conv(scaled, 4, name="left"), net.conv(scaled, 4, name="right")
    model = net.model(net.pool("MAX_POOL_2D", net.binary("ADD", net.binary("SUB", right, left), scaled)))
    result = quantized(model, recipe, net.data)
    wanted = match_tensors(read_model(model), read_model(result))
    assert len(wanted) == 7
    for naming in ("missing", "repeated"):
        assert match_tensors(*(read_model(damaged.renamed(m, NAMINGS[naming])) for m in (model, result))) == wanted


def test_rescaled_channels_are_no_error():
    def network(gains, name):
        net = Net()
        first, second = net.normal(16, 16) * gains[:, None], net.normal(8, 16) / gains
        hidden = net.dense(net.feed("x", (4, 16)), weights=first, bias=None, name=name)
        return net.model(net.dense(hidden, weights=second, bias=None, name="out")), net.data

    model, data = network(np.geomspace(0.1, 10, 16, dtype=np.float32), "hidden")
    equalized = quantized(network(np.ones(16, np.float32), "hidden~equalized")[0], STATIC, data)
    layers = by_name(ai_quant.compare(model, equalized, data))
    assert layers["hidden"].is_rescaled and layers["hidden"].clipped == 0 and layers["out"].weight_snr_db is None
    assert min(layer.own_snr_db for layer in layers.values()) > 35
    assert "too few samples" in ai_quant.compare(model, equalized, data, layers=1).warnings[-1]


def test_a_bounded_mask_is_no_error():
    net = Net()
    mask = np.triu(np.full((8, 8), np.finfo(np.float32).min), 1)
    scores = net.binary("ADD", net.dense(net.feed("x", (8, 16)), 8), mask, name="masked")
    model = net.model(net.softmax(scores))
    layer = by_name(ai_quant.compare(model, quantized(model, STATIC, net.data), net.data))["masked"]
    assert layer.snr_db > 20 and layer.value_range[0] > -10


def test_layers_give_the_same_figures_in_any_number_of_parts(monkeypatch):
    model, data = damaged.with_outlier()
    result = quantized(model, STATIC, data)
    whole = ai_quant.compare(model, result, data).layers
    monkeypatch.setattr(submodels, "_PART_BYTES", 1)
    assert ai_quant.compare(model, result, data).layers == whole


def test_node_data_has_the_keys_that_model_explorer_looks_up(cli, folder):
    graph = read_model(folder / "model.tflite")
    hidden = next(graph.ops()).outputs[0]
    tensors = {**graph.tensors, hidden: replace(graph.tensors[hidden], name="")}
    (folder / "model.tflite").write_bytes(model_bytes(replace(graph, tensors=tensors)))
    cli(f"quantize model.tflite -r {STATIC} -d data.npz -o q.tflite")
    answer, _ = cli("compare model.tflite q.tflite -d data.npz --node-data nodes.json --json")
    nodes = json.loads((folder / "nodes.json").read_text())
    values = ({"value": layer["own_snr_db"]} for layer in answer["layers"])
    assert nodes["results"] == dict(zip(["x", "0", "fc2"], values, strict=True))
    limits = [band["value"] for band in nodes["thresholds"]]
    assert limits == sorted(limits) and limits[-1] == 100


@pytest.mark.parametrize("path", outside.each("models/converter-int8/*.tflite"))
def test_the_converters_models(path):
    original = outside.model(path.stem)
    data = {name: values[:8] for name, values in outside.samples(original)[1].items()}
    found = ai_quant.compare(original, path, data, layers=2)
    assert len(found.layers) == len(litert.kinds(original)) + 1
    assert np.median([layer.own_snr_db for layer in found.layers]) > 25
    nameless = read_model(damaged.renamed(path, NAMINGS["missing"]))
    assert match_tensors(read_model(original), nameless) == match_tensors(read_model(original), read_model(path))


@outside.needed
@pytest.mark.parametrize(
    "name", ["two_signatures", "sdpa_composite", "toy_model_with_kv_cache_multi_signature", "duplicated_tensor_names"]
)
def test_a_model_has_no_error_against_itself(name):
    found = ai_quant.compare(outside.model(name), outside.model(name), layers=2)
    graph = expand_constants(read_model(outside.model(name)))
    assert {layer.subgraph for layer in found.layers} == {entry.subgraph for entry in graph.entry_points}
    assert min(min(layer.snr_db, layer.own_snr_db) for layer in found.layers) > 90
