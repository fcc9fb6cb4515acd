"""Replace the ops of a lowered graph that a target does not take, wherever a workaround does better."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.ops.kernel import Kernel, has_known_rank, unpacking_op
from ai_quant.litert.targets.placement import Judge
from ai_quant.litert.targets.rules import Refusal
from ai_quant.litert.targets.workarounds import WORKAROUNDS


class Replacement(NamedTuple):
    """The ops that stand for one op, what the target still has against them, and the workarounds that were used."""

    ops: list[Op]
    refusals: list[Refusal]
    workarounds: list[str]


def severity(refusals: Iterable[Refusal]) -> tuple[int, int]:
    """Return the worst effect, or 0 without any, and the number of fatal reasons. Less is better."""
    distinct = set(refusals)
    return max((refusal.effect for refusal in distinct), default=0), sum(r.effect.is_fatal for r in distinct)


def _marks_open_axes(graph: Graph) -> bool:
    """Tell whether the file says which axes of its ops' results are open, if any but the batch of its inputs are."""
    ports = (graph.tensors[i] for subgraph in graph.subgraphs for i in subgraph.inputs)
    is_open = any(-1 in tensor.stated_shape[1:] for tensor in ports)
    return not is_open or any(graph.tensors[i].shape_signature for op in graph.ops() for i in op.outputs if i != ABSENT)


def _states_shapes(kernel: Kernel) -> bool:
    """Tell whether the file gives the shapes of an op's results, and opens them if its input is open."""
    stays_open = not kernel.has_dynamic_shape or all(tensor.shape_signature for tensor in kernel.outputs)
    return stays_open and all(map(has_known_rank, kernel.outputs))


class Legalizer:
    """Tries workarounds on the ops of one graph. Planning uses it on a sketch of one op, and lowering on the model."""

    def __init__(self, graph: Graph, judge: Judge) -> None:
        self._judge = judge
        self._marks_open_axes = _marks_open_axes(graph)
        self.edit = Edit(graph)

    def refusals(self, op: Op, judge: Judge, starts_partition: bool = False) -> list[Refusal]:
        """Return what a judge has against an op, and against the DEQUANTIZE ops that unpack its constants."""
        found = judge(Kernel.of(self.edit, op, starts_partition))
        for tensor in op.inputs:
            unpacking = unpacking_op(self.edit, tensor)
            if unpacking:
                found += judge(Kernel.of(self.edit, unpacking))
        return found

    def best(self, op: Op, workarounds: Sequence[str], starts_partition: bool = False) -> Replacement:
        """Return the op itself, or the fewest workarounds against which the judge has least."""
        best = Replacement([op], self.refusals(op, self._judge, starts_partition), [])
        if not best.refusals or not op.outputs:
            return best
        kernel = Kernel.of(self.edit, op)
        may_reshape = self._marks_open_axes and _states_shapes(kernel)  # a RESHAPE would fix a false shape
        for name in workarounds:
            ops = self.rewritten(op, name, kernel)
            if not may_reshape and any(new.kind == "RESHAPE" for new in ops):
                continue
            others = [other for other in workarounds if other != name]
            # A constant's DEQUANTIZE is judged with its reader, whose own workaround may leave it unread.
            parts = [
                Replacement([new], [], []) if unpacking_op(self.edit, new.outputs[0]) else self.best(new, others)
                for new in ops
            ]
            refusals = [refusal for part in parts for refusal in part.refusals]
            used = list(dict.fromkeys([name, *(other for part in parts for other in part.workarounds)]))
            if ops and (severity(refusals), len(used)) < (severity(best.refusals), len(best.workarounds)):
                best = Replacement([new for part in parts for new in part.ops], refusals, used)
            if not best.refusals and len(best.workarounds) == 1:
                break
        return best

    def rewritten(self, op: Op, workaround: str, kernel: Kernel) -> list[Op]:
        """Return the ops that a workaround writes for an op with this kernel, or none if it does not apply."""
        rewriter = WORKAROUNDS[workaround].write(self.edit, op, kernel)
        ops = rewriter.finish() if rewriter else []
        self.edit.producers.update((i, new) for new in ops for i in new.outputs if i not in op.outputs)
        return ops

    def with_names_restored(self, graph: Graph) -> Graph:
        """Give the name of each constant that has left the finished graph to the copy that stands for it."""
        tensors = dict(graph.tensors)
        named = set()
        for (old, _), new in self.edit.variants.items():
            original = self.edit.tensors[old]
            if new in tensors and old not in tensors and old not in named and tensors[new].size == original.size:
                tensors[new] = replace(tensors[new], name=original.name, label=original.label)
                named.add(old)
        return replace(graph, tensors=tensors)
