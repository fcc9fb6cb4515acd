"""Measure the slices of each output, since large values in one hide the ruin of small ones in another."""

from dataclasses import dataclass

import numpy as np

from ai_quant.base import text
from ai_quant.evaluation.metrics import Output, decibels, output_title
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_MOST_VALUES = 1 << 22  # of an output that is cut into slices
_MOST_STEPS = 256  # ops that are followed back from an output
_MOST_CHANNELS = 128  # a longer axis holds positions, classes or an embedding, not unlike quantities
_LEAST_VALUES = 16  # of a channel, over all samples, to tell its SNR


@dataclass(frozen=True)
class Slice:
    """A slice of an output, with its SNR."""

    output: str
    name: str  # such as 'channel 2'
    snr_db: float
    is_joined: bool  # the model computes it apart, and joins it to the rest; otherwise it is a channel

    def __str__(self) -> str:
        return f'{self.name} of the output "{text.shortened(self.output, 60)}"'


class WorstSlices:
    """The metric that gives the worst joined part of each output, and its worst channel along each short axis."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tensors = {(s.key, name): i for s in graph.entry_points for name, i in s.outputs.items()}
        self._powers: dict[Output, np.ndarray] = {}  # the signal and the noise of each element
        self._counts: dict[Output, int] = {}

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        for name, value in expected.items():
            other = actual.get(name)
            if other is None or other.shape != value.shape or value.dtype.kind != "f" or value.size > _MOST_VALUES:
                continue
            output = sample[0], name
            if output not in self._powers:
                self._powers[output] = np.zeros((2, *value.shape))
            powers = self._powers[output]
            if powers.shape[1:] == value.shape:
                is_finite = np.isfinite(value)
                powers[0] += np.square(np.where(is_finite, value, 0), dtype=np.float64)
                powers[1] += np.square(np.where(is_finite, value - other, 0), dtype=np.float64)
                self._counts[output] = self._counts.get(output, 0) + 1

    def result(self) -> list[Slice]:
        found = []
        for output, powers in self._powers.items():
            title = output_title(self._graph, *output)
            found += self._worst_part(title, self._tensors[output], powers)
            found += self._worst_channels(title, self._tensors[output], powers, self._counts[output])
        return found

    def _worst_part(self, title: str, tensor: int, powers: np.ndarray) -> list[Slice]:
        parts = _Parts(self._graph).of(tensor)
        if parts.shape != powers.shape[1:] or not parts.size or parts.min() == parts.max():
            return []
        signals, noises = (np.bincount(parts.ravel(), side.ravel()) for side in powers)
        return [
            Slice(title, f'the part "{text.shortened(self._graph.tensors[part].label, 60)}"', snr, is_joined=True)
            for part, snr in _worst(signals, noises)
        ]

    def _worst_channels(self, title: str, tensor: int, powers: np.ndarray, samples: int) -> list[Slice]:
        maker = next(self._graph.upstream([tensor]), None)
        if maker and maker.kind in ("SOFTMAX", "LOGISTIC"):
            return []  # rare classes always round to nothing
        shape = powers.shape[1:]
        axes = [len(shape) - 1] if shape else []
        if len(shape) > 2 and shape[1] < shape[-1]:  # as in a detector's [1, 84, 8400]
            axes.append(1)
        found = []
        for axis in axes:
            count = shape[axis]
            if 1 < count <= _MOST_CHANNELS and samples * powers[0].size >= _LEAST_VALUES * count:
                signals, noises = np.moveaxis(powers, axis + 1, -1).reshape(2, -1, count).sum(1)
                found += [Slice(title, f"channel {at}", snr, is_joined=False) for at, snr in _worst(signals, noises)]
        return found


def _worst(signals: np.ndarray, noises: np.ndarray) -> list[tuple[int, float]]:
    """Return the index and the SNR of the worst slice that has a signal, if any has."""
    snrs = {int(at): decibels(float(signals[at]), float(noises[at])) for at in np.flatnonzero(signals)}
    return sorted(snrs.items(), key=lambda item: item[1])[:1]


class _Parts:
    """Follows an output back through the ops that join and rearrange values."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._steps = 0

    def of(self, tensor: int) -> np.ndarray:
        """Return, for each element of a tensor, the id of the tensor that it was joined from."""
        shape = self._graph.tensors[tensor].shape
        if min(shape, default=0) < 0 or self._graph.tensors[tensor].size > _MOST_VALUES:
            return np.zeros(0, np.int64)
        self._steps += 1
        try:
            parts = self._from_inputs(tensor) if self._steps < _MOST_STEPS else None
        except ValueError:  # the stored shapes do not fit, as where they are known only in a run
            parts = None
        return parts if parts is not None and parts.shape == shape else np.broadcast_to(tensor, shape)

    def _from_inputs(self, tensor: int) -> np.ndarray | None:
        op = self._graph.producers.get(tensor)
        if op is None:
            return None
        if op.kind in ("CONCATENATION", "PACK"):
            parts = [self.of(i) for i in op.inputs]
            return np.stack(parts, op.option("axis")) if op.kind == "PACK" else np.concatenate(parts, op.option("axis"))
        if op.kind in _RESHAPES:
            return self.of(op.inputs[0]).reshape(self._graph.tensors[tensor].shape)
        order = self._graph.constant(op.input(1)) if op.kind == "TRANSPOSE" else None
        return self.of(op.inputs[0]).transpose(order.values().tolist()) if order else None
