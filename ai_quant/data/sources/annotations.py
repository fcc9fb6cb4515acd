"""Keep the masks and other annotations that lie beside samples from being read as samples."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ai_quant.base import text
from ai_quant.data.sources.base import SPLITS, Wanted
from ai_quant.data.sources.classes import class_counts
from ai_quant.errors import DataError

_ANNOTATION = r"masks?|labels?|annotations?|ann|annot|seg|segs|segmentations?|gt|gtfine|truth|trimaps?|mattes?|targets?"
_ANNOTATION_WORD = re.compile(rf"(?<![a-z])({_ANNOTATION}|thumbnails|thumbs)(?![a-z])|^segmentation|groundtruth")
_SAMPLE_WORD = re.compile(r"(?<![a-z])(images?|imgs?|jpegimages|leftimg8bit|photos|pictures|frames|inputs?)(?![a-z])")
_ANNOTATION_ENDING = re.compile(rf"(.+)[_. -](?:{_ANNOTATION})", re.IGNORECASE)

Tree = dict[Path, dict[str, set[str]]]  # for each folder, the stems of the files under each of its subfolders


def without_annotations(root: Path, files: Sequence[Path], wanted: Wanted) -> list[Path]:
    """Return the files that are samples, and warn of the others. Raise where either of two sets could be them."""
    folders = set(_annotation_folders(root, files, wanted))
    if folders:
        names = ", ".join(sorted({f'"{folder.name}"' for folder in folders}))
        wanted.warn(f"{names} is left out, as it seems to annotate the folder beside it; to read it, name it itself")
    kept = [file for file in files if folders.isdisjoint(file.parents)] if folders else list(files)
    masks = _annotation_files(kept)
    if masks:
        example = min(masks).name
        wanted.warn(f"{text.counted(len(masks), 'file')} like {example} left out, as they seem to annotate the others")
    kept = [file for file in kept if file not in masks]
    suffixes = sorted({file.suffix.lower() for file in kept})
    if len(suffixes) == 2 and len(kept) == 2 * len({file.with_suffix("") for file in kept}):
        raise DataError(
            f"{root}: each {suffixes[0]} file has a {suffixes[1]} of its name, which may be its mask; "
            "put the samples in a folder of their own"
        )
    return kept


def _annotation_folders(root: Path, files: Sequence[Path], wanted: Wanted) -> Iterator[Path]:
    for parent, stems in _tree(root, files).items():
        annotations = [name for name in stems if _ANNOTATION_WORD.search(name.lower())]
        others = [name for name in stems if name not in annotations]
        samples = [name for name in others if _SAMPLE_WORD.search(name.lower())]
        # "mask" beside "face" may well be a class, and files of two classes may well share their names.
        may_be_classes = len(stems) in class_counts(wanted)
        for name in annotations:
            if samples or (not may_be_classes and any(_are_paired(stems[name], stems[other]) for other in others)):
                yield parent / name
        for name in others if len(samples) == 1 and not may_be_classes else ():
            if name not in samples and name.lower() not in SPLITS and _are_paired(stems[name], stems[samples[0]]):
                raise DataError(
                    f'{parent}: the files of "{name}" have the names of those of "{samples[0]}", so they may be their '
                    "annotations; name the folder that holds the samples"
                )


def _tree(root: Path, files: Sequence[Path]) -> Tree:
    by_folder: dict[Path, set[str]] = {}
    for file in files:
        annotated = _ANNOTATION_ENDING.fullmatch(file.stem)
        by_folder.setdefault(file.parent, set()).add(annotated[1] if annotated else file.stem)
    tree: Tree = {}
    for folder, stems in by_folder.items():
        for level in (folder, *folder.parents):
            if root not in level.parents:
                break
            tree.setdefault(level.parent, {}).setdefault(level.name, set()).update(stems)
    return tree


def _are_paired(stems: set[str], others: set[str]) -> bool:
    return 2 * len(stems & others) > len(stems)


def _annotation_files(files: Sequence[Path]) -> set[Path]:
    """Return the files like 7_mask.png that lie beside one like 7.png or 7_photo.png."""
    annotated = {file: _ANNOTATION_ENDING.fullmatch(file.stem) for file in files}
    if not any(annotated.values()):
        return set()
    plain = [file for file, match in annotated.items() if not match]
    stems = {(file.parent, stem) for file in plain for stem in (file.stem, re.sub(r"[_. -][^_. -]*$", "", file.stem))}
    return {file for file, match in annotated.items() if match and (file.parent, match[1]) in stems}
