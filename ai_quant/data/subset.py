"""Choose a bounded subset of the samples, for work that is too slow to do on all."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ai_quant.litert.model.calls import Sample

Item = TypeVar("Item")
Placed = tuple[int, Sample]  # with its place in the whole stream

# Both hold per signature. More samples give steadier statistics, and cost time and memory in proportion.
MOST_SAMPLES = 128
MOST_BYTES = 128 << 20


def spread_subset(samples: Iterable[Placed], is_stream: bool, signature_count: int | None = None) -> list[Placed]:
    """Return evenly spaced samples, as data is often sorted by class.

    A model with state (`is_stream`) needs an unbroken run, so it gets the first samples of each signature. If
    `signature_count` is known, the stream is left once all of them have enough.
    """
    chosen: dict[str, list[Placed]] = {}
    seen: Counter[str] = Counter()
    strides: dict[str, int] = {}
    full: set[str] = set()
    for place, (key, feed) in samples:
        own = chosen.setdefault(key, [])
        sample_bytes = max(sum(value.nbytes for value in feed.values()), 1)
        room = min(MOST_SAMPLES, max(MOST_BYTES // sample_bytes, 2))
        if is_stream and len(own) >= room:
            full.add(key)
            if len(full) == signature_count:
                break
            continue
        if seen[key] % strides.setdefault(key, 1) == 0:
            own.append((place, (key, {name: value.copy() for name, value in feed.items()})))
        if len(own) > room:
            chosen[key] = own[::2]
            strides[key] *= 2
        seen[key] += 1
    return sorted((pair for own in chosen.values() for pair in own), key=lambda pair: pair[0])


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Return `count` evenly spaced items, or all if there are no more."""
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]
