"""Run the float model on a few samples, as they are and rescaled, to tell which of the two it was trained on.

A model that was trained on the given values has little to say of the rescaled ones, or says the same. Some models,
such as a regression without batch norms, only scale their outputs with their inputs, and then nothing can tell.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ai_quant.base.scratch import blaming_scratch, scratch_folder
from ai_quant.data.first_layer import typical_bias
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.writer import save_model
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.recording import record
from ai_quant.litert.runtime.segments import is_large

_TRIED_SAMPLES = 12
_MOST_VALUES = 1 << 16  # of an output, that are looked at
# Published image models correlate by at most 0.4 between the two scalings, and small ones without batch norms by 0.75.
_MOST_CORRELATION = 0.6
_LEAST_CHANGED = 0.2  # of the samples, whose class changes
_FOLDED_BIAS = 0.25  # folded batch norms leave at least this, and training without them a tenth of it
_FOLLOWING = 20  # an output whose variation changes by this factor follows the scale of the input
_LARGE_OUTPUT = 50
_SATURATED_LEAD = 80  # near this, a softmax rounds to 0
_DECIDED_LEAD = 3  # a model for raw pixels has up to half of this on pixels from 0 to 1


class Rescaling(enum.Enum):
    """The values that the model's first layer suggests."""

    TO_UNIT = enum.auto()
    TO_PIXELS = enum.auto()
    STANDARDIZED = enum.auto()


class Finding(enum.Enum):
    """What the run says of the samples as they were given."""

    WRONG = enum.auto()
    UNCLEAR = enum.auto()
    RIGHT = enum.auto()


@dataclass(frozen=True, eq=False)
class _Answers:
    """One output, with a row for each sample. A vector is read as the scores of classes, which it may not be."""

    rows: np.ndarray
    is_classifier: bool  # it is a vector of probabilities
    classes: np.ndarray
    lead: float  # of the best class over the worst, in logits; 0 unless it is a vector

    @classmethod
    def of(cls, graph: Graph, tensor: int, rows: np.ndarray) -> "_Answers":
        maker = graph.producers.get(tensor)
        is_vector = all(size == 1 for size in graph.tensors[tensor].shape[:-1])
        is_classifier = is_vector and maker is not None and maker.kind in ("SOFTMAX", "LOGISTIC")
        logits = rows
        if is_classifier:
            probabilities = np.hstack([rows, 1 - rows]) if rows.shape[1] == 1 else rows
            logits = np.log(np.maximum(probabilities, 1e-45))
        return cls(rows, is_classifier, logits.argmax(1), float(np.median(np.ptp(logits, 1))) if is_vector else 0)

    @property
    def variation(self) -> float:
        """By how much the output differs from sample to sample."""
        return float(np.sqrt(self.rows.var(0).mean()))

    @property
    def class_count(self) -> int:
        return len(set(self.classes.tolist()))

    @property
    def is_saturated(self) -> bool:
        return self.lead > _SATURATED_LEAD

    @property
    def is_decided(self) -> bool:
        return _DECIDED_LEAD < self.lead <= _SATURATED_LEAD


