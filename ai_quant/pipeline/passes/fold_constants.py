"""Replace ops that read only constants with their results, which LiteRT itself computes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ai_quant.base.disjoint import DisjointSets
from ai_quant.errors import CrashError, InterpreterError
from ai_quant.litert.model.constants import WORTH_SHARING, Reshaped, computed_constant
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.extract import extract
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.ops.decoder import magic_sizes
from ai_quant.litert.ops.effects import is_pure
from ai_quant.litert.ops.roles import Weight
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.session import Session
from ai_quant.litert.runtime.worker import in_child
from ai_quant.numerics import dtypes

# A result may outgrow its inputs by this many values, so that a BROADCAST_TO or a FILL stays an op.
MAX_GROWTH = 1024
MAX_HELD_ELEMENTS = 1 << 26  # of all results, which stay in memory until the model is written
_SIZE_INPUTS = {"FILL": 0, "RESHAPE": 1, "BROADCAST_TO": 1, "RANGE": 1, "SLICE": 2}  # which LiteRT-LM rewrites

Results = Sequence[np.ndarray] | None  # of an op's outputs, or None if it is to stay
Evaluate = Callable[[Op, Mapping[int, Tensor]], Results]


def fold_constants(graph: Graph) -> Graph:
    """Return the graph with constants in the place of the ops that read nothing else."""
    if not any(_reads_only_constants(graph, graph.tensors, op) for op in graph.ops()):
        return graph
    # A first pass folds the reshapes, which need no interpreter, and finds out whether any op does.
    to_evaluate: list[Op] = []
    only_reshapes = _fold(graph, lambda op, _: to_evaluate.append(op))
    if not to_evaluate:
        return only_reshapes
    try:
        results = in_child(lambda _: _evaluate_all(graph))
    except CrashError:
        return only_reshapes  # the ops stay, and the check reports that they cannot run
    folded = _fold(graph, lambda op, _: results.get(op.id))
    copying = set(_copying_ops(graph, folded))
    return _fold(graph, lambda op, _: None if op in copying else results.get(op.id)) if copying else folded


def _copying_ops(graph: Graph, folded: Graph) -> Iterator[Op]:
    """Yield the folded ops whose results would store a shared constant several times over, each time changed.

    Those that make a layer's weights are not among them, as only constant weights can be quantized.
    """
    staying = {op.id for op in folded.ops()}
    large = {tensor.id for tensor in graph.tensors.values() if tensor.size >= WORTH_SHARING}
    related: DisjointSets[Hashable] = DisjointSets()
    for op in graph.ops():
        if op.id not in staying and (operands := large.intersection(op.operands)):
            related.union(*operands)
    for tensor in large:
        if data := graph.constant(tensor):
            related.union(tensor, ("buffer", data.key))
    roles = (role for op in graph.ops() if op.kind in OPS for role in OPS[op.kind].roles(op))
    weights = [tensor for _, tensor, role in roles if isinstance(role, Weight)]
    needed = set(graph.upstream(weights, through=lambda op: op.id not in staying))
    for members in related.sets():
        tensors = [member for member in members if isinstance(member, int)]
        if _stored_values(folded, tensors) > _stored_values(graph, tensors) + MAX_GROWTH:
            makers = (graph.producers.get(tensor) for tensor in tensors)
            yield from (op for op in makers if op and op not in needed)


def _stored_values(graph: Graph, tensors: Iterable[int]) -> int:
    constants = (graph.constant(tensor) for tensor in tensors if tensor in graph.tensors)
    return sum({data.key: data.size for data in constants if data}.values())


def _fold(graph: Graph, evaluate: Evaluate) -> Graph:
    """Fold the ops in running order, so that one result can make the next op's inputs constant."""
    edit = Edit(graph)
    room = MAX_HELD_ELEMENTS
    magic = magic_sizes(graph)
    for op in graph.ops():
        if not _reads_only_constants(graph, edit.tensors, op) or _is_resized(edit.tensors, op, magic):
            continue
        inputs = [edit.tensors[i] for i in op.inputs if i != ABSENT]
        outputs = [edit.tensors[i] for i in op.outputs if i != ABSENT]
        size = sum(tensor.size for tensor in outputs)
        source = inputs[0].dense
        if op.kind == "RESHAPE" and source and source.size == size and not outputs[0].open_axes:
            edit.make_constant(outputs[0].id, Reshaped(source, outputs[0].shape))
        else:
            is_small = size <= min(room, MAX_GROWTH + sum(tensor.size for tensor in inputs))
            results = evaluate(op, edit.tensors) if is_small else None
            if not results:
                continue
            room -= size
            for tensor, value in zip(outputs, results, strict=True):
                edit.make_constant(tensor.id, computed_constant(value))
        edit.remove_op(op, "folded: its inputs are constant")
    return edit.finish_if_changed()


def _reads_only_constants(graph: Graph, tensors: Mapping[int, Tensor], op: Op) -> bool:
    """Tell whether an op can be folded, given `tensors`, in which earlier results are constant already."""
    if not all(i == ABSENT or tensors[i].dense for i in op.inputs) or op.input(0) == ABSENT or not op.outputs:
        return False
    is_plain = all(dtypes.is_numeric(tensors[i].dtype) and not tensors[i].is_quantized for i in op.operands)
    is_model_output = any(reader.is_boundary for i in op.outputs for reader in graph.consumers(i))
    return is_plain and not is_model_output and is_pure(graph, op)


def _is_resized(tensors: Mapping[int, Tensor], op: Op, magic: set[int]) -> bool:
    """Tell whether LiteRT-LM changes a size in this op. It would lay the new shape over a constant's old bytes."""
    if not magic:
        return False
    sizes = [size for i in op.operands for size in tensors[i].shape]
    given = op.input(_SIZE_INPUTS[op.kind]) if op.kind in _SIZE_INPUTS else ABSENT
    parameter = None if given == ABSENT else tensors[given].dense
    if parameter:
        sizes += parameter.values().ravel().tolist()
    return any(size > 0 and size % prime == 0 for size in sizes for prime in magic)


def _evaluate_all(graph: Graph) -> dict[int, Results]:
    """Return the results of every op that can be folded, by its id."""
    results: dict[int, Results] = {}

    def evaluate(op: Op, tensors: Mapping[int, Tensor]) -> Results:
        results[op.id] = _evaluate(replace(graph, tensors=tensors), op)
        return results[op.id]

    _fold(graph, evaluate)
    return results


def _evaluate(graph: Graph, op: Op) -> Results:
    if op.called_subgraphs:  # a loop may never end, and rules may match the ops inside
        return None
    alone = extract(graph, [replace(op, intermediates=())], op.outputs)
    try:
        results = Session(model_bytes(alone), signature_specs(alone), xnnpack=False).run("", {})
    except InterpreterError:
        return None
    values = [results[graph.tensors[i].label] for i in op.outputs]
    if not all(0 < value.size <= MAX_HELD_ELEMENTS for value in values):
        return None
    return values
