"""Check a written model in LiteRT, in child processes, before anyone is told that it works."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ai_quant.base import text
from ai_quant.data.samples import synthetic_samples
from ai_quant.errors import CheckError, CrashError, InterpreterError, RefusedFormError
from ai_quant.evaluation.answers import gives_one_answer
from ai_quant.evaluation.assessment import LOW_SNR_DB, Assessment
from ai_quant.evaluation.evaluator import Evaluator, Original
from ai_quant.evaluation.metrics import ErrorStats, OutputErrors, output_title
from ai_quant.evaluation.modes import CONFIRMING_SAMPLES, disagreements
from ai_quant.evaluation.slices import Slice, WorstSlices
from ai_quant.evaluation.tasks import TaskFigures, TaskMeters
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.ops.output_kinds import OutputKind, output_kinds
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.litert.runtime.ports import MAX_SYNTHETIC_VALUES
from ai_quant.litert.runtime.recording import Recording, record_all
from ai_quant.litert.runtime.segments import is_large
from ai_quant.pipeline.calibration.statistics import Range

if TYPE_CHECKING:
    from ai_quant.language.metric import LanguageScore

VERIFIED = "verified"
LOADED = "loaded"
UNVERIFIED = "unverified"


@dataclass(frozen=True)
class Verdict:
    """What the check found out about a model that did not fail it."""

    status: str
    detail: str
    output_snr_db: dict[str, float] = field(default_factory=dict)  # only with the user's data
    sample_count: int = 0
    outside_xnnpack: tuple[str, ...] = ()  # the kind of each op of the first subgraph that XNNPACK leaves
    warnings: tuple[str, ...] = ()
    slices: Sequence[Slice] = ()  # the worst of each output
    has_one_answer: bool = False  # the original gave all samples the same outputs
    tasks: Mapping[str, TaskFigures] = field(default_factory=dict)  # of the outputs whose kind is known
    assessment: Assessment = field(default_factory=Assessment)
    language: "LanguageScore | None" = None  # of a language model, on text
    reply: str | None = None  # what a container answers in LiteRT-LM, if that is installed
    variants: str = ""  # what the samples were, if ai_quant made some of them from the user's

    @property
    def measured_on(self) -> str:
        return self.variants or text.counted(self.sample_count, "sample")


def check(
    source: ModelSource,
    original: Graph,
    path: Path,
    quantized: Graph,
    samples: Sequence[Sample],
    ranges: Mapping[str, Range],
    state: StatePairs,
    task: Mapping[str, OutputKind] | None = None,
) -> Verdict:
    """Raise `CheckError` if the model at `path` fails in a mode in which its original runs.

    Without samples it runs on synthetic inputs, within `ranges`, or is only loaded if it is large.
    """
    checker = _Checker(Original(source, original, state), path, quantized, task or {})
    if is_large(source.size):
        loaded = checker.load("a model this large is run only on samples")
        if loaded.status != LOADED or not samples:
            return loaded
    if samples:
        return checker.run(samples, lambda: _each_signature_first(samples)[:CONFIRMING_SAMPLES], is_real_data=True)
    try:
        synthetic = synthetic_samples(original, ranges=ranges)
    except InterpreterError as cause:
        if any(original.tensors[i].size > MAX_SYNTHETIC_VALUES for i in original.subgraphs[0].inputs):
            return _unverified(cause.reason)  # loading it would ask for all that memory
        return checker.load("no inputs can be synthesized for it")
    return checker.run(
        synthetic, partial(synthetic_samples, original, CONFIRMING_SAMPLES, ranges=ranges), is_real_data=False
    )


class _Checker:
    """One check of one written model. The original runs only where its outputs or its failure matter."""

    def __init__(self, original: Original, path: Path, quantized: Graph, task: Mapping[str, OutputKind]) -> None:
        self._kinds = output_kinds(original.graph, task)
        self._original = original
        self._quantized = quantized
        self._request = original.request_for(quantized, path, original.source.name)
        self._samples: Sequence[Sample] = ()

    def load(self, why_not_run: str) -> Verdict:
        """Check only that the model loads."""
        loaded = self._record(replace(self._request, xnnpack=False, load_only=True))
        if loaded.error is None:
            return Verdict(LOADED, f"it loads in LiteRT; {why_not_run}, so try `ai-quant compare`")
        before = self._record(self._as_original(loaded.request))
        self._raise_if_worse(loaded, before)
        return _unverified(f"LiteRT cannot load the original either ({before.error and before.error.reason})")

    def run(
        self, samples: Sequence[Sample], more_samples: Callable[[], Sequence[Sample]], is_real_data: bool
    ) -> Verdict:
        """Check that the model runs alike with and without XNNPACK. On real data, also measure its outputs."""
        self._samples = _each_signature_first(samples)
        # The plain kernels can be a hundred times slower, so they get one sample per signature.
        signature_count = len({key for key, _ in samples})
        requests = [self._request, replace(self._request, xnnpack=False, sample_limit=signature_count)]
        if is_real_data:
            requests.append(self._as_original(self._request))
        recordings = record_all(requests, self._samples)
        reference = recordings.pop() if is_real_data else None

        passed = []
        original_error = None
        for recording in recordings:
            if recording.error is None and _is_finite(recording):
                passed.append(recording)
                continue
            if reference and recording.request.xnnpack:
                before = reference
            else:
                before = self._record(self._as_original(recording.request))
            self._raise_if_worse(recording, before)
            original_error = before.error and before.error.reason
            if before.error is None:
                passed.append(recording)
        if not passed:
            hint = "" if is_real_data else "; if synthetic inputs are the cause, pass data"
            return _unverified(f"LiteRT cannot run the original either ({original_error})", hint)

        verdict = Verdict(VERIFIED, _modes(passed), outside_xnnpack=_undelegated(self._quantized, passed[0]))
        if _needs_resizing(self._original.graph, samples) and not self._request.is_large:
            verdict = self._with_stored_shapes(verdict, passed[0].request)
        if self._request.is_large:
            verdict = replace(verdict, detail=f"{verdict.detail}, some layers at a time")
        if len(passed) == 2:
            warnings = disagreements(self._original, (passed[0], passed[1]), reference, self._samples, more_samples)
            verdict = replace(verdict, warnings=(*verdict.warnings, *warnings))
        if reference is None or reference.error:
            return verdict
        return self._with_snr(verdict, reference, passed[0])

    def _record(self, request: RunRequest) -> Recording:
        (recording,) = record_all([request], self._samples)
        return recording

    def _as_original(self, request: RunRequest) -> RunRequest:
        original = self._original.request(request.xnnpack)
        return replace(original, load_only=request.load_only, sample_limit=request.sample_limit)

    def _errors(self, reference: Recording, other: Recording) -> dict[str, ErrorStats]:
        """Return the error of each output by its title, over the samples that both runs have."""
        shared = self._samples[: min(reference.sample_count, other.sample_count)]
        (errors,) = Evaluator(reference, lambda: shared, [OutputErrors]).measure(other)
        return {output_title(self._original.graph, *output): stats for output, stats in errors.items()}

    def _raise_if_worse(self, recording: Recording, before: Recording) -> None:
        """Raise if the original ran, and the quantized model did not, or gave what rounding cannot explain."""
        if before.error is not None:
            return
        if recording.error is not None:
            raise self._failure(recording, recording.error.reason)
        self._raise_on_fault(recording, self._errors(before, recording))

    def _raise_on_fault(self, recording: Recording, errors: Mapping[str, ErrorStats]) -> None:
        for title, stats in errors.items():
            if stats.fault:
                raise self._failure(recording, f'the output "{title}" {stats.fault}')

    def _failure(self, recording: Recording, problem: str) -> CheckError:
        message = (
            f"{self._original.source.name}: the quantized model fails in LiteRT {_mode(recording)} ({problem}), "
            "so nothing was written; exclude the op with a no_quantize rule, or try another recipe"
        )
        return CheckError(message) if isinstance(recording.error, CrashError) else RefusedFormError(message, problem)

    def _with_stored_shapes(self, verdict: Verdict, request: RunRequest) -> Verdict:
        """Check that a model that ran on resized inputs also loads at the shapes in its file."""
        loaded = self._record(replace(request, load_only=True))
        if not loaded.error:
            return verdict
        self._raise_if_worse(loaded, self._record(self._as_original(loaded.request)))
        if _sizes_of_free_axes(self._original.graph) == {1}:  # which converters write for an axis of any size
            return replace(verdict, detail=f"{verdict.detail}, once its inputs are resized")
        detail = f"like the original, it does not load until its inputs are resized ({loaded.error.reason})"
        return replace(verdict, status=UNVERIFIED, detail=detail, warnings=(f"the output is unverified: {detail}",))

    def _with_snr(self, verdict: Verdict, reference: Recording, first: Recording) -> Verdict:
        errors = self._errors(reference, first)
        self._raise_on_fault(first, errors)
        snrs = {title: stats.snr_db for title, stats in errors.items()}
        warnings = list(verdict.warnings)
        worst = min(snrs, key=snrs.__getitem__, default=None)
        if worst is not None and snrs[worst] < LOW_SNR_DB:
            fix = "try the auto recipe, more bits or better samples"
            warnings.append(f'the output "{worst}" keeps little of its signal (SNR {snrs[worst]:.1f} dB); {fix}')
        graph = self._original.graph
        metrics = lambda: WorstSlices(graph), lambda: TaskMeters(graph, self._kinds)
        slices, tasks = Evaluator(reference, lambda: self._samples, metrics).measure(first)
        verdict = replace(
            verdict, slices=slices, tasks=tasks, has_one_answer=gives_one_answer(graph, reference.outputs())
        )
        return replace(verdict, output_snr_db=snrs, sample_count=len(self._samples), warnings=tuple(warnings))


def _unverified(detail: str, hint: str = "") -> Verdict:
    return Verdict(UNVERIFIED, detail, warnings=(f"the output is unverified, as {detail}{hint}",))


def _each_signature_first(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples with the first of each signature moved to the front."""
    firsts: dict[str, Sample] = {}
    others = []
    for sample in samples:
        if sample[0] in firsts:
            others.append(sample)
        else:
            firsts[sample[0]] = sample
    return [*firsts.values(), *others]


