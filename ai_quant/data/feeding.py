"""Match a user's arrays and iterables to the inputs of a model's signatures."""

import itertools
import math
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
from ai_quant.data.arrays import Column, appended_arrays, open_arrays
from ai_quant.data.labels import LABEL, class_numbers, split_labels
from ai_quant.data.sources.base import DataSource, Notes, Part, Wanted
from ai_quant.errors import DataError, listing, suggest
from ai_quant.model.calls import Feed, StatePairs
from ai_quant.model.graph import Graph, Signature


class Example(NamedTuple):
    """One call of a signature, with the class of each of its rows if that is known."""

    key: str  # of a signature
    feed: Feed
    labels: tuple[int, ...] | None


@frozen(eq=False)
class Feeder:
    """The reader of one user's data for one model. It gathers the warnings about that data."""

    graph: Graph
    state: StatePairs
    name: str  # of the data, in messages
    warnings: dict[str, None] = field(default_factory=dict)  # an ordered set
    notes: Notes = field(default_factory=Notes)
    _opened: dict[int, Callable[[], Iterable[Part]]] = field(default_factory=dict)  # by the id of a path

    def warn(self, message: str) -> None:
        self.warnings[f"{self.name}: {message}"] = None

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.graph, self.state, self.warn, self.notes)

    def examples(self, data: Any, limit: int | None = None) -> Iterator[Example]:
        """Stream the examples in `data`. With a limit, stop soon after that many of each signature."""
        if not _is_per_signature(data, self.graph.entry_points):
            return self._examples(data, self.graph.entry_points, limit)
        parts = (self._examples(part, (self._signature(key),), limit) for key, part in data.items())
        return itertools.chain.from_iterable(parts)

    def _signature(self, key: str | None) -> Signature:
        by_key = {signature.key: signature for signature in self.graph.entry_points}
        if len(by_key) == 1 and (key is None or "" in by_key):
            return self.graph.entry_points[0]
        if key not in by_key:
            raise DataError(f'{self.name}: the model has no signature "{key}"; {suggest(key, by_key)}')
        return by_key[key]

    def _examples(self, data: Any, signatures: tuple[Signature, ...], limit: int | None) -> Iterator[Example]:
        total_limit = None if limit is None else limit * len(signatures)
        if isinstance(data, str | os.PathLike):
            yield from itertools.islice(self._from_path(data, signatures, limit), total_limit)
            return
        if callable(data):
            data = data()
        if hasattr(data, "shape"):
            data = {"": data}
        if isinstance(data, Mapping):
            for part in _where_it_fits(signatures, partial(self._from_columns, data)):
                yield from itertools.islice(part, limit)
            return
        stream = itertools.islice(items.items_of(data, self.name), total_limit)
        for number, item in enumerate(stream):
            if items.is_path(item, self.graph):
                yield from self._from_parts(self._open(item)(), signatures, limit)
            elif items.names_its_signature(item):
                yield from self._from_item(item[1], number, self._signature(item[0]))
            else:
                for part in _where_it_fits(signatures, partial(self._from_item, item, number)):
                    yield from part

    def _from_path(self, path: PathLike, signatures: tuple[Signature, ...], limit: int | None) -> Iterator[Example]:
        if id(path) not in self._opened:
            self._opened[id(path)] = self._open(path)
        return self._from_parts(self._opened[id(path)](), signatures, limit)

    def _open(self, path: PathLike) -> Callable[[], Iterable[Part]]:
        """Open a file or a folder, and return the function that starts a pass over its parts."""
        record_inputs(path)
        source = path if isinstance(path, DataSource) else _source_of(path)
        if source:
            return source.open(self.wanted)
        saves = appended_arrays(Path(path))
        values = [{"": save} for save in saves] if saves else [open_arrays(Path(path))]
        return lambda: (Part(os.fspath(path), own) for own in values)

    def _from_parts(
        self, parts: Iterable[Part], signatures: tuple[Signature, ...], limit: int | None
    ) -> Iterator[Example]:
        for name, values in parts:
            yield from replace(self, name=name)._examples(values, signatures, limit)

    @cached_property
    def _input_names(self) -> set[str]:
        inputs = (item for signature in self.graph.entry_points for item in signature.inputs.items())
        return {key for name, tensor in inputs for key in (name, self.graph.tensors[tensor].label)}

    def _by_input(self, values: Mapping[Any, Any], signature: Signature) -> tuple[dict[str, Any], Any]:
        """Return the user's values under the names of the inputs, and their labels."""
        values, labels = split_labels(values, self._input_names)
        found: dict[str, Any] = {}
        for name, tensor in signature.inputs.items():
            keys = (f"{signature.key}/{name}", name, self.graph.tensors[tensor].label)
            present = [key for key in keys if key in values]
            if present:
                found[name] = values[present[0]]
        needed = list(self.wanted.inputs(signature))
        if len(needed) == 1 and len(values) == 1 and not found:
            return {needed[0]: next(iter(values.values()))}, labels
        missing = [name for name in needed if name not in found]
        if missing:
            has = listing((f'"{key}"' for key in values if key), 8)
            if not has:
                has = "one unnamed array" if values else "none"
            raise DataError(
                f'{self.name}: no array for the input "{missing[0]}" (it has {has}); key them by input name'
            )
        return found, labels

    def _from_columns(self, arrays: Mapping[Any, Any], signature: Signature) -> Iterator[Example]:
        """Check one array per input now, and stream its samples later."""
        values, labels = self._by_input(arrays, signature)
        columns = {name: _as_column(value, self._where(name)) for name, value in values.items()}
        sizes = {name: self._rows_per_feed(column.shape, signature, name) for name, column in columns.items()}
        counts = {name: math.ceil(len(column) / (sizes[name] or 1)) for name, column in columns.items()}
        if len(set(counts.values())) > 1:
            found = listing(f'{count} for "{name}"' for name, count in counts.items())
            raise DataError(f"{self.name}: the numbers of samples differ ({found}); make them equal")
        streams = [_stacks(column, sizes[name]) for name, column in columns.items()]
        targets: Iterator[Any] = itertools.repeat(None)
        if labels is not None and columns:
            first = next(iter(columns))
            targets = self._label_stream(labels, len(columns[first]), sizes[first], counts[first])
        rows = zip(*streams, strict=True) if columns else [()]
        feeds = (dict(zip(columns, row, strict=True)) for row in rows)
        labelled = enumerate(zip(feeds, targets, strict=False))
        return (self._coerced(feed, target, signature, number) for number, (feed, target) in labelled)

    def _rows_per_feed(self, shape: tuple[int, ...], signature: Signature, name: str) -> int | None:
        """Return how many rows of an array are stacked into one feed, or None if each row is a feed as it is."""
        tensor = self.graph.tensors[signature.inputs[name]]
        accepted = coercion.accepted_shape(tensor)
        if coercion.coerced_shape(shape[1:], tensor) is not None:
            return None
        if accepted and accepted[0] > 1 and coercion.matches(shape[1:], accepted[1:]):
            return accepted[0]
        if coercion.coerced_shape(shape, tensor) is not None:
            return shape[0]
        raise coercion.shape_error(shape[1:], tensor, self._where(name))

    def _label_stream(self, labels: Any, rows: int, size: int | None, feeds: int) -> Iterator[Any]:
        """Return the labels of each feed in turn, or endless None if they do not match the samples."""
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

    def _from_item(self, item: Any, number: int, signature: Signature) -> Iterable[Example]:
        """Return the examples in one element of an iterable, which is a sample or a batch of them."""
        order = items.input_order(self.graph, signature)
        values, labels = self._by_input(items.named(item, order), signature)
        if len(values) > 1 and items.could_be_swapped(item):
            self.warn(
                f"its lists feed the inputs in the model's order ({listing(order, 8)}); to be sure, yield dictionaries"
            )
        arrays = {name: coercion.as_array(value, self._where(name, number)) for name, value in values.items()}
        labels = None if labels is None else _as_labels(labels)
        shapes = [coercion.coerced_shape(a.shape, self.graph.tensors[signature.inputs[n]]) for n, a in arrays.items()]
        if None in shapes and all(array.ndim for array in arrays.values()):
            try:
                batch = self._from_columns(arrays if labels is None else {**arrays, LABEL: labels}, signature)
            except DataError:
                pass  # not a batch either, so the shape of the whole is what to report
            else:
                return list(batch)
        return [self._coerced(arrays, labels, signature, number)]

    def _coerced(self, arrays: Mapping[str, Any], labels: Any, signature: Signature, number: int) -> Example:
        """Return one sample in the types and shapes of the signature's inputs."""
        feed: Feed = {}
        for name, value in arrays.items():
            tensor = self.graph.tensors[signature.inputs[name]]
            where = self._where(name, number)
            array = np.asarray(value)
            shape = coercion.coerced_shape(array.shape, tensor)
            if shape is None:
                raise coercion.shape_error(array.shape, tensor, where)
            feed[name] = coercion.coerced_values(array, tensor, where).reshape(shape)
        rows = next((len(value) for value in feed.values() if value.ndim > 1), 1)
        return Example(signature.key, feed, class_numbers(labels, rows))

    def _where(self, name: str, number: int | None = None) -> str:
        where = f'{self.name}, input "{name}"'
        return where if number is None else f"{where}, sample {number}"