def try_rescaled(
    graph: Graph, state: StatePairs, samples: Sequence[Sample], name: str, rescaling: Rescaling, is_strong: bool
) -> Finding:
    """Tell whether the model works on the samples of one signature only once the input `name` is rescaled.

    `is_strong` says that the first layer's weights would be proof, if a batch norm were folded into them.
    """
    given = samples[:: -(-len(samples) // _TRIED_SAMPLES)]
    if len(given) < 2 or len({feed[name].shape for _, feed in given}) > 1:
        return Finding.UNCLEAR
    values = _rescaled(np.stack([feed[name] for _, feed in given]), rescaling)
    rescaled = [(key, {**feed, name: value}) for (key, feed), value in zip(given, values, strict=True)]
    outputs = _outputs(graph, state, [*given, *rescaled])
    if not outputs:
        return Finding.UNCLEAR
    tensor = max(outputs, key=lambda tensor: outputs[tensor].size)
    before, after = (_Answers.of(graph, tensor, rows) for rows in np.split(outputs[tensor], 2))
    if rescaling is Rescaling.TO_PIXELS:
        return _judge_small(before, after)
    if rescaling is Rescaling.STANDARDIZED:
        # Training on raw features may well saturate a classifier, but not with one answer.
        is_wrong = before.is_classifier and before.is_saturated and after.is_decided
        is_wrong = is_wrong and before.class_count == 1 < after.class_count
    else:
        has_batch_norms = is_strong and typical_bias(graph) > _FOLDED_BIAS
        is_wrong = before.is_saturated and after.is_decided
        is_wrong = is_wrong or (_differ(before, after) and (has_batch_norms or _is_awake(before, after)))
    if is_wrong:
        return Finding.WRONG
    follows_input = before.variation > _FOLLOWING * after.variation and np.abs(before.rows).max() > _LARGE_OUTPUT
    return Finding.UNCLEAR if follows_input or before.is_saturated else Finding.RIGHT


def _judge_small(before: _Answers, after: _Answers) -> Finding:
    """Judge values that the first layer hardly notices, so that all samples should get nearly the same answer."""
    is_deaf = before.variation < 0.1 * np.sqrt(np.mean(before.rows**2))
    if is_deaf and after.variation > 5 * before.variation:
        return Finding.WRONG
    return Finding.UNCLEAR if after.variation > _FOLLOWING * before.variation else Finding.RIGHT


def _is_awake(before: _Answers, after: _Answers) -> bool:
    """Return whether the model tells the rescaled samples apart."""
    if after.is_classifier:
        return after.is_decided and after.class_count > 1
    return after.variation > 0.5 * before.variation


def _differ(before: _Answers, after: _Answers) -> bool:
    """Return whether two sets of answers differ by more than a factor."""
    if before.is_classifier:  # samples of one class leave too little variation for a correlation
        return bool(np.mean(before.classes != after.classes) > _LEAST_CHANGED)
    covariance = np.mean((before.rows - before.rows.mean(0)) * (after.rows - after.rows.mean(0)))
    return bool(covariance < _MOST_CORRELATION * before.variation * after.variation)


def _rescaled(values: np.ndarray, rescaling: Rescaling) -> np.ndarray:
    if rescaling is Rescaling.STANDARDIZED:
        axes = tuple(range(values.ndim - 1))
        spreads = values.std(axes)
        return np.asarray((values - values.mean(axes)) / np.where(spreads > 0, spreads, 1), values.dtype)
    white = 255 if rescaling is Rescaling.TO_PIXELS else 1
    return np.asarray((values - values.min()) / (np.ptp(values) or 1) * white, values.dtype)


def _outputs(graph: Graph, state: StatePairs, samples: Sequence[Sample]) -> dict[int, np.ndarray]:
    """Return each real output of a fixed shape, by its tensor, with a row for each sample. A failure gives none."""
    with scratch_folder() as folder:
        path = folder / "model.tflite"
        with blaming_scratch():
            save_model(graph, path)
        has_loop = any(graph.ops("WHILE"))
        specs = signature_specs(graph, state)
        recording = record(RunRequest(path, specs, has_loop=has_loop, is_large=is_large(path.stat().st_size)), samples)
    if recording.error is not None:  # which the work that needs the model will meet too, and report
        return {}
    tensors = next(signature.outputs for signature in graph.entry_points if signature.key == samples[0][0])
    rows: dict[int, list[np.ndarray]] = {}
    for _, outputs in recording.outputs():
        for tensor, value in {tensors[name]: value for name, value in outputs.items()}.items():
            if value.size and value.dtype.kind in "iuf":
                rows.setdefault(tensor, []).append(value.ravel()[:: 1 + 2 * (value.size // _MOST_VALUES)])
    whole = {tensor: own for tensor, own in rows.items() if [len(row) for row in own] == [len(own[0])] * len(samples)}
    return {tensor: np.nan_to_num(np.stack(own)).astype(np.float64) for tensor, own in whole.items()}
