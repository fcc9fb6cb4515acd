"""Show what `quantize` would do, without writing a model."""

from functools import partial
from typing import Any

from ai_quant.app.api.explaining import explain_recipe
from ai_quant.app.api.inputs import read_recipe, recipe_and_data
from ai_quant.app.api.torch_input import converted_with
from ai_quant.app.report.explanation import Explanation
from ai_quant.data.samples import DataLike
from ai_quant.evaluation.blame import blaming_damage
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.pipeline.calibration.statistics import StatisticsLike
from ai_quant.pipeline.job import Job
from ai_quant.recipes.library import AUTO, RecipeLike


def explain(
    model: ModelLike,
    recipe: RecipeLike | None = AUTO,
    data: DataLike | None = None,
    *,
    stats: StatisticsLike | None = None,
    strict: bool = False,
    **settings: Any,
) -> Explanation:
    """Return what `quantize` would do to each op, and why. Without data, a static recipe shows its rules alone."""
    recipe, data = recipe_and_data(recipe, data)
    model, data = converted_with(model, data)
    source = ModelSource.open_whole(model)
    if source.is_container:
        from ai_quant.app.api.containers import ContainerJob

        explain_model = partial(explain, strict=strict)
        return ContainerJob(source, recipe, data, stats, settings).explain(explain_model)
    loaded = read_recipe(recipe, settings)
    with blaming_damage(source):
        return explain_recipe(Job.for_recipe(source, loaded, data, stats, strict), loaded)
