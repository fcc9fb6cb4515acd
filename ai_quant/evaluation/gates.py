"""The gates that a result must pass in CI."""

from dataclasses import dataclass
from typing import Any

from ai_quant.evaluation.budget import drop_of, snr_of
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.verdict import RUINED, Verdict

_RESOLUTION_POINTS = 5.0  # by which the interval of a drop may pass its limit


@dataclass(frozen=True)
class Gates:
    """The most that the task may lose, in points, and the least SNR of any output."""

    max_drop: float | None = None
    min_snr_db: float | None = None

    @classmethod
    def of(cls, max_drop: Any, min_snr: Any) -> "Gates":
        """Read the gates from arguments, each of which may be a number or text."""
        return cls(drop_of(max_drop), snr_of(min_snr))

    def __bool__(self) -> bool:
        return self.max_drop is not None or self.min_snr_db is not None

    def failure(self, verdict: Verdict, measurement: Measurement | None) -> str | None:
        """Return why the result fails a gate, or None if it passes all."""
        if not self:
            return None
        if verdict.outcome == RUINED:
            return f"the result is {verdict}"
        if verdict.why_no_gate or measurement is None:
            return f"no gate can pass, as {verdict.why_no_gate}"
        judged = (
            snr
            for title, snr in measurement.snr_db.items()
            if title not in measurement.outputs or measurement.outputs[title].is_judged
        )
        worst = min(judged, default=0)
        if self.min_snr_db is not None and not worst >= self.min_snr_db:
            return f"the lowest output SNR, {worst} dB, is under the goal of {self.min_snr_db:g} dB"
        drop = verdict.drop
        if self.max_drop is None or drop is None:
            return None
        if drop.points > self.max_drop + 1e-9:
            return f"it loses {drop.points:.2f} points ({drop.name}), over the limit of {self.max_drop:g}"
        if drop.high > self.max_drop + _RESOLUTION_POINTS:
            return (
                f"it may lose up to {drop.high:.1f} points, as {measurement.evidence.description} are too few to tell"
            )
        return None
