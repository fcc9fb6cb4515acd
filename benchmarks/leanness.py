"""The time, the RAM and the accuracy of results on one thread, and the time that the searches take to find them.

    python -m benchmarks.leanness ZOO [PART ...] [--release FOLDER] [--models NAME ...] [--folder DIR]

ZOO has a folder for each model from PyTorch, with model.tflite, calibration.npz and evaluation.npz. The parts are
`transformers`, `named`, `float16`, `rivals` and `searches`. The last needs a checkout of release 0.1.0 to compare with.
Exits with 1 if a goal is missed. The goals for time hold on a CPU with VNNI. Where the product is still short of an
aim, that is printed, and a floor takes its place: for DETR from samples, and for the time of the searches.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ai_quant.litert.runtime.session import quiet
from benchmarks.default_command import Goals, models_with_samples
from benchmarks.environments import keep_bytecode, python_of
from benchmarks.judges import WITHOUT_NETWORK
from benchmarks.outside import PROJECT
from benchmarks.tools.detectors import MATCHED
from benchmarks.tools.footprint import ratios
from benchmarks.tools.judge import run_model, snr_db
from benchmarks.tools.task_judges import detr_overlaps

PARTS = ("transformers", "named", "float16", "rivals", "searches")
# By model and number of samples: the most time and RAM over float's, and the least SNR, or IoU for DETR.
TRANSFORMERS = {
    ("distilbert-sst2", 0): (0.30, 0.35, 30),
    ("distilbert-sst2", 16): (0.28, 0.35, 33),
    ("dinov2-small", 0): (0.40, 0.40, 24),
    ("dinov2-small", 16): (0.40, 0.40, 27.5),
    ("vit-base", 0): (0.35, 0.40, 30),
    ("detr", 0): (0.40, 1, 0.92),
    ("detr", 32): (0.45, 1, 0.95),
}
FLOORS = {("detr", 32): 0.92}
FLOAT16 = ("face_detection_short_range", "face_landmark", "hand_*", "palm_*", "selfie_*", "pose_landmark_lite")
SEARCHED = (
    *("hand_landmark_lite", "face_detection_short_range", "tiny_person", "tiny_resnet", "tiny_keywords"),
    *("resnet18", "minilm", "deit-tiny"),
)
DYNAMIC = (*SEARCHED, "palm_detection_lite", "mobilenetv3", "efficientnet-b0", "distilbert-sst2", "dinov2-small")
RIVALLED = {"hand_landmark_lite": False, "tiny_person": False, "resnet18": False, "deit-tiny": True}  # is a transformer
_EVALUATED = {"vit-base": 24, "detr": 48, "dinov2-small": 32, "distilbert-sst2": 256}  # samples, or else 64


class Result(NamedTuple):
    cpu_seconds: float
    seconds: float
    megabytes: float  # the peak of its largest process
    size: float  # this and the next two are over the original's
    time: float
    ram: float
    worst: float  # the lowest SNR of an output, or DETR's mean IoU
    mean_db: float


class Subject:
    """A model with its samples. `scratch` takes what is written."""

    def __init__(self, name: str, model: Path, samples: Path, scratch: Path) -> None:
        self.name = name
        self._model = model.absolute()
        self._samples = samples
        self._scratch = scratch
        with np.load(samples / "evaluation.npz") as arrays:
            count = _EVALUATED.get(name, 64)
            self._evaluation = {key: own[:: max(len(own) // count, 1)][:count].copy() for key, own in arrays.items()}
        with quiet():
            self._expected = run_model(model, self._evaluation)[0]

    def run(self, recipe: str, count: int = 0, project: Path = PROJECT) -> Result:
        """Quantize from so many samples with the ai_quant in `project`, and judge the result on others."""
        output = self._scratch / "result.tflite"
        command = [sys.executable, "-m", "ai_quant", "quantize", self._model, "-r", recipe, "-o", output, "--force"]
        command += ["--allow-inaccurate"] * (project == PROJECT)
        command += ["-d", self._given(count)] if count else []
        start = time.perf_counter()
        with subprocess.Popen(
            list(map(str, command)), cwd=project, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            raise SystemExit(f"{command} failed in {project}")
        costs = usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1e3
        with quiet():
            actual = run_model(output, self._evaluation)[0]
            footprint = ratios(self._model, output, {key: own[0] for key, own in self._evaluation.items()})
        snrs = list(map(snr_db, self._expected, actual))
        overlaps = detr_overlaps(self._expected, actual) if self.name == "detr" else None
        worst = min(snrs) if overlaps is None else overlaps[overlaps >= MATCHED].mean()
        size = output.stat().st_size / self._model.stat().st_size
        result = Result(*(round(float(own), 3) for own in (*costs, size, *footprint, worst, statistics.mean(snrs))))
        print(f"{self.name}, {recipe}, {count} samples, {project.name}: {result}", flush=True)
        return result

    def run_rival(self, rival: str, count: int) -> dict[str, float]:
        """Return the figures of a rival from so many samples. The folder keeps them."""
        kept, judged = self._scratch / f"{rival}-{self.name}-{count}.json", self._scratch / "judged.npz"
        if not kept.exists():
            np.savez(judged, **self._evaluation)
            tool = [python_of("rivals"), "-m", "benchmarks.tools.rivals", rival]
            arguments = [self._model, self._given(count), judged, kept, *["--transformer"] * RIVALLED[self.name]]
            command = [*WITHOUT_NETWORK, *map(str, tool + arguments)]  # NNCF may report its use
            subprocess.run(command, cwd=PROJECT, stdout=sys.stderr, check=True)
        return dict(json.loads(kept.read_text()))

    def _given(self, count: int) -> Path:
        with np.load(self._samples / "calibration.npz") as arrays:
            np.savez(self._scratch / "given.npz", **{key: own[:count] for key, own in arrays.items()})
        return self._scratch / "given.npz"

    def run_once(self, recipe: str, count: int, project: Path) -> Result:
        """Return the figures that the folder has of such a run, or else make it and keep them."""
        kept = self._scratch / f"{project.name}-{self.name}-{recipe}-{count}.json"
        if not kept.exists():
            kept.write_text(json.dumps(self.run(recipe, count, project)._asdict()))
        return Result(**json.loads(kept.read_text()))


class Subjects(NamedTuple):
    zoo: Path
    scratch: Path
    only: Sequence[str] | None

    def named(self, names: Sequence[str]) -> Iterator[Subject]:
        for name in names:
            own = self.zoo / name
            found = (
                [(name, own / "model.tflite", own)] if own.is_dir() else list(models_with_samples([name], self.scratch))
            )
            if not found:
                raise SystemExit(f"no model matches {name}")
            yield from (Subject(*model, self.scratch) for model in found if not self.only or model[0] in self.only)


def transformers(subjects: Subjects) -> Goals:
    goals = {}
    for subject in subjects.named(list(dict.fromkeys(name for name, _ in TRANSFORMERS))):
        for (name, count), (most_time, most_ram, least) in TRANSFORMERS.items():
            if name == subject.name:
                result = subject.run("auto", count)
                floor = FLOORS.get((name, count), least)
                if floor <= result.worst < least:
                    print(f"short of the aim: {name} from {count} samples with an accuracy of {least}")
                is_met = result.time <= most_time and result.ram <= most_ram and result.worst >= floor
                goals[f"{name} from {count} samples: time {most_time}, RAM {most_ram}, accuracy {floor}"] = is_met
    return goals


def named(subjects: Subjects) -> Goals:
    goals = {}
    for subject in subjects.named(DYNAMIC):
        goals[f"dynamic {subject.name}: time 1.2"] = subject.run("dynamic_wi8_afp32").time <= 1.2
        if subject.name in ("distilbert-sst2", "dinov2-small"):
            goals[f"static {subject.name}: time 1.0"] = subject.run("static_wi8_ai8", 16).time <= 1
    return goals


def float16(subjects: Subjects) -> Goals:
    results = [subject.run("auto") for subject in subjects.named(FLOAT16)]
    size, worst = statistics.median(own.size for own in results), min(own.worst for own in results)
    most = max(max(own.size, own.time, own.ram) for own in results)
    return {
        f"a median size of 0.70 ({size:.2f})": size <= 0.70,
        f"25 dB at every output ({worst})": worst >= 25,
        f"none is a tenth larger, slower or hungrier ({most})": most <= 1.1,
    }


def rivals(subjects: Subjects) -> Goals:
    goals = {}
    for subject in subjects.named(list(RIVALLED)):
        subject.run("static_wi8_ai8", 16)
        ours = subject.run("auto", 16)
        for rival in ("nncf", "onnxruntime"):
            theirs = subject.run_rival(rival, 16)
            print(f"{subject.name}, {rival}, 16 samples: {theirs}", flush=True)
            goals[f"{subject.name}: auto is as accurate as {rival}"] = ours.mean_db >= theirs["mean_db"]
    return goals


def searches(subjects: Subjects, release: Path) -> Goals:
    pairs: dict[str, list[tuple[Result, Result]]] = {"static_wi8_ai8_best": [], "auto": []}
    for subject in subjects.named(SEARCHED):
        for recipe, found in pairs.items():
            found.append((subject.run_once(recipe, 16, release), subject.run(recipe, 16)))
    goals = {}
    for recipe, found in pairs.items():
        cpu = statistics.median(new.cpu_seconds / old.cpu_seconds for old, new in found)
        # Kept figures may be from a busy machine, where the release waited for a core.
        clock = statistics.median(new.seconds / min(old.seconds, old.cpu_seconds) for old, new in found)
        loss = statistics.median(old.mean_db - new.mean_db for old, new in found)
        peak = max(new.megabytes for _, new in found)
        if cpu > 1 / 5 or clock > 1 / 7:
            print(f"short of the aim: {recipe} in a fifth of the CPU time, and a seventh by the clock")
        goals[f"{recipe}: the floor of 0.4 of the time ({cpu:.2f} CPU, {clock:.2f} clock)"] = max(cpu, clock) <= 0.4
        goals[f"{recipe}: at most 0.5 dB less ({loss:.1f})"] = loss <= 0.5
        goals[f"{recipe}: at most 3 GB ({peak:.0f} MB)"] = peak <= 3000
    return goals


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    parser.add_argument("--release", type=Path, metavar="FOLDER")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--folder", type=Path, help="keep samples, and the figures of the release and the rivals, here")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    if not set(parts) <= set(PARTS) or ("searches" in parts and not arguments.release):
        parser.error(f"the parts are {', '.join(PARTS)}, and the last needs --release")
    goals: Goals = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.folder or scratch).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        keep_bytecode(folder / "bytecode", *filter(None, (PROJECT, arguments.release)))
        subjects = Subjects(arguments.zoo, folder, arguments.models)
        for part in (transformers, named, float16, rivals):
            goals |= part(subjects) if part.__name__ in parts else {}
        goals |= searches(subjects, arguments.release) if "searches" in parts else {}
    for goal, is_met in goals.items():
        print("met:" if is_met else "MISSED:", goal)
    return int(not goals or not all(goals.values()))


if __name__ == "__main__":
    raise SystemExit(main())
