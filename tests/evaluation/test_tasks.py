"""Task metrics, against figures worked out by hand."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import DataError
from ai_quant.evaluation.tasks.meter import TaskMeter
from ai_quant.evaluation.tasks.recognition import _are_logits
from ai_quant.litert.model.reader import read_model
from tests.support.nets import Net, two_layers

STATIC = "static_wi8_ai8"


def tasks_of(pairs, kinds=None, inputs=None):
    """The figures of a model of plain outputs, from made-up pairs of the float and the quantized model's."""
    net = Net()
    x = net.feed("x", (1, 4))
    graph = read_model(net.model(**{name: net.dense(x) for name in pairs[0][0]}))
    meter = TaskMeter(graph, {}, {("serving_default", name): kind for name, kind in (kinds or {}).items()})
    for number, sides in enumerate(pairs):
        feed = {"x": np.zeros((1, 4), np.float32) if inputs is None else inputs[number]}
        meter.add(
            *({name: typed(values) for name, values in side.items()} for side in sides), ("serving_default", feed)
        )
    return [output.task for output in meter.figures().values() if output.leads_task]


def typed(values):
    return values if isinstance(values, np.ndarray) and values.dtype == np.int32 else np.float32(values)


def figures(kinds, *pairs):
    return tasks_of(pairs, kinds)[0].figures


def of_one(kind, *pairs):
    return figures({"y": kind}, *(({"y": expected}, {"y": actual}) for expected, actual in pairs))


def test_classes():
    falling = [[7, 6, 5, 4, 3, 2, 1, 0]]
    found = of_one("classes", (falling, falling), (falling, [[5.5, *falling[0][1:]]]), (falling, [[0] * 7 + [1]]))
    assert (found["top1_agreement"], found["top5_agreement"]) == pytest.approx((1 / 3, 2 / 3), abs=1e-5)
    assert of_one("classes", ([[0.5, 0.5]], [[0.25, 0.75]]))["kl_divergence"] == pytest.approx(
        0.5 * np.log(4 / 3), abs=1e-5
    )


def test_embeddings_masks_and_keypoints():
    assert of_one("embedding", ([[1, 0]], [[3, 3]]))["cosine"] == pytest.approx(0.5**0.5, abs=1e-5)
    assert of_one("mask", ([[0.9, 0.8, 0.1, 0]], [[0.9, 0.2, 0.7, 0]]))["mask_iou"] == pytest.approx(1 / 3, abs=1e-5)
    two_classes = np.eye(2)[np.array([[[0, 0, 0], [1, 1, 1], [1, 1, 1]]])]
    assert of_one("mask", (two_classes, np.eye(2)[np.ones((1, 3, 3), int)]))["mask_iou"] == pytest.approx(
        2 / 3, abs=1e-5
    )
    found = of_one("keypoints", ([[[0, 0, 9], [10, 0, 9]]], [[[3, 4, 0], [10, 0, 0]]]))
    assert found == {"keypoint_distance": 2.5, "relative_distance": 0.5}


BOXES = [[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 7, 7], [9, 9, 10, 10]]
SHARES = ("recall", "precision", "box_iou", "map")


def test_boxes_with_scores():
    def found(boxes, scores):
        sides = {"b": [BOXES], "s": [[0.9, 0.8, 0.7, 0.01]]}, {"b": [boxes], "s": [scores]}
        return figures({"b": "boxes", "s": "box_scores"}, sides)

    assert found(BOXES, [0.9, 0.8, 0.7, 0.01]) == {**dict.fromkeys(SHARES, 1), "score_shift": 0}
    assert [found(BOXES, [0.9, 0.8, 0.01, 0.01])[name] for name in SHARES] == [0.5, 1, 1, 0.5]
    # A false box outranks the second true one, so precision is 2/3 where recall reaches 1.
    assert found(BOXES, [0.9, 0.1, 0.5, 0.6])["map"] == pytest.approx((1 + 2 / 3) / 2, abs=1e-5)
    assert found([*BOXES[:2], [5, 5, 7, 6.5], BOXES[3]], [0.9, 0.8, 0.7, 0])["box_iou"] == pytest.approx(0.875)


