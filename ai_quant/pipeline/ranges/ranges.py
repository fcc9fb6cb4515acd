"""MSE range calibration, for samples that calibration has not seen, and with the error as each reader sees it.

A range is first narrowed to what its readers can tell apart, such as -6.5 to 6.5 before a LOGISTIC. Within that it is
the one with the least expected error on new samples, which may be stronger than the known ones. So some tensors are
clipped and others widened, the more so the fewer and the more varied the samples are. One that reaches an output is
never clipped, as its rare extremes may be the very detections. Scale alignment follows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.base.parallel import mapped
from ai_quant.litert.model.graph import ABSENT, Graph, Note, Op
from ai_quant.litert.ops.activations import ANY, FLAT_OUTSIDE, result_limits
from ai_quant.litert.ops.roles import Fixed, Shared
from ai_quant.litert.ops.table import OPS
from ai_quant.numerics.affine import FLOAT_MAX
from ai_quant.pipeline.calibration.clipping import narrowed
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.equalization.importance import TINY
from ai_quant.pipeline.ranges import scale_alignment
from ai_quant.pipeline.ranges.range_losses import RangeLosses
from ai_quant.pipeline.ranges.tensor_uses import TensorUses
from ai_quant.recipes.config import RANGE_KEYS, TensorQuantizationConfig

_INT16_ROOM = 1.5  # for inputs unlike the samples; it costs under one bit of sixteen
_MIN_GAIN = 0.9  # the share of the loss that may remain
_WIDEST_ALIGNED = 1e15  # the squares of wider ranges overflow


@dataclass(frozen=True)
class _QParamsGroup:
    """An op's result, and after it the float tensors that take their qparams from it."""

    producer: Op
    tensors: list[int]

    @property
    def root(self) -> int:
        return self.tensors[0]


