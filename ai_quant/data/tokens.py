"""Make synthetic calls for a language model without samples: tokens, with positions and masks to suit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph, Signature, Tensor
from ai_quant.litert.ops.decoder import MASK, POSITION, vocabulary_of
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.numerics.mask_values import SYNTHETIC_MASK_VALUE

TOKENS = 8192  # in all
MAX_CALLS = 512  # of one signature, which limits one that takes a token at a time
_LENGTH = 128  # of a sequence, where the model leaves it open
_RESERVED = 100  # vocabularies start with their commonest tokens, but for about this many special ones and bytes


def synthetic_text(graph: Graph, state: StatePairs) -> tuple["_Calls", list[str]]:
    """Return seeded samples, which can be read more than once, and a warning if they are mere noise."""
    has_tokens = any(
        vocabulary_of(graph, name, i) for signature in graph.entry_points for name, i in signature.inputs.items()
    )
    warning = "the model takes no tokens, so its weights were fitted to noise; pass samples for a closer result"
    return _Calls(graph, state), [] if has_tokens else [warning]


@dataclass(frozen=True)
class _Calls:
    """The synthetic calls of every signature. Each pass gives the same ones."""

    graph: Graph
    state: StatePairs

    def __iter__(self) -> Iterator[Sample]:
        random = np.random.default_rng(0)
        for signature in self.graph.entry_points:
            yield from self._of_signature(signature, random)

    def _of_signature(self, signature: Signature, random: "np.random.Generator") -> Iterator[Sample]:
        graph = self.graph
        own_state = self.state.get(signature.key, {})
        inputs = {name: graph.tensors[i] for name, i in signature.inputs.items() if name not in own_state}
        vocabularies = {name: vocabulary_of(graph, name, tensor.id) for name, tensor in inputs.items()}
        sizes = {name: size for name, size in vocabularies.items() if size}
        leading = next((inputs[name] for name in sizes), None)
        shapes = {name: _open_shape(tensor, leading) for name, tensor in inputs.items()}
        sequences = [shapes[name] for name in sizes] or [
            shapes[name] for name, tensor in inputs.items() if POSITION.search(name) and not tensor.is_float
        ]
        widest = max((math.prod(shape[:-1]) for shape in shapes.values()), default=1)
        count = max(math.prod(sequences[0]) if sequences else widest, 1)
        length = max(sequences[0][-1], 1) if sequences and sequences[0] else 1
        windows = max(_context(graph, signature, inputs) // length, 1)
        ports = next(found.inputs for found in signature_specs(graph) if found.key == signature.key)
        calls = math.ceil(TOKENS / (count * len(graph.entry_points)))
        for call in range(min(calls, MAX_CALLS)):
            start = call % windows * length
            feed = {}
            for name, shape in shapes.items():
                kind = ports[name].zeros().dtype
                if name in sizes:
                    value = zipf_tokens(random, sizes[name], shape)
                elif MASK.search(name):
                    value = attention_mask(shape, kind, start, length)
                elif POSITION.search(name) and shape[-1:] == (length,):
                    value = np.broadcast_to(start + np.arange(length), shape)
                elif POSITION.search(name) and kind.kind != "f":
                    value = np.full(shape, start)
                else:
                    value = random.standard_normal(shape) if kind.kind == "f" else np.zeros(shape, kind)
                feed[name] = value.astype(kind)
            yield signature.key, feed


def _open_shape(tensor: Tensor, tokens: Tensor | None) -> tuple[int, ...]:
    """Return an input's shape, with a sequence of useful length if the model takes any."""
    if not (tokens and tokens.shape_signature and tokens.shape_signature[-1] == -1 and tensor.shape_signature):
        return tensor.shape
    shape = []
    for axis, (size, accepted) in enumerate(zip(tensor.shape, tensor.shape_signature, strict=True)):
        is_batch = axis == 0 and len(tensor.shape) > 1
        shape.append(_LENGTH if accepted == -1 and not is_batch else size)
    return tuple(shape)


def _context(graph: Graph, signature: Signature, inputs: dict[str, Tensor]) -> int:
    """Return how many positions a sequence may take: as many as the cache holds, or none past the first call."""
    updates = (op for op in graph.subgraphs[signature.subgraph].ops if op.kind == "DYNAMIC_UPDATE_SLICE")
    shapes = (zip(*(graph.tensors[i].shape for i in op.inputs[:2]), strict=True) for op in updates)
    limits = [whole for pairs in shapes for whole, part in pairs if whole > part]
    limits += [tensor.shape[-1] for name, tensor in inputs.items() if MASK.search(name) and tensor.shape]
    return min(*limits, _LENGTH) if limits else 0


def zipf_tokens(random: "np.random.Generator", size: int, shape: tuple[int, ...]) -> np.ndarray:
    """Draw token ids by Zipf's law: the chance of each falls as one over its rank."""
    ranks = _RESERVED * (1 + size / _RESERVED) ** random.random(shape) - _RESERVED
    return np.minimum(np.asarray(ranks, np.int64), size - 1)


def attention_mask(shape: tuple[int, ...], kind: np.dtype, start: int, length: int) -> np.ndarray:
    """Return a causal mask if it has a row for each position, or else ones, as for a sequence without padding."""
    if len(shape) < 3 or shape[-2] != length:
        return np.ones(shape)
    is_seen = np.broadcast_to(np.arange(shape[-1]) <= start + np.arange(length)[:, None], shape)
    return np.where(is_seen, 0.0, SYNTHETIC_MASK_VALUE) if kind.kind == "f" else is_seen
