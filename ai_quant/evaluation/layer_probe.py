"""Measure every layer of two models. This runs in a child process, as `layers.measure_layers` asks."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.errors import InterpreterError
from ai_quant.evaluation.check import LARGE_MODEL_BYTES
from ai_quant.evaluation.layer_meter import LayerMeter, Rescaling, ScalarQParams
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.evaluation.pairing import Pairing
from ai_quant.evaluation.tensors import real_values
from ai_quant.model.calls import Feed
from ai_quant.model.graph import Graph, Tensor
from ai_quant.model.reader import read_model
from ai_quant.model.source import ModelSource
from ai_quant.runtime import submodels
from ai_quant.runtime.ports import aligned_signatures, signature_specs
from ai_quant.runtime.session import Session

# Following one layer's error to the outputs costs a float pass per sample, so it is rationed.
_TRACED_LAYERS, _TRACING_BYTES, _CLEAN_DB = (12, 96), 6 << 30, 70.0


class _Side:
    """One of the two models, with every tensor of its last run."""

    def __init__(self, graph: Graph, session: Session) -> None:
        self._graph, self.session = graph, session
        self._places = {t: (s.index, i) for s in graph.subgraphs for i, t in enumerate(s.tensors)}

    def read(self, tensor: Tensor) -> np.ndarray | None:
        values = self.session.activation(*self._places[tensor.id])
        if values is None:
            return None
        return real_values(self._graph, tensor, values) if tensor.is_quantized else values.copy()


class LayerProbe:
    """The object that a worker hosts. Its public methods are the passes over the samples, in their order."""

    def __init__(self, original: Path | bytes, quantized: Path | bytes) -> None:
        self._models = original, quantized

    def load(self, state: dict[str, dict[str, str]], xnnpack: bool) -> None:
        np.seterr(all="ignore")  # a broken model overflows, and its figures then say so
        first, second = self._models
        self._pairing = pairing = Pairing(read_model(first), read_model(second))
        self._is_large = ModelSource.open(first).size > LARGE_MODEL_BYTES
        original, quantized = pairing.original, pairing.quantized
        entries = signature_specs(original, state), aligned_signatures(quantized, original, state)
        # XNNPACK would keep a second copy of a large model's weights.
        self._float = _Side(original, Session(first, entries[0], xnnpack and not self._is_large, keep_activations=True))
        self._quantized = _Side(quantized, Session(second, entries[1], xnnpack, keep_activations=True))
        self._subgraphs = {entry.key: pairing.graph.subgraphs[entry.subgraph] for entry in original.entries}
        self._layers = {
            key: {i: pairing.layers[i] for op in subgraph.all_ops for i in op.outputs if i in pairing.layers}
            for key, subgraph in self._subgraphs.items()
        }
        self._meters = {i: LayerMeter(ScalarQParams.of(pairing.twins[i]), i in pairing.masked) for i in pairing.layers}
        self._rescalings = {i: Rescaling() for i in pairing.layers if pairing.is_equalized(i)}
        self._fits: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._parts: dict[str, list[submodels.Submodel]] = {}
        self._reach: dict[int, float] = {}
        self._warnings: dict[str, None] = {}

    def fit(self, key: str, feed: Feed) -> None:
        """The first pass, for a model with equalized tensors."""
        self._run(key, feed)
        for tensor in self._rescalings.keys() & self._layers[key].keys():
            if pair := self._pair(tensor):
                self._rescalings[tensor].add(*pair)

    def finish_fit(self) -> None:
        self._fits = {i: rescaling.fit() for i, rescaling in self._rescalings.items() if rescaling.is_sound}
        if unfit := self._rescalings.keys() - self._fits.keys():
            self._warnings["there are too few samples to compare the layers whose channels were rescaled"] = None
            for layers in self._layers.values():
                for tensor, ops in list(layers.items()):
                    if any(not unfit.isdisjoint(op.operands) for op in ops):
                        del layers[tensor]

    def survey(self, key: str, feed: Feed) -> None:
        self._run(key, feed)
        for tensor in self._layers[key]:
            if (expected := self._expected(tensor)) is not None:
                self._meters[tensor].survey(self._as_stored(tensor, expected))

    def measure(self, key: str, feed: Feed) -> None:
        self._run(key, feed)
        for tensor, expected, actual, local in self._triples(key):
            self._meters[tensor].add(expected, actual, local)

    def trace(self, key: str, feeds: Sequence[Feed]) -> None:
        """Put the worst layers' own errors into the float model, one at a time, and see what reaches the outputs."""
        graph, subgraph = self._pairing.graph, self._subgraphs[key]
        own = {i: db for i in self._layers[key] if (db := self._meters[i].own_snr_db) is not None and db < _CLEAN_DB}
        passes = _TRACING_BYTES // max(submodels.bytes_touched(graph, subgraph.ops), len(subgraph.ops) << 14, 1)
        count = min(max(passes // 2, _TRACED_LAYERS[0]), _TRACED_LAYERS[1])
        worst = sorted((i for i in own if graph.tensors[i].is_float), key=own.__getitem__)[:count]
        if self._is_large or not worst or not submodels.can_run_apart(graph, subgraph.ops):
            return
        model, targets = submodels.with_noise(graph, subgraph, set(worst))
        results: dict[int, dict[int, ErrorStats]] = {tensor: {} for tensor in worst}
        for feed in [] if model.has_state else feeds[: max(passes // len(worst), 2)]:
            self._run(key, feed)
            noises = {
                tensor: self._meters[tensor].noise(expected, actual, local) / self._fits.get(tensor, (1,))[0]
                for tensor, expected, actual, local in self._triples(key)
                if tensor in results and local is not None
            }
            calm = {i: np.zeros_like(self._expected(tensor)) for i, tensor in targets.items()}
            wanted = model.run(partial(self._given, calm))
            for source, tensor in targets.items():
                if tensor in noises:
                    for output, got in model.run(partial(self._given, calm | {source: noises[tensor]})).items():
                        results[tensor].setdefault(output, ErrorStats()).add(wanted[output], got)
        self._reach |= {i: min(near.snr_db for near in found.values()) for i, found in results.items() if found}

    def results(self) -> tuple[list[tuple[int, dict[str, Any]]], list[str]]:
        found = [
            (i, {**fields, "output_snr_db": self._reach.get(i), "weight_snr_db": self._pairing.weight_snr_db(i)})
            for i, meter in self._meters.items()
            if (fields := meter.result())
        ]
        return found, list(self._warnings)

    def _run(self, key: str, feed: Feed) -> None:
        self._float.session.run(key, feed)
        self._quantized.session.run(key, feed)

    def _triples(self, key: str) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray | None]]:
        """Per layer: the float values, the quantized ones, and the float layer's result on the quantized inputs."""
        pending = dict(self._layers[key])
        for tensor, local in self._local_results(key):
            del pending[tensor]
            if (pair := self._pair(tensor)) and local.size == pair[0].size:
                local = self._as_stored(tensor, local.reshape(pair[0].shape))
                yield tensor, self._as_stored(tensor, pair[0]), pair[1], local
        for tensor, ops in pending.items():
            if pair := self._pair(tensor):
                # All the error of an input is its own.
                yield tensor, (expected := self._as_stored(tensor, pair[0])), pair[1], None if ops else expected

    def _local_results(self, key: str) -> Iterator[tuple[int, np.ndarray]]:
        if key not in self._parts:
            self._parts[key] = list(submodels.layers_apart(self._pairing.graph, self._layers[key], self._pairing.twins))
        for part in list(self._parts[key]):
            try:
                yield from part.run(self._inherited).items()
            except InterpreterError as cause:
                self._parts[key].remove(part)
                self._warnings[f"some layers do not run apart, so their own error is unknown ({cause})"] = None
            if self._is_large and not part.has_state:
                part.unload()

    def _expected(self, tensor: int) -> np.ndarray | None:
        return self._float.read(self._pairing.original.tensors[tensor])

    def _given(self, values: dict[int, np.ndarray], tensor: int) -> np.ndarray | None:
        return values[tensor] if tensor in values else self._expected(tensor)

    def _pair(self, tensor: int) -> tuple[np.ndarray, np.ndarray] | None:
        expected, actual = self._expected(tensor), self._quantized.read(self._pairing.twins[tensor])
        if expected is None or actual is None or expected.size != actual.size:
            return None
        return expected, actual.reshape(expected.shape).astype(expected.dtype, copy=False)

    def _inherited(self, tensor: int) -> np.ndarray | None:
        """What the quantized model holds for a tensor, on the float model's terms."""
        if tensor not in self._pairing.twins or not (pair := self._pair(tensor)):
            return self._expected(tensor)
        return (pair[1] - self._fits[tensor][1]) / self._fits[tensor][0] if tensor in self._fits else pair[1]

    def _as_stored(self, tensor: int, values: np.ndarray) -> np.ndarray:
        return values * self._fits[tensor][0] + self._fits[tensor][1] if tensor in self._fits else values
