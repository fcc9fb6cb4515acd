"""Tell what a signature's outputs are: as the user states, or by the graph and by the float model's first answers."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ai_quant.data.augmentation import picture_axes
from ai_quant.evaluation.logits import PROBABILITIES, kind_of_scores, token_input
from ai_quant.evaluation.tasks.boxes import FinalRows, Layout, Queries, SeparateOutputs, YoloRows, candidate_rows
from ai_quant.evaluation.tasks.classes import Classes, Ids, Scores
from ai_quant.evaluation.tasks.detections import Anchors, BoxesAlone, Detections
from ai_quant.evaluation.tasks.geometry import Embedding, Keypoints
from ai_quant.evaluation.tasks.masks import Mask
from ai_quant.evaluation.tasks.task import Task
from ai_quant.evaluation.tasks.tokens import Tokens
from ai_quant.evaluation.tasks.values import Reconstruction, Rows, UsersError
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.ops import output_kinds as kinds
from ai_quant.litert.ops.output_kinds import OutputKind, has_varying_rows, maker_of

PILOT_SAMPLES = 16  # whose float outputs are looked at
_MIN_MASK_SIDE = 16
_FEWEST_CANDIDATES = 100  # of a detector before suppression
_FEWEST_POINTS = 5
_FEWEST_FEATURES = 64  # of an embedding
_MANY_CLASSES = 20
_FEWEST_ROWS = 8  # that tell logits from other values
# The best of a classifier's logits lies this much further out than the largest of as many normal values.
_LEAD = 1.15
_EVEN_SUM = 0.3  # training leaves the sum of a few logits alone, so it varies under this share of what chance gives


@dataclass(frozen=True, eq=False)
class Output:
    """One output, with the float model's values for the first samples."""

    graph: Graph
    name: str
    tensor: int
    values: Sequence[np.ndarray]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return max((values.shape for values in self.values), key=math.prod)

    @cached_property
    def maker(self) -> str:
        return maker_of(self.graph, self.tensor)

    @cached_property
    def words(self) -> str:
        return f"{self.name} {self.graph.tensors[self.tensor].name.rpartition('/')[2]}".lower()

    @cached_property
    def flat(self) -> np.ndarray:
        return np.concatenate([values.ravel() for values in self.values[:4]])

    @cached_property
    def rows(self) -> np.ndarray:
        """The rows along the last axis, of the samples that have the usual width."""
        width = self.shape[-1] if self.shape else 1
        return np.concatenate(
            [own.reshape(-1, max(width, 1)) for own in self.values if own.shape[-1:] == self.shape[-1:]]
        )

    @property
    def is_float(self) -> bool:
        return self.values[0].dtype.kind == "f"

    @property
    def is_one_row(self) -> bool:
        return bool(self.shape) and math.prod(self.shape[1:] or self.shape) == self.shape[-1]

    @cached_property
    def is_share(self) -> bool:
        """Whether all values are from 0 to 1."""
        return self.is_float and _are_shares(self.flat)

    @property
    def is_whole(self) -> bool:
        return not self.is_float or not np.any(self.flat % 1)

    @property
    def threshold(self) -> float:
        return 0.5 if self.is_share else 0.0

    @property
    def has_varying_rows(self) -> bool:
        return has_varying_rows(self.graph, self.tensor)


def recognize(
    graph: Graph, signature: Signature, pilot: Sequence[tuple[Feed, Feed]], stated: Mapping[str, OutputKind]
) -> list[Task]:
    """Return the tasks of a signature, from the inputs and float outputs of some samples. Other outputs are values."""
    names = [name for name in signature.outputs if all(name in outputs for _, outputs in pilot)]
    outputs = [Output(graph, name, signature.outputs[name], [own[name] for _, own in pilot]) for name in names]
    outputs = [output for output in outputs if output.values[0].dtype.kind in "biuf"]
    free = [output for output in outputs if output.name not in stated]
    tasks = list(_detectors(outputs, free, stated))
    taken = {name for task in tasks for name in task.outputs}
    for output in outputs:
        if output.name in taken:
            continue
        tokens = output.is_float and output.name not in stated and token_input(graph, signature, output.name)
        if tokens:
            tasks.append(Tokens((output.name,), tokens))
        else:
            kind = stated.get(output.name) or _kind_of(output, [inputs for inputs, _ in pilot], outputs)
            if task := _task_of(output, kind, [inputs for inputs, _ in pilot]):
                tasks.append(task)
    return tasks


