"""The workarounds that store an op's weights in another form. The quantized values stay as they are."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ai_quant.litert.model.constants import Cast, InMemory, Reshaped, Shape
from ai_quant.litert.model.edit import Operand
from ai_quant.litert.model.graph import ABSENT, Op, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.stored_weights import TABLE_READERS
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.ops.versions import conversion_version, kernel_version
from ai_quant.litert.targets.facts import FACTS
from ai_quant.litert.targets.kernel import DYNAMIC, granularity_of
from ai_quant.litert.targets.rewriter import FUSED, Rewriter, open_axes
from ai_quant.numerics import dtypes

_FLOAT16_MAX = 65504.0
_LARGEST_DIVIDED_BIAS = 1024.0  # far below the limit of float16, in which NPUs compute float ops


def split_scales(new: Rewriter) -> bool:
    """Keep per-channel quantized values under their largest scale alone, and give each channel its own by a MUL."""
    op = new.origin
    weights = new.kernel.weights
    is_dynamic = new.kernel.types == (DYNAMIC,)
    if not (weights and weights.qparams and weights.dense and new.result.is_float and op.kind in OPS):
        return False
    spec = OPS[op.kind]
    if granularity_of(weights) != "channel" or not (spec.is_layer or op.kind == "EMBEDDING_LOOKUP"):
        return False
    if is_dynamic and op.kind.endswith("CONV_2D"):
        return False  # under one scale, their kernels round the input more coarsely
    qparams = weights.qparams
    if qparams.zero_point.any() or qparams.axis != _output_axis(op, weights) or not qparams.scale.min() > 0:
        return False
    factors = qparams.scale / qparams.scale.max()
    single = new.variant(weights, "one scale", qparams=QParams.single(qparams.scale.max()))
    inputs = {1: single if is_dynamic else new.dequantize(single)}
    version = kernel_version(spec, DYNAMIC, [(weights.dtype, False)]) if is_dynamic else op.version
    late_bias = None
    if new.kernel.bias:
        divided = _divided_bias(new.kernel.bias, factors)
        if divided is None:
            late_bias = op.inputs[spec.bias_position]
        inputs[spec.bias_position] = new.constant(np.zeros_like(factors) if divided is None else divided)
    activation = op.option(FUSED)
    unscaled = new.like(new.result)
    new.keep(op.with_options(**{FUSED: 0}) if activation else op, inputs, outputs=(unscaled,), version=version)
    multiplier: Operand = factors
    if op.kind == "EMBEDDING_LOOKUP":
        tail = (1,) * (len(weights.shape) - 1)
        multiplier = new.like(new.result, (*new.result.shape[:1], *tail))
        new.add(op.kind, [op.inputs[0], factors.reshape(-1, *tail)], multiplier)
    if late_bias is None:
        new.add("MUL", [unscaled, multiplier], new.result.id, schema.MulOptionsT(activation))
    else:
        scaled = new.add("MUL", [unscaled, multiplier], new.like(new.result), schema.MulOptionsT())
        new.add("ADD", [scaled.id, late_bias], new.result.id, schema.AddOptionsT(activation))
    return True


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


def _unpacked_weights(new: Rewriter, kind: str) -> Tensor | None:
    """Return the quantized weights of an op of this kind, if it is weight-only."""
    weights = new.kernel.weights
    is_weight_only = weights and weights.dense and weights.is_quantized and FACTS["dequantized"](new.kernel)
    return weights if new.origin.kind == kind and is_weight_only else None


def dense_as_convolution(new: Rewriter) -> bool:
    """Write a weight-only FULLY_CONNECTED as a 1x1 convolution between two RESHAPE ops."""
    op = new.origin
    weights = _unpacked_weights(new, "FULLY_CONNECTED")
    if weights is None or open_axes(new.result) > 1 or not new.source.size:
        return False
    units, depth = weights.shape
    image = new.reshape(new.source.id, new.rows(new.source, 1, 1, depth), free_axis=0)
    filters = new.dequantize(new.with_unit_axes(weights, 1, 2))
    bias = op.input(2) if op.input(2) != ABSENT else new.constant(np.zeros(units, np.float32))
    options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1, op.option(FUSED))
    product = new.add("CONV_2D", [image.id, filters, bias], new.rows(new.result, 1, 1, units), options)
    new.reshape(product.id, new.result.id, free_axis=0)
    return True


def float16_bias(new: Rewriter) -> bool:
    """Store the bias as float16, like the weights beside it."""
    bias = new.kernel.bias
    if not (bias and bias.dense and bias.is_float and FACTS["weights"](new.kernel) == "float16"):
        return False
    if max(map(abs, bias.dense.bounds())) > _FLOAT16_MAX:
        return False
    half = new.variant(bias, "float16", dtype="float16", data=Cast(bias.dense, "float16"))
    new.keep(new.origin, {OPS[new.origin.kind].bias_position: new.dequantize(half)})
    return True


def dequantize_weights(new: Rewriter) -> bool:
    """Make a layer that came dynamic weight-only, with the same quantized values."""
    weights = new.kernel.weights
    spec = OPS.get(new.origin.kind)
    if not (weights and spec and spec.is_layer and new.kernel.types == (DYNAMIC,)):
        return False
    if weights.dtype not in ("int8", "int4") or granularity_of(weights) == "block":
        return False
    version = new.origin.version
    if new.origin.kind == "FULLY_CONNECTED":  # its later versions are all for quantized kernels
        version = min(version, spec.versions[DYNAMIC])
    new.keep(new.origin, {1: new.dequantize(weights.id)}, version=version)
    return True


def gather_first(new: Rewriter) -> bool:
    """Look up a table's quantized values, and dequantize only those. A MUL and an ADD stand for qparams per channel."""
    op = new.origin
    is_lookup = op.kind == "EMBEDDING_LOOKUP"
    if not (is_lookup or op.kind in TABLE_READERS) or not new.result.is_float or op.option("batchDims"):
        return False
    table, indices = new.kernel.stored[::-1] if is_lookup else new.kernel.stored
    if not (table and indices and table.qparams and table.dense) or granularity_of(table) == "block":
        return False
    if op.kind == "GATHER_ND" and indices.shape[-1:] != (1,):
        return False
    lookup = _Lookup(new, table, indices, op.option("axis") % len(table.shape))
    qparams = table.qparams
    scales = qparams.scale.max(keepdims=True)
    if table.dtype in ("int8", "uint8"):
        values = lookup.gathered_integers(scales[0])
    elif lookup.fits_embedding_lookup:
        scales = qparams.scale if lookup.has_row_scales else scales
        values = lookup.embedded(scales)
    else:
        return False
    if (qparams.scale != scales).any():
        factors = lookup.spread(qparams.scale / scales, "factors")
        values = new.add("MUL", [values, factors], new.like(new.result), schema.MulOptionsT()).id
    if qparams.zero_point.any():
        offsets = lookup.spread((-qparams.zero_point * qparams.scale).astype(np.float32), "offsets")
        new.add("ADD", [values, offsets], new.like(new.result), schema.AddOptionsT())
    new.ops[-1] = replace(new.ops[-1], outputs=op.outputs)
    return True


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
        return table.shape[1] * dtypes.bits(table.dtype) % 8 == 0 and open_axes(self.new.result) < 2

    def gathered(self, source: int, result: int) -> Tensor:
        """Append a lookup of the same places in another table."""
        op = self.new.origin
        if op.kind == "EMBEDDING_LOOKUP":
            return self.new.add("GATHER", [source, self.indices.id], result, schema.GatherOptionsT())
        found = self.new.add(op.kind, [source, self.indices.id], result, op.options)
        self.new.ops[-1] = replace(self.new.ops[-1], version=max(self.new.ops[-1].version, op.version))
        return found

    def gathered_integers(self, scale: float) -> int:
        """Append the lookup of 8-bit values and their DEQUANTIZE, as if all had this scale and no zero point."""
        new = self.new
        single = QParams.single(scale)
        rows = new.edit.copy_tensor(new.result, "part", dtype=self.table.dtype, qparams=single)
        version = conversion_version(
            self.gathered(new.variant(self.table, "one scale", qparams=single), rows), new.result
        )
        return new.emit("DEQUANTIZE", [rows], new.like(new.result), version=version).id

    def embedded(self, scales: np.ndarray) -> int:
        """Append an EMBEDDING_LOOKUP, the one op that reads narrower rows everywhere, with a scale for each row."""
        new = self.new
        count, width = self.table.shape
        ids = self.indices
        if len(ids.shape) != 1:
            ids = new.reshape(ids.id, new.rows(ids), free_axis=0)
        if ids.dtype != "int32":
            ids = new.emit("CAST", [ids.id], new.edit.copy_tensor(ids, "part", dtype="int32", data=None))
        table = new.variant(self.table, "rows", qparams=QParams(np.resize(scales, count), np.zeros(count, np.int64)))
        version = kernel_version(OPS["EMBEDDING_LOOKUP"], DYNAMIC, [(self.table.dtype, True)])
        rows = new.emit("EMBEDDING_LOOKUP", [ids.id, table], new.rows(new.result, width), version=version)
        return rows.id if len(new.result.shape) == 2 else new.reshape(rows.id, new.like(new.result), free_axis=0).id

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
        column = new.variant(
            table, what, dtype=data.dtype, shape=data.shape, shape_signature=None, data=data, qparams=None
        )
        signature = new.result.shape_signature and thinned(new.result.shape_signature)
        own = new.edit.copy_tensor(new.result, "part", shape=thinned(new.result.shape), shape_signature=signature)
        return self.gathered(column, own).id


