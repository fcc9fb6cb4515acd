"""How much noise reaches the outputs when one group of a float model is quantized, and no other.

Each group is a model of its own, so a probe runs only its quantized form and the groups that depend on it. A group
inside a loop or a branch is changed in place, and its host runs, so its noise builds up over the rounds.
"""

import itertools
import threading
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ai_quant.base.deadline import Deadline
from ai_quant.base.parallel import for_each
from ai_quant.base.progress import track
from ai_quant.evaluation.metrics import Output, power
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.extract import extract
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.qparams import Decoded
from ai_quant.litert.ops.roles import Slot
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.segments import is_large
from ai_quant.litert.runtime.submodels import Submodel, can_run_apart
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.params.plan import Plan
from ai_quant.search.op_groups import OpGroup, results_of

Values = dict[int, np.ndarray]  # by tensor
_MOST_NOISE = 10.0  # times the signal; it stands for NaN too
_FOLLOWED_BYTES = 256 << 20  # of the activations of all probes that are under way
_COARSE_VALUES = 1 << 15  # of the mean activation; with fewer, threads would only wait for Python
_LIVE_TENSORS = 3  # of one run at one time, about


@dataclass(frozen=True, eq=False)
class Probe:
    """One change to one group, whose noise is to be measured."""

    group: int
    # A graph in which the float weights of the group's ops are quantized, or None to round its activations.
    lowered: Graph | None


def measure(
    job: Job,
    plan: Plan,
    groups: Sequence[OpGroup],
    probes: Sequence[Probe],
    outputs: Sequence[Output],
    samples: Sequence[Sample],
) -> np.ndarray:
    """Return the noise over the signal, by probe and output.

    It is NaN for a probe that no sample reaches, or for which no time is left.
    """
    graph = plan.graph
    noises = np.full((len(probes), len(outputs)), np.nan)
    for signature, ports in zip(graph.entry_points, signature_specs(graph, job.state), strict=True):
        own = [feed for key, feed in samples if key == signature.key]
        if not own or not can_run_apart(graph, graph.subgraphs[signature.subgraph].ops):
            continue
        own_groups = {i: group for i, group in enumerate(groups) if group.subgraph == signature.subgraph}
        chain = _Chain(graph, own_groups, keeps_loaded=not is_large(job.source.size))
        exact: list[Values] = []
        carried: Feed = {}
        for feed in own:
            given = carried | feed
            values = {signature.inputs[name]: given.get(name, port.zeros()) for name, port in ports.inputs.items()}
            exact.append(chain.run(values))
            carried = {name: exact[-1][signature.outputs[result]] for name, result in ports.state.items()}
        named = ((at, name) for at, (key, name) in enumerate(outputs) if key == signature.key)
        watched = [(at, signature.outputs[part]) for at, name in named for part in signature.parts_of(name)]
        hosts = (groups[probe.group].host or groups[probe.group] for probe in probes)
        numbers = [number for number, host in enumerate(hosts) if host.subgraph == signature.subgraph]
        starts = {number: partial(_probed, plan, groups, probes[number], exact) for number in numbers}
        for number, found in _follow_all(chain, starts, exact, watched, len(outputs), job.deadline).items():
            noises[number] = np.fmin(np.nan_to_num(noises[number]) + found, _MOST_NOISE)
    return noises


def _follow_all(
    chain: "_Chain",
    starts: Mapping[int, Callable[[], list["_Run"]]],
    exact: Sequence[Values],
    watched: Sequence[tuple[int, int]],
    output_count: int,
    deadline: Deadline,
) -> dict[int, np.ndarray]:
    """Return the noises of each probe that starts in time. `watched` has each output's number with its tensors."""
    signals = {tensor: sum(_power(values.get(tensor)) for values in exact) for _, tensor in watched}
    noises = {}
    starting = threading.Lock()  # probes share lazy constants

    def follow(numbers: Sequence[int]) -> None:
        with starting:
            runs = {number: starts[number]() for number in numbers}
        chain.follow([run for own_runs in runs.values() for run in own_runs], set(signals))
        for number, own_runs in runs.items():
            noises[number] = found = np.zeros(output_count)
            for run, (at, tensor) in itertools.product(own_runs, watched):
                if tensor in run.changed and signals[tensor]:
                    found[at] += _error(run.exact[tensor], run.changed[tensor]) / signals[tensor]

    numbers, width = list(starts), chain.width(exact)
    batches = track([numbers[start : start + width] for start in range(0, len(numbers), width)], "probing", "op")
    for_each(follow, itertools.takewhile(lambda _: not deadline.has_passed, batches), chain.thread_limit(exact))
    return noises


