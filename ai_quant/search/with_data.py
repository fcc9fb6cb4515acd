"""`auto` with samples or statistics: static int8, less the ops that need more precision or would be slower."""

from dataclasses import replace
from functools import partial
from itertools import islice

from ai_quant.data.split import FEW_HELD_OUT, ONE_IN
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, ONE_SCALE, STATIC_8, STATIC_16, WEIGHTS_8, Precision
from ai_quant.recipes.rules import Recipe
from ai_quant.search.auto_search import LEAST_DB, MOST_GROWTH, AutoSearch
from ai_quant.search.candidates import Candidates
from ai_quant.search.effort import steps_of, timely_steps
from ai_quant.search.int8_first import choose_int8_first
from ai_quant.search.measuring import CandidateEvaluator
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.space import SearchSpace
from ai_quant.search.timing import is_slow, timing_remarks
from ai_quant.search.transformers import smoothed_recipe

_FEWEST_TO_HOLD_OUT = FEW_HELD_OUT * ONE_IN  # samples; a quarter of fewer would tell too little to choose by


def choose_with_data(job: Job, recipe: Recipe, title: str) -> Recipe | Build:
    """Return the best candidate's build, or if nothing can be measured, the recipe of the fastest mix."""
    if recipe.settings.hold_out is None and _can_hold_out(job):
        recipe = replace(recipe, settings=replace(recipe.settings, hold_out=True))
    writer = RecipeWriter(job, recipe, title)
    settings, split = writer.settings, writer.split
    steps = steps_of(settings) if split or settings.recovery else ()
    has_floats = settings.target.has_fast_floats or settings.format == "qdq"
    precisions: tuple[Precision, ...]
    precisions = (STATIC_8, WEIGHTS_8, DYNAMIC_8, FLOAT16) if has_floats else (STATIC_8, STATIC_16)
    if settings.target.is_micro and not has_floats:
        precisions += ONE_SCALE
    evaluator = CandidateEvaluator(job, lambda: split.validation.samples, task=settings.task) if split else None
    candidates = Candidates(job, evaluator) if evaluator and evaluator.outputs else None
    smoothed = smoothed_recipe(job.expanded, writer) if candidates else None
    chosen = candidates.get(smoothed) if candidates and smoothed else None
    on_arena: tuple[str, ...] = ()
    if chosen is None or chosen.quality.cautious_db < LEAST_DB or is_slow(chosen):
        if split and not settings.recovery:
            steps = timely_steps(job, split, steps)
        space = SearchSpace(job, writer, precisions, steps if split else ())
        search = AutoSearch(space, space.problem, space.recipe, MOST_GROWTH)
        if candidates is None:
            return search.unmeasured(steps if settings.recovery else ())
        if (settings.target.arena or settings.target.integer_only) and not has_floats:
            chosen, on_arena = choose_int8_first(space, candidates, steps, partial(search.measured, candidates, steps))
        else:
            chosen = search.measured(candidates, steps)
    remark = f"recovery by {', '.join(chosen.steps)}" if chosen.steps else "no step of recovery helps"
    assert split
    highlights = (*timing_remarks(chosen), *on_arena)
    return replace(chosen.built, remarks=(remark,), highlights=highlights, chosen_by=split.validation.places)


def _can_hold_out(job: Job) -> bool:
    if job.samples is None or job.samples.has_state or job.given_statistics is not None or job.driver:
        return False
    return sum(1 for _ in islice(job.samples, _FEWEST_TO_HOLD_OUT)) == _FEWEST_TO_HOLD_OUT
