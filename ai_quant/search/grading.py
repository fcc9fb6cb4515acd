"""How good a candidate is, on the samples of the search or on those held out from it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ai_quant.base import text
from ai_quant.data.held_out import ONE_IN, SamplesWithHeldOut
from ai_quant.errors import DataError
from ai_quant.evaluation.accuracy import Guesses, KeptOutputs, Metric, Score, read_labels
from ai_quant.evaluation.evaluator import Evaluator
from ai_quant.job import Job
from ai_quant.model.calls import Sample
from ai_quant.model.graph import Graph


@dataclass(frozen=True)
class Grade:
    samples: int
    output_snr_db: dict[str, float]
    cautious_snr_db: float  # the lowest that an output is likely to have on other samples
    score: Score | None  # only with labels or a metric

    @property
    def snr_db(self) -> float:
        """The mean over the outputs."""
        return round(float(np.mean(list(self.output_snr_db.values()))), 2)

    @property
    def worst_snr_db(self) -> float:
        return min(self.output_snr_db.values())

    @property
    def drop(self) -> float | None:
        """Accuracy counts in percentage points."""
        score = self.score
        return round((score.before - score.after) * (1 if score.output is None else 100), 4) if score else None

    def __str__(self) -> str:
        score, is_lone = self.score, len(self.output_snr_db) == 1
        parts = [f"SNR {self.snr_db:.1f} dB" + f" (worst output {self.worst_snr_db:.1f} dB)" * (not is_lone)]
        if score:
            parts.append(f"{score.name} {score.shown(score.before)} -> {score.shown(score.after)}")
        return ", ".join(parts)

    def to_json(self) -> dict[str, Any]:
        score = self.score and {"name": self.score.name, "before": self.score.before, "after": self.score.after}
        figures = {key: getattr(self, key) for key in ("samples", "snr_db", "worst_snr_db", "output_snr_db", "drop")}
        return {**figures, "score": score}


class Grader:
    def __init__(self, bench: Evaluator, labels: Any, metric: Metric | None, is_score_needed: bool) -> None:
        self.bench, self._labels, self._metric, self._is_score_needed = bench, labels, metric, is_score_needed
        self.warnings: list[str] = []

    def grade(self, quantized: Graph) -> Grade:
        actual = self.bench.run(quantized)
        snrs, doubts = self.bench.snrs(actual)
        names = [self._title(*output) for output in self.bench.outputs]
        by_name = dict(zip(names, snrs.tolist(), strict=True))
        return Grade(len(actual), by_name, float((snrs - doubts).min()), self.score(actual))

    def score(self, actual: Sequence[Sample]) -> Score | None:
        labels = self._labels
        if labels is None and self._metric is None:
            return None
        # Labels that came with the data unasked may well not fit the model, which is then no error.
        given = labels if self._is_score_needed else None
        judge = Guesses(given) if self._metric is None else KeptOutputs(labels, self._metric)
        for (key, expected), (_, got) in zip(self.bench.expected, actual, strict=False):
            judge.add(*({self._title(key, name): value for name, value in side.items()} for side in (expected, got)))
        score, self.warnings = judge.score(labels)
        return score

    def _title(self, key: str, name: str) -> str:
        return f"{key}/{name}" if len(self.bench.job.original.entries) > 1 else name


def graders(job: Job, labels: Any, metric: Metric | None, is_score_needed: bool) -> tuple[Grader, Grader]:
    """For the search, and for the check. The job holds samples out."""
    samples = job.samples
    assert isinstance(samples, SamplesWithHeldOut)
    marks = np.array([is_held_out for _, is_held_out in samples.marked()])
    if not marks.any():
        raise DataError(
            f"{samples.name}: it has {text.counted(len(marks), 'sample')}, and tune holds one in {ONE_IN} out "
            f"to check its result; give at least {ONE_IN}, and better some dozens"
        )
    is_asked = is_score_needed or labels is not None
    if labels is None:
        labels = samples.labels
    elif metric is None or isinstance(labels, str | os.PathLike):
        labels = read_labels(labels)
    if is_score_needed and labels is None and metric is None:
        fix = 'pass --labels, or data with an array "labels", or use --min-snr'
        raise DataError(f"{samples.name}: a drop in accuracy needs labels; {fix}")

    def grader(side: bool) -> Grader:
        def stream() -> Iterator[Sample]:
            return (sample for sample, is_held_out in samples.marked() if is_held_out == side)

        bench = Evaluator(job, stream)
        if not bench.outputs:
            raise DataError(f"{job.source.name}: it has no output of numbers to measure; use `ai-quant quantize`")
        places = np.flatnonzero(marks == side)[: len(bench.expected)]
        found = Grader(bench, _labels_at(labels, places, len(marks), is_asked), metric, is_asked)
        found.score(bench.expected)  # refuses labels that do not fit, before the search
        return found

    return grader(False), grader(True)


def _labels_at(labels: Any, places: np.ndarray, count: int, is_asked: bool) -> Any:
    """Where a sample is a batch, it has a label for each row, and the last may have fewer."""
    if labels is None:
        return None
    labels = labels if isinstance(labels, np.ndarray) else list(labels)
    rows = -(-len(labels) // count)
    if len(labels) <= rows * (count - 1):
        if not is_asked:
            return None
        raise DataError(f"the labels: {len(labels):,} for {text.counted(count, 'sample')}; give one for each sample")
    own = [i for place in places.tolist() for i in range(place * rows, min((place + 1) * rows, len(labels)))]
    return labels[own] if isinstance(labels, np.ndarray) else [labels[i] for i in own]
