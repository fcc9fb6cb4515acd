"""Write a Build to a file, and refuse it unless its target and LiteRT take it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from absl import logging

from ai_quant.app.api.compiling import compile_for
from ai_quant.app.api.examining import Demands, NoReference, examine
from ai_quant.app.api.explaining import explain_build
from ai_quant.app.api.micro_check import check_in_micro
from ai_quant.app.api.programs import program_in, undecoded_warnings
from ai_quant.app.report import advice
from ai_quant.app.report.cache_sizes import CacheSizes
from ai_quant.app.report.deployment import PHONE_DEVICES, deployment_of, warnings_on
from ai_quant.app.report.explanation import Explanation
from ai_quant.app.report.inspection import port_infos
from ai_quant.app.report.report import Report
from ai_quant.base import text
from ai_quant.errors import NothingToQuantizeError, RecipeError, TargetError, listing
from ai_quant.evaluation.check import UNVERIFIED, VERIFIED, RunCheck, check
from ai_quant.evaluation.evaluator import Original
from ai_quant.evaluation.verdict import Verdict
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.writer import save_model
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.lowering.conformance import violations
from ai_quant.pipeline.lowering.export_forms import export_forms
from ai_quant.pipeline.lowering.tidy import stale_metadata_warnings
from ai_quant.pipeline.passes.expand import integer_weight_type

_MOST_NAMED = 20  # ops per reason in one message


def write_checked(job: Job, built: Build, path: Path, demands: Demands) -> Report:
    """Write the quantized model to `path` and judge it. Raise unless LiteRT takes it as it takes the original."""
    settings = built.recipe.settings
    explanation = explain_build(job, built)
    caches = CacheSizes.of(job.original, built.graph, job.state) if settings.kv_cache == "int8" else None
    if not caches:
        _refuse_if_unchanged(job, explanation)
    unrunnable = _unrunnable_ops(job, built)
    refused = _by_reason(built.graph, violations(built.plan, built.graph, settings.target), _MOST_NAMED)
    if refused:
        raise _not_conforming(job, built, refused)
    logging.debug("writing %s", path)
    save_model(built.graph, path)
    logging.debug("checking %s", path)
    original = Original(job.source, job.original, job.state)
    request = original.request_for(built.graph, path, job.source.name)
    # The check on text runs a large decoder, and leaves out its caches.
    text_driver = None if program_in(job) else job.driver
    samples = built.split.samples.head() if built.split and not (text_driver and request.is_large) else []
    if unrunnable:
        detail = f"it is for export, as LiteRT cannot run {unrunnable}"
        ran = RunCheck(UNVERIFIED, detail, warnings=(f"the output is unverified: {detail}",))
    else:
        ran = check(original, request, built.graph, samples, built.prepared.observed.ranges)
    if settings.target.all_delegated and ran.outside_xnnpack:
        left = text.tally(ran.outside_xnnpack, _MOST_NAMED)
        raise _not_conforming(job, built, f"{left} (the delegate left them)")
    measurement, verdict = None, Verdict()
    if samples and ran.is_run and not (text_driver and text_driver.calls):
        try:
            measurement, verdict = examine(job, original, replace(request, xnnpack=ran.xnnpack), built, demands)
        except NoReference as cause:
            verdict = Verdict(reason=f"LiteRT cannot run the original to compare it with ({cause})")
    elif ran.status != VERIFIED:
        verdict = Verdict(reason=f"it was not run, and the check leaves it {ran.status}")
    compiled = {} if unrunnable else compile_for(settings.target, path, job.source.name)
    if not unrunnable and not settings.takes_any_type:
        compiled |= check_in_micro(settings.target, original, request, built.graph, path, samples)
    deployment = deployment_of(built.graph, PHONE_DEVICES, settings.target.all_devices, compiled)
    sizes = job.source.size, path.stat().st_size
    warnings = (
        *explanation.warnings,
        *(job.samples.warnings if job.samples else ()),  # the verdict may have read more of them
        *undecoded_warnings(job, samples),
        *stale_metadata_warnings(job.original),
        *advice.on_result(built.plan, built.graph, *sizes),
        *advice.on_integer_weights(job.original, job.driver is not None, *sizes),
        *advice.on_latency(job.original, built.graph, settings),
        *warnings_on(deployment),
        *ran.warnings,
        *(measurement.warnings if measurement else ()),
    )
    ports = port_infos(built.graph)
    return Report(
        job.source.name,
        *sizes,
        explanation,
        ran,
        verdict,
        measurement,
        ports,
        tuple(dict.fromkeys(warnings)),
        deployment,
        kv_cache=caches,
    )


def _unrunnable_ops(job: Job, built: Build) -> str:
    """Name the ops whose form LiteRT cannot run. They are an error, unless the file is only for export."""
    settings = built.recipe.settings
    unrunnable = _by_reason(built.graph, export_forms(built.plan, built.graph, settings), 2)
    if unrunnable and not settings.export_only:
        fix = "change that, try --format qdq," if settings.format == "fused" else "change that,"
        raise RecipeError(
            f"{job.source.name}: LiteRT cannot run {unrunnable}; "
            f"{fix} or pass --export-only for a file that is not checked"
        )
    return unrunnable


def _by_reason(graph: Graph, findings: Iterable[tuple[Op, str]], most: int) -> str:
    """List ops for a message, grouped by their reasons, with at most `most` named for each."""
    ops: dict[str, list[Op]] = {}
    for op, why in findings:
        ops.setdefault(why, []).append(op)
    return "; ".join(f"{listing(map(graph.describe, found), most)} ({why})" for why, found in ops.items())


def _not_conforming(job: Job, built: Build, ops: str) -> TargetError:
    return TargetError(
        f"{job.source.name}: the target {built.recipe.settings.target.name} cannot take {ops}, so nothing was written; "
        "`ai-quant explain` lists them all, so change those ops, the recipe or the target"
    )


def _refuse_if_unchanged(job: Job, explanation: Explanation) -> None:
    """Raise if no op is quantized, and say why the ops were left alone."""
    if any(row.is_quantized for row in explanation.ops):
        return
    if stored := integer_weight_type(job.original):
        raise NothingToQuantizeError(
            f"{job.source.name}: nothing to quantize under {explanation.recipe}, as it is already quantized, "
            f"with {stored} weights; {advice.what_shrinks(stored, job.driver is not None)}"
        )
    reasons = explanation.left_alone()
    causes = listing((f"{text.tally(kinds, 2)}: {reason}" for reason, kinds in reasons.items()), 3) or "it has no op"
    raise NothingToQuantizeError(
        f"{job.source.name}: nothing to quantize under {explanation.recipe} ({causes}); "
        "see `ai-quant explain`, and pass a float model or another recipe"
    )
