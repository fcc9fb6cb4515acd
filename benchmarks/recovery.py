"""static_wi8_ai8_best on the published models, beside the peer at its best and the TensorFlow converter.

    python -m benchmarks.recovery [--samples N] [--mixed] [--models NAME ...]

Exits with 1 unless it is 4 dB above the peer in the median, never 0.5 dB below it or below plain min-max, above the
converter, and prints a figure within 3 dB of the judge's. With --mixed, the worst output of static_mixed_best must
also reach 15 dB.
"""

import argparse
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ai_quant
from ai_quant.base import text
from ai_quant.runtime.session import quiet
from benchmarks.auto import cpu_seconds
from benchmarks.outside import SHARED, runnable_models
from benchmarks.peer import PeerJob, run_peer
from benchmarks.tools.judge import judge
from benchmarks.tools.samples import CALIBRATION, write_samples

PLAIN = "static_wi8_ai8"
BEST = "static_wi8_ai8_best"
MIXED = "static_mixed_best"
MEDIAN_LEAD_DB = 4.0
WORST_LEAD_DB = -0.5
PRINTED_ERROR_DB = 3.0
MIXED_WORST_DB = 15.0


class Row(NamedTuple):
    model: str
    best: float
    printed: float
    plain: float
    peer: float
    converter: float | None
    worst_output: float
    mixed_worst_output: float | None
    cpu_seconds: int
    steps: str


def measure(model: Path, folder: Path, sample_count: int, with_mixed: bool) -> Row:
    def judged(path: Path) -> dict[str, Any]:
        with quiet():
            return judge(model, path, folder)

    def quantized(recipe: str) -> ai_quant.QuantizationResult:
        return ai_quant.quantize(model, recipe, calibration, output=folder / f"{recipe}.tflite")

    def judged_recipe(recipe: str) -> dict[str, Any]:
        quantized(recipe)
        return judged(folder / f"{recipe}.tflite")

    write_samples(model, folder)
    calibration = folder / "calibration.npz"
    chosen = {name: values[:sample_count] for name, values in np.load(calibration).items()}
    np.savez(calibration, allow_pickle=False, **chosen)

    start = cpu_seconds()
    best = quantized(BEST)
    seconds = round(cpu_seconds() - start)
    assert best.report, "a result of quantize has one"
    best_figures = judged(folder / f"{BEST}.tflite")
    run_peer([PeerJob(model, PLAIN, folder, folder / "peer.tflite", True)])
    converted = SHARED / "models/converter-int8" / model.name
    return Row(
        model=model.stem,
        best=best_figures["snr_db"],
        printed=round(statistics.mean(best.report.verdict.output_snr_db.values()), 2),
        plain=judged_recipe(PLAIN)["snr_db"],
        peer=judged(folder / "peer.tflite")["snr_db"],
        converter=judged(converted)["snr_db"] if converted.exists() else None,
        worst_output=best_figures["worst_snr_db"],
        mixed_worst_output=judged_recipe(MIXED)["worst_snr_db"] if with_mixed else None,
        cpu_seconds=seconds,
        steps=" ".join(best.recipe["recovery"]),
    )


def missed_goals(row: Row) -> list[str]:
    """Return the goals for a single model that this row misses."""
    goals = {
        "is below the peer": row.best - row.peer < WORST_LEAD_DB,
        "is below plain min-max": row.best - row.plain < WORST_LEAD_DB,
        "is below the converter": row.converter is not None and row.best <= row.converter,
        "prints a figure far from the judge's": abs(row.printed - row.best) > PRINTED_ERROR_DB,
        f"has a poor output under {MIXED}": row.mixed_worst_output is not None
        and row.mixed_worst_output < MIXED_WORST_DB,
    }
    return [f"{row.model} {goal}" for goal, is_missed in goals.items() if is_missed]


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", nargs="+", default=["*"])
    parser.add_argument("--samples", type=int, default=CALIBRATION, choices=range(1, CALIBRATION + 1), metavar="N")
    parser.add_argument("--mixed", action="store_true", help=f"also run {MIXED}")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    rows = []
    for model in runnable_models(arguments.models):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(model, Path(folder), arguments.samples, arguments.mixed))
    leads = [row.best - row.peer for row in rows]
    cells = [["" if cell is None else cell for cell in row] for row in rows]
    print("Output SNR in dB, on samples not used for calibration.", *text.table([Row._fields, *cells]), sep="\n")
    print(f"above the peer: {statistics.median(leads):.1f} dB in the median, {min(leads):.1f} dB at least")
    missed = [goal for row in rows for goal in missed_goals(row)]
    if statistics.median(leads) < MEDIAN_LEAD_DB:
        missed.append("the median lead is too small")
    for goal in missed:
        print("missed:", goal)
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
