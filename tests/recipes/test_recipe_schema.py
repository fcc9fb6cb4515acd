"""The published JSON Schema of recipes agrees with the parser."""

import dataclasses
import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import ai_quant
from ai_quant.errors import RecipeError
from ai_quant.litert.targets.files import builtin_target_json, builtin_targets
from ai_quant.recipes import library
from ai_quant.recipes.settings import Settings
from tests.support import outside, rules
from tests.support.nets import two_layers

SCHEMA = json.loads(Path(library.__file__).with_name("recipe.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)
STATIC = "static_wi8_ai8"
CUSTOM_OP = {"inputs": {"0": {}, "1": {}, "2": {"bias_of": [0, 1]}}, "outputs": {"0": {"same_as": {"input": 0}}}}
EVERY_SETTING = {
    "io": "uint8,float",
    "effort": "quick",
    "masks": "everywhere",
    "mask_floor": -100,
    "rewrites": "off",
    "float_prelu": False,
    "prompt": [1, 2],
    "stop": 0,
    "link": {"memory": "hidden"},
    "companion": "encoder.tflite",
    "state": {"cache_in": "cache_out"},
    "target": {"version": 1, "name": "npu", "extends": "tosa", "ops": {"ADD": False, "MUL": {"max_rank": 4}}},
    "runtime": "2.14",
    "cpu": "dot-product",
    "hold_out": True,
    "adjust_convolutions": True,
    "format": "qdq",
    "qdq": {"pairs": "per_consumer", "no_output_pair": ["ADD"], "axes": {"CONV_2D_TRANSPOSE": -1}},
    "overrides": {"a": {"min": [0, 0], "max": [1, 2], "axis": 0, "convert": {"type": "int16", "consumers": "b"}}},
    "custom_ops": {"Op": CUSTOM_OP},
    "export_only": True,
    "bias_scale_factor": 2,
    "recovery": ["equalize", "bias"],
    "memory": "2GB",
    "synthetic_fit": 8,
    "fit_rounds": 2,
    "time_budget": 60,
    "task": {"out": "mask"},
    "channels_last": True,
    "split_outputs": True,
    "kv_cache": "int8",
    "repeats": {"bytes": 2000, "ram": 100, "noise": {"conv": 0.5}},
    "int8_share": 0.1,
    "int16_share": 0.2,
    "trust_data": True,
}


def with_settings(**settings):
    return {"version": 1, "rules": STATIC, **settings}


def with_weights(**changes):
    config = {"weight_tensor_config": {"num_bits": 8, **changes}, "compute_precision": "INTEGER"}
    return [rules.rule(config)]


def with_activations(**params):
    rule = rules.static()
    rule["op_config"]["activation_tensor_config"]["algorithm_params"] = params
    return [rule]


def parses(recipe):
    try:
        library.load_sections(recipe)
    except RecipeError:
        return False
    return True


def test_the_command_prints_a_valid_schema(cli):
    assert json.loads(cli("recipes --schema")[0]) == cli("recipes --schema --json")[0]["schema"] == SCHEMA
    Draft202012Validator.check_schema(SCHEMA)


def test_every_built_in_recipe_and_target_is_valid():
    for name in library.builtin_names():
        VALIDATOR.validate(library.builtin_json(name))
    for name in builtin_targets():
        VALIDATOR.validate(with_settings(target=builtin_target_json(name)))


@pytest.mark.parametrize("path", outside.each("recipes/*.json"))
def test_the_peers_recipes_are_valid(path):
    VALIDATOR.validate(json.loads(path.read_text()))


def test_every_setting_is_valid_as_given_and_as_saved():
    assert EVERY_SETTING.keys() == {field.name for field in dataclasses.fields(Settings)}
    saved = library.load_recipe(given := with_settings(**EVERY_SETTING)).to_json()
    assert saved.keys() == given.keys()
    for recipe in (given, saved):
        VALIDATOR.validate(recipe)


def test_exported_scales_are_valid_overrides(tmp_path):
    model, data = two_layers()
    ai_quant.quantize(model, STATIC, data, export_scales=tmp_path / "scales.json")
    VALIDATOR.validate(with_settings(overrides=json.loads((tmp_path / "scales.json").read_text())))


@pytest.mark.parametrize(
    "recipe",
    [
        rules.static(),
        [{"after": "head", "operation": "*", "algorithm_key": "no_quantize", "op_config": {"ignored": 1}}],
        {"default": STATIC, "tf_lite_embedder": None, "tf_lite_prefill_decode": [rules.dynamic()]},
        {"$schema": "recipe.schema.json", "version": 1, "description": "nested", "rules": with_settings()},
        with_weights(granularity="BLOCKWISE", block_size=32, channel_wise=True),
        with_weights(algorithm_params={"max_hadamard_size": 64}),
        with_activations(range_method="percentile", percentile=99.9),
        with_settings(recovery="none"),
    ],
)
def test_both_take_each_shape_of_recipe(recipe):
    assert parses(recipe) and VALIDATOR.is_valid(recipe)


@pytest.mark.parametrize(
    "recipe",
    [
        {"rules": []},
        {"version": 1},
        [{"regex": ".*", "operation": "*", "algorithm_key": "min_max_uniform_quantize"}],
        [{"operation": "*", "algorithm_key": "no_quantize"}],
        [rules.skip(operation="CONV")],
        [rules.static() | {"algorithm_key": "minmax"}],
        *(with_weights(**change) for change in ({"num_bits": 7}, {"granularty": "CHANNELWISE"}, {"symmetric": "yes"})),
        with_weights(granularity="BLOCKWISE"),
        *(with_settings(**{key: [[0]]}) for key in EVERY_SETTING),
        *(with_settings(**change) for change in ({"version": 2}, {"formt": "qdq"}, {"mask_floor": 0})),
        *(with_activations(**params) for params in ({"range_method": "median"}, {"percentile": 0.99})),
        with_settings(recovery=["best", "bias"]),
        with_settings(qdq={"axes": {"ADD": 0}}),
        with_settings(overrides={"a": {"zero_point": 1}}),
        with_settings(overrides={"a": {"convert": {"scale": 1}}}),
        with_settings(custom_ops={"Op": {"inputs": {"first": {}}}}),
        with_settings(custom_ops={"Op": {"inputs": {"0": {}, "1": {"same_as": {"input": 0}, "scale": 1}}}}),
        with_settings(target={"version": 1, "name": "npu", "ops": {"CONV": True}}),
    ],
)
def test_both_refuse_each_kind_of_mistake(recipe):
    assert not parses(recipe) and not VALIDATOR.is_valid(recipe)
