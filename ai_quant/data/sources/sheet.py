"""Find the table in a CSV file as people save it: its separator, header and decimal mark.

Commas, semicolons, tabs, bars or spaces may part the cells. Titles above the header, a row of units below it, empty
rows and comments are no samples. Nor is a row of totals or a closing line of text, which is left out with a warning.
A row that starts with "average" or "#1" is a sample all the same if it has all its values.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from ai_quant.base.files import read_text
from ai_quant.data.arrays import readable
from ai_quant.data.labels import LABEL_COLUMNS
from ai_quant.data.sources.numbers import COMMA, POINT, is_number, parse_number, parse_numbers
from ai_quant.data.sources.numeric_header import could_be_names
from ai_quant.errors import DataError, listing, one_line

MAX_FILE_BYTES = 2 << 30
MAX_LINE_CHARACTERS = 32 << 20
TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum|summe):?", re.IGNORECASE)
_SEPARATORS = ",\t;| "  # of those that fit equally well, the first wins
_OTHER_SEPARATORS = re.compile(r"[\t;|]")
# The separator and the header are told from the first rows. More would make wide tables slow to open.
_LOOKED_AT_ROWS = 40
_LOOKED_AT_CELLS = 20_000
_LEAST_LOOKED_AT_ROWS = 9
INVISIBLE = " \t\r\n\ufeff\u200b\u00a0\u202f\x1a"
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "?")
_SPREADSHEET_ERROR = re.compile(r"##+|#[A-Z/0]+[!?]")  # such as #DIV/0!, or #### from a column that is too narrow
_COMMENT = re.compile(r"#+\s|#$|#[a-z]")
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_ARCHIVE_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # of .xlsx and .ods, of .xls, and of gzip

Value = TypeVar("Value")
Row = tuple[int, list[str]]  # the number of its line, and its cells


@dataclass(frozen=True)
class Sheet:
    """How to read the table in one CSV file."""

    path: Path
    content: str = field(repr=False)
    separator: str
    header: tuple[str, ...] = ()
    first_line: int = 0  # of the data
    width: int = 0
    skipped_lines: tuple[int, ...] = ()  # above the data, and yet they look like samples

    @classmethod
    def open(cls, path: Path, decimal: str | None, has_header: bool | None = None) -> "Sheet":
        """Find the separator, the header and the first row of data. `has_header` is about the first row of numbers."""
        content = table_text(path, MAX_FILE_BYTES)
        # A separator that is also the decimal mark is tried last.
        separators = sorted(_SEPARATORS, key=lambda separator: separator == decimal)
        candidates = [cls(path, content, separator) for separator in separators]
        first_rows = {candidate: candidate._first_rows() for candidate in candidates}
        sheet = max(candidates, key=lambda candidate: _separator_score(first_rows[candidate]))
        rows = first_rows[sheet]
        counts = [_count_numbers(cells) for _, cells in rows]
        if not any(counts):
            raise DataError(f"{path}: it has no row of numbers; give one sample on each row")
        usual = _commonest([count for count in counts if count])
        width = _commonest([len(cells) for (_, cells), count in zip(rows, counts, strict=True) if count == usual])
        start = _first_sample(path, rows, usual, has_header)
        header = _header_among(rows[:start], max(usual, min(width, 2)))
        above = rows[: start - 1] if has_header else rows[:start]
        skipped = [line for line, cells in above if _looks_like_a_sample(cells, cells is header)]
        return replace(
            sheet,
            header=tuple(header),
            first_line=rows[start][0],
            width=max(len(header), width),
            skipped_lines=tuple(skipped),
        )

    def data_rows(self) -> Iterator[Row]:
        """Yield the data rows. Skip repeated headers, which concatenated files have."""
        for line, cells in self._rows():
            if line >= self.first_line and tuple(cells) != self.header:
                yield line, cells

    def decimal_mark(self, columns: Sequence[int]) -> str:
        """Return the decimal mark of the first cell that only one mark explains. "1,234" and "1.234" settle nothing."""
        ambiguous = None
        for line, cells in self.data_rows():
            for cell in (cells[i] for i in columns if i < len(cells) and (POINT in cells[i] or COMMA in cells[i])):
                with_point = parse_number(cell, POINT)
                with_comma = parse_number(cell, COMMA)
                if (with_point is None) != (with_comma is None):
                    return COMMA if with_point is None else POINT
                # Where commas part the cells, a point is decimal.
                if with_point != with_comma and (COMMA in cell or self.separator == ";"):
                    ambiguous = ambiguous or f'line {line}: "{cell}" could be {with_point:g} or {with_comma:g}'
        if ambiguous:
            raise DataError(f"{self.path}, {ambiguous}; name the decimal mark with --decimal (decimal=)")
        return POINT

    def _first_rows(self) -> list[Row]:
        rows: list[Row] = []
        try:
            for row in itertools.islice(self._rows(), _LOOKED_AT_ROWS):
                rows.append(row)
                if len(rows) >= _LEAST_LOOKED_AT_ROWS and len(rows) * len(row[1]) > _LOOKED_AT_CELLS:
                    break
        except _NotCsv:
            pass  # under this separator; if it is the best one, reading the data says so
        return rows

    def _rows(self) -> Iterator[Row]:
        """Yield the rows that hold something, without their empty cells at the end."""
        lines = (self._checked(line[0]) for line in _LINE.finditer(self.content))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip(INVISIBLE) for cell in row]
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
    """The file is not valid CSV under the separator that was tried."""


def is_comment(cells: Sequence[str]) -> bool:
    """Return whether a row starts as a comment does. "#1", "#DIV/0!" and "####" are values."""
    first = next(cell for cell in cells if cell)
    return bool(_COMMENT.match(first)) and first not in _MISSING


def table_text(path: Path, max_bytes: int) -> str:
    """Return the text of a file that should be a table."""
    with readable(str(path)), path.open("rb") as file:
        if file.read(4).startswith(_ARCHIVE_STARTS):
            raise DataError(f"{path}: a workbook or an archive, not text; save the sheet as CSV")
    return read_text(path, DataError, max_bytes)


def _separator_score(rows: Sequence[Row]) -> tuple[bool, float, int]:
    """Return how well a separator explains the rows: by one width, then by the share of cells that are numbers."""
    sizes = [(len(cells), _count_numbers(cells)) for _, cells in rows]
    numeric = [(width, count) for width, count in sizes if count]
    if not numeric:
        return False, 0, 0
    usual_width, usual_count = _commonest(numeric)
    rows_of_that_width = sum(width == usual_width for width, _ in numeric)
    unsplit = (cells for _, cells in rows if _OTHER_SEPARATORS.search("".join(cells)))
    unsplit_cells = sum(bool(_OTHER_SEPARATORS.search(cell)) for cells in unsplit for cell in cells)
    is_regular = 2 * rows_of_that_width > len(numeric) and 2 * unsplit_cells < len(rows)
    share_of_numbers = usual_count / usual_width * len(numeric) / len(rows)
    return is_regular, share_of_numbers, sizes[0][0] == usual_width


def _count_numbers(cells: Sequence[str]) -> int:
    return int(np.isfinite(parse_numbers(cells)).sum())


def _is_data(cells: Sequence[str], usual_numbers: int) -> bool:
    """Return whether a row is one of the table's. A first row with many values missing must not pass for a title."""
    numbers = _count_numbers(cells)
    if 2 * numbers >= usual_numbers:
        return True
    missing = sum(cell.lower() in _MISSING for cell in cells)
    errors = sum(bool(_SPREADSHEET_ERROR.fullmatch(cell)) for cell in cells) if len(cells) > 1 else 0
    return numbers + missing + errors == len(cells)


