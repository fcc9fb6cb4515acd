"""Fit a decoder's layers in their order, each to the float model's outputs from the quantized model's inputs.

Before a layer is rounded, a regression moves its weights to make up for the error that has reached it. A layer that
adds to the residual stream also makes up for the error in that stream.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ai_quant.algorithms import gptq, layerwise
from ai_quant.algorithms.base import Encoding, Hessian, WeightRequest
from ai_quant.algorithms.products import reproducible
from ai_quant.base.progress import track
from ai_quant.language.batched import LAYER, LOOKUP, BatchedGraph, product
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.cursor import LayerCursor, layer_groups
from ai_quant.language.model import Tokens
from ai_quant.litert.model.constants import Constant, InMemory
from ai_quant.litert.model.graph import Op
from ai_quant.pipeline.reconstruction.round_budget import RoundBudget

# By the setting `effort`. Rounding to 8 bits needs only a rough Hessian.
_TOKENS = {"quick": 4096, "normal": 12288, "thorough": 49152}
_INT8_SHARE = 4
_ACTIVATION_SHARE = 0.6  # of the memory budget
_LEAST_TOKENS = 1024
_VALIDATION_ONE_IN = 6  # passages, which the regression does not see, and which say how far to trust it
_RIDGE = 1.0  # added to the regression's diagonal, as a share of its median
_MOST_DRIFT = 3.0  # times the median token's; the first token's is far larger, and would decide the regression


def token_count(program: BatchedGraph, has_few_bits: bool, effort: str, memory: int) -> int:
    """Return how many tokens to fit on: those of the effort, or as many as the memory holds in both models."""
    widths = sorted(program.weights(op).shape[1] for op in program.ops if op.kind == LAYER)
    # The widest input of a layer waits beside the residual stream, and beside masks and positions.
    bytes_per_token = 2 * 4 * (widths[-1] + 2 * widths[len(widths) // 2])
    wanted = _TOKENS[effort] if has_few_bits else _TOKENS[effort] // _INT8_SHARE
    return min(wanted, max(int(_ACTIVATION_SHARE * memory) // bytes_per_token, _LEAST_TOKENS))


def fit_decoder(
    batched: BatchedDecoder,
    passages: Sequence[Tokens],
    requests: Mapping[Hashable, WeightRequest],
    budget: RoundBudget,
) -> dict[Hashable, Encoding]:
    """Return the encoding of each matrix that a layer of the decoder reads. Both are by the key of the weights.

    The layers for which the budget has no round are left out.
    """
    program = batched.program
    fitted = program.with_own_weights()
    floats = LayerCursor(batched, program, passages)
    quantized = LayerCursor(batched, fitted, passages)
    tables = {program.weights(op).key for op in program.ops if op.kind == LOOKUP}
    groups = layer_groups(program, requests)
    encodings: dict[Hashable, Encoding] = {}
    with reproducible():
        for group in track(groups, "fitting", "layer"):
            if not budget.take():
                break
            floats.advance_to(group[0])
            quantized.advance_to(group[0])
            fitted.forget_weights_before(group[0])
            keys = [program.weights(op).key for op in group]
            own = [requests[key] for key in keys]
            width = own[0].weights.shape[1]
            hessian = quantized.hessian(group[0].inputs[0], width, own[0].memory)
            # A tied table must also stay close to its float rows. The output layer is too large to hold whole.
            is_last = group is groups[-1]
            if not is_last and tables.isdisjoint(keys) and len(gptq.column_parts(width, own[0].memory)) == 1:
                own = _corrected(program, group, own, hessian, floats, quantized)
            for op, key, encoding in zip(group, keys, layerwise.encode_together(own, hessian), strict=True):
                encodings[key] = encoding
                if not is_last:
                    fitted.replace_weights(op, _as_floats(encoding))
    return encodings


def _corrected(
    program: BatchedGraph,
    group: list[Op],
    requests: list[WeightRequest],
    hessian: Hessian,
    floats: LayerCursor,
    quantized: LayerCursor,
) -> list[WeightRequest]:
    """Return the requests with the weights that best give the float model's results from the quantized inputs."""
    source = group[0].inputs[0]
    weights = requests[0].weights
    height, width = weights.shape
    residual = _residual(program, group[0], floats) if len(group) == 1 else None

    def drifts() -> Iterator[np.ndarray]:
        """Yield what each passage lacks: at the layer's input, or with a residual stream at their sum."""
        inputs = map(np.subtract, floats.rows(source, width), quantized.rows(source, width))
        if residual is None:
            return inputs
        streams = map(np.subtract, floats.rows(residual, height), quantized.rows(residual, height))
        return (product(rows, weights) + stream for rows, stream in zip(inputs, streams, strict=True))

    shift = _regress(quantized.rows(source, width), drifts(), hessian)
    if shift is None:
        return requests
    values = (request.weights.values() for request in requests)
    moved = (rows + (rows @ shift if residual is None else shift) for rows in values)
    return [replace(request, weights=InMemory(rows)) for request, rows in zip(requests, moved, strict=True)]


