"""Collect the Hessians of layers' inputs, which GPTQ and OSCAR read, one segment of the model at a time."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ai_quant.algorithms.base import HESSIAN, MU2, Hessian
from ai_quant.algorithms.products import gram
from ai_quant.algorithms.registry import ALGORITHMS
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.spill import mapped_arrays
from ai_quant.litert.runtime.activation_cache import ActivationCache
from ai_quant.litert.runtime.by_segment import run_by_segment
from ai_quant.pipeline.calibration.hessians import COUNT
from ai_quant.pipeline.calibration.statistics import Range, Statistics, finite_range
from ai_quant.recipes.rules import RuleMatches

_BYTES_PER_ENTRY = 24  # of a Hessian, with its copies on the way to the disk
_MAX_ROW_ENERGY = 1e30  # a row with a larger sum of squares is masked, and would overflow a float32 Hessian


class LayerInput(NamedTuple):
    """The activation that a weight matrix multiplies."""

    tensor: int
    width: int  # of its rows


class WantedHessian(NamedTuple):
    """How much of one input's Hessian to collect."""

    width: int
    is_full: bool  # the whole matrix, and not only its diagonal


class _Summary(NamedTuple):
    bounds: Range
    mu2: np.ndarray
    row_count: int


def layer_input(graph: Graph, op: Op, dtypes: Container[str] = ("float32",)) -> LayerInput | None:
    """Return the input of a fully connected op, if it is a float activation and the weights are a constant matrix."""
    if op.kind != "FULLY_CONNECTED":
        return None
    weights = graph.constant(op.input(1))
    if weights is None or len(weights.shape) != 2:
        return None
    source = graph.tensors[op.inputs[0]]
    if source.dtype not in dtypes or source.is_constant:
        return None
    return LayerInput(source.id, weights.shape[1])


def wanted_hessians(graph: Graph, rules: RuleMatches, layerwise: bool) -> dict[int, WantedHessian]:
    """Return, by tensor, what the rules' algorithms declare that they read.

    Algorithms that can run the model themselves count only with `layerwise`.
    """
    wanted: dict[int, WantedHessian] = {}
    for op in graph.ops():
        source = layer_input(graph, op)
        if source is None:
            continue
        rule = rules[op.origin].rule
        algorithm = ALGORITHMS.get(rule.algorithm_key) if rule else None
        if algorithm is None or not algorithm.reads or (algorithm.is_layerwise and not layerwise):
            continue
        is_full_already = source.tensor in wanted and wanted[source.tensor].is_full
        wanted[source.tensor] = WantedHessian(source.width, is_full_already or algorithm.reads == HESSIAN)
    return wanted


def collect_hessians(
    graph: Graph, wanted: Mapping[int, WantedHessian], samples: Iterable[Sample], state: StatePairs, memory: int
) -> Statistics:
    """Return the ranges and Hessians of the wanted tensors, named and scaled as litert-quantizer has them.

    The full matrices stay on disk.
    """
    ranges: dict[str, Range] = {}
    extras: dict[str, dict[str, Any]] = {}
    sample_count = 0

    def full_matrices() -> Iterator[tuple[str, Shape, Iterator[np.ndarray]]]:
        nonlocal sample_count
        readers = {tensor: [tensor] for tensor in wanted}
        for inputs in run_by_segment(graph, samples, state, readers, memory, "calibrating"):
            cache = inputs.floats
            sample_count = len(cache.keys)
            for tensor in inputs.ready:
                width, is_full = wanted[tensor]
                summary = _summarize(cache, [tensor], width)
                if summary is None:
                    continue
                label = graph.tensors[tensor].label
                ranges[label] = summary.bounds
                extras[label] = {MU2: summary.mu2, COUNT: cache.sample_count(tensor)}
                if is_full:
                    yield label, (width, width), _hessian_strips(cache, tensor, width, memory)

    for label, matrix in mapped_arrays(full_matrices()).items():
        extras[label][HESSIAN] = matrix
    return Statistics(ranges, sample_count, extras=extras)


def hessian_of(cache: ActivationCache, tensors: Sequence[int], width: int) -> Hessian | None:
    """Return the Hessian over all cached values of these tensors. Its matrices are computed when asked for."""
    summary = _summarize(cache, tensors, width)
    if summary is None:
        return None

    def matrix(columns: slice) -> np.ndarray:
        batches = (rows[:, columns] for rows in _unmasked_rows(cache, tensors, width))
        return gram(batches, columns.stop - columns.start) / np.float32(summary.row_count)

    return Hessian(summary.mu2, matrix)


def _summarize(cache: ActivationCache, tensors: Sequence[int], width: int) -> _Summary | None:
    """Return the range of the cached rows and the mean square of each column, or None if no row counts."""
    low, high = math.inf, -math.inf
    squares = np.zeros(width)
    count = 0
    for rows in _unmasked_rows(cache, tensors, width):
        low = min(low, float(rows.min()))
        high = max(high, float(rows.max()))
        squares += np.einsum("ij,ij->j", rows, rows)
        count += len(rows)
    if not count:
        return None
    return _Summary(finite_range(low, high), (squares / count).astype(np.float32), count)


def _unmasked_rows(cache: ActivationCache, tensors: Sequence[int], width: int) -> Iterator[np.ndarray]:
    """Yield batches of rows. Leave out those that a mask hides entirely, which hold NaN or a stand-in for infinity."""
    for rows in cache.rows(tensors, width):
        with np.errstate(over="ignore", invalid="ignore"):
            kept = np.einsum("ij,ij->i", rows, rows) < _MAX_ROW_ENERGY
        if kept.all():
            yield rows
        elif kept.any():
            yield rows[kept]


def _hessian_strips(cache: ActivationCache, tensor: int, width: int, memory: int) -> Iterator[np.ndarray]:
    """Yield a Hessian in strips of rows that fit the memory. It is 2 X^T X over the number of samples."""
    height = max(memory // (_BYTES_PER_ENTRY * width), 1)
    for start in range(0, width, height):
        total = gram(_unmasked_rows(cache, [tensor], width), width, slice(start, start + height))
        yield total * (2 / cache.sample_count(tensor))
