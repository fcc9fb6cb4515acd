"""Probe each op group alone in the float model, and spend a share where it saves the most noise."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from ai_quant import pipeline
from ai_quant.job import Job
from ai_quant.model.calls import Sample
from ai_quant.params.plan import Plan
from ai_quant.pipeline import Build
from ai_quant.recipes.precisions import Precision, exact_rules
from ai_quant.recipes.rules import Recipe, Rule
from ai_quant.runtime.isolation import run_isolated
from ai_quant.search import sensitivity
from ai_quant.search.effort import effort_of
from ai_quant.search.op_groups import OpGroup
from ai_quant.search.problem import BYTES, NOISE, SECONDS, Assignment, Problem
from ai_quant.search.sensitivity import Probe
from ai_quant.targets import latency

TITLE = "promotion"
NARROW, WIDE = 0, 1
# A problem's two costs beside noise are shares here: of all values, and of all tensors.
VALUES, TENSORS = BYTES, SECONDS
SHARES = slice(NOISE.start)
MOST_GROUPS = 400  # a transformer of 24 blocks has about this many
_PROBING_SECONDS = 40  # times those of `auto`, as each group is probed in the whole model
_SIZE_PRICE = 0.1  # widening the whole model would have to save a tenth of the noise
_GROUP_SHARES = (1, 1 / 2, 1 / 4)  # of the limit, which one group may take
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
    count = min(math.ceil(_PROBING_SECONDS * effort.auto_probing / one_sample), effort.probed_samples)
    chosen = samples[:: max(len(samples) // count, 1)][:count]

    def measure(stream: Iterator[Sample]) -> np.ndarray:
        taken = list(islice(stream, len(chosen)))
        return sensitivity.measure(job, plan, groups, probes, outputs, taken)

    noises = run_isolated(job.original, measure, chosen)
    is_measured = ~np.isnan(noises).any(1)
    noises[~is_measured] = np.median(noises[is_measured], 0) if is_measured.any() else 0
    return noises


def least_noise_within(problem: Problem, limits: np.ndarray) -> Assignment:
    """Return the assignment with the least noise.

    A price that is high enough to keep out a large group which does not fit keeps out all others too. So the problem is
    also solved without its largest groups.
    """
    widths = problem.costs[:, :, VALUES]
    barred = np.unique([widths > share * limits[VALUES] for share in _GROUP_SHARES], axis=0)
    assignments = [_solve(problem.without(is_barred), limits) for is_barred in barred]
    return min(assignments, key=lambda assignment: problem.cost(assignment)[NOISE].sum())


def _solve(problem: Problem, limits: np.ndarray) -> Assignment:
    """Return the assignment that prices lead to. A second round drops what gains too little for its cost."""
    assignment = problem.uniform(NARROW)
    for size_price in (1e-6, _SIZE_PRICE):
        noise = problem.cost(assignment)[NOISE].sum()
        aim = problem.prices(size=size_price, noise=1 / max(noise, 1e-30))
        limited = problem.prices(size=1, seconds=1)
        assignment = problem.best_within(aim, limited, lambda cost: bool((cost[SHARES] <= limits).all()))
    return assignment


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
