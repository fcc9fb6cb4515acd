"""The roles in an encoder-decoder: which of the decoder's inputs the encoder feeds, and which come from its loop."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ai_quant.errors import DataError, listing, suggest
from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import Graph, Op, Signature, Tensor
from ai_quant.litert.ops.decoder import context_of
from ai_quant.litert.ops.inputs import Kind, input_roles
from ai_quant.litert.ops.table import OPS

_UNNAMED = re.compile(r"(args|arg|input|output)_?(\d+)")
_MOST_TOKENS = 512  # of a transcript, whatever the decoder's context
_ATTENTION = ("SOFTMAX", "STABLEHLO_COMPOSITE")


class Entry(NamedTuple):
    """A signature, with its model and its inputs that are state."""

    graph: Graph
    signature: Signature
    state: Mapping[str, str]

    def input(self, name: str) -> Tensor:
        return self.graph.tensors[self.signature.inputs[name]]

    def output(self, name: str) -> Tensor:
        return self.graph.tensors[self.signature.outputs[name]]


@dataclass(frozen=True)
class EncoderDecoder:
    """Two signatures, of one model or of two. The decoder's inputs go by their names."""

    encoder: Entry
    decoder: Entry
    links: Mapping[str, str]  # to an output of the encoder, or else to an input of it, such as its padding mask
    tokens: str
    positions: tuple[str, ...]
    masks: Mapping[str, bool]  # whether each is added to scores, and so is 0 where others are 1
    logits: str

    @property
    def vocabulary(self) -> int:
        return self.decoder.output(self.logits).shape[-1]

    @property
    def length(self) -> int:
        """The tokens of one call: 1 with a cache, and otherwise room for all so far, which is -1 if it is open."""
        return 1 if self.decoder.state else self.decoder.input(self.tokens).stated_shape[-1]

    @property
    def has_all_rows(self) -> bool:
        """Whether one call gives the logits after each of the tokens so far."""
        return self.length != 1 and self.length in self.decoder.output(self.logits).stated_shape[-2:-1]

    @property
    def context(self) -> int:
        """The most tokens that the decoder reads."""
        graph, signature, _ = self.decoder
        sizes = [self.length, *(self.decoder.input(name).stated_shape[-1] for name in self.masks)]
        if self.length == 1 and not self.masks:
            unmasked = {name: i for name, i in signature.inputs.items() if name not in self.links}
            sizes.append(context_of(graph, Signature(signature.key, signature.subgraph, unmasked, {})))
        return min((_MOST_TOKENS, *(size for size in sizes if size > 1)))


def entries_of(graph: Graph, state: StatePairs) -> list[Entry]:
    return [Entry(graph, signature, state.get(signature.key, {})) for signature in graph.entry_points]


def find_encoder_decoder(entries: Sequence[Entry], named: Mapping[str, str]) -> EncoderDecoder:
    """Return the roles, with the user's `named` links. Raise `DataError` if there are none, or if they are unclear."""
    decoders = [(entry, *found) for entry in entries if (found := _tokens_and_logits(entry))]
    # A decoder with a cache comes first. One that has none and reads one token may keep its state within.
    decoders.sort(key=lambda found: (not found[0].state, found[0].input(found[1]).stated_shape[-1] == 1))
    where = entries[0].graph.source
    errors = []
    for decoder, tokens, logits in decoders:
        for encoder in (entry for entry in entries if entry is not decoder):
            try:
                if links := _output_links(encoder, decoder, named):
                    return _with_own_inputs(encoder, decoder, links, tokens, logits)
            except DataError as cause:
                errors.append(cause)
    if errors:
        raise errors[0]
    lacks = "outputs that fit the decoder's inputs" if decoders else "a decoder, which turns tokens into their logits"
    raise DataError(f"{where}: no signature has {lacks}; name the other file with --companion, or drive it from Python")


def _tokens_and_logits(entry: Entry) -> tuple[str, str] | None:
    roles = input_roles(entry.graph)
    rows = {name: roles[i].vocabulary for name, i in entry.signature.inputs.items() if entry.input(name).shape}
    tokens = max(rows, key=rows.__getitem__, default=None)
    if tokens is None or not rows[tokens] or entry.input(tokens).size != entry.input(tokens).shape[-1]:
        return None
    if entry.state and entry.input(tokens).stated_shape[-1] > 1:
        return None  # a prefill
    outputs = [name for name in entry.signature.outputs if name not in entry.state.values()]
    widths = {name: entry.output(name).shape[-1] for name in outputs if entry.output(name).shape}
    found = [name for name in widths if "logits" in name.lower()] or [n for n in widths if widths[n] == rows[tokens]]
    return (tokens, found[0]) if found else None


