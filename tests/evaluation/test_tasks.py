"""Task metrics, against figures worked out by hand."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import DataError
from ai_quant.evaluation.tasks import TaskMeters
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.ops.output_kinds import output_kinds
from tests.support.nets import Net, two_layers

GRAPH = read_model(two_layers()[0])
STATIC = "static_wi8_ai8"


def figures(kinds, *pairs):
    meters = TaskMeters(GRAPH, {("", name): kind for name, kind in kinds.items()})
    for sides in pairs:
        meters.add(*({name: np.float32(values) for name, values in side.items()} for side in sides), ("", {}))
    return next(iter(meters.result().values())).figures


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
        1 / 3, abs=1e-5
    )
    found = of_one("keypoints", ([[[0, 0, 9], [10, 0, 9]]], [[[3, 4, 0], [10, 0, 0]]]))
    assert found == {"keypoint_distance": 2.5, "relative_distance": 0.5}


BOXES = [[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 7, 7], [9, 9, 10, 10]]


def test_boxes_with_scores():
    def found(boxes, scores):
        sides = {"b": [BOXES], "s": [[0.9, 0.8, 0.7, 0.01]]}, {"b": [boxes], "s": [scores]}
        return figures({"b": "boxes", "s": "box_scores"}, sides)

    assert found(BOXES, [0.9, 0.8, 0.7, 0.01]) == {"box_iou": 1, "map": 1}
    assert found(BOXES, [0.9, 0.8, 0.01, 0.01]) == {"box_iou": 0.5, "map": 0.5}
    # A false box outranks the second true one, so precision is 2/3 where recall reaches 1.
    assert found(BOXES, [0.9, 0.1, 0.5, 0.6])["map"] == pytest.approx((1 + 2 / 3) / 2, abs=1e-5)
    assert found([*BOXES[:2], [5, 5, 7, 6.5], BOXES[3]], [0.9, 0.8, 0.7, 0])["box_iou"] == pytest.approx(0.875)


def test_boxes_alone_and_yolo_rows():
    assert of_one("centred_boxes", ([[1, 1, 2, 2]], [[2, 1, 2, 2]]))["box_iou"] == pytest.approx(1 / 3, abs=1e-5)
    rows = np.zeros((1, 6, 20))
    rows[0, :, 3] = 4, 4, 2, 2, 0.9, 0.1
    other_class = rows[:, [0, 1, 2, 3, 5, 4]]
    assert of_one("detections", (rows, rows))["map"] == 1 and of_one("detections", (rows, other_class))["map"] == 0


@pytest.mark.parametrize("kind", ["classes", "boxes", "detections", "keypoints"])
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
    kinds = list(output_kinds(read_model(model), {}).values())
    assert sorted(kinds) == ["classes", "embedding", "keypoints", "mask", "values", "values"]
    comparison = ai_quant.compare(model, ai_quant.quantize(model, STATIC, net.data), net.data, layers=False)
    assert [name for name, output in comparison.outputs.items() if output.top1_agreement is not None] == ["a"]
    assert "mask IoU" in repr(comparison) and comparison.to_json()["tasks"]["b"]["cosine"] > 0.99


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
    assert len(calls) > 2 * result.report.verdict.sample_count and "error" in str(result.report)
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model
