"""Rounding with error feedback: each column makes up for the errors of those rounded before it.

It minimizes `trace(E H E^T)`, where E is the error of the weights and H the second moment of the layer's
input. This is GPTQ (Frantar et al., 2022) in the form of QuIP's LDLQ (Chee et al., 2023), which needs
one Cholesky factor and no inverse.
"""

import numpy as np

from ai_quant.base.frozen import frozen

DAMPING = 0.01
_PANEL = 128  # columns that take the errors of all earlier ones in one matrix product
_STRIP = 16  # the same, within a panel


@frozen(eq=False)
class GptqSolver:
    """A Hessian, factored once for any number of rows."""

    order: np.ndarray  # the columns, from the most to the least active
    gains: np.ndarray  # [k, j]: how much of the error of the j-th column in that order goes to the k-th
    weights: np.ndarray  # [k]: what a unit of squared error costs in the k-th, once the later ones have made up for it

    @classmethod
    def of(cls, hessian: np.ndarray, damping: float = DAMPING) -> "GptqSolver":
        """`damping` is added to the diagonal, as a share of its mean. A useless Hessian gives plain rounding."""
        activity, count = np.diagonal(hessian).astype(np.float64), len(hessian)
        if not (np.isfinite(hessian).all() and activity.mean() > 0):
            return cls(np.arange(count), np.eye(count, dtype=np.float32), np.ones(count, np.float32))
        order = np.argsort(-activity, kind="stable")
        backwards = hessian[np.ix_(order[::-1], order[::-1])].astype(np.float64)
        backwards /= activity.mean()
        while True:
            np.fill_diagonal(backwards, activity[order[::-1]] / activity.mean() + damping)
            try:
                factor = np.linalg.cholesky(backwards)[::-1, ::-1]
                break
            except np.linalg.LinAlgError:
                damping = max(10 * damping, 1e-6)
        pivots = np.diagonal(factor).copy()
        factor /= pivots
        return cls(order, np.ascontiguousarray(factor.T, np.float32), np.square(pivots).astype(np.float32))

    def round(
        self, weights: np.ndarray, steps: np.ndarray, low: np.ndarray | int, high: np.ndarray | int
    ) -> np.ndarray:
        """The codes, as floats. `steps` is [rows, blocks of a row], and `low` and `high` may differ by row."""
        count = len(self.order)
        block_of = (self.order // (count // steps.shape[1])).tolist()
        steps = np.ascontiguousarray(steps.T, np.float32)
        errors = np.ascontiguousarray(weights.T[self.order], np.float32)  # a column holds weights until it is rounded
        codes = np.empty_like(errors)
        for start in range(0, count, _PANEL):
            stop = min(start + _PANEL, count)
            panel = errors[start:stop] + self.gains[start:stop, :start] @ errors[:start]
            for first in range(start, stop, _STRIP):
                last = min(first + _STRIP, stop)
                strip = panel[first - start : last - start] + self.gains[first:last, start:first] @ errors[start:first]
                for k, wanted in enumerate(strip, first):
                    step, code = steps[block_of[k]], codes[self.order[k]]
                    wanted += self.gains[k, first:k] @ errors[first:k]
                    np.rint(np.divide(wanted, step, out=code), out=code)
                    np.minimum(np.maximum(code, low, out=code), high, out=code)
                    errors[k] -= code * step
        return codes.T


def gptq_round(
    weights: np.ndarray, hessian: np.ndarray, scale: np.ndarray, low: int, high: int, damping: float = DAMPING
) -> np.ndarray:
    """The int8 codes of `weights` [rows, columns] on a fixed grid, with one positive scale per row or one in all."""
    steps = np.broadcast_to(np.reshape(scale, (-1, 1)), (len(weights), 1))
    return GptqSolver.of(hessian, damping).round(weights, steps, low, high).astype(np.int8, order="C")
