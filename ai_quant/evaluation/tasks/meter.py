"""The metric that scores every output by its task, and against its variation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ai_quant.base.text import shortened
from ai_quant.errors import DataError
from ai_quant.evaluation.metrics import Output, output_title, rounded
from ai_quant.evaluation.parts import parts_of
from ai_quant.evaluation.tasks.detections import Detections
from ai_quant.evaluation.tasks.recognition import PILOT_SAMPLES, recognize
from ai_quant.evaluation.tasks.task import Task, TaskFigures, WrongShape
from ai_quant.evaluation.tasks.values import Rows
from ai_quant.evaluation.tasks.variation import Variation, VariationMeter
from ai_quant.litert.model.calls import Feed, Sample, StatePairs
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.ops.output_kinds import UNUSED, OutputKind, maker_of

_PILOT_BYTES = 64 << 20  # of float outputs, after which fewer samples will do


@dataclass(frozen=True)
class OutputFigures:
    """All that the tasks tell of one output."""

    variation: Variation | None  # of real numbers whose places have a meaning
    task: TaskFigures | None = None
    leads_task: bool = False  # the task's figures go by its name
    is_judged: bool = True  # it is neither state nor stated to be unused


@dataclass
class _SignatureMeter:
    """The first samples of a signature wait until they have told what its outputs are."""

    graph: Graph
    signature: Signature
    stated: Mapping[str, OutputKind]
    waiting: list[tuple[int, Feed, Feed, Feed]] = field(default_factory=list)
    records: dict[Task, dict[int, Any]] | None = None
    variations: dict[str, VariationMeter] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)

    def add(self, number: int, expected: Feed, actual: Feed, inputs: Feed) -> None:
        self.names |= dict.fromkeys(name for name, values in expected.items() if values.dtype.kind != "c")
        self.waiting.append((number, expected, actual, inputs))
        size = sum(values.nbytes for values in expected.values())
        if self.records is not None or len(self.waiting) == PILOT_SAMPLES or size * len(self.waiting) > _PILOT_BYTES:
            self.flush()

    def flush(self) -> dict[Task, dict[int, Any]]:
        if self.records is None:
            pilot = [(inputs, expected) for _, expected, _, inputs in self.waiting]
            with np.errstate(all="ignore"):
                self.records = {task: {} for task in recognize(self.graph, self.signature, pilot, self.stated)}
        for number, expected, actual, inputs in self.waiting:
            for task, records in self.records.items():
                if _is_comparable(task, expected, actual):
                    records[number] = self._score(task, expected, actual, inputs)
            for name in expected.keys() & actual.keys():
                if expected[name].dtype.kind in "biuf":
                    self._variation(name).add(number, expected[name], actual[name])
        self.waiting = []
        return self.records

    def _score(self, task: Task, expected: Feed, actual: Feed, inputs: Feed) -> Any:
        try:
            with np.errstate(all="ignore"):
                return task.score(expected, actual, inputs)
        except WrongShape as cause:
            name = task.outputs[0]
            where = f'{self.graph.source}: the output "{name}" has the shape {list(expected[name].shape)}'
            raise DataError(f"{where}, but {self.stated.get(name)} {cause}; state another task for it") from None

    def _variation(self, name: str) -> VariationMeter:
        if name not in self.variations:
            tensor = self.signature.outputs[name]
            parts = parts_of(self.graph, tensor)
            names = {
                part: shortened(self.graph.tensors[part].label, 60)
                for part in np.flatnonzero(np.bincount(parts.ravel())).tolist()
            }
            # Rare classes always round to nothing.
            has_channels = maker_of(self.graph, tensor) not in ("SOFTMAX", "LOGISTIC")
            self.variations[name] = VariationMeter(parts, names, has_channels)
        return self.variations[name]


def _is_comparable(task: Task, expected: Feed, actual: Feed) -> bool:
    if not all(name in expected and name in actual for name in task.outputs):
        return False
    has_shapes = all(expected[name].shape == actual[name].shape and expected[name].size for name in task.outputs)
    return has_shapes or isinstance(task, Rows | Detections)


class TaskMeter:
    """Its result is itself, whose `figures` may be of any part of the samples."""

    def __init__(self, graph: Graph, state: StatePairs, stated: Mapping[Output, OutputKind]) -> None:
        self._graph = graph
        self._state = state
        self._meters = {
            entry.key: _SignatureMeter(
                graph, entry, {name: kind for (key, name), kind in stated.items() if key == entry.key}
            )
            for entry in graph.entry_points
        }
        self.count = 0

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        self._meters[sample[0]].add(self.count, expected, actual, sample[1])
        self.count += 1

    def result(self) -> "TaskMeter":
        return self

    def figures(self, counted: Collection[int] | None = None) -> dict[str, OutputFigures]:
        """Return each output's figures by its title, on the samples with these numbers, or on all."""
        numbers = set(range(self.count) if counted is None else counted)
        found: dict[str, OutputFigures] = {}
        for key, meter in self._meters.items():
            if meter.names:
                found |= {output_title(self._graph, key, name): own for name, own in self._of(meter, numbers).items()}
        return found

    def _of(self, meter: _SignatureMeter, numbers: set[int]) -> dict[str, OutputFigures]:
        records_by_task = meter.flush()
        inner = set(self._state.get(meter.signature.key, {}).values())
        unjudged = {name for name, kind in meter.stated.items() if kind == UNUSED}
        unjudged |= inner if meter.names.keys() - inner else set()
        found = {}
        for name in meter.names:
            variation = meter.variations[name].result(sorted(numbers)) if name in meter.variations else None
            found[name] = OutputFigures(variation, is_judged=name not in unjudged)
        for task, records in records_by_task.items():
            counted = {number: record for number, record in records.items() if number in numbers}
            if not counted:
                continue
            with np.errstate(all="ignore"):
                figures = task.figures(counted, list(records.values()))
            finite = {name: shown for name, value in figures.figures.items() if (shown := rounded(value)) is not None}
            for name in task.outputs:
                variation = None if figures.is_unordered else found[name].variation
                found[name] = OutputFigures(
                    variation, replace(figures, figures=finite), name == task.outputs[0], found[name].is_judged
                )
        return found
