"""Sizes, counts and tables as text."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ai_quant.errors import listing


def size(count: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(names: Iterable[str], most: int = 6) -> str:
    """Such as "3 ADD, 1 RESHAPE"."""
    return listing((f"{count} {name}" for name, count in Counter(names).most_common()), most)


def printable(text: str) -> str:
    """Text from a model or a file, with its control characters escaped so that it cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def table(rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def paragraph(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))
