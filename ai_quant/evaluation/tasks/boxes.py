"""Read the boxes of a detector from its outputs, in each of the common layouts."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ai_quant.evaluation.tasks.task import WrongShape, sigmoid
from ai_quant.litert.model.calls import Feed

WEAKEST_SCORE = 0.05  # weaker boxes cannot change a ranking's area much
_SUPPRESSED_IOU = 0.45
_MOST_CANDIDATES = 1000  # of one sample, before suppression


class Boxes(NamedTuple):
    """Boxes by their opposite corners, the most confident first."""

    corners: np.ndarray
    scores: np.ndarray
    classes: np.ndarray

    def picked(self, which: np.ndarray | list[int]) -> "Boxes":
        return Boxes(*(values[which] for values in self))

    def ranked(self) -> "Boxes":
        candidates = np.flatnonzero(self.scores > WEAKEST_SCORE)
        return self.picked(candidates[np.argsort(-self.scores[candidates], kind="stable")][:_MOST_CANDIDATES])

    def over(self, score: float) -> "Boxes":
        return self.picked(self.scores >= score)

    def overlaps(self, other: "Boxes") -> np.ndarray:
        """Return the IoU of each box with each of the others, or 0 where their classes differ."""
        return box_iou(self.corners[:, None], other.corners[None]) * (self.classes[:, None] == other.classes)

    def suppressed(self) -> "Boxes":
        """Return those that non-maximum suppression leaves."""
        is_rival = self.overlaps(self) >= _SUPPRESSED_IOU
        is_open = np.ones(len(is_rival), bool)
        kept = []
        for index in range(len(is_open)):
            if is_open[index]:
                kept.append(index)
                is_open &= ~is_rival[index]
        return self.picked(np.array(kept, np.intp))


def corners_of(centred: np.ndarray) -> np.ndarray:
    """Return boxes by their opposite corners, from their centres and sizes."""
    centres = centred[..., :2]
    halves = centred[..., 2:4] / 2
    return np.concatenate([centres - halves, centres + halves], -1)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union of boxes given by their corners. The leading axes broadcast."""
    overlap = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = np.maximum(overlap, 0).prod(-1)
    union = sum(np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(-1) for boxes in (first, second)) - shared
    is_same = (first == second).all(-1)
    return np.where(union > 0, shared / np.maximum(union, 1e-30), is_same)


class Layout(Protocol):
    """Where a detector's outputs hold its boxes, and from which scores on applications show them."""

    @property
    def outputs(self) -> tuple[str, ...]: ...

    @property
    def thresholds(self) -> tuple[float, float]:
        """A box counts from the first score on, and the other model keeps it if it has the second there."""

    @property
    def is_unordered(self) -> bool:
        """Whether the model has sorted or chosen its rows, so that noise may move a box to another."""

    def boxes(self, outputs: Feed) -> Boxes: ...


def candidate_rows(values: np.ndarray) -> np.ndarray:
    """Return one row for each candidate, also of YOLOv8's [1, 84, 8400]."""
    if values.ndim >= 2 and 4 < values.shape[-2] < values.shape[-1]:
        values = values.swapaxes(-1, -2)
    if not values.ndim or values.shape[-1] < 5:
        raise WrongShape("need four coordinates each, and then scores")
    return values.reshape(-1, values.shape[-1])


@dataclass(frozen=True)
class YoloRows:
    """A centred box, perhaps an objectness, and the scores of the classes. Keypoints or a mask's weights may follow."""

    outputs: tuple[str, ...]
    score_columns: int
    has_objectness: bool
    is_unordered: bool = False
    thresholds: tuple[float, float] = (0.25, 0.25)

    def boxes(self, outputs: Feed) -> Boxes:
        rows = candidate_rows(outputs[self.outputs[0]])
        scores = rows[:, 4 : 4 + self.score_columns]
        best = scores[:, 0] if self.has_objectness else scores.max(1)
        rows, scores = rows[best > WEAKEST_SCORE], scores[best > WEAKEST_SCORE]
        if self.has_objectness:
            scores = scores[:, 1:] * scores[:, :1]
        return Boxes(corners_of(rows), scores.max(1), scores.argmax(1)).ranked().suppressed()


@dataclass(frozen=True)
class FinalRows:
    """Corners, a score and a class number, as YOLO gives them after its own suppression, and YOLOv10 without any."""

    outputs: tuple[str, ...]
    is_unordered: bool = True
    thresholds: tuple[float, float] = (0.25, 0.25)

    def boxes(self, outputs: Feed) -> Boxes:
        values = outputs[self.outputs[0]]
        rows = values.reshape(-1, values.shape[-1])
        return Boxes(rows[:, :4], rows[:, 4], np.rint(rows[:, 5])).ranked()


@dataclass(frozen=True)
class SeparateOutputs:
    """An output of boxes, one of scores, and perhaps one of class numbers, as SSD's post-processing gives them."""

    outputs: tuple[str, ...]
    is_centred: bool = False
    are_logits: bool = False
    has_classes: bool = False
    is_unordered: bool = False
    thresholds: tuple[float, float] = (0.3, 0.3)

    def boxes(self, outputs: Feed) -> Boxes:
        places, scores = (outputs[name] for name in self.outputs[:2])
        if not places.ndim or places.shape[-1] < 4:
            raise WrongShape("need four coordinates each")
        rows = places.reshape(-1, places.shape[-1])
        if not len(rows):
            return Boxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0))
        if not scores.size or scores.size % len(rows):
            raise WrongShape("need as many rows of box_scores")
        scores = self._probabilities(scores.reshape(len(rows), -1))
        classes = np.rint(outputs[self.outputs[2]].ravel()) if self.has_classes else scores.argmax(1)
        return self._final(Boxes(corners_of(rows) if self.is_centred else rows[:, :4], scores.max(1), classes).ranked())

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        return sigmoid(scores) if self.are_logits else scores

    def _final(self, boxes: Boxes) -> Boxes:
        return boxes if self.has_classes else boxes.suppressed()


@dataclass(frozen=True)
class Queries(SeparateOutputs):
    """DETR's: a softmax over the classes, of which the last is no object, and no suppression."""

    is_centred: bool = True
    thresholds: tuple[float, float] = (0.7, 0.5)  # applications choose between 0.5 and 0.9

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        if self.are_logits:
            scores = np.exp(scores - scores.max(1, keepdims=True))
        return (scores / np.maximum(scores.sum(1, keepdims=True), 1e-30))[:, :-1]

    def _final(self, boxes: Boxes) -> Boxes:
        return boxes
