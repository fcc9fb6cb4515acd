"""Changes of basis that make weights easier to round, and that an op beside the layer undoes as the model runs.

A transform stores W T in place of W. A layer's input, or a lookup's result, then goes through the op that undoes T.
"""

import functools
import math

import numpy as np

from ai_quant.algorithms.products import reproducible
from ai_quant.base.frozen import frozen
from ai_quant.model.constants import Constant, Mapped

# A larger rotation is the Kronecker product of two, which takes far less room and time than its own matrix.
_LARGEST_MATRIX = 128


@frozen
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


@frozen(eq=False)
class ColumnScaling:
    """Each column of the weights is divided by its multiplier, and each channel of the input multiplied."""

    multiplier: np.ndarray

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows / self.multiplier)


Transform = Rotation | ColumnScaling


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
