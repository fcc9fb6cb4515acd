"""Recognize a column that numbers the rows of a table, and so must not pass for a feature."""

import re
from collections.abc import Iterable

_ROW_NAMES = re.compile(r"id|index|row|#|unnamed: ?0")
_RISING_NAMES = re.compile(r".*[ _.-]id|idx|no\.?|nr\.?|time ?stamp")  # a feature too may be called "store_id"
_LEAST_COUNTED = 8  # rows; fewer may count up by chance


def is_row_name(name: str) -> bool:
    """Return whether a column's name, in lower case, says that it is no feature."""
    return bool(_ROW_NAMES.fullmatch(name))


def numbers_the_rows(name: str, cells: Iterable[str], is_first: bool) -> bool:
    """Return whether a column seems to number the rows: by its name, or as it is first and counts from 0 or 1."""
    if is_row_name(name):
        return True
    has_rising_name = bool(_RISING_NAMES.fullmatch(name))
    if not (has_rising_name or is_first):
        return False
    count = 0
    last = 0.0
    for cell in cells:
        try:
            number = float(cell)
        except ValueError:
            continue  # as in a row of totals
        follows = number == last + 1 if count else number in (0, 1)
        if not (follows or (has_rising_name and (number > last or not count))):
            return False
        last = number
        count += 1
    return count >= (2 if has_rising_name else _LEAST_COUNTED)
