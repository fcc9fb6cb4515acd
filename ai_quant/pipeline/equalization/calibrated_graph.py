"""A float graph with its rules and statistics, which each step of equalization takes and returns."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import REWRITTEN, Graph, Op
from ai_quant.litert.ops.rewriter import Rewriter
from ai_quant.pipeline.calibration.channel_statistics import ChannelStatistics, ChannelStatisticsByTensor
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.passes.dead_ops import drop_dead_ops
from ai_quant.pipeline.passes.trained_ranges import qparams_in_model
from ai_quant.recipes.config import Mode, QuantGranularity
from ai_quant.recipes.rules import RuleMatches


@dataclass(frozen=True, eq=False)
class CalibratedGraph:
    """A graph with the rule of each op, and the range and the channel statistics of each activation."""

    graph: Graph
    rules: RuleMatches
    ranges: Mapping[str, Range]
    channel_statistics: ChannelStatisticsByTensor
    overridden: Collection[str] = ()  # labels

    @cached_property
    def buffer_uses(self) -> Counter[Hashable]:
        return self.graph.buffer_uses()

    def statistics_of(self, tensor: int) -> ChannelStatistics | None:
        """Return a tensor's channel statistics, unless it has none or the samples had other channels than the file."""
        found = self.graph.tensors[tensor]
        stats = self.channel_statistics.get(found.label)
        return stats if stats and found.shape[-1:] == stats.low.shape and found.label in self.ranges else None

    def range_of(self, tensor: int) -> Range:
        """Return the range that a tensor's qparams must cover, which includes zero."""
        low, high = self.ranges[self.graph.tensors[tensor].label]
        return min(low, 0), max(high, 0)

    def is_given(self, tensor: int) -> bool:
        """Tell whether the user or training has chosen the tensor's qparams."""
        found = self.graph.tensors[tensor]
        if found.label in self.overridden:
            return True
        return not found.is_constant and qparams_in_model(self.graph, tensor) is not None

    def is_builtin(self, op: Op) -> bool:
        return self.rules[op.origin].plugin_for(op) is None

    def is_int8(self, op: Op) -> bool:
        match = self.rules[op.origin]
        return match.mode is Mode.STATIC and match.activation_type in ("int8", "uint8") and self.is_builtin(op)

    def is_int16(self, op: Op) -> bool:
        return self.rules[op.origin].activation_type == "int16" and self.is_builtin(op)

    def is_open(self, op: Op) -> bool:
        """Tell whether the op has integer activations, whose qparams neither the user nor training has chosen."""
        return (self.is_int8(op) or self.is_int16(op)) and not any(map(self.is_given, op.operands))

    def is_replaceable(self, op: Op) -> bool:
        """Tell whether the op is a plain int8 op, which other ops may replace."""
        return self.is_int8(op) and self.is_open(op) and not op.fused_activation

    def may_become_layer(self, op: Op) -> bool:
        """Tell whether the op's rule would give a layer in its place int8 weights with a scale per channel."""
        rule = self.rules[op.origin].rule
        if rule is None or rule.op_config.min_weight_elements or rule.algorithm_key != "min_max_uniform_quantize":
            return False
        weights = rule.op_config.weights
        return weights.storage == "int8" and weights.granularity is QuantGranularity.CHANNELWISE


class CalibratedEdit(Edit):
    """An Edit in which a new activation comes with its range and its channel statistics, or is calibrated later."""

    def __init__(self, calibrated: CalibratedGraph) -> None:
        super().__init__(calibrated.graph)
        self.calibrated = calibrated
        self._ranges = dict(calibrated.ranges)
        self._statistics = dict(calibrated.channel_statistics)

    def set_statistics(self, tensor: int, bounds: Range, stats: ChannelStatistics) -> None:
        label = self.tensors[tensor].label
        self._ranges[label] = bounds
        self._statistics[label] = stats

    def add_activation(self, like: int, bounds: Range, stats: ChannelStatistics, shape: Shape | None = None) -> int:
        """Add a tensor like `like`, but with the channels of `stats`, or else with the whole `shape` given."""
        model = self.tensors[like]
        signature = model.shape_signature
        if shape:
            signature = (-1, *shape[1:]) if signature and -1 in signature[:-1] else None
        else:
            channels = len(stats.low)
            shape = (*model.shape[:-1], channels)
            signature = signature and (*signature[:-1], channels)
        tensor = self.copy_tensor(model, "part", shape=shape, shape_signature=signature)
        self.set_statistics(tensor, bounds, stats)
        return tensor

    def mark(self, tensor: int, how: str) -> None:
        """Rename a tensor whose values are no longer those of the float model, so that it is calibrated anew."""
        old = self.tensors[tensor]
        self.change_tensor(tensor, name=f"{old.name}~{how}{REWRITTEN}", label=f"{old.label}~{how}{REWRITTEN}")

    def commit(self, new: "Rewriter[CalibratedEdit]", name: str, why: str) -> None:
        """Put a rewriter's ops in place.

        A new activation without statistics gets a label that follows from `name` and the file alone. So one later
        calibration serves every recipe that makes it.
        """
        ops = new.finish()
        for position, op in enumerate(ops):
            result = self.tensors[op.outputs[0]]
            if result.id not in self.graph.tensors and result.label not in self._ranges:
                label = f"{name}_{new.op.origin}_{position}{REWRITTEN}"
                self.change_tensor(result.id, name=label, label=label)
        if ops[new.main].origin == new.op.origin:
            ops[new.main] = replace(ops[new.main], id=new.op.id, made_from=new.op.made_from)
        self.replace_op(new.op, ops, why)

    def finish_calibrated(self) -> CalibratedGraph:
        """Return the changed graph with its statistics, without the ops that nothing reads any more."""
        graph = drop_dead_ops(self.finish_if_changed())
        return replace(self.calibrated, graph=graph, ranges=self._ranges, channel_statistics=self._statistics)
