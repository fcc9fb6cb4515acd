"""Cholesky's factor in float32, by panels whose products the cores share.

NumPy's own works in float64, on one core here, and cannot solve with its factor. Only the thin panels need float64.
"""

from functools import partial

import numpy as np

from ai_quant.algorithms.products import runs, share

_PANEL = 128
_STRIP = 512  # rows below a panel that one thread takes at a time
_COLUMNS = 192  # of the right-hand side, likewise


def factor_in_place(matrices: np.ndarray) -> np.ndarray:
    """Overwrite the lower triangles of [group, n, n] with their factors. Raises `LinAlgError` if one is singular."""
    size = matrices.shape[-1]

    def remainder(rows: slice, panel: slice) -> np.ndarray:
        done = matrices[:, :, : panel.start]
        return np.subtract(matrices[:, rows, panel], done[:, rows] @ done[:, panel].swapaxes(1, 2), dtype=np.float64)

    def divide(panel: slice, inverse: np.ndarray, rows: slice) -> None:
        matrices[:, rows, panel] = remainder(rows, panel) @ inverse

    for panel in runs(0, size, _PANEL):
        matrices[:, panel, panel] = corner = np.linalg.cholesky(remainder(panel, panel))
        if panel.stop < size:
            share(partial(divide, panel, np.linalg.inv(corner).swapaxes(1, 2)), runs(panel.stop, size, _STRIP))
    return matrices


def solve(factor: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `inverse(matrix) @ right`, where the lower triangle of `factor` is the matrix's factor."""
    panels = runs(0, len(factor), _PANEL)
    inverses = [np.linalg.inv(np.tril(factor[panel, panel]).astype(np.float64)) for panel in panels]
    result = np.empty_like(right)

    def substitute(columns: slice) -> None:
        own = right[:, columns].copy()
        for panel, inverse in zip(panels, inverses, strict=True):
            own[panel] = inverse @ (own[panel] - factor[panel, : panel.start] @ own[: panel.start])
        for panel, inverse in zip(panels[::-1], inverses[::-1], strict=True):
            own[panel] = inverse.T @ (own[panel] - factor[panel.stop :, panel].T @ own[panel.stop :])
        result[:, columns] = own

    share(substitute, runs(0, right.shape[1], _COLUMNS))
    return result
