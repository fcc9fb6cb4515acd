"""The passes that simplify a float graph before it is planned, in their order."""

from collections.abc import Collection

from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.numerics import dtypes
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.passes import expand, fuse, layout, masks
from ai_quant.pipeline.passes.dead_ops import drop_dead_ops
from ai_quant.pipeline.passes.fold_constants import fold_constants
from ai_quant.pipeline.passes.hoist_slices import hoist_slices
from ai_quant.pipeline.passes.pointwise import pointwise_as_dense
from ai_quant.pipeline.passes.sink_constants import sink_constants
from ai_quant.pipeline.passes.tied_heads import tie_scaled_heads
from ai_quant.recipes.config import Mode, QuantGranularity
from ai_quant.recipes.rules import ALL_OPS, RuleMatch, RuleMatches
from ai_quant.recipes.settings import Settings


def simplify(graph: Graph, rules: RuleMatches, statistics: Statistics, settings: Settings) -> tuple[Graph, Statistics]:
    """Fold and fuse ops, bound the ranges of padding and of gates, and clear away what converters leave behind."""
    graph = fold_and_fuse(graph, rules, settings.overrides)
    statistics = masks.bound_padding(graph, statistics)
    statistics = masks.bound_gates(graph, statistics, lambda op: rules[op.origin].activation_type == "int8")

    def is_builtin(op: Op) -> bool:
        return not rules[op.origin].plugin_for(op)

    def may_change(op: Op) -> bool:
        return rules[op.origin].mode is Mode.STATIC and is_builtin(op)

    if settings.target.integer_only:
        graph = fuse.multiply_for_squares(graph, may_change)

    def has_int4_kernel(op: Op) -> bool:
        rule = rules[op.origin].rule
        if not (rule and rule.operation == ALL_OPS and rule.mode in (Mode.STATIC, Mode.DYNAMIC) and is_builtin(op)):
            return False
        weights = rule.op_config.weights
        is_per_channel = weights.granularity is QuantGranularity.CHANNELWISE and weights.symmetric
        return weights.storage == "int4" and is_per_channel and rules[op.origin].activation_type != "int16"

    if settings.cost and not settings.overrides:
        graph = pointwise_as_dense(graph, has_int4_kernel)
    graph = layout.simplify_pads(graph, is_builtin, settings.overrides)
    if not any(match.mode is Mode.STATIC for match in rules.values()):  # its new tensors would have no ranges
        graph = hoist_slices(graph, is_builtin, settings.overrides)
    graph = layout.drop_empty_masks(graph, statistics.ranges, is_builtin, settings.overrides)
    return layout.collapse_transposes(graph, may_change, settings.overrides), statistics


def bound_masks(
    graph: Graph, rules: RuleMatches, statistics: Statistics, settings: Settings
) -> tuple[Graph, Statistics]:
    """Bound the huge negative values of masks, and their ranges with them."""
    if settings.masks == "off":
        return graph, statistics

    def input_bits(softmax: Op) -> int | None:
        producer = graph.producers.get(softmax.inputs[0], softmax)
        types = [rules[op.origin].activation_type for op in (producer, softmax)]
        return min((dtypes.bits(dtype) for dtype in types if dtype != "float32"), default=None)

    return masks.bound_masks(graph, statistics, input_bits, settings.mask_floor)


def fold_and_fuse(graph: Graph, rules: RuleMatches, overridden: Collection[str] = ()) -> Graph:
    """Run the passes that need no statistics. None changes what the graph computes, or which rule governs an op.

    `overridden` holds the labels of tensors whose quantization the user has set. They are kept.
    """

    def is_static(op: Op) -> bool:
        return rules[op.origin].mode is Mode.STATIC

    graph = sink_constants(graph)
    graph = expand.dequantize_weights(graph, lambda op, stored: _is_quantized_anew(rules[op.origin], stored))
    graph = drop_dead_ops(graph)
    graph = fold_constants(graph)
    graph = tie_scaled_heads(graph, lambda layer, lookup: _may_share(graph, rules, overridden, layer, lookup))
    graph = fuse.multiply_by_reciprocals(graph, is_static)
    return fuse.fuse_ops(graph, lambda first, second: _may_merge(graph, rules, overridden, first, second))


def _is_quantized_anew(match: RuleMatch, stored: Tensor) -> bool:
    """Tell whether a rule replaces weights that are integers already: to become static, or to have fewer bits."""
    if match.mode is Mode.STATIC:
        return stored.qparams is not None and stored.qparams.details is None
    if match.rule is None or match.mode not in (Mode.DYNAMIC, Mode.WEIGHT_ONLY):
        return False
    return match.rule.op_config.weights.num_bits < dtypes.bits(stored.dtype)


def _may_merge(graph: Graph, rules: RuleMatches, overridden: Collection[str], first: Op, second: Op) -> bool:
    """Tell whether the recipe allows `second` to become part of `first`, the op that feeds it."""
    before = rules[first.origin]
    after = rules[second.origin]
    if before.activation_type != after.activation_type:
        return False
    if after.rule is not None and after.mode is Mode.FLOAT and before.mode is not Mode.FLOAT:
        return False  # a rule excludes the second op by name
    if before.plugin_for(first) or after.plugin_for(second):
        return False
    # Merging does away with the tensor between them, and folding a constant replaces the weights.
    touched = second.inputs + first.inputs[1:] if len(second.inputs) > 1 else second.inputs
    return not any(i in graph.tensors and graph.tensors[i].label in overridden for i in touched)


def _may_share(graph: Graph, rules: RuleMatches, overridden: Collection[str], layer: Op, lookup: Op) -> bool:
    """Tell whether the recipe stores the weights of both alike, and leaves their activations float."""
    if any(graph.tensors[i].label in overridden for op in (layer, lookup) for i in op.operands):
        return False
    matches = {op: rules[op.origin] for op in (layer, lookup)}
    if any(match.mode is Mode.STATIC or match.plugin_for(op) for op, match in matches.items()):
        return False
    first, second = (match.rule and match.rule.op_config.weight_tensor_config for match in matches.values())
    return first == second
