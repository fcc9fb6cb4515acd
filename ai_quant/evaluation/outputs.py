"""What is measured of each output, one sample at a time."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.base import text
from ai_quant.errors import DataError, listing, suggest
from ai_quant.evaluation.accuracy import Score
from ai_quant.evaluation.logits import LOGITS, Divergence, kind_of_scores, token_input
from ai_quant.evaluation.metrics import ErrorStats, errors_of, output_title
from ai_quant.evaluation.tasks.task import TaskFigures
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.ops.output_kinds import CLASSES

# A channel is lost if its error has half the power of its values, over enough values to tell.
_LOST_SHARE = 0.5
_MIN_CHANNEL_VALUES = 8


@dataclass(frozen=True)
class LostChannels:
    """The channels of an output whose error is about as large as their values."""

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
    """The figures of one output."""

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
    """The metric that gives each output's `OutputComparison`, by title.

    `logits` names outputs that hold logits, beside those that are recognized.
    """

    def __init__(self, graph: Graph, logits: Collection[str] = ()) -> None:
        self._graph = graph
        self._logits = logits
        self._signatures = {signature.key: signature for signature in graph.entry_points}
        self._meters: dict[str, _Meter] = {}
        known = []
        for signature in graph.entry_points:
            for name in signature.outputs:
                known += [name, output_title(graph, signature.key, name)]
        for name in logits:
            if name not in known:
                raise DataError(f'{graph.source}: it has no output "{name}"; {suggest(name, known)}')

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        key, feed = sample
        for name, value in expected.items():
            title = output_title(self._graph, key, name)
            if title not in self._meters:
                self._meters[title] = _Meter(
                    errors_of(self._graph, key, name), self._divergence(self._signatures[key], name, value)
                )
            self._meters[title].add(value, actual.get(name, np.zeros(0)), feed)

    def result(self) -> dict[str, OutputComparison]:
        return {title: meter.result() for title, meter in self._meters.items()}

    def _divergence(self, signature: Signature, name: str, value: np.ndarray) -> Divergence | None:
        """Return a meter of KL divergence if the output holds scores over classes or tokens."""
        if value.dtype.kind != "f" or value.ndim == 0 or value.shape[-1] < 2:
            return None
        tokens = token_input(self._graph, signature, name)
        title = output_title(self._graph, signature.key, name)
        is_named = "logit" in name.lower() or name in self._logits or title in self._logits
        kind = kind_of_scores(value)
        if kind is None and (tokens or is_named):
            kind = LOGITS
        return Divergence(kind, tokens) if kind else None


def with_top1_for_classes(
    outputs: Mapping[str, OutputComparison], tasks: Mapping[str, TaskFigures], score: Score | None
) -> dict[str, OutputComparison]:
    """Return the outputs, with a top-1 agreement only for those that hold scores. Of boxes it would mean nothing."""
    classes = {title for title, task in tasks.items() if task.kind == CLASSES}
    if score and score.output:
        classes.add(score.output)
    return {
        title: output if title in classes or output.scores else replace(output, top1_agreement=None)
        for title, output in outputs.items()
    }


def lost_channels_by_tensor(graph: Graph, outputs: Mapping[str, OutputComparison]) -> dict[int, LostChannels]:
    """Return the lost channels of the outputs that have some, by tensor id."""
    found = {}
    for signature in graph.entry_points:
        for name, tensor in signature.outputs.items():
            output = outputs.get(output_title(graph, signature.key, name))
            if output and output.lost_channels:
                found[tensor] = output.lost_channels
    return found


class _Meter:
    """All that is accumulated for one output."""

    def __init__(self, errors: ErrorStats, divergence: Divergence | None) -> None:
        self._errors = errors
        self._divergence = divergence
        self._channels: list[_Channels] | None = None

    def add(self, expected: np.ndarray, actual: np.ndarray, feed: Feed) -> None:
        self._errors.add(expected, actual)
        if self._errors.fault or not expected.size or expected.shape != actual.shape:
            return
        if self._divergence:
            # Rare classes always round to nothing, so channels say little of scores.
            self._divergence.add(expected, actual, feed)
        elif expected.dtype.kind == "f":
            if self._channels is None:
                self._channels = [_Channels(axis, expected.shape[axis]) for axis in _channel_axes(expected.shape)]
            self._channels = [channels for channels in self._channels if channels.has_axis(expected)]
            for channels in self._channels:
                channels.add(expected, actual)

    def result(self) -> OutputComparison:
        errors = self._errors
        lost_by_axis = (channels.lost() for channels in self._channels or ())
        lost = next((lost for lost in lost_by_axis if lost), None)
        result = OutputComparison(
            errors.snr_db, errors.mse, errors.cosine, errors.top1_agreement, lost_channels=lost, fault=errors.fault
        )
        if errors.fault or not self._divergence:
            return result
        before, after = self._divergence.perplexities
        return replace(
            result,
            scores=self._divergence.kind,
            kl_divergence=self._divergence.kl_divergence,
            float_perplexity=before,
            quantized_perplexity=after,
        )


def _channel_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the last axis, and before it the second if that is shorter, as in a detector's [1, 84, 8400]."""
    axes = []
    if len(shape) > 2 and 1 < shape[1] < shape[-1]:
        axes.append(1)
    if shape and shape[-1] > 1:
        axes.append(len(shape) - 1)
    return axes


class _Channels:
    """The signal and the noise of each channel along one axis of an output."""

    def __init__(self, axis: int, count: int) -> None:
        self._axis = axis
        self._values = 0  # seen of each channel
        self._signal = np.zeros(count)
        self._noise = np.zeros(count)

    def has_axis(self, values: np.ndarray) -> bool:
        """Return whether the axis keeps its length in these values. One that changes holds no channels."""
        return values.shape[self._axis : self._axis + 1] == (len(self._signal),)

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        count = len(self._signal)
        with np.errstate(invalid="ignore", over="ignore"):
            for total, values in ((self._signal, expected), (self._noise, expected - actual)):
                rows = np.moveaxis(values, self._axis, -1).reshape(-1, count)
                total += np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        self._values += expected.size // count

    def lost(self) -> LostChannels | None:
        lost = np.flatnonzero((self._noise > _LOST_SHARE * self._signal) & (self._signal > 0))
        if self._values < _MIN_CHANNEL_VALUES or not len(lost):
            return None
        size = float(f"{np.sqrt(np.median(self._signal[lost]) / self._values):.3g}")
        return LostChannels(self._axis, tuple(lost.tolist()), len(self._signal), size)
