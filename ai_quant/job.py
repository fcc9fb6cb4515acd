"""A model and what is wanted of it, with the work that all its plans share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from ai_quant.algorithms.registry import PLUGINS
from ai_quant.base.progress import track
from ai_quant.calibration.channel_statistics import ChannelObserver, ChannelStatisticsByTensor
from ai_quant.calibration.histograms import HistogramObserver
from ai_quant.calibration.layer_inputs import collect_hessians, wanted_hessians
from ai_quant.calibration.observe import Observer, TensorObserver
from ai_quant.calibration.statistics import Statistics, StatisticsLike
from ai_quant.data.held_out import SamplesWithHeldOut
from ai_quant.data.samples import DataLike, Samples
from ai_quant.data.subset import spread_subset
from ai_quant.errors import InterpreterError, PlanError
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.model.graph import Graph
from ai_quant.model.reader import read_model
from ai_quant.model.source import ModelSource
from ai_quant.ops.soundness import refuse_unsound_ops
from ai_quant.ops.state import state_pairs
from ai_quant.params.generator import refuse_unless_pristine
from ai_quant.params.given_ranges import given_ranges, has_own_ranges
from ai_quant.passes import expand, masks
from ai_quant.passes.trained_ranges import unify_ranges
from ai_quant.recipes.config import Mode, RangeMethod
from ai_quant.recipes.rules import Recipe
from ai_quant.runtime.forked import Crash, in_child, run_seconds

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Job:
    """A model and what is wanted of it. Reading and calibration happen once, however often it is planned."""

    source: ModelSource
    recipe: Recipe
    data: DataLike | None = None
    given_statistics: StatisticsLike | None = None
    io: str | None = None
    strict: bool = False

    @cached_property
    def original(self) -> Graph:
        graph = read_model(self.source)
        refuse_unsound_ops(graph)
        if self.strict:
            refuse_unless_pristine(graph)
        return graph

    @cached_property
    def expanded(self) -> Graph:
        graph, settings = unify_ranges(expand.expand_constants(self.original)), self.recipe.settings
        return masks.floor_all_masks(graph, settings.mask_floor) if settings.masks == "everywhere" else graph

    @cached_property
    def state(self) -> StatePairs:
        return state_pairs(self.original, self.recipe.settings.state)

    @cached_property
    def samples(self) -> Samples | None:
        kind = SamplesWithHeldOut if self.recipe.settings.hold_out else Samples
        samples = None if self.data is None else kind(self.original, self.data, self.state)
        is_reread = self.recipe.reads_hessians or self.recipe.is_auto or self.recipe.settings.recovery
        return samples.replayable() if samples and is_reread else samples

    @cached_property
    def chosen_samples(self) -> list[Sample]:
        """Those that recovery learns from."""
        if self.samples is None:
            raise PlanError(
                f"{self.recipe.name}: its recovery needs the samples themselves; pass them (-d, data=), "
                "or use a recipe without recovery, such as static_wi8_ai8"
            )
        graph = self.original
        has_state = any(self.state.values()) or any(tensor.is_variable for tensor in graph.tensors.values())
        return spread_subset(self.samples, has_state or any(graph.ops("VAR_HANDLE")))

    @cached_property
    def channel_statistics(self) -> ChannelStatisticsByTensor:
        def sketch(samples: Iterator[Sample]) -> ChannelStatisticsByTensor:
            channel_observer = ChannelObserver(
                sum(len(op.outputs) for op in self.original.ops(virtual=True)), self.recipe.settings.memory
            )
            self._observe(samples, channel_observer.add)
            return channel_observer.channel_statistics()

        return self.isolated(sketch, track(self.chosen_samples, "sketching", "sample"))

    @cached_property
    def has_range_methods(self) -> bool:
        static = (rule.op_config.activations for rule in self.recipe.ordered if rule.mode is Mode.STATIC)
        return any(config.range_method is not RangeMethod.MIN_MAX for config in static)

    @property
    def is_calibrated(self) -> bool:
        return self.data is not None or self.given_statistics is not None

    @property
    def has_ranges(self) -> bool:
        """Whether activations can be quantized: from calibration, from training, or from overrides."""
        return self.is_calibrated or has_own_ranges(self.expanded) or bool(self._overridden_ranges)

    @cached_property
    def _overridden_ranges(self) -> dict[str, tuple[float, float]]:
        overrides = self.recipe.settings.overrides
        ranges = given_ranges(self.expanded, overrides) if overrides else {}
        return ranges if any(self.expanded.by_name[label].data is None for label in ranges) else {}

    @cached_property
    def statistics(self) -> Statistics:
        if self.given_statistics is not None:
            return Statistics.load(self.given_statistics)
        if self.samples is None and self.has_ranges:
            return Statistics(given_ranges(self.expanded, self.recipe.settings.overrides))
        if self.samples is None:
            raise PlanError(
                f"{self.recipe.name}: it needs calibration; pass samples (-d, data=) or statistics "
                "(--stats), or use a recipe such as dynamic_wi8_afp32"
            )
        observed = self.isolated(self._calibrate, track(self.samples, "calibrating", "sample"))
        return replace(observed, model_id=self.source.fingerprint)

    @cached_property
    def moments(self) -> Statistics:
        """What GPTQ and OSCAR read. Given statistics hold their own."""
        if self.given_statistics is not None or not self.recipe.reads_hessians:
            return Statistics()
        if self.samples is None:
            return self.statistics if self.recipe.needs_calibration else Statistics()  # the first says what is missing
        return self.hessians_of(self.samples, layerwise=False)

    def hessians_of(self, samples: Samples, layerwise: bool) -> Statistics:
        """With `layerwise`, also those that llm_wi4 would otherwise measure by itself."""
        graph = expand.dequantize_weights(self.expanded)
        if not (wanted := wanted_hessians(graph, self.recipe.match(self.original), layerwise)):
            return Statistics()
        moments = collect_hessians(graph, wanted, samples, self.state, self.recipe.settings.memory)
        return replace(moments, model_id=self.source.fingerprint)

    def calibrated(self) -> Statistics:
        """The statistics to save for this recipe."""
        moments = self.hessians_of(self.samples, True) if self.samples and self.recipe.reads_hessians else Statistics()
        if moments and not any(rule.mode is Mode.STATIC for rule in self.recipe.ordered):
            return moments
        return self.statistics.with_extras(moments)

    def _calibrate(self, samples: Iterator[Sample]) -> Statistics:
        distributions = HistogramObserver()
        observed = self._observe(samples, distributions.add if self.has_range_methods else None)
        return observed.with_extras(Statistics(extras=distributions.entries()))

    def _observe(self, samples: Iterator[Sample], gauge: TensorObserver | None) -> Statistics:
        with contextlib.closing(self.observer(gauge)) as observer:
            observer.run_all(samples)
            return observer.statistics()

    def isolated(self, work: Callable[[Iterator[Sample]], Result], samples: Iterable[Sample]) -> Result:
        """`work(samples)` in a child process, so that a crash of the interpreter is an error like any other."""
        if PLUGINS:  # a user's function may keep state of its own
            return work(iter(samples))
        seconds = run_seconds(any(self.original.ops("WHILE")), self.source.size)
        try:
            return in_child(work, samples, seconds)
        except Crash as cause:
            fix = "check the model and the samples, or use a recipe that needs no data, such as dynamic_wi8_afp32"
            raise InterpreterError(f"{self.source.name}: LiteRT cannot run it to calibrate ({cause}); {fix}") from None

    def observer(self, gauge: TensorObserver | None = None) -> Observer:
        """It sees the graph before any op is merged, so that its statistics serve every recipe."""
        graph, choices = expand.dequantize_weights(self.expanded), self.recipe.match(self.original)
        plugins = {op.id: plugin for op in self.original.ops(virtual=True) if (plugin := choices[op.id].plugin_for(op))}
        return Observer(graph, self.state, self.source if graph is self.original else None, plugins, gauge)
