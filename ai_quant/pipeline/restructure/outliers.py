"""Outlier channel splitting (after Zhao et al., 2019), for the few huge channels that enter a transformer's norms.

Such a channel leaves the others a level or two, and plain equalization would change the norm. But m copies of
x / sqrt(m) have the length of x. So the channel is scaled down, and repeated just for the L2_NORMALIZATION.
"""

import numpy as np

from ai_quant.litert.model.graph import ABSENT, Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.rewriter import Rewriter
from ai_quant.pipeline.calibration.channel_statistics import ChannelStatistics
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.pipeline.equalization.channels import clips
from ai_quant.pipeline.equalization.rescale import rescaled
from ai_quant.pipeline.equalization.scale_groups import PINNED, ChannelScaleGroups
from ai_quant.pipeline.restructure.norm_matching import centring_ops
from ai_quant.pipeline.restructure.norms import UNIT

_NAME = "split"
_WITHOUT_BIAS = 6  # the version of FULLY_CONNECTED that needs none
_MIN_GAIN = 0.5  # the share of the estimated noise that may remain
_LIMITS = 0.8 ** np.arange(24)  # to try, as shares of the largest peak
_ROUNDINGS = 3  # of a layer's result, of its sum with the residual, and of the centred sum


def split_outliers(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Scale down the outlier channels before each int8 L2_NORMALIZATION, and repeat them for the norm."""
    norms = [op for op in calibrated.graph.ops("L2_NORMALIZATION") if calibrated.is_replaceable(op)]
    wanted = {}
    for op in norms:
        stats = calibrated.statistics_of(op.inputs[0])
        if stats:
            wanted[op.inputs[0]] = _copies(stats)
    if all(copies.max() == 1 for copies in wanted.values()):
        return calibrated
    opened = _with_open_centring(calibrated, norms)
    groups = ChannelScaleGroups(opened, through_norms=True)
    copies = np.ones(groups.count, np.int64)
    for tensor, counts in wanted.items():
        if tensor in groups.of:
            np.maximum.at(copies, groups.of[tensor], counts)
    copies[PINNED] = 1
    factors = {}
    for region in groups.regions():
        if not all(_keeps_scale(opened.graph.producers[tensor], opened) for tensor in region.tensors):
            continue
        for tensor in region.tensors:
            counts = copies[groups.of[tensor]]
            if counts.max() > 1:
                factors[tensor] = (counts**-0.5).astype(np.float32)
    if not factors:
        return calibrated
    scaled = rescaled(opened, groups.ends, factors)
    edit = CalibratedEdit(scaled)
    for op in scaled.graph.ops("L2_NORMALIZATION"):
        if op.inputs[0] in factors:
            _repeat(scaled, edit, op, copies[groups.of[op.inputs[0]]])
    return edit.finish_calibrated()


def _copies(stats: ChannelStatistics) -> np.ndarray:
    """Return the number of copies of each channel that gives the least noise. They at most double the width."""
    peaks = np.maximum(-stats.low, stats.high).astype(np.float64) + 1e-30
    limits = peaks.max() * _LIMITS
    copies = np.ceil((peaks / limits[:, None]) ** 2)
    widths = copies.sum(1)
    # The norm's own result has a scale of 1/128 of a row's length.
    noises = widths * (_ROUNDINGS * limits**2 + len(peaks) * stats.typical_power)
    best = int(np.where(widths <= 2 * len(peaks), noises, np.inf).argmin())
    return copies[best if noises[best] < _MIN_GAIN * noises[0] else 0].astype(np.int64)


def _keeps_scale(op: Op, calibrated: CalibratedGraph) -> bool:
    """Tell whether the op's result may shrink. A clip would move, and only an int8 norm gets copies."""
    return not clips(op) and (op.kind != "L2_NORMALIZATION" or calibrated.is_replaceable(op))


def _with_open_centring(calibrated: CalibratedGraph, norms: list[Op]) -> CalibratedGraph:
    """Subtract each norm's mean by way of two layers, whose weights can absorb factors as a MEAN cannot."""
    graph = calibrated.graph
    edit = CalibratedEdit(calibrated)
    for centred in dict.fromkeys(op.inputs[0] for op in norms):
        ops = centring_ops(graph, centred)
        if len(ops) != 2 or not all(calibrated.is_replaceable(op) and calibrated.may_become_layer(op) for op in ops):
            continue
        difference, mean = ops
        source, average = difference.inputs
        stats = calibrated.statistics_of(average)
        if stats is None:
            continue
        channels = graph.tensors[source].shape[-1]
        spread = edit.add_activation(source, calibrated.range_of(average), stats.picked(np.zeros(channels, np.intp)))
        options = schema.FullyConnectedOptionsT(keepNumDims=True)
        why = "written with a FULLY_CONNECTED, so that its channels can be scaled"

        new = Rewriter(edit, mean)
        shares = np.full((1, channels), 1 / channels, np.float32)
        new.add("FULLY_CONNECTED", [source, shares, ABSENT], average, options, _WITHOUT_BIAS)
        edit.commit(new, _NAME, why)

        new = Rewriter(edit, difference)
        ones = np.ones((channels, 1), np.float32)
        new.add("FULLY_CONNECTED", [average, ones, ABSENT], spread, options, _WITHOUT_BIAS)
        new.emit("SUB", [source, spread], centred, options=difference.options)
        edit.commit(new, _NAME, why)
    return edit.finish_calibrated()


def _repeat(calibrated: CalibratedGraph, edit: CalibratedEdit, norm: Op, copies: np.ndarray) -> None:
    """Append the extra copies of channels before the norm, and slice them off after it."""
    source = norm.inputs[0]
    result = norm.outputs[0]
    stats = calibrated.statistics_of(source)
    assert stats
    rank = len(calibrated.graph.tensors[source].shape)
    channels = np.arange(len(copies), dtype=np.int32)
    picks = np.concatenate([channels, np.repeat(channels, copies - 1)])
    wide = edit.add_activation(source, calibrated.range_of(source), stats.picked(picks))
    unit = edit.add_activation(result, UNIT, stats.picked(picks).normalized())
    sizes = np.array([*[-1] * (rank - 1), len(channels)], np.int32)
    new = Rewriter(edit, norm)
    new.add("GATHER", [source, picks], wide, schema.GatherOptionsT(axis=rank - 1))
    new.add(norm.kind, [wide], unit, norm.options)
    new.add("SLICE", [unit, np.zeros(rank, np.int32), sizes], result, schema.SliceOptionsT())
    why = f"{np.count_nonzero(copies > 1)} huge channels are scaled down, and repeated so that the norm stays the same"
    new.main = 1
    edit.commit(new, _NAME, why)
