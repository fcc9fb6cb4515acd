"""The pipeline: the steps from a float model and an explicit recipe to the quantized graph, in their order."""

from ai_quant.base.frozen import frozen
from ai_quant.calibration.needs import needed_statistics
from ai_quant.calibration.range_methods import apply_range_methods
from ai_quant.calibration.statistics import Statistics
from ai_quant.data.samples import Samples
from ai_quant.equalization.steps import equalize, rewrite_transformers
from ai_quant.job import Job
from ai_quant.lowering.centred_operands import with_centred_operands
from ai_quant.lowering.steps import legalize, lower
from ai_quant.model.graph import Graph
from ai_quant.params.generator import ParamsGenerator
from ai_quant.params.io_rules import with_io_rules
from ai_quant.params.plan import Plan
from ai_quant.passes.simplify import bound_masks, simplify
from ai_quant.passes.symmetric_products import with_symmetric_products
from ai_quant.recipes.rules import Recipe, RuleMatches
from ai_quant.reconstruction.allowance import Allowance
from ai_quant.reconstruction.steps import reconstruct


@frozen(eq=False)
class Build:
    """What one recipe makes of one model."""

    recipe: Recipe  # explicit: it gives the same bytes again
    rules: RuleMatches
    statistics: Statistics  # as they were observed, before any step changed a range
    plan: Plan
    lowered: Graph | None = None
    remarks: tuple[str, ...] = ()  # what the search that wrote the recipe says of its choice
    warnings: tuple[str, ...] = ()  # what kept that search from doing its best
    samples: Samples | None = None  # those on which that search measured it, if they are not simply the job's

    @property
    def graph(self) -> Graph:
        """The quantized graph, as it is written."""
        assert self.lowered, "a build that only plans has no quantized graph"
        return self.lowered


def build(job: Job, recipe: Recipe, plan_only: bool = False) -> Build:
    """Quantize the job's model under `recipe`, whose rules and recovery steps are explicit.

    `plan_only` stops before the slow steps, which change quantized values but no type or mode.
    """
    recipe = with_io_rules(recipe, job.original)
    settings = recipe.settings
    rules = recipe.match(job.original)
    needs = needed_statistics(recipe, rules)
    observed = job.statistics(needs)
    simplified, stats = simplify(job.expanded, rules, observed, settings)
    graph = rewrite_transformers(simplified, rules, stats, settings)
    if graph is not simplified:
        rewritten = job.rewritten_statistics(graph, needs)
        observed = observed.updated(rewritten)
        stats = stats.updated(rewritten)
    graph, stats = bound_masks(graph, rules, stats, settings)
    stats = apply_range_methods(graph, rules, observed, stats)
    graph, stats = equalize(graph, rules, stats, settings)
    may_use_xnnpack = settings.target.meets_xnnpack and settings.format == "fused"
    if may_use_xnnpack:
        stats = with_symmetric_products(graph, rules, stats)
    plan = ParamsGenerator(graph, job.strict).plan(rules, stats, job.state, settings)
    if may_use_xnnpack:
        plan = with_centred_operands(plan, stats.ranges)
    plan = legalize(plan, settings)
    if plan_only:
        return Build(recipe, rules, observed, plan)
    allowance = Allowance(job.deadline, settings.fit_rounds)
    plan = reconstruct(plan, job.samples, job.state, settings, job.text, allowance=allowance)
    return Build(allowance.recorded_in(recipe), rules, observed, plan, lower(plan, settings))
