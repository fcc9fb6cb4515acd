"""Move a slice up through the ops before it, so that they compute only the rows that it keeps.

A classifier reads one token of its last block. All of that block but its keys and values then runs on one row.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, REWRITTEN, Graph, Op, Tensor
from ai_quant.litert.ops.rewriter import Rewriter
from ai_quant.litert.ops.table import RESHAPES

_ELEMENTWISE = (
    *("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM", "POW", "NEG", "ABS", "SQUARE"),
    *("SQRT", "RSQRT", "EXP", "GELU", "TANH", "LOGISTIC", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH"),
)
_LEAST_PRODUCTS = 1 << 20  # fewer take no time that is worth a change of the graph


class Crop(NamedTuple):
    """The part of a tensor that is needed: a run along one axis."""

    axis: int
    start: int
    size: int


Crops = dict[int, Crop]  # by the position of an op's input; the others are needed whole


def hoist_slices(graph: Graph, may_change: Callable[[Op], bool], overridden: Collection[str]) -> Graph:
    """Crop each op whose readers all need the same part of its result, if that saves its layers much work."""
    ends = {op: found for op in graph.ops("SLICE", "STRIDED_SLICE") if may_change(op) and (found := _kept(graph, op))}
    if not ends:
        return graph
    needs: dict[Op, Crops] = {op: {0: crop} for op, crop in ends.items()}
    cropped: dict[int, Crop] = {}
    saved = 0.0
    for op in reversed(list(graph.ops())):
        if op in needs or len(op.outputs) != 1 or not may_change(op):
            continue
        result = graph.tensors[op.outputs[0]]
        uses = (
            (reader, at)
            for reader in graph.consumers(result.id)
            for at, i in enumerate(reader.inputs)
            if i == result.id
        )
        wanted = {needs.get(reader, {}).get(at) for reader, at in uses}
        crop = wanted.pop() if len(wanted) == 1 else None
        if crop and _is_plain(graph, op, overridden) and (crops := _needed(graph, op, crop)):
            needs[op], cropped[result.id] = crops, crop
            if op.kind == "FULLY_CONNECTED":
                saved += result.size * graph.tensors[op.inputs[1]].shape[-1] * (1 - crop.size / result.shape[crop.axis])
    if saved < _LEAST_PRODUCTS:
        return graph

    edit = Edit(graph)
    for tensor, crop in cropped.items():
        old = graph.tensors[tensor]
        shape = _cropped_shape(old, crop)
        edit.change_tensor(tensor, name=old.name + REWRITTEN, shape=shape, shape_signature=None)
    for op, crops in needs.items():
        new = Rewriter(edit, op)
        if op not in ends:
            with new.under_rule_of(next(iter(ends))):
                _write_cropped(new, crops, cropped)
        elif op.inputs[0] in cropped:
            new.keep(op, _bounds_from_start(new, ends[op]))
        else:
            continue
        edit.replace_op(op, new.ops)
    return edit.finish()


def _is_plain(graph: Graph, op: Op, overridden: Collection[str]) -> bool:
    tensors = [graph.tensors[i] for i in op.operands]
    return tensors[-1].is_float and not any(own.open_axes or own.label in overridden or own.sparsity for own in tensors)


def _kept(graph: Graph, op: Op) -> Crop | None:
    """Return what a slice keeps along the first axis that it shortens, unless that is the last."""
    source = graph.tensors[op.inputs[0]]
    bounds = [data.values().tolist() for data in map(graph.constant, op.inputs[1:]) if data]
    if (
        len(bounds) != len(op.inputs) - 1
        or op.option("ellipsisMask")
        or op.option("newAxisMask")
        or op.option("offset")
    ):
        return None
    for axis, (length, first, second, *strides) in enumerate(zip(source.shape[:-1], *bounds, strict=False)):
        if op.kind == "SLICE":
            kept = range(length)[first : None if second < 0 else first + second]
        elif op.option("shrinkAxisMask") >> axis & 1:
            kept = range(length)[first : first + 1 or None]
        else:
            start, stop = (
                None if op.option(mask) >> axis & 1 else at for mask, at in (("beginMask", first), ("endMask", second))
            )
            kept = range(length)[start:stop] if strides == [1] else range(length)
        if 0 < len(kept) < length:
            return Crop(axis, kept.start, len(kept))
    return None


def _bounds_from_start(new: Rewriter, crop: Crop) -> dict[int, int]:
    """Return the operands of a slice whose input has become the part that it kept along one axis."""
    changed = {}
    for position, value in ((1, 0), (2, crop.size)):
        data = new.graph.constant(new.op.inputs[position])
        assert data
        bounds = data.values().copy()
        bounds[crop.axis] = value
        changed[position] = new.constant(bounds)
    return changed


def _needed(graph: Graph, op: Op, crop: Crop) -> Crops | None:
    """Return the parts of an op's inputs that give a part of its result, or None if it is not known."""
    inputs = [graph.tensors[i].shape for i in op.inputs if i != ABSENT]
    shape = graph.tensors[op.outputs[0]].shape
    from_end = crop.axis - len(shape)
    if op.kind in _ELEMENTWISE:
        has_axis = (at for at, own in enumerate(inputs) if len(own) >= -from_end and own[from_end] > 1)
        return {at: crop._replace(axis=len(inputs[at]) + from_end) for at in has_axis}
    second = graph.constant(op.input(1))
    axes: list[int] = []
    if op.kind in RESHAPES or (op.kind == "FULLY_CONNECTED" and from_end < -1):
        source = inputs[0]
        before = math.prod(shape[: crop.axis])
        axes = [at for at, size in enumerate(source) if size == shape[crop.axis] and math.prod(source[:at]) == before]
    elif op.kind == "TRANSPOSE" and second:
        axes = [int(second.values()[crop.axis]) % len(shape)]
    elif op.kind in ("MEAN", "SUM") and second:
        reduced = () if op.option("keepDims") else (second.values().reshape(-1) % len(inputs[0])).tolist()
        axes = [[at for at in range(len(inputs[0])) if at not in reduced][crop.axis]]
    elif op.kind == "SOFTMAX" and from_end < -1:
        axes = [crop.axis]
    elif op.kind == "BATCH_MATMUL" and from_end == -2:
        axes = [len(inputs[0]) - (1 if op.option("adjX") else 2)]
    return {0: crop._replace(axis=axes[0])} if axes else None


