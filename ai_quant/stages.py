"""The stages from a job and a recipe with all its rules to the quantized graph."""

from collections.abc import Collection
from dataclasses import replace

from ai_quant.base.frozen import frozen
from ai_quant.calibration.statistics import Statistics
from ai_quant.job import Job
from ai_quant.lowering.conv_sizes import adjust_convolutions
from ai_quant.lowering.fused import lower
from ai_quant.lowering.qdq import lower_qdq
from ai_quant.lowering.rewrites import can_rewrite, mark_rewrites
from ai_quant.model.graph import Graph, Op
from ai_quant.numerics import dtypes
from ai_quant.params.apply_transforms import apply_transforms
from ai_quant.params.generator import make_plan, refuse_unrelated_statistics
from ai_quant.params.plan import Plan
from ai_quant.passes import expand, fuse, masks
from ai_quant.passes.dead_ops import drop_dead_ops
from ai_quant.passes.fold_constants import fold_constants
from ai_quant.passes.sink_constants import sink_constants
from ai_quant.recipes.config import Mode
from ai_quant.recipes.library import with_io
from ai_quant.recipes.rules import Recipe, RuleMatches
from ai_quant.recipes.settings import BEST, Settings
from ai_quant.reconstruction.layerwise import reconstruct_layer_by_layer


@frozen(eq=False)
class Planned:
    recipe: Recipe  # with the rules that `auto` and `io` stand for
    choices: RuleMatches
    statistics: Statistics
    plan: Plan
    is_refined: bool = False


def plan_recipe(job: Job, recipe: Recipe) -> Planned:
    """Under `"recovery": "best"` the result is refined already, and its recipe lists the steps that were chosen."""
    if recipe.settings.recovery == BEST:
        return _plan_best(job, recipe)
    recipe, settings = with_io(recipe, job.io), recipe.settings
    choices = recipe.match(job.original)
    statistics = statistics_for(job, choices)
    graph, bounded = prepare(job, choices, statistics)
    if job.has_range_methods and statistics.ranges:
        from ai_quant.calibration.range_methods import apply_range_methods

        bounded = apply_range_methods(graph, choices, statistics, bounded)
    if settings.recovery:
        from ai_quant.recovery_steps import before_planning

        graph, bounded = before_planning(job, graph, choices, bounded, settings)
    plan = make_plan(graph, choices, bounded.with_extras(job.moments), job.state, job.strict, settings, can_rewrite)
    plan = apply_transforms(plan)
    if settings.target.adjust_convolutions if settings.adjust_convolutions is None else settings.adjust_convolutions:
        plan = adjust_convolutions(plan)
    return Planned(recipe, choices, statistics, mark_rewrites(plan, settings) if settings.format == "fused" else plan)


def refine(job: Job, planned: Planned) -> Planned:
    """The slow part of choosing codes, which `explain` does without."""
    if planned.is_refined:
        return planned
    plan = reconstruct_layer_by_layer(planned.plan, job.samples, job.state, job.recipe.settings.memory)
    if steps := planned.recipe.settings.recovery:
        from ai_quant.recovery_steps import after_planning

        plan = after_planning(job, plan, steps)
    return replace(planned, plan=plan, is_refined=True)


def _plan_best(job: Job, recipe: Recipe) -> Planned:
    from ai_quant.search.best_recovery import best_steps

    def attempt(steps: tuple[str, ...]) -> tuple[Planned, Graph]:
        planned = refine(job, plan_recipe(job, replace(recipe, settings=replace(recipe.settings, recovery=steps))))
        return planned, lower_plan(planned.plan, recipe.settings)

    planned, outcome = best_steps(job, attempt)
    return replace(planned, plan=replace(planned.plan, remarks=(outcome,)))


def lower_plan(plan: Plan, settings: Settings) -> Graph:
    return lower(plan) if settings.format == "fused" else lower_qdq(plan, settings.qdq)


def normalize(graph: Graph, choices: RuleMatches, overridden: Collection[str] = ()) -> Graph:
    """Clean the float graph up, without changing what it computes or which rule governs an op."""

    def is_static(op: Op) -> bool:
        return choices[op.origin].mode is Mode.STATIC

    def may_merge(first: Op, second: Op) -> bool:
        before, after = choices[first.origin], choices[second.origin]
        is_excluded = after.rule is not None and after.mode is Mode.FLOAT and before.mode is not Mode.FLOAT
        is_custom = after.plugin_for(second) or before.plugin_for(first)
        # Merging does away with the tensor between them, and folding a constant replaces the weights.
        touched = (*second.inputs, *(first.inputs[1:] if len(second.inputs) > 1 else ()))
        is_overridden = bool(overridden) and any(
            i in graph.tensors and graph.tensors[i].label in overridden for i in touched
        )
        return before.activation_type == after.activation_type and not (is_excluded or is_custom or is_overridden)

    graph = drop_dead_ops(expand.dequantize_weights(sink_constants(graph), is_static))
    graph = fuse.multiply_by_reciprocals(fold_constants(graph), is_static)
    return fuse.fuse_ops(graph, may_merge)


def prepare(job: Job, choices: RuleMatches, statistics: Statistics) -> tuple[Graph, Statistics]:
    settings = job.recipe.settings
    graph = normalize(job.expanded, choices, settings.overrides)

    def input_bits(softmax: Op) -> int | None:
        ops = (graph.producers.get(softmax.inputs[0], softmax), softmax)
        types = [choices[op.origin].activation_type for op in ops]
        return min((dtypes.bits(dtype) for dtype in types if dtype != "float32"), default=None)

    if settings.masks == "off":
        return graph, masks.bound_padding(graph, statistics)
    return masks.bound_masks(graph, masks.bound_padding(graph, statistics), input_bits, settings.mask_floor)


def statistics_for(job: Job, choices: RuleMatches) -> Statistics:
    has_floats = any(tensor.is_float for tensor in job.original.tensors.values())
    if not (has_floats and any(choice.mode is Mode.STATIC for choice in choices.values())):
        return Statistics() if job.given_statistics is None else job.statistics
    refuse_unrelated_statistics(job.original, job.statistics)
    return job.statistics
