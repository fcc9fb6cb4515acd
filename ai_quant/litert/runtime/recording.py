"""Run models in child processes, and keep their outputs or the reason for their failure."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ai_quant.base.parallel import thread_count
from ai_quant.base.scratch import SpooledFile, scratch_folder
from ai_quant.errors import InterpreterError
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.runtime import wire
from ai_quant.litert.runtime.activation_cache import ActivationCache
from ai_quant.litert.runtime.model_process import ModelProcess, RunRequest, cannot_run, running
from ai_quant.litert.runtime.ports import SignatureSpec
from ai_quant.litert.runtime.segments import segments_to
from ai_quant.numerics import dtypes

# Both trade time for peak memory.
_SIDE_BY_SIDE_BYTES = 32 << 20  # of a model and a sample; larger ones run one after another
_IN_MEMORY_BYTES = 256 << 10  # of a recording; a larger one goes to a temporary file


class Recording:
    """What one model gave for each sample. It stands in for the model wherever the samples are the same."""

    def __init__(self, request: RunRequest) -> None:
        self.request = request
        self.error: InterpreterError | None = None
        self.undelegated: Sequence[int] = ()  # the first subgraph's ops that XNNPACK left, by index
        self.output_bytes = 0
        self._offsets: list[int] = []
        self._file = SpooledFile(_IN_MEMORY_BYTES)

    @property
    def sample_count(self) -> int:
        return len(self._offsets)

    def or_raise(self) -> "Recording":
        """Return the recording, unless the model failed."""
        if self.error:
            raise self.error
        return self

    def outputs(self) -> Iterator[Sample]:
        """Yield each sample's signature key and numeric outputs, reading one sample at a time."""
        return map(self._read, range(self.sample_count))

    def submit(self, number: int, sample: Sample) -> Callable[[], Feed]:
        """Return a function that gives the outputs of the sample with this number, as `ModelProcess.submit` does."""
        return lambda: self._read(number)[1]

    def append(self, key: str, outputs: Feed) -> None:
        size = sum(value.nbytes for value in outputs.values())
        file = self._file.for_appending(size)
        self._offsets.append(file.tell())
        wire.send(file, (key, outputs))
        self.output_bytes += size

    def _read(self, number: int) -> Sample:
        return wire.receive(self._file.at(self._offsets[number]))


def record(request: RunRequest, samples: Iterable[Sample] = (), max_bytes: float = math.inf) -> Recording:
    """Run a model on the samples, until its outputs pass `max_bytes`."""
    if request.is_large and not request.load_only:
        return _record_by_segment(request, samples, max_bytes)
    with running(request) as process:
        (recording,) = _record_in_step([process], samples, max_bytes)
    return recording


def record_all(requests: Sequence[RunRequest], samples: Sequence[Sample]) -> list[Recording]:
    """Run several models on the samples, each in a process of its own. Small ones run side by side."""
    if any(request.is_large for request in requests):
        return [record(request, samples) for request in requests]
    sample_bytes = max((sum(value.nbytes for value in feed.values()) for _, feed in samples), default=0)
    model_bytes = max((request.model_bytes for request in requests), default=0)
    is_light = model_bytes + sample_bytes < _SIDE_BY_SIDE_BYTES
    width = thread_count() if is_light else 1
    recordings = []
    for start in range(0, len(requests), width):
        with contextlib.ExitStack() as stack:
            processes = [stack.enter_context(running(r, sample_bytes)) for r in requests[start : start + width]]
            recordings += _record_in_step(processes, samples, math.inf)
    return recordings


