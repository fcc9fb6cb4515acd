"""Explain a Build: for each op the rule that won, the result and why, with the warnings about the whole."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ai_quant.app.api.model_file import ModelFile, Part
from ai_quant.app.report import advice
from ai_quant.app.report.cache_sizes import CacheSizes
from ai_quant.app.report.explanation import Explanation, explain_plan
from ai_quant.app.report.large_constants import large_constants
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.cache_request import ranges_for
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.lowering.conformance import violations
from ai_quant.pipeline.lowering.lower import lower
from ai_quant.pipeline.lowering.workarounds import safe_form_notes
from ai_quant.pipeline.passes.expand import integer_weight_type
from ai_quant.recipes.library import DEFAULT_SECTION
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import BEST
from ai_quant.search.resolve import first_accepted

_HARMLESS_RANGE = (1.0, 2.0)  # it makes no op sensitive, and suits every kernel
_SEARCHED = "this ran the whole search; with --save-recipe FILE (save_recipe=), `quantize -r FILE` need not repeat it"


def explain_recipe(job: Job, recipe: Recipe) -> tuple[Explanation, Recipe]:
    """Plan a recipe and explain it, naming each op that its target cannot take. Return its explicit form too."""
    is_static = recipe.needs_calibration or recipe.settings.has_integer_io or recipe.settings.target.integer_only
    caveats = []
    if is_static and not job.has_ranges:
        ranges = {tensor.label: _HARMLESS_RANGE for tensor in job.original.tensors.values()}
        job = replace(job, given_statistics=Statistics(ranges))
        caveats.append(
            "without data, ops that their ranges would keep float or make fragile are not shown; pass samples"
        )
    built = first_accepted(job, recipe, lambda own: (own, None), plan_only=True)
    settings = built.recipe.settings
    caches = ranges_for(job, settings)
    built = replace(built, lowered=built.lowered or lower(built.plan, settings, caches))
    explanation = explain_build(job, built)
    if caches:
        sizes = CacheSizes.of(job.original, built.graph, job.state)
        explanation = replace(explanation, remarks=(*explanation.remarks, str(sizes)))
    if job.samples and (recipe.is_auto or recipe.settings.recovery == BEST):
        explanation = replace(explanation, remarks=(*explanation.remarks, _SEARCHED))
    return replace(explanation, warnings=(*explanation.warnings, *_violations(built), *caveats)), built.recipe


def explain_build(job: Job, built: Build) -> Explanation:
    """Explain a build's plan, with the warnings about its rules and its data."""
    warnings = (
        *built.warnings,
        *advice.on_rules(job.original, built.recipe, built.prepared.rules),
        *(job.samples.warnings if job.samples else ()),
        *built.plan.warnings,
    )
    safe_forms = safe_form_notes(built.lowered) if built.lowered else ()
    explanation = explain_plan(job.original, built.prepared.rules, built.plan, built.recipe.name, warnings, safe_forms)
    large = tuple(large_constants(built.plan))
    stored = integer_weight_type(job.original)
    reference = [f"its weights were {stored} already, so the reference is that {stored} model"] if stored else []
    remarks = (*reference, *large, *built.remarks, *built.highlights)
    return replace(explanation, remarks=remarks, highlights=(*reference, *built.highlights, *large))


def recipe_json(file: ModelFile, recipes: Mapping[Part, Recipe]) -> Any:
    """Return the recipes of a file's models as one JSON value. That of a container goes by their types."""
    by_section = {part.section: recipe.to_json() for part, recipe in recipes.items()}
    if not file.source.is_container:
        return by_section[None]
    return {own.model_type or DEFAULT_SECTION: by_section.get(own) for own in file.source.container.models}


def _violations(built: Build) -> Iterator[str]:
    settings = built.recipe.settings
    for op, why in violations(built.plan, built.graph, settings.target):
        yield f"{settings.target.name} cannot take {built.graph.describe(op)}: {why}"
