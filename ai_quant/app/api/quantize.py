"""Quantize a model or a container, and write the result."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ai_quant.app.api.delivery import Write, deliver
from ai_quant.app.api.inputs import guarding_inputs, read_recipe, recipe_and_data
from ai_quant.app.api.torch_input import converted_with
from ai_quant.app.api.writing import write_checked
from ai_quant.app.report.report import Report
from ai_quant.app.report.result import QuantizationResult
from ai_quant.app.report.scales import scales_json
from ai_quant.base.files import PathLike, check_destinations, write_json
from ai_quant.data.samples import DataLike
from ai_quant.errors import OutputError
from ai_quant.evaluation.blame import blaming_damage
from ai_quant.litert.model.file_names import check_model_name
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.calibration.statistics import StatisticsLike
from ai_quant.pipeline.job import Job
from ai_quant.recipes.library import AUTO, RecipeLike
from ai_quant.recipes.rules import Recipe
from ai_quant.search.resolve import first_accepted

if TYPE_CHECKING:
    from ai_quant.language.text import Text


def quantize(
    model: ModelLike,
    recipe: RecipeLike | None = AUTO,
    data: DataLike | None = None,
    *,
    stats: StatisticsLike | None = None,
    strict: bool = False,
    output: PathLike | None = None,
    overwrite: bool = False,
    export_scales: PathLike | None = None,
    **settings: Any,
) -> QuantizationResult:
    """Quantize a .tflite model or a .litertlm container, given as a path or bytes, and check the result in LiteRT.

    `recipe` is a built-in name, a path or JSON values. Static recipes calibrate on `data`, unless `stats`
    are given. With `output` the model is written straight there, and with `export_scales` all its scales are, as JSON
    that loads as `overrides`. `settings` are the keys of a recipe's object form, such as `target="ethos-u"` or
    `io="uint8,float"`.
    """
    recipe, data = recipe_and_data(recipe, data)
    with guarding_inputs(data, stats):
        model, data = converted_with(model, data)
        source = ModelSource.open_whole(model)
        if source.is_container:
            from ai_quant.app.api.containers import ContainerJob

            container_job = ContainerJob(source, recipe, data, stats, settings)
            check_destinations([output], overwrite)
            check_model_name(output, source.suffix)
            if export_scales is not None:
                raise OutputError(f'{source.name}: scales are exported for one model; end the path with "#MODEL_TYPE"')
            write: Write = partial(container_job.write, partial(quantize_section, strict=strict))
        else:
            loaded = read_recipe(recipe, settings)
            check_destinations([export_scales, output], overwrite)
            check_model_name(output, source.suffix)
            job = Job.for_recipe(source, loaded, data, stats, strict)
            write = model_writer(job, loaded, export_scales, overwrite)
        return deliver(write, output, overwrite, source.suffix, QuantizationResult)


def model_writer(job: Job, recipe: Recipe, export_scales: PathLike | None = None, overwrite: bool = False) -> Write:
    """Return what builds, writes and checks a model that stands alone."""

    def write(path: Path) -> tuple[Any, Report]:
        built, report = _write(job, recipe, path)
        if job.text:
            from ai_quant.app.api.language import with_language_check

            report = with_language_check(report, job.text, path)
        if export_scales is not None:
            write_json(export_scales, scales_json(built.plan), overwrite)
        return built.recipe.to_json(), report

    return write


def quantize_section(
    source: ModelSource,
    recipe: Recipe,
    data: DataLike | None,
    *,
    stats: StatisticsLike | None,
    output: Path,
    strict: bool = False,
    text: "Text | None" = None,
) -> tuple[Any, Report]:
    """Write one model of a container. Its text is checked later, when the other sections are written too."""
    job = replace(Job.for_recipe(source, recipe, data, stats, strict), given_text=text)
    built, report = _write(job, recipe, output)
    return built.recipe.to_json(), report


def _write(job: Job, recipe: Recipe, path: Path) -> tuple[Build, Report]:
    with blaming_damage(job.source):
        return first_accepted(job, recipe, lambda built: (built, write_checked(job, built, path)))