def batch_weights(new: Rewriter) -> bool:
    """Give the weights of a weight-only BATCH_MATMUL a leading axis of size 1."""
    weights = _unpacked_weights(new, "BATCH_MATMUL")
    if weights is None:
        return False
    inputs = {1: new.dequantize(new.with_unit_axes(weights, 0, 1))}
    if len(new.result.shape) > len(weights.shape):
        new.keep(new.origin, inputs)
        return True
    product = new.widened(new.result, len(weights.shape) + 1)
    new.keep(new.origin, inputs, outputs=(product,))
    new.reshape(product, new.result.id, free_axis=-2)
    return open_axes(new.result) < 2


def join_batches(new: Rewriter) -> bool:
    """Give a dynamic BATCH_MATMUL one batch axis, if its weights are one matrix or one for each of its input's."""
    weights = new.kernel.weights
    source = new.source
    if new.origin.kind != "BATCH_MATMUL" or new.kernel.types != (DYNAMIC,) or not (weights and weights.dense):
        return False
    count = math.prod(weights.shape[:-2])
    is_matched = count in (1, math.prod(new.result.shape[:-2])) and not (
        count > 1 and FACTS["broadcasts_batches"](new.kernel)
    )
    if not (is_matched and weights.qparams) or open_axes(new.result) > 1 or -1 in (source.shape_signature or ())[-2:]:
        return False
    shape = (count, *weights.shape[-2:])
    qparams = weights.qparams
    if qparams.per_channel:
        qparams = QParams(qparams.scale, qparams.zero_point, qparams.axis + 3 - len(weights.shape))
    data = Reshaped(weights.dense, shape)
    joined = new.variant(weights, "joined", shape=shape, shape_signature=None, data=data, qparams=qparams)
    matrices = new.reshape(source.id, new.rows(source, *source.shape[-2:]), free_axis=0)
    product = new.rows(new.result, *new.result.shape[-2:])
    new.keep(new.origin, {0: matrices.id, 1: joined}, outputs=(product,))
    new.reshape(product, new.result.id, free_axis=0)
    return True


