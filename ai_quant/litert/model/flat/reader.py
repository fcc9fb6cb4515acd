"""Unpack a flatbuffer that nobody has verified. Vectors of numbers are views of it."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ai_quant.litert.model.flat.layout import Field, FieldType, Layout

MAX_TABLES = 4_000_000
MAX_TEXT_BYTES = 1 << 28
# What any file may unpack to, beyond twice its own size.
_FREE_TEXT_BYTES = 1 << 24
_FREE_INTEGERS = 1 << 20
_TEMPLATE_COST = 8  # in tables: what it takes to work out a new template

_unsigned, _signed, _short = (struct.Struct(f"<{letter}").unpack_from for letter in "IiH")


class Damage(Exception):
    """A fault in a file, to which the caller adds the file's name."""


class Unknown(Damage):
    """Something from a newer schema, which a rewrite would lose."""


class _Template(NamedTuple):
    """How to read all tables of one name that share a vtable."""

    make: type
    names: list[str]
    unpack: Callable[[Any, int], tuple[Any, ...]]
    links: list[tuple[str, int, Callable[[int, Any], Any], Any]]  # attribute, place, reader, its argument
    unions: list[tuple[str, int, dict[int, str]]]


class FlatReader:
    """Unpacks tables within budgets, since offsets may share their targets and a small file could grow to any size."""

    def __init__(self, content: Any, layout_of: Callable[[str], Layout]) -> None:
        self.content = content
        self._layout_of = layout_of
        self._templates: dict[tuple[str, int], _Template] = {}
        self._tables_left = min(len(content) + 1024, MAX_TABLES)
        self._integers_left = 2 * len(content) + _FREE_INTEGERS
        self._text_left = min(2 * len(content) + _FREE_TEXT_BYTES, MAX_TEXT_BYTES)

    def root(self, name: str) -> Any:
        try:
            return self.table(_unsigned(self.content, 0)[0], name)
        except (struct.error, ValueError):
            raise Damage("it points past its own end") from None

    def table(self, position: int, name: str) -> Any:
        content = self.content
        key = name, position - _signed(content, position)[0]
        make, names, unpack, links, unions = self._templates.get(key) or self._learn(*key)
        table = make()
        values = table.__dict__
        values.update(zip(names, unpack(content, position), strict=True))
        for field, place, read, argument in links:
            values[field] = read(position + place + values[field], argument)
        for field, place, members in unions:
            member = members.get(getattr(table, field + "Type"))
            values[field] = member and self.table(position + place + values[field], member)
        return table

    def _learn(self, name: str, vtable: int) -> _Template:
        """Check a vtable, and work out how to read the tables that have it."""
        layout = self._layout_of(name)
        (size,) = _short(self.content, vtable)
        if vtable < 0 or size < 4 or size % 2:
            raise Damage(f"a {name} table has no valid list of fields")
        self._spend(_TEMPLATE_COST + size // 64)
        places = struct.unpack_from(f"<{size // 2 - 2}H", self.content, vtable + 4)
        if any(places[layout.slot_count :]):
            raise Unknown(f"a {name} table has a field")
        listed = sorted((places[f.slot], key) for key, f in layout.fields.items() if f.slot < len(places))
        present = [(place, key, layout.fields[key]) for place, key in listed if place]
        letters = "<4x"  # past the offset of the vtable
        end = 4
        for place, _, field in present:
            if place < end:
                raise Damage(f"the fields of a {name} table overlap")
            letters += f"{place - end}x{field.letter}"
            end = struct.calcsize(letters)
        self._templates[name, vtable] = template = _Template(
            layout.make,
            [key for _, key, _ in present],
            struct.Struct(letters).unpack_from,
            [(key, place, read, field.of) for place, key, field in present if (read := self._reader_for(field))],
            [(key, place, field.of) for place, key, field in present if field.kind is FieldType.UNION],
        )
        return template

    def _reader_for(self, field: Field) -> Callable[[int, Any], Any] | None:
        readers: dict[FieldType, Callable[[int, Any], Any]] = {
            FieldType.VECTOR: self._vector,
            FieldType.STRING: self._string,
            FieldType.TABLE: self.table,
            FieldType.TABLES: self._tables,
        }
        return readers.get(field.kind)

    def _vector(self, position: int, letter: str) -> np.ndarray:
        vector = np.frombuffer(self.content, "<" + letter, _unsigned(self.content, position)[0], position + 4)
        if letter == "i":  # shapes and indices, which callers copy
            self._integers_left -= len(vector)
            if self._integers_left < 0:
                raise Damage("it lists more indices than it can hold")
        return vector

    def _string(self, position: int, _: None) -> bytes:
        size = _unsigned(self.content, position)[0]
        self._text_left -= size
        if position + 4 + size >= len(self.content):
            raise ValueError
        if self._text_left < 0:
            raise Damage(f"its names are longer than the file, or than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        return bytes(self.content[position + 4 : position + 4 + size])

    def _tables(self, position: int, name: str) -> list[Any]:
        offsets = self._vector(position, "I")
        self._spend(len(offsets))
        return [self.table(position + 4 * index + offset, name) for index, offset in enumerate(offsets.tolist(), 1)]

    def _spend(self, tables: int) -> None:
        self._tables_left -= tables
        if self._tables_left < 0:
            raise Damage(f"it lists more tables than it can hold, or than the limit of {MAX_TABLES:,}")
