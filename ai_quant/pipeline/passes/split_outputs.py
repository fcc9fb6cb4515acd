"""Split an output that packs unlike ranges, such as boxes in pixels with scores, to give each part its own scale."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ai_quant.errors import PlanError
from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import PART, Graph, Op
from ai_quant.pipeline.calibration.statistics import Range, Statistics

_UNLIKE = 8.0  # the ratio of two ranges' widths at which the narrower loses three bits


def split_outputs(graph: Graph, statistics: Statistics, state: StatePairs) -> tuple[Graph, Statistics]:
    """Put the parts of each such CONCATENATION in its place among the outputs, named NAME:part0 and so on."""
    edit = Edit(graph)
    ranges = dict(statistics.ranges)
    fed_back = {own.outputs[name] for own in graph.entry_points for name in state.get(own.key, {}).values()}
    parts: dict[int, list[int]] = {}
    for op in graph.ops("CONCATENATION"):
        is_output = any(op.outputs[0] in own.outputs.values() for own in graph.entry_points)
        if is_output and graph.sole_consumer(op.outputs[0]) and op.outputs[0] not in fed_back:
            runs = _runs_of_like_ranges(graph, op, ranges)
            if len(runs) > 1:
                joins = [_join(edit, op, number, run, ranges) for number, run in enumerate(runs)]
                edit.replace_op(op, [replace(joins[0], id=op.id, made_from=op.made_from), *joins[1:]], "it is split")
                parts[op.outputs[0]] = [join.outputs[0] for join in joins]
    if not parts:
        raise PlanError(f"{graph.source}: no output is a CONCATENATION of unlike ranges; leave --split-outputs out")
    for subgraph in graph.subgraphs:
        edit.set_subgraph(
            replace(subgraph, outputs=tuple(i for old in subgraph.outputs for i in parts.get(old, [old])))
        )
    for number, signature in enumerate(graph.signatures):
        outputs = {name: i for name, i in signature.outputs.items() if i not in parts}
        for name, old in signature.outputs.items():
            outputs |= {f"{name}{PART}{place}": i for place, i in enumerate(parts.get(old, ()))}
        edit.signatures[number] = replace(signature, outputs=outputs)
    return edit.finish(), statistics.with_ranges(ranges)


def _runs_of_like_ranges(graph: Graph, op: Op, ranges: Mapping[str, Range]) -> list[list[int]]:
    runs: list[list[int]] = []
    widths: list[float] = []  # of the last run
    for tensor in map(graph.tensors.__getitem__, op.inputs):
        if tensor.label not in ranges:
            return []
        low, high = ranges[tensor.label]
        width = max(high, 0) - min(low, 0)
        if not runs or max(*widths, width) > _UNLIKE * min(*widths, width):
            runs.append([])
            widths = []
        runs[-1].append(tensor.id)
        widths.append(width)
    return runs


def _join(edit: Edit, op: Op, number: int, run: list[int], ranges: dict[str, Range]) -> Op:
    """Return the op that makes one part, and add that part's range. A lone input is copied, as it may have readers."""
    whole = edit.tensors[op.outputs[0]]
    inputs = [edit.tensors[i] for i in run]
    axis = op.option("axis") % len(whole.shape)
    shape, stated = list(whole.shape), list(whole.stated_shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in inputs)
    stated[axis] = shape[axis] if all(tensor.stated_shape[axis] > 0 for tensor in inputs) else -1
    part = edit.copy_tensor(whole, "part", shape=tuple(shape), shape_signature=whole.shape_signature and tuple(stated))
    label = f"{whole.label}{PART}{number}"
    edit.change_tensor(part, name=label, label=label)
    lows, highs = zip(*(ranges[tensor.label] for tensor in inputs), strict=True)
    ranges[label] = min(lows), max(highs)
    if len(run) == 1 and stated.count(-1) < 2:
        return edit.emit(op, "RESHAPE", [run[0], np.array(stated, np.int32)], [part])
    return edit.emit(op, op.kind, run, [part], options=op.options, version=op.version)
