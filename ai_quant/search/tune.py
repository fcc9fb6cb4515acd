"""Walk along the frontier of size and quality: estimate a candidate, build it, measure it, and correct the estimate."""

from dataclasses import dataclass

import numpy as np

from ai_quant.base.progress import track
from ai_quant.evaluation.budget import Budget
from ai_quant.evaluation.grade import Grade
from ai_quant.job import Job
from ai_quant.pipeline import Build
from ai_quant.recipes import precisions as menu
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.effort import effort_of, steps_of
from ai_quant.search.grading import Grader
from ai_quant.search.noise import with_noise
from ai_quant.search.problem import BYTES, NOISE, Assignment, Problem
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.space import Space, without_reconstruction
from ai_quant.search.threshold import NEAR_DB, Threshold
from ai_quant.targets import latency

TITLE = "tune"
_LEAST_PROBING_SECONDS = 0.5  # in the cost model; less would save a tiny model no time that a user notices
_SIZE_CORRECTIONS = 4  # builds that may be too large before an assignment within the limit is given up
_CHECKS = 4  # each look at the held-out samples makes them less of an independent check
_RECONSTRUCTION_DB = 4.0  # what reconstructing the layers is hoped to gain on other samples
_QUIET = 1e-7  # noise below which an output has nothing left to gain
# Speed breaks ties: the float model's time is worth 0.4 dB under a size limit, and otherwise 3% of the int8 size.
_TIME_FOR_NOISE = 0.1
_TIME_FOR_SIZE = 0.03


@dataclass(frozen=True)
class Trial:
    """A candidate, with the assignment and the recovery steps that it was written from."""

    assignment: Assignment
    steps: tuple[str, ...]
    candidate: Candidate

    @property
    def built(self) -> Build:
        return self.candidate.built

    @property
    def bytes(self) -> int:
        return self.candidate.bytes

    @property
    def grade(self) -> Grade:
        return self.candidate.grade

    @property
    def is_reconstructed(self) -> bool:
        return self.steps != without_reconstruction(self.steps)

    def surplus(self, threshold: Threshold) -> float:
        return threshold.surplus(self.grade, self.is_reconstructed)


@dataclass(frozen=True)
class Outcome:
    """Where a search ended."""

    trial: Trial  # the chosen one, or else the nearest
    held_out: Grade
    is_met: bool
    checks: int = 1  # how many candidates the held-out samples saw


