"""The configs that min-max takes for each op, in the form of litert-quantizer's policies."""

import itertools
from dataclasses import replace

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.base.files import parse_json
from ai_quant.errors import RecipeError
from ai_quant.litert.ops.table import OPS
from ai_quant.qtyping import ConfigCheckPolicyDict, QuantGranularity, TFLOperationName
from ai_quant.recipes.config import OpQuantizationConfig, dynamic_config, static_config, weight_only_config
from ai_quant.recipes.parsing import parse_policy
from ai_quant.recipes.support import operation_name, why_builtin_declines


def update_default_config_policy(raw_json_policy: str) -> ConfigCheckPolicyDict:
    """Return the policy in a JSON text. To put it in force, register it with `algorithm_manager`."""
    policy = parse_policy(parse_json(raw_json_policy, "the policy", RecipeError), "the policy")
    return {TFLOperationName(operation): list(configs) for operation, configs in policy.items()}


def _usual_configs() -> list[OpQuantizationConfig]:
    configs = []
    for bits, granularity in itertools.product((8, 4, 2), QuantGranularity):
        weight_only = weight_only_config(bits, granularity)
        asymmetric = replace(weight_only, weight_tensor_config=replace(weight_only.weights, symmetric=False))
        int8 = static_config(8, bits, granularity)
        activations = replace(int8.activations, symmetric=True), int8.activations.as_type("uint8")
        configs += [
            dynamic_config(bits, granularity),
            weight_only,
            asymmetric,
            int8,
            static_config(16, bits, granularity),
        ]
        configs += [replace(int8, activation_tensor_config=config) for config in activations]
    return configs


def _default_policy() -> ConfigCheckPolicyDict:
    configs = _usual_configs()
    return {
        TFLOperationName(operation): [
            config
            for config in configs
            if why_builtin_declines(operation, AlgorithmName.MIN_MAX_UNIFORM_QUANT, config) is None
        ]
        for operation in map(operation_name, OPS)
    }


DEFAULT_CONFIG_CHECK_POLICY = _default_policy()
