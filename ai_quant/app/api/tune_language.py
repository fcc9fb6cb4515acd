"""Find the best language model within a size limit, and write it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ai_quant.app.api.delivery import MakeResult
from ai_quant.app.api.inputs import read_recipe
from ai_quant.app.api.model_file import ModelFile, Part, open_file
from ai_quant.app.report.language_tuning import LanguageTuning, LanguageTuningResult, MatrixChoice
from ai_quant.app.report.tuning import TuningResult
from ai_quant.errors import RecipeError
from ai_quant.evaluation.budget import Budget
from ai_quant.language.model import LanguageModel
from ai_quant.language.programs.greedy import Greedy
from ai_quant.language.programs.tune import ChainSearch
from ai_quant.language.text import Text
from ai_quant.language.tune import Choices, FormatSearch, LanguageSearch, precision_of
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.ops.weight_roles import weight_roles
from ai_quant.pipeline.job import Job
from ai_quant.recipes.library import DEFAULT_SECTION
from ai_quant.recipes.rules import Recipe
from ai_quant.search.resolve import usual_recipe


def tune_language_model(
    source: ModelSource, data: Any, budget: Budget, settings: Mapping[str, Any]
) -> tuple[ModelFile, MakeResult[TuningResult]] | None:
    """Return the file with the best recipes and what wraps its result, or None unless it is a decoder on text."""
    recipe = read_recipe(None, settings)
    text = Text.of(LanguageModel.open(source), data, recipe.settings.working_memory)
    if text is None or text.model.decoder.decode is None:
        return None
    if budget.max_bytes is None or budget.max_ram_bytes or budget.bounds_time or recipe.settings.has_integer_io:
        raise RecipeError(
            f"{source.name}: a language model is tuned to a size, and keeps float inputs and outputs; "
            "give --max-size (max_size=), and no --io, --max-ram or --max-latency"
        )
    search = LanguageSearch(text, recipe.sharing_constants() if source.is_container else recipe, source)
    choices = search.run(budget.max_bytes)
    make_result = _result_maker(search, choices, budget)
    recipes = {job.source.selector: search.recipe_for(job, choices) for job in search.jobs}
    if not source.is_container:
        return open_file(source, recipes[source.selector], data, None, {}, text=text), make_result
    container = source.container
    by_type = {s.model_type or DEFAULT_SECTION: recipes.get(container.selector(s)) for s in container.models}
    return open_file(source, by_type, data, None, {}, text=text), make_result


def tune_encoder_decoder(job: Job, recipe: Recipe, budget: Budget) -> tuple[ModelFile, MakeResult[TuningResult]] | None:
    """Return the same for a greedy loop on a CPU whose only budget is a size, or else None."""
    is_for_size = budget.max_bytes is not None and budget == Budget(budget.max_bytes)
    if not (isinstance(job.driver, Greedy) and is_for_size and usual_recipe(job, recipe)):
        return None
    assert budget.max_bytes is not None
    search = ChainSearch(job, job.driver, recipe)
    choices = search.run(budget.max_bytes)
    return ModelFile(job.source, (Part(job, search.recipe_for(job, choices)),)), _result_maker(search, choices, budget)


def _result_maker(search: FormatSearch, choices: Choices, budget: Budget) -> MakeResult[TuningResult]:
    return partial(LanguageTuningResult, LanguageTuning(budget, tuple(_matrix_choices(search, choices))))


def _matrix_choices(search: FormatSearch, choices: Choices) -> list[MatrixChoice]:
    roles = {job: weight_roles(job.original) for job in search.jobs}
    rows = []
    for matrix, chosen in choices.items():
        op = matrix.ops[0]
        name = roles[matrix.job].get(op.origin) or matrix.job.original.label_of(op)
        estimates = {precision_of(own).name: float(f"{kl:.3g}") for own, kl in matrix.estimates.items()}
        rows.append(MatrixChoice(op.title, str(name), precision_of(chosen).name, matrix.size(chosen), estimates))
    return rows
