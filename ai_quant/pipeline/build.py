"""The pipeline: the steps from a float model and an explicit recipe to the quantized graph, in their order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ai_quant.data.split import Split
from ai_quant.errors import PlanError
from ai_quant.litert.model.graph import Graph
from ai_quant.pipeline.cache_request import ranges_for
from ai_quant.pipeline.calibration.needs import needed_statistics
from ai_quant.pipeline.calibration.range_methods import apply_range_methods
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.collector import Collector
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.lowering.centred_operands import with_centred_operands
from ai_quant.pipeline.lowering.lower import legalize, lower
from ai_quant.pipeline.params.generator import ParamsGenerator
from ai_quant.pipeline.params.io_rules import with_io_rules
from ai_quant.pipeline.params.plan import Plan
from ai_quant.pipeline.params.sensitive_ops import SensitiveOp
from ai_quant.pipeline.passes.simplify import bound_masks, simplify
from ai_quant.pipeline.passes.split_outputs import split_outputs
from ai_quant.pipeline.passes.symmetric_products import with_symmetric_products
from ai_quant.pipeline.reconstruction.reconstruct import reconstruct
from ai_quant.pipeline.reconstruction.round_budget import RoundBudget
from ai_quant.pipeline.recovery import drop_dead_channels, equalize, rewrite_transformers
from ai_quant.recipes.rules import Recipe, RuleMatches
from ai_quant.recipes.settings import Settings


@dataclass(frozen=True, eq=False)
class Prepared:
    """The float graph and its statistics, after the passes and the recovery steps that come before planning."""

    recipe: Recipe  # explicit: it gives the same bytes again
    rules: RuleMatches
    split: Split | None
    graph: Graph
    statistics: Statistics
    observed: Statistics  # before any step changed a range

    def under(self, job: Job, recipe: Recipe) -> "Prepared":
        """Return the same graph and statistics, to be planned by other rules."""
        return replace(self, recipe=recipe, rules=recipe.match(job.original))


@dataclass(frozen=True, eq=False)
class Build:
    """What one recipe makes of one model."""

    prepared: Prepared
    plan: Plan
    lowered: Graph | None = None
    remarks: tuple[str, ...] = ()  # what the search that wrote the recipe says of its choice
    highlights: tuple[str, ...] = ()  # further remarks, which even a short summary has
    warnings: tuple[str, ...] = ()  # what kept that search from doing its best
    measured_on: Split | None = None  # the samples of that search, if they are not those of the build
    chosen_by: Sequence[int] = ()  # the places of the samples by which it chose

    @property
    def recipe(self) -> Recipe:
        return self.prepared.recipe

    @property
    def split(self) -> Split | None:
        """The samples that are to judge it."""
        return self.measured_on or self.prepared.split

    @property
    def graph(self) -> Graph:
        """The quantized graph, as it is written."""
        assert self.lowered, "a build that only plans has no quantized graph"
        return self.lowered


def build(job: Job, recipe: Recipe) -> Build:
    """Quantize the job's model under `recipe`, whose rules and recovery steps are explicit."""
    return finish(job, plan(job, prepare(job, recipe)))


def prepare(job: Job, recipe: Recipe, split: Split | None = None) -> Prepared:
    """Calibrate, and ready the float graph for planning. The samples are the job's, unless `split` has others."""
    recipe = with_io_rules(recipe, job.original)
    settings = recipe.settings
    split = split or job.split(settings.hold_out)
    collector = Collector.of(job, split)
    if settings.split_outputs and job.is_large:
        raise PlanError(f"{job.source.name}: a model this large cannot be checked in parts; leave --split-outputs out")
    ranges_for(job, settings)  # which refuses before the work
    rules = recipe.match(job.original)
    needs = needed_statistics(recipe, rules)
    observed = collector.statistics(needs)
    simplified, stats = simplify(job.expanded, rules, observed, settings)
    graph = rewrite_transformers(simplified, rules, stats, settings)
    if graph is not simplified:
        rewritten = collector.rewritten_statistics(graph, needs)
        observed = observed.updated(rewritten)
        stats = stats.updated(rewritten)
    graph, stats = bound_masks(graph, rules, stats, settings)
    stats = apply_range_methods(graph, rules, observed, stats)
    if settings.split_outputs:
        graph, stats = split_outputs(graph, stats, job.state)
    graph, stats = drop_dead_channels(graph, rules, stats, settings)
    graph, stats = equalize(graph, rules, stats, settings, job.original)
    if _may_meet_xnnpack(settings):
        stats = with_symmetric_products(graph, rules, stats)
    return Prepared(recipe, rules, split, graph, stats, observed)


def plan(job: Job, prepared: Prepared) -> Build:
    """Decide each op's mode, and each operand's type and scale. The later steps change only quantized values."""
    settings = prepared.recipe.settings
    planned = ParamsGenerator(prepared.graph, job.strict).plan(prepared.rules, prepared.statistics, job.state, settings)
    if _may_meet_xnnpack(settings):
        planned = with_centred_operands(planned, prepared.statistics.ranges)
    return Build(prepared, legalize(planned, settings))


def sensitive_ops(prepared: Prepared) -> list[SensitiveOp]:
    """Return the ops that integers would harm under the recipe, which is the first thing that `plan` finds out."""
    generator = ParamsGenerator(prepared.graph, strict=False)
    return generator.choose_modes(prepared.rules, prepared.statistics, prepared.recipe.settings)[1]


def finish(job: Job, planned: Build) -> Build:
    """Fit the quantized weights to the samples, and lower the plan to the quantized graph."""
    prepared = planned.prepared
    settings = prepared.recipe.settings
    budget = RoundBudget(job.deadline, settings.fit_rounds)
    split = job.synthetic_split(settings.synthetic_fit) if settings.synthetic_fit else prepared.split
    fitted = reconstruct(planned.plan, split, job.state, settings, job.driver, budget=budget)
    lowered = lower(fitted, settings, ranges_for(job, settings))
    return Build(replace(prepared, recipe=budget.recorded_in(prepared.recipe)), fitted, lowered)


def _may_meet_xnnpack(settings: Settings) -> bool:
    return settings.target.meets_xnnpack and settings.format == "fused"
