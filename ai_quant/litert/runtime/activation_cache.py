"""Keep the values that pass between segments on disk, so that memory does not grow with the number of samples."""

import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ai_quant.base.parallel import thread_count
from ai_quant.errors import InterpreterError
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.writer import save_model
from ai_quant.litert.runtime.limits import run_seconds
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.segments import Segment, port_name, segment_key
from ai_quant.litert.runtime.session import Session
from ai_quant.litert.runtime.worker import in_child

_BATCH_VALUES = 1 << 21  # larger batches take more memory, and smaller ones slow the matrix products
_THREADED_FROM_BYTES = 1 << 19  # of a segment's file; below that, threads cost more than they save


@dataclass(frozen=True)
class _Record:
    """The place of one sample's value in its tensor's file."""

    offset: int
    dtype: str
    shape: Shape


class ActivationCache:
    """Holds tensors' values for every sample, starting with the model's inputs. Each has one file in `folder`."""

    def __init__(self, graph: Graph, samples: Iterable[Sample], folder: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._records: dict[int, dict[int, _Record]] = {}  # by tensor and sample
        self.keys: list[str] = []  # the signature of each sample
        inputs = {signature.key: signature.inputs for signature in graph.entry_points}
        for number, (key, feed) in enumerate(samples):
            self.keys.append(key)
            for name, value in feed.items():
                self._put(inputs[key][name], number, value)

    def __contains__(self, tensor: int) -> bool:
        return tensor in self._records

    def copy(self) -> "ActivationCache":
        """Return a cache with the same values, in files of its own."""
        other = copy.copy(self)
        other._folder = Path(tempfile.mkdtemp(dir=self._folder.parent))
        other._records = {tensor: dict(records) for tensor, records in self._records.items()}
        for tensor in self._records:
            shutil.copyfile(self._file(tensor), other._file(tensor))
        return other

    def run(self, segment: Segment, graph: Graph | None = None, xnnpack: bool = True) -> list[int]:
        """Take every sample through a segment, or through `graph`, its quantized form, and cache what it makes.

        Returns the indices of the ops of its first subgraph that XNNPACK left.
        """
        graph = graph or segment.graph
        path = self._folder / "segment.tflite"
        save_model(graph, path)
        size = path.stat().st_size
        threads = thread_count() if size >= _THREADED_FROM_BYTES else 1

        def record(numbers: Iterator[int]) -> tuple[dict[int, dict[int, _Record]], list[int]]:
            session = Session(path, signature_specs(graph, segment.state), xnnpack, threads)
            self.feed(segment, session.run, numbers)
            made = {tensor: self._records[tensor] for tensor in segment.made if tensor in self}
            return made, session.undelegated_ops()

        try:
            # In a child process, a crash of the interpreter is an error like any other.
            records, undelegated = in_child(record, self.reaching(segment), run_seconds(any(graph.ops("WHILE")), size))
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
        return {name: self._get(i, number) for name, i in tensors.items() if number in self._records.get(i, ())}

    def values(self, tensor: int) -> Iterator[np.ndarray]:
        """Yield a tensor's value for each sample that reached it."""
        return (self._get(tensor, number) for number in self._records.get(tensor, ()))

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
            if self._records.pop(tensor, None):
                os.remove(self._file(tensor))

    def _put(self, tensor: int, number: int, value: np.ndarray) -> None:
        with open(self._file(tensor), "ab") as file:
            self._records.setdefault(tensor, {})[number] = _Record(file.tell(), value.dtype.str, value.shape)
            file.write(np.ascontiguousarray(value).data)

    def _get(self, tensor: int, number: int) -> np.ndarray:
        record = self._records[tensor][number]
        value = np.empty(record.shape, record.dtype)
        with open(self._file(tensor), "rb") as file:
            file.seek(record.offset)
            file.readinto(value.reshape(-1).view(np.uint8).data)
        return value

    def _file(self, tensor: int) -> str:
        return f"{self._folder}{os.sep}{tensor}"
