"""Whether results for a device or an older runtime are right there, on the published models.

    python -m benchmarks.devices [--on gpu,qualcomm,2.14,1.2] [--recipes NAME,...] [--effort LEVEL] [MODEL ...]

Each cell has the worst output's SNR in dB on the judge, then that of the same file on this LiteRT's CPU, and the ops
that stay on the CPU if there are any. Exits with 1 unless each result loads, is within 3 dB of the CPU
or over 30 dB, and leaves no more ops on the CPU than its original, or if `auto` with data has under 20 dB on Qualcomm.
"""

import argparse
import hashlib
import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ai_quant
from ai_quant.errors import NothingToQuantizeError
from ai_quant.litert.runtime.session import quiet
from benchmarks.judges import Arrays, Outcome, is_right, run_on, snrs_db
from benchmarks.outside import runnable_models
from benchmarks.tools.samples import CALIBRATION, samples_for

SETTINGS: dict[str, dict[str, Any]] = {
    "gpu": {"target": "gpu"},
    "qualcomm": {"target": "qualcomm"},
    "2.14": {"runtime": "2.14"},
    "1.2": {"runtime": "1.2"},
}
AUTO_WITH_DATA = "auto+data"
RECIPES = ("auto", AUTO_WITH_DATA, "dynamic_wi8_afp32", "weight_only_wi8_afp32", "static_wi8_ai8", "fp16")
CALIBRATION_SAMPLES = 32
SAMPLES = {"gpu": 4, "qualcomm": 2, "2.14": 64, "1.2": 64}  # the emulators are slow
QUALCOMM_GOAL_DB = 20.0


class Judge:
    """Runs files on one device, each only once, even across runs that share a cache."""

    def __init__(self, name: str, cache: Path, samples: Arrays) -> None:
        self._name = name
        self._cache = cache
        self._samples = samples

    def outcomes(self, files: Sequence[bytes]) -> list[Outcome]:
        new = [content for content in dict.fromkeys(files) if not self._path(content).exists()]
        found = run_on(self._name, [(content, self._samples) for content in new]) if new else []
        for content, outcome in zip(new, found, strict=True):
            facts = json.dumps([outcome.error, outcome.cpu_ops, outcome.refused])
            np.savez(self._path(content), facts, *outcome.outputs)
        return [self._load(content) for content in files]

    def _path(self, content: bytes) -> Path:
        count = len(next(iter(self._samples.values())))
        return self._cache / f"{self._name}-{count}-{hashlib.sha256(content).hexdigest()}.npz"

    def _load(self, content: bytes) -> Outcome:
        with np.load(self._path(content)) as stored:
            facts, *outputs = stored.values()
        error, cpu_ops, refused = json.loads(str(facts))
        return Outcome(error, cpu_ops, refused, outputs)


def quantize_for(device: str, model: Path, recipe: str, calibration: Arrays, effort: str) -> bytes | str:
    """Return the result, or else the error."""
    data = calibration if recipe in (AUTO_WITH_DATA, "static_wi8_ai8") else None
    try:
        result = ai_quant.quantize(
            model, recipe.removesuffix("+data"), data, effort=effort, allow_inaccurate=True, **SETTINGS[device]
        )
        return bytes(result.quantized_model)
    except NothingToQuantizeError:
        return model.read_bytes()  # as when a recipe finds every layer quantized already
    except ai_quant.AiQuantError as error:
        return str(error)


def judge_model(
    device: str, model: Path, recipes: Sequence[str], cache: Path, effort: str, count: int | None
) -> tuple[list[str], list[str]] | None:
    """Return a cell for each recipe and the faults, or None if the original does not run on the device."""
    with quiet():
        arrays, _ = samples_for(model)
    calibration = {name: values[:CALIBRATION_SAMPLES] for name, values in arrays.items()}
    samples = {name: values[CALIBRATION:][: count or SAMPLES[device]] for name, values in arrays.items()}
    judge = Judge(device, cache, samples)
    cpu = Judge("cpu", cache, samples)
    (original,) = judge.outcomes([model.read_bytes()])
    if original.error:
        print(f"{device:9}{model.stem}: left out, as the original does not run ({original.error[:100]})", flush=True)
        return None
    results = [quantize_for(device, model, recipe, calibration, effort) for recipe in recipes]
    files = [result for result in results if isinstance(result, bytes)]
    expected, *on_cpu = cpu.outcomes([model.read_bytes(), *files])
    outcomes = dict(zip(files, zip(judge.outcomes(files), on_cpu, strict=True), strict=True))
    cells = []
    faults = []
    for recipe, result in zip(recipes, results, strict=True):
        cell, fault = ("refused", result) if isinstance(result, str) else _grade(expected, original, *outcomes[result])
        if not fault and (device, recipe) == ("qualcomm", AUTO_WITH_DATA) and isinstance(result, bytes):
            fault = "it misses the goal" if min(snrs_db(expected, outcomes[result][0])) < QUALCOMM_GOAL_DB else ""
        cells.append(cell)
        if fault:
            faults.append(f"{device}, {model.stem}, {recipe}: {fault}")
    return cells, faults


def _grade(expected: Outcome, original: Outcome, there: Outcome, on_cpu: Outcome) -> tuple[str, str]:
    """Return one result's cell, and its fault if it has one."""
    if there.error or on_cpu.error:
        return "fails", there.error or on_cpu.error or ""
    device_db = snrs_db(expected, there)
    cpu_db = snrs_db(expected, on_cpu)
    cell = f"{min(device_db):.1f}/{min(cpu_db):.1f}" + (f" +{there.cpu_ops}" if there.cpu_ops else "")
    if not is_right(min(device_db), min(cpu_db)):
        return cell, f"its outputs have {device_db} dB, and {cpu_db} on the CPU"
    if there.cpu_ops > original.cpu_ops:
        return cell, f"{there.cpu_ops} ops are on the CPU, and {original.cpu_ops} of the original: {there.refused}"
    return cell, ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["*"])
    parser.add_argument("--on", default=",".join(SETTINGS))
    parser.add_argument("--recipes", default=",".join(RECIPES))
    parser.add_argument("--effort", default="normal", help="of auto")
    parser.add_argument("--samples", type=int, help="how many to judge on, in place of each device's own number")
    parser.add_argument("--cache", type=Path, help="keep the judges' outcomes here")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    recipes = arguments.recipes.split(",")
    models = sorted(runnable_models(arguments.models), key=lambda model: model.stat().st_size)
    print(f"{'':43}", *(f"{recipe[:14]:14}" for recipe in recipes))
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache or Path(scratch)
        cache.mkdir(exist_ok=True)
        for device in arguments.on.split(","):
            judged = 0
            failed = 0
            for model in models:
                row = judge_model(device, model, recipes, cache, arguments.effort, arguments.samples)
                if row:
                    print(f"{device:9}{model.stem:34}", *(f"{cell:14}" for cell in row[0]), flush=True)
                    print("".join(f"  FAULT {fault}\n" for fault in row[1]), end="", flush=True)
                    judged += len(row[0])
                    failed += len(row[1])
            print(f"{device}: {judged - failed} of {judged} results pass", flush=True)
            passed = passed and judged > 0 and not failed
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