def _task_of(output: Output, kind: OutputKind, inputs: Sequence[Feed]) -> Task | None:
    names = (output.name,)
    if not isinstance(kind, str):
        return UsersError(names, kind)
    if kind == kinds.DETECTIONS:
        return Detections(_row_layout(output) or YoloRows(names, output.values[0].size, False))
    if kind == kinds.KEYPOINTS:
        return Keypoints(names, _point_width(output, inputs))
    if kind in (kinds.SCORES, kinds.BOX_SCORES):
        return Scores(names, output.threshold, has_background=output.maker == "SOFTMAX")
    tasks: dict[str, Task] = {
        kinds.CLASSES: Classes(names, output.is_share) if output.is_float else Ids(names),
        kinds.IDS: Ids(names, is_set=output.maker == "TOPK_V2"),
        kinds.MASK: Mask(names, output.threshold, not output.is_float or output.maker in ("ARG_MAX", "ARG_MIN")),
        kinds.EMBEDDING: Embedding(names),
        kinds.RECONSTRUCTION: Reconstruction(names),
        kinds.ROWS: Rows(names),
        kinds.BOXES: BoxesAlone(names, is_centred=False),
        kinds.CENTRED_BOXES: BoxesAlone(names, is_centred=True),
    }
    return tasks.get(kind)


def _kind_of(output: Output, inputs: Sequence[Feed], outputs: Sequence[Output]) -> str:
    is_alone = len(outputs) == 1
    shape, maker, words = output.shape, output.maker, output.words
    if output.has_varying_rows:
        return kinds.ROWS
    if not output.flat.size:
        return kinds.VALUES
    is_picture = sum(size >= _MIN_MASK_SIDE for size in shape[1:]) >= 2
    if not output.is_float or maker in ("ARG_MAX", "ARG_MIN"):
        is_named = maker in ("ARG_MAX", "ARG_MIN", "TOPK_V2") or len(np.unique(output.flat)) <= 2
        if is_picture:
            return kinds.MASK if is_named else kinds.VALUES
        return kinds.IDS
    if len(shape) == 4 and is_picture and _is_mask(output):
        return kinds.MASK
    if _row_layout(output):
        return kinds.DETECTIONS
    if output.is_one_row and (maker == "L2_NORMALIZATION" or "embed" in words):
        return kinds.EMBEDDING
    has_points = len(shape) > 2 and shape[-1] in (2, 3) and re.search("keypoint|landmark", words)
    if has_points or _point_width(output, inputs):
        return kinds.KEYPOINTS
    if shape and shape[-1] > 1 and (maker in ("SOFTMAX", "LOG_SOFTMAX") or "logit" in words):
        return kinds.CLASSES
    if maker == "LOGISTIC":
        if output.is_one_row and shape[-1] == 1:
            return kinds.CLASSES
        return kinds.SCORES if _is_sparse(output.flat) else kinds.VALUES
    if is_alone and _gives_back(output, inputs):
        return kinds.RECONSTRUCTION
    if _are_world_points(output, inputs, outputs):
        return kinds.VALUES
    if output.is_one_row and shape[-1] > 1 and len(output.values) > 1:
        if kind_of_scores(output.rows) or (
            maker in ("FULLY_CONNECTED", "CONV_2D", "MEAN") and _are_logits(output.rows)
        ):
            return kinds.CLASSES
        is_signal = _has_size_of_input(output, inputs) or _is_smooth(output.rows)
        if is_alone and shape[-1] >= _FEWEST_FEATURES and not is_signal:
            return kinds.EMBEDDING
    return kinds.VALUES


def _are_shares(values: np.ndarray) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1)


def _is_sparse(shares: np.ndarray) -> bool:
    """Tell whether few of these scores are high, as those of things that are rarely there."""
    return float(np.median(shares)) < 0.2


def _is_mask(output: Output) -> bool:
    has_one_channel = 1 in (output.shape[1], output.shape[3])
    is_named = bool(re.search("mask|segment", output.words))
    return output.maker == "SOFTMAX" or (output.maker == "LOGISTIC" and has_one_channel) or is_named


