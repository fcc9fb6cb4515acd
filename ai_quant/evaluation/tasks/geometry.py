"""Outputs that are places or directions: keypoints and embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ai_quant.evaluation.metrics import decibels
from ai_quant.evaluation.tasks.loss import AGREEMENT, COSINE, noise_share, share_lost
from ai_quant.evaluation.tasks.task import TaskFigures, WrongShape, column, quality_of
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.ops import output_kinds as kinds

_NEAR = 0.05  # of the object's size, as in the usual PCK@0.05
_AMPLE_DISTANCE = 0.01


class _Points(NamedTuple):
    distance: float  # the mean
    relative: float  # to the points' spread
    of_size: float
    far: int
    total: int


@dataclass(frozen=True)
class Keypoints:
    """Points of `width` values each, which start with two coordinates. Without a width, the shape tells it."""

    outputs: tuple[str, ...]
    width: int | None = None

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> _Points:
        values = np.atleast_1d(expected[self.outputs[0]])
        width = self.width or values.shape[-1]
        if not self.width and (values.size == width or width > 5):
            width = 3 if values.size % 3 == 0 else 2
        if width < 2 or values.size % width:
            raise WrongShape("need two or three coordinates each")
        wanted, got = (
            side[self.outputs[0]].reshape(-1, width)[:, :2].astype(np.float64) for side in (expected, actual)
        )
        distances = np.linalg.norm(wanted - got, axis=1)
        spread = float(np.linalg.norm(wanted - wanted.mean(0), axis=1).mean()) or float(np.abs(wanted).max()) or 1.0
        size = float(np.ptp(wanted, axis=0).max()) or spread
        mean = float(distances.mean())
        return _Points(mean, mean / spread, mean / size, int((distances > _NEAR * size).sum()), len(distances))

    def figures(self, counted: Mapping[int, _Points], everything: Sequence[_Points]) -> TaskFigures:
        figures = {
            "keypoint_distance": column(counted, "distance").mean(),
            "relative_distance": column(counted, "relative").mean(),
        }
        name = f"points within {_NEAR:.0%} of the object's size"
        loss = share_lost(AGREEMENT, name, column(counted, "far"), column(counted, "total"))
        changes = {number: f"{own.far} of {own.total} points moved" for number, own in counted.items() if own.far}
        quality = quality_of(column(counted, "of_size").mean(), _AMPLE_DISTANCE)
        return TaskFigures(kinds.KEYPOINTS, figures, (loss,), quality, changes)


@dataclass(frozen=True)
class Embedding:
    """Rows whose direction alone counts."""

    outputs: tuple[str, ...]

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> float:
        sides = (np.atleast_1d(side[self.outputs[0]]) for side in (expected, actual))
        wanted, got = (values.reshape(-1, values.shape[-1]).astype(np.float64) for values in sides)
        lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(got, axis=1)
        return float(np.where(lengths > 0, (wanted * got).sum(1) / lengths, (wanted == got).all(1)).mean())

    def figures(self, counted: Mapping[int, float], everything: Sequence[float]) -> TaskFigures:
        shortfalls = np.maximum(1 - np.array(list(counted.values())), 0)
        loss = noise_share(COSINE, "cosine", shortfalls, np.ones(len(shortfalls)))
        return TaskFigures(
            kinds.EMBEDDING, {"cosine": 1 - shortfalls.mean()}, (loss,), decibels(1, 2 * shortfalls.mean())
        )
