"""Measure a written model on the samples that can tell most of it, and give the verdict."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from ai_quant.app.api.programs import program_in
from ai_quant.data.given_labels import name_of_labels, paired_labels
from ai_quant.data.split import Split
from ai_quant.errors import InterpreterError
from ai_quant.evaluation.check import failure
from ai_quant.evaluation.evaluator import Original
from ai_quant.evaluation.exam import Exam
from ai_quant.evaluation.gates import Gates
from ai_quant.evaluation.measurement import Measurement, measure
from ai_quant.evaluation.verdict import DEGRADED, RUINED, UNDECIDED, Verdict, judge, worst_of
from ai_quant.litert.ops.output_kinds import OutputKind
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.litert.runtime.recording import record
from ai_quant.litert.targets import latency
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.config import Mode

_FIRST_SECONDS = 1.0  # of the float model, by the cost model; more samples are run only if these cannot decide
_CALL_SECONDS = 5e-4  # that measuring one sample adds
_FEWEST_FOR_RANGES = 32  # from so many on, a sample has seldom set a range, so it counts as unseen


class NoReference(Exception):
    """LiteRT runs the quantized model, but not its original."""


@dataclass(frozen=True)
class Demands:
    """What the user asks of a result, beside its recipe."""

    gates: Gates = field(default_factory=Gates)
    labels: Any = None
    allows_ruin: bool = False

    def failure(self, verdict: Verdict, measurement: Measurement | None) -> str | None:
        """Return why a result is not to be written, or None if it is."""
        if verdict.outcome == RUINED and not self.allows_ruin:
            return f"the result is {verdict}"
        return self.gates.failure(verdict, measurement)


def examine(
    job: Job, original: Original, request: RunRequest, built: Build, demands: Demands
) -> tuple[Measurement, Verdict]:
    """Judge the model that `request` runs. Under a guessed scaling of the samples, the worst one counts."""
    if program := program_in(job):
        measurement = program.measure(request, built.recipe.learns_from_samples or bool(built.chosen_by))
        _refuse_faults(original, request, measurement)
        return measurement, judge(measurement)
    split = built.split
    assert split
    samples = split.samples
    labels = paired_labels(samples, demands.labels, are_classes=True)
    exam = Exam(
        samples,
        _seen(job, built, split),
        labels=labels,
        labels_name=name_of_labels(demands.labels),
    )
    task = built.recipe.settings.task
    scalings = samples.in_each_scaling()
    if not scalings:
        return _judged(original, request, exam, task, demands)
    found = [_judged(original, request, Exam(own, exam.seen), task, demands) for own in scalings]
    verdict = worst_of(own for _, own in found)
    measurement = next(measurement for measurement, own in found if own is verdict)
    if samples.are_synthetic:
        measurement, verdict = min(found, key=lambda pair: min(pair[0].snr_db.values(), default=0))
    if verdict.outcome == RUINED and any(own.outcome != RUINED for _, own in found):
        verdict = replace(verdict, outcome=UNDECIDED if samples.are_synthetic else DEGRADED)
    described = measurement.evidence.description
    return measurement, replace(
        verdict, reason=verdict.reason.replace(described, f"{described} in the worst of {len(found)} scalings", 1)
    )


def _seen(job: Job, built: Build, split: Split) -> frozenset[int]:
    """Return the places of the samples that the result was fitted to, or chosen by."""
    if split.samples.are_synthetic:
        return frozenset()
    seen = set(built.chosen_by)
    fitting = built.prepared.split
    recipe = built.recipe
    if fitting and recipe.settings.steps and not recipe.settings.synthetic_fit:
        seen.update(fitting.fitted.places)
    # Statistics of just as many samples may well be of these.
    has_own_ranges = job.given_statistics is None or built.prepared.observed.sample_count == len(split.samples.keys)
    is_calibrated = has_own_ranges and any(plan.mode is Mode.STATIC for plan in built.plan.ops.values())
    if fitting and (recipe.reads_hessians or (is_calibrated and len(split.samples.keys) < _FEWEST_FOR_RANGES)):
        seen.update(place for place, (_, is_held_out) in enumerate(fitting.marked()) if not is_held_out)
    return frozenset(seen)


def _judged(
    original: Original, request: RunRequest, exam: Exam, task: Mapping[str, OutputKind], demands: Demands
) -> tuple[Measurement, Verdict]:
    seconds = latency.model_seconds(original.graph) + _CALL_SECONDS
    first = exam if demands.gates else exam.within(int(_FIRST_SECONDS / seconds))
    measurement = _measured(original, request, first, task)
    verdict = judge(measurement)
    if verdict.samples_needed and first.places is not None:
        measurement = _measured(original, request, exam.within(4 * len(first.places) + verdict.samples_needed), task)
        verdict = judge(measurement)
    return measurement, verdict


def _measured(original: Original, request: RunRequest, exam: Exam, task: Mapping[str, OutputKind]) -> Measurement:
    """Raise `CheckError` if the quantized model fails on a sample on which its original does not."""
    name = original.source.name
    reference = original.request(request.xnnpack)
    try:
        with ExitStack() as stack:
            before, after = (stack.enter_context(original.answering(own, exam.stream)) for own in (reference, request))
            measurement, _ = measure(original, (before, after), exam, task)
    except InterpreterError as cause:
        expected = record(reference, exam.stream())
        if expected.error and not expected.sample_count:
            raise NoReference(expected.error.reason) from None
        expected.or_raise()
        raise failure(name, request.xnnpack, cause.reason, cause) from None
    _refuse_faults(original, request, measurement)
    return measurement


def _refuse_faults(original: Original, request: RunRequest, measurement: Measurement) -> None:
    for title, fault in measurement.faults.items():
        raise failure(original.source.name, request.xnnpack, f'the output "{title}" {fault}')
