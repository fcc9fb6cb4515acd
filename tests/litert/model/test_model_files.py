"""The reader and the writer."""

import io
import struct
import tracemalloc
import zipfile
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ai_quant
from ai_quant.errors import ModelError
from ai_quant.litert.model.constants import InMemory, Reshaped
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.schema import schema
from ai_quant.litert.model.writer import model_bytes, write_model
from ai_quant.numerics import dtypes, packing
from tests.support import litert, outside
from tests.support.nets import Net, two_layers


def packed(root):
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def plain(value):
    """Schema objects as comparable values, where a missing field equals an empty one."""
    if hasattr(value, "Pack"):
        return {key: found for key, field in vars(value).items() if (found := plain(field))}
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return [plain(item) for item in value] if isinstance(value, list) else value


def meaning(content):
    """All that a file says, with indices of buffers and op codes replaced by what they point to."""
    root = litert.tables(content)
    data = [content[b.offset : b.offset + b.size] if b.offset > 1 else plain(b.data) for b in root.buffers]
    sharing = {}
    for code in root.operatorCodes or ():
        code.builtinCode, code.deprecatedBuiltinCode = max(code.builtinCode, code.deprecatedBuiltinCode), 0
    for subgraph in root.subgraphs:
        for tensor in subgraph.tensors:
            tensor.buffer = data[tensor.buffer] and (
                data[tensor.buffer],
                sharing.setdefault(tensor.buffer, len(sharing)),
            )
        for op in subgraph.operators or ():
            op.opcodeIndex = root.operatorCodes[op.opcodeIndex]
            op.builtinOptionsType *= op.builtinOptions is not None
    for entry in root.metadata or ():
        entry.buffer = data[entry.buffer]
    root.metadataBuffer = [data[index] for index in (() if root.metadataBuffer is None else root.metadataBuffer)]
    root.buffers = root.operatorCodes = None
    return plain(root)


