"""Read, merge and save the Hessians within statistics. Large ones stay in mapped files."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ai_quant.algorithms.base import HESSIAN, MU2, Hessian
from ai_quant.base.files import PathLike, check_destination, replacing
from ai_quant.base.input_files import record_inputs
from ai_quant.errors import DataError, one_line
from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.spill import copied, mapped_arrays

COUNT = "num_samples"
MAX_JSON_VALUES = 1 << 22  # of all Hessians; more go to a file beside the JSON
SUFFIX = ".hessians.npy"
_PLACE = "hessian_at"  # in the JSON: [offset in that file, width]
_PIECE_VALUES = 1 << 22  # of a Hessian, in memory at a time

Entry = Mapping[str, Any]
Extras = Mapping[str, Entry]  # by tensor label


def pooled(entries: Sequence[Entry], width: int, key: str) -> Hessian | None:
    """Return the Hessian over all inputs of one matrix, from those entries that have `key` at the right size."""

    def having(name: str, shape: Shape) -> list[Entry]:
        return [entry for entry in entries if name in entry and np.shape(entry[name]) == shape]

    if key == MU2 and (found := having(MU2, (width,))):
        return Hessian(_mean(found, MU2, slice(None)))
    if found := having(HESSIAN, (width, width)):
        diagonal = _mean(found, HESSIAN, np.diag_indices(width))
        return Hessian(diagonal, lambda columns: _mean(found, HESSIAN, (columns, columns)))
    return None


def merged(first: Extras, second: Extras) -> Extras:
    """Join two sets of extras. Hessians are averaged by their numbers of samples. Of other keys, the second's win."""
    result = {label: {**first.get(label, {}), **second.get(label, {})} for label in {**first, **second}}
    to_average: list[tuple[str, Shape, Iterator[np.ndarray]]] = []
    for label in result:
        pair = first.get(label, {}), second.get(label, {})
        has_mu2 = _both_have(pair, MU2)
        has_matrix = _both_have(pair, HESSIAN)
        if has_mu2 or has_matrix:
            result[label][COUNT] = int(sum(entry.get(COUNT, 1) for entry in pair))
        if has_mu2:
            result[label][MU2] = _mean(pair, MU2, slice(None))
        if has_matrix:
            to_average.append((label, pair[0][HESSIAN].shape, _pieces(pair)))
    if to_average:
        for label, matrix in mapped_arrays(to_average).items():
            result[label][HESSIAN] = matrix
    return result


def _both_have(pair: tuple[Entry, Entry], key: str) -> bool:
    first, second = pair
    return key in first and key in second and np.shape(first[key]) == np.shape(second[key])


def moved_beside(extras: Extras, path: PathLike, overwrite: bool) -> Extras:
    """Return the extras to write as JSON at `path`. Hessians that are too large for that are saved beside it."""
    widths = {label: len(entry[HESSIAN]) for label, entry in extras.items() if HESSIAN in entry}
    total = sum(width**2 for width in widths.values())
    if total <= MAX_JSON_VALUES:
        return extras
    result = dict(extras)
    offset = 0
    beside = check_destination(os.fspath(path) + SUFFIX, overwrite)
    with replacing(beside, overwrite) as scratch, open(scratch, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (total,)})
        for label, width in widths.items():
            file.writelines(piece.data for piece in _pieces([extras[label]]))
            others = {key: value for key, value in extras[label].items() if key != HESSIAN}
            result[label] = {**others, _PLACE: [offset, width]}
            offset += width**2
    return result


def checked(extras: Extras, where: str) -> dict[str, dict[str, Any]]:
    """Return extras that were just read, with valid Hessians as arrays. `where` is the path of their file, if any."""
    is_beside = any(_PLACE in entry for entry in extras.values())
    beside = _open_beside(where) if is_beside else np.empty(0, np.float32)
    result = {}
    for label, entry in extras.items():
        try:
            result[label] = _with_arrays(entry, beside)
            is_sound = _is_sound(result[label])
        except (TypeError, ValueError, OverflowError):
            is_sound = False
        if not is_sound:
            raise DataError(f'{where}: the hessian, mu2 or num_samples of "{label}" is not valid; calibrate again')
    return result


def _with_arrays(given: Entry, beside: np.ndarray) -> dict[str, Any]:
    entry = dict(given)
    if _PLACE in entry:
        offset, width = entry.pop(_PLACE)
        entry[HESSIAN] = beside[offset : offset + width**2].reshape(width, width)
    if MU2 in entry:
        entry[MU2] = np.asarray(entry[MU2], np.float32).reshape(-1)
    if HESSIAN in entry:
        matrix = np.asanyarray(entry[HESSIAN], np.float32)
        entry[HESSIAN] = matrix.reshape(len(matrix), len(matrix))
    return entry


def _is_sound(entry: Entry) -> bool:
    """Tell whether the entry's mean squares are finite and not negative, and come from some samples."""
    diagonals = []
    if MU2 in entry:
        diagonals.append(entry[MU2])
    if HESSIAN in entry:
        diagonals.append(copied(entry[HESSIAN].diagonal()))
    if diagonals and not 0 < entry.get(COUNT, 1) < 1e18:
        return False
    return all(0 <= diagonal.min() <= diagonal.max() < math.inf for diagonal in diagonals)


def _open_beside(where: str) -> np.ndarray:
    record_inputs(where + SUFFIX)
    try:
        return np.lib.format.open_memmap(where + SUFFIX, "r")
    except (OSError, ValueError) as cause:
        reason = one_line(getattr(cause, "strerror", None) or cause)
        raise DataError(f"{where}{SUFFIX}: cannot read the Hessians ({reason}); keep it beside {where}") from None


def _mean(entries: Sequence[Entry], key: str, index: Any) -> np.ndarray:
    """Return the mean of `entry[key][index]`, weighted by the entries' numbers of samples."""
    counts = np.array([entry.get(COUNT, 1) for entry in entries], np.float32)
    total = np.float32(0)
    for entry, share in zip(entries, counts / counts.sum(), strict=True):
        total = total + share * copied(entry[key], index)
    return np.asarray(total)


def _pieces(entries: Sequence[Entry]) -> Iterator[np.ndarray]:
    """Yield the mean of the entries' Hessians, in strips of rows."""
    width = len(entries[0][HESSIAN])
    height = max(_PIECE_VALUES // width, 1)
    return (_mean(entries, HESSIAN, slice(start, start + height)) for start in range(0, width, height))
