"""Read a text file of labels: one on each line, perhaps beside the name or the number of its sample."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ai_quant.base import text
from ai_quant.data.labels import LABEL_COLUMNS, is_one_hot
from ai_quant.data.row_numbers import is_row_name
from ai_quant.data.sources.numbers import is_number, parse_numbers
from ai_quant.data.sources.sheet import INVISIBLE, TOTAL, Row, is_comment, table_text
from ai_quant.errors import DataError, one_line

MAX_FILE_BYTES = 64 << 20
_LABEL_TITLES = (*LABEL_COLUMNS, "category", "class_id", "label_id", "class_name")
_FILE_NAME = re.compile(r".+\.[A-Za-z][A-Za-z0-9]{1,3}")
_NUMBER_WITH_COMMA = re.compile(r"[0-9]+,00+")


def read_label_text(path: Path) -> tuple[np.ndarray, Sequence[str] | None]:
    """Return the labels as numbers or as names, and the names or the numbers of their samples if the file has them."""
    header, rows = _table(_rows(path), path)
    columns = [list(column) for column in zip(*(cells for _, cells in rows), strict=True)]
    numbers = np.array([parse_numbers(column) for column in columns])
    titled = [place for place, title in enumerate(header) if title.lower() in _LABEL_TITLES]
    if len(columns) > 1 and not titled and is_one_hot(numbers.T):
        return numbers.argmax(0), None
    keys = _key_column(columns, numbers, titled)
    candidates = titled or [place for place in range(len(columns)) if place != keys]
    if len(candidates) == 2 and _say_the_same(*(columns[place] for place in candidates)):
        candidates = [min(candidates, key=lambda place: np.isnan(numbers[place]).sum())]  # a number, and its name
    if len(candidates) != 1:
        raise DataError(f'{path}: any of {len(candidates)} columns could hold the labels; put "label" above theirs')
    (place,) = candidates
    is_text = np.isnan(numbers[place])
    are_names = 2 * is_text.sum() >= len(rows)
    for (line, cells), is_name in zip(rows, is_text, strict=True):
        if not cells[place] or (is_name and not are_names):
            problem = f'"{text.shortened(cells[place], 40)}" is no class number' if cells[place] else "it has no label"
            raise DataError(f"{path}, line {line}: {problem}; give one label on each line")
    labels = np.array(columns[place]) if are_names else numbers[place]
    return labels, None if keys is None else columns[keys]


def _rows(path: Path) -> list[Row]:
    """Return the lines that hold something, split at the first separator that most of them have."""
    numbered = enumerate(table_text(path, MAX_FILE_BYTES).splitlines(), 1)
    lines = [(number, line.strip(INVISIBLE + "[]")) for number, line in numbered]
    lines = [(number, line) for number, line in lines if line.strip(',;|" ') and not is_comment([line])]
    lines = [(number, line) for number, line in lines if not line.startswith("sep=")]
    if len(lines) == 1 and not _FILE_NAME.search(lines[0][1]):
        return [(lines[0][0], [word.strip("\"'")]) for word in re.split(r"[\s,;]+", lines[0][1]) if word]

    def is_in_most(pattern: str) -> bool:
        return 2 * sum(bool(re.search(pattern, line)) for _, line in lines) > len(lines)

    separator = next((mark for mark in "\t;|," if is_in_most(re.escape(mark))), None)
    if separator is None and is_in_most(r"\S\s+[0-9]+$|^[0-9]+\s+\S|\.\w+\s+\S"):  # a name too may have spaces
        splits = ((n, line.rsplit(None, 1) if line[-1].isdecimal() else line.split(None, 1)) for n, line in lines)
        return [(number, [cell.strip("\"'") for cell in cells]) for number, cells in splits]
    rows = []
    for number, line in lines:
        try:
            (cells,) = csv.reader([line], delimiter=separator or "\t", skipinitialspace=True)
        except csv.Error as cause:
            raise DataError(f"{path}, line {number}: not valid CSV ({one_line(cause)}); check the file") from None
        cells = [line] if _NUMBER_WITH_COMMA.fullmatch(line) else [cell.strip(INVISIBLE + "'") for cell in cells]
        rows.append((number, cells))
    return rows


def _table(rows: Sequence[Row], path: Path) -> tuple[list[str], list[Row]]:
    """Return the header, if there is one, and the rows below it. Titles, totals and empty columns are left out."""
    filled = Counter(place for _, cells in rows for place, cell in enumerate(cells) if cell)
    places = sorted(place for place, count in filled.items() if 2 * count >= len(rows))
    rows = [(line, [cells[place] if place < len(cells) else "" for place in places]) for line, cells in rows]
    forms = [_form(cells) for _, cells in rows]
    usual = max(Counter(forms).items(), key=lambda pair: pair[1], default=((), 0))[0]
    start = 0
    for (_, cells), form in zip(rows, forms, strict=True):
        is_titled = any(cell.lower() in _LABEL_TITLES and cell.lower() != "y" for cell in cells)  # "y" may be "yes"
        has_words_only = form != usual and not {"number", "file"} & set(form)
        if not (is_titled or has_words_only or form[:1] == ("",)):  # pandas leaves the first name empty
            break
        start += 1
        if is_titled and all(cells[1:]):
            break
    header = rows[start - 1][1] if start else []
    below = [row for row in rows[start:] if row[1] != header and not (len(places) > 1 and TOTAL.fullmatch(row[1][0]))]
    if not places or not below or (len(header) == 1 and is_row_name(header[0].lower())):
        raise DataError(f"{path}: it holds no label; give one on each line")
    return header, below


def _key_column(columns: Sequence[Sequence[str]], numbers: np.ndarray, titled: Sequence[int]) -> int | None:
    """Return the column that tells the samples apart: by names of files, or else as the only one without a repeat."""
    others = [place for place in range(len(columns)) if place not in titled] if len(columns) > 1 else []
    files = [place for place in others if all(map(_FILE_NAME.fullmatch, columns[place]))]
    distinct = [place for place in others if len(set(columns[place])) == len(columns[place])]
    texts = [place for place in distinct if np.isnan(numbers[place]).any()]
    counters = [place for place in distinct if (np.diff(numbers[place]) == 1).all()]
    return next((found[0] for found in (files, distinct, texts, counters) if len(found) == 1), None)


def _say_the_same(column: Sequence[str], other: Sequence[str]) -> bool:
    is_mixed = is_number(column[0]) != is_number(other[0])
    return bool(is_mixed) and len(set(zip(column, other, strict=True))) == len(set(column)) == len(set(other))


def _form(cells: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        "number" if is_number(cell) else "file" if _FILE_NAME.fullmatch(cell) else cell and "text" for cell in cells
    )
