"""The verdict on a quantized model's accuracy, which claims no more than was measured."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ai_quant.base import text
from ai_quant.evaluation.slices import Slice

ACCURATE = "accurate on your samples"
ACCURATE_ON_SYNTHETIC = "accurate on synthetic samples"
UNKNOWN = "runs, accuracy unknown"
NOT_RUN = "not run, accuracy unknown"
INACCURATE = "inaccurate"
_WORST_FIRST = (INACCURATE, NOT_RUN, UNKNOWN, ACCURATE_ON_SYNTHETIC, ACCURATE)

ACCURATE_DB = 20.0  # an error of a tenth of the values
LOW_SNR_DB = 10.0  # an error of a third


@dataclass(frozen=True)
class Evidence:
    """What was measured of a model, and on what."""

    output_snr_db: Mapping[str, float]
    slices: Sequence[Slice]
    sample_count: int
    is_synthetic: bool
    doubt: str | None = None  # why a good figure on these samples would not show that the model is accurate
    variants: str = ""  # what the samples were, if ai_quant made some of them from the user's


@dataclass(frozen=True)
class Assessment:
    """One of the verdicts above, with its reason, and the figures that it rests on."""

    verdict: str = UNKNOWN
    reason: str = "to measure it, pass samples with -d, or -d synthetic"
    worst_snr_db: float | None = None  # of any output
    worst_slice: Slice | None = None
    synthetic_snr_db: Mapping[str, float] = field(default_factory=dict)  # by output, if the samples were synthetic

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"

    def to_json(self) -> dict[str, Any]:
        worst = self.worst_slice
        return {
            "verdict": self.verdict,
            "verdict_detail": self.reason,
            "worst_snr_db": self.worst_snr_db,
            "worst_slice": worst and {"output": worst.output, "slice": worst.name, "snr_db": worst.snr_db},
            "synthetic_snr_db": dict(self.synthetic_snr_db),
        }


def assess(evidence: Evidence) -> Assessment:
    """Judge a model by its worst output, and by the worst slice of any output."""
    snrs = evidence.output_snr_db
    worst_slice = min(evidence.slices, key=lambda piece: piece.snr_db, default=None)
    verdict, reason = _judge(evidence)
    return Assessment(verdict, reason, min(snrs.values()), worst_slice, snrs if evidence.is_synthetic else {})


def weakest_assessment(assessments: Iterable[Assessment]) -> Assessment:
    """Return the assessment that holds for several models together."""
    return min(assessments, key=lambda own: (_WORST_FIRST.index(own.verdict), own.worst_snr_db or 0))


def _judge(evidence: Evidence) -> tuple[str, str]:
    snrs = evidence.output_snr_db
    name = min(snrs, key=snrs.__getitem__)
    samples = text.counted(evidence.sample_count, "synthetic sample" if evidence.is_synthetic else "sample")
    subject = "the output" if len(snrs) == 1 else "the worst output"
    figure = f'{subject} "{text.shortened(name, 60)}" has {snrs[name]:.1f} dB on {evidence.variants or samples}'
    slices = sorted(evidence.slices, key=lambda piece: piece.snr_db)
    # A model may be more sensitive on samples that are unlike its real inputs, so those can only show ruin.
    least_db = LOW_SNR_DB if evidence.is_synthetic else ACCURATE_DB
    if snrs[name] < least_db:
        return INACCURATE, figure
    for piece in slices:
        if piece.is_joined and piece.snr_db < LOW_SNR_DB:
            return INACCURATE, f"{piece} has {piece.snr_db:.1f} dB on {samples}, which its larger values hide"
    if evidence.doubt:
        return UNKNOWN, f"{figure}, but {evidence.doubt}"
    if snrs[name] < ACCURATE_DB:
        return UNKNOWN, f"{figure}, which is doubtful; pass real samples with -d"
    for piece in slices:
        if piece.snr_db < (ACCURATE_DB if piece.is_joined else LOW_SNR_DB):
            return UNKNOWN, f"{figure}, but {piece} has {piece.snr_db:.1f} dB; see whether your application reads that"
    return ACCURATE_ON_SYNTHETIC if evidence.is_synthetic else ACCURATE, figure
