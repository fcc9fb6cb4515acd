"""Bring the ranges of quantization-aware training into one form: QUANTIZE and DEQUANTIZE ops."""

import math
from dataclasses import replace

import numpy as np

from ai_quant.errors import ModelError
from ai_quant.model.edit import Edit
from ai_quant.model.graph import Graph, Op
from ai_quant.model.qparams import Encoded, QParams
from ai_quant.model.reader import damaged
from ai_quant.numerics import dtypes

_WHY = "its range is now that of a QUANTIZE and a DEQUANTIZE"


def unify_ranges(graph: Graph) -> Graph:
    """Turn each FAKE_QUANT into a pair, and store the codes of each constant that stands behind a pair."""
    if any(graph.ops("FAKE_QUANT")):
        edit = Edit(graph)
        for op in graph.ops("FAKE_QUANT"):
            edit.replace_op(op, _pair_for(edit, op), _WHY)
        graph = edit.finish()
    foldable = [
        op for op in graph.ops("QUANTIZE") if (data := graph.constant(op.inputs[0])) and data.dtype == "float32"
    ]
    if not foldable:
        return graph
    edit = Edit(graph)
    for op in foldable:
        data, result = graph.constant(op.inputs[0]), graph.tensors[op.outputs[0]]
        if data and result.qparams and len(result.qparams.scale) and "int" in result.dtype:
            if math.isnan(data.bounds()[0]) or not np.all(result.qparams.scale > 0):
                raise damaged(graph.source, f"{graph.describe(op)} has NaN weights or no valid scale")
            edit.make_constant(result.id, Encoded(data, result.dtype, result.qparams))
            edit.remove_op(op, "folded: the codes of its constant are now stored")
    return edit.finish_if_changed()


def _pair_for(edit: Edit, op: Op) -> list[Op]:
    low, high, bits = op.option("min", 0.0), op.option("max", 0.0), op.option("numBits")
    if not (2 <= bits <= 16 and -math.inf < low < high < math.inf):
        described = edit.graph.describe(op)
        raise ModelError(f"{edit.graph.source}: {described} has an empty range or no valid width; export it again")
    # TensorFlow moves the range so that zero is one of its codes.
    first, last = int(bool(op.option("narrowRange"))), 2**bits - 1
    scale = float((np.float32(high) - np.float32(low)) / np.float32(last - first))
    zero = min(max(math.floor(first - low / scale + 0.5), first), last)
    ends = (first - zero) * scale, (last - zero) * scale
    source = edit.tensors[op.inputs[0]]
    dtype = "int16" if bits > 8 else "int4" if bits == 4 and source.dense else "int8"
    lowest, highest = dtypes.integer_range(dtype)
    if dtype == "int16":  # LiteRT reads only a zero point of 0
        qparams = QParams.single(max(scale, -ends[0] / -lowest, ends[1] / highest))
    else:
        qparams = QParams.single(scale, zero - 2 ** (bits - 1))
    ops: list[Op] = []
    tensor = source.id
    step, zero_point = float(qparams.scale[0]), int(qparams.zero_point[0])
    if source.dense:
        tensor = edit.add_constant("clipped", np.asarray(np.clip(source.dense.values(), *ends)))
    else:
        for kind, end, code in (("MAXIMUM", ends[0], lowest), ("MINIMUM", ends[1], highest)):
            if abs(end / step + zero_point - code) > 1.5:  # the type itself does not saturate there
                inputs = [tensor, edit.add_constant("bound", np.array(end, np.float32))]
                tensor = edit.copy_tensor(source, "clipped")
                ops.append(edit.new_op(kind, inputs, [tensor], made_from=op.origin))
    codes = edit.copy_tensor(source, "codes", dtype=dtype, qparams=qparams, data=None)
    quantize = edit.new_op("QUANTIZE", [tensor], [codes], made_from=op.origin)
    version = {"int4": 6, "int8": 2, "int16": 3}[dtype]
    return [*ops, quantize, replace(op, kind="DEQUANTIZE", inputs=(codes,), options=None, version=version)]
