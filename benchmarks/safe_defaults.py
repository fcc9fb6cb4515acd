"""Whether results for which no target was named are right on the GPU and on older runtimes.

    python -m benchmarks.safe_defaults [cases] [published] [transformers] [--zoo FOLDER] [--effort LEVEL]

cases         each model of field/device-cases must meet its floor on its devices.
published     `auto`, with samples and without, must be right on the GPU and on LiteRT 1.2 and 2.1, for each published
              model whose original runs there.
transformers  so must dynamic DistilBERT and DINOv2 on the GPU. `--zoo` keeps the converted models.

Right is within 3 dB of the same file on this LiteRT's CPU, or over 30 dB. So is over 30 dB from the original on the
same judge, if that has 20 dB itself: a GPU does not round the inputs of an original's dynamic layers.
Exits with 1 unless all are right.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ai_quant
from ai_quant.errors import NothingToQuantizeError
from ai_quant.litert.runtime.session import quiet
from benchmarks.devices import CALIBRATION_SAMPLES
from benchmarks.judges import Arrays, is_right, run_on, snrs_db
from benchmarks.outside import SHARED, runnable_models
from benchmarks.tools.photo_samples import load_photos, shuffled_photos
from benchmarks.tools.samples import CALIBRATION, samples_for
from benchmarks.trials import converted

PARTS = ("cases", "published", "transformers")
JUDGES = ("gpu", "1.2", "2.1")
SAMPLES = 64  # on fewer, rounding alone moves the SNR of an output of one value by over 3 dB
GPU_SAMPLES = 16  # its emulator is slow


class Trial(NamedTuple):
    """One model and its results, by their titles. Without a floor, a result must agree with this CPU."""

    name: str
    model: Path
    results: dict[str, bytes]
    samples: Arrays
    judges: Sequence[str]
    floor_db: float | None = None


def _samples_in(folder: Path, count: int = SAMPLES) -> tuple[Arrays, Arrays]:
    calibration, evaluation = (np.load(folder / f"{name}.npz") for name in ("calibration", "evaluation"))
    return dict(calibration), {name: values[:count] for name, values in evaluation.items()}


def _quantized(model: Path, recipe: str, data: Arrays | None = None, effort: str = "normal") -> bytes:
    try:
        return bytes(
            ai_quant.quantize(model, recipe, data, effort=effort, allow_inaccurate=recipe != "auto").quantized_model
        )
    except NothingToQuantizeError:
        return model.read_bytes()  # as when every layer is quantized already


def cases() -> Iterator[Trial]:
    for folder in sorted((SHARED / "field/device-cases").iterdir()):
        case = json.loads((folder / "case.json").read_text())
        calibration, samples = _samples_in(folder)
        model = folder / "model.tflite"
        results = {case["recipe"]: _quantized(model, case["recipe"], calibration if case["needs_data"] else None)}
        judges = [device.rpartition("-")[2] for device in case["devices"]]
        yield Trial(folder.name, model, results, samples, judges, case["min_snr_db"])


def published(effort: str) -> Iterator[Trial]:
    for model in (*runnable_models(), *sorted(SHARED.glob("field/*models/*/model.tflite"))):
        is_in_folder = model.stem == "model"
        if (model.parent / "evaluation.npz").exists():
            calibration, samples = _samples_in(model.parent)
        else:
            with quiet():
                photos = shuffled_photos()[: CALIBRATION + SAMPLES]
                calibration = load_photos(model, photos) if is_in_folder else samples_for(model)[0]
            samples = {name: values[CALIBRATION:][:SAMPLES] for name, values in calibration.items()}
        data = {name: values[:CALIBRATION_SAMPLES] for name, values in calibration.items()}
        results = {
            "auto": _quantized(model, "auto", None, effort),
            "auto+data": _quantized(model, "auto", data, effort),
        }
        yield Trial(model.parent.name if is_in_folder else model.stem, model, results, samples, JUDGES)


def transformers(zoo: Path) -> Iterator[Trial]:
    for name, count in (("distilbert-sst2", 4), ("dinov2-small", 2)):  # the GPU's emulator is slow
        model = converted(name, zoo) / "model.tflite"
        results = {"dynamic_wi8_afp32": _quantized(model, "dynamic_wi8_afp32")}
        yield Trial(name, model, results, _samples_in(model.parent, count)[1], ["gpu"])


def outcomes(trial: Trial) -> Iterator[bool]:
    """Print a line for each result on each judge, and yield whether it passes."""
    for judge in trial.judges:
        samples = {name: values[: GPU_SAMPLES if judge == "gpu" else None] for name, values in trial.samples.items()}
        files = [(content, samples) for content in (trial.model.read_bytes(), *trial.results.values())]
        expected, *on_cpu = run_on("cpu", files)
        original, *there = run_on(judge, files)
        if trial.floor_db is None and original.error:
            print(f"{trial.name:34}{judge:5}left out, as the original does not run there", flush=True)
            continue
        for title, own, cpu in zip(trial.results, there, on_cpu, strict=True):
            if trial.floor_db is None and trial.results[title] == files[0][0]:
                print(f"{trial.name:34}{judge:5}{title:19}left out, as ai_quant has nothing to gain", flush=True)
                continue
            if own.error:
                passes, shown = False, own.error
            else:
                device_db, cpu_db = (min(snrs_db(expected, outcome)) for outcome in (own, cpu))
                passes = is_right(device_db, cpu_db) if trial.floor_db is None else device_db >= trial.floor_db
                if trial.floor_db is None and min(snrs_db(expected, original)) > 20:
                    passes |= min(snrs_db(original, own)) > 30
                shown = f"{device_db:.1f} dB, and {cpu_db:.1f} on this CPU"
                shown += f"; {own.cpu_ops} ops on the CPU, and {original.cpu_ops} before" if own.cpu_ops else ""
            print(f"{trial.name:34}{judge:5}{title:19}{shown}{'' if passes else '  FAULT'}", flush=True)
            yield passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--zoo", type=Path)
    parser.add_argument("--effort", default="normal", help="of auto")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        trials = cases(), published(arguments.effort), transformers(arguments.zoo or Path(scratch))
        for part in arguments.parts:
            found = [passes for trial in trials[PARTS.index(part)] for passes in outcomes(trial)]
            print(f"{part}: {sum(found)} of {len(found)} results pass", flush=True)
            passed = passed and bool(found) and all(found)
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
