"""Calibration a few samples at a time, as in the peer. Ranges are true minima and maxima."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.base.files import PathLike, check_destination
from ai_quant.base.input_files import paths_among
from ai_quant.calibration.observe import Observer
from ai_quant.calibration.statistics import Statistics, StatisticsLike
from ai_quant.data.samples import DataLike, Samples
from ai_quant.errors import DataError
from ai_quant.job import Job
from ai_quant.model.calls import Feed
from ai_quant.model.source import ModelLike, ModelSource
from ai_quant.recipe_manager import RecipeManager
from ai_quant.recipes.rules import Recipe
from ai_quant.runtime.session import make_interpreter
from ai_quant.utils.qsv_utils import QsvUpdate, min_max_update


class CalibrationMode(enum.Enum):
    """The two calibrating modes do the same here."""

    INFERENCE = 1
    CALIBRATION_PRESERVE_ALL_TENSORS = 2
    CALIBRATION_PROFILER_BASED = 3
    CALIBRATION = CALIBRATION_PRESERVE_ALL_TENSORS


class Calibrator:
    """`qsv_update_func(old, new)` folds each sample's extremes into a tensor's statistics."""

    def __init__(
        self,
        float_tflite: ModelLike | ModelSource,
        num_threads: int = 16,
        mode: CalibrationMode = CalibrationMode.CALIBRATION_PRESERVE_ALL_TENSORS,
        qsv_update_func: QsvUpdate = min_max_update,
    ) -> None:
        self._job = Job(ModelSource.open(float_tflite))
        self._recipe = Recipe()
        self._inputs = paths_among(self._job.source.origin)
        self._signatures = self._job.original.signatures
        self._mode, self._update = mode, qsv_update_func
        self._statistics = Statistics()
        self._outputs: list[Feed] = []
        self._observer: Observer | None = None

    def calibrate(
        self,
        calibration_dataset: DataLike,
        model_recipe_manager: RecipeManager | None = None,
        cache_output: bool = False,
    ) -> None:
        if model_recipe_manager and model_recipe_manager.recipe is not self._recipe:
            self._recipe = model_recipe_manager.recipe
            self._job = replace(self._job, settings=self._recipe.settings)
            self._observer = None
        observer = self._observer = self._observer or self._job.observer(self._recipe.match(self._job.original))
        observer.forget()
        self._inputs += paths_among(calibration_dataset)
        samples = Samples(self._job.original, calibration_dataset, self._job.state)
        if self._recipe.reads_hessians and self._mode is not CalibrationMode.INFERENCE:
            moments = self._job.hessians(self._recipe.match(self._job.original), samples.replayable(), layerwise=True)
            self._statistics = self._statistics.with_extras(moments)
        for key, feed in samples:
            outputs = observer.run(key, feed)
            if cache_output:
                self._outputs.append(outputs)
            if self._update is not min_max_update:
                self._fold_in(observer)
        self._fold_in(observer)

    def get_model_qsvs(self) -> dict[str, Any]:
        return dict(self._statistics)

    def get_cached_output(self) -> list[Feed]:
        return self._outputs

    def clear_cached_output(self) -> None:
        self._outputs = []

    def reset_model_qsvs(self) -> None:
        self._statistics = Statistics()

    def load_model_qsvs(self, model_qsvs: StatisticsLike) -> None:
        self._statistics = Statistics.load(model_qsvs)

    def save_calibration_result(self, file_path: PathLike, extra_metadata: Mapping[str, Any] | None = None) -> None:
        check_destination(file_path, True, self._inputs)
        replace(self._statistics, model_id=self._job.source.fingerprint).save(file_path, extra_metadata)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {s.key: {"inputs": sorted(s.inputs), "outputs": sorted(s.outputs)} for s in self._signatures}

    def _fold_in(self, observer: Observer) -> None:
        old, new = self._statistics, observer.statistics()
        observer.forget()
        if self._mode is CalibrationMode.INFERENCE:
            return
        self._statistics = old.merge(new)
        if self._update is not min_max_update:
            updated = Statistics.load({name: self._update(old[name], new[name]) for name in new if name in old})
            self._statistics = self._statistics.with_ranges(updated.ranges)


class CalibrationInterpreter:
    """Stands in for an interpreter in a user's own inference loop, and calibrates on what passes through."""

    def __init__(
        self,
        model_path: ModelLike,
        mode: CalibrationMode = CalibrationMode.INFERENCE,
        qsv_update_func: QsvUpdate = min_max_update,
    ) -> None:
        self._source, self._mode = ModelSource.open(model_path), mode
        self._calibrator = Calibrator(self._source, mode=mode, qsv_update_func=qsv_update_func)

    def get_signature_runner(self, signature_key: str | None = None) -> "CalibrationSignatureRunner":
        details = make_interpreter(self._source.runnable, False, 1, False).get_signature_runner(signature_key)
        return CalibrationSignatureRunner(self._calibrator, signature_key, details)

    def get_calibration_results(self) -> dict[str, Any]:
        self._require_calibration()
        return self._calibrator.get_model_qsvs()

    def save_calibration_result(self, output_path: PathLike, extra_metadata: Mapping[str, Any] | None = None) -> None:
        self._require_calibration()
        self._calibrator.save_calibration_result(output_path, extra_metadata)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return self._calibrator.get_signature_list()

    def _require_calibration(self) -> None:
        if self._mode is CalibrationMode.INFERENCE:
            raise DataError("an interpreter in INFERENCE mode keeps no statistics; create it with a calibrating mode")


class CalibrationSignatureRunner:
    def __init__(self, calibrator: Calibrator, signature_key: str | None, details: Any) -> None:
        self._calibrator, self._key = calibrator, signature_key
        self.get_input_details: Callable[[], Any] = details.get_input_details
        self.get_output_details: Callable[[], Any] = details.get_output_details

    def __call__(self, **inputs: np.ndarray) -> Feed:
        self._calibrator.calibrate({self._key: [inputs]}, cache_output=True)
        return self._calibrator.get_cached_output().pop()
