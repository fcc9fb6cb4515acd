"""Run a model beside its reference, and measure the difference one sample at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ai_quant.base.scratch import scratch_folder
from ai_quant.litert.model.calls import Feed, Sample, StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import save_model
from ai_quant.litert.runtime.model_process import RunRequest, running
from ai_quant.litert.runtime.ports import aligned_signatures
from ai_quant.litert.runtime.recording import record
from ai_quant.litert.runtime.segments import is_large


class Metric(Protocol):
    """A figure that is accumulated over the samples, so that no run's outputs need to fit in memory."""

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        """Take in both models' outputs, by name. The sample holds the signature's key, and labels such as tokens."""

    def result(self) -> Any: ...


class Model(Protocol):
    """A source of outputs: a `ModelProcess`, or a `Recording` of one on the same samples."""

    def submit(self, number: int, sample: Sample) -> Callable[[], Feed]: ...


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Measures any number of models against one reference. Each measurement makes its metrics anew."""

    reference: Model
    samples: Callable[[], Iterable[Sample]]
    metrics: Sequence[Callable[[], Metric]]

    def measure(self, model: Model) -> list[Any]:
        """Return the result of each metric. Raises `InterpreterError` if either model fails."""
        metrics = [make() for make in self.metrics]
        for number, sample in enumerate(self.samples()):
            # Both models start before either is waited for.
            wait_for_expected = self.reference.submit(number, sample)
            wait_for_actual = model.submit(number, sample)
            expected = wait_for_expected()
            actual = wait_for_actual()
            for metric in metrics:
                metric.add(expected, actual, sample)
        return [metric.result() for metric in metrics]


@dataclass(frozen=True, eq=False)
class Original:
    """A float model. It and its quantized forms are all called by its signatures' keys and names."""

    source: ModelSource
    graph: Graph
    state: StatePairs

    def request(self, xnnpack: bool = True) -> RunRequest:
        """Return the request that runs the float model."""
        return self.request_for(self.graph, self.source.runnable, self.source.name, xnnpack)

    def request_for(self, form: Graph, model: Path | bytes, name: str, xnnpack: bool = True) -> RunRequest:
        """Return the request that runs `model`, which holds `form`."""
        signatures = aligned_signatures(form, self.graph, self.state)
        has_loop = any(form.ops("WHILE"))
        return RunRequest(model, signatures, xnnpack, has_loop=has_loop, name=name, is_large=is_large(self.source.size))

    @contextmanager
    def written_form(self, quantized: Graph) -> Iterator[RunRequest]:
        """Write a quantized form to a temporary file, and give the request that runs it within a block."""
        with scratch_folder() as folder:
            path = folder / "model.tflite"
            save_model(quantized, path)
            yield self.request_for(quantized, path, f"{self.source.name}, once quantized")

    @contextmanager
    def answering(self, request: RunRequest, samples: Callable[[], Iterable[Sample]]) -> Iterator[Model]:
        """Hold the source of a model's outputs for these samples within a block. A large model runs them all first."""
        if request.is_large:
            yield record(request, samples()).or_raise()
        else:
            with running(request, self.source.size) as process:
                yield process
