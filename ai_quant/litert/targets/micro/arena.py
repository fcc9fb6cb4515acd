"""The smallest tensor arena in which TFLite Micro loads a model, found by taking the steps of its allocator.

The arena's tail holds what lasts: tables of tensors and ops, and the kernels' data. Its head holds activations and
scratch buffers, which share memory unless they are alive together. While a model loads, the head holds the planner's
own tables, which for a small model can be the larger need.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.targets.micro.op_memory import aligned, is_known, op_memory, tensor_bytes, view_bytes

OFFLINE_PLAN = "OfflineMemoryAllocation"  # metadata: int32 version, subgraph and count, then an offset for each tensor
UNPLANNED = -1
_PLAN_HEADER = 3

# Bytes, on a 64-bit host.
_ALLOCATORS = 496  # with the padding that aligns the tail
_PER_SUBGRAPH = 16
_PER_TENSOR = 24
_PER_OP = 64
_POINTER = 8
_PER_REQUEST = 16  # for a scratch buffer
_SPARE_REQUESTS = 12
_PLANNING_PER_TENSOR = 32
_PLANNING_PER_BUFFER = 40


@dataclass(frozen=True)
class Buffer:
    """Memory in the head, and the first and the last step at which it is alive."""

    size: int
    first: int
    last: int
    tensor: int = ABSENT  # for a scratch buffer


class Arena:
    """The memory of one graph under one library of kernels."""

    def __init__(self, graph: Graph, library: str) -> None:
        self._graph = graph
        self._memory = {op: op_memory(graph, op, library) for op in graph.ops()}
        self._lifetimes: dict[int, tuple[int, int]] = {}
        self._scratch: list[Buffer] = []
        self._step = 0
        self._mark(0, ())
        stored = (graph.tensors[i] for subgraph in graph.subgraphs for i in subgraph.tensors)
        self.buffers = [
            Buffer(aligned(tensor_bytes(tensor)), *self._lifetimes.get(tensor.id, (-1, -1)), tensor.id)
            for tensor in stored
            if tensor.size and not (tensor.is_constant or tensor.is_variable)
        ] + self._scratch

    def _mark(self, index: int, callers: tuple[int, ...]) -> None:
        """Note when the tensors of a subgraph are alive. A called subgraph takes steps within its op."""
        subgraph = self._graph.subgraphs[index]
        self._touch(subgraph.inputs)
        for op in subgraph.ops:
            self._step += 1
            start = self._step
            self._touch(op.outputs)
            for called in op.called_subgraphs:
                if called not in (*callers, index):
                    self._step += 1
                    self._mark(called, (*callers, index))
            self._touch(op.operands)
            self._scratch += [Buffer(size, start, self._step) for size in self._memory[op].scratch]
        self._touch(subgraph.outputs)

    def _touch(self, tensors: Sequence[int]) -> None:
        for tensor in tensors:
            self._lifetimes[tensor] = self._lifetimes.get(tensor, (self._step,))[0], self._step

    def head_bytes(self, plan: Mapping[int, int]) -> int:
        """Return the size of the head. `plan` has offsets by tensor, and the runtime places the other buffers."""
        offsets = first_fit(self.buffers, [plan.get(buffer.tensor, UNPLANNED) for buffer in self.buffers])
        return max((offset + buffer.size for offset, buffer in zip(offsets, self.buffers, strict=True)), default=0)

    def total_bytes(self, plan: Mapping[int, int]) -> int:
        graph = self._graph
        main = graph.subgraphs[0]
        tensor_count = sum(len(subgraph.tensors) for subgraph in graph.subgraphs)
        tail = _ALLOCATORS + _PER_SUBGRAPH * len(graph.subgraphs) + _PER_TENSOR * tensor_count
        tail = aligned(tail + sum(_PER_OP + memory.fixed for memory in self._memory.values()))
        requests = _PER_REQUEST * (_SPARE_REQUESTS + len(self._scratch))
        preparing = 0
        for memory in self._memory.values():
            tail += memory.prepared
            preparing = max(preparing, tail + requests + memory.borrowed)
        tail += aligned(_POINTER * len(self._scratch))
        tail += sum(aligned(tensor_bytes(tensor)) for tensor in graph.tensors.values() if tensor.is_variable)
        tables = _PLANNING_PER_TENSOR * (tensor_count + len(self._scratch)) + _PLANNING_PER_BUFFER * len(self.buffers)
        planning = tail + requests + aligned(_POINTER * len(graph.subgraphs)) + tables
        for ports in (main.inputs, main.outputs):
            tail += aligned(_POINTER * len(ports)) + sum(view_bytes(graph.tensors[i]) for i in ports)
        return aligned(max(preparing, planning, tail + self.head_bytes(plan)))


def arena_bytes(graph: Graph, library: str) -> int | None:
    """Return the arena that a model needs, under its offline plan if it has one, or None if a custom op hides that."""
    if not all(map(is_known, graph.ops())):
        return None
    return ArenaRam(library).model_bytes(graph)


@dataclass
class ArenaRam:
    """The arena as the RAM that searches count."""

    library: str
    title: str = "arena"

    def held_bytes(self, graph: Graph, op: Op) -> float:
        memory = op_memory(graph, op, self.library)
        own_tensors = len(op.outputs) + sum(graph.tensors[i].is_constant for i in op.inputs if i != ABSENT)
        return _PER_OP + _PER_TENSOR * own_tensors + memory.fixed + memory.prepared

    def scratch_bytes(self, graph: Graph, op: Op) -> float:
        return sum(op_memory(graph, op, self.library).scratch)

    def model_bytes(self, graph: Graph) -> int:
        """Return the arena, without what custom ops add to it."""
        return Arena(graph, self.library).total_bytes(_stored_plan(graph))


def first_fit(buffers: Sequence[Buffer], given: Sequence[int]) -> list[int]:
    """Return each buffer's offset as the runtime chooses it: the largest first, each in the lowest gap that fits."""
    sizes, firsts, lasts = np.array([(b.size, b.first, b.last) for b in buffers], np.int64).reshape(-1, 3).T
    offsets = np.array(given, np.int64)
    pending = np.flatnonzero(offsets == UNPLANNED)[::-1]
    for index in pending[np.argsort(-sizes[pending], kind="stable")]:
        others = np.flatnonzero((offsets != UNPLANNED) & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        place = 0
        for start, size in sorted(zip(offsets[others].tolist(), sizes[others].tolist(), strict=True)):
            if start - place >= sizes[index]:
                break
            place = max(place, start + size)
        offsets[index] = place
    return offsets.tolist()


def plan_metadata(graph: Graph, plan: Mapping[int, int]) -> np.ndarray:
    """Return the bytes of the metadata that hands `plan` to the runtime."""
    offsets = [plan.get(i, UNPLANNED) for subgraph in graph.subgraphs for i in subgraph.tensors]
    return np.array([1, 0, len(offsets), *offsets], "<i4").view(np.uint8)


def _stored_plan(graph: Graph) -> dict[int, int]:
    data = dict(graph.metadata).get(OFFLINE_PLAN)
    if not data:
        return {}
    offsets = np.frombuffer(data.values().tobytes(), "<i4", data.nbytes // 4)[_PLAN_HEADER:].tolist()
    return dict(zip((i for subgraph in graph.subgraphs for i in subgraph.tensors), offsets, strict=False))
