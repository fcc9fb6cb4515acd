"""A float graph with all that is known of it, as each step of recovery takes it and gives it back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ai_quant.calibration.channel_statistics import ChannelStatistics, ChannelStatisticsByTensor
from ai_quant.calibration.statistics import Range
from ai_quant.model.constants import Shape
from ai_quant.model.edit import Edit
from ai_quant.model.graph import Graph, Op
from ai_quant.passes.dead_ops import drop_dead_ops
from ai_quant.passes.trained_ranges import qparams_in_model
from ai_quant.recipes.config import Mode, QuantGranularity
from ai_quant.recipes.rules import RuleMatches


@dataclass(frozen=True, eq=False)
class CalibratedGraph:
    graph: Graph
    choices: RuleMatches
    ranges: Mapping[str, Range]
    channel_statistics: ChannelStatisticsByTensor
    overridden: Collection[str] = ()  # labels

    def sketch(self, tensor: int) -> ChannelStatistics | None:
        """None too if the samples had other channels than the file states."""
        own = self.graph.tensors[tensor]
        sketch = self.channel_statistics.get(own.label)
        return sketch if sketch and own.shape[-1:] == sketch.low.shape and own.label in self.ranges else None

    def span(self, tensor: int) -> Range:
        """The range that its grid must cover, which includes zero."""
        low, high = self.ranges[self.graph.tensors[tensor].label]
        return min(low, 0), max(high, 0)

    def is_given(self, tensor: int) -> bool:
        """Whether the user or training has chosen its grid."""
        own = self.graph.tensors[tensor]
        return own.label in self.overridden or (
            not own.is_constant and qparams_in_model(self.graph, tensor) is not None
        )

    def is_builtin(self, op: Op) -> bool:
        return self.choices[op.origin].plugin_for(op) is None

    def is_int8(self, op: Op) -> bool:
        choice = self.choices[op.origin]
        return choice.mode is Mode.STATIC and choice.activation_type in ("int8", "uint8") and self.is_builtin(op)

    def is_open(self, op: Op | None, *kinds: str) -> bool:
        """Whether it is a plain int8 op of these kinds, which others may replace."""
        if op is None or op.kind not in kinds or op.option("fusedActivationFunction"):
            return False
        return self.is_int8(op) and not any(map(self.is_given, op.operands))

    def may_become_layer(self, op: Op) -> bool:
        """Whether its rule would give a layer in its place int8 weights, with a scale per channel."""
        rule = self.choices[op.origin].rule
        if rule is None or rule.op_config.min_weight_elements or rule.algorithm_key != "min_max_uniform_quantize":
            return False
        return (rule.op_config.weights.storage, rule.op_config.weights.granularity) == (
            "int8",
            QuantGranularity.CHANNELWISE,
        )

    def maker(self, tensor: int, *kinds: str) -> Op | None:
        op = self.graph.producers.get(tensor)
        return op if self.is_open(op, *kinds) else None

    def only_reader(self, tensor: int, *kinds: str) -> Op | None:
        readers = self.graph.consumers(tensor)
        return readers[0] if len(readers) == 1 and self.is_open(readers[0], *kinds) else None


class Rebuild:
    """Collects changes to a subject. Each new activation comes with its range and its sketch."""

    def __init__(self, subject: CalibratedGraph) -> None:
        self._subject, self.edit = subject, Edit(subject.graph)
        self._ranges, self._sketches = dict(subject.ranges), dict(subject.channel_statistics)

    def describe(self, tensor: int, span: Range, sketch: ChannelStatistics) -> None:
        label = self.edit.tensors[tensor].label
        self._ranges[label], self._sketches[label] = span, sketch

    def tensor(self, like: int, span: Range, sketch: ChannelStatistics, shape: Shape | None = None) -> int:
        """A tensor with the sketch's channels, and otherwise the shape of `like`, if no other is given."""
        model, channels = self.edit.tensors[like], len(sketch.low)
        signature = model.shape_signature and (*model.shape_signature[:-1], channels)
        if shape:
            signature = (-1, *shape[1:]) if signature and -1 in signature else None
        made = self.edit.copy_tensor(
            model, "part", shape=shape or (*model.shape[:-1], channels), shape_signature=signature
        )
        self.describe(made, span, sketch)
        return made

    def op(self, origin: Op, kind: str, inputs: list[int | np.ndarray], result: int, **fields: Any) -> Op:
        """An op under the rule of `origin`. Arrays become constants."""
        ids = [self.edit.add_constant("part", i) if isinstance(i, np.ndarray) else i for i in inputs]
        return self.edit.new_op(kind, ids, [result], made_from=origin.origin, **fields)

    def replace(self, old: Op, ops: list[Op], why: str, main: int = -1) -> None:
        """The op at `main` takes over the id, and so the row in `explain`."""
        ops[main] = replace(ops[main], id=old.id, made_from=old.made_from)
        self.edit.replace_op(old, ops, why)

    def finish(self) -> CalibratedGraph:
        graph = drop_dead_ops(self.edit.finish_if_changed())
        return replace(self._subject, graph=graph, ranges=self._ranges, channel_statistics=self._sketches)
