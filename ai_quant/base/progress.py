"""Show progress bars on standard error, for work that turns out to be long."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
_DELAY_SECONDS = 1.0


def track(items: Iterable[Item], what: str, unit: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items. After a second, on a terminal or in a notebook, show a bar for the rest."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    stream = iter(items)
    deadline = time.monotonic() + _DELAY_SECONDS
    for done, item in enumerate(stream, 1):
        yield item
        if is_watched and time.monotonic() > deadline:
            from tqdm import tqdm

            yield from tqdm(stream, what, total, leave=False, unit=unit, initial=done)