def unpack_as_image(new: Rewriter) -> bool:
    """Dequantize each of an op's constants of 2 or 3 axes with 4, and give it its shape back by a RESHAPE."""
    inputs = {}
    for position, (read, stored) in enumerate(zip(new.kernel.inputs, new.kernel.stored, strict=True)):
        if read and stored and read is not stored and stored.is_quantized and len(stored.shape) in (2, 3):
            image = new.dequantize(new.with_unit_axes(stored, 1, 4 - len(stored.shape)))
            inputs[position] = new.reshape(image, new.like(read)).id
    new.keep(new.origin, inputs)
    return bool(inputs)


def split_groups(new: Rewriter) -> bool:
    """Write a grouped CONV_2D as one for each group, between slices and a CONCATENATION."""
    op = new.origin
    groups = FACTS["groups"](new.kernel) or 1
    weights = new.kernel.weights
    bias = new.kernel.bias
    if groups == 1 or not (weights and weights.dense and bias and bias.dense):
        return False
    units, _, _, depth = weights.shape
    parts = []
    for group in range(groups):
        share = group * units // groups, (group + 1) * units // groups
        source = new.cut(new.source.id, new.resized(new.source, 3, depth), {3: (group * depth, depth)})
        operands = [source.id]
        for position, constant in ((1, weights), (2, bias)):
            rows = _rows_of(new, constant, *share)
            operands.append(rows if op.inputs[position] == constant.id else new.dequantize(rows))
        parts.append(new.resized(new.result, 3, units // groups))
        new.emit(op.kind, operands, parts[-1], options=op.options, version=op.version)
    new.add("CONCATENATION", parts, new.result.id, schema.ConcatenationOptionsT(3))
    return True


def _rows_of(new: Rewriter, constant: Tensor, start: int, stop: int) -> int:
    assert constant.dense
    data = InMemory(constant.dense.rows(start, stop).copy(), constant.dense.dtype)
    qparams = constant.qparams
    if qparams and qparams.per_channel and qparams.axis == 0:
        qparams = QParams(qparams.scale[start:stop], qparams.zero_point[start:stop])
    return new.edit.add_tensor("part", constant.dtype, data.shape, data=data, qparams=qparams)
