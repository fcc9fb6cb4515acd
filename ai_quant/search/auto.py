"""The `auto` recipe: as much int8 as keeps the outputs close and the model no slower than float."""

from dataclasses import replace
from itertools import islice

from ai_quant.data.held_out import FEW_UNSEEN, ONE_IN
from ai_quant.errors import InterpreterError
from ai_quant.evaluation.check import LARGE_MODEL_BYTES
from ai_quant.job import Job
from ai_quant.params.given_ranges import has_own_ranges
from ai_quant.passes.simplify import fold_and_fuse
from ai_quant.pipeline import Build
from ai_quant.recipes.precisions import DYNAMIC_8, without_data
from ai_quant.recipes.rules import Recipe
from ai_quant.search.effort import steps_of
from ai_quant.search.op_groups import has_weights
from ai_quant.search.recipes import RecipeWriter

TITLE = "auto"
_FEWEST_TO_HOLD_OUT = FEW_UNSEEN * ONE_IN  # samples; a quarter of fewer would tell too little to choose by


def choose_rules(job: Job, recipe: Recipe) -> Recipe | Build:
    """Return the recipe with the rules that `auto` chooses. If it measured candidates, return the best one's build."""
    writer = RecipeWriter(job, recipe, TITLE)
    settings = recipe.settings
    if not (job.has_ranges or settings.target.integer_only):
        return _without_real_samples(job, writer)
    # Whoever trained a model for int8, or gave it scales or kernels, wants it static.
    if not job.is_calibrated or has_own_ranges(job.expanded) or settings.overrides or settings.custom_ops:
        return writer.all_int8
    is_for_cpu = settings.cost is not None and not settings.has_integer_io
    if is_for_cpu and job.samples and job.samples.are_synthetic and not settings.recovery:
        return _without_real_samples(job, writer)
    from ai_quant.search.mixed_precision import MixedPrecisionSearch

    if job.samples is None or job.source.size > LARGE_MODEL_BYTES:
        return MixedPrecisionSearch(job, writer, ()).unmeasured()
    try:
        return _measured(job, recipe)
    except InterpreterError:  # as for a form that is only for export
        return writer.all_int8


def _measured(job: Job, recipe: Recipe) -> Build:
    """Search, and judge the candidates on held-out samples unless the user says otherwise or those cannot be spared."""
    from ai_quant.search.mixed_precision import MixedPrecisionSearch

    assert job.samples
    count = sum(1 for _ in islice(job.samples, _FEWEST_TO_HOLD_OUT))
    can_spare = count == _FEWEST_TO_HOLD_OUT and not job.samples.has_state
    if recipe.settings.hold_out is None and can_spare and job.given_statistics is None and job.text is None:
        job = job.with_hold_out(True)
        recipe = replace(recipe, settings=replace(recipe.settings, hold_out=True))
    search = MixedPrecisionSearch(job, RecipeWriter(job, recipe, TITLE), steps_of(recipe.settings))
    return replace(search.measured(), samples=job.samples)


def _without_real_samples(job: Job, writer: RecipeWriter) -> Recipe | Build:
    plain = _int8_weights(job, writer)
    if job.source.size > LARGE_MODEL_BYTES or writer.settings.recovery:
        return plain
    from ai_quant.search.without_data import measure_weights

    return measure_weights(job, writer, plain)


def _int8_weights(job: Job, writer: RecipeWriter) -> Recipe:
    """Return the recipe with int8 weights throughout, in dynamic ops where those are faster and safe."""
    graph = fold_and_fuse(job.expanded, writer.of_rules().match(job.original))
    cpu = writer.settings.cpu_kind
    dynamic = {}
    for op in graph.ops():
        if has_weights(op) and writer.precision_of(graph, op, without_data(graph, op, cpu)) is DYNAMIC_8:
            dynamic[op.origin] = DYNAMIC_8, ""
    return writer.of_weights(dynamic)
