"""Batches and streamed data: resuming, a second run, two workers, and the memory of calibrating on images.

    python -m benchmarks.batch [resume] [dask] [speed] [images]

The batch is 100 jobs: ten published models under ten recipes. Exits with 1 if a goal is missed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from ai_quant.base.parallel import THREADS_VARIABLE
from benchmarks.clusters import cluster, kill_after, outputs_of
from benchmarks.outside import BUILTINS, PROJECT, SHARED
from benchmarks.tools.samples import samples_for

MODELS = (
    *("conv_fc_mnist", "face_detection_short_range", "face_landmark", "hand_landmark_lite", "hand_recrop"),
    *("palm_detection_lite", "selfie_segmentation", "tiny_anomaly", "tiny_resnet", "tiny_resnet_large"),
)
RECIPES = (*BUILTINS, "dynamic_wi4_afp32", "weight_only_wi8_asymmetric_afp32", "weight_only_wi4_asymmetric_afp32")
COMMAND = (sys.executable, "-m", "ai_quant")
KILLS = (25, 60)  # after so many outputs
MIN_SPEEDUP, MAX_SECOND_SHARE, MAX_SECOND_SECONDS, MAX_MEMORY_RATIO = 1.6, 0.05, 0.5, 1.1


def batch(output: str, *words: str) -> list[str]:
    if not Path("models").exists():
        Path("models").mkdir()
        for name in MODELS:
            model = Path(shutil.copy(SHARED / f"models/real/{name}.tflite", "models"))
            np.savez(name, allow_pickle=False, **{key: array[:64] for key, array in samples_for(model)[0].items()})
    recipes = (word for recipe in RECIPES for word in ("-r", recipe))
    return [*COMMAND, "batch", "models", "-d", "{model}.npz", *recipes, "-o", output, "--allow-inaccurate", *words]


def seconds(command: list[str], variables: Mapping[str, str] | None = None) -> float:
    start = time.perf_counter()
    subprocess.run(command, env={**os.environ, **(variables or {})}, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def resume(*words: str, output: str = "resumed") -> bool:
    for count in KILLS:
        kill_after(batch(output, *words), Path(output), count)
    seconds(batch(output, *words))
    return _is_as_clean(output, "killed twice")


def dask() -> bool:
    with cluster(3) as running:
        words = ("--scheduler", running.address)
        kill_after(batch("dask_lost", *words), Path("dask_lost"), KILLS[0], victim=running.workers[0])
        return all([_is_as_clean("dask_lost", "a worker killed"), resume(*words, output="dask_resumed")])


def _is_as_clean(output: str, what: str) -> bool:
    seconds(batch("clean"))
    clean, found = outputs_of(Path("clean")), outputs_of(Path(output))
    same = sum(found.get(name) == digest for name, digest in clean.items())
    print(f"{output}, {what}: {same} of {len(clean)} files as in a clean local run")
    return found == clean


def speed() -> bool:
    one = seconds(batch("one", "--workers", "1"), {THREADS_VARIABLE: "1", "OPENBLAS_NUM_THREADS": "1"})
    two, again = (seconds(batch("two", "--workers", "2")) for _ in range(2))
    print(f"one single-threaded worker {one:.1f} s, two workers {two:.1f} s: {one / two:.2f} times as fast")
    print(f"a second run {again:.2f} s: {again / two:.1%} of the first")
    return one / two >= MIN_SPEEDUP and (again < MAX_SECOND_SHARE * two or again < MAX_SECOND_SECONDS)


def images() -> bool:
    photos = [Image.open(path) for path in sorted((SHARED / "data/photos").glob("*.jpg"))]
    random, peaks = np.random.default_rng(0), []
    for count in (500, 5000):
        (folder := Path(f"images{count}")).mkdir()
        for number in range(count):
            left, top = random.integers(0, 60, 2).tolist()
            photos[number % len(photos)].crop((left, top, left + 320, top + 240)).save(folder / f"{number}.jpg")
        model = SHARED / "models/real/hand_landmark_lite.tflite"
        peaks.append(_peak_bytes([*COMMAND, "calibrate", str(model), "-d", str(folder), "-o", f"{count}.json"]))
    print(f"500 images {peaks[0] / 1e6:.1f} MB, 5,000 images {peaks[1] / 1e6:.1f} MB: {peaks[1] / peaks[0]:.3f} times")
    return peaks[1] <= MAX_MEMORY_RATIO * peaks[0]


def _peak_bytes(command: list[str]) -> int:
    """Of the largest process. A fresh parent starts it, as a child inherits its parent's peak."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", script, *command])) << 10


def main(names: list[str]) -> int:
    parts = {"resume": resume, "dask": dask, "speed": speed, "images": images}
    os.environ["PYTHONPATH"] = str(PROJECT)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        met = [parts[name]() for name in names or parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
