"""Ways to fold one sample's extremes into a tensor's statistics."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Qsv = Mapping[str, Any]
QsvUpdate = Callable[[Qsv, Qsv], Qsv]


def min_max_update(qsv: Qsv, new_qsv: Qsv) -> Qsv:
    picks = {"min": np.minimum, "max": np.maximum}
    return {**qsv, **new_qsv} | {key: pick(qsv[key], new_qsv[key]) for key, pick in picks.items() if key in qsv}


def moving_average_update(qsv: Qsv, new_qsv: Qsv, smoothing_factor: float = 0.95) -> Qsv:
    """The peer's default. The result depends on the order of the samples."""
    blended = {k: smoothing_factor * qsv[k] + (1 - smoothing_factor) * new_qsv[k] for k in ("min", "max") if k in qsv}
    return {**qsv, **new_qsv, **blended}
