"""Fill the templates. Every value is escaped, except the SVG of `plots`, which holds no text from a model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ai_quant.base import text

FOLDED_FROM_ROWS = 25
MAX_ROWS = 3000
_MAX_CELL_LENGTH = 160


@dataclass(frozen=True)
class Table:
    """Rows under a header. A long table shows folded, and is cut after `MAX_ROWS`."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    wrapped: Sequence[int] = ()  # the columns of names or prose; the others keep to one line


@dataclass(frozen=True)
class Bars:
    """Named amounts, drawn to one scale."""

    title: str
    amounts: Sequence[tuple[str, int]]
    shown: Callable[[int], str] = text.size
    full: int = 0  # the amount that fills the width, if not the largest


@dataclass(frozen=True)
class Panel:
    """A title with lines of text, then plots and tables."""

    title: str
    lines: Sequence[str] = ()
    svgs: Sequence[str] = ()
    tables: Sequence[Table] = ()
    bars: Sequence[Bars] = ()
    warnings: Sequence[str] = ()

    def fragment(self) -> str:
        """Return the panel as HTML for `_repr_html_`."""
        return render("panel.html", self.title, False, panel=self)

    def page(self) -> str:
        """Return the panel as a whole document that loads nothing."""
        return render("panel.html", self.title, True, panel=self)


def sentence(line: str) -> str:
    """Return a line of terminal output with a capital and a full stop."""
    return f"{line[:1].upper()}{line[1:]}."


def render(template: str, title: str, is_page: bool, **values: Any) -> str:
    return _environment().get_template(template).render(title=title, is_page=is_page, **values)


@functools.cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.filters |= {"cell": lambda value: text.shortened(str(value), _MAX_CELL_LENGTH)}
    environment.globals |= {"FOLDED_FROM_ROWS": FOLDED_FROM_ROWS, "MAX_ROWS": MAX_ROWS}
    return environment


def _printable(value: Any) -> Any:
    """Escape control characters, which in a name could hide or reorder the text around it."""
    return "\n".join(map(text.printable, value.split("\n"))) if type(value) is str else value
