"""Choose a bounded subset of the samples, for work that is too slow to do on all."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from operator import itemgetter
from typing import TypeVar

from ai_quant.base.shared_arrays import is_shared, kept
from ai_quant.litert.model.calls import Sample

Part = TypeVar("Part", bound=Hashable)
Item = TypeVar("Item")
Placed = tuple[int, Sample]  # with its place in the whole stream

# Both hold per signature. More samples give steadier statistics, and cost time and memory in proportion.
MOST_SAMPLES = 128
MOST_BYTES = 128 << 20


def spread_subsets(
    samples: Iterable[tuple[Part, Placed]], is_stream: bool, part_count: int | None = None
) -> dict[Part, list[Placed]]:
    """Return evenly spaced samples of each part, such as a signature, as data is often sorted by class.

    A model with state (`is_stream`) needs an unbroken run, so it gets the first samples of each part. If `part_count`
    is known, the stream is left once all of them have enough.
    """
    chosen: dict[Part, list[Placed]] = {}
    seen: Counter[Part] = Counter()
    strides: dict[Part, int] = {}
    full: set[Part] = set()
    for part, (place, (key, feed)) in samples:
        own = chosen.setdefault(part, [])
        sample_bytes = max(sum(value.nbytes for value in feed.values() if not is_shared(value)), 1)
        room = min(MOST_SAMPLES, max(MOST_BYTES // sample_bytes, 2))
        if is_stream and len(own) >= room:
            full.add(part)
            if len(full) == part_count:
                break
            continue
        if seen[part] % strides.setdefault(part, 1) == 0:
            own.append((place, (key, {name: kept(value) for name, value in feed.items()})))
        if len(own) > room:
            chosen[part] = own[::2]
            strides[part] *= 2
        seen[part] += 1
    return chosen


def spread_subset(samples: Iterable[Sample], is_stream: bool, signature_count: int | None = None) -> list[Sample]:
    """Return the `spread_subsets` of all signatures, in the order of the stream."""
    chosen = spread_subsets(((pair[1][0], pair) for pair in enumerate(samples)), is_stream, signature_count)
    return [sample for _, sample in sorted((pair for own in chosen.values() for pair in own), key=itemgetter(0))]


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Return `count` evenly spaced items, or all if there are no more."""
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]
