"""Lay out the text of the check, so that it is scored at short distances and at long ones, past any sliding window."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ai_quant.data.tokens import seen_in
from ai_quant.language.batched import BatchedGraph
from ai_quant.language.model import LanguageModel, Tokens
from ai_quant.litert.ops.composites import inline_composites

DECODED = 64  # tokens at the end of each passage, which are decoded and scored
_READ_BEFORE = 128  # tokens of a passage before those: one call of the usual prefill
_USUAL_LENGTH, _MOST_LENGTH = 1024, 4096 + 2 * DECODED  # of a reading; the second only to pass a window


class Reading(NamedTuple):
    """A text that is read from an empty state, with the places after which the next token is scored."""

    tokens: Tokens
    places: np.ndarray


def readings_of(model: LanguageModel, passages: Sequence[Tokens], filler: Sequence[Tokens] = ()) -> list[Reading]:
    """Join the passages, as the turns of a chat are. If they end within the window, unscored text goes before them.

    That is `filler`, or else their own tokens in another order, since a model would copy text that it has just read.
    """
    if model.decoder.decode is None:
        return [Reading(passage, model.last_places(len(passage), DECODED)) for passage in passages]
    past_window = (sliding_window(model) or 0) + DECODED + 1
    past_window = past_window if past_window <= min(model.decoder.context, _MOST_LENGTH) else 0
    length = min(max(_USUAL_LENGTH, past_window), model.decoder.context)
    readings: list[Reading] = []
    for passage in passages:
        tokens = passage[: _READ_BEFORE + DECODED + 1]
        own = Reading(tokens, model.last_places(len(tokens), DECODED))
        if readings and len(readings[-1].tokens) + len(tokens) <= length:
            own = _after(readings.pop(), own)
        readings.append(own)
    if max(len(own.tokens) for own in readings) < past_window:
        source = np.concatenate(filler) if filler else np.random.default_rng(0).permutation(np.concatenate(passages))
        before = Reading(np.resize(source, past_window - len(readings[0].tokens)), np.zeros(0, int))
        readings[0] = _after(before, readings[0])
    return readings


def _after(first: Reading, second: Reading) -> Reading:
    """Join two readings. The last token of the first was only predicted, and is left out."""
    read = first.tokens[:-1] if len(first.places) else first.tokens
    return Reading(np.concatenate([read, second.tokens]), np.concatenate([first.places, second.places + len(read)]))


def sliding_window(model: LanguageModel) -> int | None:
    """Return how many tokens the layers with the shortest sight attend to, unless that is all of them."""
    roles, context = model.predictor, model.decoder.context
    feed = model.feeds(roles, np.zeros((1, 1), np.int32), np.array([context - 1]))
    windows = [int(seen_in(feed[name]).sum(-1).max()) for name in roles.masks]
    if roles.positions:
        # Others compare the position with that of each column themselves, and hide the columns before a certain one.
        graph, position = inline_composites(model.graph), roles.signature.inputs[roles.positions]
        compared = graph.downstream([position], lambda op: all(graph.tensors[i].size == 1 for i in op.outputs))
        for result in (graph.tensors[i] for op in compared for i in op.outputs):
            if result.dtype != "bool" or result.size != context:
                continue
            program = BatchedGraph(graph, roles.signature.subgraph, result.id)
            inputs = {i for op in program.ops for i in op.inputs}.intersection(roles.signature.inputs.values())
            if inputs == {position} and not program.unsupported():
                columns = program.run({position: feed[roles.positions]})[result.id].ravel()
                windows.append(int(np.sum(columns == columns[-1])))
    return min((window for window in windows if 1 < window < context), default=None)
