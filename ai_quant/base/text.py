"""Format sizes, counts and tables as text."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ai_quant.errors import listing

_PACKAGES = re.compile(r"(?<![^/;])(?:[a-z_][a-z0-9_]*\.)+(?=[A-Z])")  # as in "torch.nn.Linear_fc1"


def size(count: int) -> str:
    """Return a number of bytes in a decimal unit, such as "1.5 MB"."""
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    """Return a time with three digits, such as "1.25 ms"."""
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{float(f'{seconds * factor:.3g}'):g} {unit}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 sample" or "2 samples"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(names: Iterable[str], most: int = 6) -> str:
    """Return how often each name occurs, such as "3 ADD, 1 RESHAPE"."""
    return listing((f"{count} {name}" for name, count in Counter(names).most_common()), most)


def printable(text: str) -> str:
    """Escape the control characters in text from a model or a file, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shortened(text: str, most: int) -> str:
    """Return `text` in at most `most` characters, with dots where it is cut.

    Most of the end is kept, as names from PyTorch share a long start. Their Python packages are the first to go.
    """
    if len(text) <= most:
        return text
    head = most // 4
    # Only the ends can be shown, and the bound keeps the search quick on a huge name.
    text = _PACKAGES.sub("", text if len(text) <= 20 * most else text[: 10 * most] + text[-10 * most :])
    return text if len(text) <= most else f"{text[:head]}...{text[head + 3 - most :]}"


def table(rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    """Return the lines of a table whose columns are aligned."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def paragraph(lines: Iterable[str]) -> str:
    """Join lines into printable text."""
    return "\n".join(map(printable, lines))
