"""Notice a first row of numbers that may name the columns, as wavelengths or 0, 1, 2 do."""

from collections.abc import Sequence

import numpy as np

from ai_quant.data.sources.numbers import parse_numbers

_LEAST_ORDERED = 6  # columns; of fewer, a sample's values are too often in order by chance
_LEAST_ROWS = 8  # that tell the range of a column


def could_be_names(cells: Sequence[str], later: Sequence[Sequence[str]]) -> bool:
    """Return whether a row's numbers are all different, and unlike those of the rows below it."""
    values = parse_numbers(cells)
    places = np.flatnonzero(~np.isnan(values))
    first = values[places]
    if len(first) < 2 or len(np.unique(first)) < len(first):
        return False
    table = np.array([parse_numbers([*row[: len(cells)], *[""] * (len(cells) - len(row))])[places] for row in later])
    table = table[~np.isnan(table).any(1)]
    if not len(table):
        return False
    counts = first[0] in (0, 1) and (np.diff(first) == 1).all()
    is_alone_in_order = _is_ordered(first) and np.mean(_is_ordered(table)) < 0.25
    is_alone_whole = not (first % 1).any() and np.mean(table % 1 != 0) > 0.75
    if (is_alone_in_order and (counts or len(first) >= _LEAST_ORDERED)) or (is_alone_whole and len(table) > 1):
        return True
    low, high = table.min(0), table.max(0)
    is_far = np.maximum(low - first, first - high) > high - low
    return len(table) >= _LEAST_ROWS and bool(is_far.mean() > 0.5)


def _is_ordered(rows: np.ndarray) -> np.ndarray:
    steps = np.diff(rows)
    return np.asarray((steps > 0).all(-1) | (steps < 0).all(-1))
