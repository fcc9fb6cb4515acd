"""What each recovery step and heuristic gains, on models that had no part in choosing it.

    python -m benchmarks.ablation FOLDER [--only REGEX] [--models NAME ...] [--draws N ...]

FOLDER keeps the converted models. Each model is built with everything on, and again with one thing switched off by a
patch. Exits with 1 unless each heuristic gains 0.05 dB in the mean over the results that it changes, and each step
0.5 dB on some model, as `best` leaves a step out where it loses. One draw takes 15 CPU minutes, and its means are
uncertain by 0.2 dB, so judge by all three.
"""

import argparse
import re
import statistics
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import ai_quant
from ai_quant.app.api.inputs import read_recipe
from ai_quant.base import text
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.runtime.session import quiet
from ai_quant.pipeline.build import build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.settings import EQUALIZATION_STEPS, RECOVERY_STEPS
from benchmarks.environments import python_of
from benchmarks.outside import ABSENT, IS_PRESENT, SHARED, run_tool
from benchmarks.tools.judge import run_model, snr_db
from benchmarks.tools.photo_samples import load_photos, shuffled_photos
from benchmarks.trials import BEST, PLAIN, Arrays, converted

SAMPLES = 16
EVALUATED = 64
# These take no time, and a few hard samples hold most of their noise. So they get more draws and more samples.
TINY, TINY_DRAWS, TINY_EVALUATED = ("spam_text", "sensor_cnn", "sensor_lstm"), 6, 1000
DRAWS = range(3)
LEAST_GAIN_DB, LEAST_STEP_GAIN_DB = 0.05, 0.5
FIELD_MODELS = (
    *("models/basic_pitch", "models/dtln_1", "models/pose_landmark_lite", "models/spam_text"),
    *("more-models/lyra_decoder", "micro/sensor_cnn", "micro/sensor_lstm"),
)
SEARCH = "best"  # in the place of a step, for a heuristic of the search among them
TOO_SLOW_TO_FIT = ("yolov5n", "deit-tiny", "minilm")


class Switch(NamedTuple):
    """How to do without one thing: by leaving `step` out, or by putting `value` in the place of `target`."""

    step: str
    target: str | None = None  # under ai_quant
    value: Any = None

    def off(self) -> AbstractContextManager[Any]:
        return patch(f"ai_quant.{self.target}", self.value) if self.target else nullcontext()

    def gains_enough(self, gains: list[float]) -> bool:
        if not gains:
            return False
        return statistics.mean(gains) >= LEAST_GAIN_DB if self.target else max(gains) >= LEAST_STEP_GAIN_DB


def _flat_importance(calibrated: Any) -> dict[int, np.ndarray]:
    found = ((i, calibrated.statistics_of(i)) for i in calibrated.graph.tensors)
    return {i: np.full(len(stats.power), 1 / (stats.power.sum() + 1e-30)) for i, stats in found if stats}


SWITCHES = {
    "`equalize`": Switch("equalize"),
    "headroom from like channels": Switch(
        "equalize", "pipeline.calibration.channel_statistics._peaks_of_like_channels", lambda peaks, _: peaks
    ),
    "a range's short side may grow": Switch("equalize", "pipeline.equalization.equalize._SHORT_SIDE", 0),
    "channel importance": Switch("equalize", "pipeline.equalization.equalize.channel_importance", _flat_importance),
    "`ranges`": Switch("ranges"),
    "stronger samples": Switch("ranges", "pipeline.ranges.range_losses._DEVIATIONS", {0.0: 1.0}),
    "heavy tail": Switch("ranges", "pipeline.ranges.range_losses._HEAVY_TAIL", {}),
    "class token": Switch("ranges", "pipeline.ranges.range_losses._CLASS_TOKEN_SHARE", 0),
    "floor in sum": Switch("ranges", "pipeline.ranges.range_losses.RangeLosses._floor_in_sum", lambda *_: None),
    "scale alignment": Switch("ranges", "pipeline.ranges.scale_alignment.alignments", lambda _: ()),
    "`rounding`": Switch("rounding"),
    "ridge regression": Switch("rounding", "pipeline.reconstruction.layer_solver._RIDGES", ()),
    "crops for the fit": Switch(
        "rounding", "pipeline.reconstruction.reconstruct.augmented", lambda samples, _: iter(samples)
    ),
    "`bias`": Switch("bias"),
    "gated bias": Switch("bias", "pipeline.reconstruction.least_squares._is_rectified", lambda *_: False),
    "splices of held-out samples": Switch(SEARCH, "data.split.can_splice", lambda *_: False),
}