def _are_logits(rows: np.ndarray) -> bool:
    """Tell a classifier's logits from a regression's values or an embedding."""
    width = rows.shape[1]
    if len(rows) < _FEWEST_ROWS:
        return False
    if width < _MANY_CLASSES:
        # Rows count alike, as one far out would decide by chance.
        deviations = rows - np.median(rows, 0)
        deviations = deviations / np.maximum(np.linalg.norm(deviations, axis=1, keepdims=True), 1e-30)
        return bool(width * deviations.mean(1).var() < _EVEN_SUM * deviations.var())
    deviations = rows - rows.mean(1, keepdims=True)
    leads = deviations.max(1) / np.maximum(deviations.std(1), 1e-30)
    by_chance = math.sqrt(2 * math.log(width)) - 0.45
    # An embedding may have huge features too, but the same ones in every sample.
    return bool(leads.mean() > _LEAD * by_chance and len(set(rows.argmax(1).tolist())) > min(len(rows) // 4, 2))


def _is_smooth(rows: np.ndarray) -> bool:
    """Tell whether neighbours in a row are alike, as in a waveform or a spectrum. Features have no order."""
    deviations = rows - rows.mean(0)
    deviations -= deviations.mean(1, keepdims=True)
    return bool((deviations[:, 1:] * deviations[:, :-1]).sum() > 0.5 * np.square(deviations).sum())


def _has_size_of_input(output: Output, inputs: Sequence[Feed]) -> bool:
    return any(values.size == output.values[0].size for values in inputs[0].values())


def _gives_back(output: Output, inputs: Sequence[Feed]) -> bool:
    """Tell whether a row is a close copy of the only input. Of a picture, users want the picture and not its error."""
    if not output.is_one_row or len(inputs[0]) != 1 or len(inputs) < 2:
        return False
    sources = [next(iter(feed.values())).ravel() for feed in inputs]
    if any(source.size != values.size for source, values in zip(sources, output.values, strict=True)):
        return False
    given, copied = np.concatenate(sources), np.concatenate([values.ravel() for values in output.values])
    # An autoencoder has to pass all through a narrow layer.
    graph = output.graph
    widths = [graph.tensors[op.outputs[0]].size for op in graph.ops("FULLY_CONNECTED", "CONV_2D")]
    is_narrow = 2 * min(widths, default=math.inf) <= sources[0].size
    return is_narrow and given.dtype.kind == "f" and bool(np.square(copied - given).mean() < 0.5 * given.var())


def _point_width(output: Output, inputs: Sequence[Feed]) -> int | None:
    """Return the values to a point, if the output is points in the pixels of the input picture."""
    shapes = [values.shape for values in inputs[0].values()]
    axes = picture_axes(shapes[0]) if len(shapes) == 1 else None
    if axes is None or not output.is_float or not output.is_one_row:
        return None
    side = max(shapes[0][axis] for axis in axes)
    for width in (2, 3, 4, 5):
        if output.shape[-1] % width == 0 and output.shape[-1] >= _FEWEST_POINTS * width:
            low, middle, high = np.quantile(output.rows.reshape(-1, width), [0.1, 0.5, 0.9], axis=0) / side
            is_place = (low > 0.02) & (middle > 0.25) & (middle < 0.9) & (high < 2)
            if is_place.tolist() == [True, True] + [False] * (width - 2):
                return width
    return None


def _are_world_points(output: Output, inputs: Sequence[Feed], outputs: Sequence[Output]) -> bool:
    """Tell whether a row has three values for each point of another output. The far points would pass for logits."""
    widths = ((own, _point_width(own, inputs)) for own in outputs if own is not output)
    return output.is_one_row and any(width and 3 * own.shape[-1] == width * output.shape[-1] for own, width in widths)


def _row_layout(output: Output) -> Layout | None:
    """Return the layout of one output that holds boxes with their scores, if it does."""
    shape, names = output.shape, (output.name,)
    if len(shape) not in (2, 3) or not output.is_float or not output.flat.size:
        return None
    if shape[-1] == 6 and (shape[-2] > 1 or output.has_varying_rows):
        rows = output.rows
        if _are_corners(rows) and _are_shares(rows[:, 4]) and not np.any(rows[:, 5] % 1) and np.any(rows[:, 4] % 1):
            return FinalRows(names)
    if len(shape) != 3 or min(shape[1:]) < 5 or max(shape[1:]) < _FEWEST_CANDIDATES:
        return None
    rows = np.concatenate([candidate_rows(values) for values in output.values[:2]])
    is_share = (rows[:, 4:].min(0) >= 0) & (rows[:, 4:].max(0) <= 1)
    # A keypoint's coordinates may be shares too, but they are seldom small.
    typical = np.median(rows[:: max(len(rows) // 1000, 1), 4:], 0)
    if (
        not is_share[0]
        or typical[0] > 0.1
        or rows[:, :4].min() < -0.1 * rows[:, :4].max()
        or np.median(rows[:, :2]) < 0.2
    ):
        return None
    count = int(np.append(is_share, False).argmin())
    best_class = np.median(rows[:, 5 : 4 + count].max(1)) if count > 1 else 0
    if shape[1] > shape[2] and best_class > max(10 * typical[0], 0.05):
        return YoloRows(names, count, has_objectness=True)
    return YoloRows(names, int(np.append(is_share & (typical < 0.1), False).argmin()), has_objectness=False)


def _are_corners(rows: np.ndarray) -> bool:
    return bool(len(rows)) and float(np.mean((rows[:, 2:4] >= rows[:, :2]).all(1))) > 0.98


def _detectors(outputs: Sequence[Output], free: Sequence[Output], stated: Mapping[str, OutputKind]) -> Iterator[Task]:
    """Yield the tasks that read an output of boxes together with one of scores."""
    box_kinds = (kinds.BOXES, kinds.CENTRED_BOXES)
    told = [output for output in outputs if stated.get(output.name) == kinds.BOX_SCORES]
    for boxes in outputs:
        kind = stated.get(boxes.name)
        if kind not in (*box_kinds, None) or not boxes.is_float or len(boxes.shape) < 2 or boxes.shape[-1] < 4:
            continue
        is_decoded = kind in box_kinds or (boxes.shape[-1] == 4 and (boxes.is_share or _are_corners(boxes.rows)))
        others = [own for own in free if own is not boxes and _has_rows_of(own, boxes)]
        classes = next(
            (own for own in others if own.flat.size * boxes.shape[-1] == boxes.flat.size and own.is_whole), None
        )
        scored = told or [own for own in others if own is not classes and _may_score(own, boxes, is_decoded)]
        if not scored:
            continue
        scores = scored[0]
        if not is_decoded:  # offsets from anchors, which the file does not hold
            yield Anchors((scores.name, boxes.name), scores.threshold, has_background=scores.maker == "SOFTMAX")
            return
        names = (boxes.name, scores.name, *([classes.name] if classes else []))
        is_centred = kind == kinds.CENTRED_BOXES if kind else not _are_corners(boxes.rows)
        if _ends_with_no_object(scores):
            yield Detections(Queries(names, is_centred, not scores.is_share))
        else:
            count = [own.name for own in free if own.name not in names and own.values[0].size == 1 and own.is_whole]
            is_chosen = classes is not None or boxes.has_varying_rows or boxes.maker in ("GATHER", "GATHER_ND")
            layout = SeparateOutputs((*names, *count), is_centred, not scores.is_share, classes is not None, is_chosen)
            yield Detections(layout)
        return


def _has_rows_of(output: Output, boxes: Output) -> bool:
    pairs = zip(output.values, boxes.values, strict=True)
    has_rows = all(rows.shape[:-1] in (own.shape, own.shape[:-1]) for own, rows in pairs)
    return has_rows and (math.prod(boxes.shape[:-1]) > 1 or boxes.has_varying_rows)


def _may_score(output: Output, boxes: Output, is_decoded: bool) -> bool:
    if not output.is_float:
        return False
    if is_decoded:
        return output.is_share or _ends_with_no_object(output) or float(np.median(output.flat)) < -1
    is_background = output.maker == "SOFTMAX" and float(np.median(output.rows[:, 0])) > 0.8
    is_rare = is_background or (_is_sparse(output.flat) if output.is_share else float(np.median(output.flat)) < -1)
    return len(boxes.shape) == 3 and boxes.shape[1] >= _FEWEST_CANDIDATES and is_rare and not boxes.is_share


def _ends_with_no_object(scores: Output) -> bool:
    rows = scores.rows
    is_exclusive = not scores.is_share or kind_of_scores(rows) == PROBABILITIES
    return (
        len(scores.shape) == 3
        and rows.shape[1] > 1
        and is_exclusive
        and np.mean(rows.argmax(1) == rows.shape[1] - 1) > 0.5
    )
