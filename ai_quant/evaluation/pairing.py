"""A float model and a quantized one, as layers that the two have in common."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ai_quant.evaluation.matching import is_equalized, match_tensors, source_of, weights_of
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.evaluation.tensors import real_values
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.pipeline.passes.expand import expand_constants

_MIN_WEIGHT_SNR_DB = 3.0  # under it the weights were rotated or transposed, not rounded


@dataclass(frozen=True, eq=False)
class Pairing:
    """A layer is a float tensor that has a match, with the ops that make it from the layers before."""

    original: Graph
    quantized: Graph

    @cached_property
    def graph(self) -> Graph:
        """The original with plain float constants. Ids are those of the original."""
        return expand_constants(self.original)

    @cached_property
    def matches(self) -> dict[int, Tensor]:
        """The quantized model's tensor for each activation of the original that has one."""
        return {i: self.quantized.tensors[match] for i, match in match_tensors(self.graph, self.quantized).items()}

    @cached_property
    def layers(self) -> dict[int, list[Op]]:
        """The ops of each layer, by its tensor, in running order. An input has no op."""
        real = (i for i in self.matches if self.graph.tensors[i].is_float or self.graph.tensors[i].is_quantized)
        return {tensor: self._ops_behind(tensor) for tensor in real}

    @cached_property
    def masked(self) -> set[int]:
        """The tensors between a softmax and the layers before it, which may hold an attention mask."""
        graph = self.graph

        def passes_masks(op: Op) -> bool:
            return op.kind != "BATCH_MATMUL" and not weights_of(graph, op)

        scores = [op.inputs[0] for op in graph.ops("SOFTMAX", "LOG_SOFTMAX")]
        read = [*scores, *(i for op in graph.upstream(scores, passes_masks) if passes_masks(op) for i in op.inputs)]
        return {i for i in read if i in graph.producers and passes_masks(graph.producers[i])}

    def matching_op(self, tensor: int) -> Op | None:
        return self.quantized.producers.get(source_of(self.quantized, self.matches[tensor].id).id)

    def is_equalized(self, tensor: int) -> bool:
        return is_equalized(self.quantized, self.matches[tensor])

    def stored_weights(self, tensor: int) -> Tensor | None:
        """Return the weights of a layer in the quantized model, where a rewrite may have put ops after theirs."""
        if not any(weights_of(self.graph, op) for op in self.layers[tensor]):
            return None
        op = self.matching_op(tensor)
        while op:
            weights = weights_of(self.quantized, op)
            if weights or not op.inputs:
                return weights
            op = self.quantized.producers.get(source_of(self.quantized, op.inputs[0]).id)
        return None

    def weight_snr_db(self, tensor: int) -> float | None:
        """Return the SNR of a layer's weights, or None if the stored ones are more than a rounding of them."""
        errors = ErrorStats()
        for expected, actual, _ in self._weight_chunks(tensor):
            errors.add(expected, actual)
        return errors.snr_db if errors.signal and errors.snr_db >= _MIN_WEIGHT_SNR_DB else None

    def is_fitted(self, tensor: int) -> bool:
        """Tell whether int8 weights were fitted to samples: a few then lie over half a step from the float ones."""
        stored = self.stored_weights(tensor)
        for expected, actual, steps in self._weight_chunks(tensor) if stored and stored.dtype == "int8" else ():
            return 0 < float(np.mean(np.abs(expected - actual) > 0.51 * steps)) < 0.5
        return False

    def _weight_chunks(self, tensor: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield some float weights, the stored ones and their steps at a time, if the two have one form."""
        ops = self.layers[tensor]
        stored = self.stored_weights(tensor)
        own = [weights for op in ops if (weights := weights_of(self.graph, op))]
        if len(own) != 1 or not (stored and stored.dense and own[0].dense):
            return
        if (own[0].shape[:1], own[0].size) != (stored.shape[:1], stored.size):  # a safe form may add axes of size 1
            return
        ends = (i for op in ops for i in op.operands if i in self.matches)
        if any(op.kind in ("MUL", "SUB") for op in ops) or any(map(self.is_equalized, ends)):
            return
        for start, rows in own[0].dense.chunks():
            codes = stored.dense.rows(start, start + len(rows))
            actual, above = (real_values(self.quantized, stored, codes + np.int32(up), start) for up in (0, 1))
            yield real_values(self.graph, own[0], rows, start).ravel(), actual.ravel(), (above - actual).ravel()

    def storage(self, tensor: int) -> str:
        """Say how a layer is stored, such as "int8, int4 weights per channel"."""
        weights = self.stored_weights(tensor)
        dtype = self.matches[tensor].dtype
        if not weights or weights.is_float:
            return dtype
        return f"{dtype}, {weights.dtype} weights{_granularity(weights)}"

    def _ops_behind(self, tensor: int) -> list[Op]:
        ops = (op for op in self.graph.upstream([tensor], borders=self.matches) if not op.is_boundary)
        return sorted(ops, key=lambda op: op.id)


def _granularity(weights: Tensor) -> str:
    if not (weights.qparams and weights.is_quantized):
        return ""
    block = weights.qparams.block
    if block:
        return f" in blocks of {block}"
    return " per channel" if weights.qparams.per_channel else " per tensor"
