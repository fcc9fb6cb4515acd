"""Where `auto` leaves int8: wherever it would cost the outputs too much, or the model its speed."""

from dataclasses import dataclass, replace

import numpy as np

from ai_quant.evaluation.assessment import ACCURATE_DB
from ai_quant.job import Job
from ai_quant.lowering.fused import lower_fused
from ai_quant.pipeline import Build, build
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, STATIC_8, STATIC_16, WEIGHTS_8
from ai_quant.recipes.rules import Recipe
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.effort import steps_of
from ai_quant.search.grading import Grader
from ai_quant.search.noise import with_noise
from ai_quant.search.problem import BYTES, NOISE, SECONDS, Assignment, Problem
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.space import ROUNDING_SHARE, Space, without_reconstruction
from ai_quant.search.timing import LocalTimer
from ai_quant.targets import latency

GOAL_DB = 30.0  # at every output
MOST_GROWTH = 1.2  # over the size with int8 throughout
MOST_SLOWDOWN = 1.01
_GOAL_NOISE = 10 ** (-GOAL_DB / 10)
# The next three trade the time of the search against how near it comes to the goal and the limits.
_PRICE_RISES = 8
_MARGIN_DB = 1.5  # a shortfall this small is not worth another attempt
_AMPLE_DB = 12.0  # a surplus this large needs no reconstruction
_ONE_DB = 1.26  # as a ratio of powers
_COSTING_ERROR = 1.03  # between the time of a whole model and the sum over its groups
_LEEWAY = 2.5  # int8 throughout is worth an attempt even if the estimate of its noise is this far over the goal
_NOISE_PRICE = 0.1  # noise as large as the goal allows is worth this share of the float model's time
_TOO_NOISY = "auto finds that it needs more precision"
_TIMED_SLOWER = "auto has timed int8 on this CPU, and it would be slower"
_SLOWER = {
    latency.AVX2: "int8 would be slower on an x86 CPU without VNNI; for newer ones and phones, pass --cpu dot-product",
    latency.DOT_PRODUCT: "auto finds that int8 would be slower",
}


@dataclass(frozen=True, eq=False)
class _Attempt:
    """A candidate, with the assignment that it was written from."""

    assignment: Assignment
    candidate: Candidate

    @property
    def worst_db(self) -> float:
        return self.candidate.grade.cautious_snr_db

    @property
    def noises(self) -> np.ndarray:
        """The most noise that each output is likely to have on other samples, as a share of its signal."""
        return 10 ** (-self.candidate.grade.cautious_qualities / 10)

    def merit(self) -> float:
        """Return the mean SNR, to which the worst output's is added until that meets the goal."""
        return min(self.worst_db, GOAL_DB) + float(self.candidate.grade.qualities.mean())


