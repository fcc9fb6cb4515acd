"""Weigh the figures of the check against the samples that they come from, and add the verdict on accuracy."""

from dataclasses import replace

from ai_quant.data.samples import Samples
from ai_quant.evaluation.answers import gives_one_answer
from ai_quant.evaluation.assessment import NOT_RUN, UNKNOWN, Assessment, Evidence, assess
from ai_quant.evaluation.check import VERIFIED, Verdict
from ai_quant.evaluation.evaluator import Original
from ai_quant.litert.runtime.recording import record
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.config import Mode

_ONE_ANSWER = "the float model gives all samples one answer"
_STATIC_SYNTHETIC_DB = 30.0  # real pictures pass the ranges from synthetic ones, which often costs several decibels
_MOST_CONFIRMING = 32  # samples from all over the data


def assessed(job: Job, built: Build, samples: Samples | None, verdict: Verdict) -> Verdict:
    """Return the outcome of the check with its assessment. `samples` are those that the check ran on."""
    if samples is None or not verdict.output_snr_db:
        if verdict.status != VERIFIED:
            return replace(verdict, assessment=Assessment(NOT_RUN, f"the check leaves it {verdict.status}"))
        if samples is not None:
            return replace(verdict, assessment=Assessment(UNKNOWN, "none of its outputs could be compared"))
        return verdict
    if samples.are_synthetic:
        doubt = _doubt_of_synthetic(built, samples, verdict)
        evidence = Evidence(verdict.output_snr_db, verdict.slices, verdict.sample_count, True, doubt)
        return replace(
            verdict, assessment=assess(evidence), output_snr_db={}, tasks={}
        )  # which are figures of real samples
    doubt = None
    warnings = verdict.warnings
    if samples.doubts:
        doubt = "the samples look wrong, as a warning tells"
    elif verdict.has_one_answer and _has_one_answer_throughout(job, samples):
        doubt = _ONE_ANSWER
        fix = "check their range, and give samples of all kinds"
        warnings = (*warnings, f"{samples.name}: {_ONE_ANSWER}, so they tell little of it; {fix}")
    evidence = Evidence(verdict.output_snr_db, verdict.slices, verdict.sample_count, False, doubt, verdict.variants)
    return replace(verdict, assessment=assess(evidence), warnings=warnings)


def _doubt_of_synthetic(built: Build, samples: Samples, verdict: Verdict) -> str | None:
    if verdict.has_one_answer:
        return f"{_ONE_ANSWER}; pass real samples with -d"
    is_static = any(plan.mode is Mode.STATIC for plan in built.plan.ops.values())
    has_room = samples.notes.are_lifelike and min(verdict.output_snr_db.values()) >= _STATIC_SYNTHETIC_DB
    if is_static and not has_room:
        return "real inputs may pass the ranges that those gave; pass real samples with -d"
    return None


def _has_one_answer_throughout(job: Job, samples: Samples) -> bool:
    """Return whether the answer stays the same past the first samples, which in sorted data are of one class."""
    spread = samples.spread()
    stride = -(-len(spread) // _MOST_CONFIRMING)
    recording = record(Original(job.source, job.original, job.state).request(), spread[::-stride])
    return gives_one_answer(job.original, recording.outputs())
