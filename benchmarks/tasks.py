"""Task accuracy of models from PyTorch with no float op, beside the peer's static int8 at its best.

    python -m benchmarks.tasks FOLDER [--models NAME ...] [--evaluated N]

FOLDER keeps the float models, which are downloaded and converted if they are not there. Exits with 1 if a result
is under its floor, has a float op, has int16 on over a quarter of its activations, or takes over 30 CPU minutes or
4 GB. It reports where a result is short of its aim.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ai_quant.base import text
from benchmarks.tools.judge import float_ops, int16_shares
from benchmarks.trials import BEST, EVALUATED, MIXED, Figures, Subject, exit_status, faults, shown

FOUR_BITS = "static_wi4_ai8_best"
MOST_INT16 = 0.25


class Case(NamedTuple):
    model: str
    recipe: str
    samples: int
    metric: str  # a field of `Figures`
    floor: float  # of that metric, a few samples under what was measured
    aim: Callable[[float], float] | None  # from the float model's figure
    most_bytes: float = float("inf")


CASES = (
    Case("resnet18", BEST, 16, "agreement", 92.5, lambda _: 97),
    Case("resnet18", FOUR_BITS, 16, "top_1", 73, lambda exact: exact - 2, 7e6),
    Case("resnet50", BEST, 16, "agreement", 96.8, None),
    Case("resnet50", FOUR_BITS, 16, "top_1", 89, None),
    Case("distilbert-sst2", MIXED, 64, "agreement", 96.5, lambda _: 97),
    Case("dinov2-small", MIXED, 64, "cosine", 0.98, lambda _: 0.98),
    Case("vit-base", MIXED, 64, "top_1", 82, lambda exact: exact - 1),
)


class Row(NamedTuple):
    model: str
    recipe: str
    samples: int
    metric: str
    float32: float
    ours: float
    peer: float
    agreement: float
    snr_db: float
    size: str
    int16_tensors: str
    int16_values: str
    cpu_seconds: int
    megabytes: int


def measure(subject: Subject, case: Case) -> tuple[Row, list[str], list[str]]:
    """Return the row, the floors that it misses, and the aim if it is short of that."""
    run = subject.quantize(case.recipe, case.samples)
    ours = subject.judge(run.path)
    exact = Figures(100, 100, 100, 1, subject.float_top_1)
    sides = (exact, ours, subject.judge(subject.peer(case.samples)))
    wanted, reached, theirs = (getattr(figures, case.metric) for figures in sides)
    size = run.path.stat().st_size
    tensors, values = int16_shares(run.path)
    row = Row(
        *(case.model, case.recipe, case.samples, case.metric),
        *(wanted, reached, theirs, ours.agreement, ours.snr_db),
        *(text.size(size), f"{tensors:.0%}", f"{values:.0%}"),
        *(run.cpu_seconds, run.megabytes),
    )
    floors = {
        f"has too low a {case.metric}": reached < case.floor,
        "is too large": size > case.most_bytes,
        "has a float op": bool(float_ops(run.path)),
        "has too much int16": max(tensors, values) > MOST_INT16,
        "takes too much time or memory": not run.is_affordable,
    }
    aim = case.aim(wanted) if case.aim else case.floor
    name = f"{case.model} under {case.recipe}"
    return row, faults(name, floors), faults(name, {f"has {reached} for {aim:g}": reached < aim})


def main() -> int:
    names = list(dict.fromkeys(case.model for case in CASES))
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=names, choices=names)
    parser.add_argument("--evaluated", type=int, default=EVALUATED, metavar="N", help="samples to judge by, at most")
    arguments = parser.parse_args()
    cells = []
    missed = []
    short = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            subject = Subject.from_pytorch(name, arguments.folder, Path(folder), arguments.evaluated)
            for row, floors, aims in (measure(subject, case) for case in CASES if case.model == name):
                cells.append(shown(row))
                missed += floors
                short += aims
    print(*text.table([Row._fields, *cells]), sep="\n")
    return exit_status(missed, short)


if __name__ == "__main__":
    raise SystemExit(main())
