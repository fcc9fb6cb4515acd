"""Where a model will run: what each device does with its ops, and which runtime it needs."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ai_quant.litert.model.graph import ABSENT, Graph, Op, Subgraph, Tensor
from ai_quant.litert.ops.composites import COMPOSITE
from ai_quant.litert.ops.kernel import Kernel, unpacking_op, wiring
from ai_quant.litert.targets.facts import FACTS
from ai_quant.litert.targets.rules import Effect, Refusal
from ai_quant.litert.targets.runtimes import OLDEST_TRIED, Fault, Release, faults_of, introduced_in
from ai_quant.litert.targets.target import Device

CUT_OFF = "it runs only the largest run of ops that it takes"
Judge = Callable[[Kernel], list[Refusal]]  # the `refusals` of a Device or a Target
_SMALL = 16  # values of an integer constant that may be an op's parameters


class Kernels:
    """The kernel of each op of a graph. Ops that are alike share one, so that a deep model is quick to judge."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        by_key: dict[Hashable, list[Op]] = {}
        keys = {tensor.id: _tensor_key(tensor) for tensor in graph.tensors.values()}
        for op in graph.ops("DEQUANTIZE"):
            for tensor in op.outputs:
                keys[tensor] = keys.get(tensor), keys.get(op.input(0))
        for op in graph.ops():
            options = op.options and str(vars(op.options))
            producer = graph.producers.get(op.input(0))
            operands = tuple(map(keys.get, op.inputs + op.outputs))
            links = len(op.inputs), op.input(0) == op.input(1), wiring(graph, op)
            key = op.title, op.version, options, producer and producer.kind, links, operands
            by_key.setdefault(key, []).append(op)
        self.alike = [(Kernel.of(graph, ops[0]), ops) for ops in by_key.values()]

    def refusals(self, judge: Judge) -> dict[Op, Refusal]:
        """Return the worst refusal of each op that has one, in running order."""
        found = {}
        for kernel, ops in self.alike:
            found.update(_worst(ops, judge(kernel)))
        for op in self.partition_starts(found):
            found.update(_worst([op], judge(Kernel.of(self.graph, op, starts_partition=True))))
        return {op: found[op] for op in self.graph.ops() if op in found} if found else {}

    def partition_starts(self, refusals: dict[Op, Refusal]) -> Iterator[Op]:
        """Yield each PAD whose input may come from the CPU. No rule asks this of other ops.

        That is so if it reads the model's input, or if an op between its producer and its readers is on the CPU.
        """
        graph = self.graph
        pads = [op for kernel, ops in self.alike if kernel.kind == "PAD" and FACTS["pads_depth"](kernel) for op in ops]
        if not pads:
            return
        order = {op: place for place, op in enumerate(graph.ops(virtual=True))}
        on_cpu = (op.kind == "INPUT" or (op in refusals and refusals[op].effect is Effect.CPU) for op in order)
        earlier = [0, *accumulate(on_cpu)]
        for op in pads:
            first = order[graph.producers.get(op.inputs[0], op)]
            last = max((order[reader] for i in op.outputs for reader in graph.consumers(i)), default=first)
            if earlier[last + 1] > earlier[first]:
                yield op


def _worst(ops: Iterable[Op], refusals: Sequence[Refusal]) -> dict[Op, Refusal]:
    return dict.fromkeys(ops, max(refusals, key=lambda refusal: refusal.effect)) if refusals else {}


def _tensor_key(tensor: Tensor) -> Hashable:
    """Return what rules can ask of a tensor. Those that ask of its values do so only for long rows, int64 or int4."""
    qparams = tensor.qparams
    scales = qparams and (qparams.per_channel, qparams.details is None, qparams.block, bool(qparams.zero_point.any()))
    data: Hashable = tensor.is_constant
    if tensor.dense and tensor.dtype in ("int32", "int64") and not qparams and tensor.size <= _SMALL:
        data = tensor.dense.values().tobytes()
    elif tensor.dense and (tensor.dtype in ("int64", "int4") or tensor.size >= 1 << 16 or len(tensor.shape) == 4):
        data = tensor.id
    return tensor.dtype, tensor.shape, tensor.shape_signature, tensor.is_variable, scales, data


