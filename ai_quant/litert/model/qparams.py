"""A tensor's quantization parameters, and the constants that apply or undo them lazily."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ai_quant.litert.model.constants import Constant, Mapped, along_axis
from ai_quant.numerics import affine, kernels


@dataclass(frozen=True, eq=False)
class QParams:
    """One scale and zero point, or one of each per slice along `axis`."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int = 0
    # The schema's blockwise, multi-axis or custom table. Its tensor indices are tensor ids here.
    details: Any = None
    # Scales that are not computed yet, of which `one_pass` tells more.
    pending: ClassVar[Constant | None] = None

    @classmethod
    def single(cls, scale: float, zero_point: int = 0) -> "QParams":
        return cls(np.array([scale], np.float32), np.array([zero_point], np.int64))

    @property
    def scale_count(self) -> int:
        return self.pending.size if self.pending else len(self.scale)

    @property
    def per_channel(self) -> bool:
        return self.scale_count > 1

    @property
    def block(self) -> int:
        """How many values along the last axis share a scale, or 0 unless it is blockwise."""
        return int(getattr(self.details, "blockSize", 0))

    @property
    def tensor_ids(self) -> tuple[int, ...]:
        """The tensors that hold blockwise scales and zero points."""
        if self.details is None:
            return ()
        ids = (getattr(self.details, "scales", -1), getattr(self.details, "zeroPoints", -1))
        return tuple(i for i in ids if i >= 0)

    @cached_property
    def key(self) -> Hashable:
        return self.scale.tobytes(), self.zero_point.tobytes(), self.axis, self.tensor_ids

    def for_rows(self, rows: np.ndarray, first_row: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the scales and zero points, shaped to broadcast against a chunk of the tensor."""
        scale = along_axis(self.scale, self.axis, rows, first_row)
        return scale, along_axis(self.zero_point, self.axis, rows, first_row)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QParams) or self.scale_count != other.scale_count:
            return False
        if self.pending and other.pending and self.pending.key == other.pending.key:
            return True  # without computing the scales
        return self.key == other.key

    def __hash__(self) -> int:
        return hash((self.scale_count, self.axis) if self.per_channel else self.key)


class Encoded(Mapped):
    """A float constant, quantized as it is read."""

    def __init__(self, source: Constant, dtype: str, qparams: QParams, narrow: bool = False) -> None:
        def encode(rows: np.ndarray, first_row: int) -> np.ndarray:
            return affine.quantize(rows, *qparams.for_rows(rows, first_row), dtype, narrow)

        layout = source.shape if qparams.per_channel else None
        super().__init__(source, dtype, (qparams, layout, narrow), encode, is_pure=True)
        self._qparams = qparams
        self.is_narrow = narrow

    def stored_rows(self, start: int, stop: int) -> np.ndarray:
        qparams = self._qparams
        if not qparams.per_channel:
            channels = slice(0, 1)
        elif qparams.axis == 0 and len(qparams.zero_point) == qparams.scale_count:
            channels = slice(start, stop)
        else:  # the kernel takes only groups that are runs of memory
            return super().stored_rows(start, stop)
        scale = qparams.scale[channels]
        groups = self.source.rows(start, stop).reshape(len(scale), -1)
        return kernels.encode_with_qparams(groups, scale, qparams.zero_point[channels], self.dtype, self.is_narrow)


class Decoded(Mapped):
    """The real values of a quantized constant. It keeps its qparams, so that quantizing it again can be exact."""

    def __init__(self, source: Constant, qparams: QParams) -> None:
        def decode(rows: np.ndarray, first_row: int) -> np.ndarray:
            scale, zero_point = qparams.for_rows(rows, first_row)
            if zero_point.any():
                return affine.dequantize(rows, scale, zero_point)
            return np.multiply(rows, scale, dtype=np.float32)  # in one pass, as a decoder reads them for each token

        super().__init__(source, "float32", (qparams, source.shape), decode, is_pure=True)
        self.qparams = qparams


def decoded_blocks(source: Constant, scales: Constant) -> Constant:
    """Return the real values of a symmetric matrix in blocks. `scales` has a row for each of its rows."""

    def decode(rows: np.ndarray, first_row: int) -> np.ndarray:
        steps = scales.rows(first_row, first_row + len(rows)).astype(np.float32)
        return (rows.reshape(*steps.shape, -1) * steps[..., None]).reshape(rows.shape)

    return Mapped(source, "float32", scales.key, decode, is_pure=scales.is_thread_safe)
