"""The goals of the searches: the least cost, the least noise within limits, and the least cost at a given quality."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ai_quant.search.candidates import Candidate
from ai_quant.search.constraint import STEP_DB, Constraint
from ai_quant.search.loop import Trial
from ai_quant.search.problem import BYTES, NOISE, RAM, SECONDS, Assignment, Costs, Problem

_TIE = 1e-4  # a price that only breaks ties
_QUIET = 1e-7  # noise below which an output has nothing left to gain
_GROUP_SHARES = (1, 1 / 2, 1 / 4)  # of what a limit leaves, which one group may take
# Of a limit, by which the aim falls after a trial has passed it; it grows fourfold each time. Sizes are the best known.
_FIRST_SLACK = {BYTES: 1e-4, RAM: 3e-3, SECONDS: 5e-3}
_FIRST_DB = 24.0  # where a search starts that has only a score to go by
_LONGEST_STEP_DB = 10.0
_OVER_FLOOR_DB = 0.35  # where a trial aims
_ONE_DB = 1.26  # as a ratio of powers


def is_within(trial: Trial[Any], limits: Costs) -> bool:
    """Tell whether those costs that were measured are within their limits."""
    return all(np.all(trial.costs.get(name, 0) <= limit) for name, limit in limits.items())


@dataclass(frozen=True)
class Leanest:
    """The assignment that is furthest within limits, whatever its noise. Without any, it is the smallest."""

    limits: Costs

    def solve(self, problem: Problem, tried: Sequence[Trial[Any]]) -> Assignment:
        size = problem.total(problem.uniform(0), BYTES).sum()
        shares = {name: 1 / (limit * problem.columns(name).sum()) for name, limit in self.limits.items()}
        prices = {BYTES: (_TIE if shares else 1) / max(size, 1), NOISE: _TIE**2, **shares}
        return problem.minimize(prices, self.limits if len(shares) > 1 else {})

    def is_settled(self, tried: Sequence[Trial[Any]]) -> bool:
        return is_within(tried[-1], self.limits)

    def excess(self, trial: Trial[Any]) -> float:
        """Return the largest ratio of a cost to its limit."""
        return max((float(np.max(trial.costs[name] / limit)) for name, limit in self.limits.items()), default=0)


@dataclass(frozen=True)
class LeastNoise:
    """The highest mean SNR within limits. `prices` are shares of the noise. It settles once `fits` trials fit."""

    limits: Costs
    prices: Costs = field(default_factory=dict)
    fits: int = 1

    def solve(self, problem: Problem, tried: Sequence[Trial[Any]]) -> Assignment:
        limits = _tightened(self.limits, tried)
        assignment = tried[-1].assignment if tried else problem.uniform(0)
        for _ in range(2):  # a decibel is a share of an output's noise, so that noise sets its price
            noises = np.maximum(problem.total(assignment, NOISE), _QUIET)
            assignment = _cheapest_of_parts(problem, {**self.prices, NOISE: 1 / (noises * len(noises))}, limits)
        return assignment

    def is_settled(self, tried: Sequence[Trial[Any]]) -> bool:
        return sum(is_within(trial, self.limits) for trial in tried) >= self.fits


def _tightened(limits: Costs, tried: Sequence[Trial[Any]]) -> Costs:
    """Return the limits to aim at: each is lower, the more trials have passed it."""
    aims = {}
    for name, limit in limits.items():
        misses = sum(not is_within(trial, {name: limit}) for trial in tried)
        aims[name] = limit * max(1 - _FIRST_SLACK.get(name, _FIRST_SLACK[BYTES]) * (4**misses - 1), 0.5)
    return aims


def _cheapest_of_parts(problem: Problem, prices: Costs, limits: Costs) -> Assignment:
    """Solve the problem also without its largest choices: a price that keeps one of those out keeps out all others."""
    bounds = problem.vector(limits, np.inf)
    least = np.where(problem.is_allowed[..., None], problem.costs, np.inf).min(1, keepdims=True)
    spare = np.maximum(bounds - least.sum((0, 1)) - problem.fixed, 0)
    barred = np.unique(
        [(problem.costs - least > share * spare).any(2) & problem.is_allowed for share in _GROUP_SHARES], axis=0
    )
    found = [problem.without(is_barred).minimize(prices, limits) for is_barred in barred]
    return min(found, key=lambda own: (not problem.is_within(own, limits), problem.cost(own) @ problem.vector(prices)))


@dataclass(frozen=True)
class LeastCost:
    """The cheapest candidate that meets a constraint within limits, or else the nearest to it.

    It settles for a surplus within `window`, in decibels. `preferred` wins whenever it will do.
    """

    constraint: Constraint
    prices: Costs
    limits: Costs
    window: tuple[float, float]
    is_fitted: bool = False  # the candidates' layers are reconstructed
    preferred: Assignment | None = None
    leeway: float = 1  # how far over the goal the first estimate of its noise may be
    start_db: float = _FIRST_DB
    spare_db: float = math.inf  # a surplus this large is worth giving half back, as for a scarce arena
    is_thrifty: bool = False  # a cheaper candidate is worth another fit of its layers

    def solve(self, problem: Problem, tried: Sequence[Trial[Candidate]]) -> Assignment:
        noise = 10 ** (-self._level(tried) / 10)
        leeway = 1 if tried else self.leeway
        if self.preferred and problem.is_within(self.preferred, {**self.limits, NOISE: leeway * noise}):
            return self.preferred
        assignment = replace(self, limits=_tightened(self.limits, tried))._cheapest(problem, noise)
        bracket = self._bracket(tried)
        if len(bracket) == 2 and any(trial.assignment == assignment for trial in tried):
            # The estimates see nothing between the two, so split their difference in cost.
            between = {
                name: float(np.mean([problem.total(own.assignment, name) for own in bracket]))
                for name in list(self.prices)[:1]
            }
            return LeastNoise({**self.limits, **between}).solve(problem, ())
        return assignment

    def is_settled(self, tried: Sequence[Trial[Candidate]]) -> bool:
        latest = tried[-1]
        return self.passes(latest) and (self.surplus(latest) < self.window[1] or latest.assignment == self.preferred)

    def surplus(self, trial: Trial[Candidate]) -> float:
        return self.constraint.surplus(trial.made.quality, trial.made.is_fitted)

    def passes(self, trial: Trial[Candidate]) -> bool:
        return is_within(trial, self.limits) and self.surplus(trial) >= self.window[0]

    def leaner(self, best: Trial[Candidate]) -> "LeastCost | None":
        """Return the goal that gives back half of `spare_db`, if the estimates have overshot by that much."""
        if self.constraint.min_db is None or self.surplus(best) < self.spare_db:
            return None
        return replace(self, constraint=Constraint(self.constraint.min_db + self.spare_db / 2), preferred=None)

    def for_fits(self, last: Assignment) -> tuple["LeastCost", int]:
        """Return the goal and the attempts for trials with slow steps. They start from `last`, and any pass will do."""
        if self.is_thrifty:
            return replace(self, preferred=None), 3
        return replace(self, window=(self.window[0], math.inf), preferred=last), 2

    def _cheapest(self, problem: Problem, noise: float) -> Assignment:
        prices = {**self.prices, NOISE: self.prices.get(NOISE, 0) / noise}
        found = problem.minimize(prices, {**self.limits, NOISE: noise})
        if problem.is_within(found, {**self.limits, NOISE: noise}):
            return found
        # The limits put the goal out of reach, so come within a decibel of what is in reach.
        finest = problem.minimize({NOISE: 1 / noise}, self.limits)
        reach = np.maximum(_ONE_DB * problem.total(finest, NOISE), noise)
        found = problem.minimize(prices, {**self.limits, NOISE: reach})
        return found if problem.is_within(found, self.limits) else finest

    def _level(self, tried: Sequence[Trial[Candidate]]) -> float:
        """Return the decibels of the worst output to aim at."""
        floor = self.constraint.floor(self.is_fitted) + _OVER_FLOOR_DB
        bracket = self._bracket(tried)
        if all(math.isfinite(self.surplus(trial)) for trial in bracket) and math.isfinite(floor):
            return floor
        levels = sorted(trial.made.quality.cautious_db for trial in bracket)
        if len(bracket) == 2:
            return max(levels[0] + min((levels[1] - levels[0]) / 2, _LONGEST_STEP_DB), floor)
        return max(levels[0] - math.copysign(STEP_DB, self.surplus(bracket[0])) if bracket else self.start_db, floor)

    def _bracket(self, tried: Sequence[Trial[Candidate]]) -> list[Trial[Candidate]]:
        """Return the finest trial that fails and the coarsest that passes, of those that there are."""
        ranked = sorted(
            (trial for trial in tried if is_within(trial, self.limits)), key=lambda own: own.made.quality.cautious_db
        )
        failing = [trial for trial in ranked if not self.passes(trial)]
        return [*failing[-1:], *[trial for trial in ranked if self.passes(trial)][:1]]


@dataclass(frozen=True)
class Anticipating:
    """A goal whose trials lack the slow steps, which will leave only `share` of the weights' noise."""

    goal: LeastCost
    share: float

    def solve(self, problem: Problem, tried: Sequence[Trial[Candidate]]) -> Assignment:
        goal = self.goal
        if self.share == 1:
            return goal.solve(problem, tried)
        expected = problem.with_weight_noise(self.share)
        most_noise = 10 ** (-(goal.constraint.floor(is_fitted=False) + goal.window[0]) / 10)
        if tried and expected.is_within(tried[-1].assignment, {NOISE: most_noise}):
            return tried[-1].assignment
        return replace(goal, leeway=1 if tried else goal.leeway).solve(expected, ())

    def is_settled(self, tried: Sequence[Trial[Candidate]]) -> bool:
        return self.share == 1 and self.goal.is_settled(tried)
