"""static_wi8_ai8_best from few samples and from many, beside plain min-max, the peer and the TensorFlow converter.

    python -m benchmarks.recovery [--samples N ...] [--models NAME ...] [--pytorch FOLDER]

With --pytorch it measures the models from PyTorch in the place of the published ones, and FOLDER keeps them.
Exits with 1 if a result is under its floor, is 2 dB below plain min-max, or takes over 30 CPU minutes or 4 GB.
It reports where it is short of the aims: 4 dB above the peer in the median, never 0.5 dB below it or below plain
min-max, above the converter, and a printed figure within 3 dB of the judge's.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ai_quant.base import text
from benchmarks.outside import SHARED, runnable_models
from benchmarks.trials import BEST, PLAIN, Subject, exit_status, faults, shown

PYTORCH_MODELS = ("resnet18", "distilbert-sst2", "dinov2-small", "vit-base")
MEDIAN_LEAD_DB = 4.0
WORST_LEAD_DB = -0.5
PRINTED_ERROR_DB = 3.0
LEAST_GAIN_DB = -2.0  # over plain min-max
# By the fewest samples for which each holds. They lie about 1.5 dB under what was measured, or 2.5 for PyTorch's.
FLOORS_DB: dict[str, dict[int, float]] = {
    "conv_fc_mnist": {16: 40, 128: 41.5},
    "face_detection_full_range_sparse": {16: 19, 128: 19},
    "face_detection_short_range": {16: 19.5, 128: 21},
    "face_landmark": {16: 26, 128: 30.5},
    "hand_landmark_lite": {16: 22, 128: 24},
    "hand_recrop": {16: 31.5, 128: 33},
    "palm_detection_lite": {16: 20, 128: 20.5},
    "selfie_segmentation": {16: 11.5, 128: 14},
    "tiny_anomaly": {16: 42, 128: 46},
    "tiny_keywords": {16: 24, 128: 26.5},
    "tiny_person": {16: 32, 128: 34.5},
    "tiny_resnet": {16: 23, 128: 24.5},
    "tiny_resnet_large": {16: 21, 128: 20.5},
    "resnet18": {16: 31, 128: 32},
    "distilbert-sst2": {16: 14.5, 128: 17.5},
    "dinov2-small": {16: 13, 128: 13},
    "vit-base": {16: 11, 128: 11},
}


class Row(NamedTuple):
    model: str
    samples: int
    best: float
    printed: float
    plain: float
    peer: float
    converter: float | None
    cpu_seconds: int
    megabytes: int
    steps: str


def measure(subject: Subject, count: int) -> tuple[Row, list[str], list[str]]:
    """Return the row, the floors that it misses, and the aims that it is short of."""
    run = subject.quantize(BEST, count)
    converted = SHARED / "models/converter-int8" / f"{subject.name}.tflite"
    row = Row(
        model=subject.name,
        samples=count,
        best=subject.judge(run.path).snr_db,
        printed=run.printed_db,
        plain=subject.judge(subject.quantize(PLAIN, count).path).snr_db,
        peer=subject.judge(subject.peer(count)).snr_db,
        converter=subject.judge(converted).snr_db if converted.exists() else None,
        cpu_seconds=run.cpu_seconds,
        megabytes=run.megabytes,
        steps=run.steps,
    )
    floors_db = [db for fewest, db in FLOORS_DB.get(row.model, {}).items() if count >= fewest]
    floors = {
        "is under its floor": any(row.best < db for db in floors_db),
        "is far below plain min-max": row.best - row.plain < LEAST_GAIN_DB,
        "takes too much time or memory": not run.is_affordable,
    }
    aims = {
        "is below the peer": row.best - row.peer < WORST_LEAD_DB,
        "is below plain min-max": row.best - row.plain < WORST_LEAD_DB,
        "is below the converter": row.converter is not None and row.best <= row.converter,
        "prints a figure far from the judge's": abs(row.printed - row.best) > PRINTED_ERROR_DB,
    }
    name = f"{row.model} from {count} samples"
    return row, faults(name, floors), faults(name, aims)


def subjects(names: list[str] | None, zoo: Path | None) -> Iterator[Callable[[Path], Subject]]:
    """Yield what makes each subject in a folder, so that one at a time holds its samples."""
    if zoo:
        yield from (partial(Subject.from_pytorch, name, zoo) for name in names or PYTORCH_MODELS)
    else:
        yield from (partial(Subject.published, model) for model in runnable_models(names or ["*"]))


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--samples", type=int, nargs="+", default=[16, 128], choices=range(1, 129), metavar="N")
    parser.add_argument("--pytorch", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    cells = []
    leads = []
    missed = []
    short = []
    for make_subject in subjects(arguments.models, arguments.pytorch):
        with tempfile.TemporaryDirectory() as folder:
            subject = make_subject(Path(folder))
            for count in arguments.samples:
                row, floors, aims = measure(subject, count)
                cells.append(shown(row))
                leads.append(row.best - row.peer)
                missed += floors
                short += aims
    print("Output SNR in dB, on samples not used for calibration.", *text.table([Row._fields, *cells]), sep="\n")
    print(f"above the peer: {statistics.median(leads):.1f} dB in the median, {min(leads):.1f} dB at least")
    if statistics.median(leads) < MEDIAN_LEAD_DB:
        short.append(f"the median lead is under {MEDIAN_LEAD_DB} dB")
    return exit_status(missed, short)


if __name__ == "__main__":
    raise SystemExit(main())
