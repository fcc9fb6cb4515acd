"""Probe each op group alone in the float model, and spend a share where it saves the most noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ai_quant.litert.targets import latency
from ai_quant.pipeline import build as pipeline
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.params.plan import Plan
from ai_quant.recipes.precisions import Precision, exact_rules
from ai_quant.recipes.rules import Recipe, Rule
from ai_quant.search.effort import effort_of
from ai_quant.search.estimators import probe
from ai_quant.search.op_groups import OpGroup
from ai_quant.search.sensitivity import Probe

TITLE = "promotion"
NARROW, WIDE = 0, 1
MOST_GROUPS = 400  # a transformer of 24 blocks has about this many
_PROBING_SECONDS = 40  # times those of `auto`, as each group is probed in the whole model
SIZE_PRICE = 0.1  # widening the whole model would have to save a tenth of the noise
# Rules with one regex run at the place of the first of them, so under ".*" a promotion could lose to the recipe's own.
ANY_NAME = "^(?:.*)$"


def planned(job: Job, recipe: Recipe, steps: tuple[str, ...]) -> Build:
    """Return the recipe's plan in the fused form, after these steps of recovery."""
    settings = replace(recipe.settings, recovery=steps, format="fused")
    return pipeline.plan(job, pipeline.prepare(job, replace(recipe, settings=settings)))


def probe_groups(
    job: Job, recipe: Recipe, plan: Plan, groups: Sequence[OpGroup], probes: Sequence[Probe]
) -> np.ndarray:
    """Return the noise of each probe at each output. One that is not measured counts as the median one."""
    graph = plan.graph
    outputs = [(signature.key, name) for signature in graph.entry_points for name in signature.outputs]
    samples = job.require_samples(recipe).fit_subset
    one_sample = len(probes) * latency.model_seconds(graph) + 1e-3
    effort = effort_of(recipe.settings)
    affordable = min(math.ceil(_PROBING_SECONDS * effort.auto_probing / one_sample), effort.probed_samples)
    noises = probe(job, plan, groups, probes, outputs, samples, affordable)
    is_measured = ~np.isnan(noises).any(1)
    noises[~is_measured] = np.median(noises[is_measured], 0) if is_measured.any() else 0
    return noises


def widening_rules(
    job: Job,
    reference: Build,
    origins: Sequence[int],
    widened: Callable[[Rule], Precision],
    why: str,
) -> list[Rule]:
    """Return rules that widen the config of these ops of the file, and of those that passes merged into them."""
    chosen = set(origins)
    promoted = {op.id for op in reference.plan.graph.ops() if op.origin in chosen}
    chosen |= {note.op.origin for note in reference.plan.graph.notes if note.into in promoted}
    precisions: dict[Rule, Precision] = {}
    wanted = {}
    for op in job.original.ops():
        rule = reference.prepared.rules[op.id].rule
        if op.id in chosen and rule:
            precision = precisions.setdefault(rule, widened(rule))
            wanted[op.id] = precision.for_kind(op.kind), why
    return list(exact_rules(job.original, wanted, TITLE, ANY_NAME))
