"""The .litertlm container: a short prefix, a flatbuffer that lists sections, and the sections, each on a boundary.

A rewrite keeps the header as it is but for the places of the sections, so what a newer version adds survives.
"""

import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from ai_quant.errors import ModelError
from ai_quant.litert.model.flat.layout import Field, FieldType, Layout
from ai_quant.litert.model.flat.reader import Damage, FlatReader
from ai_quant.litert.model.sections import (
    BINARY,
    HUGGING_FACE_TOKENIZER,
    LLM_METADATA,
    MODEL,
    SENTENCEPIECE_TOKENIZER,
    WEIGHTS,
    Container,
    Link,
    PiecesOf,
    Section,
    check_count,
    check_places,
)

MAJOR_VERSION = 1
MAX_HEADER_BYTES = 1 << 24
SECTION_ALIGNMENT = 1 << 14

_PREFIX = struct.Struct("<8s3I4xQ")  # the magic, the version in three parts, and where the header ends
_UUID_BYTES = 36
_WEIGHTS_GROUP = "tflite_weights"  # the external buffers in a model's own section of weights
_SHARED_GROUP = re.compile(_WEIGHTS_GROUP.encode() + rb":(\w+)")  # those in the section of another model type
_STRING_TYPE = 9
_NUMBER_TYPES = dict(zip((1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # as `struct` names them
_KINDS = {
    1: BINARY,
    3: MODEL,
    4: SENTENCEPIECE_TOKENIZER,
    5: LLM_METADATA,
    6: HUGGING_FACE_TOKENIZER,
    7: WEIGHTS,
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
class LiteRtLm(Container):
    """The header of a .litertlm file, and the sections that it lists."""

    header: bytes
    uuid: bytes | None
    fields: tuple[tuple[int, int], ...]  # where the header holds each section's `begin` and `end`
    listing: int  # where it holds the vector of the sections

    def write(self, file: BinaryIO, pieces_of: PiecesOf, change: Callable[[], str]) -> None:
        header = bytearray(self.header)
        file.write(header)
        written = []
        for section in self._in_order():
            if (pieces := pieces_of(section)) is not None:
                begin, end = self.fields[section.index]
                file.write(bytes(-file.tell() % SECTION_ALIGNMENT))
                struct.pack_into("<Q", header, begin, file.tell())
                file.writelines(pieces)
                struct.pack_into("<Q", header, end, file.tell())
                written.append(section.index)
        if len(written) < len(self.sections):
            # An entry of a vector is the distance to its table, which grows as the entry moves up.
            distances = struct.unpack_from(f"<{len(self.sections)}I", header, self.listing + 4)
            entries = [distances[old] + 4 * (old - new) for new, old in enumerate(sorted(written))]
            struct.pack_into(f"<{1 + len(entries)}I", header, self.listing, len(entries), *entries)
        # Another model must not pass for the original. The same input must still give the same bytes.
        if self.uuid and len(self.uuid) == _UUID_BYTES:
            import hashlib
            import uuid

            digest = hashlib.sha256(self.uuid + change().encode()).digest()
            header = header.replace(self.uuid, str(uuid.UUID(bytes=digest[:16], version=4)).encode())
        file.seek(0)
        file.write(header)

    def _size(self, sizes: Mapping[Section, int]) -> int:
        total = len(self.header)
        for size in sizes.values():
            total += -total % SECTION_ALIGNMENT + size
        return total


def read_container(content: Any, name: str) -> LiteRtLm:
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
        check_count(len(listed))
        sections = tuple(_section(index, table) for index, table in enumerate(listed))
        check_places(sections, header_end, len(content))
    except Damage as cause:
        raise ModelError(f"{name}: the container is truncated or damaged ({cause}); get a fresh copy") from None
    fields = tuple((reader.place(own, "Section", "begin"), reader.place(own, "Section", "end")) for own in listed)
    listing = reader.place(root.sections, "Sections", "sections") if listed else 0
    listing += struct.unpack_from("<I", header, listing)[0] if listed else 0
    title = f"a LiteRT-LM {'.'.join(map(str, version))} container"
    return LiteRtLm(
        title, sections, tuple(_links(sections, content)), header, _text(root.system, b"uuid"), fields, listing
    )


def _links(sections: Sequence[Section], content: Any) -> Iterator[Link]:
    """Yield the external weights that each model may read. No model is unpacked for that, as it may be damaged."""
    by_type = {section.model_type: section for section in sections if section.kind == WEIGHTS}
    for model in (section for section in sections if by_type and section.kind == MODEL):
        if model.model_type in by_type:
            yield Link(model, _WEIGHTS_GROUP, by_type[model.model_type])
        named = {found[1].decode() for found in _SHARED_GROUP.finditer(content, model.begin, model.end)}
        yield from (Link(model, f"{_WEIGHTS_GROUP}:{name}", by_type[name]) for name in sorted(named) if name in by_type)


def header_tables(container: LiteRtLm) -> tuple[Any, list[Any]]:
    """Return the table of the system's metadata, or None, and that of each section. Each may have `pairs`."""
    root = _HeaderReader(container.header[_PREFIX.size :], _layout_of).root("Header")
    return root.system, (root.sections and root.sections.sections) or []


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

    def place(self, table: Any, name: str, field: str) -> int:
        """Return the offset in the file of one field of a table."""
        vtable = table.position - struct.unpack_from("<i", self.content, table.position)[0]
        place = struct.unpack_from("<H", self.content, vtable + 4 + 2 * _TABLES[name][field].slot)[0]
        return _PREFIX.size + table.position + place


def _layout_of(name: str) -> Layout:
    return Layout(_Table, _TABLES[name], slot_count=1 << 16)  # any field may be added, as none is lost


def _section(index: int, table: Any) -> Section:
    if table.begin is None or table.end is None:
        raise Damage(f"section {index} has no place")
    model_type = _text(table, b"model_type")
    return Section(
        index,
        _KINDS.get(table.kind, f"data of type {table.kind or 0}"),
        model_type.decode(errors="replace") if model_type else None,
        table.begin,
        table.end,
    )


def _text(table: Any, key: bytes) -> bytes | None:
    """Return the string under `key` among a table's pairs, if it has one."""
    if table is None or table.pairs is None:
        return None
    return next((pair.value.text for pair in table.pairs if pair.key == key and pair.value), None)