def placement(kernels: Kernels, device: Device) -> dict[Op, Refusal]:
    """Return the worst refusal of each op that the device does not run, or does not run right."""
    graph = kernels.graph
    found = kernels.refusals(device.refusals)
    if not device.cpu_fallback:
        return found
    # A composite that the device takes is one kernel there, and its subgraph never runs.
    idle = graph.subgraphs_called(op for op in graph.ops(COMPOSITE) if op not in found)
    for subgraph in graph.subgraphs:
        if subgraph.index in idle:
            for op in subgraph.ops:
                found.pop(op, None)
        elif device.one_partition:
            on_cpu = {op for op in subgraph.ops if op in found and found[op].effect is Effect.CPU}
            for op in _outside_largest_partition(graph, subgraph, on_cpu):
                found.setdefault(op, Refusal(Effect.CPU, CUT_OFF, device.name))
    return found


def _outside_largest_partition(graph: Graph, subgraph: Subgraph, refused: set[Op]) -> list[Op]:
    if not refused:
        return []
    # The delegate reads float16 constants itself, so their DEQUANTIZE ops are in no partition.
    taken = {op for op in subgraph.ops if op not in refused and not _unpacks_float16(graph, op)}
    largest = set(max(_partitions(subgraph, taken), key=len, default=()))
    return [op for op in subgraph.ops if op not in largest]


def _unpacks_float16(graph: Graph, op: Op) -> bool:
    return (
        bool(op.outputs) and unpacking_op(graph, op.outputs[0]) is op and graph.tensors[op.inputs[0]].dtype == "float16"
    )


def _partitions(subgraph: Subgraph, taken: Container[Op]) -> Iterable[list[Op]]:
    """Group the taken ops as LiteRT does: turns alternate with the CPU's, and each op runs in the first that it can."""
    turns: dict[int, int] = {}  # in which each tensor is written
    partitions: dict[int, list[Op]] = {}
    for op in subgraph.ops:
        turn = max((turns.get(i, 0) for i in op.inputs), default=0)
        turn += (turn + (op in taken) + (subgraph.ops[0] in taken)) % 2
        turns.update((i, turn) for i in op.outputs if i != ABSENT)
        if op in taken:
            partitions.setdefault(turn, []).append(op)
    return [partitions[turn] for turn in sorted(partitions)]


@dataclass(frozen=True)
class RuntimeNeed:
    """The oldest release from which on a model runs correctly."""

    release: Release | None  # None if no op of the model is in the lists
    causes: tuple[Op, ...]  # the ops that the release before it does not run, or gets wrong
    silent_faults: tuple[tuple[Fault, Sequence[Op]], ...]  # of older releases that load the model all the same


def runtime_need(kernels: Kernels) -> RuntimeNeed:
    """Find the release that has every op version of a model, and from which on no known fault spoils it."""
    needs: dict[Release, list[Op]] = {}
    faulty: dict[Fault, list[Op]] = {}
    loads_from = OLDEST_TRIED
    for kernel, ops in kernels.alike:
        faults = [fault for fault in faults_of(kernel) if fault.effect.is_fatal]
        releases = [fault.fixed for fault in faults]
        introduced = introduced_in(kernel.kind, kernel.version)
        if introduced:
            releases.append(introduced)
            loads_from = max(loads_from, introduced)
        if releases:
            needs.setdefault(max(releases), []).extend(ops)
        for fault in faults:
            faulty.setdefault(fault, []).extend(ops)
    release = max(needs, default=None)
    latest_first = sorted(faulty, key=lambda fault: fault.fixed, reverse=True)
    silent = tuple((f, faulty[f]) for f in latest_first if f.effect is Effect.WRONG and loads_from < f.fixed)
    return RuntimeNeed(release, tuple(needs[release]) if release else (), silent)
