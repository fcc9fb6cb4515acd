"""The fields of each table, learnt from the generated code, so that they follow the installed schema."""

import enum
import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from ai_quant.litert.model.schema import enum_names, schema

_UNIONS = {
    "builtinOptions": "BuiltinOptions",
    "builtinOptions2": "BuiltinOptions2",
    "details": "QuantizationDetails",
    "arraySegments": "SparseIndexVector",
    "arrayIndices": "SparseIndexVector",
}


class FieldType(enum.Enum):
    """What a field holds."""

    SCALAR = enum.auto()  # `of` is its letter for `struct`
    VECTOR = enum.auto()  # of scalars, likewise
    STRING = enum.auto()
    TABLE = enum.auto()  # `of` is the table's name
    TABLES = enum.auto()
    UNION = enum.auto()  # `of` maps the value of the field NAMEType to a table's name


class Field(NamedTuple):
    """One field of a table, at its slot in the vtable."""

    slot: int
    kind: FieldType
    of: Any = None
    default: Any = None

    @property
    def letter(self) -> str:
        """The `struct` letter of what the table itself holds: a value, or an offset."""
        return self.of if self.kind is FieldType.SCALAR else "I"


class Layout(NamedTuple):
    """The fields of one kind of table."""

    make: type  # the class of its objects
    fields: Mapping[str, Field]  # by attribute
    slot_count: int  # retired fields included; a later one comes from a newer schema


@functools.cache
def layout_of(table: str) -> Layout:
    make = getattr(schema, f"{table}T")
    # The generated function that starts a table tells its builder the number of slots.
    counts = [0]
    getattr(schema, f"{table}Start")(SimpleNamespace(StartObject=counts.append))
    return Layout(make, {name: _field(table, name, default) for name, default in vars(make()).items()}, counts[-1])


def _field(table: str, name: str, default: Any) -> Field:
    """Learn a field's slot and kind, by calling its generated accessor on a spy."""
    view = getattr(schema, table)()
    accessor = name[0].upper() + name[1:]
    spy = view._tab = _Spy()
    is_vector = hasattr(view, f"{accessor}Length")
    read = getattr(view, accessor)
    result = read(0) if is_vector else read()
    if name in _UNIONS:
        members = enum_names(getattr(schema, _UNIONS[name]))
        return Field(spy.slot, FieldType.UNION, {code: member for code, member in members.items() if code})
    if hasattr(result, "_tab"):
        return Field(spy.slot, FieldType.TABLES if is_vector else FieldType.TABLE, type(result).__name__)
    if spy.letter:
        return Field(spy.slot, FieldType.VECTOR if is_vector else FieldType.SCALAR, spy.letter, default)
    return Field(spy.slot, FieldType.STRING)


class _Spy:
    """Stands in for a `flatbuffers.Table`, and notes what an accessor asks of it."""

    Bytes = b""
    Pos = 0
    slot = 0
    letter = ""

    def Offset(self, place_in_vtable: int) -> int:
        self.slot = place_in_vtable // 2 - 2
        return 4

    def Get(self, flags: Any, position: int) -> int:
        self.letter = flags.packer_type.format[-1]
        return 0

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: 0
