"""litert-quantizer's `materialize_*` functions, which apply a user's `get_tensor_quant_params` to an op.

They are all one function here, since the op table knows what each operand is to its kernel.
"""

from collections.abc import Callable, MutableMapping
from dataclasses import replace
from typing import Any

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.algorithms.uniform_quantize.naive_min_max_quantize import check_if_quantized as check_if_quantized
from ai_quant.algorithms.uniform_quantize.uniform_quantize_tensor import symmetric_quantize_bias_tensor
from ai_quant.algorithms.utils.common_utils import TensorQuantParamsCache, check_if_valid_op_config
from ai_quant.litert.model.graph import ABSENT
from ai_quant.litert.ops.roles import Act, Bias, Weight
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.params.plugins import builtin_materialize
from ai_quant.qtyping import GetTensorQuantParamsFuncSignature, GraphInfo, OpInfo, TensorTransformationParams
from ai_quant.recipes.support import op_kind
from ai_quant.utils.tfl_flatbuffer_utils import get_tensor_data

check_op_quantization_config = check_if_valid_op_config


def __getattr__(name: str) -> Callable[..., list[TensorTransformationParams]]:
    if name.startswith("materialize_"):
        return materialize
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def materialize(
    get_tensor_quant_params_fn: GetTensorQuantParamsFuncSignature,
    op_info: OpInfo,
    graph_info: GraphInfo,
    tensor_name_to_qsv: MutableMapping[str, Any],
    tensor_quant_params_cache: TensorQuantParamsCache | None = None,
) -> list[TensorTransformationParams]:
    """Plan an op as min-max does, then let the function choose for its weights and for its free activations.

    Scales that a kernel fixes or shares stay as they are, and a bias follows the new scales.
    """
    entries = builtin_materialize(AlgorithmName.MIN_MAX_UNIFORM_QUANT)(op_info, graph_info, tensor_name_to_qsv)
    spec = OPS.get(op_kind(str(op_info.op_name)))
    if spec is None or len(entries) != sum(i != ABSENT for i in (*op_info.op.inputs, *op_info.op.outputs)):
        return entries
    config = op_info.op_quant_config
    remaining = iter(entries)
    chosen: dict[int, Any] = {}  # the parameters of the inputs, by position
    for is_input, indices, roles in ((True, op_info.op.inputs, spec.inputs), (False, op_info.op.outputs, spec.outputs)):
        for position, index in enumerate(indices):
            if index == ABSENT:
                continue
            entry = next(remaining)
            (use,) = entry.consumers or [entry.producer]
            if use is None or use.parameters is None:
                continue
            role = roles[min(position, len(roles) - 1)]
            content = get_tensor_data(graph_info.subgraph_tensors[index], graph_info.buffers)
            qsv = tensor_name_to_qsv.get(entry.tensor_name)
            params = use.parameters
            if isinstance(role, Weight) and content is not None:
                params = get_tensor_quant_params_fn(op_info, config.weights, content, qsv)
            elif role == Act():
                params = get_tensor_quant_params_fn(op_info, config.activations, content, qsv)
            elif isinstance(role, Bias) and content is not None:
                params = symmetric_quantize_bias_tensor(content, chosen[role.input], chosen[role.weight])
            if is_input:
                chosen[position] = params
                entry.consumers = [replace(use, parameters=params)]
            else:
                entry.producer = replace(use, parameters=params)
    return entries
