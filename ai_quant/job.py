"""One model with its samples, and the work that all builds of it share."""

import os
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ai_quant.algorithms.registry import Plugin
from ai_quant.base.deadline import Deadline
from ai_quant.base.progress import track
from ai_quant.calibration.channel_statistics import ChannelObserver, ChannelStatisticsByTensor
from ai_quant.calibration.histograms import HistogramObserver
from ai_quant.calibration.layer_inputs import collect_hessians, wanted_hessians
from ai_quant.calibration.needs import Needs
from ai_quant.calibration.observe import Observer, TensorObserver, observe_all
from ai_quant.calibration.provenance import refuse_unfit
from ai_quant.calibration.statistics import Statistics, StatisticsLike
from ai_quant.data.held_out import SamplesWithHeldOut, split_anew
from ai_quant.data.samples import DataLike, Samples
from ai_quant.errors import PlanError
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.model.graph import ABSENT, REWRITTEN, Graph
from ai_quant.model.reader import read_model
from ai_quant.model.source import ModelSource
from ai_quant.ops.decoder import find_decoder
from ai_quant.ops.soundness import refuse_unsound_ops
from ai_quant.ops.state import state_pairs
from ai_quant.params.given_ranges import given_ranges, has_given_ranges
from ai_quant.params.preconditions import refuse_unless_pristine, refuse_unrelated_statistics
from ai_quant.passes import expand, masks
from ai_quant.passes.trained_ranges import unify_ranges
from ai_quant.recipes.config import Mode
from ai_quant.recipes.rules import Recipe, RuleMatches
from ai_quant.recipes.settings import Settings
from ai_quant.runtime.isolation import run_isolated
from ai_quant.runtime.segments import is_large

if TYPE_CHECKING:
    from ai_quant.data.text import Text


