"""Check a written model in LiteRT, in a child process, before anyone is told that it works."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path

import numpy as np

from ai_quant.base.frozen import frozen
from ai_quant.calibration.statistics import Range
from ai_quant.data.samples import synthetic_samples
from ai_quant.errors import CheckError, InterpreterError
from ai_quant.evaluation.metrics import closeness
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.model.graph import Graph
from ai_quant.model.source import ModelSource
from ai_quant.runtime.isolated import Outcome, RunRequest, sandbox
from ai_quant.runtime.ports import aligned_signatures, signature_specs

LARGE_MODEL_BYTES = 256 << 20  # of the original; running one would take more memory than quantizing it
LOW_SNR_DB = 10.0
_MODE_GAP_DB = 15.0
VERIFIED, LOADED, UNVERIFIED = "verified", "loaded", "unverified"


@frozen
class Verdict:
    status: str
    detail: str
    output_snr_db: dict[str, float] = field(default_factory=dict)  # only with the user's data
    sample_count: int = 0
    outside_xnnpack: tuple[str, ...] = ()  # the kind of each op of the first subgraph that XNNPACK leaves
    warnings: tuple[str, ...] = ()


def check(
    source: ModelSource,
    original: Graph,
    path: Path,
    quantized: Graph,
    samples: Sequence[Sample],
    ranges: Mapping[str, Range],
    state: StatePairs,
) -> Verdict:
    """Raise `CheckError` if the model at `path` fails in a mode in which its original runs.

    Without samples it runs on made-up inputs, within `ranges`.
    """
    is_real_data = bool(samples)
    why_not_run = "a model this large is not run" if source.size > LARGE_MODEL_BYTES else None
    if not (samples or why_not_run):
        try:
            samples = synthetic_samples(original, ranges=ranges)
        except InterpreterError:
            why_not_run = "no inputs can be made up for it"
    load_only = why_not_run is not None
    firsts = list({key: index for index, (key, _) in reversed(list(enumerate(samples)))}.values())[::-1]
    ordered = [samples[i] for i in sorted(firsts)] + [s for i, s in enumerate(samples) if i not in firsts]
    fast = RunRequest(path, aligned_signatures(quantized, original, state), has_loop=any(original.ops("WHILE")))
    # The plain kernels can be a hundred times slower, so they get one sample per signature.
    plain = replace(fast, xnnpack=False, sample_limit=len(firsts), load_only=load_only)
    with sandbox(() if load_only else ordered) as box:

        def as_original(trial: RunRequest) -> RunRequest:
            return replace(trial, model=box.file_of(source.runnable), entries=signature_specs(original, state))

        trials = [plain] if load_only else [fast, plain]
        outcomes = box.run(*trials, *([as_original(fast)] if is_real_data and not load_only else []))
        passed, reference = [], next(iter(outcomes[len(trials) :]), None)
        for outcome in outcomes[: len(trials)]:
            if outcome.error is None and (load_only or _is_finite(outcome)):
                passed.append(outcome)
                continue
            before = reference if reference and outcome.trial.xnnpack else box.run(as_original(outcome.trial))[0]
            if before.error is None:
                _raise_if_worse(source, outcome, before)
                passed.append(outcome)
        if not passed:
            detail = f"LiteRT cannot {'load' if load_only else 'run'} the original either ({before.error})"
            hint = "" if is_real_data or load_only else "; if made-up inputs are the cause, pass data"
            return Verdict(UNVERIFIED, detail, warnings=(f"the output is unverified, as {detail}{hint}",))
        if load_only:
            return Verdict(LOADED, f"it loads in LiteRT; {why_not_run}, so try `ai-quant compare`")
        verdict = Verdict(VERIFIED, _modes(passed), outside_xnnpack=_undelegated(quantized, passed[0]))
        if _needs_resizing(original, ordered):
            (stored,) = box.run(replace(passed[0].trial, load_only=True))
            if stored.error:
                verdict = _without_stored_shapes(source, original, verdict, stored, *box.run(as_original(stored.trial)))
        if reference is None or reference.error:
            return verdict
        return _with_snr(source, verdict, reference, passed, len(ordered))


def _needs_resizing(graph: Graph, samples: Sequence[Sample]) -> bool:
    inputs = {entry.key: entry.inputs for entry in graph.entries}
    return any(graph.tensors[inputs[key][n]].shape != value.shape for key, feed in samples for n, value in feed.items())


def _without_stored_shapes(
    source: ModelSource, graph: Graph, verdict: Verdict, stored: Outcome, before: Outcome
) -> Verdict:
    """For a model that runs on the samples, but does not load at the shapes in its file."""
    if before.error is None:
        _raise_if_worse(source, stored, before)
    inputs = (graph.tensors[i] for i in graph.subgraphs[0].inputs)
    free = (
        size for t in inputs for size, given in zip(t.shape, t.shape_signature or (), strict=False) if size != given
    )
    if set(free) == {1}:  # which converters write for an axis of any size
        return replace(verdict, detail=f"{verdict.detail}, once its inputs are resized")
    detail = f"like the original, it does not load until its inputs are resized ({stored.error})"
    return replace(verdict, status=UNVERIFIED, detail=detail, warnings=(f"the output is unverified: {detail}",))


def _is_finite(outcome: Outcome) -> bool:
    return all(np.isfinite(value).all() for _, outputs in outcome.outputs() for value in outputs.values())


def _mode(outcome: Outcome) -> str:
    return "with XNNPACK" if outcome.trial.xnnpack else "without XNNPACK"


def _modes(passed: Sequence[Outcome]) -> str:
    if len(passed) > 1:
        return "it runs in LiteRT, with and without XNNPACK"
    return f"it runs in LiteRT {_mode(passed[0])}, the only mode in which the original runs"


def _raise_if_worse(source: ModelSource, outcome: Outcome, before: Outcome) -> None:
    problem = outcome.error
    if problem is None:
        results = closeness(before.outputs(), outcome.outputs(), len(before.trial.entries) > 1)
        problem = next(
            (f'the output "{name}" {result.fault}' for name, result in results.items() if result.fault), None
        )
    if problem:
        raise CheckError(
            f"{source.name}: the quantized model fails in LiteRT {_mode(outcome)} ({problem}), so nothing was "
            "written; exclude the op with a no_quantize rule, or try another recipe"
        )


def _undelegated(graph: Graph, outcome: Outcome) -> tuple[str, ...]:
    ops = (graph.subgraphs[0].ops[index] for index in outcome.undelegated)
    # A DEQUANTIZE of a constant runs once.
    return tuple(op.title for op in ops if not (op.kind == "DEQUANTIZE" and graph.tensors[op.inputs[0]].data))


def _with_snr(
    source: ModelSource, verdict: Verdict, reference: Outcome, passed: Sequence[Outcome], count: int
) -> Verdict:
    qualify = len(reference.trial.entries) > 1
    _raise_if_worse(source, passed[0], reference)
    snrs = {
        name: result.snr_db for name, result in closeness(reference.outputs(), passed[0].outputs(), qualify).items()
    }
    warnings = list(verdict.warnings)
    if snrs and (worst := min(snrs, key=snrs.__getitem__)) is not None and snrs[worst] < LOW_SNR_DB:
        fix = "try the auto recipe, more bits or better samples"
        warnings.append(f'the output "{worst}" keeps little of its signal (SNR {snrs[worst]:.1f} dB); {fix}')
    for other in passed[1:]:
        for name, result in closeness(passed[0].outputs(), other.outputs(), qualify).items():
            if result.snr_db < min(0, snrs[name] - _MODE_GAP_DB):
                warnings.append(
                    f'the output "{name}" differs widely with and without XNNPACK; test it as you deploy it'
                )
    return replace(verdict, output_snr_db=snrs, sample_count=count, warnings=tuple(warnings))