class MixedPrecisionSearch:
    """Chooses each op group's precision from estimated costs, and corrects the estimates by measuring candidates."""

    def __init__(self, job: Job, writer: RecipeWriter, steps: tuple[str, ...]) -> None:
        self._job = job
        self._steps = steps
        self._asked = writer.asked
        settings = writer.settings
        has_floats = settings.target.has_fast_floats or settings.format == "qdq"
        precisions = (STATIC_8, WEIGHTS_8, DYNAMIC_8, FLOAT16) if has_floats else (STATIC_8, STATIC_16)
        self._space = Space(job, writer, precisions, steps)
        self._grader = Grader(job, lambda: job.require_samples(self._asked).validation.samples, task=settings.task)
        self._candidates = Candidates(job, self._grader)
        problem = self._space.problem
        self._all_int8 = problem.uniform(0)
        self._int8_bytes = max(problem.cost(self._all_int8)[BYTES], 1)
        self._most_growth = MOST_GROWTH
        self._why_slower = _SLOWER[self._space.cpu]
        self._timer = LocalTimer.for_target(job, settings, writer.split)
        self._start_from(problem)

    def _start_from(self, problem: Problem) -> None:
        """Take the table of sizes and times, and find the fastest choice in it."""
        precisions = self._space.precisions
        self._fastest = self._choose(problem, np.inf)
        # Noise is only ever a reason against integer activations, so what is float for speed needs no measuring.
        is_float = np.array([precisions[choice] is WEIGHTS_8 for choice in self._fastest])
        self._problem = problem.without(is_float[:, None] & self._space.marks(STATIC_8, DYNAMIC_8))

    def unmeasured(self) -> Recipe:
        """Choose without running the model: by speed alone from statistics, and with guessed noise from samples."""
        assignment = self._fastest
        if self._job.samples:
            guessed = with_noise(self._space, self._problem, [("", "")], (), 0)
            assignment = self._choose(guessed, _GOAL_NOISE)
        settings = self._asked.settings
        return self._recipe(assignment, steps_of(settings) if settings.recovery else ())

    def measured(self) -> Build:
        """Choose by probing the op groups and measuring candidates, and return the best candidate's build."""
        if not self._grader.outputs:
            return build(self._job, self.unmeasured())
        chosen = self._timed_search(self._timer) if self._timer else self._search()
        steps = ", ".join(chosen.built.recipe.settings.steps) or "none"
        worst = chosen.grade.worst_snr_db
        remark = f"the worst output has {worst:.1f} dB, where auto aims at {GOAL_DB:.0f} (recovery: {steps})"
        on_time = self._timer.remarks(chosen.built.graph) if self._timer else ()
        return replace(chosen.built, remarks=(remark, *on_time))

    def _timed_search(self, timer: LocalTimer) -> Candidate:
        """Search until the choice is as fast as float by this machine's clock."""
        space = self._space
        if space.cpu == latency.AVX2:  # its rates were measured, so they get the first try
            chosen = self._search()
            if not timer.is_slow(chosen.built.graph):
                return chosen
        self._why_slower = _TIMED_SLOWER
        self._start_from(timer.retimed(space, space.problem))
        chosen = self._search()
        if not timer.is_slow(chosen.built.graph):
            return chosen
        self._start_from(space.problem.without(space.marks(STATIC_8, DYNAMIC_8)))
        return self._search()

    def _search(self) -> Candidate:
        samples = self._job.require_samples(self._asked).fit_subset
        problem = with_noise(self._space, self._problem, self._grader.outputs, samples, self._space.effort.auto_probing)
        self._most_growth = MOST_GROWTH
        best = self._search_within(problem)
        if best.worst_db < ACCURATE_DB and not self._job.deadline.has_passed:
            self._most_growth = np.inf  # a small file is worth some decibels, but not an inaccurate model
            larger = self._search_within(problem)
            best = larger if larger.worst_db >= ACCURATE_DB else best
        return best.candidate

    def _search_within(self, problem: Problem) -> _Attempt:
        share = ROUNDING_SHARE if "rounding" in self._steps else 1
        best = self._settle(problem, share)
        if self._job.deadline.has_passed:
            return best
        if best.worst_db < GOAL_DB + _AMPLE_DB:
            best = max(best, self._attempt(best.assignment, self._steps), key=_Attempt.merit)
        if best.worst_db < GOAL_DB - _MARGIN_DB and share < 1:  # reconstruction gave less than was hoped
            assignment = self._choose(problem.corrected(best.assignment, best.noises), _GOAL_NOISE)
            best = max(best, self._attempt(assignment, self._steps), key=_Attempt.merit)
        return max(self._attempt(best.assignment, ()), best, key=_Attempt.merit)

    def _settle(self, problem: Problem, share: float) -> _Attempt:
        """Correct the estimates by attempts without the slow steps, which will leave `share` of the weights' noise."""
        attempts: list[_Attempt] = []
        for _ in range(self._space.effort.auto_attempts):
            assignment = self._choose(problem.with_weight_noise(share), _GOAL_NOISE, is_first=not attempts)
            attempt = self._attempt(assignment, without_reconstruction(self._steps))
            if attempt.worst_db < GOAL_DB:  # the steps may be at fault, and not the precisions
                attempt = max(attempt, self._attempt(assignment, ()), key=_Attempt.merit)
            attempts.append(attempt)
            problem = problem.corrected(assignment, attempt.noises)
            expected_noise = problem.with_weight_noise(share).cost(assignment)[NOISE].max()
            if expected_noise <= _GOAL_NOISE * 10 ** (_MARGIN_DB / 10):
                return attempt
            if self._job.deadline.has_passed:
                break
        return max(attempts, key=_Attempt.merit)

    def _attempt(self, assignment: Assignment, steps: tuple[str, ...]) -> _Attempt:
        recipe = self._recipe(assignment, self._affordable(assignment, steps))
        return _Attempt(assignment, self._candidates.get(recipe))

    def _affordable(self, assignment: Assignment, steps: tuple[str, ...]) -> tuple[str, ...]:
        """Return the steps, less restructuring if the ops that it adds, which no estimate covers, are too slow."""
        if "restructure" not in steps or not self._space.is_timed:
            return steps
        # Reconstruction changes no op, so the quick candidate takes as long as the full one.
        quick = self._candidates.get(self._recipe(assignment, without_reconstruction(steps)))
        seconds = latency.model_seconds(lower_fused(quick.built.plan), self._space.cpu)
        if self._is_fast(seconds / _COSTING_ERROR):
            return steps
        return tuple(step for step in steps if step != "restructure")

    def _recipe(self, assignment: Assignment, steps: tuple[str, ...]) -> Recipe:
        precisions = self._space.precisions
        reasons = {}
        for group, (chosen, fastest) in enumerate(zip(assignment, self._fastest, strict=True)):
            if precisions[chosen].is_int8:
                continue
            is_for_noise = precisions[fastest].is_int8 or precisions[chosen] in (FLOAT16, STATIC_16)
            reasons[group] = _TOO_NOISY if is_for_noise else self._why_slower
        return self._space.recipe(assignment, steps, reasons)

    def _choose(self, problem: Problem, goal: float, is_first: bool = False) -> Assignment:
        """Choose int8 throughout if that will do, else the fastest with int8 weights, else the fastest with any."""

        def will_do(assignment: Assignment, leeway: float = 1) -> bool:
            cost = problem.cost(assignment)
            return bool((cost[NOISE] <= goal * leeway).all() and self._is_small(cost) and self._is_fast(cost[SECONDS]))

        if problem.uniform(0) == self._all_int8 and will_do(self._all_int8, _LEEWAY if is_first else 1):
            return self._all_int8
        found = self._fastest_within(problem.without(self._space.marks(FLOAT16)), goal)
        if will_do(found):
            return found
        # Where the limit on size puts the goal out of reach, come within a decibel of what is in reach.
        noise = problem.prices(noise=1 / _GOAL_NOISE)
        size = problem.prices(size=1 / self._int8_bytes)
        finest = problem.cost(problem.best_within(noise, size, self._is_small))
        return self._fastest_within(problem, max(goal, _ONE_DB * finest[NOISE].max(initial=0)))

    def _fastest_within(self, problem: Problem, goal: float) -> Assignment:
        """Return the best assignment within a noise goal. The prices of size and time rise until both fit."""
        size_price = 1 / self._int8_bytes
        time_price = 1 / (self._space.float_seconds or 1)
        for _ in range(_PRICE_RISES):
            aim = problem.prices(size_price, time_price, _NOISE_PRICE / goal)
            noise = problem.prices(noise=1 / goal)
            assignment = problem.best_within(aim, noise, lambda cost: bool((cost[NOISE] <= goal).all()))
            cost = problem.cost(assignment)
            if not self._is_fast(cost[SECONDS]):
                time_price *= 3
            elif not self._is_small(cost):
                size_price *= 4
            else:
                break
        return assignment

    def _is_small(self, cost: np.ndarray) -> bool:
        return bool(cost[BYTES] <= self._most_growth * self._int8_bytes)

    def _is_fast(self, seconds: float) -> bool:
        call = latency.CALL_SECONDS
        if not self._space.is_timed or seconds < call:
            return True
        return seconds + call <= MOST_SLOWDOWN * (self._space.float_seconds + call)
