"""Make and take apart .litertlm containers and .task bundles, without the code under test."""

import io
import struct
import zipfile

import flatbuffers
from ai_edge_litert import schema_py_generated as schema
from flatbuffers.table import Table

MODEL, TOKENIZER, WEIGHTS = 3, 4, 7
UUID = "00000000-1111-4222-8333-444444444444"
BLOCK = 1 << 14


def container(*sections, block=BLOCK):
    """Each section is its kind, its model type or None, and its bytes."""
    builder = flatbuffers.Builder()

    def table(offsets, scalars=()):
        builder.StartObject(8)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for kind, slot, value in scalars:
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return builder.EndObject()

    def vector(tables):
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def pair(key, text):
        return table({0: builder.CreateString(key), 2: table({0: builder.CreateString(text)})}, [("Uint8", 1, 9)])

    body, listed, first = b"", [], max(block, 1024)
    for kind, model_type, content in sections:
        body += bytes(-len(body) % block)
        place = ("Uint64", 1, first + len(body)), ("Uint64", 2, first + len(body + content))
        pairs = vector([pair("model_type", model_type)] if model_type else [])
        listed.append(table({0: pairs}, [*place, ("Uint8", 3, kind), ("Uint32", 7, 0x57454E21)]))  # "!NEW"
        body += content
    builder.Finish(table({0: table({0: vector([pair("uuid", UUID)])}), 1: table({0: vector(listed)})}))
    header = bytes(builder.Output())
    return (struct.pack("<8s3I4xQ", b"LITERTLM", 1, 5, 0, 32 + len(header)) + header).ljust(first, b"\0") + body


def places(content):
    """Where each section begins and ends."""
    header = content[32:]
    root = Table(header, struct.unpack_from("<I", header)[0])
    listing = Table(header, root.Indirect(root.Pos + root.Offset(6)))
    start, count = listing.Vector(listing.Offset(4)), listing.VectorLen(listing.Offset(4))
    tables = (Table(header, listing.Indirect(start + 4 * index)) for index in range(count))
    return [tuple(struct.unpack_from("<Q", header, t.Pos + t.Offset(slot))[0] for slot in (6, 8)) for t in tables]


def contents(content):
    return [content[begin:end] for begin, end in places(content)]


def externalized(content, weights=None, group="tflite_weights", packing="unpacked"):
    """A model without its large constants, and `weights` with those that it did not hold yet."""
    model, weights = schema.ModelT.InitFromPackedBuf(content), weights or b""
    model.externalBufferGroups = [schema.ExternalBufferGroupT(""), schema.ExternalBufferGroupT(group)]
    model.externalBuffers = []
    large = {
        i: own.data.tobytes() for i, own in enumerate(model.buffers) if own.data is not None and len(own.data) > 999
    }
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors if tensor.buffer in large):
        data, model.buffers[tensor.buffer].data = large[tensor.buffer], None
        if data not in weights:
            weights += data + bytes(-len(data) % 64)
        tensor.buffer, tensor.externalBuffer = 0, (1 << 31) + len(model.externalBuffers)
        place = weights.index(data), len(data)
        model.externalBuffers.append(schema.ExternalBufferT(tensor.externalBuffer, 1, *place, packing))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output()), weights


def task(files, compression=zipfile.ZIP_STORED, is_aligned=True):
    """A bundle of files by name. MediaPipe's bundler puts 1 to 4 zeros before each, to align its bytes."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in files.items():
            stream.write(bytes(4 - (stream.tell() + 30 + len(name)) % 4) * is_aligned)
            archive.start_dir = stream.tell()
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()


def files_of(bundle):
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
