"""Choose each int8 range for new samples: narrower if its readers cannot tell, and wider if it is likely to clip."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.litert.model.graph import ABSENT, Graph, Note, Op
from ai_quant.litert.ops.activations import ANY, FLAT_OUTSIDE, result_limits
from ai_quant.litert.ops.roles import Fixed, Shared
from ai_quant.litert.ops.table import OPS
from ai_quant.numerics.affine import FLOAT_MAX
from ai_quant.pipeline.calibration.clipping import narrowed
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.equalization.importance import TINY
from ai_quant.pipeline.ranges import grids
from ai_quant.pipeline.ranges.range_losses import RangeLosses
from ai_quant.pipeline.ranges.tensor_uses import TensorUses
from ai_quant.recipes.config import RANGE_KEYS, TensorQuantizationConfig

_INT16_ROOM = 1.5  # for inputs unlike the samples; it costs under one bit of sixteen
_MIN_GAIN = 0.9  # the share of the loss that may remain
_WIDEST_ALIGNED = 1e15  # the squares of wider ranges overflow


@dataclass(frozen=True)
class _Family:
    """An op's result, and after it the float tensors that take their qparams from it."""

    producer: Op
    tensors: list[int]

    @property
    def root(self) -> int:
        return self.tensors[0]


def choose_ranges(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Choose another range for each family of tensors that share qparams, where that loses less."""
    graph = calibrated.graph
    families = {family.root: family for family in _families(graph)}
    chooser = _Chooser(calibrated, {i: root for root, family in families.items() for i in family.tensors})
    ranges = dict(calibrated.ranges)
    chosen: dict[int, tuple[Range, str]] = {}
    for root, family in families.items():
        if _is_all_int16(calibrated, family.tensors):
            labels = (graph.tensors[i].label for i in family.tensors)
            ranges |= {label: _widened(ranges[label], _INT16_ROOM) for label in labels if label in ranges}
        elif (span := chooser.choose(family)) and span != calibrated.span(root):
            is_finer = np.ptp(span) < np.ptp(calibrated.span(root))
            chosen[root] = span, "for finer steps" if is_finer else "as new samples are likely to pass that"
    for root, span, is_exact in grids.alignments(chooser.members):
        chosen[root] = span, f"so that {'it' if is_exact else 'its reader'} has less to round"
    notes = list(graph.notes)
    for root, (span, why) in chosen.items():
        # Tensors after the first have ranges within its own, and the planner joins them all.
        for label in (graph.tensors[i].label for i in families[root].tensors):
            low, high = np.clip(ranges[label], *span).tolist()
            ranges[label] = low, high
        ranges[graph.tensors[root].label] = span
        was = "{:.3g} to {:.3g}".format(*calibrated.span(root))
        text = f"its range is {span[0]:.3g} to {span[1]:.3g} in place of {was}, {why}"
        notes.append(Note(families[root].producer, text))
    return replace(calibrated, graph=replace(graph, notes=tuple(notes)), ranges=ranges)


def _is_all_int16(calibrated: CalibratedGraph, family: list[int]) -> bool:
    """Tell whether only int16 ops touch these tensors, and their range is ours to choose."""
    graph = calibrated.graph
    ops = (op for i in family for op in (graph.producers[i], *graph.consumers(i)))
    is_free = not any(map(calibrated.is_given, family))
    return is_free and all(map(calibrated.is_int16, ops))


def _widened(span: Range, factor: float) -> Range:
    """Return the range with each end further from zero. An end that is nearest to zero stays."""
    low, high = span
    return max(min(low, low * factor), -FLOAT_MAX), min(max(high, high * factor), FLOAT_MAX)


def _within(span: Range, limits: Range) -> Range:
    return max(span[0], limits[0]), min(span[1], limits[1])


def _covering(span: Range, other: Range) -> Range:
    return min(span[0], other[0]), max(span[1], other[1])


def _sharing_operands(op: Op) -> int:
    """Return how many data operands have the qparams of the op's results."""
    roles = OPS[op.kind].roles(op) if op.kind in OPS else ()
    sides = [slot.is_output for slot, _, role in roles if isinstance(role, Shared)]
    return sides.count(False) if True in sides else 0


def _exact_operands(op: Op) -> tuple[int, ...]:
    return op.inputs[: OPS[op.kind].exact_inputs] if op.kind in OPS else ()


def _keeps_qparams(op: Op) -> bool:
    return _sharing_operands(op) == 1


def _families(graph: Graph) -> Iterator[_Family]:
    def is_follower(op: Op) -> bool:
        return _keeps_qparams(op) and graph.tensors[op.outputs[0]].is_float

    for producer in graph.ops():
        roots = () if _keeps_qparams(producer) else (i for i in producer.outputs if i != ABSENT)
        for root in roots:
            followers = filter(is_follower, graph.downstream([root], through=is_follower))
            following = (i for op in followers for i in op.outputs if graph.tensors[i].is_float)
            yield _Family(producer, [root, *following])


class _Chooser:
    """Chooses each family's range by itself. `members` collects those that may then join a grid, by root."""

    def __init__(self, calibrated: CalibratedGraph, root_of: dict[int, int]) -> None:
        self._calibrated = calibrated
        self._graph = calibrated.graph
        self._root_of = root_of
        self._uses = TensorUses(calibrated)
        self._losses = RangeLosses(calibrated, self._uses)
        self.members: dict[int, grids.Member] = {}

    def choose(self, family: _Family) -> Range | None:
        """Return the best range for the family, or None if that is not ours to choose."""
        graph = self._graph
        uses = [(i, op) for i in family.tensors for op in graph.consumers(i) if not _keeps_qparams(op)]
        uses = [(i, op) for i, op in uses if op not in self._uses.gain_ops]
        ops = [family.producer, *(op for _, op in uses)]
        config = self._free_config(family, ops) if uses else None
        if config is None:
            return None
        whole = self._calibrated.span(family.root)
        lows, highs = zip(*(FLAT_OUTSIDE.get(op.kind, ANY) for _, op in uses), strict=True)
        # An average keeps its input's qparams, and feels values that its own result never reaches.
        followers = map(graph.producers.__getitem__, family.tensors[1:])
        averages = [op for op in followers if not OPS[op.kind].keeps_values]
        uses += [(op.inputs[0], op) for op in averages]
        felt = ANY if averages else (min(lows), max(highs))
        span = _within(whole, felt)
        loss = self._losses.of(family.producer, uses, span, config.symmetric)
        if loss is None:
            return span
        is_exposed = any(self._uses.is_exposed(tensor) for tensor, _ in uses)
        least = span if is_exposed else (0.0, 0.0)
        widest = _covering(_widened(whole, loss.growth), loss.reach)
        widest = _within(_within(widest, result_limits(family.producer)), felt)
        found = narrowed(widest, lambda trial: loss.total(_covering(trial, least)), config.symmetric)
        found = _covering(found, least)
        if loss.total(found) < _MIN_GAIN * loss.total(span):
            span = found
        # A symmetric range has other steps than its width says.
        if self._may_join_grid(ops, span) and not config.symmetric:
            noises = grids.noises_by_level(span, loss, may_narrow=not is_exposed)
            operands = tuple(self._root_of.get(i, ABSENT) for i in _exact_operands(family.producer))
            self.members[family.root] = grids.Member(span, noises, operands, self._inexact_share(family.producer))
        return span

    def _free_config(self, family: _Family, ops: list[Op]) -> TensorQuantizationConfig | None:
        """Return the int8 config of the ops around the family, unless a kernel, a user or training sets its range."""
        calibrated = self._calibrated
        spec = OPS.get(family.producer.kind)
        is_fixed = spec is not None and any(isinstance(role, Fixed) for role in spec.outputs)
        rule = next((calibrated.rules[op.origin].rule for op in ops if calibrated.is_int8(op)), None)
        if is_fixed or rule is None or any(map(calibrated.is_given, family.tensors)):
            return None
        if not all(self._graph.tensors[i].label in calibrated.ranges for i in family.tensors):
            return None
        config = rule.op_config.activations
        return config if config.algorithm_params.keys().isdisjoint(RANGE_KEYS) else None

    def _may_join_grid(self, ops: list[Op], span: Range) -> bool:
        """Tell whether one of these ops could be exact, and none lets the planner widen the range that they share."""
        is_plain = all(map(self._calibrated.is_int8, ops)) and not any(map(_sharing_operands, ops))
        return is_plain and any(map(_exact_operands, ops)) and 0 < span[1] - span[0] < _WIDEST_ALIGNED

    def _inexact_share(self, op: Op) -> float:
        """Return the share of its results that an op rounds even on its operands' grid."""
        if not (op.kind in OPS and OPS[op.kind].is_leaky):
            return 0.0
        stats = self._calibrated.statistics_of(op.inputs[0])
        importance = self._losses.importance.get(op.outputs[0])
        if stats is None or importance is None or importance.shape != stats.low.shape:
            return 1.0
        negative = stats.weights @ (stats.rows < 0)
        return float(importance @ negative / (importance.sum() + TINY))
