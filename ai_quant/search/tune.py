"""The search of `tune`: the best model within the user's budget, confirmed on held-out samples."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ai_quant.evaluation.budget import Budget
from ai_quant.evaluation.footprint import Footprint
from ai_quant.evaluation.quality import Quality
from ai_quant.litert.targets import latency
from ai_quant.pipeline.job import Job
from ai_quant.recipes import precisions as menu
from ai_quant.recipes.repeats import Repeats
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.constraint import Constraint
from ai_quant.search.effort import steps_of, without_reconstruction
from ai_quant.search.estimators import with_noise
from ai_quant.search.goals import Leanest, LeastCost, LeastNoise, is_within
from ai_quant.search.loop import Trial, search
from ai_quant.search.measuring import CandidateEvaluator
from ai_quant.search.problem import BYTES, NOISE, RAM, SECONDS, Assignment, Costs, Problem
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.repeats import can_repeat, try_repeats, with_repeats
from ai_quant.search.space import SearchSpace

TITLE = "tune"
_LEAST_PROBING_SECONDS = 0.5  # in the cost model; less would save a tiny model no time that a user notices
_CORRECTIONS = 4  # builds that may pass a limit
_CHECKS = 4  # each look at the held-out samples makes them less of an independent check
_WINDOW_DB = (0.0, 0.7)  # a candidate this little over the floor ends the search
_OVERFIT_DB = 3.0  # about what reconstructed layers do better on the samples that they were fitted to
_RECONSTRUCTION_DB = 4.0  # what reconstructing the layers is hoped to gain on other samples
# Speed breaks ties: the float model's time is worth 0.4 dB under a size limit, and otherwise 3% of the int8 size.
_TIME_FOR_NOISE = 0.1
_TIME_FOR_SIZE = 0.03


@dataclass(frozen=True)
class Outcome:
    """Where a search ended."""

    trial: Trial[Candidate]  # the chosen one, or else the nearest
    held_out: Quality
    is_met: bool
    checks: int = 1  # how many candidates the held-out samples saw


class TuneSearch:
    """`evaluator` has the samples of the search, and `checker` those that are held out."""

    def __init__(
        self, job: Job, recipe: Recipe, budget: Budget, evaluator: CandidateEvaluator, checker: CandidateEvaluator
    ) -> None:
        self._candidates = Candidates(job, evaluator)
        self._checker = checker
        self._deadline = job.deadline
        self._budget = budget
        self._has_floor = budget.min_snr_db is not None or budget.max_drop is not None
        writer = RecipeWriter(job, recipe, TITLE)
        settings = writer.settings
        self._steps = steps_of(settings)
        self._quick_steps = without_reconstruction(self._steps)
        self.space = space = SearchSpace(job, writer, _precisions(settings), self._quick_steps)
        self._attempts = space.effort.tune_attempts
        self._fits = space.effort.tune_reconstructions if settings.recovery is None else self._attempts
        sample_count = evaluator.expected.sample_count + checker.expected.sample_count
        one_pass = sample_count * latency.model_seconds(job.original)
        seconds = max(space.effort.tune_probing * one_pass, _LEAST_PROBING_SECONDS)
        samples = job.require_samples(recipe).fit_subset
        self.problem = with_noise(space, space.problem, evaluator.outputs, samples, seconds)
        self._size_price = 1 / max(self.problem.total(self.problem.uniform(0), BYTES).sum(), 1)
        self._time_price = 1 / (space.float_seconds or 1)
        self._meter = evaluator.meter(settings)
        self._limits = self._limits_of(budget, job)
        self._measured: dict[Candidate, Trial[Candidate]] = {}

    def _limits_of(self, budget: Budget, job: Job) -> Costs:
        """Return the limits on the problem's costs. Time counts in the cost model's seconds, whatever the clock's."""
        ratio = budget.max_time_ratio
        if budget.max_seconds:
            ratio = budget.max_seconds / (self._meter.of(job.original).original_seconds or 1)
        limits = {BYTES: budget.max_bytes, RAM: budget.max_ram_bytes, SECONDS: ratio and self._seconds(ratio)}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def _seconds(self, time_ratio: float) -> float:
        return max(time_ratio * (self.space.float_seconds + latency.CALL_SECONDS) - latency.CALL_SECONDS, 1e-12)

    def footprint(self, candidate: Candidate) -> Footprint:
        """Return a candidate's time and RAM. They are only estimated unless the budget bounds one."""
        is_bounded = RAM in self._limits or SECONDS in self._limits
        return candidate.footprint if is_bounded else self._meter.estimate(candidate.built.graph)

    @property
    def trials(self) -> list[Trial[Candidate]]:
        """Those that were run, from small to large."""
        return sorted(self._measured.values(), key=lambda trial: (trial.made.bytes, -trial.made.quality.snr_db))

    def run(self) -> Outcome:
        """Return the best trial within the budget, or else the nearest to it."""
        # The ends of the frontier tell what is in reach.
        must_run = partial(self._try, self._quick_steps, must_run=True)
        lean = Leanest(self._limits)
        tried, _ = search(self.problem, lean, must_run, max(len(self._limits), 1), self._deadline)
        must_run(self.problem.minimize({BYTES: 1e-12, NOISE: 1e3}, {}))
        leanest = min(tried, key=lean.excess)
        if not is_within(leanest, self._limits):  # recovery adds a few bytes and ops
            leanest = min(leanest, self._try((), leanest.assignment, must_run=True), key=lean.excess)
        if not is_within(leanest, self._limits):
            return Outcome(leanest, self._check(leanest), is_met=False)
        problem = self.problem.corrected(
            leanest.assignment, {name: leanest.costs[name] for name in (BYTES, *self._limits)}
        )
        return self._meet_quality(problem) if self._has_floor else self._meet_limits(problem, leanest.made.steps)

    def _meet_limits(self, problem: Problem, steps: tuple[str, ...]) -> Outcome:
        rounds = self._attempts // 2
        goal = LeastNoise(self._limits, {SECONDS: _TIME_FOR_NOISE * self._time_price}, rounds)
        if not self._deadline.has_passed:
            search(problem, goal, partial(self._try, steps), rounds + _CORRECTIONS, self._deadline)
        self._try(self._steps, self._finest().assignment)
        # Copies only make steps finer, which the SNR shows more steadily than a task's few changed answers do.
        chosen = max(plain := self._finest(), self._try_repeats(plain), key=lambda trial: trial.made.quality.snr_db)
        return Outcome(chosen, self._check(chosen), is_met=True)

    def _try_repeats(self, trial: Trial[Candidate]) -> Trial[Candidate]:
        if not can_repeat(self._steps):
            return trial
        try_out = partial(self._try, self._steps, trial.assignment, False)
        return try_repeats(self.space, self.problem, trial, self._limits, try_out)

    def _finest(self) -> Trial[Candidate]:
        fitting = (trial for trial in self.trials if is_within(trial, self._limits))
        return max(fitting, key=lambda trial: trial.made.quality.qualities.mean())

    def _meet_quality(self, problem: Problem) -> Outcome:
        """Find the smallest trial that passes. One that fails on the held-out samples raises the constraint."""
        constraint = Constraint(self._budget.min_snr_db, self._budget.max_drop, _OVERFIT_DB)
        prices = {BYTES: self._size_price, SECONDS: _TIME_FOR_SIZE * self._time_price}
        goal = LeastCost(constraint, prices, self._limits, _WINDOW_DB)
        problem = self._approach(problem, goal, self._quick_steps, self._attempts)
        if self._steps != self._quick_steps:
            passing = self._smallest_passing(goal)
            gain_db = _OVERFIT_DB + (_RECONSTRUCTION_DB if passing else 0)
            start_db = (passing or self.trials[-1]).made.quality.cautious_db + _OVERFIT_DB
            hoped = problem.scaled({NOISE: 10 ** (-gain_db / 10)})
            self._approach(hoped, replace(goal, is_fitted=True, start_db=start_db), self._steps, self._fits)
        if self._smallest_passing(goal) is None:
            self._try_repeats(self._finest())
        outcome = None
        for checks in range(1, _CHECKS + 1):
            trial = self._smallest_passing(goal)
            if trial is None or checks == _CHECKS:
                fitting = (own for own in self.trials if is_within(own, self._limits))
                trial = max(fitting, key=lambda own: own.made.quality.worst_snr_db)
            if outcome and outcome.trial is trial:
                break
            searched, held_out = trial.made.quality, self._check(trial)
            outcome = Outcome(trial, held_out, constraint.is_met(searched) and constraint.is_met(held_out), checks)
            if outcome.is_met:
                break
            goal = replace(goal, constraint=goal.constraint.raised(searched, held_out, trial.made.is_fitted))
            if not trial.made.is_fitted:
                problem = self._approach(problem, goal, self._quick_steps, self._attempts // 2)
        assert outcome
        return outcome

    def _approach(self, problem: Problem, goal: LeastCost, steps: tuple[str, ...], attempts: int) -> Problem:
        """Try candidates with these steps, ever nearer to the smallest that passes. Return the corrected problem."""
        if goal.passes(next(own for own in self.trials if is_within(own, self._limits))) or self._deadline.has_passed:
            return problem
        return search(problem, goal, partial(self._try, steps), attempts, self._deadline)[1]

    def _smallest_passing(self, goal: LeastCost) -> Trial[Candidate] | None:
        return next(filter(goal.passes, self.trials), None)

    def _try(
        self, steps: tuple[str, ...], assignment: Assignment, must_run: bool = False, repeats: Repeats | None = None
    ) -> Trial[Candidate]:
        """Build the assignment, and measure its quality unless it passes a limit."""
        reasons = {
            group: "tune chose float activations"
            for group, chosen in enumerate(assignment)
            if not self.space.precisions[chosen].is_static
        }
        recipe = self.space.recipe(assignment, steps, reasons)
        candidate = self._candidates.get(with_repeats(recipe, repeats))
        costs: dict[str, float] = {BYTES: candidate.bytes}
        if RAM in self._limits:
            costs[RAM] = candidate.footprint.ram_bytes or 0
        if SECONDS in self._limits:
            costs[SECONDS] = self._seconds(candidate.footprint.time_ratio or 0)
        trial = Trial(assignment, candidate, costs)
        if not (must_run or is_within(trial, self._limits)):
            return trial
        quality = candidate.quality
        noises = np.power(10, -(quality.cautious_qualities if self._has_floor else quality.qualities) / 10)
        self._measured.setdefault(candidate, Trial(assignment, candidate, {**trial.costs, NOISE: noises}))
        return replace(self._measured[candidate], assignment=assignment)

    def _check(self, trial: Trial[Candidate]) -> Quality:
        return self._checker.measure(trial.made.built.graph)


def _precisions(settings: Settings) -> list[menu.Precision]:
    """Return the precisions that suit the kind of runtime. The target rules out more, op by op."""
    found = [menu.STATIC_8, menu.STATIC_4]
    if settings.target.is_micro:
        found += menu.ONE_SCALE
    if not settings.target.integer_only:
        found += [menu.WEIGHTS_8, menu.DYNAMIC_8, menu.FLOAT16, menu.WEIGHTS_4]
    if settings.cost is not None:
        return [*found, menu.DYNAMIC_4, menu.BLOCKS_4]
    return [*found, menu.STATIC_16]
