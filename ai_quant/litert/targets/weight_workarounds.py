"""The workarounds that store an op's weights in another form. The quantized values stay as they are."""

import math
from typing import NamedTuple

import numpy as np

from ai_quant.litert.model.constants import Cast, InMemory, Reshaped, Shape
from ai_quant.litert.model.edit import Operand
from ai_quant.litert.model.graph import ABSENT, Op, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.kernel import DYNAMIC, granularity_of
from ai_quant.litert.ops.rewriter import Declined, Rewrite, Rewriter
from ai_quant.litert.ops.stored_weights import TABLE_READERS
from ai_quant.litert.ops.table import BIASED_LAYERS, LAYERS, OPS
from ai_quant.litert.ops.versions import conversion_version, kernel_version
from ai_quant.litert.targets.facts import FACTS
from ai_quant.numerics import dtypes

_FLOAT16_MAX = 65504.0
_LARGEST_DIVIDED_BIAS = 1024.0  # far below the limit of float16, in which NPUs compute float ops


def split_scales(op: Op, new: Rewriter) -> Declined | None:
    """Keep per-channel quantized values under their largest scale alone, and give each channel its own by a MUL."""
    weights = new.kernel.weights
    is_dynamic = new.kernel.types == (DYNAMIC,)
    if (
        not (weights and weights.qparams and weights.dense and new.result.is_float)
        or granularity_of(weights) != "channel"
    ):
        return Declined("it has no float result from weights with a scale for each channel")
    spec = OPS[op.kind]
    if is_dynamic and op.kind.endswith("CONV_2D"):
        return Declined("under one scale, its kernel would round the input more coarsely")
    qparams = weights.qparams
    if qparams.zero_point.any() or qparams.axis != _output_axis(op, weights) or not qparams.scale.min() > 0:
        return Declined("its weights are not symmetric, with a positive scale for each output")
    factors = qparams.scale / qparams.scale.max()
    single = new.edit.variant(weights, "one scale", qparams=QParams.single(qparams.scale.max()))
    inputs = {1: single if is_dynamic else new.dequantize(single)}
    version = kernel_version(spec, DYNAMIC, [(weights.dtype, False)]) if is_dynamic else op.version
    late_bias = None
    if new.kernel.bias:
        divided = _divided_bias(new.kernel.bias, factors)
        if divided is None:
            late_bias = op.inputs[spec.bias_position]
        inputs[spec.bias_position] = new.constant(np.zeros_like(factors) if divided is None else divided)
    activation = op.fused_activation
    unscaled = new.like(new.result)
    new.keep(
        op.with_options(fusedActivationFunction=0) if activation else op, inputs, outputs=(unscaled,), version=version
    )
    multiplier: Operand = factors
    if op.kind == "EMBEDDING_LOOKUP":
        tail = (1,) * (len(weights.shape) - 1)
        multiplier = new.like(new.result, (*new.result.shape[:1], *tail))
        new.add(op.kind, [op.inputs[0], factors.reshape(-1, *tail)], multiplier)
    if late_bias is None:
        new.add("MUL", [unscaled, multiplier], new.result.id, schema.MulOptionsT(activation))
    else:
        scaled = new.add("MUL", [unscaled, multiplier], new.like(new.result))
        new.add("ADD", [scaled, late_bias], new.result.id, schema.AddOptionsT(activation))
    return None


def _output_axis(op: Op, weights: Tensor) -> int | None:
    if op.kind == "BATCH_MATMUL":
        return len(weights.shape) - (2 if op.option("adjY") else 1)
    role = OPS[op.kind].weight
    return role.axis if role and isinstance(role.axis, int) else None


def _divided_bias(bias: Tensor, factors: np.ndarray) -> np.ndarray | None:
    """Return the bias over the factors, or None if it is not a float constant or would grow too large."""
    if not bias.dense or not bias.dtype.startswith("float"):
        return None
    divided = bias.dense.values().reshape(-1).astype(np.float64) / factors
    return divided.astype(np.float32) if np.abs(divided).max() <= _LARGEST_DIVIDED_BIAS else None


def _unpacked_weights(new: Rewriter) -> Tensor | None:
    """Return the quantized weights of the op, if it is weight-only."""
    weights = new.kernel.weights
    is_weight_only = weights and weights.dense and weights.is_quantized and FACTS["dequantized"](new.kernel)
    return weights if is_weight_only else None


