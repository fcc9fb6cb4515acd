"""Compare two detectors by the boxes that an application would show. The float model's stand for the truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ai_quant.evaluation.metrics import decibels, power
from ai_quant.evaluation.tasks.boxes import Boxes, Layout, box_iou, corners_of
from ai_quant.evaluation.tasks.classes import Scores
from ai_quant.evaluation.tasks.loss import BOXES, VARIATION, Loss, noise_share, share_lost
from ai_quant.evaluation.tasks.task import TaskFigures, WrongShape, column, quality_of
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.ops import output_kinds as kinds

_RECALL = "recall of the float model's boxes"
_MATCH_IOU = 0.5  # as in PASCAL VOC
_FEWEST_BOXES = 5  # with fewer in all, the samples tell nothing of detecting
_NEAR_THRESHOLDS = np.linspace(0.7, 1.3, 13)  # of the real one; the mean over these is steadier than the count at it
_AMPLE_POINTS = 5.0
_AMPLE_IOU = 0.92


class _Found(NamedTuple):
    """What one sample shows. A box is wanted if the float model shows it, and shown if the quantized one does."""

    wanted: int
    kept: int
    shown: int
    right: int
    ious: float  # of the kept boxes, added up
    shifts: np.ndarray  # of the scores of the wanted boxes that the quantized model has at any score
    ranked: np.ndarray  # the score of each of its boxes, and whether that is a wanted one
    near: np.ndarray  # wanted, shown and common boxes, added up over nearby thresholds


@dataclass(frozen=True)
class Detections:
    """Boxes with scores."""

    layout: Layout

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.layout.outputs

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> _Found:
        truths, found = self.layout.boxes(expected), self.layout.boxes(actual)
        high, low = self.layout.thresholds
        wanted, shown = truths.over(high), found.over(high)
        _, kept = _match(wanted, found.over(low))
        _, right = _match(shown, truths.over(low))
        partners, hits = _match(found, wanted)
        shifts = found.scores[hits > 0] - wanted.scores[partners[hits > 0]]
        partners, ious = _match(truths, found)
        common = np.minimum(truths.scores[ious > 0], found.scores[partners[ious > 0]])
        near = [(scores[:, None] >= high * _NEAR_THRESHOLDS).sum() for scores in (truths.scores, found.scores, common)]
        counts = len(kept), int(np.count_nonzero(kept)), len(right), int(np.count_nonzero(right))
        return _Found(*counts, float(kept.sum()), shifts, np.column_stack([found.scores, hits > 0]), np.array(near))

    def figures(self, counted: Mapping[int, _Found], everything: Sequence[_Found]) -> TaskFigures:
        wanted, kept, shown, right = (column(counted, name) for name in _Found._fields[:4])
        figures: dict[str, float] = {}
        if wanted.sum():
            figures = {
                "recall": kept.sum() / wanted.sum(),
                "precision": right.sum() / shown.sum() if shown.any() else 1,
            }
            figures["box_iou"] = column(counted, "ious").sum() / max(kept.sum(), 1)
            figures["map"] = _average_precision(np.concatenate([own.ranked for own in counted.values()]), wanted.sum())
            shifts = np.concatenate([own.shifts for own in counted.values()])
            figures["score_shift"] = shifts.mean() if len(shifts) else 0.0
        is_unordered = self.layout.is_unordered
        if max(wanted.sum(), shown.sum()) < _FEWEST_BOXES:
            nothing = Loss(BOXES, _RECALL, 0, 0, 100, len(counted))
            return TaskFigures(kinds.DETECTIONS, figures, (nothing,) * is_unordered, is_unordered=is_unordered)
        sides = (_RECALL, wanted, kept), ("precision of the boxes", shown, right)
        losses = tuple(share_lost(BOXES, name, total - hits, total) for name, total, hits in sides if total.any())
        *either, common = np.sum([own.near for own in counted.values()], 0)
        quality = quality_of(100 * (1 - common / max(either)), _AMPLE_POINTS)
        if kept.any():
            quality = min(quality, quality_of(1 - figures["box_iou"], 1 - _AMPLE_IOU))
        changes = {
            number: f"{own.wanted - own.kept} of {own.wanted} boxes lost, {own.shown - own.right} new"
            for number, own in counted.items()
            if own.kept < own.wanted or own.right < own.shown
        }
        return TaskFigures(kinds.DETECTIONS, figures, losses, quality, changes, is_unordered)


def _match(boxes: Boxes, offered: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """Give each box, best first, the nearest that is still on offer. Return their indices, and the IoUs or else 0."""
    overlaps = boxes.overlaps(offered)
    partners = np.zeros(len(overlaps), np.intp)
    ious = np.zeros(len(overlaps))
    for index, row in enumerate(overlaps):
        if row.max(initial=0) >= _MATCH_IOU:
            partners[index], ious[index] = row.argmax(), row.max()
            overlaps[:, partners[index]] = 0
    return partners, ious


def _average_precision(ranked: np.ndarray, wanted: float) -> float:
    """Return the area under the curve of precision and recall, over all classes together."""
    hits = ranked[np.argsort(-ranked[:, 0], kind="stable"), 1] > 0
    return float((np.cumsum(hits) / np.arange(1, len(hits) + 1))[hits].sum() / wanted)


@dataclass(frozen=True)
class BoxesAlone:
    """Boxes without scores, each of which is compared with the one in its place."""

    outputs: tuple[str, ...]
    is_centred: bool

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> np.ndarray:
        shape = expected[self.outputs[0]].shape
        if not shape or shape[-1] < 4:
            raise WrongShape("need four coordinates each")
        rows = (side[self.outputs[0]].reshape(-1, shape[-1]) for side in (expected, actual))
        ious = box_iou(*(corners_of(own) if self.is_centred else own[:, :4] for own in rows))
        return np.array([(1 - ious).sum(), len(ious)])

    def figures(self, counted: Mapping[int, np.ndarray], everything: Sequence[np.ndarray]) -> TaskFigures:
        lost, totals = np.transpose(list(counted.values()))
        loss = share_lost(BOXES, "overlap of the boxes", lost, totals)
        kind = kinds.CENTRED_BOXES if self.is_centred else kinds.BOXES
        return TaskFigures(kind, {"box_iou": 1 - loss.points / 100}, (loss,), quality_of(loss.points, 3))


class Anchors:
    """Scores and offsets of anchors that the file does not hold. Only the offsets of those that pass are ever read."""

    def __init__(self, outputs: tuple[str, ...], threshold: float, has_background: bool) -> None:
        self.outputs = outputs
        self._scores = Scores(outputs[:1], threshold, has_background)

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> tuple[Any, float, float]:
        wanted, got = (side[self.outputs[1]] for side in (expected, actual))
        is_read = self._scores.passing(expected).reshape(*wanted.shape[:-1], -1).any(-1)
        return self._scores.score(expected, actual, inputs), power((got - wanted)[is_read]), power(wanted[is_read])

    def figures(self, counted: Mapping[int, Any], everything: Sequence[Any]) -> TaskFigures:
        found = self._scores.figures({number: own[0] for number, own in counted.items()}, [])
        if found.quality_db is None:
            return found
        noises, signals = np.transpose([own[1:] for own in counted.values()])
        loss = noise_share(VARIATION, "offsets of the boxes at", noises, signals)
        quality = min(found.quality_db, decibels(100, loss.points))
        return replace(found, losses=(*found.losses, loss), quality_db=quality)
