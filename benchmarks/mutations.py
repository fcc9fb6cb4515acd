"""Ways to damage a file: in its bytes, or in one valid field, so that it still parses."""

import copy
import json
import math
import struct
from collections.abc import Iterator
from random import Random
from typing import Any

import flatbuffers
import numpy as np

from ai_quant.litert.model.flat.layout import Field, FieldType, layout_of
from ai_quant.litert.model.schema import FILE_IDENTIFIER, OP_NAMES, schema, table_name

INTEGERS = (0, 0, 1, 1, -1, -1, 2, 3, 4, 5, 7, 9, 17, -2, 127, 255, 4096, 65536, 2**24, 2**31 - 1, -(2**31), 2**63 - 1)
FLOATS = (0.0, -0.0, 1.0, -1.0, 1e-45, 1e-30, 1e30, -1e30, 3.4e38, -3.4e38, float("inf"), -float("inf"), float("nan"))
TEXTS = ("", "x", "*", "(", "\0", "a;b\n", "\udcff", "../x", "#1", "é" * 3000, "(a+)+$", "auto", "default", "int4")
NESTS: tuple[Any, ...] = ([], {}, [[]], [None], [1, [2]], {"": {}})
JSON_VALUES = (*INTEGERS, *FLOATS, *TEXTS, *NESTS, 10**400, None, True, False)


def in_bytes(content: bytes, random: Random, reach: int | None = None) -> bytes:
    """Change a few of the first `reach` bytes, or cut the file."""
    damaged = bytearray(content)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        at, way = _place(damaged[:reach], random), random.random()
        if way < 0.35:
            damaged[at : at + 1] = random.randbytes(1)
        elif way < 0.55 and damaged:
            damaged[at] ^= 1 << random.randrange(8)
        elif way < 0.85:
            damaged[at & ~3 : (at & ~3) + 4] = struct.pack("<I", random.choice(INTEGERS) % 2**32)
        elif way < 0.95:
            piece = damaged[_place(damaged, random) :][: random.choice((4, 8, 64))]
            damaged[at : at + len(piece)] = piece
        else:
            del damaged[at : random.choice((at + 1, len(damaged)))]
    return bytes(damaged)


def _place(content: bytearray, random: Random) -> int:
    """Mostly where the tables are: they are full of zero bytes, and weights are not."""
    places = [random.randrange(len(content) or 1) for _ in range(4)]
    return next((at for at in places if 0 in content[at : at + 4]), places[0])


def in_fields(content: bytes, random: Random) -> bytes:
    """Change fields of a model with the schema's own code, which checks nothing."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    for _ in range(random.choice((1, 1, 1, 2, 3))):
        kinds: dict[tuple[str, str], list[tuple[Any, str, Field]]] = {}
        for table, name, field in _fields(model):
            kinds.setdefault((table_name(table), name), []).append((table, name, field))
        weights = [8 if name in _TELLING else 1 for _, name in kinds]
        table, name, field = random.choice(random.choices(list(kinds.values()), weights)[0])
        setattr(table, name, _changed(getattr(table, name), name, field, random))
        if name == "builtinCode":
            table.deprecatedBuiltinCode = min(max(table.builtinCode, 0), 127)
        if field.kind is FieldType.UNION:
            value = getattr(table, name)
            setattr(table, f"{name}Type", next((k for k, v in field.of.items() if v == table_name(value)), 0))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=FILE_IDENTIFIER)
    return bytes(builder.Output())


_TELLING = ("shape", "type", "buffer", "inputs", "outputs", "builtinCode", "data", "operators", "builtinOptions")


def _fields(table: Any) -> Iterator[tuple[Any, str, Field]]:
    for name, field in layout_of(table_name(table)).fields.items():
        yield table, name, field
        if field.kind in (FieldType.TABLE, FieldType.UNION, FieldType.TABLES) and (value := getattr(table, name)):
            for inner in value if field.kind is FieldType.TABLES else [value]:
                yield from _fields(inner)


def _changed(value: Any, name: str, field: Field, random: Random) -> Any:
    if field.kind is FieldType.SCALAR:
        return random.choice(list(OP_NAMES)) if name == "builtinCode" else _number(value, field.of, random)
    if random.random() < 0.1:
        return None
    if field.kind is FieldType.STRING:
        return random.choice(TEXTS).encode(errors="surrogateescape")
    if field.kind in (FieldType.TABLE, FieldType.UNION):
        return getattr(
            schema, f"{field.of if field.kind is FieldType.TABLE else random.choice(list(field.of.values()))}T"
        )()
    if field.kind is FieldType.TABLES:
        return _rearranged(list(value or ()), getattr(schema, f"{field.of}T")(), random)
    values, letter = np.asarray(() if value is None else value, field.of), field.of
    if name == "data" and len(values) % 4 == 0 and random.random() < 0.8:
        values = values.view(letter := random.choice("fi"))
    items = values.tolist()
    if name == "shape" and random.random() < 0.4:  # as many values as before
        items = random.choice((items[::-1], [1, *items], [*items, 1], [min(abs(math.prod(items)), 2**31 - 1)]))
    elif items and random.random() < 0.6:
        at = random.randrange(len(items))
        items[at] = _number(items[at], letter, random)
        items = [items[at]] * len(items) if random.random() < 0.2 else items
    else:
        items = _rearranged(items, _number(0, letter, random), random)
    return np.array(items, letter).view(field.of)


def _number(old: Any, letter: str, random: Random) -> Any:
    if letter == "?":
        return not old
    if letter in "fd":
        return random.choice(FLOATS)
    wanted = random.choice(
        (old + 1, old - 1, random.randrange(max(old, 3)), random.randrange(12), random.choice(INTEGERS))
    )
    limits = np.iinfo(np.dtype(letter))
    return min(max(wanted, limits.min), limits.max)


def _rearranged(items: list[Any], fresh: Any, random: Random) -> list[Any]:
    at, way = random.randrange(len(items) + 1), random.randrange(5)
    if way == 0 or not items:
        return [*items[:at], fresh, *items[at:]]
    if way == 1:
        return [*items[:at], copy.deepcopy(random.choice(items)), *items[at:]]
    if way == 2:
        return random.sample(items, len(items))
    return items[: at - 1] + items[at or len(items) :] if way == 3 else items[:at]


def in_json(content: bytes, random: Random) -> bytes:
    """Replace, drop, rename or repeat values of a JSON document."""
    root = [json.loads(content)]
    for _ in range(random.choice((1, 1, 2))):
        places = list(_places(root))
        (parent, key), (other, other_key), way = random.choice(places), random.choice(places), random.random()
        if way < 0.6 or parent is root:
            parent[key] = copy.deepcopy(random.choice(JSON_VALUES))
        elif way < 0.75:
            parent[key] = copy.deepcopy(other[other_key])
        elif way < 0.8:
            parent[key] = [parent[key]] * 2
        elif way < 0.9 and isinstance(parent, dict):
            parent[str(random.choice((other_key, *TEXTS)))] = parent.pop(key)
        else:
            del parent[key]
    return json.dumps(root[0]).encode()


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])
