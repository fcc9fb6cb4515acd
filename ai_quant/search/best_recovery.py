"""Find out by measuring which steps of recovery help a model."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ai_quant.base.progress import track
from ai_quant.errors import InterpreterError
from ai_quant.evaluation.metrics import SNR_LIMIT_DB, ErrorStats
from ai_quant.job import Job
from ai_quant.model.calls import Sample
from ai_quant.model.graph import Graph
from ai_quant.model.writer import save_model
from ai_quant.pipeline import Build, build
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import BEST, EQUALIZATION_STEPS, RECONSTRUCTION_STEPS, RECOVERY_STEPS
from ai_quant.runtime.isolation import run_isolated
from ai_quant.runtime.ports import aligned_signatures, signature_specs
from ai_quant.runtime.session import Session

Steps = tuple[str, ...]
Result = TypeVar("Result")

_CHANCE_DB = 1.0  # until the layers are fitted, chance offsets move the SNR by this much


def build_explicit(job: Job, recipe: Recipe, plan_only: bool = False) -> Build:
    """Build a recipe whose rules are explicit. Under `"recovery": "best"`, choose its steps first."""
    if recipe.settings.recovery != BEST:
        return build(job, recipe, plan_only)

    def attempt(steps: Steps) -> tuple[Build, Graph]:
        built = build(job, replace(recipe, settings=replace(recipe.settings, recovery=steps)))
        return built, built.graph

    job.require_samples(recipe)
    built, outcome = best_steps(job, attempt)
    return replace(built, remarks=(outcome,))


def best_steps(job: Job, attempt: Callable[[Steps], tuple[Result, Graph]]) -> tuple[Result, str]:
    """The result of the attempt whose outputs are closest to the float model's, and a line that tells of it."""
    plain, graph = attempt(())
    try:
        baseline = output_snr(job, graph)
    except InterpreterError as cause:
        return plain, f"no recovery, as LiteRT cannot run the model to measure it ({cause})"
    tried: dict[Steps, float] = {(): baseline}
    best, best_result = tuple[str, ...](), plain

    def measure(steps: Steps) -> float:
        nonlocal best, best_result
        try:
            result, graph = attempt(steps)
            tried[steps] = output_snr(job, graph)
        except InterpreterError:
            return -SNR_LIMIT_DB
        if tried[steps] > tried[best]:
            best, best_result = steps, result
        return tried[steps]

    kept: Steps = ()
    for step in track(EQUALIZATION_STEPS, "recovering", "step"):
        if measure((*kept, step)) > tried[best] - _CHANCE_DB:
            kept = (*kept, step)
    for steps in dict.fromkeys((RECOVERY_STEPS, (*kept, *RECONSTRUCTION_STEPS))):
        measure(steps)
    if not best:
        return plain, f"no step of recovery beats plain min-max, at {baseline:.1f} dB on the samples"
    return best_result, f"recovery by {', '.join(best)}: from {baseline:.1f} to {tried[best]:.1f} dB on the samples"


def output_snr(job: Job, quantized: Graph) -> float:
    """The mean over the outputs, on all samples."""

    def compare(samples: Iterator[Sample]) -> float:
        outputs: dict[tuple[str, str], ErrorStats] = {}
        with tempfile.TemporaryDirectory(prefix="ai_quant_", ignore_cleanup_errors=True) as folder:
            save_model(quantized, path := Path(folder, "model.tflite"))
            exact = Session(job.source.runnable, signature_specs(job.original, job.state))
            actual = Session(path, aligned_signatures(quantized, job.original, job.state))
            for key, feed in samples:
                got = actual.run(key, feed)
                for name, wanted in exact.run(key, feed).items():
                    if wanted.dtype.kind in "fiub":
                        outputs.setdefault((key, name), ErrorStats()).add(wanted, got[name])
        return statistics.fmean([output.snr_db for output in outputs.values()] or [SNR_LIMIT_DB])

    assert job.samples
    return run_isolated(job.original, compare, job.samples)
