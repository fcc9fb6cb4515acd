"""Find a mixed-precision model within a budget, and write it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ai_quant.algorithms.products import reproducible
from ai_quant.app.api.delivery import WritePart, Written, deliver, write_part
from ai_quant.app.api.examining import Demands
from ai_quant.app.api.inputs import for_output, guarding_inputs, read_recipe, refuse_before_export
from ai_quant.app.api.model_file import ModelFile, Part, open_job
from ai_quant.app.api.programs import program_in, refuse_labels
from ai_quant.app.api.torch_input import converted_with
from ai_quant.app.api.tune_language import tune_encoder_decoder, tune_language_model
from ai_quant.app.api.writing import write_checked
from ai_quant.app.report.tuning import Candidate, LayerChoice, Tuning, TuningResult
from ai_quant.base import text
from ai_quant.base.files import PathLike, check_destinations
from ai_quant.data.samples import DataLike
from ai_quant.errors import BudgetError, DataError, RecipeError
from ai_quant.evaluation.accuracy import MetricFunction
from ai_quant.evaluation.blame import blaming_damage
from ai_quant.evaluation.budget import Budget, exact_size
from ai_quant.evaluation.metrics import decibels
from ai_quant.litert.model.file_names import MODEL_SUFFIX, check_model_name, firmware_files
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.pipeline.job import Job
from ai_quant.recipes.precisions import WEIGHTS_4, WEIGHTS_8
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings
from ai_quant.search.footprint_meter import ram_model
from ai_quant.search.measuring import evaluators
from ai_quant.search.op_groups import has_weights
from ai_quant.search.problem import NOISE, Assignment
from ai_quant.search.tune import TITLE, Outcome, TuneSearch


def tune(
    model: ModelLike | ModelSource,
    data: DataLike | None = None,
    *,
    max_size: int | str | None = None,
    min_snr: float | str | None = None,
    max_drop: float | str | None = None,
    max_ram: int | str | None = None,
    max_latency: str | None = None,
    labels: Any = None,
    metric: MetricFunction | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    allow_inaccurate: bool = False,
    **settings: Any,
) -> TuningResult:
    """Choose a precision for each op, to get the best model within its budgets. Raises `BudgetError` if none is.

    `max_size` and `max_ram` are bytes, or text such as "2MB". `max_latency` is a time such as "5ms", or a share of the
    original's such as "0.5x". `min_snr` is decibels, at every output. `max_drop` is percentage points of accuracy on
    `labels` or on those of the data, or else units of `metric(outputs, labels)`, where more is better.
    A quarter of the samples is held out, to check the result. `settings` are those of `quantize`, such as `target`.

    A language model with a KV cache takes text or no data, and `max_size`, and gets the least KL divergence.
    """
    budget = Budget.of(max_size, min_snr, max_drop, max_ram, max_latency)
    with guarding_inputs(data, labels):
        refuse_before_export(model, None, data, settings, output, overwrite)
        model, data = converted_with(model, data)
        model = ModelSource.open_whole(model)
        check_destinations([output, *firmware_files(output)[1:]], overwrite)
        check_model_name(output, model.suffix, MODEL_SUFFIX)  # of a container, only a language model stays in one
        demands = Demands(allows_ruin=allow_inaccurate)
        if language := tune_language_model(model, data, budget, settings):
            check_model_name(output, model.suffix)
            file, make_result = language
            return deliver(file, output, overwrite, make_result, partial(write_part, demands=demands), demands)
        if data is None:
            raise DataError("tune needs samples; pass them (-d, data=)")
        source = ModelSource.open(model)
        check_model_name(output, source.suffix)
        settings = for_output(output, None, settings)
        recipe = replace(read_recipe(None, {**settings, "hold_out": True}), name=TITLE)
        job, _ = open_job(source, recipe, data)
        if program_in(job):
            refuse_labels(source.name, labels, metric)
            if budget.max_drop is not None:
                fix = "give another budget, and then gate the result with `ai-quant compare --max-drop`"
                raise RecipeError(f"{source.name}: tune cannot search for a drop in what a program returns; {fix}")
        if chain := tune_encoder_decoder(job, recipe, budget):
            return deliver(chain[0], output, overwrite, chain[1], partial(write_part, demands=demands), demands)
        job.refuse_guessed_ranges()
        _refuse_unknown_costs(job, recipe.settings, budget)
        with reproducible():
            tuning, write = _search(job, recipe, budget, labels, metric)
        return deliver(
            ModelFile(source, (Part(job, recipe),)), output, overwrite, partial(TuningResult, tuning), write, demands
        )


def _refuse_unknown_costs(job: Job, settings: Settings, budget: Budget) -> None:
    for is_bounded, model, cost, flag in (
        (budget.bounds_time, settings.cost, "time", "--max-latency"),
        (budget.max_ram_bytes, ram_model(settings), "RAM", "--max-ram"),
    ):
        if is_bounded and model is None:
            where = f"the target {settings.target.name}" if settings.format == "fused" else "a runtime of the QDQ form"
            raise RecipeError(f"{job.source.name}: its {cost} on {where} is not known here; leave out {flag}")


def _search(
    job: Job, recipe: Recipe, budget: Budget, labels: Any, metric: MetricFunction | None
) -> tuple[Tuning, WritePart]:
    """Search for the best model within the budget. Return the record of the search, and what writes that model."""
    with blaming_damage(job.source):
        by_task = budget.min_snr_db is None  # a floor is always on the SNR
        evaluator, checker = evaluators(job, labels, metric, budget.max_drop is not None, recipe.settings.task, by_task)
        search = TuneSearch(job, recipe, budget, evaluator, checker)
        outcome = search.run()
    if not outcome.is_met:
        raise BudgetError(_unreachable(job, budget, outcome))
    chosen = outcome.trial.made
    tried = (trial.made for trial in search.trials)
    candidates = (Candidate(own.bytes, own.quality, own.steps, own is chosen, search.footprint(own)) for own in tried)
    tuning = Tuning(
        budget, outcome.held_out, outcome.checks, tuple(candidates), tuple(_layers(search, outcome.trial.assignment))
    )

    split = job.require_samples(recipe)
    built = replace(
        chosen.built, chosen_by=[place for place, (_, is_held_out) in enumerate(split.marked()) if not is_held_out]
    )

    def write(_: Part, path: Path) -> Written:
        report = write_checked(job, built, path, Demands(labels=None if metric else labels))
        warnings = (*report.warnings, *evaluator.warnings, *_label_warnings(budget, outcome))
        return Written(built, replace(report, warnings=warnings))

    return tuning, write


def _unreachable(job: Job, budget: Budget, outcome: Outcome) -> str:
    """Return the message for a budget that no candidate met."""
    nearest = outcome.trial.made
    footprint = f", {nearest.footprint}" if budget.bounds_time or budget.max_ram_bytes else ""
    return (
        f"{job.source.name}: no result has {budget}, so nothing was written; the nearest has "
        f"{exact_size(nearest.bytes)}{footprint}, with {nearest.quality} in the search "
        f"and {outcome.held_out} on the held-out samples, so allow that much"
    )


def _label_warnings(budget: Budget, outcome: Outcome) -> Iterator[str]:
    """Yield a warning if the held-out labels are too few to confirm the budget."""
    score = outcome.held_out.score
    if budget.max_drop and score and score.count and 100 / score.count > budget.max_drop:
        yield (
            f"each of the {text.counted(score.count, 'held-out label')} counts {100 / score.count:.2g} points, "
            f"so they cannot confirm a drop of at most {budget.max_drop:g}; give more samples"
        )


def _layers(search: TuneSearch, assignment: Assignment) -> Iterator[LayerChoice]:
    """Yield each layer's chosen precision, and the SNR that quantizing its weights alone would give."""
    space, problem = search.space, search.problem
    for index, group in enumerate(space.groups):
        layers = [op for op in group.members if has_weights(op)]
        if not layers:
            continue
        snrs = {}
        for number, precision in enumerate(space.precisions):
            probed = (precision, *precision.noise_like) if precision.is_static else (precision,)
            if problem.is_allowed[index, number] and (WEIGHTS_8 in probed or WEIGHTS_4 in probed):
                noise = problem.costs[index, number, problem.columns(NOISE)].max()
                snrs[f"int{precision.config.weights.num_bits}"] = decibels(1, noise)
        for op in layers:
            precision = space.precision_of(op, assignment[index])
            yield LayerChoice(op.title, space.name_of(op), precision.name, snrs)
