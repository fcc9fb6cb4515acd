"""Outputs of other kinds: reconstructions of the input, rows of varying number, and those that a function scores."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ai_quant.errors import DataError
from ai_quant.evaluation.metrics import decibels, power
from ai_quant.evaluation.tasks.classes import AMPLE_POINTS, Decisions, decided
from ai_quant.evaluation.tasks.loss import BOXES, share_lost
from ai_quant.evaluation.tasks.task import TaskFigures, WrongShape, column, quality_of
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.ops import output_kinds as kinds

_ALARM_QUANTILE = 0.95  # of the float model's errors, where an anomaly detector commonly has its threshold
_SAME_ROW = 0.1  # of the size of the rows, within which one stands for another
_MOST_ROWS = 1000


@dataclass(frozen=True)
class Reconstruction:
    """A copy of the input, whose error raises an alarm where it is unusually large."""

    outputs: tuple[str, ...]

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> tuple[float, float]:
        name = self.outputs[0]
        source = next((values for values in inputs.values() if values.size == expected[name].size), None)
        if source is None:
            raise WrongShape("needs an input of that size")
        before, after = (power(side[name].ravel().astype(np.float64) - source.ravel()) for side in (expected, actual))
        return math.log(before + 1e-30), math.log(after + 1e-30)

    def figures(
        self, counted: Mapping[int, tuple[float, float]], everything: Sequence[tuple[float, float]]
    ) -> TaskFigures:
        threshold = float(np.quantile([before for before, _ in everything], _ALARM_QUANTILE))

        def alarm(before: float, after: float) -> Decisions:
            is_changed = (before > threshold) != (after > threshold)
            change = "a new alarm" if after > before else "an alarm less"
            return Decisions(is_changed, 1, np.array([abs(before - threshold)]), np.array([after - before]), change)

        alarms = {number: alarm(*errors) for number, errors in counted.items()}
        ratio = math.exp(np.mean([after - before for before, after in counted.values()]))
        figures = {"agreement": 1 - column(alarms, "changed").mean(), "error_ratio": ratio}
        return decided(
            kinds.RECONSTRUCTION, "agreement on alarms", figures, alarms, [alarm(*own) for own in everything]
        )


class _Matched(NamedTuple):
    wanted: int
    got: int
    both: int


@dataclass(frozen=True)
class Rows:
    """Rows whose number depends on the values, such as those that pass a threshold. Their order does not count."""

    outputs: tuple[str, ...]

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> _Matched:
        wanted, got = (_rows(side[self.outputs[0]]) for side in (expected, actual))
        if not (wanted.size and got.size) or wanted.shape[1] != got.shape[1]:
            return _Matched(len(wanted), len(got), 0)
        distances = np.linalg.norm(wanted[:, None] - got, axis=2)
        limit = _SAME_ROW * np.linalg.norm(wanted, axis=1).mean() if expected[self.outputs[0]].dtype.kind == "f" else 0
        both = 0
        for row in distances:
            if row.min() <= limit:
                distances[:, row.argmin()] = np.inf
                both += 1
        return _Matched(len(wanted), len(got), both)

    def figures(self, counted: Mapping[int, _Matched], everything: Sequence[_Matched]) -> TaskFigures:
        wanted, got, both = (column(counted, name) for name in _Matched._fields)
        total = np.maximum(wanted, got)
        loss = share_lost(BOXES, "rows that stay", total - both, total)
        figures = {"recall": both.sum() / max(wanted.sum(), 1), "precision": both.sum() / max(got.sum(), 1)}
        changes = {n: f"{own.wanted} to {own.got} rows" for n, own in counted.items() if own.wanted != own.got}
        quality = quality_of(loss.points or min(50 / max(total.sum(), 1), AMPLE_POINTS), 2 * AMPLE_POINTS)
        return TaskFigures(kinds.ROWS, figures, (loss,), quality, changes, is_unordered=True)


def _rows(values: np.ndarray) -> np.ndarray:
    width = values.shape[-1] if values.ndim > 1 else 1
    return values.reshape(values.size // max(width, 1), width)[:_MOST_ROWS].astype(np.float64)


@dataclass(frozen=True)
class UsersError:
    """A user's function from one sample's float and quantized output to an error. Only the user knows its limits."""

    outputs: tuple[str, ...]
    function: Callable[[Any, Any], float]

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> float:
        (name,) = self.outputs
        error = self.function(expected[name], actual[name])
        if not (isinstance(error, numbers.Real) and 0 <= float(error) < math.inf):
            raise DataError(f'the function for the output "{name}" must return an error, as a number from 0 up')
        return float(error)

    def figures(self, counted: Mapping[int, float], everything: Sequence[float]) -> TaskFigures:
        error = float(np.mean(list(counted.values())))
        return TaskFigures("function", {"error": error}, quality_db=decibels(1, error**2))
