"""The algorithm of `llm_wi4` and `llm_wi8`: a better basis for the columns, a search for each scale, and damped GPTQ.

    W @ x  ->  gptq(W @ S @ H) @ (H.T @ inverse(S) @ x)

S scales the columns as in AWQ (Lin et al., 2023), and H rotates them as in QuaRot (Ashkboos et al., 2024).
The constants were chosen on SmolLM2-135M, by the KL divergence that each layer adds on text that the fit did not see.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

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
    adapted_input,
    transformed,
)

PARAMETERS = {**gptq.PARAMETERS, "bits": float}
# Text of other kinds uses directions that the samples leave quiet, and random tokens say even less of them.
DAMPING, SYNTHETIC_DAMPING = 0.3, 2.0
_POWER = 0.2  # of the ratio of a column's energy to its cost, by which it is narrowed
_ROTATION = LATTICE_SPAN  # larger runs gain nothing more, and take longer as the model runs
_LEAST_ROTATED_ROWS = 8 * _ROTATION  # for fewer, the rotation would take over an eighth as many products
_DIRECTIONS = 4  # that a table is shrunk along
_SHRINKING_POWERS = (1, 0.75, 0.5, 0.25, 0)  # of the factors that would make those as weak as the median direction
# The squared errors of rounding normal values, as shares of their energy: times the squared levels, and in int8.
_WEIGHT_NOISE, _INPUT_NOISE = 2.0, 5e-5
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
    with reproducible():
        if _is_shrunk(requests):
            return _basis_of_table(requests[0], hessian)
        return _balanced(requests, hessian, oscar.column_energy([request.weights for request in requests]))


def _balanced(requests: Sequence[WeightRequest], hessian: Hessian, energy: np.ndarray) -> tuple[Chain, Hessian]:
    parts = gptq.column_parts(len(energy), requests[0].memory)
    # What a column's error costs lies between its input's energy, and what GPTQ leaves of that.
    costs = np.sqrt(oscar.importance(hessian.mu2) * oscar.importance(remaining_costs(hessian, parts)))
    steps: tuple[Step, ...] = (oscar.balancing(costs, energy, _POWER), *_rotations(requests))
    return Chain(steps), _in_basis(hessian, steps, parts)


def _basis_of_table(request: WeightRequest, hessian: Hessian) -> tuple[Chain, Hessian]:
    """Also shrink the few directions that all rows share, and that fill most of the range, towards the median one.

    The input grows as much, and so does the error of rounding it to int8. The least sum of both errors decides how far.
    """
    whole = [slice(0, len(hessian.mu2))]
    products = gram((rows.copy() for _, rows in request.weights.chunks()), len(hessian.mu2))
    energies, directions = np.linalg.eigh(products)
    strongest = energies[-_DIRECTIONS:]
    floor = max(float(np.median(energies)), 1e-4 * float(strongest[-1]), float(np.finfo(np.float32).tiny))
    factors = np.sqrt(floor / np.maximum(strongest, floor)).astype(np.float32)
    directions = np.ascontiguousarray(directions[:, -_DIRECTIONS:].T, np.float32)

    def tried(power: float) -> tuple[float, Chain, Hessian]:
        first = Chain((Shrinking(directions, factors**power),) if power else ())
        shrunk = first.apply(first.apply(products).T)
        basis, changed = _balanced(
            [request], _in_basis(hessian, first.steps, whole), oscar.importance(np.diagonal(shrunk))
        )
        energy = float(np.trace(basis.apply(basis.apply(shrunk).T)))
        of_weights = remaining_costs(changed, whole).mean() * _WEIGHT_NOISE / request.format.levels**2
        return energy * (of_weights + changed.mu2.mean() * _INPUT_NOISE), Chain(first.steps + basis.steps), changed

    return min(map(tried, _SHRINKING_POWERS), key=lambda found: found[0])[1:]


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


def _in_basis(hessian: Hessian, steps: Sequence[Step], parts: Sequence[slice]) -> Hessian:
    """Return the Hessian of the input as it is after these steps."""

    def matrix(columns: slice) -> np.ndarray:
        assert hessian.matrix
        own = [ColumnScaling(s.multiplier[columns]) if isinstance(s, ColumnScaling) else s for s in steps]
        of_input = partial(adapted_input, transform=Chain(tuple(own)))
        first = hessian.matrix(columns)
        second = np.empty_like(first)
        strips = runs(0, len(first), max(_STRIP_VALUES // len(first), _ROTATION))
        share(lambda rows: np.copyto(second[:, rows], of_input(first[rows]).T), strips)
        share(lambda rows: np.copyto(first[rows], of_input(second[rows])), strips)
        return first

    if len(parts) == 1:
        return Hessian.of(matrix(parts[0]))
    return Hessian(np.concatenate([np.diagonal(matrix(part)) for part in parts]), matrix)
