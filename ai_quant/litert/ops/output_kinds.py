"""What a model's outputs may stand for, what the user says of them, and what the graph tells."""

from collections.abc import Callable, Mapping
from typing import Any

from ai_quant.errors import DataError, suggest
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.table import OPS

CLASSES, EMBEDDING, MASK, KEYPOINTS, VALUES = "classes", "embedding", "mask", "keypoints", "values"
BOXES, CENTRED_BOXES, BOX_SCORES, DETECTIONS = "boxes", "centred_boxes", "box_scores", "detections"
SCORES, IDS, RECONSTRUCTION, ROWS, UNUSED = "scores", "ids", "reconstruction", "rows", "unused"
KINDS = (
    *(CLASSES, SCORES, IDS, EMBEDDING, MASK, KEYPOINTS, BOXES, CENTRED_BOXES, BOX_SCORES, DETECTIONS),
    *(RECONSTRUCTION, ROWS, VALUES, UNUSED),
)
ALL_OUTPUTS = "*"

# A kind, or a user's function from the float and the quantized output of one sample to an error from 0 up.
OutputKind = str | Callable[[Any, Any], float]

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST")
_CHOOSERS = ("WHERE", "UNIQUE", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")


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


def has_varying_rows(graph: Graph, tensor: int) -> bool:
    """Tell whether the length of an output follows from values, as that of the boxes which pass a threshold does."""
    is_open = -1 in (graph.tensors[tensor].shape_signature or ()) or not graph.tensors[tensor].size
    choosers = (op for op in graph.upstream([tensor]) if op.kind in _CHOOSERS)
    return is_open and any(choosers)


def maker_of(graph: Graph, tensor: int) -> str:
    """Return the kind of the op that computes a tensor, seen through those that only move or convert it."""

    def only_passes(op: Op) -> bool:
        is_moving = op.kind in OPS and OPS[op.kind].keeps_values and op.kind != "CONCATENATION"
        return is_moving or op.kind in _CONVERSIONS

    return next((op.kind for op in graph.upstream([tensor], through=only_passes) if not only_passes(op)), "")
