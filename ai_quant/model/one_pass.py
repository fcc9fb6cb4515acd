"""Symmetric weights whose scales are found as they are written, so that the source is read only once."""

import math
from functools import cached_property

import numpy as np

from ai_quant.errors import ModelError
from ai_quant.model.constants import Constant, Mapped
from ai_quant.model.qparams import QParams
from ai_quant.numerics import kernels, packing


class OnePass(Mapped):
    """The codes, with one scale for each `block` of values along the last axis, or else for each row."""

    def __init__(self, source: Constant, dtype: str, block: int = 0) -> None:
        super().__init__(source, dtype, ("one pass", source.shape, block), self._codes, is_pure=True)
        self.block = block
        self.scales = _Scales(self)

    def encode(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The stored bytes of these rows, and their scales."""
        return self._encode(self.source.rows(start, stop))

    def stored_rows(self, start: int, stop: int) -> np.ndarray:
        return self.encode(start, stop)[0]

    def _codes(self, rows: np.ndarray, first_row: int) -> np.ndarray:
        return packing.unpack(self._encode(rows)[0], self.dtype, 0, rows.size).reshape(rows.shape)

    def _encode(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            if self.block:
                return kernels.encode_blocks(rows.reshape(-1, self.block), self.dtype)
            return kernels.encode_channels(rows.reshape(-1, math.prod(self.shape[1:])), self.dtype)
        except kernels.NotFiniteError:
            raise ModelError(self.source.if_not_finite) from None


class _Scales(Constant):
    """The writer gets them with the codes. Anyone else who asks pays for a pass over the weights."""

    def __init__(self, codes: OnePass) -> None:
        shape = (*codes.shape[:-1], codes.shape[-1] // codes.block) if codes.block else codes.shape[:1]
        super().__init__("float16" if codes.block else "float32", shape, (codes.key, "scales"))
        self._codes = codes

    def rows(self, start: int, stop: int) -> np.ndarray:
        parts = [np.empty(0, self.dtype)]
        for first, last in self._codes.spans(start=start, stop=stop):
            parts.append(self._codes.encode(first, last)[1])
            self._codes.release(first, last)
        return np.concatenate(parts).reshape(stop - start, *self.shape[1:])


class _PendingGrid(QParams):
    @cached_property
    def scale(self) -> np.ndarray:
        assert self.pending
        return self.pending.values()


def pending_qparams(codes: OnePass) -> QParams:
    """The per-row grid of `codes`. Its scales are computed only if something other than the writer reads them."""
    qparams = object.__new__(_PendingGrid)  # `__init__` would want the scales
    vars(qparams).update(zero_point=np.zeros(codes.row_count, np.int64), pending=codes.scales)
    return qparams
