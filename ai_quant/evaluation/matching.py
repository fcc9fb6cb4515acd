"""Which activation of a quantized model stands for which of its float original.

Inputs and outputs pair up as they are called, and other tensors by name. Where names are missing, repeated or
changed, the search follows the graphs from a pair that is known to the next op of the same kind and size.
"""

from collections import Counter, deque
from collections.abc import Iterator

from ai_quant.litert.model.graph import ABSENT, EQUALIZED, REWRITTEN, Graph, Op, Tensor
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.runtime.ports import aligned_signatures
from ai_quant.numerics import dtypes

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "DENSIFY")
_FUSIBLE = ("RELU", "RELU6", "RELU_N1_TO_1", "ADD", "SUB", "MUL")
_MAX_OPS_SEARCHED = 32  # more would cross longer rewrites, and find more false matches


def match_tensors(original: Graph, quantized: Graph) -> dict[int, int]:
    """Match activations as `match_activations` does, but to the form that is stored: integers, where there is one."""
    return {first: _stored(quantized, second) for first, second in match_activations(original, quantized).items()}


def match_activations(original: Graph, quantized: Graph) -> dict[int, int]:
    """Map the ids of the original's numeric activations to those of the quantized model, in running order."""
    matches: dict[int, int] = {}
    for signature, spec in zip(original.entry_points, aligned_signatures(quantized, original, {}), strict=True):
        own = next(other for other in quantized.entry_points if other.key == spec.key_in_file)
        ids = quantized.subgraphs[own.subgraph].tensors
        known = _by_name(original, signature.subgraph, quantized, own.subgraph)
        for ends, ports in ((signature.outputs, spec.outputs), (signature.inputs, spec.inputs)):
            known |= {tensor: ids[ports[name].index] for name, tensor in ends.items() if not ports[name].parts}
        ops = original.subgraphs[signature.subgraph].all_ops
        found = _Search(original, quantized, known).run(ops)
        matches |= {i: found[i] for op in ops for i in op.outputs if i in found}
    return {
        first: second
        for first, second in matches.items()
        if dtypes.is_numeric(original.tensors[first].dtype)
        and dtypes.is_numeric(quantized.tensors[second].dtype)
        and REWRITTEN not in source_of(quantized, second).name
    }


def match_constants(original: Graph, quantized: Graph) -> dict[int, int]:
    """Map the ids of the original's named, dense, numeric constants to those with the same label and size."""
    others = {tensor.label: tensor for tensor in quantized.tensors.values() if tensor.dense}
    matches = {}
    for tensor in original.tensors.values():
        other = others.get(tensor.label)
        if other and tensor.name and tensor.dense and dtypes.is_numeric(tensor.dtype) and tensor.size == other.size:
            matches[tensor.id] = other.id
    return matches


def is_equalized(graph: Graph, tensor: Tensor) -> bool:
    """Return whether equalization rescaled the channels of this tensor, or of the one that it is a conversion of."""
    return tensor.name.endswith(EQUALIZED) or source_of(graph, tensor.id).name.endswith(EQUALIZED)


def source_of(graph: Graph, tensor: int) -> Tensor:
    """Return the tensor that this one is a conversion of, or else itself."""
    while (op := graph.producers.get(tensor)) and op.kind in _CONVERSIONS:
        tensor = op.inputs[0]
    return graph.tensors[tensor]


def weights_of(graph: Graph, op: Op) -> Tensor | None:
    """Return the constant that holds an op's weights, as it is stored."""
    spec = OPS.get(op.kind)
    if not (spec and spec.weight):
        return None
    tensor = op.input(spec.inputs.index(spec.weight))
    if tensor == ABSENT:
        return None
    stored = source_of(graph, tensor)
    return stored if stored.is_constant else None


def _by_name(original: Graph, first: int, quantized: Graph, second: int) -> dict[int, int]:
    """Match the activations of two subgraphs that have the same unique name and the same size."""
    others = _uniquely_named(quantized, second)
    # ai_quant writes the label of a tensor whose name is repeated.
    own = {tensor.label: tensor for tensor in _results(original, first) if tensor.label != tensor.name}
    own |= _uniquely_named(original, first)
    return {t.id: others[name].id for name, t in own.items() if name in others and others[name].size == t.size}


def _results(graph: Graph, subgraph: int) -> Iterator[Tensor]:
    return (graph.tensors[i] for op in graph.subgraphs[subgraph].all_ops for i in op.outputs)


