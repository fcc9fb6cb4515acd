"""Give a built-in algorithm the form of litert-quantizer's `get_tensor_quant_params`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.algorithms.base import WeightFormat, WeightRequest
from ai_quant.algorithms.registry import ALGORITHMS
from ai_quant.algorithms.uniform_quantize.uniform_quantize_tensor import tensor_zp_scale_from_min_max, uniform_quantize
from ai_quant.algorithms.utils.common_utils import get_weight_quantized_dim
from ai_quant.errors import PlanError
from ai_quant.litert.model.constants import InMemory
from ai_quant.pipeline.params.tensor_params import parameters_of
from ai_quant.qtyping import OpInfo, TensorDataType, TensorQuantizationConfig, UniformQuantParams
from ai_quant.recipes.config import Mode


def quant_params(
    algorithm_key: str,
    op_info: OpInfo,
    tensor_quant_config: TensorQuantizationConfig,
    tensor_content: np.ndarray | None = None,
    tensor_qsv: Mapping[str, Any] | None = None,
) -> UniformQuantParams:
    """Return a tensor's parameters: from its range if that is given, and else by the algorithm from its content."""
    config = tensor_quant_config
    axis = get_weight_quantized_dim(op_info, tensor_content, config.granularity)
    if tensor_qsv and "min" in tensor_qsv:
        signed = config.dtype is not TensorDataType.UINT
        bounds = tensor_qsv["min"], tensor_qsv["max"]
        zero_point, scale = tensor_zp_scale_from_min_max(
            *bounds, config.num_bits, config.symmetric, config.granularity, signed=signed
        )
        params = UniformQuantParams(
            config.num_bits, axis, scale, zero_point, config.symmetric, None, config.block, signed=signed
        )
        if tensor_content is None:
            return params
        return replace(params, quantized_data=uniform_quantize(tensor_content, params))
    if tensor_content is None:
        raise PlanError(f"an activation of {op_info.op_name} has no range; pass the statistics of a calibration")
    is_dynamic_layer = op_info.op_name == "FULLY_CONNECTED" and op_info.op_quant_config.mode is Mode.DYNAMIC
    narrow_int4 = is_dynamic_layer and config.storage == "int4" and not config.block
    weight_format = WeightFormat(
        config.storage, 0 if config.block else axis, config.symmetric, config.block, narrow_int4
    )
    request = WeightRequest(InMemory(np.asarray(tensor_content, np.float32)), weight_format)
    parameters = parameters_of(tensor_content.shape, ALGORITHMS[algorithm_key].encode(request), {})
    assert isinstance(parameters, UniformQuantParams)
    return parameters
