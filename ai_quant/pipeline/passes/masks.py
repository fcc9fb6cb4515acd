"""Keep "minus infinity" in attention masks and padding from destroying a tensor's scale.

A masked score only has to end far enough below the others for the softmax to ignore it. So the huge
constant gives way to a finite floor, and each tensor on the way gets a range that stops there. Integer
kernels saturate, which does the rest.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.litert.model.constants import Constant, Mapped
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, INPUT, Graph, Op
from ai_quant.litert.ops.activations import FLAT_OUTSIDE
from ai_quant.litert.ops.links import find_links
from ai_quant.litert.ops.table import OPS
from ai_quant.numerics.affine import FLOAT_MAX
from ai_quant.numerics.mask_values import MASK_MAGNITUDE
from ai_quant.pipeline.calibration.statistics import Range, Statistics

DEFAULT_FLOOR = -255.0
_HOLDERS = ("ADD", "SUB", "MUL", "DIV", "SELECT", "SELECT_V2")
_WIDEST_GATE = 256.0  # beyond this span of its input, one int8 step is much of the slope of a LOGISTIC or a TANH
_MAX_PATH = 64  # the most ops between a mask and its softmax; it bounds the recursion


def floor_all_masks(graph: Graph, floor: float | None) -> Graph:
    """Replace each huge negative value in a constant operand of ADD, SUB, MUL, DIV and SELECT."""
    edit = Edit(graph)
    floored: dict[int, int] = {}
    for op in graph.ops(*_HOLDERS):
        for tensor in op.inputs:
            data = graph.constant(tensor)
            if tensor not in floored and data and data.dtype == "float32" and data.bounds()[0] <= -MASK_MAGNITUDE:
                floored[tensor] = edit.add_constant("mask", _replaced(data, -1, MASK_MAGNITUDE, floor or DEFAULT_FLOOR))
        if not floored.keys().isdisjoint(op.inputs):
            inputs = tuple(floored.get(tensor, tensor) for tensor in op.inputs)
            edit.replace_op(op, [replace(op, inputs=inputs)], f"its mask value is now {floor or DEFAULT_FLOOR:g}")
    return edit.finish_if_changed()


def _replaced(data: Constant, sign: int, threshold: float, value: float) -> Constant:
    """Put `value` in place of each element that is at least `threshold` in the direction of `sign`."""
    value = min(max(value, -FLOAT_MAX), FLOAT_MAX)
    tag = ("mask", sign, threshold, value)
    return Mapped(data, "float32", tag, lambda rows, _: np.where(sign * rows >= threshold, np.float32(value), rows))


@dataclass(frozen=True)
class _Masked:
    """A tensor some of whose values are masked. Ranges are as seen by the softmax's sign, so masks are low."""

    tensor: int
    sign: int  # -1 if the tensor is subtracted, so that its masked values are high
    clean: Range  # of the values that are not masked
    reader: Op
    # Each masked operand, with a gain and an offset: this tensor is at most gain * operand + offset.
    parts: tuple[tuple["_Masked", float, float], ...] = ()


def bound_masks(
    graph: Graph, statistics: Statistics, bits: Callable[[Op], int | None], floor: float | None = None
) -> tuple[Graph, Statistics]:
    """Bound the masks that flow into a softmax for which `bits` gives the width of its integer input."""
    widths = {op: bits(op) for op in graph.ops("SOFTMAX", "LOG_SOFTMAX")}
    softmaxes = [(op, width) for op, width in widths.items() if width]
    if not softmaxes:
        return graph, statistics
    tracer = _Tracer(graph, statistics)
    bottoms: dict[int, tuple[_Masked, float]] = {}
    readers: dict[int, dict[int, Op]] = {}

    def require(masked: _Masked, bottom: float, deepest: float) -> None:
        """Record that the masked values must be at or under `bottom`, and what that asks of the operands."""
        if masked.tensor in tracer.pure:
            is_set_by_user = floor and graph.constant(masked.tensor)
            bottom = floor if floor and is_set_by_user else min(bottom, floor or deepest)
        readers.setdefault(masked.tensor, {})[masked.reader.id] = masked.reader
        if bottom < bottoms.get(masked.tensor, (masked, math.inf))[1]:
            bottoms[masked.tensor] = masked, bottom
            for part, gain, offset in masked.parts:
                require(part, (bottom - offset) / gain, deepest)

    for op, width in softmaxes:
        beta = op.option("beta", 1.0)
        masked = tracer.trace(op.inputs[0], 1, op) if beta > 0 else None
        if masked:
            # All masked entries of a row together must weigh less than one step of the output.
            margin = math.log(max(graph.tensors[op.inputs[0]].shape[-1:], default=1) * 2**width or 1) / beta
            require(masked, masked.clean[0] - margin, DEFAULT_FLOOR if width > 8 else 0)
    return _apply(graph, statistics, bottoms, readers)