def dense_as_convolution(op: Op, new: Rewriter) -> Declined | None:
    """Write a weight-only FULLY_CONNECTED as a 1x1 convolution between two RESHAPE ops."""
    weights = _unpacked_weights(new)
    if weights is None or new.result.open_axes > 1 or not new.source.size:
        return Declined("it is not weight-only, or has several open axes")
    units, depth = weights.shape
    image = new.reshape(new.source.id, new.rows(new.source, 1, 1, depth), free_axis=0)
    filters = new.dequantize(new.with_unit_axes(weights, 1, 2))
    bias = op.input(2) if op.input(2) != ABSENT else new.constant(np.zeros(units, np.float32))
    options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1, op.fused_activation)
    product = new.add("CONV_2D", [image, filters, bias], new.rows(new.result, 1, 1, units), options)
    new.reshape(product, new.result.id, free_axis=0)
    return None


def float16_bias(op: Op, new: Rewriter) -> Declined | None:
    """Store the bias as float16, like the weights beside it."""
    bias = new.kernel.bias
    if not (bias and bias.dense and bias.is_float and FACTS["weights"](new.kernel) == "float16"):
        return Declined("it has no float32 bias beside float16 weights")
    if max(map(abs, bias.dense.bounds())) > _FLOAT16_MAX:
        return Declined("its bias is too large")
    half = new.edit.variant(bias, "float16", dtype="float16", data=Cast(bias.dense, "float16"))
    new.keep(op, {OPS[op.kind].bias_position: new.dequantize(half)})
    return None


def dequantize_weights(op: Op, new: Rewriter) -> Declined | None:
    """Make a layer that came dynamic weight-only, with the same quantized values."""
    weights = new.kernel.weights
    if not weights or new.kernel.types != (DYNAMIC,):
        return Declined("it is not dynamic")
    if weights.dtype not in ("int8", "int4") or granularity_of(weights) == "block":
        return Declined("no DEQUANTIZE takes its weights")
    version = op.version
    if op.kind == "FULLY_CONNECTED":  # its later versions are all for quantized kernels
        version = min(version, OPS[op.kind].versions[DYNAMIC])
    new.keep(op, {1: new.dequantize(weights.id)}, version=version)
    return None


def gather_first(op: Op, new: Rewriter) -> Declined | None:
    """Look up a table's quantized values, and dequantize only those. A MUL and an ADD stand for qparams per channel."""
    if not new.result.is_float or op.option("batchDims"):
        return Declined("it gives no floats, or has batch axes")
    table, indices = new.kernel.stored[::-1] if op.kind == "EMBEDDING_LOOKUP" else new.kernel.stored
    if not (table and indices and table.qparams and table.dense) or granularity_of(table) == "block":
        return Declined("its table is not quantized per tensor or per channel")
    if op.kind == "GATHER_ND" and indices.shape[-1:] != (1,):
        return Declined("it picks along several axes")
    lookup = _Lookup(new, table, indices, op.option("axis") % len(table.shape))
    qparams = table.qparams
    scales = qparams.scale.max(keepdims=True)
    if table.dtype in ("int8", "uint8"):
        values = lookup.gathered_integers(scales[0])
    elif lookup.fits_embedding_lookup:
        scales = qparams.scale if lookup.has_row_scales else scales
        values = lookup.embedded(scales)
    else:
        return Declined("no lookup reads such narrow rows")
    if (qparams.scale != scales).any():
        factors = lookup.spread(qparams.scale / scales, "factors")
        values = new.add("MUL", [values, factors], new.like(new.result))
    if qparams.zero_point.any():
        offsets = lookup.spread((-qparams.zero_point * qparams.scale).astype(np.float32), "offsets")
        new.add("ADD", [values, offsets], new.like(new.result))
    return None


