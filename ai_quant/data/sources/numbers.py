"""Parse numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

POINT = "."
COMMA = ","

_WORDS = {"true": 1.0, "false": 0.0}
_SPELLINGS = str.maketrans("\u2212\u2013\u2019", "--'")
_CURRENCY = "(?:[$\u20ac\u00a3\u00a5\u20b9]|R\\$|USD|EUR|GBP|CHF)"
_FORMATTED = re.compile(
    rf"(?P<sign>[-+]?) ?{_CURRENCY}? ?(?P<inner>[-+]?)(?P<digits>[0-9.,][0-9.,' ]*?)(?P<power>[eE][-+]?[0-9]+)?"
    rf"(?P<after>-?) ?(?:(?P<percent>%)|{_CURRENCY})?"
)
# Whole digits, perhaps in groups of three (or of two, as in India), and then the fraction.
_DIGITS = {
    mark: re.compile(
        rf"(?P<whole>[0-9]*|[1-9][0-9]{{0,2}}(?P<gap>[{other}' ])(?:[0-9]{{2,3}}(?P=gap))*[0-9]{{3}})"
        rf"(?:[{mark}](?P<fraction>[0-9]*))?"
    )
    for mark, other in ((POINT, COMMA), (COMMA, POINT))
}
_MAX_LENGTH = 100


def parse_number(cell: str, mark: str) -> float | None:
    """Return the finite value of a cell whose decimal mark is `mark`, or None if it is no number."""
    # Python's own parser is much the faster, but it takes underscores and knows only the point.
    is_plain = "_" not in cell and (mark == POINT or POINT not in cell)
    value: float | None
    try:
        value = float(cell.replace(mark, POINT)) if is_plain else _parse_formatted(cell, mark)
    except ValueError:
        value = _parse_formatted(cell, mark)
    return value if value is not None and math.isfinite(value) else None


def parse_numbers(cells: Sequence[str], marks: Sequence[str] = (POINT, COMMA)) -> np.ndarray:
    """Return each cell's value under the first of these decimal marks that explains it, or else NaN."""
    joined = "".join(cells)
    if "_" not in joined and (marks[0] == POINT or POINT not in joined):
        with contextlib.suppress(ValueError):  # a row of plain numbers takes a tenth of the time so
            values = np.fromiter(map(float, cells), float, len(cells))
            return np.where(np.isfinite(values), values, np.nan)

    def parsed(cell: str) -> float:
        for mark in marks:
            if (value := parse_number(cell, mark)) is not None:
                return value
        return math.nan

    return np.fromiter(map(parsed, cells), float, len(cells))


def is_number(cell: str) -> bool:
    """Return whether a cell is a number under either decimal mark."""
    return parse_number(cell, POINT) is not None or parse_number(cell, COMMA) is not None


def _parse_formatted(cell: str, mark: str) -> float | None:
    """Parse a number with groups of digits, a currency, a percent sign, or brackets for a negative."""
    if len(cell) > _MAX_LENGTH:
        return None
    text = unicodedata.normalize("NFKC", cell.translate(_SPELLINGS)).strip().removeprefix("'")
    if text.startswith('="') and text.endswith('"'):
        text = text[2:-1]
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    is_bracketed = text.startswith("(") and text.endswith(")")
    parts = _FORMATTED.fullmatch(text[1:-1] if is_bracketed else text)
    digits = parts and _DIGITS[mark].fullmatch(parts["digits"])
    if not parts or not digits or not (digits["whole"] or digits["fraction"]):
        return None
    signs = parts["sign"] + parts["inner"] + parts["after"]
    if is_bracketed:
        signs += "-"
    if len(signs) > 1:
        return None
    whole = re.sub("[^0-9]", "", digits["whole"])
    value = float(f"{signs}{whole}.{digits['fraction'] or 0}{parts['power'] or ''}")
    return value / 100 if parts["percent"] else value
