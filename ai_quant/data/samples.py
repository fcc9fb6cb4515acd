"""Turn every form that a user's data can take into one stream of samples for the model."""

import itertools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.base.files import PathLike
from ai_quant.data.doubts import IF_RIGHT, Doubt
from ai_quant.data.driven import Driven
from ai_quant.data.feeding import Example, Feeder
from ai_quant.data.misscaling import scale_doubts, suspicions
from ai_quant.data.sample_cache import SampleCache
from ai_quant.data.sources.base import Notes, names_synthetic
from ai_quant.data.subset import spread_subset
from ai_quant.data.variety import variety_doubts
from ai_quant.errors import DataError
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.state import has_variables

DataLike = PathLike | np.ndarray | Mapping[Any, Any] | Iterable[Any] | Callable[[], Iterable[Any]] | Driven

# The first samples of each signature stay in memory, for looks that need no whole pass.
HEAD_SAMPLES = 32
HEAD_BYTES = 64 << 20
MOST_CHECKED = 1024  # of a stream without a length, where the samples serve only the verdict


class Samples:
    """A stream of the samples of every signature that the data fits, which remembers the first few of each.

    After one whole pass, `labels` holds the class of each sample in the order of the stream, or None unless all
    have one. Where a feed is a batch, it holds one for each row. `is_trusted` is the user's word that the samples are
    right, whatever they look like.
    """

    def __init__(self, graph: Graph, data: DataLike, state: StatePairs | None = None, is_trusted: bool = False) -> None:
        self.name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"
        self.labels: np.ndarray | None = None
        self.are_synthetic = names_synthetic(data)
        self._feeder = Feeder(graph, state or {}, self.name)
        self._data = data
        self._state = state or {}
        self._is_trusted = is_trusted
        self._doubts: list[Doubt] | None = None
        self._is_steady = _is_steady(data)
        self._cache: SampleCache | None = None
        self._head: list[Sample] | None = None
        self._last: list[Sample] = []
        self._keys: list[str] | None = None

    def __iter__(self) -> Iterator[Sample]:
        head = _Head()
        labels: list[Any] = []
        is_labelled = True
        keys = []
        for example in self._cache or self._feeder.examples(self._data):
            head.offer(example)
            keys.append(example.key)
            self._last = [(example.key, example.feed)]
            labels.extend(example.labels or ())
            is_labelled &= example.labels is not None
            yield example.key, example.feed
        self._keep(head)
        self._keys = keys
        self.labels = self.class_numbers(labels) if is_labelled else None

    @property
    def keys(self) -> list[str]:
        """The signature of each sample. Unless there was a whole pass already, it makes one."""
        if self._keys is None:
            deque(self.replayable(), 0)
        assert self._keys is not None
        return self._keys

    @property
    def warnings(self) -> tuple[str, ...]:
        """What deserves a look in the data. It is complete after one pass."""
        return (*self._feeder.warnings, *(f"{self.name}: {doubt}, {IF_RIGHT}" for doubt in self.doubts))

    @property
    def doubts(self) -> list[str]:
        """The signs that the samples are not what the model expects. It is complete after one pass."""
        return [doubt.message for doubt in self._found_doubts()]

    @property
    def guess(self) -> str | None:
        """That nothing states how the values are scaled, if that is so. They then take each plausible scaling."""
        if self._is_steady and self._head is None:
            next(self._feeder.examples(self._data, 1), None)  # which opens the source
        return self.notes.guess

    def refuse_if_guessed(self) -> None:
        """Raise if the scaling of the samples is a guess. Such samples may judge weights, but set no range."""
        if self.guess:
            raise DataError(f"{self.name}: {self.guess}")

    def refuse_if_wrong(self) -> None:
        """Raise if the samples are surely not what the model expects."""
        self.head()
        for doubt in self._found_doubts():
            if doubt.is_sure:
                raise DataError(f"{self.name}: {doubt.message}, {IF_RIGHT}")

    def _found_doubts(self) -> list[Doubt]:
        if self._is_trusted or self.notes.synthesized or self.notes.guess or not self._head:
            return []
        if self._doubts is None:
            # A recording may well start with silence or darkness, so the rest has to bear out the first samples.
            graph = self._feeder.graph
            is_suspect = any(variety_doubts(self._head)) or any(suspicions(graph, self._head))
            spread = self.spread() if is_suspect else []
            self._doubts = [*scale_doubts(graph, self._state, spread), *variety_doubts(spread)]
        return [*itertools.starmap(Doubt, self.notes.doubts.items()), *self._doubts]

    @property
    def notes(self) -> Notes:
        """What the source has told of the samples, once any was read."""
        return self._feeder.notes

    def spread(self) -> list[Sample]:
        """Return samples from all over the data, or the first ones and the last if it cannot be read again."""
        return self.subset if self._is_steady or self._cache else [*self.head(), *self._last]

    def files(self) -> Sequence[Path]:
        """Return the file of each sample, if the data is one folder."""
        if not isinstance(self._data, str | os.PathLike):
            return ()
        self.head()  # which opens the source
        return self.notes.files

    def class_numbers(self, labels: Sequence[Any]) -> np.ndarray | None:
        """Return labels as the numbers of classes, or None if they are names that cannot be numbered."""
        if not any(isinstance(label, str) for label in labels):
            return np.array(labels, np.int64)
        from ai_quant.data.sources.classes import numbered

        return numbered(list(map(str, labels)), self.notes.classes, self._feeder.wanted())

    @cached_property
    def subset(self) -> list[Sample]:
        """The bounded subset of the samples from all over the data."""
        return spread_subset(self, self.has_state, self.signature_count)

    @property
    def signature_count(self) -> int:
        return len(self._feeder.graph.entry_points)

    @property
    def has_state(self) -> bool:
        """Whether the model remembers earlier samples, so that their order counts."""
        return has_variables(self._feeder.graph) or any(self._state.values())

    def replayable(self) -> "Samples":
        """Make every pass give the same samples, even of a generator or a shuffled loader. Call it before the first."""
        if self._cache is None and not self._is_steady:
            self._cache = SampleCache(self._feeder.examples(self._data))
        return self

    def bound_if_endless(self) -> None:
        """Take only the start of a stream that has no length, and so may repeat for ever. Call it before a pass."""
        if self._cache and not isinstance(self._data, Sized):
            self._cache.end_after(MOST_CHECKED)

    def in_each_scaling(self) -> list["Samples"]:
        """Return the pictures once for each plausible scaling, or nothing unless their scaling is a guess."""
        return [Samples(self._feeder.graph, source, self._state) for source in self.notes.scalings]

    def head(self) -> list[Sample]:
        """Return the first samples of each signature: the same ones before a pass and after it."""
        if self._head is None:
            if isinstance(self._data, Iterator):
                self.replayable()  # so that a later pass still starts at the start
            head = _Head()
            is_simple = len(self._feeder.graph.entry_points) == 1
            examples = self._cache or self._feeder.examples(self._data, HEAD_SAMPLES)
            for example in itertools.islice(examples, HEAD_SAMPLES if is_simple else None):
                head.offer(example)
            return self._keep(head)
        return self._head

    def _keep(self, head: "_Head") -> list[Sample]:
        if not head.samples:
            raise DataError(f"{self.name}: it holds no sample; give at least one, and a generator that is not used up")
        self._head = head.samples
        return head.samples


class _Head:
    """The first samples of each signature, within the limits on their count and their bytes."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._counts: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    def offer(self, example: Example) -> None:
        count = self._counts[example.key]
        if count < HEAD_SAMPLES and self._bytes[example.key] < HEAD_BYTES:
            self.samples.append((example.key, example.feed))
            self._counts[example.key] += 1
            self._bytes[example.key] += sum(value.nbytes for value in example.feed.values())


def _is_steady(data: Any) -> bool:
    """Return whether the data is paths or arrays in memory, in any nest of lists and mappings."""
    if isinstance(data, Mapping | list | tuple):
        return all(map(_is_steady, data.values() if isinstance(data, Mapping) else data))
    return hasattr(data, "shape") or isinstance(data, int | float | str | os.PathLike)
