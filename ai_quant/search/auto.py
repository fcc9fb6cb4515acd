"""The `auto` recipe: as much int8 as keeps the outputs close and the model no slower than float."""

from dataclasses import replace

from ai_quant.pipeline.build import Build, prepare
from ai_quant.pipeline.job import Job
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, STATIC_8, WEIGHTS_8, Precision, without_data
from ai_quant.recipes.rules import ALL_OPS, Recipe
from ai_quant.search.op_groups import has_weights
from ai_quant.search.recipes import RecipeWriter

TITLE = "auto"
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
        return writer.all_int8 if job.has_ranges else _int8_weights(job, writer, True)
    if not job.is_calibrated:
        return writer.all_int8 if settings.target.integer_only else _with_float_activations(job, writer)
    is_for_cpu = settings.cost is not None and not settings.has_integer_io
    if is_for_cpu and job.samples and (job.samples.are_synthetic or job.samples.guess) and not settings.recovery:
        return _with_float_activations(job, writer)
    job.refuse_guessed_ranges()
    from ai_quant.search.with_data import choose_with_data

    return choose_with_data(job, recipe, TITLE)


def _with_float_activations(job: Job, writer: RecipeWriter, may_be_dynamic: bool = True) -> Recipe | Build:
    plain = _int8_weights(job, writer, may_be_dynamic)
    if writer.settings.recovery:
        return plain
    from ai_quant.search.without_data import measure_weights

    return measure_weights(job, writer, plain, may_be_dynamic)


def _int8_weights(job: Job, writer: RecipeWriter, may_be_dynamic: bool) -> Recipe:
    """Return the recipe with int8 weights throughout, in dynamic ops where those are faster and safe."""
    graph = prepare(job, Recipe(settings=replace(writer.settings, recovery=None, io=()))).graph
    cpu = writer.settings.cpu_kind
    wanted = {}
    for op in filter(has_weights, graph.ops()):
        precision = writer.precision_of(graph, op, without_data(graph, op, cpu) if may_be_dynamic else WEIGHTS_8)
        if precision in (DYNAMIC_8, FLOAT16):
            wanted[op.origin] = precision, "" if precision is DYNAMIC_8 else "int8 weights would be wrong on a GPU"
    return writer.of_weights(wanted)
