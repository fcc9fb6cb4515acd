"""Compare two sets of detections: the float model's stand for the truth."""

from dataclasses import dataclass, field

import numpy as np

MIN_SCORE = 0.3  # of a float detection; the usual defaults of detectors lie between 0.25 and 0.5
_MIN_RANKED_SCORE = 0.05  # of a quantized one, as weaker ones cannot change the ranking's area much
_MATCH_IOU = 0.5  # as in PASCAL VOC
_MOST_CANDIDATES = 1000  # of one sample, before suppression
_MOST_DETECTIONS = 100  # as in COCO


def corners(centred: np.ndarray) -> np.ndarray:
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


@dataclass(frozen=True)
class Detections:
    """One sample's boxes after non-maximum suppression, the most confident first."""

    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, boxes: np.ndarray, scores: np.ndarray, least: float) -> "Detections":
        """Pick from `boxes` [box, 4] by `scores` [box, class], which are probabilities."""
        classes = scores.argmax(1)
        best = scores.max(1)
        order = np.argsort(-best, kind="stable")[:_MOST_CANDIDATES]
        kept: list[int] = []
        for index in order[best[order] >= least].tolist():
            rivals = [other for other in kept if classes[other] == classes[index]]
            if len(kept) < _MOST_DETECTIONS and not (box_iou(boxes[rivals], boxes[index]) > _MATCH_IOU).any():
                kept.append(index)
        return cls(boxes[kept], classes[kept], best[kept])


@dataclass
class BoxAgreement:
    """Running results of matching the quantized model's detections to the float model's."""

    ious: list[float] = field(default_factory=list)  # of each float detection with its nearest, or 0
    _truths: list[int] = field(default_factory=list)  # the class of each float detection
    _ranked: list[tuple[float, int, bool]] = field(default_factory=list)  # score, class, and whether it matches

    def add(self, expected: tuple[np.ndarray, np.ndarray], actual: tuple[np.ndarray, np.ndarray]) -> None:
        """Take in one sample's boxes and scores from each model."""
        truths = Detections.of(*expected, MIN_SCORE)
        found = Detections.of(*actual, _MIN_RANKED_SCORE)
        ious = box_iou(found.boxes[:, None], truths.boxes[None]) * (found.classes[:, None] == truths.classes)
        self.ious += ious.max(0, initial=0).tolist()
        self._truths += truths.classes.tolist()
        for row, score, kind in zip(ious, found.scores.tolist(), found.classes.tolist(), strict=True):
            is_match = bool(row.max(initial=0) >= _MATCH_IOU)
            if is_match:
                ious[:, row.argmax()] = 0  # each truth is matched once
            self._ranked.append((score, kind, is_match))

    @property
    def mean_average_precision(self) -> float | None:
        """The area under each class's curve of precision and recall, averaged. None without a float detection."""
        ranked = sorted(self._ranked, key=lambda entry: -entry[0])
        areas = []
        for kind in sorted(set(self._truths)):
            hits = np.array([is_match for _, own, is_match in ranked if own == kind], bool)
            precisions = np.cumsum(hits) / np.arange(1, len(hits) + 1)
            envelope = np.maximum.accumulate(precisions[::-1])[::-1]
            areas.append(envelope[hits].sum() / self._truths.count(kind))
        return float(np.mean(areas)) if areas else None
