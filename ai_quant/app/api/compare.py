"""Compare two forms of one model: size, latency, the outputs, the task, and where the error arises."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from ai_quant.app.api.inputs import guarding_inputs
from ai_quant.app.api.language import TextComparison
from ai_quant.app.api.torch_input import converted_with
from ai_quant.app.report.comparison import Comparison
from ai_quant.app.report.inspection import inspection_of
from ai_quant.app.report.verdict import FAIR, POOR, judge
from ai_quant.base.input_files import record_inputs, recorded_inputs
from ai_quant.base.progress import track
from ai_quant.data.given_labels import name_of_labels, paired_labels
from ai_quant.data.samples import DataLike, Samples, synthetic_samples
from ai_quant.errors import DataError, ModelError
from ai_quant.evaluation.accuracy import MetricFunction, task_metric
from ai_quant.evaluation.evaluator import Evaluator, Original
from ai_quant.evaluation.layers import measure_layers
from ai_quant.evaluation.outputs import OutputComparison, OutputMeters, lost_channels_by_tensor, with_top1_for_classes
from ai_quant.evaluation.pairing import Pairing
from ai_quant.evaluation.tasks import TaskMeters
from ai_quant.language.model import open_main_model
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelLike
from ai_quant.litert.ops.output_kinds import OutputKind, output_kinds
from ai_quant.litert.ops.state import state_pairs
from ai_quant.litert.runtime.model_process import best_seconds, running
from ai_quant.litert.runtime.segments import is_large
from ai_quant.recipes.settings import Settings

# More samples give steadier figures, and each takes several passes with every tensor kept.
LAYER_SAMPLES = 16
LARGE_LAYER_SAMPLES = 2
_SYNTHETIC_SAMPLES = 8
_SLOWER = 1.25  # past the noise of a busy machine
_MIN_TIMED_MS = 0.1  # under it, the call costs more than the model


class Result(Protocol):
    """What `quantize` returns."""

    @property
    def path(self) -> Path | None: ...

    @property
    def quantized_model(self) -> bytes: ...


@guarding_inputs()
def compare(
    float_model: ModelLike,
    quantized_model: ModelLike | Result,
    data: DataLike | None = None,
    *,
    labels: Any = None,
    metric: MetricFunction | None = None,
    logits: Collection[str] = (),
    layers: bool | int | None = None,
    state: dict[str, str] | None = None,
    xnnpack: bool = True,
    task: Mapping[str, OutputKind] | None = None,
    trust_data: bool = False,
) -> Comparison:
    """Run both models on the same samples. The quantized one may come from any tool, or be a `QuantizationResult`.

    `labels` are classes, as an array or a file, unless the data has its own. `metric(outputs, labels)` scores
    all of one model's outputs. `logits` names outputs that hold logits. `layers` is the number of samples on which to
    compare layers: True for the usual number, False for none, and None for none only if the model is large.
    `task` says what outputs are, such as `{"out": "mask"}`, where that is not recognized. `trust_data` takes
    samples that look wrongly scaled.
    """
    record_inputs(data, labels, getattr(quantized_model, "inputs", ()))
    recipe = getattr(quantized_model, "recipe", None)
    # The class is asked, as a result's `quantized_model` would read the whole file.
    if hasattr(type(quantized_model), "quantized_model"):
        result = cast(Result, quantized_model)
        quantized_model = result.path or result.quantized_model
    float_model, data = converted_with(float_model, data)
    sources = open_main_model(float_model), open_main_model(cast(ModelLike, quantized_model))
    original = read_model(sources[0])
    quantized = read_model(sources[1])
    pairs = state_pairs(original, state)
    reference = Original(sources[0], original, pairs)
    float_request = reference.request(xnnpack)
    quantized_request = reference.request_for(quantized, sources[1].runnable, sources[1].name, xnnpack)
    if labels is not None and data is None:
        raise DataError("labels need the samples that they belong to; pass data")
    on_text = TextComparison.of(sources[0], original, pairs, data)
    if on_text:
        data = on_text.first_calls()
    samples = None if data is None else Samples(original, data, pairs, trust_data)
    labels_name = name_of_labels(labels)
    if samples:
        # Ranges and labels hold for one scaling. Synthetic samples get no verdict in any case.
        is_static = any(tensor.is_quantized and not tensor.is_constant for tensor in quantized.tensors.values())
        if not samples.are_synthetic and (is_static or labels is not None or metric is not None):
            samples.refuse_if_guessed()
        labels = paired_labels(samples, labels, are_classes=metric is None)

    def stream() -> Iterable[Sample]:
        return track(samples or synthetic_samples(original, _SYNTHETIC_SAMPLES), "comparing", "sample")

    kinds = output_kinds(original, Settings().updated({"task": task}).task)
    metrics = (
        partial(TaskMeters, original, kinds),
        partial(OutputMeters, original, [logits] if isinstance(logits, str) else logits),
        partial(task_metric, original, labels, metric, lambda: samples.labels if samples else None, labels_name),
        partial(_FirstSamples, _layer_samples(layers, sources[0].size)),
    )
    with running(float_request) as float_process, running(quantized_request, sources[0].size) as quantized_process:
        tasks, outputs, scored, head = Evaluator(float_process, stream, metrics).measure(quantized_process)
        seconds = best_seconds([float_process, quantized_process])
    if samples:
        samples.refuse_if_wrong()
    if on_text:
        outputs, head.seen = on_text.outputs(sources[1], outputs)
    if not outputs:
        raise ModelError(f"{sources[0].name}: it has no numeric output to compare; export it with its outputs")
    float_ms, quantized_ms = (round(1000 * best, 5) for best in seconds)
    score, label_warnings = scored
    outputs = with_top1_for_classes(outputs, tasks, score)
    verdict = judge(outputs, score, samples is not None and not samples.are_synthetic)

    shortfall = min(output.snr_db for output in outputs.values()) if verdict.grade in (FAIR, POOR) else None
    models = float_request.model, quantized_request.model
    lost = lost_channels_by_tensor(original, outputs)
    pairing = Pairing(original, quantized)
    found, layer_warnings = measure_layers(pairing, models, head.samples, pairs, xnnpack, shortfall, lost)

    data_warnings = (
        samples.warnings if samples else ["the samples are synthetic, so the SNR says little; pass real data"]
    )
    return Comparison(
        verdict,
        (inspection_of(sources[0], original), inspection_of(sources[1], quantized)),
        float_ms,
        quantized_ms,
        outputs,
        head.seen,
        score,
        found,
        layer_samples=len(head.samples) if found else 0,
        warnings=(*data_warnings, *_warnings(outputs, float_ms, quantized_ms), *label_warnings, *layer_warnings),
        recipe=recipe,
        inputs=recorded_inputs(),
        tasks=tasks,
    )


class _FirstSamples:
    """A metric that only counts the samples and keeps the first of each signature, as a stream may not restart."""

    def __init__(self, count: int) -> None:
        self.samples: list[Sample] = []
        self.seen = 0
        self._count = count
        self._counts: Counter[str] = Counter()

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        self.seen += 1
        self._counts[sample[0]] += 1
        if self._counts[sample[0]] <= self._count:
            self.samples.append(sample)

    def result(self) -> "_FirstSamples":
        return self


def _layer_samples(layers: bool | int | None, model_bytes: int) -> int:
    """Return the number of samples on which to compare the layers."""
    if layers is None:
        return 0 if is_large(model_bytes) else LAYER_SAMPLES
    if layers is True:
        return LARGE_LAYER_SAMPLES if is_large(model_bytes) else LAYER_SAMPLES
    if not isinstance(layers, int) or layers < 0:
        raise DataError(f"layers: {layers} is no number of samples; give 0 or more")
    return layers


def _warnings(outputs: dict[str, OutputComparison], float_ms: float, quantized_ms: float) -> Iterable[str]:
    for name, output in outputs.items():
        if output.fault:
            yield f'the output "{name}" {output.fault}'
        elif output.lost_channels:
            yield f'in the output "{name}", {output.lost_channels} lost their signal'
    if quantized_ms > max(_SLOWER * float_ms, _MIN_TIMED_MS):
        yield f"on this CPU the quantized model takes {quantized_ms / float_ms:.1f} times as long as the float one"
