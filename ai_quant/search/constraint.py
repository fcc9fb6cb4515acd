"""What a candidate must reach on the samples of a search, to be likely to meet a budget of quality on others."""

import math
from dataclasses import dataclass, replace

from ai_quant.evaluation.quality import Quality

STEP_DB = 6.0  # a score tells only whether it is enough, so the search then moves by one bit of precision
_LEAST_RISE_DB = 0.7


@dataclass(frozen=True)
class Constraint:
    """A floor for every output, a limit on the drop of a score, or both."""

    min_db: float | None = None
    max_drop: float | None = None
    overfit_db: float = 0.0  # what reconstructed layers do better on the samples of the search than on others
    least_db: tuple[float, float] = (-math.inf, -math.inf)  # what other samples have shown to be needed: quick, fitted

    def is_met(self, quality: Quality) -> bool:
        has_snr = self.min_db is None or quality.worst_snr_db >= self.min_db
        return has_snr and self._keeps_score(quality)

    def floor(self, is_fitted: bool) -> float:
        """Return the decibels that the worst output needs, with its margin taken off."""
        given = -math.inf if self.min_db is None else self.min_db + is_fitted * self.overfit_db
        return max(given, self.least_db[is_fitted])

    def surplus(self, quality: Quality, is_fitted: bool) -> float:
        """Return by how many decibels a candidate passes. That is infinite where only its score has decided."""
        return quality.cautious_db - self.floor(is_fitted) if self._keeps_score(quality) else -math.inf

    def raised(self, searched: Quality, held_out: Quality, is_fitted: bool) -> "Constraint":
        """Return the constraint after a candidate has failed on the held-out samples."""
        is_noisy = self.min_db is not None and self._keeps_score(held_out)
        shortfall = self.min_db - held_out.cautious_db if is_noisy and self.min_db is not None else STEP_DB
        least = searched.cautious_db + max(shortfall, _LEAST_RISE_DB)
        quick, fitted = self.least_db
        return replace(self, least_db=(quick, least) if is_fitted else (least, fitted))

    def _keeps_score(self, quality: Quality) -> bool:
        return self.max_drop is None or (quality.drop or 0) <= self.max_drop
