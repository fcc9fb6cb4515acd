"""The recovery steps that run before planning, in their order."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.table import BIASED_LAYERS
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.recipes.rules import RuleMatches
from ai_quant.recipes.settings import EQUALIZATION_STEPS, Settings

if TYPE_CHECKING:
    from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph

_ALWAYS_EXAMINED_WEIGHTS = 1 << 21
_ALWAYS_EXAMINED_LAYERS = 200
_MOST_EXAMINED_WEIGHTS = 1 << 25
_VANISHED = 1e-20


def rewrite_transformers(graph: Graph, rules: RuleMatches, statistics: Statistics, settings: Settings) -> Graph:
    """Apply the part of `restructure` whose tensors must be calibrated anew. Return `graph` if there is none."""
    if "restructure" not in settings.steps:
        return graph
    from ai_quant.pipeline.restructure.restructure import restructure_blocks

    return restructure_blocks(_calibrated(graph, rules, statistics, settings), settings.target).graph


def drop_dead_channels(
    graph: Graph, rules: RuleMatches, statistics: Statistics, settings: Settings
) -> tuple[Graph, Statistics]:
    """Remove the channels that provably do not matter. The proof reads every weight, so a large model needs a sign."""
    layers = list(graph.ops(*BIASED_LAYERS))
    weights = [data for op in layers if (data := graph.constant(op.input(1)))]
    size = sum(data.size for data in weights)
    is_small = size <= _ALWAYS_EXAMINED_WEIGHTS and len(layers) <= _ALWAYS_EXAMINED_LAYERS
    if len(weights) < 2 or size > _MOST_EXAMINED_WEIGHTS or not (is_small or any(map(_has_vanished, weights))):
        return graph, statistics
    from ai_quant.pipeline.equalization.dead_channels import without_dead_channels

    calibrated = without_dead_channels(_calibrated(graph, rules, statistics, settings), settings)
    return calibrated.graph, replace(statistics, channels=calibrated.channel_statistics)


def _has_vanished(weights: Constant) -> bool:
    """Tell whether the first row has weights that pruning or weight decay has taken to nothing."""
    return bool((np.abs(weights.rows(0, 1)) < _VANISHED).any())


@np.errstate(over="ignore")  # weights or ranges near the end of float32, which planning then refuses
def equalize(
    graph: Graph, rules: RuleMatches, statistics: Statistics, settings: Settings, original: Graph
) -> tuple[Graph, Statistics]:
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
    if settings.repeats:
        from ai_quant.pipeline.equalization.repeated_channels import with_repeated_channels

        calibrated = with_repeated_channels(calibrated, settings.repeats, original)
    return calibrated.graph, statistics.with_ranges(calibrated.ranges)


def _calibrated(graph: Graph, rules: RuleMatches, statistics: Statistics, settings: Settings) -> "CalibratedGraph":
    from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph

    overridden = {graph.by_name[name].label for name in settings.overrides if name in graph.by_name}
    return CalibratedGraph(graph, rules, statistics.ranges, statistics.channels, overridden)
