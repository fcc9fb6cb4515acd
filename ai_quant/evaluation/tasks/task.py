"""What every task does: score one sample's outputs, and sum the scores up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ai_quant.base.text import shortened
from ai_quant.evaluation.metrics import SNR_LIMIT_DB
from ai_quant.evaluation.tasks.loss import Loss
from ai_quant.litert.model.calls import Feed

AMPLE_DB = 30.0  # the quality at which a task is kept with room to spare
_SHOWN = {
    "top1_agreement": "top-1 agreement {:.1%}",
    "top5_agreement": "top-5 agreement {:.1%}",
    "agreement": "agreement {:.1%}",
    "kl_divergence": "KL {:.3g}",
    "token_errors": "token errors {:.1%}",
    "word_errors": "word errors {:.1%}",
    "endless": "endless transcripts {:.0f}",
    "cosine": "cosine {:.5f}",
    "mask_iou": "mask IoU {:.3f}",
    "keypoint_distance": "keypoint distance {:.3g}",
    "relative_distance": "{:.1%} of their spread",
    "recall": "recall {:.1%}",
    "precision": "precision {:.1%}",
    "box_iou": "box IoU {:.3f}",
    "map": "AP50 {:.3f}",
    "score_shift": "score shift {:+.3f}",
    "error_ratio": "reconstruction error x{:.3g}",
    "error": "error {:.4g}",
}
_AGREEMENTS = ("top1_agreement", "agreement", "cosine", "mask_iou", "recall", "box_iou")  # each is 1 for float itself


@dataclass(frozen=True)
class TaskFigures:
    """How well a quantized model does one task, with the float model's answers for the truth."""

    kind: str
    figures: Mapping[str, float]
    losses: tuple[Loss, ...] = ()  # none if the samples say nothing of the task, whose outputs then count as values
    # A smooth figure for the searches. Like an SNR, it rises by 6 dB when the errors halve.
    quality_db: float | None = None
    changes: Mapping[int, str] = field(default_factory=dict)  # how the answer differs, by the number of the sample
    is_unordered: bool = False  # its outputs hold names, or rows in any order, so their differences mean nothing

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

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.figures, "losses": [loss.to_json() for loss in self.losses]}

    def __str__(self) -> str:
        return ", ".join(_SHOWN[name].format(value) for name, value in self.figures.items())


def task_lines(tasks: Mapping[str, TaskFigures]) -> list[str]:
    """Return a line of text for each output."""
    return [f'against float, "{shortened(title, 60)}" has {figures}' for title, figures in tasks.items()]


class Task(Protocol):
    """Decodes some outputs of one signature as an application would, and compares two models' answers."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs that it reads. Its figures go by the first."""

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> Any:
        """Return a small record of one sample. Raises `WrongShape` if the outputs cannot be of this kind."""

    def figures(self, counted: Mapping[int, Any], everything: Sequence[Any]) -> TaskFigures:
        """Sum up the records that count, by sample. Of `everything`, only what the float model gave may be read."""


class WrongShape(Exception):
    """An output cannot be of its stated kind. The message says what that kind needs."""


def quality_of(loss: float, ample: float) -> float:
    """Return the decibels of a loss that grows with the size of the errors. The loss `ample` has `AMPLE_DB`."""
    return min(AMPLE_DB + 20 * math.log10(ample / loss), SNR_LIMIT_DB) if loss > 0 else SNR_LIMIT_DB


def column(records: Mapping[int, Any], name: str) -> np.ndarray:
    """Return one field of each record."""
    return np.array([getattr(record, name) for record in records.values()], np.float64)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.clip(logits, -60, 60)))
