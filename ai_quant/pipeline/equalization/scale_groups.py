"""Find the channels that can be scaled without changing what the model computes.

A factor passes through every op in `channels.routes`, and ends in the weights of a layer or the constant of a MUL.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ai_quant.base.disjoint import DisjointSets
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.graph import ABSENT, Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.layer import Layer
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.equalization.channels import FRESH, routes
from ai_quant.recipes.config import Mode

PINNED = 0  # the group of all channels that must stay as they are


@dataclass
class Region:
    """Tensors whose factors depend on each other, with the ops that take those factors in."""

    tensors: list[int] = field(default_factory=list)
    ends: dict[Op, Layer | None] = field(default_factory=dict)  # None for a MUL by a constant


class ChannelScaleGroups:
    """Puts each channel of each activation in a group. The channels of a group must have one factor."""

    def __init__(self, calibrated: CalibratedGraph, through_norms: bool = False) -> None:
        graph = calibrated.graph
        self._calibrated = calibrated
        self._through_norms = through_norms
        self.of: dict[int, np.ndarray] = {}  # by tensor, the group of each channel
        self.ends: dict[Op, Layer | None] = {}
        self.count = 1
        self._pinned = [np.array([PINNED])]
        self._equal: DisjointSets[int] = DisjointSets()
        self._near: DisjointSets[int] = DisjointSets()  # of tensors
        for op in graph.ops(virtual=True):
            self._trace(op)
        roots = np.arange(self.count)
        for members in self._equal.sets():
            roots[members] = min(members)
        roots[np.isin(roots, roots[np.concatenate(self._pinned)])] = PINNED
        self.of = {tensor: roots[groups] for tensor, groups in self.of.items()}

    def _trace(self, op: Op) -> None:
        """Give the op's outputs their groups, and pin the channels that it cannot take scaled."""
        calibrated = self._calibrated
        graph = calibrated.graph
        is_open = calibrated.is_builtin(op) and not any(map(calibrated.is_given, op.operands))
        is_open &= op.fused_activation <= schema.ActivationFunctionType.RELU6  # not TANH
        found = routes(graph, op) if is_open else []
        if is_open and self._through_norms and op.kind == "L2_NORMALIZATION":
            found = [(op.inputs[0], np.arange(graph.tensors[op.inputs[0]].shape[-1]))]
        taken: list[int] = []  # the operands that may be scaled
        layer = Layer.of(graph, op) if is_open else None
        if layer and self._may_change(layer):
            self.ends[op] = layer
            taken = [layer.source]
        elif found and op.kind == "MUL" and any(_is_row(graph.constant(i)) for i in op.inputs):
            self.ends[op] = None
            taken = [found[0][0]]
        elif found and all(i in self.of or self._may_scale(graph.constant(i)) for i, _ in found):
            taken = [tensor for tensor, _ in found]
        for tensor in op.inputs:
            if tensor in self.of and tensor not in taken:
                self._pin(self.of[tensor])
        for tensor in (i for i in op.outputs if i != ABSENT and graph.tensors[i].shape):
            groups = np.arange(self.count, self.count + graph.tensors[tensor].shape[-1])
            self.of[tensor] = groups
            self.count += len(groups)
            if taken and op not in self.ends:
                self._follow(tensor, [(i, channels) for i, channels in found if i in self.of])
            if not (taken and calibrated.statistics_of(tensor)):
                self._pin(groups)

    def _may_change(self, layer: Layer) -> bool:
        tensors = self._calibrated.graph.tensors
        widths = tensors[layer.source].shape[-1:], tensors[layer.result].shape[-1:]
        is_quantized = self._calibrated.rules[layer.op.origin].mode not in (Mode.FLOAT, Mode.FLOAT16)
        return (
            is_quantized
            and self._calibrated.buffer_uses[layer.weights.key] == 1
            and widths == ((layer.channels,), (layer.outputs,))
        )

    def _may_scale(self, data: Constant | None) -> bool:
        """Tell whether a constant can take a factor for each channel without making the file much larger."""
        if data is None or data.size == 1:
            return data is not None
        return data.shape[-1] > 1 and (data.size == data.shape[-1] or self._calibrated.buffer_uses[data.key] == 1)

    def _follow(self, result: int, sources: list[tuple[int, np.ndarray]]) -> None:
        """Put each channel of `result` in one group with the channels that it comes from."""
        groups = self.of[result]
        is_set = np.zeros(len(groups), bool)
        for source, channels in sources:
            self._near.union(source, result)
            source_groups = self.of[source][channels]
            is_routed = channels != FRESH
            for pair in zip(
                groups[is_set & is_routed].tolist(), source_groups[is_set & is_routed].tolist(), strict=True
            ):
                self._equal.union(*pair)
            groups[is_routed] = source_groups[is_routed]
            is_set |= is_routed

    def _pin(self, groups: np.ndarray) -> None:
        self._pinned.append(groups)

    def regions(self) -> Iterator[Region]:
        """Return the regions that have a channel that may be scaled."""
        graph = self._calibrated.graph
        regions: dict[int, Region] = {}
        for tensor in (i for i, groups in self.of.items() if groups.any()):
            region = regions.setdefault(self._near.find(tensor), Region())
            region.tensors.append(tensor)
            around = (graph.producers[tensor], *graph.consumers(tensor))
            region.ends |= {op: self.ends[op] for op in around if op in self.ends}
        return iter(regions.values())


def _is_row(data: Constant | None) -> bool:
    return bool(data and data.size > 1 and data.size == data.shape[-1])
