"""Write layer norms and RMS norms with L2_NORMALIZATION.

In int8, most squares round to zero and their mean has too few steps. That op sums them exactly.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.equalization.calibrated_graph import CalibratedGraph, Rebuild
from ai_quant.equalization.channels import pointwise
from ai_quant.model.graph import Graph, Op
from ai_quant.model.schema import schema

UNIT = (-1.0, 1.0)
_NEGLIGIBLE_EPSILON = 1e-4  # of the largest variance; int8 cannot tell smaller rows from zero anyway
_MAX_RANK = 4  # l2norm.cc
_WHY = "its norm is an L2_NORMALIZATION, which sums the squares exactly, where int8 would round most to zero"


@dataclass(frozen=True)
class _Norm:
    """`last` gives gamma * x / rms(x) + beta, where x is `source`, less `mean` if that is not subtracted yet."""

    source: int
    last: Op
    mean: int | None = None
    gamma: np.ndarray | None = None
    beta: np.ndarray | None = None


def fuse_norms(subject: CalibratedGraph) -> CalibratedGraph:
    rebuild = Rebuild(subject)
    for root in subject.graph.ops("RSQRT", "SQRT"):
        if norm := _match(subject, root):
            _write(subject, rebuild, norm)
    return rebuild.finish()


def is_channel_mean(graph: Graph, op: Op | None) -> bool:
    if not (op and op.kind == "MEAN" and op.option("keepDims") and (axes := graph.constant(op.inputs[1]))):
        return False
    rank = len(graph.tensors[op.inputs[0]].shape)
    return 0 < rank <= _MAX_RANK and set(axes.values().reshape(-1) % rank) == {rank - 1}


def _match(subject: CalibratedGraph, root: Op) -> _Norm | None:
    deviation = root.outputs[0]
    square = _square_under(subject, root) if subject.is_open(root, root.kind) else None
    scaling = subject.only_reader(deviation, "MUL" if root.kind == "RSQRT" else "DIV")
    if not (square and scaling) or (root.kind == "SQRT" and scaling.inputs[1] != deviation):
        return None
    scaled = _other(scaling, deviation)
    if square.kind != "SQUARED_DIFFERENCE":
        is_norm = scaled == square.inputs[0]
    elif centring := subject.maker(scaled, "SUB"):
        is_norm = centring.inputs == square.inputs
    else:
        return _match_expanded(subject, square, scaling, scaled)
    norm = _Norm(scaled, scaling)
    for kind in ("MUL", "ADD"):
        reader = subject.only_reader(norm.last.outputs[0], kind)
        if reader and (row := _row(subject, _other(reader, norm.last.outputs[0]), scaled)) is not None:
            norm = replace(norm, last=reader, gamma=row) if kind == "MUL" else replace(norm, last=reader, beta=row)
    return norm if is_norm else None


def _square_under(subject: CalibratedGraph, root: Op) -> Op | None:
    """The op that squares the values of whose mean over the last axis, and an epsilon, this is the root."""
    graph, variance, epsilon = subject.graph, root.inputs[0], 0.0
    if shift := subject.maker(variance, "ADD"):
        variance = next(i for i in (*shift.inputs, variance) if not graph.constant(i))
        if not (data := graph.constant(_other(shift, variance))):
            return None
        epsilon = max(map(abs, data.bounds()))
    mean = subject.maker(variance, "MEAN")
    square = graph.producers.get(mean.inputs[0]) if mean and is_channel_mean(graph, mean) else None
    if not (square and subject.sketch(variance)) or epsilon > _NEGLIGIBLE_EPSILON * subject.span(variance)[1]:
        return None
    power = graph.constant(square.input(1)) if square.kind == "POW" else None
    is_product = square.kind == "MUL" and square.inputs[0] == square.inputs[1]
    is_square = is_product or square.kind in ("SQUARE", "SQUARED_DIFFERENCE") or (power and power.bounds() == (2, 2))
    return square if is_square and not square.option("fusedActivationFunction") else None


def _match_expanded(subject: CalibratedGraph, square: Op, gain: Op, gamma: int) -> _Norm | None:
    """Keras writes x * g + (beta - mean * g), where g is gamma over the deviation."""
    (source, mean), factor = square.inputs, gain.outputs[0]
    products = {_other(op, factor): op for op in subject.graph.consumers(factor) if subject.is_open(op, "MUL")}
    if gain.kind != "MUL" or products.keys() != {source, mean} or not subject.sketch(mean):
        return None
    shift = subject.only_reader(products[mean].outputs[0], "SUB")
    total = subject.only_reader(products[source].outputs[0], "ADD")
    if not (shift and total and shift.outputs[0] in total.inputs):
        return None
    gammas, betas = _row(subject, gamma, source), _row(subject, shift.inputs[0], source)
    return None if gammas is None or betas is None else _Norm(source, total, mean, gammas, betas)


def _row(subject: CalibratedGraph, constant: int, beside: int) -> np.ndarray | None:
    """A constant's value for each channel of a tensor."""
    data, shape = subject.graph.constant(constant), subject.graph.tensors[beside].shape
    if not (data and shape and len(data.shape) <= len(shape)):
        return None
    return np.resize(data.values(), shape[-1]) if data.size == 1 or data.size == data.shape[-1] == shape[-1] else None


