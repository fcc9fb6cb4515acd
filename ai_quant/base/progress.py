"""Show progress bars on standard error, for work that turns out to be long."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TypeVar

Item = TypeVar("Item")
_DELAY_SECONDS = 1.0


def track(
    items: Iterable[Item], what: str, unit: str, total: int | None = None, costs: Sequence[float] | None = None
) -> Iterator[Item]:
    """Yield the items. After a second, on a terminal or in a notebook, show a bar with the time that is left.

    `costs` grow as the time of each item, where they differ much.
    """
    is_watched = _is_watched()
    stream = iter(items)
    deadline = time.monotonic() + _DELAY_SECONDS
    for done, item in enumerate(stream, 1):
        yield item
        if is_watched and time.monotonic() > deadline:
            from tqdm import tqdm

            if costs is None:
                total = total or (len(items) if isinstance(items, Sized) else None)
                yield from tqdm(stream, what, total, leave=False, unit=unit, initial=done)
                return
            shown = {"bar_format": "{l_bar}{bar}| [{elapsed}<{remaining}]", "smoothing": 0}
            with tqdm(None, what, sum(costs), leave=False, initial=sum(costs[:done]), **shown) as bar:
                for item, cost in zip(stream, costs[done:], strict=True):
                    yield item
                    bar.update(min(cost, bar.total - bar.n))


def announce(what: str) -> None:
    """Name a long step that has no parts to count, wherever a bar would show."""
    if _is_watched():
        print(what, file=sys.stderr, flush=True)


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
