"""Run a float model on samples in LiteRT, and keep the true minimum and maximum of each activation."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ai_quant.algorithms.registry import Plugin
from ai_quant.base.parallel import for_each, thread_count
from ai_quant.base.scratch import ScratchFolder, blaming_scratch, scratch_folder
from ai_quant.errors import InterpreterError
from ai_quant.litert.model.calls import Feed, Sample, StatePairs
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import save_model
from ai_quant.litert.ops.effects import is_pure
from ai_quant.litert.runtime.activation_cache import ActivationCache
from ai_quant.litert.runtime.isolation import cannot_calibrate
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.segments import segments_to
from ai_quant.litert.runtime.session import Session
from ai_quant.numerics import kernels
from ai_quant.pipeline.calibration.probes import MAIN, READ, RESET, add_probes, float_activations
from ai_quant.pipeline.calibration.statistics import Range, Statistics, finite_range

_THREADED_FROM_BYTES = 32 << 20  # on smaller models, threads cost more than they save
_COARSE_FROM_ELEMENTS = 1 << 12  # per activation; below that, the time goes to Python and not to the kernels
_MANY_ACTIVATIONS = 4000  # to keep more, XNNPACK takes seconds to prepare, and that grows with their cube
_SIDE_BY_SIDE_ELEMENTS = 1 << 24  # of all activations, which each interpreter holds

TensorObserver = Callable[[str, np.ndarray], None]  # sees each activation by its label, and must keep no view of it


class _Watched(NamedTuple):
    """The float activations of one signature."""

    subgraph: int
    tensors: list[int]
    indices: list[int]  # of those tensors within the subgraph, by which the interpreter knows them


class Observer:
    """Records ranges in one interpreter, so that samples can come a few at a time.

    `source` is the graph's file, if it has one. `plugins` are by the id of the op that they observe.
    """

    def __init__(
        self,
        graph: Graph,
        state: StatePairs,
        source: ModelSource | None = None,
        plugins: Mapping[int, Plugin] | None = None,
        tensor_observer: TensorObserver | None = None,
    ) -> None:
        self._graph = graph
        self._plugins = plugins or {}
        self._tensor_observer = tensor_observer
        self._plugin_results: dict[str, Any] = {}
        self._probed = add_probes(graph)
        # LiteRT does not write the results of a call that nothing reads, so they hold whatever was in their memory.
        self._unread = {i for op in graph.ops("WHILE", "IF") for i in op.outputs if not graph.consumers(i)}
        self._watched = {signature.key: self._watch(signature.subgraph) for signature in graph.entry_points}
        count = max(graph.tensors, default=0) + 1
        self._lows = np.full(count, np.inf, np.float32)
        self._highs = np.full(count, -np.inf, np.float32)
        self._sample_count = 0
        self._lock = threading.Lock()

        self._folder: ScratchFolder | None = None
        if source is None or self._probed.tensors:
            self._folder = ScratchFolder()
            path = self._folder.path / "model.tflite"
            with blaming_scratch():
                save_model(self._probed.graph, path)
            source = ModelSource.open(path)
        specs = signature_specs(self._probed.graph, {MAIN: state.get("", {}), **state})
        if not graph.signatures:
            specs = [replace(spec, key="", key_in_file=MAIN) if spec.key == MAIN else spec for spec in specs]

        sizes = [graph.tensors[i].size for watched in self._watched.values() for i in watched.tensors]
        is_coarse = sum(sizes) >= _COARSE_FROM_ELEMENTS * len(sizes)
        is_large = source.size >= _THREADED_FROM_BYTES
        if any(graph.ops("CUSTOM")):  # XNNPACK has the only kernel of some
            xnnpack = True
        elif self._probed.tensors:  # XNNPACK runs some composites by itself, and their decompositions go unseen
            xnnpack = False
        else:
            xnnpack = is_coarse or is_large or len(sizes) < _MANY_ACTIVATIONS
        threads = thread_count() if is_large else 1
        self._new_session = partial(Session, source.runnable, specs, xnnpack, threads, keep_activations=True)

        is_light = is_coarse and not is_large and sum(sizes) < _SIDE_BY_SIDE_ELEMENTS
        is_ordered = tensor_observer or plugins or any(state.values())
        self._side_by_side = is_light and not is_ordered and all(is_pure(graph, op) for op in graph.ops())
        try:
            self._session = self._new_session()
            self.forget()
        except InterpreterError as cause:
            raise cannot_calibrate(self._graph, cause) from None

    def _watch(self, subgraph: int) -> _Watched:
        indices = {tensor: index for index, tensor in enumerate(self._probed.graph.subgraphs[subgraph].tensors)}
        tensors = [i for i in float_activations(self._graph, self._graph.subgraphs[subgraph]) if i not in self._unread]
        return _Watched(subgraph, tensors, [indices[tensor] for tensor in tensors])

    def close(self) -> None:
        del self._session
        if self._folder:
            self._folder.remove()

    def run_all(self, samples: Iterable[tuple[str, Feed]]) -> None:
        """Run all samples. Where their order cannot matter, each core has an interpreter of its own."""
        if not self._side_by_side:
            for sample in samples:
                self.run(*sample)
            return
        idle: queue.SimpleQueue[Session] = queue.SimpleQueue()
        idle.put(self._session)

        def run(sample: tuple[str, Feed]) -> None:
            with self._lock:
                session = self._new_session() if idle.empty() else idle.get()
            self._measure(session, *sample)
            idle.put(session)

        for_each(run, samples)

    def run(self, key: str, feed: Feed) -> Feed:
        """Run one sample, note its extremes, and return its outputs."""
        outputs = self._measure(self._session, key, feed)
        watched = self._watched[key]
        if self._tensor_observer:
            self._show(self._tensor_observer, watched)
        if self._plugins:
            self._call_plugins(watched.subgraph)
        return outputs

    def _call_plugins(self, subgraph: int) -> None:
        for op in self._graph.subgraphs[subgraph].all_ops:
            plugin = self._plugins.get(op.origin)
            if plugin and plugin.observe:
                plugin.observe(self._graph, op, self._values(op, subgraph), self._plugin_results)

    def _measure(self, session: Session, key: str, feed: Feed) -> Feed:
        try:
            outputs = session.run(key, feed)
        except InterpreterError as cause:
            raise cannot_calibrate(self._graph, cause) from None
        subgraph, tensors, indices = self._watched[key]
        extremes = kernels.bounds_of_each([session.activation(subgraph, index) for index in indices])
        with self._lock:
            self._widen(tensors, *extremes.T)
            self._sample_count += 1
        return outputs

    def _show(self, observer: TensorObserver, watched: _Watched) -> None:
        subgraph, tensors, indices = watched
        for tensor, index in zip(tensors, indices, strict=True):
            values = self._session.activation(subgraph, index)
            # A kernel may give its result another type than the file states.
            if values is not None and values.size and values.dtype == np.float32:
                observer(self._graph.tensors[tensor].label, values)

    def _values(self, op: Op, subgraph: int) -> dict[str, np.ndarray]:
        """Return copies of an op's operands after the last sample, by label."""
        indices = self._probed.graph.subgraphs[subgraph].tensors
        found = ((i, self._session.activation(subgraph, indices.index(i))) for i in op.operands)
        return {self._graph.tensors[i].label: value.copy() for i, value in found if value is not None}

    def forget(self) -> None:
        """Start the statistics afresh. The model's own state carries on."""
        self._lows[:] = np.inf
        self._highs[:] = -np.inf
        self._sample_count = 0
        self._plugin_results.clear()
        if self._probed.tensors:
            self._session.run(RESET, {})

    def statistics(self) -> Statistics:
        """Return the ranges of all samples so far, with what the plugins have recorded."""
        if self._probed.tensors:
            probes = self._session.run(READ, {})
            for index, tensors in self._probed.tensors.items():
                self._widen(tensors, probes[f"low/{index}"], probes[f"high/{index}"])
        unread = [i for i in self._unread if i != ABSENT and self._graph.tensors[i].is_float]
        if self._sample_count:  # they share their scales with operands that were observed
            self._widen(unread, np.zeros(len(unread)), np.zeros(len(unread)))
        # Adding zero turns -0 into 0. Which of them won would depend on the order of the samples.
        lows = (self._lows + 0).tolist()
        highs = (self._highs + 0).tolist()
        seen = (tensor for tensor in self._graph.tensors.values() if lows[tensor.id] <= highs[tensor.id])
        ranges = {tensor.label: finite_range(lows[tensor.id], highs[tensor.id]) for tensor in seen}
        of_plugins = Statistics.load(self._plugin_results)
        return Statistics({**ranges, **of_plugins.ranges}, self._sample_count, extras=of_plugins.extras)

    def _widen(self, tensors: Sequence[int], lows: np.ndarray, highs: np.ndarray) -> None:
        self._lows[tensors] = np.fmin(self._lows[tensors], lows)
        self._highs[tensors] = np.fmax(self._highs[tensors], highs)


