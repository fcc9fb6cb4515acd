"""The worst output of each MediaPipe model on photographs, in all-int8 and with some int16, beside the peer's int8.

    python -m benchmarks.worst_outputs [--models NAME ...] [--baseline CHECKOUT]

CHECKOUT holds another version of ai_quant, whose static_wi8_ai8_best is then measured too. Exits with 1 unless
static_mixed_best reaches 15 dB on every model, with int16 on at most a quarter of the activations, and
static_wi8_ai8_best its floor. It reports if the median of that is short of the aim, 6 dB above the other version's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ai_quant.base import text
from benchmarks.outside import runnable_models
from benchmarks.tasks import MOST_INT16
from benchmarks.tools.judge import int16_shares
from benchmarks.trials import BEST, MIXED, Subject, exit_status, shown

MODELS = ("face_*", "hand_*", "palm_*", "selfie_*")
SAMPLES = 64
MIXED_WORST_DB = 15.0
MEDIAN_GAIN_DB = 6.0
# Of static_wi8_ai8_best, about 1.5 dB under what was measured.
FLOORS_DB = {
    "face_detection_full_range_sparse": 18.5,
    "face_detection_short_range": 16,
    "face_landmark": 24.5,
    "hand_landmark_lite": 16.5,
    "hand_recrop": 33,
    "palm_detection_lite": 18,
    "selfie_segmentation": 13.5,
}


class Row(NamedTuple):
    model: str
    mixed: float
    best: float
    baseline: float | None
    peer: float
    int16_share: float  # of the tensors or of their values, whichever is larger
    cpu_seconds: int


def measure(subject: Subject, checkout: Path | None) -> Row:
    mixed = subject.quantize(MIXED, SAMPLES)
    return Row(
        model=subject.name,
        mixed=subject.judge(mixed.path).worst_db,
        best=subject.judge(subject.quantize(BEST, SAMPLES).path).worst_db,
        baseline=subject.judge(_quantized_by(checkout, subject)).worst_db if checkout else None,
        peer=subject.judge(subject.peer(SAMPLES)).worst_db,
        int16_share=round(max(int16_shares(mixed.path)), 3),
        cpu_seconds=mixed.cpu_seconds,
    )


def _quantized_by(checkout: Path, subject: Subject) -> Path:
    samples = subject.samples_file(SAMPLES)
    return best_of(checkout, subject.model, samples, samples.with_name("baseline.tflite"))


def best_of(checkout: Path, model: Path, samples: Path, output: Path) -> Path:
    """Write what another version's static_wi8_ai8_best makes of a model."""
    arguments = map(str, ("quantize", model.resolve(), "-r", BEST, "-d", samples, "-o", output))
    environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, "-m", "ai_quant", *arguments]
    subprocess.run(command, cwd=checkout, env=environment, capture_output=True, check=True)
    return output


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    arguments = parser.parse_args()
    rows = []
    cells = []
    for model in runnable_models(arguments.models):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(Subject.published(model, Path(folder)), arguments.baseline))
        cells.append(shown(rows[-1]))
    print("SNR of the worst output in dB, on other photographs.", *text.table([Row._fields, *cells]), sep="\n")
    missed = [f"{row.model} has a poor output under {MIXED}" for row in rows if row.mixed < MIXED_WORST_DB]
    missed += [f"{row.model} has too much int16" for row in rows if row.int16_share > MOST_INT16]
    missed += [f"{row.model} is under its floor" for row in rows if row.best < FLOORS_DB.get(row.model, row.peer)]
    short = []
    if earlier := [row.baseline for row in rows if row.baseline is not None]:
        gain = statistics.median(row.best for row in rows) - statistics.median(earlier)
        print(f"the median in all-int8 is {gain:.1f} dB above the baseline's")
        if gain < MEDIAN_GAIN_DB:
            short.append(f"that gain is under {MEDIAN_GAIN_DB} dB")
    return exit_status(missed, short)


if __name__ == "__main__":
    raise SystemExit(main())
