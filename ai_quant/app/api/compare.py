"""Compare two forms of one model: size, latency, the outputs, the task, and where the error arises."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from ai_quant.app.api.inputs import guarding_inputs
from ai_quant.app.api.language import TextComparison
from ai_quant.app.api.layer_pairs import paired_layers
from ai_quant.app.api.programs import program_of, refuse_labels
from ai_quant.app.api.torch_input import converted_with
from ai_quant.app.report.comparison import Comparison
from ai_quant.app.report.inspection import inspection_of
from ai_quant.base.fields import Fields
from ai_quant.base.input_files import record_inputs, recorded_inputs
from ai_quant.data.given_labels import name_of_labels, paired_labels
from ai_quant.data.samples import DataLike, Samples
from ai_quant.data.sources.synthetic.calls import SyntheticCalls
from ai_quant.errors import DataError, ModelError
from ai_quant.evaluation.accuracy import MetricFunction
from ai_quant.evaluation.evaluator import Original
from ai_quant.evaluation.exam import Exam
from ai_quant.evaluation.gates import Gates
from ai_quant.evaluation.layers import GOOD_SNR_DB, measure_layers
from ai_quant.evaluation.measurement import Measurement, measure
from ai_quant.evaluation.outputs import OutputComparison, OutputMeters, lost_channels_by_tensor, with_top1_for_classes
from ai_quant.evaluation.pairing import Pairing
from ai_quant.evaluation.verdict import DEGRADED, RUINED, judge
from ai_quant.language.model import open_main_model
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelLike
from ai_quant.litert.ops.output_kinds import OutputKind
from ai_quant.litert.ops.state import state_pairs
from ai_quant.litert.runtime.model_process import best_seconds, running
from ai_quant.litert.runtime.segments import is_large
from ai_quant.recipes.settings import DECLARATIONS, Settings

# More samples give steadier figures, and each takes several passes with every tensor kept.
LAYER_SAMPLES = 16
LARGE_LAYER_SAMPLES = 2
_OF_STAND_INS = "LiteRT cannot run the original as it is, so stand-ins were timed, and no layers are compared"
_SYNTHETIC_SAMPLES = 8
_RECORDED_ITEMS = 2  # of a program, on whose calls the latency and the layers are measured
_DECODING = tuple(name for name, declaration in DECLARATIONS.items() if "compare" in declaration.commands)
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
    max_drop: float | str | None = None,
    min_snr: float | str | None = None,
    target: Any = None,
    **decoding: Any,
) -> Comparison:
    """Run both models on the same samples. The quantized one may come from any tool, or be a `QuantizationResult`.

    `labels` are classes, as an array or a file, unless the data has its own. `metric(outputs, labels)` scores
    all of one model's outputs. `logits` names outputs that hold logits. `layers` is the number of samples on which to
    compare layers: True for the usual number, False for none, and None for none only if the model is large.
    `task` says what outputs are, such as `{"out": "mask"}`, where that is not recognized. `trust_data` takes
    samples that look wrongly scaled. If the gate `max_drop` or `min_snr` fails, the result's `failure` says why.
    The fixes suit the `target`, which a result's recipe gives by itself. So it does the `decoding` of an
    encoder-decoder: `prompt`, `stop`, `link` and `companion`.
    """
    gates = Gates.of(max_drop, min_snr)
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
    inspections = inspection_of(sources[0], original), inspection_of(sources[1], quantized)
    if labels is not None and data is None:
        raise DataError("labels need the samples that they belong to; pass data")
    Fields(decoding, "the options").allow_only(_DECODING)
    made_for = {key: recipe.get(key) for key in ("target", *_DECODING)} if isinstance(recipe, dict) else {}
    settings = Settings().updated(made_for)
    settings = settings.updated({"task": task, "target": target or None, "trust_data": trust_data, **decoding})
    on_text = None
    if program := program_of(reference, data, settings):
        refuse_labels(sources[0].name, labels, metric)
        data = program.record(program.fitted[:_RECORDED_ITEMS])
    else:
        on_text = TextComparison.of(sources[0], original, pairs, data)
    if on_text:
        data = on_text.first_calls()
    if stand_ins := on_text and on_text.stand_ins(sources[1]):
        original, quantized = map(read_model, stand_ins)
        reference, layers = Original(stand_ins[0], original, pairs), False
    float_request = reference.request(xnnpack)
    quantized_request = reference.request_for(quantized, (stand_ins or sources)[1].runnable, sources[1].name, xnnpack)
    is_made_up = data is None
    if data is None:
        data = {
            key: [feed for own, feed in SyntheticCalls.plain(original, _SYNTHETIC_SAMPLES) if own == key]
            for key in (entry.key for entry in original.entry_points)
        }
    samples = Samples(original, data, pairs, trust_data or is_made_up or program is not None)
    samples.are_synthetic |= is_made_up
    # Ranges and labels hold for one scaling. Synthetic samples get no verdict in any case.
    is_static = any(tensor.is_quantized and not tensor.is_constant for tensor in quantized.tensors.values())
    if not samples.are_synthetic and (is_static or labels is not None or metric is not None):
        samples.refuse_if_guessed()
    paired = paired_labels(samples, labels, are_classes=metric is None)
    exam = Exam(samples, labels=paired, labels_name=name_of_labels(labels), function=metric)
    more = (
        partial(OutputMeters, original, [logits] if isinstance(logits, str) else logits),
        partial(_FirstSamples, _layer_samples(layers, sources[0].size)),
    )
    with running(float_request) as float_process, running(quantized_request, sources[0].size) as quantized_process:
        measurement, (outputs, first_samples) = measure(
            reference, (float_process, quantized_process), exam, settings.task, more
        )
        seconds = best_seconds([float_process, quantized_process])
    samples.refuse_if_wrong()
    if on_text and not measurement.faults:
        measurement, outputs = on_text.measure(sources[1])
    if program and not measurement.faults:
        measurement = program.measure(quantized_request, has_learnt=False)
        outputs = _outputs_of(measurement) or outputs
    if not outputs:
        raise ModelError(f"{sources[0].name}: it has no numeric output to compare; export it with its outputs")
    float_ms, quantized_ms = (round(1000 * best, 5) for best in seconds)
    outputs = with_top1_for_classes(outputs, measurement.tasks, measurement.score)
    verdict = judge(measurement)

    worst_snr_db = min(output.snr_db for output in outputs.values())
    falls_short = verdict.outcome in (DEGRADED, RUINED) or (verdict.samples_needed and worst_snr_db < GOOD_SNR_DB)
    shortfall = worst_snr_db if falls_short else None
    pairing, pruned = paired_layers(original, quantized) if first_samples else (Pairing(original, quantized), None)
    models = pruned or float_request.model, quantized_request.model
    lost = lost_channels_by_tensor(pairing.original, outputs)
    has_floats = settings.target.has_fast_floats
    found, layer_warnings = measure_layers(pairing, models, first_samples, pairs, xnnpack, shortfall, lost, has_floats)

    data_warnings = (
        ["the samples are synthetic, so the SNR says little; pass real data"] if is_made_up else samples.warnings
    )
    if stand_ins:
        data_warnings = [*data_warnings, _OF_STAND_INS]
    return Comparison(
        verdict,
        measurement,
        inspections,
        float_ms,
        quantized_ms,
        outputs,
        found,
        layer_samples=len(first_samples) if found else 0,
        warnings=(*data_warnings, *_warnings(outputs, float_ms, quantized_ms), *measurement.warnings, *layer_warnings),
        recipe=recipe,
        inputs=recorded_inputs(),
        sample_names=["/".join(file.parts[-2:]) for file in samples.files()],
        class_names=samples.notes.class_names,
        failure=gates.failure(verdict, measurement),
    )


class _FirstSamples:
    """A metric that only keeps the first samples of each signature, as a stream may not restart."""

    def __init__(self, count: int) -> None:
        self.samples: list[Sample] = []
        self._count = count
        self._counts: Counter[str] = Counter()

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        self._counts[sample[0]] += 1
        if self._counts[sample[0]] <= self._count:
            self.samples.append(sample)

    def result(self) -> list[Sample]:
        return self.samples


def _outputs_of(measurement: Measurement) -> dict[str, OutputComparison]:
    """Return the table of outputs for what a program returns."""
    divergences = {title: task.figures.get("kl_divergence") for title, task in measurement.tasks.items()}
    return {
        title: OutputComparison(snr_db, None, None, None, kl_divergence=divergences.get(title))
        for title, snr_db in measurement.snr_db.items()
    }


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
