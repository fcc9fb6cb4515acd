"""Read recipes and config policies from JSON."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ai_quant.algorithms.registry import AlgorithmName, algorithm_keys
from ai_quant.base.fields import REQUIRED, Fields, pick, shown
from ai_quant.base.files import PathLike
from ai_quant.base.jsonc import read_json
from ai_quant.errors import RecipeError
from ai_quant.litert.model.graph import INPUT, OUTPUT
from ai_quant.litert.model.schema import OP_NAMES
from ai_quant.litert.ops.table import OPS
from ai_quant.recipes.config import OpQuantizationConfig, parse_op_config, static_config
from ai_quant.recipes.patterns import Pattern
from ai_quant.recipes.rules import ALL_OPS, Policy, Recipe, Rule
from ai_quant.recipes.settings import Settings
from ai_quant.recipes.support import CUSTOM_OP, op_kind, operation_name

MAX_RULES = 100_000
_MAX_COMBINATIONS = 1000  # of the options in one config of a policy
OPERATIONS = (ALL_OPS, INPUT, OUTPUT, CUSTOM_OP, *(operation_name(k) for k in OP_NAMES.values() if k != "CUSTOM"))
RULE_KEYS = ("regex", "operation", "algorithm_key", "op_config")


def parse_rules(rules: Any, name: str, policy: Policy | None = None, settings: Settings | None = None) -> Recipe:
    """Return the recipe for a list of rules. `name` stands for it in messages."""
    if not isinstance(rules, Sequence) or isinstance(rules, str | bytes):
        raise RecipeError(f"{name}: {shown(rules)} is not a recipe; give a list of rules")
    if len(rules) > MAX_RULES:
        raise RecipeError(f"{name}: over the limit of {MAX_RULES:,} rules; join their regexes with |")
    recipe = Recipe(name=name, policy=policy, settings=settings or Settings())
    parsed = [_parse_rule(recipe, rule, f"rule {number}") for number, rule in enumerate(rules, 1)]
    return replace(recipe, rules=tuple(parsed))


def _parse_rule(recipe: Recipe, value: Any, title: str) -> Rule:
    fields = Fields(value, f"{recipe.name}, {title}")
    after = fields.get("after", str, None)
    regex = fields.get("regex", str, REQUIRED if after is None else ".*")
    operation = fields.get("operation")
    algorithm = parse_algorithm(fields.get("algorithm_key"), fields.where("algorithm_key"))
    config = None if algorithm == AlgorithmName.NO_QUANTIZE else parse_op_config(fields.child("op_config"))
    return replace(make_rule(recipe, title, regex, operation, algorithm, config), after=after)


def make_rule(
    recipe: Recipe, title: str, regex: str, operation: str, algorithm: str, config: OpQuantizationConfig | None
) -> Rule:
    """Return a checked rule for `recipe`. One that names an op which cannot take its config is an error."""
    where = f"{recipe.name}, {title}"
    Pattern(regex, where)  # which refuses a bad regex
    operation = parse_operation(operation, f"{where}, operation")
    algorithm = parse_algorithm(algorithm, f"{where}, algorithm_key")
    rule = Rule(regex, operation, algorithm, _completed(config or OpQuantizationConfig(), operation), title)
    obstacle = None if operation in (ALL_OPS, CUSTOM_OP) else recipe.obstacle(rule, operation)
    if obstacle:
        raise RecipeError(f"{where}: {operation} cannot take this config, as {obstacle}; change it, or use no_quantize")
    return rule


def _completed(config: OpQuantizationConfig, operation: str) -> OpQuantizationConfig:
    """Return the config, with the weights that mark it as static if it is for an op that has none to describe."""
    spec = OPS.get(op_kind(operation))
    if spec and not spec.weight and config.activation_tensor_config and not config.weight_tensor_config:
        return replace(config, weight_tensor_config=static_config().weights)
    return config


def parse_operation(value: Any, where: str) -> str:
    return operation_name(pick(value, (*OPERATIONS, "TRANSPOSE_CONV"), where))


def parse_algorithm(value: Any, where: str) -> str:
    return pick(value, algorithm_keys(), where)


def load_policy(path: PathLike) -> Policy:
    return parse_policy(read_json(path), str(path))


def parse_policy(content: Any, name: str) -> Policy:
    """Read a config policy of litert-quantizer: named configs, whose fields may list options, and their ops."""
    fields = Fields(content, name)
    configs = fields.child("configs")
    users = fields.child("ops_per_config")
    policy: dict[str, frozenset[OpQuantizationConfig]] = {}
    for title in users.values:
        entry = configs.child(title)
        tensors = {key: _expand(entry.child(key).values) for key in entry.values if key.endswith("_tensor_config")}
        allowed = {parse_op_config(Fields(c, entry.where())) for c in _expand({**entry.values, **tensors})}
        for value in users.get(title, list):
            operation = parse_operation(value, users.where(title))
            policy[operation] = policy.get(operation, frozenset()) | allowed
    return policy


def _expand(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return one object per combination of the values that are lists."""
    options = (value if isinstance(value, list) else [value] for value in values.values())
    combinations = itertools.islice(itertools.product(*options), _MAX_COMBINATIONS)
    return [dict(zip(values, chosen, strict=True)) for chosen in combinations]
