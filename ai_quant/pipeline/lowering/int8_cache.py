"""Store a decoder's KV caches as int8, with a scale and a centre for each channel of each head.

A call stores round((x - centre) / scale). The runtime knows only one scale for a tensor, so the channels' own are
applied to the small side of each product, which is exact:

    softmax(q @ K.T)  =  softmax((q * scale) @ stored.T)      as a softmax ignores the shift by q @ centre
    p @ V             =  (p @ stored) * scale + centre        as each row of p sums to 1

Keys are scaled after RoPE, so its pairs need no common scale. One layer's cache at a time is widened to floats.
"""

from dataclasses import dataclass

import numpy as np

from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import REWRITTEN, Graph, Op, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.ops.kv_cache import CacheRanges, KvCache, Product, kv_caches, products_with, readers_of
from ai_quant.litert.ops.rewriter import Rewriter
from ai_quant.litert.ops.state import state_pairs
from ai_quant.pipeline.passes.dead_ops import drop_dead_ops

# With the zero point 0, XNNPACK fuses the DEQUANTIZE into the product, and packs the cache with a scalar kernel. At a
# context of 4,096 that makes decoding nearly twice as slow.
_STORED = QParams.single(1, -1)
_STEPS = 127  # on each side of the centre
_HEADROOM = 1.5  # for text unlike that which gave the ranges; clipping costs far more than this half of a bit
_LEAST_SHARE = 1e-3  # of the widest channel's range, for one that has hardly varied
_KEEP_SUMS = ("RESHAPE", "CAST")
_KEEP_SHIFTS = (*_KEEP_SUMS, "ADD", "SELECT_V2", "MUL", "DIV")  # masks, and a temperature


def with_int8_caches(graph: Graph, ranges: CacheRanges) -> Graph:
    """Return the graph with int8 caches, whose scales are the same in all signatures."""
    edit = Edit(graph)
    for cache in kv_caches(graph, state_pairs(graph)):
        if cache.name in ranges:  # or else the logits do not depend on it
            _rewrite(edit, cache, *ranges[cache.name])
    return drop_dead_ops(edit.finish())


def _rewrite(edit: Edit, cache: KvCache, low: np.ndarray, high: np.ndarray) -> None:
    graph = edit.graph
    uses = [
        (graph.tensors[update.outputs[0]], reader, products_with(graph, cache, update, reader))
        for update in cache.updates
        for reader in readers_of(graph, update)
    ]
    is_centred = all(_takes_centre(graph, product) for _, _, products in uses for product in products or ())
    channels = _Channels.of(low, high, is_centred)
    for update in cache.updates:
        _store(Rewriter(edit, update), channels)
    for tensor, reader, products in uses:
        if products is None:
            _restore(Rewriter(edit, reader), tensor, channels)
        for product in products or ():
            _multiply(Rewriter(edit, product.op), tensor, product, channels)


@dataclass(frozen=True)
class _Channels:
    """What turns a cache's stored values into real ones. Both have the shape of the entries of one position."""

    scale: np.ndarray
    centre: np.ndarray

    @classmethod
    def of(cls, low: np.ndarray, high: np.ndarray, is_centred: bool) -> "_Channels":
        centre = (low + high) / 2 if is_centred else np.zeros_like(low)
        reach = np.maximum(high - centre, centre - low)
        reach = np.maximum(reach, _LEAST_SHARE * (reach.max() or 1))
        return cls(_HEADROOM * reach / _STEPS, centre)


def _store(new: Rewriter, channels: _Channels) -> None:
    """Make an update write int8 entries into an int8 cache."""
    edit, update = new.edit, new.op
    centred = new.add("SUB", [_as_type(new, update.inputs[1], "float32"), _constant(new, channels.centre)])
    steps = new.add("MUL", [centred, _constant(new, 1 / channels.scale)])
    entries = new.add("QUANTIZE", [steps], new.like(edit.tensors[steps], dtype="int8", qparams=_STORED))
    for i in (update.inputs[0], update.outputs[0]):
        edit.change_tensor(i, dtype="int8", qparams=_STORED)
    if new.graph.signatures:  # without them, callers know the output by this name
        edit.change_tensor(new.result.id, name=new.result.name + REWRITTEN)
    new.keep(update, {1: entries})
    edit.replace_op(update, new.ops)


def _multiply(new: Rewriter, cache: Tensor, product: Product, channels: _Channels) -> None:
    """Make a product read the stored values, with the scales on its other operand or on its result."""
    is_along_rows = product.sums_positions != product.is_transposed  # the channels are the cache's last axis
    scale, centre = (own if is_along_rows else own.swapaxes(-1, -2) for own in (channels.scale, channels.centre))
    rows = _as_type(new, product.op.inputs[0], "float32")
    if not product.sums_positions:
        rows = new.add("MUL", [rows, _constant(new, scale)])
    result = new.like(new.result, dtype="float32")
    operands = {0: rows, 1: _widened(new, cache)}
    new.keep(product.op.with_options(adjY=product.is_transposed), operands, outputs=(result,))
    if product.sums_positions:
        result = new.add("ADD", [new.add("MUL", [result, _constant(new, scale)]), _constant(new, centre)])
    _as_type(new, result, new.result.dtype)
    new.edit.replace_op(product.op, new.finish())


def _restore(new: Rewriter, cache: Tensor, channels: _Channels) -> None:
    """Give any other op the real values of the whole cache."""
    scaled = new.add("MUL", [_widened(new, cache), _constant(new, channels.scale)])
    real = _as_type(new, new.add("ADD", [scaled, _constant(new, channels.centre)]), cache.dtype)
    new.keep(new.op, {position: real for position, i in enumerate(new.op.inputs) if i == cache.id})
    new.edit.replace_op(new.op, new.ops)


def _takes_centre(graph: Graph, product: Product) -> bool:
    """Tell whether a SOFTMAX gives the product's rows or takes its result, through ops that treat a row alike."""
    op: Op | None = product.op
    while op:
        op = graph.producers.get(op.inputs[0]) if product.sums_positions else graph.sole_consumer(op.outputs[0])
        if op and not (op.kind in (_KEEP_SUMS if product.sums_positions else _KEEP_SHIFTS) and _keeps_rows(graph, op)):
            return op.kind == "SOFTMAX"
    return False


def _keeps_rows(graph: Graph, op: Op) -> bool:
    if op.kind == "RESHAPE":
        return graph.tensors[op.inputs[0]].shape[-1:] == graph.tensors[op.outputs[0]].shape[-1:]
    return not op.fused_activation and (op.kind not in ("MUL", "DIV") or graph.tensors[op.inputs[1]].size == 1)


def _widened(new: Rewriter, cache: Tensor) -> int:
    return new.add("DEQUANTIZE", [cache.id], new.like(cache, dtype="float32"), version=2)


def _constant(new: Rewriter, values: np.ndarray) -> int:
    """Add a constant whose buffer all signatures share."""
    values = np.ascontiguousarray(values, np.float32)
    return new.edit.add_constant("cache", InMemory(values, key=("cache", values.tobytes())))


def _as_type(new: Rewriter, tensor: int, dtype: str) -> int:
    old = new.edit.tensors[tensor]
    return tensor if old.dtype == dtype else new.add("CAST", [tensor], new.like(old, dtype=dtype))