@dataclass(frozen=True, eq=False)
class _Run:
    """One sample on its way from a probed group to the outputs."""

    group: int
    exact: Values
    changed: Values  # the tensors that differ from those


def _probed(plan: Plan, groups: Sequence[OpGroup], probe: Probe, exact: Sequence[Values]) -> list[_Run]:
    """Start a run of each sample with the results of the changed group."""
    group = groups[probe.group]
    change = _quantized(plan.graph, group, probe.lowered) if probe.lowered else _rounded(plan, group)
    variant = change and (_in_host(change, group, group.host) if group.host else _alone(change, group, plan.graph))
    start = groups.index(group.host or group)
    return [_Run(start, values, _run(variant, values.get)) for values in exact] if variant else []


class _Chain:
    """The groups of one signature, each as a model of its own, in running order.

    Unless it `keeps_loaded` all of them, it holds the weights of one group at a time.
    """

    def __init__(self, graph: Graph, groups: Mapping[int, OpGroup], keeps_loaded: bool) -> None:
        self._keeps_loaded = keeps_loaded
        self._links = [
            (index, {i for op in group.ops for i in op.inputs}, Submodel(graph, group.ops, {i: i for i in results}))
            for index, group in groups.items()
            if not group.is_boundary and (results := list(results_of(graph, group)))
        ]
        self._last_readers = {i: index for index, sources, _ in self._links for i in sources}
        self._locks = {index: threading.Lock() for index, _, _ in self._links}  # threads are at different groups

    def width(self, exact: Sequence[Values]) -> int:
        """Return how many probes to follow at once: many only where that saves loading the groups again."""
        if self._keeps_loaded:
            return 1
        live_bytes = sum(_LIVE_TENSORS * max(value.nbytes for value in values.values()) for values in exact)
        return max(_FOLLOWED_BYTES // max(live_bytes, 1), 1)

    def thread_limit(self, exact: Sequence[Values]) -> int | None:
        """Return how many threads may follow probes side by side, or None for all."""
        sizes = [value.size for value in exact[0].values()]
        return None if self._keeps_loaded and sum(sizes) >= _COARSE_VALUES * len(sizes) else 1

    def run(self, inputs: Values) -> Values:
        """Return the inputs and the results of all groups."""
        values = dict(inputs)
        for _, _, part in self._links:
            values |= _run(part, values.get)
            self._release(part)
        return values

    def follow(self, runs: Sequence[_Run], kept: set[int]) -> None:
        """Take the runs through the groups that their changes reach. Only tensors of `kept` are sure to stay."""
        for index, sources, part in self._links:
            for run in runs:
                if index > run.group and not sources.isdisjoint(run.changed):
                    with self._locks[index]:
                        run.changed.update(_run(part, ChainMap(run.changed, run.exact).get))
                    for tensor in sources - kept:
                        if self._last_readers[tensor] == index:
                            run.changed.pop(tensor, None)
            self._release(part)

    def _release(self, part: Submodel) -> None:
        if not self._keeps_loaded:
            part.unload()


def _run(part: Submodel, values: Callable[[int], np.ndarray | None]) -> Values:
    if part.has_state:
        part.unload()  # every run starts from the same state
    return part.run(values)


@dataclass(frozen=True, eq=False)
class _Change:
    """What a probe makes of a group."""

    graph: Graph  # has the tensors of the new ops
    ops: Mapping[Op, Sequence[Op]]  # those that take the place of each
    results: Mapping[int, int]  # the tensors that take the place of others


def _alone(change: _Change, group: OpGroup, graph: Graph) -> Submodel | None:
    """Return the changed group as a model of its own."""
    made = (i for i in results_of(graph, group) if i in change.results or not group.is_boundary)
    results = {i: change.results.get(i, i) for i in made}
    return Submodel(change.graph, [*itertools.chain(*change.ops.values())], results) if results else None


def _in_host(change: _Change, group: OpGroup, host: OpGroup) -> Submodel | None:
    """Return the host as a model of its own, with the change in the subgraph that it calls."""
    graph, subgraph = change.graph, change.graph.subgraphs[group.subgraph]

    def renamed(tensors: Sequence[int]) -> tuple[int, ...]:
        return tuple(change.results.get(i, i) for i in tensors)

    ops = [new for op in subgraph.ops for new in change.ops.get(op, [replace(op, inputs=renamed(op.inputs))])]
    used = extract(graph, ops, ()).subgraphs[0].tensors
    tensors = tuple(dict.fromkeys((*subgraph.tensors, *used)))
    changed = replace(subgraph, tensors=tensors, ops=tuple(ops), outputs=renamed(subgraph.outputs))
    whole = replace(graph, subgraphs=tuple(changed if own is subgraph else own for own in graph.subgraphs))
    results = {i: i for i in results_of(graph, host)}
    return Submodel(whole, host.ops, results) if results else None


def _quantized(graph: Graph, group: OpGroup, lowered: Graph) -> _Change:
    """Return a group's ops as `lowered` has them, with those that dequantize their weights."""
    ops: dict[Op, list[Op]] = {}
    seen: set[Op] = set()
    for op in (op for op in group.ops if op.outputs):
        new = lowered.producers[op.outputs[0]]
        needed = dict.fromkeys([*(lowered.producers[i] for i in new.inputs if _is_unpacked(lowered, i)), new])
        ops[op] = [own for own in needed if own not in seen]
        seen.update(needed)
    if not group.host:
        return _Change(lowered, ops, {})
    # The ops around it keep their float weights, so the quantized ones need ids of their own.
    edit = Edit(replace(graph, tensors={**lowered.tensors, **graph.tensors}))
    made = {i for op in group.ops for i in op.outputs}
    read = dict.fromkeys(i for op in itertools.chain(*ops.values()) for i in op.operands if i not in made)
    weights = (lowered.tensors[i] for i in read if lowered.tensors[i].is_constant or _is_unpacked(lowered, i))
    copies = {tensor.id: edit.copy_tensor(tensor, "probed") for tensor in weights}

    def with_copies(op: Op) -> Op:
        inputs, outputs = (tuple(copies.get(i, i) for i in side) for side in (op.inputs, op.outputs))
        return replace(op, inputs=inputs, outputs=outputs)

    return _Change(replace(graph, tensors=edit.tensors), {op: [*map(with_copies, new)] for op, new in ops.items()}, {})


def _is_unpacked(graph: Graph, tensor: int) -> bool:
    op = graph.producers.get(tensor)
    return op is not None and op.kind == "DEQUANTIZE" and graph.tensors[op.inputs[0]].is_constant


def _rounded(plan: Plan, group: OpGroup) -> _Change | None:
    """Return a group's float ops, with their results and constant activations fake-quantized as the plan has it."""
    graph = plan.graph
    edit = Edit(graph)
    changed: dict[Op, list[Op]] = {}
    rounded: dict[int, int] = {}
    for op in group.ops:
        own = plan.ops[op.id]
        ops = changed[op] = []
        inputs = [rounded.get(i, i) for i in op.inputs]
        for slot, stored in own.encodings.items():
            if stored.data and stored.qparams and stored.dtype == "int8" and slot not in own.formats:
                inputs[slot.position] = edit.add_constant("rounded", Decoded(stored.data, stored.qparams))
        if not op.is_boundary:
            ops.append(replace(op, inputs=tuple(inputs)))
        for position, tensor in enumerate(op.outputs):
            slots = [Slot(op.id, True, position)]
            slots += [Slot(reader.id, False, reader.inputs.index(tensor)) for reader in graph.consumers(tensor)]
            encodings = [found for slot in slots if (found := plan.ops[slot.op].encodings.get(slot))]
            exact = graph.tensors.get(tensor)
            if encodings and exact and exact.is_float:
                quantized = edit.copy_tensor(exact, "quantized", dtype=encodings[0].dtype, qparams=encodings[0].qparams)
                rounded[tensor] = edit.copy_tensor(exact, "rounded")
                ops.append(edit.emit(op, "QUANTIZE", [tensor], [quantized]))
                ops.append(edit.emit(op, "DEQUANTIZE", [quantized], [rounded[tensor]], version=2))
    return _Change(replace(graph, tensors=edit.tensors), changed, rounded) if rounded else None


def _power(values: np.ndarray | None) -> float:
    return 0.0 if values is None else power(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0))


def _error(exact: np.ndarray, actual: np.ndarray) -> float:
    if exact.shape != actual.shape:
        return np.inf
    is_finite = np.isfinite(exact)
    return power(actual[is_finite].astype(np.float64) - exact[is_finite])
