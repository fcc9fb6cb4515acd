"""Read and rewrite the sections of a .litertlm file, as litert-quantizer's module of this name does."""

import enum
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ai_quant.base.files import PathLike, check_destination, open_for_writing, replacing
from ai_quant.errors import ModelError
from ai_quant.litert.model.container import LiteRtLm, header_tables
from ai_quant.litert.model.sections import MODEL, Section
from ai_quant.litert.model.source import ModelSource
from ai_quant.qtyping import BufferType
from ai_quant.utils.tfl_flatbuffer_utils import read_model


class AnySectionDataType(enum.IntEnum):
    """What a section holds, under the names of the container's schema."""

    NONE = 0
    GenericBinaryData = 1
    Deprecated = 2
    TFLiteModel = 3
    SP_Tokenizer = 4
    LlmMetadataProto = 5
    HF_Tokenizer_Zlib = 6
    TFLiteWeights = 7
    EmbeddingMetadataProto = 8
    ExecutorMetadataProto = 9
    TtsMetadataProto = 10
    AsrMetadataProto = 11


@dataclass(frozen=True)
class SectionObjectT:
    """The place and the kind of a section, under the names of the container's schema."""

    beginOffset: int
    endOffset: int
    dataType: int


class LiteRTLMFile:
    """A container on disk. A section's id is its place in `sections`."""

    def __init__(self, path: PathLike) -> None:
        self._source = ModelSource.open_whole(path)
        if not (self._source.is_container and isinstance(self._source.container, LiteRtLm)):
            raise ModelError(f"{path}: not a .litertlm container; check that it is the right file")
        self._sections = self._source.container.sections
        self._system, self._tables = header_tables(self._source.container)
        self.sections = [SectionObjectT(table.begin, table.end, table.kind or 0) for table in self._tables]

    def get_system_metadata(self) -> dict[str, Any]:
        return _values(self._system)

    def get_section_metadata(self, section_id: int) -> dict[str, Any]:
        return _values(self._tables[section_id])

    def get_model_type(self, section_id: int) -> str | None:
        return self._sections[section_id].model_type

    def get_section_buffer(self, section_id: int) -> memoryview:
        return memoryview(self._source.section(self._sections[section_id]).content)

    def read_model(self, section_id: int) -> Any:
        """Return a section as the schema's `ModelT`, or None if it holds no model."""
        return read_model(self.get_section_buffer(section_id)) if self._sections[section_id].kind == MODEL else None

    def serialize(self, path: PathLike, section_data_overrides: Mapping[int, BufferType]) -> int:
        """Write the container to another path, with new bytes for some sections. Return its size."""
        change = hashlib.sha256()

        def pieces_of(section: Section) -> Iterable[Any]:
            if section.index not in section_data_overrides:
                return self._source.section(section).pieces()
            change.update(section_data_overrides[section.index])
            return [section_data_overrides[section.index]]

        with replacing(check_destination(path, True, [self._source.path]), overwrite=True) as scratch:
            with open_for_writing(scratch) as file:
                self._source.container.write(file, pieces_of, change.hexdigest)
            return scratch.stat().st_size


def _values(table: Any) -> dict[str, Any]:
    """Return the pairs of a table of the header. A flatbuffer leaves out a number that is zero."""
    pairs = (pair for pair in (table and table.pairs) or () if pair.key and pair.value)
    return {
        _text(pair.key): (pair.value.number or 0) if pair.value.text is None else _text(pair.value.text)
        for pair in pairs
    }


def _text(content: bytes) -> str:
    return content.decode(errors="replace")
