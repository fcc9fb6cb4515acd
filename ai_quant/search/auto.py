"""The `auto` recipe: as much int8 as keeps the outputs close and the model no slower than float."""

from ai_quant.base import text
from ai_quant.errors import NothingToQuantizeError
from ai_quant.litert.model.writer import size_of
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, STATIC_8, WEIGHTS_8, Precision
from ai_quant.recipes.rules import ALL_OPS, Recipe
from ai_quant.search.op_groups import has_weights
from ai_quant.search.recipes import RecipeWriter

TITLE = "auto"
_SCALES_BYTES = 1 << 15  # by which a model with next to no weights may grow, which nobody notices
_BOLDEST_FIRST = (STATIC_8, DYNAMIC_8, WEIGHTS_8, FLOAT16)


def fallbacks(job: Job, recipe: Recipe) -> tuple[Precision, ...]:
    """Return the boldest precision that each try may use. The next try follows if LiteRT refuses a form."""
    if not recipe.is_auto or recipe.settings.target.integer_only or recipe.settings.has_integer_io:
        return (STATIC_8,)
    return _BOLDEST_FIRST if job.has_ranges else _BOLDEST_FIRST[1:]


def choose_rules(job: Job, recipe: Recipe, boldest: Precision = STATIC_8) -> Recipe | Build:
    """Return the recipe with the rules that `auto` chooses. If it measured candidates, return the best one's build."""
    writer = RecipeWriter(job, recipe, TITLE)
    settings = recipe.settings
    if boldest is FLOAT16:
        return writer.of_rules(FLOAT16.rule(".*", ALL_OPS, TITLE))
    if boldest is not STATIC_8:
        writer.pinned = set()
        return _with_float_activations(job, writer, may_be_dynamic=boldest is DYNAMIC_8)
    layers = {op.origin for op in job.expanded.ops() if has_weights(op)}
    if settings.export_only or (writer.pinned and layers <= writer.pinned):
        return writer.all_int8 if job.has_ranges else writer.int8_weights()
    if not job.is_calibrated:
        return writer.all_int8 if settings.target.integer_only else _with_float_activations(job, writer)
    is_for_cpu = settings.cost is not None and not settings.has_integer_io
    if is_for_cpu and job.samples and (job.samples.are_synthetic or job.samples.guess) and not settings.recovery:
        return _with_float_activations(job, writer)
    job.refuse_guessed_ranges()
    from ai_quant.search.with_data import choose_with_data

    return choose_with_data(job, recipe, TITLE)


def _with_float_activations(job: Job, writer: RecipeWriter, may_be_dynamic: bool = True) -> Recipe | Build:
    plain = writer.int8_weights(may_be_dynamic)
    if writer.settings.recovery:
        return plain
    from ai_quant.search.without_data import measure_weights

    chosen = measure_weights(job, writer, plain, may_be_dynamic)
    is_free = writer.settings.cost is not None and not writer.settings.has_integer_io and not writer.pinned
    if is_free and isinstance(chosen, Build) and (size := size_of(chosen.graph)) > job.source.size + _SCALES_BYTES:
        raise NothingToQuantizeError(
            f"{job.source.name}: nothing to gain, as the file would grow from {text.size(job.source.size)} to "
            f"{text.size(size)} (its weights are sparse or compressed already); keep it, or name a recipe with -r"
        )
    return chosen
