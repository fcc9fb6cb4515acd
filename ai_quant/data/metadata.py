"""What a model's TFLITE_METADATA says of its inputs and its classes. Damaged metadata says nothing."""

import io
import struct
import zipfile
from pathlib import PurePosixPath

from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

from ai_quant.base.frozen import frozen
from ai_quant.model.graph import Graph, Tensor

# Field numbers and enum values of metadata_schema.fbs.
_SUBGRAPHS, _INPUTS, _OUTPUTS = 3, 2, 3
_CONTENT, _PROCESS_UNITS, _FILES = 3, 4, 6
_IMAGE_PROPERTIES, _NORMALIZATION, _AXIS_LABELS = 2, 1, 2
_MAX_LIST = 4096
_DAMAGE = (struct.error, IndexError, TypeError, ValueError)


@frozen
class InputMetadata:
    """The model takes `(pixel - mean) / std`. Each is empty, one value, or one for each channel."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    size: tuple[int, int] | None = None  # height and width


def input_metadata(graph: Graph, tensor: Tensor) -> InputMetadata:
    try:
        described = _tensors(graph, _INPUTS)[graph.subgraphs[0].inputs.index(tensor.id)]
        mean: tuple[float, ...] = ()
        std: tuple[float, ...] = ()
        for unit in described.children(_PROCESS_UNITS):
            if options := unit.union(0, _NORMALIZATION):
                mean, std = options.floats(0), options.floats(1)
        if not (mean and std and all(abs(m) < 1e9 for m in mean) and all(1e-9 < s < 1e9 for s in std)):
            mean = std = ()
        image = (content := described.child(_CONTENT)) and content.union(0, _IMAGE_PROPERTIES)
        size = image.child(1) if image else None
        return InputMetadata(mean, std, (size.number(1, "<I"), size.number(0, "<I")) if size else None)
    except _DAMAGE:
        return InputMetadata()


def class_names(graph: Graph) -> list[str]:
    """The lines of the first label file that an output names, from the ZIP appended to the model."""
    try:
        files = (file for output in _tensors(graph, _OUTPUTS) for file in output.children(_FILES))
        name = next((file.text(0) for file in files if file.number(2, "<b") == _AXIS_LABELS), None)
    except _DAMAGE:
        return []
    for member in graph.archive.names if graph.archive and name else ():
        if PurePosixPath(member).name == name:
            with zipfile.ZipFile(graph.archive.source.path or io.BytesIO(graph.archive.source.content)) as archive:
                return [line.strip() for line in archive.read(member).decode("utf-8-sig", "replace").splitlines()]
    return []


def _tensors(graph: Graph, side: int) -> list["_Fields"]:
    data = dict(graph.metadata).get("TFLITE_METADATA")
    content = b"".join(piece.tobytes() for piece in data.stored_bytes()) if data else b""
    if content[4:8] != b"M001":
        return []
    return _Fields(Table(content, encode.Get(packer.uoffset, content, 0))).children(_SUBGRAPHS)[0].children(side)


@frozen
class _Fields:
    """A flatbuffer table, read by field number."""

    table: Table

    def _offset(self, field: int) -> int:
        return self.table.Offset(4 + 2 * field)

    def _at(self, position: int) -> "_Fields":
        return _Fields(Table(self.table.Bytes, self.table.Indirect(position)))

    def _positions(self, field: int) -> range:
        """Of the elements of a vector, each of four bytes."""
        if not (offset := self._offset(field)):
            return range(0)
        start = self.table.Vector(offset)
        return range(start, start + 4 * min(self.table.VectorLen(offset), _MAX_LIST), 4)

    def number(self, field: int, layout: str) -> int:
        offset = self._offset(field)
        return struct.unpack_from(layout, self.table.Bytes, self.table.Pos + offset)[0] if offset else 0

    def text(self, field: int) -> str:
        offset = self._offset(field)
        return self.table.String(self.table.Pos + offset).decode(errors="replace") if offset else ""

    def floats(self, field: int) -> tuple[float, ...]:
        return tuple(self.table.Get(number_types.Float32Flags, at) for at in self._positions(field))

    def child(self, field: int) -> "_Fields | None":
        offset = self._offset(field)
        return self._at(self.table.Pos + offset) if offset else None

    def children(self, field: int) -> list["_Fields"]:
        return [self._at(position) for position in self._positions(field)]

    def union(self, field: int, kind: int) -> "_Fields | None":
        return self.child(field + 1) if self.number(field, "<B") == kind else None
