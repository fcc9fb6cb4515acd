"""Hold the verdict against independent judges of each task, on samples that ai_quant never saw.

    python -m benchmarks.verdicts FOLDER [--models NAME ...] [--recipes NAME ...] [--development]

FOLDER keeps the float models that are converted, in zoo/ and yolo/. Each result gets 100 samples, with their labels if
they have any. The limits of the verdict were chosen on the models of --development, which the goals leave out. Exits
with 1 if a result is kept that loses over 5 points or has an output under 10 dB about its mean, if one is ruined that
loses under 1 point, or if a tenth of those with 100 samples are undecided.
"""

import argparse
import fnmatch
import json
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ai_quant
from ai_quant.errors import NothingToQuantizeError
from ai_quant.evaluation.verdict import KEPT, RUINED, UNDECIDED
from ai_quant.litert.runtime.session import quiet
from benchmarks.outside import SHARED
from benchmarks.tools import detectors
from benchmarks.tools import task_judges as judges
from benchmarks.tools.judge import Arrays, run_model
from benchmarks.tools.photo_samples import first_ports, load_photos, shuffled_photos
from benchmarks.tools.samples import photo_crops, samples_for
from benchmarks.trials import converted

GIVEN, MOST_JUDGED = 100, 400
KEPT_POINTS, KEPT_DB, RUINED_POINTS, MOST_UNDECIDED = 5, 10, 1, 0.1
FEWEST_RESULTS, FEWEST_MODELS = 300, 30
# From harmless to hopeless. A large model gets only the first few, and none of the searches.
RECIPES = (
    *("dynamic_wi8_afp32", "static_wi8_ai8", "dynamic_wi4_afp32", "dynamic_wi2c_afp32", "weight_only_wi8_afp32"),
    *("static_wi8_ai16", "weight_only_wi4_asymmetric_afp32", "fp16", "dynamic_wi4b32_afp32", "auto"),
    "static_wi8_ai8_best",
)
_FEW_RECIPES = 4
DEVELOPMENT = (
    *("conv_fc_mnist", "tiny_resnet", "face_detection_short_range", "face_landmark", "sensor_cnn", "yolov5n"),
    *("resnet18", "dtln_1", "grouped_conv", "mish_written_out"),
)
Loaded = tuple[Path, Arrays]  # a model, and all its samples with any "labels"


class Subject(NamedTuple):
    name: str
    load: Callable[[], Loaded]
    judge: judges.Judge
    is_large: bool = False
    given: int = GIVEN
    outputs: int | None = None  # how many count, where the others are state


class Row(NamedTuple):
    model: str
    outcome: str
    points: float
    centred_db: float
    given: int

    @property
    def is_wrong(self) -> bool:
        if self.outcome == KEPT:
            return self.points > KEPT_POINTS or self.centred_db < KEPT_DB
        return self.outcome == RUINED and self.points < RUINED_POINTS


def _in_folder(folder: Path) -> Loaded:
    """The evaluation samples go first, as only they are sure to have labels."""
    evaluation, calibration = (dict(np.load(folder / f"{name}.npz")) for name in ("evaluation", "calibration"))
    if (folder / "labels.npy").exists():
        return folder / "model.tflite", evaluation | {"labels": np.load(folder / "labels.npy")}
    return folder / "model.tflite", {key: np.concatenate([calibration[key], own]) for key, own in evaluation.items()}


def _published(name: str) -> Loaded:
    found = [SHARED / f"models/real/{name}.tflite", SHARED / f"field/models/{name}/model.tflite"]
    model = next(path for path in found if path.exists())
    port, shape, _ = first_ports(model)
    if name.startswith("face_"):  # few of ImageNet's photographs show one
        return model, {port: photo_crops(name, shape, GIVEN + MOST_JUDGED, np.random.default_rng(0))}
    if shape[-1] == 3:
        return model, load_photos(model, shuffled_photos()[: GIVEN + MOST_JUDGED])
    samples, labels = samples_for(model)
    return model, samples if labels is None else samples | {"labels": labels}


