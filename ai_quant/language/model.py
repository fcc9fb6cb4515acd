"""A language model with all that stands between a run of tokens and its calls."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ai_quant.data.tokens import attention_mask
from ai_quant.errors import DataError
from ai_quant.language.batched import BatchedGraph
from ai_quant.litert.model.calls import Feed, Sample, StatePairs
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.litert.ops.decoder import Decoder, Roles, find_decoder
from ai_quant.litert.ops.state import state_pairs
from ai_quant.litert.runtime.by_segment import run_by_segment
from ai_quant.litert.runtime.limits import run_seconds
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.session import Session
from ai_quant.litert.runtime.worker import in_child
from ai_quant.pipeline.passes.expand import in_floats

DECODER_TYPE, EMBEDDER_TYPE = "tf_lite_prefill_decode", "tf_lite_embedder"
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


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """A decoder, with the container that may hold its embedder."""

    source: ModelSource
    graph: Graph
    state: StatePairs
    decoder: Decoder
    is_dequantized: bool = False  # its weights and its embedder's are read as floats, however they are stored

    @classmethod
    def of(cls, source: ModelSource, graph: Graph, state: StatePairs) -> "LanguageModel | None":
        """Return the model as a language model, or None if it is none, or if tokens cannot reach it."""
        decoder = find_decoder(graph, state)
        if decoder is None:
            return None
        model = cls(source, graph, state, decoder)
        return None if model.predictor.takes_embeddings and model.embedder is None else model

    @classmethod
    def open(cls, whole: ModelSource) -> "LanguageModel | None":
        """Return the language model of a container or of a model file, if it has one."""
        sources = [whole]
        if whole.is_container:
            sections = [section for section in whole.container.models if section.model_type != EMBEDDER_TYPE]
            named = [section for section in sections if section.model_type == DECODER_TYPE]
            sources = [whole.section(section) for section in named or sections]
        if len(sources) != 1:
            return None
        graph = read_model(sources[0])
        return cls.of(sources[0], graph, state_pairs(graph))

    def dequantized(self) -> "LanguageModel":
        """Return the model that computes in floats on the real values of its weights."""
        return replace(self, graph=in_floats(self.graph), is_dequantized=True)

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
    def embedder(self) -> ModelSource | None:
        """The section that turns tokens into embeddings, if the decoder does not."""
        whole = self.source.whole
        sections = whole.container.models if whole else []
        return next((whole.section(s) for s in sections if whole and s.model_type == EMBEDDER_TYPE), None)

    def embed(self, tokens: Tokens) -> np.ndarray:
        """Return what the decoder takes for each token: the token itself, or the embedder's row."""
        if not self.predictor.takes_embeddings:
            return tokens
        assert self.embedder
        specs = signature_specs(self.embedder_graph)
        spec = next(own for own in specs if own.key == self._embedder_signature.key)
        if len(spec.inputs) != 1 or len(spec.outputs) != 1:
            raise DataError(f"{self.embedder.name}: it takes or gives more than one tensor; pass arrays, and not text")
        ((name, port),) = spec.inputs.items()
        program = self._embedder_program
        if program and math.prod(port.shape) == 1:
            (source,) = self.embedder_graph.subgraphs[self._embedder_signature.subgraph].inputs
            return program.run({source: tokens.reshape(-1, *port.shape)})[program.output].reshape(len(tokens), -1)
        runnable = self.embedder.runnable

        def look_up(_: Iterator[None]) -> np.ndarray:
            session = Session(runnable, specs, xnnpack=False)
            results = (session.run(spec.key, {name: np.full(port.shape, token, port.dtype)}) for token in tokens)
            return np.stack([rows.reshape(-1, rows.shape[-1])[0] for result in results for rows in result.values()])

        return in_child(look_up, seconds=run_seconds())

    def calls(self, passage: Tokens, decoded: int) -> Iterator[ScoredCall]:
        """Yield the calls that read a passage as the runtime would: prefill, then its last tokens one at a time.

        The last token is only predicted. A mask hides what earlier passages left in the cache.
        """
        prefill, decode = self.decoder.prefill, self.decoder.decode
        text = self.embed(passage[:-1])
        if decode is None:
            assert prefill
            targets = np.pad(passage[1:], (0, prefill.length - len(text)), constant_values=UNSCORED)
            yield (prefill.signature.key, self.feed(prefill, text, 0)), targets
            return
        read = 0
        wanted = max(len(text) - decoded, len(text) // 2)
        while prefill and read < wanted and read + prefill.length <= self.decoder.context:
            stop = min(read + prefill.length, wanted)
            yield (prefill.signature.key, self.feed(prefill, text[read:stop], read)), np.zeros(0, np.int32)
            read = stop
        for position in range(read, len(text)):
            feed = self.feed(decode, text[position : position + 1], position)
            yield (decode.signature.key, feed), passage[position + 1 : position + 2]

    def feed(self, roles: Roles, text: np.ndarray, start: int) -> Feed:
        """Return the inputs of one call but its caches. Zeros fill it up, and no earlier token attends to them."""
        tensors = {name: self.graph.tensors[i] for name, i in roles.signature.inputs.items()}
        padding = np.zeros((roles.length - len(text), *text.shape[1:]), text.dtype)
        feed = {roles.text: np.concatenate([text, padding]).reshape(tensors[roles.text].shape)}
        if roles.positions:
            positions = tensors[roles.positions]
            feed[roles.positions] = np.resize(start + np.arange(roles.length), positions.shape)
        for name in roles.masks:
            feed[name] = attention_mask(tensors[name].shape, self._real_type(roles, name), start, roles.length)
        return {name: value.astype(self._real_type(roles, name)) for name, value in feed.items()}

    def predict(self, samples: Sequence[Sample], memory: int) -> Iterator[np.ndarray]:
        """Yield the logits of each call of the predictor. LiteRT runs as many layers at a time as the memory holds."""
        for inputs in run_by_segment(self.graph, samples, self.state, {"logits": [self.logits]}, memory):
            if inputs.ready:
                yield from (rows.reshape(-1, self.decoder.vocabulary) for rows in inputs.floats.values(self.logits))

    @cached_property
    def _embedder_signature(self) -> Signature:
        """The embedder's signature that takes the fewest tokens."""
        graph = self.embedder_graph
        return min(graph.entry_points, key=lambda own: sum(graph.tensors[i].size for i in own.inputs.values()))

    @cached_property
    def _embedder_program(self) -> BatchedGraph | None:
        """A float embedder in NumPy, which spares each step of writing text a child process."""
        signature = self._embedder_signature
        graph = in_floats(self.embedder_graph) if self.is_dequantized else self.embedder_graph
        program = BatchedGraph(graph, signature.subgraph, next(iter(signature.outputs.values())))
        return None if program.unsupported() else program

    def _real_type(self, roles: Roles, name: str) -> np.dtype:
        tensor = self.graph.tensors[roles.signature.inputs[name]]
        return np.dtype("float32" if tensor.is_quantized else tensor.dtype)

    @cached_property
    def embedder_graph(self) -> Graph:
        assert self.embedder
        return read_model(self.embedder)
