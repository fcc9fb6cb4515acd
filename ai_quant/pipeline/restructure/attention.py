"""Take the mean out of the keys and the values of attention, which changes no result but suits int8 far better.

Attention is found by its data flow: a BATCH_MATMUL whose scores reach a SOFTMAX, and one that reads the probabilities.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.moves import MOST_TRACED_VALUES, moved
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.restructure.writer import OpWriter, Rewrite

_FUSED = "fusedActivationFunction"
_LEVELS = 256  # of an int8 probability
_LEAST_LOST = 0.02  # of a row's probabilities, by rounding; less does not pay for two more roundings
_LEAST_MEAN_POWER = 0.1  # of the keys' power; less would narrow their range by under half a decibel


def centre_keys(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Subtract the mean key in the bias of the layer that makes the keys, as SageAttention does (Zhang et al., 2024).

    That moves all scores of a query alike, which a softmax ignores. Both keys and scores get narrower ranges.
    """
    graph = calibrated.graph
    edit = Rewrite(calibrated)
    for product in graph.ops("BATCH_MATMUL"):
        after = _way_to_softmax(graph, product)
        before = list(_sole_producers(graph, product.inputs[1]))
        layer = Layer.of(graph, before[-1]) if before else None
        if not (after and layer and all(map(calibrated.is_open, (*before, product, *after)))):
            continue
        stats = calibrated.statistics_of(layer.result)
        bias = graph.constant(layer.bias)
        if not (stats and bias) or layer.op.option(_FUSED) or not _is_alike_for_all_keys(graph, before, product):
            continue
        means = np.einsum("r,rc->c", stats.weights, stats.rows)
        if np.square(means).sum() < _LEAST_MEAN_POWER * stats.power.sum():
            continue
        inputs = list(layer.op.inputs)
        inputs[layer.bias_at] = edit.add_constant("centred", bias.values() - means)
        why = "its keys are centred, which the softmax after them ignores"
        edit.replace_op(layer.op, [replace(layer.op, inputs=tuple(inputs))], why)
        for op in (*before, product, *after[:-1]):
            edit.mark(op.outputs[0], "centred")
    return edit.finish_calibrated()


def centre_values(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Attend to the values less their mean, and add that mean afterwards.

    Among many keys most probabilities round to zero. What they lose then goes to the mean value, and not to nothing.
    """
    graph = calibrated.graph
    edit = Rewrite(calibrated)
    for softmax in graph.ops("SOFTMAX"):
        way = list(_sole_readers(graph, softmax, lambda op: _keeps_rows(graph, op)))
        product = way[-1] if way and way[-1].kind == "BATCH_MATMUL" else None
        if not (product and calibrated.is_open(product) and calibrated.is_open(softmax)):
            continue
        probabilities = (softmax, *way)[-2].outputs[0]
        values = graph.tensors[product.inputs[1]]
        if product.inputs[0] != probabilities or product.option("adjX") or values.is_constant:
            continue
        if _lost_share(calibrated, softmax) < _LEAST_LOST:
            continue
        axis = len(values.shape) - (1 if product.option("adjY") else 2)
        shape = (*values.shape[:axis], 1, *values.shape[axis + 1 :])
        writer = OpWriter(edit, product, "centred")
        reduction = schema.ReducerOptionsT(keepDims=True)
        mean = writer.add_shaped("MEAN", [values.id, np.array([axis], np.int32)], values.id, shape, reduction)
        centred = writer.add("SUB", [values.id, mean])
        if product.option("adjY"):
            row = (*shape[:-2], 1, shape[-2])
            mean = writer.add_shaped("RESHAPE", [mean, np.array((-1, *row[1:]), np.int32)], mean, row)
        writer.add_shaped(product.kind, [probabilities, centred], product.outputs[0], None, product.options)
        writer.add("ADD", [writer.last, mean])
        writer.finish("its values are centred, so that probabilities which round to zero lose less", main=-2)
    return edit.finish_calibrated()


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
        is_mask = op.kind == "ADD" and op.inputs[0] != op.inputs[1] and not op.option(_FUSED)
        return is_mask or _is_scaling(graph, op) or _keeps_rows(graph, op)

    way = list(_sole_readers(graph, product, keeps_differences))
    widths = {graph.tensors[op.outputs[0]].shape[-1:] for op in (product, *way)}
    return way if way and way[-1].kind == "SOFTMAX" and len(widths) == 1 else []


def _keeps_rows(graph: Graph, op: Op) -> bool:
    return op.kind == "RESHAPE" and graph.tensors[op.inputs[0]].shape[-1:] == graph.tensors[op.outputs[0]].shape[-1:]


def _is_scaling(graph: Graph, op: Op) -> bool:
    has_scalar = any(data and data.size == 1 for data in map(graph.constant, op.inputs))
    return op.kind == "MUL" and has_scalar and not op.option(_FUSED)


def _sole_readers(graph: Graph, op: Op, goes_on: Callable[[Op], bool]) -> Iterator[Op]:
    """Yield the one reader of an op's result, and so on, up to the first for which `goes_on` is false."""
    while len(readers := graph.consumers(op.outputs[0])) == 1 and readers[0].outputs:
        op = readers[0]
        yield op
        if not goes_on(op):
            return


def _sole_producers(graph: Graph, tensor: int) -> Iterator[Op]:
    """Yield the ops that move or scale a tensor for one reader alone, last first, and then the op that feeds them."""
    while tensor in graph.producers and len(graph.consumers(tensor)) == 1:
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
