"""The promotions that a recipe asks for, in their order."""

from dataclasses import replace

from ai_quant.pipeline.build import Build
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.lowering.fused import lower_fused
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings
from ai_quant.search.promotion.activations import TENSORS, VALUES, int16_shares, promote_activations
from ai_quant.search.promotion.weights import promote_weights


def with_promotions(job: Job, recipe: Recipe) -> tuple[Recipe, list[str]]:
    """Return the recipe with explicit rules for what `int8_share` and `int16_share` allow, and remarks on them."""
    settings = recipe.settings
    job.require_samples(recipe)
    recipe = replace(recipe, settings=replace(settings, int8_share=None, int16_share=None))
    remarks = []
    if settings.int8_share:
        recipe, share = promote_weights(job, recipe, settings.int8_share)
        remarks.append(f"{share:.0%} of the weights are promoted to 8 bits")
    if settings.int16_share:
        recipe, shares = promote_activations(job, recipe, settings.int16_share)
        tensors, values = shares[TENSORS], shares[VALUES]
        wide = "promoted to float, as XNNPACK has no int16" if settings.target.all_delegated else "int16"
        remarks.append(f"{tensors:.0%} of the activations, with {values:.0%} of their values, are {wide}")
    return recipe, remarks


def keeps_shares(settings: Settings, built: Build) -> bool:
    """Tell whether a build has no more int16 than the settings allow. Its recovery decides which tensors exist."""
    return not settings.int16_share or bool(int16_shares(lower_fused(built.plan)).max() <= settings.int16_share)
