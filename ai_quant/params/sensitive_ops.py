"""Ops that integer activations would ruin, found from the calibrated ranges."""

import itertools
from collections.abc import Iterator, Mapping

from ai_quant.base import text
from ai_quant.base.frozen import frozen
from ai_quant.calibration.statistics import Range
from ai_quant.model.graph import Graph, Op
from ai_quant.params.plan import OpPlan
from ai_quant.recipes.config import Mode

# An operand needs this many steps between itself and zero, or across its range, to keep its meaning.
MIN_STEPS = 8
_MAX_UPSTREAM_OPS = 32
_SPLITS = {"SLICE": 0, "STRIDED_SLICE": 0, "UNPACK": 0, "SPLIT_V": 0, "SPLIT": 1}  # the position of the whole
_SINGULAR_INPUT = {"DIV": 1, "LOG": 0, "RSQRT": 0}


@frozen
class SensitiveOp:
    """An op that integer activations would harm, with the reason and the remedy."""

    op: Op
    why: str
    protected: tuple[Op, ...]  # the ops that need float activations to avoid it
    is_fatal: bool = False  # the kernel would raise or be wrong, not merely coarse


def find_sensitive_ops(graph: Graph, plans: Mapping[int, OpPlan], ranges: Mapping[str, Range]) -> list[SensitiveOp]:
    """Return the static ops whose calibrated ranges are too wide, or too near zero, for their type."""
    finder = _Finder(graph, plans, ranges)
    found: list[SensitiveOp] = []
    for plan in plans.values():
        if plan.mode is not Mode.STATIC or plan.plugin_result is not None:
            continue
        if plan.op.kind in _SINGULAR_INPUT:
            found += finder.check_singularity(plan)
        elif plan.op.kind == "SOFTMAX":
            found += finder.check_softmax(plan)
        elif plan.op.kind in ("CONCATENATION", "PACK"):
            found += finder.check_join(plan)
        elif plan.op.kind in _SPLITS:
            found += finder.check_split(plan)
        elif plan.op.kind == "MUL":
            found += finder.check_standardization(plan)
    return found


