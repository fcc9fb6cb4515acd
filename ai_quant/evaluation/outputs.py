"""What is measured of each output, one sample at a time."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ai_quant.base import text
from ai_quant.errors import DataError, listing, suggest
from ai_quant.evaluation.logits import LOGITS, Divergence, kind_of_scores, token_input
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.model.calls import Feed
from ai_quant.model.graph import Graph, Signature

# A channel is lost if its error has half the power of its values, over enough values to tell.
_LOST_SHARE, _MIN_CHANNEL_VALUES = 0.5, 8


@dataclass(frozen=True)
class LostChannels:
    axis: int
    indices: tuple[int, ...]
    total: int
    size: float  # the root mean square of the float values, in the median of those channels

    def __str__(self) -> str:
        runs = np.split(np.array(self.indices), np.flatnonzero(np.diff(self.indices) > 1) + 1)
        spans = listing((f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs), 6)
        return f"{len(self.indices)} of {text.counted(self.total, 'channel')} along axis {self.axis} ({spans})"


@dataclass(frozen=True)
class OutputComparison:
    snr_db: float
    mse: float | None
    cosine: float | None
    top1_agreement: float | None
    scores: str | None = None  # "logits" or "probabilities", if it holds either
    kl_divergence: float | None = None
    float_perplexity: float | None = None
    quantized_perplexity: float | None = None
    lost_channels: LostChannels | None = None
    fault: str | None = None


class OutputMeters:
    """`logits` names outputs that hold logits, beside those that are recognized."""

    def __init__(self, graph: Graph, logits: Collection[str] = ()) -> None:
        self._graph, self._logits = graph, logits
        self._entries = {entry.key: entry for entry in graph.entries}
        self._meters: dict[str, _Meter] = {}
        known = [
            form for entry in graph.entries for name in entry.outputs for form in (name, self.title(entry.key, name))
        ]
        for name in logits:
            if name not in known:
                raise DataError(f'{graph.source}: it has no output "{name}"; {suggest(name, known)}')

    def title(self, key: str, name: str) -> str:
        return f"{key}/{name}" if len(self._entries) > 1 else name

    def add(self, key: str, feed: Feed, expected: Feed, actual: Feed) -> None:
        for name, value in expected.items():
            title = self.title(key, name)
            if title not in self._meters:
                self._meters[title] = _Meter(self._divergence(self._entries[key], name, value))
            self._meters[title].add(value, actual.get(name, np.zeros(0)), feed)

    def results(self) -> dict[str, OutputComparison]:
        return {title: meter.result() for title, meter in self._meters.items()}

    def lost_by_tensor(self) -> dict[int, LostChannels]:
        results = self.results()
        ends = ((i, self.title(key, name)) for key, entry in self._entries.items() for name, i in entry.outputs.items())
        return {i: lost for i, title in ends if title in results and (lost := results[title].lost_channels)}

    def _divergence(self, entry: Signature, name: str, value: np.ndarray) -> Divergence | None:
        if value.dtype.kind != "f" or value.ndim == 0 or value.shape[-1] < 2:
            return None
        tokens = token_input(self._graph, entry, name)
        is_named = "logit" in name.lower() or name in self._logits or self.title(entry.key, name) in self._logits
        kind = kind_of_scores(value) or (LOGITS if tokens or is_named else None)
        return Divergence(kind, tokens) if kind else None


class _Meter:
    def __init__(self, divergence: Divergence | None) -> None:
        self._closeness, self._divergence = ErrorStats(), divergence
        self._channels: list[_Channels] | None = None

    def add(self, expected: np.ndarray, actual: np.ndarray, feed: Feed) -> None:
        self._closeness.add(expected, actual)
        if self._closeness.fault or not expected.size:
            return
        if self._divergence:
            # Rare classes always round to nothing, so channels say little of scores.
            self._divergence.add(expected, actual, feed)
        elif expected.dtype.kind == "f":
            if self._channels is None:
                self._channels = [_Channels(axis, expected.shape[axis]) for axis in _channel_axes(expected.shape)]
            self._channels = [channels for channels in self._channels if channels.add(expected, actual)]

    def result(self) -> OutputComparison:
        near, scores = self._closeness, None if self._closeness.fault else self._divergence
        return OutputComparison(
            near.snr_db,
            near.mse,
            near.cosine,
            near.top1_agreement,
            scores.kind if scores else None,
            scores.kl_divergence if scores else None,
            *(scores.perplexities if scores else (None, None)),
            lost_channels=next(filter(None, (channels.lost() for channels in self._channels or ())), None),
            fault=near.fault,
        )


def _channel_axes(shape: tuple[int, ...]) -> list[int]:
    """The last axis, and before it the second if that is shorter, as in a detector's [1, 84, 8400]."""
    second = [1] if len(shape) > 2 and 1 < shape[1] < shape[-1] else []
    return second + ([len(shape) - 1] if shape and shape[-1] > 1 else [])


class _Channels:
    def __init__(self, axis: int, count: int) -> None:
        self._axis, self._values = axis, 0
        self._signal, self._noise = np.zeros(count), np.zeros(count)

    def add(self, expected: np.ndarray, actual: np.ndarray) -> bool:
        """False if the axis changes its length, and so holds no channels."""
        count = len(self._signal)
        if expected.shape[self._axis : self._axis + 1] != (count,):
            return False
        with np.errstate(invalid="ignore", over="ignore"):
            for total, values in ((self._signal, expected), (self._noise, expected - actual)):
                rows = np.moveaxis(values, self._axis, -1).reshape(-1, count)
                total += np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        self._values += expected.size // count
        return True

    def lost(self) -> LostChannels | None:
        lost = np.flatnonzero((self._noise > _LOST_SHARE * self._signal) & (self._signal > 0))
        if self._values < _MIN_CHANNEL_VALUES or not len(lost):
            return None
        size = float(f"{np.sqrt(np.median(self._signal[lost]) / self._values):.3g}")
        return LostChannels(self._axis, tuple(lost.tolist()), len(self._signal), size)
