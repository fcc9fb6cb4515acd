"""Notice that the float model gives every sample one answer. Its quantized form then agrees with it too easily."""

import numpy as np

from ai_quant.data.variety import LEAST_SAMPLES, variation
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph

# Of some value of some output, as a share of its size. Other values may lie far from zero, as air pressures do.
_LEAST_VARIATION_OF_SHARES = 0.01
_LEAST_VARIATION = 1e-5
_LEAST_CLASSES = 3  # a detector of two classes may rightly find nothing in any sample
_LEAST_CLASSIFIED = 16
_LEAST_LEAD = 2  # times an even share of the probability; a class with less is no answer at all
_MOST_VALUES = 1 << 12  # that are kept of each output
_MOST_SAMPLES = 2048


class OneAnswer:
    """The metric that tells whether every float output stays the same, or picks the same one of several classes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tensors = {(s.key, name): i for s in graph.entry_points for name, i in s.outputs.items()}
        self._kept: dict[int, list[np.ndarray]] = {}

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        for name, value in expected.items():
            if value.size and value.dtype.kind != "c":
                kept = self._kept.setdefault(self._tensors[sample[0], name], [])
                if len(kept) < _MOST_SAMPLES:
                    kept.append(value.ravel()[:: 1 + 2 * (value.size // (2 * _MOST_VALUES))].copy())

    def result(self) -> bool:
        return bool(self._kept) and all(_is_one_answer(self._graph, *pair) for pair in self._kept.items())


def _is_one_answer(graph: Graph, tensor: int, values: list[np.ndarray]) -> bool:
    if len(values) < LEAST_SAMPLES:
        return False
    are_shares = all(np.abs(value).max() <= 1 for value in values)
    if variation(values) < (_LEAST_VARIATION_OF_SHARES if are_shares else _LEAST_VARIATION):
        return True
    maker = graph.producers.get(tensor)
    classes = max(graph.tensors[tensor].shape[-1:], default=1)
    is_classifier = maker is not None and maker.kind == "SOFTMAX" and classes >= _LEAST_CLASSES
    if not is_classifier or len(values) < _LEAST_CLASSIFIED or any(len(value) != classes for value in values):
        return False
    table = np.stack(values)
    return len(set(table.argmax(1).tolist())) == 1 and bool(table.max(1).mean() * classes > _LEAST_LEAD)
