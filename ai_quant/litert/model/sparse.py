"""Sparse constants, in the format of the schema's `SparsityParameters`."""

import math

import numpy as np

from ai_quant.litert.model.constants import Constant, Stored
from ai_quant.litert.model.graph import Tensor
from ai_quant.litert.model.schema import schema
from ai_quant.numerics import dtypes, packing

MAX_DENSE_ELEMENTS = 1 << 30


class Densified(Constant):
    """The dense values of a sparse tensor. Raises `ValueError` if its indices do not add up."""

    def __init__(self, tensor: Tensor) -> None:
        assert isinstance(tensor.data, Stored)
        super().__init__(tensor.dtype, tensor.shape, (tensor.data.key, "dense", tensor.id))
        if tensor.size > MAX_DENSE_ELEMENTS:
            raise ValueError("it has over 2^30 values")
        try:
            positions = _positions(tensor)
            values = packing.unpack(tensor.data.raw, tensor.dtype, 0, len(positions))
            order = np.argsort(positions)
            self._positions = positions[order]
            self._values = values[order]
        except (IndexError, TypeError, AttributeError, KeyError) as cause:
            raise ValueError(cause) from None

    def rows(self, start: int, stop: int) -> np.ndarray:
        width = math.prod(self.shape[1:])
        part = slice(*np.searchsorted(self._positions, (start * width, stop * width)))
        dense = np.zeros((stop - start) * width, dtypes.to_numpy(self.dtype))
        dense[self._positions[part] - start * width] = self._values[part]
        return dense.reshape(stop - start, *self.shape[1:])


def _positions(tensor: Tensor) -> np.ndarray:
    """Return the flat position of each stored value. Levels are walked in order, each dense or compressed."""
    sparsity = tensor.sparsity
    rank = len(tensor.shape)
    coordinates: dict[int, np.ndarray] = {}
    sizes = {}
    count = 1
    for axis, level in zip(map(int, sparsity.traversalOrder), sparsity.dimMetadata, strict=True):
        if level.format == schema.DimensionType.DENSE:
            sizes[axis] = level.denseSize
            if not 0 <= count * level.denseSize <= tensor.size:
                raise ValueError("a dense level is larger than the tensor")
            repeats = np.full(count, level.denseSize)
            indices = np.tile(np.arange(level.denseSize), count)
        else:
            indices = np.asarray(level.arrayIndices.values, np.int64)
            repeats = np.diff(np.asarray(level.arraySegments.values, np.int64))
            if repeats.sum() != len(indices):
                raise ValueError("its segments and indices disagree")
        coordinates = {a: np.repeat(values, repeats) for a, values in coordinates.items()} | {axis: indices}
        count = len(indices)
    if sparsity.blockMap is not None:  # the levels past the rank lie within blocks
        for block, axis in enumerate(map(int, sparsity.blockMap), rank):
            coordinates[axis] = coordinates[axis] * sizes[block] + coordinates[block]
    return np.asarray(np.ravel_multi_index([coordinates[axis] for axis in range(rank)], tensor.shape))
