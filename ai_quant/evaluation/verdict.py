"""The one verdict: a quantized model keeps its task, degrades it or ruins it. It claims only what was measured."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ai_quant.base import text
from ai_quant.evaluation.check import VERIFIED
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.tasks import loss as losses
from ai_quant.evaluation.tasks.loss import Loss, paired_drop
from ai_quant.evaluation.tasks.meter import OutputFigures
from ai_quant.litert.ops.output_kinds import CLASSES

KEPT, UNDECIDED, DEGRADED, RUINED = _BEST_FIRST = "kept", "undecided", "degraded", "ruined"


class Limits(NamedTuple):
    """In points. A task is kept if its loss is surely under the first, else degraded or ruined if surely over those."""

    kept: float
    degraded: float
    ruined: float


LIMITS = {
    losses.ACCURACY: Limits(5, 1, 10),
    losses.AGREEMENT: Limits(5, 1, 20),
    losses.BOXES: Limits(7.5, 2, 30),  # any noise tips some of the boxes that lie on the threshold
    losses.COSINE: Limits(1, 0.5, 20),
    losses.VARIATION: Limits(2, 1, 25),  # 17, 20 and 6 dB
    losses.PERPLEXITY: Limits(10, 2, 100),
    losses.TRANSCRIPT: Limits(10, 4, 40),  # one changed token may change all that follow it
}
MOST_KEPT_POINTS = 4.5  # whatever the interval
LEAST_CENTRED_DB = 10.0  # of any output about its mean, whatever its task says
_NOISE_POINTS = 100 * 10 ** (-LEAST_CENTRED_DB / 10)
_TIE_POINTS = 1.0  # 20 dB
FEWEST_SAMPLES = 4
_NO_SIGNAL_DB = 1.0  # an output under this on synthetic samples cannot be right on real ones
_GRADES = {KEPT: "good", DEGRADED: "fair", RUINED: "poor", UNDECIDED: "unknown"}
_HEADLINES = {
    KEPT: "The quantized model keeps its task",
    DEGRADED: "The quantized model is degraded",
    RUINED: "The quantized model is ruined",
    UNDECIDED: "The samples cannot tell whether the quantized model keeps its task",
}


@dataclass(frozen=True)
class Verdict:
    """An outcome, with its reason and the figures that it rests on."""

    outcome: str = UNDECIDED
    reason: str = "nothing was measured; pass samples with -d"
    loss: Loss | None = None  # that decided it
    drop: Loss | None = None  # in accuracy, or without labels the largest on any task
    samples_needed: int | None = None  # to decide it
    why_no_gate: str | None = "there are no samples"  # why no gate can pass on this evidence
    output_in_db: str | None = None  # whose SNR the reason gives
    status: str = VERIFIED  # of the check that LiteRT runs the model

    @property
    def assessment(self) -> str:
        """The line that every command prints."""
        return f"{self.outcome}: {self.reason}"

    @property
    def headline(self) -> str:
        return _HEADLINES[self.outcome]

    @property
    def grade(self) -> str:
        """The outcome as good, fair, poor or unknown."""
        return _GRADES[self.outcome]

    def __str__(self) -> str:
        return self.assessment

    def figures(self) -> dict[str, Any]:
        """Return what the verdict rests on, as JSON values."""
        loss, drop = (own and own.to_json() for own in (self.loss, self.drop))
        return {"loss": loss, "drop": drop, "samples_needed": self.samples_needed}


def worst_of(verdicts: Iterable[Verdict]) -> Verdict:
    return max(
        verdicts, key=lambda verdict: (_BEST_FIRST.index(verdict.outcome), verdict.loss.points if verdict.loss else 0)
    )


class _Finding(NamedTuple):
    outcome: str
    loss: Loss
    words: str
    is_task: bool = True  # its loss is what a user would call the drop
    doubt: str | None = None

    @property
    def rank(self) -> tuple[int, bool, float]:
        return _BEST_FIRST.index(self.outcome), self.is_task, self.loss.high / LIMITS[self.loss.measure].kept


def judge(measurement: Measurement) -> Verdict:
    """Give the verdict of the worst output. Samples that the result has seen can show harm, and never its absence."""
    verdict = _judge(measurement)
    if verdict.outcome == UNDECIDED and measurement.flattering:
        harm = _judge(measurement.flattering)
        if harm.outcome in (DEGRADED, RUINED):
            return replace(harm, why_no_gate=verdict.why_no_gate, drop=verdict.drop)
    return verdict


def _judge(measurement: Measurement) -> Verdict:
    evidence = measurement.evidence
    for title, fault in measurement.faults.items():
        return Verdict(RUINED, f"{_named(title)} {fault}")
    findings = {
        finding: title for title, own in measurement.outputs.items() for finding in _findings(measurement, title, own)
    }
    if not findings:
        return Verdict(reason="none of its outputs could be compared")
    worst = max(findings, key=lambda finding: finding.rank)
    drop = max(
        (finding.loss for finding in findings if finding.is_task), key=lambda loss: loss.points, default=worst.loss
    )
    verdict = Verdict(
        worst.outcome, f"{worst.words} on {evidence.description}", worst.loss, drop, None, _why_no_gate(measurement)
    )
    if worst.loss.measure == losses.VARIATION:
        verdict = replace(verdict, output_in_db=findings[worst])
    if evidence.is_synthetic:
        return _on_synthetic(measurement, verdict)
    doubt = evidence.doubt or (worst.doubt if worst.outcome != RUINED else None)
    if doubt and (worst.outcome != RUINED or max(measurement.snr_db.values(), default=math.inf) > _NO_SIGNAL_DB):
        return replace(verdict, outcome=UNDECIDED, reason=f"{verdict.reason}, but {doubt}", why_no_gate=doubt)
    if worst.outcome in (DEGRADED, RUINED):
        return verdict
    if evidence.is_seen:
        return replace(verdict, outcome=UNDECIDED, reason=f"{verdict.reason}; `ai-quant compare` on others would tell")
    if worst.outcome == KEPT:
        return verdict
    needed = _samples_needed(worst.loss, evidence.given / evidence.count)
    return replace(verdict, reason=f"{verdict.reason}; about {needed:,} samples would tell", samples_needed=needed)


def _on_synthetic(measurement: Measurement, verdict: Verdict) -> Verdict:
    """Synthetic samples are unlike those that a task is made for, so they only show that nothing is left."""
    snrs = {
        title: snr
        for title, snr in measurement.snr_db.items()
        if title in measurement.outputs and measurement.outputs[title].variation
    }
    reason = verdict.reason
    if snrs:
        title = min(snrs, key=snrs.__getitem__)
        reason = f"{_named(title)} has {snrs[title]:.1f} dB on {measurement.evidence.description}"
    if verdict.outcome == RUINED and max(snrs.values(), default=math.inf) < _NO_SIGNAL_DB:
        return replace(verdict, reason=reason)
    return Verdict(UNDECIDED, f"{reason}; real ones would tell, so pass them with -d", why_no_gate=verdict.why_no_gate)


def _findings(measurement: Measurement, title: str, output: OutputFigures) -> Iterator[_Finding]:
    if not output.is_judged:
        return
    subject = f"{_named(title)} has " if len(measurement.outputs) > 1 else ""
    task_losses = output.task.losses if output.task else ()
    score = measurement.score
    is_labelled = score is not None and score.output == title and score.is_plausible
    if score and is_labelled:
        drop = paired_drop("drop in accuracy", score.lost, score.won, score.count)
        for changed in task_losses:  # accuracy falls by no more than the answers that change
            drop = drop.at_most(changed.high)
        words = f"{subject}accuracy {score.before:.1%} -> {score.after:.1%}, a drop of {drop.figure}"
        outcome = _outcome(drop)
        if (
            outcome == UNDECIDED
            and drop.points > LIMITS[drop.measure].degraded
            and DEGRADED in map(_outcome, task_losses)
        ):
            outcome = DEGRADED
        yield _Finding(outcome, drop, words)
    elif output.leads_task:
        for loss in task_losses:
            outcome = _outcome(loss)
            if outcome == RUINED and _are_near_ties(output):
                outcome = DEGRADED
            yield _Finding(outcome, loss, f"{subject}{loss.name} {loss.figure}")
    if output.variation is None:
        return
    subject = f"{_named(title)} has "
    if task_losses or is_labelled:
        pooled = output.variation.pooled
        if pooled.points > _NOISE_POINTS and pooled.samples >= FEWEST_SAMPLES:
            # Directions that no longer differ as they did are no embedding, however high their cosine.
            is_ruined = _outcome(pooled) == RUINED and any(loss.measure == losses.COSINE for loss in task_losses)
            yield _Finding(RUINED if is_ruined else DEGRADED, pooled, f"{subject}{pooled.figure} about its mean", False)
        return
    finds_nothing = output.task is not None and output.task.quality_db is None
    doubt = "the float model finds next to nothing in them" if finds_nothing else None
    whole = output.variation.whole
    values = [(subject, whole, True)]
    values += [(f"{piece.name} of {subject}", piece.loss, piece.is_joined) for piece in output.variation.slices]
    for words, loss, is_apart in values:
        outcome = _outcome(loss)
        if not is_apart:  # a quiet channel may well not matter
            outcome = DEGRADED if loss.low > _NOISE_POINTS else KEPT
        if finds_nothing and outcome == RUINED:
            outcome = DEGRADED
        if is_apart or outcome != KEPT:
            doubt_of_it = doubt if outcome != DEGRADED else None
            yield _Finding(
                outcome, loss, f"{words}{loss.figure} about its mean", loss is whole and not finds_nothing, doubt_of_it
            )


def _are_near_ties(output: OutputFigures) -> bool:
    """Tell whether so little noise changed the classes that the float model had hardly chosen any."""
    is_classes = output.task is not None and output.task.kind == CLASSES
    return is_classes and output.variation is not None and output.variation.whole.points < _TIE_POINTS


def _outcome(loss: Loss) -> str:
    limits = LIMITS[loss.measure]
    if loss.low > limits.ruined and loss.samples > 1:
        return RUINED
    is_kept = loss.high <= limits.kept and loss.points <= MOST_KEPT_POINTS and loss.samples >= FEWEST_SAMPLES
    # An answer may change and be no worse, so only on labels does a small loss that is sure count as one.
    if is_kept and not (loss.measure == losses.ACCURACY and loss.low > limits.degraded):
        return KEPT
    return DEGRADED if loss.low > limits.degraded else UNDECIDED


def _samples_needed(loss: Loss, given_per_counted: float) -> int:
    """Return about how many samples, in all, would bring one end of the interval past a limit."""
    limits = LIMITS[loss.measure]
    ratios = (
        [(loss.high - loss.points) / (limits.kept - loss.points)]
        if loss.points < min(limits.kept, MOST_KEPT_POINTS)
        else []
    )
    ratios += [(loss.points - loss.low) / (loss.points - limits.degraded)] if loss.points > limits.degraded else []
    factor = min(ratios) ** (2 if loss.points else 1)
    needed = max(loss.samples * max(factor, 1.25), 2 * FEWEST_SAMPLES) * given_per_counted
    unit = 10 ** max(int(math.log10(needed)) - 1, 1)
    return math.ceil(needed / unit) * unit


def _why_no_gate(measurement: Measurement) -> str | None:
    evidence = measurement.evidence
    score = (measurement.flattering or measurement).score
    if evidence.is_synthetic or not evidence.is_users:
        return "the samples are not yours"
    if evidence.is_seen:
        return "all samples helped to make the result"
    if score and score.output is not None and not score.is_plausible:
        return f"the float model is right on only {score.before:.1%} of the labels"
    return None


def _named(title: str) -> str:
    return f'the output "{text.shortened(title, 60)}"'
