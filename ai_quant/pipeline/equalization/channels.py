"""How channels, the slices of the last axis, pass through ops."""

import numpy as np

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.activations import FUSIBLE_CLAMPS
from ai_quant.litert.ops.table import RESHAPES

FRESH = -1  # a channel that comes from no channel of the source
Routes = list[tuple[int, np.ndarray]]  # each source tensor, with its channel for every channel of the result

_SPATIAL = (
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
)
_RECTIFIERS = (*FUSIBLE_CLAMPS, "LEAKY_RELU", "PRELU")
_GATES = ("LOGISTIC", "TANH", "RELU6", "RELU_0_TO_1", "RSQRT")


def routes(graph: Graph, op: Op) -> Routes:
    """Return the operands whose channels, if scaled by positive factors, scale the result's alike.

    Constants among them must be scaled too. Operands that are not listed must stay as they are.
    """
    found = _routes(graph, op)
    # LiteRT works shapes out anew, so those in a file that runs can still be wrong.
    computed = ((graph.tensors[i].shape, channels) for i, channels in found if not graph.constant(i))
    return found if all(shape and channels.max() < shape[-1] for shape, channels in computed) else []


def _routes(graph: Graph, op: Op) -> Routes:
    """Return the routes as the shapes in the file give them."""
    result = graph.tensors[op.outputs[0]] if len(op.outputs) == 1 and op.inputs else None
    if not (result and result.is_float and result.shape and result.size):
        return []
    count = result.shape[-1]
    same = np.arange(count)

    def is_as_wide(tensor: int) -> bool:
        return graph.tensors[tensor].shape[-1:] == (count,)

    if op.kind in ("ADD", "SUB", "MAXIMUM", "MINIMUM"):
        return [(i, same) for i in op.inputs] if all(is_as_wide(i) or graph.constant(i) for i in op.inputs) else []
    if op.kind == "MUL" and op.inputs[0] != op.inputs[1]:
        carrier = max(op.inputs, key=lambda i: _carrying(graph, i))
        return [(carrier, same)] if is_as_wide(carrier) else []
    if op.kind == "CONCATENATION":
        if op.option("axis") % len(result.shape) != len(result.shape) - 1:
            return [(i, same) for i in op.inputs]
        widths = [graph.tensors[i].shape[-1] for i in op.inputs]
        starts = np.cumsum([0, *widths]).tolist()
        return [(i, _placed(width, start, count)) for i, width, start in zip(op.inputs, widths, starts, strict=False)]
    table = op.input(1 if op.kind == "EMBEDDING_LOOKUP" else 0)
    if op.kind in ("EMBEDDING_LOOKUP", "GATHER") and not op.option("axis") and graph.constant(table):
        return [(table, same)] if len(graph.tensors[table].shape) > 1 else []
    channels = _route_of_first_input(graph, op, count)
    return [] if channels is None else [(op.inputs[0], channels)]


def _route_of_first_input(graph: Graph, op: Op, count: int) -> np.ndarray | None:
    """Return the source of each of the `count` output channels, for an op whose data is its first input."""
    source = graph.tensors[op.inputs[0]]
    if not (source.shape and source.size):
        return None
    rank = len(source.shape)
    width = source.shape[-1]
    same = np.arange(count)
    argument = graph.constant(op.input(1))
    if op.kind in RESHAPES:
        return same % width if count % width == 0 else None
    if op.kind in ("PAD", "MIRROR_PAD") and argument:
        before, after = argument.values()[-1].tolist()
        return _placed(width, before, count) if op.kind == "PAD" or before + after == 0 else None
    if op.kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN") and argument:
        reduced_axes = argument.values().reshape(-1) % rank
        return None if rank - 1 in reduced_axes else same
    is_per_channel = op.kind in _RECTIFIERS or (op.kind in _SPATIAL and rank == 4)
    return same if is_per_channel and width == count else None


def clips(op: Op) -> bool:
    """Tell whether the op's result has limits other than zero, which a factor would move."""
    return op.kind in ("RELU6", "RELU_N1_TO_1") or op.fused_activation not in (0, schema.ActivationFunctionType.RELU)


def _carrying(graph: Graph, tensor: int) -> tuple[bool, int, bool]:
    """Rank an operand of a product, so that the signal comes before a constant or a gate."""
    operand = graph.tensors[tensor]
    producer = graph.producers.get(tensor)
    return not operand.is_constant, operand.size, not (producer and producer.kind in _GATES)


def _placed(width: int, start: int, count: int) -> np.ndarray:
    """Return the route of `width` channels that become those from `start` on, of `count` in all."""
    channels = np.arange(count) - start
    return np.where((channels >= 0) & (channels < width), channels, FRESH)
