"""Read a .tflite file into a Graph. Weights stay in the file until something asks for their rows."""

from dataclasses import replace
from typing import Any

from ai_quant.errors import ModelError
from ai_quant.litert.model.archive import find_archive
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.schema import FILE_IDENTIFIER
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.litert.model.unpacking import graph_from_tables, unpack

_OTHER_FORMATS = {
    b"LITERTLM": "a container within a container; extract the inner one",
    b"version ": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"\x89HDF": "a Keras file; convert it to .tflite first",
    b"PK\x03\x04": "a ZIP archive; extract or convert the model in it",
    b"\x1f\x8b": "gzip-compressed; unpack it first",
}


def read_model(model: ModelLike | ModelSource) -> Graph:
    """Return the checked Graph of a model, with any ZIP that is appended to it."""
    source = ModelSource.open(model)
    return replace(graph_from_tables(unpack_tables(source), source.name, source.mapping), archive=find_archive(source))


def unpack_tables(source: ModelSource) -> Any:
    """Return the file as the schema's `ModelT`, whose buffers are views of the file."""
    if source.content[4:8] != FILE_IDENTIFIER:
        raise _not_a_model(source)
    return unpack(source.content, source.name, source.weights)


def _not_a_model(source: ModelSource) -> ModelError:
    """Return an error that says what the file is instead, where its first bytes tell."""
    if not source.size:
        return ModelError(f"{source.name}: not a TFLite model, it is empty; get a fresh copy")
    for start, hint in _OTHER_FORMATS.items():
        if source.content[: len(start)] == start:
            return ModelError(f"{source.name}: not a TFLite model, it is {hint}")
    return ModelError(f"{source.name}: not a TFLite model; pass a .tflite file")
