"""Collect a model's statistics, to save or to merge."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ai_quant.app.api.inputs import guarding_inputs, read_recipe
from ai_quant.app.api.model_file import open_job
from ai_quant.app.api.programs import program_in
from ai_quant.app.api.torch_input import converted_with
from ai_quant.base.input_files import recorded_inputs
from ai_quant.data.samples import DataLike
from ai_quant.errors import DataError, QuantizationWarning
from ai_quant.evaluation.blame import blaming_damage
from ai_quant.language.model import open_main_model
from ai_quant.litert.model.source import ModelLike
from ai_quant.pipeline.calibration.provenance import provenance_of
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.collector import Collector
from ai_quant.recipes.library import RecipeLike


def calibrate(model: ModelLike, data: DataLike, recipe: RecipeLike | None = None, **settings: Any) -> Statistics:
    """Return the true range of every activation. Of `recipe`, only its settings and registered functions matter.

    For a recipe with GPTQ, OSCAR or the algorithm of llm_wi4, it gives the Hessians that they read. It then has only
    the ranges of those tensors, unless a rule is static. What deserves a look in the data is a `QuantizationWarning`,
    and stays on record in the statistics. Samples that are surely wrong are refused, unless `trust_data` is set.
    """
    statistics, data_warnings = statistics_and_warnings(model, data, recipe, settings)
    for message in data_warnings:
        warnings.warn(message, QuantizationWarning, stacklevel=2)
    return statistics


def statistics_and_warnings(
    model: ModelLike, data: DataLike, recipe: RecipeLike | None, settings: Mapping[str, Any], only_warns: bool = False
) -> tuple[Statistics, tuple[str, ...]]:
    """Calibrate, and return the warnings about the data beside the statistics.

    With `only_warns`, samples that are surely wrong are not refused.
    """
    if data is None:
        raise DataError("calibration needs samples; pass data")
    with guarding_inputs(data):
        model, data = converted_with(model, data)
        source = open_main_model(model)
        loaded = read_recipe(recipe, settings)
        with blaming_damage(source):
            job, _ = open_job(source, loaded, data)
            job.refuse_guessed_ranges()
            statistics = Collector.of(job, job.split(loaded.settings.hold_out)).statistics_to_save(loaded)
        assert job.samples
        job.refuse_guessed_ranges()  # of a stream, which is opened only now
        if not only_warns:
            job.samples.refuse_if_wrong()
        program = program_in(job)
        given = (program and program.items.samples) or job.samples  # recorded calls do not tell what they came from
        provenance = provenance_of(job.original, given)
        return replace(statistics, inputs=recorded_inputs(), provenance=provenance), given.warnings
