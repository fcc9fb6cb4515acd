"""GPTQ: round a layer's columns one by one, and let the later ones make up for the errors of the earlier.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers", 2022.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ai_quant.algorithms import min_max, mse
from ai_quant.algorithms.base import Encoding, Hessian, WeightRequest
from ai_quant.algorithms.gptq_solver import GptqSolver
from ai_quant.algorithms.groups import block_steps, choose_qparams
from ai_quant.algorithms.products import reproducible
from ai_quant.model.constants import Constant
from ai_quant.model.qparams import QParams
from ai_quant.model.spill import SideBySide, Spilled

PARAMETERS = {"damping": float}
DAMPING = 0.2
_LEAST_DAMPING = 1e-6
_BYTES_PER_ENTRY = 40  # of a Hessian, with the copies that factoring takes
_PART_MULTIPLE = 256  # every block size divides it
_BATCH_VALUES = 1 << 21  # each column costs a few NumPy calls per batch of rows, so batches are large


def encode(request: WeightRequest) -> Encoding:
    if request.moments is None or request.moments.hessian is None:
        return mse.encode(request) if request.format.symmetric else min_max.encode(request)
    return encode_together([request], damped(request.moments, request, DAMPING))[0]


def damped(moments: Hessian, request: WeightRequest, default: float) -> Hessian:
    """As if each channel also carried noise, so that no weight is given up only because the samples spared it.

    The noise's energy is a share of the median channel's. The mean would follow a few huge channels.
    """
    share, active = request.params.get("damping"), moments.mu2[moments.mu2 > 0]
    noise = max(default if share is None else share, _LEAST_DAMPING) * float(np.median(active)) if active.size else 1.0

    def hessian(columns: slice) -> np.ndarray:
        assert moments.hessian
        matrix = moments.hessian(columns)
        np.fill_diagonal(matrix, np.diagonal(matrix) + noise)
        return matrix

    return Hessian(moments.mu2 + noise, hessian)


def encode_together(requests: Sequence[WeightRequest], moments: Hessian) -> list[Encoding]:
    """Encode matrices that have one input, and so one Hessian to factor. It is damped already."""
    assert moments.hessian
    importance = (moments.mu2 / np.mean(moments.mu2, dtype=np.float64)).astype(np.float32)
    matrices = [_Matrix(request, importance) for request in requests]
    parts = column_parts(len(importance), requests[0].memory)
    with reproducible():
        for columns in parts:
            feedback = GptqSolver.of(moments.hessian(columns), damping=0)
            for matrix in matrices:
                matrix.round(columns, feedback)
            del feedback  # before the next is made
    note = "its weights were rounded with error feedback"
    if len(parts) > 1:
        note += f", in {len(parts)} runs of columns to keep within the memory budget"
    return [replace(matrix.encoding(), note=note) for matrix in matrices]


def column_parts(count: int, memory: int) -> list[slice]:
    """Runs of columns whose Hessians fit the memory. Errors feed back only within a run."""
    most = max(math.isqrt(memory // _BYTES_PER_ENTRY) // _PART_MULTIPLE, 1) * _PART_MULTIPLE
    width = _PART_MULTIPLE * math.ceil(count / math.ceil(count / most) / _PART_MULTIPLE)
    return [slice(start, min(start + width, count)) for start in range(0, count, width)]


class _Matrix:
    """The codes of one matrix, which go to disk a run of columns at a time."""

    def __init__(self, request: WeightRequest, importance: np.ndarray) -> None:
        self._weights, self._form = request.weights, request.format
        self._codes: list[Constant] = []
        self._scales: list[Constant] = []
        self._grid: QParams | None = None
        if not self._form.symmetric:
            self._grid = min_max.encode(request).qparams
        elif not self._form.block:
            self._grid = choose_qparams(mse.choose, request, importance)

    def round(self, columns: slice, feedback: GptqSolver) -> None:
        form, count, width = self._form, self._weights.row_count, columns.stop - columns.start
        low, high = form.quantized_range
        self._codes.append(codes := Spilled(form.dtype, (count, width)))
        self._scales.append(scales := Spilled("float16", (count, width // form.block if form.block else 0)))
        for start, rows in _batches(self._weights, columns):
            if self._grid is None:
                # Most of a column's error is made up for, so the search weighs it by what remains.
                steps = block_steps(mse.choose, rows, feedback.weights[np.argsort(feedback.order)], form)
                scales.append(steps)
                codes.append(feedback.round(rows, steps, low, high))
            else:
                steps, zeros = (np.broadcast_to(v, (len(rows), 1)) for v in self._grid.for_rows(rows, start))
                zeros = zeros.astype(np.float32)
                codes.append(feedback.round(rows, steps, low - zeros[:, 0], high - zeros[:, 0]) + zeros)

    def encoding(self) -> Encoding:
        scales = SideBySide(self._scales) if self._form.block else None
        return Encoding(self._form.dtype, self._grid, SideBySide(self._codes), self._form.symmetric, scales)


def _batches(weights: Constant, columns: slice) -> Iterator[tuple[int, np.ndarray]]:
    count = max(_BATCH_VALUES // weights.shape[1], 1)
    for start in range(0, weights.row_count, count):
        stop = min(start + count, weights.row_count)
        rows = weights.rows(start, stop)[:, columns].copy()
        weights.release(start, stop)
        yield start, rows
