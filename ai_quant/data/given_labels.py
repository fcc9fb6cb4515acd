"""Read labels that come apart from their samples, and put them in the samples' order."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import numpy as np

from ai_quant.data.arrays import open_arrays
from ai_quant.data.labels import names_in, split_labels
from ai_quant.data.samples import Samples
from ai_quant.errors import DataError, listing


def paired_labels(samples: Samples, labels: Any, are_classes: bool) -> Any:
    """Return labels, given as values or as a file, in the order of the samples.

    With `are_classes` the result is an array in which names have become numbers. Without it they are for a user's
    metric, and may have any form.
    """
    if labels is None:
        return None
    where = name_of_labels(labels)
    keys = None
    files = samples.files()
    if isinstance(labels, str | os.PathLike):
        labels, keys = _read(Path(labels))
    elif are_classes:
        labels = as_labels(labels)
    places = _places_by_name(keys, files, where) if keys and files else None
    if places is None and keys:
        _refuse_if_shuffled(keys, where)
    if places is None and files:
        labels = labels if isinstance(labels, np.ndarray) else list(labels)
        places = _places_by_order(len(labels), files, samples.name)
    if places is not None:
        labels = labels[places] if isinstance(labels, np.ndarray) else [labels[place] for place in places]
    names = names_in(labels) if are_classes else None
    if not names:
        return labels
    numbers = samples.class_numbers(names)
    if numbers is None:
        found = listing(f'"{name}"' for name in sorted(set(names)))
        raise DataError(f"{where}: the classes {found} are not the model's; give their numbers, or pass --classes")
    return numbers


def name_of_labels(labels: Any) -> str:
    return os.fspath(labels) if isinstance(labels, str | os.PathLike) else "the labels"


def as_labels(labels: Any) -> np.ndarray:
    """Return labels that are in memory as an array."""
    try:
        return np.atleast_1d(labels if hasattr(labels, "__len__") else list(labels))
    except (TypeError, ValueError):
        raise DataError("the labels: not an array of one shape; give one label per sample") from None


def _read(path: Path) -> tuple[np.ndarray, Sequence[str] | None]:
    """Return the labels in a file, and what it names each one's sample, if it does."""
    if path.suffix.lower() not in (".npy", ".npz"):
        from ai_quant.data.sources.label_text import read_label_text

        return read_label_text(path)
    arrays = open_arrays(path)
    found = next(iter(arrays.values())) if len(arrays) == 1 else split_labels(arrays, ())[1]
    if found is None:
        raise DataError(f'{path}: none of its arrays is called "labels" (it has {listing(arrays)}); rename one')
    return np.atleast_1d(np.array(list(found))), None


def _places_by_name(keys: Sequence[str], files: Sequence[Path], where: str) -> list[int] | None:
    """Return the row of each file, which a key names by any end of its path. Return None if the keys name no file."""
    rows: dict[str, set[int]] = {}
    for row, key in enumerate(keys):
        for ending in _endings(PurePosixPath(key.replace("\\", "/"))):
            rows.setdefault(ending, set()).add(row)
    places = []
    for file in files:
        endings = _endings(file) + _endings(file.with_suffix(""))
        places.append(next((rows[ending] for ending in endings if ending in rows), set()))
    claims = Counter(row for found in places for row in found)
    unpaired = [file for file, found in zip(files, places, strict=True) if len(found) != 1 or claims[min(found)] > 1]
    if not unpaired:
        return [min(found) for found in places]
    if all(key.isdecimal() for key in keys):  # so they only count the rows
        return None
    raise DataError(f"{where}: it has no label for {unpaired[0]} alone; give one row for each file, with its path")


def _refuse_if_shuffled(keys: Sequence[str], where: str) -> None:
    """Raise if the keys number all the samples, out of order. The samples may have been shuffled with them, or not."""
    numbers = [int(key) for key in keys if key.isdecimal() and len(key) < 10]
    start = min(numbers, default=0)
    if start <= 1 and numbers != sorted(numbers) == list(range(start, start + len(keys))):
        raise DataError(
            f"{where}: its rows are numbered out of order, so the samples may follow the rows or their numbers; "
            "sort the rows, or remove the numbers"
        )


def _endings(path: PurePath) -> list[str]:
    """Return a path, and each shorter end of it down to the file's name."""
    return ["/".join(path.parts[start:]).casefold() for start in range(len(path.parts))]


def _places_by_order(count: int, files: Sequence[Path], where: str) -> list[int] | None:
    """Return the place of each file among the sorted paths, or None if the samples come in that order."""
    from ai_quant.data.sources.folders import natural_order

    ordered = sorted(files, key=natural_order)
    if ordered == list(files):
        return None
    if count != len(files):
        raise DataError(
            f"{where}: it has {len(files):,} files in subfolders, but there are {count:,} labels; "
            "give one for each file, in the order of their paths"
        )
    places = {file: place for place, file in enumerate(ordered)}
    return [places[file] for file in files]
