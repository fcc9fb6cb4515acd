"""A float model and a quantized one, as layers that the two have in common."""

from dataclasses import dataclass
from functools import cached_property

from ai_quant.evaluation.matching import match_tensors, source_of, weights_of
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.evaluation.tensors import real_values
from ai_quant.model.graph import ABSENT, EQUALIZED, Graph, Op, Tensor
from ai_quant.passes.expand import expand_constants

_MIN_WEIGHT_SNR_DB = 3.0  # under it the weights were rotated or transposed, not rounded


@dataclass(frozen=True, eq=False)
class Pairing:
    """A layer is a float tensor that has a twin, with the ops that make it from the layers before."""

    original: Graph
    quantized: Graph

    @cached_property
    def graph(self) -> Graph:
        """The original with plain float constants. Ids are those of the original."""
        return expand_constants(self.original)

    @cached_property
    def twins(self) -> dict[int, Tensor]:
        return {i: self.quantized.tensors[twin] for i, twin in match_tensors(self.graph, self.quantized).items()}

    @cached_property
    def layers(self) -> dict[int, list[Op]]:
        """By tensor, in running order. An input has no op."""
        real = (i for i in self.twins if self.graph.tensors[i].is_float or self.graph.tensors[i].is_quantized)
        return {tensor: self._ops_behind(tensor) for tensor in real}

    @cached_property
    def masked(self) -> set[int]:
        """The tensors between a softmax and the layers before it, which may hold an attention mask."""
        found: set[int] = set()
        pending = [op.inputs[0] for op in self.graph.ops("SOFTMAX", "LOG_SOFTMAX")]
        while pending:
            op = self.graph.producers.get(tensor := pending.pop())
            if op and tensor not in found and op.kind != "BATCH_MATMUL" and not weights_of(self.graph, op):
                found.add(tensor)
                pending += op.inputs
        return found

    def twin_op(self, tensor: int) -> Op | None:
        return self.quantized.producers.get(source_of(self.quantized, self.twins[tensor].id).id)

    def is_equalized(self, tensor: int) -> bool:
        twin = self.twins[tensor]
        return any(t.name.endswith(EQUALIZED) for t in (twin, source_of(self.quantized, twin.id)))

    def stored_weights(self, tensor: int) -> Tensor | None:
        """The weights of a layer in the quantized model, where a rewrite may have put ops after theirs."""
        if not any(weights_of(self.graph, op) for op in self.layers[tensor]):
            return None
        op = self.twin_op(tensor)
        while op and not (weights := weights_of(self.quantized, op)):
            op = self.quantized.producers.get(source_of(self.quantized, op.inputs[0]).id) if op.inputs else None
        return weights if op else None

    def weight_snr_db(self, tensor: int) -> float | None:
        """None where the stored weights are more than a rounding of the original's."""
        ops, stored = self.layers[tensor], self.stored_weights(tensor)
        own = [weights for op in ops if (weights := weights_of(self.graph, op))]
        if len(own) != 1 or not (stored and stored.dense and own[0].dense) or own[0].shape != stored.shape:
            return None
        ends = (i for op in ops for i in op.operands if i in self.twins)
        if any(op.kind in ("MUL", "SUB") for op in ops) or any(map(self.is_equalized, ends)):
            return None
        near = ErrorStats()
        for start, rows in own[0].dense.chunks():
            codes = stored.dense.rows(start, start + len(rows))
            expected = real_values(self.graph, own[0], rows, start)
            near.add(expected.reshape(-1), real_values(self.quantized, stored, codes, start).reshape(-1))
        return near.snr_db if near.snr_db >= _MIN_WEIGHT_SNR_DB else None

    def form(self, tensor: int) -> str:
        """How a layer is stored, such as "int8, int4 weights per channel"."""
        weights, result = self.stored_weights(tensor), self.twins[tensor].dtype
        if not weights or weights.is_float:
            return result
        qparams, layout = weights.qparams, ""
        if qparams and weights.is_quantized:
            block = getattr(qparams.details, "blockSize", 0)
            layout = f" in blocks of {block}" if block else f" per {'channel' if qparams.per_channel else 'tensor'}"
        return f"{result}, {weights.dtype} weights{layout}"

    def _ops_behind(self, tensor: int) -> list[Op]:
        found: dict[int, Op] = {}
        pending = [tensor]
        while pending:
            op = self.graph.producers.get(pending.pop())
            if op and not op.is_boundary and op.id not in found:
                found[op.id] = op
                pending += [i for i in op.inputs if i != ABSENT and i not in self.twins]
        return [found[key] for key in sorted(found)]