def archived(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return None
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def with_labels(content):
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    return stream.getvalue()


@pytest.mark.parametrize("path", outside.each("models/*/*.tflite", lambda path: f"{path.parent.name}/{path.stem}"))
def test_published_model_survives_a_round_trip(path):
    written = model_bytes(read_model(path))
    assert meaning(written) == meaning(path.read_bytes())
    assert archived(written) == archived(path.read_bytes())


def test_rare_fields_survive_a_round_trip():
    root = litert.tables(two_layers()[0])
    subgraph = root.subgraphs[0]
    root.description, root.metadataBuffer = b"caf\xe9", [1]
    root.metadata = [schema.MetadataT("note", 2)]
    root.externalBufferGroups, root.externalBuffers = (
        [schema.ExternalBufferGroupT("w.bin")],
        [schema.ExternalBufferT(1)],
    )
    root.operatorCodes += [schema.OperatorCodeT(32, "Mine", 2, 32), schema.OperatorCodeT(127, None, 1, 9999)]
    subgraph.tensors += [
        schema.TensorT([2], name=b"\xff\xfe", isVariable=True, shapeSignature=[-1], externalBuffer=1),
        schema.TensorT([], schema.TensorType.VARIANT, variantTensors=[schema.VariantSubTypeT([3], 2, True)]),
        schema.TensorT([1], quantization=schema.QuantizationParametersT(min=[-1.0], max=[2.0])),
    ]
    subgraph.operators += [
        schema.OperatorT(
            1, [0, -1], [7], customOptions=[1, 2, 3], mutatingVariableInputs=[True, False], intermediates=[9]
        ),
        schema.OperatorT(2, [0], [8], debugMetadataIndex=4),
    ]
    content = with_labels(packed(root))
    written = model_bytes(read_model(content))
    assert meaning(written) == meaning(content)
    assert archived(written) == {"labels.txt": b"cat\ndog\n"}


def test_file_of_an_old_converter_is_quantized():
    model, data = two_layers()
    root = litert.tables(model)
    root.signatureDefs, root.operatorCodes[0].builtinCode = None, 0
    for tensor in root.subgraphs[0].tensors:
        tensor.name = None
    result = ai_quant.quantize(packed(root), "static_wi8_ai8", data["x"])
    assert litert.kinds(result) == ["FULLY_CONNECTED"] * 2 and not litert.float_ops(result)
    assert litert.worst_snr(packed(root), result, {"": data["x"]}) > 30


def test_buffers_are_inline_and_aligned():
    content = ai_quant.quantize(two_layers()[0], "dynamic_wi8_afp32").quantized_model
    start = np.frombuffer(content, np.uint8).ctypes.data
    buffers = litert.tables(content).buffers[1:]
    assert [(buffer.offset, (buffer.data.ctypes.data - start) % 16) for buffer in buffers] == [(0, 0)] * 4


def test_a_file_too_large_to_be_inline_uses_offsets_but_for_metadata():
    model, data = two_layers()
    graph = replace(read_model(with_labels(model)), metadata=(("note", InMemory(np.arange(5, dtype=np.uint8))),))
    write_model(graph, stream := io.BytesIO(), max_inline_bytes=1000)
    root = litert.tables(stream.getvalue())
    assert [root.buffers[t.buffer].offset > 1 for t in root.subgraphs[0].tensors if t.buffer] == [True] * 4
    assert root.buffers[root.metadata[0].buffer].data.tolist() == [0, 1, 2, 3, 4]
    assert litert.worst_snr(model, stream.getvalue(), data) > 99
    assert model_bytes(read_model(stream.getvalue())) == model_bytes(graph)


def test_metadata_and_labels_survive_quantizing_but_stale_metadata_goes():
    blob = InMemory(np.arange(9, dtype=np.uint8))
    graph = replace(read_model(two_layers()[0]), metadata=(("mine", blob), ("model_control_dependencies", blob)))
    result = ai_quant.quantize(with_labels(model_bytes(graph)), "weight_only_wi8_afp32")
    assert [entry.name for entry in litert.tables(result).metadata] == [b"mine"]
    assert archived(result.quantized_model) == {"labels.txt": b"cat\ndog\n"}
    assert any("model_control_dependencies" in warning for warning in result.warnings)


def test_weights_are_never_held_whole(tmp_path):
    net = Net()
    weights = net.const(net.normal(4096, 2048))
    x = net.feed("x", (1, 2048))
    (tmp_path / "wide.tflite").write_bytes(net.model(net.dense(x, weights=weights)))
    ai_quant.quantize(two_layers()[0], "dynamic_wi8_afp32")  # so that imports are not counted
    tracemalloc.start()
    try:
        ai_quant.quantize(tmp_path / "wide.tflite", "dynamic_wi8_afp32")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4096 * 2048 * 0.75  # less than even the int8 codes


@given(st.sampled_from(["int2", "int4", "uint4", "int8", "int16"]), st.data())
def test_packing_round_trip(dtype, data):
    values = data.draw(st.lists(st.integers(*dtypes.integer_range(dtype)), min_size=1, max_size=21))
    start = data.draw(st.integers(0, len(values)))
    stored = packing.pack(np.array(values, dtypes.to_numpy(dtype)), dtype)
    assert len(stored) == dtypes.byte_size(dtype, len(values))
    assert packing.unpack(stored, dtype, start, len(values)).tolist() == values[start:]


@given(st.sampled_from([(60,), (5, 12), (4, 3, 5), (1, 60), (30, 2)]), st.integers(0, 60), st.integers(0, 60))
def test_rows_of_a_reshaped_constant(shape, first, count):
    values = np.arange(60, dtype=np.float32)
    start = first % shape[0]
    stop = min(start + 1 + count, shape[0])
    rows = Reshaped(InMemory(values.reshape(6, 10)), shape).rows(start, stop)
    np.testing.assert_array_equal(rows, values.reshape(shape)[start:stop])


def test_every_truncation_is_refused():
    content = packed(litert.tables(two_layers()[0]))
    for size in [*range(64), *range(64, len(content) - 8, 97)]:
        with pytest.raises(ModelError, match=r"not a TFLite model|truncated"):
            read_model(content[:size])


def test_truncated_data_behind_an_offset_is_refused():
    write_model(read_model(two_layers()[0]), stream := io.BytesIO(), max_inline_bytes=0)
    with pytest.raises(ModelError, match="truncated"):
        read_model(stream.getvalue()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root, main: setattr(main.operators[0], "inputs", [0, 99, 2]), "tensor 99"),
        (lambda root, main: setattr(main.operators[0], "opcodeIndex", 7), "op code 7"),
        (lambda root, main: setattr(main.operators[0], "outputs", [1]), "writes to a constant"),
        (lambda root, main: setattr(main.operators[0], "inputs", [main.operators[0].outputs[0], 1, 2]), "own result"),
        (lambda root, main: main.operators.reverse(), "that of a later op"),
        (lambda root, main: setattr(main.operators[0], "builtinOptionsType", 250), "FULLY_CONNECTED op has options"),
        (lambda root, main: setattr(main.tensors[1], "buffer", 50), "buffer 50"),
        (lambda root, main: setattr(main.tensors[1], "shape", [64, 65]), "needs 16640 bytes"),
        (lambda root, main: setattr(main.tensors[1], "shape", [-64, 64]), "negative size"),
        (lambda root, main: setattr(main.tensors[1], "type", 99), "unknown type"),
        (lambda root, main: setattr(root.signatureDefs[0], "subgraphIndex", 3), "subgraph 3"),
        (lambda root, main: setattr(root, "subgraphs", []), "no subgraph"),
    ],
)
def test_damage_is_named(damage, message):
    root = litert.tables(two_layers()[0])
    damage(root, root.subgraphs[0])
    with pytest.raises(ModelError, match=message):
        read_model(packed(root))


def test_a_field_from_a_newer_schema_is_refused_not_dropped():
    class Newer:
        def Pack(self, builder):
            builder.StartObject(40)
            builder.PrependInt32Slot(39, 1, 0)
            return builder.EndObject()

    root = litert.tables(two_layers()[0])
    root.subgraphs[0].operators[0].builtinOptions = Newer()
    with pytest.raises(ModelError, match=r"FullyConnectedOptions table has a field.*upgrade"):
        read_model(packed(root))


def test_weights_that_look_like_the_end_of_a_zip_are_no_archive():
    net = Net()
    look_alike = np.frombuffer(b"PK\x05\x06" + struct.pack("<7f", *range(7)), np.float32)
    assert read_model(net.model(net.binary("ADD", net.feed("x", (8,)), look_alike))).archive is None
