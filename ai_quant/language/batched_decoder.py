"""Feed a decoder's batched program: all tokens of one passage at once, or one token each of many passages."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ai_quant.algorithms.products import reproducible
from ai_quant.data.tokens import as_mask, held_positions, seen_in
from ai_quant.errors import InterpreterError, listing
from ai_quant.language.batched import LAYER, BatchedGraph, Values
from ai_quant.language.batched_form import batched_form
from ai_quant.language.model import LanguageModel, Tokens
from ai_quant.language.stand_ins import widened
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Graph, Signature, Tensor
from ai_quant.litert.ops.composites import inline_composites
from ai_quant.litert.ops.decoder import cache_update
from ai_quant.pipeline.passes.expand import in_floats

_TRIAL_TOKENS = 5
_TOLERANCE = 1e-3  # of the logits' norm: far above float32's rounding, and far below any wrong kernel
_LOGITS_AT_ONCE = 1 << 24


class NoBatchedForm(Exception):
    """A decoder cannot be run in NumPy. The text says why."""


@dataclass(frozen=True, eq=False)
class BatchedDecoder:
    """The decode signature as a `BatchedGraph`."""

    model: LanguageModel
    program: BatchedGraph
    is_cut_short: bool  # its caches and masks can be just as long as the passage, which saves most of attention

    @classmethod
    def of(cls, model: LanguageModel, memory: int) -> "BatchedDecoder":
        """Return the batched form if it gives the logits that LiteRT gives. Otherwise raise `NoBatchedForm`."""
        if model.decoder.decode is None or model.decoder.context <= _TRIAL_TOKENS:
            raise NoBatchedForm("it has no decode signature with a KV cache")
        program = _program(model, model.graph)
        if lacking := dict.fromkeys(op.title for op in program.unsupported()):
            raise NoBatchedForm(f"ai_quant cannot compute its {listing(lacking)} itself")
        tokens = np.random.default_rng(0).integers(0, model.decoder.vocabulary, _TRIAL_TOKENS + 1, np.int32)
        short = model.for_tokens(len(tokens))
        samples = [sample for sample, _ in short.calls_scoring(tokens, np.arange(_TRIAL_TOKENS))]
        try:
            expected = np.concatenate(list(short.predict(samples, memory)))
        except InterpreterError as cause:
            raise NoBatchedForm(f"LiteRT cannot run it ({cause.reason})") from None
        for is_cut_short in (True, False):
            if (form := cls(model, program, is_cut_short))._reproduces(tokens[:-1], expected):
                return form
        raise NoBatchedForm("ai_quant does not compute the logits that LiteRT does, perhaps for a state of a new kind")

    def on(self, graph: Graph) -> "BatchedDecoder | None":
        """Return the same decoder in a simplified graph, or None if that has an op without a kernel."""
        program = _program(self.model, self.model.completed(graph))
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

    def logits(self, passage: Tokens, places: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the logits after the tokens at these places, a row at a time. The output layer runs only for them."""
        ops = self.program.ops
        head = max(number for number, op in enumerate(ops) if op.kind == LAYER)
        with reproducible():
            values = self.program.run(self.passage_inputs(passage), ops[:head])
        count = max(_LOGITS_AT_ONCE // self.model.decoder.vocabulary, 1)
        for first in range(0, len(places), count):
            chosen = places[first : first + count]
            rows = {i: value[chosen] if len(value) > 1 else value for i, value in values.items()}
            with reproducible():
                logits = self.program.run(rows, ops[head:])[self.program.output]
            yield from logits.reshape(len(chosen), 1, -1)

    def caches_at(self, passage: Tokens, starts: Iterable[int]) -> Iterator[Feed]:
        """Yield the model's own KV caches as they are once so many tokens of a passage have been read."""
        filled = self.empty_caches(1, len(passage))
        self.program.run(self.passage_inputs(passage) | filled)
        for start in starts:
            feed = {}
            for name in self.model.predictor.caches:
                tensor = self._tensor(self.signature.inputs[name])
                for axis in self._time_axes[tensor.id]:
                    held = held_positions(start - 1, tensor.shape[axis])
                    feed[name] = np.take(filled[tensor.id][0], np.maximum(held, 0), axis)
                    np.moveaxis(feed[name], axis, 0)[held < 0] = 0
            yield feed

    @cached_property
    def signature(self) -> Signature:
        """The decode signature within the program."""
        return _signature(self.model, self.program.graph)

    def _inputs(self, tokens: Tokens, positions: np.ndarray, length: int) -> Values:
        roles = self.model.predictor
        feed = self.model.feeds(roles, tokens[:, None], positions)
        for name in roles.masks:
            feed[name] = self._unrolled(feed[name], positions, length)
        return {self.signature.inputs[name]: value for name, value in feed.items()}

    def _unrolled(self, masks: np.ndarray, positions: np.ndarray, length: int) -> np.ndarray:
        """Return the masks for caches that hold each token at its position, even where the model's are rings."""
        own = int(self.model.predictor.is_split)  # the columns after the cache's, for the token itself
        ring = masks.shape[-1] - own
        columns = np.arange(self._length(length))
        ages = positions.reshape(-1, *(1,) * (masks.ndim - 1)) - own - columns
        is_seen = seen_in(masks[..., columns % ring]) & (ages >= 0) & (ages < ring)
        return as_mask(np.concatenate([is_seen, seen_in(masks[..., ring:])], -1), masks.dtype)

    def _cache_shapes(self, length: int) -> dict[int, Shape]:
        return {
            i: tuple(self._length(length) if axis in axes else size for axis, size in enumerate(self._tensor(i).shape))
            for i, axes in self._time_axes.items()
        }

    @cached_property
    def _time_axes(self) -> dict[int, list[int]]:
        """For each state, the axis along which it holds tokens if it is a KV cache, and otherwise none."""
        axes = {}
        for i in (self.signature.inputs[name] for name in self.model.predictor.caches):
            update = cache_update(self.program.graph, i)
            sizes = zip(self._tensor(i).shape, self._tensor(update.inputs[1]).shape if update else (), strict=False)
            axes[i] = [axis for axis, (whole, part) in enumerate(sizes) if whole > part]
        return axes

    def _tensor(self, tensor: int) -> Tensor:
        return self.program.graph.tensors[tensor]

    def _length(self, length: int) -> int:
        """Return the length of the KV caches for a passage. An axis of 1 would be taken for one that is repeated."""
        return max(length, 2) if self.is_cut_short else self.model.decoder.context

    def _reproduces(self, tokens: Tokens, expected: np.ndarray) -> bool:
        """Tell whether both ways to run give these logits. A model with state of an unknown kind fails here."""
        length = len(tokens)
        try:
            whole = np.concatenate(list(self.logits(tokens, np.arange(length))))
            caches = self.empty_caches(2, length)
            steps = [self.step(caches, tokens[[i, i]], i, length)[1] for i in range(length)]
            errors = [np.linalg.norm(actual - expected) for actual in (whole, np.stack(steps))]
        except (ValueError, IndexError, KeyError):  # a shape that the graph spells out, or state of another kind
            return False
        return all(error <= _TOLERANCE * np.linalg.norm(expected) for error in errors)


def _signature(model: LanguageModel, graph: Graph) -> Signature:
    return next(own for own in graph.entry_points if own.key == model.predictor.signature.key)


def _program(model: LanguageModel, graph: Graph) -> BatchedGraph:
    form = batched_form(widened(in_floats(inline_composites(graph))), model.predictor)
    signature = _signature(model, form)
    assert model.predictor.logits
    return BatchedGraph(form, signature.subgraph, signature.outputs[model.predictor.logits])
