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
LATTICE_SPAN = 32
# By the length of a run: how far a unit of its spare value moves each weight, in steps. A search chose these for normal
# weights, on which they give 30.4, 25.3 and 22.8 dB. Plain int4 gives 18.9 dB, and in blocks of 32 it gives 21.4 dB.
LATTICE_STEPS = {
    2: (4 / 15, 6 / 15),
    4: (0.288, 0.353, 0.42, 0.514),
    8: (0.196, 0.269, 0.29, 0.335, 0.361, 0.436, 0.502, 0.587),
}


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


@dataclass(frozen=True)
class Widening:
    """A rotation of each run of `LATTICE_SPAN` columns, after which come spare columns: one for every `length`.

    A spare value moves its `length` weights by fractions of a step, which gives int4 the accuracy of more bits.
    """

    length: int

    @property
    def matrix(self) -> np.ndarray:
        """It gives a run of weights from the stored values on its left, and the wider input from a run on its right."""
        return _widening_matrix(self.length)

    def width_of(self, columns: int) -> int:
        return columns + columns // self.length

    def apply(self, rows: np.ndarray) -> np.ndarray:
        rotated = Rotation(LATTICE_SPAN, True).apply(rows).reshape(len(rows), -1, LATTICE_SPAN)
        return np.pad(rotated, ((0, 0), (0, 0), (0, LATTICE_SPAN // self.length))).reshape(len(rows), -1)

    def undo(self, rows: np.ndarray) -> np.ndarray:
        with reproducible():
            return np.reshape(rows.reshape(-1, len(self.matrix)) @ self.matrix, (len(rows), -1))

    def widen_input(self, rows: np.ndarray) -> np.ndarray:
        with reproducible():
            return np.reshape(rows.reshape(-1, LATTICE_SPAN) @ self.matrix.T, (len(rows), -1))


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


# The first three are symmetric matrices, so one op serves an input and a lookup.
Step = Rotation | ColumnScaling | Shrinking | Centring | Widening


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


def adapted_input(rows: np.ndarray, transform: Transform) -> np.ndarray:
    """Return rows of a layer's input as its transformed weights take them."""
    for step in steps_of(transform):
        if isinstance(step, Widening):
            rows = step.widen_input(rows)
        else:
            rows = rows - step.mean if isinstance(step, Centring) else step.undo(rows)
    return rows


def transformed(weights: Constant, transform: Transform | None) -> Constant:
    """Return the weights as they are after `transform`, computed as they are read."""
    if transform is None:
        return weights
    changed = Mapped(weights, "float32", (transform, weights.shape), lambda rows, _: transform.apply(rows))
    for step in steps_of(transform):
        if isinstance(step, Widening):
            changed.shape = weights.shape[0], step.width_of(weights.shape[1])
    return changed


@functools.cache
def _widening_matrix(length: int) -> np.ndarray:
    spares = np.kron(np.eye(LATTICE_SPAN // length), np.array(LATTICE_STEPS[length], np.float32))
    return (np.vstack([np.eye(LATTICE_SPAN), spares]) @ hadamard_matrix(LATTICE_SPAN)).astype(np.float32)


@functools.cache
def hadamard_matrix(size: int) -> np.ndarray:
    """Return Sylvester's orthonormal Hadamard matrix. `size` is a power of two."""
    signs: np.ndarray = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return (signs / math.sqrt(size)).astype(np.float32)