def test_boxes_alone_and_yolo_rows():
    assert of_one("centred_boxes", ([[1, 1, 2, 2]], [[2, 1, 2, 2]]))["box_iou"] == pytest.approx(1 / 3, abs=1e-5)
    rows = np.zeros((1, 6, 20))
    rows[0, :, 3] = 4, 4, 2, 2, 0.9, 0.1
    other_class = rows[:, [0, 1, 2, 3, 5, 4]]
    assert of_one("detections", (rows, rows))["map"] == 1 and of_one("detections", (rows, other_class))["map"] == 0


@pytest.mark.parametrize("kind", ["boxes", "detections", "keypoints"])
def test_a_kind_that_the_shape_rules_out_is_refused(kind):
    with pytest.raises(DataError, match=r"has the shape \[1, 1\]"):
        of_one(kind, ([[1]], [[1]]))


def test_only_safe_kinds_are_recognized():
    net = Net()
    image = net.conv(net.feed("x", (1, 16, 16, 3)), 8)
    row = net.dense(net.reshape(image, 1, -1), 10)
    outputs = {
        "a": net.softmax(row),
        "b": net.op("L2_NORMALIZATION", row),
        "c": net.op("LOGISTIC", net.conv(image, 1)),
        "landmarks": net.reshape(image, 1, -1, 2),
        "regressors": net.reshape(image, 1, -1, 16),
        "d": net.dense(row, 4),
    }
    model = net.model(**outputs)
    comparison = ai_quant.compare(model, ai_quant.quantize(model, "fp16"), net.data, layers=False)
    kinds = {name: task.kind for name, task in comparison.measurement.tasks.items()}
    assert kinds == {"a": "classes", "b": "embedding", "c": "mask", "landmarks": "keypoints"}
    assert [name for name, output in comparison.outputs.items() if output.top1_agreement is not None] == ["a"]
    assert "mask IoU" in repr(comparison) and comparison.to_json()["tasks"]["b"]["cosine"] > 0.99


def detector(layout, rng, dimming=1.0):
    """The outputs for one picture of ten objects, with scores from 0.05 to 0.95 times `dimming`."""
    corners = np.tile(np.arange(1, 11)[:, None] / 12, 4) + np.array([0, 0, 0.05, 0.05])
    centred = np.hstack([corners[:, :2] + 0.025, np.full((10, 2), 0.05)])
    scores, classes, order = dimming * (np.arange(10) / 10 + 0.06), np.arange(10) % 3, rng.permutation(10)
    by_class = np.eye(3)[classes]
    empty = np.hstack([np.tile([0.5, 0.5, 0.1, 0.1], (200, 1)), np.full((200, 1), 1e-3)])
    if layout == "YOLOv5":
        rows = np.hstack([centred, scores[:, None], by_class])
        return {"y": np.vstack([rows, np.hstack([empty, np.full((200, 3), 0.3)])])[None]}
    if layout == "YOLOv8":
        rows = np.hstack([centred, by_class * scores[:, None]])
        return {"y": np.vstack([rows, empty[:, [0, 1, 2, 3, 4, 4, 4]]]).T[None]}
    if layout == "YOLO after NMS":
        return {"y": np.column_stack([corners, scores, classes])[order][None]}
    if layout == "SSD":
        return {"a": corners[order][None], "b": classes[order][None], "c": scores[order][None], "d": [10]}
    chances = np.vstack([np.column_stack([by_class * scores[:, None], 1 - scores]), np.tile([0, 0, 0, 1], (200, 1))])
    return {"a": np.vstack([centred, empty[:, :4]])[None], "b": np.log(chances + 1e-6)[None]}


@pytest.mark.parametrize(
    ("layout", "recall"),
    [("YOLOv5", 6 / 8), ("YOLOv8", 6 / 8), ("YOLO after NMS", 6 / 8), ("SSD", 5 / 7), ("DETR", 2 / 3)],
)
def test_detectors_are_recognized_and_only_the_boxes_that_pass_count(layout, recall):
    rng = np.random.default_rng(0)
    for dimming, wanted in ((1, 1), (0.6, recall)):
        (task,) = tasks_of([(detector(layout, rng), detector(layout, rng, dimming)) for _ in range(4)])
        assert task.kind == "detections" and task.figures["recall"] == pytest.approx(wanted)
        assert task.figures["precision"] > 0.99 and (task.figures["score_shift"] < -0.1) == (dimming < 1)


