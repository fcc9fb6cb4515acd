"""Build the result of a materialize function, as litert-quantizer's module of this name does."""

import enum
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.errors import PlanError, RecipeError
from ai_quant.litert.model.graph import ABSENT
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.params.schema_tables import TensorQuantParamsCache as TensorQuantParamsCache
from ai_quant.qtyping import (
    ConfigCheckPolicyDict,
    GetTensorQuantParamsFuncSignature,
    GraphInfo,
    OpInfo,
    OpQuantizationConfig,
    OpToTensorParams,
    QuantGranularity,
    QuantTransformation,
    TensorTransformationParams,
    TFLOperationName,
    UniformQuantParams,
)
from ai_quant.recipes.config import Mode
from ai_quant.recipes.support import op_kind, operation_name
from ai_quant.utils.tfl_flatbuffer_utils import get_tensor_data, get_tensor_name

DRQ_OR_WEIGHT_ONLY_OPS = frozenset(TFLOperationName(operation_name(kind)) for kind, spec in OPS.items() if spec.weight)


class OpQuantConstraint(enum.Enum):
    """What an op's kernel asks of the scales of its activations."""

    NO_CONSTRAIN = 0
    SAME_AS_INPUT_SCALE = 1
    SAME_AS_OUTPUT_SCALE = 2
    FIXED_OUTPUT_SCALE = 3


def check_if_valid_op_config(
    op_name: str, op_quant_config: OpQuantizationConfig, config_check_policy: ConfigCheckPolicyDict | None
) -> None:
    """Raise a `ValueError` unless the policy lists the config for the op."""

    def essence(config: OpQuantizationConfig) -> list[Any]:
        weights = config.weight_tensor_config if op_name in DRQ_OR_WEIGHT_ONLY_OPS else None
        tensors = (weights, config.activation_tensor_config)
        return [config.mode, config.explicit_dequantize, *(t and replace(t, algorithm_params={}) for t in tensors)]

    if essence(op_quant_config) not in map(essence, (config_check_policy or {}).get(op_name, ())):
        raise RecipeError(f"the config policy does not list that config for {op_name}")


def get_tensor_transformations(
    op_quant_config: OpQuantizationConfig, is_inbounding_tensor: bool, is_constant: bool
) -> list[QuantTransformation]:
    """Return what the config does to one of an op's inputs or outputs."""
    mode = op_quant_config.mode
    if is_inbounding_tensor and is_constant and mode is not Mode.FLOAT:
        is_read_as_is = mode in (Mode.STATIC, Mode.DYNAMIC)
        return [QuantTransformation.QUANTIZE_TENSOR if is_read_as_is else QuantTransformation.ADD_DEQUANTIZE]
    if mode is Mode.STATIC:
        return [QuantTransformation.ADD_QUANTIZE if is_inbounding_tensor else QuantTransformation.ADD_DEQUANTIZE]
    return [QuantTransformation.NO_QUANTIZE]


def get_tensor_transformation_params(
    tensor_name: str,
    op_info: OpInfo,
    is_inbounding_tensor: bool,
    quant_params: UniformQuantParams | None = None,
    is_constant: bool = False,
) -> TensorTransformationParams:
    """Return the entry for one operand. Without parameters, it stays as it is."""
    config = op_info.op_quant_config if quant_params else OpQuantizationConfig()
    steps = get_tensor_transformations(config, is_inbounding_tensor, is_constant)
    use = OpToTensorParams(op_info.subgraph_op_index, steps, quant_params)
    if is_inbounding_tensor:
        return TensorTransformationParams(tensor_name, consumers=[use])
    return TensorTransformationParams(tensor_name, producer=use)


def get_weight_quantized_dim(op_info: OpInfo, tensor_data: np.ndarray | None, granularity: str) -> int | None:
    """Return the axis along which an op's weights have several scales, or None if they have one."""
    spec = OPS.get(op_kind(str(op_info.op_name)))
    if granularity == QuantGranularity.TENSORWISE or tensor_data is None or not (spec and spec.weight):
        return None
    if granularity != QuantGranularity.CHANNELWISE:
        return tensor_data.ndim - 1
    if spec.name == "BATCH_MATMUL":
        return get_bmm_weight_quantized_dim(tensor_data, getattr(op_info.op.builtinOptions, "adjY", False))
    return spec.weight.axis if isinstance(spec.weight.axis, int) else None


def get_bmm_weight_quantized_dim(weight_tensor_data: np.ndarray, adj_y: bool) -> int:
    return weight_tensor_data.ndim - (2 if adj_y else 1)


