"""Read what a model's TFLITE_METADATA says of its inputs and its classes. Damaged metadata says nothing."""

import functools
import io
import zipfile
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ai_quant.base.encoding import decoded
from ai_quant.litert.model.flat.layout import Field, FieldType, Layout
from ai_quant.litert.model.flat.reader import Damage, FlatReader
from ai_quant.litert.model.graph import Graph, Tensor

# The tables of metadata_schema.fbs, with only the fields that are read here.
_TABLES = {
    "ModelMetadata": {"subgraphs": Field(3, FieldType.TABLES, "SubGraphMetadata", ())},
    "SubGraphMetadata": {
        "inputs": Field(2, FieldType.TABLES, "TensorMetadata", ()),
        "outputs": Field(3, FieldType.TABLES, "TensorMetadata", ()),
    },
    "TensorMetadata": {
        "content": Field(3, FieldType.TABLE, "Content"),
        "process_units": Field(4, FieldType.TABLES, "ProcessUnit", ()),
        "files": Field(6, FieldType.TABLES, "AssociatedFile", ()),
    },
    "Content": {
        "imageType": Field(0, FieldType.SCALAR, "B"),
        "image": Field(1, FieldType.UNION, {2: "ImageProperties"}),
    },
    "ImageProperties": {"default_size": Field(1, FieldType.TABLE, "ImageSize")},
    "ImageSize": {"width": Field(0, FieldType.SCALAR, "I", 0), "height": Field(1, FieldType.SCALAR, "I", 0)},
    "ProcessUnit": {
        "normalizationType": Field(0, FieldType.SCALAR, "B"),
        "normalization": Field(1, FieldType.UNION, {1: "NormalizationOptions"}),
    },
    "NormalizationOptions": {"mean": Field(0, FieldType.VECTOR, "f", ()), "std": Field(1, FieldType.VECTOR, "f", ())},
    "AssociatedFile": {"name": Field(0, FieldType.STRING, default=b""), "type": Field(2, FieldType.SCALAR, "b")},
}
_AXIS_LABELS = 2  # the type of an associated file that names the classes
_MAX_SLOTS = 1 << 15  # no table has more, so the reader takes no field for one from a newer schema
_MAX_CHANNELS = 4096


@dataclass(frozen=True)
class InputMetadata:
    """The model takes `(pixel - mean) / std`. Each is empty, one value, or one for each channel."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    size: tuple[int, int] | None = None  # height and width


def input_metadata(graph: Graph, tensor: Tensor) -> InputMetadata:
    """Return what the metadata says of one input of the main subgraph."""
    subgraph = _main_subgraph(graph)
    if subgraph is None:
        return InputMetadata()
    described = dict(zip(graph.subgraphs[0].inputs, subgraph.inputs, strict=False)).get(tensor.id)
    if described is None:
        return InputMetadata()
    mean, std = _normalization(described)
    image = described.content and described.content.image
    size = image and image.default_size
    return InputMetadata(mean, std, (size.height, size.width) if size else None)


def class_names(graph: Graph) -> list[str]:
    """Return the lines of the first label file that an output names, from the ZIP appended to the model."""
    subgraph = _main_subgraph(graph)
    if subgraph is None or not graph.archive:
        return []
    label_files = [file for output in subgraph.outputs for file in output.files if file.type == _AXIS_LABELS]
    if not label_files:
        return []
    name = label_files[0].name.decode(errors="replace")
    members = [member for member in graph.archive.names if PurePosixPath(member).name == name]
    if not members:
        return []
    source = graph.archive.source
    with zipfile.ZipFile(source.path or io.BytesIO(source.content)) as archive:
        content = archive.read(members[0])
    return [line.strip() for line in (decoded(content) or "").splitlines()]


def _normalization(described: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the means and standard deviations of an input's last normalization, or none unless they are sound."""
    found = [unit.normalization for unit in described.process_units if unit.normalization]
    if not found:
        return (), ()
    mean = tuple(map(float, found[-1].mean[:_MAX_CHANNELS]))
    std = tuple(map(float, found[-1].std[:_MAX_CHANNELS]))
    if mean and std and all(abs(value) < 1e9 for value in mean) and all(1e-9 < value < 1e9 for value in std):
        return mean, std
    return (), ()


def _main_subgraph(graph: Graph) -> Any:
    """Return the metadata's table for the first subgraph, or None if it is absent or damaged."""
    data = dict(graph.metadata).get("TFLITE_METADATA")
    content = b"".join(piece.tobytes() for piece in data.stored_bytes()) if data else b""
    if content[4:8] != b"M001":
        return None
    try:
        subgraphs = FlatReader(content, _layout_of).root("ModelMetadata").subgraphs
    except Damage:
        return None
    return subgraphs[0] if subgraphs else None


@functools.cache
def _layout_of(table: str) -> Layout:
    fields = _TABLES[table]
    defaults = {name: field.default for name, field in fields.items()}
    return Layout(type(table, (), defaults), fields, _MAX_SLOTS)
