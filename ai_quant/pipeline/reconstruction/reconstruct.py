"""The steps that fit a Plan's quantized weights and biases to samples, in their order."""

from collections.abc import Iterable
from dataclasses import replace

from ai_quant.algorithms.products import reproducible
from ai_quant.data.augmentation import MOST_PICTURES, augmented
from ai_quant.data.split import Split
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.runtime.isolation import run_isolated
from ai_quant.pipeline.params.plan import Plan
from ai_quant.pipeline.reconstruction.calls import Driver
from ai_quant.pipeline.reconstruction.driver import Solution, Solver, solve_by_segment
from ai_quant.pipeline.reconstruction.layerwise import reconstruct_layer_by_layer
from ai_quant.pipeline.reconstruction.round_budget import RoundBudget
from ai_quant.recipes.settings import RECONSTRUCTION_STEPS, SMOOTH, Settings


def reconstruct(
    plan: Plan,
    split: Split | None,
    state: StatePairs,
    settings: Settings,
    driver: Driver | None = None,
    *,
    budget: RoundBudget,
) -> Plan:
    """Encode the weights whose algorithm runs the model, then apply the recovery steps that fit to samples."""
    plan = reconstruct_layer_by_layer(plan, split.fit() if split else None, state, settings, driver, budget)
    if split and any(step in RECONSTRUCTION_STEPS for step in settings.steps):
        plan = _recover(plan, split, state, settings, budget)
    if budget.is_cut_short and settings.fit_rounds is None:
        warning = f"the time budget ended recovery after {budget.taken} of its rounds; allow more time for the rest"
        plan = replace(plan, warnings=(*plan.warnings, warning))
    return plan


def _recover(plan: Plan, split: Split, state: StatePairs, settings: Settings, budget: RoundBudget) -> Plan:
    from ai_quant.pipeline.reconstruction.least_squares import LeastSquaresSolver
    from ai_quant.pipeline.reconstruction.smoothing import SmoothingSolver, smoothable_layers

    def solved(solver: Solver[int, Solution], plan: Plan, samples: Iterable[Sample]) -> Plan:
        def solve(stream: Iterable[Sample]) -> tuple[dict[int, Solution], int, bool]:
            with reproducible():
                solutions = solve_by_segment(
                    solver, plan, stream, state, settings.working_memory, "fitting", budget.take
                )
            return solutions, budget.taken, budget.is_cut_short

        # The count comes back from the child process.
        solutions, budget.taken, budget.is_cut_short = run_isolated(plan.graph, solve, samples)
        return solver.apply(plan, solutions)

    smoothed = {layer.op.id for layer in smoothable_layers(plan)} if SMOOTH in settings.steps else set()
    if smoothed:
        plan = solved(SmoothingSolver(plan, split.samples.are_synthetic), plan, split.fit_subset)
    if "rounding" in settings.steps or "bias" in settings.steps:
        solver = LeastSquaresSolver(plan, settings.steps, smoothed)
        wanted = int(min(solver.samples_wanted(), MOST_PICTURES))
        plan = solved(solver, plan, augmented(split.fit_subset, wanted)) if solver.inputs() else plan
    return plan
