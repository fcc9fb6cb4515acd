"""Write layer norms and RMS norms with L2_NORMALIZATION.

In int8, most squares round to zero and their mean has too few levels. L2_NORMALIZATION sums them exactly.
"""

import math
from dataclasses import replace

import numpy as np

from ai_quant.litert.model.graph import Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.rewriter import Declined, Rewriter
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.calibration.channel_statistics import ChannelStatistics
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit
from ai_quant.pipeline.restructure.norm_matching import norm_around

UNIT = (-1.0, 1.0)
_MAX_RANK = 4  # l2norm.cc


def fuse_norm(op: Op, new: Rewriter[CalibratedEdit]) -> Declined | None:
    """gamma * x / rms(x) + beta  ->  gamma * sqrt(channels) * L2_NORMALIZATION(x) + beta"""
    edit = new.edit
    calibrated = edit.calibrated
    norm = norm_around(calibrated, op) if calibrated.is_replaceable(op) else None
    # An op without an int8 kernel, such as SQUARE, has no rule. It goes with the others.
    if not norm or not all(map(calibrated.is_replaceable, (norm.last, *(o for o in norm.ops if o.kind in OPS)))):
        return Declined("it is not part of an int8 norm")
    new.move_to(norm.last)
    source = norm.source
    result = new.result
    before = calibrated.statistics_of(source)
    after = calibrated.statistics_of(result.id)
    if not (before and after) or new.graph.tensors[source].shape != result.shape or len(result.shape) > _MAX_RANK:
        return Declined("its norm has no statistics, changes the shape, or has too many axes")
    # The op's result has a scale of 1/128 of a row's length. That pays only where the input's scale is coarse too.
    if len(before.low) * before.typical_power / 128**2 > (2 * np.ptp(calibrated.range_of(source)) / 255) ** 2:
        return Declined("its norm's input has fine steps")
    if norm.mean:
        source, before = _centred(new, source, calibrated.range_of(norm.mean.outputs[0]), before)
    unit = edit.add_activation(source, UNIT, before.normalized())
    new.add("L2_NORMALIZATION", [source], unit, schema.L2NormOptionsT())

    channels = result.shape[-1]
    gamma = np.float32(math.sqrt(channels)) * norm.gamma
    beta = norm.beta
    if calibrated.may_become_layer(norm.last) and result.open_axes <= 1 and result.stated_shape[-1] > 0:
        # A convolution rounds once, and has an exact gain for each channel.
        image = (result.size // channels, 1, 1, channels)
        first = edit.add_activation(unit, UNIT, before.normalized(), image)
        second = edit.add_activation(result.id, calibrated.range_of(result.id), after, image)
        new.reshape(unit, first, free_axis=0)
        new.depthwise([first, gamma.reshape(1, 1, 1, -1), beta], second)
        new.reshape(second, result.id)
        new.main = -2
    elif beta.any():
        low, high = calibrated.range_of(result.id)
        bounds = low - float(beta.max()), high - float(beta.min())
        scaled = new.add("MUL", [unit, gamma], edit.add_activation(result.id, bounds, after.mapped(offset=-beta)))
        new.add("ADD", [scaled, beta], result.id)
    else:
        new.add("MUL", [unit, gamma], result.id)
    return None


def _centred(
    new: Rewriter[CalibratedEdit], source: int, mean_range: Range, stats: ChannelStatistics
) -> tuple[int, ChannelStatistics]:
    """Write the ops that subtract each row's mean, and return their result with its statistics."""
    low, high = new.edit.calibrated.range_of(source)
    lowest, highest = mean_range
    means = stats.rows.mean(1, keepdims=True)
    mean_stats = replace(stats, low=np.full(1, lowest, np.float32), high=np.full(1, highest, np.float32), rows=means)
    centred_stats = replace(stats, low=stats.low - highest, high=stats.high - lowest, rows=stats.rows - means)
    mean = new.edit.add_activation(source, mean_range, mean_stats)
    centred = new.edit.add_activation(source, (low - highest, high - lowest), centred_stats)
    new.reduce("MEAN", source, [-1], mean)
    return new.add("SUB", [source, mean], centred), centred_stats
