"""The last step of lowering for TFLite Micro: take less flash, and a smaller arena."""

from dataclasses import replace

import numpy as np

from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import EQUALIZED, REWRITTEN, Graph, Op, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.ops.table import RESHAPES
from ai_quant.litert.targets.micro.arena import OFFLINE_PLAN, Arena, plan_metadata
from ai_quant.litert.targets.micro.planner import in_order_of_least_peak, offline_plan
from ai_quant.pipeline.lowering.tidy import MIN_RUNTIME_VERSION
from ai_quant.pipeline.passes.dead_ops import drop_dead_ops


def for_micro(graph: Graph, library: str, keeps_runtime_version: bool) -> Graph:
    """Return a graph that computes the same, and that LiteRT still runs."""
    graph = _stripped(_with_fewest_reshapes(graph), keeps_runtime_version)
    choices = []
    for ordered in (graph, in_order_of_least_peak(graph)):
        arena = Arena(ordered, library)
        plan = offline_plan(ordered, arena)
        choices.append((arena.head_bytes(plan), ordered, plan))
    _, graph, plan = min(choices, key=lambda choice: choice[0])
    if not plan:
        return graph
    return replace(graph, metadata=(*graph.metadata, (OFFLINE_PLAN, InMemory(plan_metadata(graph, plan)))))


def _with_fewest_reshapes(graph: Graph) -> Graph:
    """Write each run of reshapes as one RESHAPE to a constant shape, or as none where its readers need none."""
    edit = Edit(graph)
    origins: dict[int, int] = {}  # for the result of each reshape, the first tensor that holds its values
    for op in graph.ops(*RESHAPES):
        before, result = graph.tensors[op.inputs[0]], graph.tensors[op.outputs[0]]
        is_plain = (before.size, before.qparams) == (result.size, result.qparams) and not before.is_constant
        if not is_plain or before.is_variable or result.open_axes > 1 or not result.shape:
            continue
        source = origins[result.id] = origins.get(before.id, before.id)
        readers = graph.consumers(result.id)
        is_same = graph.tensors[source].stated_shape == result.stated_shape
        if not any(reader.is_boundary for reader in readers) and (
            is_same or all(_flattens(reader, result) for reader in readers)
        ):
            edit.remove_op(op)
            edit.redirect(result.id, source)
        elif op.kind == "RESHAPE" and (len(op.inputs) == 1 or graph.constant(op.inputs[1])):
            edit.replace_op(op, [op.with_inputs({0: source})])
        else:
            shape = np.array(result.stated_shape, np.int32)
            edit.replace_op(op, [edit.emit(op, "RESHAPE", [source, shape], op.outputs)])
    return replace(drop_dead_ops(edit.finish_if_changed()), notes=graph.notes)


def _flattens(op: Op, tensor: Tensor) -> bool:
    """Tell whether the op reads the tensor as rows, whatever its shape."""
    return op.kind == "FULLY_CONNECTED" and not op.option("keepNumDims") and tensor.id not in op.inputs[1:]


def _stripped(graph: Graph, keeps_runtime_version: bool) -> Graph:
    """Leave out what TFLite Micro never reads. The signatures and the names of ports stay, as tools call by them."""
    ports = {i for signature in graph.entry_points for i in (*signature.inputs.values(), *signature.outputs.values())}
    # LiteRT's dense layers read the scales of their biases, and a single scale is checked by both runtimes.
    biases = {op.input(2) for op in graph.ops("CONV_2D", "DEPTHWISE_CONV_2D")}
    biases -= {i for op in graph.ops("FULLY_CONNECTED") for i in op.inputs}
    tensors = dict(graph.tensors)
    for tensor in (tensor for tensor in graph.tensors.values() if tensor.id not in ports):
        # `compare` goes by these marks, to tell a layer with other values from a bad one.
        mark = next((mark for mark in (REWRITTEN, EQUALIZED) if mark in tensor.name), "")
        qparams = tensor.qparams
        if tensor.id in biases and qparams and qparams.per_channel:
            # With no scale at all, an int64 bias would pass for a plain integer, which the kernels lack.
            qparams = None if tensor.dtype == "int32" else QParams.single(qparams.scale[0])
        tensors[tensor.id] = replace(
            tensor,
            name="" if tensor.is_constant else mark,
            qparams=qparams,
            shape_signature=None,
            has_rank=tensor.has_rank and not tensor.shape,
            recorded_range=(None, None),
        )
    return replace(
        graph,
        tensors=tensors,
        subgraphs=tuple(replace(subgraph, name=None) for subgraph in graph.subgraphs),
        metadata=tuple(entry for entry in graph.metadata if keeps_runtime_version and entry[0] == MIN_RUNTIME_VERSION),
        unnamed_metadata=(),
        description=None,
        archive=None,
    )
