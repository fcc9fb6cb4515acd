"""`auto` without real samples: int8 weights, less those that synthetic samples show to need more precision.

Activations stay float. Synthetic samples never show what a model looks for, so ranges from them could clip its very
answers, and a wrong guess at the range of an input would clip everything. The noise of weights carries over well.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from absl import logging

from ai_quant.data.samples import Samples
from ai_quant.data.sources.synthetic.source import SyntheticData, usual_count
from ai_quant.data.split import Split
from ai_quant.errors import CrashError, DataError, InterpreterError, PlanError
from ai_quant.evaluation.metrics import SNR_LIMIT_DB
from ai_quant.litert.targets import latency
from ai_quant.pipeline.build import Build, build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, STATIC_8, WEIGHTS_8
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import RECONSTRUCTION_STEPS
from ai_quant.search.auto_search import GOAL_DB, LEAST_DB, AutoSearch
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.effort import effort_of, steps_of, with_steps
from ai_quant.search.measuring import CandidateEvaluator
from ai_quant.search.op_groups import has_any_weights
from ai_quant.search.problem import Assignment
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.space import SearchSpace
from ai_quant.search.timing import is_hungry, is_slow, timing_remarks
from ai_quant.search.transformers import smoothed_recipe

_LEAST_SAMPLES = 8  # with fewer, a measurement says too little
_FITTED_SAMPLES = 16
_LOADED_BYTES_A_SECOND = 512 << 20  # each candidate is written and loaded, which no estimate of a call counts
_SMOOTHING_EFFORT = 8  # times the usual work, which a transformer is worth, as smoothing gains it 3 to 10 dB


def measure_weights(job: Job, writer: RecipeWriter, plain: Recipe, may_be_dynamic: bool) -> Recipe | Build:
    """Return the best build on the job's samples or on synthetic ones, or else `plain`, with all weights int8."""
    effort = effort_of(writer.settings)
    affordable = effort.synthetic_seconds / (latency.CALL_SECONDS + latency.model_seconds(job.original))
    loads_in_time = job.source.size <= effort.synthetic_seconds * _LOADED_BYTES_A_SECOND
    may_search = bool(job.samples) or (affordable >= _LEAST_SAMPLES and loads_in_time)
    may_smooth = may_be_dynamic and affordable * _SMOOTHING_EFFORT >= _LEAST_SAMPLES
    smoothed = smoothed_recipe(job.expanded, writer) if may_smooth else None
    if not (may_search or smoothed):
        return plain
    count = min(max(int(affordable), _LEAST_SAMPLES), usual_count(job.original, effort.synthetic_samples))
    try:
        # Nothing is fitted to the user's samples, so the search can leave most of them to the verdict.
        given = job.split(not job.samples.are_synthetic) if job.samples else None
        split = given or Split(Samples(job.original, SyntheticData(count=count), job.state))
        search = _Search(job, split, writer, min(count, _FITTED_SAMPLES), may_be_dynamic)
        return search.run(smoothed or plain, may_search) or plain
    except CrashError as cause:
        if job.samples:
            raise
        warning = f"auto measured nothing, as the model fails on synthetic samples ({cause.reason}); pass real ones"
        return replace(build(job, plain), warnings=(warning,))
    except (DataError, InterpreterError, PlanError) as cause:
        logging.debug("the model cannot be measured on synthetic samples: %s", cause)
        return plain


@dataclass(frozen=True)
class _Search:
    """Judges on `split`. Layers are fitted to so many other samples, which are synthetic."""

    job: Job
    split: Split
    writer: RecipeWriter
    fitted_samples: int
    may_be_dynamic: bool

    def run(self, first: Recipe, may_go_on: bool) -> Build | None:
        """Return the build of `first` if it will do, and else the best that a search finds."""
        samples, judged = self.split.samples, self.split.validation
        task = self.writer.settings.task
        evaluator = CandidateEvaluator(self.job, lambda: judged.samples, task=task, by_task=not samples.are_synthetic)
        if not evaluator.outputs:
            return None
        candidates = Candidates(self.job, evaluator)  # they get no range from samples that the user did not give
        chosen = candidates.get(self._with_fit(first))
        was_slow = is_slow(chosen)
        is_noisy = chosen.quality.cautious_db < (LEAST_DB if chosen.steps else GOAL_DB)
        if may_go_on and (was_slow or is_noisy or is_hungry(chosen)):
            chosen = self._searched(candidates, self.may_be_dynamic and not was_slow, is_noisy)
        if chosen.quality.worst_snr_db <= -SNR_LIMIT_DB:  # NaN, which real inputs may well not cause
            return None
        kinds = "; ".join(dict.fromkeys(samples.notes.synthesized)) or "no input"
        remarks = (
            *[f"auto measured its choices on synthetic samples ({kinds}), and kept activations float"]
            * samples.are_synthetic,
            *[f"recovery by {', '.join(chosen.steps)}, on other samples, which are synthetic"] * bool(chosen.steps),
        )
        built = replace(chosen.built, remarks=remarks, highlights=timing_remarks(chosen))
        return replace(built, measured_on=self.split, chosen_by=judged.places)

    def _searched(self, candidates: Candidates, may_be_dynamic: bool, is_noisy: bool) -> Candidate:
        space = SearchSpace(self.job, self.writer.on(self.split), (STATIC_8, WEIGHTS_8, DYNAMIC_8, FLOAT16), ())
        barred = space.marks(STATIC_8) if may_be_dynamic else space.marks(STATIC_8, DYNAMIC_8)
        is_allowed = space.problem.is_allowed & ~barred
        is_allowed |= ~is_allowed.any(1, keepdims=True) & space.marks(WEIGHTS_8)
        problem = replace(space.problem, is_allowed=is_allowed)
        steps = tuple(step for step in steps_of(self.writer.settings) if step in RECONSTRUCTION_STEPS)
        search = AutoSearch(space, problem, partial(self._recipe, space), np.inf, seeks_size=True)
        if not is_noisy:  # probes go by SNR, which may overstate what the task loses
            leanest = candidates.get(search.unmeasured(()))
            if leanest.quality.cautious_db >= GOAL_DB and not is_hungry(leanest):
                return leanest
        return search.measured(candidates, steps)

    def _recipe(
        self, space: SearchSpace, assignment: Assignment, steps: tuple[str, ...], reasons: dict[int, str]
    ) -> Recipe:
        wanted = {}
        for index, (group, choice) in enumerate(zip(space.groups, space.tied(assignment), strict=True)):
            for op in group.members:
                precision = space.precision_of(op, choice)
                if precision in (DYNAMIC_8, FLOAT16) and has_any_weights(space.graph, op):
                    wanted[op.origin] = precision, reasons.get(index, "") if precision is FLOAT16 else ""
        return self._with_fit(with_steps(self.writer.of_weights(wanted), steps))

    def _with_fit(self, recipe: Recipe) -> Recipe:
        count = self.fitted_samples if recipe.settings.steps else None
        return replace(recipe, settings=replace(recipe.settings, synthetic_fit=count))
