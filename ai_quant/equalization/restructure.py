"""Put ops whose int8 form loses little in the place of equivalent ones that lose much."""

from dataclasses import replace

import numpy as np

from ai_quant.equalization.calibrated_graph import CalibratedGraph, Rebuild
from ai_quant.equalization.channels import Layer, pointwise
from ai_quant.equalization.norms import fuse_norms
from ai_quant.equalization.outliers import split_outliers
from ai_quant.equalization.rescale import scaled_weights
from ai_quant.model.schema import schema
from ai_quant.targets.kernel import Kernel
from ai_quant.targets.target import Target


def restructure(subject: CalibratedGraph, target: Target) -> CalibratedGraph:
    def has(*kinds: str) -> bool:
        return all(target.accepts(Kernel(kind, types=("int8",))) for kind in kinds)

    if has("MEAN"):
        subject = _free_pools(subject)
    if has("DEPTHWISE_CONV_2D", "MUL"):
        subject = _open_swishes(subject)
    if has("L2_NORMALIZATION", "DEPTHWISE_CONV_2D", "RESHAPE"):
        subject = fuse_norms(subject)
    return split_outliers(subject) if has("FULLY_CONNECTED", "GATHER", "SLICE") else subject


def _free_pools(subject: CalibratedGraph) -> CalibratedGraph:
    """A pool must keep the steps of its input, though averages are much smaller. A MEAN need not."""
    rebuild = Rebuild(subject)
    for op in subject.graph.ops("AVERAGE_POOL_2D"):
        source, result = (subject.graph.tensors[side[0]] for side in (op.inputs, op.outputs))
        window = op.option("filterHeight"), op.option("filterWidth")
        is_global = (source.shape_signature or source.shape)[1:3] == window and result.shape[1:3] == (1, 1)
        if is_global and subject.is_open(op, op.kind):
            axes, keep = np.array([1, 2], np.int32), schema.ReducerOptionsT(keepDims=True)
            mean = rebuild.op(op, "MEAN", [source.id, axes], result.id, options=keep)
            rebuild.replace(op, [mean], "written as a MEAN, whose result can have finer steps than its input")
    return rebuild.finish()


def _open_swishes(subject: CalibratedGraph) -> CalibratedGraph:
    """HARD_SWISH as x / 6 * RELU6(x + 3), which equalization can pass. The layer before takes the 1 / 6."""
    graph, rebuild, uses = subject.graph, Rebuild(subject), subject.graph.buffer_uses()
    for op in graph.ops("HARD_SWISH"):
        source = graph.tensors[op.inputs[0]]
        maker, sketch = graph.producers.get(source.id), subject.sketch(source.id)
        layer = Layer.of(graph, maker) if maker and subject.is_open(maker, maker.kind) else None
        if not (layer and sketch and uses[layer.weights.key] == 1 and len(source.shape) == 4):
            continue
        if subject.only_reader(source.id, op.kind) and subject.may_become_layer(op):
            (low, high), ones = subject.span(source.id), np.ones(layer.outputs, np.float32)
            inputs = list(layer.op.inputs)
            inputs[1] = rebuild.edit.add_constant("part", scaled_weights(layer, None, ones / 6))
            if bias := graph.constant(layer.bias):
                inputs[layer.bias_at] = rebuild.edit.add_constant("part", bias.values() / 6)
            # Under -3 the gate is shut, so the range can end there.
            sixth = rebuild.tensor(source.id, (max(low, -3) / 6, high / 6), sketch.clipped(-3, np.inf).mapped(1 / 6))
            gate = rebuild.tensor(source.id, (0, min(high + 3, 6)), sketch.clipped(-3, 3).mapped(offset=3))
            window = pointwise(schema.ActivationFunctionType.RELU6)
            ops = [
                rebuild.op(
                    op, "DEPTHWISE_CONV_2D", [sixth, 6 * ones.reshape(1, 1, 1, -1), 3 * ones], gate, options=window
                ),
                rebuild.op(op, "MUL", [sixth, gate], op.outputs[0], options=schema.MulOptionsT()),
            ]
            rebuild.edit.replace_op(layer.op, [replace(layer.op, inputs=tuple(inputs), outputs=(sixth,))])
            rebuild.replace(op, ops, "written as a DEPTHWISE_CONV_2D and a MUL, whose channels can be equalized")
    return rebuild.finish()
