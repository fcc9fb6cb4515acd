"""Round weights column by column, so that each column makes up for the errors of those rounded before it.

This minimizes `trace(E H E^T)`, where E is the error of the weights and H the Hessian of the layer's input. It is
GPTQ (Frantar et al., 2022) in the form of QuIP's LDLQ (Chee et al., 2023), which needs one Cholesky factor and no
inverse.

The first axis of every array counts independent groups, which are rounded side by side. A depthwise convolution has
one for each channel, and a fully connected layer has one in all.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ai_quant.algorithms.cholesky import factor_in_place
from ai_quant.algorithms.products import runs, share
from ai_quant.numerics import kernels

DAMPING = 0.01  # the GPTQ paper's
_PANEL = 128  # columns that take the errors of all earlier ones in one matrix product
_STRIP = 32  # the same, within a panel
_COPIED_VALUES = 1 << 20  # of a Hessian, by one thread at a time


@dataclass(frozen=True, eq=False)
class GptqSolver:
    """The Hessian of each group, factored once for any number of rows."""

    order: np.ndarray  # [group, k]: the columns, from the most to the least active
    gains: np.ndarray  # [group, k, j]: how much of the error of the j-th column in that order goes to the k-th
    costs: np.ndarray  # [group, column]: the cost of a unit of squared error, once later columns have made up for it

    @classmethod
    def of(cls, hessians: np.ndarray, damping: float = DAMPING, run: int = 1) -> "GptqSolver":
        """Factor Hessians of the shape [group, column, column]. A useless one gives rounding to nearest.

        `damping` is added to each diagonal, as a share of its mean. Each `run` of columns stays together in the order.
        """
        order, factors = _factored(hessians, damping, run)
        pivots = np.diagonal(factors, axis1=1, axis2=2).copy()
        gains = np.zeros_like(factors)

        def divide(rows: slice) -> None:
            gains[:, rows, : rows.stop] = factors[:, : rows.stop, rows].swapaxes(1, 2) / pivots[:, rows, None]

        share(divide, _strips(gains))
        return cls(order, gains, _costs(order, factors))

    def round(
        self,
        weights: np.ndarray,
        scales: np.ndarray,
        low: np.ndarray | int,
        high: np.ndarray | int,
        losses: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the quantized values of `weights` [group, row, column], as floats from `low` to `high`.

        `scales` is [group, row, block of a row]. The bounds are numbers, or one for each row as [group, row, 1].
        """
        count = self.order.shape[1]
        groups = np.arange(len(weights))[:, None]
        block = count // scales.shape[2]
        # From here on, arrays are [group, k, row], so that the k-th column to round is a run of memory.
        grid = np.empty((len(weights), scales.shape[2] + 2, weights.shape[1]), np.float32)
        for place, values in ((slice(-2), scales), (slice(-2, -1), low), (slice(-1, None), high)):
            grid[:, place] = np.atleast_3d(values).swapaxes(1, 2)
        bounds = np.broadcast_to([-2, -1], (len(weights), 2))
        rounded = np.empty(weights.swapaxes(1, 2).shape, np.float32)
        for strip, wanted, own in self.strips(weights, losses):
            columns = self.order[:, strip]
            own_grid = np.ascontiguousarray(grid[groups, np.hstack([columns // block, bounds])])
            kernels.feed_back(self.gains[:, strip, strip], wanted, own, own_grid)
            rounded[groups, columns] = wanted
        return rounded.swapaxes(1, 2)

    def strips(
        self, weights: np.ndarray, losses: np.ndarray | None = None
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield each strip of the order, with the values that make up for all earlier errors, and with its weights.

        Both are [group, k, row]. The caller rounds the strip, and overwrites its weights with their errors.
        What each row's errors cost is added to `losses` [group, row].
        """
        errors = np.ascontiguousarray(weights.swapaxes(1, 2), np.float32)[np.arange(len(weights))[:, None], self.order]
        for panel in runs(0, self.order.shape[1], _PANEL):
            carried = errors[:, panel] + self.gains[:, panel, : panel.start] @ errors[:, : panel.start]
            for strip in runs(panel.start, panel.stop, _STRIP):
                earlier = slice(panel.start, strip.start)
                wanted = self.gains[:, strip, earlier] @ errors[:, earlier]
                wanted += carried[:, strip.start - panel.start : strip.stop - panel.start]
                own = np.ascontiguousarray(errors[:, strip])
                taken_over = 0 if losses is None else wanted - own
                yield strip, wanted, own
                if losses is not None:
                    misses = taken_over + np.tril(self.gains[:, strip, strip]) @ own
                    costs = np.take_along_axis(self.costs, self.order[:, strip], 1)
                    losses += (costs[:, None] @ np.square(misses))[:, 0]
                errors[:, strip] = own


def remaining_costs(hessians: np.ndarray) -> np.ndarray:
    """Return the `costs` of the solver of Hessians that are damped already, for less than the solver takes."""
    return _costs(*_factored(hessians, 0))


def _factored(hessians: np.ndarray, damping: float, run: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the columns, and in that order the upper triangular factors, for a mean diagonal of 1.

    The damping rises for as long as a matrix is singular.
    """
    activity = np.diagonal(hessians, axis1=1, axis2=2).astype(np.float64)
    is_useless = ~np.isfinite(hessians).all((1, 2))
    activity[is_useless] = 0
    is_useless |= activity.mean(1) <= np.finfo(np.float32).tiny
    activity[is_useless] = 1
    mean = activity.mean(1, keepdims=True)
    order = np.argsort(-activity.reshape(len(activity), -1, run).sum(2).repeat(run, 1), axis=1, kind="stable")
    # An upper triangular factor is the lower one of the matrix in reverse order.
    groups = np.arange(len(hessians))[:, None]
    reverse = order[:, ::-1]
    matrices = np.zeros(hessians.shape, np.float32)

    def gather(rows: slice) -> None:
        chosen, columns = hessians[groups, reverse[:, rows]], reverse[:, : rows.stop]
        # Indexing is several times slower than `take`, which serves only one order.
        values = chosen.take(columns[0], 2) if len(chosen) == 1 else np.take_along_axis(chosen, columns[:, None], 2)
        values[is_useless] = 0
        np.divide(values, mean[:, :, None].astype(values.dtype), out=matrices[:, rows, : rows.stop])

    while True:
        share(gather, _strips(matrices))
        np.einsum("gii->gi", matrices)[...] = activity[groups, reverse] / mean + damping
        try:
            return order, factor_in_place(matrices)[:, ::-1, ::-1]
        except np.linalg.LinAlgError:
            damping = max(10 * damping, 1e-6)


def _costs(order: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.take_along_axis(np.square(np.diagonal(factors, axis1=1, axis2=2)), np.argsort(order), 1)


def _strips(matrices: np.ndarray) -> list[slice]:
    return runs(0, matrices.shape[1], max(_COPIED_VALUES // matrices[:, 0].size, _PANEL))