class _Finder:
    def __init__(self, graph: Graph, plans: Mapping[int, OpPlan], ranges: Mapping[str, Range]) -> None:
        self._graph = graph
        self._plans = plans
        self._ranges = ranges

    def check_singularity(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a DIV, LOG or RSQRT whose operand, or quotient, comes near zero."""
        op = plan.op
        levels = 2**plan.config.activations.num_bits
        operand = op.inputs[_SINGULAR_INPUT[op.kind]]
        is_division = op.kind == "DIV"
        if self._nears_zero(operand, levels):
            why = f"its {'divisor' if is_division else 'input'} comes too near zero for {plan.kernel}"
            yield SensitiveOp(op, why, self._around_singularity(op, operand), is_fatal=is_division)
        elif is_division and self._nears_zero(op.outputs[0], levels):
            yield SensitiveOp(op, "the integer kernel is wrong for quotients near zero", (op,), is_fatal=True)

    def check_softmax(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a SOFTMAX with more classes, or a wider spread of scores, than its type has levels."""
        op = plan.op
        levels = 2**plan.config.activations.num_bits
        classes = max(self._graph.tensors[op.inputs[0]].shape[-1:], default=1)
        spread = self._width(op.inputs[0]) * op.option("beta", 1.0)
        if classes >= levels:
            why = f"most of its {classes} probabilities round to zero in {plan.kernel}"
            yield SensitiveOp(op, why, self._and_readers(op))
        elif spread > levels:
            why = f"its scores span {spread:.3g}, so one {plan.kernel} step changes a probability e-fold"
            yield SensitiveOp(op, why, (op, *self._upstream(op.inputs[0])))

    def check_join(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a CONCATENATION or a PACK whose inputs' ranges are too unlike for one scale."""
        op = plan.op
        levels = 2**plan.config.activations.num_bits
        widths = [self._width(tensor) for tensor in op.inputs if not self._graph.constant(tensor)]
        widths = [width for width in widths if width]
        if widths and min(widths) * levels < MIN_STEPS * self._width(op.outputs[0]):
            joined = f"it joins ranges {min(widths):.3g} and {max(widths):.3g} wide"
            why = f"{joined}, and one {plan.kernel} scale loses the narrower"
            yield SensitiveOp(op, why, self._and_readers(op))

    def check_split(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield an op that cuts a part out of a tensor whose other parts have a far wider range."""
        op = plan.op
        levels = 2**plan.config.activations.num_bits
        whole = op.inputs[_SPLITS[op.kind]]
        widths = [width for width in map(self._width, op.outputs) if width]
        if widths and min(widths) * levels < MIN_STEPS * self._width(whole):
            packed = f'"{self._name(whole)}" packs values {min(widths):.3g} and {self._width(whole):.3g} wide'
            why = f"{packed}, and one {plan.kernel} scale loses the narrower"
            yield SensitiveOp(op, why, (op, *self._upstream(whole)))

    def check_standardization(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a product with constants that magnify one step of an input to much of the result's range."""
        op = plan.op
        levels = 2**plan.config.activations.num_bits
        factors = [data for data in map(self._graph.constant, op.inputs) if data and data.size > 1]
        if not factors:
            return
        # Inside a model, the large factors of a batch norm belong to channels that hardly matter.
        before = self._graph.upstream(op.inputs, through=lambda maker: maker.kind in ("ADD", "SUB"))
        makers = list(itertools.islice(before, 3))
        if not 0 < len(makers) < 3 or not makers[-1].is_boundary:
            return
        reader = (op, *makers)[-2]
        gain = max(map(abs, factors[0].bounds()))
        for source in set(reader.inputs) & set(makers[-1].outputs):
            if self._width(op.outputs[0]) * levels < MIN_STEPS * gain * self._width(source):
                unlike = f'"{self._name(source)}" holds features of unlike sizes'
                yield SensitiveOp(op, f"{unlike}, and one {plan.kernel} scale loses the small", (op, *makers[:-1]))

    def _name(self, tensor: int) -> str:
        return text.shortened(self._graph.tensors[tensor].label, 60)

    def _span(self, tensor: int) -> Range:
        data = self._graph.constant(tensor)
        return data.bounds() if data else self._ranges.get(self._graph.tensors[tensor].label, (0, 0))

    def _width(self, tensor: int) -> float:
        low, high = self._span(tensor)
        return max(high, 0) - min(low, 0)

    def _nears_zero(self, tensor: int, levels: int) -> bool:
        low, high = self._span(tensor)
        return max(low, -high) * levels <= MIN_STEPS * self._width(tensor)

    def _upstream(self, tensor: int) -> tuple[Op, ...]:
        """Return the ops that compute a tensor, back to and including the nearest layers that have weights."""
        ops = self._graph.upstream([tensor], through=lambda op: not self._plans[op.id].formats)
        return tuple(itertools.islice((op for op in ops if not op.is_boundary), _MAX_UPSTREAM_OPS))

    def _around_singularity(self, op: Op, operand: int) -> tuple[Op, ...]:
        """Return the ops that make the small values, and those that carry them until they are scaled back up."""
        before = self._upstream(operand)
        after = []
        if op.kind == "RSQRT":
            after = [reader for reader in self._graph.consumers(op.outputs[0]) if not reader.is_boundary]
        beside = [other for reader in (op, *after) for tensor in reader.inputs for other in self._upstream(tensor)]
        return tuple({other.id: other for other in (op, *before, *after, *beside)}.values())

    def _and_readers(self, op: Op) -> tuple[Op, ...]:
        """Return an op, the ops that pass its values on, and the first that compute with them."""
        readers = self._graph.downstream(op.outputs, through=self._keeps_values)
        return (op, *(reader for reader in readers if not reader.is_boundary))

    def _keeps_values(self, op: Op) -> bool:
        spec = self._plans[op.id].spec
        return spec is not None and spec.keeps_values
