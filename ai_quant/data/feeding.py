"""Match a user's arrays and iterables to the inputs of a model's signatures."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ai_quant.base.files import PathLike
from ai_quant.base.input_files import record_inputs
from ai_quant.base.shared_arrays import is_shared
from ai_quant.data import coercion, items
from ai_quant.data.arrays import Column, appended_arrays, open_arrays
from ai_quant.data.frames import with_frames_read
from ai_quant.data.keys import Keys, is_addressed_to
from ai_quant.data.labels import LABEL, Labels, classes_of
from ai_quant.data.sources.base import DataSource, Notes, Part, Wanted
from ai_quant.errors import DataError, listing, suggest
from ai_quant.litert.model.calls import Feed, StatePairs
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.ops.inputs import channel_axis

Signatures = tuple[Signature, ...]
Opened = list[tuple[Signatures, Callable[[], Iterable[Part]]]]  # whom each source feeds, and what starts a pass over it


class Example(NamedTuple):
    """One call of a signature, with the class of each of its rows if that is known."""

    key: str  # of a signature
    feed: Feed
    labels: Labels | None


@dataclass(frozen=True, eq=False)
class Feeder:
    """The reader of one user's data for one model. It gathers the warnings about that data."""

    graph: Graph
    state: StatePairs
    name: str  # of the data, in messages
    warnings: dict[str, None] = field(default_factory=dict)  # an ordered set
    notes: Notes = field(default_factory=Notes)
    _opened: dict[tuple[int, str], Opened] = field(default_factory=dict)  # by the id of a path, and whom it is for

    def warn(self, message: str) -> None:
        self.warnings[f"{self.name}: {message}"] = None

    def wanted(self, *signatures: Signature) -> Wanted:
        """Return what these signatures, or else all, ask of the data."""
        return Wanted(self.graph, self.state, self.warn, self.notes, signatures or self.graph.entry_points)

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

    def _examples(self, data: Any, signatures: Signatures, limit: int | None) -> Iterator[Example]:
        # The samples of one signature may follow any number of another's.
        total_limit = limit if len(signatures) == 1 else None
        if isinstance(data, str | os.PathLike):
            yield from itertools.islice(self._from_path(data, signatures, limit), total_limit)
            return
        if callable(data):
            data = data()
        keys = Keys(self.wanted(*signatures), self.name)
        if hasattr(data, "shape") or isinstance(data, Mapping) or keys.is_one_item(data):
            for arrays in keys.parts(data) if isinstance(data, Mapping) else [data]:
                for part in self._where_it_fits(arrays, signatures, partial(self._from_columns, arrays)):
                    yield from itertools.islice(part, limit)
            return
        stream = itertools.islice(items.items_of(data, self.name), total_limit)
        for number, item in enumerate(stream):
            if items.is_path(item, self.graph):
                yield from self._from_sources(self._open(item, signatures), limit)
            elif items.names_its_signature(item):
                yield from self._from_item(item[1], number, self._signature(item[0]))
            else:
                for part in self._where_it_fits(item, signatures, partial(self._from_item, item, number)):
                    yield from part

    def _where_it_fits(
        self, data: Any, signatures: Signatures, attempt: Callable[[Signature], Iterable[Example]]
    ) -> list[Iterable[Example]]:
        """Return the examples for each signature that takes the data. Raise if none does, or one that it names."""
        if isinstance(data, Mapping):
            Keys(self.wanted(), self.name).refuse_unknown_signatures(data)
        parts = []
        errors = []
        for signature in signatures:
            try:
                parts.append(attempt(signature))
            except DataError as error:
                if is_addressed_to(data, signature):
                    raise
                errors.append(error)
        if not parts:
            raise errors[0]
        return parts

    def _from_path(self, path: PathLike, signatures: Signatures, limit: int | None) -> Iterator[Example]:
        key = id(path), " ".join(signature.key for signature in signatures)
        if key not in self._opened:
            self._opened[key] = self._open(path, signatures)
        return self._from_sources(self._opened[key], limit)

    def _open(self, path: PathLike, signatures: Signatures) -> Opened:
        """Open a file or a folder. Subfolders that are named after signatures feed those alone."""
        record_inputs(path)
        named = {s.key: s for s in signatures if len(signatures) > 1 and os.path.isdir(Path(path, s.key))}
        if not named:
            return [(signatures, self._open_source(path, signatures))]
        others = sorted(name for name in os.listdir(path) if name not in named and os.path.isdir(Path(path, name)))
        if others:
            self.warn(f"subfolders that name no signature are left out: {listing(others)}")
        opened: Opened = []
        for key, signature in named.items():
            own = replace(path, path=Path(path, key)) if isinstance(path, DataSource) else Path(path, key)
            opened.append(((signature,), self._open_source(own, (signature,))))
        return opened

    def _open_source(self, path: PathLike, signatures: Signatures) -> Callable[[], Iterable[Part]]:
        source = path if isinstance(path, DataSource) else _source_of(path)
        if source:
            self.notes.classes = getattr(source, "classes", None)
            return source.open(self.wanted(*signatures))
        saves = appended_arrays(Path(path))
        values = [{"": save} for save in saves] if saves else [open_arrays(Path(path))]
        return lambda: (Part(os.fspath(path), own) for own in values)

    def _from_sources(self, opened: Opened, limit: int | None) -> Iterator[Example]:
        for signatures, start in opened:
            for name, values in start():
                yield from replace(self, name=name)._examples(values, signatures, limit)

    def _by_input(self, item: Any, signature: Signature) -> tuple[dict[str, Any], Any]:
        """Return the user's values under the names of the inputs, and their labels."""
        wanted = self.wanted(signature)
        keys = Keys(wanted, self.name)
        arrays = with_frames_read(keys.listed(item, signature), wanted.inputs(signature), self.name)
        return keys.by_input(arrays, signature)

    def _from_columns(self, arrays: Any, signature: Signature) -> Iterator[Example]:
        """Check one array per input now, and stream its samples later."""
        values, labels = self._by_input(arrays, signature)
        columns = {name: self._column(value, signature, name) for name, value in values.items()}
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

    def _column(self, value: Any, signature: Signature, name: str) -> Column | np.ndarray:
        """Return an input's array, with its rows in the input's shape if one of the two is flattened."""
        column = _as_column(value, self._where(name))
        tensor = self.graph.tensors[signature.inputs[name]]
        if not coercion.differs_by_flattening(column.shape, tensor):
            return column
        shape = coercion.row_shape(tensor)
        axis = channel_axis(shape)
        if axis is not None and shape[axis] > 1:
            order = "the colours of each pixel together" if axis == -1 else "one colour after another"
            self.warn(f"its flat rows are read as {list(shape)}, with {order}; for another order, reshape them")
        return Column((len(column), *shape), column.dtype, lambda: (row.reshape(shape) for row in column))

    def _rows_per_feed(self, shape: tuple[int, ...], signature: Signature, name: str) -> int:
        tensor = self.graph.tensors[signature.inputs[name]]
        count = coercion.rows_per_feed(shape, tensor)
        if count is None:
            raise coercion.shape_error(shape[1:], tensor, self._where(name))
        return count

    def _label_stream(self, labels: Any, rows: int, size: int, feeds: int) -> Iterator[Any]:
        """Return the labels of each feed in turn, or endless None if they do not match the samples."""
        column = labels if isinstance(labels, Column) else np.atleast_1d(_as_labels(labels))
        if isinstance(column, Column) and column.dtype.hasobject:
            self.warn("its labels are pickled, so they are not used; save them as labels.astype(str), or as numbers")
            return itertools.repeat(None)
        if isinstance(labels, np.integer):  # the class of a whole file
            return itertools.repeat(np.repeat(labels, size if size and feeds > 1 else 1))
        if len(column) == rows:
            return _stacks(column, size)
        if feeds == 1:
            return _stacks(column, len(column)) if len(column) else itertools.repeat(None)
        if column.dtype.kind != "O":  # which is a target of another kind
            self.warn(f"it has {len(column)} labels for {rows} samples, so the labels are not used")
        return itertools.repeat(None)

    def _from_item(self, item: Any, number: int, signature: Signature) -> Iterable[Example]:
        """Return the examples in one element of an iterable, which is a sample or a batch of them."""
        values, labels = self._by_input(item, signature)
        arrays = {name: coercion.as_array(value, self._where(name, number)) for name, value in values.items()}
        labels = None if labels is None else _as_labels(labels)
        shapes = [coercion.coerced_shape(a.shape, self.graph.tensors[signature.inputs[n]]) for n, a in arrays.items()]
        if None in shapes and all(array.ndim for array in arrays.values()):
            is_flat = all(array.ndim == 1 for array in arrays.values())
            readings = [arrays, {name: array[None] for name, array in arrays.items()}] if is_flat else [arrays]
            for reading in readings:
                try:
                    batch = self._from_columns(reading if labels is None else {**reading, LABEL: labels}, signature)
                except DataError:
                    continue  # if it is no batch either, the shape of the whole is what to report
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
            # A shared array is of a recorded call, which was coerced then.
            feed[name] = array if is_shared(array) else coercion.coerced_values(array, tensor, where).reshape(shape)
        rows = next((len(value) for value in feed.values() if value.ndim > 1), 1)
        return Example(signature.key, feed, classes_of(labels, rows))

    def _where(self, name: str, number: int | None = None) -> str:
        where = f'{self.name}, input "{name}"'
        return where if number is None else f"{where}, sample {number}"


def _source_of(path: PathLike) -> DataSource | None:
    if os.fspath(path).endswith((".npz", ".npy")) and os.path.isfile(path):
        return None  # which spares the common case the import of the other readers
    from ai_quant.data.sources.choice import source_of

    return source_of(path)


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


def _stacks(rows: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Yield rows in stacks of `size`, or as they are if that is 0. The last stack repeats its rows to be full."""
    stream = iter(rows)
    if not size:
        yield from stream
        return
    while batch := list(itertools.islice(stream, size)):
        yield np.stack(list(itertools.islice(itertools.cycle(batch), size)))
