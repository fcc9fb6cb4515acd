"""Find the table in a CSV file as people save it: its encoding, separator, header and decimal mark."""

import codecs
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from ai_quant.data.arrays import readable
from ai_quant.data.sources.numbers import COMMA, POINT, is_number, parse_number
from ai_quant.errors import DataError, one_line

MAX_LINE_CHARACTERS = 32 << 20
LABEL_COLUMNS = ("label", "labels", "y", "class", "target")
_SEPARATORS = ",\t;| "  # of those that fit equally well, the first wins
_LOOKED_AT_ROWS, _LOOKED_AT_CELLS = 40, 20_000
_INVISIBLE = " \t\r\n\ufeff\u200b\u00a0\u202f\x1a"
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "?")
_SUMMARY = re.compile(r"(grand |sub-?)?(totals?|sum|summe|average|mean):?", re.IGNORECASE)

Value = TypeVar("Value")
Row = tuple[int, list[str]]  # the number of its line, and its cells


@dataclass(frozen=True)
class Sheet:
    path: Path
    encoding: str
    separator: str
    header: tuple[str, ...] = ()
    first_line: int = 0  # of the data
    width: int = 0

    @classmethod
    def open(cls, path: Path, decimal: str | None) -> "Sheet":
        encoding = _encoding_of(path)
        candidates = [cls(path, encoding, separator) for separator in sorted(_SEPARATORS, key=lambda s: s == decimal)]
        sheet, rows = max(((c, c._first_rows()) for c in candidates), key=lambda pair: _fitness(pair[1]))
        counts = [sum(map(is_number, cells)) for _, cells in rows]
        if not any(counts):
            raise DataError(f"{path}: it has no row of numbers; give one sample on each row")
        usual = _commonest([count for count in counts if count])
        width = _commonest([len(cells) for (_, cells), count in zip(rows, counts, strict=True) if count == usual])
        start = next(
            i for i, count in enumerate(counts) if _is_data(rows[i][1], count, usual) and not _is_header(rows, i)
        )
        headers = (cells for _, cells in rows[:start] if 1 + sum(map(bool, cells[1:])) >= max(usual, min(width, 2)))
        # Of several, the widest. A later one holds units, and an earlier one of a single cell is a title.
        header = max(headers, key=lambda cells: sum(map(bool, cells)), default=[])
        return replace(sheet, header=tuple(header), first_line=rows[start][0], width=max(len(header), width))

    def data_rows(self) -> Iterator[Row]:
        """Without the header where it repeats, as in files that were joined."""
        return ((n, cells) for n, cells in self._rows() if n >= self.first_line and tuple(cells) != self.header)

    def decimal_mark(self, columns: Sequence[int]) -> str:
        """The first cell that only one mark explains decides. "1,234" and "1.234" do not."""
        doubtful = None
        for line, cells in self.data_rows():
            for cell in (cells[i] for i in columns if i < len(cells) and (POINT in cells[i] or COMMA in cells[i])):
                with_point, with_comma = parse_number(cell, POINT), parse_number(cell, COMMA)
                if (with_point is None) != (with_comma is None):
                    return COMMA if with_point is None else POINT
                # Where commas part the cells, a point is decimal.
                if with_point != with_comma and (COMMA in cell or self.separator == ";"):
                    doubtful = doubtful or f'line {line}: "{cell}" could be {with_point:g} or {with_comma:g}'
        if doubtful:
            raise DataError(f"{self.path}, {doubtful}; name the decimal mark with --decimal (decimal=)")
        return POINT

    def _first_rows(self) -> list[Row]:
        rows: list[Row] = []
        try:
            for row in itertools.islice(self._rows(), _LOOKED_AT_ROWS):
                rows.append(row)
                if len(rows) > 8 and len(rows) * len(row[1]) > _LOOKED_AT_CELLS:
                    break
        except _NotCsv:
            pass  # under this separator; if it is the best one, reading the data says so
        return rows

    def _rows(self) -> Iterator[Row]:
        """Those that hold something, without their empty cells at the end."""
        with readable(str(self.path)), self.path.open(encoding=self.encoding, newline="") as file:
            lines = map(self._checked, iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""))
            reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
            try:
                for row in reader:
                    cells = [cell.strip(_INVISIBLE) for cell in row]
                    while cells and not cells[-1]:
                        cells.pop()
                    if cells and not cells[0].lower().startswith("sep="):
                        yield reader.line_num, cells
            except csv.Error as cause:
                place = f"{self.path}, line {reader.line_num}"
                raise _NotCsv(f"{place}: not valid CSV ({one_line(cause)}); look for a stray quote") from None

    def _checked(self, line: str) -> str:
        if len(line) >= MAX_LINE_CHARACTERS:
            raise DataError(f"{self.path}: a line is over the limit of 32 MiB; save such samples as .npy")
        return line


class _NotCsv(DataError):
    pass


def is_remark(cells: Sequence[str]) -> bool:
    """Whether a row is a comment or a row of totals, and so no sample."""
    first = next(cell for cell in cells if cell)
    return (first.startswith("#") and not first[1:2].isupper()) or bool(_SUMMARY.fullmatch(first))


def _encoding_of(path: Path) -> str:
    with readable(str(path)), path.open("rb") as file:
        start = file.read(8)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise DataError(f"{path}: a workbook or an archive, not text; save the sheet as CSV")
        encoding = json.detect_encoding(start)
        decoder = codecs.getincrementaldecoder(encoding)()
        file.seek(0)
        try:
            while piece := file.read(1 << 20):
                decoder.decode(piece)
        except UnicodeDecodeError:
            return "cp1252"  # what Excel writes on Western Windows
    return encoding


def _fitness(rows: Sequence[Row]) -> tuple[bool, float, int]:
    """How well a separator explains the rows: by one width, then by the share of cells that are numbers."""
    numeric = [(len(cells), count) for _, cells in rows if (count := sum(map(is_number, cells)))]
    if not numeric:
        return False, 0, 0
    width, count = _commonest(numeric)
    torn = sum(any(mark in cell for mark in "\t;|") for _, cells in rows for cell in cells)
    is_regular = 2 * sum(w == width for w, _ in numeric) > len(numeric) and 2 * torn < len(rows)
    return is_regular, count / width * len(numeric) / len(rows), any(len(cells) == width for _, cells in rows[:1])


def _is_data(cells: Sequence[str], numbers: int, usual: int) -> bool:
    """A first row with many values missing must not pass for a title."""
    return 2 * numbers >= usual or numbers + sum(cell.lower() in _MISSING for cell in cells) == len(cells)


def _is_header(rows: Sequence[Row], index: int) -> bool:
    """Whether a row of numbers names the columns, as pandas does with 0, 1, 2."""
    cells, later = rows[index][1], rows[index + 1 :]
    if not later:
        return False
    numbers = [cell for cell in cells if is_number(cell)]
    if cells[0].startswith("#") or any(cell.lower() in LABEL_COLUMNS[:2] + LABEL_COLUMNS[3:] for cell in cells):
        return any(sum(map(is_number, other)) for _, other in later)
    is_count = len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]
    has_fractions = any(not cell.isdecimal() and is_number(cell) for _, other in later for cell in other)
    return index == 0 and is_count and (has_fractions or not cells[0] or len(numbers) > 4)


def _commonest(values: Sequence[Value]) -> Value:
    return Counter(reversed(values)).most_common(1)[0][0]
