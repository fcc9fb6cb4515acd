"""What a candidate must reach on the samples of the search, to be likely to meet a budget of quality on others."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ai_quant.evaluation.budget import Budget
from ai_quant.evaluation.grade import Grade

NEAR_DB = 0.7  # a candidate this little over the threshold ends the search
_OVERFIT_DB = 3.0  # about what reconstructed layers do better on the samples that they were fitted to
# Accuracy tells only whether it is enough, so the search moves by fixed steps: at first, by one bit of precision.
_STEP_DB = 6.0
_LONGEST_STEP_DB = 10.0


@dataclass(frozen=True)
class Threshold:
    """A budget of quality, with the margins that the search keeps over it."""

    budget: Budget
    # What held-out samples have shown that the worst output needs, by whether the layers are reconstructed.
    least_db: Mapping[bool, float] = field(default_factory=dict)

    def is_met(self, grade: Grade) -> bool:
        if self.budget.min_snr_db is not None:
            return grade.worst_snr_db >= self.budget.min_snr_db
        return (grade.drop or 0) <= (self.budget.max_drop or 0)

    def surplus(self, grade: Grade, is_reconstructed: bool) -> float:
        """Return by how many decibels a grade passes. That is infinite where only accuracy has decided."""
        floor = self.budget.min_snr_db
        over_least = grade.worst_snr_db - self.least_db.get(is_reconstructed, -math.inf)
        if floor is None:
            return over_least if self.is_met(grade) else -math.inf
        overfit = _OVERFIT_DB if is_reconstructed else 0
        return min(grade.cautious_snr_db - floor - overfit, over_least)

    def raised(self, searched: Grade, held_out: Grade, is_reconstructed: bool) -> "Threshold":
        """Return the threshold after a candidate has failed on the held-out samples."""
        floor = self.budget.min_snr_db
        shortfall = _STEP_DB if floor is None else floor - held_out.cautious_snr_db
        return replace(
            self, least_db={**self.least_db, is_reconstructed: searched.worst_snr_db + max(shortfall, NEAR_DB)}
        )

    def aim(self, nearest: Grade, other: Grade | None, is_reconstructed: bool) -> float:
        """Return the worst output's SNR to try next, from the nearest candidate and one across the threshold."""
        surplus = self.surplus(nearest, is_reconstructed)
        if math.isfinite(surplus):
            return nearest.worst_snr_db - surplus + NEAR_DB / 2
        if other:
            low, high = sorted((nearest.worst_snr_db, other.worst_snr_db))
            level = low + min((high - low) / 2, _LONGEST_STEP_DB)
        else:
            level = nearest.worst_snr_db - math.copysign(_STEP_DB, surplus)
        return max(level, self.least_db.get(is_reconstructed, -math.inf) + NEAR_DB / 2)
