"""Turn the names of classes, as folders and table cells have them, into the numbers of a model's outputs."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from ai_quant.base.files import read_text
from ai_quant.base.text import shortened
from ai_quant.data.metadata import class_names
from ai_quant.data.sources.base import ClassesLike, Wanted
from ai_quant.errors import DataError, listing, suggest

MAX_CLASS_FILE_BYTES = 16 << 20
_FIX = "to set their order, pass --classes (classes=)"


def numbered(names: Sequence[str], given: ClassesLike | None, wanted: Wanted) -> np.ndarray | None:
    """Return the number of each name's class, or None if the names cannot serve as labels."""
    numbers = _number_classes(names, given, wanted)
    wanted.notes.class_names |= {number: name for name, number in (numbers or {}).items()}
    return np.array([numbers[name] for name in names]) if numbers else None


def _number_classes(names: Collection[str], given: ClassesLike | None, wanted: Wanted) -> dict[str, int] | None:
    """Number the classes by the given list, the model's label file, their digits, or else sorted, as Keras does.

    A name may be repeated. Where there are too many, names that differ only in spelling are one class.
    """
    counts = Counter(names)
    names = counts.keys()
    if given is not None:
        listed = _read(given)
        known = _positions(listed)
        unknown = sorted(name for name in names if name not in known and plain_name(name) not in known)
        if unknown:
            where = os.fspath(given) if isinstance(given, str | os.PathLike) else "the classes"
            raise DataError(
                f'{where}: the data\'s class "{unknown[0]}" is not among them; {suggest(unknown[0], listed)}'
            )
    else:
        known = _positions(class_names(wanted.graph))
    if all(name in known or plain_name(name) in known for name in names):
        return {name: known[name if name in known else plain_name(name)] for name in names}
    widths = class_counts(wanted)
    in_order = {name: number for number, name in enumerate(sorted(names))}
    if all(name.isdecimal() and len(name) < 10 and int(name) < max(widths, default=0) for name in names):
        as_numbers = {name: int(name) for name in names}
        if as_numbers != in_order and len(names) in widths:
            wanted.warn(f'its classes are numbered as named, though Keras and PyTorch put "10" before "2"; {_FIX}')
        return as_numbers
    if len(names) in widths:
        return in_order
    usual = {plain_name(name): name for name, _ in reversed(counts.most_common())}
    if len(usual) in widths:
        numbers = {plain_name(name): number for number, name in enumerate(sorted(usual.values()))}
        return {name: numbers[plain_name(name)] for name in names}
    if widths and len(names) > 1:
        found = listing(f'"{shortened(name, 30)}"' for name in in_order)
        wanted.warn(
            f"it has {len(names)} classes ({found}) and the model {max(widths)}, so they are not used as labels; {_FIX}"
        )
    return None


def class_counts(wanted: Wanted) -> set[int]:
    """Return how many classes each output that is one vector could stand for. A lone score stands for two."""
    outputs = (wanted.graph.tensors[i] for signature in wanted.graph.entry_points for i in signature.outputs.values())
    return {max(t.shape[-1], 2) for t in outputs if t.shape and all(size == 1 for size in t.shape[1:-1])}


def _read(classes: ClassesLike) -> list[str]:
    if not isinstance(classes, str | os.PathLike):
        return [str(name) for name in classes]
    return [line.strip() for line in read_text(classes, DataError, MAX_CLASS_FILE_BYTES).strip().splitlines()]


def _positions(names: Sequence[str]) -> dict[str, int]:
    """Return each name's first position, under its exact and its plain spelling. The exact one wins."""
    last_first = list(enumerate(names))[::-1]
    return {spelled(name): number for spelled in (plain_name, str) for number, name in last_first}


def plain_name(name: str) -> str:
    """Return a name without its letter case, spacing and Unicode form."""
    words = unicodedata.normalize("NFKC", name).replace("_", " ").casefold().rstrip(".\0").split()
    return " ".join(words) or name
