"""Replace ops that read only constants with their results, which LiteRT itself computes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ai_quant.errors import InterpreterError
from ai_quant.model.constants import InMemory, Reshaped
from ai_quant.model.edit import Edit
from ai_quant.model.graph import ABSENT, Graph, Op, Subgraph, Tensor
from ai_quant.model.writer import model_bytes
from ai_quant.numerics import dtypes
from ai_quant.ops.effects import is_pure
from ai_quant.runtime.forked import Crash, in_child
from ai_quant.runtime.ports import signature_specs
from ai_quant.runtime.session import Session

# A result may outgrow its inputs by this many values, so that a BROADCAST_TO or a FILL stays an op.
MAX_GROWTH = 1024
MAX_HELD_ELEMENTS = 1 << 26

Results = Sequence[np.ndarray] | None  # of an op's outputs, or None if it is to stay
Evaluate = Callable[[Op, Mapping[int, Tensor]], Results]


def fold_constants(graph: Graph) -> Graph:
    if not any(_reads_only_constants(graph, graph.tensors, op) for op in graph.ops()):
        return graph
    wanted: list[Op] = []
    folded = _fold(graph, lambda op, _: wanted.append(op))
    if not wanted:
        return folded
    try:
        results = in_child(lambda _: _evaluate_all(graph))
    except Crash:
        return folded  # the ops stay, and the check reports that they cannot run
    return _fold(graph, lambda op, _: results.get(op.id))


def _fold(graph: Graph, evaluate: Evaluate) -> Graph:
    edit = Edit(graph)
    room = MAX_HELD_ELEMENTS
    for op in graph.ops():
        if not _reads_only_constants(graph, edit.tensors, op):
            continue
        inputs, outputs = ([edit.tensors[i] for i in side if i != ABSENT] for side in (op.inputs, op.outputs))
        size, source = sum(tensor.size for tensor in outputs), inputs[0].dense
        is_small = size <= min(room, MAX_GROWTH + sum(tensor.size for tensor in inputs))
        if op.kind == "RESHAPE" and source and source.size == size and -1 not in (outputs[0].shape_signature or ()):
            edit.make_constant(outputs[0].id, Reshaped(source, outputs[0].shape))
        elif is_small and (results := evaluate(op, edit.tensors)):
            room -= size
            for tensor, value in zip(outputs, results, strict=True):
                edit.make_constant(tensor.id, InMemory(value))
        else:
            continue
        edit.remove_op(op, "folded: its inputs are constant")
    return edit.finish_if_changed()


def _reads_only_constants(graph: Graph, tensors: Mapping[int, Tensor], op: Op) -> bool:
    if not all(i == ABSENT or tensors[i].dense for i in op.inputs) or op.input(0) == ABSENT or not op.outputs:
        return False
    is_plain = all(dtypes.is_numeric(tensors[i].dtype) and not tensors[i].is_quantized for i in op.operands)
    is_result = any(reader.is_boundary for i in op.outputs for reader in graph.consumers(i))
    return is_plain and not is_result and is_pure(graph, op)


def _evaluate_all(graph: Graph) -> dict[int, Results]:
    results: dict[int, Results] = {}
    _fold(graph, lambda op, tensors: results.setdefault(op.id, _evaluate(op, tensors)))
    return results


def _evaluate(op: Op, tensors: Mapping[int, Tensor]) -> Results:
    own = {i: tensors[i] for i in op.operands}
    alone = Graph(own, (Subgraph(0, tuple(own), (replace(op, intermediates=()),), (), op.outputs),))
    try:
        results = Session(model_bytes(alone), signature_specs(alone), xnnpack=False).run("", {})
    except InterpreterError:
        return None
    values = [results[own[i].label] for i in op.outputs]
    return values if all(0 < value.size <= MAX_HELD_ELEMENTS for value in values) else None
