"""`auto` without real samples: int8 weights, less those that synthetic samples show to need more precision.

Activations stay float. Synthetic samples never show what a model looks for, so ranges from them could clip its very
answers, and a wrong guess at the range of an input would clip everything. The noise of weights carries over well.
"""

from dataclasses import replace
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
from ai_quant.search.auto_search import GOAL_DB, AutoSearch
from ai_quant.search.candidates import Candidates
from ai_quant.search.effort import effort_of
from ai_quant.search.measuring import CandidateEvaluator
from ai_quant.search.op_groups import has_any_weights
from ai_quant.search.problem import Assignment
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.space import SearchSpace
from ai_quant.search.timing import is_slow, timing_remarks

_LEAST_SAMPLES = 8  # with fewer, a measurement says too little


def measure_weights(job: Job, writer: RecipeWriter, plain: Recipe, may_be_dynamic: bool) -> Recipe | Build:
    """Return the best build on the job's samples or on synthetic ones, or else `plain`, with all weights int8."""
    # Nothing is fitted to the user's samples, so the search can leave most of them to the verdict.
    measuring = job.split(not job.samples.are_synthetic) if job.samples else _synthetic_split(job, writer)
    if measuring is None:
        return plain
    try:
        return _measured(job, measuring, writer, plain, may_be_dynamic) or plain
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


def _measured(job: Job, split: Split, writer: RecipeWriter, plain: Recipe, may_be_dynamic: bool) -> Build | None:
    """Return the build of `plain` if it will do, and else the best that a search finds."""
    is_real = not split.samples.are_synthetic
    judged = split.validation
    evaluator = CandidateEvaluator(job, lambda: judged.samples, task=writer.settings.task, by_task=is_real)
    if not evaluator.outputs:
        return None
    candidates = Candidates(job, evaluator)  # they get no range from samples that the user did not give
    chosen = candidates.get(plain)
    was_slow = is_slow(chosen)
    if was_slow or chosen.quality.cautious_db < GOAL_DB:
        space = SearchSpace(job, writer.on(split), (STATIC_8, WEIGHTS_8, DYNAMIC_8, FLOAT16), ())
        barred = space.marks(STATIC_8) if may_be_dynamic and not was_slow else space.marks(STATIC_8, DYNAMIC_8)
        is_allowed = space.problem.is_allowed & ~barred
        is_allowed |= ~is_allowed.any(1, keepdims=True) & space.marks(WEIGHTS_8)
        write = partial(_weights_recipe, space, writer)
        search = AutoSearch(space, replace(space.problem, is_allowed=is_allowed), write, np.inf)
        if chosen.quality.cautious_db >= GOAL_DB:  # probes go by SNR, which may overstate what the task loses
            chosen = candidates.get(search.unmeasured(()))
        if chosen.quality.cautious_db < GOAL_DB:
            chosen = search.measured(candidates, ())
    if chosen.quality.worst_snr_db <= -SNR_LIMIT_DB:  # NaN, which real inputs may well not cause
        return None
    kinds = "; ".join(dict.fromkeys(split.samples.notes.synthesized)) or "no input"
    remark = f"auto measured its choices on synthetic samples ({kinds}), and kept activations float"
    remarks = (*[remark] * split.samples.are_synthetic, *timing_remarks(chosen))
    return replace(chosen.built, remarks=remarks, measured_on=split, chosen_by=judged.places)


def _weights_recipe(
    space: SearchSpace, writer: RecipeWriter, assignment: Assignment, _: tuple[str, ...], reasons: dict[int, str]
) -> Recipe:
    wanted = {}
    for index, (group, choice) in enumerate(zip(space.groups, assignment, strict=True)):
        for op in group.members:
            precision = space.precision_of(op, choice)
            if precision in (DYNAMIC_8, FLOAT16) and has_any_weights(space.graph, op):
                wanted[op.origin] = precision, reasons[index] if precision is FLOAT16 else ""
    return writer.of_weights(wanted)
