"""The class labels that come with samples."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

LABEL = object()  # a key for labels that no input's name can collide with
LABEL_NAMES = ("labels", "label", "y")


def split_labels(values: Mapping[Any, Any], inputs: Collection[str]) -> tuple[Mapping[Any, Any], Any]:
    """Return the values without their labels, and the labels or None."""
    keys = [key for key in (LABEL, *LABEL_NAMES) if key in values and key not in inputs]
    if not keys or len(keys) == len(values):
        return values, None
    return {key: values[key] for key in values if key not in keys}, values[keys[0]]


def class_numbers(value: Any, rows: int) -> tuple[int, ...] | None:
    """Return the classes of a feed of `rows` rows, from whole numbers or one-hot vectors, or else None."""
    if value is None:
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not array.size:
        return None
    if array.size in (1, rows):
        numbers = array.ravel().tolist()
        is_whole = all(0 <= number < 1 << 31 and number == int(number) for number in numbers)
        return tuple(map(int, numbers)) if is_whole else None
    table = array.reshape(-1, array.shape[-1])
    is_one_hot = ((table == 1).sum(1) == 1).all() and np.count_nonzero(table) == len(table)
    return tuple(table.argmax(1).tolist()) if is_one_hot and len(table) in (1, rows) else None