class _Lookup(NamedTuple):
    """The parts of `gather_first`. `axis` is the table's axis that the indices pick along."""

    new: Rewriter
    table: Tensor
    indices: Tensor
    axis: int

    @property
    def has_row_scales(self) -> bool:
        qparams = self.table.qparams
        return bool(qparams and qparams.per_channel and qparams.axis == self.axis)

    @property
    def fits_embedding_lookup(self) -> bool:
        table = self.table
        if table.dtype not in ("int4", "int2") or len(table.shape) != 2 or self.axis:
            return False
        return table.shape[1] * dtypes.bits(table.dtype) % 8 == 0 and self.new.result.open_axes < 2

    def gathered(self, source: int, result: int) -> int:
        """Append a lookup of the same places in another table."""
        op = self.new.op
        if op.kind == "EMBEDDING_LOOKUP":
            return self.new.add("GATHER", [source, self.indices.id], result, schema.GatherOptionsT())
        return self.new.add(op.kind, [source, self.indices.id], result, op.options, op.version)

    def gathered_integers(self, scale: float) -> int:
        """Append the lookup of 8-bit values and their DEQUANTIZE, as if all had this scale and no zero point."""
        new = self.new
        single = QParams.single(scale)
        rows = new.like(new.result, dtype=self.table.dtype, qparams=single)
        self.gathered(new.edit.variant(self.table, "one scale", qparams=single), rows)
        version = conversion_version(new.edit.tensors[rows], new.result)
        return new.add("DEQUANTIZE", [rows], new.like(new.result), version=version)

    def embedded(self, scales: np.ndarray) -> int:
        """Append an EMBEDDING_LOOKUP, the one op that reads narrower rows everywhere, with a scale for each row."""
        new = self.new
        count, width = self.table.shape
        ids = self.indices
        if len(ids.shape) != 1:
            ids = new.edit.tensors[new.reshape(ids.id, new.rows(ids), free_axis=0)]
        if ids.dtype != "int32":
            ids = new.emit("CAST", [ids.id], new.like(ids, dtype="int32", data=None))
        table = new.edit.variant(
            self.table, "rows", qparams=QParams(np.resize(scales, count), np.zeros(count, np.int64))
        )
        version = kernel_version(OPS["EMBEDDING_LOOKUP"], DYNAMIC, [(self.table.dtype, True)])
        rows = new.add("EMBEDDING_LOOKUP", [ids.id, table], new.rows(new.result, width), version=version)
        return rows if len(new.result.shape) == 2 else new.reshape(rows, new.like(new.result), free_axis=0)

    def spread(self, values: np.ndarray, what: str) -> int:
        """Return a value for each channel of the table, so that it broadcasts against the op's result."""
        new, table, _, axis = self
        assert table.qparams
        if not self.has_row_scales:
            channels = table.qparams.axis
            after = len(table.shape if channels > axis else new.result.shape) - 1 - channels
            return new.constant(values.reshape(-1, *(1,) * after))
        after = len(table.shape) - 1 - axis

        def thinned(shape: Shape) -> Shape:
            return (*(1,) * axis, *shape[axis : len(shape) - after], *(1,) * after)

        data = InMemory(values.reshape(thinned(table.shape)))
        column = new.edit.variant(
            table, what, dtype=data.dtype, shape=data.shape, shape_signature=None, data=data, qparams=None
        )
        signature = new.result.shape_signature and thinned(new.result.shape_signature)
        return self.gathered(column, new.like(new.result, thinned(new.result.shape), shape_signature=signature))


def batch_weights(op: Op, new: Rewriter) -> Declined | None:
    """Give the weights of a weight-only BATCH_MATMUL a leading axis of size 1."""
    weights = _unpacked_weights(new)
    if weights is None:
        return Declined("it is not weight-only")
    inputs = {1: new.dequantize(new.with_unit_axes(weights, 0, 1))}
    if len(new.result.shape) > len(weights.shape):
        new.keep(op, inputs)
        return None
    product = new.widened(new.result, len(weights.shape) + 1)
    new.keep(op, inputs, outputs=(product,))
    new.reshape(product, new.result.id, free_axis=-2)
    return Declined("it has several open axes") if new.result.open_axes > 1 else None


