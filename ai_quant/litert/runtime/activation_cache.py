"""Keep the values that pass between segments: on disk, past a budget of memory that no number of samples changes."""

import copy
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ai_quant.base.parallel import for_each, thread_count
from ai_quant.base.shared_arrays import is_shared, kept
from ai_quant.errors import InterpreterError
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.writer import save_model
from ai_quant.litert.ops.effects import is_pure
from ai_quant.litert.runtime.limits import run_seconds
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.segments import Segment, port_name, segment_key
from ai_quant.litert.runtime.session import Session
from ai_quant.litert.runtime.worker import in_child, works_in_place

_BATCH_VALUES = 1 << 21  # larger batches take more memory, and smaller ones slow the matrix products
_THREADED_FROM_BYTES = 1 << 19  # of a segment's file; below that, threads cost more than they save
_SIDE_BY_SIDE_VALUES = 1 << 16  # of the activations for one sample; with fewer, the time goes to Python


@dataclass(frozen=True)
class _Record:
    """The place of one sample's value in its tensor's file."""

    offset: int
    dtype: str
    shape: Shape


Records = dict[int, dict[int, _Record | np.ndarray]]  # by tensor and sample


class ActivationCache:
    """Holds tensors' values for every sample, starting with the model's inputs. Each has one file in `folder`.

    Where segments run in this process, up to `room` bytes stay in memory instead. No value may be changed in place.
    """

    def __init__(self, graph: Graph, samples: Iterable[Sample], folder: Path, room: int = 0) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._records: Records = {}
        self._room = room if works_in_place() else 0
        self._lock = threading.Lock()
        self.keys: list[str] = []  # the signature of each sample
        inputs = {signature.key: signature.inputs for signature in graph.entry_points}
        for number, (key, feed) in enumerate(samples):
            self.keys.append(key)
            for name, value in feed.items():
                self._put(inputs[key][name], number, kept(value))

    def __contains__(self, tensor: int) -> bool:
        return tensor in self._records

    def copy(self) -> "ActivationCache":
        """Return a cache with the same values, in files of its own."""
        other = copy.copy(self)
        other._folder = Path(tempfile.mkdtemp(dir=self._folder.parent))
        other._records = {tensor: dict(records) for tensor, records in self._records.items()}
        shutil.copytree(self._folder, other._folder, dirs_exist_ok=True)
        return other

    def run(self, segment: Segment, graph: Graph | None = None, xnnpack: bool = True) -> list[int]:
        """Take every sample through a segment, or through `graph`, its quantized form, and cache what it makes.

        Returns the indices of the ops of its first subgraph that XNNPACK left.
        """
        graph = graph or segment.graph
        path = self._folder / "segment.tflite"
        save_model(graph, path)
        size = path.stat().st_size
        reaching = self.reaching(segment)
        # With an interpreter for each core no thread waits for another, but each holds the weights.
        copies = min(thread_count(), len(reaching)) if size * thread_count() < self._room and _are_apart(segment) else 1
        threads = thread_count() if copies == 1 and size >= _THREADED_FROM_BYTES else 1

        def record(numbers: Iterator[int]) -> tuple[Records, list[int]]:
            specs = signature_specs(graph, segment.state)
            sessions = [Session(path, specs, xnnpack, threads) for _ in range(max(copies, 1))]
            if copies > 1:
                listed = list(numbers)
                for_each(lambda at: self.feed(segment, sessions[at].run, listed[at::copies]), range(copies))
            else:
                self.feed(segment, sessions[0].run, numbers)
            made = {tensor: self._records[tensor] for tensor in segment.made if tensor in self}
            return made, sessions[0].undelegated_ops()

        try:
            # In a child process, a crash of the interpreter is an error like any other.
            records, undelegated = in_child(record, reaching, run_seconds(any(graph.ops("WHILE")), size))
        except InterpreterError as cause:
            fix = "check the samples, or use a recipe that needs no data, such as dynamic_wi4b32_afp32"
            raise cause.reworded(f"{graph.source}: LiteRT cannot run its layers ({cause.reason}); {fix}") from None
        self._records |= records
        return undelegated

    def reaching(self, segment: Segment) -> list[int]:
        """Return the numbers of the samples whose signatures have ops in a segment."""
        keys = {signature.key for signature in segment.graph.signatures}
        return [number for number, key in enumerate(self.keys) if segment_key(key) in keys]

    def feed(self, segment: Segment, run: Callable[[str, Feed], Feed], numbers: Iterable[int]) -> None:
        """Call `run` with these samples' inputs of a segment, and cache what it makes."""
        signatures = {signature.key: signature for signature in segment.graph.signatures}
        for number in numbers:
            signature = signatures[segment_key(self.keys[number])]
            # The session carries the state inputs, which the cache lacks.
            outputs = run(signature.key, self.sample(number, signature.inputs))
            for tensor in segment.made.intersection(signature.outputs.values()):
                self._put(tensor, number, outputs[port_name(tensor)])

    def sample(self, number: int, tensors: Mapping[str, int]) -> Feed:
        """Return one sample's values of those of the named tensors that it has."""
        return {name: self.value(i, number) for name, i in tensors.items() if number in self._records.get(i, ())}

    def values(self, tensor: int) -> Iterator[np.ndarray]:
        """Yield a tensor's value for each sample that reached it."""
        return (self.value(tensor, number) for number in self.numbers(tensor))

    def numbers(self, tensor: int) -> list[int]:
        """Return the numbers of the samples that reached a tensor."""
        return sorted(self._records.get(tensor, ()))

    def rows(self, tensors: Iterable[int], width: int) -> Iterator[np.ndarray]:
        """Yield all values of these tensors as rows of `width`, in batches that suit a matrix product."""
        batch = []
        size = 0
        for tensor in tensors:
            for value in self.values(tensor):
                batch.append(value.reshape(-1, width))
                size += value.size
                if size >= _BATCH_VALUES:
                    yield np.concatenate(batch)
                    batch = []
                    size = 0
        if size:
            yield np.concatenate(batch)

    def sample_count(self, tensor: int) -> int:
        return len(self._records.get(tensor, ()))

    def drop(self, tensors: Iterable[int]) -> None:
        for tensor in tensors:
            records = self._records.pop(tensor, {}).values()
            self._room += sum(own.nbytes for own in records if isinstance(own, np.ndarray) and not is_shared(own))
            Path(self._file(tensor)).unlink(missing_ok=True)

    def _put(self, tensor: int, number: int, value: np.ndarray) -> None:
        with self._lock:
            records = self._records.setdefault(tensor, {})
            if is_shared(value) or value.nbytes < self._room:
                self._room -= 0 if is_shared(value) else value.nbytes
                records[number] = value
                return
            with open(self._file(tensor), "ab") as file:
                records[number] = _Record(file.tell(), value.dtype.str, value.shape)
                file.write(np.ascontiguousarray(value).data)

    def value(self, tensor: int, number: int) -> np.ndarray:
        record = self._records[tensor][number]
        if isinstance(record, np.ndarray):
            return record
        value = np.empty(record.shape, record.dtype)
        with open(self._file(tensor), "rb") as file:
            file.seek(record.offset)
            file.readinto(value.reshape(-1).view(np.uint8).data)
        return value

    def _file(self, tensor: int) -> str:
        return f"{self._folder}{os.sep}{tensor}"


def _are_apart(segment: Segment) -> bool:
    """Tell whether samples may pass a segment in any order, and are large enough to gain from that."""
    graph = segment.graph
    is_coarse = sum(own.size for own in graph.tensors.values() if not own.is_constant) >= _SIDE_BY_SIDE_VALUES
    return is_coarse and not any(segment.state.values()) and all(is_pure(graph, op) for op in graph.ops())
