"""How good a quantized model is on one set of samples."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ai_quant.evaluation.accuracy import Score


@dataclass(frozen=True)
class Quality:
    """The SNR of each output and, with labels or a metric, the score on the task."""

    samples: int
    output_snr_db: dict[str, float]
    margins_db: tuple[float, ...]  # by output: how much lower its SNR could be on other samples
    score: Score | None
    task_db: dict[str, float] = field(default_factory=dict)  # of the outputs that go by their task
    harms_task: bool = False  # the samples show that some output's task suffers

    @property
    def qualities(self) -> np.ndarray:
        """What the searches go by, in decibels for each output: its task's figure, or its SNR."""
        return np.array([self.task_db.get(title, snr) for title, snr in self.output_snr_db.items()])

    @property
    def cautious_qualities(self) -> np.ndarray:
        """The lowest quality that each output is likely to have on other samples."""
        return self.qualities - np.array(self.margins_db)

    @property
    def snr_db(self) -> float:
        """The mean SNR over the outputs."""
        return round(float(np.mean(list(self.output_snr_db.values()))), 2)

    @property
    def worst_snr_db(self) -> float:
        return min(self.output_snr_db.values())

    @property
    def cautious_db(self) -> float:
        """The lowest quality that any output is likely to have on other samples."""
        return float(self.cautious_qualities.min())

    @property
    def drop(self) -> float | None:
        """The loss of score. Accuracy counts in percentage points."""
        if self.score is None:
            return None
        points = 1 if self.score.output is None else 100
        return round((self.score.before - self.score.after) * points, 4)

    def __str__(self) -> str:
        line = f"SNR {self.snr_db:.1f} dB"
        if len(self.output_snr_db) != 1:
            line += f" (worst output {self.worst_snr_db:.1f} dB)"
        score = self.score
        if score:
            line += f", {score.name} {score.shown(score.before)} -> {score.shown(score.after)}"
        return line

    def to_json(self) -> dict[str, Any]:
        score = self.score
        return {
            "samples": self.samples,
            "snr_db": self.snr_db,
            "worst_snr_db": self.worst_snr_db,
            "output_snr_db": self.output_snr_db,
            "drop": self.drop,
            "score": {"name": score.name, "before": score.before, "after": score.after} if score else None,
        }
