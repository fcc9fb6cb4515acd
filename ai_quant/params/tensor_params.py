"""An op's plan as the peer's per-tensor parameters, and back."""

import hashlib
from collections.abc import Hashable, Iterable

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.algorithms.registry import PluginResult
from ai_quant.errors import PlanError
from ai_quant.model.constants import Cast, Constant, InMemory
from ai_quant.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.model.qparams import Encoded, QParams
from ai_quant.numerics import dtypes
from ai_quant.ops.links import ends
from ai_quant.ops.roles import Slot
from ai_quant.params import transform_params
from ai_quant.params.plan import OpPlan
from ai_quant.qtyping import (
    NonLinearQuantParams,
    OpToTensorParams,
    QuantTransformation,
    TensorTransformationParams,
    UniformQuantParams,
)

Parameters = UniformQuantParams | NonLinearQuantParams
Codes = dict[Hashable, np.ndarray]  # of constants, so that each is encoded once however many ops use it


def tensor_params(graph: Graph, plan: OpPlan, op_index: int, codes: Codes) -> list[TensorTransformationParams]:
    """One entry per operand that is present, inputs first."""
    if plan.plugin_result is not None:
        return list(plan.plugin_result.raw)
    entries = []
    for slot, tensor_id in (*ends(plan.op, False), *ends(plan.op, True)):
        if tensor_id != ABSENT:
            tensor, encoding = graph.tensors[tensor_id], plan.encodings.get(slot)
            use = OpToTensorParams(
                op_index, [_transformation(plan, slot)], _parameters(tensor, encoding, codes) if encoding else None
            )
            entries.append(TensorTransformationParams(tensor.label, *(use, None) if slot.is_output else (None, [use])))
    return transform_params.described(plan, entries)


def _transformation(plan: OpPlan, slot: Slot) -> QuantTransformation:
    if slot not in plan.encodings:
        return QuantTransformation.NO_QUANTIZE
    if slot.is_output or slot in plan.dequantized:
        return QuantTransformation.ADD_DEQUANTIZE
    return QuantTransformation.QUANTIZE_TENSOR if plan.encodings[slot].data else QuantTransformation.ADD_QUANTIZE


def _parameters(tensor: Tensor, encoding: Encoding, codes: Codes) -> Parameters:
    data, qparams, bits = None, encoding.qparams, dtypes.bits(encoding.dtype)
    if encoding.data:
        if encoding.data.key not in codes:
            codes[encoding.data.key] = encoding.data.values()
        data = codes[encoding.data.key].reshape(tensor.shape)
    holder = dtypes.to_numpy(encoding.dtype)
    if encoding.block_scales:
        scale = encoding.block_scales.values().astype(np.float32)
        return UniformQuantParams(
            bits, len(tensor.shape) - 1, scale, np.zeros(scale.shape, holder), True, data, encoding.block
        )
    if qparams is None:
        return NonLinearQuantParams(bits, data)
    axis = qparams.axis if qparams.per_channel else None
    # Shaped to broadcast against the tensor.
    shape = [-1 if position == axis else 1 for position in range(len(tensor.shape))]
    scale, zero_point = qparams.scale.reshape(shape), qparams.zero_point.astype(holder).reshape(shape)
    return UniformQuantParams(bits, axis, scale, zero_point, encoding.symmetric, data, signed=holder.kind == "i")


def plugin_result(graph: Graph, op: Op, entries: Iterable[TensorTransformationParams]) -> PluginResult:
    """What a user's materialize function returned for an op, as encodings."""
    entries = list(entries)
    encodings, dequantized = {}, set()
    operands = [(slot, graph.tensors[i]) for slot, i in (*ends(op, False), *ends(op, True)) if i != ABSENT]
    produced: set[str] = set()
    for entry in entries:
        name = entry.tensor_name
        if entry.producer:
            if name in produced or not any(slot.is_output and tensor.label == name for slot, tensor in operands):
                raise PlanError(
                    f'the tensor "{name}" has more than one producer; return one, for the op\'s own outputs'
                )
            produced.add(name)
        for slot, tensor in operands:
            use = entry.producer if slot.is_output else next(iter(entry.consumers or ()), None)
            if tensor.label == name and use and use.parameters:
                steps = set(use.transformations)
                if steps.isdisjoint(transform_params.FLOAT_STEPS) and tensor.is_float:
                    is_stored = not slot.is_output and QuantTransformation.ADD_QUANTIZE not in steps
                    encodings[slot] = _encoding(tensor, use.parameters, tensor.dense if is_stored else None)
                    if encodings[slot].data and QuantTransformation.ADD_DEQUANTIZE in steps:
                        dequantized.add(slot)
    return PluginResult(transform_params.attached(op, entries, encodings), frozenset(dequantized), entries)


def _encoding(tensor: Tensor, parameters: Parameters, source: Constant | None) -> Encoding:
    is_uniform = isinstance(parameters, UniformQuantParams)
    family = ("int" if getattr(parameters, "signed", True) else "uint") if is_uniform else "float"
    dtype = f"{family}{parameters.num_bits}"
    codes = parameters.quantized_data
    if (
        not dtypes.is_numeric(dtype)
        or (codes is not None and np.size(codes) != tensor.size)
        or not (is_uniform or source)
    ):
        raise PlanError(
            f'the parameters of "{tensor.label}" do not fit it in type or size; mend the registered function'
        )
    data = None
    if source and codes is not None:
        data = _in_memory(np.asarray(codes, dtypes.to_numpy(dtype)).reshape(tensor.shape), dtype)
    if not isinstance(parameters, UniformQuantParams):
        return Encoding(dtype, data=data or (source and Cast(source, dtype)))
    scale = np.asarray(parameters.scale, np.float32).reshape(-1)
    if parameters.block_size:
        scales = scale.astype(np.float16).reshape(*tensor.shape[:-1], -1)
        return Encoding(dtype, data=data, block_scales=_in_memory(scales, "float16"))
    zero_point = np.resize(np.asarray(parameters.zero_point, np.int64), len(scale))
    qparams = QParams(scale, zero_point, parameters.quantized_dimension or 0)
    return Encoding(dtype, qparams, data or (source and Encoded(source, dtype, qparams)), parameters.symmetric)


def _in_memory(array: np.ndarray, dtype: str) -> Constant:
    """Keyed by content, so that equal results share a buffer."""
    return InMemory(array, dtype, (dtype, hashlib.sha256(array.tobytes()).digest()))
