"""Ranges other than the true minimum and maximum, for the rules that ask for one."""

import numpy as np

from ai_quant.calibration.clipping import narrowed
from ai_quant.calibration.histograms import Histogram
from ai_quant.calibration.statistics import Range, Statistics
from ai_quant.errors import DataError
from ai_quant.model.graph import Graph, Op
from ai_quant.recipes.config import Mode, RangeMethod, TensorQuantizationConfig
from ai_quant.recipes.rules import RuleMatches


def apply_range_methods(graph: Graph, choices: RuleMatches, statistics: Statistics, bounded: Statistics) -> Statistics:
    """`bounded` with each rule's ranges. Those that it has changed already, such as a mask's, stay."""

    def config_of(op: Op) -> TensorQuantizationConfig | None:
        choice = choices[op.origin]
        return choice.rule.op_config.activations if choice.rule and choice.mode is Mode.STATIC else None

    configs = (
        match.rule.op_config.activations for match in choices.values() if match.rule and match.mode is Mode.STATIC
    )
    if not statistics.ranges or all(config.range_method is RangeMethod.MIN_MAX for config in configs):
        return bounded
    ranges = {}
    for tensor, producer in graph.producers.items():
        config = next(filter(None, map(config_of, (producer, *graph.consumers(tensor)))), None)
        label = graph.tensors[tensor].label if tensor in graph.tensors else ""
        if config and config.range_method is not RangeMethod.MIN_MAX and (span := statistics.ranges.get(label)):
            distribution = Histogram.from_entry(statistics.extras.get(label, {}))
            if distribution and bounded.ranges[label] == span:
                low, high = np.clip(range_of(distribution, span, config), *span).tolist()
                ranges[label] = low, high
    if not ranges and not any(map(Histogram.from_entry, statistics.extras.values())):
        raise DataError(
            f"{graph.source}: a rule has a range_method, but the statistics hold no histograms; "
            "pass samples, or calibrate with this recipe"
        )
    return bounded.with_ranges(ranges)


def range_of(distribution: Histogram, span: Range, config: TensorQuantizationConfig) -> Range:
    if config.range_method is RangeMethod.MOVING_AVERAGE:
        return float(distribution.average.min()), float(distribution.average.max())
    if config.range_method is RangeMethod.PERCENTILE:
        return _percentiles(distribution, config.percentile)
    loss = _squared_error if config.range_method is RangeMethod.MSE else _divergence
    edges = distribution.edges
    centres, steps = (edges[1:] + edges[:-1]) / 2, 2**config.num_bits - 1

    def at(trial: Range) -> float:
        width = 2 * max(-trial[0], trial[1]) if config.symmetric else trial[1] - trial[0]
        return loss(centres, distribution.counts, trial, width / steps)

    return narrowed(span, at, config.symmetric) if distribution.counts.any() else span


def _percentiles(distribution: Histogram, percentile: float) -> Range:
    """Each end leaves out the same share of all values."""
    counts, edges = distribution.counts, distribution.edges
    spared = (counts.sum() + distribution.zeros) * (1 - percentile / 100)
    below, above = (int(np.searchsorted(np.cumsum(side), spared, "right")) for side in (counts, counts[::-1]))
    return min(float(edges[below]), 0.0), max(float(edges[-1 - above]), 0.0)


def _squared_error(centres: np.ndarray, counts: np.ndarray, span: Range, step: float) -> float:
    beyond = np.maximum(np.abs(centres - np.clip(centres, *span)) - (centres[1] - centres[0]) / 2, 0)
    return float(counts @ np.maximum(beyond**2, step**2 / 12))


def _divergence(centres: np.ndarray, counts: np.ndarray, span: Range, step: float) -> float:
    """From the clipped values' histogram to the one that the codes can show (Migacz, 2017)."""
    width = centres[1] - centres[0]
    start, stop = np.searchsorted(centres, (span[0] - width / 2, span[1] + width / 2))
    inside = counts[start:stop].astype(np.float64)
    if step < width or not inside.any():  # with codes finer than the bins, any range would look perfect
        return np.inf
    clipped = inside.copy()
    clipped[0] += counts[:start].sum()
    clipped[-1] += counts[stop:].sum()
    used = clipped > 0
    codes = np.rint((centres[start:stop][used] - centres[start]) / step).astype(np.intp)
    shown = np.maximum(np.bincount(codes, inside[used]), 1e-3)[codes] / np.bincount(codes)[codes]
    wanted = clipped[used] / clipped.sum()
    return float(wanted @ np.log(wanted / (shown / shown.sum())))
