"""The search of `auto`: the leanest mix that keeps the outputs close, and takes no more time or RAM than float."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ai_quant.evaluation.tasks.task import AMPLE_DB
from ai_quant.litert.targets import latency
from ai_quant.pipeline.lowering.fused import lower_fused
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, STATIC_8, STATIC_16, WEIGHTS_8
from ai_quant.recipes.rules import Recipe
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.constraint import Constraint
from ai_quant.search.effort import without_reconstruction
from ai_quant.search.estimators import with_noise
from ai_quant.search.footprint_meter import MOST_TIMED_RATIO
from ai_quant.search.goals import Anticipating, LeastCost
from ai_quant.search.loop import Trial, search
from ai_quant.search.problem import BYTES, NOISE, RAM, SECONDS, Assignment, Costs, Problem
from ai_quant.search.space import ROUNDING_SHARE, SearchSpace
from ai_quant.search.timing import is_slow, most_ram, retimed

GOAL_DB = AMPLE_DB  # the quality of every output
LEAST_DB = 22.0  # under it, the task may not be kept
MOST_GROWTH = 1.2  # over the size with int8 throughout
MOST_SLOWDOWN = 1.01
_NOISY_TIMED_RATIO = 0.9  # integer arithmetic that uses up the room for noise must gain what a user can notice
_WINDOW_DB = (-1.5, 3.0)  # a smaller shortfall or surplus is not worth another trial
_LARGE_SURPLUS_DB = 12.0  # it needs no reconstruction, and tells little of the layers that are not yet int8
_LEEWAY = 2.5  # int8 throughout is worth a trial even if the estimate of its noise is this far over the goal
_COSTING_ERROR = 1.03  # between the time of a whole model and the sum over its groups
_NOISE_PRICE = 0.1  # noise as large as the goal allows is worth this share of the float model's time
_TOO_NOISY = "auto finds that it needs more precision"
_TIMED_SLOWER = "auto has timed int8 on this CPU, and it would be no faster"
_SLOWER = {
    latency.AVX2: "int8 would be slower on an x86 CPU without VNNI; for newer ones and phones, pass --cpu dot-product",
    latency.DOT_PRODUCT: "auto finds that int8 would be slower",
}

WriteRecipe = Callable[[Assignment, tuple[str, ...], dict[int, str]], Recipe]  # from steps, and reasons by group


class AutoSearch:
    """Chooses each op group's precision among those that `problem` allows. `write` turns that into a recipe.

    If it `seeks_size`, a smaller file is worth another fit, and integer arithmetic even where that gains no time.
    """

    def __init__(
        self, space: SearchSpace, problem: Problem, write: WriteRecipe, most_growth: float, seeks_size: bool = False
    ) -> None:
        self._seeks_size = seeks_size
        self._space = space
        self._write = write
        self._allowed = problem
        self._all_int8 = problem.uniform(0)
        int8_bytes = max(problem.total(self._all_int8, BYTES).sum(), 1)
        call = latency.CALL_SECONDS
        most_seconds = max(MOST_SLOWDOWN * (space.float_seconds + call) - call, call)
        self._no_worse = {SECONDS: most_seconds, RAM: most_ram(space.float_ram_bytes)} if space.is_timed else {}
        self._limits = {BYTES: most_growth * int8_bytes, **self._no_worse}
        self._prices = {BYTES: 1 / int8_bytes, SECONDS: 1 / (space.float_seconds or 1)}
        if space.settings.target.arena and (moments := problem.total(self._all_int8, RAM)).size:
            self._prices[RAM] = 1 / moments.sum()
        self._why_slower = _SLOWER[space.cpu]
        self._fastest = self._fastest_of(problem)

    def unmeasured(self, steps: tuple[str, ...]) -> Recipe:
        """Choose by speed and size alone."""
        return self._recipe(self._fastest, steps)

    def measured(self, candidates: Candidates, steps: tuple[str, ...]) -> Candidate:
        """Probe the op groups and measure candidates, until the choice is as fast as float by this machine's clock."""
        space = self._space
        assert space.split
        for problem in self._tables(candidates):
            self._fastest = self._fastest_of(problem)
            # Noise is only ever a reason against integer activations, so what is float for speed needs no probe.
            is_float = np.array([space.precisions[choice] is WEIGHTS_8 for choice in self._fastest])
            problem = problem.without(is_float[:, None] & space.marks(STATIC_8, DYNAMIC_8))
            problem = with_noise(space, problem, candidates.outputs, space.split.fit_subset, space.effort.auto_probing)
            chosen, problem = self._search(problem, self._limits, candidates, steps)
            if chosen.quality.cautious_db < LEAST_DB and not space.job.deadline.has_passed:
                # A small file is worth some decibels, but not an inaccurate model.
                larger, _ = self._search(problem, self._no_worse, candidates, steps)
                chosen = larger if larger.quality.cautious_db >= LEAST_DB else chosen
            is_noisy = chosen.quality.cautious_db < GOAL_DB + _WINDOW_DB[1] and not self._seeks_size
            if not is_slow(chosen, _NOISY_TIMED_RATIO if is_noisy else MOST_TIMED_RATIO):
                break
        return chosen

    def _tables(self, candidates: Candidates) -> Iterator[Problem]:
        """Yield the costs to go by: estimated, then timed, and last those of float arithmetic alone."""
        space, problem = self._space, self._allowed
        is_static = problem.is_allowed[:, space.marks(STATIC_8)].any()
        yield problem
        self._why_slower = _TIMED_SLOWER
        if is_static and not space.job.deadline.has_passed:
            yield retimed(space, problem, candidates)
        yield problem.without(space.marks(STATIC_8, DYNAMIC_8))

    def _fastest_of(self, problem: Problem) -> Assignment:
        all_int8 = self._preferred(problem)
        if all_int8 and problem.is_within(all_int8, self._limits):
            return all_int8
        return problem.without(self._space.marks(FLOAT16)).minimize(self._prices, self._limits)

    def _preferred(self, problem: Problem) -> Assignment | None:
        """Return int8 throughout, if every group still allows it."""
        is_static = problem.is_allowed[:, self._space.marks(STATIC_8)].any()
        return self._all_int8 if is_static and problem.uniform(0) == self._all_int8 else None

    def _goal(self, problem: Problem, limits: Costs) -> LeastCost:
        return LeastCost(
            Constraint(GOAL_DB),
            {**self._prices, NOISE: _NOISE_PRICE},
            limits,
            _WINDOW_DB,
            preferred=self._preferred(problem),
            leeway=_LEEWAY,
            spare_db=_LARGE_SURPLUS_DB if self._space.settings.target.arena else np.inf,
            is_thrifty=self._seeks_size,
        )

    def _search(
        self, problem: Problem, limits: Costs, candidates: Candidates, steps: tuple[str, ...]
    ) -> tuple[Candidate, Problem]:
        """Search with the quick steps, for what the slow ones are expected to leave, and then with those."""
        deadline = self._space.job.deadline
        quick_steps = without_reconstruction(steps)
        share = ROUNDING_SHARE if "rounding" in steps else 1
        goal = self._goal(problem, limits)

        def try_quickly(assignment: Assignment) -> Trial[Candidate]:
            trial = self._trial(candidates, quick_steps, assignment)
            if trial.made.quality.cautious_db < GOAL_DB:  # the steps may be at fault, and not the precisions
                trial = max(trial, self._trial(candidates, (), assignment), key=_merit)
            return trial

        attempts = self._space.effort.auto_attempts
        tried, problem = search(problem, Anticipating(goal, share), try_quickly, attempts + (share == 1), deadline)
        best = self._best(goal, problem, tried)
        if (leaner := goal.leaner(best)) and not deadline.has_passed:
            tried += filter(leaner.passes, search(problem, leaner, try_quickly, 2, deadline)[0])
            best = self._best(goal, problem, tried)
        if steps != quick_steps and not deadline.has_passed and goal.surplus(best) < _LARGE_SURPLUS_DB:
            fitted_goal, fits = goal.for_fits(tried[-1].assignment)
            fit = partial(self._trial, candidates, steps)
            tried += search(problem.with_weight_noise(share), fitted_goal, fit, fits, deadline)[0]
            best = self._best(goal, problem, tried)
        plain = self._trial(candidates, (), best.assignment)
        # Recovery that the task does not need would only take the samples that it fits from the verdict.
        is_ample = goal.passes(plain) and goal.surplus(plain) >= _LARGE_SURPLUS_DB
        return (plain if is_ample else max(plain, best, key=_merit)).made, problem

    def _best(self, goal: LeastCost, problem: Problem, tried: list[Trial[Candidate]]) -> Trial[Candidate]:
        """Return the cheapest trial that passes, or else the nearest to that."""
        passing = list(filter(goal.passes, tried))
        if not passing:
            return max(tried, key=_merit)
        prices = problem.vector(self._prices)
        return min(
            passing,
            key=lambda own: (own.assignment != goal.preferred, problem.cost(own.assignment) @ prices, -_merit(own)),
        )

    def _trial(self, candidates: Candidates, steps: tuple[str, ...], assignment: Assignment) -> Trial[Candidate]:
        if "restructure" in steps and self._no_worse:
            # No estimate covers the ops that restructuring adds. Reconstruction adds none.
            quick = candidates.get(self._recipe(assignment, without_reconstruction(steps)))
            seconds = latency.model_seconds(lower_fused(quick.built.plan), self._space.cpu)
            if seconds / _COSTING_ERROR > self._no_worse[SECONDS]:
                steps = tuple(step for step in steps if step != "restructure")
        candidate = candidates.get(self._recipe(assignment, steps))
        decibels = np.minimum(candidate.quality.cautious_qualities, GOAL_DB + _LARGE_SURPLUS_DB)
        return Trial(assignment, candidate, {NOISE: 10 ** (-decibels / 10)})

    def _recipe(self, assignment: Assignment, steps: tuple[str, ...]) -> Recipe:
        precisions = self._space.precisions
        reasons = {}
        for group, (chosen, fastest) in enumerate(zip(assignment, self._fastest, strict=True)):
            if not precisions[chosen].is_int8:
                is_for_noise = precisions[fastest].is_int8 or precisions[chosen] in (FLOAT16, STATIC_16)
                reasons[group] = _TOO_NOISY if is_for_noise else self._why_slower
        return self._write(assignment, steps, reasons)


def _merit(trial: Trial[Candidate]) -> float:
    """Return the mean quality, to which the worst output's is added until that meets the goal."""
    quality = trial.made.quality
    return min(quality.cautious_db, GOAL_DB) + float(quality.qualities.mean())
