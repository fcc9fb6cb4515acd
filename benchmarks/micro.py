"""Flash, arena and accuracy in TFLite Micro's interpreter, and accuracy with int8 ops alone.

    python -m benchmarks.micro [tiny] [arenas] [sensors] [repeats] [split] [--baseline CHECKOUT] [--folder FOLDER]

tiny     `auto` on the MLPerf Tiny models, beside the TensorFlow converter's files
arenas   the stated arena on random graphs, with the package tflite-micro and without it
sensors  the accuracy of the sensor models under `auto`
repeats  `tune` within 1.4 times the plain size on the MediaPipe models, beside static_wi8_ai8_best of CHECKOUT
split    int8 YOLOv8n with boxes in pixels, and its output split

FOLDER keeps the detectors and the baseline's files. Exits with 1 if a goal is missed.
"""

import argparse
import json
import os
import statistics
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import ai_quant
from ai_quant.base import text
from ai_quant.errors import NothingToQuantizeError, TargetError
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.runtime.session import quiet
from ai_quant.litert.targets.compilers import ENVIRONMENTS
from benchmarks.environments import python_of
from benchmarks.judges import run_on
from benchmarks.outside import SHARED, published_models, run_tool, runnable_models
from benchmarks.random_graphs import PhoneGraph, RandomGraph
from benchmarks.tools import detectors
from benchmarks.tools.judge import run_model
from benchmarks.tools.samples import samples_for
from benchmarks.worst_outputs import MODELS as MEDIAPIPE
from benchmarks.worst_outputs import best_of
from tests.support import litert
from tests.support.fast import quantized

TARGET = "tflite-micro"
STATIC = "static_wi8_ai8"
INT8_ONLY = {"version": 1, "name": "int8", "types": ["int8"], "weights": ["int8"], "rewrites": "off"}
SAMPLES = 64
GRAPHS = 300
MOST_EXCESS = 1.1
PERSON_FLASH, PERSON_ARENA = 0.5, 0.85  # of the converter's
MOST_DROP = 0.5
MOST_GROWTH, AIMED_GAIN_DB, LEAST_GAIN_DB = 1.4, 3.0, 1.0
LEAST_AP50 = 0.93

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Setup:
    folder: Path
    baseline: Path | None


def tiny(setup: Setup) -> Iterator[str]:
    rows = []
    for model in published_models(["tiny_*"]):
        calibration, evaluation = _samples(model)
        ours = setup.folder / model.name
        result = ai_quant.quantize(model, "auto", calibration, target=TARGET, output=ours, overwrite=True)
        paths = ours, SHARED / "models/converter-int8" / model.name
        (expected,) = litert.run(model, evaluation).values()
        flash = [path.stat().st_size for path in paths]
        arena = [answer["used"] for answer in _ask(dict.fromkeys(paths, ()))]
        snr = [round(litert.snr_db(expected.ravel(), _in_micro(path, evaluation)), 1) for path in paths]
        stated = _stated(result)
        rows.append((model.stem, *flash, *arena, *snr, *stated))
        shares = (PERSON_FLASH, PERSON_ARENA) if model.stem == "tiny_person" else (1, 1)
        if flash[0] > shares[0] * flash[1] or arena[0] > shares[1] * arena[1] or snr[0] < snr[1]:
            yield f"{model.stem} is not far enough ahead of the converter's file"
        yield from _arena_faults({ours: stated})
    header = ("model", "flash", "converter", "arena used", "converter", "dB", "converter", "measured", "estimated")
    print(*text.table([header, *rows]), sep="\n")


def arenas(setup: Setup) -> Iterator[str]:
    stated: dict[Path, tuple[int, int]] = {}
    for seed in count():
        graph = (RandomGraph, PhoneGraph)[seed % 2](seed)
        with quiet():
            model = graph.model()
        recipe = (STATIC, STATIC, "static_wi8_ai16")[seed % 3]
        path = setup.folder / f"graph_{seed}.tflite"
        try:
            options: dict[str, Any] = {"target": TARGET, "allow_inaccurate": True, "overwrite": True}
            stated[path] = _stated(ai_quant.quantize(model, recipe, graph.net.data, output=path, **options))
        except (TargetError, NothingToQuantizeError) as refusal:
            if "TFLite Micro" in str(refusal):
                yield f"graph {seed} passes the rules, but not the interpreter: {refusal}"
        if len(stated) == GRAPHS:
            break
    excess = [estimated / measured for measured, estimated in stated.values()]
    print(
        f"on {len(stated)} of {seed + 1} graphs, the estimate is {min(excess):.3f} to {max(excess):.3f} of the "
        f"measured arena, and {statistics.median(excess):.3f} in the median"
    )
    yield from _arena_faults(stated)


def sensors(setup: Setup) -> Iterator[str]:
    folders = sorted(SHARED.glob("field/micro/sensor_*"))
    if not folders:
        yield "there is no sensor model"
    for folder in folders:
        model, path = folder / "model.tflite", setup.folder / f"{folder.name}.tflite"
        result = ai_quant.quantize(
            model, "auto", folder / "calibration.npz", target=TARGET, output=path, overwrite=True
        )
        evaluation, labels = dict(np.load(folder / "evaluation.npz")), np.load(folder / "labels.npy")
        scores = *litert.run(model, evaluation).values(), _in_micro(path, evaluation)
        before, after = (100 * np.mean(own.reshape(len(labels), -1).argmax(1) == labels) for own in scores)
        sizes = f"{path.stat().st_size:,} bytes of flash and {_stated(result)[0]:,} of arena"
        print(f"{folder.name}: {before:.2f}% -> {after:.2f}% in {sizes}")
        if before - after > MOST_DROP:
            yield f"{folder.name} loses too much"


