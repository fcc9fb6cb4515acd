"""Matrix products whose bits do not depend on the number of threads.

BLAS splits its work by that number, which changes the last bits of a result, and GPTQ then turns those into
other quantized values. So BLAS gets one thread, and the cores share pieces of a fixed size.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from ai_quant.base.parallel import core_count, for_each, thread_count

Item = TypeVar("Item")

_STRIP = 192  # rows of a result; taller strips multiply faster, and leave fewer to share among the cores
_RUN = 6 * _STRIP  # its columns in one piece
_TALL = 2048  # rows of activations that are multiplied at once, so that adding up the results costs little


class _Thread(threading.local):
    has_piece = False  # it works on a piece of `share`, so all cores are busy
    is_limited = False  # BLAS has one thread already; setting that takes longer than a small product


_this = _Thread()


@contextmanager
def reproducible() -> Iterator[None]:
    """Give BLAS one thread within the block."""
    if _this.has_piece or _this.is_limited:
        yield
        return
    with _libraries().limit(limits=1, user_api="blas"):
        _this.is_limited = True
        try:
            yield
        finally:
            _this.is_limited = False


def share(function: Callable[[Item], object], pieces: Iterable[Item]) -> None:
    """Call `function` on pieces of arithmetic, with a thread for every core. Within a piece it adds no threads."""
    count = len(pieces) if isinstance(pieces, Sized) else core_count()

    def work(piece: Item) -> None:
        _this.has_piece = True
        try:
            function(piece)
        finally:
            _this.has_piece = False

    with reproducible():
        if _this.has_piece or count <= 1:
            for piece in pieces:
                function(piece)
        else:
            for_each(work, pieces, min(count, thread_count(core_count())))


def runs(start: int, stop: int, length: int) -> list[slice]:
    return [slice(first, min(first + length, stop)) for first in range(start, stop, length)]


def add_product(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Add `left @ right` to `total`, and return that."""

    def add(tile: tuple[slice, slice]) -> None:
        total[tile] += left[tile[0]] @ right[:, tile[1]]

    strips = runs(0, total.shape[0], _STRIP * (1 + (total.shape[0] > _RUN)))
    share(add, [(rows, columns) for rows in strips for columns in runs(0, total.shape[1], _RUN)])
    return total


def gram(batches: Iterable[np.ndarray], width: int, part: slice = slice(None)) -> np.ndarray:
    """Return the sum of `(rows.T @ rows)[part]`, where each batch has `width` columns."""
    first, last, _ = part.indices(width)
    total = np.zeros((last - first, width), np.float32)
    strips = runs(first, last, _STRIP * (1 + (width > 2 * _RUN)))
    # What lies between these is the mirror image of earlier strips. NumPy halves the work of a strip by itself.
    tiles = [(own, run) for own in strips for run in (*runs(0, first, _RUN), *runs(own.stop, width, _RUN))]
    tiles += [(own, own) for own in strips]

    def add(rows: np.ndarray, tile: tuple[slice, slice]) -> None:
        strip, run = tile
        total[strip.start - first : strip.stop - first, run] += rows[:, strip].T @ rows[:, run]

    def mirror(strip: slice) -> None:
        total[strip.stop - first :, strip] = total[strip.start - first : strip.stop - first, strip.stop : last].T

    for rows in stacked(batches):
        share(functools.partial(add, rows), tiles)
    share(mirror, strips)
    return total


def stacked(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the same rows in batches that are tall enough for quick products."""
    waiting: list[np.ndarray] = []
    count = 0
    for rows in batches:
        waiting.append(rows)
        count += len(rows)
        if count >= _TALL:
            yield np.concatenate(waiting) if len(waiting) > 1 else rows
            waiting, count = [], 0
    if waiting:
        yield np.concatenate(waiting)


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
