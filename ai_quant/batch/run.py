"""`ai_quant.run_batch`."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ai_quant.algorithms.registry import PLUGINS
from ai_quant.base.files import PathLike, check_destination
from ai_quant.base.progress import track
from ai_quant.base.sizes import parse_size
from ai_quant.batch.job_file import given_options
from ai_quant.batch.jobs import BatchJob, JobsLike, list_jobs
from ai_quant.batch.manifest import Manifest, is_recorded, open_manifest
from ai_quant.batch.results import DONE, FAILED, UNCHANGED, BatchResult, JobResult
from ai_quant.batch.steps import Step, TaskGraph, sections_of
from ai_quant.errors import OutputError, RecipeError

RESULT_FILES = ("results.json", "results.csv")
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
    listed, folder = list_jobs(jobs, given_options(recipes, data, settings), output)
    sections = sections_of(listed)
    _check_outputs(listed, folder, overwrite, jobs if isinstance(jobs, str | os.PathLike) else None)
    with open_manifest(folder) as manifest:
        planner = TaskGraph(manifest)
        steps = [planner.step_of(job, recipe) for job, recipe in zip(listed, sections, strict=True)]
        recalled = {step: manifest.recall(step.output, step.key) for step in steps}
        due = [step for step in steps if recalled[step] is None]
        needs = dict.fromkeys(need for step in due for need in step.needs)
        due = [need for need in needs if manifest.recall(need.output, need.key) is None] + due
        manifest.save_digests()
        ended = _run(due, manifest, workers, memory, scheduler, timeout) if due else ()
        replies = dict(track(ended, "batch", "step", len(due)))
        results = [_result(job, s, replies.get(s), recalled[s]) for job, s in zip(listed, steps, strict=True)]
        calibrations = sum(step.kind == "calibrate" and "summary" in reply for step, reply in replies.items())
        result = BatchResult(folder, tuple(results), calibrations, round(time.monotonic() - start, 3))
        contents = json.dumps(result.lasting(), indent=2) + "\n", "\ufeff" + result.to_csv()  # Excel needs the mark
        for name, content in zip(RESULT_FILES, contents, strict=True):
            manifest.write_text(folder / name, content)
    return result


def _run(
    steps: Sequence[Step],
    manifest: Manifest,
    workers: int | None,
    memory: int | None,
    scheduler: Any,
    timeout: float | None,
) -> Iterator[tuple[Step, dict[str, Any]]]:
    from ai_quant.batch import pools
    from ai_quant.batch.schedule import Schedule

    if scheduler is None:
        with pools.local_pool(min(workers or pools.core_count(), len(steps))) as local:
            yield from Schedule(steps, local, manifest, memory or pools.default_budget(), timeout)
    else:
        with pools.dask_pool(scheduler) as cluster:
            yield from Schedule(steps, cluster, manifest, memory or sys.maxsize, timeout)


def _result(job: BatchJob, step: Step, reply: dict[str, Any] | None, recalled: dict[str, Any] | None) -> JobResult:
    names = str(job.model), job.recipe_name, step.output
    if reply and "error" in reply:
        return JobResult(*names, FAILED, error=reply["error"])
    summary = reply["summary"] if reply else recalled or {}
    return JobResult(*names, DONE if reply else UNCHANGED, **summary | {"warnings": tuple(summary["warnings"] or ())})


def _check_limits(workers: Any, timeout: Any, scheduler: Any) -> None:
    for name, value, kind in (("workers", workers, int), ("timeout", timeout, int | float)):
        if value is not None and not (isinstance(value, kind) and 0 < value < math.inf):
            raise RecipeError(f"{name}: {value} is not valid; give a number above 0")
    if workers is not None and scheduler is not None:
        raise RecipeError("workers: a cluster has its own; give either workers or a scheduler")


def _check_outputs(jobs: Sequence[BatchJob], folder: Path, overwrite: bool, job_file: PathLike | None) -> None:
    """Refuse, before any work, to replace an input, or without `overwrite` a file that no batch wrote."""
    named = {job_file, *(path for job in jobs for path in job.inputs())}
    inputs = {os.path.realpath(path) for path in named if path}
    if job_file and os.path.isdir(job_file):
        inputs.discard(os.path.realpath(job_file))
    for target in (folder / name for name in (*(job.output for job in jobs), *RESULT_FILES)):
        if not is_recorded(target):
            check_destination(target, overwrite, inputs)
        elif os.path.realpath(target) in inputs:
            raise OutputError(f"{target}: this file is an input; choose another output folder")
