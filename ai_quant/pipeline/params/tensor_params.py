"""An op's plan as litert-quantizer's per-tensor parameters, and back."""

import hashlib
from collections.abc import Hashable, Iterable

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.algorithms.registry import PluginResult
from ai_quant.errors import PlanError
from ai_quant.litert.model.constants import Cast, Constant, InMemory, Shape
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.litert.model.qparams import Encoded, QParams
from ai_quant.litert.ops.links import ends
from ai_quant.litert.ops.roles import Slot
from ai_quant.numerics import dtypes
from ai_quant.pipeline.params import transform_params
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.qtyping import (
    NonLinearQuantParams,
    OpToTensorParams,
    QuantTransformation,
    TensorTransformationParams,
    UniformQuantParams,
)

Parameters = UniformQuantParams | NonLinearQuantParams
QuantizedValues = dict[Hashable, np.ndarray]  # of constants, so that each is encoded once however many ops use it


def tensor_params(
    graph: Graph, plan: OpPlan, op_index: int, quantized: QuantizedValues
) -> list[TensorTransformationParams]:
    """Return one entry for each operand that is present, inputs first."""
    if plan.plugin_result is not None:
        return list(plan.plugin_result.raw)
    entries = []
    for slot, tensor in _operands(graph, plan.op):
        encoding = plan.encodings.get(slot)
        parameters = parameters_of(tensor.shape, encoding, quantized) if encoding else None
        use = OpToTensorParams(op_index, [_transformation(plan, slot)], parameters)
        if slot.is_output:
            entries.append(TensorTransformationParams(tensor.label, producer=use))
        else:
            entries.append(TensorTransformationParams(tensor.label, consumers=[use]))
    return transform_params.described(plan, entries)


def _operands(graph: Graph, op: Op) -> list[tuple[Slot, Tensor]]:
    return [(slot, graph.tensors[i]) for slot, i in (*ends(op, False), *ends(op, True)) if i != ABSENT]


def _transformation(plan: OpPlan, slot: Slot) -> QuantTransformation:
    if slot not in plan.encodings:
        return QuantTransformation.NO_QUANTIZE
    if slot.is_output or slot in plan.dequantized:
        return QuantTransformation.ADD_DEQUANTIZE
    return QuantTransformation.QUANTIZE_TENSOR if plan.encodings[slot].data else QuantTransformation.ADD_QUANTIZE


def parameters_of(shape: Shape, encoding: Encoding, quantized: QuantizedValues) -> Parameters:
    """Return the encoding of a tensor of this shape in litert-quantizer's form."""
    qparams = encoding.qparams
    bits = dtypes.bits(encoding.dtype)
    data = None
    if encoding.data:
        if encoding.data.key not in quantized:
            quantized[encoding.data.key] = encoding.data.values()
        data = quantized[encoding.data.key].reshape(shape)
    holder = dtypes.to_numpy(encoding.dtype)
    if encoding.block_scales:
        scale = encoding.block_scales.values().astype(np.float32)
        return UniformQuantParams(
            bits, len(shape) - 1, scale, np.zeros(scale.shape, holder), True, data, encoding.block
        )
    if qparams is None:
        return NonLinearQuantParams(bits, data)
    axis = qparams.axis if qparams.per_channel else None
    # Shaped to broadcast against the tensor.
    spread = [-1 if position == axis else 1 for position in range(len(shape))]
    scale, zero_point = qparams.scale.reshape(spread), qparams.zero_point.astype(holder).reshape(spread)
    return UniformQuantParams(bits, axis, scale, zero_point, encoding.symmetric, data, signed=holder.kind == "i")


def plugin_result(graph: Graph, op: Op, entries: Iterable[TensorTransformationParams]) -> PluginResult:
    """Translate what a user's materialize function returned for an op into encodings."""
    entries = list(entries)
    encodings = {}
    dequantized = set()
    operands = _operands(graph, op)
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
            if tensor.label != name or not (tensor.is_float and use and use.parameters):
                continue
            steps = set(use.transformations)
            if steps.isdisjoint(transform_params.FLOAT_STEPS):
                is_stored = not slot.is_output and QuantTransformation.ADD_QUANTIZE not in steps
                encodings[slot] = _encoding(tensor, use.parameters, tensor.dense if is_stored else None)
                if encodings[slot].data and QuantTransformation.ADD_DEQUANTIZE in steps:
                    dequantized.add(slot)
    return PluginResult(transform_params.attached(op, entries, encodings), frozenset(dequantized), entries)


def _encoding(tensor: Tensor, parameters: Parameters, source: Constant | None) -> Encoding:
    """Translate a user's parameters into an encoding. `source` holds the floats of a constant to store."""
    is_uniform = isinstance(parameters, UniformQuantParams)
    family = "float"
    if isinstance(parameters, UniformQuantParams):
        family = "int" if parameters.signed else "uint"
    dtype = f"{family}{parameters.num_bits}"
    quantized = parameters.quantized_data
    if (
        not dtypes.is_numeric(dtype)
        or (quantized is not None and np.size(quantized) != tensor.size)
        or not (is_uniform or source)
    ):
        raise PlanError(
            f'the parameters of "{tensor.label}" do not fit it in type or size; mend the registered function'
        )
    data = None
    if source and quantized is not None:
        data = _in_memory(np.asarray(quantized, dtypes.to_numpy(dtype)).reshape(tensor.shape), dtype)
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
    """Return a constant that is keyed by its content, so that equal results share a buffer."""
    return InMemory(array, dtype, (dtype, hashlib.sha256(array.tobytes()).digest()))