def join_batches(op: Op, new: Rewriter) -> Declined | None:
    """Give a dynamic BATCH_MATMUL one batch axis, if its weights are one matrix or one for each of its input's."""
    weights = new.kernel.weights
    source = new.source
    if new.kernel.types != (DYNAMIC,) or not (weights and weights.dense):
        return Declined("it is not dynamic")
    count = math.prod(weights.shape[:-2])
    is_matched = count in (1, math.prod(new.result.shape[:-2])) and not (
        count > 1 and FACTS["broadcasts_batches"](new.kernel)
    )
    if not (is_matched and weights.qparams) or new.result.open_axes > 1 or -1 in source.stated_shape[-2:]:
        return Declined("its batches do not match, or its shape is not fixed")
    shape = (count, *weights.shape[-2:])
    qparams = weights.qparams
    if qparams.per_channel:
        qparams = QParams(qparams.scale, qparams.zero_point, qparams.axis + 3 - len(weights.shape))
    data = Reshaped(weights.dense, shape)
    joined = new.edit.variant(weights, "joined", shape=shape, shape_signature=None, data=data, qparams=qparams)
    matrices = new.reshape(source.id, new.rows(source, *source.shape[-2:]), free_axis=0)
    product = new.rows(new.result, *new.result.shape[-2:])
    new.keep(op, {0: matrices, 1: joined}, outputs=(product,))
    new.reshape(product, new.result.id, free_axis=0)
    return None


def unpack_as_image(op: Op, new: Rewriter) -> Declined | None:
    """Dequantize each of an op's constants of 2 or 3 axes with 4, and give it its shape back by a RESHAPE."""
    inputs = {}
    for position, (read, stored) in enumerate(zip(new.kernel.inputs, new.kernel.stored, strict=True)):
        if read and stored and read is not stored and stored.is_quantized and len(stored.shape) in (2, 3):
            image = new.dequantize(new.with_unit_axes(stored, 1, 4 - len(stored.shape)))
            inputs[position] = new.reshape(image, new.like(read))
    new.keep(op, inputs)
    return None if inputs else Declined("it dequantizes no constant of 2 or 3 axes")


def split_groups(op: Op, new: Rewriter) -> Declined | None:
    """Write a grouped CONV_2D as one for each group, between slices and a CONCATENATION."""
    groups = FACTS["groups"](new.kernel) or 1
    weights = new.kernel.weights
    bias = new.kernel.bias
    if groups == 1 or not (weights and weights.dense and bias and bias.dense):
        return Declined("it has no groups, or no constant weights and bias")
    units, _, _, depth = weights.shape
    parts = []
    for group in range(groups):
        share = group * units // groups, (group + 1) * units // groups
        source = new.cut(new.source.id, new.resized(new.source, {3: depth}), {3: (group * depth, depth)})
        operands = [source]
        for position, constant in ((1, weights), (2, bias)):
            rows = _rows_of(new, constant, *share)
            operands.append(rows if op.inputs[position] == constant.id else new.dequantize(rows))
        parts.append(new.resized(new.result, {3: units // groups}))
        new.emit(op.kind, operands, parts[-1], options=op.options, version=op.version)
    new.add("CONCATENATION", parts, new.result.id, schema.ConcatenationOptionsT(3))
    return None


def _rows_of(new: Rewriter, constant: Tensor, start: int, stop: int) -> int:
    assert constant.dense
    data = InMemory(constant.dense.rows(start, stop).copy(), constant.dense.dtype)
    qparams = constant.qparams
    if qparams and qparams.per_channel and qparams.axis == 0:
        qparams = QParams(qparams.scale[start:stop], qparams.zero_point[start:stop])
    return new.edit.add_tensor("part", constant.dtype, data.shape, data=data, qparams=qparams)


_PRODUCT = ("BATCH_MATMUL",)
_LOOKUP = "EMBEDDING_LOOKUP"
OF_WEIGHTS: tuple[Rewrite, ...] = (
    Rewrite(
        "split_scales", split_scales, "an op with one scale and a MUL by the scale of each channel", (*LAYERS, _LOOKUP)
    ),
    Rewrite("dense_as_convolution", dense_as_convolution, "a 1x1 CONV_2D", ("FULLY_CONNECTED",)),
    Rewrite(
        "gather_first",
        gather_first,
        "a lookup of integers, and a DEQUANTIZE of what it finds",
        (*TABLE_READERS, _LOOKUP),
    ),
    Rewrite("batch_weights", batch_weights, "an op whose weights have one more axis", _PRODUCT),
    Rewrite("join_batches", join_batches, "an op with one batch axis", _PRODUCT),
    Rewrite("split_groups", split_groups, "a CONV_2D for each group", ("CONV_2D",)),
    Rewrite("unpack_as_image", unpack_as_image, "an op whose weights are dequantized with 4 axes, and reshaped"),
    Rewrite("float16_bias", float16_bias, "an op with a float16 bias", BIASED_LAYERS),
    Rewrite("dequantize_weights", dequantize_weights, "a weight-only op", LAYERS),
)
