"""What a quantized model loses of each kind of task, in points of a hundred. It uses none of ai_quant's code.

Each judge takes the outputs of the float model and of the quantized one, stacked over the samples, and a `Truth`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.tools.detectors import MATCHED, box_figures, overlaps
from benchmarks.tools.judge import snr_db

Outputs = list[np.ndarray]


class Truth(NamedTuple):
    inputs: np.ndarray  # the first
    labels: np.ndarray | None


Judge = Callable[[Outputs, Outputs, Truth], float]


def centred_db(expected: np.ndarray, actual: np.ndarray) -> float:
    """The SNR about the mean over the samples."""
    mean = expected.mean(0, dtype=np.float64)
    return snr_db(expected - mean, actual - mean)


def _rows(outputs: np.ndarray) -> np.ndarray:
    return outputs.reshape(len(outputs), -1)


def top_1(expected: Outputs, actual: Outputs, truth: Truth) -> float:
    """The drop in accuracy, or without labels the answers that change."""
    wanted, got = (_rows(side[0]).argmax(1) for side in (expected, actual))
    labels = wanted if truth.labels is None else truth.labels
    return 100 * float(np.mean(wanted == labels) - np.mean(got == labels))


def r_squared(expected: Outputs, actual: Outputs, truth: Truth) -> float:
    """The variance that is no longer explained, of the worst output."""
    return max(100 * 10 ** (-centred_db(*pair) / 10) for pair in zip(expected, actual, strict=True))


def r_squared_in(slices: Sequence[Sequence[int]]) -> Judge:
    """The same for the worst of the unlike quantities that lie side by side along the first output's last axis."""

    def judge(expected: Outputs, actual: Outputs, truth: Truth) -> float:
        varying = [(start, stop) for start, stop in slices if np.ptp(expected[0][..., start:stop], 0).any()]
        wanted, got = ([side[0][..., start:stop] for start, stop in varying] for side in (expected, actual))
        return r_squared(wanted, got, truth)

    return judge


def cosine(expected: Outputs, actual: Outputs, truth: Truth) -> float:
    wanted, got = _rows(expected[0]), _rows(actual[0])
    lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(got, axis=1)
    return 100 * float(np.mean(1 - (wanted * got).sum(1) / np.maximum(lengths, 1e-30)))


def mask_iou(expected: Outputs, actual: Outputs, truth: Truth) -> float:
    wanted, got = expected[0] > 0.5, actual[0] > 0.5
    return 100 * float(1 - (wanted & got).sum() / (wanted | got).sum())


def f1(output: int, threshold: float) -> Judge:
    """F1 of the scores that pass a threshold, such as notes or anchors."""

    def judge(expected: Outputs, actual: Outputs, truth: Truth) -> float:
        wanted, got = expected[output] > threshold, actual[output] > threshold
        return 100 * float(1 - 2 * (wanted & got).sum() / (wanted.sum() + got.sum()))

    return judge


def pck(width: int) -> Judge:
    """The points that move by over 5% of their object's size."""

    def judge(expected: Outputs, actual: Outputs, truth: Truth) -> float:
        wanted, got = (side[0].reshape(len(side[0]), -1, width)[..., :2] for side in (expected, actual))
        sizes = np.ptp(wanted, axis=1).max(1, keepdims=True)
        return 100 * float(np.mean(np.linalg.norm(wanted - got, axis=2) > 0.05 * sizes))

    return judge


def alarms(expected: Outputs, actual: Outputs, truth: Truth) -> float:
    """The samples whose alarm changes, at the threshold that 5% pass under the float model."""
    wanted, got = (np.square(_rows(side[0]) - _rows(truth.inputs)).mean(1) for side in (expected, actual))
    threshold = np.quantile(wanted, 0.95)
    return 100 * float(np.mean((wanted > threshold) != (got > threshold)))


def yolo_recall(expected: Outputs, actual: Outputs, truth: Truth) -> float:
    return 100 * (1 - box_figures(expected[0], actual[0])["recall"])


def detr_recall(expected: Outputs, actual: Outputs, truth: Truth) -> float:
    """The queries with a score of 0.7 that have no partner with 0.5. The outputs are boxes and logits."""
    return 100 * float(1 - np.mean(detr_overlaps(expected, actual) >= MATCHED))


def detr_overlaps(expected: Outputs, actual: Outputs) -> np.ndarray:
    """The IoU of each of those queries with its partner."""

    def detections(boxes: np.ndarray, logits: np.ndarray, least: float) -> np.ndarray:
        odds = np.exp(logits - logits.max(1, keepdims=True))
        scores = (odds / odds.sum(1, keepdims=True))[:, :-1]
        corners = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2
        return np.column_stack([*corners, scores.max(1), scores.argmax(1)])[scores.max(1) >= least]

    best = []
    for photo in range(len(expected[0])):
        offered = detections(actual[0][photo, 0], actual[1][photo, 0], 0.5)
        for box in detections(expected[0][photo, 0], expected[1][photo, 0], 0.7):
            ious = overlaps(box, offered)
            best.append(ious.max(initial=0))
            offered = np.delete(offered, ious.argmax(), axis=0) if best[-1] >= MATCHED else offered
    return np.array(best)
