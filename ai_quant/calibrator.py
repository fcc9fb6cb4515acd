"""Calibrate a few samples at a time, as in litert-quantizer. Ranges are true minima and maxima."""

import enum
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.app.api.inputs import guarding_inputs
from ai_quant.base.files import PathLike
from ai_quant.base.input_files import InputFiles
from ai_quant.data.samples import DataLike, Samples
from ai_quant.errors import DataError, QuantizationWarning
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.litert.runtime.session import make_interpreter
from ai_quant.pipeline.calibration.observe import Observer
from ai_quant.pipeline.calibration.provenance import weights_id
from ai_quant.pipeline.calibration.statistics import Provenance, Statistics, StatisticsLike
from ai_quant.pipeline.collector import Collector
from ai_quant.pipeline.job import Job
from ai_quant.recipe_manager import RecipeManager
from ai_quant.recipes.rules import Recipe
from ai_quant.utils.qsv_utils import QsvUpdate, min_max_update

_NUMBER = re.compile(r"-?[0-9][0-9.e+-]*")


class CalibrationMode(enum.Enum):
    """Whether statistics are kept. The two calibrating modes do the same here."""

    INFERENCE = 1
    CALIBRATION_PRESERVE_ALL_TENSORS = 2
    CALIBRATION_PROFILER_BASED = 3
    CALIBRATION = CALIBRATION_PRESERVE_ALL_TENSORS


