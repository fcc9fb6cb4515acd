"""The one source of synthetic inputs: seeded calls of a model's signatures, from a maker for each input."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ai_quant.data.sources.synthetic.makers import Bounds, Maker, Turn, plain_maker
from ai_quant.data.tokens import attention_mask, positions
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.decoder import context_of
from ai_quant.litert.ops.inputs import Kind, input_roles
from ai_quant.litert.runtime.ports import signature_specs

_LEAST_FILLED = 0.3  # of a sequence with padding
_MOST_POSITIONS = 128  # that the calls of a decoder go through, before they start again
_PLAIN_BOUNDS = 0.1, 1  # on which logarithms, roots and quotients are finite


@dataclass(frozen=True, eq=False)
class SyntheticCalls:
    """The calls of some signatures, which take turns. Each pass gives the same ones."""

    graph: Graph
    makers: Mapping[str, Mapping[str, Maker]]  # by signature and input
    counts: Mapping[str, int]  # by signature
    is_text: bool = False  # masks are causal and nothing is padding, as in any model with a KV cache
    seed: int = 0

    @classmethod
    def plain(cls, graph: Graph, count: int = 1, ranges: Mapping[str, Bounds] | None = None) -> "SyntheticCalls":
        """Return calls that any model can run, at the shapes in its file. `ranges` bounds floats, by their labels."""
        roles = input_roles(graph)
        makers: dict[str, dict[str, Maker]] = {}
        for signature, spec in zip(graph.entry_points, signature_specs(graph), strict=True):
            makers[spec.key] = {}
            for name, i in signature.inputs.items():
                bounds = (ranges or {}).get(graph.tensors[i].label, _PLAIN_BOUNDS)
                makers[spec.key][name] = plain_maker(roles[i].kind, spec.inputs[name].zeros(), bounds)
        return cls(graph, makers, dict.fromkeys(makers, count))

    def __iter__(self) -> Iterator[Sample]:
        graph = self.graph
        random = np.random.default_rng(self.seed)
        is_text = self.is_text or any(graph.ops("DYNAMIC_UPDATE_SLICE"))
        contexts = {own.key: min(context_of(graph, own), _MOST_POSITIONS) for own in graph.entry_points if is_text}
        dtypes = {
            spec.key: {name: spec.inputs[name].zeros().dtype for name in self.makers[spec.key]}
            for spec in signature_specs(graph)
            if spec.key in self.makers
        }
        for number in range(max(self.counts.values(), default=0)):
            for key, makers in self.makers.items():
                if number >= self.counts[key]:
                    continue
                is_padded = number % 2 and not is_text
                turn = Turn(random, number, random.uniform(_LEAST_FILLED, 1) if is_padded else 1)
                feed = {name: maker.make(turn) for name, maker in makers.items()}
                if is_text:
                    feed |= _places(makers, dtypes[key], number, contexts[key])
                yield key, {name: np.asarray(values).astype(dtypes[key][name]) for name, values in feed.items()}


def _places(makers: Mapping[str, Maker], dtypes: Mapping[str, np.dtype], number: int, context: int) -> Feed:
    """Return the positions and masks of a decoder's call, which goes on where the one before it ended."""
    length = text_length(makers)
    start = number % max(context // length, 1) * length
    feed = {}
    for name, maker in makers.items():
        if maker.kind is Kind.POSITIONS:
            feed[name] = positions(maker.shape, start, length)
        elif maker.kind is Kind.MASK:
            feed[name] = attention_mask(maker.shape, dtypes[name], start, length)
    return feed


def text_length(makers: Mapping[str, Maker]) -> int:
    """Return the length of the run of tokens in one call, which is 1 in a model without any."""
    for kind in (Kind.TOKENS, Kind.EMBEDDINGS, Kind.POSITIONS):
        for shape in (maker.shape for maker in makers.values() if maker.kind is kind and maker.shape):
            return max(shape[-2 if kind is Kind.EMBEDDINGS else -1], 1)
    return 1
