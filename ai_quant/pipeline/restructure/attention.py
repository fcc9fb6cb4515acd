"""Take the mean out of the keys and the values of attention, which changes no result but suits int8 far better.

Attention is found by its data flow: a BATCH_MATMUL whose scores reach a SOFTMAX, and one that reads the probabilities.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.moves import MOST_TRACED_VALUES, moved
from ai_quant.litert.ops.rewriter import Declined, Rewriter
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph

_LEVELS = 256  # of an int8 probability
_LEAST_LOST = 0.02  # of a row's probabilities, by rounding; less does not pay for two more roundings
_LEAST_MEAN_POWER = 0.1  # of the keys' power; less would narrow their range by under half a decibel


def centre_keys(op: Op, new: Rewriter[CalibratedEdit]) -> Declined | None:
    """softmax(Q @ K.T)  ->  softmax(Q @ (K - mean(K)).T), as in SageAttention (Zhang et al., 2024).

    That moves all scores of a query alike, which a softmax ignores. Both keys and scores get narrower ranges. The
    bias of the layer that makes the keys takes the mean.
    """
    calibrated = new.edit.calibrated
    graph = new.graph
    after = _way_to_softmax(graph, op)
    before = list(_sole_producers(graph, op.inputs[1]))
    layer = Layer.of(graph, before[-1]) if before else None
    if not (after and layer):
        return Declined("it does not take keys from a layer to a softmax")
    if not all(map(calibrated.is_open, (*before, op, *after))):
        return Declined("an op on that way is float, or has given scales")
    stats = calibrated.statistics_of(layer.result)
    bias = graph.constant(layer.bias)
    if not (stats and bias) or layer.op.fused_activation or not _is_alike_for_all_keys(graph, before, op):
        return Declined("no bias moves all of its keys alike")
    means = np.einsum("r,rc->c", stats.weights, stats.rows)
    if np.square(means).sum() < _LEAST_MEAN_POWER * stats.power.sum():
        return Declined("the mean of its keys is small")
    new.move_to(layer.op)
    new.keep(layer.op, {layer.bias_at: new.edit.add_constant("centred", bias.values() - means)})
    for changed in (*before, op, *after[:-1]):
        new.edit.mark(changed.outputs[0], "centred")
    return None


def centre_values(op: Op, new: Rewriter[CalibratedEdit]) -> Declined | None:
    """softmax(S) @ V  ->  softmax(S) @ (V - mean(V)) + mean(V)

    Among many keys most probabilities round to zero. What they lose then goes to the mean value, and not to nothing.
    """
    calibrated = new.edit.calibrated
    graph = new.graph
    way = [op, *_sole_readers(graph, op, lambda other: _keeps_rows(graph, other))]
    product = way[-1]
    if product.kind != "BATCH_MATMUL" or product.inputs[0] != way[-2].outputs[0] or product.option("adjX"):
        return Declined("no single BATCH_MATMUL reads its probabilities as rows")
    values = graph.tensors[product.inputs[1]]
    if values.is_constant or not (calibrated.is_open(product) and calibrated.is_open(op)):
        return Declined("the values are constant or float, or have given scales")
    if _lost_share(calibrated, op) < _LEAST_LOST:
        return Declined("its probabilities lose little to rounding")
    new.move_to(product)
    mean = new.reduce("MEAN", values.id, [len(values.shape) - (1 if product.option("adjY") else 2)])
    centred = new.add("SUB", [values.id, mean])
    if product.option("adjY"):
        row = new.resized(new.edit.tensors[mean], {-2: 1, -1: values.shape[-2]})
        mean = new.add("RESHAPE", [mean, np.array((-1, *new.edit.tensors[row].shape[1:]), np.int32)], row)
    attended = new.add(product.kind, [product.inputs[0], centred], new.like(new.result), product.options)
    new.add("ADD", [attended, mean])
    new.main = -2
    return None


def _lost_share(calibrated: CalibratedGraph, softmax: Op) -> float:
    """Return by how much the probabilities of a row miss one after rounding, as a root mean square."""
    stats = calibrated.statistics_of(softmax.outputs[0])
    if stats is None:
        return 0.0
    sums = np.rint(stats.rows * _LEVELS).sum(1) / _LEVELS
    return float(np.sqrt(stats.weights @ np.square(1 - sums)))


def _way_to_softmax(graph: Graph, product: Op) -> list[Op]:
    """Return the ops that take a product's scores to a softmax, with that softmax last, or none."""

    def keeps_differences(op: Op) -> bool:
        is_mask = op.kind == "ADD" and op.inputs[0] != op.inputs[1] and not op.fused_activation
        return is_mask or _is_scaling(graph, op) or _keeps_rows(graph, op)

    way = list(_sole_readers(graph, product, keeps_differences))
    widths = {graph.tensors[op.outputs[0]].shape[-1:] for op in (product, *way)}
    return way if way and way[-1].kind == "SOFTMAX" and len(widths) == 1 else []


def _keeps_rows(graph: Graph, op: Op) -> bool:
    return op.kind == "RESHAPE" and graph.tensors[op.inputs[0]].shape[-1:] == graph.tensors[op.outputs[0]].shape[-1:]


def _is_scaling(graph: Graph, op: Op) -> bool:
    has_scalar = any(data and data.size == 1 for data in map(graph.constant, op.inputs))
    return op.kind == "MUL" and has_scalar and not op.fused_activation


def _sole_readers(graph: Graph, op: Op, goes_on: Callable[[Op], bool]) -> Iterator[Op]:
    """Yield the one reader of an op's result, and so on, up to the first for which `goes_on` is false."""
    while (reader := graph.sole_consumer(op.outputs[0])) and reader.outputs:
        op = reader
        yield op
        if not goes_on(op):
            return


def _sole_producers(graph: Graph, tensor: int) -> Iterator[Op]:
    """Yield the ops that move or scale a tensor for one reader alone, last first, and then the op that feeds them."""
    while tensor in graph.producers and graph.sole_consumer(tensor):
        op = graph.producers[tensor]
        yield op
        if op.kind not in ("RESHAPE", "TRANSPOSE") and not _is_scaling(graph, op):
            return
        tensor = next((i for i in op.inputs if not graph.constant(i)), op.inputs[0])


def _is_alike_for_all_keys(graph: Graph, before: list[Op], product: Op) -> bool:
    """Tell whether each channel of the layer that ends `before` takes one place in all keys of its head."""
    made = graph.tensors[before[-1].outputs[0]]
    if not 0 < made.size <= MOST_TRACED_VALUES:
        return False
    channels = np.resize(np.arange(made.shape[-1], dtype=np.int32), made.shape)
    for op in reversed(before[:-1]):
        after = moved(graph, op, channels)
        if after is None:
            return False
        channels = after
    axis = -2 if product.option("adjY") else -1
    return channels.ndim >= 2 and channels.shape[axis] > 1 and not np.diff(channels, axis=axis).any()
