"""Remove the channels that no input can make matter: those that are constant, and those that nothing reads.

Interval arithmetic bounds every channel, and no sample has a say. A channel goes if, between its bounds, it moves each
layer that reads it by less than float32 resolves. Its constant share moves into those layers' biases.
"""

import numpy as np

from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.ops.activations import fused_clamp, result_limits
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.table import BIASED_LAYERS, RESHAPES
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.equalization.channel_sets import FIXED, ChannelSets, bias_of
from ai_quant.pipeline.equalization.channels import FRESH, routes
from ai_quant.recipes.config import Mode
from ai_quant.recipes.settings import Settings

LARGEST_INPUT = 2.0**20  # the one assumption: of the model's inputs, and of the results of ops that have no bounds here
_UNFELT = 2.0**-30  # of a layer's largest bias
_LANES = 4  # a layer keeps a multiple of so many channels, which packed weights and fast kernels need
_PLAIN_ALGORITHMS = ("min_max_uniform_quantize", "float_casting", "MSE", "OCTAV")  # others hold statistics by channel
_WITHIN_INPUT = (*RESHAPES, "MAX_POOL_2D", "AVERAGE_POOL_2D", "MEAN", "CONCATENATION", "PAD", "RELU", "RELU6")
_KNOWN_LIMITS = {"LOGISTIC": (0, 1), "TANH": (-1, 1), "SOFTMAX": (0, 1)}


@np.errstate(all="ignore")  # a bound that overflows proves nothing, and so removes nothing
def without_dead_channels(calibrated: CalibratedGraph, settings: Settings) -> CalibratedGraph:
    graph = calibrated.graph
    sets = ChannelSets(calibrated, lambda op: _may_change(calibrated, op), _fixed_by_overrides(graph, settings))
    if not any(own.any() for own in sets.of.values()):
        return calibrated
    bounds = _bounds(graph)
    copies = np.zeros(sets.count, np.intp)
    copies[FIXED] = 1
    middles = {}
    for layer in (layer for layer in sets.layers.values() if not layer.is_depthwise):
        low, high = _as_read(graph, layer, bounds)
        gains = np.abs(layer.grouped(layer.weights.values())[0]).sum(1).max(0)
        is_unfelt = gains * (high - low) <= _UNFELT * np.abs(bias_of(graph, layer)).max()
        copies[sets.columns(layer)[~is_unfelt]] = 1
        middles[layer.op] = (low + high) / 2
    for own in sets.of.values():
        dead = own[copies[own] == 0]
        alive = len(own) - len(dead)
        copies[dead[: -alive % _LANES if alive else _LANES]] = 1
    if all(copies[own].all() for own in sets.of.values()):
        return calibrated
    offsets = {}
    for op, middle in middles.items():
        layer = sets.layers[op]
        is_gone = copies[sets.columns(layer)] == 0
        if op.kind != "TRANSPOSE_CONV":  # whose bounds include zero, so that nothing felt is left
            shares = layer.grouped(layer.weights.values())[0].sum(1)[:, is_gone] @ middle[is_gone]
            offsets[op] = shares[copies[sets.of[layer.result]] > 0]
    return sets.with_copies(copies, offsets, "as the others are dead")


def _may_change(calibrated: CalibratedGraph, op: Op) -> bool:
    """Tell whether an op's rule lets its constants change their shapes. A layer that stays float keeps its weights."""
    match = calibrated.rules[op.origin]
    if op.kind not in BIASED_LAYERS or not calibrated.is_builtin(op):
        return calibrated.is_builtin(op)
    rule = match.rule
    if rule is None or match.mode is Mode.FLOAT:
        return op.kind == "DEPTHWISE_CONV_2D"  # which only passes its channels on
    config = rule.op_config
    return rule.algorithm_key in _PLAIN_ALGORITHMS and not (config.weights.block or config.min_weight_elements)


def _fixed_by_overrides(graph: Graph, settings: Settings) -> list[int]:
    """Return the tensors for whose every channel an override has a scale. Exported ones are for those that remain."""
    fixed = []
    for name, override in settings.overrides.items():
        spec, tensor = override.quant_spec, graph.by_name.get(name)
        count = max(len(spec.scale), len(spec.low))
        if tensor is None or count < 2:
            continue
        for op in graph.consumers(tensor.id):
            is_of_inputs = (spec.axis or 0) != 0 or not tensor.is_constant
            sides = (i for i in (op.operands if is_of_inputs else op.outputs) if i != ABSENT)
            fixed += [i for i in sides if graph.tensors[i].shape[-1:] == (count,)]
    return fixed


def _bounds(graph: Graph) -> dict[int, np.ndarray]:
    """Return the lowest and the highest value of each channel, for the tensors of which anything is known."""
    bounds: dict[int, np.ndarray] = {}
    for op in graph.ops():
        if len(op.outputs) != 1 or not graph.tensors[op.outputs[0]].shape:
            continue
        width = graph.tensors[op.outputs[0]].shape[-1]
        found = _unknown(width)
        layer = Layer.of(graph, op)
        routed = routes(graph, op)
        is_computed = bool(routed) and not any(graph.tensors[i].is_constant for i, _ in routed)
        if layer and layer.outputs == width:
            low, high = _as_read(graph, layer, bounds).reshape(2, layer.groups, -1, 1)
            weights = layer.grouped(layer.weights.values())
            middle = weights.sum(2, dtype=np.float64) @ ((low + high) / 2)
            reach = np.abs(weights).sum(2, dtype=np.float64) @ ((high - low) / 2)
            found = np.stack([middle - reach, middle + reach]).reshape(2, -1) + bias_of(graph, layer)
        elif is_computed and op.kind in (*_WITHIN_INPUT, "ADD"):
            # A channel that an operand does not give counts as zero, which is right for a pad and for a join.
            parts = (np.where(channels == FRESH, 0, _of(graph, i, bounds)[:, channels]) for i, channels in routed)
            stacked = np.stack(list(parts))
            is_sum = op.kind == "ADD" or any((channels == FRESH).any() for _, channels in routed)
            found = stacked.sum(0) if is_sum else np.stack([stacked[:, 0].min(0), stacked[:, 1].max(0)])
            found = _with_zero(found) if op.kind == "PAD" else found
        if op.kind in _KNOWN_LIMITS or not op.fused_activation or fused_clamp(op):
            bounds[op.outputs[0]] = found.clip(*_KNOWN_LIMITS.get(op.kind, result_limits(op)))
    return bounds


def _unknown(width: int) -> np.ndarray:
    return np.repeat([[-LARGEST_INPUT], [LARGEST_INPUT]], width, 1)


def _of(graph: Graph, tensor: int, bounds: dict[int, np.ndarray]) -> np.ndarray:
    return bounds[tensor] if tensor in bounds else _unknown(graph.tensors[tensor].shape[-1])


def _with_zero(bounds: np.ndarray) -> np.ndarray:
    return np.stack([np.minimum(bounds[0], 0), np.maximum(bounds[1], 0)])


def _as_read(graph: Graph, layer: Layer, bounds: dict[int, np.ndarray]) -> np.ndarray:
    """Return the bounds of a layer's input channels, with the zeros of any padding."""
    known = _of(graph, layer.source, bounds)
    if layer.channels % max(known.shape[1], 1) or not known.size:
        return _unknown(layer.channels)
    found = np.tile(known, layer.channels // known.shape[1])
    window = layer.window
    is_padded = layer.op.kind == "TRANSPOSE_CONV" or (window and window.is_same and window.size != (1, 1))
    return _with_zero(found) if is_padded else found
