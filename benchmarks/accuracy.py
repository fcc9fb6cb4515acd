"""Output SNR, size and latency on the published models, beside the peer at its best.

    python -m benchmarks.accuracy [--recipes NAME ...] [--models NAME ...]

Exits with 1 if a float32 model is more than 1 dB under the peer or over 1.02 times its size, or if
another model is more than 1.5 dB under it with static int8.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import ai_quant
from ai_quant.base import text
from ai_quant.litert.runtime.session import quiet
from benchmarks.outside import BUILTINS, runnable_models
from benchmarks.peer import PeerJob, run_peer
from benchmarks.tools.judge import judge
from benchmarks.tools.samples import write_samples

HEADER = ("model", "recipe", "SNR dB", "peer", "size", "peer", "latency", "peer", "float ops", "peer", "goal")


def measure(model: Path, recipes: list[str], folder: Path) -> list[tuple[object, ...]]:
    write_samples(model, folder)
    statistics = ai_quant.calibrate(model, folder / "calibration.npz")
    # The peer has no `auto`, so that is set beside its static int8.
    jobs = {
        r: PeerJob(model, r.replace("auto", "static_wi8_ai8"), folder, folder / f"{r}.tflite", True) for r in recipes
    }
    run_peer(list(jobs.values()))
    stored = ai_quant.inspect(model).bytes_by_kind
    is_float32 = stored.keys().isdisjoint({"float16 constants", "int8 constants"})
    rows: list[tuple[object, ...]] = []
    for recipe, job in jobs.items():
        output = folder / f"ours_{recipe}.tflite"
        ai_quant.quantize(model, recipe, stats=statistics, output=output, allow_inaccurate=True)
        with quiet():
            ours, peers = (judge(model, path, folder) for path in (output, job.output))
        behind, larger = peers["snr_db"] - ours["snr_db"], ours["bytes"] / peers["bytes"]
        is_met = behind <= 1 and larger <= 1.02 if is_float32 else behind <= 1.5
        has_goal = recipe == "static_wi8_ai8" or (is_float32 and recipe != "auto")
        figures = [
            side[key] for key in ("snr_db", "size_ratio", "latency_ratio", "float_ops") for side in (ours, peers)
        ]
        rows.append((model.stem, recipe, *figures, ("met" if is_met else "MISSED") if has_goal else ""))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--recipes", nargs="+", default=list(BUILTINS[:-1]), choices=BUILTINS)
    parser.add_argument("--models", nargs="+", default=["*"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    rows = []
    for model in runnable_models(arguments.models):
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(model, arguments.recipes, Path(folder))
    print("Size and latency are ratios to the original's.", *text.table([HEADER, *rows]), sep="\n")
    return int(any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
