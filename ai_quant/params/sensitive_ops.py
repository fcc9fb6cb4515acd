"""Ops that integer activations would ruin, found from the calibrated ranges."""

from collections.abc import Iterator, Mapping

from ai_quant.base.frozen import frozen
from ai_quant.calibration.statistics import Range
from ai_quant.model.graph import Graph, Op
from ai_quant.params.plan import OpPlan
from ai_quant.recipes.config import Mode

# An operand needs this many steps between itself and zero, or across its range, to keep its meaning.
MIN_STEPS = 8
_MAX_UPSTREAM_OPS = 32
_SINGULAR_INPUT = {"DIV": 1, "LOG": 0, "RSQRT": 0}


@frozen
class SensitiveOp:
    op: Op
    why: str
    protected: tuple[Op, ...]  # the ops that need float activations to avoid it
    is_fatal: bool = False  # the kernel would raise or be wrong, not merely coarse


def find_sensitive_ops(graph: Graph, plans: Mapping[int, OpPlan], ranges: Mapping[str, Range]) -> list[SensitiveOp]:
    finder = _Finder(graph, plans, ranges)
    static = (plan for plan in plans.values() if plan.mode is Mode.STATIC and plan.plugin_result is None)
    return [hazard for plan in static for hazard in finder.hazards(plan)]


class _Finder:
    def __init__(self, graph: Graph, plans: Mapping[int, OpPlan], ranges: Mapping[str, Range]) -> None:
        self._graph, self._plans, self._ranges = graph, plans, ranges

    def hazards(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        op = plan.op
        if op.kind not in (*_SINGULAR_INPUT, "CONCATENATION", "PACK", "SOFTMAX"):
            return
        levels = 2**plan.config.activations.num_bits
        if op.kind in _SINGULAR_INPUT:
            operand, is_division = op.inputs[_SINGULAR_INPUT[op.kind]], op.kind == "DIV"
            if self._nears_zero(operand, levels):
                why = f"its {'divisor' if is_division else 'input'} comes too near zero for {plan.kernel}"
                yield SensitiveOp(op, why, self._around_singularity(op, operand), is_division)
            elif is_division and self._nears_zero(op.outputs[0], levels):
                yield SensitiveOp(op, "the integer kernel is wrong for quotients near zero", (op,), is_fatal=True)
        elif op.kind == "SOFTMAX":
            classes = max(self._graph.tensors[op.inputs[0]].shape[-1:], default=1)
            spread = self._width(op.inputs[0]) * op.option("beta", 1.0)
            if classes >= levels:
                why = f"most of its {classes} probabilities round to zero in {plan.kernel}"
                yield SensitiveOp(op, why, self._and_readers(op))
            elif spread > levels:
                why = f"its scores span {spread:.3g}, so one {plan.kernel} step changes a probability e-fold"
                yield SensitiveOp(op, why, (op, *self._upstream(op.inputs[0])))
        else:
            widths = [w for tensor in op.inputs if not self._graph.constant(tensor) and (w := self._width(tensor))]
            if widths and min(widths) * levels < MIN_STEPS * self._width(op.outputs[0]):
                joined = f"it joins ranges {min(widths):.3g} and {max(widths):.3g} wide"
                yield SensitiveOp(
                    op, f"{joined}, and one {plan.kernel} scale loses the narrower", self._and_readers(op)
                )

    def _span(self, tensor: int) -> Range:
        data = self._graph.constant(tensor)
        return data.bounds() if data else self._ranges[self._graph.tensors[tensor].label]

    def _width(self, tensor: int) -> float:
        low, high = self._span(tensor)
        return max(high, 0) - min(low, 0)

    def _nears_zero(self, tensor: int, levels: int) -> bool:
        low, high = self._span(tensor)
        return max(low, -high) * levels <= MIN_STEPS * self._width(tensor)

    def _upstream(self, tensor: int) -> tuple[Op, ...]:
        """The ops that compute a tensor, back to and with the nearest layers that have weights."""
        found: dict[int, Op] = {}
        pending = [tensor]
        while pending and len(found) < _MAX_UPSTREAM_OPS:
            op = self._graph.producers.get(pending.pop(0))
            if op and not op.is_boundary and op.id not in found:
                found[op.id] = op
                if not self._plans[op.id].formats:
                    pending += op.inputs
        return tuple(found.values())

    def _around_singularity(self, op: Op, operand: int) -> tuple[Op, ...]:
        """What makes the small values, and the ops that carry them on until the result scales them back up."""
        before = self._upstream(operand)
        after = [
            reader for reader in self._graph.consumers(op.outputs[0]) if op.kind == "RSQRT" and not reader.is_boundary
        ]
        beside = [other for reader in (op, *after) for tensor in reader.inputs for other in self._upstream(tensor)]
        return tuple({other.id: other for other in (op, *before, *after, *beside)}.values())

    def _and_readers(self, op: Op) -> tuple[Op, ...]:
        """An op, those that pass its values on, and the first that compute with them."""
        found, pending = {op.id: op}, [op]
        while pending:
            for reader in (r for tensor in pending.pop().outputs for r in self._graph.consumers(tensor)):
                if reader.id not in found and not reader.is_boundary:
                    found[reader.id] = reader
                    spec = self._plans[reader.id].spec
                    if spec and spec.keeps_values:
                        pending.append(reader)
        return tuple(found.values())
