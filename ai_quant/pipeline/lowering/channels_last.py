"""Give a model channels-last inputs, as cameras and most accelerators have them, in the place of PyTorch's layout."""

from dataclasses import replace

import numpy as np

from ai_quant.errors import PlanError
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.table import CONVERSIONS, OPS

_TO_LAST = (0, 2, 3, 1)
_TO_FIRST = (0, 3, 1, 2)
_MOST_CHANNELS = 4  # of an input that no TRANSPOSE shows to be channels-first


def with_channels_last(graph: Graph) -> Graph:
    """Return the lowered graph with each [N, C, H, W] input as [N, H, W, C]."""
    edit = Edit(graph)
    for signature in graph.entry_points:
        subgraph = graph.subgraphs[signature.subgraph]
        added = [op for tensor in dict.fromkeys(signature.inputs.values()) for op in _turn(edit, graph.tensors[tensor])]
        edit.set_subgraph(replace(subgraph, ops=(*added, *subgraph.ops)))
    if edit.tensors == graph.tensors:
        raise PlanError(f"{graph.source}: it has no input of the shape [N, C, H, W]; leave --channels-last out")
    return edit.finish()


def _turn(edit: Edit, tensor: Tensor) -> list[Op]:
    """Change one input if it is channels-first, and return the ops that must then run first."""
    graph = edit.graph
    # Where the two shapes are equal, no caller could tell which layout a file wants.
    if len(tensor.shape) != 4 or tensor.shape == _turned(tensor.shape):
        return []
    chain = [tensor]
    while conversion := graph.sole_consumer(chain[-1].id, *CONVERSIONS):
        chain.append(graph.tensors[conversion.outputs[0]])
    readers = graph.consumers(chain[-1].id)
    if readers and all(_is_needless(graph, op) for op in readers):
        for converted in chain:
            _transpose_shape(edit, converted)
        for op in readers:
            edit.remove_op(op)
            edit.redirect(op.outputs[0], chain[-1].id)
        return []
    if not tensor.shape[1] <= _MOST_CHANNELS < tensor.shape[3]:
        return []
    first = edit.copy_tensor(tensor, "channels_first")
    for op in graph.consumers(tensor.id):
        if op.is_boundary:
            raise PlanError(f'{graph.source}: the input "{tensor.label}" is an output too; leave --channels-last out')
        edit.replace_op(op, [replace(op, inputs=tuple(first if i == tensor.id else i for i in op.inputs))])
    _transpose_shape(edit, tensor)
    operands: list[int | np.ndarray] = [tensor.id, np.array(_TO_FIRST, np.int32)]
    version = OPS["TRANSPOSE"].versions.get(tensor.dtype, 1)
    origin = graph.producers[tensor.id]
    return [edit.emit(origin, "TRANSPOSE", operands, [first], options=schema.TransposeOptionsT(), version=version)]


def _is_needless(graph: Graph, op: Op) -> bool:
    """Tell whether the op only moves the channels last, for ops and not for the caller."""
    order = graph.constant(op.input(1)) if op.kind == "TRANSPOSE" else None
    return (
        order is not None
        and tuple(order.values()) == _TO_LAST
        and not any(r.is_boundary for r in graph.consumers(op.outputs[0]))
    )


def _transpose_shape(edit: Edit, tensor: Tensor) -> None:
    signature = tensor.shape_signature and _turned(tensor.shape_signature)
    edit.change_tensor(tensor.id, shape=_turned(tensor.shape), shape_signature=signature)


def _turned(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in _TO_LAST)
