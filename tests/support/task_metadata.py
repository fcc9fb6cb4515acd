"""Add TFLITE_METADATA, and a ZIP of labels, to a test model."""

import io
import zipfile
from dataclasses import replace

import flatbuffers
import numpy as np

from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.writer import model_bytes


def metadata_bytes(mean, std, size=None):
    builder = flatbuffers.Builder()

    def table(children, numbers=()):
        builder.StartObject(8)
        for field, child in children.items():
            builder.PrependUOffsetTRelativeSlot(field, child, 0)
        for field, number in numbers:
            builder.PrependUint32Slot(field, number, 0)
        return builder.EndObject()

    def vector(item):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    floats = [builder.CreateNumpyVector(np.array(values, np.float32)) for values in (mean, std)]
    described = {4: vector(table({1: table(dict(enumerate(floats)))}, [(0, 1)]))}
    if size:
        described[3] = table({1: table({1: table({}, [(0, size[1]), (1, size[0])])})}, [(0, 2)])
    output = table({6: vector(table({0: builder.CreateString("labels.txt")}, [(2, 2)]))})
    builder.Finish(table({3: vector(table({2: vector(table(described)), 3: vector(output)}))}), b"M001")
    return bytes(builder.Output())


def with_metadata(graph, content, labels=None):
    data = InMemory(np.frombuffer(content, np.uint8))
    stream = io.BytesIO(model_bytes(replace(graph, metadata=(("TFLITE_METADATA", data),))))
    if labels:
        with zipfile.ZipFile(stream, "a") as archive:
            archive.writestr("labels.txt", "\n".join(labels))
    return stream.getvalue()