def observe_all(
    graph: Graph,
    state: StatePairs,
    samples: Iterable[Sample],
    by_segment: bool,
    tensor_observer: TensorObserver | None = None,
    source: ModelSource | None = None,
    plugins: Mapping[int, Plugin] | None = None,
) -> Statistics:
    """Return the ranges of all samples. `by_segment` holds only some layers' weights in memory at a time."""
    if not by_segment:
        with contextlib.closing(Observer(graph, state, source, plugins, tensor_observer)) as observer:
            observer.run_all(samples)
            return observer.statistics()

    ranges: dict[str, Range] = {}

    def show_once(label: str, values: np.ndarray) -> None:
        if tensor_observer and label not in ranges:  # a tensor between two segments is in both
            tensor_observer(label, values)

    with scratch_folder() as folder:
        cache = ActivationCache(graph, samples, folder)
        signatures = [signature for signature in graph.entry_points if signature.key in cache.keys]
        outputs = (i for signature in signatures for i in signature.outputs.values())
        for segment in segments_to(graph, set(cache.keys), state, outputs):
            with contextlib.closing(Observer(segment.graph, segment.state, None, None, show_once)) as observer:
                cache.feed(segment, observer.run, cache.reaching(segment))
                ranges |= observer.statistics().ranges
            cache.drop(segment.spent)
    return Statistics(ranges, len(cache.keys))
