"""Where `auto` leaves int8: wherever it would cost the outputs too much, or the model its speed."""

from dataclasses import dataclass, replace

import numpy as np
from absl import logging

from ai_quant.evaluation.evaluator import Evaluator
from ai_quant.job import Job
from ai_quant.lowering.fused import lower_fused
from ai_quant.pipeline import Build, build
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, STATIC_8, STATIC_16, WEIGHTS_8
from ai_quant.recipes.rules import Recipe
from ai_quant.search.noise import with_noise
from ai_quant.search.problem import BYTES, NOISE, SECONDS, Assignment, Problem
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.space import ROUNDING_SHARE, Space, steps_of, without_fitting
from ai_quant.targets import latency

GOAL_DB = 30.0  # at every output
MOST_GROWTH = 1.2  # over the size with int8 throughout
MOST_SLOWDOWN = 1.01
_GOAL_NOISE = 10 ** (-GOAL_DB / 10)
_ATTEMPTS, _PRICE_RISES, _PROBING_SECONDS = 3, 8, 1.5
_MARGIN_DB, _AMPLE_DB = 1.5, 12.0  # under the goal, what is not worth another attempt; over it, what needs no fitting
_COSTING_ERROR = 1.03  # between the time of a whole model and the sum over its units
_LEEWAY = 2.5  # int8 throughout is worth an attempt even if the estimate of its noise is this far over the goal
_NOISE_PRICE = 0.1  # noise as large as the goal allows is worth this share of the float model's time
_TOO_NOISY = "auto finds that it needs more precision"
_SLOWER = {
    latency.AVX2: "int8 would be slower on an x86 CPU without VNNI; for newer ones and phones, pass --cpu dot-product",
    latency.DOT_PRODUCT: "auto finds that int8 would be slower",
}


@dataclass(frozen=True, eq=False)
class _Attempt:
    assignment: Assignment
    built: Build
    snrs: np.ndarray  # of each output
    cautious_snrs: np.ndarray  # the lowest that other samples are likely to give

    @property
    def worst_db(self) -> float:
        return float(self.cautious_snrs.min())

    @property
    def noises(self) -> np.ndarray:
        return 10 ** (-self.cautious_snrs / 10)

    def merit(self) -> float:
        """The worst output counts beside the mean until it meets the goal."""
        return min(self.worst_db, GOAL_DB) + float(self.snrs.mean())


