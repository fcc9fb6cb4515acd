"""Text as the data of a language model: the user's and the model's own, as passages of tokens."""

import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightRequest
from ai_quant.base.children import give_back_freed_memory
from ai_quant.base.files import PathLike
from ai_quant.data.sources.base import names_synthetic
from ai_quant.data.sources.text import TextFile
from ai_quant.data.subset import evenly
from ai_quant.errors import DataError, InterpreterError
from ai_quant.language import check_text
from ai_quant.language.batched_decoder import BatchedDecoder, NoBatchedForm
from ai_quant.language.cache_ranges import cache_ranges
from ai_quant.language.documents import Document, is_text, read_documents
from ai_quant.language.fit import DecoderFit, memory_for, token_count
from ai_quant.language.model import LanguageModel, Tokens
from ai_quant.language.own_text import joined_prompts, write_passages
from ai_quant.language.resuming import Journals
from ai_quant.language.side_models import SideModel
from ai_quant.language.tokenizer import Tokenizer, tokenizer_of_container, tokenizer_of_path
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.kv_cache import CacheRanges
from ai_quant.pipeline.reconstruction.round_budget import RoundBudget
from ai_quant.recipes.settings import Settings

LENGTH = 256  # of a passage of the user's text
MOST_TOKENS = 1 << 15  # of the user's text that are used; a longer one is sampled evenly
HELD_OUT_PASSAGES = 4
_LEAST_TOKENS = 1024  # of a fit, however little memory it has
_HELD_OUT_ONE_IN = 8
_DECODED = 16  # calls of decode for each passage, where calls are the samples
_CACHE_TOKENS = 1024  # of the user's text, on which the ranges of an int8 cache are measured
_CHARACTERS_PER_PIECE = 1 << 14  # a longer text is cut up, so that only the pieces that are used are tokenized


