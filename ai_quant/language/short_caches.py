"""Cut a decoder's KV caches short, as LiteRT-LM does when it is asked for fewer tokens. The logits stay as they are."""

import numpy as np

from ai_quant.litert.model.constants import InMemory, Shape
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.ops.composites import inline_composites
from ai_quant.litert.ops.decoder import Decoder
from ai_quant.litert.ops.kv_cache import UPDATE

_WITH_SIZES = {"RESHAPE", "SLICE", "BROADCAST_TO"}  # whose later operands spell out sizes
_OF_ANY_SIZE = {
    *(UPDATE, "BATCH_MATMUL", "SOFTMAX", "TRANSPOSE", "CONCATENATION", "CAST", "QUANTIZE", "DEQUANTIZE"),
    *("ADD", "SUB", "MUL", "DIV", "TANH", "MAXIMUM", "MINIMUM", "SELECT", "SELECT_V2"),
    *(
        "LESS",
        "LESS_EQUAL",
        "GREATER",
        "GREATER_EQUAL",
        "EQUAL",
        "NOT_EQUAL",
        "LOGICAL_AND",
        "LOGICAL_OR",
        "LOGICAL_NOT",
    ),
}


def with_short_caches(graph: Graph, decoder: Decoder, context: int) -> Graph | None:
    """Return the graph for this context, or None if that is no shorter, or if it is not clear which axes to cut."""
    signatures = [roles for roles in (decoder.prefill, decoder.decode) if roles]
    if decoder.decode is None or context >= decoder.context:
        return None
    lengths = {decoder.context, *(decoder.context + roles.length for roles in signatures if roles.is_split)}

    def is_long(tensor: int) -> bool:
        return tensor != ABSENT and not lengths.isdisjoint(graph.tensors[tensor].shape)

    def cut(sizes: Shape) -> Shape:
        return tuple(size - decoder.context + context if size in lengths else size for size in sizes)

    graph = inline_composites(graph, lambda op: any(i not in graph.tensors or is_long(i) for i in op.operands))
    # A layer can be as wide as the cache is long, so only the tensors that meet the caches and masks are cut.
    names = ((roles, name) for roles in signatures for name in (*roles.caches, *roles.masks))
    pending = [roles.signature.inputs[name] for roles, name in names if name not in decoder.recurrent]
    tensors: set[int] = set()
    ops: dict[Op, None] = {}
    while pending:
        if is_long(tensor := pending.pop()) and tensor not in tensors:
            tensors.add(tensor)
            near = [op for op in (graph.producers.get(tensor), *graph.consumers(tensor)) if op and not op.is_boundary]
            ops |= dict.fromkeys(near)
            pending += (i for op in near for i in op.operands)
    is_known = all(op.kind in _OF_ANY_SIZE or op.kind in _WITH_SIZES for op in ops)
    is_kept_apart = all(is_long(op.inputs[0]) == is_long(op.outputs[0]) for op in ops if op.kind == "RESHAPE")
    has_one_axis = all(sum(size in lengths for size in graph.tensors[i].shape) == 1 for i in tensors)
    if not (is_known and is_kept_apart and has_one_axis):
        return None
    edit = Edit(graph)
    for i in tensors:
        shape, data = cut(graph.tensors[i].shape), graph.tensors[i].data
        data = data and InMemory(np.ascontiguousarray(data.values()[tuple(map(slice, shape))]))
        edit.change_tensor(i, shape=shape, shape_signature=None, data=data)
    for op in (op for op in ops if op.kind in _WITH_SIZES):
        sizes = {place: own.values() for place, i in enumerate(op.inputs) if place and (own := graph.constant(i))}
        changed = {at: edit.add_constant("sizes", np.array(cut(tuple(own)), own.dtype)) for at, own in sizes.items()}
        edit.replace_op(op, [op.with_inputs(changed)])
    return edit.finish()
