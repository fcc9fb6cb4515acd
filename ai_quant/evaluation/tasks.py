"""Task metrics: how well the quantized model agrees with the float one, in the terms of what each output is for."""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ai_quant.base.text import shortened
from ai_quant.errors import DataError
from ai_quant.evaluation.detection import BoxAgreement, box_iou, corners
from ai_quant.evaluation.logits import LOGITS, Divergence, kind_of_scores
from ai_quant.evaluation.metrics import Output, decibels, output_title, rounded
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops import output_kinds as kinds
from ai_quant.litert.ops.output_kinds import OutputKind

_TOP = 5
_SHOWN = {
    "top1_agreement": "top-1 agreement {:.1%}",
    "top5_agreement": "top-5 agreement {:.1%}",
    "kl_divergence": "KL {:.3g}",
    "cosine": "cosine {:.5f}",
    "mask_iou": "mask IoU {:.3f}",
    "keypoint_distance": "keypoint distance {:.3g}",
    "relative_distance": "{:.1%} of their spread",
    "box_iou": "box IoU {:.3f}",
    "map": "mAP {:.3f}",
    "error": "error {:.4g}",
}
_AGREEMENTS = ("top1_agreement", "cosine", "mask_iou", "map", "box_iou")  # each is 1 for the float model itself


@dataclass(frozen=True)
class TaskFigures:
    """The figures of one output, each a mean over the samples."""

    kind: str
    figures: dict[str, float]

    @property
    def quality_db(self) -> float:
        """One smooth figure for the searches. Like an SNR, it rises by 6 dB when the errors halve."""
        figures = self.figures
        if "kl_divergence" in figures:
            return decibels(1, figures["kl_divergence"])
        if "cosine" in figures:
            return decibels(1, max(2 - 2 * figures["cosine"], 0))
        overlap = figures.get("mask_iou", figures.get("box_iou"))
        error = figures.get("relative_distance", figures.get("error", 0)) if overlap is None else 1 - overlap
        return decibels(1, error**2)

    @property
    def agreement(self) -> tuple[str, float] | None:
        """The name and the value of the figure whose shortfall from 1 a user would call the drop."""
        name = next((name for name in _AGREEMENTS if name in self.figures), None)
        return (_SHOWN[name].partition(" {")[0], self.figures[name]) if name else None

    @property
    def headline(self) -> tuple[str, str]:
        """The caption and the text of its first figure."""
        name, value = next(iter(self.figures.items()))
        caption, _, shown = _SHOWN[name].format(value).rpartition(" ")
        return caption, shown

    def to_json(self) -> dict[str, str | float]:
        return {"kind": self.kind, **self.figures}

    def __str__(self) -> str:
        return ", ".join(_SHOWN[name].format(value) for name, value in self.figures.items())


def task_lines(tasks: Mapping[str, TaskFigures]) -> list[str]:
    """Return a line of text for each output."""
    return [f'against float, "{shortened(title, 60)}" has {figures}' for title, figures in tasks.items()]


