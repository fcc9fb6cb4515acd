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
from ai_quant.data.sources.annotations import without_annotations
from ai_quant.data.sources.base import SPLITS, ClassesLike, Wanted
from ai_quant.data.sources.classes import numbered
from ai_quant.errors import DataError, listing
from ai_quant.litert.model.graph import Tensor

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .apng .bmp .dib .gif .webp .tif .tiff .ppm .pgm .pbm .pnm .avif".split()  # noqa: SIM905
)
SOUND_SUFFIXES = frozenset((".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"))
ARRAY_SUFFIXES = frozenset((".npy", ".npz"))
RAW_SUFFIXES = frozenset((".bin", ".raw"))
# Notes, annotations, models and what systems leave behind. Any other file may be a sample that is left out.
_NOTE_SUFFIXES = frozenset(
    ".txt .md .rst .pdf .html .csv .tsv .json .jsonl .xml .yaml .yml .toml .names .log .cache .db .ini .xmp .aae "  # noqa: SIM905
    ".py .ipynb .sh .tflite .litertlm .task".split()
)
_NOTE_NAMES = re.compile(r"readme|licen[cs]e|copying|notice|makefile|icon\r", re.IGNORECASE)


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

    files = sorted(files_under(root, skip), key=natural_order)
    others = Counter(file.suffix.lower() for file in files if not _is_note(file))
    found = [file for file in files if file.suffix.lower() in suffixes]
    if not found:
        raise DataError(f"{root}: it holds no {listing(sorted(suffixes), 20)} file; check the path and the options")
    for suffix in sorted(others.keys() - suffixes):
        left_out = text.counted(others[suffix], f"{suffix or 'suffixless'} file")
        wanted.warn(f"{left_out} left out, as the samples are of another kind; convert them if they are samples too")
    return found


def lay_out(root: Path, files: Sequence[Path], wanted: Wanted, classes: ClassesLike | None) -> Layout:
    """Sort files by subfolder. Those named after all the inputs of a signature feed them, and others are classes."""
    groups = _by_subfolder(root, files, 0)
    signatures = [wanted.inputs(signature) for signature in wanted.signatures]
    for inputs in signatures:
        folders = {name: name if name in groups else file_name_of(name) for name in inputs}
        if len(inputs) > 1 and all(folder in groups for folder in folders.values()):
            by_input = {name: groups[folder] for name, folder in folders.items()}
            _refuse_unless_paired(root, by_input)
            return Layout(by_input, inputs)
    lone = [tensor for inputs in signatures if len(inputs) == 1 for tensor in inputs.values()]
    tensors = {"": max(lone, key=lambda tensor: len(tensor.shape) == 4)} if lone else {}
    files = without_annotations(root, files, wanted)
    groups = _by_subfolder(root, files, 0)
    splits = [name for name in groups if name.lower() in SPLITS]
    if len(splits) > 1 or len(splits) == len(groups):
        groups = _by_subfolder(root, files, 1)
        if len(splits) > 1:
            names = listing(f'"{name}"' for name in splits)
            wanted.warn(f"{names} are read as parts of one data set, not as classes; to use only one, name that folder")
    # Taking the folders in turn makes the first few samples, which the check runs, a fair draw.
    turns = itertools.zip_longest(*([(name, file) for file in group] for name, group in groups.items()))
    in_turn = [pair for turn in turns for pair in turn if pair is not None]
    mixed = [file for _, file in in_turn]
    wanted.notes.files = mixed
    if "" in groups and len(groups) > 2:
        wanted.warn(f"{groups[''][0].name} is in no subfolder, so the subfolders are not used as labels")
    labels = None if "" in groups else numbered([name for name, _ in in_turn], classes, wanted)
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
        names = [f'"{file_name_of(name)}"' for name in wanted.inputs(wanted.signatures[0])]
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


def _is_note(file: Path) -> bool:
    return file.suffix.lower() in _NOTE_SUFFIXES or bool(_NOTE_NAMES.fullmatch(file.name))


def natural_order(file: Path) -> tuple[list[str | int], str]:
    """Return a sort key under which "2" comes before "10"."""
    name = file.as_posix()
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name