def _output_links(encoder: Entry, decoder: Entry, named: Mapping[str, str]) -> dict[str, str]:
    """Pair inputs with the encoder's outputs: as named, by equal names, and then by their shapes."""
    where = decoder.graph.source
    sources = [*encoder.signature.outputs, *encoder.signature.inputs]
    for name, source in named.items():
        for word, known in ((name, list(decoder.signature.inputs)), (source, sources)):
            if word not in known:
                raise DataError(f'{where}: the link names "{word}", which is unknown; {suggest(word, known)}')
        tensor = encoder.output(source) if source in encoder.signature.outputs else encoder.input(source)
        if not _fits(tensor, decoder.input(name)):
            raise DataError(f'{where}: "{source}" differs from "{name}" in type or shape; link others')
    links = dict(named)
    fitting = {
        name: [own for own in encoder.signature.outputs if _fits(encoder.output(own), decoder.input(name))]
        for name in decoder.signature.inputs
        if name not in links
    }
    links |= {name: name for name, outputs in fitting.items() if name in outputs and name not in encoder.state}
    rivals: dict[tuple[str, ...], list[str]] = {}
    for name, outputs in fitting.items():
        free = tuple(own for own in outputs if own not in links.values())
        if free and name not in links and name not in decoder.state and not _is_integer(decoder.input(name)):
            rivals.setdefault(free, []).append(name)
    for free, names in rivals.items():
        links |= _paired(names, free, where)
    return links


def _paired(inputs: Sequence[str], outputs: Sequence[str], where: str) -> dict[str, str]:
    """Pair tensors of one shape: in their order if they only have numbers, or else by the words that they share."""
    if len(inputs) == len(outputs) and all(map(_UNNAMED.fullmatch, (*inputs, *outputs))):
        in_order = (sorted(side, key=lambda name: int(_words(name)[-1])) for side in (inputs, outputs))
        return dict(zip(*in_order, strict=True))
    pairs: dict[str, str] = {}
    for name in inputs:
        shared = {own: len(set(_words(name)) & set(_words(own))) for own in outputs}
        best = [own for own in outputs if shared[own] == max(shared.values())]
        if len(best) > 1 or best[0] in pairs.values():
            raise _unlinked(name, where, f"it may come from {listing(outputs, 3)}")
        pairs[name] = best[0]
    return pairs


def _with_own_inputs(encoder: Entry, decoder: Entry, links: dict[str, str], tokens: str, logits: str) -> EncoderDecoder:
    """Give the other inputs their roles. A mask that reaches no attention before the encoder's results is of those."""
    graph, signature, state = decoder
    encoded = {op.id for op in graph.downstream(signature.inputs[name] for name in links)}
    positions = []
    masks = {}
    for name in [name for name in signature.inputs if name not in (tokens, *links, *state)]:
        tensor = decoder.input(name)
        role = input_roles(graph)[tensor.id]
        is_own = any(op.kind in _ATTENTION and op.id not in encoded for op in graph.downstream([tensor.id]))
        given = [own for own in encoder.signature.inputs if _fits(encoder.input(own), tensor)]
        if len(given) > 1:
            kinds = {own: input_roles(encoder.graph)[encoder.input(own).id].kind for own in given}
            is_named = name in given and not _UNNAMED.fullmatch(name)
            given = [name] if is_named else [own for own in given if kinds[own] is role.kind]
        is_index = _is_integer(tensor) and role.kind is not Kind.MASK and (role.vocabulary or tensor.size == 1)
        if len(given) == 1 and not is_own and not is_index:
            links[name] = given[0]
        elif role.kind is Kind.POSITIONS or is_index:
            positions.append(name)
        elif tensor.shape and (role.kind is Kind.MASK or (is_own and _UNNAMED.fullmatch(name))):
            masks[name] = tensor.is_float and (len(tensor.shape) > 2 or _is_only_added(graph, tensor))
        else:
            raise _unlinked(name, graph.source, "it is no token, position, mask or cache")
    return EncoderDecoder(encoder, decoder, links, tokens, tuple(positions), masks, logits)


def _is_only_added(graph: Graph, tensor: Tensor) -> bool:
    def moves(op: Op) -> bool:
        return op.kind in OPS and OPS[op.kind].keeps_values

    return all(moves(op) or op.kind in ("ADD", *_ATTENTION) for op in graph.downstream([tensor.id], moves))


def _fits(source: Tensor, target: Tensor) -> bool:
    shapes = source.stated_shape, target.stated_shape
    has_shape = len(shapes[0]) == len(shapes[1]) and all(a == b or -1 in (a, b) for a, b in zip(*shapes, strict=True))
    return has_shape and _is_integer(source) == _is_integer(target)


def _is_integer(tensor: Tensor) -> bool:
    return "float" not in tensor.dtype and not tensor.is_quantized


def _words(name: str) -> list[str]:
    """Return the numbers in a name and its words, of which keys and values count by their first letters."""
    return re.findall(r"\d+|[a-z]+", re.sub(r"(k)eys?|(v)alues?", r"\1\2", name.lower()))


def _unlinked(name: str, where: str, why: str) -> DataError:
    fix = f"pass --link {name}=OUTPUT or --state {name}=OUTPUT, or drive the model from Python"
    return DataError(f'{where}: nothing tells what feeds the decoder\'s input "{name}", as {why}; {fix}')
