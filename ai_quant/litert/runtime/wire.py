"""Values between two of our own processes: JSON for the structure, then the raw bytes of each array."""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ai_quant.base import shared_arrays

_PLAIN = (str, int, float, bool, type(None))
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
_LENGTH_BYTES = 8


def send(stream: IO[bytes], value: Any) -> None:
    """Write plain values, arrays, paths, collections, and dataclasses of this package."""
    arrays: list[np.ndarray] = []
    header = json.dumps(_describe(value, arrays)).encode()
    stream.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    for array in arrays:
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Read the next value. Raises `EOFError` if the stream ends before or within it."""
    length = int.from_bytes(_read(stream, _LENGTH_BYTES).tobytes(), "little")
    return _rebuild(json.loads(_read(stream, length).tobytes()), stream)


def _read(stream: Any, size: int) -> np.ndarray:
    content = np.empty(size, np.uint8)
    if stream.readinto(content) != size:
        raise EOFError
    return content


def _describe(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return the JSON form of a value, and add to `arrays` those whose bytes must follow it."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray) and value.dtype == object:
        return ["objects", value.shape, _describe(value.reshape(-1).tolist(), arrays)]
    if isinstance(value, np.ndarray) and shared_arrays.is_shared(value):
        return ["shared", *shared_arrays.place_of(value)]
    if type(value) is bytes:
        arrays.append(np.frombuffer(value, np.uint8))
        return ["bytes", "u1", [len(value)]]
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        arrays.append(array)
        return ["array" if isinstance(value, np.ndarray) else "scalar", array.dtype.str, array.shape]
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return ["dataclass", type(value).__module__, type(value).__name__, _describe(fields, arrays)]
    if isinstance(value, Mapping):
        return ["dict", *(_describe(part, arrays) for pair in value.items() for part in pair)]
    if type(value).__name__ in _COLLECTIONS:
        return [type(value).__name__, *(_describe(item, arrays) for item in value)]
    if isinstance(value, Path):
        return ["path", str(value)]
    if isinstance(value, str):  # of a subclass, such as an enum
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot pass between processes")


def _rebuild(description: Any, stream: IO[bytes]) -> Any:
    """Return the value that `_describe` described, reading the bytes of its arrays from the stream."""
    if not isinstance(description, list):
        return description
    kind, *parts = description
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_rebuild(part, stream) for part in parts)
    if kind == "dict":
        items = [_rebuild(part, stream) for part in parts]
        return dict(zip(items[::2], items[1::2], strict=True))
    if kind == "dataclass":
        module, name, fields = parts
        maker = getattr(sys.modules.get(module), name, None)
        if not (module.startswith("ai_quant.") and isinstance(maker, type) and dataclasses.is_dataclass(maker)):
            raise TypeError(f"{module}.{name} is not a dataclass of ai_quant that both processes have imported")
        return maker(**_rebuild(fields, stream))
    if kind == "objects":
        return np.array(_rebuild(parts[1], stream), object).reshape(parts[0])
    if kind == "shared":
        return shared_arrays.at(*parts)
    if kind == "path":
        return Path(parts[0])
    dtype = np.dtype(parts[0])
    shape = parts[1]
    array = _read(stream, dtype.itemsize * math.prod(shape)).view(dtype).reshape(shape)
    if kind == "bytes":
        return array.tobytes()
    return array[()] if kind == "scalar" else array
