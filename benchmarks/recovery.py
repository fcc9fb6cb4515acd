"""static_wi8_ai8_best on the published models, beside the peer at its best and the TensorFlow converter.

    python -m benchmarks.recovery [MODEL ...]

Exits with 1 unless it is 4 dB above the peer in the median, never 0.5 dB below it, and above the converter.
"""

import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import ai_quant
from ai_quant.base import text
from ai_quant.runtime.session import quiet
from benchmarks.outside import SHARED, runnable_models
from benchmarks.peer import PeerJob, run_peer
from benchmarks.tools.judge import judge
from benchmarks.tools.samples import write_samples

PLAIN, BEST = "static_wi8_ai8", "static_wi8_ai8_best"
MEDIAN_LEAD_DB, WORST_LEAD_DB = 4.0, -0.5


class Row(NamedTuple):
    model: str
    best: float
    plain: float
    peer: float
    converter: float | None
    seconds: int
    steps: str


def measure(model: Path, folder: Path) -> Row:
    def snr(path: Path) -> float:
        with quiet():
            return judge(model, path, folder)["snr_db"]

    write_samples(model, folder)
    ai_quant.quantize(model, PLAIN, folder / "calibration.npz", output=folder / "plain.tflite")
    start = time.perf_counter()
    best = ai_quant.quantize(model, BEST, folder / "calibration.npz", output=folder / "best.tflite")
    seconds = round(time.perf_counter() - start)
    run_peer([PeerJob(model, PLAIN, folder, folder / "peer.tflite", True)])
    converted = SHARED / "models/converter-int8" / model.name
    ours, plain, peer = (snr(folder / f"{name}.tflite") for name in ("best", "plain", "peer"))
    steps = " ".join(best.recipe["recovery"])
    return Row(model.stem, ours, plain, peer, snr(converted) if converted.exists() else None, seconds, steps)


def main(names: list[str]) -> int:
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    rows = []
    for model in runnable_models(names or ["*"]):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(model, Path(folder)))
    leads = [row.best - row.peer for row in rows]
    cells = [["" if cell is None else cell for cell in row] for row in rows]
    print("Output SNR in dB, on samples not used for calibration.", *text.table([Row._fields, *cells]), sep="\n")
    print(f"above the peer: {statistics.median(leads):.1f} dB in the median, {min(leads):.1f} dB at least")
    beats_converter = all(row.converter is None or row.best > row.converter for row in rows)
    return int(statistics.median(leads) < MEDIAN_LEAD_DB or min(leads) < WORST_LEAD_DB or not beats_converter)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
