"""Pieces of a generated page."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

NOTICE = "<!-- Written by `python -m generators`. Change the code, not this file. -->"
Key = TypeVar("Key")
Value = TypeVar("Value")


def grouped(pairs: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    """Return the values of each key, so that a page says once what they have in common."""
    groups: dict[Key, list[Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def page(*blocks: str) -> str:
    return "\n\n".join(block.strip() for block in (NOTICE, *blocks)) + "\n"