@dataclass(frozen=True, eq=False)
class Job:
    """A model and its samples. It is read and calibrated once, however many recipes are built from it."""

    source: ModelSource
    settings: Settings = field(default_factory=Settings)  # those that calibration depends on
    data: DataLike | None = None
    given_statistics: StatisticsLike | None = None
    strict: bool = False
    rereads_samples: bool = True  # if so, a stream that can be read only once is cached on disk
    given_text: "Text | None" = None  # `data` as it was read already, with what the model has written
    deadline: Deadline = field(default_factory=Deadline)  # after which searches and fits end with what they have
    _ranges: dict[Hashable, Statistics] = field(default_factory=dict, init=False, repr=False)
    _rewritten: dict[bool, Statistics] = field(default_factory=dict, init=False, repr=False)  # by `Needs.histograms`
    _hessians: dict[Hashable, Statistics] = field(default_factory=dict, init=False, repr=False)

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
        rereads_samples = bool(recipe.reads_hessians or recipe.is_auto or recipe.settings.recovery)
        deadline = Deadline(recipe.settings.time_budget)
        rereads_samples |= recipe.settings.promotes
        return cls(source, recipe.settings.for_calibration(), data, stats, strict, rereads_samples, deadline=deadline)

    @cached_property
    def original(self) -> Graph:
        """The model as it is in the file. Rules match its ops."""
        graph = read_model(self.source)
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
    def text(self) -> "Text | None":
        """The text of a language model, unless the data is arrays. Without data, the model writes its own."""
        if self.given_text or find_decoder(self.original, self.state) is None:
            return self.given_text
        from ai_quant.data.language_model import LanguageModel
        from ai_quant.data.text import Text

        return Text.of(LanguageModel.of(self.source, self.original, self.state), self.data, self.settings.memory)

    @cached_property
    def samples(self) -> Samples | None:
        if self.data is None:
            return None
        kind = SamplesWithHeldOut if self.settings.hold_out else Samples
        data = self.text.samples if self.text and self.text.path else self.data
        samples = kind(self.original, data, self.state, self.settings.trust_data)
        return samples.replayable() if self.rereads_samples else samples

    def with_hold_out(self, hold_out: bool) -> "Job":
        """Return the job that holds samples out, or the one that does not. It reads neither model nor data again."""
        if self.samples is None or isinstance(self.samples, SamplesWithHeldOut) == hold_out:
            return self
        job = replace(self, settings=replace(self.settings, hold_out=hold_out or None))
        vars(job).update(original=self.original, expanded=self.expanded, samples=split_anew(self.samples, hold_out))
        return job

    @property
    def is_calibrated(self) -> bool:
        return self.data is not None or self.given_statistics is not None

    @cached_property
    def has_ranges(self) -> bool:
        """Whether activations can be quantized: from calibration, from training, or from overrides."""
        return self.is_calibrated or has_given_ranges(self.expanded, self.settings.overrides)

    def statistics(self, needs: Needs) -> Statistics:
        """Return the statistics that `needs` lists. Each kind is collected once."""
        if needs.recipe.settings.recovery:
            self.require_samples(needs.recipe)
        has_floats = any(tensor.is_float for tensor in self.original.tensors.values())
        statistics = Statistics()
        if needs.ranges and has_floats:
            statistics = self._collect_ranges(needs)
            refuse_unrelated_statistics(self.original, statistics)
        elif self.given_statistics is not None:
            statistics = self._collect_ranges(needs)
        if needs.channels:
            statistics = replace(statistics, channels=self._channel_statistics)
        if needs.hessians and self.given_statistics is None:  # saved statistics hold their own
            statistics = statistics.with_extras(self._collect_hessians(needs))
        if self.samples and (needs.ranges or needs.hessians or needs.recipe.settings.recovery):
            self.samples.refuse_if_wrong()
        return statistics

    def refuse_guessed_ranges(self) -> None:
        """Raise if the scaling of the samples is a guess. Call it for work whose result has calibrated ranges."""
        if self.samples:
            self.samples.refuse_if_guessed()

    def rewritten_statistics(self, graph: Graph, needs: Needs) -> Statistics:
        """Return the statistics of the tensors that recovery has put into `graph`. Each is observed once."""
        known = self._rewritten.get(needs.histograms, Statistics())
        labels = {graph.tensors[i].label for op in graph.ops() for i in op.outputs if i != ABSENT}
        missing = {label for label in labels if label.endswith(REWRITTEN) and label not in known.ranges}
        if missing:
            known = known.updated(self._observe_rewritten(graph, missing, needs))
            self._rewritten[needs.histograms] = known
        return known

    def statistics_to_save(self, recipe: Recipe) -> Statistics:
        """Return what `calibrate` stores: all that `recipe` would read, so that it needs no samples later."""
        rules = recipe.match(self.original)
        hessians = Statistics()
        if self.samples and recipe.reads_hessians:
            hessians = self.hessians(rules, self.samples, layerwise=True)
        if hessians and not any(rule.mode is Mode.STATIC for rule in recipe.ordered):
            return hessians
        ranges = self._collect_ranges(Needs(recipe, rules, ranges=True, histograms=recipe.has_range_methods))
        return ranges.with_extras(hessians)

    def hessians(self, rules: RuleMatches, samples: Samples, layerwise: bool) -> Statistics:
        """Collect the Hessians of layer inputs for GPTQ and OSCAR, and with `layerwise` for `llm_wi4` too."""
        graph = expand.dequantize_weights(self.expanded)
        wanted = wanted_hessians(graph, rules, layerwise)
        if not wanted:
            return Statistics()
        hessians = collect_hessians(graph, wanted, samples, self.state, self.settings.memory)
        return replace(hessians, model_id=self.source.fingerprint)

    def observer(self, rules: RuleMatches, tensor_observer: TensorObserver | None = None) -> Observer:
        """Return an observer of every activation's range. It also calls the functions that users registered."""
        graph = expand.dequantize_weights(self.expanded)
        source = self.source if graph is self.original else None
        return Observer(graph, self.state, source, self._observing_plugins(rules), tensor_observer)

    def require_samples(self, recipe: Recipe) -> Samples:
        """Return the samples, which the recipe's recovery needs."""
        if self.samples is None:
            raise PlanError(
                f"{recipe.name}: its recovery needs the samples themselves; pass them (-d, data=), "
                "or use a recipe without recovery, such as static_wi8_ai8"
            )
        return self.samples

    def _collect_ranges(self, needs: Needs) -> Statistics:
        key = needs.histograms, tuple(self._observing_plugins(needs.rules).items())
        if key not in self._ranges:
            self._ranges[key] = self._load_or_calibrate(needs)
        return self._ranges[key]

    def _load_or_calibrate(self, needs: Needs) -> Statistics:
        if self.given_statistics is not None:
            return self._saved_statistics
        if self.samples is not None:
            return self._calibrate(needs, track(self.samples, "calibrating", "sample"))
        if self.has_ranges:
            return Statistics(given_ranges(self.expanded, self.settings.overrides))
        raise PlanError(
            f"{needs.recipe.name}: it needs calibration; pass samples (-d, data=) or statistics "
            "(--stats), or use a recipe such as dynamic_wi8_afp32"
        )

    @cached_property
    def _saved_statistics(self) -> Statistics:
        given = self.given_statistics
        assert given is not None
        statistics = Statistics.load(given)
        if not self.settings.trust_data:
            where = os.fspath(given) if isinstance(given, str | os.PathLike) else "the statistics"
            refuse_unfit(statistics, where, self.source, self.original, self.state, self.samples)
        return statistics

    def _calibrate(self, needs: Needs, samples: Iterable[Sample]) -> Statistics:
        def calibrate(stream: Iterator[Sample]) -> Statistics:
            histograms = HistogramObserver()
            observed = self._observe(needs.rules, stream, histograms.add if needs.histograms else None)
            return observed.with_extras(Statistics(extras=histograms.entries()))

        if self._observing_plugins(needs.rules):
            # A user's function may keep state of its own, which would be lost with a child process.
            observed = calibrate(iter(samples))
        else:
            observed = run_isolated(self.original, calibrate, samples)
        return replace(observed, model_id=self.source.fingerprint)

    def _collect_hessians(self, needs: Needs) -> Statistics:
        if self.samples is None:
            # GPTQ cannot do without them, and this says what is missing. The other algorithms fall back.
            return self._collect_ranges(needs) if needs.recipe.needs_calibration else Statistics()
        key = tuple(match.rule and match.rule.algorithm_key for match in needs.rules.values())
        if key not in self._hessians:
            self._hessians[key] = self.hessians(needs.rules, self.samples, layerwise=False)
        return self._hessians[key]

    @cached_property
    def _channel_statistics(self) -> ChannelStatisticsByTensor:
        def collect(samples: Iterator[Sample]) -> ChannelStatisticsByTensor:
            channels = ChannelObserver(_tensor_count(self.original), self.settings.memory)
            self._observe({}, samples, channels.add)
            return channels.channel_statistics()

        assert self.samples
        return run_isolated(self.original, collect, track(self.samples.subset, "observing channels", "sample"))

    def _observe_rewritten(self, graph: Graph, labels: Collection[str], needs: Needs) -> Statistics:
        def collect(samples: Iterator[Sample]) -> Statistics:
            channels = ChannelObserver(_tensor_count(self.original), self.settings.memory)
            histograms = HistogramObserver()

            def observe(label: str, values: np.ndarray) -> None:
                if label in labels:
                    channels.add(label, values)
                    if needs.histograms:
                        histograms.add(label, values)

            observed = observe_all(expand.dequantize_weights(graph), self.state, samples, self._is_large, observe)
            ranges = {label: span for label, span in observed.ranges.items() if label in labels}
            return Statistics(ranges, extras=histograms.entries(), channels=channels.channel_statistics())

        assert self.samples
        return run_isolated(graph, collect, track(self.samples.subset, "calibrating again", "sample"))

    def _observe(
        self, rules: RuleMatches, samples: Iterator[Sample], tensor_observer: TensorObserver | None
    ) -> Statistics:
        graph = expand.dequantize_weights(self.expanded)
        source = self.source if graph is self.original else None
        plugins = self._observing_plugins(rules)
        return observe_all(graph, self.state, samples, self._is_large and not plugins, tensor_observer, source, plugins)

    @property
    def _is_large(self) -> bool:
        return is_large(self.source.size)

    def _observing_plugins(self, rules: RuleMatches) -> Mapping[int, Plugin]:
        """Return, by op id, the registered algorithms that bring a calibration function."""
        plugins = {op.id: rules[op.id].plugin_for(op) for op in self.original.ops(virtual=True) if op.id in rules}
        return {op_id: plugin for op_id, plugin in plugins.items() if plugin and plugin.observe}


def _tensor_count(graph: Graph) -> int:
    return sum(len(op.outputs) for op in graph.ops(virtual=True))
