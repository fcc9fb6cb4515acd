"""Cross-layer equalization (Nagel et al., 2019) and SmoothQuant (Xiao et al., 2023), as one method.

    W2 @ f(W1 @ x)  ->  (W2 / s) @ f((s * W1) @ x), for any f with f(s * x) = s * f(x)

One scale serves a whole activation, so its small channels get few levels. A channel's factor s is room ** strength,
where `room` is the factor at which it would fill its tensor's range. Each region takes the strength with the least
estimated noise. No channel outgrows the longer side of the calibrated range, so the limit of a RELU6 still holds.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.equalization.channels import clips, routes
from ai_quant.pipeline.equalization.importance import TINY, channel_importance
from ai_quant.pipeline.equalization.rescale import Factors, rescaled, scaled_range
from ai_quant.pipeline.equalization.scale_groups import PINNED, ChannelScaleGroups, Region
from ai_quant.recipes.config import QuantGranularity

MAX_FACTOR = 32.0  # an equalized channel has less room for inputs unlike the samples
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)  # exponents of the largest factors that fit
_SHORT_SIDE = 0.3  # of a range's longer side; the other may grow to it, as after a PRELU
_MIN_GAIN = 0.9  # the share of the estimated noise that may remain
_INT8_STEPS = 255


def equalize_channels(calibrated: CalibratedGraph) -> CalibratedGraph:
    """In each region, apply the candidate factors with the least estimated noise, if they gain enough."""
    groups = ChannelScaleGroups(calibrated)
    rooms = [_room(calibrated, groups, share) for share in (0, _SHORT_SIDE)]
    importance = channel_importance(calibrated)
    factors: dict[int, np.ndarray] = {}
    for region in groups.regions():
        candidates: list[Factors] = [{}]  # the first changes nothing
        for room in rooms:
            for by_group in _candidates(calibrated, groups, region, room):
                candidates.append({i: by_group[groups.of[i]] for i in region.tensors})
        noises = _noises(calibrated, region, importance, candidates)
        best = int(noises.argmin())
        if noises[best] < _MIN_GAIN * noises[0]:
            factors |= {i: factor for i, factor in candidates[best].items() if factor.max() > 1}
    return rescaled(calibrated, groups.ends, factors) if factors else calibrated


def _room(calibrated: CalibratedGraph, groups: ChannelScaleGroups, short_side: float) -> np.ndarray:
    """Return the largest factor of each group at which all its channels stay within their tensors' ranges."""
    room = np.full(groups.count, MAX_FACTOR)
    for tensor, group_ids in groups.of.items():
        stats = calibrated.statistics_of(tensor) if group_ids.any() else None
        if stats:
            low, high = calibrated.range_of(tensor)
            least = 0 if clips(calibrated.graph.producers[tensor]) else short_side * max(-low, high)
            for bound, channel_peaks in ((-low, -stats.low), (high, stats.high)):
                needed = np.minimum(channel_peaks, bound, dtype=np.float64)
                np.minimum.at(room, group_ids[needed > 0], max(bound, least) / needed[needed > 0])
    room[PINNED] = 1
    return np.maximum(room, 1)


def _candidates(
    calibrated: CalibratedGraph, groups: ChannelScaleGroups, region: Region, room: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield sets of factors to try for the region. Each has a factor for every group, which is 1 outside it."""
    group_ids = np.unique(np.concatenate([groups.of[i] for i in region.tensors]))
    trials = [room[group_ids] ** strength for strength in _STRENGTHS]
    layers = [layer for layer in region.ends.values() if layer]
    if not all(_is_per_channel(calibrated, layer) for layer in layers):
        # Weights with one scale fare best if a channel's writers and readers are equally large.
        written, read = np.full((2, groups.count), TINY)
        for layer in layers:
            peaks = np.abs(layer.grouped(layer.weights.values())).max(2)
            for tensor, axis, side in ((layer.result, 2, written), (layer.source, 1, read)):
                if tensor in region.tensors:
                    np.maximum.at(side, groups.of[tensor], peaks.max(axis).reshape(-1) / (peaks.max() + TINY))
        trials.append(np.clip(np.sqrt(read[group_ids]) / written[group_ids], 1, room[group_ids]))
    for trial in trials:
        factors = np.ones(groups.count, np.float32)
        factors[group_ids] = trial
        yield factors


def _is_per_channel(calibrated: CalibratedGraph, layer: Layer) -> bool:
    rule = calibrated.rules[layer.op.origin].rule
    return rule is not None and rule.op_config.weights.granularity is not QuantGranularity.TENSORWISE


def _noises(
    calibrated: CalibratedGraph, region: Region, importance: Mapping[int, np.ndarray], candidates: list[Factors]
) -> np.ndarray:
    """Estimate, for each candidate, the output noise from rounding the region's activations and weights."""
    graph = calibrated.graph
    noises = np.zeros(len(candidates))

    def factors_of(tensor: int) -> np.ndarray:
        ones = np.ones(graph.tensors[tensor].shape[-1])
        return np.stack([candidate.get(tensor, ones) for candidate in candidates])

    for tensor in region.tensors:
        producer = graph.producers[tensor]
        factors = factors_of(tensor)
        if calibrated.is_int8(producer) and tensor in importance and not OPS[producer.kind].keeps_values:
            widths = np.array([np.ptp(scaled_range(calibrated, tensor, factor)) for factor in factors])
            noises += (widths / _INT8_STEPS) ** 2 * (factors**-2.0 @ importance[tensor])
    for op, layer in region.ends.items():
        source = layer.source if layer else routes(graph, op)[0][0]
        stats = calibrated.statistics_of(source)
        after = importance.get(op.outputs[0])
        if stats is None or after is None or not (layer or calibrated.is_int8(op)):
            continue
        rule = calibrated.rules[op.origin].rule
        assert rule
        if layer:
            weights = np.abs(layer.grouped(layer.weights.values()))
            levels = 2 ** (rule.op_config.weights.num_bits - 1) - 1
            is_per_channel = _is_per_channel(calibrated, layer)
        else:
            row = next(data for data in map(graph.constant, op.inputs) if data)
            weights = np.abs(row.values()).reshape(-1, 1, 1, 1)
            levels = _INT8_STEPS / 2
            is_per_channel = False
        peaks = weights.max(2)
        groups = len(weights)
        for number, (before, behind) in enumerate(zip(factors_of(source), factors_of(op.outputs[0]), strict=True)):
            rows = (peaks / before.reshape(groups, 1, -1)).max(2)
            abs_max = rows if is_per_channel else (rows.reshape(-1) * behind).max() / behind.reshape(groups, -1)
            power = weights.shape[2] * (stats.power * before**2).reshape(groups, -1).sum(1, keepdims=True)
            noises[number] += after @ ((abs_max / levels) ** 2 * power).reshape(-1)
    return noises
