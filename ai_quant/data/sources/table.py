"""Read a CSV file with one sample on each row, or a log with one time step on each."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.base import text
from ai_quant.base.scratch import scratch_file
from ai_quant.data import coercion
from ai_quant.data.arrays import Column
from ai_quant.data.labels import LABEL, LABEL_COLUMNS
from ai_quant.data.row_numbers import is_row_name, numbers_the_rows
from ai_quant.data.sources.base import ClassesLike, DataSource, Part, Wanted
from ai_quant.data.sources.classes import numbered
from ai_quant.data.sources.numbers import COMMA, POINT, is_number, parse_number, parse_numbers
from ai_quant.data.sources.sheet import TOTAL, Sheet, is_comment
from ai_quant.data.sources.windows import Layout, evenly_spelled, is_clock, layout_of, window_starts
from ai_quant.errors import DataError, listing, suggest
from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Tensor

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")  # workbooks, to be refused by name
_AVERAGE = re.compile(r"(grand )?(average|mean):?", re.IGNORECASE)
_PROBED_ROWS = 20  # enough to tell a column of text from one of numbers
_MOST_EXTRAS = 1 << 16  # columns that are no features; spreadsheets hold a quarter as many
_MOST_NAMED = 6  # columns in a message
_NUMBERED = re.compile(r"(\D*)([0-9]{1,9})\]?")


@dataclass(frozen=True)
class CsvFile(DataSource):
    """The columns fill the model's input in order, or feed the inputs that they are named after.

    `columns` and `label_column` are names from the header, or numbers from 1. In `columns`, "a:b" is a range.
    `decimal` is "." or ",", for a file that leaves it in doubt. `header` says whether the first row of numbers
    names the columns, as wavelengths do. `stride` is the number of rows from one window of a log to the next.
    """

    _: KW_ONLY
    columns: Sequence[str | int] | None = None
    label_column: str | int | None = None
    decimal: str | None = None
    header: bool | None = None
    classes: ClassesLike | None = None
    stride: int | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, POINT, COMMA):
            raise DataError(f'{self.path}, decimal: "{self.decimal}" is unknown; use "." or ","')
        if self.header is not None and not isinstance(self.header, bool):
            raise DataError(f"{self.path}, header: {self.header} is not valid; give true or false")
        if self.stride is not None and (type(self.stride) is not int or self.stride < 1):
            raise DataError(f"{self.path}, stride: {self.stride} is not valid; give a number of rows, from 1")
        if self.columns is not None and not isinstance(self.columns, list | tuple | range):
            raise DataError(f"{self.path}, columns: {self.columns} is no list; give a list of names or numbers")

    def open(self, wanted: Wanted) -> Callable[[], Iterable[Part]]:
        sheet = Sheet.open(Path(self.path), self.decimal, self.header)
        inputs, label, by_input = self._first_fit(sheet, wanted)
        columns = list(itertools.chain.from_iterable(by_input.values()))
        mark = self.decimal or sheet.decimal_mark(columns)
        matrix = _Matrix(len(columns))
        class_names = []
        for cells, numbers in _samples(sheet, columns, label, mark, wanted):
            matrix.append(numbers)
            if label is not None:
                class_names.append(_cell(cells, label))
        shape = coercion.row_shape(next(iter(inputs.values())))
        layout = self._layout(shape, len(columns)) if len(inputs) == 1 else None
        if layout:
            class_names = list(evenly_spelled(class_names, layout.steps))
            starts = window_starts(matrix.count, layout.steps, self.stride or layout.steps, class_names)
            if not starts:
                rows = text.counted(matrix.count, "row")
                raise DataError(f"{self.path}: it has {rows}, and one window takes {layout.steps}; give a longer log")
            windows = partial(matrix.windows, starts, layout, shape)
            values: dict[Any, Any] = {"": Column((len(starts), *shape), np.dtype(float), windows)}
            class_names = [class_names[first + layout.steps - 1] for first in starts if class_names]
        elif self.stride:
            raise DataError(f"{self.path}: each of its rows is a whole sample, and no time step; leave the stride out")
        else:
            values = _by_row(matrix, inputs, by_input)
        labels = self._labels(class_names, mark, wanted) if class_names else None
        if labels is not None:
            values[LABEL] = labels
        return lambda: [Part(str(self.path), values)]

    def _layout(self, shape: Shape, columns: int) -> Layout | None:
        """Return how rows of so many columns make a window, unless one fills the input by itself."""
        return None if _fills(columns, math.prod(shape)) else layout_of(shape, columns, self.stride is not None)

    def _log_columns(self, sheet: Sheet, columns: list[int], shape: Shape, wanted: Wanted) -> list[int] | None:
        """Return the columns of a log's channels, or None if the table is no log."""
        if not self.columns:
            names = dict(enumerate(map(_plain, sheet.header)))
            columns = [i for i in columns if not is_clock(names.get(i, ""))]
            for size in (size for size in reversed(shape) if 1 <= size < len(columns) < math.prod(shape) // 2):
                if self._layout(shape, len(columns)) is None and self._layout(shape, size):
                    fewer = _without_extras(sheet, columns, size, wanted)
                    columns = fewer if len(fewer) == size else columns
        return columns if self._layout(shape, len(columns)) else None

    def _first_fit(self, sheet: Sheet, wanted: Wanted) -> tuple[dict[str, Tensor], int | None, dict[str, list[int]]]:
        """Return the inputs of the first signature that the columns fit, the label's column, and each input's."""
        errors = []
        for signature in wanted.signatures:
            inputs = wanted.inputs(signature)
            try:
                label = self._label(sheet, inputs)
                return inputs, label, self._assign(sheet, inputs, label, wanted)
            except DataError as error:
                errors.append(error)
        raise errors[0]

    def _label(self, sheet: Sheet, inputs: Mapping[str, Tensor]) -> int | None:
        """Return the column of the labels: the one that is given, or one with a usual name that is no feature."""
        if self.label_column is not None:
            return _find(sheet, self.label_column)
        names = [_plain(name) for name in sheet.header]
        taken = set(map(_plain, inputs))
        taken |= {names[i] for i in self._chosen(sheet) if i < len(names)}
        if sheet.width == sum(math.prod(coercion.row_shape(tensor)) for tensor in inputs.values()) or "x" in names:
            taken.add("y")  # then it is a coordinate
        return next((names.index(name) for name in LABEL_COLUMNS if name in names and name not in taken), None)

    def _chosen(self, sheet: Sheet) -> list[int]:
        """Return the columns that the option `columns` lists."""
        chosen: list[int] = []
        for column in self.columns or ():
            first, colon, last = str(column).partition(":")
            is_range = colon and _plain(str(column)) not in map(_plain, sheet.header)
            if is_range:
                chosen += range(_find(sheet, first), _find(sheet, last) + 1)
            else:
                chosen.append(_find(sheet, column))
        return chosen

    def _assign(
        self, sheet: Sheet, inputs: Mapping[str, Tensor], label: int | None, wanted: Wanted
    ) -> dict[str, list[int]]:
        """Return the columns of each input."""
        if len(inputs) != 1:
            return {name: _named_after(sheet, name, tensor) for name, tensor in inputs.items()}
        ((name, tensor),) = inputs.items()
        size = math.prod(coercion.row_shape(tensor))
        if not self.columns and 0 < size < sheet.width - _MOST_EXTRAS:
            raise self._misfit(sheet, range(sheet.width), size)
        columns = self._chosen(sheet) or [i for i in range(sheet.width) if i != label]
        if not _fills(len(columns), size) and (
            channels := self._log_columns(sheet, columns, coercion.row_shape(tensor), wanted)
        ):
            return {name: channels}
        if not self.columns and len(columns) != size:
            columns = _without_extras(sheet, columns, size, wanted)
        chosen = set(columns)
        if not _fills(len(columns), size):
            raise self._misfit(sheet, columns, size)
        if not self.columns and size > 1:
            _refuse_stand_ins(sheet, columns, label)
        if not self.columns and _is_shuffled([_plain(title) for i, title in enumerate(sheet.header) if i in chosen]):
            wanted.warn(f"its columns are numbered out of order, and {_order(sheet, columns)}")
        return {name: columns}

    def _misfit(self, sheet: Sheet, columns: Sequence[int], size: int) -> DataError:
        fix = "name the label with --label-column (label_column=), or the features with --columns (columns=)"
        log = "give one sample on each row, or for a log name its channels with --columns, and pass --stride"
        return DataError(
            f"{self.path}: it has {text.counted(len(columns), 'column')} of features ({_titles(sheet, columns)}), but "
            f"the model takes {abs(size):,}; {fix if len(columns) > size else log}"
        )

    def _labels(self, names: Sequence[str], mark: str, wanted: Wanted) -> np.ndarray | None:
        """Return the number of each row's class, or None if the cells cannot serve as labels."""
        if "" in names:
            wanted.warn("some rows have no label, so the labels are not used")
            return None
        numbers = [parse_number(name, mark) for name in names]
        if self.classes is None and None not in numbers:
            return np.array(numbers)
        return numbered(names, self.classes, wanted)


class _Matrix:
    """The parsed rows, in a temporary file."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self._row_bytes = np.dtype(float).itemsize * width
        self._file = scratch_file()

    def append(self, numbers: np.ndarray) -> None:
        self._file.write(numbers.tobytes())
        self.count += 1

    def rows(self, columns: slice, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        for number in range(self.count):
            self._file.seek(number * self._row_bytes)
            yield np.frombuffer(self._file.read(self._row_bytes))[columns].reshape(shape)

    def windows(self, starts: Sequence[int], layout: Layout, shape: Shape) -> Iterator[np.ndarray]:
        for first in starts:
            self._file.seek(first * self._row_bytes)
            window = np.frombuffer(self._file.read(layout.steps * self._row_bytes)).reshape(layout.steps, -1)
            yield (window.T if layout.is_time_last else window).reshape(shape)


def _by_row(matrix: _Matrix, inputs: Mapping[str, Tensor], by_input: Mapping[str, list[int]]) -> dict[Any, Any]:
    """Return the samples of each input, where each row is one."""
    values = {}
    start = 0
    for name, own in by_input.items():
        stop = start + len(own)
        shape = np.empty(len(own)).reshape(coercion.row_shape(inputs[name])).shape  # with a size in place of -1
        rows = partial(matrix.rows, slice(start, stop), shape)
        values[name if len(by_input) > 1 else ""] = Column((matrix.count, *shape), np.dtype(float), rows)
        start = stop
    return values


def _samples(
    sheet: Sheet, columns: Sequence[int], label: int | None, mark: str, wanted: Wanted
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield each sample's cells and numbers. A warning or an error names any other row, except a comment."""
    for line in sheet.skipped_lines:
        wanted.warn(f"line {line} is left out, as it is taken for a title or a header")
    pending = None  # a line of words may close the table, and is an error only if a sample follows it
    for line, cells in sheet.data_rows():
        padded = cells + [""] * (sheet.width - len(cells))
        numbers = parse_numbers([padded[i] for i in columns], [mark])
        is_faulty = bool(np.isnan(numbers).any()) or len(cells) > sheet.width
        lacks_label = label is not None and not _cell(cells, label)
        if is_faulty and is_comment(cells) and sum(map(is_number, cells)) < 2:
            continue
        if _is_aside(cells, is_faulty, lacks_label):
            wanted.warn(f'line {line} is left out, as it starts with "{text.shortened(_first(cells), 30)}"')
        elif is_faulty and not any(map(is_number, cells)):
            pending = pending or _fault(sheet, line, cells, columns, numbers)
            wanted.warn(f"line {line} is left out, as it holds no number")
        elif pending or is_faulty:
            raise pending or _fault(sheet, line, cells, columns, numbers)
        else:
            yield cells, numbers


def _is_aside(cells: Sequence[str], is_faulty: bool, lacks_label: bool) -> bool:
    """Return whether a row is a summary of the others, or a sample that was commented out."""
    first = _first(cells)
    if TOTAL.fullmatch(first):  # as a sample, a total would stretch every range
        return True
    if _AVERAGE.fullmatch(first):  # this may well be a class, and a true average lies within the ranges
        return is_faulty or lacks_label
    if not is_faulty or not first.startswith("#") or first[1:2].isupper():  # "#N/A" is a value that needs mending
        return False
    return is_comment(cells) or len(cells) == 1 or is_number(first[1:])


def _first(cells: Sequence[str]) -> str:
    return next(cell for cell in cells if cell)


def _cell(cells: Sequence[str], column: int) -> str:
    """Return a cell of a row, which has lost its empty cells at the end."""
    return cells[column] if column < len(cells) else ""


def _fills(columns: int, size: int) -> bool:
    """Return whether so many columns fill an input. A negative size stands for any multiple of it."""
    if size > 0:
        return columns == size
    return columns > 0 and columns % size == 0


def _fault(sheet: Sheet, line: int, cells: Sequence[str], columns: Sequence[int], numbers: np.ndarray) -> DataError:
    """Return the error for a row that is no whole sample."""
    where = f"{sheet.path}, line {line}"
    if len(cells) > sheet.width:
        return DataError(f"{where}: it has {len(cells)} cells, and the table {sheet.width}; remove or quote the extra")
    column = columns[np.isnan(numbers).argmax()]
    where = f"{where}, column {_title(sheet, column)}"
    cell = _cell(cells, column)
    if not cell:
        return DataError(f"{where}: the value is missing; fill it in as in training, or remove the row")
    if is_number(cell):
        return DataError(f'{where}: "{cell}" has another decimal mark than the rest; write all numbers one way')
    return DataError(f'{where}: "{text.shortened(cell, 40)}" is not a number; correct it, or remove the row')


def _without_extras(sheet: Sheet, columns: list[int], size: int, wanted: Wanted) -> list[int]:
    """Leave out empty columns, one that numbers the rows, and then those of text, until the rest fit."""
    first_rows = [cells for _, cells in itertools.islice(sheet.data_rows(), _PROBED_ROWS)]
    rows = [cells for cells in first_rows if not is_comment(cells) and not TOTAL.fullmatch(_first(cells))]
    filled = np.zeros(max(sheet.width, *map(len, rows), 0), bool)
    numeric = filled.copy()
    for cells in rows:
        filled[: len(cells)] |= np.fromiter(map(bool, cells), bool)
        numeric[: len(cells)] |= np.isfinite(parse_numbers(cells))
    names = dict(enumerate(map(_plain, sheet.header)))
    columns = [i for i in columns if filled[i] or names.get(i)]
    counters = [i for i in columns if i in names and (is_row_name(names[i]) or (not names[i] and i == columns[0]))]
    if len(columns) != size and counters:
        is_first = counters[0] == columns[0]
        columns.remove(counters[0])
        if not is_first:
            wanted.warn(f"the column {_title(sheet, counters[0])} is left out, and {_order(sheet, columns)}")
    words = [i for i in columns if not numeric[i]]
    if words and len(columns) - len(words) == size:
        wanted.warn(f"columns without numbers are left out: {listing(_title(sheet, i) for i in words)}")
        return [i for i in columns if i not in words]
    return columns


def _refuse_stand_ins(sheet: Sheet, columns: Sequence[int], label: int | None) -> None:
    """Raise if the columns fill the input only with one that numbers the rows, or that seems to hold labels."""
    names = dict(enumerate(map(_plain, sheet.header)))

    def cells(column: int) -> Iterator[str]:
        return (_cell(row, column) for _, row in sheet.data_rows())

    for column in columns:
        name = names.get(column)
        is_first = column == columns[0]
        if (is_first and name == "") or numbers_the_rows(name or "", cells(column), is_first):
            role = "number the rows"
        elif name == "y" and label is None and "x" not in names.values() and all(map(str.isdecimal, cells(column))):
            role = "hold labels"
        else:
            continue
        raise DataError(
            f"{sheet.path}: its column {_title(sheet, column)} seems to {role}, and without it a feature is missing; "
            "add that feature, or if the model does take this one, name the features with --columns (columns=)"
        )


def _is_shuffled(titles: Sequence[str]) -> bool:
    """Return whether titles run as f1, f10, f2, which sorting by name leaves. Training may have used either order."""
    matches = [match for match in map(_NUMBERED.fullmatch, titles) if match]
    stems = {match[1] for match in matches}
    numbers = [int(match[2]) for match in matches]
    return len(matches) == len(titles) and len(stems) == 1 and numbers != sorted(numbers)


def _order(sheet: Sheet, columns: Sequence[int]) -> str:
    return (
        f"the features are fed in the file's order ({_titles(sheet, columns)}); for another, pass --columns (columns=)"
    )


def _named_after(sheet: Sheet, name: str, tensor: Tensor) -> list[int]:
    """Return the column NAME, or for a wider input the columns NAME_0, NAME_1 and so on."""
    pattern = re.compile(rf"{re.escape(_plain(name))}(?:[_.\[ ]?([0-9]{{1,9}})\]?)?")
    size = math.prod(coercion.row_shape(tensor))
    matches = ((pattern.fullmatch(_plain(title)), i) for i, title in enumerate(sheet.header))
    found = sorted((int(match[1] or -1), i) for match, i in matches if match)
    if size == 1 and [number for number, _ in found].count(-1) == 1:
        found = found[:1]
    if not _fills(len(found), size):
        titles = f'"{name}"' if size == 1 else f'"{name}_0" to "{name}_{abs(size) - 1}"'
        raise DataError(f'{sheet.path}: it has {len(found)} columns for the input "{name}"; name them {titles}')
    return [i for _, i in found]


def _find(sheet: Sheet, column: str | int) -> int:
    """Return the index of a column that is given by name, or by number from 1."""
    matches = [i for i, name in enumerate(sheet.header) if _plain(name) == _plain(str(column))]
    if len(matches) > 1 and isinstance(column, str):
        raise DataError(f'{sheet.path}: {len(matches)} columns are named "{column}"; give a number in its place')
    if matches and isinstance(column, str):
        return matches[0]
    if re.fullmatch(r"[0-9]{1,9}(\.0)?", str(column)) and 1 <= float(column) <= sheet.width:
        return int(float(column)) - 1
    fix = suggest(column, sheet.header) if sheet.header else f"it has no header, so give 1 to {sheet.width}"
    raise DataError(f'{sheet.path}: it has no column "{column}"; {fix}')


def _title(sheet: Sheet, column: int) -> str:
    """Return how a message names a column."""
    name = _cell(sheet.header, column)
    return f'"{text.shortened(name, 30)}"' if name else str(column + 1)


def _titles(sheet: Sheet, columns: Sequence[int]) -> str:
    named = ", ".join(_title(sheet, i) for i in columns[:_MOST_NAMED])
    return f"{named} and {len(columns) - _MOST_NAMED} more" if len(columns) > _MOST_NAMED else named


def _plain(name: str) -> str:
    return " ".join(name.lstrip("# ").casefold().split())