def _apply(
    graph: Graph, statistics: Statistics, bottoms: dict[int, tuple[_Masked, float]], readers: dict[int, dict[int, Op]]
) -> tuple[Graph, Statistics]:
    """Raise each constant mask to its bottom, and end the range of each computed one there."""
    edit = Edit(graph)
    ranges: dict[str, Range] = {}
    changed: dict[int, Op] = {}
    lowest: dict[Hashable, float] = {}  # by buffer and sign, so that masks on one buffer stay on one
    for tensor, (masked, bottom) in bottoms.items():
        if data := graph.constant(tensor):
            lowest[data.key, masked.sign] = min(bottom, lowest.get((data.key, masked.sign), bottom))
    for tensor, (masked, bottom) in bottoms.items():
        if data := graph.constant(tensor):
            value = masked.sign * lowest[data.key, masked.sign]
            floored = edit.add_constant("mask", _replaced(data, -masked.sign, -DEFAULT_FLOOR, value))
            for op in readers[tensor].values():
                op = changed.get(op.id, op)
                changed[op.id] = replace(op, inputs=tuple(floored if i == tensor else i for i in op.inputs))
                edit.replace_op(op, [changed[op.id]], f"its mask value is now {value:.4g}")
        else:
            ends = (masked.sign * bottom, masked.sign * masked.clean[1])
            ranges[graph.tensors[tensor].label] = (min(ends), max(ends))
    return edit.finish_if_changed(), statistics.with_ranges(ranges)


class _Tracer:
    """Walks back from a softmax, through the ops that a mask can pass."""

    def __init__(self, graph: Graph, statistics: Statistics) -> None:
        self._graph = graph
        self._ranges = statistics.ranges
        self._links = {tensor: link for link in find_links(graph) for slot, tensor in link if slot.is_output}
        self._ops = {op.id: op for op in graph.ops(virtual=True)}
        self._known: dict[tuple[int, int], _Masked | None] = {}
        self.pure: set[int] = set()  # tensors that hold a mask and no scores

    def trace(self, tensor: int, sign: int, reader: Op, depth: int = 0) -> _Masked | None:
        """Return how a tensor is masked, or None if it holds no mask."""
        if (tensor, sign) not in self._known:
            self._known[tensor, sign] = None
            bounds = self._range_of(tensor, sign)
            if bounds and bounds[0] <= DEFAULT_FLOOR / 2 and depth < _MAX_PATH:
                self._known[tensor, sign] = self._explain(_Masked(tensor, sign, bounds, reader), depth + 1)
        found = self._known[tensor, sign]
        return found and replace(found, reader=reader)

    def _range_of(self, tensor: int, sign: int) -> Range | None:
        """Return the range of `sign` times a float tensor, if it is known."""
        if tensor == ABSENT or not self._graph.tensors[tensor].is_float:
            return None
        data = self._graph.constant(tensor)
        bounds = data.bounds() if data else self._ranges.get(self._graph.tensors[tensor].label)
        if bounds is None or sign > 0:
            return bounds
        return -bounds[1], -bounds[0]

    def _explain(self, masked: _Masked, depth: int) -> _Masked | None:
        """Return `masked` with its clean range and its parts, or None if its low values are no mask."""
        op = self._graph.producers.get(masked.tensor)
        sign = masked.sign
        if data := self._graph.constant(masked.tensor):
            values = sign * data.values()
            kept = values[values > DEFAULT_FLOOR]
            clean = (float(kept.min()), float(kept.max())) if kept.size else (0.0, 0.0)
            return self._as_pure(replace(masked, clean=clean)) if kept.size < values.size else None
        if op is None or op.fused_activation:
            return None
        if masked.tensor in self._links:
            ends = [(tensor, self._ops[slot.op]) for slot, tensor in self._links[masked.tensor] if not slot.is_output]
            return self._picked(masked, ends, depth)
        if op.kind == INPUT:
            is_mask = masked.clean[0] <= -MASK_MAGNITUDE and masked.clean[1] == 0
            return self._as_pure(replace(masked, clean=(0.0, 0.0))) if is_mask else None
        if op.kind in ("ADD", "SUB"):
            return self._summed(masked, op, (sign, sign if op.kind == "ADD" else -sign), depth)
        if op.kind in ("MUL", "DIV"):
            return self._scaled(masked, op, depth)
        if op.kind in OPS and OPS[op.kind].keeps_values:
            sources = [(tensor, op) for tensor in OPS[op.kind].shared_inputs(op)]
            return self._picked(masked, sources, depth)
        return None

    def _as_pure(self, masked: _Masked) -> _Masked:
        self.pure.add(masked.tensor)
        return masked

    def _joined(self, masked: _Masked, clean: Range, parts: list[tuple[_Masked, float, float]]) -> _Masked | None:
        if not parts:
            return None
        masked = replace(masked, clean=clean, parts=tuple(parts))
        return self._as_pure(masked) if clean == (0, 0) else masked

    def _picked(self, masked: _Masked, sources: list[tuple[int, Op]], depth: int) -> _Masked | None:
        """Trace a tensor each of whose values is one of the values of `sources`."""
        traced = [self.trace(tensor, masked.sign, reader, depth) for tensor, reader in sources]
        ranges = [
            part.clean if part else self._range_of(t, masked.sign) for part, (t, _) in zip(traced, sources, strict=True)
        ]
        known = [bounds for bounds in ranges if bounds]
        if not known or len(known) < len(ranges):
            return None
        clean = min(low for low, _ in known), max(high for _, high in known)
        return self._joined(masked, clean, [(part, 1.0, 0.0) for part in traced if part])

    def _summed(self, masked: _Masked, op: Op, signs: tuple[int, int], depth: int) -> _Masked | None:
        """Trace a sum or a difference, whose terms have these signs."""
        terms = list(zip(op.inputs, signs, strict=True))
        traced = [self.trace(tensor, sign, op, depth) for tensor, sign in terms]
        first, second = (
            part.clean if part else self._range_of(*term) for part, term in zip(traced, terms, strict=True)
        )
        if not (first and second):
            return None
        parts = [(part, 1.0, other[1]) for part, other in zip(traced, (second, first), strict=True) if part]
        return self._joined(masked, (first[0] + second[0], first[1] + second[1]), parts)

    def _scaled(self, masked: _Masked, op: Op, depth: int) -> _Masked | None:
        """Trace a mask times a scalar, or a mask value times an indicator of 0 and 1."""
        orders = [op.inputs, op.inputs[::-1]] if op.kind == "MUL" else [op.inputs]
        for tensor, other in orders:
            bounds = self._range_of(other, 1)
            if bounds is None:
                continue
            is_indicator = op.kind == "MUL" and bounds in ((0, 1), (-1, 0)) and self._graph.constant(tensor)
            if not is_indicator and bounds[0] != bounds[1]:
                continue
            gain = sum(bounds) if is_indicator else bounds[0]
            if not gain:
                continue
            part = self.trace(tensor, masked.sign if gain > 0 else -masked.sign, op, depth)
            if part:
                gain = abs(gain if op.kind == "MUL" else 1 / gain)
                low, high = (gain * end for end in part.clean)
                clean = (min(low, 0), max(high, 0)) if is_indicator else (low, high)
                return self._joined(masked, clean, [(part, gain, 0.0)])
        return None


