"""Write layer norms and RMS norms with L2_NORMALIZATION.

In int8, most squares round to zero and their mean has too few levels. L2_NORMALIZATION sums them exactly.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.equalization.channels import pointwise
from ai_quant.model.edit import Emitter
from ai_quant.model.graph import Graph, Op
from ai_quant.model.schema import schema

UNIT = (-1.0, 1.0)
_NEGLIGIBLE_EPSILON = 1e-4  # of the largest variance; int8 cannot tell smaller rows from zero anyway
_MAX_RANK = 4  # l2norm.cc
_WHY = "its norm is an L2_NORMALIZATION, which sums the squares exactly, where int8 would round most to zero"


@dataclass(frozen=True)
class _Norm:
    """A matched norm. `last` gives gamma * x / rms(x) + beta, where x is `source`, less `mean` if there is one."""

    source: int
    last: Op
    mean: int | None = None
    gamma: np.ndarray | None = None
    beta: np.ndarray | None = None


def fuse_norms(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Replace each norm that is spelt out in elementary ops, where that lowers the noise."""
    edit = CalibratedEdit(calibrated)
    for root in calibrated.graph.ops("RSQRT", "SQRT"):
        norm = _match(calibrated, root)
        if norm:
            _write(calibrated, edit, norm)
    return edit.finish_calibrated()


def is_channel_mean(graph: Graph, op: Op) -> bool:
    """Tell whether the op is a MEAN over the last axis alone, which keeps that axis."""
    if op.kind != "MEAN" or not op.option("keepDims"):
        return False
    axes = graph.constant(op.inputs[1])
    rank = len(graph.tensors[op.inputs[0]].shape)
    return axes is not None and 0 < rank <= _MAX_RANK and set(axes.values().reshape(-1) % rank) == {rank - 1}


def _match(calibrated: CalibratedGraph, root: Op) -> _Norm | None:
    """Return the norm whose deviation this SQRT or RSQRT computes, if it is one."""
    deviation = root.outputs[0]
    square = _square_under(calibrated, root) if calibrated.is_replaceable(root, root.kind) else None
    scaling = calibrated.replaceable_reader(deviation, "MUL" if root.kind == "RSQRT" else "DIV")
    if not (square and scaling) or (root.kind == "SQRT" and scaling.inputs[1] != deviation):
        return None
    scaled = _other(scaling, deviation)
    if square.kind != "SQUARED_DIFFERENCE":
        is_norm = scaled == square.inputs[0]
    elif centring := calibrated.replaceable_producer(scaled, "SUB"):
        is_norm = centring.inputs == square.inputs
    else:
        return _match_expanded(calibrated, square, scaling, scaled)
    norm = _Norm(scaled, scaling)
    for kind in ("MUL", "ADD"):
        reader = calibrated.replaceable_reader(norm.last.outputs[0], kind)
        row = _row(calibrated, _other(reader, norm.last.outputs[0]), scaled) if reader else None
        if reader and row is not None:
            norm = replace(norm, last=reader, gamma=row) if kind == "MUL" else replace(norm, last=reader, beta=row)
    return norm if is_norm else None


def _square_under(calibrated: CalibratedGraph, root: Op) -> Op | None:
    """Return the op that computes the squares, if `root` reads their mean over the last axis plus an epsilon."""
    graph = calibrated.graph
    variance = root.inputs[0]
    epsilon = 0.0
    if shift := calibrated.replaceable_producer(variance, "ADD"):
        variance = next(i for i in (*shift.inputs, variance) if not graph.constant(i))
        data = graph.constant(_other(shift, variance))
        if not data:
            return None
        epsilon = max(map(abs, data.bounds()))
    mean = calibrated.replaceable_producer(variance, "MEAN")
    square = graph.producers.get(mean.inputs[0]) if mean and is_channel_mean(graph, mean) else None
    if (
        not (square and calibrated.statistics_of(variance))
        or epsilon > _NEGLIGIBLE_EPSILON * calibrated.span(variance)[1]
    ):
        return None
    power = graph.constant(square.input(1)) if square.kind == "POW" else None
    is_product = square.kind == "MUL" and square.inputs[0] == square.inputs[1]
    is_square = is_product or square.kind in ("SQUARE", "SQUARED_DIFFERENCE") or (power and power.bounds() == (2, 2))
    return square if is_square and not square.option("fusedActivationFunction") else None