def repeats(setup: Setup) -> Iterator[str]:
    if setup.baseline is None:
        yield "the gain of repeated channels needs --baseline"
        return
    rows = []
    for model in runnable_models(MEDIAPIPE):
        calibration, evaluation = _samples(model)
        plain = len(quantized(model, STATIC, calibration))
        # A custom op cannot be int8, so the target takes floats there, and nowhere else.
        custom = {op.title for op in read_model(model.read_bytes()).ops("CUSTOM")}
        floats = {"types": ["int8", "float32"]}
        islands: dict[str, Any] = {"extends": "cpu", "custom_ops": dict.fromkeys(custom, floats)}
        islands["ops"] = dict.fromkeys(litert.CONVERSIONS, floats)
        target = INT8_ONLY | (islands if custom else {"integer_only": True})
        limit = int(MOST_GROWTH * plain)
        tuned = ai_quant.tune(model, calibration, max_size=limit, target=target, io="int8", allow_inaccurate=True)
        if kinds := set(litert.float_ops(tuned)) - {"CUSTOM"}:
            yield f"{model.stem} has float ops: {', '.join(sorted(kinds))}"
        expected = litert.run(model, evaluation)
        before, after = (
            statistics.mean(
                litert.snr_db(expected[name], values) for name, values in litert.run(own, evaluation).items()
            )
            for own in (_baseline(setup.baseline, setup.folder, model, calibration), tuned)
        )
        growth = len(tuned.quantized_model) / plain
        rows.append((model.stem, round(before, 1), round(after, 1), round(after - before, 1), round(growth, 2)))
    print(*text.table([("model", "baseline, dB", "tune", "gain", "size"), *rows]), sep="\n")
    gain = statistics.median(row[3] for row in rows)
    print(f"the median gain is {gain:.1f} dB" + f", short of the aim of {AIMED_GAIN_DB}" * (gain < AIMED_GAIN_DB))
    if gain < LEAST_GAIN_DB:
        yield "repeated channels gain too little"


def split(setup: Setup) -> Iterator[str]:
    folder = setup.folder / "yolo"
    model = folder / "yolov8n_pixels.tflite"
    if not model.exists():
        detectors.prepare(folder)
    result = ai_quant.quantize(model, STATIC, detectors.mosaics(model, folder / "calibration"), split_outputs=True)
    assert result.path and not litert.float_ops(result)
    evaluation = detectors.mosaics(model, folder / "evaluation")
    (expected,), parts = (run_model(path, evaluation)[0] for path in (model, result.path))
    figures = detectors.box_figures(expected, np.concatenate(parts, 2))
    print(f"yolov8n_pixels in int8, in {len(parts)} outputs: {figures}")
    if figures["ap50"] < LEAST_AP50:
        yield "the split detector loses too much"


def _samples(model: Path) -> tuple[Arrays, Arrays]:
    arrays, _ = samples_for(model)
    return {k: v[:SAMPLES] for k, v in arrays.items()}, {k: v[SAMPLES:] for k, v in arrays.items()}


def _in_micro(model: Path, samples: Arrays) -> np.ndarray:
    """Return the real values of the one output, for the one input under whatever name."""
    content = model.read_bytes()
    named = dict(zip(read_model(content).entry_points[0].inputs, samples.values(), strict=True))
    (outcome,) = run_on(TARGET, [(content, named)])
    return outcome.outputs[0]


def _stated(result: ai_quant.QuantizationResult) -> tuple[int, int]:
    """Return the arena as it is stated with the package, and as `inspect` estimates it without."""
    assert result.report and result.report.arena_bytes and "checked by TFLite Micro" in str(result.report)
    return result.report.arena_bytes, ai_quant.inspect(result.quantized_model).to_json()["arena_bytes"]


def _arena_faults(stated: Mapping[Path, tuple[int, int]]) -> Iterator[str]:
    """A model must load in each stated arena, and not in one that this exceeds by more than a tenth."""
    questions = {path: (*sizes, *(int(size / MOST_EXCESS) - 1 for size in sizes)) for path, sizes in stated.items()}
    for path, answer in zip(stated, _ask(questions), strict=True):
        if answer["loads"] != [True, True, False, False]:
            fault = "large" if all(answer["loads"][:2]) else "small"
            yield f"the arena of {path.stem} is too {fault}: {stated[path]}"


def _ask(questions: Mapping[Path, tuple[int, ...]]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "questions.json"), Path(folder, "answers.json")
        asked.write_text(json.dumps({str(path): sizes for path, sizes in questions.items()}))
        run_tool(python_of("judges"), "micro_arena", asked, answered)
        return list(json.loads(answered.read_text()).values())


def _baseline(checkout: Path, folder: Path, model: Path, samples: Arrays) -> Path:
    output, data = folder / f"{model.stem}_baseline.tflite", folder / "samples.npz"
    if not output.exists():
        np.savez(data, **samples)  # type: ignore[arg-type]
        best_of(checkout, model, data, output)
    return output


PARTS = {part.__name__: part for part in (tiny, arenas, sensors, repeats, split)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}")
    warnings.simplefilter("ignore")
    tools = {ENVIRONMENTS: str(python_of("judges").parents[1])}
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, tools):
        setup = Setup((arguments.folder or Path(scratch)).resolve(), arguments.baseline)
        setup.folder.mkdir(parents=True, exist_ok=True)
        missed = [goal for name in arguments.parts or PARTS for goal in PARTS[name](setup)]
    for goal in missed:
        print("missed:", goal)
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
