"""Check a written model in LiteRT, in child processes, before anyone is told that it works."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ai_quant.data.sources.synthetic.calls import SyntheticCalls
from ai_quant.errors import CheckError, CrashError, InterpreterError, RefusedFormError
from ai_quant.evaluation.evaluator import Evaluator, Original
from ai_quant.evaluation.metrics import ErrorStats, OutputErrors, output_title
from ai_quant.evaluation.modes import CONFIRMING_SAMPLES, disagreements
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.litert.runtime.ports import MAX_SYNTHETIC_VALUES, SignatureSpec
from ai_quant.litert.runtime.recording import Recording, record_all
from ai_quant.pipeline.calibration.statistics import Range

VERIFIED = "verified"
LOADED = "loaded"
UNVERIFIED = "unverified"
MOST_PLAIN_PRODUCTS = 1 << 30  # of one call; that kernel takes some 3 ns for each


@dataclass(frozen=True)
class RunCheck:
    """How a model that did not fail the check runs. That says nothing of its accuracy."""

    status: str
    detail: str
    outside_xnnpack: tuple[str, ...] = ()  # the kind of each op of the first subgraph that XNNPACK leaves
    warnings: tuple[str, ...] = ()
    is_run: bool = False  # it has run on samples
    xnnpack: bool = True  # with XNNPACK, or else only without
    reply: str | None = None  # what a container answers in LiteRT-LM, if that is installed


def check(
    reference: Original, request: RunRequest, quantized: Graph, samples: Sequence[Sample], ranges: Mapping[str, Range]
) -> RunCheck:
    """Raise `CheckError` if the model that `request` runs fails in a mode in which its original runs.

    Without samples it runs on synthetic inputs, within `ranges`, or is only loaded if it is large.
    """
    original = reference.graph
    checker = _Checker(reference, request, quantized)
    if request.is_large:
        loaded = checker.load("a model this large is run only on samples")
        if loaded.status != LOADED or not samples:
            return loaded
    if samples:
        ordered = _each_signature_first(samples)
        firsts = ordered[: len({key for key, _ in samples})]
        return checker.run(firsts, lambda: ordered[:CONFIRMING_SAMPLES], is_real_data=True)
    try:
        synthetic = list(SyntheticCalls.plain(original, ranges=ranges))
    except InterpreterError as cause:
        if any(original.tensors[i].size > MAX_SYNTHETIC_VALUES for i in original.subgraphs[0].inputs):
            return _unverified(cause.reason)  # loading it would ask for all that memory
        return checker.load("no inputs can be synthesized for it")
    return checker.run(
        synthetic, lambda: list(SyntheticCalls.plain(original, CONFIRMING_SAMPLES, ranges)), is_real_data=False
    )


class _Checker:
    """One check of one written model. The original runs only where its outputs or its failure matter."""

    def __init__(self, original: Original, request: RunRequest, quantized: Graph) -> None:
        self._original = original
        self._quantized = quantized
        self._request = request
        self._samples: Sequence[Sample] = ()

    def load(self, why_not_run: str) -> RunCheck:
        """Check only that the model loads."""
        loaded = self._record(replace(self._request, xnnpack=False, load_only=True))
        if loaded.error is None:
            return RunCheck(LOADED, f"it loads in LiteRT; {why_not_run}, so try `ai-quant compare`")
        before = self._record(self._as_original(loaded.request))
        self._raise_if_worse(loaded, before)
        return _unverified(f"LiteRT cannot load the original either ({before.error and before.error.reason})")

    def run(
        self, samples: Sequence[Sample], more_samples: Callable[[], Sequence[Sample]], is_real_data: bool
    ) -> RunCheck:
        """Check that the model runs alike with and without XNNPACK. The plain kernels can be a hundred times slower."""
        slow = _slow_without_xnnpack(self._quantized, self._request)
        self._samples = samples = sorted(samples, key=lambda sample: sample[0] in slow)
        plain = replace(self._request, xnnpack=False)
        if slow:
            count = sum(key not in slow for key, _ in samples)
            plain = replace(plain, sample_limit=count, load_only=not count)
        recordings = record_all([self._request, plain], samples)
        passed = []
        original_error = None
        for recording in recordings:
            if recording.error is None and _is_finite(recording):
                passed.append(recording)
                continue
            before = self._record(self._as_original(recording.request))
            self._raise_if_worse(recording, before)
            original_error = before.error and before.error.reason
            if before.error is None:
                passed.append(recording)
        if all(recording.request.load_only for recording in passed):
            hint = "" if is_real_data else "; if synthetic inputs are the cause, pass data"
            return _unverified(f"LiteRT cannot run the original either ({original_error})", hint)

        xnnpack = passed[0].request.xnnpack
        found = RunCheck(
            VERIFIED, _modes(passed), _undelegated(self._quantized, passed[0]), is_run=True, xnnpack=xnnpack
        )
        if _needs_resizing(self._original.graph, samples) and not self._request.is_large:
            found = self._with_stored_shapes(found, passed[0].request)
        if self._request.is_large:
            found = replace(found, detail=f"{found.detail}, some layers at a time")
        if len(passed) == 2 and not plain.load_only:
            modes = passed[0], passed[1]
            warnings = disagreements(
                self._original, modes, samples, lambda: [own for own in more_samples() if own[0] not in slow]
            )
            found = replace(found, warnings=(*found.warnings, *warnings))
        return found

    def _record(self, request: RunRequest) -> Recording:
        (recording,) = record_all([request], self._samples)
        return recording

    def _as_original(self, request: RunRequest) -> RunRequest:
        original = self._original.request(request.xnnpack)
        return replace(original, load_only=request.load_only, sample_limit=request.sample_limit)

    def _errors(self, reference: Recording, other: Recording) -> dict[str, ErrorStats]:
        """Return the error of each output by its title, over the samples that both runs have."""
        shared = self._samples[: min(reference.sample_count, other.sample_count)]
        (errors,) = Evaluator(reference, lambda: shared, [partial(OutputErrors, self._original.graph)]).measure(other)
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
        return failure(self._original.source.name, recording.request.xnnpack, problem, recording.error)

    def _with_stored_shapes(self, found: RunCheck, request: RunRequest) -> RunCheck:
        """Check that a model that ran on resized inputs also loads at the shapes in its file."""
        loaded = self._record(replace(request, load_only=True))
        if not loaded.error:
            return found
        self._raise_if_worse(loaded, self._record(self._as_original(loaded.request)))
        if _sizes_of_free_axes(self._original.graph) == {1}:  # which converters write for an axis of any size
            return replace(found, detail=f"{found.detail}, once its inputs are resized")
        detail = f"like the original, it does not load until its inputs are resized ({loaded.error.reason})"
        return replace(found, status=UNVERIFIED, detail=detail, warnings=(f"the output is unverified: {detail}",))


def failure(name: str, xnnpack: bool, problem: str, cause: InterpreterError | None = None) -> CheckError:
    """Return the error for a quantized form of the model `name` that fails where its original runs."""
    message = (
        f"{name}: the quantized model fails in LiteRT {'with' if xnnpack else 'without'} XNNPACK ({problem}), "
        "so nothing was written; exclude the op with a no_quantize rule, or try another recipe"
    )
    return CheckError(message) if isinstance(cause, CrashError) else RefusedFormError(message, problem)


def _unverified(detail: str, hint: str = "") -> RunCheck:
    return RunCheck(UNVERIFIED, detail, warnings=(f"the output is unverified, as {detail}{hint}",))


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


def _slow_without_xnnpack(graph: Graph, request: RunRequest) -> set[str]:
    """Return the signatures that the plain kernel for weights in blocks would take many seconds over."""

    def is_slow(spec: SignatureSpec) -> bool:
        key = spec.key if spec.key_in_file is None else spec.key_in_file
        ops = next(graph.subgraphs[own.subgraph].ops for own in graph.entry_points if own.key == key)
        layers = (op for op in ops if op.kind == "FULLY_CONNECTED")
        blockwise = (op for op in layers if "block" in Kernel.of(graph, op).granularities)
        products = (graph.tensors[op.outputs[0]].size * graph.tensors[op.inputs[1]].shape[-1] for op in blockwise)
        return sum(products) > MOST_PLAIN_PRODUCTS

    return {spec.key for spec in request.signatures if is_slow(spec)}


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
    if len(passed) > 1 and passed[1].request.sample_limit is not None:
        return "it runs in LiteRT with XNNPACK; without it, its largest calls would be very slow, and were not run"
    if len(passed) > 1:
        return "it runs in LiteRT, with and without XNNPACK"
    return f"it runs in LiteRT {_mode(passed[0])}, the only mode in which the original runs"


def _undelegated(graph: Graph, recording: Recording) -> tuple[str, ...]:
    ops = (graph.subgraphs[0].ops[index] for index in recording.undelegated)
    # A DEQUANTIZE of a constant runs once.
    return tuple(op.title for op in ops if not (op.kind == "DEQUANTIZE" and graph.tensors[op.inputs[0]].data))
