"""MediaPipe's own tasks take the quantized models. It reports usage over the network, so it runs without one."""

import json
import subprocess

import pytest

import ai_quant
from tests.support import outside

pytestmark = outside.needed

TASK = """
import json, sys
import mediapipe as mp
from mediapipe.tasks.python import BaseOptions, vision

task, photo, *models = sys.argv[1:]
image, answers = mp.Image.create_from_file(photo), []
for model in models:
    if task == "detect":
        with vision.FaceDetector.create_from_options(vision.FaceDetectorOptions(BaseOptions(model))) as detector:
            boxes = [found.bounding_box for found in detector.detect(image).detections]
            answers.append([[box.origin_x, box.origin_y, box.width, box.height] for box in boxes])
    else:
        with vision.ImageSegmenter.create_from_options(vision.ImageSegmenterOptions(BaseOptions(model))) as segmenter:
            mask = segmenter.segment(image).confidence_masks[0].numpy_view()
            answers.append([list(segmenter.labels), float(mask.mean())])
print(json.dumps(answers))
"""


def run_task(task, name, io):
    """The answers of the float model and of its result: under `auto`, or all-int8 if `io` is given."""
    python, model = outside.python_with("mediapipe"), outside.model(name)
    if subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("`unshare -n` is not permitted, and MediaPipe must not reach the network")
    result = ai_quant.quantize(
        model, "static_wi8_ai8" if io else "auto", outside.samples(model)[0], io=io, allow_inaccurate=True
    )
    photo = outside.SHARED / "data/photos/astronaut.jpg"
    done = subprocess.run(["unshare", "-n", python, "-c", TASK, task, photo, model, result.path], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


@pytest.mark.parametrize("io", [None, "uint8"])
def test_the_face_detector_finds_the_face(io):
    (expected,), (found,) = run_task("detect", "face_detection_short_range", io)
    assert found == pytest.approx(expected, abs=0.1 * expected[2])


@pytest.mark.parametrize("io", [None, "uint8"])
def test_the_segmenter_keeps_its_labels(io):
    (expected_labels, expected_share), (labels, share) = run_task("segment", "selfie_segmentation", io)
    assert labels == expected_labels == ["selfie"]
    assert share == pytest.approx(expected_share, abs=0.15)
