"""Look up and register the functions that quantize one op, as in litert-quantizer."""

from dataclasses import dataclass, replace
from typing import Any

from ai_quant.algorithms import registry
from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.algorithms.utils.common_utils import check_if_valid_op_config
from ai_quant.errors import RecipeError, suggest
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.params.plugins import Function, as_plugin, builtin_materialize, init_qsvs, min_max_calibrate
from ai_quant.qtyping import ConfigCheckPolicyDict, OpQuantizationConfig, QuantizeMode, TFLOperationName
from ai_quant.recipes.parsing import parse_operation
from ai_quant.recipes.support import operation_name, why_unsupported
from ai_quant.utils.qsv_utils import min_max_update

__all__ = [
    "AlgorithmName",
    "check_op_quantization_config",
    "get_init_qsv_func",
    "get_quantization_func",
    "get_supported_ops",
    "get_update_qsv_func",
    "is_algorithm_registered",
    "is_op_registered",
    "register_config_check_policy_func",
    "register_op_quant_config_validation_func",
    "register_quantized_op",
]

_FUNCTIONS: dict[tuple[str, str], dict[Any, Function | None]] = {}


def register_quantized_op(
    algorithm_key: str,
    tfl_op_name: str,
    init_qsv_func: Function | None = None,
    calibration_func: Function | None = None,
    materialize_func: Function | None = None,
    update_qsv_func: Function | None = None,
) -> None:
    """Plan this op with `materialize_func` wherever a rule has this key. The key may be a new one."""
    key = str(algorithm_key), parse_operation(tfl_op_name, "tfl_op_name")
    if materialize_func is None or key[0] == AlgorithmName.NO_QUANTIZE:
        raise RecipeError(f"{key[0]}: give a materialize_func, and a key other than no_quantize")
    registry.PLUGINS[key] = as_plugin(materialize_func, calibration_func, update_qsv_func)
    _FUNCTIONS[key] = {
        "init": init_qsv_func,
        "update": update_qsv_func,
        QuantizeMode.CALIBRATE: calibration_func,
        QuantizeMode.MATERIALIZE: materialize_func,
    }


def register_op_quant_config_validation_func(algorithm_key: str, config_check_func: Function) -> None:
    """Register a check. `config_check_func(op_name, op_config, policy)` raises `ValueError` to decline a config."""
    registry.CONFIG_CHECKS[str(algorithm_key)] = replace(_config_check(algorithm_key), function=config_check_func)


def register_config_check_policy_func(algorithm_key: str, config_check_policy: ConfigCheckPolicyDict | None) -> None:
    """Give the algorithm's check this policy. Without a check, it takes only the configs that the policy lists."""
    registry.CONFIG_CHECKS[str(algorithm_key)] = replace(_config_check(algorithm_key), policy=config_check_policy)


def get_quantization_func(algorithm_key: str, tfl_op_name: str, quantize_mode: QuantizeMode) -> Function:
    """Return the function that calibrates or materializes this op: a registered one, or else the built-in one."""
    builtin = builtin_materialize(algorithm_key) if quantize_mode is QuantizeMode.MATERIALIZE else min_max_calibrate
    return _registered(algorithm_key, tfl_op_name, quantize_mode) or builtin


def get_init_qsv_func(algorithm_key: str, tfl_op_name: str) -> Function:
    """Return the function that starts an op's statistics. They start empty, so the built-in one gives none."""
    return _registered(algorithm_key, tfl_op_name, "init") or init_qsvs


def get_update_qsv_func(algorithm_key: str, tfl_op_name: str) -> Function:
    return _registered(algorithm_key, tfl_op_name, "update") or min_max_update


def get_supported_ops(alg_key: str) -> list[Any]:
    """Return the ops that an algorithm takes, built in or registered."""
    if not is_algorithm_registered(alg_key):
        raise RecipeError(f'the algorithm "{alg_key}" is not registered; {suggest(alg_key, registry.algorithm_keys())}')
    algorithm = registry.ALGORITHMS.get(alg_key)
    is_for_weights = alg_key == AlgorithmName.FLOAT_CASTING
    every = [name for name, spec in OPS.items() if spec.weight or not is_for_weights]
    builtin = (algorithm.operations or every) if algorithm else ()
    names = [*map(operation_name, builtin), *(name for key, name in registry.PLUGINS if key == alg_key)]
    return [TFLOperationName(name) for name in dict.fromkeys(names)]


def is_algorithm_registered(quantization_algorithm: str) -> bool:
    return quantization_algorithm != AlgorithmName.NO_QUANTIZE and quantization_algorithm in registry.algorithm_keys()


def is_op_registered(quantization_algorithm: str, tfl_op_name: str) -> bool:
    return is_algorithm_registered(quantization_algorithm) and tfl_op_name in get_supported_ops(quantization_algorithm)


def check_op_quantization_config(
    quantization_algorithm: str, tfl_op_name: str, op_quantization_config: OpQuantizationConfig
) -> None:
    obstacle = why_unsupported(str(tfl_op_name), quantization_algorithm, op_quantization_config)
    if obstacle:
        raise RecipeError(f"{tfl_op_name} cannot take this config, as {obstacle}; change it, or use no_quantize")


@dataclass(frozen=True)
class _ConfigCheck:
    """What a user has registered to narrow the configs of one algorithm."""

    function: Function | None = None
    policy: ConfigCheckPolicyDict | None = None

    def __call__(self, operation: str, config: OpQuantizationConfig) -> None:
        from ai_quant.default_policy import DEFAULT_CONFIG_CHECK_POLICY  # which is slow to work out

        policy = DEFAULT_CONFIG_CHECK_POLICY if self.policy is None else self.policy
        if self.function:
            self.function(TFLOperationName(operation), config, policy)
        elif policy is not DEFAULT_CONFIG_CHECK_POLICY:
            check_if_valid_op_config(operation, config, policy)


def _config_check(algorithm_key: str) -> _ConfigCheck:
    check = registry.CONFIG_CHECKS.get(str(algorithm_key))
    return check if isinstance(check, _ConfigCheck) else _ConfigCheck()


def _registered(algorithm: str, operation: str, role: Any) -> Function | None:
    """Return the function that a user registered for this role, if any."""
    if operation not in get_supported_ops(algorithm):
        raise RecipeError(f"{algorithm} is not registered for {operation}; call register_quantized_op")
    key = str(algorithm), str(operation)
    return _FUNCTIONS[key][role] if key in registry.PLUGINS else None
