"""Put ops whose int8 form loses little in the place of equivalent ones that lose much."""

from dataclasses import replace
from functools import partial

import numpy as np

from ai_quant.litert.model.edit import Emitter
from ai_quant.litert.model.graph import Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.rewrites import pool_window
from ai_quant.litert.targets.kernel import Kernel
from ai_quant.litert.targets.target import Target
from ai_quant.pipeline.calibration.channel_statistics import ChannelStatistics
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.pipeline.equalization.channels import pointwise
from ai_quant.pipeline.equalization.rescale import scaled_weights
from ai_quant.pipeline.restructure import row_norms
from ai_quant.pipeline.restructure.attention import centre_keys, centre_values
from ai_quant.pipeline.restructure.norms import fuse_norms
from ai_quant.pipeline.restructure.outliers import split_outliers
from ai_quant.pipeline.restructure.rotation import rotate_streams


def restructure_blocks(calibrated: CalibratedGraph, target: Target) -> CalibratedGraph:
    """Rewrite attention, residual streams and norms, where the target has the new ops. New tensors lack statistics."""
    calibrated = centre_keys(calibrated)
    if _has_int8(target, "MEAN", "SUB", "ADD"):
        calibrated = centre_values(calibrated)
    # XNNPACK has RSQRT only in float, which costs next to nothing on one value for each row.
    if target.all_delegated or _has_int8(target, "FULLY_CONNECTED", *row_norms.ROTATED_KINDS):
        calibrated = rotate_streams(calibrated)
    return row_norms.write_int16_norms(calibrated)


def restructure(calibrated: CalibratedGraph, target: Target) -> CalibratedGraph:
    """Apply each replacement whose new ops the target has in int8, and whose statistics follow from the known ones."""
    has = partial(_has_int8, target)
    if has("MEAN"):
        calibrated = _free_pools(calibrated)
    if has("GATHER"):
        calibrated = _integer_lookups(calibrated)
    if has("DEPTHWISE_CONV_2D", "MUL"):
        calibrated = _open_swishes(calibrated)
    if has("L2_NORMALIZATION", "DEPTHWISE_CONV_2D", "RESHAPE"):
        calibrated = fuse_norms(calibrated)
    return split_outliers(calibrated) if has("FULLY_CONNECTED", "GATHER", "SLICE") else calibrated


def _has_int8(target: Target, *kinds: str) -> bool:
    return all(target.accepts(Kernel(kind, types=("int8",))) for kind in kinds)


def _free_pools(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Write global pools as MEAN. A pool must keep the scale of its input, though averages are much smaller."""
    edit = CalibratedEdit(calibrated)
    for op in calibrated.graph.ops("AVERAGE_POOL_2D"):
        source = calibrated.graph.tensors[op.inputs[0]]
        result = calibrated.graph.tensors[op.outputs[0]]
        is_global = (source.shape_signature or source.shape)[1:3] == pool_window(op) and result.shape[1:3] == (1, 1)
        if is_global and calibrated.is_replaceable(op, op.kind):
            emitter = Emitter(edit, op)
            axes = np.array([1, 2], np.int32)
            emitter.emit("MEAN", [source.id, axes], result.id, options=schema.ReducerOptionsT(keepDims=True))
            edit.substitute(emitter, "written as a MEAN, whose result can have finer steps than its input")
    return edit.finish_calibrated()


def _integer_lookups(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Write each EMBEDDING_LOOKUP as a GATHER. The first can give only floats, and the second gives integers."""
    graph = calibrated.graph
    edit = CalibratedEdit(calibrated)
    uses = graph.buffer_uses()
    for op in graph.ops("EMBEDDING_LOOKUP"):
        ids, table = op.inputs
        data = graph.constant(table)
        # A table that an output layer shares would be stored twice.
        is_own = data is not None and graph.tensors[table].is_float and uses[data.key] == 1
        if is_own and calibrated.is_replaceable(op, op.kind) and calibrated.may_become_layer(op):
            emitter = Emitter(edit, op)
            emitter.emit("GATHER", [table, ids], op.outputs[0], options=schema.GatherOptionsT())
            edit.substitute(emitter, "written as a GATHER, whose result is an integer")
    return edit.finish_calibrated()


def _open_swishes(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Write each HARD_SWISH that follows a layer as ops that equalization can pass, and that exist in int16."""
    graph = calibrated.graph
    edit = CalibratedEdit(calibrated)
    uses = graph.buffer_uses()
    for op in graph.ops("HARD_SWISH"):
        source = graph.tensors[op.inputs[0]]
        producer = graph.producers.get(source.id)
        stats = calibrated.statistics_of(source.id)
        is_open = producer and calibrated.is_open(producer) and not producer.option("fusedActivationFunction")
        layer = Layer.of(graph, producer) if producer and is_open else None
        if not (layer and stats and uses[layer.weights.key] == 1 and len(source.shape) == 4):
            continue
        # No int16 rule takes a HARD_SWISH, so after an int16 layer the new ops fall under the rule of that layer.
        match = calibrated.rules[op.origin]
        is_wanted = calibrated.is_int8(op) or (match.rule is None and bool(match.declined))
        host = layer.op if calibrated.is_int16(layer.op) and is_wanted else op
        is_free = len(graph.consumers(source.id)) == 1 and not calibrated.is_given(op.outputs[0])
        if is_free and calibrated.is_open(host) and calibrated.may_become_layer(host):
            _write_swish(edit, op, host, layer, calibrated.span(source.id), stats)
    return edit.finish_calibrated()


def _write_swish(edit: CalibratedEdit, op: Op, host: Op, layer: Layer, span: Range, stats: ChannelStatistics) -> None:
    """Write x / 6 * RELU6(x + 3), where the layer that makes x takes the 1 / 6. The rule is that of `host`."""
    low, high = span
    ones = np.ones(layer.outputs, np.float32)
    inputs = list(layer.op.inputs)
    inputs[1] = edit.add_constant("part", scaled_weights(layer, None, ones / 6))
    bias = edit.graph.constant(layer.bias)
    if bias:
        inputs[layer.bias_at] = edit.add_constant("part", bias.values() / 6)
    # Under -3 the gate is shut, so the range can end there.
    sixth = edit.add_activation(layer.result, (max(low, -3) / 6, high / 6), stats.clipped(-3, np.inf).mapped(1 / 6))
    gate = edit.add_activation(layer.result, (0, min(high + 3, 6)), stats.clipped(-3, 3).mapped(offset=3))
    emitter = Emitter(edit, host)
    options = pointwise(schema.ActivationFunctionType.RELU6)
    emitter.emit("DEPTHWISE_CONV_2D", [sixth, 6 * ones.reshape(1, 1, 1, -1), 3 * ones], gate, options=options)
    emitter.emit("MUL", [sixth, gate], op.outputs[0], options=schema.MulOptionsT())
    edit.replace_op(layer.op, [replace(layer.op, inputs=tuple(inputs), outputs=(sixth,))])
    why = "written as a DEPTHWISE_CONV_2D and a MUL, whose channels can be equalized"
    if host is op:
        edit.substitute(emitter, why)
    else:
        edit.replace_op(op, emitter.ops, why)
