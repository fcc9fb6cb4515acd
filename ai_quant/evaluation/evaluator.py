"""Run candidates in LiteRT on a set of samples, beside the float model."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.job import Job
from ai_quant.model.calls import Sample
from ai_quant.model.graph import Graph
from ai_quant.model.writer import save_model
from ai_quant.runtime.isolation import run_isolated
from ai_quant.runtime.ports import SignatureSpec, aligned_signatures, signature_specs
from ai_quant.runtime.session import Session
from ai_quant.search.sensitivity import Output

MAX_OUTPUT_BYTES = 512 << 20  # of the float model; samples past these go unused


@dataclass(frozen=True, eq=False)
class Evaluator:
    job: Job
    samples: Callable[[], Iterable[Sample]]

    @cached_property
    def expected(self) -> list[Sample]:
        """The float model's outputs."""
        job = self.job
        return run_isolated(
            job.original,
            lambda samples: _run(job.source.runnable, signature_specs(job.original, job.state), samples),
            self.samples(),
        )

    @cached_property
    def outputs(self) -> list[Output]:
        return list(dict.fromkeys((key, name) for key, values in self.expected for name in values))

    def run(self, quantized: Graph) -> list[Sample]:
        """The outputs of a form of the model."""

        def work(samples: Iterator[Sample]) -> list[Sample]:
            with tempfile.TemporaryDirectory(prefix="ai_quant_", ignore_cleanup_errors=True) as folder:
                save_model(quantized, path := Path(folder, "model.tflite"))
                return _run(path, aligned_signatures(quantized, self.job.original, self.job.state), samples)

        return run_isolated(self.job.original, work, itertools.islice(self.samples(), len(self.expected)))

    def snrs(self, actual: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
        """For each of `outputs`, in decibels: its SNR, and by how much less it could be on other samples."""
        results = {output: ErrorStats() for output in self.outputs}
        totals = {output: [(0.0, 0.0)] for output in self.outputs}
        for (key, wanted), (_, got) in zip(self.expected, actual, strict=False):
            for name, value in wanted.items():
                (result := results[key, name]).add(value, got[name])
                totals[key, name].append((result.signal, result.noise))
        doubts = [_doubt(*np.diff(np.nan_to_num(running, posinf=0), axis=0).T) for running in totals.values()]
        return np.array([result.snr_db for result in results.values()]), np.array(doubts)


def _doubt(signals: np.ndarray, noises: np.ndarray) -> float:
    """Two standard errors of the ratio of the sums."""
    if not (signals.sum() > 0 and noises.sum() > 0):
        return 0.0
    return 10 * float(np.log10(1 + 2 * np.linalg.norm(noises / noises.sum() - signals / signals.sum())))


def _run(model: Path | bytes, entries: Sequence[SignatureSpec], samples: Iterator[Sample]) -> list[Sample]:
    session, results, room = Session(model, entries), list[Sample](), MAX_OUTPUT_BYTES
    for key, feed in samples:
        outputs = {name: value for name, value in session.run(key, feed).items() if value.dtype.kind in "biuf"}
        results.append((key, outputs))
        if (room := room - sum(value.nbytes for value in outputs.values())) < 0:
            break
    return results
