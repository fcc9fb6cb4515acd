"""The steps that fit a Plan's quantized weights and biases to samples, in their order."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ai_quant.data.augmentation import augmented
from ai_quant.data.samples import Samples
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.params.plan import Plan
from ai_quant.recipes.settings import RECONSTRUCTION_STEPS, Settings
from ai_quant.reconstruction.driver import solve_by_segment
from ai_quant.reconstruction.layerwise import reconstruct_layer_by_layer
from ai_quant.runtime.isolation import run_isolated

if TYPE_CHECKING:
    from ai_quant.data.text import Text


def reconstruct(
    plan: Plan, samples: Samples | None, state: StatePairs, settings: Settings, text: "Text | None" = None
) -> Plan:
    """Encode the weights whose algorithm runs the model, then apply the recovery steps `rounding` and `bias`."""
    plan = reconstruct_layer_by_layer(plan, samples, state, settings, text)
    if samples is None or not any(step in RECONSTRUCTION_STEPS for step in settings.steps):
        return plan
    return _solve_least_squares(plan, samples, state, settings)


def _solve_least_squares(plan: Plan, samples: Samples, state: StatePairs, settings: Settings) -> Plan:
    from threadpoolctl import threadpool_limits

    from ai_quant.reconstruction.least_squares import LayerSolution, LeastSquaresSolver

    solver = LeastSquaresSolver(plan, settings.steps)

    def solve(stream: Iterable[Sample]) -> dict[int, LayerSolution]:
        with threadpool_limits(1):  # with one thread, sums have one order
            return solve_by_segment(solver, plan, stream, state, settings.memory)

    return solver.apply(plan, run_isolated(plan.graph, solve, augmented(samples.subset)))
