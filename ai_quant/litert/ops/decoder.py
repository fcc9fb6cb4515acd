"""The roles in a language model's signatures: tokens, positions, masks, KV caches and logits, in prefill and decode."""

import math
import re
from dataclasses import dataclass

from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import ABSENT, Graph, Signature

POSITION = re.compile("pos|offset|index", re.IGNORECASE)
MASK = re.compile("mask", re.IGNORECASE)
_SEGMENT = re.compile("type|segment", re.IGNORECASE)
_LOOKUPS = {"EMBEDDING_LOOKUP": 0, "GATHER": 1, "GATHER_ND": 1}  # the position of the indices
_MAX_STEPS_TO_TABLE = 8
_LEAST_MAGIC_SIZE = 11


@dataclass(frozen=True)
class Roles:
    """What the inputs and outputs of one signature are, by name."""

    signature: Signature
    text: str  # the input that takes tokens, or their embeddings
    takes_embeddings: bool
    length: int  # of the run of tokens in one call
    positions: str | None
    masks: tuple[str, ...]
    caches: tuple[str, ...]
    logits: str | None


@dataclass(frozen=True)
class Decoder:
    """A language model. One with a KV cache has `decode`. One without has only `prefill`, which then gives logits."""

    prefill: Roles | None
    decode: Roles | None
    vocabulary: int
    context: int  # the most tokens that it can attend to


def find_decoder(graph: Graph, state: StatePairs) -> Decoder | None:
    """Return the signatures that predict the next token, or None if the model is no language model."""
    candidates = (_roles(graph, signature, tuple(state.get(signature.key, ()))) for signature in graph.entry_points)
    found = [roles for roles in candidates if roles]
    decode = next((roles for roles in found if roles.length == 1 and roles.caches and roles.logits), None)
    if decode:
        prefills = [roles for roles in found if roles.length > 1 and roles.caches]
        prefill = min(prefills, key=lambda roles: abs(roles.length - 128), default=None)
        return Decoder(prefill, decode, _logit_count(graph, decode), _context(graph, decode))
    for roles in found:
        if roles.logits and roles.length > 1 and not roles.caches and not roles.takes_embeddings:
            width = _logit_count(graph, roles)
            has_all_rows = graph.tensors[roles.signature.outputs[roles.logits]].size == width * roles.length
            if has_all_rows and width == vocabulary_of(graph, roles.text, roles.signature.inputs[roles.text]):
                return Decoder(roles, None, width, roles.length)
    return None


def vocabulary_of(graph: Graph, name: str, tensor: int) -> int:
    """Return the rows of the smallest table that an input of tokens indexes, or 0 for any other input."""
    has_other_role = any(pattern.search(name) for pattern in (POSITION, MASK, _SEGMENT))
    if has_other_role or graph.tensors[tensor].dtype not in ("int32", "int64"):
        return 0
    reached = {tensor}
    for _ in range(_MAX_STEPS_TO_TABLE):
        readers = [op for i in reached for op in graph.consumers(i) if op.kind != "SHAPE"]
        lookups = [op for op in readers if op.kind in _LOOKUPS and op.input(_LOOKUPS[op.kind]) in reached]
        tables = [graph.tensors[i].shape for op in lookups if (i := op.input(1 - _LOOKUPS[op.kind])) != ABSENT]
        if tables:
            return min(shape[0] if shape else 0 for shape in tables)
        reached = {i for op in readers for i in op.outputs if i != ABSENT and not graph.tensors[i].is_float}
    return 0


def magic_sizes(graph: Graph) -> set[int]:
    """Return the sizes that LiteRT-LM replaces as it loads a model: primes of 11 or more, on certain axes."""
    sizes: list[int] = []
    for signature in graph.signatures:
        is_prefill = signature.key.startswith("prefill")
        is_decode = signature.key.startswith("decode")
        for name, tensor in signature.inputs.items():
            if ("mask" in name and (is_prefill or is_decode)) or ("pos" in name and is_prefill):
                sizes += graph.tensors[tensor].shape[-1:]
        for name, tensor in signature.outputs.items():
            if "logits" in name and is_decode:
                sizes += graph.tensors[tensor].shape[:1]
    return {size for size in sizes if size >= _LEAST_MAGIC_SIZE and _is_prime(size)}


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _roles(graph: Graph, signature: Signature, caches: tuple[str, ...]) -> Roles | None:
    """Return the roles in a signature, or None if it takes no text, or has an input of another role."""
    inputs = {name: graph.tensors[i] for name, i in signature.inputs.items() if name not in caches}
    masks = tuple(name for name in inputs if MASK.search(name))
    positions = next((name for name in inputs if POSITION.search(name) and name not in masks), None)
    others = [name for name in inputs if name not in masks and name != positions]
    if len(others) != 1:
        return None
    text = inputs[others[0]]
    takes_embeddings = "embed" in others[0].lower() and len(text.shape) > 1
    if not takes_embeddings and not vocabulary_of(graph, others[0], text.id):
        return None
    shape = text.shape[:-1] if takes_embeddings else text.shape
    if not shape or math.prod(shape) != shape[-1]:
        return None
    named = [name for name in signature.outputs if "logits" in name.lower()]
    if not named and len(signature.outputs) == 1 and not caches:
        named = list(signature.outputs)
    logits = next((name for name in named if graph.tensors[signature.outputs[name]].shape), None)
    return Roles(signature, others[0], takes_embeddings, shape[-1], positions, masks, caches, logits)


def _logit_count(graph: Graph, roles: Roles) -> int:
    assert roles.logits
    return graph.tensors[roles.signature.outputs[roles.logits]].shape[-1]


def _context(graph: Graph, decode: Roles) -> int:
    """Return the length of the masks, or without one the axis along which the KV cache is updated."""
    shapes = [graph.tensors[decode.signature.inputs[name]].shape for name in decode.masks]
    lengths = [shape[-1] for shape in shapes if shape]
    if not lengths:
        for op in graph.subgraphs[decode.signature.subgraph].ops:
            if op.kind == "DYNAMIC_UPDATE_SLICE":
                axes = zip(*(graph.tensors[i].shape for i in op.inputs[:2]), strict=True)
                lengths += [whole for whole, part in axes if whole > part]
    return min(lengths, default=1)
