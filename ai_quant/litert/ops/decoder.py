"""The roles in a language model's signatures: tokens, positions, masks, KV caches and logits, in prefill and decode."""

import math
from dataclasses import dataclass

from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.ops.inputs import TEXT_KINDS, Kind, input_roles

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
        return Decoder(prefill, decode, _logit_count(graph, decode), context_of(graph, decode.signature))
    for roles in found:
        if roles.logits and roles.length > 1 and not roles.caches and not roles.takes_embeddings:
            width = _logit_count(graph, roles)
            has_all_rows = graph.tensors[roles.signature.outputs[roles.logits]].size == width * roles.length
            if has_all_rows and width == input_roles(graph)[roles.signature.inputs[roles.text]].vocabulary:
                return Decoder(roles, None, width, roles.length)
    return None


def context_of(graph: Graph, signature: Signature) -> int:
    """Return the length of the masks, or without one the axis along which the KV cache is updated."""
    masks = (graph.tensors[i] for i in signature.inputs.values() if input_roles(graph)[i].kind is Kind.MASK)
    lengths = [mask.shape[-1] for mask in masks if mask.shape]
    if not lengths:
        for op in graph.subgraphs[signature.subgraph].ops:
            if op.kind == "DYNAMIC_UPDATE_SLICE":
                axes = zip(*(graph.tensors[i].shape for i in op.inputs[:2]), strict=False)
                lengths += [whole for whole, part in axes if whole > part]
    return min(lengths, default=1)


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
    kinds = {name: input_roles(graph)[i].kind for name, i in signature.inputs.items() if name not in caches}
    masks = tuple(name for name in kinds if kinds[name] is Kind.MASK)
    positions = next((name for name in kinds if kinds[name] is Kind.POSITIONS), None)
    others = [name for name in kinds if name not in masks and name != positions]
    if len(others) != 1 or kinds[others[0]] not in TEXT_KINDS:
        return None
    text = graph.tensors[signature.inputs[others[0]]]
    takes_embeddings = kinds[others[0]] is Kind.EMBEDDINGS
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
