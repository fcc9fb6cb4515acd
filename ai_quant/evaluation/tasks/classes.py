"""Outputs that decide something: scores over classes, scores against a threshold, and class numbers or ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ai_quant.evaluation.logits import LOGITS, PROBABILITIES, PROBABILITY_FLOOR, Divergence, kind_of_scores
from ai_quant.evaluation.tasks.loss import AGREEMENT, share_lost
from ai_quant.evaluation.tasks.margins import expected_changes, narrowed
from ai_quant.evaluation.tasks.task import TaskFigures, WrongShape, column, quality_of
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.ops import output_kinds as kinds

AMPLE_POINTS = 2.0  # of changed answers
_TOP = 5
_INT8_STEP = 1 / 256  # of a softmax's or a sigmoid's result
_KEPT_ROWS = 64  # of one sample, whose margins are kept
_FEWEST_POSITIVES = 10  # with fewer in all, the samples tell nothing of what passes a threshold


class Decisions(NamedTuple):
    """One sample's decisions. A shift is NaN where the outputs are too coarse to show it."""

    changed: int
    total: int
    margins: np.ndarray
    shifts: np.ndarray
    change: str = ""
    in_top: int = 0
    nats: float = 0.0


@dataclass(frozen=True)
class Classes:
    """Each row along the last axis picks its highest score. A single score picks one of two classes."""

    outputs: tuple[str, ...]
    is_probability: bool = False  # of a single score

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> Decisions:
        wanted, got = (self._rows(side[self.outputs[0]]) for side in (expected, actual))
        kind = kind_of_scores(wanted) or LOGITS
        divergence = Divergence(kind)
        divergence.add(wanted, got, {})
        answers, others = wanted.argmax(1), got.argmax(1)
        is_changed = answers != others
        # A tie counts against the model, or one that gives every class one score would always agree.
        ranks = (got >= got[np.arange(len(got)), answers, None]).sum(1)
        step = -(-len(wanted) // _KEPT_ROWS)
        margins, shifts = _margins(wanted[::step], got[::step], kind == PROBABILITIES)
        change = f"{is_changed.sum()} of {len(answers)} rows" if len(answers) > 1 else f"{answers[0]} to {others[0]}"
        in_top = int(((ranks <= _TOP) | ~is_changed).sum()) if wanted.shape[1] > _TOP else -1
        return Decisions(int(is_changed.sum()), len(answers), margins, shifts, change, in_top, divergence.nats)

    def figures(self, counted: Mapping[int, Decisions], everything: Sequence[Decisions]) -> TaskFigures:
        total = column(counted, "total").sum()
        figures = {"top1_agreement": 1 - column(counted, "changed").sum() / total}
        if column(counted, "in_top").min() >= 0:
            figures["top5_agreement"] = column(counted, "in_top").sum() / total
        figures["kl_divergence"] = max(column(counted, "nats").sum(), 0) / total
        return decided(kinds.CLASSES, "top-1 agreement", figures, counted, everything)

    def _rows(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind != "f":
            raise WrongShape("need scores, and not whole numbers")
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1).astype(np.float32)
        if rows.shape[1] > 1:
            return rows
        return np.hstack([1 - rows if self.is_probability else 0 * rows, rows])


def decided(
    kind: str,
    name: str,
    figures: Mapping[str, float],
    counted: Mapping[int, Decisions],
    everything: Sequence[Decisions],
) -> TaskFigures:
    """Return the figures of a task whose loss is the share of its decisions that change."""
    margins = np.concatenate([own.margins for own in everything])
    expected = expected_changes(margins, np.concatenate([own.shifts for own in counted.values()]), len(counted))
    counts = share_lost(AGREEMENT, name, column(counted, "changed"), column(counted, "total"))
    quality = quality_of(max(expected.points, counts.low), AMPLE_POINTS) if expected else None
    changes = {number: own.change for number, own in counted.items() if own.changed}
    return TaskFigures(kind, figures, (narrowed(counts, expected),), quality, changes)


def _margins(wanted: np.ndarray, got: np.ndarray, are_probabilities: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return by how much each row's answer leads in the float model, and how much of that lead is lost."""
    rows, answers = np.arange(len(wanted)), wanted.argmax(1)
    is_answer = np.arange(wanted.shape[1]) == answers[:, None]
    sides = [(side[rows, answers], np.where(is_answer, -np.inf, side).max(1)) for side in (wanted, got)]
    if not are_probabilities:
        before, after = (answer - rival for answer, rival in sides)
        return before, before - after
    is_coarse = not np.any(got / _INT8_STEP % 1)
    floor = _INT8_STEP if is_coarse else PROBABILITY_FLOOR
    before, after = (np.log(np.maximum(answer, floor) / np.maximum(rival, floor)) for answer, rival in sides)
    is_visible = np.maximum(sides[0][1], sides[1][1]) > 2 * floor
    margins = np.log(np.maximum(sides[0][0], PROBABILITY_FLOOR) / np.maximum(sides[0][1], PROBABILITY_FLOOR))
    return margins, np.where(is_visible, before - after, np.nan)


class _Positives(NamedTuple):
    wanted: int
    got: int
    both: int


@dataclass(frozen=True)
class Scores:
    """Many scores, of which those over a threshold count: tags, notes, or the anchors of a detector."""

    outputs: tuple[str, ...]
    threshold: float
    has_background: bool = False  # in the first column

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> _Positives:
        wanted, got = self.passing(expected), self.passing(actual)
        return _Positives(int(wanted.sum()), int(got.sum()), int((wanted & got).sum()))

    def passing(self, outputs: Feed) -> np.ndarray:
        return np.atleast_1d(outputs[self.outputs[0]])[..., int(self.has_background) :] > self.threshold

    def figures(self, counted: Mapping[int, _Positives], everything: Sequence[_Positives]) -> TaskFigures:
        wanted, got, both = (column(counted, name) for name in _Positives._fields)
        if max(wanted.sum(), got.sum()) < _FEWEST_POSITIVES:
            return TaskFigures(kinds.SCORES, {})
        figures = {"recall": both.sum() / max(wanted.sum(), 1), "precision": both.sum() / max(got.sum(), 1)}
        loss = share_lost(
            AGREEMENT, "agreement on the scores that pass", np.maximum(wanted, got) - both, np.maximum(wanted, got)
        )
        changes = {
            n: f"{own.wanted} to {own.got} over the threshold" for n, own in counted.items() if own.wanted != own.got
        }
        smooth = 100 * (np.maximum(wanted, got).sum() - both.sum() + 0.5) / np.maximum(wanted, got).sum()
        return TaskFigures(kinds.SCORES, figures, (loss,), quality_of(smooth, 2 * AMPLE_POINTS), changes)


@dataclass(frozen=True)
class Ids:
    """Whole numbers that name something. Where each row is a set, such as the best few, its order does not count."""

    outputs: tuple[str, ...]
    is_set: bool = False

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> Decisions:
        wanted, got = (np.atleast_1d(side[self.outputs[0]]) for side in (expected, actual))
        if wanted.dtype.kind == "f":
            wanted, got = np.rint(wanted), np.rint(got)
        is_same = (wanted[..., None] == got[..., None, :]).any(-1) if self.is_set else wanted == got
        changed = int((~is_same).sum())
        change = f"{changed} of {wanted.size}" if wanted.size > 1 else f"{wanted.item():g} to {got.item():g}"
        return Decisions(changed, wanted.size, np.zeros(0), np.zeros(0), change)

    def figures(self, counted: Mapping[int, Decisions], everything: Sequence[Decisions]) -> TaskFigures:
        changed, total = column(counted, "changed").sum(), column(counted, "total").sum()
        found = decided(kinds.IDS, "agreement", {"agreement": 1 - changed / total}, counted, everything)
        # With no change there is no telling how near one was, so few samples show no more than ample quality.
        smooth = 100 * changed / total if changed else min(50 / total, AMPLE_POINTS)
        return replace(found, quality_db=quality_of(smooth, AMPLE_POINTS), is_unordered=True)
