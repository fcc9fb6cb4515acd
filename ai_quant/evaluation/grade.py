"""How good a quantized model is on one set of samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ai_quant.evaluation.accuracy import Score


@dataclass(frozen=True)
class Grade:
    """The SNR of each output and, with labels or a metric, the score on the task."""

    samples: int
    output_snr_db: dict[str, float]
    margins_db: tuple[float, ...]  # by output: how much lower its SNR could be on other samples
    score: Score | None

    @property
    def snrs(self) -> np.ndarray:
        """The SNR of each output."""
        return np.array(list(self.output_snr_db.values()))

    @property
    def cautious_snrs(self) -> np.ndarray:
        """The lowest SNR that each output is likely to have on other samples."""
        return self.snrs - np.array(self.margins_db)

    @property
    def snr_db(self) -> float:
        """The mean SNR over the outputs."""
        return round(float(self.snrs.mean()), 2)

    @property
    def worst_snr_db(self) -> float:
        return min(self.output_snr_db.values())

    @property
    def cautious_snr_db(self) -> float:
        """The lowest SNR that any output is likely to have on other samples."""
        return float(self.cautious_snrs.min())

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
