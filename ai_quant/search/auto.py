"""The `auto` recipe: as much int8 as keeps the outputs close and the model no slower than float."""

import contextlib
from functools import partial

from ai_quant.errors import InterpreterError
from ai_quant.evaluation.check import LARGE_MODEL_BYTES
from ai_quant.job import Job
from ai_quant.params.given_ranges import has_own_ranges
from ai_quant.passes.simplify import fold_and_fuse
from ai_quant.pipeline import Build
from ai_quant.recipes.precisions import DYNAMIC_8, WEIGHTS_8, exact_rules, without_data
from ai_quant.recipes.rules import ALL_OPS, Recipe
from ai_quant.search.best_recovery import build_explicit
from ai_quant.search.op_groups import has_weights
from ai_quant.search.recipes import RecipeWriter
from ai_quant.targets.latency import cpu_of

TITLE = "auto"


def build_auto(job: Job, recipe: Recipe, plan_only: bool) -> Build:
    writer, settings = RecipeWriter(job, recipe, TITLE), recipe.settings
    build_given = partial(build_explicit, job, plan_only=plan_only)
    if not (job.has_ranges or settings.target.integer_only):
        return build_given(_without_data(job, writer))
    # Whoever trained a model for int8, or gave it scales or kernels, wants it static.
    if not job.is_calibrated or has_own_ranges(job.expanded) or settings.overrides or settings.custom_ops:
        return build_given(writer.all_int8)
    from ai_quant.search.mixed_precision import MixedPrecisionSearch
    from ai_quant.search.space import steps_of

    if job.samples is None or job.source.size > LARGE_MODEL_BYTES:
        return build_given(MixedPrecisionSearch(job, writer, ()).unmeasured())
    with contextlib.suppress(InterpreterError):  # as in a form that is only for export
        return MixedPrecisionSearch(job, writer, steps_of(settings)).measured()
    return build_given(writer.all_int8)


def _without_data(job: Job, writer: RecipeWriter) -> Recipe:
    graph = fold_and_fuse(job.expanded, writer.of_rules().match(job.original))
    layers, cpu = (op for op in graph.ops() if has_weights(op)), cpu_of(writer.settings)
    dynamic = (op for op in layers if without_data(graph, op, cpu).for_kind(op.kind) is DYNAMIC_8)
    rules = exact_rules(job.original, {op.origin: (DYNAMIC_8, "") for op in dynamic}, TITLE)
    return writer.of_rules(WEIGHTS_8.rule(".*", ALL_OPS, TITLE), *rules)