class MixedPrecisionSearch:
    def __init__(self, job: Job, writer: RecipeWriter, steps: tuple[str, ...]) -> None:
        self._job, self._steps, settings = job, steps, writer.settings
        self._asked = writer.asked
        has_floats = latency.runs_on_xnnpack(settings) or settings.format == "qdq"
        precisions = (STATIC_8, WEIGHTS_8, DYNAMIC_8, FLOAT16) if has_floats else (STATIC_8, STATIC_16)
        self._space = Space(job, writer, precisions, steps)
        self._bench = Evaluator(job, lambda: job.require_samples(self._asked).subset)
        self._attempts: dict[tuple[Assignment, tuple[str, ...]], _Attempt] = {}
        problem = self._space.problem
        self._all_int8 = problem.uniform(0)
        self._int8_bytes = max(problem.cost(self._all_int8)[BYTES], 1)
        self._fastest = self._choose(problem, np.inf)
        # Noise is only ever a reason against integer activations, so what is float for speed needs no measuring.
        is_float = np.array([precisions[choice] is WEIGHTS_8 for choice in self._fastest])
        self._problem = problem.without(is_float[:, None] & self._space.marks(STATIC_8, DYNAMIC_8))

    def unmeasured(self) -> Recipe:
        """Statistics tell nothing of the noise. A model that is too large to run goes by guesses at it."""
        assignment = self._fastest
        if self._job.samples:
            assignment = self._choose(with_noise(self._space, self._problem, [("", "")], (), 0), _GOAL_NOISE)
        asked = self._asked.settings.recovery
        return self._recipe(assignment, steps_of(self._asked.settings) if asked else ())

    def measured(self) -> Build:
        job, space, bench = self._job, self._space, self._bench
        if not bench.outputs:
            return build(job, self.unmeasured())
        problem = with_noise(
            space, self._problem, bench.outputs, job.require_samples(self._asked).subset, _PROBING_SECONDS
        )
        share = ROUNDING_SHARE if "rounding" in self._steps else 1
        best = self._settle(problem, share)
        if best.worst_db < GOAL_DB + _AMPLE_DB:
            best = max(best, self._attempt(best.assignment, self._steps), key=_Attempt.merit)
        if best.worst_db < GOAL_DB - _MARGIN_DB and share < 1:  # fitting gave less than was hoped
            assignment = self._choose(problem.corrected(best.assignment, best.noises), _GOAL_NOISE)
            best = max(best, self._attempt(assignment, self._steps), key=_Attempt.merit)
        best = max(self._attempt(best.assignment, ()), best, key=_Attempt.merit)
        steps = ", ".join(best.built.recipe.settings.recovery or ["none"])
        remark = f"the worst output has {best.snrs.min():.1f} dB, where auto aims at {GOAL_DB:.0f} (recovery: {steps})"
        return replace(best.built, remarks=(remark,))

    def _settle(self, problem: Problem, share: float) -> _Attempt:
        """Correct the estimates by attempts without the slow steps, which will leave `share` of the weights' noise."""
        seen: list[_Attempt] = []
        for _ in range(_ATTEMPTS):
            assignment = self._choose(problem.with_weight_noise(share), _GOAL_NOISE, not seen)
            seen.append(attempt := self._attempt(assignment, without_fitting(self._steps)))
            problem = problem.corrected(assignment, attempt.noises)
            if problem.with_weight_noise(share).cost(assignment)[NOISE].max() <= _GOAL_NOISE * 10 ** (_MARGIN_DB / 10):
                return attempt
        return max(seen, key=_Attempt.merit)

    def _attempt(self, assignment: Assignment, steps: tuple[str, ...]) -> _Attempt:
        if (assignment, steps) not in self._attempts:
            built = build(self._job, self._recipe(assignment, self._affordable(assignment, steps)))
            snrs, doubts = self._bench.snrs(self._bench.run(built.graph))
            logging.debug("%s dB with %s units per precision, after %s", snrs, np.bincount(assignment), steps)
            self._attempts[assignment, steps] = _Attempt(assignment, built, snrs, snrs - doubts)
        return self._attempts[assignment, steps]

    def _affordable(self, assignment: Assignment, steps: tuple[str, ...]) -> tuple[str, ...]:
        """The costs know nothing of the ops that restructuring brings in, so those must prove that they are fast."""
        if "restructure" in steps and self._space.is_timed:
            plan = build(self._job, self._recipe(assignment, steps), plan_only=True).plan
            if not self._is_fast(latency.model_seconds(lower_fused(plan), self._space.cpu) / _COSTING_ERROR):
                return tuple(step for step in steps if step != "restructure")
        return steps

    def _recipe(self, assignment: Assignment, steps: tuple[str, ...]) -> Recipe:
        precisions, slower = self._space.precisions, _SLOWER[self._space.cpu]
        reasons = {
            unit: _TOO_NOISY if precisions[fast].is_int8 or precisions[own] in (FLOAT16, STATIC_16) else slower
            for unit, (own, fast) in enumerate(zip(assignment, self._fastest, strict=True))
            if not precisions[own].is_int8
        }
        return self._space.recipe(assignment, steps, reasons)

    def _choose(self, problem: Problem, goal: float, is_first: bool = False) -> Assignment:
        """Int8 throughout if that will do, else the fastest with int8 weights, else the fastest with any."""

        def will_do(assignment: Assignment, leeway: float = 1) -> bool:
            cost = problem.cost(assignment)
            return bool((cost[NOISE] <= goal * leeway).all() and self._is_small(cost) and self._is_fast(cost[SECONDS]))

        if problem.uniform(0) == self._all_int8 and will_do(self._all_int8, _LEEWAY if is_first else 1):
            return self._all_int8
        if will_do(found := self._fastest_within(problem.without(self._space.marks(FLOAT16)), goal)):
            return found
        # Where the limit on size puts the goal out of reach, come within a decibel of what is in reach.
        noise, size = problem.prices(noise=1 / _GOAL_NOISE), problem.prices(size=1 / self._int8_bytes)
        finest = problem.cost(problem.best_within(noise, size, self._is_small))
        return self._fastest_within(problem, max(goal, 1.26 * finest[NOISE].max(initial=0)))

    def _fastest_within(self, problem: Problem, goal: float) -> Assignment:
        """The prices of size and of time rise until both limits hold."""
        size_price, time_price = 1 / self._int8_bytes, 1 / (self._space.float_seconds or 1)
        for _ in range(_PRICE_RISES):
            aim, noise = problem.prices(size_price, time_price, _NOISE_PRICE / goal), problem.prices(noise=1 / goal)
            assignment = problem.best_within(aim, noise, lambda cost: bool((cost[NOISE] <= goal).all()))
            if not self._is_fast((cost := problem.cost(assignment))[SECONDS]):
                time_price *= 3
            elif not self._is_small(cost):
                size_price *= 4
            else:
                break
        return assignment

    def _is_small(self, cost: np.ndarray) -> bool:
        return bool(cost[BYTES] <= MOST_GROWTH * self._int8_bytes)

    def _is_fast(self, seconds: float) -> bool:
        space, call = self._space, latency.CALL_SECONDS
        return not space.is_timed or seconds < call or seconds + call <= MOST_SLOWDOWN * (space.float_seconds + call)
