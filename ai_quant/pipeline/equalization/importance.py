"""Estimate how much an error in each channel of each activation harms the model's outputs."""

import numpy as np

from ai_quant.litert.model.graph import ABSENT, Op
from ai_quant.litert.ops.layer import Layer
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.equalization.channels import FRESH, routes

TINY = 1e-30  # keeps divisors above zero
_MIN_ACTIVE_SHARE = 0.02  # a channel that a RELU shut in all kept rows may still open on other data


def channel_importance(calibrated: CalibratedGraph) -> dict[int, np.ndarray]:
    """Return, by tensor, each channel's output noise per unit of squared error, if errors are independent."""
    importance: dict[int, np.ndarray] = {}
    for op in reversed(list(calibrated.graph.ops(virtual=True))):
        for tensor, share in _shares(calibrated, op, importance).items():
            importance[tensor] = importance.get(tensor, 0) + share
    return importance


def _shares(calibrated: CalibratedGraph, op: Op, importance: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Return the importance that each input of the op gets from the op's output."""
    graph = calibrated.graph
    sources = {}
    for tensor in op.inputs:
        stats = calibrated.statistics_of(tensor) if tensor != ABSENT else None
        if stats:
            sources[tensor] = stats
    result = calibrated.statistics_of(op.outputs[0]) if op.outputs and op.outputs[0] in importance else None
    if result is None:
        return {i: np.full(len(s.power), 1 / (s.power.sum() + TINY)) for i, s in sources.items()}
    after = importance[op.outputs[0]]
    harm = float(after @ result.power)  # of an error as large as the signal
    if op.fused_activation or op.kind in ("RELU", "RELU6"):
        after = after * np.maximum(result.weights @ (result.rows != 0), _MIN_ACTIVE_SHARE)
    layer = Layer.of(graph, op)
    if (
        layer
        and layer.source in sources
        and (layer.channels, layer.outputs) == (len(sources[layer.source].low), len(after))
    ):
        gains = np.square(layer.grouped(layer.weights.values()), dtype=np.float64).sum(2)
        return {layer.source: np.einsum("goi,go->gi", gains, after.reshape(layer.groups, -1)).reshape(-1)}
    routed = dict(routes(graph, op))
    shares = {}
    for tensor, stats in sources.items():
        count = len(stats.power)
        share: np.ndarray
        if tensor in routed:
            channels = routed[tensor]
            share = np.bincount(channels[channels != FRESH], after[channels != FRESH], count)
        else:
            share = after if count == len(after) else np.ones(count)
        if tensor in routed and op.kind == "MUL":
            share = share * result.power / (stats.power + TINY)
        if tensor not in routed or op.kind in ("MUL", "SUM"):
            # The op's gain is unknown, so a relative error is taken to pass through it unchanged.
            share = share * harm / (share @ stats.power + TINY)
        shares[tensor] = share
    return shares
