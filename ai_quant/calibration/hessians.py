"""Second moments within statistics: how they are read, merged and saved. Large Hessians stay in mapped files."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.algorithms.base import HESSIAN, MU2, Hessian
from ai_quant.base.files import PathLike, replacing
from ai_quant.errors import DataError, one_line
from ai_quant.model.spill import copied, mapped_arrays

COUNT = "num_samples"
MAX_JSON_VALUES = 1 << 22  # of all Hessians; more go to a file beside the JSON
SUFFIX = ".hessians.npy"
_PLACE = "hessian_at"  # in the JSON: [offset in that file, width]
_PIECE_VALUES = 1 << 22

Entry = Mapping[str, Any]
Extras = Mapping[str, Entry]  # by tensor label


def pooled(entries: Sequence[Entry], width: int, key: str) -> Hessian | None:
    """The moments over all inputs of one matrix, from those entries that have `key` at the right size."""

    def fitting(name: str, shape: tuple[int, ...]) -> list[Entry]:
        return [entry for entry in entries if name in entry and np.shape(entry[name]) == shape]

    if key == MU2 and (found := fitting(MU2, (width,))):
        return Hessian(_mean(found, MU2, slice(None)))
    if found := fitting(HESSIAN, (width, width)):
        diagonal = _mean(found, HESSIAN, np.diag_indices(width))
        return Hessian(diagonal, lambda columns: _mean(found, HESSIAN, (columns, columns)))
    return None


def merged(first: Extras, second: Extras) -> Extras:
    """Moments are averaged by their numbers of samples. Of other keys, the second's win."""
    result = {label: {**first.get(label, {}), **second.get(label, {})} for label in {**first, **second}}
    pairs = {label: (first[label], second[label]) for label in result if label in first and label in second}

    def having(key: str) -> Iterator[tuple[str, tuple[Entry, Entry]]]:
        for label, (a, b) in pairs.items():
            if key in a and key in b and np.shape(a[key]) == np.shape(b[key]):
                result[label][COUNT] = int(a.get(COUNT, 1) + b.get(COUNT, 1))
                yield label, (a, b)

    for label, pair in having(MU2):
        result[label][MU2] = _mean(pair, MU2, slice(None))
    means = ((label, pair[0][HESSIAN].shape, _pieces(pair)) for label, pair in having(HESSIAN))
    for label, hessian in (mapped_arrays(means) if pairs else {}).items():
        result[label][HESSIAN] = hessian
    return result


def moved_beside(extras: Extras, path: PathLike) -> Extras:
    """The extras to write as JSON at `path`. If their Hessians are too large for that, they are saved beside it."""
    widths = {label: len(entry[HESSIAN]) for label, entry in extras.items() if HESSIAN in entry}
    total = sum(width**2 for width in widths.values())
    if total <= MAX_JSON_VALUES:
        return extras
    result, offset = dict(extras), 0
    with replacing(Path(os.fspath(path) + SUFFIX)) as scratch, open(scratch, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (total,)})
        for label, width in widths.items():
            file.writelines(piece.data for piece in _pieces([extras[label]]))
            result[label] = {k: v for k, v in extras[label].items() if k != HESSIAN} | {_PLACE: [offset, width]}
            offset += width**2
    return result


def checked(extras: Extras, where: str) -> dict[str, dict[str, Any]]:
    """Extras as they were read, with their moments as arrays. `where` is the path of their file, if any."""
    result, beside = {}, None
    for label, given in extras.items():
        entry = result[label] = dict(given)
        try:
            if _PLACE in entry:
                beside = _open_beside(where) if beside is None else beside
                offset, width = entry.pop(_PLACE)
                entry[HESSIAN] = beside[offset : offset + width**2].reshape(width, width)
            if MU2 in entry:
                entry[MU2] = np.asarray(entry[MU2], np.float32).reshape(-1)
            if HESSIAN in entry:
                hessian = entry[HESSIAN] = np.asanyarray(entry[HESSIAN], np.float32)
                entry[HESSIAN] = hessian.reshape(len(hessian), len(hessian))
            energies = [entry[MU2]] if MU2 in entry else []
            energies += [copied(entry[HESSIAN].diagonal())] if HESSIAN in entry else []
            is_sound = all(0 <= e.min() <= e.max() < math.inf and 0 < entry.get(COUNT, 1) < 1e18 for e in energies)
        except DataError:
            raise
        except (TypeError, ValueError, OverflowError):
            is_sound = False
        if not is_sound:
            raise DataError(f'{where}: the hessian, mu2 or num_samples of "{label}" is not valid; calibrate again')
    return result


def _open_beside(where: str) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(where + SUFFIX, "r")
    except (OSError, ValueError) as cause:
        reason = one_line(getattr(cause, "strerror", None) or cause)
        raise DataError(f"{where}{SUFFIX}: cannot read the Hessians ({reason}); keep it beside {where}") from None


def _mean(entries: Sequence[Entry], key: str, index: Any) -> np.ndarray:
    counts = np.array([entry.get(COUNT, 1) for entry in entries], np.float32)
    total = np.float32(0)
    for entry, share in zip(entries, counts / counts.sum(), strict=True):
        total = total + share * copied(entry[key], index)
    return np.asarray(total)


def _pieces(entries: Sequence[Entry]) -> Iterator[np.ndarray]:
    width = len(entries[0][HESSIAN])
    step = max(_PIECE_VALUES // width, 1)
    return (_mean(entries, HESSIAN, slice(start, start + step)) for start in range(0, width, step))
