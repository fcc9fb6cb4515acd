"""Estimate how much an error in each channel of each activation harms the model's outputs."""

import numpy as np

from ai_quant.equalization.calibrated_graph import CalibratedGraph
from ai_quant.equalization.channels import FRESH, Layer, routes
from ai_quant.model.graph import ABSENT, Op

TINY = 1e-30


def channel_importance(subject: CalibratedGraph) -> dict[int, np.ndarray]:
    """By tensor: the output noise per unit of squared error, if all errors are independent."""
    importance: dict[int, np.ndarray] = {}
    for op in reversed(list(subject.graph.ops(virtual=True))):
        for tensor, share in _shares(subject, op, importance).items():
            importance[tensor] = importance.get(tensor, 0) + share
    return importance


def _shares(subject: CalibratedGraph, op: Op, importance: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    graph = subject.graph
    sources = {i: sketch for i in op.inputs if i != ABSENT and (sketch := subject.sketch(i))}
    result = subject.sketch(op.outputs[0]) if op.outputs and op.outputs[0] in importance else None
    if result is None:
        return {i: np.full(len(s.power), 1 / (s.power.sum() + TINY)) for i, s in sources.items()}
    after = importance[op.outputs[0]]
    harm = float(after @ result.power)  # of an error as large as the signal
    if op.option("fusedActivationFunction") or op.kind in ("RELU", "RELU6"):
        after = after * np.maximum(result.weights @ (result.rows != 0), 0.02)
    if (layer := Layer.of(graph, op)) and layer.source in sources and layer.channels == len(sources[layer.source].low):
        gains = np.square(layer.grouped(layer.weights.values()), dtype=np.float64).sum(2)
        if len(after) == layer.outputs:
            return {layer.source: np.einsum("goi,go->gi", gains, after.reshape(layer.groups, -1)).reshape(-1)}
    routed, shares = dict(routes(graph, op)), {}
    for tensor, sketch in sources.items():
        count = len(sketch.power)
        share: np.ndarray
        if (channels := routed.get(tensor)) is not None:
            share = np.bincount(channels[channels != FRESH], after[channels != FRESH], count)
        else:
            share = after if count == len(after) else np.ones(count)
        if tensor not in routed or op.kind in ("MUL", "SUM"):
            if op.kind == "MUL" and tensor in routed:
                share = share * result.power / (sketch.power + TINY)
            share = share * harm / (share @ sketch.power + TINY)
        shares[tensor] = share
    return shares