def _uniquely_named(graph: Graph, subgraph: int) -> dict[str, Tensor]:
    activations = (tensor for tensor in _results(graph, subgraph) if not source_of(graph, tensor.id).is_constant)
    named = [(tensor.name.removesuffix(EQUALIZED), tensor) for tensor in activations]
    counts = Counter(name for name, _ in named)
    return {name: tensor for name, tensor in named if name and counts[name] == 1}


def _stored(graph: Graph, tensor: int) -> int:
    producer = graph.producers.get(tensor)
    readers = graph.consumers(tensor)
    if producer and producer.kind == "DEQUANTIZE":
        return producer.inputs[0]
    if graph.tensors[tensor].is_float and len(readers) == 1 and readers[0].kind == "QUANTIZE":
        return readers[0].outputs[0]
    return tensor


def _computed(graph: Graph, op: Op) -> list[int]:
    return [i for i in op.inputs if i != ABSENT and not source_of(graph, i).is_constant]


def _readers(graph: Graph, tensor: int) -> Iterator[Op]:
    """Yield the ops that compute with a tensor, in whatever type."""
    for op in graph.consumers(tensor):
        if op.kind in _CONVERSIONS:
            yield from _readers(graph, op.outputs[0])
        else:
            yield op


class _Search:
    """Extends the known matches along both graphs."""

    def __init__(self, original: Graph, quantized: Graph, matches: dict[int, int]) -> None:
        self._original = original
        self._quantized = quantized
        self.matches = matches

    def run(self, ops: tuple[Op, ...]) -> dict[int, int]:
        taken = {source_of(self._quantized, match).id for match in self.matches.values()}
        anchors: dict[int, int] = {}  # for a tensor with no match, the match of its nearest ancestor that has one
        for op in ops:
            known = (self.matches.get(i, anchors.get(i)) for i in _computed(self._original, op))
            start = next((match for match in known if match is not None), None)
            if start is None or not op.outputs or op.outputs[0] in anchors:
                continue
            other = None if op.outputs[0] in self.matches else self._counterpart(op, start, taken)
            if other:
                *merged, last = self._merged_into(op, other)
                anchors |= {part.outputs[0]: start for part in merged}
                for tensor, match in zip(last.outputs, other.outputs, strict=True):
                    self.matches.setdefault(tensor, match)
                taken.update(other.outputs)
            anchors |= dict.fromkeys(op.outputs, start)
        return self.matches

    def _counterpart(self, op: Op, start: int, taken: set[int]) -> Op | None:
        """Return the nearest unmatched op after the tensor `start` that has the kind and the sizes of `op`."""
        graph = self._quantized
        sizes = [self._original.tensors[i].size for i in op.outputs]
        inputs = {source_of(graph, self.matches[i]).id for i in _computed(self._original, op) if i in self.matches}
        pending = deque(_readers(graph, source_of(graph, start).id))
        for _ in range(_MAX_OPS_SEARCHED):
            if not pending:
                break
            other = pending.popleft()
            if other.is_boundary or not taken.isdisjoint(other.outputs):
                continue
            if other.title == op.title and [graph.tensors[i].size for i in other.outputs] == sizes:
                if len(inputs) < 2 or inputs <= {source_of(graph, i).id for i in _computed(graph, other)}:
                    return other
            elif not weights_of(graph, other):  # another layer is no rewrite of this op
                pending.extend(reader for i in other.outputs for reader in _readers(graph, i))
        return None

    def _merged_into(self, op: Op, other: Op) -> list[Op]:
        """Return `op`, and the ops after it whose work `other` does too, such as a RELU that was fused."""
        chain = [op]
        while len(op.outputs) == 1:
            readers = self._original.consumers(chain[-1].outputs[0])
            if len(readers) != 1:
                break
            (after,) = readers
            if after.kind not in _FUSIBLE or len(_computed(self._original, after)) != 1:
                break
            activations = (part.option("fusedActivationFunction") or "RELU" in part.kind for part in chain)
            is_pending = other.option("fusedActivationFunction") and not any(activations)
            is_kept = any(
                reader.kind == after.kind and len(_computed(self._quantized, reader)) == 1
                for reader in _readers(self._quantized, other.outputs[0])
            )
            if not is_pending and (is_kept or "RELU" in after.kind or not weights_of(self._quantized, other)):
                break
            chain.append(after)
        return chain
