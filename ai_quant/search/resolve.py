"""From any recipe to its Build: directly, or through the search that the recipe asks for."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ai_quant.algorithms.products import reproducible
from ai_quant.errors import RefusedFormError
from ai_quant.pipeline.build import Build, build, plan, prepare
from ai_quant.pipeline.calibration.needs import needed_statistics
from ai_quant.pipeline.job import Job
from ai_quant.recipes.config import Mode
from ai_quant.recipes.library import load_recipe
from ai_quant.recipes.precisions import DYNAMIC_8, FLOAT16, STATIC_8, Precision
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import BEST
from ai_quant.search.auto import choose_rules, fallbacks

Result = TypeVar("Result")


def resolve(job: Job, recipe: Recipe, plan_only: bool = False, boldest: Precision = STATIC_8) -> Build:
    """Build `recipe`. Under `auto` and `"recovery": "best"`, a search writes the explicit recipe first.

    A search that measures builds its candidates whole, even with `plan_only`. It may probe with ranges from a guess,
    but no result has any.
    """
    if any(rule.mode is Mode.STATIC for rule in recipe.ordered):
        job.refuse_guessed_ranges()  # before the work
    # A search multiplies small matrices, between which the threads of BLAS would only spin.
    is_searched = recipe.is_auto or recipe.settings.recovery or recipe.settings.promotes
    with reproducible() if is_searched and not job.driver else nullcontext():
        built = _search_and_build(job, recipe, plan_only, boldest)
    if needed_statistics(built.recipe, built.prepared.rules).ranges:
        job.refuse_guessed_ranges()
    return built


def _search_and_build(job: Job, recipe: Recipe, plan_only: bool, boldest: Precision) -> Build:
    if recipe.is_auto and boldest is not FLOAT16 and (usual := usual_recipe(job, recipe)):
        built = _build(job, replace(recipe, rules=load_recipe(usual).rules, is_auto=False), plan_only)
        remark = f"it is a language model, so auto chose {usual}; llm_wi4 and `tune` give smaller files"
        return replace(built, remarks=(remark,))
    if recipe.is_auto:
        chosen = choose_rules(job, recipe, boldest)
        if isinstance(chosen, Build):
            return chosen
        recipe = chosen
    remarks: list[str] = []
    is_allowed: Callable[[Build], bool] | None = None
    if recipe.settings.promotes:
        from ai_quant.search.promotion.promote import keeps_shares, with_promotions

        is_allowed = partial(keeps_shares, recipe.settings)
        recipe, remarks = with_promotions(job, recipe)
    if recipe.settings.recovery == BEST:
        from ai_quant.search.best import RecoverySearch

        built = RecoverySearch(job, recipe, is_allowed).run()
    else:
        built = _build(job, recipe, plan_only)
    return replace(built, remarks=(*remarks, *built.remarks))


def _build(job: Job, recipe: Recipe, plan_only: bool) -> Build:
    return plan(job, prepare(job, recipe)) if plan_only else build(job, recipe)


def first_accepted(
    job: Job, recipe: Recipe, accept: Callable[[Build], tuple[Result, str | None]], plan_only: bool = False
) -> Result:
    """Return what `accept` makes of the recipe's build.

    Under `auto` a safer form follows if LiteRT refuses one, or if `accept` also returns an objection to it.
    """
    warnings: tuple[str, ...] = ()
    *bolder, safest = (DYNAMIC_8, FLOAT16) if recipe.is_auto and usual_recipe(job, recipe) else fallbacks(job, recipe)
    for boldest in bolder:
        try:
            result, objection = accept(_warned(resolve(job, recipe, plan_only, boldest), warnings))
        except RefusedFormError as cause:
            objection = f"LiteRT refuses it in this model ({cause.reason})"
        if objection is None:
            return result
        warnings += (f"auto gave up {boldest.name}, as {objection}",)
    return accept(_warned(resolve(job, recipe, plan_only, safest), warnings))[0]


def _warned(built: Build, warnings: tuple[str, ...]) -> Build:
    return replace(built, warnings=(*warnings, *built.warnings))


def usual_recipe(job: Job, recipe: Recipe) -> str | None:
    """Return the driver's recipe, if the model is for a CPU and nothing asks for integer activations."""
    settings = recipe.settings
    wants_integers = settings.has_integer_io or settings.target.integer_only or settings.overrides or settings.recovery
    if wants_integers or settings.cost is None or job.given_statistics is not None:
        return None
    return job.driver.usual_recipe if job.driver else None
