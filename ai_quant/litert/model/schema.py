"""LiteRT's generated schema, and the names of its enumerations."""

from typing import Any

from ai_edge_litert import schema_py_generated as schema

__all__ = ["schema"]

FILE_IDENTIFIER = b"TFL3"
UNKNOWN_OP = "BUILTIN_"  # followed by the code of an op that is newer than the schema


def enum_names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


OP_NAMES = enum_names(schema.BuiltinOperator)
DTYPE_NAMES = {code: name.lower() for code, name in enum_names(schema.TensorType).items()}
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}


def op_name(code: Any) -> str:
    """Return the name of an `OperatorCodeT`. Older files fill only the one-byte field, so the larger one counts."""
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return OP_NAMES.get(number, f"{UNKNOWN_OP}{number}")


def op_code(name: str) -> int:
    if name.startswith(UNKNOWN_OP):
        return int(name.removeprefix(UNKNOWN_OP))
    return int(getattr(schema.BuiltinOperator, name))


def table_name(table: Any) -> str:
    """Return the schema's name for an object such as a `Conv2DOptionsT`."""
    return type(table).__name__.removesuffix("T")


def decode(text: bytes | str | None) -> str:
    """Return a flatbuffer string as text. Bytes that are not UTF-8 survive the way back through `encode`."""
    return text.decode("utf-8", "surrogateescape") if isinstance(text, bytes) else text or ""


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
