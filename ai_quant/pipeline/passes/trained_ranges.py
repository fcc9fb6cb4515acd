"""Bring the ranges of quantization-aware training into one form: QUANTIZE and DEQUANTIZE ops."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ai_quant.errors import ModelError
from ai_quant.litert.model.edit import Edit, Emitter
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.qparams import Decoded, Encoded, QParams
from ai_quant.litert.model.unpacking import damaged
from ai_quant.numerics import dtypes, quantized_types

_WHY = "its range is now that of a QUANTIZE and a DEQUANTIZE"


class ScalarQParams(NamedTuple):
    """The one scale and zero point of a tensor that is quantized as a whole."""

    scale: float
    zero_point: int


class GivenQParams(NamedTuple):
    """How the model itself quantizes a tensor. An unsigned type is given as its signed counterpart."""

    dtype: str
    qparams: ScalarQParams


def qparams_in_model(graph: Graph, tensor: int, as_result: bool = False) -> GivenQParams | None:
    """Return the qparams of the quantized tensor that this one comes from, or that all its readers make of it.

    With `as_result`, a DEQUANTIZE that produces the tensor is ignored.
    """
    producer = graph.producers.get(tensor)
    readers = graph.consumers(tensor)
    data = graph.constant(tensor)
    found: set[tuple[str, QParams | None]]
    if isinstance(data, Decoded):
        found = {(data.source.dtype, data.qparams)}
    elif producer and producer.kind == "DEQUANTIZE" and not as_result:
        source = graph.tensors[producer.inputs[0]]
        found = {(source.dtype, source.qparams)}
    elif readers and all(reader.kind == "QUANTIZE" for reader in readers):
        results = [graph.tensors[reader.outputs[0]] for reader in readers]
        found = {(result.dtype, result.qparams) for result in results}
    elif (clamp := graph.sole_consumer(tensor, "MAXIMUM", "MINIMUM")) and clamp.made_from is not None:
        return qparams_in_model(graph, clamp.outputs[0], as_result=True)  # through the clamp of a FAKE_QUANT
    else:
        return None
    if len(found) != 1:
        return None
    dtype, qparams = found.pop()
    if qparams is None or len(qparams.scale) != 1 or dtype not in quantized_types.TYPES:
        return None
    zero_point = int(qparams.zero_point[0]) - quantized_types.centre(dtype)
    return GivenQParams(quantized_types.signed(dtype), ScalarQParams(float(qparams.scale[0]), zero_point))


def unify_ranges(graph: Graph) -> Graph:
    """Turn each FAKE_QUANT into a pair, and store the quantized values of each constant behind a pair."""
    if any(graph.ops("FAKE_QUANT")):
        edit = Edit(graph)
        for op in graph.ops("FAKE_QUANT"):
            edit.replace_op(op, _pair_for(edit, op), _WHY)
        graph = edit.finish()
    return _fold_quantized_constants(_signed_pairs(graph))


def _signed_pairs(graph: Graph) -> Graph:
    """Give each uint8 pair around an activation the same steps in int8, so that int8 ops need no conversion for it."""
    edit = Edit(graph)
    for op in graph.ops("QUANTIZE"):
        source, result = graph.tensors[op.inputs[0]], graph.tensors[op.outputs[0]]
        readers = graph.consumers(result.id)
        is_pair = source.is_float and not source.is_constant and all(reader.kind == "DEQUANTIZE" for reader in readers)
        if is_pair and result.dtype == "uint8" and result.qparams and len(result.qparams.scale) == 1:
            qparams = QParams.single(result.qparams.scale[0], int(result.qparams.zero_point[0]) - 128)
            edit.change_tensor(result.id, dtype="int8", qparams=qparams)
            for reader in readers:
                edit.replace_op(reader, [replace(reader, version=max(reader.version, 2))])
    return edit.finish_if_changed()


def _fold_quantized_constants(graph: Graph) -> Graph:
    foldable = [op for op in graph.ops("QUANTIZE") if graph.constant(op.inputs[0])]
    if not foldable:
        return graph
    edit = Edit(graph)
    for op in foldable:
        data = graph.constant(op.inputs[0])
        result = graph.tensors[op.outputs[0]]
        if not data or data.dtype != "float32":
            continue
        if result.qparams and len(result.qparams.scale) and "int" in result.dtype:
            if math.isnan(data.bounds()[0]) or not np.all(result.qparams.scale > 0):
                raise damaged(graph.source, f"{graph.describe(op)} has NaN weights or no valid scale")
            edit.make_constant(result.id, Encoded(data, result.dtype, result.qparams))
            edit.remove_op(op, "folded: the codes of its constant are now stored")
    return edit.finish_if_changed()


def _pair_for(edit: Edit, op: Op) -> list[Op]:
    """Return the QUANTIZE and the DEQUANTIZE that stand for a FAKE_QUANT, after any clamps that they need."""
    low, high = op.option("min", 0.0), op.option("max", 0.0)
    bits = op.option("numBits")
    if not (2 <= bits <= 16 and -math.inf < low < high < math.inf):
        described = edit.graph.describe(op)
        raise ModelError(f"{edit.graph.source}: {described} has an empty range or no valid width; export it again")
    # TensorFlow moves the range so that zero is exactly representable.
    first = 1 if op.option("narrowRange") else 0
    last = 2**bits - 1
    scale = float((np.float32(high) - np.float32(low)) / np.float32(last - first))
    zero = min(max(math.floor(first - low / scale + 0.5), first), last)
    ends = (first - zero) * scale, (last - zero) * scale

    source = edit.tensors[op.inputs[0]]
    if bits > 8:
        dtype = "int16"
    elif bits == 4 and source.dense:
        dtype = "int4"
    else:
        dtype = "int8"
    lowest, highest = dtypes.integer_range(dtype)
    if dtype == "int16":  # LiteRT reads only a zero point of 0
        qparams = QParams.single(max(scale, -ends[0] / -lowest, ends[1] / highest))
    else:
        qparams = QParams.single(scale, zero - 2 ** (bits - 1))

    emitter = Emitter(edit, op)
    tensor = source.id
    if source.dense:
        tensor = edit.add_constant("clipped", np.asarray(np.clip(source.dense.values(), *ends)))
    else:
        for kind, end, limit in (("MAXIMUM", ends[0], lowest), ("MINIMUM", ends[1], highest)):
            quantized_end = end / float(qparams.scale[0]) + int(qparams.zero_point[0])
            if abs(quantized_end - limit) > 1.5:  # the type itself does not saturate there
                bound = edit.add_constant("bound", np.array(end, np.float32))
                tensor = emitter.emit(kind, [tensor, bound], edit.copy_tensor(source, "clipped")).id
    quantized = edit.copy_tensor(source, "codes", dtype=dtype, qparams=qparams, data=None)
    emitter.emit("QUANTIZE", [tensor], quantized)
    version = {"int4": 6, "int8": 2, "int16": 3}[dtype]
    return [*emitter.ops, replace(op, kind="DEQUANTIZE", inputs=(quantized,), options=None, version=version)]
