"""Feed a decoder's batched program: all tokens of one passage at once, or one token each of many passages."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.data.tokens import attention_mask
from ai_quant.language.batched import BatchedGraph, Values
from ai_quant.language.model import LanguageModel, Tokens
from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.composites import inline_composites
from ai_quant.pipeline.passes.expand import in_floats

_TRIAL_TOKENS = 5
_TOLERANCE = 1e-3  # of the logits' norm: far above float32's rounding, and far below any wrong kernel


@dataclass(frozen=True, eq=False)
class BatchedDecoder:
    """The decode signature as a `BatchedGraph`."""

    model: LanguageModel
    program: BatchedGraph
    is_cut_short: bool  # its caches and masks can be just as long as the passage, which saves most of attention

    @classmethod
    def of(cls, model: LanguageModel, memory: int) -> "BatchedDecoder | None":
        """Return the batched form if it gives the logits that LiteRT gives, and otherwise None."""
        if model.decoder.decode is None or model.decoder.context <= _TRIAL_TOKENS:
            return None
        program = _program(model, model.graph)
        if program.unsupported():
            return None
        tokens = np.random.default_rng(0).integers(0, model.decoder.vocabulary, _TRIAL_TOKENS, np.int32)
        decode = model.predictor
        text = model.embed(tokens)
        calls = [(decode.signature.key, model.feed(decode, text[i : i + 1], i)) for i in range(len(tokens))]
        expected = np.concatenate(list(model.predict(calls, memory)))
        forms = (cls(model, program, is_cut_short) for is_cut_short in (True, False))
        return next((form for form in forms if form._reproduces(tokens, expected)), None)

    def on(self, graph: Graph) -> "BatchedDecoder | None":
        """Return the same decoder in a simplified graph, or None if that has an op without a kernel."""
        program = _program(self.model, graph)
        return None if program.unsupported() else replace(self, program=program)

    def passage_inputs(self, passage: Tokens) -> Values:
        """Return the inputs with which one run reads a whole passage."""
        length = len(passage)
        # A cache that cannot be written is copied by its first update, so it takes no memory until then.
        caches = {i: np.broadcast_to(np.float32(0), (1, *shape)) for i, shape in self._cache_shapes(length).items()}
        return caches | self._inputs(passage, np.arange(length), length)

    def empty_caches(self, count: int, length: int) -> Values:
        """Return the caches of `count` passages, which `step` fills."""
        return {i: np.zeros((count, *shape), np.float32) for i, shape in self._cache_shapes(length).items()}

    def cache_bytes(self, length: int) -> int:
        return 4 * sum(map(math.prod, self._cache_shapes(length).values()))

    def step(self, caches: Values, tokens: Tokens, position: int, length: int) -> np.ndarray:
        """Read the next token of each passage, and return the logits."""
        values = self.program.run(caches | self._inputs(tokens, np.array([position]), length))
        return values[self.program.output].reshape(len(tokens), -1)

    def _inputs(self, tokens: Tokens, positions: np.ndarray, length: int) -> Values:
        roles = self.model.predictor
        tensors = {name: self.program.graph.tensors[i] for name, i in roles.signature.inputs.items()}
        feed = {roles.text: self.model.embed(tokens).reshape(len(tokens), *tensors[roles.text].shape)}
        if roles.positions:
            feed[roles.positions] = positions.reshape(-1, *tensors[roles.positions].shape)
        for name in roles.masks:
            shape = self._shape(tensors[name].shape, length)
            feed[name] = np.stack([attention_mask(shape, np.dtype(tensors[name].dtype), int(p), 1) for p in positions])
        return {tensors[name].id: value.astype(tensors[name].dtype) for name, value in feed.items()}

    def _cache_shapes(self, length: int) -> dict[int, Shape]:
        roles = self.model.predictor
        tensors = (self.program.graph.tensors[roles.signature.inputs[name]] for name in roles.caches)
        return {tensor.id: self._shape(tensor.shape, length) for tensor in tensors}

    def _shape(self, shape: Shape, length: int) -> Shape:
        context = self.model.decoder.context
        return tuple(length if self.is_cut_short and size == context else size for size in shape)

    def _reproduces(self, tokens: Tokens, expected: np.ndarray) -> bool:
        """Tell whether both ways to run give these logits. A model with other state than a KV cache fails here."""
        length = len(tokens)
        try:
            whole = self.program.run(self.passage_inputs(tokens))[self.program.output].reshape(expected.shape)
            caches = self.empty_caches(2, length)
            steps = [self.step(caches, tokens[[i, i]], i, length)[1] for i in range(length)]
        except (ValueError, IndexError, KeyError):  # a shape that the graph spells out, or state of another kind
            return False
        limit = _TOLERANCE * np.linalg.norm(expected)
        return all(np.linalg.norm(actual - expected) <= limit for actual in (whole, np.stack(steps)))


def _program(model: LanguageModel, graph: Graph) -> BatchedGraph:
    return BatchedGraph(in_floats(inline_composites(graph)), model.predictor.signature.subgraph, model.logits)
