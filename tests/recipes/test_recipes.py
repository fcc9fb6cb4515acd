"""The recipe format, and which rule wins."""

import json

import pytest

import ai_quant
from ai_quant import recipe as recipe_functions
from ai_quant.errors import NothingToQuantizeError, RecipeError
from ai_quant.recipes.library import builtin_names, load_recipe, load_sections
from ai_quant.recipes.rules import Scope
from tests.support import litert, outside, rules
from tests.support.nets import Net, two_layers


def bits(recipe, scope, operation="FULLY_CONNECTED"):
    rule = load_recipe(recipe).choose(operation, Scope(scope, scope)).rule
    return rule and rule.op_config.weight_tensor_config and rule.op_config.weights.num_bits


def test_the_last_matching_rule_wins_and_matching_is_a_search():
    recipe = [rules.dynamic(8), rules.dynamic(4, regex="fc1")]
    assert (bits(recipe, "net/fc1/out;"), bits(recipe, "net/fc2/out;")) == (4, 8)


def test_a_group_keeps_the_place_of_its_first_rule():
    assert bits([rules.dynamic(8), rules.dynamic(4, regex="fc1"), rules.dynamic(2)], "fc1;") == 4


def test_a_star_erases_the_earlier_rules_of_its_group():
    assert bits([rules.dynamic(8), rules.dynamic(4)], "x;", "DEPTHWISE_CONV_2D") is None
    assert bits([rules.dynamic(8, operation="FULLY_CONNECTED"), rules.dynamic(4)], "x;") == 4


def test_a_repeated_operation_is_replaced_in_place():
    named = [rules.dynamic(count, operation="FULLY_CONNECTED") for count in (4, 2)]
    recipe = [named[0], rules.dynamic(operation="CONV_2D"), named[1]]
    assert [rule.operation for rule in load_recipe(recipe).ordered] == ["FULLY_CONNECTED", "CONV_2D"]
    assert bits(recipe, "x;") == 2


def test_a_config_that_the_op_cannot_take_lets_an_earlier_rule_win():
    assert bits([rules.dynamic(8), rules.dynamic(4, regex=".+")], "x;", "DEPTHWISE_CONV_2D") == 8


def test_depthwise_weights_take_four_bits_only_by_name():
    assert bits([rules.weight_only(4)], "x;", "DEPTHWISE_CONV_2D") is None
    assert bits([rules.weight_only(4, operation="DEPTHWISE_CONV_2D")], "x;", "DEPTHWISE_CONV_2D") == 4


def test_scope_falls_back_on_inputs_and_is_cut():
    net = Net()
    net.model(net.dense(net.feed("x", (1, 4)), name="n" * 20_000))
    graph = net.graph()
    source, dense, result = graph.subgraphs[0].all_ops
    assert Scope.of(graph, source).names == "x;"
    assert Scope.of(graph, dense).names == Scope.of(graph, result).names == "n" * 10_000


@pytest.mark.parametrize("name", builtin_names())
def test_builtin_survives_saving_and_is_a_function(name):
    sections = {key: recipe.to_json() for key, recipe in load_sections(name).items()}
    for content in sections.values():
        assert load_recipe(json.loads(json.dumps(content))).to_json() == content
    assert getattr(recipe_functions, name)() == sections.get("default", sections)


@pytest.mark.parametrize("path", outside.each("recipes/*.json"))
def test_recipe_of_the_peer_loads_and_equals_the_builtin_of_its_name(path):
    assert load_recipe(path).ordered == load_recipe(path.stem.removesuffix("_recipe")).ordered


def test_old_keys():
    old = rules.rule(
        {"compute_precision": "INTEGER", **rules.weights(4, "BLOCKWISE", block_size=64, channel_wise=True)}
    )
    assert load_recipe([old]).rules == load_recipe([rules.dynamic(4, "BLOCKWISE_64")]).rules
    assert load_recipe([rules.skip() | {"op_config": {"anything": 1}, "note": "ignored"}]).rules[0].mode == "float"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_recipe_as_people_save_it(tmp_path, encoding):
    text = """```json
    // mine\r
    {"regex": "a//b,]|#3", /* the head */ "operation": "fully_connected", "algorithm_key": "MIN_MAX_uniform_quantize",\r
     "op_config": {"compute_precision": "\uff49nteger", "_comment": "```",
                   "weight_tensor_config": {"num_bits": 8.0, "granularity": "Channelwise",},},}
    ```"""
    (tmp_path / "r.json").write_bytes(text.encode(encoding))
    expected = rules.dynamic(regex="a//b,]|#3", operation="FULLY_CONNECTED")
    assert load_recipe(tmp_path / "r.json").rules == load_recipe([expected]).rules


def config(**changes):
    return [rules.skip(), rules.rule({**rules.dynamic()["op_config"], **changes})]


