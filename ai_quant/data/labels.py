"""The class labels that come with samples."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

LABEL = object()  # a key for labels that no input's name can collide with
LABEL_NAMES = ("labels", "label", "y", "targets", "target")  # of arrays
LABEL_COLUMNS = ("label", "labels", "y", "class", "target")

Labels = tuple[int, ...] | tuple[str, ...]  # of each row of a feed: the numbers of classes, or their names


def split_labels(values: Mapping[Any, Any], inputs: Collection[str]) -> tuple[Mapping[Any, Any], Any]:
    """Return the values without their labels, and the labels or None."""
    keys: list[Any] = [LABEL] if LABEL in values else []
    keys += [key for name in LABEL_NAMES for key in values if str(key).lower() == name and key not in inputs]
    if not keys or len(keys) == len(values):
        return values, None
    return {key: values[key] for key in values if key not in keys}, values[keys[0]]


def names_in(array: np.ndarray) -> list[str] | None:
    """Return the text in an array, or None if it holds anything else."""
    values: list[Any] = array.ravel().tolist() if array.dtype.kind in "SUOT" else [None]
    if not all(isinstance(value, str | bytes) for value in values):
        return None
    return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]


def classes_of(value: Any, rows: int) -> Labels | None:
    """Return the classes of a feed of `rows` rows, from whole numbers, one-hot vectors or names, or else None."""
    if value is None:
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not array.size:
        names = names_in(array) if array.size in (1, rows) else None
        return tuple(names) if names else None
    if array.size in (1, rows):
        numbers = array.ravel().tolist()
        is_whole = all(0 <= number < 1 << 31 and number == int(number) for number in numbers)
        return tuple(map(int, numbers)) if is_whole else None
    table = array.reshape(-1, array.shape[-1])
    return tuple(table.argmax(1).tolist()) if is_one_hot(table) and len(table) in (1, rows) else None


def is_one_hot(table: np.ndarray) -> bool:
    return bool(((table == 1).sum(1) == 1).all()) and np.count_nonzero(table) == len(table)
