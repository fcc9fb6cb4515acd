"""Build a flatbuffer, from its end to its start. An offset counts back from the end."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ai_quant.litert.model.flat.layout import Field, FieldType, layout_of
from ai_quant.litert.model.schema import encode, table_name

_WIDEST_ALIGNMENT = 16
_unsigned = struct.Struct("<I").pack


class _Template(NamedTuple):
    """How to write all tables of one name that have the same fields."""

    vtable: int
    pack: Callable[..., bytes]
    size: int
    alignment: int
    places: dict[str, int]
    order: list[tuple[str, int]]  # each field, with its place if it holds an offset and else 0


class FlatBuilder:
    """Collects the pieces of a flatbuffer. Each method that writes one returns its offset."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0
        self._templates: dict[tuple[str, ...], _Template] = {}
        self._vectors: dict[tuple[int, bytes], int] = {}

    def finish(self, root: int, identifier: bytes) -> bytearray:
        self._align(8, _WIDEST_ALIGNMENT)
        self._add(_unsigned(self._size + 8 - root) + identifier)
        return bytearray().join(reversed(self._pieces))

    def table(self, name: str, /, **fields: Any) -> int:
        """Write a table of scalars and offsets. Fields that are None, or have their default, are left out."""
        known = layout_of(name).fields
        key = (name, *[field for field, value in fields.items() if value is not None and value != known[field].default])
        template = self._templates.get(key) or self._new_template(key)
        self._last_template = template
        self._align(template.size - 4, template.alignment)
        start = self._size + template.size
        values = [start - place - fields[field] if place else fields[field] for field, place in template.order]
        return self._add(template.pack(template.vtable - start, *values))

    def offset_of(self, field: str) -> int:
        """Return the offset of a field of the table that was just written."""
        return self._size - self._last_template.places[field]

    def vector(self, content: bytes, item_bytes: int, alignment: int = 4) -> int:
        """Write a vector. Equal ones are stored once, since per-channel zero points can outweigh small weights."""
        key = item_bytes, content
        offset = self._vectors.get(key)
        if offset is None:
            self._align(len(content), max(item_bytes, alignment))
            offset = self._vectors[key] = self._add(_unsigned(len(content) // item_bytes) + content)
        return offset

    def string(self, text: str | bytes | None) -> int | None:
        if text is None:
            return None
        content = encode(text) if isinstance(text, str) else bytes(text)
        self._align(len(content) + 1, 4)
        return self._add(_unsigned(len(content)) + content + b"\0")

    def tables(self, offsets: Sequence[int] | None) -> int | None:
        """Write a vector of tables that were written before."""
        if offsets is None:
            return None
        self._align(0, 4)
        count = len(offsets)
        first = self._size + 4 * count
        return self._add(struct.pack(f"<{count + 1}I", count, *[first - 4 * i - to for i, to in enumerate(offsets)]))

    def pack(self, table: Any) -> int:
        """Write an object of the schema, with all that it holds."""
        name = table_name(table)
        fields = layout_of(name).fields
        return self.table(name, **{key: self._packed(getattr(table, key), field) for key, field in fields.items()})

    def pack_all(self, tables: Sequence[Any] | None) -> int | None:
        return None if tables is None else self.tables([self.pack(table) for table in tables])

    def _packed(self, value: Any, field: Field) -> Any:
        if value is None or field.kind is FieldType.SCALAR:
            return value
        if field.kind is FieldType.VECTOR:
            array = np.asarray(memoryview(value) if isinstance(value, bytes) else value, "<" + field.of)
            return self.vector(array.tobytes(), array.itemsize, _WIDEST_ALIGNMENT if array.itemsize == 1 else 4)
        if field.kind is FieldType.STRING:
            return self.string(value)
        return self.pack_all(value) if field.kind is FieldType.TABLES else self.pack(value)

    def _new_template(self, key: tuple[str, ...]) -> _Template:
        """Write the vtable for `key`, which is a table's name followed by the names of its fields."""
        layout = layout_of(key[0]).fields
        # The widest come first, so that none needs padding.
        names = sorted(key[1:], key=lambda name: -struct.calcsize(layout[name].letter))
        letters = "<i"  # a table starts with the offset of its vtable
        places = {}
        for name in names:
            places[name] = struct.calcsize(letters)
            letters += layout[name].letter
        slots = {layout[name].slot: place for name, place in places.items()}
        entries = [slots.get(slot, 0) for slot in range(max(slots, default=-1) + 1)]
        size = struct.calcsize(letters)
        alignment = max(struct.calcsize(letter) for letter in letters[1:])
        self._align(0, 2)
        vtable = self._add(struct.pack(f"<{len(entries) + 2}H", 2 * len(entries) + 4, size, *entries))
        order = [(name, 0 if layout[name].kind is FieldType.SCALAR else places[name]) for name in names]
        template = self._templates[key] = _Template(vtable, struct.Struct(letters).pack, size, alignment, places, order)
        return template

    def _align(self, coming: int, alignment: int) -> None:
        """Pad, so that the next `coming` bytes will start on a boundary."""
        if padding := -(self._size + coming) % alignment:
            self._add(bytes(padding))

    def _add(self, piece: bytes) -> int:
        self._pieces.append(piece)
        self._size += len(piece)
        return self._size
