"""Build a recipe rule by rule, and ask it about ops, as in litert-quantizer."""

from dataclasses import dataclass, field, replace
from typing import Any

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.base.input_files import InputFiles
from ai_quant.qtyping import (
    ModelQuantizationRecipe,
    OpQuantizationConfig,
    QuantGranularity,
    TensorDataType,
)
from ai_quant.recipes import config as configs
from ai_quant.recipes.library import RecipeLike, load_recipe
from ai_quant.recipes.parsing import make_rule
from ai_quant.recipes.rules import Recipe, Scope

__all__ = ["AlgorithmName", "ModelQuantizationRecipe", "OpQuantizationRecipe", "RecipeManager"]

_MIN_MAX = AlgorithmName.MIN_MAX_UNIFORM_QUANT
_PER_CHANNEL = QuantGranularity.CHANNELWISE


@dataclass
class OpQuantizationRecipe:
    """One rule, whose fields are the arguments of `RecipeManager.add_quantization_config`."""

    regex: str
    operation: str
    algorithm_key: str
    op_config: OpQuantizationConfig = field(default_factory=OpQuantizationConfig)


class RecipeManager:
    """A recipe that a script changes in place."""

    def __init__(self) -> None:
        self.recipe = Recipe()
        self.inputs = InputFiles()  # the files that its recipes came from

    def load_quantization_recipe(self, quantization_recipe: RecipeLike) -> None:
        """Replace all rules."""
        with self.inputs.recording():
            self.recipe = load_recipe(quantization_recipe, self.recipe.policy)

    def get_quantization_recipe(self) -> Any:
        return self.recipe.to_json()

    def need_calibration(self) -> bool:
        return self.recipe.needs_calibration

    def get_quantization_configs(self, target_op_name: str, scope_name: str) -> tuple[str, OpQuantizationConfig]:
        """Return the algorithm key and the config of the rule that wins, or `no_quantize`."""
        rule = self.recipe.choose(str(target_op_name), Scope(scope_name, scope_name)).rule
        if rule is None:
            return AlgorithmName.NO_QUANTIZE, OpQuantizationConfig()
        key = rule.algorithm_key
        if key in set(AlgorithmName):
            key = AlgorithmName(key)
        return key, rule.op_config

    def add_quantization_config(
        self,
        regex: str,
        operation_name: str,
        op_config: OpQuantizationConfig | None = None,
        algorithm_key: str = _MIN_MAX,
    ) -> None:
        """Append a rule. One that names an op which cannot take its config is an error."""
        rules = self.recipe.rules
        rule = make_rule(self.recipe, f"rule {len(rules) + 1}", regex, operation_name, algorithm_key, op_config)
        self.recipe = replace(self.recipe, rules=(*rules, rule))

    def add_dynamic_config(
        self,
        regex: str,
        operation_name: str,
        num_bits: int,
        granularity: str = _PER_CHANNEL,
        algorithm_key: str = _MIN_MAX,
    ) -> None:
        config = configs.dynamic_config(num_bits, granularity)
        self.add_quantization_config(regex, operation_name, config, algorithm_key)

    def add_weight_only_config(
        self,
        regex: str,
        operation_name: str,
        num_bits: int,
        granularity: str = _PER_CHANNEL,
        algorithm_key: str = _MIN_MAX,
    ) -> None:
        config = configs.weight_only_config(num_bits, granularity)
        if algorithm_key == AlgorithmName.FLOAT_CASTING:
            unblocked = config.as_weight_only().weights  # a cast has no scales, so any granularity will do
            weights = replace(unblocked, dtype=TensorDataType.FLOAT)
            config = replace(config, weight_tensor_config=weights)
        self.add_quantization_config(regex, operation_name, config, algorithm_key)

    def add_static_config(
        self,
        regex: str,
        operation_name: str,
        activation_num_bits: int,
        weight_num_bits: int,
        weight_granularity: str = _PER_CHANNEL,
        algorithm_key: str = _MIN_MAX,
    ) -> None:
        config = configs.static_config(activation_num_bits, weight_num_bits, weight_granularity)
        self.add_quantization_config(regex, operation_name, config, algorithm_key)
