"""Translate between `ParamsGenerator.plan` and its public method, which takes a `RecipeManager` and QSVs."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ai_quant.errors import PlanError, QuantizationWarning, listing
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.pipeline.calibration.histograms import Histogram
from ai_quant.pipeline.calibration.range_methods import apply_range_methods
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.params.given_ranges import given_ranges, has_given_ranges
from ai_quant.pipeline.params.plan import Plan
from ai_quant.pipeline.params.preconditions import refuse_unrelated_statistics
from ai_quant.pipeline.params.tensor_params import QuantizedValues, tensor_params
from ai_quant.qtyping import TensorTransformationParams, TFLOperationName
from ai_quant.recipe_manager import RecipeManager
from ai_quant.recipes.parsing import OPERATIONS
from ai_quant.recipes.rules import Recipe, Rule, RuleMatch, RuleMatches, Scope
from ai_quant.recipes.support import operation_name


def recipe_of(manager: RecipeManager) -> Recipe:
    """Return the manager's recipe, and warn of what in it only `quantize` can carry out."""
    recipe = getattr(manager, "recipe", Recipe())
    skipped = list(_needs_the_pipeline(recipe))
    if skipped:
        _warn_of(listing(skipped, len(skipped)))
    return recipe


def match_rules(graph: Graph, recipe: Recipe, manager: RecipeManager) -> RuleMatches:
    """Match the rules as `quantize` does. Where a subclass of the manager answers otherwise for an op, it wins."""
    rules = recipe.match(graph)
    plain = RecipeManager()
    plain.recipe = recipe
    for _, op in _visits(graph):
        name = operation_name(op.kind)
        if name not in OPERATIONS:
            continue
        question = TFLOperationName(name), Scope.of(graph, op).names
        answer = manager.get_quantization_configs(*question)
        if tuple(answer) != plain.get_quantization_configs(*question):
            rules[op.id] = RuleMatch(Rule(".*", name, *answer))
    return rules


def statistics_of(
    graph: Graph, recipe: Recipe, rules: RuleMatches, manager: RecipeManager, qsvs: Mapping[str, Any] | None
) -> Statistics:
    """Return the ranges to plan with: those of the QSVs, or else those that overrides and training give."""
    statistics = Statistics.load(qsvs or {})
    if not (manager.need_calibration() and any(tensor.is_float for tensor in graph.tensors.values())):
        return statistics
    overrides = recipe.settings.overrides
    if not qsvs and has_given_ranges(graph, overrides):
        return Statistics(given_ranges(graph, overrides))
    if not qsvs:
        raise PlanError("the recipe needs calibration, but model_qsvs (the QSVs) is empty; pass a calibration result")
    refuse_unrelated_statistics(graph, statistics)
    if recipe.has_range_methods and not any(map(Histogram.from_entry, statistics.extras.values())):
        _warn_of("range_method, as these QSVs hold no histograms")
        return statistics
    return apply_range_methods(graph, rules, statistics, statistics)


def tensor_results(plan: Plan) -> dict[str, TensorTransformationParams]:
    """Merge the plans of all ops per tensor: one producer, and any number of consumers."""
    results: dict[str, TensorTransformationParams] = {}
    quantized_values: QuantizedValues = {}
    for index, op in _visits(plan.graph):
        for entry in tensor_params(plan.graph, plan.ops[op.id], index, quantized_values):
            merged = results.setdefault(entry.tensor_name, TensorTransformationParams(entry.tensor_name))
            merged.producer = entry.producer or merged.producer
            if entry.consumers:
                merged.consumers = [*(merged.consumers or ()), *entry.consumers]
    return results


def _visits(graph: Graph) -> Iterator[tuple[int, Op]]:
    """Yield each op with its index in its subgraph, and after them the virtual INPUT and OUTPUT with -1."""
    for subgraph in graph.subgraphs:
        yield from enumerate(subgraph.ops)
        yield -1, subgraph.input_op
        yield -1, subgraph.output_op


def _needs_the_pipeline(recipe: Recipe) -> Iterator[str]:
    """Yield the parts of a recipe that rewrite the model or read samples."""
    settings = recipe.settings
    if recipe.is_auto:
        yield "auto"
    if settings.masks == "everywhere" or settings.mask_floor is not None:
        yield "masks"
    if settings.rewrites not in (None, "off"):
        yield "rewrites"
    for name in (
        "recovery",
        "adjust_convolutions",
        "hold_out",
        "int8_share",
        "int16_share",
        "channels_last",
        "split_outputs",
    ):
        if getattr(settings, name):
            yield name


def _warn_of(skipped: str) -> None:
    message = (
        f"ParamsGenerator plans the model as it is, so it does not apply {skipped}; use ai_quant.quantize for that"
    )
    warnings.warn(message, QuantizationWarning, stacklevel=4)
