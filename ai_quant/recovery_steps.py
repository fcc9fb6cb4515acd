"""Apply the steps that a recipe's `recovery` lists."""

from collections.abc import Collection

import numpy as np

from ai_quant.calibration.statistics import Statistics
from ai_quant.equalization.calibrated_graph import CalibratedGraph
from ai_quant.equalization.equalize import equalize
from ai_quant.equalization.ranges import narrow_ranges
from ai_quant.equalization.restructure import restructure
from ai_quant.job import Job
from ai_quant.model.graph import Graph
from ai_quant.params.plan import Plan
from ai_quant.recipes.rules import RuleMatches
from ai_quant.recipes.settings import Settings
from ai_quant.reconstruction.least_squares import fit_layers, with_fits


@np.errstate(over="ignore")  # weights or ranges near the end of float32, which planning then refuses
def before_planning(
    job: Job, graph: Graph, choices: RuleMatches, statistics: Statistics, settings: Settings
) -> tuple[Graph, Statistics]:
    steps = settings.recovery or ()
    if {"restructure", "equalize", "ranges"}.isdisjoint(steps):
        return graph, statistics
    overridden = {tensor.label for name in settings.overrides if (tensor := graph.by_name.get(name))}
    subject = CalibratedGraph(
        graph, choices, statistics.ranges or job.statistics.ranges, job.channel_statistics, overridden
    )
    if "restructure" in steps:
        subject = restructure(subject, settings.target)
    if "equalize" in steps:
        subject = equalize(subject)
    if "ranges" in steps:
        subject = narrow_ranges(subject)
    return subject.graph, statistics.with_ranges(subject.ranges)


def after_planning(job: Job, plan: Plan, steps: Collection[str]) -> Plan:
    if {"rounding", "bias"}.isdisjoint(steps):
        return plan
    memory = job.recipe.settings.memory
    fits = job.isolated(lambda samples: fit_layers(plan, steps, list(samples), job.state, memory), job.chosen_samples)
    return with_fits(plan, fits)
