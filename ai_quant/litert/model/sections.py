"""What all containers share: a .litertlm file and a .task bundle are both lists of sections, some of them models."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from ai_quant.litert.model.flat.reader import Damage

CONTAINER_SUFFIX, BUNDLE_SUFFIX = ".litertlm", ".task"
MAGIC, ZIP_MAGIC = b"LITERTLM", b"PK\x03\x04"
MAX_SECTIONS = 1024
MODEL = "TFLite model"
WEIGHTS = "TFLite weights"
SENTENCEPIECE_TOKENIZER = "SentencePiece tokenizer"
HUGGING_FACE_TOKENIZER = "Hugging Face tokenizer"
LLM_METADATA = "LLM metadata"
BINARY = "binary data"


@dataclass(frozen=True)
class Section:
    """One file within a container, at the bytes from `begin` to `end`."""

    index: int
    kind: str
    model_type: str | None  # what recipes are mapped by, such as "tf_lite_prefill_decode"
    begin: int
    end: int
    crc: int | None = None  # the CRC-32 of its bytes, if the format has one

    @property
    def size(self) -> int:
        return self.end - self.begin


class Link(NamedTuple):
    """A section of external weights that a model reads, under the name of one of its groups of buffers."""

    model: Section
    group: str
    weights: Section


PiecesOf = Callable[[Section], Iterable[Any] | None]  # None leaves a section of weights out


@dataclass(frozen=True)
class Container(ABC):
    """The sections that a file lists, and the way to write it again with others."""

    title: str  # such as "a task bundle"
    sections: tuple[Section, ...]
    links: tuple[Link, ...]

    @property
    def models(self) -> list[Section]:
        return [section for section in self.sections if section.kind == MODEL]

    def selector(self, section: Section) -> str:
        """Return what follows "#" in the name of a section: its model type if that is unique, or else its index."""
        is_unique = sum(other.model_type == section.model_type for other in self.models) == 1
        return section.model_type if section.model_type and is_unique else str(section.index)

    def spare_weights(self, whole_models: Collection[Section | None]) -> set[Section]:
        """Return the sections of external weights that nothing reads, once these models hold their own."""
        needed = {link.weights for link in self.links if link.model not in whole_models}
        return {link.weights for link in self.links} - needed

    def size_with(self, sizes: Mapping[str | None, int]) -> int:
        """Return at most how large the file gets with models of these sizes, by selector, which hold their weights."""
        changed = {model: sizes[self.selector(model)] for model in self.models if self.selector(model) in sizes}
        spare = self.spare_weights(changed)
        return self._size({own: changed.get(own, own.size) for own in self._in_order() if own not in spare})

    @abstractmethod
    def write(self, file: BinaryIO, pieces_of: PiecesOf, change: Callable[[], str]) -> None:
        """Write each section from its pieces. `change` is called last, and tells this content from any other."""

    @abstractmethod
    def _size(self, sizes: Mapping[Section, int]) -> int: ...

    def _in_order(self) -> list[Section]:
        """Return the sections as they lie in the file, but external weights never before a model that reads them."""
        places = {section: place(section) for section in self.sections}
        for model, _, weights in self.links:
            places[weights] = max(places[weights], places[model])
        return sorted(self.sections, key=lambda section: (places[section], section.kind == WEIGHTS))


def container_suffix(first_bytes: bytes) -> str | None:
    """Return the suffix for a container that starts with these 8 bytes. A bundle may have zeros before its ZIP."""
    if first_bytes == MAGIC:
        return CONTAINER_SUFFIX
    return BUNDLE_SUFFIX if first_bytes.lstrip(b"\0").startswith(ZIP_MAGIC) else None


def place(section: Section) -> tuple[int, int]:
    return section.begin, section.end


def check_count(count: int) -> None:
    if count > MAX_SECTIONS:
        raise Damage(f"it has over {MAX_SECTIONS} sections")


def check_places(sections: Iterable[Section], first: int, last: int) -> None:
    """Raise `Damage` unless the sections lie apart, between these two bytes."""
    edges = [first, *(edge for section in sorted(sections, key=place) for edge in place(section)), last]
    if any(before > after for before, after in itertools.pairwise(edges)):
        raise Damage("its sections overlap, or end past the file")
