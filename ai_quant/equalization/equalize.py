"""Scale small channels up until they fill their tensor's range, and undo it in the weights that read them.

One scale serves a whole activation, so its small channels get few codes. Between convolutions this is
cross-layer equalization (Nagel et al., 2019), and after a norm it is smoothing (Xiao et al., 2023).
No channel outgrows the longer side of the calibrated range, so the limit of a RELU6 still holds.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from ai_quant.equalization.calibrated_graph import CalibratedGraph
from ai_quant.equalization.channels import Layer, clips, routes
from ai_quant.equalization.importance import TINY, channel_importance
from ai_quant.equalization.rescale import Factors, rescaled, scaled_span
from ai_quant.equalization.scale_groups import PINNED, ChannelScaleGroups, Region
from ai_quant.ops.table import OPS
from ai_quant.recipes.config import QuantGranularity

MAX_FACTOR = 32.0
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)  # exponents of the largest factors that fit
_SHORT_SIDE = 0.3  # of a range's longer side; the other may grow to it, as after a PRELU
_MIN_GAIN = 0.9  # the share of the estimated noise that may remain
_INT8_STEPS = 255


def equalize_channels(subject: CalibratedGraph) -> CalibratedGraph:
    variables = ChannelScaleGroups(subject)
    rooms, importance = [_room(subject, variables, share) for share in (0, _SHORT_SIDE)], channel_importance(subject)
    factors: dict[int, np.ndarray] = {}
    for region in variables.regions():
        candidates = [
            {i: choice[variables.of[i]] for i in region.tensors}
            for room in rooms
            for choice in _candidates(subject, variables, region, room)
        ]
        noises = _noises(subject, region, importance, [{}, *candidates])
        if noises[best := int(noises.argmin())] < _MIN_GAIN * noises[0]:
            factors |= {i: own for i, own in candidates[best - 1].items() if own.max() > 1}
    return rescaled(subject, variables.ends, factors) if factors else subject


def _room(subject: CalibratedGraph, variables: ChannelScaleGroups, short_side: float) -> np.ndarray:
    """The largest factor of each variable at which all its channels stay within their tensors' ranges."""
    room = np.full(variables.count, MAX_FACTOR)
    for tensor, own in variables.of.items():
        if own.any() and (sketch := subject.sketch(tensor)):
            low, high = subject.span(tensor)
            least = 0 if clips(subject.graph.producers[tensor]) else short_side * max(-low, high)
            for bound, reach in ((-low, -sketch.low), (high, sketch.high)):
                needed = np.minimum(reach, bound, dtype=np.float64)
                np.minimum.at(room, own[needed > 0], max(bound, least) / needed[needed > 0])
    room[PINNED] = 1
    return np.maximum(room, 1)


def _candidates(
    subject: CalibratedGraph, variables: ChannelScaleGroups, region: Region, room: np.ndarray
) -> Iterator[np.ndarray]:
    """Factors for all variables, of which the region's count."""
    own = np.unique(np.concatenate([variables.of[i] for i in region.tensors]))
    choices = [room[own] ** strength for strength in _STRENGTHS]
    layers = [layer for layer in region.ends.values() if layer]
    if not all(_is_per_channel(subject, layer) for layer in layers):
        # Weights with one scale fare best if a channel's writers and readers are equally large.
        written, read = np.full((2, variables.count), TINY)
        for layer in layers:
            peaks = np.abs(layer.grouped(layer.weights.values())).max(2)
            for tensor, axis, side in ((layer.result, 2, written), (layer.source, 1, read)):
                if tensor in region.tensors:
                    np.maximum.at(side, variables.of[tensor], peaks.max(axis).reshape(-1) / (peaks.max() + TINY))
        choices.append(np.clip(np.sqrt(read[own]) / written[own], 1, room[own]))
    for choice in choices:
        factors = np.ones(variables.count, np.float32)
        factors[own] = choice
        yield factors


def _is_per_channel(subject: CalibratedGraph, layer: Layer) -> bool:
    rule = subject.choices[layer.op.origin].rule
    return rule is not None and rule.op_config.weights.granularity is not QuantGranularity.TENSORWISE


def _noises(
    subject: CalibratedGraph, region: Region, importance: Mapping[int, np.ndarray], candidates: list[Factors]
) -> np.ndarray:
    """For each candidate, the estimated output noise from rounding the region's activations and weights."""
    graph, noises = subject.graph, np.zeros(len(candidates))

    def of(tensor: int) -> np.ndarray:
        ones = np.ones(graph.tensors[tensor].shape[-1])
        return np.stack([candidate.get(tensor, ones) for candidate in candidates])

    for tensor in region.tensors:
        producer, factors = graph.producers[tensor], of(tensor)
        if subject.is_int8(producer) and tensor in importance and not OPS[producer.kind].keeps_values:
            widths = np.array([np.ptp(scaled_span(subject, tensor, factor)) for factor in factors])
            noises += (widths / _INT8_STEPS) ** 2 * (factors**-2.0 @ importance[tensor])
    for op, layer in region.ends.items():
        source = layer.source if layer else routes(graph, op)[0][0]
        sketch, after = subject.sketch(source), importance.get(op.outputs[0])
        if sketch is None or after is None or not (layer or subject.is_int8(op)):
            continue
        rule = subject.choices[op.origin].rule
        assert rule
        if layer:
            weights = np.abs(layer.grouped(layer.weights.values()))
            levels, is_per_channel = 2 ** (rule.op_config.weights.num_bits - 1) - 1, _is_per_channel(subject, layer)
        else:
            row = next(data for i in op.inputs if (data := graph.constant(i)))
            weights, levels, is_per_channel = np.abs(row.values()).reshape(-1, 1, 1, 1), _INT8_STEPS / 2, False
        peaks, groups = weights.max(2), len(weights)
        for number, (before, behind) in enumerate(zip(of(source), of(op.outputs[0]), strict=True)):
            rows = (peaks / before.reshape(groups, 1, -1)).max(2)
            steps = rows if is_per_channel else (rows.reshape(-1) * behind).max() / behind.reshape(groups, -1)
            power = weights.shape[2] * (sketch.power * before**2).reshape(groups, -1).sum(1, keepdims=True)
            noises[number] += after @ ((steps / levels) ** 2 * power).reshape(-1)
    return noises
