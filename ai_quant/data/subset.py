"""Choose a bounded subset of the samples, for work that is too slow to do on all."""

from collections import Counter
from collections.abc import Iterable

from ai_quant.model.calls import Sample

# Both hold per signature. More samples give steadier statistics, and cost time and memory in proportion.
MOST_SAMPLES = 128
MOST_BYTES = 128 << 20


def spread_subset(samples: Iterable[Sample], is_stream: bool, signature_count: int | None = None) -> list[Sample]:
    """Return evenly spaced samples, as data is often sorted by class.

    A model with state (`is_stream`) needs an unbroken run, so it gets the first samples of each signature. If
    `signature_count` is known, the stream is left once all of them have enough.
    """
    chosen: dict[str, list[tuple[int, Sample]]] = {}
    seen: Counter[str] = Counter()
    strides: dict[str, int] = {}
    full: set[str] = set()
    for place, (key, feed) in enumerate(samples):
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
    placed = [pair for own in chosen.values() for pair in own]
    placed.sort(key=lambda pair: pair[0])
    return [sample for _, sample in placed]
