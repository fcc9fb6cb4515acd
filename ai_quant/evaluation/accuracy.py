"""How well each model does its task: by class labels, or by a function of the user's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ai_quant.base import text
from ai_quant.data.given_labels import as_labels
from ai_quant.errors import DataError
from ai_quant.evaluation.metrics import output_title
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph

MetricFunction = Callable[[Any, Any], float]  # the user's, of all outputs and all labels
# A stream's own labels are known only once it has ended, so they are asked for then.
DataLabels = Callable[[], np.ndarray | None]
ACCURACY = "accuracy"
MAX_KEPT_BYTES = 1 << 30  # of one model's outputs, for a metric function
_MAX_UNASKED_ROWS = 4096  # labels that come with the data are one a row, never one a pixel
_LEAST_ACCURACY = 0.5  # of the float model; less suggests labels in the wrong order
_MIN_LABELS_TO_WARN = 20


@dataclass(frozen=True)
class Score:
    """How well the float model and the quantized one do their task."""

    name: str  # "accuracy", or that of the user's function
    before: float
    after: float
    output: str | None = None  # that the classes were read from
    count: int = 0  # of labels
    lost: int = 0  # the labels that only the float model gets right
    won: int = 0
    # For each class, how many labels it has, and how many of those each model gets right.
    by_class: Mapping[int, tuple[int, int, int]] = field(default_factory=dict, repr=False)

    @property
    def is_plausible(self) -> bool:
        """Whether it is an accuracy on labels that the float model mostly gets right."""
        return self.output is not None and self.before >= _LEAST_ACCURACY

    def shown(self, value: float) -> str:
        return f"{value:.1%}" if self.output is not None else f"{value:.4g}"


def task_metric(
    graph: Graph, labels: Any, function: MetricFunction | None, data_labels: DataLabels, name: str = "the labels"
) -> "Accuracy | FunctionScore":
    """Return the metric of the model's task. Its result is a `Score` or None, with warnings.

    Given `labels` must fit the model. Those of the data are used in their absence, and may well not.
    """
    if function is None:
        return Accuracy(graph, labels, data_labels, name)
    return FunctionScore(graph, labels, data_labels, function)


class Accuracy:
    """The metric that gives top-1 accuracy. It keeps the class that each model gives each row of each output."""

    def __init__(self, graph: Graph, labels: Any, data_labels: DataLabels, name: str) -> None:
        self._graph = graph
        self._name = name
        self._labels = None if labels is None else as_labels(labels)
        self._data_labels = data_labels
        self._samples = 0
        self._guesses: dict[str, list[np.ndarray]] = {}
        self._places: dict[str, list[int]] = {}  # in the stream, which may serve several signatures
        self._classes: dict[str, int] = {}  # 0 where the output is a class number

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        for name, value in expected.items():
            if name in actual:
                self._add(output_title(self._graph, sample[0], name), value, actual[name])
        self._samples += 1

    def _add(self, title: str, expected: np.ndarray, actual: np.ndarray) -> None:
        width = expected.shape[-1] if expected.ndim and expected.dtype.kind == "f" else 1
        if expected.shape != actual.shape or not expected.size or expected.dtype.kind == "c":
            return
        if self._labels is None and expected.size > _MAX_UNASKED_ROWS * width:
            return
        if width > 1:
            guesses = np.array([side.argmax(-1).reshape(-1) for side in (expected, actual)], np.min_scalar_type(width))
        else:
            guesses = np.array([expected.reshape(-1), actual.reshape(-1)])
        self._classes[title] = max(width, 2) if expected.dtype.kind == "f" else 0
        self._guesses.setdefault(title, []).append(guesses)
        self._places.setdefault(title, []).append(self._samples)

    def result(self) -> tuple[Score | None, list[str]]:
        """Score the output that the float model gets right most often, of those that fit the labels."""
        labels = self._data_labels() if self._labels is None else self._labels
        if labels is None:
            return None, []
        results = [self._score(title, labels) for title in self._guesses]
        scores = [result for result in results if isinstance(result, Score)]
        if scores:
            best = max(scores, key=lambda score: score.before)
            return best, self._warnings(best)
        cause = results[0] if results else "no output holds classes"
        if self._labels is not None:
            raise DataError(f"{self._name}: {cause}; give one class number per sample, counted from 0")
        return None, [f"accuracy is not measured, as the labels do not fit the model ({cause})"]

    def _warnings(self, score: Score) -> list[str]:
        if score.count >= _MIN_LABELS_TO_WARN and not score.is_plausible:
            fix = "check the order and the numbers of the labels"
            return [f"the float model is right on only {score.before:.1%}; {fix}"]
        return []

    def _score(self, title: str, labels: np.ndarray) -> Score | str:
        """Return the accuracy of one output, or the reason why the labels do not fit it."""
        guesses = np.concatenate(self._guesses[title], axis=1)
        classes = self._classes[title]
        if guesses.dtype.kind == "f":  # one score a row: a probability, or else a logit
            is_probability = guesses[0].min() >= 0 and guesses[0].max() <= 1
            guesses = guesses > (0.5 if is_probability else 0)
        if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
            return "the labels are not numbers"
        if labels.ndim > 1 and labels.shape[-1] == classes and np.allclose(labels.sum(-1), 1):
            labels = labels.argmax(-1)
        if len(labels) == self._samples:
            labels = labels[self._places[title]]
        labels = labels.reshape(-1)
        rows = guesses.shape[1]
        # The last batch of a model that takes several rows at once is filled up with repeats.
        if not rows - self._guesses[title][-1].shape[1] < len(labels) <= rows:
            return f'{text.counted(len(labels), "label")} for the {text.counted(rows, "row")} of "{title}"'
        if labels.dtype.kind == "f" and (labels % 1).any():
            return "some labels are not whole numbers"
        if classes and labels.max() >= classes:
            return f'there is a label {labels.max():.0f}, but "{title}" has {classes} classes'
        is_known = labels >= 0
        if not is_known.any():
            return "all labels are negative"
        before, after = is_right = (guesses[:, : len(labels)] == labels)[:, is_known]
        known, which = np.unique(labels[is_known], return_inverse=True)
        counts = np.array([np.bincount(which, own, len(known)) for own in (None, *is_right)], np.int64)
        by_class = dict(zip(map(int, known), map(tuple, counts.T.tolist()), strict=True))
        changes = int((before & ~after).sum()), int((after & ~before).sum())
        first, second = is_right.mean(1).round(6).tolist()
        return Score(ACCURACY, first, second, title, len(before), *changes, by_class)


def labels_at(labels: Any, places: Sequence[int], sample_count: int, is_asked: bool) -> Any:
    """Return the labels of the samples at these places. A batch has one for each row, and the last may have fewer."""
    if labels is None:
        return None
    if not isinstance(labels, np.ndarray):
        labels = list(labels)
    rows = math.ceil(len(labels) / sample_count)
    if len(labels) <= rows * (sample_count - 1):
        if not is_asked:
            return None
        samples = text.counted(sample_count, "sample")
        raise DataError(f"the labels: {len(labels):,} for {samples}; give one for each sample")
    indices = [index for place in places for index in range(place * rows, min((place + 1) * rows, len(labels)))]
    return labels[indices] if isinstance(labels, np.ndarray) else [labels[i] for i in indices]


class FunctionScore:
    """The metric that calls a user's function. That takes all outputs at once, so they are kept, up to a limit."""

    def __init__(self, graph: Graph, labels: Any, data_labels: DataLabels, function: MetricFunction) -> None:
        if not callable(function):
            raise DataError(f"the metric is a {type(function).__name__}; pass a function of (outputs, labels)")
        self._graph = graph
        # The function may want labels of any form, such as a list of boxes per image.
        self._labels = labels
        self._data_labels = data_labels
        self._function = function
        self._name = getattr(function, "__name__", "metric").replace("<lambda>", "metric")
        self._bytes = 0
        self._expected: dict[str, list[np.ndarray]] = {}
        self._actual: dict[str, list[np.ndarray]] = {}

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        self._bytes += sum(value.nbytes for value in expected.values())
        if self._bytes > MAX_KEPT_BYTES:
            limit = f"{MAX_KEPT_BYTES >> 20} MiB"
            raise DataError(f"the metric takes all outputs at once, and they pass {limit}; use fewer samples")
        for kept, outputs in ((self._expected, expected), (self._actual, actual)):
            for name, value in outputs.items():
                kept.setdefault(output_title(self._graph, sample[0], name), []).append(value)

    def result(self) -> tuple[Score, list[str]]:
        labels = self._data_labels() if self._labels is None else self._labels
        return Score(self._name, self._call(self._expected, labels), self._call(self._actual, labels)), []

    def _call(self, kept: dict[str, list[np.ndarray]], labels: Any) -> float:
        outputs: Any = {title: _joined(parts) for title, parts in kept.items()}
        if len(outputs) == 1:
            (outputs,) = outputs.values()
        value = np.asarray(self._function(outputs, labels))
        if value.size != 1 or value.dtype.kind not in "biuf" or not np.isfinite(value):
            raise DataError(f"the function {self._name} returned {text.shortened(str(value), 40)}; return a number")
        return float(value.item())


def _joined(parts: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """Join the samples' outputs along the batch axis, where there is one and the shapes allow."""
    if all(part.ndim > 1 and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    return np.stack(parts) if len({part.shape for part in parts}) == 1 else parts
