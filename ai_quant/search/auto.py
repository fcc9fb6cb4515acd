"""The `auto` recipe: as much int8 as keeps the outputs close and the model no slower than float."""

from ai_quant.errors import InterpreterError
from ai_quant.evaluation.check import LARGE_MODEL_BYTES
from ai_quant.job import Job
from ai_quant.params.given_ranges import has_own_ranges
from ai_quant.passes.simplify import fold_and_fuse
from ai_quant.pipeline import Build
from ai_quant.recipes.precisions import DYNAMIC_8, WEIGHTS_8, exact_rules, without_data
from ai_quant.recipes.rules import ALL_OPS, Recipe
from ai_quant.search.effort import steps_of
from ai_quant.search.op_groups import has_weights
from ai_quant.search.recipes import RecipeWriter

TITLE = "auto"


def choose_rules(job: Job, recipe: Recipe) -> Recipe | Build:
    """Return the recipe with the rules that `auto` chooses. If it measured candidates, return the best one's build."""
    writer = RecipeWriter(job, recipe, TITLE)
    settings = recipe.settings
    if not (job.has_ranges or settings.target.integer_only):
        return _without_data(job, writer)
    # Whoever trained a model for int8, or gave it scales or kernels, wants it static.
    if not job.is_calibrated or has_own_ranges(job.expanded) or settings.overrides or settings.custom_ops:
        return writer.all_int8
    from ai_quant.search.mixed_precision import MixedPrecisionSearch

    if job.samples is None or job.source.size > LARGE_MODEL_BYTES:
        return MixedPrecisionSearch(job, writer, ()).unmeasured()
    try:
        return MixedPrecisionSearch(job, writer, steps_of(settings)).measured()
    except InterpreterError:  # as for a form that is only for export
        return writer.all_int8


def _without_data(job: Job, writer: RecipeWriter) -> Recipe:
    """Return the recipe with int8 weights throughout, in dynamic ops where those are faster."""
    graph = fold_and_fuse(job.expanded, writer.of_rules().match(job.original))
    cpu = writer.settings.cpu_kind
    dynamic = {}
    for op in graph.ops():
        if has_weights(op) and without_data(graph, op, cpu).for_kind(op.kind) is DYNAMIC_8:
            dynamic[op.origin] = DYNAMIC_8, ""
    return writer.of_rules(WEIGHTS_8.rule(".*", ALL_OPS, TITLE), *exact_rules(job.original, dynamic, TITLE))
