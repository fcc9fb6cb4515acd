"""A bounded choice of samples, for work that is too slow to do on all."""

from collections import Counter
from collections.abc import Iterable

from ai_quant.model.calls import Sample

MOST_SAMPLES, MOST_BYTES = 128, 128 << 20  # per signature


def spread_subset(samples: Iterable[Sample], is_stream: bool) -> list[Sample]:
    """Evenly spaced, as data is often sorted by class. A model with state needs an unbroken run, so gets the first."""
    chosen: dict[str, list[tuple[int, Sample]]] = {}
    seen: Counter[str] = Counter()
    strides: dict[str, int] = {}
    for place, (key, feed) in enumerate(samples):
        own = chosen.setdefault(key, [])
        room = min(MOST_SAMPLES, max(MOST_BYTES // max(sum(value.nbytes for value in feed.values()), 1), 2))
        if is_stream and len(own) >= room:
            break
        if seen[key] % strides.setdefault(key, 1) == 0:
            own.append((place, (key, {name: value.copy() for name, value in feed.items()})))
        if len(own) > room:
            chosen[key], strides[key] = own[::2], 2 * strides[key]
        seen[key] += 1
    return [sample for _, sample in sorted((pair for own in chosen.values() for pair in own), key=lambda pair: pair[0])]
