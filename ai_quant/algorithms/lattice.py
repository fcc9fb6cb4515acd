"""Weights of 4.5, 5 or 6 bits, which any kernel for int4 per channel computes.

A run of weights shares one spare value, in a column of its own: `w = scale * (q + spare * steps)`. The input gains the
matching column `steps @ x`. The points that this reaches form a lattice. It is finer than int4's, and thins out where a
normal distribution does, so a spare bit gains more than a plain one. Rounding tries every spare value.
"""

from dataclasses import dataclass, replace

import numpy as np

from ai_quant.algorithms import mse
from ai_quant.algorithms.base import WeightFormat, WeightRequest
from ai_quant.algorithms.gptq_solver import GptqSolver
from ai_quant.algorithms.transforms import LATTICE_SPAN, LATTICE_STEPS, Widening
from ai_quant.numerics import kernels

LENGTHS = {4 + 4 / length: length for length in LATTICE_STEPS}  # of a run, by the bits of a weight
LONGEST_RUN = max(LATTICE_STEPS)
# By the length of a run: the highest level of the plain grid that clips as the lattice does, and its levels in a step.
_LIKE_PLAIN = {2: (35, 3.85), 4: (17, 1.93), 8: (12, 1.45)}


@dataclass(frozen=True)
class _Plain(WeightFormat):
    highest: int = 0

    @property
    def quantized_range(self) -> tuple[int, int]:
        return -self.highest, self.highest


def as_asked(request: WeightRequest) -> WeightRequest:
    """Return the request with the lattice that its parameter `bits` names, if its format and its width allow one."""
    is_possible = request.format.layout == ("int4", True, 0) and request.weights.shape[1] % LATTICE_SPAN == 0
    length = LENGTHS.get(request.params.get("bits", 0), 0) if is_possible else 0
    return replace(request, format=replace(request.format, lattice=length)) if length else request


def choose(values: np.ndarray, mass: np.ndarray | None, weight_format: WeightFormat) -> np.ndarray:
    """Return the scale of each row, as a `ScaleChooser`."""
    highest, fineness = _LIKE_PLAIN[weight_format.lattice]
    return mse.choose(values, mass, _Plain("int8", 0, highest=highest)) * np.float32(fineness)


def round_rows(solver: GptqSolver, rows: np.ndarray, weight_format: WeightFormat, losses: np.ndarray) -> np.ndarray:
    """Return the wider quantized values of rotated rows, which are given in units of their scales.

    The solver's order must keep each run together. What each row's errors cost is added to `losses` [1, row].
    """
    length = weight_format.lattice
    places = np.arange(Widening(length).width_of(rows.shape[1])).reshape(-1, Widening(length).width_of(LATTICE_SPAN))
    of_columns, of_runs = places[:, :LATTICE_SPAN].ravel(), places[:, LATTICE_SPAN:].ravel()
    rounded = np.empty((places.size, len(rows)), np.float32)
    for strip, wanted, own in solver.strips(rows[None], losses):
        columns = solver.order[0, strip]
        steps = np.resize(np.array(LATTICE_STEPS[length], np.float32), len(columns))
        terms = np.column_stack([solver.gains[0, strip, strip], solver.costs[0, columns], steps])
        levels = kernels.feed_back_on_lattice(terms, wanted[0], own[0], length, *weight_format.quantized_range)
        rounded[np.concatenate([of_columns[columns], of_runs[columns[::length] // length]])] = levels
    return rounded.T


def rounding_errors(rows: np.ndarray, weight_format: WeightFormat) -> np.ndarray:
    """Return the errors of rotated rows that are rounded to the nearest points."""
    length = weight_format.lattice
    scales = choose(rows, None, weight_format)[:, None]
    errors = np.ascontiguousarray((rows / scales).reshape(-1, length).T)
    terms = np.column_stack([np.zeros((length, length)), np.ones(length), LATTICE_STEPS[length]]).astype(np.float32)
    kernels.feed_back_on_lattice(terms, errors, errors, length, *weight_format.quantized_range)
    return np.asarray(errors.T.reshape(rows.shape) * -scales)
