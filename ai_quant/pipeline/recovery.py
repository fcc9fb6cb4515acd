"""The recovery steps that run before planning, in their order."""

from typing import TYPE_CHECKING

import numpy as np

from ai_quant.litert.model.graph import Graph
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.recipes.rules import RuleMatches
from ai_quant.recipes.settings import EQUALIZATION_STEPS, Settings

if TYPE_CHECKING:
    from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph


def rewrite_transformers(graph: Graph, rules: RuleMatches, statistics: Statistics, settings: Settings) -> Graph:
    """Apply the part of `restructure` whose tensors must be calibrated anew. Return `graph` if there is none."""
    if "restructure" not in settings.steps:
        return graph
    from ai_quant.pipeline.restructure.restructure import restructure_blocks

    return restructure_blocks(_calibrated(graph, rules, statistics, settings), settings.target).graph


@np.errstate(over="ignore")  # weights or ranges near the end of float32, which planning then refuses
def equalize(graph: Graph, rules: RuleMatches, statistics: Statistics, settings: Settings) -> tuple[Graph, Statistics]:
    """Apply those of `restructure`, `equalize` and `ranges` that the recipe's `recovery` lists."""
    steps = settings.steps
    if not any(step in EQUALIZATION_STEPS for step in steps):
        return graph, statistics
    # Imported here, as most runs have no recovery and start-up time counts.
    from ai_quant.pipeline.equalization.equalize import equalize_channels
    from ai_quant.pipeline.ranges.ranges import choose_ranges
    from ai_quant.pipeline.restructure.restructure import restructure

    calibrated = _calibrated(graph, rules, statistics, settings)
    if "restructure" in steps:
        calibrated = restructure(calibrated, settings.target)
    if "equalize" in steps:
        calibrated = equalize_channels(calibrated)
    if "ranges" in steps:
        calibrated = choose_ranges(calibrated)
    return calibrated.graph, statistics.with_ranges(calibrated.ranges)


def _calibrated(graph: Graph, rules: RuleMatches, statistics: Statistics, settings: Settings) -> "CalibratedGraph":
    from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph

    overridden = {graph.by_name[name].label for name in settings.overrides if name in graph.by_name}
    return CalibratedGraph(graph, rules, statistics.ranges, statistics.channels, overridden)
