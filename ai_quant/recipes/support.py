"""Tell whether an operation can take a config at all. What one op's own operands allow is for the planner."""

from dataclasses import replace

from ai_quant.algorithms.registry import ALGORITHMS, CONFIG_CHECKS, PLUGINS, AlgorithmName, why_declined
from ai_quant.errors import one_line
from ai_quant.litert.model.graph import INPUT, OUTPUT
from ai_quant.litert.ops.roles import OpSpec, Weight
from ai_quant.litert.ops.stored_weights import STORED_WEIGHTS, TABLE_READERS
from ai_quant.litert.ops.table import OPS
from ai_quant.numerics import quantized_types
from ai_quant.recipes.config import Mode, OpQuantizationConfig, QuantGranularity, TensorDataType

NO_KERNEL = "LiteRT has no quantized kernel for it"
NO_WEIGHTS = "it has no weights"
CUSTOM_OP = "CUSTOM_OP"  # in a rule: the custom ops that the registry has
FUSED_WEIGHTS = ("int8", "int4", "int2")
_ELSEWHERE = "which are for the QDQ form or for export"

# litert-quantizer's name for an op, where it is not the schema's.
_RECIPE_NAMES = {"TRANSPOSE_CONV": "CONV_2D_TRANSPOSE"}
_SCHEMA_NAMES = {name: kind for kind, name in _RECIPE_NAMES.items()}


def operation_name(kind: str) -> str:
    """Return the name that recipes have for a kind of op."""
    return _RECIPE_NAMES.get(kind, kind)


def op_kind(operation: str) -> str:
    """Return the kind of op that a recipe's name stands for."""
    return _SCHEMA_NAMES.get(operation, operation)


def why_unsupported(
    operation: str, algorithm: str, config: OpQuantizationConfig, named: bool = True, any_type: bool = False
) -> str | None:
    """Return why the operation cannot take the config, or None. `named` is false for a `*` rule."""
    if algorithm == AlgorithmName.NO_QUANTIZE:
        return None
    if algorithm in CONFIG_CHECKS and not config.skip_checks:
        try:
            CONFIG_CHECKS[algorithm](operation, config)
        except ValueError as cause:
            return one_line(cause)
    if (algorithm, operation) in PLUGINS:
        return None
    if algorithm not in ALGORITHMS:
        return f"{algorithm} is not registered for it"
    return why_builtin_declines(operation, algorithm, config, named, any_type)


def why_builtin_declines(
    operation: str, algorithm: str, config: OpQuantizationConfig, named: bool = True, any_type: bool = False
) -> str | None:
    """Return why a built-in algorithm cannot give the operation this config, whatever users have registered."""
    if operation == CUSTOM_OP:
        if config.mode is not Mode.STATIC:
            return "its specs need a static rule"
        return why_invalid(algorithm, config, any_type)
    is_gathered = operation in TABLE_READERS and config.mode is Mode.STATIC  # its integer kernel reads the table
    if operation in STORED_WEIGHTS and not is_gathered:
        return why_invalid(algorithm, config, any_type) or why_declined(
            algorithm, operation, config.weights.symmetric, config.weights.algorithm_params
        )
    # A FAKE_QUANT becomes a range, and a MAXIMUM or MINIMUM where the type itself does not clip to it.
    spec = OPS.get("MAXIMUM" if operation == "FAKE_QUANT" else op_kind(operation))
    if spec is None:
        return NO_WEIGHTS if config.mode is not Mode.STATIC else NO_KERNEL
    return (
        why_invalid(algorithm, config, any_type)
        or _why_no_kernel(spec, _nearest_fused(config, any_type), named)
        or why_declined(algorithm, operation, config.weights.symmetric, config.weights.algorithm_params)
    )


def kernel_for(storage: str) -> str:
    """Return the fused kernel whose limits stand for those of an activation type."""
    return "int16" if storage.endswith("16") else "int8"


