"""Find the operands that overrides and custom ops' specs speak of, and the grids that they ask for."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.errors import suggest
from ai_quant.model.constants import Constant, InMemory, Mapped
from ai_quant.model.graph import OUTPUT, Graph, Op, Tensor
from ai_quant.model.qparams import Encoded, QParams
from ai_quant.numerics import affine, quantized_types
from ai_quant.ops.roles import Slot
from ai_quant.recipes.overrides import Conversion, Override
from ai_quant.recipes.quant_spec import QuantSpec

Forms = Mapping[int, Mapping[Slot, QuantSpec]]  # by op id


def resolve_overrides(graph: Graph, overrides: Mapping[str, Override]) -> dict[int, dict[Slot, QuantSpec]]:
    forms: dict[int, dict[Slot, QuantSpec]] = {}
    known = graph.by_name if overrides else {}
    seen: dict[int, Override] = {}
    for name, override in overrides.items():
        if (tensor := known.get(name)) is None:
            raise override.form.error(
                f"{graph.source} has no such tensor once it is cleaned up; {suggest(name, known)}"
            )
        if not tensor.is_float:
            raise override.form.error(f"the tensor is {tensor.dtype}, and only float32 ones are quantized; drop it")
        if (earlier := seen.setdefault(tensor.id, override)) != override:
            raise override.form.error(f"it names the tensor of {earlier.form.where}, and contradicts that; keep one")
        for slot, form in _uses(graph, tensor, override, known):
            _check_shape(form, tensor)
            forms.setdefault(slot.op, {})[slot] = form
    return forms


def _uses(
    graph: Graph, tensor: Tensor, override: Override, known: Mapping[str, Tensor]
) -> Iterator[tuple[Slot, QuantSpec]]:
    if producer := graph.producers.get(tensor.id):
        yield Slot(producer.id, True, producer.outputs.index(tensor.id)), override.form
    readers = graph.consumers(tensor.id)
    converted = {
        op: conversion.form
        for conversion in sorted(override.conversions, key=lambda conversion: bool(conversion.consumers))
        for op in _named_readers(graph, readers, conversion, known)
    }
    for op in readers:
        for position in (p for p, operand in enumerate(op.inputs) if operand == tensor.id):
            yield Slot(op.id, False, position), converted.get(op, override.form)


def _named_readers(graph: Graph, readers: list[Op], conversion: Conversion, known: Mapping[str, Tensor]) -> list[Op]:
    found = []
    for name in conversion.consumers:
        named = [op for op in readers if op.kind == OUTPUT == name or (name in known and known[name].id in op.outputs)]
        if not named:
            choices = [consumer_name(graph, op) for op in readers]
            raise conversion.form.error(f'no consumer of the tensor is named "{name}"; {suggest(name, choices)}')
        found += named
    return found or readers


def consumer_name(graph: Graph, op: Op) -> str:
    return graph.label_of(op) if op.outputs else OUTPUT


def _check_shape(form: QuantSpec, tensor: Tensor) -> None:
    count = max(map(len, (form.scale, form.zero_point, form.low, form.high)))
    if form.block_size:
        if not tensor.dense or tensor.shape[-1] % form.block_size or count * form.block_size != tensor.size:
            raise form.error(
                f"the blocks do not fit a constant of shape {list(tensor.shape)}; give one scale per block"
            )
    elif form.axis is not None:
        if not -len(tensor.shape) <= form.axis < len(tensor.shape):
            raise form.error(f"the tensor has no axis {form.axis}, as its shape is {list(tensor.shape)}; correct it")
        if count not in (0, 1, tensor.shape[form.axis]):
            raise form.error(f"{count} values for {tensor.shape[form.axis]} channels; give one per channel")
        if not tensor.dense and not (form.scale or (form.low and form.high)):
            raise form.error("an activation has no calibrated range per channel; give its scales, or min and max")


def qparams_of(
    form: QuantSpec, dtype: str, symmetric: bool, low: np.ndarray | float, high: np.ndarray | float, count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The `count` scales and zero points of a form, where the tensor's own range is `low` to `high`."""
    if form.scale:
        form.check_zero_points(dtype)
        scale, zero_point = (
            np.array(form.scale),
            np.array(form.zero_point or quantized_types.centre(dtype, form.reduced_range)),
        )
    else:
        symmetric = symmetric if form.symmetric is None else form.symmetric
        bottom, top = np.broadcast_arrays(form.low or low, form.high or high)
        scale, zero_point = quantized_types.choose_qparams(
            bottom, top, dtype, symmetric, form.reduced_range, form.min_real_range
        )
    return np.resize(scale, count).astype(np.float32), np.resize(zero_point, count).astype(np.int64)


