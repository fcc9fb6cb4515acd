"""The algorithm of `llm_wi4` and `llm_wi8`: a better basis for the columns, a search for each scale, and damped GPTQ.

    W @ x  ->  gptq(W @ S @ H) @ (H.T @ inverse(S) @ x)

S scales the columns as in AWQ (Lin et al., 2023), and H rotates them as in QuaRot (Ashkboos et al., 2024).
The constants were chosen on SmolLM2-135M, by the KL divergence that each layer adds on text that the fit did not see.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ai_quant.algorithms import gptq, gptq_solver, lattice, min_max, oscar
from ai_quant.algorithms.base import Encoding, Hessian, WeightRequest
from ai_quant.algorithms.products import gram, reproducible, runs, share
from ai_quant.algorithms.transforms import (
    LATTICE_SPAN,
    Chain,
    ColumnScaling,
    Rotation,
    Shrinking,
    Step,
    Widening,
    transformed,
)
from ai_quant.litert.model.constants import Constant

PARAMETERS = {**gptq.PARAMETERS, "bits": float}
# Text of other kinds uses directions that the samples leave quiet, and random tokens say even less of them.
DAMPING, SYNTHETIC_DAMPING = 0.3, 2.0
_POWER = 0.2  # of the ratio of a column's energy to its cost, by which it is narrowed
_ROTATION = LATTICE_SPAN  # larger runs gain nothing more, and take longer as the model runs
_LEAST_ROTATED_ROWS = 8 * _ROTATION  # for fewer, the rotation would take over an eighth as many products
_DIRECTIONS = 4  # that a table is shrunk along
_STRIP_VALUES = 1 << 17  # of a Hessian, which change their basis within the cache
_TABLE_RATIO = 16  # a matrix with so many rows for each column is large enough to pay for storing them


def encode(request: WeightRequest) -> Encoding:
    """Encode from saved statistics. Without them, return a stand-in that the layer-by-layer run replaces."""
    request = lattice.as_asked(request)
    if request.hessian is None:
        note = "it is fitted layer by layer, with error feedback"
        return replace(min_max.encode(request), pending=request, note=note)
    return encode_together([request], request.hessian)[0]


def encode_together(requests: Sequence[WeightRequest], hessian: Hessian, damping: float = DAMPING) -> list[Encoding]:
    """Encode matrices that have one input. They share one change of basis, so that the input takes it once."""
    basis, balanced = choose_basis(requests, gptq.damped(hessian, requests[0], damping))
    changed = [replace(request, weights=transformed(request.weights, basis)) for request in requests]
    encodings = gptq.encode_together(changed, balanced)
    return [replace(own, transform=in_form(basis, request)) for own, request in zip(encodings, requests, strict=True)]


def in_form(basis: Chain, request: WeightRequest) -> Chain:
    """Return one matrix's own form of the basis that it shares. For a lattice, the rotation adds the spare columns."""
    return Chain((*basis.steps[:-1], Widening(request.format.lattice))) if request.format.lattice else basis


def choose_basis(requests: Sequence[WeightRequest], hessian: Hessian) -> tuple[Chain, Hessian]:
    """Return the basis in which these matrices are rounded, with their damped Hessian in it.

    Scaling evens out the columns' shares of the error, and the rotation then spreads what outliers remain, in the
    weights and in the input that the runtime quantizes.
    """
    width = len(hessian.mu2)
    parts = gptq.column_parts(width, requests[0].memory)
    steps: list[Step] = []
    with reproducible():
        if _is_shrunk(requests):
            steps.append(_shrinking(requests[0].weights))
            hessian = _in_basis(hessian, steps, parts)
        energy = oscar.column_energy([transformed(request.weights, Chain(tuple(steps))) for request in requests])
        # What a column's error costs lies between its input's energy, and what GPTQ leaves of that.
        costs = np.sqrt(oscar.importance(hessian.mu2) * oscar.importance(remaining_costs(hessian, parts)))
        following: list[Step] = [oscar.balancing(costs, energy, _POWER), *_rotations(requests)]
        hessian = _in_basis(hessian, following, parts)
    return Chain((*steps, *following)), hessian


def stand_in_basis(requests: Sequence[WeightRequest]) -> Chain:
    """Return a basis that takes as many ops and bytes as the one that `choose_basis` will give."""
    width = requests[0].weights.shape[1]
    steps: list[Step] = [ColumnScaling(np.ones(width, np.float32)), *_rotations(requests)]
    if _is_shrunk(requests):
        steps.insert(0, Shrinking(np.eye(_DIRECTIONS, width, dtype=np.float32), np.ones(_DIRECTIONS, np.float32)))
    return Chain(tuple(steps))


def remaining_costs(hessian: Hessian, parts: Sequence[slice]) -> np.ndarray:
    """Return what a unit of squared error in each column costs, once GPTQ has made up for it in the later ones."""
    assert hessian.matrix
    costs = [gptq_solver.remaining_costs(hessian.matrix(part)[None])[0] * hessian.mu2[part].mean() for part in parts]
    return np.concatenate(costs)


def _rotations(requests: Sequence[WeightRequest]) -> list[Rotation]:
    rows = sum(request.weights.shape[0] for request in requests)
    is_wanted = rows >= _LEAST_ROTATED_ROWS or any(request.format.lattice for request in requests)
    is_rotated = is_wanted and requests[0].weights.shape[1] % _ROTATION == 0
    return [Rotation(_ROTATION, is_decomposed=True)] if is_rotated else []


def _is_shrunk(requests: Sequence[WeightRequest]) -> bool:
    """Tell whether the matrix is a table of few bits. With int8, the larger input would cost more than it gains."""
    request = requests[0]
    height, width = request.weights.shape
    is_table = len(requests) == 1 and height >= _TABLE_RATIO * width and width > 2 * _DIRECTIONS
    return is_table and request.format.dtype != "int8" and len(gptq.column_parts(width, request.memory)) == 1


def _shrinking(table: Constant) -> Shrinking:
    """Bring the few directions that all rows share, and that fill most of the range, down to the median one."""
    energies, directions = np.linalg.eigh(gram((rows for _, rows in table.chunks()), table.shape[1]))
    strongest = energies[-_DIRECTIONS:]
    floor = max(float(np.median(energies)), 1e-4 * float(strongest[-1]), float(np.finfo(np.float32).tiny))
    factors = np.sqrt(floor / np.maximum(strongest, floor))
    return Shrinking(np.ascontiguousarray(directions[:, -_DIRECTIONS:].T, np.float32), factors.astype(np.float32))


def _in_basis(hessian: Hessian, steps: Sequence[Step], parts: Sequence[slice]) -> Hessian:
    """Return the Hessian of the input as it is after these steps."""
    steps = tuple(steps)

    def matrix(columns: slice) -> np.ndarray:
        assert hessian.matrix
        own = [ColumnScaling(s.multiplier[columns]) if isinstance(s, ColumnScaling) else s for s in steps]
        of_input = Chain(tuple(reversed(own))).undo
        first = hessian.matrix(columns)
        second = np.empty_like(first)
        strips = runs(0, len(first), max(_STRIP_VALUES // len(first), _ROTATION))
        share(lambda rows: np.copyto(second[:, rows], of_input(first[rows]).T), strips)
        share(lambda rows: np.copyto(first[rows], of_input(second[rows])), strips)
        return first

    if len(parts) == 1:
        return Hessian.of(matrix(parts[0]))
    return Hessian(np.concatenate([np.diagonal(matrix(part)) for part in parts]), matrix)
