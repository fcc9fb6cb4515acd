"""Which activation of a quantized model stands for which of its float original.

Inputs and outputs pair up as they are called, and other tensors by name. Where names are missing, repeated or
changed, the search follows the graphs from a pair that is known to the next op of the same kind and size.
"""

from collections import Counter, deque
from collections.abc import Iterator

from ai_quant.model.graph import ABSENT, EQUALIZED, Graph, Op, Tensor
from ai_quant.numerics import dtypes
from ai_quant.ops.table import OPS
from ai_quant.runtime.ports import aligned_signatures

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "DENSIFY")
_FUSIBLE = ("RELU", "RELU6", "RELU_N1_TO_1", "ADD", "SUB", "MUL")
_MAX_OPS_SEARCHED = 32


def match_tensors(original: Graph, quantized: Graph) -> dict[int, int]:
    """From tensor ids to tensor ids, in running order. A twin is the form that is stored: integers, if there is one."""
    twins: dict[int, int] = {}
    for signature, entry in zip(original.entries, aligned_signatures(quantized, original, {}), strict=True):
        own = next(s for s in quantized.entries if s.key == entry.key_in_file)
        ids = quantized.subgraphs[own.subgraph].tensors
        search = _Search(original, quantized, _by_name(original, signature.subgraph, quantized, own.subgraph))
        for ends, ports in ((signature.outputs, entry.outputs), (signature.inputs, entry.inputs)):
            search.twins |= {tensor: ids[ports[name].index] for name, tensor in ends.items()}
        steps = original.subgraphs[signature.subgraph].all_ops
        found = search.run(steps)
        twins |= {i: _stored(quantized, found[i]) for op in steps for i in op.outputs if i in found}
    return {
        first: second
        for first, second in twins.items()
        if dtypes.is_numeric(original.tensors[first].dtype) and dtypes.is_numeric(quantized.tensors[second].dtype)
    }


def source_of(graph: Graph, tensor: int) -> Tensor:
    """The tensor that this one is a conversion of, or else itself."""
    while (op := graph.producers.get(tensor)) and op.kind in _CONVERSIONS:
        tensor = op.inputs[0]
    return graph.tensors[tensor]


def weights_of(graph: Graph, op: Op) -> Tensor | None:
    """The constant that holds an op's weights, as it is stored."""
    spec = OPS.get(op.kind)
    tensor = op.input(spec.inputs.index(spec.weight)) if spec and spec.weight else ABSENT
    stored = None if tensor == ABSENT else source_of(graph, tensor)
    return stored if stored and stored.is_constant else None


def _by_name(original: Graph, first: int, quantized: Graph, second: int) -> dict[int, int]:
    def unique_names(graph: Graph, subgraph: int) -> dict[str, Tensor]:
        made = (graph.tensors[i] for op in graph.subgraphs[subgraph].all_ops for i in op.outputs)
        named = [(t.name.removesuffix(EQUALIZED), t) for t in made if not source_of(graph, t.id).is_constant]
        counts = Counter(name for name, _ in named)
        return {name: tensor for name, tensor in named if name and counts[name] == 1}

    # ai_quant writes the label of a tensor whose name is repeated.
    others = unique_names(quantized, second)
    made = (original.tensors[i] for op in original.subgraphs[first].all_ops for i in op.outputs)
    own = {t.label: t for t in made if t.label != t.name} | unique_names(original, first)
    return {t.id: others[name].id for name, t in own.items() if name in others and others[name].size == t.size}


def _stored(graph: Graph, tensor: int) -> int:
    producer, readers = graph.producers.get(tensor), graph.consumers(tensor)
    if producer and producer.kind == "DEQUANTIZE":
        return producer.inputs[0]
    if graph.tensors[tensor].is_float and len(readers) == 1 and readers[0].kind == "QUANTIZE":
        return readers[0].outputs[0]
    return tensor


def _computed(graph: Graph, op: Op) -> list[int]:
    return [i for i in op.inputs if i != ABSENT and not source_of(graph, i).is_constant]


def _readers(graph: Graph, tensor: int) -> Iterator[Op]:
    """The ops that compute with a tensor, in whatever type."""
    for op in graph.consumers(tensor):
        yield from _readers(graph, op.outputs[0]) if op.kind in _CONVERSIONS else [op]


class _Search:
    def __init__(self, original: Graph, quantized: Graph, twins: dict[int, int]) -> None:
        self._original, self._quantized, self.twins = original, quantized, twins

    def run(self, steps: tuple[Op, ...]) -> dict[int, int]:
        taken = {source_of(self._quantized, twin).id for twin in self.twins.values()}
        anchors: dict[int, int] = {}  # for a tensor with no twin, the twin of its nearest ancestor that has one
        for op in steps:
            known = (self.twins.get(i, anchors.get(i)) for i in _computed(self._original, op))
            start = next((twin for twin in known if twin is not None), None)
            if start is None or not op.outputs or op.outputs[0] in anchors:
                continue
            if op.outputs[0] not in self.twins and (other := self._counterpart(op, start, taken)):
                *merged, last = self._merged_into(op, other)
                anchors |= {step.outputs[0]: start for step in merged}
                for tensor, twin in zip(last.outputs, other.outputs, strict=True):
                    self.twins.setdefault(tensor, twin)
                taken.update(other.outputs)
            anchors |= dict.fromkeys(op.outputs, start)
        return self.twins

    def _counterpart(self, op: Op, start: int, taken: set[int]) -> Op | None:
        graph, sizes = self._quantized, [self._original.tensors[i].size for i in op.outputs]
        inputs = {source_of(graph, self.twins[i]).id for i in _computed(self._original, op) if i in self.twins}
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
        """`op`, and the ops after it whose work `other` does too, such as a RELU that was fused."""
        chain = [op]
        while len(op.outputs) == 1 and len(readers := self._original.consumers(chain[-1].outputs[0])) == 1:
            (after,) = readers
            if after.kind not in _FUSIBLE or len(_computed(self._original, after)) != 1:
                break
            activations = (step.option("fusedActivationFunction") or "RELU" in step.kind for step in chain)
            is_pending = other.option("fusedActivationFunction") and not any(activations)
            is_kept = any(
                reader.kind == after.kind and len(_computed(self._quantized, reader)) == 1
                for reader in _readers(self._quantized, other.outputs[0])
            )
            if not is_pending and (is_kept or "RELU" in after.kind or not weights_of(self._quantized, other)):
                break
            chain.append(after)
        return chain