def test_only_the_offsets_of_anchors_that_pass_count():
    rng = np.random.default_rng(0)
    scores = np.where(np.arange(200) < 5, 3.5, -5.5).reshape(1, 200, 1)
    offsets = rng.normal(size=(1, 200, 16))
    for moved, points in ((slice(5, None), 0), (slice(5), 25)):
        other = offsets.copy()
        other[:, moved] *= 1.5
        (task,) = tasks_of([({"a": offsets, "b": scores}, {"a": other, "b": scores})] * 4)
        assert [loss.points for loss in task.losses] == pytest.approx([0, points])


def test_ids_count_by_agreement_however_far_apart():
    wanted = np.arange(100, dtype=np.int32)[None]
    (task,) = tasks_of([({"y": wanted}, {"y": np.where(wanted == 3, 99999, wanted)})] * 4)
    assert task.kind == "ids" and task.figures == {"agreement": 0.99} and task.is_unordered


def test_a_reconstruction_counts_by_its_alarms():
    inputs = np.random.default_rng(0).normal(size=(100, 1, 64)).astype(np.float32)
    errors = np.linspace(0.1, 0.2, 100)
    pairs = [({"y": x + error}, {"y": x + error + 0.2}) for x, error in zip(inputs, errors, strict=True)]
    (task,) = tasks_of(pairs, inputs=inputs)
    assert task.kind == "reconstruction" and task.figures["agreement"] == pytest.approx(0.05)


def test_a_stated_task_reaches_the_summary_compare_and_tune(folder, cli):
    assert "cosine 0.99" in cli(f"quantize model.tflite -r {STATIC} -d data.npz --task *=embedding -o q.tflite")[0]
    assert "keypoint distance" in cli("compare model.tflite q.tflite -d data.npz --task *=keypoints")[0]
    assert "no output" in cli("compare model.tflite q.tflite -d data.npz --task absent=mask", 2)[1]
    tuned = ai_quant.tune("model.tflite", "data.npz", max_drop=0.05, task={"*": "embedding"})
    assert tuned.tuning.held_out.score.name == "cosine" and 0 < tuned.tuning.held_out.drop <= 0.05


@pytest.mark.parametrize("recipe", ["auto", "static_wi8_ai8_best"])
def test_a_users_function_steers_the_searches(recipe):
    model, data = two_layers()
    calls = []

    def error(expected, actual):
        calls.append(expected.shape)
        return float(np.abs(expected - actual).max())

    result = ai_quant.quantize(model, recipe, data, task={"*": error})
    assert len(calls) > 2 * result.report.measurement.evidence.count and "error" in result.details()
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


@pytest.mark.parametrize("seed", range(20))
def test_one_far_sample_does_not_decide_what_a_short_row_is(seed):
    values = np.random.default_rng(seed).normal(size=(16, 4))
    logits = values - values.mean(1, keepdims=True)
    values[3] = logits[3] = 1000 * logits[3]
    assert _are_logits(logits) and not _are_logits(values)


@pytest.mark.parametrize(("has_points", "kind"), [(False, "classes"), (True, "keypoints")])
def test_world_landmarks_are_no_logits(has_points, kind):
    net = Net()
    row = net.dense(net.reshape(net.feed("x", (1, 32, 32, 3)), 1, -1), 8)
    few_far = net.normal(63, 8) * np.where(np.arange(63) % 7, 0.02, 1)[:, None].astype(np.float32)
    outputs = {"world": net.dense(row, weights=few_far, bias=None)}
    if has_points:
        outputs["points"] = net.binary("ADD", net.dense(row, 63), np.tile(np.float32([16, 16, 0]), 21))
    model = net.model(**outputs)
    comparison = ai_quant.compare(model, ai_quant.quantize(model, "fp16"), net.data, layers=False)
    assert [task.kind for task in comparison.measurement.tasks.values()] == [kind]


@pytest.mark.parametrize(("span", "kinds"), [(1, ["embedding"]), (8, [])])
def test_a_waveform_is_no_embedding(span, kinds):
    net = Net()
    weights = np.lib.stride_tricks.sliding_window_view(net.normal(127 + span, 32), span, axis=0).mean(-1)
    model = net.model(net.op("TANH", net.dense(net.feed("x", (1, 32)), weights=np.ascontiguousarray(weights) / 8)))
    comparison = ai_quant.compare(model, ai_quant.quantize(model, "fp16"), net.data, layers=False)
    assert [task.kind for task in comparison.measurement.tasks.values()] == kinds
