"""Shrink the few huge channels that transformers carry into their norms.

Such a channel leaves the others a code or two, and plain equalization would change the norm. But m copies of
x / sqrt(m) have the length of x. So the channel is scaled down, and repeated just for the L2_NORMALIZATION.
"""

import numpy as np

from ai_quant.calibration.channel_statistics import ChannelStatistics
from ai_quant.equalization.calibrated_graph import CalibratedGraph, Rebuild
from ai_quant.equalization.channels import clips
from ai_quant.equalization.norms import UNIT, is_channel_mean
from ai_quant.equalization.rescale import rescaled
from ai_quant.equalization.scale_groups import PINNED, ChannelScaleGroups
from ai_quant.model.graph import ABSENT, Op
from ai_quant.model.schema import schema

_MIN_GAIN = 0.5  # the share of the estimated noise that may remain
_LIMITS = 0.8 ** np.arange(24)  # to try, as shares of the largest peak
_ROUNDINGS = 3  # of a layer's result, of its sum with the residual, and of the centred sum


def split_outliers(subject: CalibratedGraph) -> CalibratedGraph:
    norms = [op for op in subject.graph.ops("L2_NORMALIZATION") if subject.is_open(op, op.kind)]
    wanted = {op.inputs[0]: _copies(sketch) for op in norms if (sketch := subject.sketch(op.inputs[0]))}
    if all(copies.max() == 1 for copies in wanted.values()):
        return subject
    opened = _with_open_centring(subject, norms)
    variables = ChannelScaleGroups(opened, through_norms=True)
    copies = np.ones(variables.count, np.int64)
    for tensor, own in wanted.items():
        np.maximum.at(copies, variables.of.get(tensor, PINNED * own), own)
    copies[PINNED] = 1
    factors = {
        tensor: (copies[variables.of[tensor]] ** -0.5).astype(np.float32)
        for region in variables.regions()
        if all(_keeps_scale(opened.graph.producers[tensor], opened) for tensor in region.tensors)
        for tensor in region.tensors
        if copies[variables.of[tensor]].max() > 1
    }
    if not factors:
        return subject
    scaled = rescaled(opened, variables.ends, factors)
    rebuild = Rebuild(scaled)
    for op in scaled.graph.ops("L2_NORMALIZATION"):
        if op.inputs[0] in factors:
            _repeat(scaled, rebuild, op, copies[variables.of[op.inputs[0]]])
    return rebuild.finish()


def _copies(sketch: ChannelStatistics) -> np.ndarray:
    """For each channel, so that the noise is least. Copies at most double the width, as each adds its own noise."""
    peaks = np.maximum(-sketch.low, sketch.high).astype(np.float64) + 1e-30
    limits = peaks.max() * _LIMITS
    copies = np.ceil((peaks / limits[:, None]) ** 2)
    widths = copies.sum(1)
    # The norm's own result has steps of 1/128 of a row's length.
    noises = widths * (_ROUNDINGS * limits**2 + len(peaks) * sketch.typical_power)
    best = int(np.where(widths <= 2 * len(peaks), noises, np.inf).argmin())
    return copies[best if noises[best] < _MIN_GAIN * noises[0] else 0].astype(np.int64)


def _keeps_scale(op: Op, subject: CalibratedGraph) -> bool:
    """A clip would move, and a norm that is not int8 would not get its copies' benefit."""
    return not clips(op) and (op.kind != "L2_NORMALIZATION" or subject.is_open(op, op.kind))


def _with_open_centring(subject: CalibratedGraph, norms: list[Op]) -> CalibratedGraph:
    """Two layers take the mean and spread it over the channels, since their weights can take factors in."""
    graph, rebuild = subject.graph, Rebuild(subject)
    for centring in dict.fromkeys(filter(None, (subject.maker(op.inputs[0], "SUB") for op in norms))):
        source, average = centring.inputs
        mean, sketch = subject.maker(average, "MEAN"), subject.sketch(average)
        if not (mean and sketch and is_channel_mean(graph, mean) and mean.inputs[0] == source):
            continue
        if subject.may_become_layer(mean) and subject.may_become_layer(centring):
            channels = graph.tensors[source].shape[-1]
            spread = rebuild.tensor(source, subject.span(average), sketch.picked(np.zeros(channels, np.intp)))
            dense = {"options": schema.FullyConnectedOptionsT(keepNumDims=True), "version": 6}
            shares, ones = np.full((1, channels), 1 / channels, np.float32), np.ones((channels, 1), np.float32)
            why = "written with a FULLY_CONNECTED, so that its channels can be scaled"
            rebuild.replace(
                mean, [rebuild.op(mean, "FULLY_CONNECTED", [source, shares, ABSENT], average, **dense)], why
            )
            ops = [
                rebuild.op(centring, "FULLY_CONNECTED", [average, ones, ABSENT], spread, **dense),
                rebuild.op(centring, "SUB", [source, spread], centring.outputs[0], options=centring.options),
            ]
            rebuild.replace(centring, ops, why)
    return rebuild.finish()


def _repeat(subject: CalibratedGraph, rebuild: Rebuild, norm: Op, copies: np.ndarray) -> None:
    source, result, sketch = norm.inputs[0], norm.outputs[0], subject.sketch(norm.inputs[0])
    assert sketch
    channels, rank = np.arange(len(copies), dtype=np.int32), len(subject.graph.tensors[source].shape)
    picks = np.concatenate([channels, np.repeat(channels, copies - 1)])
    wide = rebuild.tensor(source, subject.span(source), sketch.picked(picks))
    unit = rebuild.tensor(result, UNIT, sketch.picked(picks).normalized())
    sizes = np.array([*[-1] * (rank - 1), len(channels)], np.int32)
    ops = [
        rebuild.op(norm, "GATHER", [source, picks], wide, options=schema.GatherOptionsT(axis=rank - 1)),
        rebuild.op(norm, norm.kind, [wide], unit, options=norm.options),
        rebuild.op(norm, "SLICE", [unit, np.zeros(rank, np.int32), sizes], result, options=schema.SliceOptionsT()),
    ]
    why = f"{np.count_nonzero(copies > 1)} huge channels are scaled down, and repeated so that the norm stays the same"
    rebuild.replace(norm, ops, why, main=1)
