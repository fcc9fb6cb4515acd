"""Round weights column by column, so that each column makes up for the errors of those rounded before it.

This minimizes `trace(E H E^T)`, where E is the error of the weights and H the Hessian of the layer's input. It is
GPTQ (Frantar et al., 2022) in the form of QuIP's LDLQ (Chee et al., 2023), which needs one Cholesky factor and no
inverse.

The first axis of every array counts independent groups, which are rounded side by side. A depthwise convolution has
one for each channel, and a fully connected layer has one in all.
"""

from dataclasses import dataclass

import numpy as np

DAMPING = 0.01  # the GPTQ paper's
_PANEL = 128  # columns that take the errors of all earlier ones in one matrix product
_STRIP = 16  # the same, within a panel


@dataclass(frozen=True, eq=False)
class GptqSolver:
    """The Hessian of each group, factored once for any number of rows."""

    order: np.ndarray  # [group, k]: the columns, from the most to the least active
    gains: np.ndarray  # [group, k, j]: how much of the error of the j-th column in that order goes to the k-th
    costs: np.ndarray  # [group, column]: the cost of a unit of squared error, once later columns have made up for it

    @classmethod
    def of(cls, hessians: np.ndarray, damping: float = DAMPING) -> "GptqSolver":
        """Factor Hessians of the shape [group, column, column]. A useless one gives rounding to nearest.

        `damping` is added to each diagonal, as a share of its mean.
        """
        activity = np.diagonal(hessians, axis1=1, axis2=2).astype(np.float64)
        is_useless = ~np.isfinite(hessians).all((1, 2))
        activity[is_useless] = 0
        is_useless |= activity.mean(1) <= 0
        activity[is_useless] = 1
        mean = activity.mean(1, keepdims=True)
        order = np.argsort(-activity, axis=1, kind="stable")

        # LDLQ needs an upper triangular factor, which is the lower one of the matrix in reverse order.
        groups = np.arange(len(hessians))[:, None]
        reverse = order[:, ::-1]
        matrices = hessians[groups[:, :, None], reverse[:, :, None], reverse[:, None, :]].astype(np.float64)
        matrices[is_useless] = 0
        matrices /= mean[:, :, None]
        factors = _damped_cholesky(matrices, activity[groups, reverse] / mean, damping)[:, ::-1, ::-1]

        pivots = np.diagonal(factors, axis1=1, axis2=2).copy()
        factors /= pivots[:, None, :]
        costs = np.empty(order.shape, np.float32)
        costs[groups, order] = np.square(pivots)
        return cls(order, np.ascontiguousarray(factors.transpose(0, 2, 1), np.float32), costs)

    def round(
        self, weights: np.ndarray, scales: np.ndarray, low: np.ndarray | int, high: np.ndarray | int
    ) -> np.ndarray:
        """Return the quantized values of `weights` [group, row, column], as floats from `low` to `high`.

        `scales` is [group, row, block of a row]. The bounds are numbers, or one for each row as [group, row, 1].
        """
        count = self.order.shape[1]
        groups = np.arange(len(weights))[:, None]
        block = count // scales.shape[2]
        # From here on, arrays are [group, k, row], so that the k-th column to round is a run of memory.
        scales = np.ascontiguousarray(scales.transpose(0, 2, 1), np.float32)[groups, self.order // block]
        lows = np.atleast_3d(np.asarray(low, np.float32)).transpose(0, 2, 1)
        highs = np.atleast_3d(np.asarray(high, np.float32)).transpose(0, 2, 1)
        # A column holds its weights until it is rounded, and then their errors.
        errors = np.ascontiguousarray(weights.transpose(0, 2, 1)[groups, self.order], np.float32)
        rounded = np.empty_like(errors)

        def feedback(targets: slice, start: int) -> np.ndarray:
            """Return what the columns `targets` take over from those between `start` and them."""
            sources = slice(start, targets.start)
            return np.asarray(self.gains[:, targets, sources] @ errors[:, sources])

        wanted = np.empty_like(errors)
        for panel in _runs(slice(0, count), _PANEL):
            wanted[:, panel] = errors[:, panel] + feedback(panel, 0)
            for strip in _runs(panel, _STRIP):
                wanted[:, strip] += feedback(strip, panel.start)
                for column in _runs(strip, 1):
                    scale = scales[:, column]
                    values = rounded[:, column]
                    np.divide(wanted[:, column] + feedback(column, strip.start), scale, out=values)
                    np.rint(values, out=values)
                    np.maximum(values, lows, out=values)
                    np.minimum(values, highs, out=values)
                    errors[:, column] -= values * scale
        return np.asarray(rounded[groups, np.argsort(self.order, axis=1)].transpose(0, 2, 1))


def _damped_cholesky(matrices: np.ndarray, diagonals: np.ndarray, damping: float) -> np.ndarray:
    """Return the Cholesky factors with `damping` on the diagonals. Raise it for as long as a matrix is singular."""
    columns = np.arange(matrices.shape[1])
    while True:
        matrices[:, columns, columns] = diagonals + damping
        try:
            return np.linalg.cholesky(matrices)
        except np.linalg.LinAlgError:
            damping = max(10 * damping, 1e-6)


def _runs(columns: slice, length: int) -> list[slice]:
    return [slice(start, min(start + length, columns.stop)) for start in range(columns.start, columns.stop, length)]
