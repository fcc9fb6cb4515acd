"""The `Quantizer` of litert-quantizer's API, on top of `ai_quant.quantize`."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec

from ai_quant import algorithm_manager, calibrator, model_validator, qtyping, recipe_manager
from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.app.api.calibrate import statistics_and_warnings
from ai_quant.app.api.quantize import quantize
from ai_quant.app.report.result import QuantizationResult
from ai_quant.base.files import PathLike
from ai_quant.base.input_files import InputFiles
from ai_quant.calibrator import CalibrationMode
from ai_quant.data.samples import DataLike
from ai_quant.errors import ModelError, QuantizationWarning
from ai_quant.litert.model.reader import unpack_tables
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.model_validator import ComparisonResult, ValidationErrorMetric
from ai_quant.pipeline.calibration.statistics import Statistics, StatisticsLike
from ai_quant.qtyping import Path
from ai_quant.recipe_manager import RecipeManager
from ai_quant.recipes.library import DEFAULT_SECTION, RecipeLike, load_sections
from ai_quant.recipes.parsing import load_policy
from ai_quant.recipes.rules import Recipe

# litert-torch reaches the modules among these through this one.
__all__ = [
    "AlgorithmName",
    "Path",
    "QuantizationResult",
    "Quantizer",
    "ValidationErrorMetric",
    "algorithm_manager",
    "calibrator",
    "model_validator",
    "qtyping",
    "recipe_manager",
]


_Parameters = ParamSpec("_Parameters")


def _forwarded(
    method: Callable[Concatenate[RecipeManager, _Parameters], Any],
) -> Callable[Concatenate["Quantizer", _Parameters], Any]:
    """Make a method of `Quantizer`, which a subclass can override, from one of its recipe manager."""

    @functools.wraps(method)
    def forward(self: "Quantizer", /, *arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> Any:
        return method(self._recipe_manager, *arguments, **keywords)

    return forward


class Quantizer:
    """A float model and a recipe, to calibrate, quantize and validate in separate calls."""

    get_quantization_recipe = _forwarded(RecipeManager.get_quantization_recipe)
    update_quantization_recipe = _forwarded(RecipeManager.add_quantization_config)
    add_dynamic_config = _forwarded(RecipeManager.add_dynamic_config)
    add_weight_only_config = _forwarded(RecipeManager.add_weight_only_config)
    add_static_config = _forwarded(RecipeManager.add_static_config)

    def __init__(
        self,
        float_model: ModelLike,
        quantization_recipe: RecipeLike | None = None,
        previous_quantized_model: ModelLike | None = None,
    ) -> None:
        self._inputs = InputFiles()  # of all calls, so that no later call writes over a file that an earlier one read
        with self._inputs.recording():
            source = ModelSource.open_whole(float_model)
        # Each of these refuses now what is not a model.
        self._container = source.container if source.is_container else None
        if not self._container:
            unpack_tables(source)
        # A file is opened afresh for each call. What was converted or given as bytes is kept.
        self._model: Any = source.path.absolute() if source.path and not source.folder else source
        self._name = source.origin.stem if source.origin else "model"
        self._sections: dict[str, Recipe | None] = {}  # by a container's model type; the manager has the default
        self._previous = previous_quantized_model
        self._result: QuantizationResult | None = None
        self._recipe_manager = RecipeManager()
        if quantization_recipe is not None:
            self.load_quantization_recipe(quantization_recipe)

    @property
    def float_model(self) -> bytes:
        return bytes(ModelSource.open_whole(self._model).content)

    @property
    def _float_model(self) -> Any:
        """The model as the schema's `ModelT`, in which litert-torch looks up the tensors of signatures."""
        return unpack_tables(ModelSource.open(self._model))

    @property
    def need_calibration(self) -> bool:
        recipes = [self._recipe_manager.recipe, *self._sections.values()]
        return any(recipe and recipe.needs_calibration for recipe in recipes)

    def load_quantization_recipe(self, recipe: RecipeLike) -> None:
        """Replace all rules with those of `recipe`."""
        with self._inputs.recording():
            if self._container:
                self._sections = load_sections(recipe, self._recipe_manager.recipe.policy)
                recipe = self._sections.pop(DEFAULT_SECTION, None) or Recipe()
            self._recipe_manager.load_quantization_recipe(recipe)

    def load_config_policy(self, filename: PathLike) -> None:
        """Allow min-max only the configs that this JSON policy lists. It applies to this quantizer alone."""
        with self._inputs.recording():
            policy = load_policy(filename)
        self._recipe_manager.recipe = replace(self._recipe_manager.recipe, policy=policy)

    def calibrate(
        self,
        calibration_data: DataLike,
        previous_calibration_result: StatisticsLike | None = None,
        num_threads: int = 16,
        mode: CalibrationMode = CalibrationMode.CALIBRATION_PRESERVE_ALL_TENSORS,
    ) -> dict[str, Any]:
        """Return `{tensor name: {"min": array, "max": array}}`, or nothing if the recipe needs no calibration."""
        recipe = self._recipe_manager.recipe
        self._inputs.add(calibration_data, previous_calibration_result)
        if not (self.need_calibration or recipe.reads_hessians or recipe.is_auto):
            return {}
        # Scripts for litert-quantizer often calibrate on noise, and never on a file.
        only_warns = not isinstance(calibration_data, str | os.PathLike)
        with self._inputs.recording():
            earlier = Statistics.load(previous_calibration_result or {})
            statistics, data_warnings = statistics_and_warnings(self._model, calibration_data, recipe, {}, only_warns)
        for message in data_warnings:
            warnings.warn(message, QuantizationWarning, stacklevel=2)
        return dict(earlier.merge(statistics))

    def quantize(
        self,
        calibration_result: StatisticsLike | None = None,
        serialize_to_path: PathLike | None = None,
        enable_progress_bar: bool | None = None,
        enable_progress_report: bool = True,
    ) -> QuantizationResult:
        """Quantize under the current recipe. A file at `serialize_to_path` is replaced, unless it is an input."""
        default = self._recipe_manager.recipe
        stats = calibration_result or None
        recipe: RecipeLike = default
        if self._sections:
            recipe = {**self._sections, DEFAULT_SECTION: default if default.rules or default.is_auto else None}
        with self._inputs.recording():
            self._result = quantize(
                self._model, recipe, stats=stats, output=serialize_to_path, overwrite=True, allow_inaccurate=True
            )
        if enable_progress_report:
            print(self._result.report)
        return self._result

    def validate(
        self,
        test_data: DataLike | None = None,
        error_metrics: Sequence[ValidationErrorMetric | str] | ValidationErrorMetric | str | None = None,
        use_xnnpack: bool = True,
        num_threads: int = 16,
        validate_output_tensors_only: bool = False,
        save_folder: PathLike | None = None,
        model_name: str | None = None,
    ) -> ComparisonResult:
        """Compare the last result, or else `previous_quantized_model`, with the float model, tensor by tensor."""
        quantized = self._result.path if self._result else self._previous
        if quantized is None:
            raise ModelError("there is no quantized model to validate; call quantize() first")
        # The quantized model is not recorded, since the next `quantize` may write it again.
        self._inputs.add(test_data)
        result = model_validator.compare_model(
            self._model,
            quantized,
            test_data,
            error_metrics,
            None,
            use_xnnpack,
            num_threads,
            validate_output_tensors_only,
        )
        if save_folder is not None:
            with self._inputs.recording():
                result.save(save_folder, model_name or self._name)
        return result
