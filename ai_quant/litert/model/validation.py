"""Checks that a file holds only what the schema knows, and that a graph is sound."""

from typing import Any

from ai_quant.litert.model.flat.reader import Damage, Unknown
from ai_quant.litert.model.graph import ABSENT, Graph, Subgraph, Tensor
from ai_quant.litert.model.schema import enum_names, op_name, schema
from ai_quant.numerics import dtypes

MAX_RANK = 32
MAX_CALL_DEPTH = 64

_OPTIONS = enum_names(schema.BuiltinOptions)
_OPTIONS_2 = enum_names(schema.BuiltinOptions2)
_DETAILS = enum_names(schema.QuantizationDetails)


def check_unions(model: Any) -> None:
    """Refuse options and details from a newer schema, which unpacking has left out."""
    for subgraph in model.subgraphs or ():
        for tensor in subgraph.tensors or ():
            if tensor.quantization and tensor.quantization.detailsType not in _DETAILS:
                raise Unknown(f"a tensor has quantization details of type {tensor.quantization.detailsType}")
        for op in subgraph.operators or ():
            for kind, names in ((op.builtinOptionsType, _OPTIONS), (op.builtinOptions2Type, _OPTIONS_2)):
                if kind not in names:
                    codes = (model.operatorCodes or ())[op.opcodeIndex :]
                    raise Unknown(f"a {op_name(codes[0]) if codes else 'nameless'} op has options of type {kind}")


def check_graph(graph: Graph) -> None:
    """Raise `Damage` where later steps could not trust a shape, a buffer or a call."""
    for tensor in graph.tensors.values():
        _check_tensor(tensor)
    if len({signature.key for signature in graph.signatures}) < len(graph.signatures):
        raise Damage("two of its signatures have one key")
    depths: dict[int, int] = {}
    for subgraph in graph.subgraphs:
        _call_depth(graph, subgraph, depths, ())
        for op in subgraph.ops:
            if any(i != ABSENT and graph.tensors[i].data and not graph.tensors[i].is_variable for i in op.outputs):
                raise Damage(f"{graph.describe(op)} writes to a constant")
        _check_order(graph, subgraph)


def _check_order(graph: Graph, subgraph: Subgraph) -> None:
    """Raise `Damage` if an op reads a result before it exists. Passes follow results backwards, and need no cycles."""
    pending = {i for op in subgraph.ops for i in op.outputs if i != ABSENT and not graph.tensors[i].is_variable}
    pending.difference_update(subgraph.inputs)
    for op in subgraph.ops:
        if not pending.isdisjoint(op.inputs):
            raise Damage(f"{graph.describe(op)} reads its own result, or that of a later op")
        pending.difference_update(op.outputs)


def _check_tensor(tensor: Tensor) -> None:
    if len(tensor.shape) > MAX_RANK:
        raise Damage(f'tensor "{tensor.label}" has {len(tensor.shape)} axes, over the limit of {MAX_RANK}')
    if tensor.data is not None and min(tensor.shape, default=0) < 0:
        raise Damage(f'the constant "{tensor.label}" has a negative size')
    if tensor.data is not None and tensor.sparsity is None and dtypes.is_numeric(tensor.dtype):
        needed = dtypes.byte_size(tensor.dtype, tensor.size)
        if tensor.data.nbytes < needed:
            raise Damage(f'tensor "{tensor.label}" needs {needed} bytes and has {tensor.data.nbytes}')
    qparams = tensor.qparams
    if qparams and qparams.details is None:
        if len(qparams.zero_point) not in (1, len(qparams.scale)):
            raise Damage(f'tensor "{tensor.label}" has unequal numbers of scales and zero points')
        # Some converters give a bias the axis of its weights.
        axis = 0 if len(tensor.shape) == 1 else qparams.axis
        if qparams.per_channel and (axis < 0 or tensor.shape[axis : axis + 1] != qparams.scale.shape):
            raise Damage(f'the scales of tensor "{tensor.label}" do not fit its shape')


def _call_depth(graph: Graph, subgraph: Subgraph, depths: dict[int, int], callers: tuple[int, ...]) -> int:
    """Return how deep a subgraph's calls nest, and refuse recursion. `depths` remembers the subgraphs seen."""
    if subgraph.index in callers or len(callers) + depths.get(subgraph.index, 0) > MAX_CALL_DEPTH:
        raise Damage(f"its subgraphs call themselves, or nest past the limit of {MAX_CALL_DEPTH}")
    if subgraph.index not in depths:
        called = {index for op in subgraph.ops for index in op.called_subgraphs}
        if not all(0 <= index < len(graph.subgraphs) for index in called):
            raise Damage("an op calls a subgraph that does not exist")
        inner = (_call_depth(graph, graph.subgraphs[i], depths, (*callers, subgraph.index)) for i in called)
        depths[subgraph.index] = 1 + max(inner, default=0)
    return depths[subgraph.index]
