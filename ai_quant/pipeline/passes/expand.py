"""Turn compressed constants back into plain float32 ones, lazily."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ai_quant.errors import ModelError
from ai_quant.litert.model.constants import Cast, Constant, Mapped, Reshaped
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.litert.model.qparams import Decoded, decoded_blocks
from ai_quant.litert.model.sparse import Densified
from ai_quant.litert.ops.roles import Weight
from ai_quant.litert.ops.soundness import refuse_unsound_ops
from ai_quant.litert.ops.table import OPS


def expand_constants(graph: Graph) -> Graph:
    """Make sparse constants dense, and replace each DEQUANTIZE of a float16 constant with its result."""
    sparse = [t for t in graph.tensors.values() if t.sparsity is not None and t.data and t.dtype != "string"]
    if not sparse and not any(graph.ops("DEQUANTIZE", "CAST")):
        return graph
    edit = Edit(graph)
    for tensor in sparse:
        try:
            edit.make_constant(tensor.id, Densified(tensor))
        except ValueError as cause:
            raise ModelError(
                f'{graph.source}: the sparse tensor "{tensor.label}" is damaged ({cause}); get a fresh copy'
            ) from None
    for op in graph.ops("DENSIFY", "DEQUANTIZE", "CAST"):
        data = edit.tensors[op.inputs[0]].dense
        if data and op.kind == "DENSIFY":
            edit.make_constant(op.outputs[0], data)
            edit.remove_op(op, "folded: its sparse constant is now dense")
        elif data and data.dtype == "float16" and graph.tensors[op.outputs[0]].is_float:
            edit.make_constant(op.outputs[0], Cast(data, "float32"))
            edit.remove_op(op, "folded: its float16 constant is now read directly")
    expanded = edit.finish() if sparse else edit.finish_if_changed()
    refuse_unsound_ops(expanded)  # more weights are now constant
    return expanded


def in_floats(graph: Graph) -> Graph:
    """Return the graph in which each op that computes in floats reads float32 constants."""
    return dequantize_weights(expand_constants(graph))


def integer_weight_type(graph: Graph) -> str | None:
    """Return the type of most weights that float ops read, if it is an integer type."""
    sizes: Counter[str] = Counter()
    for op in graph.ops(*(kind for kind, spec in OPS.items() if spec.weight)):
        for position, i in enumerate(op.inputs):
            if source := _integer_constant(graph, op, position, i):
                sizes[source.dtype] += source.size
            elif graph.constant(i):
                sizes[""] += graph.tensors[i].size
    return max(sizes, key=sizes.__getitem__, default="") or None


def dequantize_weights(graph: Graph, wanted: Callable[[Op, Tensor], bool] = lambda op, stored: True) -> Graph:
    """Give float ops the real values of their `wanted` integer constants, so that those can be quantized anew."""
    if not any(tensor.is_quantized and tensor.data for tensor in graph.tensors.values()):
        return graph
    edit = Edit(graph)
    dequantized: dict[int, int] = {}
    for op in graph.ops():
        inputs = list(op.inputs)
        for position, tensor in enumerate(op.inputs):
            source = _integer_constant(graph, op, position, tensor)
            if source is None or not wanted(op, source):
                continue
            if source.id not in dequantized:
                data = _real_values(graph, source)
                dequantized[source.id] = edit.copy_tensor(source, "recovered", dtype="float32", data=data, qparams=None)
            inputs[position] = dequantized[source.id]
        if tuple(inputs) != op.inputs:
            edit.replace_op(op, [replace(op, inputs=tuple(inputs))])
    return edit.finish_if_changed()


def _integer_constant(graph: Graph, op: Op, position: int, tensor_id: int) -> Tensor | None:
    """Return the integer constant behind an operand, if the op is dynamic or reads it through a DEQUANTIZE."""
    if tensor_id == ABSENT:
        return None
    producer = graph.producers.get(tensor_id)
    roles = OPS[op.kind].inputs if op.kind in OPS else ()
    if producer and producer.kind == "DEQUANTIZE":
        tensor_id = producer.inputs[0]
    elif not (position < len(roles) and isinstance(roles[position], Weight) and graph.tensors[op.outputs[0]].is_float):
        return None
    tensor = graph.tensors[tensor_id]
    qparams = tensor.qparams
    if not (tensor.dense and tensor.is_quantized and qparams):
        return None
    if qparams.details is not None:
        return tensor if _block_scales(graph, tensor) else None
    if tensor.dtype == "uint8" and producer is None:
        # Old converters stored the int8 weights of dynamic ops under that type, and the kernels read no zero point.
        signed = Mapped(tensor.dense, "int8", "signed", lambda rows, _: rows.view(np.int8), is_pure=True)
        return replace(tensor, dtype="int8", data=signed, qparams=replace(qparams, zero_point=0 * qparams.zero_point))
    return tensor


def _block_scales(graph: Graph, tensor: Tensor) -> Constant | None:
    """Return the scales of a symmetric matrix in blocks, with a row of them for each of its rows."""
    assert tensor.qparams
    block, ids = tensor.qparams.block, tensor.qparams.tensor_ids
    scales = graph.constant(ids[0]) if len(ids) == 1 else None
    if not scales or len(tensor.shape) != 2 or scales.size * block != tensor.size or tensor.shape[1] % block:
        return None
    return Reshaped(scales, (tensor.shape[0], tensor.shape[1] // block))


def _real_values(graph: Graph, tensor: Tensor) -> Constant:
    assert tensor.data and tensor.qparams
    qparams = tensor.qparams
    if scales := _block_scales(graph, tensor):
        return decoded_blocks(tensor.data, scales)
    return Decoded(tensor.data, replace(qparams, axis=0) if len(tensor.shape) == 1 else qparams)
