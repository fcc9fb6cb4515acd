"""A job from start to end: settle the recipe, plan, write, check."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from absl import logging

from ai_quant.base import text
from ai_quant.calibration.statistics import Statistics
from ai_quant.errors import NothingToQuantizeError, RecipeError, TargetError, listing
from ai_quant.evaluation.check import UNVERIFIED, Verdict, check
from ai_quant.job import Job
from ai_quant.lowering import tidy
from ai_quant.lowering.export_forms import export_forms
from ai_quant.model.graph import Graph, Op
from ai_quant.model.writer import save_model
from ai_quant.report import advice
from ai_quant.report.explanation import Explanation, explain_plan
from ai_quant.report.inspection import port_infos
from ai_quant.report.report import Report
from ai_quant.stages import Planned, lower_plan, plan_recipe
from ai_quant.targets.conformance import violations

_MOST_NAMED = 20  # ops per reason in one message


def plan_job(job: Job) -> Planned:
    if not job.recipe.is_auto:
        return plan_recipe(job, job.recipe)
    from ai_quant.search.auto import plan_auto

    return plan_auto(job)


def explain_job(job: Job, planned: Planned, name_violations: bool = False) -> Explanation:
    plan, recipe = planned.plan, planned.recipe
    warnings = [
        *advice.on_rules(job.original, recipe, planned.choices),
        *_stale_statistics(job, planned.statistics),
        *(job.samples.warnings if job.samples else ()),
        *plan.warnings,
    ]
    if name_violations and not (target := recipe.settings.target).is_open:
        lowered = lower_plan(plan, recipe.settings)
        warnings += [
            f"{target.name} cannot take {lowered.describe(op)}: {why}" for op, why in violations(plan, lowered, target)
        ]
    return explain_plan(job.original, planned.choices, plan, recipe.name, tuple(warnings))


def finished_graph(planned: Planned) -> tuple[Graph, Sequence[str]]:
    """The model as it is written, and warnings of metadata that it has lost."""
    return tidy.drop_stale_metadata(tidy.make_names_unique(lower_plan(planned.plan, planned.recipe.settings)))


def write_checked(job: Job, planned: Planned, path: Path) -> Report:
    """Write the planned model to `path`, and raise unless LiteRT takes it as well as it takes the original."""
    plan, settings = planned.plan, planned.recipe.settings
    samples = job.samples.head() if job.samples else []
    explanation = explain_job(job, planned)
    _refuse_if_unchanged(job, explanation)
    quantized, dropped = finished_graph(planned)
    unrunnable = _by_reason(quantized, export_forms(plan, quantized, settings), 2)
    if unrunnable and not settings.export_only:
        fix = "change that, " + "try --format qdq, " * (settings.format == "fused") + "or pass --export-only"
        raise RecipeError(f"{job.source.name}: LiteRT cannot run {unrunnable}; {fix} for a file that is not checked")
    if refused := _by_reason(quantized, violations(plan, quantized, settings.target), _MOST_NAMED):
        raise _not_conforming(job, refused)
    logging.debug("writing %s", path)
    save_model(quantized, path)
    logging.debug("checking %s", path)
    if unrunnable:
        detail = f"it is for export, as LiteRT cannot run {unrunnable}"
        verdict = Verdict(UNVERIFIED, detail, warnings=(f"the output is unverified: {detail}",))
    else:
        verdict = check(job.source, job.original, path, quantized, samples, planned.statistics.ranges, job.state)
    if settings.target.all_delegated and verdict.outside_xnnpack:
        raise _not_conforming(job, f"{text.tally(verdict.outside_xnnpack, _MOST_NAMED)} (the delegate left them)")
    sizes = job.source.size, path.stat().st_size
    doubts = (*advice.on_result(plan, quantized, *sizes), *advice.on_latency(job.original, quantized, settings))
    warnings = (*explanation.warnings, *dropped, *doubts, *verdict.warnings)
    return Report(job.source.name, *sizes, explanation, verdict, port_infos(quantized), warnings)


def _by_reason(graph: Graph, findings: Iterable[tuple[Op, str]], most: int) -> str:
    ops: dict[str, list[Op]] = {}
    for op, why in findings:
        ops.setdefault(why, []).append(op)
    return "; ".join(f"{listing(map(graph.describe, found), most)} ({why})" for why, found in ops.items())


def _not_conforming(job: Job, ops: str) -> TargetError:
    return TargetError(
        f"{job.source.name}: the target {job.recipe.settings.target.name} cannot take {ops}, so nothing was written; "
        "`ai-quant explain` lists them all, so change those ops, the recipe or the target"
    )


def _stale_statistics(job: Job, statistics: Statistics) -> Iterator[str]:
    if job.given_statistics is not None and statistics.model_id not in (None, job.source.fingerprint):
        yield "the statistics were made from another file; calibrate again if the weights have changed"


def _refuse_if_unchanged(job: Job, explanation: Explanation) -> None:
    if any(row.is_quantized for row in explanation.ops):
        return
    reasons: Mapping[str, list[str]] = explanation.left_alone()
    causes = listing((f"{text.tally(kinds, 2)}: {reason}" for reason, kinds in reasons.items()), 3) or "it has no op"
    raise NothingToQuantizeError(
        f"{job.source.name}: nothing to quantize under {explanation.recipe} ({causes}); "
        "see `ai-quant explain`, and pass a float model or another recipe"
    )
