"""Write 1x1 convolutions as dense layers, which alone have kernels for int4 weights in XNNPACK."""

from collections.abc import Callable
from dataclasses import replace

from ai_quant.litert.model.constants import Reshaped
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.layer import Layer

_KEEPS_DIMENSIONS = 5  # the version of FULLY_CONNECTED that can
_LEAST_PRODUCTS = 1 << 16  # fewer take no time in any kernel


def pointwise_as_dense(graph: Graph, is_wanted: Callable[[Op], bool]) -> Graph:
    """Replace each wanted 1x1 convolution without a stride, groups or shared weights, whose rows fill whole bytes."""
    edit = Edit(graph)
    for op in filter(is_wanted, graph.ops("CONV_2D")):
        layer = Layer.of(graph, op)
        if not (layer and layer.window and layer.window.size == layer.window.strides == (1, 1) and layer.groups == 1):
            continue
        is_large = graph.tensors[layer.result].size * layer.channels >= _LEAST_PRODUCTS
        if is_large and layer.channels % 2 == 0 and graph.sole_consumer(op.inputs[1]):
            edit.make_constant(op.inputs[1], Reshaped(layer.weights, (layer.outputs, layer.channels)))
            options = schema.FullyConnectedOptionsT(op.fused_activation, keepNumDims=True)
            dense = replace(op, kind="FULLY_CONNECTED", options=options, version=_KEEPS_DIMENSIONS)
            edit.replace_op(op, [dense], "written as a FULLY_CONNECTED, whose int4 weights XNNPACK takes")
    return edit.finish_if_changed()
