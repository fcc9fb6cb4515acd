"""Choose the source that reads a path."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ai_quant.base.files import PathLike, files_under
from ai_quant.data.sources.array_folder import ArrayFolder
from ai_quant.data.sources.base import DataSource, names_synthetic
from ai_quant.data.sources.folders import ARRAY_SUFFIXES, IMAGE_SUFFIXES, RAW_SUFFIXES, SOUND_SUFFIXES
from ai_quant.data.sources.images import ImageFolder
from ai_quant.data.sources.sounds import SoundFolder
from ai_quant.data.sources.synthetic.source import SyntheticData
from ai_quant.data.sources.table import TABLE_SUFFIXES, CsvFile
from ai_quant.data.sources.text import TextFile
from ai_quant.errors import DataError, listing

_KINDS: dict[type[DataSource], str] = {
    ImageFolder: "images",
    SoundFolder: "sound",
    ArrayFolder: "arrays",
    CsvFile: "a table",
    TextFile: "text",
    SyntheticData: "synthetic samples",
}
_BY_SUFFIX: dict[str, type[DataSource]] = {
    **dict.fromkeys(IMAGE_SUFFIXES, ImageFolder),
    **dict.fromkeys(SOUND_SUFFIXES, SoundFolder),
    **dict.fromkeys(ARRAY_SUFFIXES | RAW_SUFFIXES, ArrayFolder),
}
OPTIONS = tuple({field.name: None for kind in _KINDS for field in dataclasses.fields(kind) if field.name != "path"})


def source_of(path: PathLike, options: Mapping[str, Any] | None = None) -> DataSource | None:
    """Return the source for a path, with the options that are not None. A .npz or .npy file needs none."""
    given = {key: value for key, value in (options or {}).items() if value is not None}
    kind: type[DataSource] | None = TextFile
    if "tokenizer" not in given:
        kind = SyntheticData if names_synthetic(path) else _kind_of(Path(path))
    if kind is None and given.keys() == {"classes"}:
        kind = ArrayFolder  # for which a file stands for a folder of one
    known = {field.name for field in dataclasses.fields(kind)} if kind else set()
    strays = [key for key in given if key not in known]
    if strays and (kind is SyntheticData or os.path.exists(path)):
        holds = _KINDS[kind] if kind else "arrays that are fed as they are"
        raise DataError(f'{path}: it holds {holds}, so the option "{strays[0]}" does not apply; leave it out')
    return kind(path, **given) if kind and not strays else None


def _kind_of(path: Path) -> type[DataSource] | None:
    """Return the kind of source for a file by its suffix, and for a folder by most of its files."""
    suffix = path.suffix.lower()
    if not os.path.isdir(path):
        if suffix in TABLE_SUFFIXES:
            return CsvFile
        return None if suffix in ARRAY_SUFFIXES else _BY_SUFFIX.get(suffix)
    suffixes = Counter(file.suffix.lower() for file in files_under(path))
    counts = Counter(map(_BY_SUFFIX.get, suffixes.elements()))
    kinds: tuple[type[DataSource], ...] = ArrayFolder, ImageFolder, SoundFolder
    kind = max(kinds, key=counts.__getitem__)
    if not counts[kind]:
        others = listing(sorted(suffix or "suffixless" for suffix in suffixes))
        fix = f"convert its {others} files, or check the path" if others else "check the path"
        raise DataError(f"{path}: it holds no image that can be read, no sound, and no .npy, .npz or .bin; {fix}")
    return kind
