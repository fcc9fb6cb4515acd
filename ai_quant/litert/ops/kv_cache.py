"""A decoder's KV caches: the state that each call updates at its own positions, and that attention reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import Graph, Op

UPDATE = "DYNAMIC_UPDATE_SLICE"

# By a cache's name: the least and the greatest value of each channel, in the shape of the entries of one position.
CacheRanges = Mapping[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class KvCache:
    """The keys or the values of one layer, in all signatures."""

    name: str  # of the input
    axis: int  # of the positions
    updates: tuple[Op, ...]  # one for each signature: from that input and the new entries to an output


@dataclass(frozen=True)
class Product:
    """A BATCH_MATMUL of attention, whose second operand is an updated cache."""

    op: Op
    is_transposed: bool  # by its option, or by a TRANSPOSE before it
    sums_positions: bool  # as that with the values does; that with the keys sums over the channels


def kv_caches(graph: Graph, state: StatePairs) -> list[KvCache]:
    """Return the float state that every signature updates in place, along one axis. Recurrent state is replaced."""
    updates: dict[str, list[Op | None]] = {}
    for signature in graph.entry_points:
        for name, tensor in signature.inputs.items():
            update = graph.sole_consumer(tensor, UPDATE)
            output = signature.outputs.get(state.get(signature.key, {}).get(name, ""))
            is_in_place = update and update.inputs[0] == tensor and update.outputs[0] == output
            updates.setdefault(name, []).append(update if is_in_place else None)
    caches = []
    for name, found in updates.items():
        ops = tuple(dict.fromkeys(op for op in found if op))
        axes = {axis for op in ops for axis in _partial_axes(graph, op)}
        is_float = all(graph.tensors[op.inputs[0]].dtype.startswith("float") for op in ops)
        if None not in found and len(axes) == 1 and is_float:
            caches.append(KvCache(name, axes.pop(), ops))
    return caches


def _partial_axes(graph: Graph, update: Op) -> Iterator[int]:
    cache, entries = (graph.tensors[i].shape for i in update.inputs[:2])
    return (axis for axis, (whole, part) in enumerate(zip(cache, entries, strict=True)) if part < whole)


def products_with(graph: Graph, cache: KvCache, update: Op, reader: Op) -> list[Product] | None:
    """Return the products that a reader of the updated cache is or feeds, or None if it makes another use of it."""
    tensor = graph.tensors[update.outputs[0]]
    rank = len(tensor.shape)
    order = graph.constant(reader.input(1)) if reader.kind == "TRANSPOSE" else None
    is_swapped = order is not None and order.values().tolist() == [*range(rank - 2), rank - 1, rank - 2]
    operand, ops = (reader.outputs[0], graph.consumers(reader.outputs[0])) if is_swapped else (tensor.id, [reader])
    products = []
    for op in ops:
        if op.kind != "BATCH_MATMUL" or op.inputs[0] == operand or op.option("adjX") or cache.axis < rank - 2:
            return None
        if graph.tensors[op.inputs[0]].shape[:-1] != graph.tensors[op.outputs[0]].shape[:-1]:  # heads share the rows
            return None
        is_transposed = bool(op.option("adjY")) != is_swapped
        products.append(Product(op, is_transposed, (cache.axis == rank - 2) != is_transposed))
    return products


def readers_of(graph: Graph, update: Op) -> list[Op]:
    return [op for op in dict.fromkeys(graph.consumers(update.outputs[0])) if not op.is_boundary]


def cache_ops(graph: Graph, cache: KvCache) -> Iterator[Op]:
    """Yield the ops that write a cache, and those that read it."""
    for update in cache.updates:
        yield update
        for reader in readers_of(graph, update):
            yield reader
            yield from (product.op for product in products_with(graph, cache, update, reader) or ())