def _source_of(path: PathLike) -> DataSource | None:
    if os.fspath(path).endswith((".npz", ".npy")) and os.path.isfile(path):
        return None  # which spares the common case the import of the other readers
    from ai_quant.data.sources.choice import source_of

    return source_of(path)


def _where_it_fits(
    signatures: Iterable[Signature], attempt: Callable[[Signature], Iterable[Example]]
) -> list[Iterable[Example]]:
    """Return the examples for each signature that takes the data. If none does, raise the first one's error."""
    parts = []
    errors = []
    for signature in signatures:
        try:
            parts.append(attempt(signature))
        except DataError as error:
            errors.append(error)
    if not parts:
        raise errors[0]
    return parts


def _is_per_signature(data: Any, signatures: Iterable[Signature]) -> bool:
    """Return whether the data is `{signature key: samples}`, as in litert-quantizer, and not `{input: array}`."""
    if not isinstance(data, Mapping) or not data:
        return False
    keys = {signature.key for signature in signatures}
    inputs = {name for signature in signatures for name in signature.inputs}
    if all((key is None or key in keys) and key not in inputs for key in data):
        return not any(isinstance(value, Column) for value in data.values())
    value = next(iter(data.values()))
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Mapping | Iterator | os.PathLike) or callable(first)


def _as_column(value: Any, where: str) -> Column | np.ndarray:
    is_on_disk = hasattr(value, "chunks") and hasattr(value, "shape")  # HDF5 or Zarr, which may exceed memory
    if is_on_disk and value.shape:
        return Column(value.shape, value.dtype, lambda: (np.asarray(value[row]) for row in range(value.shape[0])))
    return value if isinstance(value, Column) else np.atleast_1d(coercion.as_array(value, where))


def _as_labels(value: Any) -> np.ndarray:
    """Return labels as an array. A target that is none, such as a detector's boxes, gives one without a class."""
    try:
        return coercion.as_array(value, "")
    except DataError:
        return np.array(None)


def _stacks(rows: Iterable[np.ndarray], size: int | None) -> Iterator[np.ndarray]:
    """Yield rows in stacks of `size`, or as they are. The last stack repeats its rows to be full."""
    stream = iter(rows)
    if size is None:
        yield from stream
        return
    while batch := list(itertools.islice(stream, size)):
        yield np.stack(list(itertools.islice(itertools.cycle(batch), size)))
