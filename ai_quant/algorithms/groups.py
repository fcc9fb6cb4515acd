"""Split weights into the groups that share a scale, for algorithms that differ only in how they choose it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.algorithms.products import runs, share
from ai_quant.litert.model.constants import Constant, Mapped
from ai_quant.litert.model.qparams import Encoded, QParams
from ai_quant.litert.model.spill import Spilled
from ai_quant.numerics import affine, kernels

# It takes a matrix with one group in each row, and each value's mass: how much its error counts, or None if all
# count alike. It returns the scale of each group.
ScaleChooser = Callable[[np.ndarray, np.ndarray | None, WeightFormat], np.ndarray]

_GATHERED_VALUES = 1 << 21  # read at once where a group is not a run of memory; more take fewer passes
_LONGEST_COLUMN = 256
_RUN = 32  # values of a longer group whose errors are summed apart, so that few groups fill the vector registers too
_SEARCHED_VALUES = 1 << 17  # by one thread at a time, so that the search's temporaries stay in the cache
_BINS = 1 << 16  # far finer than any weight type, so that binning barely moves the best scale
_MIN_NORMAL_FLOAT16 = 2.0**-14


def encode_with(choose: ScaleChooser, request: WeightRequest, importance: np.ndarray | None = None) -> Encoding:
    """Round to nearest, with the scales that `choose` gives. `importance` weighs the columns of a matrix."""
    weights = request.weights
    dtype = request.format.dtype
    block = request.format.block
    if not block:
        qparams = choose_qparams(choose, request, importance)
        return Encoding(dtype, qparams, Encoded(weights, dtype, qparams, request.format.narrow))
    chunks = (choose_block_scales(choose, rows, importance, request.format) for _, rows in weights.chunks())
    scales = Spilled("float16", (weights.shape[0], weights.shape[1] // block), chunks)

    def quantize(rows: np.ndarray, first_row: int) -> np.ndarray:
        row_scales = scales.rows(first_row, first_row + len(rows)).reshape(-1, 1)
        return affine.quantize(rows.reshape(-1, block), row_scales, 0, dtype).reshape(rows.shape)

    return Encoding(dtype, data=Mapped(weights, dtype, scales.key, quantize), block_scales=scales)


def choose_qparams(choose: ScaleChooser, request: WeightRequest, importance: np.ndarray | None) -> QParams:
    """Return symmetric qparams with one scale per channel, or one in all."""
    weight_format = request.format
    found: dict[int, np.ndarray] = {}
    batches = enumerate(_groups(request.weights, weight_format, importance))
    share(lambda batch: found.update({batch[0]: choose(*batch[1], weight_format)}), batches)
    scales = np.concatenate([found[number] for number in range(len(found))])
    scale = np.maximum(storable_scales(scales, weight_format), request.min_scale, dtype=np.float32)
    return QParams(scale, np.zeros(len(scale), np.int64), weight_format.axis or 0)


def choose_block_scales(
    choose: ScaleChooser, rows: np.ndarray, importance: np.ndarray | None, weight_format: WeightFormat
) -> np.ndarray:
    """Return the block scales of a matrix, as [rows, blocks of a row]."""
    scales = np.empty((len(rows), rows.shape[1] // weight_format.block), np.float32)
    count = max(_SEARCHED_VALUES // rows.shape[1], 1)

    def search(strip: slice) -> None:
        part = rows[strip]
        # With the blocks in the columns of memory, NumPy's reductions run along whole rows, several times faster.
        values = np.asfortranarray(part.reshape(-1, weight_format.block))
        mass = (
            None if importance is None else np.tile(importance.reshape(-1, weight_format.block).T.copy(), len(part)).T
        )
        scales[strip] = storable_scales(choose(values, mass, weight_format), weight_format).reshape(len(part), -1)

    share(search, runs(0, len(rows), count))
    return scales


def storable_scales(scales: np.ndarray, weight_format: WeightFormat) -> np.ndarray:
    """Return the nearest scales that a file can hold. Those of blocks are exact in float16 and XNNPACK's bfloat16."""
    if not weight_format.block:
        return np.maximum(scales, affine.MIN_SCALE, dtype=np.float32)
    bits = np.clip(scales, *affine.BLOCK_SCALE_RANGE).astype(np.float32).view(np.uint32)
    rounded = ((bits + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)
    if rounded.min() < _MIN_NORMAL_FLOAT16:  # subnormal float16 values have fewer bits than a bfloat16
        return rounded.astype(np.float16).astype(np.float32)
    return rounded


def covering_scales(values: np.ndarray, weight_format: WeightFormat) -> np.ndarray:
    """Return the smallest scales that clip nothing, given that there may be one more level below zero than above."""
    low, high = weight_format.quantized_range
    return np.asarray(np.maximum(values.max(1) / high, values.min(1) / low))


def weighted_sums(values: np.ndarray, mass: np.ndarray | None) -> np.ndarray:
    """Return the sum of each group, with each value weighted by its mass."""
    return np.asarray(values.sum(1, np.float32) if mass is None else np.einsum("ij,ij->i", values, mass))


def round_to_nearest(values: np.ndarray, scales: np.ndarray, weight_format: WeightFormat) -> np.ndarray:
    """Return the quantized values of each group under its scale, as floats."""
    quantized = values / scales[:, None]
    np.rint(quantized, out=quantized)
    return np.asarray(np.clip(quantized, *weight_format.quantized_range, out=quantized))


class BestScales:
    """Keeps, for each group, the scale with the least squared error of those offered."""

    def __init__(self, values: np.ndarray, mass: np.ndarray | None, weight_format: WeightFormat) -> None:
        self._values = _as_runs(values)
        self._mass = np.ones_like(self._values) if mass is None else _as_runs(mass)
        self._format = weight_format
        # Errors in this unit fit a float32.
        self._unit = storable_scales(covering_scales(values, weight_format), weight_format)
        self._errors = np.full(len(values), np.inf, np.float32)
        self.scales = self._unit.copy()

    def offer(self, *candidates: np.ndarray) -> np.ndarray:
        """Try each array of scales, and return the best of all that were offered so far."""
        offered = storable_scales(np.stack(candidates), self._format)
        run_count = self._values.shape[1] // len(self.scales)
        inverses = 1 / offered if run_count == 1 else np.repeat(1 / offered, run_count, 1)
        sums = kernels.rounding_errors(self._values, self._mass, inverses, *self._format.quantized_range)
        if run_count > 1:
            sums = sums.reshape(*offered.shape, -1).sum(2)
        for scales, errors in zip(offered, sums * np.square(offered / self._unit), strict=True):
            self.scales = np.where(errors < self._errors, scales, self.scales)
            np.fmin(errors, self._errors, out=self._errors)
        return self.scales


def _as_runs(groups: np.ndarray) -> np.ndarray:
    """Return each group as one column, or as several if it is long. Zeros fill up the last, and add no error."""
    width = groups.shape[1]
    if width > _LONGEST_COLUMN:
        groups = (np.pad(groups, ((0, 0), (0, -width % _RUN))) if width % _RUN else groups).reshape(-1, _RUN)
    return np.ascontiguousarray(groups.T, np.float32)


def _groups(
    weights: Constant, weight_format: WeightFormat, importance: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield batches of groups with their masses, for weights that have a scale per channel or one in all."""

    def mass_of(rows: np.ndarray) -> np.ndarray | None:
        return None if importance is None else np.broadcast_to(importance, rows.shape)

    axis = weight_format.axis
    if axis == 0:
        for _, rows in weights.chunks():
            yield rows.reshape(len(rows), -1), mass_of(rows)
    elif axis is not None:
        channels = weights.shape[axis]
        count = max(_GATHERED_VALUES * channels // weights.size, 1)
        for start in range(0, channels, count):
            parts = [np.moveaxis(rows, axis, 0)[start : start + count].copy() for _, rows in weights.chunks()]
            yield np.hstack([part.reshape(len(part), -1) for part in parts]), None
    elif weights.size <= _GATHERED_VALUES:
        values = weights.values()
        mass = mass_of(values)
        yield values.reshape(1, -1), None if mass is None else mass.reshape(1, -1)
    else:
        yield _histogram(weights, importance)


def _histogram(weights: Constant, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return a large tensor as one short group: the mean and the mass of each of many narrow bins."""
    peak = max(*map(math.fabs, weights.bounds()), affine.MIN_SCALE)
    counts, sums, masses = np.zeros((3, _BINS + 1))
    for _, rows in weights.chunks():
        bins = np.rint((rows.reshape(-1) / peak + 1) * (_BINS // 2)).astype(np.intp)
        counts += np.bincount(bins, None, _BINS + 1)
        sums += np.bincount(bins, rows.reshape(-1), _BINS + 1)
        if importance is not None:
            masses += np.bincount(bins, np.tile(importance, len(rows)), _BINS + 1)
    used = counts > 0
    means = sums[used] / counts[used]
    mass = counts[used] if importance is None else masses[used]
    return means[None].astype(np.float32), mass[None].astype(np.float32)
