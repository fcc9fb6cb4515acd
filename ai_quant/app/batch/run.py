"""Run a batch: list its jobs, run the steps that are due, and save the results."""

import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ai_quant.algorithms.registry import PLUGINS
from ai_quant.app.batch.job_file import given_options
from ai_quant.app.batch.jobs import BatchJob, JobsLike, list_jobs
from ai_quant.app.batch.manifest import Manifest, open_manifest
from ai_quant.app.batch.results import DONE, FAILED, UNCHANGED, BatchResult, JobResult
from ai_quant.app.batch.steps import Step, TaskGraph, sections_of
from ai_quant.base.files import PathLike
from ai_quant.base.input_files import InputFiles
from ai_quant.base.parallel import core_count
from ai_quant.base.progress import track
from ai_quant.base.sizes import parse_size
from ai_quant.errors import RecipeError

JSON_RESULTS = "results.json"
CSV_RESULTS = "results.csv"
_MIN_BUDGET = 10**6  # less is a size that lacks its unit


def run_batch(
    jobs: JobsLike,
    recipes: Any = None,
    data: Any = None,
    *,
    output: PathLike | None = None,
    workers: int | None = None,
    budget: int | str | None = None,
    scheduler: Any = None,
    timeout: float | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> BatchResult:
    """Quantize each model under each recipe, unless the output is up to date. A job that fails does not raise.

    `jobs` is a job file or its content, a folder, a glob, or a list of paths. `data` is a path or a source such
    as `ImageFolder`, where "{model}" stands for a model's name. `budget` is the memory for all jobs at once, and
    `timeout` the seconds that one step may take. `scheduler` is a Dask address or client. `settings` go to `quantize`.
    """
    start = time.monotonic()
    _check_limits(workers, timeout, scheduler)
    memory = None if budget is None else parse_size(budget, "budget", _MIN_BUDGET)
    if PLUGINS:
        raise RecipeError("functions that you registered do not reach a batch's workers; call quantize for each model")
    with InputFiles().recording() as inputs:
        listed, folder = list_jobs(jobs, given_options(recipes, data, settings), output)
        sections = sections_of(listed)
        with open_manifest(folder, overwrite) as manifest:
            task_graph = TaskGraph(manifest)
            steps = [task_graph.step_of(job, recipe) for job, recipe in zip(listed, sections, strict=True)]
            refused = _check_outputs(steps, manifest, inputs)
            recalled = {step: manifest.recall(step.output, step.key) for step in steps}
            due = _with_needs([step for step in steps if recalled[step] is None and step not in refused], manifest)
            manifest.save_digests()
            ended = _run(due, manifest, workers, memory, scheduler, timeout) if due else ()
            replies = refused | dict(track(ended, "batch", "step", len(due)))
            results = [
                _result(job, step, replies.get(step), recalled[step]) for job, step in zip(listed, steps, strict=True)
            ]
            calibrations = sum(step.kind == "calibrate" and "summary" in reply for step, reply in replies.items())
            result = BatchResult(folder, tuple(results), calibrations, round(time.monotonic() - start, 3))
            manifest.write_text(folder / JSON_RESULTS, json.dumps(result.lasting(), indent=2) + "\n")
            manifest.write_text(folder / CSV_RESULTS, "\ufeff" + result.to_csv())  # Excel needs the mark
    return result


def _with_needs(steps: Sequence[Step], manifest: Manifest) -> list[Step]:
    """Return the steps, after those of their needs that no earlier run has met."""
    unmet = []
    for need in dict.fromkeys(need for step in steps for need in step.needs):
        summary = manifest.recall(need.output, need.key)
        if summary is None:
            unmet.append(need)
        else:
            need.warnings = summary.get("warnings") or ()
    return [*unmet, *steps]


def _run(
    steps: Sequence[Step],
    manifest: Manifest,
    workers: int | None,
    memory: int | None,
    scheduler: Any,
    timeout: float | None,
) -> Iterator[tuple[Step, dict[str, Any]]]:
    """Run the steps on this machine or on a cluster, and yield each with its reply as it ends."""
    from ai_quant.app.batch import pools
    from ai_quant.app.batch.schedule import Schedule

    if scheduler is None:
        with pools.local_pool(min(workers or core_count(), len(steps))) as local:
            yield from Schedule(steps, local, manifest, memory or pools.default_budget(), timeout)
    else:
        with pools.dask_pool(scheduler, timeout) as cluster:
            yield from Schedule(steps, cluster, manifest, memory or sys.maxsize, timeout)


def _result(job: BatchJob, step: Step, reply: dict[str, Any] | None, recalled: dict[str, Any] | None) -> JobResult:
    names = str(job.model), job.recipe_name, step.output
    if reply and "error" in reply:
        return JobResult(*names, FAILED, error=reply["error"])
    summary = reply["summary"] if reply else recalled
    assert summary is not None, "a step that did not run was recalled"
    values = summary | {"warnings": tuple(summary["warnings"] or ())}
    return JobResult(*names, DONE if reply else UNCHANGED, **values)


def _check_limits(workers: Any, timeout: Any, scheduler: Any) -> None:
    for name, value, kind in (("workers", workers, int), ("timeout", timeout, int | float)):
        if value is not None and not (isinstance(value, kind) and 0 < value < math.inf):
            raise RecipeError(f"{name}: {value} is not valid; give a number above 0")
    if workers is not None and scheduler is not None:
        raise RecipeError("workers: a cluster has its own; give either workers or a scheduler")


def _check_outputs(steps: Sequence[Step], manifest: Manifest, inputs: InputFiles) -> dict[Step, dict[str, Any]]:
    """Refuse, before any step runs, to replace an input or someone else's file.

    A model that was changed after a batch wrote it fails only its own job. Return the replies of those.
    """
    results = [manifest.folder / JSON_RESULTS, manifest.folder / CSV_RESULTS]
    inputs.refuse([*(step.output for step in steps), *results])
    refused = {step: {"error": why} for step in steps if (why := manifest.why_kept(step.output))}
    for output in (*(step.output for step in steps if step not in refused), *results):
        manifest.check_replaceable(output)
    return refused
