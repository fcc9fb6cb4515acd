"""The steps that fit a Plan's quantized weights and biases to samples, in their order."""

from ai_quant.data.samples import Samples
from ai_quant.model.calls import StatePairs
from ai_quant.params.plan import Plan
from ai_quant.recipes.settings import RECONSTRUCTION_STEPS, Settings
from ai_quant.reconstruction.layerwise import reconstruct_layer_by_layer
from ai_quant.runtime.isolation import run_isolated


def reconstruct(plan: Plan, samples: Samples | None, state: StatePairs, settings: Settings) -> Plan:
    """Encode the weights whose algorithm runs the model, then apply the recovery steps `rounding` and `bias`."""
    plan = reconstruct_layer_by_layer(plan, samples, state, settings.memory)
    steps = settings.steps
    if samples is None or not any(step in RECONSTRUCTION_STEPS for step in steps):
        return plan
    from ai_quant.reconstruction.least_squares import fit_layers, with_fits

    fits = run_isolated(
        plan.graph, lambda stream: fit_layers(plan, steps, list(stream), state, settings.memory), samples.subset
    )
    return with_fits(plan, fits)