def choose_ranges(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Choose another range for each group of tensors that share qparams, where that loses less."""
    graph = calibrated.graph
    groups = {group.root: group for group in _qparams_groups(graph)}
    chooser = _Chooser(calibrated, {i: root for root, group in groups.items() for i in group.tensors})
    ranges = dict(calibrated.ranges)
    chosen: dict[int, tuple[Range, str]] = {}
    narrow = {}
    for root, group in groups.items():
        if _is_all_int16(calibrated, group.tensors) and not _has_fixed_result(group.producer):
            labels = (graph.tensors[i].label for i in group.tensors)
            ranges |= {label: _widened(ranges[label], _INT16_ROOM) for label in labels if label in ranges}
        else:
            narrow[root] = group
    for root, bounds in zip(narrow, mapped(chooser.choose, list(narrow.values())), strict=True):
        if bounds and bounds != calibrated.range_of(root):
            is_finer = np.ptp(bounds) < np.ptp(calibrated.range_of(root))
            chosen[root] = bounds, "for finer steps" if is_finer else "as new samples are likely to pass that"
    candidates = {root: chooser.candidates[root] for root in narrow if root in chooser.candidates}  # in running order
    for root, bounds, is_exact in scale_alignment.alignments(candidates):
        chosen[root] = bounds, f"so that {'it' if is_exact else 'its reader'} has less to round"
    notes = list(graph.notes)
    for root, (bounds, why) in chosen.items():
        # Tensors after the first have ranges within its own, and the planner joins them all.
        for label in (graph.tensors[i].label for i in groups[root].tensors):
            low, high = np.clip(ranges[label], *bounds).tolist()
            ranges[label] = low, high
        ranges[graph.tensors[root].label] = bounds
        was = "{:.3g} to {:.3g}".format(*calibrated.range_of(root))
        text = f"its range is {bounds[0]:.3g} to {bounds[1]:.3g} in place of {was}, {why}"
        notes.append(Note(groups[root].producer, text))
    return replace(calibrated, graph=replace(graph, notes=tuple(notes)), ranges=ranges)


def _is_all_int16(calibrated: CalibratedGraph, tensors: list[int]) -> bool:
    """Tell whether only int16 ops touch these tensors, and their range is ours to choose."""
    graph = calibrated.graph
    ops = (op for i in tensors for op in (graph.producers[i], *graph.consumers(i)))
    is_free = not any(map(calibrated.is_given, tensors))
    return is_free and all(map(calibrated.is_int16, ops))


def _has_fixed_result(op: Op) -> bool:
    return op.kind in OPS and any(isinstance(role, Fixed) for role in OPS[op.kind].outputs)


def _widened(bounds: Range, factor: float) -> Range:
    """Return the range with each end further from zero. An end that is nearest to zero stays."""
    low, high = bounds
    return max(min(low, low * factor), -FLOAT_MAX), min(max(high, high * factor), FLOAT_MAX)


def _within(bounds: Range, limits: Range) -> Range:
    return max(bounds[0], limits[0]), min(bounds[1], limits[1])


def _covering(bounds: Range, other: Range) -> Range:
    return min(bounds[0], other[0]), max(bounds[1], other[1])


def _sharing_operands(op: Op) -> int:
    """Return how many data operands have the qparams of the op's results."""
    roles = OPS[op.kind].roles(op) if op.kind in OPS else ()
    sides = [slot.is_output for slot, _, role in roles if isinstance(role, Shared)]
    return sides.count(False) if True in sides else 0


def _exact_operands(op: Op) -> tuple[int, ...]:
    return op.inputs[: OPS[op.kind].exact_inputs] if op.kind in OPS else ()


def _keeps_qparams(op: Op) -> bool:
    return _sharing_operands(op) == 1


def _qparams_groups(graph: Graph) -> Iterator[_QParamsGroup]:
    def is_follower(op: Op) -> bool:
        return _keeps_qparams(op) and graph.tensors[op.outputs[0]].is_float

    for producer in graph.ops():
        roots = () if _keeps_qparams(producer) else (i for i in producer.outputs if i != ABSENT)
        for root in roots:
            followers = filter(is_follower, graph.downstream([root], through=is_follower))
            following = (i for op in followers for i in op.outputs if graph.tensors[i].is_float)
            yield _QParamsGroup(producer, [root, *following])


class _Chooser:
    """Chooses each group's range by itself. `candidates` collects those whose scales may then be aligned, by root."""

    def __init__(self, calibrated: CalibratedGraph, root_of: dict[int, int]) -> None:
        self._calibrated = calibrated
        self._graph = calibrated.graph
        self._root_of = root_of
        self._uses = TensorUses(calibrated.graph)
        self._losses = RangeLosses(calibrated, self._uses)
        self.candidates: dict[int, scale_alignment.Candidate] = {}

    @np.errstate(over="ignore")  # as in the caller, whose setting a thread does not share
    def choose(self, group: _QParamsGroup) -> Range | None:
        """Return the best range for the group, or None if that is not ours to choose."""
        graph = self._graph
        uses = [(i, op) for i in group.tensors for op in graph.consumers(i) if not _keeps_qparams(op)]
        uses = [(i, op) for i, op in uses if op not in self._uses.gain_ops]
        ops = [group.producer, *(op for _, op in uses)]
        config = self._free_config(group, ops) if uses else None
        if config is None:
            return None
        whole = self._calibrated.range_of(group.root)
        lows, highs = zip(*(FLAT_OUTSIDE.get(op.kind, ANY) for _, op in uses), strict=True)
        # An average keeps its input's qparams, and feels values that its own result never reaches.
        followers = map(graph.producers.__getitem__, group.tensors[1:])
        averages = [op for op in followers if not OPS[op.kind].keeps_values]
        uses += [(op.inputs[0], op) for op in averages]
        felt = ANY if averages else (min(lows), max(highs))
        bounds = _within(whole, felt)
        loss = self._losses.of(group.producer, uses, bounds, config.symmetric)
        if loss is None:
            return bounds
        reaches_output = any(self._uses.reaches_output(tensor) for tensor, _ in uses)
        least = bounds if reaches_output else (0.0, 0.0)
        widest = _covering(_widened(whole, loss.growth), loss.extremes)
        widest = _within(_within(widest, result_limits(group.producer)), felt)
        found = narrowed(widest, lambda trial: loss.total(_covering(trial, least)), config.symmetric)
        found = _covering(found, least)
        if loss.total(found) < _MIN_GAIN * loss.total(bounds):
            bounds = found
        # A symmetric range has other steps than its width says.
        if self._may_align(ops, bounds) and not config.symmetric:
            noises = scale_alignment.noises_by_level(bounds, loss, may_narrow=not reaches_output)
            operands = tuple(self._root_of.get(i, ABSENT) for i in _exact_operands(group.producer))
            self.candidates[group.root] = scale_alignment.Candidate(
                bounds, noises, operands, self._inexact_share(group.producer)
            )
        return bounds

    def _free_config(self, group: _QParamsGroup, ops: list[Op]) -> TensorQuantizationConfig | None:
        """Return the int8 config of the ops around the group, unless a kernel, a user or training sets its range."""
        calibrated = self._calibrated
        rule = next((calibrated.rules[op.origin].rule for op in ops if calibrated.is_int8(op)), None)
        if _has_fixed_result(group.producer) or rule is None or any(map(calibrated.is_given, group.tensors)):
            return None
        if not all(self._graph.tensors[i].label in calibrated.ranges for i in group.tensors):
            return None
        config = rule.op_config.activations
        return config if config.algorithm_params.keys().isdisjoint(RANGE_KEYS) else None

    def _may_align(self, ops: list[Op], bounds: Range) -> bool:
        """Tell whether one of these ops could be exact, and none lets the planner widen the range that they share."""
        is_plain = all(map(self._calibrated.is_int8, ops)) and not any(map(_sharing_operands, ops))
        return is_plain and any(map(_exact_operands, ops)) and 0 < bounds[1] - bounds[0] < _WIDEST_ALIGNED

    def _inexact_share(self, op: Op) -> float:
        """Return the share of its results that an op rounds even with aligned scales."""
        if not (op.kind in OPS and OPS[op.kind].is_leaky):
            return 0.0
        stats = self._calibrated.statistics_of(op.inputs[0])
        importance = self._losses.importance.get(op.outputs[0])
        if stats is None or importance is None or importance.shape != stats.low.shape:
            return 1.0
        negative = stats.weights @ (stats.rows < 0)
        return float(importance @ negative / (importance.sum() + TINY))