class Subject:
    """A float model with its samples. `draw` picks which of them calibrate."""

    def __init__(self, name: str, model: Path, draw: int, scratch: Path) -> None:
        self.name = name
        self._model = model
        self._output = scratch / "model.tflite"
        calibration, self._evaluation = _samples(model, TINY_EVALUATED if name in TINY else EVALUATED)
        self._calibration = {key: np.roll(rows, -draw * SAMPLES, 0)[:SAMPLES] for key, rows in calibration.items()}
        self._job = self._open_job()
        with quiet():
            self._expected = run_model(model, self._evaluation)[0]
        self._baselines: dict[tuple[str, ...], float] = {}

    def gain(self, switch: Switch) -> float:
        """Return the decibels that the thing gains, which is 0 if it changes nothing here."""
        if switch.step == SEARCH:
            return self._gain_in_search(switch) if self.name in TINY else 0.0
        steps = EQUALIZATION_STEPS if switch.step in EQUALIZATION_STEPS else RECOVERY_STEPS
        if steps == RECOVERY_STEPS and self.name in TOO_SLOW_TO_FIT:
            return 0.0
        if steps not in self._baselines:
            self._baselines[steps] = self._snr_db(self._job, steps)
        changes_statistics = (switch.target or "").startswith("pipeline.calibration")  # which a job keeps
        with switch.off():
            remaining = tuple(step for step in steps if switch.target or step != switch.step)
            without = self._snr_db(self._open_job() if changes_statistics else self._job, remaining)
        return self._baselines[steps] - without

    def _gain_in_search(self, switch: Switch) -> float:
        search = partial(ai_quant.quantize, self._model, BEST, self._calibration, allow_inaccurate=True)
        with switch.off():
            without = search()
        return self._judged(search().quantized_model) - self._judged(without.quantized_model)

    def _open_job(self) -> Job:
        recipe = read_recipe(PLAIN, {"recovery": RECOVERY_STEPS})
        return Job.for_recipe(ModelSource.open(self._model), recipe, self._calibration)

    def _snr_db(self, job: Job, steps: tuple[str, ...]) -> float:
        return self._judged(model_bytes(build(job, read_recipe(PLAIN, {"recovery": steps})).graph))

    def _judged(self, content: bytes | bytearray) -> float:
        self._output.write_bytes(content)
        with quiet():
            actual = run_model(self._output, self._evaluation)[0]
        return statistics.mean(map(snr_db, self._expected, actual))


def _samples(model: Path, evaluated: int) -> tuple[Arrays, Arrays]:
    """Return the samples to calibrate on and those to judge by: those beside the model, or else photographs."""
    if not model.with_name("calibration.npz").exists():
        photos = shuffled_photos()
        return load_photos(model, photos[: 3 * SAMPLES]), load_photos(model, photos[-evaluated:])
    calibration, evaluation = (np.load(model.with_name(name)) for name in ("calibration.npz", "evaluation.npz"))
    return dict(calibration), {key: rows[:evaluated].copy() for key, rows in evaluation.items()}


def _models(zoo: Path) -> Iterator[tuple[str, Path]]:
    for folder in FIELD_MODELS:
        yield Path(folder).name, SHARED / "field" / folder / "model.tflite"
    yield "yolov5n", SHARED / "field/detectors/yolov5n_float16.tflite"
    for name in ("mobilenetv3", "efficientnet-b0", "deit-tiny"):
        yield name, converted(name, zoo) / "model.tflite"
    if not (zoo / "minilm/model.tflite").exists():
        run_tool(python_of("text"), "text_models", "minilm", zoo / "minilm")
    yield "minilm", zoo / "minilm/model.tflite"


def _row(name: str, gains: Mapping[str, float]) -> tuple[object, ...]:
    if not gains:
        return name, 0, 0, "", "", ""
    ends = (f"{gains[model]:+.1f} {model}" for model in (pick(gains, key=gains.__getitem__) for pick in (max, min)))
    wins = sum(gain > 0 for gain in gains.values())
    return name, wins, len(gains) - wins, f"{statistics.mean(gains.values()):+.2f}", *ends


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", type=re.compile, default="")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--draws", type=int, nargs="+", default=DRAWS, choices=DRAWS, help="which samples calibrate")
    arguments = parser.parse_args()
    gains: dict[str, dict[str, float]] = {name: {} for name in SWITCHES if arguments.only.search(name)}
    if not (IS_PRESENT and gains):
        raise SystemExit("nothing matches --only" if IS_PRESENT else ABSENT)
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    with tempfile.TemporaryDirectory() as scratch:
        for (model, path), draw in product(_models(arguments.folder), arguments.draws):
            if arguments.models and model not in arguments.models:
                continue
            count = TINY_DRAWS if model in TINY else 1
            subjects = [Subject(model, path, draw * count + i, Path(scratch)) for i in range(count)]
            for name, by_model in gains.items():
                if gain := statistics.mean(subject.gain(SWITCHES[name]) for subject in subjects):
                    by_model[f"{model} #{draw}"] = gain
                    print(f"{model} #{draw} | {name} | {gain:+.2f}", file=sys.stderr, flush=True)
    header = "with", "better", "worse", "mean gain, dB", "most", "least"
    print(*text.table([header, *(_row(name, by_model) for name, by_model in gains.items())]), sep="\n")
    idle = [name for name, found in gains.items() if not SWITCHES[name].gains_enough(list(found.values()))]
    for name in idle:
        print("no gain:", name)
    return int(bool(idle))


if __name__ == "__main__":
    raise SystemExit(main())