def tensor(**changes):
    return config(weight_tensor_config={"num_bits": 8, **changes})


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (tensor(granularity="CHANELWISE"), r'rule 2, op_config.weight_tensor_config.granularity: .*mean "CHANNELWISE"'),
        (tensor(granularty="CHANNELWISE"), 'key "granularty" is unknown; did you mean "granularity"'),
        (tensor(symetric=False), 'did you mean "symmetric"'),
        (tensor(dtype="INT8"), 'did you mean "INT"'),
        (tensor(num_bits=7), "use one of 2, 4, 8"),
        (tensor(num_bits="8"), "give a whole number, without quotes"),
        (tensor(num_bits=True), "give a whole number"),
        (tensor(symmetric="false"), "give true or false"),
        (tensor(block_size=33), "block_size: 33"),
        (config(execution_mode="DRQ"), 'key "execution_mode" is unknown'),
        (config(compute_precision="INTEGR"), 'did you mean "INTEGER"'),
        (config(min_weight_elements=-1), "negative"),
        (config(weight_tensor_config=None), '"weight_tensor_config" is missing'),
        ([{"regexp": ".*", "operation": "*"}], '"regex" is missing; is "regexp" a misspelling'),
        ([rules.dynamic(regex="fc(")], "not a valid regex"),
        ([rules.dynamic(regex="*")], r'write "\.\*"'),
        ([rules.dynamic(operation="CONV2D")], 'did you mean "CONV_2D"'),
        ([rules.rule({}, algorithm="min_max")], "algorithm_key"),
        ([rules.dynamic(4, operation="DEPTHWISE_CONV_2D")], "DEPTHWISE_CONV_2D cannot take this config"),
        ([rules.dynamic(operation="ADD")], "it has no weights"),
        ([rules.static(operation="SIN")], "no quantized kernel"),
        ([rules.static(16, operation="HARD_SWISH")], "no int16 kernel"),
        (["static_wi8_ai8"], "rule 1.*not an object"),
        (42, "not a recipe"),
        ("static_wi8_ai9", 'did you mean "static_wi8_ai8"'),
        ("missing.json", "no such recipe file"),
        ("fp16.json", "no such recipe file"),
        ({"tf_lite_embedder": "fp16"}, 'no "default"'),
        ({"version": 2, "rules": []}, "upgrade ai_quant"),
        ({"version": 1, "rules": [], "mask": "off"}, 'did you mean "masks"'),
        ({"version": 1, "rules": [], "mask_floor": 3}, "negative number"),
    ],
)
def test_mistake_is_named(recipe, message):
    with pytest.raises(RecipeError, match=message) as caught:
        load_recipe(recipe)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"```json\n[,,]\n```", "line 2, column 2: not valid JSON"),
        (b'[\n/* a\nb */ {"regex" ".*"}]', "line 3, column 15"),
        (b'[{"regex": "a", "regex": "b"}]', "two different values"),
        (b"[" * 100_000, "nested too deeply"),
        (b"\x80\x81\xff\xfe\x00", "not UTF-8"),
        (b" " * (17 << 20), "limit of 16 MiB"),
    ],
    ids=range(7),
)
def test_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "r.json").write_bytes(content)
    with pytest.raises(RecipeError, match=f"r.json.*{message}"):
        load_recipe(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (rules.skip("nowhere"), "rule 2 .*matches no op"),
        (rules.skip(operation="CONV_2D"), "matches no op"),
        (rules.dynamic(operation="CUSTOM_OP"), "matches no op"),
        (rules.dynamic(4), "rule 1 .*is replaced by a later rule"),
        (rules.dynamic(regex="fc1", explicit_dequantize=True), "applies to no op .explicit_dequantize"),
        (rules.rule({"compute_precision": "INTEGER", **rules.weights(zzz=1)}, "fc1"), 'does not read "zzz"'),
    ],
)
def test_idle_rule_is_a_warning(extra, message):
    with pytest.warns(ai_quant.QuantizationWarning, match=message):
        ai_quant.quantize(two_layers()[0], [rules.dynamic(), extra])


@pytest.mark.parametrize(
    "recipe", [[], [rules.skip()], [rules.dynamic(regex="nowhere")], [rules.dynamic(min_weight_elements=10**6)]]
)
def test_recipe_that_quantizes_nothing_is_refused(recipe):
    with pytest.raises(NothingToQuantizeError, match="2 FULLY_CONNECTED"):
        ai_quant.quantize(two_layers()[0], recipe)


def test_small_weights_stay_float():
    result = ai_quant.quantize(two_layers()[0], "dynamic_legacy_wi8_afp32")
    assert [op.inputs[1].dtype for op in litert.ops(result)] == ["int8", "float32"]


def test_eight_bit_blocks_fall_back_aloud():
    with pytest.warns(ai_quant.QuantizationWarning, match="no 8-bit blockwise kernel"):
        result = ai_quant.quantize(two_layers()[0], "dynamic_wi8b32_afp32")
    assert [op.inputs[1].dtype for op in litert.ops(result)] == ["int8", "int8"]


def test_skip_checks_bypasses_the_support_table_and_warns():
    net = Net()
    model = net.model(net.depthwise(net.feed("x", (1, 6, 6, 4))))
    explanation = ai_quant.explain(model, [rules.static(16, 4, operation="DEPTHWISE_CONV_2D", skip_checks=True)])
    assert "int4" in explanation.real_ops[0].result
    assert "may compute wrongly" in explanation.warnings[0]
