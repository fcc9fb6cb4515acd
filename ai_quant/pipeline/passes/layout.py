"""Clear away the pads, transposes and empty masks that converters from PyTorch leave behind."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.activations import rectifies
from ai_quant.litert.ops.effects import is_pure
from ai_quant.litert.ops.moves import MOST_TRACED_VALUES, moved
from ai_quant.litert.ops.window import Window
from ai_quant.numerics.affine import FLOAT_MAX
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.passes.dead_ops import drop_dead_ops

MayChange = Callable[[Op], bool]

_MOST_MASK_OPS = 16


def simplify_pads(graph: Graph, may_change: MayChange, overridden: Collection[str]) -> Graph:
    """Fold each pad into the window op that reads it, or else pad a max pool's rectified input with plain zeros."""
    edit = Edit(graph)
    for pad in graph.ops("PAD", "PADV2"):
        reader = graph.sole_consumer(pad.outputs[0])
        if not reader or reader.input(0) != pad.outputs[0] or graph.tensors[pad.outputs[0]].label in overridden:
            continue
        if not (may_change(pad) and may_change(reader) and _is_neutral(graph, pad, reader)):
            continue
        if _is_same_padding(graph, pad, reader):
            folded = replace(reader, inputs=(pad.inputs[0], *reader.inputs[1:]))
            edit.absorb(
                pad, folded.with_options(padding=schema.Padding.SAME), f"folded into the {reader.kind} after it"
            )
        elif pad.kind == "PADV2" and _is_rectified(graph, pad.inputs[0]):
            # XNNPACK takes no PADV2, and no value under zero can win here.
            plain = replace(pad, kind="PAD", inputs=pad.inputs[:2], options=schema.PadOptionsT(), version=1)
            edit.replace_op(pad, [plain], "written as a PAD, as its input has no negative value")
    return edit.finish_if_changed()


def _is_rectified(graph: Graph, tensor: int) -> bool:
    producer = graph.producers.get(tensor)
    return producer is not None and rectifies(producer)


def _is_neutral(graph: Graph, pad: Op, reader: Op) -> bool:
    """Tell whether the reader is a window op to which the padding is as good as absent."""
    if reader.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return pad.kind == "PAD"
    if reader.kind != "MAX_POOL_2D" or pad.kind != "PADV2":
        return False
    fill = graph.constant(pad.input(2))
    return fill is not None and fill.bounds()[1] <= -FLOAT_MAX


def _is_same_padding(graph: Graph, pad: Op, reader: Op) -> bool:
    """Tell whether the pad adds just what the reader's SAME would."""
    source = graph.tensors[pad.inputs[0]]
    padding = graph.constant(pad.inputs[1])
    window = Window.of(graph, reader)
    is_static = len(source.shape) == 4 and -1 not in source.stated_shape[1:]
    if not (padding and window and is_static) or window.is_same:
        return False
    return padding.values().tolist() == replace(window, is_same=True).padding(source.shape)


def drop_empty_masks(
    graph: Graph, ranges: Mapping[str, Range], may_change: MayChange, overridden: Collection[str]
) -> Graph:
    """Write each sum with zeros that no input affects as a RESHAPE. Attention without a mask often has one."""
    edit = Edit(graph)
    for op in graph.ops("ADD"):
        result = graph.tensors[op.outputs[0]]
        masks = [i for i in op.inputs if ranges.get(graph.tensors[i].label) == (0, 0) and _is_fixed(graph, i)]
        kept = [i for i in op.inputs if i not in masks and graph.tensors[i].size == result.size]
        is_plain = may_change(op) and not op.fused_activation and result.label not in overridden
        if masks and kept and is_plain and not result.open_axes:
            _write_reshape(edit, op, kept[0], "it only adds zeros")
    changed = edit.finish_if_changed()
    return graph if changed is graph else drop_dead_ops(changed)


def _write_reshape(edit: Edit, op: Op, source: int, why: str) -> None:
    """Put a RESHAPE of `source` in the op's place. It takes the op's id, and so its row in `explain`."""
    shape = np.array(edit.tensors[op.outputs[0]].shape, np.int32)
    reshape = edit.emit(op, "RESHAPE", [source, shape], op.outputs)
    edit.replace_op(op, [replace(reshape, id=op.id, made_from=op.made_from)], why)


def _is_fixed(graph: Graph, tensor: int) -> bool:
    """Tell whether a few plain ops compute the tensor from constants alone."""
    ops = list(islice(graph.upstream([tensor]), _MOST_MASK_OPS + 1))
    return len(ops) <= _MOST_MASK_OPS and all(not op.is_boundary and is_pure(graph, op) for op in ops)


def collapse_transposes(graph: Graph, may_change: MayChange, overridden: Collection[str]) -> Graph:
    """Replace each run of reshapes and transposes that leaves the values in their order with one RESHAPE."""
    edit = Edit(graph)
    done: set[int] = set()
    for first in graph.ops("TRANSPOSE"):
        if first.id in done:
            continue
        run = _orderly_run(graph, first, may_change)
        if not run or any(graph.tensors[op.outputs[0]].label in overridden for op in run[:-1]):
            continue
        done.update(op.id for op in run)
        _write_reshape(edit, run[-1], first.inputs[0], "written as a RESHAPE")
        for op in run[:-1]:
            edit.remove_op(op, "dropped: a later TRANSPOSE undoes it")
    return edit.finish_if_changed()


def _orderly_run(graph: Graph, first: Op, may_change: MayChange) -> list[Op]:
    """Return the shortest run of two or more ops from `first` after which the values are in their old order."""
    source = graph.tensors[first.inputs[0]]
    run = [first]
    while reader := graph.sole_consumer(run[-1].outputs[0], "RESHAPE", "TRANSPOSE"):
        run.append(reader)
    if sum(op.kind == "TRANSPOSE" for op in run) < 2 or not 0 < source.size <= MOST_TRACED_VALUES:
        return []
    places = np.arange(source.size, dtype=np.int32).reshape(source.shape)
    for count, op in enumerate(run, 1):
        is_static = not any(graph.tensors[i].open_axes for i in (op.inputs[0], op.outputs[0]))
        after = moved(graph, op, places) if is_static and graph.constant(op.input(1)) and may_change(op) else None
        if after is None:
            break
        places = after
        if count > 1 and op.kind == "TRANSPOSE" and (np.diff(places.reshape(-1)) == 1).all():
            return run[:count]
    return []
