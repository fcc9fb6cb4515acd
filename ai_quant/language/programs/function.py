"""A user's function as the program of a model, which is judged by what it returns."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ai_quant.base.input_files import record_inputs
from ai_quant.base.progress import track
from ai_quant.data.driven import Driven
from ai_quant.data.items import items_of
from ai_quant.data.samples import MOST_CHECKED, Samples
from ai_quant.errors import DataError
from ai_quant.evaluation.evaluator import Original
from ai_quant.evaluation.exam import Evidence
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.evaluation.tasks.loss import TRANSCRIPT
from ai_quant.evaluation.tasks.meter import OutputFigures
from ai_quant.evaluation.tasks.task import TaskFigures
from ai_quant.evaluation.tasks.variation import VariationMeter
from ai_quant.language.programs.model import Model
from ai_quant.language.programs.program import Items, Program
from ai_quant.language.programs.transcripts import error_rate
from ai_quant.litert.model.calls import Sample
from ai_quant.recipes.settings import Settings


class Function(Program):
    """Text counts by its words and integers as tokens. Real values are set against their variation."""

    def __init__(self, original: Original, driven: Driven, settings: Settings) -> None:
        self._function = driven.function
        if not callable(driven.function):
            raise DataError("Driven: its first argument is no function; pass one that takes the model and an item")
        if isinstance(driven.items, str | os.PathLike):
            items = Items(Samples(original.graph, driven.items, original.state, settings.trust_data))
        else:
            values = list(itertools.islice(items_of(driven.items, "the items"), MOST_CHECKED))
            record_inputs(values)
            items = Items(values)
        if not items.count:
            raise DataError("the items: there is none; give at least one, and a generator that is not used up")
        super().__init__(original, items, settings)

    @contextmanager
    def running(self, model: Model) -> Iterator[Callable[[Any], dict[str, np.ndarray]]]:
        yield partial(self._answer, model)

    def record(self, items: Sequence[Any]) -> list[Sample]:
        if calls := super().record(items):
            return calls
        raise DataError("Driven: its function never calls the model that it is given; call model(signature, ...)")

    def compare(self, models: tuple[Model, Model], items: Sequence[Any], evidence: Evidence) -> Measurement:
        sequences: dict[tuple[str, str], list[tuple[list[Any], list[Any]]]] = {}
        values: dict[str, tuple[ErrorStats, VariationMeter]] = {}
        for number, item in enumerate(track(items, "measuring", "sample")):
            expected, actual = (self._answer(model, item) for model in models)
            for name, wanted in expected.items():
                got = actual.get(name, np.zeros(0))
                if wanted.dtype.kind == "f":
                    meters = ErrorStats(), VariationMeter(np.zeros(0, int), {}, has_channels=False)
                    errors, variation = values.setdefault(name, meters)
                    got = _in_shape(got, wanted.shape)
                    errors.add(wanted, got)
                    variation.add(number, wanted, got)
                else:
                    unit = "word" if wanted.dtype.kind == "U" else "token"
                    sequences.setdefault((name, unit), []).append((wanted.ravel().tolist(), got.ravel().tolist()))
        outputs = {name: OutputFigures(meter.result(range(len(items)))) for name, (_, meter) in values.items()}
        for (name, unit), pairs in sequences.items():
            loss = error_rate(f"{unit} errors", pairs)
            task = TaskFigures(TRANSCRIPT, {f"{unit}_errors": loss.points / 100}, (loss,))
            outputs[name] = OutputFigures(None, task, leads_task=True)
        snrs = {name: errors.snr_db for name, (errors, _) in values.items()}
        faults = {name: errors.fault for name, (errors, _) in values.items() if errors.fault}
        return Measurement(evidence, snrs, outputs, faults)

    def _answer(self, model: Model, item: Any) -> dict[str, np.ndarray]:
        """Return the parts of the function's answer by name."""
        model.reset()
        answer = self._function(model, item)
        if not isinstance(answer, Mapping):
            answer = (
                {f"answer {n}": own for n, own in enumerate(answer)} if type(answer) is tuple else {"answer": answer}
            )
        return {str(name): _as_array(value) for name, value in answer.items()}


def _in_shape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cut an array or pad it with zeros, as a loop may end a step earlier or later."""
    if array.ndim != len(shape):
        return np.zeros(shape, np.float32)
    padded = np.pad(array, [(0, max(wanted - size, 0)) for wanted, size in zip(shape, array.shape, strict=True)])
    return padded[tuple(map(slice, shape))]


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, str):
        return np.array(value.split(), str)
    try:
        array = np.zeros(0, int) if isinstance(value, list) and not value else np.atleast_1d(np.array(value))
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biufU":
        fix = "return text, tokens or an array, or a dictionary or a tuple of those"
        raise DataError(f"Driven: its function returns a {type(value).__name__}, which cannot be compared; {fix}")
    return array