def _record_by_segment(request: RunRequest, samples: Iterable[Sample], max_bytes: float) -> Recording:
    """Take all samples through one segment of the model after another, so that memory does not grow with its size."""
    graph = read_model(request.model)
    calls = {spec.key: _Call(graph, spec) for spec in request.signatures}
    state = {call.signature.key: call.state for call in calls.values()}
    keys = []

    def own_samples() -> Iterator[Sample]:
        output_bytes = 0
        for key, feed in itertools.islice(samples, request.sample_limit):
            keys.append(key)
            yield calls[key].own_sample(feed)
            output_bytes += sum(4 * graph.tensors[i].size for i in calls[key].outputs.values())
            if output_bytes > max_bytes:
                return

    recording = Recording(request)
    left: set[int] = set()
    with scratch_folder() as folder:
        cache = ActivationCache(graph, own_samples(), folder)
        wanted = {i for key in keys for i in calls[key].outputs.values()}
        try:
            for segment in segments_to(graph, set(cache.keys), state, wanted):
                ops = segment.graph.subgraphs[0].ops
                left.update(ops[index].id for index in cache.run(segment, xnnpack=request.xnnpack))
                cache.drop(segment.spent - wanted)
        except InterpreterError as cause:
            recording.error = cannot_run(request.name, cause)
            return recording
        for number, key in enumerate(keys):
            recording.append(key, cache.sample(number, calls[key].outputs))
    if request.xnnpack:
        recording.undelegated = [index for index, op in enumerate(graph.subgraphs[0].ops) if op.id in left]
    return recording


class _Call:
    """A signature of a model, as `spec` calls it: perhaps by the names of another form of that model."""

    def __init__(self, graph: Graph, spec: SignatureSpec) -> None:
        key = spec.key if spec.key_in_file is None else spec.key_in_file
        self.signature = next(signature for signature in graph.entry_points if signature.key == key)
        tensors = graph.subgraphs[self.signature.subgraph].tensors
        inputs = {i: name for name, i in self.signature.inputs.items()}
        outputs = {i: name for name, i in self.signature.outputs.items()}
        self._ports = spec.inputs
        self._names = {name: inputs[tensors[port.index]] for name, port in spec.inputs.items()}
        ids = {name: tensors[port.index] for name, port in spec.outputs.items()}
        self.outputs = {name: i for name, i in ids.items() if dtypes.is_numeric(graph.tensors[i].dtype)}
        self.state = {self._names[name]: outputs[ids[output]] for name, output in spec.state.items()}

    def own_sample(self, feed: Feed) -> Sample:
        stored = {self._names[name]: self._ports[name].to_stored(value) for name, value in feed.items()}
        return self.signature.key, stored


def _record_in_step(processes: Sequence[ModelProcess], samples: Iterable[Sample], max_bytes: float) -> list[Recording]:
    """Give each sample to all models before waiting for any. A model that fails drops out."""
    recordings = {process: Recording(process.request) for process in processes}
    loading = [process for process in processes if process.request.load_only]
    _call_all(loading, recordings, "allocate")
    active = [process for process in processes if not process.request.load_only]
    stream = iter(samples)
    for number in itertools.count():
        sample = next(stream, None) if active else None
        finished = [p for p in active if sample is None or _is_full(recordings[p], number, max_bytes)]
        _finish(finished, recordings)
        if sample is None:
            break
        active = [process for process in active if process not in finished]
        results = _call_all(active, recordings, "run", *sample)
        for process, outputs in results.items():
            recordings[process].append(sample[0], outputs)
        active = list(results)
    return list(recordings.values())


def _is_full(recording: Recording, sample_count: int, max_bytes: float) -> bool:
    return sample_count == recording.request.sample_limit or recording.output_bytes > max_bytes


def _finish(processes: Sequence[ModelProcess], recordings: dict[ModelProcess, Recording]) -> None:
    delegating = [process for process in processes if process.request.xnnpack]
    for process, ops in _call_all(delegating, recordings, "undelegated_ops").items():
        recordings[process].undelegated = ops
    for process in processes:
        process.kill()  # the system frees its memory while the others go on


def _call_all(
    processes: Sequence[ModelProcess], recordings: dict[ModelProcess, Recording], method: str, *arguments: Any
) -> dict[ModelProcess, Any]:
    """Call a method in all processes at once. Return the results of those that succeed, and record the errors."""
    waits = [process.start(method, *arguments) for process in processes]
    results = {}
    for process, wait in zip(processes, waits, strict=True):
        try:
            results[process] = wait()
        except InterpreterError as cause:
            recordings[process].error = cause
    return results
