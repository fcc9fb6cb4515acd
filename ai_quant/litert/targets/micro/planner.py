"""Shrink the arena's head: order the ops for the least peak, and place the buffers better than the runtime would."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ai_quant.litert.model.graph import ABSENT, Graph, Op, Subgraph
from ai_quant.litert.ops.effects import is_pure
from ai_quant.litert.targets.micro.arena import UNPLANNED, Arena, Buffer, first_fit
from ai_quant.litert.targets.micro.op_memory import aligned, tensor_bytes

# Both bound the work, to a fraction of a second.
_ORDERING_STEPS = 8000  # the width of the beam times the number of ops
_PLACING_STEPS = 2000  # of backtracking, for each height
_HEIGHTS = 4  # that are tried, from the bound up to what first fit needs


def offline_plan(graph: Graph, arena: Arena) -> dict[int, int]:
    """Return an offset for each activation, or nothing if the runtime's own plan is as small.

    A RESHAPE's result shares its input's memory, as that kernel then copies nothing.
    """
    # Releases of the runtime differ in how they index a plan for several subgraphs.
    if len(graph.subgraphs) > 1 or not arena.buffers:
        return {}
    owners = {buffer.tensor: buffer.tensor for buffer in arena.buffers if buffer.tensor != ABSENT}
    for op in graph.ops("RESHAPE"):
        if op.inputs[0] in owners and op.outputs[0] in owners:
            owners[op.outputs[0]] = owners[op.inputs[0]]
    shared: dict[int, Buffer] = {}
    for buffer in (buffer for buffer in arena.buffers if buffer.tensor != ABSENT):
        owner = owners[buffer.tensor]
        known = shared.get(owner, buffer)
        shared[owner] = Buffer(
            max(known.size, buffer.size), min(known.first, buffer.first), max(known.last, buffer.last), owner
        )
    buffers = [*shared.values(), *(buffer for buffer in arena.buffers if buffer.tensor == ABSENT)]
    buffers.sort(key=lambda buffer: (buffer.first, -buffer.size))
    plans: list[dict[int, int]] = [{}]
    for offsets in _placements(buffers):
        places = {buffer.tensor: offset for buffer, offset in zip(buffers, offsets, strict=True)}
        plans.append({tensor: places[owner] for tensor, owner in owners.items()})
    return min(plans, key=arena.head_bytes)


def _placements(buffers: Sequence[Buffer]) -> Iterator[list[int]]:
    """Yield the offsets of first fit, and then those of the lowest placement that is found under it."""
    offsets = first_fit(buffers, [UNPLANNED] * len(buffers))
    yield offsets
    height = max(offset + buffer.size for offset, buffer in zip(offsets, buffers, strict=True))
    alive = np.zeros(max(buffer.last for buffer in buffers) + 2, np.int64)
    for buffer in buffers:
        alive[buffer.first + 1 : buffer.last + 2] += buffer.size
    bound = int(alive.max())
    for step in range(_HEIGHTS if bound < height else 0):
        if found := _placed_within(buffers, aligned(bound + (height - bound) * step // _HEIGHTS)):
            yield found
            return


def _placed_within(buffers: Sequence[Buffer], height: int) -> list[int] | None:
    """Place buffers in the order of their birth, each at an end of a gap, and backtrack where one does not fit."""
    offsets: list[int] = []
    untried: list[tuple[list[int], list[int]]] = []  # for each buffer: its other offsets, and the buffers alive with it
    for _ in range(len(buffers) + _PLACING_STEPS):
        index = len(offsets)
        if index == len(buffers):
            return offsets
        if index == len(untried):
            buffer = buffers[index]
            earlier = [*untried[-1][1], index - 1] if untried else []
            alive = [other for other in earlier if buffers[other].last >= buffer.first]
            taken = sorted((offsets[other], offsets[other] + buffers[other].size) for other in alive)
            gaps = zip([0, *(end for _, end in taken)], [*(start for start, _ in taken), height], strict=True)
            ends = {at for low, high in gaps if high - low >= buffer.size for at in (low, high - buffer.size)}
            # Those nearest to a wall come last, and so are tried first: they leave the widest gap.
            untried.append((sorted(ends, key=lambda at: (-min(at, height - buffer.size - at), -at)), alive))
        if untried[-1][0]:
            offsets.append(untried[-1][0].pop())
        elif offsets:
            untried.pop()
            offsets.pop()
        else:
            break
    return None


class _Prefix(NamedTuple):
    """The first ops of an order."""

    peak: int
    alive: int  # bytes, after them
    order: tuple[int, ...]
    ready: frozenset[int]


def in_order_of_least_peak(graph: Graph) -> Graph:
    """Return the graph with the ops of each subgraph in the order that keeps the fewest bytes alive at once."""
    return replace(graph, subgraphs=tuple(replace(own, ops=_ordered(graph, own)) for own in graph.subgraphs))


def _ordered(graph: Graph, subgraph: Subgraph) -> tuple[Op, ...]:
    """Search over the sets of ops that have run, in a beam. Ops with effects keep their order."""
    ops = subgraph.ops
    if not 2 < len(ops) <= _ORDERING_STEPS:
        return ops
    place = {op: number for number, op in enumerate(ops)}
    sizes = {i: aligned(tensor_bytes(graph.tensors[i])) for op in subgraph.all_ops for i in op.outputs}
    # Sets of ops are bits. The virtual OUTPUT op, which never runs, has the one after the last.
    readers = {i: sum({1 << place.get(op, len(ops)) for op in graph.consumers(i)}) for i in sizes}
    before = [{place[graph.producers[i]] for i in op.inputs if graph.producers.get(i) in place} for op in ops]
    impure = [number for number, op in enumerate(ops) if not is_pure(graph, op)]
    for earlier, later in pairwise(impure):
        before[later].add(earlier)
    after: list[list[int]] = [[] for _ in ops]
    for number, needed in enumerate(before):
        for earlier in needed:
            after[earlier].append(number)
    start = frozenset(number for number, needed in enumerate(before) if not needed)
    beam = {0: _Prefix(0, sum(sizes[i] for i in set(subgraph.inputs)), (), start)}
    for _ in ops:
        grown: dict[int, _Prefix] = {}
        for earlier_done, prefix in beam.items():
            for number in prefix.ready:
                done = earlier_done | 1 << number
                during = prefix.alive + sum(sizes[i] for i in ops[number].outputs)
                freed = sum(sizes[i] for i in set(ops[number].operands) if i in sizes and not readers[i] & ~done)
                ready = {later for later in after[number] if all(done >> other & 1 for other in before[later])}
                longer = _Prefix(
                    max(prefix.peak, during), during - freed, (*prefix.order, number), prefix.ready - {number} | ready
                )
                grown[done] = min(longer, grown.get(done, longer))
        beam = dict(sorted(grown.items(), key=lambda entry: entry[1])[: max(_ORDERING_STEPS // len(ops) // 4, 1)])
    (best,) = beam.values()
    return tuple(ops[number] for number in best.order)
