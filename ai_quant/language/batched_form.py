"""Rewrite a decode signature so that all tokens of a passage can pass each op at once.

Every KV cache becomes a plain one, which is written before it is read. Other state gets an op of `batched_state`.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ai_quant.language.batched_ops import TOP_INDICES, TOP_VALUES
from ai_quant.language.batched_state import DELTA, SHIFT
from ai_quant.language.stand_ins import is_delta_rule
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.decoder import Roles, cache_update
from ai_quant.litert.ops.kv_cache import UPDATE


def batched_form(graph: Graph, roles: Roles) -> Graph:
    """Return the rewritten graph, of which only NumPy can run this signature. Its composites must be inlined."""
    signature = next(own for own in graph.entry_points if own.key == roles.signature.key)
    edit = Edit(graph)
    subgraph = graph.subgraphs[signature.subgraph]
    ops = {op: list(_with_one_output(edit, op)) for op in subgraph.ops}
    updated = {}
    for state in (signature.inputs[name] for name in roles.caches):
        if update := cache_update(graph, state):
            if update.kind != UPDATE and roles.positions:
                ops[update] = _unrolled_ring(edit, update, signature.inputs[roles.positions])
            updated[state] = update.outputs[0]
        elif (join := graph.sole_consumer(state, "CONCATENATION")) and join.inputs[:-1] == (state,):
            ops[join] = [replace(join, kind=SHIFT)]
    listed = [op for own in ops.values() for op in own]
    if roles.is_split:
        widths = {graph.tensors[signature.inputs[name]].shape[-1] for name in roles.masks}
        listed = [_in_split_attention(edit, op, updated, widths) for op in listed]
    edit.set_subgraph(replace(subgraph, ops=_in_running_order(listed)))
    return edit.finish()


def _with_one_output(edit: Edit, op: Op) -> Iterator[Op]:
    if is_delta_rule(op):
        yield replace(op, kind=DELTA)
    elif op.kind == "TOPK_V2":
        yield from (
            edit.emit(op, kind, op.inputs, [i]) for kind, i in zip((TOP_VALUES, TOP_INDICES), op.outputs, strict=True)
        )
    else:
        yield op


def _unrolled_ring(edit: Edit, select: Op, position: int) -> list[Op]:
    """Return the ops that write a token at its position, for one that spreads it over a ring by a one-hot product."""
    graph = edit.graph
    is_written, spread, cache = (graph.tensors[i] for i in select.inputs)
    product = next((op for op in graph.upstream([spread.id]) if op.kind == "BATCH_MATMUL"), None)
    is_time = np.array(is_written.shape) > 1
    if product is None or len(is_time) != len(cache.shape) or is_time.sum() != 1:
        return [select]

    def is_one_hot(tensor: int) -> bool:
        return any(op.kind == "ONE_HOT" for op in graph.upstream([tensor], lambda op: op.kind != "BATCH_MATMUL"))

    rows = edit.add_tensor("rows", cache.dtype, tuple(np.where(is_time, 1, cache.shape).tolist()))
    starts = edit.add_tensor("starts", "int32", is_time.shape)
    return [
        edit.emit(select, "RESHAPE", [min(product.inputs, key=is_one_hot)], [rows]),
        edit.emit(select, "MUL", [position, is_time.astype(np.int32)], [starts]),
        edit.emit(select, UPDATE, [cache.id, rows, starts], select.outputs),
    ]


def _in_split_attention(edit: Edit, op: Op, updated: dict[int, int], widths: set[int]) -> Op:
    """Make an op read the updated caches, and part the scores of a cache and of the token whatever their length.

    The mask hides the token's own place in the cache, as it has a last column for that.
    """
    if op.kind == "SLICE" and (width := edit.tensors[op.inputs[0]].shape[-1]) in widths:
        constants = [edit.graph.constant(i) for i in op.inputs[1:]]
        if all(constants):
            begin, size = (np.array(own.values()) for own in constants if own)
            begin[-1], size[-1] = (-1, -1) if begin[-1] else (0, size[-1] - width - 1)
            return op.with_inputs({1: edit.add_constant("begin", begin), 2: edit.add_constant("size", size)})
    if op.outputs and op.outputs[0] in updated.values():
        return op
    return replace(op, inputs=tuple(updated.get(i, i) for i in op.inputs))


def _in_running_order(ops: list[Op]) -> tuple[Op, ...]:
    """Move each op that comes after a reader of its result to just before that reader."""
    waiting = {i: op for op in ops for i in op.outputs}
    ordered: dict[Op, None] = {}

    def place(op: Op) -> None:
        for i in op.outputs:
            waiting.pop(i, None)
        for i in op.inputs:
            if i in waiting:
                place(waiting[i])
        ordered[op] = None

    for op in ops:
        place(op)
    return tuple(ordered)
