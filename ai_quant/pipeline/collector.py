"""Collect the statistics that recipes read. Each kind is observed once, however many recipes are built."""

import itertools
import os
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ai_quant.algorithms.registry import Plugin
from ai_quant.base.deadline import Deadline
from ai_quant.base.progress import track
from ai_quant.data.split import Split
from ai_quant.errors import PlanError
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.model.graph import ABSENT, REWRITTEN, Graph
from ai_quant.litert.runtime.isolation import run_isolated
from ai_quant.pipeline.calibration.channel_statistics import ChannelObserver, ChannelStatisticsByTensor
from ai_quant.pipeline.calibration.histograms import HistogramObserver
from ai_quant.pipeline.calibration.layer_inputs import collect_hessians, wanted_hessians
from ai_quant.pipeline.calibration.needs import Needs
from ai_quant.pipeline.calibration.observe import Observer, TensorObserver, observe_all
from ai_quant.pipeline.calibration.provenance import refuse_unfit
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.params.given_ranges import given_ranges
from ai_quant.pipeline.params.preconditions import refuse_unrelated_statistics
from ai_quant.pipeline.passes import expand
from ai_quant.recipes.config import Mode
from ai_quant.recipes.rules import Recipe, RuleMatches


class Collector:
    """The statistics of a job's model on the fitted part of one split, or those that the user gave."""

    def __init__(self, job: Job, split: Split | None) -> None:
        self._job = job
        self._split = split
        self._ranges: dict[Hashable, Statistics] = {}
        self._rewritten: dict[bool, Statistics] = {}  # by `Needs.histograms`
        self._hessians: dict[Hashable, Statistics] = {}
        self._channels: ChannelStatisticsByTensor | None = None

    @classmethod
    def of(cls, job: Job, split: Split | None) -> "Collector":
        """Return the one collector of the job for this split."""
        if (cls, split) not in job.shared:
            job.shared[cls, split] = cls(job, split)
        return job.shared[cls, split]

    def statistics(self, needs: Needs) -> Statistics:
        """Return the statistics that `needs` lists. Each kind is collected once."""
        settings = needs.recipe.settings
        recovers = needs.channels or (settings.recovery and not settings.synthetic_fit)
        if recovers:
            self._job.require_samples(needs.recipe)
        has_floats = any(tensor.is_float for tensor in self._job.original.tensors.values())
        statistics = Statistics()
        if needs.ranges and has_floats:
            statistics = self._collect_ranges(needs)
            refuse_unrelated_statistics(self._job.original, statistics)
        elif self._job.given_statistics is not None:
            statistics = self._collect_ranges(needs)
        if needs.channels:
            self.observe_channels(Deadline())
            statistics = replace(statistics, channels=self._channels or {})
        if needs.hessians and self._job.given_statistics is None:  # saved statistics hold their own
            statistics = statistics.with_extras(self._collect_hessians(needs))
        if self._split and (needs.ranges or needs.hessians or recovers):
            self._split.samples.refuse_if_wrong()
        return statistics

    def observe_channels(self, deadline: Deadline) -> bool:
        """Collect what the quick steps of recovery read, and return whether that ended in time. No part is kept."""

        def collect(samples: Iterator[Sample]) -> ChannelStatisticsByTensor | None:
            channels = ChannelObserver(_tensor_count(self._job.original), self._job.settings.working_memory)
            self._observe({}, itertools.takewhile(lambda _: not deadline.has_passed, samples), channels.add)
            return None if deadline.has_passed else channels.channel_statistics()

        if self._channels is None and not deadline.has_passed:
            assert self._split
            samples = track(self._split.fit_subset, "observing channels", "sample")
            self._channels = run_isolated(self._job.original, collect, samples)
        return self._channels is not None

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
        rules = recipe.match(self._job.original)
        hessians = Statistics()
        if self._split and recipe.reads_hessians:
            hessians = self.hessians(rules, self._split.fit(), layerwise=True)
        if hessians and not any(rule.mode is Mode.STATIC for rule in recipe.ordered):
            return hessians
        ranges = self._collect_ranges(Needs(recipe, rules, ranges=True, histograms=recipe.has_range_methods))
        return ranges.with_extras(hessians)

    def hessians(self, rules: RuleMatches, samples: Iterable[Sample], layerwise: bool) -> Statistics:
        """Collect the Hessians of layer inputs for GPTQ and OSCAR, and with `layerwise` for `llm_wi4` too."""
        graph = expand.dequantize_weights(self._job.expanded)
        wanted = wanted_hessians(graph, rules, layerwise)
        if not wanted:
            return Statistics()
        hessians = collect_hessians(graph, wanted, samples, self._job.state, self._job.settings.working_memory)
        return replace(hessians, model_id=self._job.source.fingerprint)

    def observer(self, rules: RuleMatches, tensor_observer: TensorObserver | None = None) -> Observer:
        """Return an observer of every activation's range. It also calls the functions that users registered."""
        graph = expand.dequantize_weights(self._job.expanded)
        source = self._job.source if graph is self._job.original else None
        return Observer(graph, self._job.state, source, self._observing_plugins(rules), tensor_observer)

    def _collect_ranges(self, needs: Needs) -> Statistics:
        key = needs.histograms, tuple(self._observing_plugins(needs.rules).items())
        if key not in self._ranges:
            self._ranges[key] = self._load_or_calibrate(needs)
        return self._ranges[key]

    def _load_or_calibrate(self, needs: Needs) -> Statistics:
        if self._job.given_statistics is not None:
            return self._saved_statistics
        if self._split is not None:
            return self._calibrate(needs, track(self._split.fit(), "calibrating", "sample"))
        if self._job.has_ranges:
            return Statistics(given_ranges(self._job.expanded, self._job.settings.overrides))
        raise PlanError(
            f"{needs.recipe.name}: it needs calibration; pass samples (-d, data=) or statistics "
            "(--stats), or use a recipe such as dynamic_wi8_afp32"
        )

    @cached_property
    def _saved_statistics(self) -> Statistics:
        given = self._job.given_statistics
        assert given is not None
        statistics = Statistics.load(given)
        if not self._job.settings.trust_data:
            where = os.fspath(given) if isinstance(given, str | os.PathLike) else "the statistics"
            refuse_unfit(statistics, where, self._job.source, self._job.original, self._job.state, self._job.samples)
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
            observed = run_isolated(self._job.original, calibrate, samples)
        return replace(observed, model_id=self._job.source.fingerprint)

    def _collect_hessians(self, needs: Needs) -> Statistics:
        if self._split is None:
            # GPTQ cannot do without them, and this says what is missing. The other algorithms fall back.
            return self._collect_ranges(needs) if needs.recipe.needs_calibration else Statistics()
        key = tuple(match.rule and match.rule.algorithm_key for match in needs.rules.values())
        if key not in self._hessians:
            self._hessians[key] = self.hessians(needs.rules, self._split.fit(), layerwise=False)
        return self._hessians[key]

    def _observe_rewritten(self, graph: Graph, labels: Collection[str], needs: Needs) -> Statistics:
        def collect(samples: Iterator[Sample]) -> Statistics:
            channels = ChannelObserver(_tensor_count(self._job.original), self._job.settings.working_memory)
            histograms = HistogramObserver()

            def observe(label: str, values: np.ndarray) -> None:
                if label in labels:
                    channels.add(label, values)
                    if needs.histograms:
                        histograms.add(label, values)

            observed = observe_all(
                expand.dequantize_weights(graph), self._job.state, samples, self._job.is_large, observe
            )
            ranges = {label: span for label, span in observed.ranges.items() if label in labels}
            return Statistics(ranges, extras=histograms.entries(), channels=channels.channel_statistics())

        assert self._split
        return run_isolated(graph, collect, track(self._split.fit_subset, "calibrating again", "sample"))

    def _observe(
        self, rules: RuleMatches, samples: Iterator[Sample], tensor_observer: TensorObserver | None
    ) -> Statistics:
        graph = expand.dequantize_weights(self._job.expanded)
        source = self._job.source if graph is self._job.original else None
        plugins = self._observing_plugins(rules)
        return observe_all(
            graph, self._job.state, samples, self._job.is_large and not plugins, tensor_observer, source, plugins
        )

    def _observing_plugins(self, rules: RuleMatches) -> Mapping[int, Plugin]:
        """Return, by op id, the registered algorithms that bring a calibration function."""
        plugins = {op.id: rules[op.id].plugin_for(op) for op in self._job.original.ops(virtual=True) if op.id in rules}
        return {op_id: plugin for op_id, plugin in plugins.items() if plugin and plugin.observe}


def _tensor_count(graph: Graph) -> int:
    return sum(len(op.outputs) for op in graph.ops(virtual=True))