class Calibrator:
    """Statistics that grow call by call.

    `qsv_update_func(old, new)` folds each sample's extremes into a tensor's statistics.
    """

    def __init__(
        self,
        float_tflite: ModelLike | ModelSource,
        num_threads: int = 16,
        mode: CalibrationMode = CalibrationMode.CALIBRATION_PRESERVE_ALL_TENSORS,
        qsv_update_func: QsvUpdate = min_max_update,
    ) -> None:
        self._inputs = InputFiles()
        with self._inputs.recording():
            self._job = Job(ModelSource.open(float_tflite))
        self._recipe = Recipe()
        self._signatures = self._job.original.signatures
        self._mode = mode
        self._update = qsv_update_func
        self._statistics = Statistics()
        self._outputs: list[Feed] = []
        self._observer: Observer | None = None
        self._warned: set[str] = set()
        self._loaded = Provenance()
        self._is_synthetic = False
        self._doubts: tuple[str, ...] | None = None

    def calibrate(
        self,
        calibration_dataset: DataLike,
        model_recipe_manager: RecipeManager | None = None,
        cache_output: bool = False,
    ) -> None:
        """Add the samples' ranges to the statistics. What deserves a look in the data is a `QuantizationWarning`."""
        if model_recipe_manager:
            self._use_recipe(model_recipe_manager.recipe)
            self._inputs.add(model_recipe_manager.inputs)
        with self._inputs.recording(), guarding_inputs(calibration_dataset):
            samples = Samples(self._job.original, calibration_dataset, self._job.state, self._job.settings.trust_data)
            if isinstance(calibration_dataset, str | os.PathLike):  # scripts for litert-quantizer pass arrays
                samples.refuse_if_guessed()
                samples.refuse_if_wrong()
            self._observe(samples, cache_output)
            samples.refuse_if_guessed()
        self._is_synthetic |= bool(samples.notes.synthesized)
        # One call may well hold only silence, so a doubt stays on record if no call is free of them.
        self._doubts = tuple(samples.doubts) if self._doubts != () else ()
        # A script may call this once for each sample, and hear the same with other numbers each time.
        kinds = {message: _NUMBER.sub("", message) for message in samples.warnings}
        for message, kind in kinds.items():
            if kind not in self._warned:
                warnings.warn(message, QuantizationWarning, stacklevel=2)
        self._warned.update(kinds.values())

    def get_model_qsvs(self) -> dict[str, Any]:
        return dict(self._statistics)

    def get_cached_output(self) -> list[Feed]:
        return self._outputs

    def clear_cached_output(self) -> None:
        self._outputs = []

    def reset_model_qsvs(self) -> None:
        self.load_model_qsvs({})

    def load_model_qsvs(self, model_qsvs: StatisticsLike) -> None:
        """Go on from saved statistics. They may be saved to the same file again, as all of them are kept."""
        self._statistics = Statistics.load(model_qsvs)
        self._loaded = self._statistics.provenance
        self._is_synthetic = False
        self._doubts = None

    def save_calibration_result(self, file_path: PathLike, extra_metadata: Mapping[str, Any] | None = None) -> None:
        # Loaded statistics keep their ids, so that those of another model do not pass for this one's.
        model_id = self._statistics.model_id or self._job.source.fingerprint
        own_id = weights_id(self._job.original) if model_id == self._job.source.fingerprint else None
        provenance = Provenance(
            self._loaded.weights_id or own_id,
            self._loaded.is_synthetic or self._is_synthetic,
            self._loaded.doubts + (self._doubts or ()),
        )
        statistics = replace(self._statistics, model_id=model_id, inputs=tuple(self._inputs), provenance=provenance)
        current = {"num_samples_calibrated": statistics.sample_count, "model_id": statistics.model_id}
        metadata = {**statistics.metadata, **current, **(extra_metadata or {})}
        statistics.save(file_path, metadata, overwrite=True)  # as litert-quantizer does

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {s.key: {"inputs": sorted(s.inputs), "outputs": sorted(s.outputs)} for s in self._signatures}

    def _use_recipe(self, recipe: Recipe) -> None:
        if recipe is not self._recipe:
            self._recipe = recipe
            self._job = replace(self._job, settings=recipe.settings.for_calibration())
            self._observer = None

    def _observe(self, samples: Samples, cache_output: bool) -> None:
        if self._observer is None:
            self._observer = Collector(self._job, None).observer(self._recipe.match(self._job.original))
        observer = self._observer
        observer.forget()
        if self._recipe.reads_hessians and self._mode is not CalibrationMode.INFERENCE:
            rules = self._recipe.match(self._job.original)
            hessians = Collector(self._job, None).hessians(rules, samples.replayable(), layerwise=True)
            self._statistics = self._statistics.with_extras(hessians)
        for key, feed in samples:
            outputs = observer.run(key, feed)
            if cache_output:
                self._outputs.append(outputs)
            if self._update is not min_max_update:
                self._fold_in(observer)
        self._fold_in(observer)

    def _fold_in(self, observer: Observer) -> None:
        """Move what the observer has seen into the statistics."""
        old = self._statistics
        new = observer.statistics()
        observer.forget()
        if self._mode is CalibrationMode.INFERENCE:
            return
        self._statistics = old.merge(new)
        if self._update is not min_max_update:
            updated = Statistics.load({name: self._update(old[name], new[name]) for name in new if name in old})
            self._statistics = self._statistics.with_ranges(updated.ranges)


class CalibrationInterpreter:
    """An interpreter for a user's own inference loop, which calibrates on what passes through it."""

    def __init__(
        self,
        model_path: ModelLike,
        mode: CalibrationMode = CalibrationMode.INFERENCE,
        qsv_update_func: QsvUpdate = min_max_update,
    ) -> None:
        self._source = ModelSource.open(model_path)
        self._mode = mode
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
    """The callable that runs one signature of a `CalibrationInterpreter`."""

    def __init__(self, calibrator: Calibrator, signature_key: str | None, details: Any) -> None:
        self._calibrator = calibrator
        self._key = signature_key
        self.get_input_details: Callable[[], Any] = details.get_input_details
        self.get_output_details: Callable[[], Any] = details.get_output_details

    def __call__(self, **inputs: np.ndarray) -> Feed:
        self._calibrator.calibrate({self._key: [inputs]}, cache_output=True)
        return self._calibrator.get_cached_output().pop()
