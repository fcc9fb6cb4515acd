"""Replace the ops of a lowered graph that a target does not take, wherever a workaround does better."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ai_quant.model.edit import Edit
from ai_quant.model.graph import Graph, Op
from ai_quant.targets.kernel import Kernel, unpacking_op
from ai_quant.targets.rules import Refusal
from ai_quant.targets.target import Target
from ai_quant.targets.workarounds import WORKAROUNDS, Rewriter


class Replacement(NamedTuple):
    """The ops that stand for one op, what the target still has against them, and the workarounds that were used."""

    ops: list[Op]
    refusals: list[Refusal]
    workarounds: list[str]


def severity(refusals: Iterable[Refusal]) -> int:
    """Return the worst effect, or 0 without any."""
    return max((refusal.effect for refusal in refusals), default=0)


class Legalizer:
    """Tries workarounds on the ops of one graph. Planning uses it on a sketch of one op, and lowering on the model."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._target = target
        self.edit = Edit(graph)
        self.tensors = self.edit.tensors
        self.producers = dict(graph.producers)

    def refusals(self, op: Op, starts_partition: bool = False) -> list[Refusal]:
        """Return what the target has against an op, and against the DEQUANTIZE ops that unpack its constants."""
        found = self._target.refusals(Kernel.of(self, op, starts_partition))
        for tensor in op.inputs:
            unpacking = unpacking_op(self, tensor)
            if unpacking:
                found += self._target.refusals(Kernel.of(self, unpacking))
        return found

    def best(self, op: Op, workarounds: Sequence[str], starts_partition: bool = False) -> Replacement:
        """Return the op itself, or the first combination of workarounds against which the target has least."""
        best = Replacement([op], self.refusals(op, starts_partition), [])
        for name in workarounds:
            if not best.refusals or not op.outputs:
                break
            ops = self.rewritten(op, name)
            others = [other for other in workarounds if other != name]
            # A constant's DEQUANTIZE is judged with its reader, whose own workaround may leave it unread.
            parts = [
                Replacement([new], [], []) if unpacking_op(self, new.outputs[0]) else self.best(new, others)
                for new in ops
            ]
            refusals = [refusal for part in parts for refusal in part.refusals]
            if ops and severity(refusals) < severity(best.refusals):
                used = [name, *(other for part in parts for other in part.workarounds)]
                best = Replacement([new for part in parts for new in part.ops], refusals, used)
        return best

    def rewritten(self, op: Op, workaround: str) -> list[Op]:
        """Return the ops that a workaround writes for an op, or none if it does not apply."""
        rewriter = Rewriter(self.edit, op, Kernel.of(self, op))
        write, _ = WORKAROUNDS[workaround]
        if not write(rewriter):
            return []
        self.producers.update((i, new) for new in rewriter.ops for i in new.outputs if i not in op.outputs)
        return rewriter.ops
