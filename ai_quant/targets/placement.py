"""Where a model will run: what each device does with its ops, and which runtime it needs."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate

from ai_quant.base.frozen import frozen
from ai_quant.model.graph import Graph, Op, Tensor
from ai_quant.targets.facts import FACTS
from ai_quant.targets.kernel import Kernel
from ai_quant.targets.rules import Effect, Refusal
from ai_quant.targets.runtimes import Fault, Release, faults_of, introduced_in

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
            key = op.title, op.version, options, producer and producer.kind, len(op.inputs), operands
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
    """Return what rules can ask of a tensor. Those that ask of its values do so only for very long rows or int64."""
    qparams = tensor.qparams
    scales = qparams and (qparams.per_channel, qparams.details is None)
    data: Hashable = tensor.is_constant
    if tensor.dense and tensor.dtype in ("int32", "int64") and not qparams and tensor.size <= _SMALL:
        data = tensor.dense.values().tobytes()
    elif tensor.dense and (tensor.dtype == "int64" or tensor.size >= 1 << 16 or len(tensor.shape) == 4):
        data = tensor.id
    return tensor.dtype, tensor.shape, tensor.shape_signature, tensor.is_variable, scales, data


@frozen
class RuntimeNeed:
    """The oldest release from which on a model runs correctly, but for `exceptions`."""

    release: Release | None  # None if no op of the model is in the lists
    causes: tuple[Op, ...]  # the ops that no older release runs
    exceptions: tuple[tuple[Fault, Sequence[Op]], ...]  # faults that only some later releases have


def runtime_need(kernels: Kernels) -> RuntimeNeed:
    """Find the release that has every op version of a model, and no known fault that stops it."""
    needs: dict[Release, list[Op]] = {}
    passing: dict[Fault, list[Op]] = {}
    for kernel, ops in kernels.alike:
        faults = [fault for fault in faults_of(kernel) if fault.rule.effect is not Effect.COARSE]
        releases = [fault.fixed for fault in faults if fault.first is None]
        introduced = introduced_in(kernel.kind, kernel.version)
        if introduced:
            releases.append(introduced)
        if releases:
            needs.setdefault(max(releases), []).extend(ops)
        for fault in faults:
            if fault.first:
                passing.setdefault(fault, []).extend(ops)
    release = max(needs, default=None)
    exceptions = tuple((fault, ops) for fault, ops in passing.items() if release is None or release < fault.fixed)
    return RuntimeNeed(release, tuple(needs[release]) if release else (), exceptions)