def bound_padding(graph: Graph, statistics: Statistics) -> Statistics:
    """Leave padding that only a max pool reads out of the range: the lowest quantized value serves as well."""
    ranges = {}
    for op in graph.ops("PADV2"):
        source, padded = (graph.tensors[tensor].label for tensor in (op.inputs[0], op.outputs[0]))
        value = graph.constant(op.input(2))
        bounds = statistics.ranges.get(source)
        is_pooled = all(reader.kind in ("MAX_POOL_2D", "REDUCE_MAX") for reader in graph.consumers(op.outputs[0]))
        if value and bounds and is_pooled and value.bounds()[1] <= bounds[0]:
            ranges[padded] = bounds
    return statistics.with_ranges(ranges) if ranges else statistics


def bound_gates(graph: Graph, statistics: Statistics, is_int8: Callable[[Op], bool]) -> Statistics:
    """End a very wide range where the LOGISTIC or the TANH that alone reads it has become flat."""
    ranges = {}
    for op in filter(is_int8, graph.ops("LOGISTIC", "TANH")):
        tensor = op.inputs[0]
        while graph.sole_consumer(tensor):
            label = graph.tensors[tensor].label
            bounds = statistics.ranges.get(label)
            if bounds is None or not bounds[1] - bounds[0] > _WIDEST_GATE:
                break
            low, high = np.clip(bounds, *FLAT_OUTSIDE[op.kind]).tolist()
            ranges[label] = low, high
            # An op that only moves values shares its input's scale, so that range must end there too.
            maker = graph.producers.get(tensor)
            spec = OPS.get(maker.kind) if maker else None
            if not (maker and spec and spec.keeps_values and len(maker.outputs) == len(spec.shared_inputs(maker)) == 1):
                break
            (tensor,) = spec.shared_inputs(maker)
    return statistics.with_ranges(ranges) if ranges else statistics
