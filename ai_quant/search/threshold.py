"""What a candidate must reach on the samples of the search, to be likely to meet a budget of quality on others."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ai_quant.evaluation.budget import Budget
from ai_quant.evaluation.grade import Grade

NEAR_DB = 0.7  # a candidate this little over the bar ends the search
_OVERFIT_DB = 3.0  # about what fitted layers do better on the samples that they were fitted to
_STEP_DB, _LONGEST_STEP_DB = 6.0, 10.0  # for accuracy, which tells only whether it is enough


@dataclass(frozen=True)
class Threshold:
    budget: Budget
    # What held-out samples have shown that the worst output needs, by whether the layers are fitted.
    least_db: Mapping[bool, float] = field(default_factory=dict)

    def is_met(self, grade: Grade) -> bool:
        floor, most = self.budget.min_snr_db, self.budget.max_drop
        return grade.worst_snr_db >= floor if floor is not None else (grade.drop or 0) <= (most or 0)

    def surplus(self, grade: Grade, is_fitted: bool) -> float:
        """In decibels. It is infinite where only accuracy has decided."""
        floor, over_least = self.budget.min_snr_db, grade.worst_snr_db - self.least_db.get(is_fitted, -math.inf)
        if floor is None:
            return over_least if self.is_met(grade) else -math.inf
        return min(grade.cautious_snr_db - floor - _OVERFIT_DB * is_fitted, over_least)

    def raised(self, searched: Grade, held_out: Grade, is_fitted: bool) -> "Threshold":
        """After a candidate has failed its check."""
        floor = self.budget.min_snr_db
        shortfall = _STEP_DB if floor is None else floor - held_out.cautious_snr_db
        return replace(self, least_db={**self.least_db, is_fitted: searched.worst_snr_db + max(shortfall, NEAR_DB)})

    def aim(self, nearest: Grade, other: Grade | None, is_fitted: bool) -> float:
        """The SNR of the worst output to try next, from the nearest candidate and one on the other side of the bar."""
        if math.isfinite(surplus := self.surplus(nearest, is_fitted)):
            return nearest.worst_snr_db - surplus + NEAR_DB / 2
        if other:
            low, high = sorted((nearest.worst_snr_db, other.worst_snr_db))
            level = low + min((high - low) / 2, _LONGEST_STEP_DB)
        else:
            level = nearest.worst_snr_db - math.copysign(_STEP_DB, surplus)
        return max(level, self.least_db.get(is_fitted, -math.inf) + NEAR_DB / 2)
