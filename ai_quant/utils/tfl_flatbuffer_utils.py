"""Helpers for the schema's objects, such as a registered materialize function sees."""

from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.base.files import PathLike, replacing
from ai_quant.litert.model.graph import ABSENT, INPUT, OUTPUT
from ai_quant.litert.model.reader import unpack_tables
from ai_quant.litert.model.schema import DTYPE_NAMES, OP_NAMES, decode, schema
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.litert.model.unpacking import graph_from_tables
from ai_quant.litert.model.writer import save_model
from ai_quant.litert.ops.table import OPS
from ai_quant.numerics import packing
from ai_quant.pipeline.params.schema_tables import buffer_to_tensors as buffer_to_tensors
from ai_quant.pipeline.params.schema_tables import parse_op_tensors as parse_op_tensors
from ai_quant.qtyping import IOOperator, TFLOperationName
from ai_quant.recipes.rules import MAX_SCOPE_LENGTH
from ai_quant.recipes.support import operation_name

TFL_OP_CODE_TO_NAME = {
    code: TFLOperationName("CUSTOM_OP" if kind == "CUSTOM" else operation_name(kind)) for code, kind in OP_NAMES.items()
}
TFL_OP_NAME_TO_CODE = {name: code for code, name in TFL_OP_CODE_TO_NAME.items()}
TFL_OP_TO_WEIGHT_QUANTIZED_DIM = {
    TFLOperationName(operation_name(kind)): spec.weight.axis
    for kind, spec in OPS.items()
    if spec.weight and isinstance(spec.weight.axis, int)
}
TFL_OP_TO_BLOCKWISE_WEIGHT_QUANTIZED_DIM = {
    TFLOperationName(operation_name(kind)): 1 for kind, spec in OPS.items() if spec.weight and spec.weight.blockwise
}
TENSOR_TYPE_TO_CODE = {name: code for name, code in vars(schema.TensorType).items() if name.isupper()}
TENSOR_CODE_TO_TYPE = {code: name for name, code in TENSOR_TYPE_TO_CODE.items()}
NUM_TFL_DATATYPES = len(TENSOR_TYPE_TO_CODE)


def read_model(tflite_model: ModelLike) -> Any:
    """Return the schema's `ModelT`, with its buffers as writable arrays."""
    model = unpack_tables(ModelSource.open(tflite_model))
    for buffer in model.buffers or ():
        buffer.data = None if buffer.data is None else buffer.data.copy()
    for code in model.operatorCodes or ():
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    return model


def write_model(model_object: Any, output_tflite_file: PathLike) -> None:
    with replacing(output_tflite_file, overwrite=True) as scratch:
        save_model(graph_from_tables(model_object), scratch)


def get_model_content(tflite_path: PathLike) -> bytes:
    return Path(tflite_path).read_bytes()


def get_model_buffer(tflite_path: PathLike) -> bytearray:
    return bytearray(get_model_content(tflite_path))


def get_tensor_name(tensor: Any) -> str:
    return decode(tensor.name)


def get_tensor_data(tensor: Any, buffers: list[Any]) -> np.ndarray | None:
    """Return the values of a constant, or None for an activation."""
    data = buffers[tensor.buffer].data
    if data is None or not len(data):
        return None
    shape = () if tensor.shape is None else tuple(tensor.shape)
    stored = np.frombuffer(data, np.uint8)
    return packing.unpack(stored, DTYPE_NAMES[tensor.type], 0, int(np.prod(shape))).reshape(shape)


def parse_fc_bmm_conv_tensors(
    op: Any,
    subgraph_tensors: list[Any],
    input_index: int = 0,
    weight_index: int = 1,
    bias_index: int = 2,
    output_index: int = 0,
) -> tuple[Any, Any, Any, Any]:
    """Return a layer's input, its weights, its bias or None, and its output."""
    has_bias = bias_index < len(op.inputs) and op.inputs[bias_index] != ABSENT
    source = subgraph_tensors[op.inputs[input_index]]
    weights = subgraph_tensors[op.inputs[weight_index]]
    bias = subgraph_tensors[op.inputs[bias_index]] if has_bias else None
    return source, weights, bias, subgraph_tensors[op.outputs[output_index]]


def has_same_quantization(tensor1: Any, tensor2: Any) -> bool:
    """Return whether two tensors have the same type and qparams, or both have no scale."""

    def qparams_of(tensor: Any) -> Any:
        table = tensor.quantization
        if table is None or table.scale is None:
            return None
        zero_points = () if table.zeroPoint is None else table.zeroPoint
        return tensor.type, list(table.scale), list(zero_points), table.quantizedDimension

    return qparams_of(tensor1) == qparams_of(tensor2)


def get_op_side_effect_subgraphs(op: Any) -> list[int]:
    """Return the subgraph that a composite stands for, in a list that is empty for other ops."""
    options = op.builtinOptions2
    return [options.decompositionSubgraphIndex] if isinstance(options, schema.StableHLOCompositeOptionsT) else []


def get_op_name_by_index(flatbuffer_model: Any, subgraph_id: int, op_index: int) -> Any:
    code = flatbuffer_model.operatorCodes[flatbuffer_model.subgraphs[subgraph_id].operators[op_index].opcodeIndex]
    return TFL_OP_CODE_TO_NAME[max(code.builtinCode, code.deprecatedBuiltinCode)]


def is_float_model(flatbuffer_model: Any) -> bool:
    return not any(tensor.is_quantized for tensor in graph_from_tables(flatbuffer_model).tensors.values())


def get_subgraph_input_output_operators(subgraph: Any) -> list[IOOperator]:
    return [
        IOOperator([], list(subgraph.inputs), TFLOperationName(INPUT)),
        IOOperator(list(subgraph.outputs), [], TFLOperationName(OUTPUT)),
    ]


def get_op_scope(op: Any, subgraph_tensors: list[Any], max_length: int = MAX_SCOPE_LENGTH) -> str:
    """Return the text that a rule's regex is searched in: the names of the outputs, or else of the inputs."""

    def scope_of(operands: Any) -> str:
        names = (get_tensor_name(subgraph_tensors[i]) for i in operands if i != ABSENT)
        return "".join(f"{name};" for name in names if name)

    return (scope_of(op.outputs) or scope_of(op.inputs))[:max_length]
