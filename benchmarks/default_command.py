"""The default command on published models, and the cases from the field.

    python -m benchmarks.default_command [default] [cases] [--models NAME ...] [--samples FOLDER]

Every figure is judged on real samples that ai_quant never saw. FOLDER keeps those between runs. Exits with 1 unless:
without data or flags, the worst output of each model has 20 dB, none takes over 1.1 times the float model's time, the
median size is at most 0.40 of the float32 size, and the median run takes under 15 CPU seconds; and every case meets
its case.json.
"""

import argparse
import fnmatch
import json
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ai_quant
from ai_quant.evaluation.verdict import KEPT
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import size_of
from ai_quant.litert.runtime.session import quiet
from ai_quant.pipeline.passes.expand import dequantize_weights, expand_constants
from benchmarks.auto import cpu_seconds
from benchmarks.latency import measured_ratios
from benchmarks.outside import SHARED, run_tool, runnable_models
from benchmarks.tools.judge import judge
from benchmarks.tools.samples import write_samples

LEAST_DB, MOST_SIZE, MOST_TIME, MOST_SECONDS = 20, 0.40, 1.1, 15
JUNK_DB = 10
PARTS = ("default", "cases")
_PHOTOGRAPHS = 64
_CASE_FOLDERS = ("cases", "more-cases")
Goals = dict[str, bool]


def models_with_samples(patterns: list[str], folder: Path) -> Iterator[tuple[str, Path, Path]]:
    """Yield each model's name, its file and the folder of its samples."""
    models = {model.stem: model for model in runnable_models()}
    models |= {model.parent.name: model for model in sorted(SHARED.glob("field/models/*/model.tflite"))}
    for name, model in models.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        samples = model.parent if (model.parent / "evaluation.npz").exists() else folder / name
        if not (samples / "evaluation.npz").exists():
            graph = read_model(ModelSource.open(model))
            if graph.tensors[graph.subgraphs[0].inputs[0]].shape[-1] == 3:
                run_tool(Path(sys.executable), "photo_samples", model, samples, "--evaluation", _PHOTOGRAPHS)
            else:
                write_samples(model, samples)
        yield name, model, samples


def judged(model: Path, quantized: Path, samples: Path) -> dict[str, Any]:
    with quiet():
        return judge(model, quantized, samples)


def default_command(models: list[tuple[str, Path, Path]], scratch: Path) -> Goals:
    rows = []
    for name, model, samples in models:
        output = scratch / f"{name}.tflite"
        command = [sys.executable, "-m", "ai_quant", "quantize", str(model), "-o", str(output), "--json"]
        start = cpu_seconds()
        ran = subprocess.run(command, capture_output=True)
        if b"nothing to gain" in ran.stdout + ran.stderr:
            print(f"{name}: it is refused, as it would grow", flush=True)
            continue
        ran.check_returncode()
        report = json.loads(ran.stdout)
        seconds = cpu_seconds() - start
        as_float32 = dequantize_weights(expand_constants(read_model(ModelSource.open(model))))
        row = {
            "worst dB": judged(model, output, samples)["worst_snr_db"],
            "synthetic dB": report["worst_snr_db"],
            "size": round(output.stat().st_size / size_of(as_float32), 3),
            "latency": measured_ratios(model, [output], samples)[0],
            "CPU s": round(seconds, 1),
            "verdict": report["verdict"],
        }
        print(f"{name}:", ", ".join(f"{key} {value}" for key, value in row.items()), flush=True)
        rows.append(row)
    worst = min(row["worst dB"] for row in rows)
    slowest = max(row["latency"] for row in rows)
    size, seconds = (statistics.median(row[key] for row in rows) for key in ("size", "CPU s"))
    return {
        f"{LEAST_DB} dB at every output ({worst})": worst >= LEAST_DB,
        f"a median size of {MOST_SIZE} ({size:.3f})": size <= MOST_SIZE,
        f"at most {MOST_TIME} times the latency ({slowest})": slowest <= MOST_TIME,
        f"a median of {MOST_SECONDS} CPU seconds ({seconds:.1f})": seconds < MOST_SECONDS,
    }


def failures_of(case: Path) -> list[str]:
    """Return what a case misses of its case.json. A fragile case has its floor under `auto`."""
    wanted = json.loads((case / "case.json").read_text())
    model = case / "model.tflite"
    data = case / "calibration.npz" if wanted.get("needs_data", True) else None
    result = ai_quant.quantize(model, wanted["recipe"], data, allow_inaccurate=wanted["fragile"])
    failures = []
    if wanted["fragile"]:
        assert result.report and result.path
        if not any("is fragile" in warning for warning in result.warnings):
            failures.append("no warning names a fragile op")
        if result.report.verdict.outcome == KEPT and judged(model, result.path, case)["worst_snr_db"] < JUNK_DB:
            failures.append("the named recipe's verdict is wrong")
        result = ai_quant.quantize(model, "auto", data)
    assert result.path
    figures = judged(model, result.path, case)
    if figures["worst_snr_db"] < wanted["min_snr_db"]:
        failures.append(f"{figures['worst_snr_db']} dB")
    if figures["size_ratio"] > wanted.get("max_size_ratio", np.inf):
        failures.append(f"a size of {figures['size_ratio']}")
    if "max_latency_ratio" in wanted:
        (ratio,) = measured_ratios(model, [result.path], case)
        if ratio > wanted["max_latency_ratio"]:
            failures.append(f"a latency of {ratio}")
    print(f"{case.name}: {figures['worst_snr_db']} dB, size {figures['size_ratio']}", *failures, sep="; ", flush=True)
    return failures


def cases() -> Goals:
    found = sorted(path.parent for path in SHARED.glob("field/*cases/*/case.json") if path.parts[-3] in _CASE_FOLDERS)
    failed = [case.name for case in found if failures_of(case)]
    return {f"all {len(found)} cases ({', '.join(failed) or 'none'} failed)": bool(found) and not failed}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    parser.add_argument("--models", nargs="+", default=["*"])
    parser.add_argument("--samples", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    if not set(parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    goals: Goals = {}
    with tempfile.TemporaryDirectory() as scratch:
        if "default" in parts:
            models = list(models_with_samples(arguments.models, arguments.samples or Path(scratch)))
            if not models:
                raise SystemExit("no model has such a name")
            goals |= default_command(models, Path(scratch))
    if "cases" in parts:
        goals |= cases()
    print(*(f"{'met' if is_met else 'MISSED'}: {goal}" for goal, is_met in goals.items()), sep="\n")
    return int(not all(goals.values()))


if __name__ == "__main__":
    raise SystemExit(main())
