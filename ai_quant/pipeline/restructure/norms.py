"""Write layer norms and RMS norms with L2_NORMALIZATION.

In int8, most squares round to zero and their mean has too few levels. L2_NORMALIZATION sums them exactly.
"""

import math
from dataclasses import replace

import numpy as np

from ai_quant.litert.model.edit import Emitter
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.calibration.channel_statistics import ChannelStatistics
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.pipeline.equalization.channels import pointwise
from ai_quant.pipeline.restructure.norm_matching import Norm, find_norms

UNIT = (-1.0, 1.0)
_MAX_RANK = 4  # l2norm.cc
_WHY = "its norm is an L2_NORMALIZATION, which sums the squares exactly, where int8 would round most to zero"


def fuse_norms(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Replace each norm that is spelt out in elementary ops, where that lowers the noise."""
    edit = CalibratedEdit(calibrated)
    for norm in find_norms(calibrated):
        # An op without an int8 kernel, such as SQUARE, has no rule. It goes with the others.
        ruled = [op for op in norm.ops if op.kind in OPS]
        if all(calibrated.is_replaceable(op, op.kind) for op in (norm.root, norm.last, *ruled)):
            _write(calibrated, edit, norm)
    return edit.finish_calibrated()


def is_channel_mean(graph: Graph, op: Op) -> bool:
    """Tell whether the op is a MEAN over the last axis alone, which keeps that axis."""
    if op.kind != "MEAN" or not op.option("keepDims"):
        return False
    axes = graph.constant(op.inputs[1])
    rank = len(graph.tensors[op.inputs[0]].shape)
    return axes is not None and 0 < rank <= _MAX_RANK and set(axes.values().reshape(-1) % rank) == {rank - 1}


def _write(calibrated: CalibratedGraph, edit: CalibratedEdit, norm: Norm) -> None:
    """Replace the norm's last op with an L2_NORMALIZATION, and the ops that apply gamma and beta."""
    source = norm.source
    result = calibrated.graph.tensors[norm.last.outputs[0]]
    before = calibrated.statistics_of(source)
    after = calibrated.statistics_of(result.id)
    if (
        not (before and after)
        or calibrated.graph.tensors[source].shape != result.shape
        or len(result.shape) > _MAX_RANK
    ):
        return
    # The op's result has a scale of 1/128 of a row's length. That pays only where the input's scale is coarse too.
    if len(before.low) * before.typical_power / 128**2 > (2 * np.ptp(calibrated.span(source)) / 255) ** 2:
        return
    emitter = Emitter(edit, norm.last)
    if norm.mean:
        source, before = _centred(calibrated, emitter, source, calibrated.span(norm.mean.outputs[0]), before)
    unit = edit.add_activation(source, UNIT, before.normalized())
    emitter.emit("L2_NORMALIZATION", [source], unit, options=schema.L2NormOptionsT())

    channels = result.shape[-1]
    shape = result.shape_signature or result.shape
    gamma = np.float32(math.sqrt(channels)) * norm.gamma
    beta = norm.beta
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


def _centred(
    calibrated: CalibratedGraph, emitter: Emitter, source: int, mean_span: Range, stats: ChannelStatistics
) -> tuple[int, ChannelStatistics]:
    """Emit the ops that subtract each row's mean, and return their result with its statistics."""
    edit = emitter.edit
    assert isinstance(edit, CalibratedEdit)
    low, high = calibrated.span(source)
    lowest, highest = mean_span
    means = stats.rows.mean(1, keepdims=True)
    mean_stats = replace(stats, low=np.full(1, lowest, np.float32), high=np.full(1, highest, np.float32), rows=means)
    centred_stats = replace(stats, low=stats.low - highest, high=stats.high - lowest, rows=stats.rows - means)
    mean = edit.add_activation(source, mean_span, mean_stats)
    centred = edit.add_activation(source, (low - highest, high - lowest), centred_stats)
    emitter.emit("MEAN", [source, np.array([-1], np.int32)], mean, options=schema.ReducerOptionsT(keepDims=True))
    emitter.emit("SUB", [source, mean], centred, options=schema.SubOptionsT())
    return centred, centred_stats
