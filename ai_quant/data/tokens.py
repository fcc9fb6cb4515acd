"""Made-up calls for a language model without samples: tokens, with the positions and masks that suit them."""

import math
import re
from collections.abc import Iterator

import numpy as np

from ai_quant.base.frozen import frozen
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.model.graph import Graph, Signature, Tensor
from ai_quant.runtime.ports import signature_specs

TOKENS = 8192  # in all
MAX_CALLS = 512  # of one signature, which limits one that takes a token at a time
_LENGTH = 128  # of a sequence, where the model leaves it open
_RESERVED = 100  # vocabularies start with their commonest tokens, but for about this many special ones and bytes
_MASKED = -1e9
_LOOKUPS = {"EMBEDDING_LOOKUP": 0, "GATHER": 1, "GATHER_ND": 1}  # the position of the indices
_MAX_STEPS_TO_TABLE = 8
_POSITION, _MASK, _SEGMENT = (re.compile(p, re.I) for p in ("pos|offset|index", "mask", "type|segment"))


def synthetic_text(graph: Graph, state: StatePairs) -> tuple["_Calls", list[str]]:
    """Seeded samples, which can be read more than once, and a warning if they are mere noise."""
    has_tokens = any(_vocabulary(graph, name, i) for entry in graph.entries for name, i in entry.inputs.items())
    warning = "the model takes no tokens, so its weights were fitted to noise; pass samples for a closer result"
    return _Calls(graph, state), [] if has_tokens else [warning]


@frozen
class _Calls:
    graph: Graph
    state: StatePairs

    def __iter__(self) -> Iterator[Sample]:
        random = np.random.default_rng(0)
        for entry in self.graph.entries:
            yield from self._of_entry(entry, random)

    def _of_entry(self, entry: Signature, random: "np.random.Generator") -> Iterator[Sample]:
        graph, own_state = self.graph, self.state.get(entry.key, {})
        inputs = {name: graph.tensors[i] for name, i in entry.inputs.items() if name not in own_state}
        sizes = {name: size for name, tensor in inputs.items() if (size := _vocabulary(graph, name, tensor.id))}
        leading = next((inputs[name] for name in sizes), None)
        shapes = {name: _open_shape(tensor, leading) for name, tensor in inputs.items()}
        sequences = [shapes[name] for name in sizes] or [
            shapes[name] for name, tensor in inputs.items() if _POSITION.search(name) and not tensor.is_float
        ]
        widest = max((math.prod(shape[:-1]) for shape in shapes.values()), default=1)
        count = max(math.prod(sequences[0]) if sequences else widest, 1)
        length = max(sequences[0][-1], 1) if sequences and sequences[0] else 1
        windows = max(_context(graph, entry, inputs) // length, 1)
        ports = next(found.inputs for found in signature_specs(graph) if found.key == entry.key)
        for call in range(min(-(-TOKENS // (count * len(graph.entries))), MAX_CALLS)):
            start, feed = call % windows * length, {}
            for name, shape in shapes.items():
                kind = ports[name].zeros().dtype
                if name in sizes:
                    value = _tokens(random, sizes[name], shape)
                elif _MASK.search(name):
                    value = _mask(shape, kind, start, length)
                elif _POSITION.search(name) and shape[-1:] == (length,):
                    value = np.broadcast_to(start + np.arange(length), shape)
                elif _POSITION.search(name) and kind.kind != "f":
                    value = np.full(shape, start)
                else:
                    value = random.standard_normal(shape) if kind.kind == "f" else np.zeros(shape, kind)
                feed[name] = value.astype(kind)
            yield entry.key, feed


def _vocabulary(graph: Graph, name: str, tensor: int) -> int:
    """The rows of the smallest table that an input of tokens indexes, or 0 for any other input."""
    if graph.tensors[tensor].dtype not in ("int32", "int64") or any(
        p.search(name) for p in (_POSITION, _MASK, _SEGMENT)
    ):
        return 0
    reached = {tensor}
    for _ in range(_MAX_STEPS_TO_TABLE):
        readers = [op for i in reached for op in graph.consumers(i) if op.kind != "SHAPE"]
        lookups = [op for op in readers if op.kind in _LOOKUPS and op.inputs[_LOOKUPS[op.kind]] in reached]
        if tables := [graph.tensors[op.inputs[1 - _LOOKUPS[op.kind]]].shape for op in lookups]:
            return min(shape[0] if shape else 0 for shape in tables)
        reached = {i for op in readers for i in op.outputs if not graph.tensors[i].is_float}
    return 0


def _open_shape(tensor: Tensor, tokens: Tensor | None) -> tuple[int, ...]:
    """Its shape, with a sequence of useful length if the model takes any."""
    if not (tokens and tokens.shape_signature and tokens.shape_signature[-1] == -1 and tensor.shape_signature):
        return tensor.shape
    sizes = zip(tensor.shape, tensor.shape_signature, strict=True)
    is_batch = [len(tensor.shape) > 1, *[False] * (len(tensor.shape) - 1)]
    return tuple(
        _LENGTH if free == -1 and not batch else size for (size, free), batch in zip(sizes, is_batch, strict=True)
    )


def _context(graph: Graph, entry: Signature, inputs: dict[str, Tensor]) -> int:
    """How many positions a sequence may take: as many as the cache holds, or none past the first call."""
    updates = (op for op in graph.subgraphs[entry.subgraph].ops if op.kind == "DYNAMIC_UPDATE_SLICE")
    shapes = (zip(*(graph.tensors[i].shape for i in op.inputs[:2]), strict=True) for op in updates)
    limits = [whole for pairs in shapes for whole, part in pairs if whole > part]
    limits += [tensor.shape[-1] for name, tensor in inputs.items() if _MASK.search(name) and tensor.shape]
    return min(*limits, _LENGTH) if limits else 0


def _tokens(random: "np.random.Generator", size: int, shape: tuple[int, ...]) -> np.ndarray:
    """Ids by Zipf's law: the chance of each falls as one over its rank."""
    ranks = _RESERVED * (1 + size / _RESERVED) ** random.random(shape) - _RESERVED
    return np.minimum(np.asarray(ranks, np.int64), size - 1)


def _mask(shape: tuple[int, ...], kind: np.dtype, start: int, length: int) -> np.ndarray:
    """Causal where it has a row for each position, and otherwise all ones, as for a sequence without padding."""
    if len(shape) < 3 or shape[-2] != length:
        return np.ones(shape)
    is_seen = np.broadcast_to(np.arange(shape[-1]) <= start + np.arange(length)[:, None], shape)
    return np.where(is_seen, 0.0, _MASKED) if kind.kind == "f" else is_seen
