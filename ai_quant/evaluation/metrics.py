"""The error of one model's outputs against another's, accumulated one sample at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.output_kinds import has_varying_rows

Output = tuple[str, str]  # the key of a signature, and the name of one of its outputs
SNR_LIMIT_DB = 100.0
_CHUNK = 1 << 15  # values widened at a time, which then stay in the cache


def output_title(graph: Graph, key: str, name: str) -> str:
    """Return the name that users see for an output. With several signatures, it starts with the signature's key."""
    return f"{key}/{name}" if len(graph.entry_points) > 1 else name


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two powers in decibels, held within 100 dB either way."""
    if not noise:
        return SNR_LIMIT_DB
    if not (signal and math.isfinite(noise)):
        return -SNR_LIMIT_DB
    exact = 10 * (math.log10(signal) - math.log10(noise))
    return round(min(max(exact, -SNR_LIMIT_DB), SNR_LIMIT_DB), 2)


def rounded(value: float) -> float | None:
    """Round a figure to six digits, or return None for what JSON cannot hold."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def power(values: np.ndarray) -> float:
    # Not by BLAS, whose threads would spin for longer than this takes.
    flat = values.reshape(-1)
    return float(np.einsum("i,i", flat, flat.conj()).real)


@dataclass
class ErrorStats:
    """Running sums of how far one tensor is from its reference."""

    signal: float = 0.0
    noise: float = 0.0
    agreeing: int = 0
    rows: int = 0
    fault: str | None = None  # a difference that rounding cannot explain
    elements: int = 0
    samples: int = 0
    cosines: float = 0.0  # added up over the samples
    may_change_shape: bool = False  # and then the samples on which it does are left out

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if expected.shape != actual.shape:
            if not self.may_change_shape:
                self.fault = f"has shape {list(actual.shape)} in place of {list(expected.shape)}"
            return
        if expected.dtype.kind == "f" and expected.ndim and expected.shape[-1] > 1 and expected.size:
            is_same = expected.argmax(-1) == actual.argmax(-1)
            self.agreeing += int(is_same.sum())
            self.rows += is_same.size
        is_finite = np.isfinite(expected)
        if not is_finite.all():
            expected = expected[is_finite]
            actual = actual[is_finite]
        signal, noise, actual_power = _powers(expected.reshape(-1), actual.reshape(-1))
        self.signal += signal
        self.noise += noise
        self.elements += expected.size
        self.samples += 1
        norms = math.sqrt(signal) * math.sqrt(actual_power)
        if norms:
            self.cosines += (signal + actual_power - noise) / (2 * norms)
        elif not noise:
            self.cosines += 1
        if not math.isfinite(self.noise):
            self.fault = "holds NaN or infinity where the original does not"

    @property
    def snr_db(self) -> float:
        """The SNR, held within 100 dB either way."""
        return -SNR_LIMIT_DB if self.fault else decibels(self.signal, self.noise)

    @property
    def mse(self) -> float | None:
        return None if self.fault else rounded(self.noise / max(self.elements, 1))

    @property
    def cosine(self) -> float | None:
        """The cosine similarity, averaged over the samples."""
        return None if self.fault or not self.samples else rounded(self.cosines / self.samples)

    @property
    def top1_agreement(self) -> float | None:
        """The share of rows along the last axis whose largest value is in the same place."""
        return round(self.agreeing / self.rows, 4) if self.rows else None


@np.errstate(invalid="ignore", over="ignore")  # the caller sees a NaN or an infinity in the sums
def _powers(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float, float]:
    """Return the sums of the squares of `expected`, of the difference, and of `actual`."""
    wide = np.result_type(expected, actual, np.float64)
    signal = noise = actual_power = 0.0
    for start in range(0, expected.size, _CHUNK):
        wanted = expected[start : start + _CHUNK].astype(wide)
        got = actual[start : start + _CHUNK].astype(wide)
        signal += power(wanted)
        noise += power(wanted - got)
        actual_power += power(got)
    return signal, noise, actual_power


def errors_of(graph: Graph, key: str, name: str) -> ErrorStats:
    """Return empty sums for an output."""
    signature = next(signature for signature in graph.entry_points if signature.key == key)
    return ErrorStats(may_change_shape=has_varying_rows(graph, signature.outputs[name]))


class OutputErrors:
    """The metric that gives each output's `ErrorStats`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._errors: dict[Output, ErrorStats] = {}

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        key, _ = sample
        for name, value in expected.items():
            if (key, name) not in self._errors:
                self._errors[key, name] = errors_of(self._graph, key, name)
            self._errors[key, name].add(value, actual.get(name, np.zeros(0)))

    def result(self) -> dict[Output, ErrorStats]:
        return self._errors


class OutputSnr(NamedTuple):
    """An output's SNR over all samples, and what the samples tell one by one."""

    snr_db: float
    margin_db: float  # how much lower it could be on other samples


class OutputSnrs:
    """The metric that gives each output's `OutputSnr`."""

    def __init__(self, graph: Graph) -> None:
        self._errors = OutputErrors(graph)
        self._running_sums: dict[Output, list[tuple[float, float]]] = {}  # of signal and noise, after each sample

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        self._errors.add(expected, actual, sample)
        key, _ = sample
        for name in expected:
            stats = self._errors.result()[key, name]
            self._running_sums.setdefault((key, name), [(0.0, 0.0)]).append((stats.signal, stats.noise))

    def result(self) -> dict[Output, OutputSnr]:
        results = {}
        for output, stats in self._errors.result().items():
            sums = np.nan_to_num(self._running_sums[output], posinf=0)
            signal_power, noise_power = np.diff(sums, axis=0).T
            results[output] = OutputSnr(stats.snr_db, snr_margin_db(signal_power, noise_power))
        return results


def snr_margin_db(signal_power: np.ndarray, noise_power: np.ndarray) -> float:
    """Return two standard errors of an SNR, in decibels, from the powers of each sample."""
    if not (signal_power.sum() > 0 and noise_power.sum() > 0):
        return 0.0
    relative_error = np.linalg.norm(noise_power / noise_power.sum() - signal_power / signal_power.sum())
    return 10 * float(np.log10(1 + 2 * relative_error))
