"""Find the operands that overrides and custom ops' specs speak of, and the qparams that they ask for."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.errors import suggest
from ai_quant.litert.model.constants import Constant, InMemory, Mapped
from ai_quant.litert.model.graph import OUTPUT, Graph, Op, Tensor
from ai_quant.litert.model.qparams import Encoded, QParams
from ai_quant.litert.ops.roles import Slot
from ai_quant.numerics import affine, quantized_types
from ai_quant.recipes.overrides import Conversion, Override
from ai_quant.recipes.quant_spec import QuantSpec


def resolve_overrides(graph: Graph, overrides: Mapping[str, Override]) -> dict[int, dict[Slot, QuantSpec]]:
    """Return, by op id, the spec of each operand that an override names. Raise if one fits no tensor."""
    quant_specs: dict[int, dict[Slot, QuantSpec]] = {}
    known = graph.by_name if overrides else {}
    seen: dict[int, Override] = {}
    for name, override in overrides.items():
        tensor = known.get(name)
        if tensor is None:
            raise override.quant_spec.error(
                f"{graph.source} has no such tensor once it is cleaned up; {suggest(name, known)}"
            )
        if not tensor.is_float:
            raise override.quant_spec.error(
                f"the tensor is {tensor.dtype}, and only float32 ones are quantized; drop it"
            )
        earlier = seen.setdefault(tensor.id, override)
        if earlier != override:
            raise override.quant_spec.error(
                f"it names the tensor of {earlier.quant_spec.where}, and contradicts that; keep one"
            )
        for slot, quant_spec in _uses(graph, tensor, override, known):
            _check_shape(quant_spec, tensor)
            quant_specs.setdefault(slot.op, {})[slot] = quant_spec
    return quant_specs


def _uses(
    graph: Graph, tensor: Tensor, override: Override, known: Mapping[str, Tensor]
) -> Iterator[tuple[Slot, QuantSpec]]:
    """Yield each operand that is this tensor, with the spec that the override gives it."""
    if producer := graph.producers.get(tensor.id):
        yield Slot(producer.id, True, producer.outputs.index(tensor.id)), override.quant_spec
    readers = graph.consumers(tensor.id)
    converted = {}
    # A conversion that names its readers comes last, and so wins over one for all readers.
    for conversion in sorted(override.conversions, key=lambda conversion: bool(conversion.consumers)):
        for op in _named_readers(graph, readers, conversion, known):
            converted[op] = conversion.quant_spec
    for op in readers:
        for position in (p for p, operand in enumerate(op.inputs) if operand == tensor.id):
            yield Slot(op.id, False, position), converted.get(op, override.quant_spec)


def _named_readers(graph: Graph, readers: list[Op], conversion: Conversion, known: Mapping[str, Tensor]) -> list[Op]:
    """Return the readers that a conversion names, or all of them if it names none."""
    found = []
    for name in conversion.consumers:
        named = [op for op in readers if op.kind == OUTPUT == name or (name in known and known[name].id in op.outputs)]
        if not named:
            names = [consumer_name(graph, op) for op in readers]
            raise conversion.quant_spec.error(f'no consumer of the tensor is named "{name}"; {suggest(name, names)}')
        found += named
    return found or readers


def consumer_name(graph: Graph, op: Op) -> str:
    return graph.label_of(op) if op.outputs else OUTPUT


def _check_shape(quant_spec: QuantSpec, tensor: Tensor) -> None:
    count = max(map(len, (quant_spec.scale, quant_spec.zero_point, quant_spec.low, quant_spec.high)))
    if quant_spec.block_size:
        if not tensor.dense or tensor.shape[-1] % quant_spec.block_size or count * quant_spec.block_size != tensor.size:
            raise quant_spec.error(
                f"the blocks do not fit a constant of shape {list(tensor.shape)}; give one scale per block"
            )
    elif quant_spec.axis is not None:
        if not -len(tensor.shape) <= quant_spec.axis < len(tensor.shape):
            raise quant_spec.error(
                f"the tensor has no axis {quant_spec.axis}, as its shape is {list(tensor.shape)}; correct it"
            )
        if count not in (0, 1, tensor.shape[quant_spec.axis]):
            raise quant_spec.error(f"{count} values for {tensor.shape[quant_spec.axis]} channels; give one per channel")
        if not tensor.dense and not (quant_spec.scale or (quant_spec.low and quant_spec.high)):
            raise quant_spec.error("an activation has no calibrated range per channel; give its scales, or min and max")


def qparams_of(
    quant_spec: QuantSpec,
    dtype: str,
    symmetric: bool,
    low: np.ndarray | float,
    high: np.ndarray | float,
    count: int = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` scales and zero points of a spec, where the tensor's own range is `low` to `high`."""
    if quant_spec.scale:
        quant_spec.check_zero_points(dtype)
        scale = np.array(quant_spec.scale)
        zero_point = np.array(quant_spec.zero_point or quantized_types.centre(dtype, quant_spec.reduced_range))
    else:
        symmetric = symmetric if quant_spec.symmetric is None else quant_spec.symmetric
        bottom, top = np.broadcast_arrays(quant_spec.low or low, quant_spec.high or high)
        scale, zero_point = affine.choose_scale(
            bottom, top, dtype, symmetric, quant_spec.reduced_range, quant_spec.min_real_range
        )
    return np.resize(scale, count).astype(np.float32), np.resize(zero_point, count).astype(np.int64)