def encode_operand(
    tensor: Tensor, form: QuantSpec, dtype: str, symmetric: bool, axis: int | None, min_scale: np.ndarray | float = 0.0
) -> Encoding:
    """A constant, or an activation per channel, on the grid that `form` asks for."""
    data = tensor.dense
    if data and form.block_size:
        return _encode_blocks(data, form, dtype)
    axis = None if axis is None else axis % len(tensor.shape)
    low, high = data.extremes(axis) if data and not form.scale else np.zeros((2, 1))
    scale, zero_point = qparams_of(form, dtype, symmetric, low, high, 1 if axis is None else tensor.shape[axis])
    if form.scale and np.any(2 * scale < min_scale):
        raise form.error(
            f"the op's bias or multiplier needs a scale of up to {np.max(min_scale):.3g}; give a larger one"
        )
    qparams = QParams(scale if form.scale else np.maximum(scale, min_scale, dtype=np.float32), zero_point, axis or 0)
    is_centred = bool(np.all(zero_point == quantized_types.centre(dtype, form.reduced_range)))
    return Encoding(dtype, qparams, data and encoded(data, dtype, qparams, form.reduced_range, is_centred), is_centred)


def encoded(data: Constant, dtype: str, qparams: QParams, reduced: bool = False, narrow: bool = False) -> Constant:
    narrow = narrow and dtype == "int8"
    if not reduced and dtype not in quantized_types.FLOAT8:
        return Encoded(data, dtype, qparams, narrow)

    def encode(rows: np.ndarray, first_row: int) -> np.ndarray:
        scale, zero_point = qparams.for_rows(rows, first_row)
        if dtype in quantized_types.FLOAT8:
            return quantized_types.to_float8(rows / scale, dtype)
        return np.clip(
            affine.quantize(rows, scale, zero_point, dtype), *quantized_types.quantized_range(dtype, reduced)
        )

    return Mapped(data, dtype, (qparams, data.shape, reduced), encode)


def _encode_blocks(data: Constant, form: QuantSpec, dtype: str) -> Encoding:
    scales = np.array(form.scale, np.float16).reshape(*data.shape[:-1], -1)
    if not (scales.min() > 0 and scales.max() < math.inf) or any(form.zero_point):
        raise form.error("blocks have float16 scales and no zero points; give scales that float16 holds")

    def encode(rows: np.ndarray, first_row: int) -> np.ndarray:
        steps = np.repeat(scales[first_row : first_row + len(rows)], form.block_size, -1)
        return affine.quantize(rows, steps, 0, dtype)

    codes = Mapped(data, dtype, (scales.tobytes(), data.shape), encode)
    return Encoding(dtype, data=codes, block_scales=InMemory(scales, key=(codes.key, "scales")))


def as_signed(form: QuantSpec) -> QuantSpec:
    """The same real values in the signed type."""
    dtype = form.type or ""
    shift = quantized_types.centre(dtype, form.reduced_range)
    return replace(
        form, type=quantized_types.signed(dtype), zero_point=tuple(point - shift for point in form.zero_point)
    )
