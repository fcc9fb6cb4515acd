"""Move a layer's weights, by a ridge regression, to make up for the error that has reached it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ai_quant.algorithms import cholesky
from ai_quant.algorithms.base import Hessian
from ai_quant.algorithms.products import add_product, gram, stacked

_VALIDATION_ONE_IN = 6  # passages, which the regression does not see, and which say how far to trust it
_RIDGE = 1.0  # added to the regression's diagonal, as a share of its median
_ROUNDING = 1e-5  # added too, as a share of each entry: more than float32 loses of those that outliers make huge
_MOST_DRIFT = 3.0  # times the median token's; the first token's is far larger, and would decide the regression


def clipped(drift: np.ndarray) -> np.ndarray:
    """Shorten, in place, the rows of a passage's drift that are far longer than most."""
    norms = np.sqrt(np.einsum("ij,ij->i", drift, drift))
    limit = _MOST_DRIFT * np.median(norms)
    is_far = norms > limit
    drift[is_far] *= (limit / norms[is_far])[:, None]
    return drift


@dataclass(eq=False)
class Regression:
    """The sums over all passages from which the drift is predicted. It keeps few rows, and is solved once."""

    hessian: Hessian  # of all inputs
    _matrix: np.ndarray  # of the very rows that are regressed, or its huge entries would not cancel
    _products: np.ndarray
    _unseen: list[tuple[np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, inputs: Sequence[np.ndarray], drifts: Sequence[np.ndarray]) -> "Regression":
        """Sum up the input and the drift of each passage."""
        width = inputs[0].shape[1]
        count = np.float32(sum(map(len, inputs)))
        unseen = range(_VALIDATION_ONE_IN - 1, len(inputs), _VALIDATION_ONE_IN)
        seen = [number for number in range(len(inputs)) if number not in unseen]
        products = np.zeros((width, drifts[0].shape[1]), np.float32)

        def with_product(rows: np.ndarray, drift: np.ndarray) -> np.ndarray:
            add_product(products, rows.T, drift)
            return rows

        batches = (stacked([own[number] for number in seen]) for own in (inputs, drifts))
        matrix = gram(map(with_product, *batches), width)
        whole = gram((inputs[number] for number in unseen), width)
        whole += matrix
        whole /= count
        hessian = Hessian.of(whole)
        np.fill_diagonal(matrix, np.diagonal(matrix) * (1 + _ROUNDING) + _RIDGE * count * np.median(hessian.mu2))
        return cls(hessian, matrix, products, [(inputs[number][1:], drifts[number][1:]) for number in unseen])

    def solve(self) -> np.ndarray | None:
        """Return the matrix that gives the drift from the input, shortened to what holds on unseen passages."""
        matrix, self._matrix = self._matrix, np.zeros(0, np.float32)
        if not (self._unseen and np.median(self.hessian.mu2) > 0 and self._products.any()):
            return None
        try:
            shift = cholesky.solve(cholesky.factor_in_place(matrix[None])[0], self._products)
        except np.linalg.LinAlgError:
            return None
        rows, drift = map(np.concatenate, zip(*self._unseen, strict=True))
        predicted = add_product(np.zeros_like(drift), rows, shift)
        agreement, power = float(np.vdot(predicted, drift)), float(np.vdot(predicted, predicted))
        return np.ascontiguousarray(min(agreement / power, 1.0) * shift.T) if agreement > 0 else None