def encode_operand(
    tensor: Tensor,
    quant_spec: QuantSpec,
    dtype: str,
    symmetric: bool,
    axis: int | None,
    min_scale: np.ndarray | float = 0.0,
) -> Encoding:
    """Encode a constant, or an activation per channel, with the qparams that the spec asks for."""
    data = tensor.dense
    if data and quant_spec.block_size:
        return _encode_blocks(data, quant_spec, dtype)
    axis = None if axis is None else axis % len(tensor.shape)
    low, high = data.extremes(axis) if data and not quant_spec.scale else np.zeros((2, 1))
    scale, zero_point = qparams_of(quant_spec, dtype, symmetric, low, high, 1 if axis is None else tensor.shape[axis])
    if quant_spec.scale and np.any(2 * scale < min_scale):
        raise quant_spec.error(
            f"the op's bias or multiplier needs a scale of up to {np.max(min_scale):.3g}; give a larger one"
        )
    qparams = QParams(
        scale if quant_spec.scale else np.maximum(scale, min_scale, dtype=np.float32), zero_point, axis or 0
    )
    is_centred = bool(np.all(zero_point == quantized_types.centre(dtype, quant_spec.reduced_range)))
    return Encoding(
        dtype, qparams, data and encoded(data, dtype, qparams, quant_spec.reduced_range, is_centred), is_centred
    )


def encoded(data: Constant, dtype: str, qparams: QParams, reduced: bool = False, narrow: bool = False) -> Constant:
    """Return a constant's quantized values, lazily. `narrow` leaves out the lowest value of int8."""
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


def _encode_blocks(data: Constant, quant_spec: QuantSpec, dtype: str) -> Encoding:
    scales = np.array(quant_spec.scale, np.float16).reshape(*data.shape[:-1], -1)
    if not (scales.min() > 0 and scales.max() < math.inf) or any(quant_spec.zero_point):
        raise quant_spec.error("blocks have float16 scales and no zero points; give scales that float16 holds")

    def encode(rows: np.ndarray, first_row: int) -> np.ndarray:
        repeated = np.repeat(scales[first_row : first_row + len(rows)], quant_spec.block_size, -1)
        return affine.quantize(rows, repeated, 0, dtype)

    quantized = Mapped(data, dtype, (scales.tobytes(), data.shape), encode)
    return Encoding(dtype, data=quantized, block_scales=InMemory(scales, key=(quantized.key, "scales")))


def as_signed(quant_spec: QuantSpec) -> QuantSpec:
    """Return the spec of the same real values in the signed type."""
    dtype = quant_spec.type or ""
    shift = quantized_types.centre(dtype, quant_spec.reduced_range)
    return replace(
        quant_spec,
        type=quantized_types.signed(dtype),
        zero_point=tuple(point - shift for point in quant_spec.zero_point),
    )
