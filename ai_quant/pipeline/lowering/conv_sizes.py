"""Cut off the rows and columns that a strided window never reaches, for compilers that want an exact fit.

Per axis, remainder = (input + pad_before + pad_after - dilation * (kernel - 1) - 1) mod stride. It comes off
pad_after first, and the rest is sliced off the input. No value that the op reads changes.
"""

from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.roles import Slot
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.ops.window import Window
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.recipes.config import Mode

_WINDOWED = ("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D")


def adjust_convolutions(plan: Plan) -> Plan:
    """Return the plan with each strided op's input cut to the size that its window reaches."""
    graph = plan.graph
    edit = Edit(graph)
    plans = dict(plan.ops)
    for op in graph.ops(*_WINDOWED):
        excess = _remainders(graph, op)
        if not excess.any():
            continue
        if plans[op.id].mode is Mode.DYNAMIC:
            reason = "its input keeps its size, as a dynamic op takes its scale from all of it"
            plans[op.id] = plans[op.id].because(reason, warn=True)
            continue
        source = graph.tensors[op.inputs[0]]
        if pad := _own_padding(graph, op, excess):
            added = _shorter_padding(edit, plans[pad.id], excess)
            if graph.sole_consumer(source.id):
                edit.remove_op(pad, "replaced by a PAD without the values that the next op never reads")
        else:
            added = [_slice(edit, plans[op.id], source, excess)]
        changed = replace(op, inputs=(added[-1].op.outputs[0], *op.inputs[1:]))
        reason = f"its input is {excess[1]} rows and {excess[2]} columns smaller, which its window never reached"
        plans[op.id] = replace(plans[op.id].because(reason), op=changed)
        plans.update({new.op.id: new for new in added})
        edit.replace_op(op, [*(new.op for new in added), changed])
    adjusted = edit.finish_if_changed()
    return replace(plan, graph=adjusted, ops={op.id: plans[op.id] for op in adjusted.ops(virtual=True)})


def _remainders(graph: Graph, op: Op) -> np.ndarray:
    """Count the unread values along each axis of the input. An axis of unknown size has none."""
    source = graph.tensors[op.inputs[0]]
    window = Window.of(graph, op)
    if window is None or len(source.shape) != 4:
        return np.zeros(4, np.int64)
    unread = np.array([0, *(max(-total, 0) for total in window.overhang(source.shape)), 0], np.int64)
    return np.where(np.array(source.stated_shape) > 0, unread, 0)


def _own_padding(graph: Graph, op: Op, excess: np.ndarray) -> Op | None:
    """Return the PAD before the op, if it can take the cut and leave some of its input."""
    pad = graph.producers.get(op.inputs[0])
    if pad is None or pad.kind not in ("PAD", "PADV2"):
        return None
    sizes = graph.constant(pad.inputs[1])
    if sizes is None or sizes.shape != (4, 2):
        return None
    return pad if np.all(excess - sizes.values()[:, 1] < graph.tensors[pad.inputs[0]].shape) else None


def _shorter_padding(edit: Edit, pad: OpPlan, excess: np.ndarray) -> list[OpPlan]:
    """Return the plans of a PAD with `excess` less at the end, after a SLICE if its padding is too short."""
    source = edit.tensors[pad.op.inputs[0]]
    data = edit.tensors[pad.op.inputs[1]].dense
    assert data
    sizes = data.values().copy()
    from_padding = np.minimum(excess, sizes[:, 1])
    sizes[:, 1] -= from_padding
    slices = [_slice(edit, pad, source, excess - from_padding)] if np.any(excess - from_padding) else []
    inputs = (slices[0].op.outputs[0] if slices else source.id, edit.add_constant("padding", sizes), *pad.op.inputs[2:])
    result = _smaller(edit, edit.tensors[pad.op.outputs[0]], excess)
    op = edit.emit(pad.op, pad.op.kind, inputs, [result], options=pad.op.options)
    encodings = {slot._replace(op=op.id): encoding for slot, encoding in pad.encodings.items()}
    return [*slices, replace(pad, op=op, encodings=encodings, dequantized=frozenset())]


def _slice(edit: Edit, reader: OpPlan, source: Tensor, excess: np.ndarray) -> OpPlan:
    """Return the plan of a SLICE with the qparams at which `reader` reads its first input."""
    result = _smaller(edit, source, excess)
    sizes = np.array(edit.tensors[result].stated_shape, np.int32)
    inputs = [source.id, edit.add_constant("begin", np.zeros(4, np.int32)), edit.add_constant("size", sizes)]
    op = edit.emit(reader.op, "SLICE", inputs, [result], options=schema.SliceOptionsT())
    encoding: Encoding | None = reader.encodings.get(Slot(reader.op.id, False, 0))
    if encoding is None or reader.mode is not Mode.STATIC:
        return OpPlan(op, OPS["SLICE"], reader.rule)
    encodings = {Slot(op.id, False, 0): encoding, Slot(op.id, True, 0): replace(encoding, data=None)}
    return OpPlan(op, OPS["SLICE"], reader.rule, Mode.STATIC, encodings=encodings)


def _smaller(edit: Edit, tensor: Tensor, excess: np.ndarray) -> int:
    shape, signature = (
        sizes and tuple((np.array(sizes) - excess).tolist()) for sizes in (tensor.shape, tensor.shape_signature)
    )
    return edit.copy_tensor(tensor, "cut", shape=shape, shape_signature=signature, data=None)
