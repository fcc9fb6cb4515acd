"""Compare two forms of one model: size, latency, the outputs, the task, and where the error arises."""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Protocol, cast

from ai_quant.base.progress import track
from ai_quant.data.samples import DataLike, Samples, synthetic_samples
from ai_quant.errors import DataError, ModelError
from ai_quant.evaluation.accuracy import Guesses, KeptOutputs, Metric
from ai_quant.evaluation.check import LARGE_MODEL_BYTES
from ai_quant.evaluation.layers import measure_layers
from ai_quant.evaluation.outputs import OutputComparison, OutputMeters
from ai_quant.evaluation.pairing import Pairing
from ai_quant.model.calls import Sample
from ai_quant.model.reader import read_model
from ai_quant.model.source import ModelLike, ModelSource
from ai_quant.ops.state import state_pairs
from ai_quant.report.comparison import Comparison
from ai_quant.report.inspection import inspection_of
from ai_quant.report.verdict import FAIR, POOR, judge
from ai_quant.runtime.forked import run_seconds
from ai_quant.runtime.isolated import sandbox
from ai_quant.runtime.pair import Runnable, running
from ai_quant.runtime.ports import aligned_signatures, signature_specs

LAYER_SAMPLES, LARGE_LAYER_SAMPLES = 16, 2
_MADE_UP_SAMPLES = 8
_SLOWER = 1.25  # past the noise of a busy machine
_MIN_TIMED_MS = 0.1  # under it, the call costs more than the model


class Result(Protocol):
    """What `quantize` returns."""

    @property
    def path(self) -> Path | None: ...

    @property
    def quantized_model(self) -> bytes: ...


def compare(
    float_model: ModelLike,
    quantized_model: ModelLike | Result,
    data: DataLike | None = None,
    *,
    labels: Any = None,
    metric: Metric | None = None,
    logits: Collection[str] = (),
    layers: bool | int | None = None,
    state: dict[str, str] | None = None,
    xnnpack: bool = True,
) -> Comparison:
    """Run both models on the same samples. The quantized one may come from any tool, or be a `QuantizationResult`.

    `labels` are class numbers, as an array or a file, unless the data has its own. `metric(outputs, labels)` scores
    all of one model's outputs. `logits` names outputs that hold logits. `layers` is the number of samples on which to
    compare layers: True for the usual number, False for none, and None for none only if the model is large.
    """
    recipe = getattr(quantized_model, "recipe", None)
    # The class is asked, as a result's `quantized_model` would read the whole file.
    if hasattr(type(quantized_model), "quantized_model"):
        result = cast(Result, quantized_model)
        quantized_model = result.path or result.quantized_model
    sources = ModelSource.open(float_model), ModelSource.open(cast(ModelLike, quantized_model))
    original, quantized = graphs = [read_model(source) for source in sources]
    pairs = state_pairs(original, state)
    entries = signature_specs(original, pairs), aligned_signatures(quantized, original, pairs)
    if labels is not None and data is None:
        raise DataError("labels need the samples that they belong to; pass data")
    samples = None if data is None else Samples(original, data, pairs)
    meters = OutputMeters(original, [logits] if isinstance(logits, str) else logits)
    scorer = Guesses(labels) if metric is None else KeptOutputs(labels, metric)
    head = _Head(_layer_samples(layers, sources[0].size))
    seconds = run_seconds(any(any(graph.ops("WHILE")) for graph in graphs), sources[0].size)
    with sandbox(()) as box:
        first, second = (Runnable(s.name, box.file_of(s.runnable), e) for s, e in zip(sources, entries, strict=True))
        with running(first, second, xnnpack, seconds) as pair:
            for key, feed in track(samples or synthetic_samples(original, _MADE_UP_SAMPLES), "comparing", "sample"):
                sides = pair.run(key, feed)
                meters.add(key, feed, *sides)
                scorer.add(*({meters.title(key, name): value for name, value in side.items()} for side in sides))
                head.offer((key, feed))
            float_ms, quantized_ms = (round(1000 * best, 5) for best in pair.seconds())
        if not (outputs := meters.results()):
            raise ModelError(f"{sources[0].name}: it has no numeric output to compare; export it with its outputs")
        score, doubts = scorer.score(samples.labels if samples else None)
        verdict = judge(outputs, score, samples is not None)
        shortfall = min(output.snr_db for output in outputs.values()) if verdict.grade in (FAIR, POOR) else None
        pairing, paths = Pairing(original, quantized), (first.path, second.path)
        found, gaps = measure_layers(pairing, paths, head.samples, pairs, xnnpack, shortfall, meters.lost_by_tensor())
    on_data = samples.warnings if samples else ["the samples are made up, so the SNR says little; pass real data"]
    files = (*(source.origin for source in sources), data, labels)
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
        warnings=(*on_data, *_warnings(outputs, float_ms, quantized_ms), *doubts, *gaps),
        recipe=recipe,
        inputs=tuple(Path(file).absolute() for file in files if isinstance(file, str | os.PathLike)),
    )


class _Head:
    """The first samples of each signature."""

    def __init__(self, count: int) -> None:
        self.samples: list[Sample] = []
        self.seen = 0
        self._count = count
        self._counts: Counter[str] = Counter()

    def offer(self, sample: Sample) -> None:
        self.seen += 1
        self._counts[sample[0]] += 1
        if self._counts[sample[0]] <= self._count:
            self.samples.append(sample)


def _layer_samples(layers: bool | int | None, model_bytes: int) -> int:
    is_large = model_bytes > LARGE_MODEL_BYTES
    if layers is None or layers is True:
        return LAYER_SAMPLES if not is_large else LARGE_LAYER_SAMPLES if layers else 0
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
