"""`auto` on the published models and on MiniLM, beside the peer's static int8 at its best.

    python -m benchmarks.auto [--models NAME ...] [--minilm FOLDER] [--cpu avx2|dot-product]

FOLDER keeps MiniLM's float model, as for benchmarks.minilm. Exits with 1 unless, with data, the median gain is 8 dB,
each model has 20 dB in at most 1.25 times its all-int8 size, no result takes over 1.1 times the float model's time,
and MiniLM keeps a cosine of 0.995 and is faster than float. Under another CPU than this one, times are not judged.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import ai_quant
from ai_quant.base import text
from ai_quant.litert.runtime.session import quiet
from ai_quant.litert.targets.latency import host_cpu
from benchmarks.environments import python_of
from benchmarks.latency import measured_ratios
from benchmarks.outside import run_tool, runnable_models
from benchmarks.peer import PeerJob, run_peer
from benchmarks.tools.judge import judge, run_model
from benchmarks.tools.samples import write_samples

GAIN_DB, LEAST_DB, MOST_SIZE, MOST_TIME, LEAST_COSINE = 8, 20, 1.25, 1.1, 0.995
STATIC = "static_wi8_ai8"


def cpu_seconds() -> float:
    """Of this process and its children."""
    return sum(os.times()[:4])


def run_auto(model: Path, samples: Path, scratch: Path, cpu: str | None) -> dict[str, Any]:
    """It leaves the results in `scratch`, as "data" and "none"."""
    start, data = cpu_seconds(), samples / "calibration.npz"
    size = ai_quant.quantize(model, "auto", data, output=scratch / "data", cpu=cpu).path.stat().st_size  # type: ignore[union-attr]
    seconds = round(cpu_seconds() - start, 1)
    ai_quant.quantize(model, "auto", output=scratch / "none", cpu=cpu)
    growth = round(size / len(ai_quant.quantize(model, STATIC, data, allow_inaccurate=True).quantized_model), 2)
    with_data, without = measured_ratios(model, [scratch / "data", scratch / "none"], samples)
    return {"size": growth, "latency": with_data, "without data": without, "CPU s": seconds}


def published(model: Path, folder: Path, cpu: str | None) -> dict[str, Any]:
    write_samples(model, folder)
    figures = run_auto(model, folder, folder, cpu)
    run_peer([PeerJob(model, STATIC, folder, folder / "peer", True)])
    with quiet():
        ours, peers = (judge(model, folder / name, folder)["snr_db"] for name in ("data", "peer"))
    return {"model": model.stem, "SNR dB": ours, "peer": peers, "gain": round(ours - peers, 1), **figures}


def minilm(folder: Path, scratch: Path, cpu: str | None) -> dict[str, Any]:
    if not (model := folder / "model.tflite").exists():
        run_tool(python_of("text"), "text_models", "minilm", folder)
    figures, samples = run_auto(model, folder, scratch, cpu), dict(np.load(folder / "evaluation.npz"))
    with quiet():
        sides = [run_model(path, samples)[0][0] for path in (model, scratch / "data")]
    exact, actual = (side / np.linalg.norm(side, axis=-1, keepdims=True) for side in sides)
    return {"cosine": round(float((exact * actual).sum(-1).mean()), 5), **figures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", default=["*"])
    parser.add_argument("--minilm", type=Path, metavar="FOLDER")
    parser.add_argument("--cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    is_timed, goals = arguments.cpu in (None, host_cpu()), {}
    rows: list[dict[str, Any]] = []
    only_minilm = arguments.minilm and not arguments.models
    models = [] if only_minilm else runnable_models(arguments.models)
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(published(model, Path(folder), arguments.cpu))
    if rows:
        print("Size is a ratio to static_wi8_ai8's, and latency to the original's.")
        print(*text.table([list(rows[0]), *(list(row.values()) for row in rows)]), sep="\n")
        gain = statistics.median(row["gain"] for row in rows)
        goals[f"a median gain of {GAIN_DB} dB ({gain:.1f})"] = gain >= GAIN_DB
        goals[f"{LEAST_DB} dB on every model"] = all(row["SNR dB"] >= LEAST_DB for row in rows)
    if arguments.minilm:
        with tempfile.TemporaryDirectory() as folder:
            text_model = minilm(arguments.minilm, Path(folder), arguments.cpu)
        rows.append(text_model)
        print("MiniLM:", ", ".join(f"{name} {value}" for name, value in text_model.items()))
        goals[f"a cosine of {LEAST_COSINE} on MiniLM"] = text_model["cosine"] >= LEAST_COSINE
        goals["MiniLM faster than float"] = text_model["latency"] < 1 or not is_timed
    goals[f"at most {MOST_SIZE} times the size"] = all(row["size"] <= MOST_SIZE for row in rows)
    if is_timed:
        slowest = max((row[key] for row in rows for key in ("latency", "without data")), default=0)
        goals[f"at most {MOST_TIME} times the latency"] = slowest <= MOST_TIME
    print(*(f"{'met' if is_met else 'MISSED'}: {goal}" for goal, is_met in goals.items()), sep="\n")
    return int(not all(goals.values()))


if __name__ == "__main__":
    raise SystemExit(main())