def get_reduce_dims(quantized_dim: int | None, tensor_shape: Sequence[int]) -> tuple[int, ...] | None:
    """Return the axes over which one scale reaches, or None for all."""
    if quantized_dim is None:
        return None
    return tuple(axis for axis in range(len(tensor_shape)) if axis != quantized_dim)


def materialize_standard_op(
    op_info: OpInfo,
    graph_info: GraphInfo,
    tensor_name_to_qsv: MutableMapping[str, Any],
    get_tensor_quant_params_fn: GetTensorQuantParamsFuncSignature,
    tensor_quant_params_cache: TensorQuantParamsCache | None = None,
    constraint: OpQuantConstraint = OpQuantConstraint.NO_CONSTRAIN,
    inputs_to_ignore: Sequence[int] | None = None,
    outputs_to_ignore: Sequence[int] | None = None,
) -> list[TensorTransformationParams]:
    """Return an entry for each operand that is present, inputs first. Ignored positions stay as they are."""
    config = op_info.op_quant_config
    operands = [
        *_operands(op_info.op.inputs, graph_info, inputs_to_ignore, is_input=True),
        *_operands(op_info.op.outputs, graph_info, outputs_to_ignore, is_input=False),
    ]
    leader = None  # the tensor whose range all activations take
    if constraint in (OpQuantConstraint.SAME_AS_INPUT_SCALE, OpQuantConstraint.SAME_AS_OUTPUT_SCALE):
        side = constraint is OpQuantConstraint.SAME_AS_INPUT_SCALE
        leader = next((tensor for tensor, is_input, is_taken in operands if is_taken and is_input == side), None)
    entries = []
    for tensor, is_input, is_taken in operands:
        content = get_tensor_data(tensor, graph_info.buffers)
        params = None
        if is_taken and content is not None and op_info.op_name in DRQ_OR_WEIGHT_ONLY_OPS:
            qsv = tensor_name_to_qsv.get(get_tensor_name(tensor))
            params = get_tensor_quant_params_fn(op_info, config.weights, content, qsv)
        elif is_taken and config.activation_tensor_config:
            qsv = _range_of(leader or tensor, graph_info, tensor_name_to_qsv)
            params = get_tensor_quant_params_fn(op_info, config.activations, content, qsv)
        name = get_tensor_name(tensor)
        entries.append(get_tensor_transformation_params(name, op_info, is_input, params, content is not None))
    return entries


def materialize_op_with_output_activation_constraint(
    op_info: OpInfo,
    graph_info: GraphInfo,
    tensor_name_to_qsv: MutableMapping[str, Any],
    output_activation_constraints: Mapping[int, UniformQuantParams],
    get_tensor_quant_params_fn: GetTensorQuantParamsFuncSignature,
    tensor_quant_params_cache: TensorQuantParamsCache | None = None,
) -> list[TensorTransformationParams]:
    """Materialize an op whose one output has fixed parameters, which are given by the number of bits."""
    *inputs, output = materialize_standard_op(op_info, graph_info, tensor_name_to_qsv, get_tensor_quant_params_fn)
    activations = op_info.op_quant_config.activation_tensor_config
    if activations:
        if activations.num_bits not in output_activation_constraints:
            raise PlanError(f"{op_info.op_name} has no fixed parameters for {activations.num_bits} bits; give them")
        fixed = output_activation_constraints[activations.num_bits]
        output = get_tensor_transformation_params(output.tensor_name, op_info, False, fixed)
    return [*inputs, output]


def _operands(
    indices: Sequence[int], graph_info: GraphInfo, ignored: Sequence[int] | None, is_input: bool
) -> list[tuple[Any, bool, bool]]:
    """Return each tensor of one side that is present, with that side, and with whether to quantize it."""
    tensors = {position: graph_info.subgraph_tensors[i] for position, i in enumerate(indices) if i != ABSENT}
    return [
        (tensor, is_input, tensor.type == schema.TensorType.FLOAT32 and position not in (ignored or ()))
        for position, tensor in tensors.items()
    ]


def _range_of(tensor: Any, graph_info: GraphInfo, qsvs: Mapping[str, Any]) -> dict[str, Any]:
    name = get_tensor_name(tensor)
    if "min" in qsvs.get(name, {}):
        return qsvs[name]
    content = get_tensor_data(tensor, graph_info.buffers)
    if content is None:
        raise PlanError(f'the statistics have no range for "{name}"; calibrate with samples that reach it')
    return {"min": content.min(keepdims=True), "max": content.max(keepdims=True)}