def _nearest_fused(config: OpQuantizationConfig, any_type: bool) -> OpQuantizationConfig:
    """Return the nearest config with fused kernels. One of other types goes to the same ops as that would."""
    weights = config.weights
    activations = config.activation_tensor_config
    if config.mode is not Mode.FLOAT16 and weights.storage not in FUSED_WEIGHTS:
        weights = weights.as_type("int4" if weights.num_bits == 4 else "int8")
    if activations and any_type:
        activations = activations.as_type(kernel_for(activations.storage))
    return replace(config, weight_tensor_config=weights, activation_tensor_config=activations)


def why_invalid(algorithm: str, config: OpQuantizationConfig, any_type: bool = False) -> str | None:
    """Return why no op at all could take the config, or None."""
    mode = config.mode
    activations = config.activation_tensor_config
    if mode is Mode.FLOAT:
        return "the config has no weight_tensor_config"
    if activations and mode is not Mode.STATIC:
        return "quantized activations need compute_precision INTEGER"
    if (algorithm == AlgorithmName.FLOAT_CASTING) != (mode is Mode.FLOAT16):
        return "float_casting goes with FLOAT weights and compute_precision FLOAT, and only with them"
    weight_types = ("float16",) if mode is Mode.FLOAT16 else quantized_types.TYPES
    if config.weights.storage not in weight_types:
        return f"LiteRT has no kernels for {config.weights.storage} weights"
    if activations and activations.storage not in quantized_types.TYPES[1:]:
        return f"LiteRT has no kernels for {activations.storage} activations"
    if config.weights.storage not in FUSED_WEIGHTS and config.weights.block:
        return "blockwise weights are signed integers of up to 8 bits"
    if config.weights.storage not in FUSED_WEIGHTS and mode in (Mode.STATIC, Mode.DYNAMIC) and not any_type:
        return f"LiteRT has no kernels for {config.weights.storage} weights, {_ELSEWHERE}"
    if activations and activations.storage not in ("int8", "uint8", "int16") and not any_type:
        return f"LiteRT has no kernels for {activations.storage} activations, {_ELSEWHERE}"
    if mode is Mode.FLOAT16 or config.skip_checks:
        return None
    if config.explicit_dequantize != (mode is Mode.WEIGHT_ONLY):
        return "explicit_dequantize must be true with compute_precision FLOAT, and false with INTEGER"
    if not config.weights.symmetric and mode is not Mode.WEIGHT_ONLY and not any_type:
        return "integer kernels need symmetric weights"
    if config.weights.block and mode is not Mode.DYNAMIC:
        return "blockwise weights run only in dynamic ops"
    if activations and activations.granularity is not QuantGranularity.TENSORWISE:
        return "activations must be TENSORWISE"
    if activations and activations.num_bits == 16 and not activations.symmetric and not any_type:
        return "int16 activations must be symmetric"
    return None


def kernel_bits(weight: Weight, kernel: str) -> tuple[int, ...]:
    """Return the bit widths of the weights that a kernel takes."""
    return {"dynamic": weight.dynamic, "int8": weight.int8, "int16": weight.int16}.get(kernel, ())


def _why_no_kernel(spec: OpSpec, config: OpQuantizationConfig, named: bool) -> str | None:
    """Return why LiteRT has no kernel of this op for the config, or None."""
    kernel = config.activations.storage if config.mode is Mode.STATIC else "dynamic"
    weight = spec.weight
    bits = config.weights.num_bits
    if config.mode is Mode.STATIC:
        if config.activations.dtype is TensorDataType.UINT:
            return None if spec.name in (INPUT, OUTPUT) else "uint8 is only for INPUT and OUTPUT, or for the QDQ form"
        if kernel not in spec.versions and not config.skip_checks:
            if not weight:
                return f"LiteRT has no {kernel} kernel for it"
            kernel = "dynamic"  # the planner quantizes its weights alone
    elif not weight:
        return NO_WEIGHTS
    if not weight or config.skip_checks or config.mode is Mode.FLOAT16:
        return None
    if config.weights.block:
        return None if weight.blockwise else "it has no kernel for blockwise weights"
    if config.mode is not Mode.WEIGHT_ONLY and bits not in kernel_bits(weight, kernel):
        return f"it has no correct {kernel} kernel for {bits}-bit weights"
    if bits < 8 and weight.narrow_if_named and not named:
        return f"it takes {bits}-bit weights only from a rule that names it"
    return None
