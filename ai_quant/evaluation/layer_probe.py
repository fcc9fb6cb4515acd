"""Measure every layer of two models. This runs in a child process, as `layers.measure_layers` asks."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.errors import InterpreterError
from ai_quant.evaluation.layer_meter import LayerMeter, Rescaling, ScalarQParams
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.evaluation.pairing import Pairing
from ai_quant.evaluation.tensors import TensorReader
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.runtime import submodels
from ai_quant.litert.runtime.ports import aligned_signatures, signature_specs
from ai_quant.litert.runtime.segments import is_large

# Following one layer's error to the outputs costs a float pass per sample, so it is rationed.
_MIN_TRACED_LAYERS = 12
_MAX_TRACED_LAYERS = 96
_TRACING_BYTES = 6 << 30  # that all passes together may touch
_MIN_OP_BYTES = 1 << 14  # what the call of a small op counts as
_CLEAN_DB = 70.0  # a layer this exact is not worth tracing


class LayerProbe:
    """The object that a worker hosts. Its public methods are the passes over the samples, in their order."""

    def __init__(self, original: Path | bytes, quantized: Path | bytes) -> None:
        self._models = original, quantized

    def load(self, state: dict[str, dict[str, str]], xnnpack: bool) -> None:
        np.seterr(all="ignore")  # a broken model overflows, and its figures then say so
        first, second = self._models
        original = read_model(first)
        quantized = read_model(second)
        self._pairing = pairing = Pairing(original, quantized)
        self._is_large = is_large(ModelSource.open(first).size)
        # XNNPACK would keep a second copy of a large model's weights.
        self._float = TensorReader(original, first, signature_specs(original, state), xnnpack and not self._is_large)
        self._quantized = TensorReader(quantized, second, aligned_signatures(quantized, original, state), xnnpack)
        self._subgraphs = {
            signature.key: pairing.graph.subgraphs[signature.subgraph] for signature in original.entry_points
        }
        self._layers = {
            key: {i: pairing.layers[i] for op in subgraph.all_ops for i in op.outputs if i in pairing.layers}
            for key, subgraph in self._subgraphs.items()
        }
        self._meters = {
            i: LayerMeter(ScalarQParams.of(pairing.matches[i]), i in pairing.masked) for i in pairing.layers
        }
        self._rescalings = {i: Rescaling() for i in pairing.layers if pairing.is_equalized(i)}
        self._fits: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._parts: dict[str, list[submodels.Submodel]] = {}
        self._reach: dict[int, float] = {}
        self._warnings: dict[str, None] = {}

    def fit(self, key: str, feed: Feed) -> None:
        """Estimate, from one more sample, how equalization rescaled each tensor."""
        self._run(key, feed)
        for tensor in self._rescalings.keys() & self._layers[key].keys():
            if pair := self._pair(tensor):
                self._rescalings[tensor].add(*pair)

    def finish_fit(self) -> None:
        """Fix the rescalings, and drop the layers next to a tensor that had too few values for one."""
        self._fits = {i: rescaling.fit() for i, rescaling in self._rescalings.items() if rescaling.is_sound}
        unfit = self._rescalings.keys() - self._fits.keys()
        if unfit:
            self._warnings["there are too few samples to compare the layers whose channels were rescaled"] = None
            for layers in self._layers.values():
                for tensor, ops in list(layers.items()):
                    if any(not unfit.isdisjoint(op.operands) for op in ops):
                        del layers[tensor]

    def survey(self, key: str, feed: Feed) -> None:
        """Widen each layer's range of float values, over which `measure` bins them."""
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
        graph = self._pairing.graph
        subgraph = self._subgraphs[key]
        pass_bytes = max(submodels.bytes_touched(graph, subgraph.ops), len(subgraph.ops) * _MIN_OP_BYTES, 1)
        passes = _TRACING_BYTES // pass_bytes
        worst = self._noisiest(key)[: min(max(passes // 2, _MIN_TRACED_LAYERS), _MAX_TRACED_LAYERS)]
        if self._is_large or not worst or not submodels.can_run_apart(graph, subgraph.ops):
            return
        model, targets = submodels.with_noise(graph, subgraph, set(worst))
        if model.has_state:
            return
        results: dict[int, dict[int, ErrorStats]] = {tensor: {} for tensor in worst}
        for feed in feeds[: max(passes // len(worst), 2)]:
            self._run(key, feed)
            noises = self._own_errors(key, results)
            no_noise = {i: np.zeros_like(self._expected(tensor)) for i, tensor in targets.items()}
            wanted = model.run(partial(self._given, no_noise))
            for source, tensor in targets.items():
                if tensor in noises:
                    outputs = model.run(partial(self._given, no_noise | {source: noises[tensor]}))
                    for output, got in outputs.items():
                        results[tensor].setdefault(output, ErrorStats()).add(wanted[output], got)
        for tensor, errors in results.items():
            if errors:
                self._reach[tensor] = min(stats.snr_db for stats in errors.values())

    def _noisiest(self, key: str) -> list[int]:
        """Return the float layers of a signature that add error, the worst first."""
        snrs = {}
        for tensor in self._layers[key]:
            snr = self._meters[tensor].own_snr_db
            if snr is not None and snr < _CLEAN_DB and self._pairing.graph.tensors[tensor].is_float:
                snrs[tensor] = snr
        return sorted(snrs, key=snrs.__getitem__)

    def _own_errors(self, key: str, wanted: Container[int]) -> dict[int, np.ndarray]:
        """Return the own error of these layers in the last run, on the float model's scale."""
        errors = {}
        for tensor, expected, actual, local in self._triples(key):
            if tensor in wanted and local is not None:
                gain = self._fits[tensor][0] if tensor in self._fits else 1
                errors[tensor] = self._meters[tensor].noise(expected, actual, local) / gain
        return errors

    def results(self) -> tuple[list[tuple[int, dict[str, Any]]], list[str]]:
        """Return the fields of each layer that held values, by tensor, and the warnings."""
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
        """Yield each layer's float values, its quantized ones, and the float layer's result on the quantized inputs."""
        pending = dict(self._layers[key])
        for tensor, local in self._local_results(key):
            del pending[tensor]
            pair = self._pair(tensor)
            if pair and local.size == pair[0].size:
                local = self._as_stored(tensor, local.reshape(pair[0].shape))
                yield tensor, self._as_stored(tensor, pair[0]), pair[1], local
        for tensor, ops in pending.items():
            if pair := self._pair(tensor):
                expected = self._as_stored(tensor, pair[0])
                # All the error of an input is its own.
                yield tensor, expected, pair[1], None if ops else expected

    def _local_results(self, key: str) -> Iterator[tuple[int, np.ndarray]]:
        if key not in self._parts:
            self._parts[key] = list(
                submodels.layers_apart(self._pairing.graph, self._layers[key], self._pairing.matches)
            )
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
        expected = self._expected(tensor)
        actual = self._quantized.read(self._pairing.matches[tensor])
        if expected is None or actual is None or expected.size != actual.size:
            return None
        return expected, actual.reshape(expected.shape).astype(expected.dtype, copy=False)

    def _inherited(self, tensor: int) -> np.ndarray | None:
        """Return what the quantized model holds for a tensor, on the float model's scale."""
        pair = self._pair(tensor) if tensor in self._pairing.matches else None
        if pair is None:
            return self._expected(tensor)
        _, actual = pair
        if tensor not in self._fits:
            return actual
        gain, offset = self._fits[tensor]
        return (actual - offset) / gain

    def _as_stored(self, tensor: int, values: np.ndarray) -> np.ndarray:
        """Return float values on the scale that equalization gave the tensor."""
        if tensor not in self._fits:
            return values
        gain, offset = self._fits[tensor]
        return values * gain + offset