def _other(op: Op, operand: int) -> int:
    return op.inputs[op.inputs[0] == operand]


def _write(subject: CalibratedGraph, rebuild: Rebuild, norm: _Norm) -> None:
    last, source, result = norm.last, norm.source, norm.last.outputs[0]
    before, after, ops = subject.sketch(source), subject.sketch(result), []
    if not (before and after) or subject.graph.tensors[source].shape != subject.graph.tensors[result].shape:
        return
    # The op's result has steps of 1/128 of a row's length. That pays only where the input's steps are coarse too.
    if len(before.low) * before.typical_power / 128**2 > (2 * np.ptp(subject.span(source)) / 255) ** 2:
        return
    if norm.mean is not None:
        (low, high), means = subject.span(source), subject.span(norm.mean)
        source = rebuild.tensor(source, (low - means[1], high - means[0]), before)
        ops.append(rebuild.op(last, "SUB", [norm.source, norm.mean], source, options=schema.SubOptionsT()))
    unit = rebuild.tensor(source, UNIT, before.normalized())
    ops.append(rebuild.op(last, "L2_NORMALIZATION", [source], unit, options=schema.L2NormOptionsT()))
    own = subject.graph.tensors[result]
    channels, shape = own.shape[-1], own.shape_signature or own.shape
    gamma = np.float32(math.sqrt(channels)) * (np.ones(channels, np.float32) if norm.gamma is None else norm.gamma)
    beta = np.zeros(channels, np.float32) if norm.beta is None else norm.beta
    if subject.may_become_layer(last) and shape.count(-1) <= 1 and shape[-1] > 0:
        # A convolution rounds once, and has an exact gain for each channel.
        image = (own.size // channels, 1, 1, channels)
        first = rebuild.tensor(unit, UNIT, before.normalized(), image)
        second = rebuild.tensor(result, subject.span(result), after, image)
        ops += [
            rebuild.op(last, "RESHAPE", [unit, np.array([-1, *image[1:]], np.int32)], first),
            rebuild.op(
                last, "DEPTHWISE_CONV_2D", [first, gamma.reshape(1, 1, 1, -1), beta], second, options=pointwise()
            ),
            rebuild.op(last, "RESHAPE", [second, np.array(shape, np.int32)], result),
        ]
        return rebuild.replace(last, ops, _WHY, main=-2)
    low, high = subject.span(result)
    span = low - float(beta.max()), high - float(beta.min())
    scaled = rebuild.tensor(result, span, after.mapped(offset=-beta)) if beta.any() else result
    ops.append(rebuild.op(last, "MUL", [unit, gamma], scaled, options=schema.MulOptionsT()))
    if beta.any():
        ops.append(rebuild.op(last, "ADD", [scaled, beta], result, options=schema.AddOptionsT()))
    rebuild.replace(last, ops, _WHY)
