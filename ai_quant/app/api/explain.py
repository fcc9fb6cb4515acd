"""Show what `quantize` would do, without writing a model."""

from typing import Any

from ai_quant.app.api.explaining import explain_recipe, recipe_json
from ai_quant.app.api.inputs import guarding_inputs, recipe_and_data
from ai_quant.app.api.model_file import open_file
from ai_quant.app.api.torch_input import converted_with
from ai_quant.app.report.explanation import Explanation
from ai_quant.app.report.sections import explanation_of, section_results
from ai_quant.base.files import PathLike, check_destinations, write_json
from ai_quant.data.samples import DataLike
from ai_quant.evaluation.blame import blaming_damage
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.pipeline.calibration.statistics import StatisticsLike
from ai_quant.recipes.library import AUTO, RecipeLike


def explain(
    model: ModelLike,
    recipe: RecipeLike | None = AUTO,
    data: DataLike | None = None,
    *,
    stats: StatisticsLike | None = None,
    strict: bool = False,
    save_recipe: PathLike | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Explanation:
    """Return what `quantize` would do to each op, and why. Without data, a static recipe shows its rules alone.

    `save_recipe` takes the explicit recipe, with which `quantize` gives that model and needs no search.
    """
    recipe, data = recipe_and_data(recipe, data)
    with guarding_inputs(data, stats):
        model, data = converted_with(model, data)
        source = ModelSource.open_whole(model)
        with blaming_damage(source):
            file = open_file(source, recipe, data, stats, settings, strict)
        check_destinations([save_recipe], overwrite)
        explanations, recipes = {}, {}
        for part in file.parts:
            with blaming_damage(part.job.source):
                explanations[part.section], recipes[part] = explain_recipe(part.job, part.recipe)
        if save_recipe is not None:
            write_json(save_recipe, recipe_json(file, recipes), overwrite)
    if not source.is_container:
        return explanations[None]
    return explanation_of(source, section_results(source, explanations, file.notes), file.warnings)
