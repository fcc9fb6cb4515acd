"""Run the float model on a few samples, as they are and rescaled, to tell which of the two it was trained on.

A model that was trained on the given values has little to say of the rescaled ones, or says the same. Some models,
such as a regression without batch norms, only scale their outputs with their inputs, and then nothing can tell.
"""

import enum
from collections.abc import Sequence

import numpy as np

from ai_quant.base.scratch import blaming_scratch, scratch_folder
from ai_quant.data.first_layer import typical_bias
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.model.graph import Graph
from ai_quant.model.writer import save_model
from ai_quant.runtime.model_process import RunRequest
from ai_quant.runtime.ports import signature_specs
from ai_quant.runtime.recording import record
from ai_quant.runtime.segments import is_large

_TRIED_SAMPLES = 12
_MOST_VALUES = 1 << 16  # of an output, that are looked at
# Published image models correlate by at most 0.4 between the two scalings, and small ones without batch norms by 0.75.
_MOST_CORRELATION = 0.6
_LEAST_CHANGED = 0.2  # of the samples, whose class changes
_FOLDED_BIAS = 0.25  # folded batch norms leave at least this, and training without them a tenth of it
_FOLLOWING = 20  # an output whose variation changes by this factor follows the scale of the input
_LARGE_OUTPUT = 50
# Leads of the best class over the worst, in logits.
_SATURATED_LEAD = 80  # near this, a softmax rounds to 0
_DECIDED_LEAD = 3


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
    before, after = np.split(outputs[tensor], 2)
    if _is_wrong(graph, tensor, before, after, rescaling, is_strong):
        return Finding.WRONG
    if rescaling is Rescaling.TO_PIXELS:
        is_unclear = _variation(after) > _FOLLOWING * _variation(before)
    else:
        is_unclear = _variation(before) > _FOLLOWING * _variation(after) and np.abs(before).max() > _LARGE_OUTPUT
    return Finding.UNCLEAR if is_unclear else Finding.RIGHT


def _is_wrong(
    graph: Graph, tensor: int, before: np.ndarray, after: np.ndarray, rescaling: Rescaling, is_strong: bool
) -> bool:
    """Judge by one output, with a row for each sample as it was given, and as it was rescaled."""
    if rescaling is Rescaling.TO_PIXELS:
        is_deaf = _variation(before) < 0.1 * np.sqrt(np.mean(before**2))
        return is_deaf and _variation(after) > 5 * _variation(before)
    maker = graph.producers.get(tensor)
    are_probabilities = maker is not None and maker.kind in ("SOFTMAX", "LOGISTIC")
    is_vector = all(size == 1 for size in graph.tensors[tensor].shape[:-1])
    logits = [_logits(own) if are_probabilities else own for own in (before, after)]
    lead_before, lead_after = (np.median(np.ptp(own, 1)) for own in logits)
    is_saturated = is_vector and lead_before > _SATURATED_LEAD and _DECIDED_LEAD < lead_after < _SATURATED_LEAD
    answers_before, answers_after = (len(set(own.argmax(1))) for own in logits)
    if rescaling is Rescaling.STANDARDIZED:  # training on raw features may well saturate, but not with one answer
        return bool(are_probabilities and is_saturated and answers_before == 1 < answers_after)
    if are_probabilities and is_vector:
        # Samples of one class leave too little variation for a correlation, so the answers themselves must change.
        is_awake = lead_after > _DECIDED_LEAD and answers_after > 1
        differs = np.mean(logits[0].argmax(1) != logits[1].argmax(1)) > _LEAST_CHANGED
    else:
        is_awake = _variation(after) > 0.5 * _variation(before)
        differs = _correlation(before, after) < _MOST_CORRELATION
    has_batch_norms = is_strong and typical_bias(graph) > _FOLDED_BIAS
    return bool(is_saturated or (differs and (is_awake or has_batch_norms)))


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


def _logits(probabilities: np.ndarray) -> np.ndarray:
    if probabilities.shape[1] == 1:  # the other class has the rest, which float32 rounds to 0 much sooner
        probabilities = np.hstack([probabilities, 1 - probabilities])
    return np.asarray(np.log(np.maximum(probabilities, 1e-45)))


def _variation(rows: np.ndarray) -> float:
    """Return by how much an output differs from sample to sample."""
    return float(np.sqrt(rows.var(0).mean()))


def _correlation(rows: np.ndarray, others: np.ndarray) -> float:
    """Return how alike two sets of answers are, whatever their size. Answers that never vary count as alike."""
    product = float(np.mean((rows - rows.mean(0)) * (others - others.mean(0))))
    sizes = _variation(rows) * _variation(others)
    return product / sizes if sizes else float(_variation(others) == 0)
