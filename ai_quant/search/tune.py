"""Walk along the frontier of size and quality: estimate a candidate, build it, measure it, and correct the estimate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from absl import logging

from ai_quant.base.progress import track
from ai_quant.job import Job
from ai_quant.model.graph import Graph
from ai_quant.model.writer import model_bytes
from ai_quant.pipeline import Build, build
from ai_quant.recipes import precisions as menu
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings
from ai_quant.search.budget import Budget
from ai_quant.search.grading import Grade, Grader
from ai_quant.search.noise import with_noise
from ai_quant.search.problem import BYTES, NOISE, Assignment, Problem
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.space import Space, steps_of, without_fitting
from ai_quant.search.threshold import NEAR_DB, Threshold
from ai_quant.targets import latency

TITLE = "tune"
_PROBING_PASSES, _THRIFTY_PROBING_PASSES, _LEAST_PROBING_SECONDS = 15, 10, 0.5
# A whole call may take this many float passes for every 60 ops, or else a few seconds.
_ALLOWED_PASSES, _ALLOWED_SECONDS = 100, 4.0
_NEEDED_PASSES, _SECONDS_PER_OP, _SECONDS_PER_OP_AND_SAMPLE = 55, 0.05, 0.0007  # with all steps of recovery
_TRIES, _CHECKS = 4, 4
_FITTING_DB = 4.0  # what fitting the layers is hoped to gain on other samples
_QUIET = 1e-7  # noise below which an output has nothing left to gain
# Speed breaks ties: the float model's time is worth 0.4 dB under a size limit, and otherwise 3% of the int8 size.
_TIME_FOR_NOISE, _TIME_FOR_SIZE = 0.1, 0.03


@dataclass(frozen=True, eq=False)
class Trial:
    assignment: Assignment
    steps: tuple[str, ...]  # of recovery
    built: Build
    graph: Graph
    bytes: int
    grader: Grader

    @cached_property
    def grade(self) -> Grade:
        """On the samples of the search."""
        grade = self.grader.grade(self.graph)
        logging.debug("%d bytes after %s: %s", self.bytes, self.steps, grade)
        return grade

    @property
    def is_fitted(self) -> bool:
        return self.steps != without_fitting(self.steps)

    def surplus(self, bar: Threshold) -> float:
        return bar.surplus(self.grade, self.is_fitted)


@dataclass(frozen=True)
class Outcome:
    trial: Trial  # the chosen one, or else the nearest
    held_out: Grade
    is_met: bool
    checks: int = 1  # how many candidates the held-out samples saw


class Search:
    def __init__(self, job: Job, recipe: Recipe, grader: Grader, checker: Grader) -> None:
        self._job, self._grader, self._checker = job, grader, checker
        writer = RecipeWriter(job, recipe, TITLE)
        assert job.samples
        count = len(grader.bench.expected) + len(checker.bench.expected)
        one_pass = count * latency.model_seconds(job.original)
        self._steps = steps_of(writer.settings)
        if is_thrifty := writer.settings.recovery is None and not _affords_all_recovery(job, one_pass):
            self._steps = tuple(step for step in self._steps if step not in without_fitting(self._steps))
        self._quick_steps = without_fitting(self._steps)
        self._fitted_tries = 1 if writer.settings.recovery is None else _TRIES
        self.space = space = Space(job, writer, _precisions(writer.settings), self._quick_steps)
        seconds = max((_THRIFTY_PROBING_PASSES if is_thrifty else _PROBING_PASSES) * one_pass, _LEAST_PROBING_SECONDS)
        self.problem = with_noise(space, space.problem, grader.bench.outputs, job.samples.subset, seconds)
        self._size_price = 1 / max(self.problem.cost(self.problem.uniform(0))[BYTES], 1)
        self._time_price = 1 / (space.float_seconds or 1)
        self._built: dict[tuple[Assignment, tuple[str, ...]], Trial] = {}
        self.trials: list[Trial] = []  # those that were measured, from small to large

    def run(self, budget: Budget) -> Outcome:
        # The ends of the frontier tell what is in reach.
        ends = self.problem.prices(size=1, noise=1e-3), self.problem.prices(size=1e-12, noise=1e3)
        smallest, _ = [self._try(self.problem.cheapest(prices), self._quick_steps) for prices in ends]
        return (
            self._meet_quality(Threshold(budget))
            if budget.max_bytes is None
            else self._meet_size(budget.max_bytes, smallest)
        )

    def _meet_size(self, limit: int, smallest: Trial) -> Outcome:
        if smallest.bytes > limit:  # recovery adds a few bytes
            self._try(smallest.assignment, ())
        if (best := self.trials[0]).bytes > limit:
            return Outcome(best, self._checker.grade(best.graph), False)
        problem, steps = self.problem, best.steps
        for _ in track(range(2), "tuning", "round"):
            if found := self._fitting_into(limit, problem, best):
                problem = self._as_measured(best := self._try(found, steps))
        best = max((trial for trial in self.trials if trial.bytes <= limit), key=lambda trial: trial.grade.snr_db)
        if self._build(best.assignment, self._steps).bytes <= limit:
            best = max(best, self._try(best.assignment, self._steps), key=lambda trial: trial.grade.snr_db)
        return Outcome(best, self._checker.grade(best.graph), True)

    def _fitting_into(self, limit: int, problem: Problem, like: Trial) -> Assignment | None:
        """Sizes are estimates, so each build tells the next by how much they are off."""
        for attempt in range(_TRIES):
            room = limit - (like.bytes - problem.cost(like.assignment)[BYTES]) - 32 * (4**attempt - 1)
            like = self._build(self._finest_within(room, problem, like.assignment), like.steps)
            if like.bytes <= limit:
                return like.assignment
        return None

    def _meet_quality(self, bar: Threshold) -> Outcome:
        """A candidate that fails on the held-out samples raises the bar for the next."""
        self._approach(bar, self._quick_steps, _TRIES)
        if self._steps != self._quick_steps:
            self._approach(bar, self._steps, self._fitted_tries)
        outcome = None
        for checks in range(1, _CHECKS + 1):
            finest = max(self.trials, key=lambda trial: trial.grade.worst_snr_db)
            trial = (checks < _CHECKS and self._smallest_passing(bar, self.trials)) or finest
            if outcome and outcome.trial is trial:
                break
            held_out = self._checker.grade(trial.graph)
            outcome = Outcome(trial, held_out, bar.is_met(trial.grade) and bar.is_met(held_out), checks)
            if outcome.is_met:
                break
            bar = bar.raised(trial.grade, held_out, trial.is_fitted)
            self._approach(bar, self._quick_steps, 0 if trial.is_fitted else 2)
        assert outcome
        return outcome

    def _approach(self, bar: Threshold, steps: tuple[str, ...], tries: int) -> None:
        """Try candidates ever nearer to the smallest that passes."""
        for _ in track(range(tries), "tuning", "model"):
            own = [trial for trial in self.trials if trial.steps == steps]
            passing = self._smallest_passing(bar, own)
            if self.trials[0].surplus(bar) >= 0 or (passing and passing.surplus(bar) < NEAR_DB):
                return
            failing = [trial for trial in own if not passing or trial.bytes < passing.bytes][-1:]
            # The finest model says little of those that are noisier.
            sides = sorted(
                [*failing, *filter(None, [passing])], key=lambda t: (t is self.trials[-1], abs(t.surplus(bar)))
            )
            nearest = sides[0] if sides else self._smallest_passing(bar, self.trials) or self.trials[-1]
            level = bar.aim(nearest.grade, sides[1].grade if sides[1:] else None, nearest.is_fitted)
            if not sides:
                level = min(level, nearest.grade.worst_snr_db) - _FITTING_DB * (nearest.surplus(bar) >= 0)
            problem = self._as_measured(nearest)
            assignment = self._smallest_within(10 ** (-level / 10), problem)
            if len(sides) > 1 and assignment in (trial.assignment for trial in own):
                halfway = np.mean([problem.cost(trial.assignment)[BYTES] for trial in sides])
                assignment = self._finest_within(float(halfway), problem, nearest.assignment)
            if assignment in (trial.assignment for trial in own):
                return
            self._try(assignment, steps)

    @staticmethod
    def _smallest_passing(bar: Threshold, trials: list[Trial]) -> Trial | None:
        return next((trial for trial in trials if trial.surplus(bar) >= 0), None)

    def _build(self, assignment: Assignment, steps: tuple[str, ...]) -> Trial:
        if (assignment, steps) not in self._built:
            precisions = self.space.precisions
            reasons = {
                i: "tune chose float activations" for i, own in enumerate(assignment) if not precisions[own].is_static
            }
            built = build(self._job, self.space.recipe(assignment, steps, reasons))
            graph = built.graph
            self._built[assignment, steps] = Trial(
                assignment, steps, built, graph, len(model_bytes(graph)), self._grader
            )
        return self._built[assignment, steps]

    def _try(self, assignment: Assignment, steps: tuple[str, ...]) -> Trial:
        if (trial := self._build(assignment, steps)) not in self.trials:
            self.trials = sorted([*self.trials, trial], key=lambda known: (known.bytes, -known.grade.snr_db))
        return trial

    def _as_measured(self, trial: Trial) -> Problem:
        snrs = np.array(list(trial.grade.output_snr_db.values()))
        return self.problem.corrected(trial.assignment, 10 ** (-snrs / 10))

    def _finest_within(self, room: float, problem: Problem, assignment: Assignment) -> Assignment:
        """The highest mean SNR. A decibel is a share of an output's noise, so that noise sets its price."""
        for _ in range(2):
            noises = np.maximum(problem.cost(assignment)[NOISE], _QUIET)
            aim = problem.prices(0, _TIME_FOR_NOISE * self._time_price, 1 / (noises * len(noises)))
            assignment = problem.best_within(aim, problem.prices(self._size_price), lambda cost: cost[BYTES] <= room)
        return assignment

    def _smallest_within(self, noise: float, problem: Problem) -> Assignment:
        aim = problem.prices(self._size_price, _TIME_FOR_SIZE * self._time_price)
        return problem.best_within(
            aim, problem.prices(noise=1 / noise), lambda cost: bool((cost[NOISE] <= noise).all())
        )


def _affords_all_recovery(job: Job, one_pass: float) -> bool:
    """Equalizing and choosing ranges cost as much for a light op as for a heavy one, and fitting gains more."""
    assert job.samples
    ops = sum(1 for _ in job.expanded.ops())
    needed = _NEEDED_PASSES * one_pass + ops * (_SECONDS_PER_OP + _SECONDS_PER_OP_AND_SAMPLE * len(job.samples.subset))
    return needed <= max(_ALLOWED_PASSES * one_pass * max(ops / 60, 1), _ALLOWED_SECONDS)


def _precisions(settings: Settings) -> list[menu.Precision]:
    """Those that suit the kind of runtime. The target rules out more, op by op."""
    found = [menu.STATIC_8, menu.STATIC_4]
    if not settings.target.integer_only:
        found += [menu.WEIGHTS_8, menu.DYNAMIC_8, menu.FLOAT16, menu.WEIGHTS_4]
    if latency.runs_on_xnnpack(settings):
        return [*found, menu.DYNAMIC_4, menu.BLOCKS_4]
    return [*found, menu.STATIC_16]
