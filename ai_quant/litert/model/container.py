"""The .litertlm container: a short prefix, a flatbuffer that lists sections, and the sections, each on a boundary.

A rewrite keeps the header as it is but for the places of the sections, so what a newer version adds survives.
"""

import itertools
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO

from ai_quant.errors import ModelError
from ai_quant.litert.model.flat.layout import Field, FieldType, Layout
from ai_quant.litert.model.flat.reader import Damage, FlatReader

MAGIC = b"LITERTLM"
MAJOR_VERSION = 1
MAX_HEADER_BYTES = 1 << 24
MAX_SECTIONS = 1024
SECTION_ALIGNMENT = 1 << 14
MODEL = "TFLite model"
SENTENCEPIECE_TOKENIZER = "SentencePiece tokenizer"
HUGGING_FACE_TOKENIZER = "Hugging Face tokenizer"
LLM_METADATA = "LLM metadata"

_PREFIX = struct.Struct("<8s3I4xQ")  # the magic, the version in three parts, and where the header ends
_UUID_BYTES = 36
_STRING_TYPE = 9
_NUMBER_TYPES = dict(zip((1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # as `struct` names them
_KINDS = {
    1: "binary data",
    3: MODEL,
    4: SENTENCEPIECE_TOKENIZER,
    5: LLM_METADATA,
    6: HUGGING_FACE_TOKENIZER,
    7: "TFLite weights",
    8: "embedding metadata",
    9: "executor metadata",
    10: "speech synthesis metadata",
    11: "speech recognition metadata",
}
_TABLES = {
    "Header": {"system": Field(0, FieldType.TABLE, "Pairs"), "sections": Field(1, FieldType.TABLE, "Sections")},
    "Pairs": {"pairs": Field(0, FieldType.TABLES, "Pair")},
    "Sections": {"sections": Field(0, FieldType.TABLES, "Section")},
    "Section": {
        "pairs": Field(0, FieldType.TABLES, "Pair"),
        "begin": Field(1, FieldType.SCALAR, "Q"),
        "end": Field(2, FieldType.SCALAR, "Q"),
        "kind": Field(3, FieldType.SCALAR, "B"),
    },
    "Pair": {
        "key": Field(0, FieldType.STRING),
        "valueType": Field(1, FieldType.SCALAR, "B"),
        "value": Field(2, FieldType.UNION, {_STRING_TYPE: "String", **_NUMBER_TYPES}),
    },
    "String": {"text": Field(0, FieldType.STRING)},
    **{letter: {"number": Field(0, FieldType.SCALAR, letter)} for letter in _NUMBER_TYPES.values()},
}


@dataclass(frozen=True)
class Section:
    """One file within a container, at the bytes from `begin` to `end`."""

    index: int
    kind: str
    model_type: str | None  # what recipes are mapped by, such as "tf_lite_prefill_decode"
    begin: int
    end: int
    fields: tuple[int, int]  # where the header holds `begin` and `end`


@dataclass(frozen=True)
class Container:
    """The header of a .litertlm file, and the sections that it lists."""

    header: bytes
    version: str
    sections: tuple[Section, ...]
    uuid: bytes | None

    @property
    def models(self) -> list[Section]:
        return [section for section in self.sections if section.kind == MODEL]

    def selector(self, section: Section) -> str:
        """Return what follows "#" in the name of a section: its model type if that is unique, or else its index."""
        is_unique = sum(other.model_type == section.model_type for other in self.models) == 1
        return section.model_type if section.model_type and is_unique else str(section.index)


def read_container(content: Any, name: str) -> Container:
    """Read and check the header of a container. `name` is for messages."""
    try:
        if len(content) < _PREFIX.size:
            raise Damage("it ends within its first 32 bytes")
        _, *version, header_end = _PREFIX.unpack_from(content)
        if version[0] != MAJOR_VERSION:
            raise ModelError(f"{name}: version {version[0]} of the .litertlm format is unknown; upgrade ai_quant")
        if not _PREFIX.size < header_end <= min(len(content), MAX_HEADER_BYTES):
            raise Damage(f"its header ends past the file, or past the limit of {MAX_HEADER_BYTES >> 20} MiB")
        header = bytes(content[:header_end])
        reader = _HeaderReader(header[_PREFIX.size :], _layout_of)
        root = reader.root("Header")
        listed = (root.sections and root.sections.sections) or ()
        if len(listed) > MAX_SECTIONS:
            raise Damage(f"it has over {MAX_SECTIONS} sections")
        sections = tuple(_section(index, table, reader) for index, table in enumerate(listed))
        edges = [header_end]
        for section in sorted(sections, key=_place):
            edges += section.begin, section.end
        edges.append(len(content))
        if any(before > after for before, after in itertools.pairwise(edges)):
            raise Damage("its sections overlap, or end past the file")
    except Damage as cause:
        raise ModelError(f"{name}: the container is truncated or damaged ({cause}); get a fresh copy") from None
    return Container(header, ".".join(map(str, version)), sections, _text(root.system, b"uuid"))


def header_tables(container: Container) -> tuple[Any, list[Any]]:
    """Return the table of the system's metadata, or None, and that of each section. Each may have `pairs`."""
    root = _HeaderReader(container.header[_PREFIX.size :], _layout_of).root("Header")
    return root.system, (root.sections and root.sections.sections) or []


def write_container(
    container: Container, file: BinaryIO, pieces_of: Callable[[Section], Iterable[Any]], change: Callable[[], str]
) -> None:
    """Write each section from its pieces. The new UUID follows from the old and from `change`, which is called last."""
    header = bytearray(container.header)
    file.write(header)
    for section in sorted(container.sections, key=_place):
        file.write(bytes(-file.tell() % SECTION_ALIGNMENT))
        struct.pack_into("<Q", header, section.fields[0], file.tell())
        file.writelines(pieces_of(section))
        struct.pack_into("<Q", header, section.fields[1], file.tell())
    # Another model must not pass for the original. The same input must still give the same bytes.
    if container.uuid and len(container.uuid) == _UUID_BYTES:
        import hashlib
        import uuid

        digest = hashlib.sha256(container.uuid + change().encode()).digest()
        header = header.replace(container.uuid, str(uuid.UUID(bytes=digest[:16], version=4)).encode())
    file.seek(0)
    file.write(header)


class _Table:
    """A table of the header. A field that it lacks is None."""

    def __getattr__(self, name: str) -> Any:
        return None


class _HeaderReader(FlatReader):
    """A reader that remembers where each table lies, so that its fields can be patched in place."""

    def table(self, position: int, name: str) -> Any:
        table = super().table(position, name)
        table.position = position
        return table

    def place_in_file(self, section: Any, field: str) -> int:
        """Return the offset in the file of one field of a section's table."""
        vtable = section.position - struct.unpack_from("<i", self.content, section.position)[0]
        place = struct.unpack_from("<H", self.content, vtable + 4 + 2 * _TABLES["Section"][field].slot)[0]
        return _PREFIX.size + section.position + place


def _layout_of(name: str) -> Layout:
    return Layout(_Table, _TABLES[name], slot_count=1 << 16)  # any field may be added, as none is lost


def _section(index: int, table: Any, reader: _HeaderReader) -> Section:
    if table.begin is None or table.end is None:
        raise Damage(f"section {index} has no place")
    model_type = _text(table, b"model_type")
    return Section(
        index,
        _KINDS.get(table.kind, f"data of type {table.kind or 0}"),
        model_type.decode(errors="replace") if model_type else None,
        table.begin,
        table.end,
        (reader.place_in_file(table, "begin"), reader.place_in_file(table, "end")),
    )


def _text(table: Any, key: bytes) -> bytes | None:
    """Return the string under `key` among a table's pairs, if it has one."""
    if table is None or table.pairs is None:
        return None
    return next((pair.value.text for pair in table.pairs if pair.key == key and pair.value), None)


def _place(section: Section) -> tuple[int, int]:
    return section.begin, section.end