@dataclass(eq=False)
class Text:
    """The text for one model, and so its `Driver`. Without a `path` there is only what the model writes itself."""

    model: LanguageModel
    memory: int
    path: PathLike | None = None
    warnings: list[str] = field(default_factory=list)
    why_not_batched: str = "ai_quant cannot compute one of its ops itself"
    _written: dict[int, list[Tokens]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, model: LanguageModel | None, data: Any, memory: int) -> "Text | None":
        """Return the text that `data` stands for, or None if it is arrays or the model is no language model."""
        if model is None:
            return None
        if data is None or names_synthetic(data):
            return cls(model, memory)
        # Where there is no tokenizer, a .txt file can be a table of tokens for a model that takes whole passages.
        may_be_table = not (model.source.whole or model.decoder.decode or isinstance(data, TextFile))
        return cls(model, memory, data) if is_text(data) and not may_be_table else None

    @property
    def name(self) -> str:
        return "the built-in text" if self.path is None else os.fspath(self.path)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The one that the user named, or else the container's. Only the user's own text cannot do without."""
        named = self.path.tokenizer if isinstance(self.path, TextFile) else None
        whole = self.model.source.whole
        try:
            tokenizer = tokenizer_of_path(named) if named else None
            if tokenizer is None and whole:
                tokenizer = tokenizer_of_container(whole)
        except DataError as cause:
            if self.path is not None:
                raise
            self.warnings.append(f"the result is not measured on text: {cause}")
            return None
        if tokenizer is None and self.path is not None:
            raise DataError(
                f"{self.name}: {self.model.source.name} has no tokenizer to read it with; name a tokenizer.json "
                "or a SentencePiece model (--tokenizer, or TextFile(path, tokenizer=...))"
            )
        return tokenizer

    @cached_property
    def batched(self) -> BatchedDecoder | None:
        """The decoder in NumPy. If it has no such form, `why_not_batched` says why."""
        try:
            return BatchedDecoder.of(self._in_floats, self.memory)
        except NoBatchedForm as cause:
            self.why_not_batched = str(cause)
            return None

    @property
    def reference(self) -> BatchedDecoder | LanguageModel:
        """What gives the original's logits most quickly."""
        return self.batched or self._in_floats

    @cached_property
    def runs_in_litert(self) -> bool:
        """Whether LiteRT can run the original, with built-in ops for those of LiteRT-LM that are known."""
        try:
            calls = self._in_floats.calls(np.zeros(2, np.int32), 1)
            return bool(self.batched or list(self._in_floats.predict([sample for sample, _ in calls], self.memory)))
        except InterpreterError:
            return False

    @cached_property
    def _in_floats(self) -> LanguageModel:
        return self.model.dequantized()

    @cached_property
    def cache_ranges(self) -> CacheRanges | None:
        passages = [*joined_prompts(self.tokenizer, self.model.decoder), *spread(self.for_fitting, _CACHE_TOKENS)]
        return cache_ranges(self.batched, passages) if self.batched else None

    @cached_property
    def passages(self) -> list[Tokens]:
        """All passages of the user's text."""
        if self.path is None:
            return []
        passages = self._cut(read_documents(self.path))
        if not passages:
            raise DataError(f"{self.name}: it has fewer than two tokens; give more text, or none")
        return passages

    @property
    def for_fitting(self) -> list[Tokens]:
        """The user's passages that are not held out."""
        return [passage for number, passage in enumerate(self.passages) if number not in self._held_out]

    @property
    def holds_out(self) -> bool:
        """Whether the user's text is long enough to keep some of it for the check."""
        return bool(self._held_out)

    def for_checking(self) -> tuple[str, list[Tokens]]:
        """Return passages that no fit sees, with their name. They are built in if the user's text is too short."""
        if self._held_out:
            return f"held-out parts of {self.name}", [self.passages[number] for number in self._held_out]
        if self.tokenizer is None:
            return "", []
        return "built-in text", [self._cut([passage])[0] for passage in check_text.PASSAGES]

    @cached_property
    def journals(self) -> Journals:
        return Journals(self.model.source)

    def for_effort(self, batched: BatchedDecoder, has_few_bits: bool, settings: Settings) -> list[Tokens]:
        """Return the passages of a fit. If the memory holds fewer than the effort asks for, a warning says so."""
        wanted = token_count(has_few_bits, settings.effort)
        tokens = min(wanted, max(settings.fit_memory // memory_for(batched.program, 1), _LEAST_TOKENS))
        warning = (
            f"for lack of memory, the fit read {tokens:,} tokens in place of {wanted:,}, which is less accurate; "
            f"--memory {math.ceil(memory_for(batched.program, wanted) / 1e6)}MB holds them all"
        )
        if tokens < wanted and warning not in self.warnings:
            self.warnings.append(warning)
        return self._mixed(tokens, settings.fit_memory)

    def _mixed(self, tokens: int, memory: int) -> list[Tokens]:
        """Return passages of about so many tokens: up to half are the user's, and the model writes the rest."""
        assert self.batched
        given = spread(self.for_fitting, tokens // 2)
        missing = tokens - sum(map(len, given))
        if missing not in self._written:
            self._written[missing] = write_passages(self.batched, self.tokenizer, missing, memory, self.journals)
            give_back_freed_memory()
        return [*given, *self._written[missing]]

    @property
    def usual_recipe(self) -> str | None:
        return "llm_wi8" if self.model.decoder.decode else None

    @property
    def calls(self) -> Callable[[], Iterator[Sample]] | None:
        return self.samples if self.path else None

    def fit(
        self, graph: Graph, requests: Mapping[Hashable, WeightRequest], settings: Settings, budget: RoundBudget
    ) -> dict[Hashable, Encoding] | None:
        """Fit the layers in the decoder's batched form. If it has none, a warning says what is done instead."""
        batched = self.batched and self.batched.on(graph)
        if batched is None:
            if not self.model.decoder.decode:
                return None
            can_fit = self.runs_in_litert and self.model.runnable is self.model.graph
            how = f"fitted one by one, on {self.name if self.path else 'random tokens'}" if can_fit else "only rounded"
            why = self.why_not_batched
            self.warnings.append(f"the layers are {how}, which is less accurate than the full fit, as {why}")
            return None if can_fit else {}
        has_few_bits = any(request.format.dtype != "int8" for request in requests.values())
        passages = self.for_effort(batched, has_few_bits, settings)
        encodings = DecoderFit(batched, passages, requests).run(budget, self.journals, settings.to_json())
        give_back_freed_memory()
        return encodings

    def samples(self) -> Iterator[Sample]:
        """Yield the prefill and decode calls that read the passages for fitting."""
        if not self.model.predictor.is_split:
            return itertools.chain(
                self.model.last_samples(self.for_fitting[0]), self.samples_of(self.for_fitting, _DECODED)
            )
        # Each call brings its own caches.
        count = self.memory // (_DECODED * self.batched.cache_bytes(self.model.decoder.context)) if self.batched else 0
        return self.samples_of(evenly(self.for_fitting, max(count, 1)), _DECODED if count else 2)

    def samples_of(self, passages: Sequence[Tokens], decoded: int) -> Iterator[Sample]:
        """Yield calls of the signatures in the file, which decode so many tokens at the end of each passage."""
        for passage in passages:
            samples = [sample for sample, _ in self.model.calls(passage, decoded)]
            yield from self._with_caches(passage, samples) if self.model.predictor.is_split else samples

    def _with_caches(self, passage: Tokens, samples: list[Sample]) -> Iterator[Sample]:
        """Yield calls for a decoder whose caches another model writes: with those, and without that one's inputs."""
        roles = self.model.predictor
        starts = [int(feed[roles.positions or ""].flat[0]) for _, feed in samples]
        caches = self.batched.caches_at(passage, starts) if self.batched else ({} for _ in samples)
        for (key, feed), own in zip(samples, caches, strict=True):
            yield key, own | {name: feed[name] for name in feed if name not in (roles.positions, *roles.paddings)}

    def embedder_samples(self, embedder: SideModel) -> Iterator[Sample]:
        """Yield calls of an embedder's signatures, with the tokens of the passages for fitting."""
        graph = embedder.graph
        tokens = np.unique(np.concatenate(self.for_fitting))
        for signature in graph.entry_points:
            inputs = {name: graph.tensors[i] for name, i in signature.inputs.items()}
            for start in range(0, len(tokens), max(tensor.size for tensor in inputs.values())):
                yield signature.key, {name: np.resize(tokens[start:], own.shape) for name, own in inputs.items()}

    @cached_property
    def _held_out(self) -> list[int]:
        """The numbers of the passages that are kept for the check, from the middle of equal parts of the text."""
        total = len(self.passages)
        count = min(HELD_OUT_PASSAGES, (total + _HELD_OUT_ONE_IN // 2) // _HELD_OUT_ONE_IN)
        return [(2 * part + 1) * total // (2 * count) for part in range(count)]

    def _cut(self, documents: list[Document]) -> list[Tokens]:
        """Tokenize documents, spread over all if they are many, and cut them into passages. Short ones are joined."""
        assert self.tokenizer
        pieces: list[Document] = []
        for document in documents:
            if isinstance(document, str):
                starts = range(0, len(document), _CHARACTERS_PER_PIECE)
                pieces += [document[start : start + _CHARACTERS_PER_PIECE] for start in starts]
            else:
                pieces.append(document)
        chosen: dict[int, list[int]] = {}
        total = 0
        for number in np.random.default_rng(0).permutation(len(pieces)).tolist():
            chosen[number] = self.tokenizer.tokens(pieces[number])
            total += len(chosen[number])
            if total >= MOST_TOKENS:
                break
        tokens = np.array([token for number in sorted(chosen) for token in chosen[number]], np.int32)
        vocabulary = self.model.decoder.vocabulary
        if tokens.max(initial=0) >= vocabulary:
            raise DataError(
                f"{self.tokenizer.name}: it gives the token {tokens.max()}, and the model has only {vocabulary}; "
                "name the model's own tokenizer"
            )
        length = min(LENGTH, self.model.decoder.context)
        passages = [tokens[start : start + length] for start in range(0, len(tokens) - 1, length)]
        return spread(passages, MOST_TOKENS)


def spread(passages: list[Tokens], tokens: int) -> list[Tokens]:
    """Return evenly spaced passages with about so many tokens in all, or all of them if they have fewer."""
    total = sum(map(len, passages))
    if total <= tokens:
        return passages
    return evenly(passages, max(len(passages) * tokens // total, 1))
