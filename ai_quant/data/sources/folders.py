"""Tell which files of a folder are samples, which input each one feeds, and its class."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ai_quant.base import text
from ai_quant.base.files import files_under
from ai_quant.data.sources.base import Wanted
from ai_quant.data.sources.classes import ClassesLike, number_classes
from ai_quant.errors import DataError, listing
from ai_quant.model.graph import Tensor

IMAGE_SUFFIXES = frozenset(".jpg .jpeg .jfif .png .bmp .gif .webp .tif .tiff .ppm .pgm .pbm .avif".split())  # noqa: SIM905
ARRAY_SUFFIXES = frozenset((".npy", ".npz"))
RAW_SUFFIXES = frozenset((".bin", ".raw"))
# Files that may well be samples, so that leaving them out deserves a word. Notes and annotations do not.
_SAMPLE_SUFFIXES = IMAGE_SUFFIXES | ARRAY_SUFFIXES | RAW_SUFFIXES | {".heic", ".heif", ".dng", ".wav", ".pt", ".pkl"}
_SPLITS = frozenset("train training val valid validation test testing dev eval evaluation calib calibration".split())  # noqa: SIM905


@dataclass(frozen=True)
class Layout:
    """The files of a folder in the order of the samples, with the inputs that they feed and their classes."""

    files: Mapping[str, Sequence[Path]]  # by input, or under "" where each file stands alone
    tensors: Mapping[str, Tensor]
    labels: np.ndarray | None = None


def sample_files(root: Path, suffixes: Collection[str], wanted: Wanted) -> list[Path]:
    """Return the files in the order of their names, with numbers by value. A file stands for a folder of one."""
    if not root.is_dir():
        return [root]

    def skip(cause: OSError) -> None:
        wanted.warn(f"the folder {cause.filename} is left out, as it cannot be read ({cause.strerror})")

    files = sorted(files_under(root, skip), key=lambda file: _natural(file.relative_to(root).as_posix()))
    counts = Counter(file.suffix.lower() for file in files)
    others = {
        suffix: count for suffix, count in counts.items() if suffix in _SAMPLE_SUFFIXES and suffix not in suffixes
    }
    found = [file for file in files if file.suffix.lower() in suffixes]
    if not found:
        raise DataError(f"{root}: it holds no {listing(sorted(suffixes), 20)} file; check the path and the options")
    for suffix, count in others.items():
        wanted.warn(f"{text.counted(count, f'{suffix} file')} left out, as the samples are of another kind")
    return found


def lay_out(root: Path, files: Sequence[Path], wanted: Wanted, classes: ClassesLike | None) -> Layout:
    """Sort files by subfolder. Those named after all the inputs of a signature feed them, and others are classes."""
    groups = _by_subfolder(root, files, 0)
    signatures = [wanted.inputs(signature) for signature in wanted.graph.entry_points]
    for inputs in signatures:
        folders = {name: name if name in groups else file_name_of(name) for name in inputs}
        if len(inputs) > 1 and all(folder in groups for folder in folders.values()):
            by_input = {name: groups[folder] for name, folder in folders.items()}
            _refuse_unless_paired(root, by_input)
            return Layout(by_input, inputs)
    lone = [tensor for inputs in signatures if len(inputs) == 1 for tensor in inputs.values()]
    tensors = {"": max(lone, key=lambda tensor: len(tensor.shape) == 4)} if lone else {}
    splits = [name for name in groups if name.lower() in _SPLITS]
    if len(splits) > 1 or len(splits) == len(groups):
        groups = _by_subfolder(root, files, 1)
        if len(splits) > 1:
            names = listing(f'"{name}"' for name in splits)
            wanted.warn(f"{names} are read as parts of one data set, not as classes; to use only one, name that folder")
    # Taking the folders in turn makes the first few samples, which the check runs, a fair draw.
    turns = itertools.zip_longest(*([(name, file) for file in group] for name, group in groups.items()))
    in_turn = [pair for turn in turns for pair in turn if pair is not None]
    mixed = [file for _, file in in_turn]
    if mixed != list(files):
        places = {file: place for place, file in enumerate(files)}
        wanted.notes.file_places = [places[file] for file in mixed]
    if "" in groups and len(groups) > 2:
        wanted.warn(f"{groups[''][0].name} is in no subfolder, so the subfolders are not used as labels")
    numbers = None if "" in groups else number_classes(list(groups), classes, wanted)
    labels = np.array([numbers[name] for name, _ in in_turn]) if numbers else None
    return Layout({"": mixed}, tensors, labels)


def _by_subfolder(root: Path, files: Sequence[Path], depth: int) -> dict[str, list[Path]]:
    """Group files by the name of their folder at this depth under the root. Those without one have an empty key."""
    groups: dict[str, list[Path]] = {}
    for file in files:
        folders = file.relative_to(root).parts[depth:-1]
        groups.setdefault(folders[0] if folders else "", []).append(file)
    return groups


def tensors_of(layout: Layout, root: Path, wanted: Wanted) -> Mapping[str, Tensor]:
    """Return the inputs that the files feed, or raise if the model has several and no subfolder names them."""
    if not layout.tensors:
        names = [f'"{file_name_of(name)}"' for name in wanted.inputs(wanted.graph.entry_points[0])]
        raise DataError(
            f"{root}: the model has {len(names)} inputs; give a subfolder for each ({listing(names, 8)}), or a .npz"
        )
    return layout.tensors


def file_name_of(name: str) -> str:
    """Return an input's name as a file or a folder can have it."""
    return re.sub(r'[/\\:*?"<>|]', "_", name)


def _refuse_unless_paired(root: Path, by_input: Mapping[str, Sequence[Path]]) -> None:
    if len({len(files) for files in by_input.values()}) > 1:
        counts = listing(f'{len(files)} for "{name}"' for name, files in by_input.items())
        raise DataError(f"{root}: the numbers of files differ ({counts}); give each input one file for each sample")


def _natural(name: str) -> tuple[list[str | int], str]:
    """Return a sort key under which "2" comes before "10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name
