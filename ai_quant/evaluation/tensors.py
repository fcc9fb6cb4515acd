"""The tensors that a model and its quantized form have in common, as pairs of real values."""

from collections.abc import Iterable, Iterator

import numpy as np

from ai_quant.model.calls import Sample, StatePairs
from ai_quant.model.graph import Graph, Tensor
from ai_quant.model.source import ModelSource
from ai_quant.numerics import affine, dtypes
from ai_quant.runtime.ports import SignatureSpec, aligned_signatures, signature_specs
from ai_quant.runtime.session import Session

Pair = tuple[Tensor, np.ndarray, np.ndarray]  # the original's tensor, its values, and those of its twin


class TensorPairs:
    """Runs two models side by side. Tensors are twins if they have the same label and size."""

    def __init__(
        self,
        sources: tuple[ModelSource, ModelSource],
        graphs: tuple[Graph, Graph],
        state: StatePairs,
        xnnpack: bool = True,
    ) -> None:
        self._graphs = original, other = graphs
        entries: tuple[list[SignatureSpec], ...] = (
            signature_specs(original, state),
            aligned_signatures(other, original, state),
        )
        self._sessions = [
            Session(s.runnable, e, xnnpack, keep_activations=True) for s, e in zip(sources, entries, strict=True)
        ]
        self._twins = {tensor.label: tensor for tensor in other.tensors.values()}
        self._places = [{t: (s.index, i) for s in graph.subgraphs for i, t in enumerate(s.tensors)} for graph in graphs]

    def constants(self, subgraph: int) -> Iterator[Pair]:
        for tensor, twin in self._matched(subgraph):
            if tensor.dense and twin.dense and tensor.size == twin.size:
                first = real_values(self._graphs[0], tensor, tensor.dense.values())
                yield tensor, first, real_values(self._graphs[1], twin, twin.dense.values()).reshape(first.shape)

    def activations(self, sample: Sample, subgraph: int) -> Iterator[Pair]:
        for session in self._sessions:
            session.run(*sample)
        for pair in self._matched(subgraph):
            if not any(_is_constant(graph, tensor) for graph, tensor in zip(self._graphs, pair, strict=True)):
                first, second = (self._read(side, tensor) for side, tensor in enumerate(pair))
                if first is not None and second is not None and first.size == second.size:
                    yield pair[0], first, second.reshape(first.shape)

    def _matched(self, subgraph: int) -> Iterable[tuple[Tensor, Tensor]]:
        tensors = (self._graphs[0].tensors[i] for i in self._graphs[0].subgraphs[subgraph].tensors)
        return [
            (t, self._twins[t.label])
            for t in tensors
            if t.name and t.label in self._twins and dtypes.is_numeric(t.dtype)
        ]

    def _read(self, side: int, tensor: Tensor) -> np.ndarray | None:
        values = self._sessions[side].activation(*self._places[side][tensor.id])
        return None if values is None else real_values(self._graphs[side], tensor, values)


def _is_constant(graph: Graph, tensor: Tensor) -> bool:
    """Under XNNPACK, the result of a DEQUANTIZE of a constant is never written."""
    producer = graph.producers.get(tensor.id)
    if producer and producer.kind in ("DEQUANTIZE", "DENSIFY"):
        return _is_constant(graph, graph.tensors[producer.inputs[0]])
    return tensor.is_constant


def real_values(graph: Graph, tensor: Tensor, values: np.ndarray, first_row: int = 0) -> np.ndarray:
    """A float32 copy of a tensor's values, or of some of its rows, with its quantization undone."""
    qparams = tensor.qparams
    if qparams is None or not tensor.is_quantized:
        return values.astype(np.float32)
    if qparams.tensor_ids and (scales := graph.constant(qparams.tensor_ids[0])):
        steps = scales.values().reshape(tensor.shape[0], -1)[first_row : first_row + len(values)].reshape(-1)
        return affine.dequantize(values, np.repeat(steps, values.size // steps.size).reshape(values.shape), 0)
    return affine.dequantize(values, *qparams.for_rows(values, first_row))
