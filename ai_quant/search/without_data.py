"""`auto` without real samples: int8 weights, less those that synthetic samples show to need more precision.

Activations stay float. Synthetic samples never show what a model looks for, so ranges from them could clip its very
answers, and a wrong guess at the range of an input would clip everything. The noise of weights carries over well.
"""

from dataclasses import replace

import numpy as np
from absl import logging

from ai_quant.data.samples import Samples
from ai_quant.data.sources.synthetic.source import SyntheticData, usual_count
from ai_quant.data.split import Split
from ai_quant.errors import CrashError, DataError, InterpreterError, PlanError
from ai_quant.evaluation.metrics import SNR_LIMIT_DB
from ai_quant.job import Job
from ai_quant.pipeline import Build, build
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, STATIC_8, WEIGHTS_8
from ai_quant.recipes.rules import Recipe
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.effort import effort_of
from ai_quant.search.grading import Grader
from ai_quant.search.noise import with_noise
from ai_quant.search.op_groups import has_any_weights
from ai_quant.search.problem import BYTES, NOISE, Assignment
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.space import Space
from ai_quant.search.timing import LocalTimer
from ai_quant.targets import latency

GOAL_DB = 30.0  # at every output
_GOAL_NOISE = 10 ** (-GOAL_DB / 10)
_MARGIN_DB = 1.5  # a shortfall this small is not worth another attempt
_SURPLUS_DB = 3.0  # a larger one is, as a smaller file may do
_AMPLE_DB = 40.0  # a higher figure tells little of the layers that would be the next to become int8
_LEAST_SAMPLES = 8  # with fewer, a measurement says too little
_TIME_PRICE = 0.3  # the float model's whole time is worth this share of the file's size
_TOO_NOISY = "auto finds that it needs more precision"


def measure_weights(job: Job, writer: RecipeWriter, plain: Recipe, may_be_dynamic: bool) -> Recipe | Build:
    """Return the best build on the job's samples or on synthetic ones, or else `plain`, with all weights int8."""
    measuring = writer.split or _synthetic_split(job, writer)
    if measuring is None:
        return plain
    try:
        return _WeightSearch(job, measuring, writer).run(plain, may_be_dynamic) or plain
    except CrashError as cause:
        if job.samples:
            raise
        warning = f"auto measured nothing, as the model fails on synthetic samples ({cause.reason}); pass real ones"
        return replace(build(job, plain), warnings=(warning,))
    except (DataError, InterpreterError, PlanError) as cause:
        logging.debug("the model cannot be measured on synthetic samples: %s", cause)
        return plain


def _synthetic_split(job: Job, writer: RecipeWriter) -> Split | None:
    """Return as many synthetic samples as the effort allows, unless those are too few."""
    effort = effort_of(writer.settings)
    affordable = effort.synthetic_seconds / (latency.CALL_SECONDS + latency.model_seconds(job.original))
    if affordable < _LEAST_SAMPLES:
        return None
    count = int(min(affordable, usual_count(job.original, effort.synthetic_samples)))
    return Split(Samples(job.original, SyntheticData(count=count), job.state))


class _WeightSearch:
    """Chooses among weight-only int8, dynamic int8 and float16 for each op group."""

    def __init__(self, job: Job, split: Split, writer: RecipeWriter) -> None:
        self._job = job
        self._split = split
        self._samples = split.samples
        self._writer = RecipeWriter(job, writer.asked, "auto", split)
        self._writer.pinned = writer.pinned
        self._grader = Grader(job, lambda: split.fit_subset)
        self._candidates = Candidates(job, self._grader)  # no range may come from samples that the user did not give
        self._timer = LocalTimer.for_target(job, writer.settings, split)

    def run(self, plain: Recipe, may_be_dynamic: bool) -> Build | None:
        """Return the build of `plain` if it will do, and else the best that a search finds."""
        if not self._grader.outputs:
            return None
        chosen = self._candidates.get(plain)
        is_slow = self._is_slow(chosen)
        if is_slow or chosen.grade.cautious_snr_db < GOAL_DB:
            chosen = self._search(is_slow or not may_be_dynamic)
        if chosen.grade.worst_snr_db <= -SNR_LIMIT_DB:  # NaN, which real inputs may well not cause
            return None
        kinds = "; ".join(dict.fromkeys(self._samples.notes.synthesized)) or "no input"
        remark = f"auto measured its choices on synthetic samples ({kinds}), and kept activations float"
        remarks = [remark] if self._samples.are_synthetic else []
        if self._timer:
            remarks += self._timer.remarks(chosen.built.graph)
        return replace(chosen.built, remarks=tuple(remarks), measured_on=self._split)

    def _is_slow(self, candidate: Candidate) -> bool:
        return self._timer is not None and self._timer.is_slow(candidate.built.graph)

    def _search(self, is_slow: bool) -> Candidate:
        """Probe the op groups, and correct the estimates by attempts. Return the smallest that meets the goal.

        `is_slow` says that dynamic ops were timed, and are slower than float.
        """
        space = Space(self._job, self._writer, (STATIC_8, WEIGHTS_8, DYNAMIC_8, FLOAT16), ())
        is_allowed = space.problem.is_allowed & ~space.marks(STATIC_8)
        is_allowed |= ~is_allowed.any(1, keepdims=True) & space.marks(WEIGHTS_8)
        problem = replace(space.problem, is_allowed=is_allowed)
        if is_slow:
            problem = problem.without(space.marks(DYNAMIC_8))
        problem = with_noise(space, problem, self._grader.outputs, self._split.fit_subset, space.effort.auto_probing)
        problem.costs[:, space.precisions.index(FLOAT16), NOISE] = 0  # it is nothing beside that of any int8 layer
        int8_bytes = max(problem.cost(problem.uniform(0))[BYTES], 1)
        aim = problem.prices(size=1 / int8_bytes, seconds=_TIME_PRICE / (space.float_seconds or 1))
        attempts = []
        for _ in range(space.effort.auto_attempts + 1):
            noise = problem.prices(noise=1 / _GOAL_NOISE)
            assignment = problem.best_within(aim, noise, lambda cost: bool((cost[NOISE] <= _GOAL_NOISE).all()))
            attempt = self._candidates.get(self._recipe(space, assignment))
            is_near = -_MARGIN_DB <= attempt.grade.cautious_snr_db - GOAL_DB <= _SURPLUS_DB
            is_known = attempt in attempts
            attempts.append(attempt)
            if is_near or is_known:
                break
            measured_db = np.minimum(attempt.grade.cautious_qualities, _AMPLE_DB)
            problem = problem.corrected(assignment, np.power(10, -measured_db / 10))
        best = max(attempts, key=_merit)
        return self._search(is_slow=True) if not is_slow and self._is_slow(best) else best

    def _recipe(self, space: Space, assignment: Assignment) -> Recipe:
        wanted = {}
        for group, choice in zip(space.groups, assignment, strict=True):
            for op in group.members:
                precision = space.precision_of(op, choice)
                if precision in (DYNAMIC_8, FLOAT16) and has_any_weights(space.graph, op):
                    wanted[op.origin] = precision, _TOO_NOISY if precision is FLOAT16 else ""
        return self._writer.of_weights(wanted)


def _merit(candidate: Candidate) -> tuple[float, int]:
    """Rank candidates by their worst output until that is near the goal, and then by their size."""
    return min(candidate.grade.cautious_snr_db, GOAL_DB - _MARGIN_DB), -candidate.bytes
