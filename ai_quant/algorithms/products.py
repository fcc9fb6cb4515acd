"""Matrix products whose bits do not depend on the number of threads.

BLAS splits its work by that number, which changes the last bits of a result, and GPTQ then turns those into
other quantized values. So BLAS gets one thread, and the cores share pieces of a fixed size.
"""

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ai_quant.base.parallel import for_each

_STRIP = 192  # rows of a result; taller strips multiply faster, and leave fewer to share among the cores


def reproducible() -> AbstractContextManager[object]:
    """Return a context in which BLAS has one thread."""
    limit: AbstractContextManager[object] = _libraries().limit(limits=1, user_api="blas")
    return limit


def gram(batches: Iterable[np.ndarray], width: int, part: slice = slice(None)) -> np.ndarray:
    """Return the sum of `(rows.T @ rows)[part]`, where each batch has `width` columns."""
    first, last, _ = part.indices(width)
    total = np.zeros((last - first, width), np.float32)
    starts = range(0, last - first, _STRIP)

    def add(rows: np.ndarray, start: int) -> None:
        strip = rows[:, part][:, start : start + _STRIP].T
        # What lies between these two is the mirror image of earlier strips.
        for columns in (slice(first), slice(first + start, None)):
            total[start : start + _STRIP, columns] += strip @ rows[:, columns]

    with reproducible():
        for rows in batches:
            for_each(functools.partial(add, rows), starts)
    square = total[:, part]
    for start in starts:
        square[start : start + _STRIP, :start] = square[:start, start : start + _STRIP].T
    return total


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
