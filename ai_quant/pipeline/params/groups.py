"""Groups of activations that have one scale, and the rules by which they form."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ai_quant.base.disjoint import DisjointSets
from ai_quant.numerics import affine, quantized_types
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.params.quant_specs import qparams_of
from ai_quant.pipeline.passes.trained_ranges import ScalarQParams
from ai_quant.recipes.quant_spec import QuantSpec

# An operand joins a group, and saves a requantization, if no scale grows by more than this.
MAX_COARSENING = 1.5


class IntegerType(NamedTuple):
    """The integer type of a group, and whether its zero point must be 0."""

    dtype: str
    symmetric: bool


@dataclass
class Group:
    """Activations that share one scale and zero point, with all that constrains them."""

    kind: IntegerType
    low: float = 0.0
    high: float = 0.0
    pin: ScalarQParams | None = None  # set by a kernel, or by the model's own quantized tensors
    override: QuantSpec | None = None  # an override; one that gives every number also sets the pin
    min_scale: float = 0.0  # set by the limits of the kernels that write it
    readers: int = 0  # uses by ops that do not pass the values on within the group
    finest: float = math.inf  # the smallest width that a member with other readers had on its own

    @property
    def width(self) -> float:
        return 2 * max(-self.low, self.high) if self.kind.symmetric else self.high - self.low

    def cover(self, bounds: Range) -> None:
        self.low, self.high = min(self.low, bounds[0]), max(self.high, bounds[1])

    def qparams(self) -> ScalarQParams:
        """Return the group's qparams: pinned, overridden, or else from its range."""
        if self.pin and (self.override or self.pin.scale >= self.min_scale):
            return self.pin
        if self.override:
            scales, zero_points = qparams_of(self.override, *self.kind, self.low, self.high)
            return ScalarQParams(max(float(scales[0]), self.min_scale), int(zero_points[0]))
        first, last = quantized_types.quantized_range(self.kind.dtype)
        steps = 2 * last if self.kind.symmetric else last - first
        scale = max(self.width / steps, self.min_scale, affine.MIN_SCALE)
        if self.kind.symmetric:
            return ScalarQParams(scale, 0)
        zero_point = round(first - self.low / scale)
        return ScalarQParams(scale, min(max(zero_point, first), last))

    def conflicts(self, other: "Group") -> bool:
        """Tell whether no one set of qparams can serve both groups."""
        if self.kind.dtype != other.kind.dtype or (self.pin and other.pin):
            return (self.kind.dtype, self.pin) != (other.kind.dtype, other.pin)
        is_set = (self.pin or self.override) and (other.pin or other.override)
        return bool(is_set) and (self.override and self.override.where) != (other.override and other.override.where)

    def holds(self, other: "Group") -> bool:
        """Tell whether this group's pinned qparams cover the other's range, to within one level."""
        assert self.pin
        first, last = quantized_types.quantized_range(self.kind.dtype)
        scale, zero_point = self.pin
        return (first - 1 - zero_point) * scale <= other.low and other.high <= (last + 1 - zero_point) * scale


class Groups:
    """Disjoint sets of nodes, each with its Group."""

    def __init__(self) -> None:
        self._sets: DisjointSets[Hashable] = DisjointSets()
        self._groups: dict[Hashable, Group] = {}

    def add(self, node: Hashable, kind: IntegerType) -> Group:
        return self._groups.setdefault(self._sets.find(node), Group(kind))

    def __getitem__(self, node: Hashable) -> Group:
        return self._groups[self._sets.find(node)]

    def join(self, node: Hashable, other: Hashable) -> None:
        group, joined = self[node], self[other]
        if joined is not group:
            del self._groups[self._sets.find(other)]
            self._sets.union(node, other)
            group.cover((joined.low, joined.high))
            group.pin = group.pin or joined.pin
            group.override = group.override or joined.override
            group.readers += joined.readers
            group.finest = min(group.finest, joined.finest)

    def join_alike(self, nodes: Sequence[Hashable]) -> None:
        """Join those of the nodes that are free to have one scale, and lose little by it."""
        free = [node for node in nodes if not (self[node].pin or self[node].override)]
        free.sort(key=lambda node: self[node].width)
        narrowest: dict[IntegerType, Hashable] = {}
        for node in free:
            group = self[node]
            group.finest = min(group.finest, group.width)
            first = narrowest.setdefault(group.kind, node)
            if _loses_little(self[first], group):
                self.join(first, node)
            else:
                narrowest[group.kind] = node

    def gather(self, target: Hashable, sources: Sequence[Hashable], always: bool) -> list[bool]:
        """Join to `target` the sources that lose little by it, and say which. The others are requantized.

        So one CONCATENATION does not coarsen a branch that other ops read too.
        """
        pins = {self[source].pin for source in sources}
        pins_agree = len(pins) == 1 and self[target].pin in (None, *pins)
        joined = []
        for source in sources:
            group, other = self[target], self[source]
            if other is group:
                joins = True
            elif group.conflicts(other):
                joins = False
            elif other.pin or group.pin:
                joins = pins_agree and other.pin is not None and other.holds(group)
            else:
                joins = always or (group.override is other.override and _loses_little(group, other))
            if joins:
                other.readers -= 1
                self.join(target, source)
            joined.append(joins)
        return joined


def _loses_little(target: Group, source: Group) -> bool:
    """Tell whether joining keeps each scale within MAX_COARSENING. If so, record what `source` needs."""
    both = Group(target.kind, target.low, target.high)
    both.cover((source.low, source.high))
    needed = min(source.finest, source.width if source.readers > 1 and source.width else math.inf)
    if both.width > MAX_COARSENING * min(needed, target.finest, target.width or math.inf):
        return False
    source.finest = needed
    return True
