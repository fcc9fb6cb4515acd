"""A language model with all that stands between a run of tokens and its calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ai_quant.data.tokens import attention_mask, ring_mask
from ai_quant.errors import DataError, listing
from ai_quant.language.short_caches import with_short_caches
from ai_quant.language.side_models import AUXILIARY_TYPE, EMBEDDER_TYPE, PER_LAYER_TYPE, SIDE_TYPES, SideModel
from ai_quant.language.stand_ins import widened, with_builtin_delta_rule, with_cache_updates
from ai_quant.language.tokenizer import sliding_window_of
from ai_quant.litert.model.calls import Feed, Sample, StatePairs
from ai_quant.litert.model.graph import Graph, Tensor
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.litert.ops.decoder import PARAMETERS, PER_LAYER, Decoder, Roles, find_decoder
from ai_quant.litert.ops.state import state_pairs
from ai_quant.litert.runtime.by_segment import run_by_segment
from ai_quant.pipeline.passes.expand import in_floats

DECODER_TYPE = "tf_lite_prefill_decode"
UNSCORED = -1

Tokens = np.ndarray  # int32, along one axis
ScoredCall = tuple[Sample, np.ndarray]  # with the token that follows each row of its logits, or UNSCORED


def open_main_model(model: ModelLike | ModelSource) -> ModelSource:
    """Open one model. A container stands for its only model, or for the decoder of a chat model."""
    source = ModelSource.open_whole(model)
    if not source.is_container:
        return source
    types = {section.model_type for section in source.container.models}
    is_chat_model = DECODER_TYPE in types and len(types) > 1 and LanguageModel.open(source)
    return source.select(DECODER_TYPE if is_chat_model else None)


def why_no_text(decoder: ModelSource) -> str | None:
    """Return why a container's decoder is no `LanguageModel`, unless it does not even look like one."""
    graph = read_model(decoder)
    signature = next(
        (own for own in graph.signatures if own.key.startswith("decode") and "logits" in own.outputs), None
    )
    if signature is None:
        return None
    names = [name for name in signature.inputs if name not in signature.outputs and not name.startswith("kv_cache")]
    return f"one of its inputs ({listing(names, 8)}) is unknown, or the section that feeds it is missing"


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """A decoder, with the container that may hold its embedders. Its graph writes its own caches."""

    source: ModelSource
    graph: Graph
    state: StatePairs
    decoder: Decoder
    is_dequantized: bool = False  # its weights and its embedders' are read as floats, however they are stored

    @classmethod
    def of(cls, source: ModelSource, graph: Graph, state: StatePairs) -> "LanguageModel | None":
        """Return the model as a language model, or None if it is none, or if tokens cannot reach it."""
        if auxiliary := SideModel.beside(source, AUXILIARY_TYPE):
            graph = with_cache_updates(graph, auxiliary.graph)
            state = state_pairs(graph)
        decoder = find_decoder(graph, state)
        if decoder is None:
            return None
        model = cls(source, graph, state, decoder)
        roles = model.predictor
        is_served = len(model.embedders) == len(roles.embeddings) and (
            not roles.is_split or (auxiliary and roles.positions)
        )
        return model if is_served else None

    @classmethod
    def open(cls, whole: ModelSource) -> "LanguageModel | None":
        """Return the language model of a container or of a model file, if it has one."""
        sources = [whole]
        if whole.is_container:
            sections = [section for section in whole.container.models if section.model_type not in SIDE_TYPES]
            named = [section for section in sections if section.model_type == DECODER_TYPE]
            sources = [whole.section(section) for section in named or sections]
        if len(sources) != 1:
            return None
        graph = read_model(sources[0])
        return cls.of(sources[0], graph, state_pairs(graph))

    def in_file(self, other: ModelSource) -> "LanguageModel":
        """Return the form of this model in another file. It has the same signatures, so it has the same roles."""
        source = other.select(self.source.selector) if other.is_container else other
        if source.whole is None:
            source = replace(source, whole=self.source.whole)  # a lone decoder reads the original's embeddings
        graph = self.completed(read_model(source))
        own = {signature.key: signature for signature in graph.entry_points}
        prefill, decode = (
            roles and replace(roles, signature=own[roles.signature.key])
            for roles in (self.decoder.prefill, self.decoder.decode)
        )
        return LanguageModel(source, graph, self.state, replace(self.decoder, prefill=prefill, decode=decode))

    def completed(self, graph: Graph) -> Graph:
        """Return another form of the decoder's section, with the updates of its caches if the section has none."""
        return with_cache_updates(graph, self._auxiliary.graph) if self._auxiliary else graph

    def dequantized(self) -> "LanguageModel":
        """Return the model that computes in float32 on the real values of its weights."""
        return replace(self, graph=widened(in_floats(self.graph)), is_dequantized=True)

    def for_tokens(self, count: int) -> "LanguageModel":
        """Return the model with caches for no more than so many tokens, as each call copies and reads all of them."""
        graph = with_short_caches(self.graph, self.decoder, count)
        return replace(self, graph=graph, decoder=replace(self.decoder, context=count)) if graph else self

    @property
    def predictor(self) -> Roles:
        """The signature whose logits count."""
        roles = self.decoder.decode or self.decoder.prefill
        assert roles
        return roles

    @property
    def logits(self) -> int:
        assert self.predictor.logits
        return self.predictor.signature.outputs[self.predictor.logits]

    @cached_property
    def runnable(self) -> Graph:
        """The graph as LiteRT's interpreter can run it."""
        return with_builtin_delta_rule(self.graph)

    @cached_property
    def embedders(self) -> dict[str, SideModel]:
        """The sections that turn tokens into embeddings, by the input that each feeds."""
        types = {name: PER_LAYER_TYPE if name == PER_LAYER else EMBEDDER_TYPE for name in self.predictor.embeddings}
        found = {name: SideModel.beside(self.source, own, self.is_dequantized) for name, own in types.items()}
        return {name: embedder for name, embedder in found.items() if embedder}

    def embed(self, name: str, tokens: Tokens) -> np.ndarray:
        """Return the row of each token for an input of embeddings."""
        embedder = self.embedders[name]
        signature = embedder.smallest
        if len(signature.inputs) != 1 or len(signature.outputs) != 1:
            raise DataError(
                f"{embedder.source.name}: it takes or gives more than one tensor; pass arrays, and not text"
            )
        rows = embedder.run(signature, next(iter(signature.outputs)), dict.fromkeys(signature.inputs, tokens))
        width = self.graph.tensors[self.predictor.signature.inputs[name]].size
        return rows.reshape(len(tokens), -1)[:, :width]

    def last_places(self, length: int, decoded: int) -> np.ndarray:
        """Return the places in a passage after which the next token is scored: the last, or without a cache all."""
        count = length - 1
        return np.arange(max(count - decoded, count // 2) if self.decoder.decode else 0, count)

    def calls(self, passage: Tokens, decoded: int) -> Iterator[ScoredCall]:
        """Yield the calls that read a passage as the runtime would: prefill, then its last tokens one at a time."""
        return self.calls_scoring(passage, self.last_places(len(passage), decoded))

    def calls_scoring(self, passage: Tokens, places: np.ndarray) -> Iterator[ScoredCall]:
        """Yield the calls that decode the tokens at these places, and prefill those between them.

        The last token is only predicted. A mask hides what earlier passages left in a KV cache.
        """
        prefill, decode = self.decoder.prefill, self.decoder.decode
        count = len(passage) - 1
        targets = np.full(count, UNSCORED, np.int32)
        targets[places] = passage[places + 1]
        if decode is None:
            assert prefill
            padded = np.pad(targets, (0, prefill.length - count), constant_values=UNSCORED)
            yield from zip(self._samples(prefill, passage[None, :-1], np.zeros(1, int)), [padded], strict=True)
            return
        read = 0
        for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            while prefill and read < run[0] and read + prefill.length <= self.decoder.context:
                stop = min(read + prefill.length, run[0])
                yield next(self._samples(prefill, passage[None, read:stop], np.array([read]))), targets[:0]
                read = stop
            decoded = np.arange(read, run[-1] + 1)
            yield from zip(self._samples(decode, passage[decoded, None], decoded), targets[decoded, None], strict=True)
            read = run[-1] + 1

    def last_samples(self, passage: Tokens) -> Iterator[Sample]:
        """Yield a call of each signature at the end of the context. Otherwise calibration would clip the positions."""
        for roles in (own for own in (self.decoder.prefill, self.decoder.decode) if own and self.decoder.decode):
            start = max(self.decoder.context - roles.length, 0)
            yield from self._samples(roles, np.resize(passage, (1, roles.length)), np.array([start]))

    def feeds(self, roles: Roles, tokens: Tokens, starts: np.ndarray) -> Feed:
        """Return the inputs but the state, for calls that each take a row of `tokens` from a position in `starts` on.

        The first axis of each value counts the calls. With one start, they share all but their tokens. Padding is as
        the exports look for it: their pad token, at positions that no longer rise.
        """
        tensors = self._inputs(roles)
        count = tokens.shape[1]
        is_token = np.arange(roles.length) < count
        padded = np.full((len(tokens), roles.length), self.decoder.pad_token, np.int32)
        padded[:, :count] = tokens
        positions = (starts[:, None] + np.arange(roles.length)) * is_token
        feed = {roles.text: padded} | {name: self.embed(name, padded.ravel()) for name in roles.embeddings}
        if roles.positions:
            feed[roles.positions] = np.stack([np.resize(row, tensors[roles.positions].size) for row in positions])
        if PARAMETERS in tensors:
            feed[PARAMETERS] = np.zeros((len(starts), tensors[PARAMETERS].size))
            feed[PARAMETERS][:, :3] = starts[:, None] + [0, count, count]
        for name in roles.paddings:
            size = tensors[name].size
            feed[name] = np.broadcast_to(is_token if size == roles.length else True, (len(starts), size))
        for name in roles.masks:
            feed[name] = self._masks(roles, name, starts, is_token)
        for name in roles.rotations:
            feed[name] = self._from_auxiliary(name, self.predictor, {"input_pos": positions.ravel()})
        shaped = {name: value.reshape(-1, *tensors[name].shape) for name, value in feed.items()}
        return {name: value.astype(_real_type(tensors[name]), copy=False) for name, value in shaped.items()}

    def predict(self, samples: Sequence[Sample], memory: int) -> Iterator[np.ndarray]:
        """Yield the logits of each call of the predictor. LiteRT runs as many layers at a time as the memory holds."""
        for inputs in run_by_segment(self.runnable, samples, self.state, {"logits": [self.logits]}, memory):
            if inputs.ready:
                yield from (rows.reshape(-1, self.decoder.vocabulary) for rows in inputs.floats.values(self.logits))

    def _samples(self, roles: Roles, tokens: Tokens, starts: np.ndarray) -> Iterator[Sample]:
        """Yield the same calls one by one. That at the start of a text also empties the state that no mask hides."""
        feeds, tensors = self.feeds(roles, tokens, starts), self._inputs(roles)
        for call, start in enumerate(starts):
            emptied = (name for name in self.decoder.recurrent if name in tensors and not start)
            feed = {name: np.zeros(tensors[name].shape, _real_type(tensors[name])) for name in emptied}
            yield roles.signature.key, feed | {name: np.asarray(values[call]) for name, values in feeds.items()}

    def _inputs(self, roles: Roles) -> dict[str, Tensor]:
        return {name: self.graph.tensors[i] for name, i in roles.signature.inputs.items()}

    def _masks(self, roles: Roles, name: str, starts: np.ndarray, is_token: np.ndarray) -> np.ndarray:
        tensor = self._inputs(roles)[name]
        shape, kind = tensor.shape, _real_type(tensor)
        if roles.is_split:
            masks = self._from_auxiliary(name, roles, {"time_step": starts, "valid_mask": is_token[None]})
            # The caches may have been cut short. The last columns are for the call's own tokens.
            return np.concatenate([masks[..., : shape[-1] - roles.length], masks[..., -roles.length :]], -1)
        if "local" in name and self.decoder.decode:
            ring = self._inputs(self.decoder.decode).get(name, tensor).shape[-1]
            return np.stack([ring_mask(shape, kind, start, ring, self._window or ring) for start in starts])
        return np.stack([attention_mask(shape, kind, start, roles.length) for start in starts])

    def _from_auxiliary(self, name: str, roles: Roles, feed: Feed) -> np.ndarray:
        assert self._auxiliary
        signature = self._auxiliary.giving(name, self._inputs(roles)[name].shape[:-1])
        if signature is None:
            raise DataError(f'{self._auxiliary.source.name}: it does not give "{name}"; pass arrays, and not text')
        return self._auxiliary.run(signature, name, feed)

    @cached_property
    def _auxiliary(self) -> SideModel | None:
        return SideModel.beside(self.source, AUXILIARY_TYPE) if self.predictor.is_split else None

    @cached_property
    def _window(self) -> int | None:
        """The sliding window by which LiteRT-LM fills a local mask."""
        return sliding_window_of(self.source.whole) if self.source.whole else None


def _real_type(tensor: Tensor) -> np.dtype:
    return np.dtype("float32" if tensor.is_quantized else tensor.dtype)
