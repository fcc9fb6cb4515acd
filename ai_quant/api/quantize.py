"""The functions that `ai_quant` exports."""

import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ai_quant.api.explaining import explain_recipe
from ai_quant.api.writing import write_checked
from ai_quant.base.files import PathLike, check_destination, replacing, write_json
from ai_quant.calibration.statistics import Statistics, StatisticsLike
from ai_quant.data.samples import DataLike
from ai_quant.errors import DataError, OutputError, QuantizationWarning
from ai_quant.evaluation.blame import blaming_damage
from ai_quant.job import Job
from ai_quant.model.source import ModelLike, ModelSource
from ai_quant.pipeline import Build
from ai_quant.recipes.library import AUTO, RecipeLike, load_recipe
from ai_quant.recipes.rules import Recipe
from ai_quant.report.explanation import Explanation
from ai_quant.report.report import Report
from ai_quant.report.result import QuantizationResult
from ai_quant.report.scales import scales_json
from ai_quant.search.resolve import resolve

Result = TypeVar("Result", bound=QuantizationResult)


def quantize(
    model: ModelLike,
    recipe: RecipeLike | None = AUTO,
    data: DataLike | None = None,
    *,
    stats: StatisticsLike | None = None,
    io: str | None = None,
    strict: bool = False,
    output: PathLike | None = None,
    overwrite: bool = False,
    export_scales: PathLike | None = None,
    **settings: Any,
) -> QuantizationResult:
    """Quantize a .tflite model or a .litertlm container, given as a path or bytes, and check the result in LiteRT.

    `recipe` is a built-in name, a path or JSON values. Static recipes calibrate on `data`, unless `stats`
    are given. `io` is "float", "int8", "uint8" or "int16". With `output` the model is written straight
    there, and with `export_scales` all its scales are, as JSON that loads as `overrides`. `settings` are the
    keys of a recipe's object form, such as `target="ethos-u"`.
    """
    source = ModelSource.open_whole(model)
    inputs = files_among(source.origin, recipe, data, stats, settings=settings)
    if export_scales is not None:
        check_destination(export_scales, overwrite, inputs)
        if output is not None and Path(output).resolve() == Path(export_scales).resolve():
            raise OutputError(f"{output}: both the model and its scales would go there; give them two paths")
    target = None if output is None else check_destination(output, overwrite, inputs).absolute()
    if source.is_container:
        from ai_quant.api.containers import ContainerJob

        if export_scales is not None:
            raise OutputError(f'{source.name}: scales are exported for one model; end the path with "#MODEL_TYPE"')
        each = partial(quantize, io=io, strict=strict)
        write = partial(ContainerJob(source, recipe, data, stats, settings).write, each)
    else:
        loaded = read_recipe(recipe, io, settings)
        job = Job.for_recipe(source, loaded, data, stats, strict)
        with blaming_damage(source):
            write = partial(_write, job, resolve(job, loaded), export_scales)
    return deliver(write, target, source.suffix, inputs, QuantizationResult)


def files_among(*arguments: Any, settings: Mapping[str, Any]) -> tuple[Path, ...]:
    """Those that are paths, which no output may replace."""
    overrides = settings.get("overrides")
    named = (*arguments, settings.get("target"), *(overrides if isinstance(overrides, list) else [overrides]))
    return tuple(Path(i).absolute() for i in named if isinstance(i, str | os.PathLike))


def deliver(
    write: Callable[[Path], tuple[Any, Report]],
    target: Path | None,
    suffix: str,
    inputs: tuple[Path, ...],
    make: Callable[[Any, Path, Report, tuple[Path, ...]], Result],
) -> Result:
    """Have the model written to `target`, or else to a file that lasts as long as the result."""
    folder = None if target else tempfile.mkdtemp(prefix="ai_quant_")
    try:
        with replacing(path := target or Path(folder or "", f"model{suffix}")) as scratch:
            recipe_used, report = write(scratch)
    except BaseException:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    result = make(recipe_used, path, report, inputs)
    if folder:
        weakref.finalize(result, shutil.rmtree, folder, ignore_errors=True)
    for message in report.warnings:
        warnings.warn(message, QuantizationWarning, stacklevel=3)
    return result


def _write(job: Job, built: Build, export_scales: PathLike | None, path: Path) -> tuple[Any, Report]:
    with blaming_damage(job.source):
        report = write_checked(job, built, path)
    if export_scales is not None:
        write_json(export_scales, scales_json(built.plan))
    return built.recipe.to_json(), report


def explain(
    model: ModelLike,
    recipe: RecipeLike | None = AUTO,
    data: DataLike | None = None,
    *,
    stats: StatisticsLike | None = None,
    io: str | None = None,
    strict: bool = False,
    **settings: Any,
) -> Explanation:
    """What `quantize` would do to each op, and why. Without data, a static recipe shows its rules alone."""
    source = ModelSource.open_whole(model)
    if source.is_container:
        from ai_quant.api.containers import ContainerJob

        return ContainerJob(source, recipe, data, stats, settings).explain(partial(explain, io=io, strict=strict))
    loaded = read_recipe(recipe, io, settings)
    with blaming_damage(source):
        return explain_recipe(Job.for_recipe(source, loaded, data, stats, strict), loaded)


def calibrate(model: ModelLike, data: DataLike, recipe: RecipeLike | None = None, **settings: Any) -> Statistics:
    """The true range of every activation. Of `recipe`, only its settings and registered functions matter.

    For a recipe with GPTQ, OSCAR or the algorithm of llm_wi4, it gives the moments that they read. It then has only
    the ranges of those tensors, unless a rule is static.
    """
    if data is None:
        raise DataError("calibration needs samples; pass data")
    source = ModelSource.open(model)
    loaded = read_recipe(recipe, None, settings)
    job = Job.for_recipe(source, loaded, data)
    with blaming_damage(source):
        statistics = job.statistics_to_save(loaded)
    for message in job.samples.warnings if job.samples else ():
        warnings.warn(message, QuantizationWarning, stacklevel=2)
    return statistics


def read_recipe(recipe: RecipeLike | None, io: str | None, settings: Mapping[str, Any]) -> Recipe:
    """Load a recipe, or `auto` if there is none, with the caller's options in place of its own."""
    return replace(load_recipe(AUTO if recipe is None else recipe, options=settings), io=io)
