"""The second moments of layers' inputs, which GPTQ and OSCAR read. They are gathered one stage at a time."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ai_quant.algorithms.base import HESSIAN, MU2, Hessian
from ai_quant.algorithms.products import gram
from ai_quant.algorithms.registry import ALGORITHMS
from ai_quant.base.progress import track
from ai_quant.calibration.hessians import COUNT
from ai_quant.calibration.statistics import Statistics, finite_range
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.model.constants import Shape
from ai_quant.model.graph import Graph, Op
from ai_quant.model.spill import mapped_arrays
from ai_quant.recipes.rules import RuleMatch
from ai_quant.runtime.activation_cache import ActivationCache
from ai_quant.runtime.segments import cut_into_segments

# A stage's weights are mapped and then packed by XNNPACK, beside the runtime and a sample's activations.
WEIGHT_SHARE = 4
_BYTES_PER_ENTRY = 24  # of a Hessian, with its copies on the way to the disk


def layer_input(graph: Graph, op: Op) -> tuple[int, int] | None:
    """The tensor that a matrix multiplies, and the width of its rows."""
    weights = graph.constant(op.input(1)) if op.kind == "FULLY_CONNECTED" else None
    source = graph.tensors[op.inputs[0]] if weights and len(weights.shape) == 2 else None
    return (source.id, weights.shape[1]) if weights and source and source.is_float and not source.is_constant else None


def wanted_hessians(graph: Graph, choices: Mapping[int, RuleMatch], layerwise: bool) -> dict[int, tuple[int, bool]]:
    """For each input that a rule's algorithm reads: its width, and whether the whole Hessian is needed."""
    wanted: dict[int, tuple[int, bool]] = {}
    for op in graph.ops("FULLY_CONNECTED"):
        rule = choices[op.origin].rule
        algorithm = rule and ALGORITHMS.get(rule.algorithm_key)
        if algorithm and algorithm.reads and (layerwise or not algorithm.is_layerwise):
            for tensor, width in filter(None, [layer_input(graph, op)]):
                wanted[tensor] = width, algorithm.reads == HESSIAN or wanted.get(tensor, (0, False))[1]
    return wanted


def collect_hessians(
    graph: Graph, wanted: Mapping[int, tuple[int, bool]], samples: Iterable[Sample], state: StatePairs, memory: int
) -> Statistics:
    """The ranges and moments of those tensors, as the peer names and scales them. Hessians stay on disk."""
    ranges, extras = {}, dict[str, dict[str, Any]]()

    def hessians(cache: ActivationCache) -> Iterator[tuple[str, Shape, Iterator[np.ndarray]]]:
        pending = dict(wanted)
        stages = cut_into_segments(graph, set(cache.keys), state, wanted, memory // WEIGHT_SHARE)
        for stage in track([None, *stages], "calibrating", "stage"):
            if stage:
                cache.run(stage)
            for tensor in [tensor for tensor in pending if tensor in cache]:
                (width, is_whole), label = pending.pop(tensor), graph.tensors[tensor].label
                if summary := _summary(cache, [tensor], width):
                    ranges[label], extras[label] = summary.span, {MU2: summary.mu2, COUNT: cache.sample_count(tensor)}
                    if is_whole:
                        yield label, (width, width), _hessian_rows(cache, tensor, width, memory)
            cache.drop(stage.spent if stage else ())

    with tempfile.TemporaryDirectory(prefix="ai_quant_", ignore_cleanup_errors=True) as folder:
        cache = ActivationCache(graph, samples, Path(folder))
        for label, hessian in mapped_arrays(hessians(cache)).items():
            extras[label][HESSIAN] = hessian
    return Statistics(ranges, len(cache.keys), extras=extras)


def hessian_of(cache: ActivationCache, tensors: Sequence[int], width: int) -> Hessian | None:
    """The moments over all values of these tensors. Each Hessian is made from the tape when it is asked for."""
    if not (summary := _summary(cache, tensors, width)):
        return None

    def hessian(columns: slice) -> np.ndarray:
        batches = (rows[:, columns] for rows in _batches(cache, tensors, width))
        return gram(batches, columns.stop - columns.start) / np.float32(summary.row_count)

    return Hessian(summary.mu2, hessian)


class _Summary(NamedTuple):
    span: tuple[float, float]
    mu2: np.ndarray
    row_count: int


def _summary(cache: ActivationCache, tensors: Sequence[int], width: int) -> _Summary | None:
    low, high, squares, count = np.inf, -np.inf, np.zeros(width), 0
    for rows in _batches(cache, tensors, width):
        low, high, count = min(low, float(rows.min())), max(high, float(rows.max())), count + len(rows)
        squares += np.einsum("ij,ij->j", rows, rows)
    return _Summary(finite_range(low, high), (squares / count).astype(np.float32), count) if count else None


def _batches(cache: ActivationCache, tensors: Sequence[int], width: int) -> Iterator[np.ndarray]:
    """The rows that count. One that a mask hides entirely can hold NaN, or a stand-in for infinity."""
    for rows in cache.rows(tensors, width):
        with np.errstate(over="ignore", invalid="ignore"):
            kept = np.einsum("ij,ij->i", rows, rows) < 1e30
        if kept.any():
            yield rows if kept.all() else rows[kept]


def _hessian_rows(cache: ActivationCache, tensor: int, width: int, memory: int) -> Iterator[np.ndarray]:
    step = max(memory // (_BYTES_PER_ENTRY * width), 1)
    for start in range(0, width, step):
        total = gram(_batches(cache, [tensor], width), width, slice(start, start + step))
        yield total * (2 / cache.sample_count(tensor))
