"""Ways to fold one sample's extremes into a tensor's statistics."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Qsv = Mapping[str, Any]
QsvUpdate = Callable[[Qsv, Qsv], Qsv]


def min_max_update(qsv: Qsv, new_qsv: Qsv) -> Qsv:
    """Return statistics whose range covers both. Of other keys, the new ones win."""
    merged = {**qsv, **new_qsv}
    for key, pick in (("min", np.minimum), ("max", np.maximum)):
        if key in qsv:
            merged[key] = pick(qsv[key], new_qsv[key])
    return merged


def moving_average_update(qsv: Qsv, new_qsv: Qsv, smoothing_factor: float = 0.95) -> Qsv:
    """Blend the new extremes into the old, as litert-quantizer does by default. The samples' order matters."""
    merged = {**qsv, **new_qsv}
    for key in ("min", "max"):
        if key in qsv:
            merged[key] = smoothing_factor * qsv[key] + (1 - smoothing_factor) * new_qsv[key]
    return merged