def _needs_resizing(graph: Graph, samples: Sequence[Sample]) -> bool:
    inputs = {signature.key: signature.inputs for signature in graph.entry_points}
    return any(
        graph.tensors[inputs[key][name]].shape != value.shape for key, feed in samples for name, value in feed.items()
    )


def _sizes_of_free_axes(graph: Graph) -> set[int]:
    """Return the sizes that the file stores for input axes that may have any size."""
    sizes = set()
    for tensor_id in graph.subgraphs[0].inputs:
        tensor = graph.tensors[tensor_id]
        for size, declared in zip(tensor.shape, tensor.shape_signature or (), strict=False):
            if size != declared:
                sizes.add(size)
    return sizes


def _is_finite(recording: Recording) -> bool:
    return all(np.isfinite(value).all() for _, outputs in recording.outputs() for value in outputs.values())


def _mode(recording: Recording) -> str:
    return "with XNNPACK" if recording.request.xnnpack else "without XNNPACK"


def _modes(passed: Sequence[Recording]) -> str:
    if len(passed) > 1:
        return "it runs in LiteRT, with and without XNNPACK"
    return f"it runs in LiteRT {_mode(passed[0])}, the only mode in which the original runs"


def _undelegated(graph: Graph, recording: Recording) -> tuple[str, ...]:
    ops = (graph.subgraphs[0].ops[index] for index in recording.undelegated)
    # A DEQUANTIZE of a constant runs once.
    return tuple(op.title for op in ops if not (op.kind == "DEQUANTIZE" and graph.tensors[op.inputs[0]].data))
