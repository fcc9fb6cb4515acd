"""Read a folder of .npy, .npz or raw files."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.data import coercion
from ai_quant.data.arrays import Column, open_arrays, readable
from ai_quant.data.items import names_an_input
from ai_quant.data.labels import LABEL, LABEL_NAMES
from ai_quant.data.sources import folders
from ai_quant.data.sources.base import ClassesLike, DataSource, Part, Wanted
from ai_quant.errors import DataError
from ai_quant.litert.model.graph import Tensor
from ai_quant.numerics import dtypes


@dataclass(frozen=True)
class ArrayFolder(DataSource):
    """Files that each hold one sample or many. A raw file has the input's own type, unless `raw_dtype` names one."""

    _: KW_ONLY
    raw_dtype: str | None = None
    classes: ClassesLike | None = None

    def open(self, wanted: Wanted) -> Callable[[], Iterable[Part]]:
        root = Path(self.path)
        files = folders.sample_files(root, folders.ARRAY_SUFFIXES | folders.RAW_SUFFIXES, wanted)
        whole = _one_file_for_each_input(root, files, wanted)
        if whole:
            return lambda: [whole]
        labels = [file for file in files if file.stem.lower() in LABEL_NAMES]
        if labels and len(files) > 1:
            wanted.warn(f"{labels[0].name} is left out; give labels as class subfolders, or inside each .npz")
            files = [file for file in files if file not in labels] or files
        layout = folders.lay_out(root, files, wanted, self.classes)
        suffixes = {file.suffix.lower() for file in files}
        is_batched = layout.tensors and all(_takes_a_fixed_batch(tensor) for tensor in layout.tensors.values())
        if suffixes <= folders.RAW_SUFFIXES or (is_batched and ".npz" not in suffixes):
            parts = self._joined_parts(layout, wanted)
            return lambda: parts
        return partial(self._array_parts, layout, wanted)

    def _array_parts(self, layout: folders.Layout, wanted: Wanted) -> Iterator[Part]:
        """Yield a part for each file, or for each set of files where subfolders feed several inputs."""
        for number, files in enumerate(zip(*layout.files.values(), strict=True)):
            values: dict[Any, Any] = {}
            for name, file in zip(layout.files, files, strict=True):
                if file.suffix.lower() in folders.RAW_SUFFIXES:
                    arrays = {name: self._raw(file, folders.tensors_of(layout, file, wanted)[name])}
                else:
                    arrays = dict(open_arrays(file))
                is_keyed = file.suffix.lower() == ".npz" or any(names_an_input(key, wanted.graph) for key in arrays)
                is_lone = len(arrays) == 1 and (name or not is_keyed)
                values |= {name: next(iter(arrays.values()))} if is_lone else arrays
            if layout.labels is not None:
                values[LABEL] = layout.labels[number]
            yield Part(str(files[0]), values)

    def _joined_parts(self, layout: folders.Layout, wanted: Wanted) -> list[Part]:
        """Return all the files of an input as one column, so that a batch may span files."""
        values: dict[Any, Any] = {}
        for name, tensor in folders.tensors_of(layout, Path(self.path), wanted).items():
            columns = [self._batch_rows(file, tensor) for file in layout.files[name]]
            counts = [len(column) for column in columns]
            first = columns[0]
            rows = partial(itertools.chain.from_iterable, columns)
            values[name] = Column((sum(counts), *first.shape[1:]), first.dtype, rows)
            if layout.labels is not None:
                values[LABEL] = np.repeat(layout.labels, counts)
        return [Part(str(self.path), values)]

    def _batch_rows(self, file: Path, tensor: Tensor) -> Column:
        return _rows(file, tensor) if file.suffix.lower() == ".npy" else self._raw(file, tensor)

    def _raw(self, file: Path, tensor: Tensor) -> Column:
        """Return the samples in a file of bare values."""
        dtype = self._dtype(tensor)
        accepted = tensor.stated_shape
        shape = accepted[1:] if len(accepted) > 1 else accepted
        if -1 in shape or not math.prod(shape):
            raise DataError(f'{self.path}: raw files have no shape, and "{tensor.label}" takes any; save them as .npy')
        size = math.prod(shape) * dtype.itemsize
        with readable(str(file)):
            length = file.stat().st_size
        if not length or length % size:
            raise DataError(
                f"{file}: its {length:,} bytes are no whole number of {dtype} samples of shape {list(shape)} "
                f"({size:,} bytes each); check the file, or name its type with --raw-dtype (raw_dtype=)"
            )

        def rows() -> Iterator[np.ndarray]:
            with readable(str(file)), file.open("rb") as stream:
                for _ in range(length // size):
                    yield np.frombuffer(stream.read(size), dtype).reshape(shape)

        return Column((length // size, *shape), dtype, rows)

    def _dtype(self, tensor: Tensor) -> np.dtype:
        try:
            dtype = np.dtype(self.raw_dtype or dtypes.to_numpy(tensor.dtype))
        except (TypeError, ValueError, KeyError, SyntaxError):
            dtype = np.dtype(object)
        if dtype.kind not in "biufc":
            raise DataError(
                f'{self.path}: raw files cannot hold "{self.raw_dtype or tensor.dtype}"; use a type such as uint8'
            )
        return dtype


def _takes_a_fixed_batch(tensor: Tensor) -> bool:
    accepted = tensor.stated_shape
    return len(accepted) > 1 and accepted[0] > 1 and -1 not in accepted


def _rows(file: Path, tensor: Tensor) -> Column:
    """Return a .npy file as rows of a batch, whether it holds one row, several, or whole batches."""
    stored = open_arrays(file)[file.stem]
    shape = tensor.stated_shape[1:]
    if stored.shape[-len(shape) :] != shape:
        raise coercion.shape_error(stored.shape, tensor, str(file))

    def rows() -> Iterator[np.ndarray]:
        pieces = [np.stack(list(stored))] if stored.shape == shape else stored
        return (row for piece in pieces for row in piece.reshape(-1, *shape))

    return Column((math.prod(stored.shape[: -len(shape)]), *shape), stored.dtype, rows)


def _one_file_for_each_input(root: Path, files: Sequence[Path], wanted: Wanted) -> Part | None:
    """Return the folder as one part if it holds an array for each input, such as ids.npy and mask.npy."""
    if not all(file.suffix.lower() == ".npy" and file.parent == root for file in files):
        return None
    by_stem = {file.stem: file for file in files}
    labels = [stem for stem in by_stem if stem.lower() in LABEL_NAMES]
    for signature in wanted.signatures:
        stems = {name: folders.file_name_of(name) for name in wanted.inputs(signature)}
        others = by_stem.keys() - labels
        if len(stems) == 1 and len(others) == 1:
            (stem,) = others  # whose name, if it is no input's, leaves it to any signature
            return Part(str(root), {s: open_arrays(by_stem[s])[s] for s in (*labels, stem)})
        if stems and by_stem.keys() >= set(stems.values()) and len(stems) > 1:
            inputs = {stem: stem for stem in by_stem} | stems  # the other files may be for another signature
            return Part(str(root), {name: open_arrays(by_stem[s])[s] for name, s in inputs.items()})
    return None