class Search:
    """The search of `tune`. `grader` has the samples of the search, and `checker` those that are held out."""

    def __init__(self, job: Job, recipe: Recipe, grader: Grader, checker: Grader) -> None:
        self._candidates = Candidates(job, grader)
        self._checker = checker
        self._deadline = job.deadline
        writer = RecipeWriter(job, recipe, TITLE)
        settings = writer.settings
        effort = effort_of(settings)
        self._steps = steps_of(settings)
        self._quick_steps = without_reconstruction(self._steps)
        self._tries = effort.tune_attempts
        self._reconstructed_tries = effort.tune_reconstructions if settings.recovery is None else self._tries
        self.space = space = Space(job, writer, _precisions(settings), self._quick_steps)
        sample_count = grader.expected.sample_count + checker.expected.sample_count
        one_pass = sample_count * latency.model_seconds(job.original)
        seconds = max(effort.tune_probing * one_pass, _LEAST_PROBING_SECONDS)
        self.problem = with_noise(space, space.problem, grader.outputs, job.require_samples(recipe).fit_subset, seconds)
        self._size_price = 1 / max(self.problem.cost(self.problem.uniform(0))[BYTES], 1)
        self._time_price = 1 / (space.float_seconds or 1)
        self.trials: list[Trial] = []  # those that were measured, from small to large

    def run(self, budget: Budget) -> Outcome:
        """Return the best trial within the budget, or else the nearest to it."""
        # The ends of the frontier tell what is in reach.
        smallest = self._try(self.problem.cheapest(self.problem.prices(size=1, noise=1e-3)), self._quick_steps)
        self._try(self.problem.cheapest(self.problem.prices(size=1e-12, noise=1e3)), self._quick_steps)
        if budget.max_bytes is None:
            return self._meet_quality(Threshold(budget))
        return self._meet_size(budget.max_bytes, smallest)

    def _meet_size(self, limit: int, smallest: Trial) -> Outcome:
        if smallest.bytes > limit:  # recovery adds a few bytes
            self._try(smallest.assignment, ())
        latest = self.trials[0]
        if latest.bytes > limit:
            return Outcome(latest, self._check(latest), is_met=False)
        problem = self.problem
        for _ in track(range(self._tries // 2), "tuning", "round"):
            if self._deadline.has_passed:
                break
            assignment = self._finest_that_fits(limit, problem, latest)
            if assignment:
                latest = self._try(assignment, latest.steps)
                problem = self._as_measured(latest)
        best = max((trial for trial in self.trials if trial.bytes <= limit), key=_mean_quality)
        if self._build(best.assignment, self._steps).bytes <= limit:
            best = max(best, self._try(best.assignment, self._steps), key=_mean_quality)
        return Outcome(best, self._check(best), is_met=True)

    def _finest_that_fits(self, limit: int, problem: Problem, like: Trial) -> Assignment | None:
        """Return an assignment whose file is within the limit. Each build corrects the estimate of the size."""
        for attempt in range(_SIZE_CORRECTIONS):
            unestimated = like.bytes - problem.cost(like.assignment)[BYTES]
            slack = 32 * (4**attempt - 1)  # grows, so that the attempts cannot stay just over the limit
            assignment = self._finest_within(limit - unestimated - slack, problem, like.assignment)
            like = self._build(assignment, like.steps)
            if like.bytes <= limit:
                return assignment
        return None

    def _meet_quality(self, threshold: Threshold) -> Outcome:
        """Find the smallest trial that passes. One that fails on the held-out samples raises the threshold."""
        self._approach(threshold, self._quick_steps, self._tries)
        if self._steps != self._quick_steps:
            self._approach(threshold, self._steps, self._reconstructed_tries)
        outcome = None
        for checks in range(1, _CHECKS + 1):
            trial = _smallest_passing(threshold, self.trials)
            if trial is None or checks == _CHECKS:
                trial = max(self.trials, key=lambda trial: trial.grade.worst_snr_db)
            if outcome and outcome.trial is trial:
                break
            held_out = self._check(trial)
            outcome = Outcome(trial, held_out, threshold.is_met(trial.grade) and threshold.is_met(held_out), checks)
            if outcome.is_met:
                break
            threshold = threshold.raised(trial.grade, held_out, trial.is_reconstructed)
            if not trial.is_reconstructed:
                self._approach(threshold, self._quick_steps, self._tries // 2)
        assert outcome
        return outcome

    def _approach(self, threshold: Threshold, steps: tuple[str, ...], tries: int) -> None:
        """Try candidates with these recovery steps, ever nearer to the smallest that passes."""
        for _ in track(range(tries), "tuning", "model"):
            if self._deadline.has_passed:
                return
            own = [trial for trial in self.trials if trial.steps == steps]
            passing = _smallest_passing(threshold, own)
            if self.trials[0].surplus(threshold) >= 0 or (passing and passing.surplus(threshold) < NEAR_DB):
                return
            bracket = self._bracket(threshold, own, passing)
            nearest, level = self._next_level(threshold, bracket)
            problem = self._as_measured(nearest)
            assignment = self._smallest_within(10 ** (-level / 10), problem)
            tried = {trial.assignment for trial in own}
            if assignment in tried and len(bracket) > 1:
                halfway = np.mean([problem.cost(trial.assignment)[BYTES] for trial in bracket])
                assignment = self._finest_within(float(halfway), problem, nearest.assignment)
            if assignment in tried:
                return
            self._try(assignment, steps)

    def _bracket(self, threshold: Threshold, trials: list[Trial], passing: Trial | None) -> list[Trial]:
        """Return up to two trials on either side of the threshold, with the more telling one first."""
        if passing is None:
            return trials[-1:]
        smaller = [trial for trial in trials if trial.bytes < passing.bytes]
        finest = self.trials[-1]  # it says little of those that are noisier
        return sorted([*smaller[-1:], passing], key=lambda trial: (trial is finest, abs(trial.surplus(threshold))))

    def _next_level(self, threshold: Threshold, bracket: list[Trial]) -> tuple[Trial, float]:
        """Return the trial by which to correct the estimates, and the SNR of the worst output to aim at."""
        if bracket:
            nearest = bracket[0]
            other = bracket[1].grade if len(bracket) > 1 else None
            return nearest, threshold.aim(nearest.grade, other, nearest.is_reconstructed)
        # Nothing has been reconstructed yet, so go by a quick trial and the gain that is hoped for.
        nearest = _smallest_passing(threshold, self.trials) or self.trials[-1]
        level = min(threshold.aim(nearest.grade, None, nearest.is_reconstructed), nearest.grade.worst_snr_db)
        if nearest.surplus(threshold) >= 0:
            level -= _RECONSTRUCTION_DB
        return nearest, level

    def _build(self, assignment: Assignment, steps: tuple[str, ...]) -> Trial:
        reasons = {
            group: "tune chose float activations"
            for group, chosen in enumerate(assignment)
            if not self.space.precisions[chosen].is_static
        }
        return Trial(assignment, steps, self._candidates.get(self.space.recipe(assignment, steps, reasons)))

    def _try(self, assignment: Assignment, steps: tuple[str, ...]) -> Trial:
        """Return the trial from `trials`, after building and measuring it if it is new."""
        for trial in self.trials:
            if (trial.assignment, trial.steps) == (assignment, steps):
                return trial
        trial = self._build(assignment, steps)
        self.trials = sorted([*self.trials, trial], key=lambda known: (known.bytes, -known.grade.snr_db))
        return trial

    def _check(self, trial: Trial) -> Grade:
        return self._checker.grade(trial.built.graph)

    def _as_measured(self, trial: Trial) -> Problem:
        """Return the problem with its noise scaled to what was measured of this trial."""
        return self.problem.corrected(trial.assignment, 10 ** (-trial.grade.qualities / 10))

    def _finest_within(self, room: float, problem: Problem, assignment: Assignment) -> Assignment:
        """Return the assignment with the highest mean SNR within `room` bytes, starting from a similar one."""
        # A decibel is a share of an output's noise, so that noise sets its price.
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


def _mean_quality(trial: Trial) -> float:
    return float(trial.grade.qualities.mean())


def _smallest_passing(threshold: Threshold, trials: list[Trial]) -> Trial | None:
    return next((trial for trial in trials if trial.surplus(threshold) >= 0), None)


def _precisions(settings: Settings) -> list[menu.Precision]:
    """Return the precisions that suit the kind of runtime. The target rules out more, op by op."""
    found = [menu.STATIC_8, menu.STATIC_4]
    if not settings.target.integer_only:
        found += [menu.WEIGHTS_8, menu.DYNAMIC_8, menu.FLOAT16, menu.WEIGHTS_4]
    if settings.cost is not None:
        return [*found, menu.DYNAMIC_4, menu.BLOCKS_4]
    return [*found, menu.STATIC_16]
