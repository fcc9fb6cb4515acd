"""What the pipeline asks of data that is no plain samples, such as a language model's text."""

from collections.abc import Hashable, Mapping
from typing import Protocol

from ai_quant.algorithms.base import Encoding, WeightRequest
from ai_quant.data.samples import DataLike
from ai_quant.litert.model.graph import Graph
from ai_quant.pipeline.reconstruction.round_budget import RoundBudget
from ai_quant.recipes.settings import Settings


class Driver(Protocol):
    """Turns the user's items into calls of a model's signatures, and may fit its layers on them in its own way."""

    @property
    def usual_recipe(self) -> str | None:
        """The built-in recipe that `auto` stands for, or None if it is to search."""

    @property
    def calls(self) -> DataLike | None:
        """The calls that calibration is to see, or None if the user gave no items."""

    def fit(
        self, graph: Graph, requests: Mapping[Hashable, WeightRequest], settings: Settings, budget: RoundBudget
    ) -> dict[Hashable, Encoding] | None:
        """Return encodings by the keys of the weights, or None if the layers are to be fitted on the calls."""
