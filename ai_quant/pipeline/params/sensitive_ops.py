"""Ops that integer activations would ruin, found from the calibrated ranges and from the ops around them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ai_quant.base import text
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.graph import OUTPUT, Graph, Op
from ai_quant.litert.ops.activations import fused_clamp
from ai_quant.litert.ops.dynamic_range import moment_ops, power_layers
from ai_quant.litert.ops.indices import float_sources, is_layer
from ai_quant.litert.ops.links import Link, find_links
from ai_quant.litert.ops.roles import Fixed
from ai_quant.litert.ops.table import LAYERS
from ai_quant.numerics import dtypes
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.params.modes import as_weight_only, with_weight_formats
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.recipes.config import Mode

# An operand needs this many steps between itself and zero, or across its range, to keep its meaning.
MIN_STEPS = 8
_MAX_UPSTREAM_OPS = 32
_INT8_LEVELS = 256
_FEW_WEIGHTS = 1024  # leaving so few as float costs 3 kB
_HARMLESS_CLIPPING = 1.25  # results may pass a kernel's own range by this factor, as few come near their extreme
_SPLITS = {"SLICE": 0, "STRIDED_SLICE": 0, "UNPACK": 0, "SPLIT_V": 0, "SPLIT": 1}  # the position of the whole
_SINGULAR_INPUT = {"DIV": 1, "LOG": 0, "RSQRT": 0}


@dataclass(frozen=True)
class SensitiveOp:
    """An op that integer activations would harm, with the reason and the remedy."""

    op: Op
    why: str
    protected: tuple[Op, ...]  # the ops that need float activations to avoid it
    kept: tuple[Op, ...] = ()  # those that get them under any recipe, as the result would be wrong, not merely coarse
    exact: frozenset[int] = frozenset()  # tensors that must then be float where they enter a subgraph


def find_sensitive_ops(
    graph: Graph, plans: Mapping[int, OpPlan], ranges: Mapping[str, Range], integer_only: bool = False
) -> list[SensitiveOp]:
    """Return the ops whose values are too wide, too near zero or too alike for the integers that the plans give them.

    With `integer_only`, an op whose integer kernel runs is only named, as the target could not run it as float.
    """
    finder = _Finder(graph, plans, ranges)
    found = [sensitive for plan in plans.values() if plan.plugin_result is None for sensitive in finder.check(plan)]
    if integer_only:
        return [each if each.op.kind == "DIV" else replace(each, kept=(), exact=frozenset()) for each in found]
    return found


def keep_float(graph: Graph, plans: Mapping[int, OpPlan], sensitive_ops: Iterable[SensitiveOp]) -> dict[int, OpPlan]:
    """Return the plans with float activations for the `kept` ops. A large layer among them keeps integer weights."""
    changed = dict(plans)
    for sensitive in sensitive_ops:
        for op in sensitive.kept:
            plan = changed[op.id]
            if plan.mode is Mode.FLOAT or plan.plugin_result is not None:
                continue
            why = sensitive.why if op is sensitive.op else f"{graph.describe(sensitive.op)} is fragile"
            plan = as_weight_only(plan, why) if _is_large_layer(graph, op) else plan.because(why, Mode.FLOAT)
            changed[op.id] = with_weight_formats(graph, plan)
    return changed


def _weights(graph: Graph, op: Op) -> Constant | None:
    return graph.constant(op.inputs[1]) if op.kind in LAYERS else None


def _is_large_layer(graph: Graph, op: Op) -> bool:
    """Tell whether the op has weights that are worth quantizing, and not a mere filter or list of frequencies."""
    if op.kind not in LAYERS:
        return is_layer(op)
    weights = _weights(graph, op)
    return weights is not None and weights.size > _FEW_WEIGHTS


class _Finder:
    def __init__(self, graph: Graph, plans: Mapping[int, OpPlan], ranges: Mapping[str, Range]) -> None:
        self._graph = graph
        self._plans = plans
        self._ranges = ranges

    def check(self, plan: OpPlan) -> list[SensitiveOp]:
        """Return the findings on an op. Where one keeps it float, the others are idle advice, and are left out."""
        kind = plan.op.kind
        checks = _CHECKS.get(kind, ()) + (_STATIC_CHECKS.get(kind, ()) if plan.mode is Mode.STATIC else ())
        found = [sensitive for check in checks for sensitive in check(self, plan)]
        return [sensitive for sensitive in found if sensitive.kept] or found

    def check_phase(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a SIN or a COS whose argument spans so many turns that rounding on the way to it moves the result."""
        graph = self._graph
        op = plan.op
        width = self._width(op.inputs[0])
        if 0 < width * MIN_STEPS <= _INT8_LEVELS:
            return
        exact = float_sources(graph, self._links, op.inputs, lambda maker: _is_large_layer(graph, maker))
        makers = list(dict.fromkeys(graph.producers[tensor] for tensor in sorted(exact) if tensor in graph.producers))
        small = {maker: data for maker in makers if (data := _weights(graph, maker)) and data.size <= _FEW_WEIGHTS}
        if not width:  # without samples, the frequencies tell what inputs of about 1 would give
            width = max((float(np.ptp(data.values())) for data in small.values()), default=0)
        levels = [self._levels(maker) for maker in makers]
        levels += [_INT8_LEVELS for maker in small if self._plans[maker.id].mode is Mode.WEIGHT_ONLY]
        if width * MIN_STEPS > min(levels, default=math.inf):
            why = f"its argument spans {width:.3g} radians, so rounding it to {min(levels):.0f} levels moves the phase"
            protected = tuple(maker for maker in makers if not (maker.is_boundary or maker.called_subgraphs))
            yield SensitiveOp(op, why, protected, protected or (op,), frozenset(exact))

    def check_moments(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a SUB that takes a variance as mean(x * x) - mean(x) * mean(x), where rounding outweighs it."""
        op = plan.op
        ops = (op, *moment_ops(self._graph, op))
        levels = min(map(self._levels, ops))
        if any(self._plans[own.id].mode is Mode.WEIGHT_ONLY for own in ops):  # a rounded window no longer sums to 1
            levels = min(levels, _INT8_LEVELS)
        if len(ops) == 1 or levels == math.inf:
            return
        if self._width(op.outputs[0]):
            terms = min(map(self._width, op.inputs))
            smallest = max(self._range_of(op.outputs[0])[0], 0)
            if terms <= self._width(op.outputs[0]) or smallest * levels > MIN_STEPS * terms:
                return
        why = "it takes a variance as the difference of two averages, whose rounding errors would outweigh it"
        yield SensitiveOp(op, why, ops, ops)

    def check_powers(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a DIV, LOG or RSQRT of powers that dynamic layers make, which round a row's small values to zero."""
        layers = power_layers(self._graph, plan.op, plan.op.inputs[_SINGULAR_INPUT[plan.op.kind]])
        dynamic = tuple(layer for layer in layers if self._plans[layer.id].mode is Mode.DYNAMIC)
        if dynamic:
            why = f"it reads powers from {self._graph.describe(dynamic[0])}, which would lose the small ones if dynamic"
            yield SensitiveOp(plan.op, why, dynamic, dynamic)

    def check_fixed_result(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield an op whose results lie far below the range that is built into its kernel, or within a few steps."""
        op = plan.op
        role = plan.spec.outputs[0] if plan.spec else None
        if not (isinstance(role, Fixed) and plan.kernel and plan.kernel in role.qparams_by_type):
            return
        scale, zero_point = role.qparams_by_type[plan.kernel]
        floor = (dtypes.integer_range(plan.kernel)[0] - zero_point) * scale
        low, width = self._range_of(op.outputs[0])[0], self._width(op.outputs[0])
        if low < floor * _HARMLESS_CLIPPING < 0:
            why = f"its results reach {low:.3g}, and its {plan.kernel} kernel gives none below {floor:.3g}"
            yield SensitiveOp(op, why, (op,), (op,))
        elif 0 < width < MIN_STEPS * scale:
            why = f"its results span {width:.3g}, and its {plan.kernel} kernel has fixed steps of {scale:.3g}"
            yield SensitiveOp(op, why, self._and_readers(op))

    def check_exponent(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield an EXP whose input spans more than its type has levels."""
        op = plan.op
        width = self._width(op.inputs[0])
        if width > self._levels(op):
            why = f"its input spans {width:.3g}, so {plan.kernel} steps change its result e-fold"
            yield SensitiveOp(op, why, (op, *self._upstream(op.inputs[0])))

    def check_cancellation(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield an ADD or a SUB whose whole result is a few steps of an operand."""
        op = plan.op
        computed = [tensor for tensor in op.inputs if not self._graph.constant(tensor)]
        widest = max(map(self._width, computed), default=0)
        width = self._width(op.outputs[0])
        if 0 < width * self._levels(op) < MIN_STEPS * widest and not fused_clamp(op):
            why = f"it leaves {width:.3g} of values {widest:.3g} wide, which is only a few {plan.kernel} steps"
            yield SensitiveOp(op, why, ())  # where the offset begins is for a search to measure

    def check_singularity(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a DIV, LOG or RSQRT whose operand, or quotient, comes near zero."""
        op = plan.op
        levels = self._levels(op)
        operand = op.inputs[_SINGULAR_INPUT[op.kind]]
        is_division = op.kind == "DIV"
        if self._nears_zero(operand, levels):
            why = f"its {'divisor' if is_division else 'input'} comes too near zero for {plan.kernel}"
            protected = self._around_singularity(op, operand)
            without_weights = tuple(other for other in protected if not self._plans[other.id].formats)
            yield SensitiveOp(op, why, protected, without_weights if is_division else ())
        elif is_division and self._nears_zero(op.outputs[0], levels):
            yield SensitiveOp(op, "the integer kernel is wrong for quotients near zero", (op,), (op,))

    def check_softmax(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a SOFTMAX with more classes, or a wider spread of scores, than its type has levels."""
        op = plan.op
        levels = self._levels(op)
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
        levels = self._levels(op)
        widths = [self._width(tensor) for tensor in op.inputs if not self._graph.constant(tensor)]
        widths = [width for width in widths if width]
        if widths and min(widths) * levels < MIN_STEPS * self._width(op.outputs[0]):
            joined = f"it joins ranges {min(widths):.3g} and {max(widths):.3g} wide"
            why = f"{joined}, and one {plan.kernel} scale loses the narrower"
            if op.kind == "CONCATENATION" and self._graph.sole_consumer(op.outputs[0], OUTPUT):
                why += " (--split-outputs gives each its own)"
            yield SensitiveOp(op, why, self._and_readers(op))

    def check_split(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield an op that cuts a part out of a tensor whose other parts have a far wider range."""
        op = plan.op
        levels = self._levels(op)
        whole = op.inputs[_SPLITS[op.kind]]
        widths = [width for width in map(self._width, op.outputs) if width]
        if widths and min(widths) * levels < MIN_STEPS * self._width(whole):
            packed = f'"{self._name(whole)}" packs values {min(widths):.3g} and {self._width(whole):.3g} wide'
            why = f"{packed}, and one {plan.kernel} scale loses the narrower"
            yield SensitiveOp(op, why, (op, *self._upstream(whole)))

    def check_standardization(self, plan: OpPlan) -> Iterator[SensitiveOp]:
        """Yield a product with constants that magnify one step of an input to much of the result's range."""
        op = plan.op
        levels = self._levels(op)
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

    @cached_property
    def _links(self) -> list[Link]:
        return find_links(self._graph)

    def _levels(self, op: Op) -> float:
        """Return how many levels the op rounds its activations to."""
        plan = self._plans[op.id]
        if plan.plugin_result is not None:
            return math.inf
        if plan.mode is Mode.STATIC:
            return 2**plan.config.activations.num_bits
        return _INT8_LEVELS if plan.mode is Mode.DYNAMIC and is_layer(op) else math.inf

    def _name(self, tensor: int) -> str:
        return text.shortened(self._graph.tensors[tensor].label, 60)

    def _range_of(self, tensor: int) -> Range:
        data = self._graph.constant(tensor)
        return data.bounds() if data else self._ranges.get(self._graph.tensors[tensor].label, (0, 0))

    def _width(self, tensor: int) -> float:
        low, high = self._range_of(tensor)
        return max(high, 0) - min(low, 0)

    def _nears_zero(self, tensor: int, levels: float) -> bool:
        low, high = self._range_of(tensor)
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


_Checks = Mapping[str, tuple[Callable[[_Finder, OpPlan], Iterator[SensitiveOp]], ...]]
# What the ops before an op do to it, whatever its own mode.
_CHECKS: _Checks = {
    **dict.fromkeys(("SIN", "COS"), (_Finder.check_phase,)),
    **dict.fromkeys(_SINGULAR_INPUT, (_Finder.check_powers,)),
    "SUB": (_Finder.check_moments,),
}
_STATIC_CHECKS: _Checks = {
    **dict.fromkeys(_SINGULAR_INPUT, (_Finder.check_singularity,)),
    **dict.fromkeys(("LOG_SOFTMAX", "LOGISTIC", "TANH", "L2_NORMALIZATION"), (_Finder.check_fixed_result,)),
    **dict.fromkeys(("CONCATENATION", "PACK"), (_Finder.check_join,)),
    **dict.fromkeys(_SPLITS, (_Finder.check_split,)),
    **dict.fromkeys(("ADD", "SUB"), (_Finder.check_cancellation,)),
    "SOFTMAX": (_Finder.check_softmax,),
    "EXP": (_Finder.check_exponent,),
    "MUL": (_Finder.check_standardization,),
}