def _yolo(name: str, folder: Path) -> Loaded:
    model = folder / f"{name}.tflite"
    if not model.exists():
        detectors.prepare(folder)
    parts = [detectors.mosaics(model, folder / part) for part in ("calibration", "evaluation")]
    return model, {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def subjects(folder: Path) -> Iterator[Subject]:
    published = {
        **dict.fromkeys(("conv_fc_mnist", "tiny_keywords", "tiny_person"), judges.top_1),
        **dict.fromkeys(("tiny_resnet", "tiny_resnet_large"), judges.top_1),
        **dict.fromkeys(("face_detection_short_range", "face_detection_full_range_sparse"), judges.f1(1, 0)),
        **dict.fromkeys(("face_landmark", "hand_landmark_lite"), judges.pck(3)),
        "palm_detection_lite": judges.f1(1, 0),
        "pose_landmark_lite": judges.pck(5),
        "hand_recrop": judges.r_squared,
        "selfie_segmentation": judges.mask_iou,
        "tiny_anomaly": judges.alarms,
    }
    yield from (Subject(name, partial(_published, name), judge) for name, judge in published.items())
    in_field = {
        **dict.fromkeys(("micro/sensor_cnn", "micro/sensor_lstm", "models/spam_text"), judges.top_1),
        "more-models/lyra_decoder": judges.r_squared,
        "verdict-cases/one_outlier": judges.r_squared,
    }
    for path, judge in in_field.items():
        yield Subject(Path(path).name, partial(_in_folder, SHARED / "field" / path), judge)
    yield Subject("dtln_1", partial(_in_folder, SHARED / "field/models/dtln_1"), judges.r_squared, outputs=1)
    yield Subject("basic_pitch", partial(_in_folder, SHARED / "field/models/basic_pitch"), judges.f1(1, 0.5), given=12)
    for case in sorted([*SHARED.glob("cases/*/"), *SHARED.glob("field/cases/*/")]):
        if (case / "evaluation.npz").exists():
            slices = json.loads((case / "case.json").read_text()).get("slices")
            by_part = slices and judges.r_squared_in(slices)
            yield Subject(case.name, partial(_in_folder, case), by_part or judges.r_squared)
    for name in ("yolov5n", "yolov8n", "yolov8n_pixels"):
        yield Subject(name, partial(_yolo, name, folder / "yolo"), judges.yolo_recall, True, 44)
    from_pytorch = {
        **dict.fromkeys(("resnet18", "mobilenetv3", "efficientnet-b0", "deit-tiny", "distilbert-sst2"), judges.top_1),
        "dinov2-small": judges.cosine,
        "detr": judges.detr_recall,
    }
    for name, judge in from_pytorch.items():
        load = partial(lambda own: _in_folder(converted(own, folder / "zoo")), name)
        yield Subject(name, load, judge, True, 32 if name == "detr" else GIVEN)


def rows_of(subject: Subject, recipes: list[str], scratch: Path) -> Iterator[Row]:
    model, samples = subject.load()
    data = scratch / f"{subject.name}.npz"
    np.savez(data, allow_pickle=False, **{key: values[: subject.given] for key, values in samples.items()})
    others = {
        key: values[subject.given :][: None if len(values) > 900 else MOST_JUDGED] for key, values in samples.items()
    }
    truth = judges.Truth(next(iter(others.values())), others.pop("labels", None))
    with quiet():
        expected = run_model(model, others)[0][: subject.outputs]
    for recipe in recipes[: _FEW_RECIPES if subject.is_large else None]:
        try:
            result = ai_quant.quantize(model, recipe, data, allow_inaccurate=True)
        except NothingToQuantizeError:
            continue
        assert result.report and result.path
        with quiet():
            actual = run_model(result.path, others)[0][: subject.outputs]
        least_db = min(
            judges.centred_db(*pair) for pair in zip(expected, actual, strict=True) if np.ptp(pair[0], 0).any()
        )
        verdict = result.report.verdict
        row = Row(subject.name, verdict.outcome, subject.judge(expected, actual, truth), least_db, subject.given)
        found = f"loses {row.points:.1f} points, {least_db:.1f} dB"
        print(f"{'WRONG: ' * row.is_wrong}{subject.name}, {recipe}: {found}; {verdict}", flush=True)
        yield row
    data.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=["*"])
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES))
    parser.add_argument("--development", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        for subject in subjects(arguments.folder):
            is_named = any(fnmatch.fnmatch(subject.name, pattern) for pattern in arguments.models)
            if is_named and (subject.name in DEVELOPMENT) == arguments.development:
                rows += rows_of(subject, arguments.recipes, Path(scratch))
    print(dict(Counter(row.outcome for row in rows)))
    models, wrong = len({row.model for row in rows}), sum(row.is_wrong for row in rows)
    undecided = np.mean([row.outcome == UNDECIDED for row in rows if row.given == GIVEN] or [True])
    goals = {
        f"{FEWEST_RESULTS} results ({len(rows)})": len(rows) >= FEWEST_RESULTS,
        f"{FEWEST_MODELS} models ({models})": models >= FEWEST_MODELS,
        f"no wrong verdict ({wrong})": not wrong,
        f"under {MOST_UNDECIDED:.0%} undecided ({undecided:.1%})": undecided < MOST_UNDECIDED,
    }
    print(*(f"{'met' if is_met else 'MISSED'}: {goal}" for goal, is_met in goals.items()), sep="\n")
    return int(not all(goals.values()))


if __name__ == "__main__":
    raise SystemExit(main())
