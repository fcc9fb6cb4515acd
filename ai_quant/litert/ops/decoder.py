"""The roles in a language model's signatures: tokens, positions, masks, KV caches and logits, in prefill and decode."""

import math
from dataclasses import dataclass

from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import Graph, Op, Signature
from ai_quant.litert.ops.composites import inline_composites
from ai_quant.litert.ops.inputs import TEXT_KINDS, Kind, input_roles
from ai_quant.litert.ops.kv_cache import UPDATE

# The names by which LiteRT-LM knows these inputs.
PER_LAYER, PARAMETERS = "per_layer_embeddings", "param_tensor"
_ROTATIONS = "pos_emb"
_LEAST_MAGIC_SIZE = 11


@dataclass(frozen=True)
class Roles:
    """What the inputs and outputs of one signature are, by name."""

    signature: Signature
    text: str  # the input that takes tokens, or their embeddings
    takes_embeddings: bool
    length: int  # of the run of tokens in one call
    positions: str | None
    masks: tuple[str, ...]  # of attention
    caches: tuple[str, ...]  # all state, of which KV caches are one kind
    logits: str | None
    paddings: tuple[str, ...] = ()  # masks that tell tokens from padding
    rotations: tuple[str, ...] = ()  # the sines and cosines of the positions, where another model computes them

    @property
    def embeddings(self) -> tuple[str, ...]:
        """The inputs that other models look up."""
        return (self.text,) * self.takes_embeddings + (PER_LAYER,) * (PER_LAYER in self.signature.inputs)

    @property
    def is_split(self) -> bool:
        """Whether attention reads the caches before the call's tokens are written, and those tokens apart."""
        return bool(self.rotations)


@dataclass(frozen=True)
class Decoder:
    """A language model. One with a KV cache has `decode`. One without has only `prefill`, which then gives logits."""

    prefill: Roles | None
    decode: Roles | None
    vocabulary: int
    context: int  # the most tokens that it can attend to
    recurrent: tuple[str, ...] = ()  # the state that no mask hides from the next text, such as a convolution's
    pad_token: int = 0


def find_decoder(graph: Graph, state: StatePairs) -> Decoder | None:
    """Return the signatures that predict the next token, or None if the model is no language model."""
    candidates = (_roles(graph, signature, tuple(state.get(signature.key, ()))) for signature in graph.entry_points)
    found = [roles for roles in candidates if roles]
    decode = next((roles for roles in found if roles.length == 1 and roles.caches and roles.logits), None)
    if decode:
        prefills = [roles for roles in found if roles.length > 1 and roles.caches]
        prefill = min(prefills, key=lambda roles: abs(roles.length - 128), default=None)
        context = context_of(graph, decode.signature) - decode.is_split
        inlined = inline_composites(graph)
        recurrent = tuple(name for name in decode.caches if not cache_update(inlined, decode.signature.inputs[name]))
        pad_token = _pad_token(inlined, prefill or decode)
        return Decoder(prefill, decode, _logit_count(graph, decode), context, recurrent, pad_token)
    for roles in found:
        if roles.logits and roles.length > 1 and not roles.caches and not roles.takes_embeddings:
            width = _logit_count(graph, roles)
            has_all_rows = graph.tensors[roles.signature.outputs[roles.logits]].size == width * roles.length
            if has_all_rows and width == input_roles(graph)[roles.signature.inputs[roles.text]].vocabulary:
                return Decoder(roles, None, width, roles.length)
    return None


def context_of(graph: Graph, signature: Signature) -> int:
    """Return the length of the longest mask, or without one the axis along which the KV cache is updated."""
    masks = (graph.tensors[i] for i in signature.inputs.values() if input_roles(graph)[i].kind is Kind.MASK)
    if lengths := [mask.shape[-1] for mask in masks if mask.shape]:
        return max(lengths)
    for op in graph.subgraphs[signature.subgraph].ops:
        if op.kind == UPDATE:
            axes = zip(*(graph.tensors[i].shape for i in op.inputs[:2]), strict=False)
            lengths += [whole for whole, part in axes if whole > part]
    return min(lengths, default=1)


def cache_update(graph: Graph, state: int) -> Op | None:
    """Return the op that writes tokens into a state if that is a KV cache: a slice's update, or a choice for a ring."""
    places = {UPDATE: 0, "SELECT_V2": 2}
    return next((op for op in graph.consumers(state) if op.kind in places and op.input(places[op.kind]) == state), None)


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
    ranks = {name: len(graph.tensors[signature.inputs[name]].shape) for name in kinds if kinds[name] is Kind.MASK}
    masks, paddings = (tuple(name for name in ranks if (ranks[name] > 2) is own) for own in (True, False))
    positions = next((name for name in kinds if kinds[name] is Kind.POSITIONS), None)
    rotations = tuple(name for name in kinds if name.startswith(_ROTATIONS) and name != positions)
    others = [name for name in kinds if name not in (*ranks, *rotations, positions, PER_LAYER, PARAMETERS)]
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
    return Roles(
        signature, others[0], takes_embeddings, shape[-1], positions, masks, caches, logits, paddings, rotations
    )


def _pad_token(graph: Graph, roles: Roles) -> int:
    """Return the token that an export keeps out of its state, which it finds by comparing."""
    for op in graph.consumers(roles.signature.inputs[roles.text]):
        if op.kind == "NOT_EQUAL" and not roles.takes_embeddings and (token := graph.constant(op.input(1))):
            return int(token.values().flat[0])
    return 0


def _logit_count(graph: Graph, roles: Roles) -> int:
    assert roles.logits
    return graph.tensors[roles.signature.outputs[roles.logits]].shape[-1]
