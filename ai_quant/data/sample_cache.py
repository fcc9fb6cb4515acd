"""Keep a stream that can be read only once in a temporary file, so that it can be read again."""

import itertools
import os
from collections.abc import Iterator

import numpy as np

from ai_quant.base.scratch import scratch_file
from ai_quant.data.feeding import Example
from ai_quant.data.labels import Labels


class SampleCache:
    """A stream on disk, taken only as far as a reader has come. Readers may overlap, or stop early."""

    def __init__(self, stream: Iterator[Example]) -> None:
        self._stream = stream
        self._failure: Exception | None = None
        self._file = scratch_file()
        self._index: list[tuple[int, str, tuple[str, ...], Labels | None]] = []

    def __iter__(self) -> Iterator[Example]:
        for number in itertools.count():
            if number < len(self._index):
                offset, key, names, labels = self._index[number]
                self._file.seek(offset)
                yield Example(key, {name: np.load(self._file, allow_pickle=False) for name in names}, labels)
                continue
            example = self._take()
            if example is None:
                return
            yield example

    def end_after(self, count: int) -> None:
        """Take no more than so many examples in all."""
        self._stream = itertools.islice(self._stream, max(count - len(self._index), 0))

    def _take(self) -> Example | None:
        """Take the stream's next example and store it, or return None at its end."""
        # A generator that has raised looks finished, and a second reader must not take its start for the whole.
        if self._failure:
            raise self._failure
        try:
            example = next(self._stream, None)
            if example:
                offset = self._file.seek(0, os.SEEK_END)
                for value in example.feed.values():
                    np.save(self._file, value, allow_pickle=False)
                self._index.append((offset, example.key, tuple(example.feed), example.labels))
        except Exception as error:
            self._failure = error
            raise
        return example
