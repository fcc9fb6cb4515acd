"""Each built-in recipe as a function that returns its rules, such as `recipe.static_wi8_ai8()`."""

from collections.abc import Callable
from typing import Any

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.errors import suggest
from ai_quant.qtyping import QuantGranularity, TFLOperationName
from ai_quant.recipes.library import DEFAULT_SECTION, builtin_json, builtin_names, describe_builtin, load_sections

__all__ = ["AlgorithmName", "QuantGranularity", "TFLOperationName"]


def _function_for(name: str) -> Callable[..., Any]:
    def rules(
        algorithm_key: str | None = None,
        regex: str | None = None,
        operation_name: str | None = None,
        granularity: str | None = None,
    ) -> Any:
        changes = {"algorithm_key": algorithm_key, "regex": regex, "operation": operation_name}
        given = {key: str(value) for key, value in changes.items() if value is not None}
        sections = {key: recipe.to_json() for key, recipe in load_sections(builtin_json(name)).items() if recipe}
        for content in sections.values():
            for rule in content if isinstance(content, list) else content["rules"]:
                if not isinstance(rule, dict):  # `auto` has no rules to change
                    continue
                rule |= given
                weights = rule.get("op_config", {}).get("weight_tensor_config")
                if granularity and weights:
                    weights["granularity"] = str(granularity)
        return sections.get(DEFAULT_SECTION, sections)

    rules.__name__ = name
    rules.__doc__ = describe_builtin(name)
    return rules


# They are true members of the module, since litert-torch looks a recipe up in its `__dict__`.
globals().update({name: _function_for(name) for name in builtin_names()})


def __getattr__(name: str) -> Callable[..., Any]:
    raise AttributeError(f'no built-in recipe is named "{name}"; {suggest(name, builtin_names())}')
