"""Changes of basis that make weights easier to round, and that an op beside the layer undoes as the model runs.

A transform stores W T in place of W. A layer's input, or a lookup's result, then goes through the op that undoes T.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ai_quant.algorithms.products import reproducible
from ai_quant.litert.model.constants import Constant, Mapped

# A larger rotation is the Kronecker product of two, which takes far less room and time than its own matrix.
_LARGEST_MATRIX = 128


@dataclass(frozen=True)
class Rotation:
    """Sylvester's Hadamard matrix, normalized, on each run of `size` columns. It is its own inverse."""

    size: int
    is_decomposed: bool  # written with builtin ops, and not as LiteRT's custom op

    @property
    def factors(self) -> tuple[int, ...]:
        """The sizes of the Hadamard matrices whose Kronecker product it is, the innermost first."""
        if self.size <= _LARGEST_MATRIX:
            return (self.size,)
        inner = 1 << (self.size.bit_length() // 2)
        return (inner, self.size // inner)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        inner, *outer = self.factors
        with reproducible():
            result = rows.reshape(-1, inner) @ hadamard_matrix(inner)
            for size in outer:
                result = hadamard_matrix(size) @ result.reshape(-1, size, inner)
        return np.reshape(result, rows.shape)

    def undo(self, rows: np.ndarray) -> np.ndarray:
        return self.apply(rows)


@dataclass(frozen=True, eq=False)
class ColumnScaling:
    """Each column of the weights is divided by its multiplier, and each channel of the input multiplied."""

    multiplier: np.ndarray

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows / self.multiplier)

    def undo(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows * self.multiplier)


@dataclass(frozen=True, eq=False)
class Shrinking:
    """The weights are multiplied by a factor along each of a few orthonormal directions, and the input divided."""

    directions: np.ndarray  # [direction, column]
    factors: np.ndarray

    @property
    def restoring(self) -> np.ndarray:
        """The matrix [column, direction] that gives, from a row's parts along the directions, what undoing adds."""
        return np.ascontiguousarray(self.directions.T * (1 / self.factors - 1))

    def apply(self, rows: np.ndarray) -> np.ndarray:
        with reproducible():
            return np.asarray(rows + (rows @ self.directions.T * (self.factors - 1)) @ self.directions)

    def undo(self, rows: np.ndarray) -> np.ndarray:
        with reproducible():
            return np.asarray(rows + rows @ self.directions.T @ self.restoring.T)


@dataclass(frozen=True, eq=False)
class Centring:
    """The input loses its mean, which the layer's bias makes up for. The weights stay as they are."""

    mean: np.ndarray

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return rows

    undo = apply


# All but the last are symmetric matrices, so one op serves an input and a lookup.
Step = Rotation | ColumnScaling | Shrinking | Centring


@dataclass(frozen=True, eq=False)
class Chain:
    """Several changes of basis. A layer's input undoes them in this order, and a lookup's result in reverse."""

    steps: tuple[Step, ...]

    def apply(self, rows: np.ndarray) -> np.ndarray:
        for step in self.steps:
            rows = step.apply(rows)
        return rows

    def undo(self, rows: np.ndarray) -> np.ndarray:
        """Return rows of weights in their first basis."""
        for step in reversed(self.steps):
            rows = step.undo(rows)
        return rows


Transform = Step | Chain


def steps_of(transform: Transform) -> tuple[Step, ...]:
    return transform.steps if isinstance(transform, Chain) else (transform,)


def transformed(weights: Constant, transform: Transform | None) -> Constant:
    """Return the weights as they are after `transform`, computed as they are read."""
    if transform is None:
        return weights
    return Mapped(weights, "float32", (transform, weights.shape), lambda rows, _: transform.apply(rows))


@functools.cache
def hadamard_matrix(size: int) -> np.ndarray:
    """Return Sylvester's orthonormal Hadamard matrix. `size` is a power of two."""
    signs: np.ndarray = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return (signs / math.sqrt(size)).astype(np.float32)
