"""Run a model on real values, whatever the types of its ports."""

from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.data.samples import DataLike, Samples
from ai_quant.errors import DataError, listing
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.ops.state import state_pairs
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.session import Session


class Predictor:
    """One interpreter in this process, which keeps a model's state from call to call."""

    def __init__(self, source: ModelSource) -> None:
        graph = read_model(source)
        self._state = state_pairs(graph, None)
        self._session = Session(source.runnable, signature_specs(graph, self._state))
        # The readers of samples take whole numbers for the stored values of a quantized input.
        ports = [graph.tensors[i] for signature in graph.entry_points for i in signature.inputs.values()]
        real = {port.id: replace(port, dtype="float32", qparams=None) for port in ports if port.is_quantized}
        self._graph = replace(graph, tensors={**graph.tensors, **real})

    def predict(self, data: DataLike) -> Any:
        samples = Samples(self._graph, data, self._state, is_trusted=True)
        samples.refuse_if_guessed()
        calls: dict[str, list[Feed]] = {}
        for key, feed in samples:
            calls.setdefault(key, []).append(self._session.run(key, feed))
        if len(calls) > 1:
            raise DataError(f"{samples.name}: it fits the signatures {listing(calls)}; pass {{signature: samples}}")
        (answers,) = calls.values()
        outputs = {name: _joined([answer[name] for answer in answers]) for name in answers[0]}
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def _joined(values: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """Return the outputs of several calls as one array, or as a list if their shapes differ."""
    if len(values) == 1:
        return values[0]
    if len({own.shape for own in values}) > 1:
        return values
    return np.concatenate(values) if values[0].shape[:1] == (1,) else np.stack(values)
