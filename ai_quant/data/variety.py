"""Notice samples that hardly differ. Their ranges are too narrow, and any model looks accurate on them."""

from collections.abc import Iterator, Sequence

import numpy as np

from ai_quant.data.doubts import Doubt
from ai_quant.litert.model.calls import Sample

# Real measurements vary by more, even on a large offset: air pressure by 0.5% of its value.
_LEAST_VARIATION = 1e-3
LEAST_SAMPLES = 8  # fewer are a trial, and may be alike by chance
_MOST_VALUES = 1 << 14  # of one sample, that are looked at


def variety_doubts(samples: Sequence[Sample]) -> Iterator[Doubt]:
    """Yield a doubt for each signature whose samples are all zero or all alike, in every input."""
    keys = dict.fromkeys(key for key, _ in samples)
    for key in keys:
        feeds = [feed for own, feed in samples if own == key]
        columns = [[feed[name] for feed in feeds if name in feed] for name in feeds[0]]
        if not columns or any(column[0].dtype.kind not in "biuf" or not column[0].size for column in columns):
            continue
        subject = f'the samples of "{key}"' if len(keys) > 1 else "the samples"
        if not any(value.any() for column in columns for value in column):
            yield Doubt(f"{subject} are all zero, so they tell nothing of the model; pass real inputs", is_sure=True)
        elif len(feeds) >= LEAST_SAMPLES and all(variation(column) < _LEAST_VARIATION for column in columns):
            yield Doubt(f"{subject} hardly differ, so they tell little of the model; check how they were saved")


@np.errstate(invalid="ignore", over="ignore")
def variation(arrays: Sequence[np.ndarray]) -> float:
    """Return the most that any element varies among the arrays, as a share of its size. Unlike shapes give 1."""
    if len({array.shape for array in arrays}) > 1:
        return 1.0
    stride = 1 + 2 * (arrays[0].size // (2 * _MOST_VALUES))
    table = np.stack([array.ravel()[::stride] for array in arrays]).astype(np.float64)
    table = np.nan_to_num(table, posinf=1e38, neginf=-1e38)
    sizes = np.sqrt(np.mean(table**2, axis=0))
    return float(np.max(table.std(axis=0) / np.where(sizes > 0, sizes, 1), initial=0))
