"""What a model's outputs stand for: stated by the user, or recognized where the graph leaves no doubt."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from ai_quant.errors import DataError, suggest
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.ops.table import OPS

CLASSES, EMBEDDING, MASK, KEYPOINTS, VALUES = "classes", "embedding", "mask", "keypoints", "values"
BOXES, CENTRED_BOXES, BOX_SCORES, DETECTIONS = "boxes", "centred_boxes", "box_scores", "detections"
KINDS = (CLASSES, EMBEDDING, MASK, KEYPOINTS, BOXES, CENTRED_BOXES, BOX_SCORES, DETECTIONS, VALUES)
ALL_OUTPUTS = "*"

# A kind, or a user's function from the float and the quantized output of one sample to an error from 0 up.
OutputKind = str | Callable[[Any, Any], float]

_MIN_MASK_SIDE = 16
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


def stated_kinds(graph: Graph, stated: Mapping[str, OutputKind]) -> dict[tuple[str, str], OutputKind]:
    """Return the kinds that the user gives, by signature key and output name. Raises `DataError` for a wrong name."""
    names = {(entry.key, name): (name, f"{entry.key}/{name}") for entry in graph.entry_points for name in entry.outputs}
    known = [name for both in names.values() for name in both]
    for name in stated.keys() - {*known, ALL_OUTPUTS}:
        raise DataError(f'{graph.source}: it has no output "{name}" to state a task for; {suggest(name, known[::2])}')
    kinds = {}
    for output, (short, qualified) in names.items():
        kind = stated.get(qualified) or stated.get(short) or stated.get(ALL_OUTPUTS)
        if kind:
            kinds[output] = kind
    return kinds


def output_kinds(graph: Graph, stated: Mapping[str, OutputKind]) -> dict[tuple[str, str], OutputKind]:
    """Return the kind of every output: the stated one, or else the recognized one, or else `VALUES`."""
    kinds: dict[tuple[str, str], OutputKind] = {}
    for entry in graph.entry_points:
        for name, tensor in entry.outputs.items():
            kinds[entry.key, name] = _recognized(graph, name, graph.tensors[tensor], len(entry.outputs) == 1)
    return kinds | stated_kinds(graph, stated)


def _recognized(graph: Graph, name: str, tensor: Tensor, is_only_output: bool) -> str:
    shape = tensor.shape
    if not (shape and (tensor.is_float or tensor.is_quantized)):
        return VALUES
    words = f"{name} {tensor.name.rpartition('/')[2]}".lower()
    maker = _maker(graph, tensor.id)
    is_one_row = math.prod(shape[1:]) == shape[-1] > 1
    is_picture = len(shape) == 4 and min(shape[1:3]) >= _MIN_MASK_SIDE
    if is_picture and (
        maker == "SOFTMAX" or (maker == "LOGISTIC" and shape[3] == 1) or re.search("mask|segment", words)
    ):
        return MASK
    if is_one_row and (maker == "L2_NORMALIZATION" or "embed" in words):
        return EMBEDDING
    if len(shape) > 2 and shape[-1] in (2, 3) and re.search("keypoint|landmark", words):
        return KEYPOINTS
    if shape[-1] > 1 and (maker in ("SOFTMAX", "LOG_SOFTMAX") or "logit" in words):
        return CLASSES
    # A network that ends in one row of scores is a classifier, unless it gives back its input, as autoencoders do.
    sizes = [graph.tensors[i].size for entry in graph.entry_points for i in entry.inputs.values()]
    if is_only_output and is_one_row and maker == "FULLY_CONNECTED" and tensor.size not in sizes:
        return CLASSES
    return VALUES


def _maker(graph: Graph, tensor: int) -> str:
    """Return the kind of the op that computes a tensor, seen through those that only move or convert it."""

    def only_passes(op: Op) -> bool:
        is_moving = op.kind in OPS and OPS[op.kind].keeps_values and op.kind != "CONCATENATION"
        return is_moving or op.kind in _CONVERSIONS

    return next((op.kind for op in graph.upstream([tensor], through=only_passes) if not only_passes(op)), "")