class TaskMeters:
    """The metric that gives the `TaskFigures` of each output that has a kind, by title."""

    def __init__(self, graph: Graph, output_kinds: Mapping[Output, OutputKind]) -> None:
        self._graph = graph
        self._kinds = output_kinds
        self._values: dict[Output, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._boxes: dict[Output, BoxAgreement] = defaultdict(BoxAgreement)

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        key, _ = sample
        for name, wanted in expected.items():
            kind = self._kinds.get((key, name), kinds.VALUES)
            is_comparable = name in actual and actual[name].shape == wanted.shape and wanted.size
            if kind in (kinds.VALUES, kinds.BOX_SCORES) or not is_comparable:
                continue
            try:
                with np.errstate(all="ignore"):
                    figures = list(self._figures((key, name), expected, actual))
            except _WrongShape as cause:
                where = f'{self._graph.source}: the output "{name}" has the shape {list(wanted.shape)}'
                raise DataError(f"{where}, but {kind} {cause}; state another task for it") from None
            for figure, value in figures:
                self._values[key, name][figure].append(value)

    def result(self) -> dict[str, TaskFigures]:
        results = {}
        for output, kind in self._kinds.items():
            means = {figure: float(np.mean(values)) for figure, values in self._values[output].items()}
            precision = self._boxes[output].mean_average_precision
            if precision is not None:
                means = {"box_iou": float(np.mean(self._boxes[output].ious)), "map": precision}
            figures = {figure: value for figure, mean in means.items() if (value := rounded(mean)) is not None}
            if figures:
                name = kind if isinstance(kind, str) else "function"
                results[output_title(self._graph, *output)] = TaskFigures(name, figures)
        return results

    def _figures(self, output: Output, expected: Feed, actual: Feed) -> Iterator[tuple[str, float]]:
        key, name = output
        kind = self._kinds[output]
        if not isinstance(kind, str):
            error = kind(expected[name], actual[name])
            if not (isinstance(error, numbers.Real) and 0 <= float(error) < math.inf):
                raise DataError(f'the function for the output "{name}" must return an error, as a number from 0 up')
            yield "error", float(error)
        elif kind in _SIMPLE:
            yield from _SIMPLE[kind](*(np.atleast_1d(side[name]).astype(np.float32) for side in (expected, actual)))
        else:
            scored_by = next((n for n in expected if self._kinds.get((key, n)) == kinds.BOX_SCORES), None)
            wanted, wanted_scores = _boxes_and_scores(kind, expected[name], expected.get(scored_by or ""))
            got, got_scores = _boxes_and_scores(kind, actual[name], actual.get(scored_by or ""))
            if wanted_scores is None or got_scores is None:
                yield "box_iou", float(box_iou(wanted, got).mean())
                return
            if wanted_scores.min() < 0 or wanted_scores.max() > 1:
                wanted_scores, got_scores = (1 / (1 + np.exp(-logits)) for logits in (wanted_scores, got_scores))
            self._boxes[output].add((wanted, wanted_scores), (got, got_scores))


class _WrongShape(Exception):
    """An output cannot be of its stated kind. The message says what that kind needs."""


def _classes(expected: np.ndarray, actual: np.ndarray) -> Iterator[tuple[str, float]]:
    count = expected.shape[-1]
    if count < 2:
        raise _WrongShape("need at least two scores on the last axis")
    wanted = expected.reshape(-1, count).argmax(1)
    got = actual.reshape(-1, count)
    yield "top1_agreement", float(np.mean(got.argmax(1) == wanted))
    if count > _TOP:
        # A tie counts against the model, or one that gives every class one score would always agree.
        ranks = (got >= got[np.arange(len(got)), wanted, None]).sum(1)
        yield "top5_agreement", float(np.mean((ranks <= _TOP) | (got.argmax(1) == wanted)))
    divergence = Divergence(kind_of_scores(expected) or LOGITS)
    divergence.add(expected, actual, {})
    yield "kl_divergence", divergence.kl_divergence or 0.0


def _embedding(expected: np.ndarray, actual: np.ndarray) -> Iterator[tuple[str, float]]:
    wanted, got = (values.reshape(-1, values.shape[-1]).astype(np.float64) for values in (expected, actual))
    lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(got, axis=1)
    cosines = np.where(lengths > 0, (wanted * got).sum(1) / lengths, (wanted == got).all(1))
    yield "cosine", float(cosines.mean())


def _mask(expected: np.ndarray, actual: np.ndarray) -> Iterator[tuple[str, float]]:
    """Yield the mean IoU of the classes that either mask has. One channel is a foreground, and more are classes."""
    axis = 1 if expected.ndim == 4 and expected.shape[1] < min(expected.shape[2:]) else -1
    if expected.ndim == 4 and expected.shape[axis] > 1:
        wanted, got = expected.argmax(axis), actual.argmax(axis)
        present = np.union1d(wanted, got)
    else:
        threshold = 0.5 if 0 <= expected.min() <= expected.max() <= 1 else 0.0
        wanted, got = expected > threshold, actual > threshold
        present = np.array([True] if wanted.any() or got.any() else [False])
    ious = [np.sum((wanted == own) & (got == own)) / np.sum((wanted == own) | (got == own)) for own in present]
    yield "mask_iou", float(np.mean(ious))


def _keypoints(expected: np.ndarray, actual: np.ndarray) -> Iterator[tuple[str, float]]:
    """Yield the mean distance of the points in the plane. A flat output is read as x, y, z, or else as x, y."""
    width = expected.shape[-1]
    if expected.size == width or width > 5:
        width = 3 if expected.size % 3 == 0 else 2
    if width < 2 or expected.size % width:
        raise _WrongShape("need two or three coordinates each")
    wanted, got = (values.reshape(-1, width)[:, :2] for values in (expected, actual))
    distance = float(np.linalg.norm(wanted - got, axis=1).mean())
    spread = float(np.linalg.norm(wanted - wanted.mean(0), axis=1).mean()) or float(np.abs(wanted).max()) or 1.0
    yield "keypoint_distance", distance
    yield "relative_distance", distance / spread


def _boxes_and_scores(kind: str, values: np.ndarray, scores: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the boxes as [box, corner coordinate], and their scores as [box, class] if there are any."""
    if kind == kinds.DETECTIONS and values.ndim >= 2 and values.shape[-2] < values.shape[-1]:
        values = values.swapaxes(-1, -2)  # as in YOLO's [1, 84, 8400]
    if not values.ndim or values.shape[-1] < (5 if kind == kinds.DETECTIONS else 4):
        raise _WrongShape("need four coordinates each" + (", and then scores" if kind == kinds.DETECTIONS else ""))
    rows = values.reshape(-1, values.shape[-1]).astype(np.float32)
    boxes = rows[:, :4] if kind == kinds.BOXES else corners(rows)
    if kind == kinds.DETECTIONS:
        return boxes, rows[:, 4:]
    if scores is not None and (not scores.size or scores.size % len(rows)):
        raise _WrongShape(f"need as many rows of {kinds.BOX_SCORES}")
    return boxes, None if scores is None else scores.reshape(len(rows), -1).astype(np.float32)


_SIMPLE = {kinds.CLASSES: _classes, kinds.EMBEDDING: _embedding, kinds.MASK: _mask, kinds.KEYPOINTS: _keypoints}