def _residual(program: BatchedGraph, layer: Op, walk: LayerCursor) -> int | None:
    """Return the earlier activation that a layer's result is added to, if that is all that happens to the result."""
    graph = program.graph
    result = layer.outputs[0]
    readers = graph.consumers(result)
    while len(readers) == 1 and readers[0].kind == "RESHAPE":
        result = readers[0].outputs[0]
        readers = graph.consumers(result)
    if len(readers) != 1 or readers[0].kind != "ADD" or layer.option("fusedActivationFunction"):
        return None
    others = (i for i in readers[0].inputs if i != result and graph.tensors[i].size == graph.tensors[result].size)
    return next((i for i in others if walk.holds(i)), None)


def _regress(inputs: Iterator[np.ndarray], drifts: Iterator[np.ndarray], hessian: Hessian) -> np.ndarray | None:
    """Return the matrix that predicts the drift from the input, shortened to what holds on unseen passages."""
    assert hessian.matrix
    width = len(hessian.mu2)
    products: np.ndarray | int = 0
    unseen = []
    count = 0
    for number, (rows, drift) in enumerate(zip(inputs, drifts, strict=True), 1):
        norms = np.linalg.norm(drift, axis=1, keepdims=True)
        limit = _MOST_DRIFT * np.median(norms)
        drift = drift * np.divide(limit, norms, out=np.ones_like(norms), where=norms > limit)
        if number % _VALIDATION_ONE_IN:
            products = products + rows.T @ drift
            count += len(rows)
        else:
            unseen.append((rows, drift))
    ridge = _RIDGE * np.median(hessian.mu2)
    if not unseen or not ridge > 0 or not np.any(products):
        return None
    # The Hessian must be of the very rows that are regressed, or its huge entries would not cancel.
    total = count + sum(len(rows) for rows, _ in unseen)
    matrix = hessian.matrix(slice(0, width)).astype(np.float64) + ridge * np.eye(width)
    seen_matrix = matrix * total - sum(rows.T @ rows for rows, _ in unseen)
    trial = np.linalg.solve(seen_matrix, products).astype(np.float32)
    agreement = power = 0.0
    for rows, drift in unseen:
        predicted = rows[1:] @ trial
        agreement += float(np.vdot(predicted, drift[1:]))
        power += float(np.vdot(predicted, predicted))
    if not agreement > 0:
        return None
    return np.ascontiguousarray(min(agreement / power, 1.0) * trial.T)


def _as_floats(encoding: Encoding) -> Constant:
    """Return the weights that an encoding stands for, in the basis of the float model."""
    assert encoding.data and encoding.transform
    levels = encoding.data.values().astype(np.float32)
    if encoding.block_scales:
        scales = np.repeat(encoding.block_scales.values().astype(np.float32), encoding.block, 1)
    else:
        assert encoding.qparams
        scales = encoding.qparams.scale.astype(np.float32)[:, None]
    return InMemory(encoding.transform.undo(levels * scales))
