"""The tensors that a model and its quantized form have in common, as pairs of real values."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ai_quant.evaluation.matching import is_equalized, match_activations, match_constants, source_of
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph, Tensor
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.runtime.ports import SignatureSpec, aligned_signatures, signature_specs
from ai_quant.litert.runtime.session import Session
from ai_quant.numerics import affine

Pair = tuple[Tensor, np.ndarray, np.ndarray]  # the original's tensor, its values, and those of its match


class TensorReader:
    """A loaded model that keeps every tensor of its last run."""

    def __init__(self, graph: Graph, model: Path | bytes, signatures: Sequence[SignatureSpec], xnnpack: bool) -> None:
        self.graph = graph
        self.session = Session(model, signatures, xnnpack, keep_activations=True)
        self._places = {
            tensor: (subgraph.index, index)
            for subgraph in graph.subgraphs
            for index, tensor in enumerate(subgraph.tensors)
        }

    def read(self, tensor: Tensor) -> np.ndarray | None:
        """Return a copy of a tensor's real values, or None if the last run did not write it."""
        values = self.session.activation(*self._places[tensor.id])
        if values is None:
            return None
        return real_values(self.graph, tensor, values) if tensor.is_quantized else values.copy()


class TensorPairs:
    """Runs two models side by side in this process, and reads the tensors that match."""

    def __init__(
        self,
        sources: tuple[ModelSource, ModelSource],
        graphs: tuple[Graph, Graph],
        state: StatePairs,
        xnnpack: bool = True,
    ) -> None:
        original, quantized = graphs
        self._original = TensorReader(original, sources[0].runnable, signature_specs(original, state), xnnpack)
        signatures = aligned_signatures(quantized, original, state)
        self._quantized = TensorReader(quantized, sources[1].runnable, signatures, xnnpack)
        self._constants = match_constants(original, quantized)
        self._activations = match_activations(original, quantized)

    def constants(self, subgraph: int) -> Iterator[Pair]:
        for tensor, match in self._matched(subgraph, self._constants):
            assert tensor.dense and match.dense
            expected = real_values(self._original.graph, tensor, tensor.dense.values())
            actual = real_values(self._quantized.graph, match, match.dense.values())
            yield tensor, expected, actual.reshape(expected.shape)

    def activations(self, sample: Sample, subgraph: int) -> Iterator[Pair]:
        """Run both models on a sample, and yield the activations that are on the same scale in both."""
        self._original.session.run(*sample)
        self._quantized.session.run(*sample)
        for tensor, match in self._matched(subgraph, self._activations):
            # Under XNNPACK, the result of a DEQUANTIZE of a constant is never written.
            if source_of(self._original.graph, tensor.id).is_constant or is_equalized(self._quantized.graph, match):
                continue
            expected = self._original.read(tensor)
            actual = self._quantized.read(match)
            if expected is not None and actual is not None and expected.size == actual.size:
                yield tensor, expected, actual.reshape(expected.shape)

    def _matched(self, subgraph: int, matches: dict[int, int]) -> Iterator[tuple[Tensor, Tensor]]:
        for tensor in self._original.graph.subgraphs[subgraph].tensors:
            if tensor in matches:
                yield self._original.graph.tensors[tensor], self._quantized.graph.tensors[matches[tensor]]


def real_values(graph: Graph, tensor: Tensor, values: np.ndarray, first_row: int = 0) -> np.ndarray:
    """Return a float32 copy of a tensor's values, or of some of its rows, with its quantization undone."""
    qparams = tensor.qparams
    if qparams is None or not tensor.is_quantized:
        return values.astype(np.float32)
    block_scales = graph.constant(qparams.tensor_ids[0]) if qparams.tensor_ids else None
    if block_scales:
        by_row = block_scales.values().reshape(tensor.shape[0], -1)
        scales = by_row[first_row : first_row + len(values)].reshape(-1)
        return affine.dequantize(values, np.repeat(scales, values.size // scales.size).reshape(values.shape), 0)
    return affine.dequantize(values, *qparams.for_rows(values, first_row))
