"""Outputs that give each pixel a class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ai_quant.evaluation.tasks.loss import AGREEMENT, share_lost
from ai_quant.evaluation.tasks.task import TaskFigures, quality_of
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.ops import output_kinds as kinds

_AMPLE_POINTS = 2.5
_LEAST_FOREGROUND = 1e-3  # of all pixels; with less, the samples show nothing that the model looks for


class _Overlap(NamedTuple):
    """By class, the pixels that have it in the float mask, in the quantized one, and in both."""

    classes: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True)
class Mask:
    """Class numbers, scores of several classes, or the score of a foreground."""

    outputs: tuple[str, ...]
    threshold: float = 0.5  # of a single score
    is_numbers: bool = False  # it holds class numbers

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> _Overlap:
        wanted, got = (self._classes(side[self.outputs[0]]).ravel() for side in (expected, actual))
        first = min(wanted.min(), got.min())
        length = int(max(wanted.max(), got.max()) - first) + 1
        counts = [np.bincount(pixels - first, minlength=length) for pixels in (wanted, got, wanted[wanted == got])]
        present = np.flatnonzero(counts[0] + counts[1])
        return _Overlap(present + first, np.array(counts)[:, present])

    def figures(self, counted: Mapping[int, _Overlap], everything: Sequence[_Overlap]) -> TaskFigures:
        """The loss is of the pixels that either model takes for anything but the background, the commonest class."""
        classes = np.unique(np.concatenate([own.classes for own in counted.values()]))
        counts = np.zeros((len(counted), 3, len(classes)))
        for row, own in zip(counts, counted.values(), strict=True):
            row[:, np.searchsorted(classes, own.classes)] = own.counts
        wanted, got, both = counts.transpose(1, 0, 2)
        unions = wanted + got - both
        is_binary = set(classes.tolist()) <= {0, 1}
        is_shown = classes == 1 if is_binary else np.ones(len(classes), bool)
        mean_iou = np.mean(both.sum(0)[is_shown] / unions.sum(0)[is_shown]) if is_shown.any() else 1.0
        is_background = classes == 0 if is_binary else np.arange(len(classes)) == wanted.sum(0).argmax()
        pixels = wanted.sum(1)
        changed = pixels - both.sum(1)
        foreground = pixels - both[:, is_background].sum(1)
        figures = {"mask_iou": float(mean_iou)}
        if foreground.sum() < _LEAST_FOREGROUND * pixels.sum():
            return TaskFigures(kinds.MASK, figures)
        loss = share_lost(AGREEMENT, "overlap of the masks", changed, foreground)
        shares = zip(counted, (changed / pixels).tolist(), strict=True)
        changes = {number: f"{share:.1%} of the pixels" for number, share in shares if share >= 0.01}
        return TaskFigures(
            kinds.MASK, figures, (loss,), quality_of(loss.points, _AMPLE_POINTS), changes, self.is_numbers
        )

    def _classes(self, values: np.ndarray) -> np.ndarray:
        if self.is_numbers:
            return np.clip(np.rint(values).astype(np.int64), -1, 1 << 16)
        axis = 1 if values.ndim == 4 and values.shape[1] < min(values.shape[2:]) else -1
        if values.ndim == 4 and values.shape[axis] > 1:
            return values.argmax(axis)
        return (values > self.threshold).astype(np.int64)