def _match_expanded(calibrated: CalibratedGraph, square: Op, gain: Op, gamma: int) -> _Norm | None:
    """Match the norm as Keras writes it: x * g + (beta - mean * g), where g is gamma over the deviation."""
    source, mean = square.inputs
    factor = gain.outputs[0]
    products = {
        _other(op, factor): op for op in calibrated.graph.consumers(factor) if calibrated.is_replaceable(op, "MUL")
    }
    if gain.kind != "MUL" or products.keys() != {source, mean} or not calibrated.statistics_of(mean):
        return None
    shift = calibrated.replaceable_reader(products[mean].outputs[0], "SUB")
    total = calibrated.replaceable_reader(products[source].outputs[0], "ADD")
    if not (shift and total and shift.outputs[0] in total.inputs):
        return None
    gammas = _row(calibrated, gamma, source)
    betas = _row(calibrated, shift.inputs[0], source)
    return None if gammas is None or betas is None else _Norm(source, total, mean, gammas, betas)


def _row(calibrated: CalibratedGraph, constant: int, beside: int) -> np.ndarray | None:
    """Return a constant's value for each channel of the tensor `beside`, if it varies along no other axis."""
    data = calibrated.graph.constant(constant)
    shape = calibrated.graph.tensors[beside].shape
    if not (data and shape and len(data.shape) <= len(shape)):
        return None
    return np.resize(data.values(), shape[-1]) if data.size == 1 or data.size == data.shape[-1] == shape[-1] else None


def _other(op: Op, operand: int) -> int:
    """Return the input of a binary op that is not `operand`."""
    return op.inputs[1] if op.inputs[0] == operand else op.inputs[0]


def _write(calibrated: CalibratedGraph, edit: CalibratedEdit, norm: _Norm) -> None:
    """Replace the norm's last op with an L2_NORMALIZATION, and the ops that apply gamma and beta."""
    source = norm.source
    result = calibrated.graph.tensors[norm.last.outputs[0]]
    before = calibrated.statistics_of(source)
    after = calibrated.statistics_of(result.id)
    if not (before and after) or calibrated.graph.tensors[source].shape != result.shape:
        return
    # The op's result has a scale of 1/128 of a row's length. That pays only where the input's scale is coarse too.
    if len(before.low) * before.typical_power / 128**2 > (2 * np.ptp(calibrated.span(source)) / 255) ** 2:
        return
    emitter = Emitter(edit, norm.last)
    if norm.mean is not None:
        low, high = calibrated.span(source)
        lowest_mean, highest_mean = calibrated.span(norm.mean)
        source = edit.add_activation(source, (low - highest_mean, high - lowest_mean), before)
        emitter.emit("SUB", [norm.source, norm.mean], source, options=schema.SubOptionsT())
    unit = edit.add_activation(source, UNIT, before.normalized())
    emitter.emit("L2_NORMALIZATION", [source], unit, options=schema.L2NormOptionsT())

    channels = result.shape[-1]
    shape = result.shape_signature or result.shape
    gamma = np.float32(math.sqrt(channels)) * (np.ones(channels, np.float32) if norm.gamma is None else norm.gamma)
    beta = np.zeros(channels, np.float32) if norm.beta is None else norm.beta
    if calibrated.may_become_layer(norm.last) and shape.count(-1) <= 1 and shape[-1] > 0:
        # A convolution rounds once, and has an exact gain for each channel.
        image = (result.size // channels, 1, 1, channels)
        first = edit.add_activation(unit, UNIT, before.normalized(), image)
        second = edit.add_activation(result.id, calibrated.span(result.id), after, image)
        emitter.emit("RESHAPE", [unit, np.array([-1, *image[1:]], np.int32)], first)
        emitter.emit("DEPTHWISE_CONV_2D", [first, gamma.reshape(1, 1, 1, -1), beta], second, options=pointwise())
        emitter.emit("RESHAPE", [second, np.array(shape, np.int32)], result.id)
        edit.substitute(emitter, _WHY, main=-2)
        return
    if beta.any():
        low, high = calibrated.span(result.id)
        span = low - float(beta.max()), high - float(beta.min())
        scaled = edit.add_activation(result.id, span, after.mapped(offset=-beta))
        emitter.emit("MUL", [unit, gamma], scaled, options=schema.MulOptionsT())
        emitter.emit("ADD", [scaled, beta], result.id, options=schema.AddOptionsT())
    else:
        emitter.emit("MUL", [unit, gamma], result.id, options=schema.MulOptionsT())
    edit.substitute(emitter, _WHY)
