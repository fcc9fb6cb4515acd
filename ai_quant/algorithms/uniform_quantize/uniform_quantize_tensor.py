"""Quantize and dequantize arrays under `UniformQuantParams`, as litert-quantizer's module of this name does."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ai_quant.errors import PlanError
from ai_quant.numerics import affine, dtypes
from ai_quant.qtyping import QuantGranularity, TensorQuantizationConfig, UniformQuantParams


@dataclass(frozen=True)
class IntType:
    """An integer type."""

    num_bits: int
    signed: bool

    @property
    def name(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.num_bits}"


def is_blockwise(granularity: QuantGranularity) -> bool:
    return extract_block_size_from_granularity(granularity) != 0


def extract_block_size_from_granularity(granularity: QuantGranularity) -> int:
    return TensorQuantizationConfig(8, granularity=granularity).block


def get_quantized_range(qtype: IntType) -> tuple[float, float]:
    low, high = dtypes.integer_range(qtype.name)
    return float(low), float(high)


def assign_quantized_type(tensor: np.ndarray, qtype: IntType) -> np.ndarray:
    """Cast whole numbers to the NumPy type that holds `qtype`."""
    return tensor.astype(dtypes.to_numpy(qtype.name))


def fix_quantization_params_rank(
    tensor_data: np.ndarray, quantization_params: UniformQuantParams
) -> UniformQuantParams:
    """Return the parameters with scales and zero points that broadcast against the tensor."""
    params = quantization_params
    if np.ndim(params.scale) == np.ndim(tensor_data):
        return params
    axis = params.quantized_dimension if np.size(params.scale) > 1 else None
    shape = [-1 if position == axis else 1 for position in range(np.ndim(tensor_data))]
    return replace(params, scale=np.reshape(params.scale, shape), zero_point=np.reshape(params.zero_point, shape))


def uniform_quantize(
    tensor_data: np.ndarray, quantization_params: UniformQuantParams, is_blockwise_quant: bool = False
) -> np.ndarray:
    """Round to the nearest quantized value. Symmetric types of 8 bits or more leave their lowest value unused."""
    params = quantization_params
    narrow = params.symmetric and params.signed and params.num_bits >= 8
    dtype = IntType(params.num_bits, params.signed).name
    return affine.quantize(np.asarray(tensor_data), *_per_value(tensor_data, params), dtype, narrow)


def uniform_dequantize(tensor_data: np.ndarray, quantization_params: UniformQuantParams) -> np.ndarray:
    return affine.dequantize(np.asarray(tensor_data), *_per_value(tensor_data, quantization_params))


def symmetric_quantize_bias_tensor(
    bias_content: np.ndarray,
    input_tensor_quant_params: UniformQuantParams,
    weight_tensor_quant_params: UniformQuantParams,
    check_error: bool = False,
) -> UniformQuantParams:
    """Quantize a bias at the product of two scales. With `check_error`, raise if it does not fit its type."""
    scale = np.reshape(input_tensor_quant_params.scale, -1) * np.reshape(weight_tensor_quant_params.scale, -1)
    bits = 64 if input_tensor_quant_params.num_bits == 16 else 32
    params = UniformQuantParams(bits, 0 if len(scale) > 1 else None, scale, np.zeros(len(scale), np.int32))
    if check_error and np.any(np.abs(bias_content) / scale > 2.0 ** (bits - 1)):
        raise PlanError(f"a bias does not fit int{bits} at the scales of its input and weights; widen one of them")
    return replace(params, quantized_data=uniform_quantize(bias_content, params))


def tensor_zp_scale_from_min_max(
    min_value: ArrayLike,
    max_value: ArrayLike,
    num_bits: int,
    symmetric: bool,
    granularity: QuantGranularity,
    clipping_values: np.ndarray | None = None,
    signed: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the zero points and the scales that cover each range, in the shape of the ranges."""
    qtype = IntType(num_bits, signed)
    low, high = np.broadcast_arrays(min_value, max_value)
    if clipping_values is not None:
        low = np.maximum(low, -clipping_values)
        high = np.minimum(high, clipping_values)
    scale, zero_point = affine.choose_scale(low, high, qtype.name, symmetric)
    if symmetric and is_blockwise(granularity):
        scale = affine.block_scales(np.maximum(-low, high).reshape(-1), qtype.name).astype(np.float32)
    return assign_quantized_type(zero_point, qtype).reshape(low.shape), scale.reshape(low.shape)


def _per_value(tensor_data: np.ndarray, params: UniformQuantParams) -> tuple[np.ndarray, np.ndarray]:
    """Return scales and zero points that broadcast against the tensor. Blocks lie along its last axis."""
    if not params.block_size:
        params = fix_quantization_params_rank(tensor_data, params)
        return params.scale, params.zero_point
    shape = (*tensor_data.shape[:-1], tensor_data.shape[-1] // params.block_size)
    zero_point = np.resize(params.zero_point, shape)  # zeros, where there are none
    return np.reshape(params.scale, shape).repeat(params.block_size, -1), zero_point.repeat(params.block_size, -1)
