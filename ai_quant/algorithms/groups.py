"""Weights as the groups that share a scale, for algorithms that differ only in how they choose it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.base.parallel import for_each
from ai_quant.model.constants import Constant, Mapped
from ai_quant.model.qparams import Encoded, QParams
from ai_quant.model.spill import Spilled
from ai_quant.numerics import affine

# From one group in each row, and how much each of its values counts (None: all alike), to the step of each.
Chooser = Callable[[np.ndarray, np.ndarray | None, WeightFormat], np.ndarray]

_GATHERED_VALUES = 1 << 21  # read at once where a group is not a run of memory
_SEARCHED_VALUES = 1 << 17  # by one thread at a time
_BINS = 1 << 16


def encode_with(choose: Chooser, request: WeightRequest, importance: np.ndarray | None = None) -> Encoding:
    """Round to nearest, on the steps that `choose` gives. `importance` weighs the columns of a matrix."""
    weights, form = request.weights, request.format
    if not form.block:
        qparams = choose_qparams(choose, request, importance)
        return Encoding(form.dtype, qparams, Encoded(weights, form.dtype, qparams, form.narrow))
    shape = weights.shape[0], weights.shape[1] // form.block
    scales = Spilled("float16", shape, (block_steps(choose, rows, importance, form) for _, rows in weights.chunks()))

    def codes(rows: np.ndarray, first_row: int) -> np.ndarray:
        steps = scales.rows(first_row, first_row + len(rows)).reshape(-1, 1)
        return affine.quantize(rows.reshape(-1, form.block), steps, 0, form.dtype).reshape(rows.shape)

    return Encoding(form.dtype, data=Mapped(weights, form.dtype, scales.key, codes), block_scales=scales)


def choose_qparams(choose: Chooser, request: WeightRequest, importance: np.ndarray | None) -> QParams:
    """One step per channel, or one in all."""
    form = request.format
    steps = np.concatenate([choose(values, mass, form) for values, mass in _groups(request.weights, form, importance)])
    scale = np.maximum(storable(steps, form), request.min_scale, dtype=np.float32)
    return QParams(scale, np.zeros(len(scale), np.int64), form.axis or 0)


def block_steps(choose: Chooser, rows: np.ndarray, importance: np.ndarray | None, form: WeightFormat) -> np.ndarray:
    """The steps of a matrix, as [rows, blocks of a row]."""
    steps = np.empty((len(rows), rows.shape[1] // form.block), np.float32)
    count = max(_SEARCHED_VALUES // rows.shape[1], 1)

    def search(start: int) -> None:
        part = rows[start : start + count]
        # With the blocks in the columns of memory, NumPy's reductions run along whole rows, several times faster.
        values = np.asfortranarray(part.reshape(-1, form.block))
        mass = None if importance is None else np.tile(importance.reshape(-1, form.block).T.copy(), len(part)).T
        steps[start : start + count] = storable(choose(values, mass, form), form).reshape(len(part), -1)

    for_each(search, range(0, len(rows), count))
    return steps


def storable(steps: np.ndarray, form: WeightFormat) -> np.ndarray:
    """The nearest steps that a file can hold. Those of blocks are exact in float16, and in XNNPACK's bfloat16."""
    if not form.block:
        return np.maximum(steps, affine.MIN_SCALE, dtype=np.float32)
    bits = np.clip(steps, 2.0**-24, 65280.0).astype(np.float32).view(np.uint32)
    rounded = ((bits + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)
    return rounded if rounded.min() >= 2.0**-14 else rounded.astype(np.float16).astype(np.float32)


def covering_steps(values: np.ndarray, form: WeightFormat) -> np.ndarray:
    """The smallest steps that clip nothing, given that there may be one more code below zero than above."""
    low, high = form.quantized_range
    return np.asarray(np.maximum(values.max(1) / high, values.min(1) / low))


def totals(values: np.ndarray, mass: np.ndarray | None) -> np.ndarray:
    return np.asarray(values.sum(1, np.float32) if mass is None else np.einsum("ij,ij->i", values, mass))


def nearest_codes(values: np.ndarray, steps: np.ndarray, form: WeightFormat) -> np.ndarray:
    codes = values / steps[:, None]
    return np.asarray(np.clip(np.rint(codes, out=codes), *form.quantized_range, out=codes))


class Best:
    """Keeps, for each group, the step with the least squared error of those offered."""

    def __init__(self, values: np.ndarray, mass: np.ndarray | None, form: WeightFormat) -> None:
        self._values, self._mass, self._form = values, mass, form
        self._unit = storable(covering_steps(values, form), form)  # errors in this unit fit a float32
        self._scaled, self._codes = np.empty_like(values), np.empty_like(values)
        self.steps, self._errors = self._unit.copy(), np.full(len(values), np.inf, np.float32)

    def offer(self, *candidates: np.ndarray) -> np.ndarray:
        scaled, codes = self._scaled, self._codes
        for candidate in candidates:
            steps = storable(candidate, self._form)
            np.multiply(self._values, 1 / steps[:, None], out=scaled)
            np.clip(np.rint(scaled, out=codes), *self._form.quantized_range, out=codes)
            np.square(np.subtract(scaled, codes, out=codes), out=codes)
            errors = totals(codes, self._mass) * np.square(steps / self._unit)
            self.steps = np.where(errors < self._errors, steps, self.steps)
            np.fmin(errors, self._errors, out=self._errors)
        return self.steps


def _groups(
    weights: Constant, form: WeightFormat, importance: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    def mass_of(rows: np.ndarray) -> np.ndarray | None:
        return None if importance is None else np.broadcast_to(importance, rows.shape)

    if form.axis == 0:
        yield from ((rows.reshape(len(rows), -1), mass_of(rows)) for _, rows in weights.chunks())
    elif form.axis is not None:
        channels = weights.shape[form.axis]
        count = max(_GATHERED_VALUES * channels // weights.size, 1)
        for start in range(0, channels, count):
            parts = [np.moveaxis(rows, form.axis, 0)[start : start + count].copy() for _, rows in weights.chunks()]
            yield np.hstack([part.reshape(len(part), -1) for part in parts]), None
    elif weights.size <= _GATHERED_VALUES:
        mass = mass_of(values := weights.values())
        yield values.reshape(1, -1), None if mass is None else mass.reshape(1, -1)
    else:
        yield _histogram(weights, importance)


def _histogram(weights: Constant, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """A large tensor as one short group: the mean and the mass of each of many narrow bins."""
    peak = max(*map(math.fabs, weights.bounds()), affine.MIN_SCALE)
    counts, sums, masses = np.zeros((3, _BINS + 1))
    for _, rows in weights.chunks():
        bins = np.rint((rows.reshape(-1) / peak + 1) * (_BINS // 2)).astype(np.intp)
        counts += np.bincount(bins, None, _BINS + 1)
        sums += np.bincount(bins, rows.reshape(-1), _BINS + 1)
        if importance is not None:
            masses += np.bincount(bins, np.tile(importance, len(rows)), _BINS + 1)
    used = counts > 0
    means, mass = sums[used] / counts[used], (counts if importance is None else masses)[used]
    return means[None].astype(np.float32), mass[None].astype(np.float32)
