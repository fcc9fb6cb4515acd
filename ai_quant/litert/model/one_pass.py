"""Symmetric weights whose scales are found as they are written, so that the source is read only once."""

import math
from functools import cached_property

import numpy as np

from ai_quant.errors import ModelError
from ai_quant.litert.model.constants import Constant, Mapped
from ai_quant.litert.model.qparams import QParams
from ai_quant.numerics import kernels, packing


class OnePass(Mapped):
    """Quantized weights with one scale for each `block` of values along the last axis, or else for each row."""

    def __init__(self, source: Constant, dtype: str, block: int = 0) -> None:
        super().__init__(source, dtype, ("one pass", source.shape, block), self._unpacked, is_pure=True)
        self.block = block
        self.scales = _Scales(self)

    def encode(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored bytes of these rows, and their scales."""
        return self._encode(self.source.rows(start, stop))

    def stored_rows(self, start: int, stop: int) -> np.ndarray:
        return self.encode(start, stop)[0]

    def _unpacked(self, rows: np.ndarray, first_row: int) -> np.ndarray:
        return packing.unpack(self._encode(rows)[0], self.dtype, 0, rows.size).reshape(rows.shape)

    def _encode(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            if self.block:
                return kernels.encode_blocks(rows.reshape(-1, self.block), self.dtype)
            return kernels.encode_channels(rows.reshape(-1, math.prod(self.shape[1:])), self.dtype)
        except kernels.NotFiniteError:
            raise ModelError(self.source.if_not_finite) from None


class _Scales(Constant):
    """The scales of a `OnePass`. The writer gets them for free, and any other reader pays a pass over the weights."""

    def __init__(self, quantized: OnePass) -> None:
        key = quantized.key, "scales"
        if quantized.block:
            super().__init__("float16", (*quantized.shape[:-1], quantized.shape[-1] // quantized.block), key)
        else:
            super().__init__("float32", quantized.shape[:1], key)
        self._quantized = quantized

    def rows(self, start: int, stop: int) -> np.ndarray:
        parts = [np.empty(0, self.dtype)]
        for first, last in self._quantized.row_runs(start=start, stop=stop):
            parts.append(self._quantized.encode(first, last)[1])
            self._quantized.release(first, last)
        return np.concatenate(parts).reshape(stop - start, *self.shape[1:])


class _PendingQParams(QParams):
    """QParams whose scales are computed when they are first read."""

    @cached_property
    def scale(self) -> np.ndarray:
        assert self.pending
        return self.pending.values()


def pending_qparams(quantized: OnePass) -> QParams:
    """Return per-row qparams whose scales are computed only if something other than the writer reads them."""
    qparams = object.__new__(_PendingQParams)  # `__init__` would want the scales
    vars(qparams).update(zero_point=np.zeros(quantized.row_count, np.int64), pending=quantized.scales)
    return qparams