def _write_cropped(new: Rewriter, crops: Crops, cropped: Collection[int]) -> None:
    """Write the op, after a slice of each input that is not cropped already."""
    op = new.op
    inputs = {}
    for position, crop in crops.items():
        source = new.graph.tensors[op.inputs[position]]
        if source.dense:
            part = source.dense.values().take(range(crop.start, crop.start + crop.size), crop.axis)
            inputs[position] = new.constant(part)
        elif source.id not in cropped:
            part_id = new.like(source, _cropped_shape(source, crop))
            inputs[position] = new.cut(source.id, part_id, {crop.axis: (crop.start, crop.size)})
    if op.kind in RESHAPES:
        sizes = np.array(new.result.shape, np.int32)
        if op.kind == "RESHAPE" and (stated := new.graph.constant(op.input(1))) and stated.size == sizes.size:
            sizes[stated.values().reshape(-1) < 0] = -1  # as users resize a batch that the file calls fixed
        shape = new.constant(sizes)
        new.ops.append(replace(op, kind="RESHAPE", inputs=(inputs.get(0, op.inputs[0]), shape), options=None))
    else:
        new.keep(op, inputs)


def _cropped_shape(tensor: Tensor, crop: Crop) -> tuple[int, ...]:
    return (*tensor.shape[: crop.axis], crop.size, *tensor.shape[crop.axis + 1 :])
