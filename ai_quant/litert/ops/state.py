"""State that the caller feeds back: outputs of one call that are inputs of the next, such as a KV cache."""

import re
from collections.abc import Mapping

from ai_quant.errors import DataError, suggest
from ai_quant.litert.model.graph import Graph, Op, Signature
from ai_quant.litert.ops.table import OPS

_DIRECTION_WORDS = {
    "in",
    "out",
    "input",
    "output",
    "new",
    "next",
    "old",
    "prev",
    "previous",
    "past",
    "present",
    "updated",
}
_STATE_WORDS = {"state", "states", "cache", "kv", "past", "memory", "carry"}


def state_pairs(graph: Graph, named: Mapping[str, str] | None = None) -> dict[str, dict[str, str]]:
    """Return, per signature, the output that feeds each state input. `named` adds the user's own pairs."""
    pairs = {signature.key: _find_pairs(graph, signature) for signature in graph.entry_points}
    for source, result in (named or {}).items():
        signatures = [
            signature for signature in graph.entry_points if source in signature.inputs and result in signature.outputs
        ]
        if not signatures:
            inputs = [name for signature in graph.entry_points for name in signature.inputs]
            outputs = [name for signature in graph.entry_points for name in signature.outputs]
            if source in inputs:
                raise DataError(f'{graph.source}: the state output "{result}" is unknown; {suggest(result, outputs)}')
            raise DataError(f'{graph.source}: the state input "{source}" is unknown; {suggest(source, inputs)}')
        for signature in signatures:
            if not _alike(graph, signature.inputs[source], signature.outputs[result]):
                raise DataError(f'{graph.source}: "{result}" differs from "{source}" in type or shape; pair others')
            pairs[signature.key][source] = result
    return pairs


def has_variables(graph: Graph) -> bool:
    """Tell whether the model keeps state of its own, which no input or output shows."""
    return any(tensor.is_variable for tensor in graph.tensors.values()) or any(graph.ops("VAR_HANDLE"))


def _find_pairs(graph: Graph, signature: Signature) -> dict[str, str]:
    pairs: dict[str, str] = {}
    if len(signature.inputs) < 2 or (len(signature.outputs) < 2 and not any(graph.ops("DYNAMIC_UPDATE_SLICE"))):
        return pairs
    free = dict(signature.outputs)
    for match in (_by_name, _by_path, _by_order, _by_gate):
        for name, tensor in sorted(signature.inputs.items()):
            alike = {output: other for output, other in free.items() if _alike(graph, tensor, other)}
            if name in pairs or not alike:
                continue
            output = match(graph, name, tensor, alike)
            if output:
                pairs[name] = output
                del free[output]
    return pairs


def _alike(graph: Graph, first: int, second: int) -> bool:
    a, b = graph.tensors[first], graph.tensors[second]
    return (a.dtype, a.shape) == (b.dtype, b.shape)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)]


def _by_name(graph: Graph, name: str, tensor: int, outputs: Mapping[str, int]) -> str | None:
    """Find the output with the input's name but for its direction, as `state_out` is to `state_in`."""

    def stem(text: str) -> list[str]:
        return [word for word in _words(text) if word not in _DIRECTION_WORDS]

    # `image` and `output_image` are not state, so the stem must say so, or be a cell's usual letter.
    is_state = (_STATE_WORDS | {"h", "c", "hidden", "cell"}).intersection(_words(name))
    return next((output for output in outputs if is_state and stem(output) == stem(name)), None)


def _by_path(graph: Graph, name: str, tensor: int, outputs: Mapping[str, int]) -> str | None:
    """Find the nearest output downstream of an input that is named as state, or that is updated in place."""
    is_updated = any(op.kind == "DYNAMIC_UPDATE_SLICE" and op.inputs[0] == tensor for op in graph.consumers(tensor))
    if not is_updated and _STATE_WORDS.isdisjoint(_words(name)):
        return None
    names = {other: output for output, other in outputs.items()}
    if tensor in names:
        return names[tensor]
    return next((names[i] for op in graph.downstream([tensor]) for i in op.outputs if i in names), None)


def _by_order(graph: Graph, name: str, tensor: int, outputs: Mapping[str, int]) -> str | None:
    """Pair an unread state input with the first free output by name. A prefill overwrites its cache unread."""
    is_unread_state = not graph.consumers(tensor) and not _STATE_WORDS.isdisjoint(_words(name))
    return min(outputs) if is_unread_state else None


def _by_gate(graph: Graph, name: str, tensor: int, outputs: Mapping[str, int]) -> str | None:
    """Find the output that is a gated share of the input plus another product, as in an LSTM or a GRU."""

    def only_moves(op: Op) -> bool:
        return op.kind in OPS and OPS[op.kind].keeps_values

    def maker_kinds(op: Op) -> list[str]:
        return [graph.producers[i].kind if i in graph.producers else "" for i in op.inputs]

    readers = graph.downstream([tensor], only_moves)
    gated = [op.outputs[0] for op in readers if op.kind == "MUL" and "LOGISTIC" in maker_kinds(op)]
    sums = [op for i in gated for op in graph.consumers(i) if op.kind == "ADD" and maker_kinds(op) == ["MUL", "MUL"]]
    updated = [op.outputs[0] for op in sums]
    updated += [i for op in graph.downstream(updated, only_moves) if only_moves(op) for i in op.outputs]
    return next((output for output, other in outputs.items() if other in updated), None)
