"""Quantize one model from some of its samples, and judge the result on samples that calibration never saw."""

import multiprocessing
import resource
import statistics
import sys
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ai_quant
from ai_quant.litert.runtime.session import quiet
from benchmarks.auto import cpu_seconds
from benchmarks.environments import python_of
from benchmarks.outside import run_tool
from benchmarks.peer import PeerJob, run_peer
from benchmarks.tools.judge import run_model, snr_db
from benchmarks.tools.photo_samples import first_ports, load_photos, shuffled_photos
from benchmarks.tools.samples import samples_for, split_places

PLAIN = "static_wi8_ai8"
BEST = "static_wi8_ai8_best"
MIXED = "static_mixed_best"
EVALUATED = 256  # samples, or as many as there are
MOST_CPU_SECONDS = 30 * 60
MOST_MEGABYTES = 4000

Arrays = dict[str, np.ndarray]


class Run(NamedTuple):
    """What one call of `ai_quant.quantize` wrote, said and took."""

    path: Path
    printed_db: float  # the mean over the outputs
    steps: str
    cpu_seconds: int
    megabytes: int  # the peak of its largest process

    @property
    def is_affordable(self) -> bool:
        return self.cpu_seconds <= MOST_CPU_SECONDS and self.megabytes <= MOST_MEGABYTES


class Figures(NamedTuple):
    """How close a model's outputs are to the float model's. The last three are of the first output."""

    snr_db: float  # the mean over the outputs
    worst_db: float
    agreement: float  # on the top class, in percent
    cosine: float
    top_1: float | None  # in percent, by the labels


def converted(name: str, zoo: Path) -> Path:
    """Return the folder in `zoo` of a model from PyTorch and its samples. One that is not there is converted first."""
    if not (zoo / name / "model.tflite").exists():
        run_tool(python_of("torch"), "zoo", name, zoo / name)
    return zoo / name


class Subject:
    """A float model with 128 samples to calibrate on, and others to judge by. `folder` takes what is written."""

    def __init__(
        self,
        name: str,
        model: Path,
        calibration: Arrays,
        evaluation: Arrays,
        labels: np.ndarray | None,
        folder: Path,
        evaluated: int = EVALUATED,
    ) -> None:
        self.name = name
        self.model = model
        self._calibration = calibration
        self._evaluation = {key: values[:evaluated].copy() for key, values in evaluation.items()}
        self._labels = None if labels is None else labels[:evaluated]
        self._folder = folder

    @classmethod
    def published(cls, model: Path, folder: Path) -> "Subject":
        """A model of colour pictures gets ImageNet's photographs, and any other the samples of its task."""
        shape = first_ports(model)[1]
        takes_photos = len(shape) == 4 and shape[3] == 3
        samples = load_photos(model, shuffled_photos()) if takes_photos else samples_for(model)[0]
        places = split_places(len(next(iter(samples.values()))))
        calibration, evaluation = ({key: values[own] for key, values in samples.items()} for own in places)
        return cls(model.stem, model, calibration, evaluation, None, folder)

    @classmethod
    def from_pytorch(cls, name: str, zoo: Path, folder: Path, evaluated: int = EVALUATED) -> "Subject":
        own = converted(name, zoo)
        calibration, evaluation = (dict(np.load(own / file)) for file in ("calibration.npz", "evaluation.npz"))
        labels = np.load(own / "labels.npy") if (own / "labels.npy").exists() else None
        return cls(name, own / "model.tflite", calibration, evaluation, labels, folder, evaluated)

    def samples_file(self, count: int) -> Path:
        """Write the first `count` calibration samples, and return their file."""
        path = self._folder / "calibration.npz"
        np.savez(path, allow_pickle=False, **{key: values[:count] for key, values in self._calibration.items()})
        return path

    def quantize(self, recipe: str, count: int) -> Run:
        output = self._folder / f"{recipe}_{count}.tflite"
        # A process of its own has a peak of memory of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(_quantize, self.model, recipe, self.samples_file(count), output).result()

    def peer(self, count: int) -> Path:
        """Return litert-quantizer's static int8, at its best. It has no recovery, and no mix of types."""
        output = self._folder / f"peer_{count}.tflite"
        if not output.exists():
            run_peer([PeerJob(self.model, PLAIN, self.samples_file(count).parent, output, True)])
        return output

    def judge(self, path: Path) -> Figures:
        with quiet():
            actual, _ = run_model(path, self._evaluation)
        snrs = list(map(snr_db, self._expected, actual))
        wanted, found = (outputs[0].reshape(len(outputs[0]), -1) for outputs in (self._expected, actual))
        lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(found, axis=1)
        return Figures(
            snr_db=round(statistics.mean(snrs), 1),
            worst_db=round(min(snrs), 1),
            agreement=_percent(wanted.argmax(1) == found.argmax(1)),
            cosine=round(float(np.mean((wanted * found).sum(1) / np.maximum(lengths, 1e-30))), 4),
            top_1=None if self._labels is None else _percent(found.argmax(1) == self._labels),
        )

    @property
    def float_top_1(self) -> float | None:
        return None if self._labels is None else _percent(self._expected[0].argmax(-1).ravel() == self._labels)

    @cached_property
    def _expected(self) -> list[np.ndarray]:
        with quiet():
            return run_model(self.model, self._evaluation)[0]


def shown(row: tuple[object, ...]) -> list[object]:
    """Return a row's cells for a table. The row also goes to standard error at once, as a whole run takes an hour."""
    cells = ["" if cell is None else cell for cell in row]
    print(*cells, sep=" | ", file=sys.stderr, flush=True)
    return cells


def faults(name: str, checks: Mapping[str, bool]) -> list[str]:
    """Return a line for each of these faults that the result `name` has."""
    return [f"{name} {fault}" for fault, is_found in checks.items() if is_found]


def exit_status(missed: Sequence[str], short: Sequence[str]) -> int:
    """Print the aims that are not met yet, and the floors that were missed. Only a floor fails the run."""
    for aim in short:
        print("short of the aim:", aim)
    for floor in missed:
        print("missed:", floor)
    return int(bool(missed))


def _percent(hits: np.ndarray) -> float:
    return round(100 * float(hits.mean()), 1)


def _quantize(model: Path, recipe: str, samples: Path, output: Path) -> Run:
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    result = ai_quant.quantize(model, recipe, samples, output=output, allow_inaccurate=True)
    assert result.report, "a result of quantize has one"
    printed = statistics.mean(result.report.output_snr_db.values())
    steps = result.recipe.get("recovery", ()) if isinstance(result.recipe, dict) else ()
    kilobytes = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return Run(output, round(printed, 1), " ".join(steps), round(cpu_seconds()), round(kilobytes * 1024 / 1e6))
