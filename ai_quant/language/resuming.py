"""Keep the finished parts of a long fit in the user's cache folder, so that a killed run goes on from there."""

import contextlib
import hashlib
import logging
import os
import time
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.algorithms.transforms import Chain, ColumnScaling, Rotation, Shrinking, Widening, steps_of
from ai_quant.base.code_version import code_version
from ai_quant.base.files import replacing
from ai_quant.base.scratch import remove_tree
from ai_quant.errors import OutputError
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.spill import Spilled

FOLDER_VARIABLE = "AI_QUANT_CACHE"
_LEAST_MODEL_BYTES = 50_000_000  # a smaller model is fitted before a save would be due
_LEAST_SECONDS = 10.0  # between two saves
_BYTES_PER_SECOND = 10_000_000  # of work that a save may write, which keeps it a small part of the time
_KEPT_SECONDS = 7 * 24 * 3600  # after which what a killed run has left is deleted
_STEPS: dict[str, Any] = {kind.__name__: kind for kind in (ColumnScaling, Rotation, Shrinking, Widening)}

Arrays = dict[str, np.ndarray]
_log = logging.getLogger(__name__)


class Journal:
    """The saved arrays of one piece of work. Where they cannot be saved or read, the work is done as without them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._saved_at = time.monotonic()

    def is_due(self, size: int) -> bool:
        """Tell whether enough work has been done since the last save to pay for one of so many bytes."""
        return time.monotonic() - self._saved_at >= max(_LEAST_SECONDS, size / _BYTES_PER_SECOND)

    def save(self, name: str, arrays: Mapping[str, np.ndarray]) -> bool:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the activations tell of the user's text
            with replacing(self.folder / f"{name}.npz", overwrite=True) as path, path.open("wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
        except (OSError, OutputError) as cause:
            _log.info("the fit cannot be resumed from here: %s", cause)
            return False
        finally:
            self._saved_at = time.monotonic()
        return True

    def load(self, name: str) -> Arrays | None:
        try:
            with (self.folder / f"{name}.npz").open("rb") as file, np.load(file) as saved:
                arrays = dict(saved)
        except (OSError, EOFError, ValueError, zipfile.BadZipFile):
            return None
        _log.info("resuming with %s", self.folder / name)
        return arrays


class Journals:
    """Those of the work on one file. Each is named by all that its results depend on."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._opened: list[Journal] = []

    def open(self, *identity: object) -> Journal | None:
        """Return the journal of the work that the `repr` of these values tells apart, or None if the model is small."""
        if self._source.size < _LEAST_MODEL_BYTES:
            return None
        name = hashlib.sha256(repr((self._digest, code_version(), np.__version__, identity)).encode()).hexdigest()
        self._opened.append(Journal(self._root / name[:32]))
        return self._opened[-1]

    def remove(self) -> None:
        for journal in self._opened:
            remove_tree(journal.folder)

    @cached_property
    def _root(self) -> Path:
        from platformdirs import user_cache_path

        root = Path(os.environ.get(FOLDER_VARIABLE) or user_cache_path("ai_quant", appauthor=False), "unfinished_fits")
        with contextlib.suppress(OSError):
            for folder in list(root.iterdir()):
                if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                    remove_tree(folder)
        return root

    @cached_property
    def _digest(self) -> str:
        """Of every byte but a container's header, which differs between two exports of one checkpoint."""
        whole = self._source.whole
        digest = hashlib.sha256(repr(self._source.selector).encode())
        for source in map(whole.section, whole.container.sections) if whole else [self._source]:
            for piece in source.pieces():
                digest.update(piece)
        return digest.hexdigest()


def saved_encodings(encodings: Sequence[Encoding]) -> Arrays:
    """Return the arrays that stand for the fitted matrices of one input, which share steps of their bases."""
    arrays: Arrays = {
        "dtypes": np.array([encoding.dtype for encoding in encodings]),
        "note": np.array(encodings[0].note),
        "is_warned": np.array(encodings[0].is_warned),
    }
    steps = list(dict.fromkeys(step for own in encodings if own.transform for step in steps_of(own.transform)))
    arrays["steps"] = np.array([type(step).__name__ for step in steps], str)
    for number, step in enumerate(steps):
        arrays |= {f"{field.name}{number}": np.asarray(getattr(step, field.name)) for field in fields(step)}
    for number, encoding in enumerate(encodings):
        assert encoding.data and encoding.symmetric and encoding.transform
        arrays[f"basis{number}"] = np.array([steps.index(step) for step in steps_of(encoding.transform)])
        arrays[f"levels{number}"] = encoding.data.values()
        if encoding.block_scales:
            arrays[f"block_scales{number}"] = encoding.block_scales.values()
        else:
            assert encoding.qparams
            arrays[f"scales{number}"] = encoding.qparams.scale
    return arrays


def encodings_from(arrays: Arrays) -> list[Encoding]:
    """Undo `saved_encodings`."""
    steps = []
    for number, name in enumerate(arrays["steps"].tolist()):
        values = (arrays[f"{field.name}{number}"] for field in fields(_STEPS[name]))
        steps.append(_STEPS[name](*(value if value.ndim else value.item() for value in values)))
    encodings = []
    note, is_warned = arrays["note"].item(), arrays["is_warned"].item()
    for number, dtype in enumerate(arrays["dtypes"].tolist()):
        levels, blocks, scales = (arrays.get(f"{name}{number}") for name in ("levels", "block_scales", "scales"))
        assert levels is not None
        qparams = None if scales is None else QParams(scales, np.zeros(len(scales), np.int64))
        block_scales = None if blocks is None else Spilled("float16", blocks.shape, [blocks])
        basis = Chain(tuple(steps[place] for place in arrays[f"basis{number}"]))
        data = Spilled(dtype, levels.shape, [levels])
        encodings.append(Encoding(dtype, qparams, data, True, block_scales, basis, note, is_warned))
    return encodings