def _first_sample(path: Path, rows: Sequence[Row], usual_numbers: int, has_header: bool | None) -> int:
    """Return the index of the first row of data, or raise if that row could as well name the columns."""
    places = [i for i, (_, cells) in enumerate(rows) if _is_data(cells, usual_numbers)]
    if has_header is False:
        return places[0]
    start = next(i for i in places if not _is_header(rows, i))
    later = [i for i in places if i > start]
    if start != places[0] or not later:
        return start
    if has_header:
        return later[0]
    line, cells = rows[start]
    if could_be_names(cells, [rows[i][1] for i in later]):
        raise DataError(
            f"{path}, line {line}: it could be a sample or the names of the columns ({listing(filter(None, cells))}); "
            "say which with --no-header or --header (header=)"
        )
    return start


def _is_header(rows: Sequence[Row], index: int) -> bool:
    """Return whether a row with numbers names the columns, as pandas does with 0, 1, 2."""
    cells = rows[index][1]
    if index + 1 == len(rows):
        return False
    later_cells = (cell for _, later in rows[index + 1 :] for cell in later)
    names_a_label = any(cell.lower() in LABEL_COLUMNS and cell.lower() != "y" for cell in cells)  # "y" may be "yes"
    is_commented_out = cells[0] == "#" or cells[0].startswith("# ")  # as numpy.savetxt writes a header
    if is_commented_out or names_a_label:
        return any(map(is_number, later_cells))
    numbers = list(itertools.compress(cells, np.isfinite(parse_numbers(cells))))
    counts_from_zero = len(numbers) > 1 and all(cell == str(number) for number, cell in enumerate(numbers))
    if index > 0 or not counts_from_zero:
        return False
    has_fractions = any(is_number(cell) and not cell.isdecimal() for cell in later_cells)
    return has_fractions or not cells[0] or len(numbers) > 4


def _header_among(rows: Sequence[Row], least_names: int) -> list[str]:
    """Return the widest of the rows above the data. A later one holds units, and one of a single cell is a title."""
    # The first name may be empty, above a column that numbers the rows.
    headers = [cells for _, cells in rows if 1 + sum(map(bool, cells[1:])) >= least_names]
    return max(headers, key=lambda cells: sum(map(bool, cells)), default=[])


def _looks_like_a_sample(cells: Sequence[str], is_header: bool) -> bool:
    """Return whether a row above the data holds values. A header may have whole numbers as names."""
    if is_comment(cells) and not is_header:
        return _count_numbers(cells) > 1
    numbers = [cell for cell in cells if is_number(cell) and not (is_header and cell.isdecimal())]
    return bool(numbers) or any(map(_SPREADSHEET_ERROR.fullmatch, cells))


def _commonest(values: Sequence[Value]) -> Value:
    """Return the commonest value, and of several the one that comes last."""
    return Counter(reversed(values)).most_common(1)[0][0]
