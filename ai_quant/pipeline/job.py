"""One model with its samples, and the work that all builds of it share."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ai_quant.base.deadline import Deadline
from ai_quant.data.samples import DataLike, Samples
from ai_quant.data.split import Split
from ai_quant.errors import PlanError
from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.ops.soundness import refuse_unsound_ops
from ai_quant.litert.ops.state import state_pairs
from ai_quant.litert.runtime.segments import is_large
from ai_quant.pipeline.calibration.statistics import StatisticsLike
from ai_quant.pipeline.params.given_ranges import has_given_ranges
from ai_quant.pipeline.params.preconditions import refuse_unless_pristine
from ai_quant.pipeline.passes import expand, masks
from ai_quant.pipeline.passes.trained_ranges import unify_ranges
from ai_quant.pipeline.reconstruction.calls import Driver
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings


@dataclass(frozen=True, eq=False)
class Job:
    """A model and its samples. It is read and calibrated once, however many recipes are built from it."""

    source: ModelSource
    settings: Settings = field(default_factory=Settings)  # those that calibration depends on
    data: DataLike | None = None
    given_statistics: StatisticsLike | None = None
    strict: bool = False
    rereads_samples: bool = True  # if so, a stream that can be read only once is cached on disk
    driver: Driver | None = None  # it reads `data`, where that is no plain samples
    graph: Graph | None = None  # the model, if it has been read already
    deadline: Deadline = field(default_factory=Deadline)  # after which searches and fits end with what they have
    shared: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # work that builds reuse

    @classmethod
    def for_recipe(
        cls,
        source: ModelSource,
        recipe: Recipe,
        data: DataLike | None = None,
        stats: StatisticsLike | None = None,
        strict: bool = False,
    ) -> "Job":
        """Open the job that serves `recipe`, and every recipe that a search writes from it."""
        return cls(
            source,
            recipe.settings.for_calibration(),
            data,
            stats,
            strict,
            deadline=Deadline(recipe.settings.time_budget),
        )

    def driven_by(self, driver: Driver) -> "Job":
        """Return the job in which `driver` reads the data. The model is not read again."""
        return replace(self, driver=driver, graph=self.original)

    @cached_property
    def original(self) -> Graph:
        """The model as it is in the file. Rules match its ops."""
        graph = self.graph or read_model(self.source)
        refuse_unsound_ops(graph)
        if self.strict:
            refuse_unless_pristine(graph)
        return graph

    @cached_property
    def expanded(self) -> Graph:
        """The model with plain float32 constants. No op is merged yet, so its statistics serve every recipe."""
        graph = unify_ranges(expand.expand_constants(self.original))
        if self.settings.masks == "everywhere":
            return masks.floor_all_masks(graph, self.settings.mask_floor)
        return graph

    @cached_property
    def state(self) -> StatePairs:
        return state_pairs(self.original, self.settings.state)

    @cached_property
    def samples(self) -> Samples | None:
        if self.data is None:
            return None
        calls = self.driver.calls if self.driver else None  # which the model has made, so their scale is right
        samples = Samples(self.original, calls or self.data, self.state, self.settings.trust_data or bool(calls))
        return samples.replayable() if self.rereads_samples else samples

    def split(self, hold_out: bool | None) -> Split | None:
        """Return the samples, with a quarter held out or with none. There is one such split of each kind."""
        if self.samples is None:
            return None
        return self.shared.setdefault((Split, bool(hold_out)), Split(self.samples, bool(hold_out)))

    def synthetic_split(self, count: int) -> Split:
        """Return so many synthetic samples to fit to. They are none of those that judge a model without data."""
        from ai_quant.data.sources.synthetic.source import OtherSyntheticData

        if (OtherSyntheticData, count) not in self.shared:
            samples = Samples(self.original, OtherSyntheticData.like(self.data, count), self.state)
            self.shared[OtherSyntheticData, count] = Split(samples)
        return self.shared[OtherSyntheticData, count]

    @property
    def is_calibrated(self) -> bool:
        return self.data is not None or self.given_statistics is not None

    @cached_property
    def has_ranges(self) -> bool:
        """Whether activations can be quantized: from calibration, from training, or from overrides."""
        return self.is_calibrated or has_given_ranges(self.expanded, self.settings.overrides)

    @property
    def is_large(self) -> bool:
        return is_large(self.source.size)

    def refuse_guessed_ranges(self) -> None:
        """Raise if the scaling of the samples is a guess. Call it for work whose result has calibrated ranges."""
        if self.samples:
            self.samples.refuse_if_guessed()

    def require_samples(self, recipe: Recipe) -> Split:
        """Return the split of the samples that the recipe names, which its recovery needs."""
        split = self.split(recipe.settings.hold_out)
        if split is None:
            raise PlanError(
                f"{recipe.name}: its recovery needs the samples themselves; pass them (-d, data=), "
                "or use a recipe without recovery, such as static_wi8_ai8"
            )
        return split
