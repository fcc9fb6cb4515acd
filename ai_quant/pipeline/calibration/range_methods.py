"""Ranges other than the true minimum and maximum, for the rules that ask for one."""

import numpy as np

from ai_quant.errors import DataError
from ai_quant.litert.model.graph import Graph
from ai_quant.pipeline.calibration.clipping import narrowed
from ai_quant.pipeline.calibration.histograms import Histogram
from ai_quant.pipeline.calibration.statistics import Range, Statistics
from ai_quant.recipes.config import Mode, RangeMethod, TensorQuantizationConfig
from ai_quant.recipes.rules import RuleMatches


def apply_range_methods(graph: Graph, rules: RuleMatches, statistics: Statistics, bounded: Statistics) -> Statistics:
    """Return `bounded` with the ranges that the rules ask for.

    A range in which it already differs from the measured `statistics`, such as a mask's, stays.
    """
    configs = {
        op_id: match.rule.op_config.activations
        for op_id, match in rules.items()
        if match.rule and match.mode is Mode.STATIC
    }
    if not statistics.ranges or all(config.range_method is RangeMethod.MIN_MAX for config in configs.values()):
        return bounded
    ranges = {}
    for tensor, producer in graph.producers.items():
        # The producer's rule decides, or else that of the first reader with quantized activations.
        static_ops = [op for op in (producer, *graph.consumers(tensor)) if op.origin in configs]
        if not static_ops or tensor not in graph.tensors:
            continue
        config = configs[static_ops[0].origin]
        label = graph.tensors[tensor].label
        bounds = statistics.ranges.get(label)
        if config.range_method is RangeMethod.MIN_MAX or bounds is None or bounded.ranges[label] != bounds:
            continue
        if histogram := Histogram.from_entry(statistics.extras.get(label, {})):
            low, high = np.clip(range_of(histogram, bounds, config), *bounds).tolist()
            ranges[label] = low, high
    if not ranges and not any(map(Histogram.from_entry, statistics.extras.values())):
        raise DataError(
            f"{graph.source}: a rule has a range_method, but the statistics hold no histograms; "
            "pass samples, or calibrate with this recipe"
        )
    return bounded.with_ranges(ranges)


def range_of(histogram: Histogram, bounds: Range, config: TensorQuantizationConfig) -> Range:
    """Return the range that the config's method chooses. `bounds` is the true minimum and maximum."""
    if config.range_method is RangeMethod.MOVING_AVERAGE:
        return float(histogram.average.min()), float(histogram.average.max())
    if config.range_method is RangeMethod.PERCENTILE:
        return _percentiles(histogram, config.percentile)
    loss = _squared_error if config.range_method is RangeMethod.MSE else _divergence
    edges = histogram.edges
    centres = (edges[1:] + edges[:-1]) / 2
    intervals = 2**config.num_bits - 1

    def loss_at(trial: Range) -> float:
        width = 2 * max(-trial[0], trial[1]) if config.symmetric else trial[1] - trial[0]
        return loss(centres, histogram.counts, trial, width / intervals)

    return narrowed(bounds, loss_at, config.symmetric) if histogram.counts.any() else bounds


def _percentiles(histogram: Histogram, percentile: float) -> Range:
    """Return the range whose ends each leave out the same share of all values."""
    counts = histogram.counts
    edges = histogram.edges
    spared = (counts.sum() + histogram.zeros) * (1 - percentile / 100)
    below = int(np.searchsorted(np.cumsum(counts), spared, "right"))
    above = int(np.searchsorted(np.cumsum(counts[::-1]), spared, "right"))
    return min(float(edges[below]), 0.0), max(float(edges[-1 - above]), 0.0)


def _squared_error(centres: np.ndarray, counts: np.ndarray, bounds: Range, scale: float) -> float:
    """Return the summed squared error: that of clipping beyond `bounds`, and of uniform rounding within it."""
    beyond = np.maximum(np.abs(centres - np.clip(centres, *bounds)) - (centres[1] - centres[0]) / 2, 0)
    return float(counts @ np.maximum(beyond**2, scale**2 / 12))


def _divergence(centres: np.ndarray, counts: np.ndarray, bounds: Range, scale: float) -> float:
    """Return the KL divergence from the clipped histogram to the one that quantized values show (Migacz, 2017)."""
    width = centres[1] - centres[0]
    start, stop = np.searchsorted(centres, (bounds[0] - width / 2, bounds[1] + width / 2))
    inside = counts[start:stop].astype(np.float64)
    if scale < width or not inside.any():  # with levels finer than the bins, any range would look perfect
        return np.inf
    clipped = inside.copy()
    clipped[0] += counts[:start].sum()
    clipped[-1] += counts[stop:].sum()
    used = clipped > 0
    levels = np.rint((centres[start:stop][used] - centres[start]) / scale).astype(np.intp)
    shown = np.maximum(np.bincount(levels, inside[used]), 1e-3)[levels] / np.bincount(levels)[levels]
    wanted = clipped[used] / clipped.sum()
    return float(wanted @ np.log(wanted / (shown / shown.sum())))
