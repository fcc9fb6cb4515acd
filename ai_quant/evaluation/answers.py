"""Notice that the float model gives every sample one answer. Its quantized form then agrees with it too easily."""

from collections.abc import Iterable

import numpy as np

from ai_quant.data.variety import LEAST_SAMPLES, variation
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.model.graph import Graph

_LEAST_VARIATION = 0.01  # of some value of some output, as a share of its size
_LEAST_CLASSES = 3  # a detector of two classes may rightly find nothing in any sample
_LEAST_CLASSIFIED = 16
_LEAST_LEAD = 2  # times an even share of the probability; a class with less is no answer at all
_MOST_VALUES = 1 << 12  # that are kept of each output


def gives_one_answer(graph: Graph, outputs: Iterable[Sample]) -> bool:
    """Return whether, over enough samples, every output stays the same or picks the same one of several classes."""
    tensors = {(s.key, name): i for s in graph.entry_points for name, i in s.outputs.items()}
    kept: dict[int, list[np.ndarray]] = {}
    for key, values in outputs:
        for name, value in values.items():
            if value.size and value.dtype.kind != "c":
                stride = 1 + 2 * (value.size // (2 * _MOST_VALUES))
                kept.setdefault(tensors[key, name], []).append(value.ravel()[::stride].copy())
    return bool(kept) and all(_is_one_answer(graph, tensor, values) for tensor, values in kept.items())


def _is_one_answer(graph: Graph, tensor: int, values: list[np.ndarray]) -> bool:
    if len(values) < LEAST_SAMPLES:
        return False
    if variation(values) < _LEAST_VARIATION:
        return True
    maker = graph.producers.get(tensor)
    classes = max(graph.tensors[tensor].shape[-1:], default=1)
    is_classifier = maker is not None and maker.kind == "SOFTMAX" and classes >= _LEAST_CLASSES
    if not is_classifier or len(values) < _LEAST_CLASSIFIED or any(len(value) != classes for value in values):
        return False
    table = np.stack(values)
    return len(set(table.argmax(1).tolist())) == 1 and bool(table.max(1).mean() * classes > _LEAST_LEAD)
