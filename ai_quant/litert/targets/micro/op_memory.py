"""What each kernel of TFLite Micro takes from the arena, beside its operands.

The sizes of structs are those of a 64-bit host, which bound those of a 32-bit device.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ai_quant.litert.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.numerics import dtypes

REFERENCE, CMSIS_NN, ETHOS_U = KERNEL_LIBRARIES = ("reference", "cmsis-nn", "ethos-u")
ALIGNMENT = 16
TENSOR_BYTES = 64  # a TfLiteTensor, which ports keep and kernels borrow while they prepare
_QPARAMS_BYTES = 32  # beside one zero point
_LUT_BYTES = 1026
_HELIUM_CHANNELS = 124  # that CMSIS-NN's depthwise kernel takes at a time

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL")
_COPY_SHAPE = (
    *("BATCH_MATMUL", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "L2_POOL_2D"),
    *("EMBEDDING_LOOKUP", "GATHER", "GATHER_ND"),
)
# The bytes of an op's parsed options and of its kernel's own data. Ops that are not listed have neither.
_STRUCTS = {
    kind: sizes
    for kinds, sizes in {
        "ABS RSQRT RELU PRELU HARD_SWISH QUANTIZE DEQUANTIZE": (0, 32),
        "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL": (0, 32),
        "LOGISTIC TANH RELU6 SELECT_V2 SPACE_TO_BATCH_ND EMBEDDING_LOOKUP ASSIGN_VARIABLE ethos-u": (0, 16),
        "ARG_MAX ARG_MIN DEPTH_TO_SPACE SPACE_TO_DEPTH SHAPE SPLIT SPLIT_V CUMSUM": (4, 0),
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": (4, 0),
        "CAST GATHER PACK UNPACK": (8, 0),
        "RESHAPE SQUEEZE": (36, 0),
        "WHILE IF CALL_ONCE L2_NORMALIZATION": (8, 16),
        "DIV LEAKY_RELU MIRROR_PAD BATCH_MATMUL": (4, 32),
        "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL MUL": (4, 48),
        "ADD SUB": (8, 64),
        "PAD PADV2": (0, 64),
        "AVERAGE_POOL_2D MAX_POOL_2D": (40, 32),
        "L2_POOL_2D": (40, 0),
        "CONV_2D DEPTHWISE_CONV_2D": (28, 80),
        "TRANSPOSE_CONV": (20, 96),
        "FULLY_CONNECTED": (32, 80),
        "CONCATENATION SOFTMAX": (8, 80),
        "STRIDED_SLICE": (24, 96),
        "SQUARED_DIFFERENCE": (0, 112),
        "ELU": (0, 256),
        "SVDF": (12, 48),
        "VAR_HANDLE": (16, 80),
        "UNIDIRECTIONAL_SEQUENCE_LSTM": (16, 688),
    }.items()
    for kind in kinds.split()
}


@dataclass(frozen=True)
class OpMemory:
    """The bytes that one op takes, by when it takes them."""

    fixed: int  # for good, before any op is prepared
    prepared: int  # for good, once it is prepared
    borrowed: int  # while it is prepared
    scratch: tuple[int, ...]  # while it runs


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def tensor_bytes(tensor: Tensor) -> int:
    bits = dtypes.bits(tensor.dtype) if dtypes.is_numeric(tensor.dtype) else 32  # a resource is an index
    return tensor.size * max(bits // 8, 1)


def view_bytes(tensor: Tensor) -> int:
    """Return the size of a tensor's TfLiteTensor, in which zero points are widened copies."""
    qparams = tensor.qparams
    return TENSOR_BYTES + (_QPARAMS_BYTES + qparams.scale_count // 2 * 8 if qparams else 0)


def is_known(op: Op) -> bool:
    """Tell whether the op's memory follows from the graph. That of most custom ops hangs on their own options."""
    return op.kind != "CUSTOM" or op.title in _STRUCTS


def op_memory(graph: Graph, op: Op, library: str) -> OpMemory:
    inputs = [graph.tensors[i] for i in op.inputs if i != ABSENT]
    outputs = [graph.tensors[i] for i in op.outputs]
    options, data = _STRUCTS.get(op.title, (0, 0))
    borrowed = sum(map(view_bytes, _viewed(op, inputs, outputs)))
    if not (inputs and outputs):
        variable = tensor_bytes(inputs[1]) if op.kind == "ASSIGN_VARIABLE" else 0
        return OpMemory(options + data, aligned(variable), borrowed, ())
    kept = list(_kept(op, inputs, outputs[0]))
    scratch = list(_scratch(op, inputs, outputs[0]))
    if library == CMSIS_NN and outputs[0].is_quantized:
        kept += [4 * outputs[0].shape[-1]] if op.kind == "FULLY_CONNECTED" else []  # the sums of its rows
        scratch += _cmsis_scratch(op, inputs, outputs[0])
    return OpMemory(options + data, sum(map(aligned, kept)), borrowed, tuple(map(aligned, scratch)))


def _viewed(op: Op, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Return the tensors that a kernel looks at while it prepares, each as often as it does."""
    if op.kind in _CONVOLUTIONS:
        operands = inputs[op.kind == "TRANSPOSE_CONV" :]
        return operands + operands[:2] + 2 * outputs
    if op.kind in _REDUCTIONS:
        return 2 * (inputs + outputs)
    if op.kind in ("RESHAPE", "BATCH_TO_SPACE_ND"):
        return inputs[:1] + outputs
    return inputs + outputs + (inputs[:1] if op.kind == "CONCATENATION" else [])


def _kept(op: Op, inputs: list[Tensor], result: Tensor) -> Iterator[int]:
    shape_bytes = 4 + 4 * len(result.shape)
    if op.kind in _COPY_SHAPE:
        yield shape_bytes
    has_channel_scales = op.kind == "FULLY_CONNECTED" and inputs[1].qparams and inputs[1].qparams.per_channel
    if op.kind in _CONVOLUTIONS or has_channel_scales:  # a multiplier and a shift for each channel
        yield from [4 * result.shape[-1]] * 2
    elif op.kind == "BATCH_MATMUL":
        yield 32 if result.is_quantized else 0
        for operand, is_copied in zip(inputs, (op.option("adjX"), not op.option("adjY")), strict=False):
            yield from (24, shape_bytes, tensor_bytes(operand)) if is_copied else ()
    elif op.kind == "SOFTMAX" and inputs[0].dtype == "int16":
        yield from [_LUT_BYTES] * 2
    elif op.kind in ("LOG_SOFTMAX", "ADD_N", "CUMSUM") and result.is_quantized:
        yield 48


def _scratch(op: Op, inputs: list[Tensor], result: Tensor) -> Iterator[int]:
    if op.kind in (*_CONVOLUTIONS, "FULLY_CONNECTED") and inputs[1].dtype == "int4":
        yield inputs[1].size  # unpacked for each call
    if op.kind == "TRANSPOSE_CONV" and result.is_quantized:
        yield 4 * tensor_bytes(result)
    elif op.kind in _REDUCTIONS:
        if op.kind in ("MEAN", "SUM") and result.is_quantized:
            yield 4 * result.size
        yield from (4 * len(inputs[0].shape), 4 * inputs[1].size)
    elif op.kind == "MIRROR_PAD":
        yield from [4 * len(result.shape)] * 2
    elif op.kind == "ADD_N":
        yield 8 * len(inputs)
    elif op.title == "ethos-u":  # the address and the size of each operand
        yield from [8 * (len(op.inputs) + len(op.outputs))] * 2
    elif op.kind == "SVDF":
        yield 4 * inputs[0].shape[0] * inputs[1].shape[0]
        yield from [4 * result.size] if result.is_quantized else []
    elif op.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        yield from [max(tensor_bytes(state) for state in inputs if state.is_variable)] * 4


def _cmsis_scratch(op: Op, inputs: list[Tensor], result: Tensor) -> list[int]:
    """Return CMSIS-NN's further buffer, on whichever of the cores with DSP or Helium instructions needs more."""
    depth = inputs[0].shape[-1] if inputs[0].shape else 1
    if op.kind == "AVERAGE_POOL_2D":
        return [4 * depth]
    if op.kind == "BATCH_MATMUL" or (op.kind == "FULLY_CONNECTED" and len(result.shape) > 2):
        return [8 * result.shape[-1]]
    if op.kind == "TRANSPOSE_CONV":
        return [inputs[1].size + 4 * aligned(math.prod(inputs[1].shape[1:]))]
    if op.kind not in _CONVOLUTIONS:
        return []
    taps = math.prod(inputs[1].shape[1:3])
    columns = 4 * aligned(taps * depth * dtypes.bits(result.dtype) // 8)
    if op.kind == "CONV_2D":
        return [columns]
    return [max(4 * _HELIUM_CHANNELS * taps, 2 * taps * depth, columns + inputs[1].size if depth == 1 else 0)]
