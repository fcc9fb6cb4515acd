"""Rewrites for accuracy: put ops whose int8 form loses little in the place of equivalent ones that lose much."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ai_quant.litert.model.graph import Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.rewriter import Declined, Rewrite, Rewriter
from ai_quant.litert.ops.rewrites import pool_as_mean
from ai_quant.litert.targets.target import Target
from ai_quant.pipeline.calibration.channel_statistics import ChannelStatistics
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.pipeline.equalization.rescale import scaled_weights
from ai_quant.pipeline.restructure import row_norms
from ai_quant.pipeline.restructure.attention import centre_keys, centre_values
from ai_quant.pipeline.restructure.norm_matching import ROOTS
from ai_quant.pipeline.restructure.norms import fuse_norm
from ai_quant.pipeline.restructure.outliers import split_outliers
from ai_quant.pipeline.restructure.rotation import rotate_streams

_NOT_INT8 = Declined("its rule does not give it, or a layer in its place, plain int8")


def restructure_blocks(calibrated: CalibratedGraph, target: Target) -> CalibratedGraph:
    """Rewrite attention, residual streams and norms, where the target has the new ops. New tensors lack statistics."""
    calibrated = _rewritten(calibrated, target, _BEFORE_ROTATION)
    # XNNPACK has RSQRT only in float, which costs next to nothing on one value for each row.
    if target.all_delegated or _has_int8(target, "FULLY_CONNECTED", *row_norms.ROTATED_KINDS):
        calibrated = rotate_streams(calibrated)
    return _rewritten(calibrated, target, _AFTER_ROTATION)


def restructure(calibrated: CalibratedGraph, target: Target) -> CalibratedGraph:
    """Apply each replacement whose new ops the target has in int8, and whose statistics follow from the known ones."""
    calibrated = _rewritten(calibrated, target, _WITH_STATISTICS)
    return split_outliers(calibrated) if _has_int8(target, "FULLY_CONNECTED", "GATHER", "SLICE") else calibrated


def _rewritten(
    calibrated: CalibratedGraph, target: Target, rewrites: Iterable[Rewrite[CalibratedEdit]]
) -> CalibratedGraph:
    for rewrite in rewrites:
        if _has_int8(target, *rewrite.needs):
            edit = CalibratedEdit(calibrated)
            for op in calibrated.graph.ops(*rewrite.kinds):
                if new := rewrite.write(edit, op):
                    edit.commit(new, rewrite.name, rewrite.result)
            calibrated = edit.finish_calibrated()
    return calibrated


def _has_int8(target: Target, *kinds: str) -> bool:
    return all(target.accepts(Kernel(kind, types=("int8",))) for kind in kinds)


def _free_pool(op: Op, new: Rewriter[CalibratedEdit]) -> Declined | None:
    """Write a global pool as a MEAN. A pool must keep the scale of its input, though averages are much smaller."""
    return pool_as_mean(op, new) if new.edit.calibrated.is_replaceable(op) else _NOT_INT8


def _integer_lookup(op: Op, new: Rewriter[CalibratedEdit]) -> Declined | None:
    """EMBEDDING_LOOKUP(ids, table)  ->  GATHER(table, ids). The first gives only floats, and the second integers."""
    calibrated = new.edit.calibrated
    ids, table = op.inputs
    data = new.graph.constant(table)
    if not (calibrated.is_replaceable(op) and calibrated.may_become_layer(op)):
        return _NOT_INT8
    if data is None or not new.graph.tensors[table].is_float or calibrated.buffer_uses[data.key] > 1:
        return Declined("it has no float table of its own, and a shared one would be stored twice")
    new.add("GATHER", [table, ids], new.result.id, schema.GatherOptionsT())
    return None


def _open_swish(op: Op, new: Rewriter[CalibratedEdit]) -> Declined | None:
    """HARD_SWISH(x)  ->  x / 6 * RELU6(x + 3), where the layer that makes x takes the 1 / 6.

    Equalization can pass those ops, and they exist in int16.
    """
    calibrated = new.edit.calibrated
    source = new.source
    producer = new.graph.producers.get(source.id)
    layer = Layer.of(new.graph, producer) if producer and not producer.fused_activation else None
    stats = calibrated.statistics_of(source.id)
    if not (layer and stats and calibrated.is_open(layer.op) and len(source.shape) == 4):
        return Declined("it reads no image from an integer layer")
    if calibrated.buffer_uses[layer.weights.key] > 1 or not new.graph.sole_consumer(source.id):
        return Declined("other ops read the weights or the result of the layer before it")
    # No int16 rule takes a HARD_SWISH, so after an int16 layer the new ops fall under the rule of that layer.
    match = calibrated.rules[op.origin]
    is_wanted = calibrated.is_int8(op) or (match.rule is None and bool(match.declined))
    host = layer.op if calibrated.is_int16(layer.op) and is_wanted else op
    if calibrated.is_given(new.result.id) or not (calibrated.is_open(host) and calibrated.may_become_layer(host)):
        return _NOT_INT8
    with new.under_rule_of(host):
        _write_swish(new, layer, stats)
    return None


def _write_swish(new: Rewriter[CalibratedEdit], layer: Layer, stats: ChannelStatistics) -> None:
    edit = new.edit
    low, high = edit.calibrated.range_of(layer.result)
    ones = np.ones(layer.outputs, np.float32)
    constants = {1: edit.add_constant("part", scaled_weights(layer, None, ones / 6))}
    if bias := new.graph.constant(layer.bias):
        constants[layer.bias_at] = edit.add_constant("part", bias.values() / 6)
    # Under -3 the gate is shut, so the range can end there.
    sixth = edit.add_activation(layer.result, (max(low, -3) / 6, high / 6), stats.clipped(-3, np.inf).mapped(1 / 6))
    gate = edit.add_activation(layer.result, (0, min(high + 3, 6)), stats.clipped(-3, 3).mapped(offset=3))
    edit.replace_op(layer.op, [replace(layer.op.with_inputs(constants), outputs=(sixth,))])
    relu6 = schema.ActivationFunctionType.RELU6
    new.depthwise([sixth, 6 * ones.reshape(1, 1, 1, -1), 3 * ones], gate, activation=relu6)
    new.add("MUL", [sixth, gate], new.result.id)


# The new tensors of these two lists are calibrated afterwards, and take their labels from the rewrite's name.
_BEFORE_ROTATION = (
    Rewrite("keys", centre_keys, "its keys are centred, which the softmax after them ignores", ("BATCH_MATMUL",)),
    Rewrite(
        "centred",
        centre_values,
        "its values are centred, so that probabilities which round to zero lose less",
        kinds=("SOFTMAX",),
        needs=("MEAN", "SUB", "ADD"),
    ),
)
_AFTER_ROTATION = (Rewrite("int16", row_norms.stage_int16_norm, row_norms.WHY, ROOTS),)
_WITH_STATISTICS = (
    Rewrite(
        "pool_as_mean",
        _free_pool,
        "written as a MEAN, whose result can have finer steps than its input",
        kinds=("AVERAGE_POOL_2D",),
        needs=("MEAN",),
    ),
    Rewrite(
        "integer_lookup",
        _integer_lookup,
        "written as a GATHER, whose result is an integer",
        kinds=("EMBEDDING_LOOKUP",),
        needs=("GATHER",),
    ),
    Rewrite(
        "open_swish",
        _open_swish,
        "written as a DEPTHWISE_CONV_2D and a MUL, whose channels can be equalized",
        kinds=("HARD_SWISH",),
        needs=("DEPTHWISE_CONV_2D", "MUL"),
    ),
    Rewrite(
        "fuse_norm",
        fuse_norm,
        "its norm is an L2_NORMALIZATION, which sums the squares exactly, where int8 would round most to zero",
        kinds=ROOTS,
        needs=("L2_NORMALIZATION", "DEPTHWISE_CONV_2D", "RESHAPE"),
    ),
)
