"""GPTQ: round a layer's columns one by one, and let the later ones make up for the errors of the earlier.

It minimizes |(W - Q) @ X|^2 over the quantized weights Q, for the layer's inputs X.
Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers", 2022.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ai_quant.algorithms import lattice, min_max, mse
from ai_quant.algorithms.base import Encoding, Hessian, WeightFormat, WeightRequest
from ai_quant.algorithms.gptq_solver import GptqSolver
from ai_quant.algorithms.groups import choose_block_scales, choose_qparams, covering_scales
from ai_quant.algorithms.products import reproducible, share
from ai_quant.algorithms.transforms import Widening
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.spill import SideBySide, Spilled

PARAMETERS = {"damping": float}
DAMPING = 0.2  # less follows the samples more closely, and more does better on other data
_LEAST_DAMPING = 1e-6
_BYTES_PER_ENTRY = 24  # of a Hessian, with the copies that factoring takes
_PART_MULTIPLE = 256  # every block size divides it
_BATCH_VALUES = 1 << 19  # that one thread rounds at a time
_WIDER, _WIDENINGS = 1.15, 6  # the factor by which a scale is widened, and how often at most
_FEWEST_BATCH_ROWS = 256  # with fewer, reading the Hessian's factor takes longer than multiplying it


def encode(request: WeightRequest) -> Encoding:
    """Encode by GPTQ. Without a Hessian, round to nearest."""
    if request.hessian and request.hessian.matrix:
        return encode_together([request], damped(request.hessian, request, DAMPING))[0]
    return mse.encode(request) if request.format.symmetric else min_max.encode(request)


def damped(hessian: Hessian, request: WeightRequest, default: float) -> Hessian:
    """Return the Hessian with noise in each channel, so that no weight is given up only because the samples spared it.

    The noise's energy is a share of the median channel's. The mean would follow a few outlier channels.
    """
    share = request.params.get("damping")
    if share is None:
        share = default
    active = hessian.mu2[hessian.mu2 > 0]
    noise = max(share, _LEAST_DAMPING) * float(np.median(active)) if active.size else 1.0

    def matrix(columns: slice) -> np.ndarray:
        assert hessian.matrix
        values = hessian.matrix(columns)
        np.fill_diagonal(values, np.diagonal(values) + noise)
        return values

    return Hessian(hessian.mu2 + noise, matrix)


def encode_together(requests: Sequence[WeightRequest], hessian: Hessian) -> list[Encoding]:
    """Encode matrices that have one input, and so one Hessian to factor. It must be damped already."""
    assert hessian.matrix
    importance = (hessian.mu2 / np.mean(hessian.mu2, dtype=np.float64)).astype(np.float32)
    matrices = [_RoundedMatrix(request, importance) for request in requests]
    parts = column_parts(len(importance), requests[0].memory)
    run = lattice.LONGEST_RUN if any(request.format.lattice for request in requests) else 1
    with reproducible():
        for columns in parts:
            solver = GptqSolver.of(hessian.matrix(columns)[None], 0, run)
            share(lambda work: work(), (work for matrix in matrices for work in matrix.rounding(columns, solver)))
            del solver  # before the next is made
    note = "its weights were rounded with error feedback"
    if len(parts) > 1:
        note += f", but {shortage(len(importance))}"
    return [replace(matrix.encoding(), note=note, is_warned=len(parts) > 1) for matrix in matrices]


def shortage(count: int) -> str:
    """Say what a lack of memory does to a layer with so many inputs, and what would mend it."""
    needed = _BYTES_PER_ENTRY * (_PART_MULTIPLE * math.ceil(count / _PART_MULTIPLE)) ** 2
    return f"in runs of columns, which is less accurate; --memory {math.ceil(needed / 1e6)}MB holds them whole"


def column_parts(count: int, memory: int) -> list[slice]:
    """Return runs of columns, about equally wide, whose Hessians fit the memory. Errors feed back only within a run."""
    widest = max(math.isqrt(memory // _BYTES_PER_ENTRY) // _PART_MULTIPLE, 1) * _PART_MULTIPLE
    part_count = math.ceil(count / widest)
    width = _PART_MULTIPLE * math.ceil(count / part_count / _PART_MULTIPLE)
    return [slice(start, min(start + width, count)) for start in range(0, count, width)]


class _RoundedMatrix:
    """The quantized values of one matrix, which go to disk a run of columns at a time."""

    def __init__(self, request: WeightRequest, importance: np.ndarray) -> None:
        self._weights = request.weights
        self._format = request.format
        self._quantized: list[Constant] = []
        self._block_scales: list[Constant] = []
        self._qparams: QParams | None = None  # stays None for blocks, whose scales are chosen run by run
        if not self._format.symmetric:
            self._qparams = min_max.encode(request).qparams
        elif not self._format.block:
            self._qparams = choose_qparams(lattice.choose if self._format.lattice else mse.choose, request, importance)
            if self._format.lattice and len(column_parts(len(importance), request.memory)) > 1:
                # A scale that serves several runs of columns cannot be widened later, so it must clip nothing.
                covering = choose_qparams(lambda values, _, own: covering_scales(values, own), request, None)
                np.maximum(self._qparams.scale, covering.scale, out=self._qparams.scale)

    def rounding(self, columns: slice, solver: GptqSolver) -> Iterator[Callable[[], None]]:
        """Yield the work that rounds the next run of columns, whose Hessian `solver` holds, by batches of rows."""
        height = self._weights.row_count
        width = columns.stop - columns.start
        block = self._format.block
        low, high = self._format.quantized_range
        stored = Widening(self._format.lattice).width_of(width) if self._format.lattice else width
        quantized = Spilled(self._format.dtype, (height, stored))
        block_scales = Spilled("float16", (height, width // block if block else 0))
        self._quantized.append(quantized)
        self._block_scales.append(block_scales)

        def round_batch(start: int, rows: np.ndarray) -> None:
            if self._qparams is None:
                # Most of a column's error is made up for, so the search weighs it by what remains.
                scales = choose_block_scales(mse.choose, rows, solver.costs[0], self._format)
                block_scales.put(start, scales)
                quantized.put(start, solver.round(rows[None], scales[None], low, high)[0])
            elif self._format.symmetric and self._format.axis == 0:
                scales = self._qparams.scale[start : start + len(rows)]
                is_whole = width == self._weights.shape[1]
                quantized.put(start, _round_widening(solver, rows, scales, self._format, _WIDENINGS * is_whole))
            else:
                scale, zero_point = self._qparams.for_rows(rows, start)
                scales = np.broadcast_to(scale, (len(rows), 1))
                zeros = np.broadcast_to(zero_point, (len(rows), 1)).astype(np.float32)
                levels = solver.round(rows[None], scales[None], low - zeros[None], high - zeros[None])[0]
                quantized.put(start, levels + zeros)

        return (partial(round_batch, *batch) for batch in _batches(self._weights, columns))

    def encoding(self) -> Encoding:
        scales = SideBySide(self._block_scales) if self._format.block else None
        return Encoding(self._format.dtype, self._qparams, SideBySide(self._quantized), self._format.symmetric, scales)


def _round_widening(
    solver: GptqSolver, rows: np.ndarray, scales: np.ndarray, weight_format: WeightFormat, tries: int
) -> np.ndarray:
    """Return the quantized values of rows, and widen in place the scales of those that clipping harms.

    The search for a scale takes errors to be independent. Those of clipping add up where inputs are strong together, as
    the few that make a decoder's massive activations are, and no later column can make up for them.
    """
    low, high = weight_format.quantized_range

    def rounded(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        losses = np.zeros((1, len(steps)), np.float32)
        if weight_format.lattice:
            return lattice.round_rows(solver, steps, weight_format, losses), losses[0]
        ones = np.ones((1, len(steps), 1), np.float32)
        return solver.round(steps[None], ones, low, high, losses)[0], losses[0]

    levels, least = rounded(rows / scales[:, None])
    usual = solver.costs.sum() / 12 * ((high - low + 1) / weight_format.levels) ** 2
    first = scales.copy()
    for factor in _WIDER ** np.arange(1, tries + 1, dtype=np.float32):
        harmed = np.flatnonzero(least > usual * factor**2)  # which the wider scale would have without clipping
        if not len(harmed):
            break
        own, losses = rounded(rows[harmed] / (first[harmed] * factor)[:, None])
        is_better = losses * factor**2 < least[harmed]
        better = harmed[is_better]
        levels[better], least[better], scales[better] = (
            own[is_better],
            losses[is_better] * factor**2,
            first[better] * factor,
        )
    return levels


def _batches(weights: Constant, columns: slice) -> Iterator[tuple[int, np.ndarray]]:
    """Yield copies of some columns, a batch of rows at a time, each with the index of its first row."""
    count = max(_BATCH_VALUES // weights.shape[1] // 64 * 64, _FEWEST_BATCH_ROWS)
    for start in range(0, weights.row_count, count):
        stop = min(start + count, weights.row_count)
        rows = weights.rows(start, stop)[:, columns].copy()
        weights.release(start, stop)
        yield start, rows
