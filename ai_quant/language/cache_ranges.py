"""Measure the range of each channel of a decoder's KV caches, as it will be at any position of the context.

RoPE turns a pair of a key's channels by an angle that grows with the position. The slowest pairs hardly move within a
passage, and may turn all the way within the context. So each key is also turned to positions that no passage reaches.
"""

from collections.abc import Sequence

import numpy as np

from ai_quant.algorithms.products import reproducible
from ai_quant.base.progress import track
from ai_quant.language.batched import LAYER, Values
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.model import Tokens
from ai_quant.litert.model.graph import ABSENT, Op
from ai_quant.litert.ops.kv_cache import UPDATE, CacheRanges, kv_caches

_TURNS = 8  # other positions at which each key is seen
_PAST_ROPE = (UPDATE, LAYER, "BATCH_MATMUL")


def cache_ranges(batched: BatchedDecoder, passages: Sequence[Tokens]) -> CacheRanges:
    """Return the ranges of the caches that the logits depend on."""
    model, program = batched.model, batched.program
    roles = model.predictor
    caches = (cache for cache in kv_caches(model.graph, model.state) if cache.name in roles.caches)
    names = {batched.signature.inputs[cache.name]: cache.name for cache in caches}
    updates = [op for op in program.ops if op.kind == UPDATE and op.inputs[0] in names]
    positions = batched.signature.inputs[roles.positions] if roles.positions else ABSENT
    rope = _rope_ops(batched, positions, updates)
    wanted = {i for op in rope for i in op.inputs} | {op.inputs[1] for op in updates}
    ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def observe(values: Values) -> None:
        for op in updates:
            entries = values[op.inputs[1]]
            low, high = ranges.get(names[op.inputs[0]], (entries[0], entries[0]))
            ranges[names[op.inputs[0]]] = np.minimum(low, entries.min(0)), np.maximum(high, entries.max(0))

    random = np.random.default_rng(0)
    with reproducible():
        for passage in track(passages, "measuring the cache", "passage"):
            values = batched.passage_inputs(passage)
            kept = {i: values[i] for i in wanted & values.keys()}
            for op in program.ops[: program.ops.index(updates[-1])]:
                program.run(values, [op])
                kept |= {i: values[i] for i in op.outputs if i in wanted}
            observe(kept)
            for _ in range(_TURNS if rope else 0):
                own = kept[positions]
                kept[positions] = random.integers(0, model.decoder.context, own.shape, own.dtype)
                observe(program.run(kept, rope, keep=True))
    return ranges


def _rope_ops(batched: BatchedDecoder, positions: int, updates: list[Op]) -> list[Op]:
    """Return the ops between the positions and the new entries, in running order."""
    graph = batched.program.graph

    def is_before_attention(op: Op) -> bool:
        return op.kind not in _PAST_ROPE

    after = set(graph.downstream([positions] if positions != ABSENT else [], is_before_attention))
    before = set(graph.upstream((op.inputs[1] for op in updates), is_before_attention))
    return [op for op in batched.program.ops if op in after and op in before and is_before_attention(op)]
