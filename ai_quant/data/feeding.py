"""Match a user's arrays and iterables to the inputs of a model's signatures."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ai_quant.base.files import PathLike
from ai_quant.base.frozen import frozen
from ai_quant.base.input_files import record_inputs
from ai_quant.data import coercion, items
from ai_quant.data.arrays import Column, open_arrays
from ai_quant.data.labels import LABEL, class_numbers, split_labels
from ai_quant.data.sources.base import DataSource, Part, Wanted
from ai_quant.errors import DataError, listing, suggest
from ai_quant.model.calls import Feed, StatePairs
from ai_quant.model.graph import Graph, Signature


class Example(NamedTuple):
    key: str  # of a signature
    feed: Feed
    labels: tuple[int, ...] | None


@frozen(eq=False)
class Feeder:
    graph: Graph
    state: StatePairs
    name: str  # of the data, in messages
    warnings: dict[str, None] = field(default_factory=dict)  # an ordered set
    _opened: dict[int, Callable[[], Iterable[Part]]] = field(default_factory=dict)  # by the id of a path

    def warn(self, message: str) -> None:
        self.warnings[f"{self.name}: {message}"] = None

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.graph, self.state, self.warn)

    def examples(self, data: Any, limit: int | None = None) -> Iterator[Example]:
        """With a limit, it stops soon after that many of each signature."""
        if not _is_per_signature(data, self.graph.entries):
            return self._examples(data, self.graph.entries, limit)
        parts = (self._examples(part, (self._entry(key),), limit) for key, part in data.items())
        return itertools.chain.from_iterable(parts)

    def _entry(self, key: str | None) -> Signature:
        entries = {entry.key: entry for entry in self.graph.entries}
        if len(entries) == 1 and (key is None or "" in entries):
            return self.graph.entries[0]
        if key not in entries:
            raise DataError(f'{self.name}: the model has no signature "{key}"; {suggest(key, entries)}')
        return entries[key]

    def _examples(self, data: Any, entries: tuple[Signature, ...], limit: int | None) -> Iterator[Example]:
        if isinstance(data, str | os.PathLike):
            yield from itertools.islice(self._from_path(data, entries, limit), limit and limit * len(entries))
            return
        if callable(data):
            data = data()
        if hasattr(data, "shape"):
            data = {"": data}
        if isinstance(data, Mapping):
            for part in _where_it_fits(entries, partial(self._from_columns, data)):
                yield from itertools.islice(part, limit)
            return
        for number, item in enumerate(
            itertools.islice(items.items_of(data, self.name), limit and limit * len(entries))
        ):
            if items.is_path(item, self.graph):
                yield from self._from_parts(self._open(item)(), entries, limit)
            elif items.names_its_signature(item):
                yield from self._from_item(item[1], number, self._entry(item[0]))
            else:
                for part in _where_it_fits(entries, partial(self._from_item, item, number)):
                    yield from part

    def _from_path(self, path: PathLike, entries: tuple[Signature, ...], limit: int | None) -> Iterator[Example]:
        if id(path) not in self._opened:
            self._opened[id(path)] = self._open(path)
        return self._from_parts(self._opened[id(path)](), entries, limit)

    def _open(self, path: PathLike) -> Callable[[], Iterable[Part]]:
        record_inputs(path)
        source = path if isinstance(path, DataSource) else _source_of(path)
        if source:
            return source.open(self.wanted)
        part = Part(os.fspath(path), open_arrays(Path(path)))
        return lambda: [part]

    def _from_parts(
        self, parts: Iterable[Part], entries: tuple[Signature, ...], limit: int | None
    ) -> Iterator[Example]:
        for name, values in parts:
            yield from replace(self, name=name)._examples(values, entries, limit)

    @cached_property
    def _input_names(self) -> set[str]:
        inputs = (item for entry in self.graph.entries for item in entry.inputs.items())
        return {key for name, tensor in inputs for key in (name, self.graph.tensors[tensor].label)}

    def _by_input(self, values: Mapping[Any, Any], entry: Signature) -> tuple[dict[str, Any], Any]:
        """The user's values under the names of the inputs, and their labels."""
        values, labels = split_labels(values, self._input_names)
        found: dict[str, Any] = {}
        for name, tensor in entry.inputs.items():
            keys = (f"{entry.key}/{name}", name, self.graph.tensors[tensor].label)
            if present := [key for key in keys if key in values]:
                found[name] = values[present[0]]
        needed = list(self.wanted.inputs(entry))
        if len(needed) == 1 and len(values) == 1 and not found:
            return {needed[0]: next(iter(values.values()))}, labels
        if missing := [name for name in needed if name not in found]:
            has = listing((f'"{key}"' for key in values if key), 8) or ("one unnamed array" if values else "none")
            raise DataError(
                f'{self.name}: no array for the input "{missing[0]}" (it has {has}); key them by input name'
            )
        return found, labels

    def _from_columns(self, arrays: Mapping[Any, Any], entry: Signature) -> Iterator[Example]:
        """Check one array per input now, and stream its samples later."""
        values, labels = self._by_input(arrays, entry)
        columns = {name: _as_column(value, self._where(name)) for name, value in values.items()}
        sizes = {name: self._rows_per_feed(column.shape, entry, name) for name, column in columns.items()}
        counts = {name: -(-len(column) // (sizes[name] or 1)) for name, column in columns.items()}
        if len(set(counts.values())) > 1:
            found = listing(f'{count} for "{name}"' for name, count in counts.items())
            raise DataError(f"{self.name}: the numbers of samples differ ({found}); make them equal")
        streams = [_stacks(column, sizes[name]) for name, column in columns.items()]
        targets: Iterator[Any] = itertools.repeat(None)
        if labels is not None and columns:
            first = next(iter(columns))
            targets = self._label_stream(labels, len(columns[first]), sizes[first], counts[first])
        rows = zip(zip(*streams, strict=True) if columns else [()], targets, strict=False)
        return (self._fit(dict(zip(columns, r, strict=True)), y, entry, n) for n, (r, y) in enumerate(rows))

    def _rows_per_feed(self, shape: tuple[int, ...], entry: Signature, name: str) -> int | None:
        """How many rows of an array are stacked into one feed. None where each row is a feed as it is."""
        tensor = self.graph.tensors[entry.inputs[name]]
        accepted = coercion.accepted_shape(tensor)
        if coercion.coerced_shape(shape[1:], tensor) is not None:
            return None
        if accepted and accepted[0] > 1 and coercion.matches(shape[1:], accepted[1:]):
            return accepted[0]
        if coercion.coerced_shape(shape, tensor) is not None:
            return shape[0]
        raise coercion.shape_error(shape[1:], tensor, self._where(name))

    def _label_stream(self, labels: Any, rows: int, size: int | None, feeds: int) -> Iterator[Any]:
        column = labels if isinstance(labels, Column) else np.atleast_1d(_as_labels(labels))
        if column.dtype.kind not in "biuf":
            return itertools.repeat(None)
        if isinstance(labels, np.integer):  # the class of a whole file
            return itertools.repeat(np.repeat(labels, size if size and feeds > 1 else 1))
        if len(column) == rows:
            return _stacks(column, size)
        if feeds == 1:
            return _stacks(column, len(column)) if len(column) else itertools.repeat(None)
        self.warn(f"it has {len(column)} labels for {rows} samples, so the labels are not used")
        return itertools.repeat(None)

    def _from_item(self, item: Any, number: int, entry: Signature) -> Iterable[Example]:
        """One element of an iterable: a sample, or a batch of them."""
        order = items.input_order(self.graph, entry)
        values, labels = self._by_input(items.named(item, order), entry)
        if len(values) > 1 and items.could_be_swapped(item):
            self.warn(
                f"its lists feed the inputs in the model's order ({listing(order, 8)}); to be sure, yield dictionaries"
            )
        arrays = {name: coercion.as_array(value, self._where(name, number)) for name, value in values.items()}
        labels = None if labels is None else _as_labels(labels)
        fits = [coercion.coerced_shape(a.shape, self.graph.tensors[entry.inputs[n]]) for n, a in arrays.items()]
        if None in fits and all(array.ndim for array in arrays.values()):
            try:
                batch = self._from_columns(arrays if labels is None else {**arrays, LABEL: labels}, entry)
            except DataError:
                pass  # not a batch either, so the shape of the whole is what to report
            else:
                return list(batch)
        return [self._fit(arrays, labels, entry, number)]

    def _fit(self, arrays: Mapping[str, Any], labels: Any, entry: Signature, number: int) -> Example:
        feed: Feed = {}
        for name, value in arrays.items():
            tensor, where, array = self.graph.tensors[entry.inputs[name]], self._where(name, number), np.asarray(value)
            shape = coercion.coerced_shape(array.shape, tensor)
            if shape is None:
                raise coercion.shape_error(array.shape, tensor, where)
            feed[name] = coercion.coerced_values(array, tensor, where).reshape(shape)
        rows = next((len(value) for value in feed.values() if value.ndim > 1), 1)
        return Example(entry.key, feed, class_numbers(labels, rows))

    def _where(self, name: str, number: int | None = None) -> str:
        return f'{self.name}, input "{name}"' + ("" if number is None else f", sample {number}")


def _source_of(path: PathLike) -> DataSource | None:
    if os.fspath(path).endswith((".npz", ".npy")) and os.path.isfile(path):
        return None  # which spares the common case the import of the other readers
    from ai_quant.data.sources.choice import source_of

    return source_of(path)


def _where_it_fits(
    entries: Iterable[Signature], attempt: Callable[[Signature], Iterable[Example]]
) -> list[Iterable[Example]]:
    parts, errors = [], []
    for entry in entries:
        try:
            parts.append(attempt(entry))
        except DataError as error:
            errors.append(error)
    if not parts:
        raise errors[0]
    return parts


def _is_per_signature(data: Any, entries: Iterable[Signature]) -> bool:
    """Whether the data is `{signature key: samples}`, as the peer takes it, and not `{input name: array}`."""
    if not isinstance(data, Mapping) or not data:
        return False
    keys, inputs = {entry.key for entry in entries}, {name for entry in entries for name in entry.inputs}
    if all((key is None or key in keys) and key not in inputs for key in data):
        return not any(isinstance(value, Column) for value in data.values())
    value = next(iter(data.values()))
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Mapping | Iterator | os.PathLike) or callable(first)


def _as_column(value: Any, where: str) -> Column | np.ndarray:
    if (
        hasattr(value, "chunks") and hasattr(value, "shape") and value.shape
    ):  # HDF5 or Zarr, which may be larger than memory
        return Column(value.shape, value.dtype, lambda: (np.asarray(value[row]) for row in range(value.shape[0])))
    return value if isinstance(value, Column) else np.atleast_1d(coercion.as_array(value, where))


def _as_labels(value: Any) -> np.ndarray:
    """A target that is no array, such as a detector's boxes, becomes one that holds no class."""
    try:
        return coercion.as_array(value, "")
    except DataError:
        return np.array(None)


def _stacks(rows: Iterable[np.ndarray], size: int | None) -> Iterator[np.ndarray]:
    """Rows in stacks of `size`, or as they are. The last stack repeats its rows to be full."""
    stream = iter(rows)
    if size is None:
        yield from stream
        return
    while batch := list(itertools.islice(stream, size)):
        yield np.stack(list(itertools.islice(itertools.cycle(batch), size)))
