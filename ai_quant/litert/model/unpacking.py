"""From the bytes of a .tflite file to the schema's objects, and from those to a Graph."""

import copy
import mmap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.errors import ModelError
from ai_quant.litert.model.constants import Shape, Stored
from ai_quant.litert.model.flat.layout import layout_of
from ai_quant.litert.model.flat.reader import Damage, FlatReader, Unknown
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Signature, Subgraph, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.schema import DTYPE_NAMES, decode, op_name, schema
from ai_quant.litert.model.validation import check_graph, check_unions

_PLAIN_PACKINGS = ("", "unpacked")


def unpack(content: Any, name: str, weights: Mapping[str, Any]) -> Any:
    """Return the schema's `ModelT`, whose buffers are views of `content`, or of `weights`, by external group."""
    try:
        model = FlatReader(content, layout_of).root("Model")
        check_unions(model)
        _inline_far_data(model, content)
        if weights:
            _inline_external_data(model, weights)
    except Unknown as cause:
        fix = "upgrade ai-edge-litert, or get a fresh copy"
        raise ModelError(f"{name}: {cause}, which this LiteRT does not know; {fix}") from None
    except Damage as cause:
        raise damaged(name, str(cause)) from None
    return model


def _inline_external_data(model: Any, weights: Mapping[str, Any]) -> None:
    """Turn external buffers into ordinary ones, unless some lie elsewhere or are packed for a device."""
    places = {}
    for buffer in model.externalBuffers or ():
        group = decode(_item(model.externalBufferGroups or (), buffer.group, "group").name)
        if group not in weights or decode(buffer.packing) not in _PLAIN_PACKINGS:
            return
        places[buffer.id] = group, buffer.offset, buffer.length
    model.buffers = list(model.buffers or [schema.BufferT()])
    # By place, so that a tied table stays one buffer.
    indices = {place: index for index, place in enumerate(dict.fromkeys(places.values()), len(model.buffers))}
    model.buffers += (schema.BufferT(data=_bytes_at(weights[group], offset, size)) for group, offset, size in indices)
    for tensor in (tensor for subgraph in model.subgraphs or () for tensor in subgraph.tensors or ()):
        if tensor.externalBuffer:
            if tensor.externalBuffer not in places:
                raise Damage(f"it lacks the external buffer {tensor.externalBuffer}")
            tensor.buffer, tensor.externalBuffer = indices[places[tensor.externalBuffer]], 0
    model.externalBufferGroups = model.externalBuffers = None


def _inline_far_data(model: Any, content: Any) -> None:
    """Turn data that lies behind a file offset into views, as inline data is. An offset of 1 is a placeholder."""
    for buffer in model.buffers or ():
        if buffer.offset > 1:
            buffer.data = _bytes_at(content, buffer.offset, buffer.size)
            buffer.offset = buffer.size = 0
    for subgraph in model.subgraphs or ():
        for op in subgraph.operators or ():
            if op.largeCustomOptionsOffset > 1:
                op.customOptions = _bytes_at(content, op.largeCustomOptionsOffset, op.largeCustomOptionsSize)
                op.largeCustomOptionsOffset = op.largeCustomOptionsSize = 0


def _bytes_at(content: Any, offset: int, size: int) -> np.ndarray:
    if offset + size > len(content):
        raise Damage("it points past its own end")
    return np.frombuffer(content, np.uint8, size, offset)


def graph_from_tables(model: Any, name: str = "the model", mapping: mmap.mmap | None = None) -> Graph:
    """Return the Graph of a `ModelT`. A tensor's id is its position among the tensors of all subgraphs."""
    try:
        graph = replace(_Converter(model, mapping).graph(), source=name)
        check_graph(graph)
    except Damage as cause:
        raise damaged(name, str(cause)) from None
    return graph


def damaged(name: str, cause: str) -> ModelError:
    return ModelError(f"{name}: the model is truncated or damaged ({cause}); get a fresh copy")


class _Converter:
    """Turns the schema's objects into a Graph, and checks every index that they hold."""

    def __init__(self, model: Any, mapping: mmap.mmap | None) -> None:
        self._model = model
        self._mapping = mapping
        self._buffer_keys = [object() for _ in model.buffers or ()]
        self._ids: list[range] = []  # the tensor ids of each subgraph
        for subgraph in model.subgraphs or ():
            start = self._ids[-1].stop if self._ids else 0
            self._ids.append(range(start, start + len(subgraph.tensors or ())))
        self._op_count = 0

    def graph(self) -> Graph:
        model = self._model
        if not model.subgraphs:
            raise Damage("it has no subgraph")
        subgraphs = tuple(self._subgraph(index, table) for index, table in enumerate(model.subgraphs))
        tables = [(table, ids) for s, ids in zip(model.subgraphs, self._ids, strict=True) for table in s.tensors or ()]
        names = [decode(table.name) for table, _ in tables]
        labels = _unique_labels(names, (i for s in subgraphs for i in s.inputs + s.outputs))
        # LiteRT never reads this old list, and litert-quantizer leaves it pointing past the buffers it renumbered.
        unnamed = [i for i in _integers(model.metadataBuffer) if 0 <= i < len(self._buffer_keys)]
        return Graph(
            tensors={i: self._tensor(i, names[i], labels[i], *tables[i]) for i in range(len(tables))},
            subgraphs=subgraphs,
            signatures=tuple(map(self._signature, model.signatureDefs or ())),
            metadata=tuple((decode(entry.name), self._buffer(entry.buffer)) for entry in model.metadata or ()),
            unnamed_metadata=tuple(map(self._buffer, unnamed)),
            description=None if model.description is None else decode(model.description),
            version=model.version,
            external_buffers=(model.externalBufferGroups, model.externalBuffers),
        )

    def _buffer(self, index: int, dtype: str = "uint8", shape: Shape | None = None) -> Stored | None:
        if index == 0 and not self._buffer_keys:
            return None
        raw = _bytes(_item(self._model.buffers or (), index, "buffer").data)
        if not len(raw):
            return None
        return Stored(dtype, raw.shape if shape is None else shape, self._buffer_keys[index], raw, self._mapping)

    def _tensor(self, tensor_id: int, name: str, label: str, table: Any, ids: range) -> Tensor:
        if table.type not in DTYPE_NAMES:
            raise Damage(f'tensor "{label}" has the unknown type {table.type}')
        dtype = DTYPE_NAMES[table.type]
        shape = _integers(table.shape)
        parameters = table.quantization
        signature = None if table.shapeSignature is None else _integers(table.shapeSignature)
        if signature and len(signature) != len(shape):  # it would mean nothing
            signature = None
        return Tensor(
            tensor_id,
            name,
            label,
            dtype,
            shape,
            data=self._buffer(table.buffer, dtype, shape),
            qparams=parameters and _qparams(parameters, ids),
            shape_signature=signature,
            is_variable=table.isVariable,
            has_rank=table.hasRank,
            sparsity=table.sparsity,
            variant_types=table.variantTensors,
            external_buffer=table.externalBuffer,
            recorded_range=(parameters.min, parameters.max) if parameters else (None, None),
        )

    def _subgraph(self, index: int, table: Any) -> Subgraph:
        ids = self._ids[index]
        return Subgraph(
            index,
            tuple(ids),
            tuple(self._op(op, ids) for op in table.operators or ()),
            tuple(_item(ids, i, "tensor") for i in _integers(table.inputs)),
            tuple(_item(ids, i, "tensor") for i in _integers(table.outputs)),
            None if table.name is None else decode(table.name),
            table.debugMetadataIndex,
        )

    def _op(self, table: Any, ids: range) -> Op:
        code = _item(self._model.operatorCodes or (), table.opcodeIndex, "op code")
        if table.builtinOptions is not None and table.builtinOptions2 is not None:
            raise Damage(f"a {op_name(code)} op has two tables of options")
        custom = _bytes(table.customOptions)
        self._op_count += 1
        return Op(
            self._op_count - 1,
            op_name(code),
            _operands(table.inputs, ids),
            _operands(table.outputs, ids),
            options=table.builtinOptions or table.builtinOptions2,
            version=code.version,
            custom_code=None if code.customCode is None else decode(code.customCode),
            custom_options=Stored("uint8", custom.shape, object(), custom) if len(custom) else None,
            custom_options_format=table.customOptionsFormat,
            intermediates=_operands(table.intermediates, ids),
            mutating_inputs=tuple(map(bool, _integers(table.mutatingVariableInputs))),
            debug_index=table.debugMetadataIndex,
        )

    def _signature(self, table: Any) -> Signature:
        ids = _item(self._ids, table.subgraphIndex, "subgraph")
        inputs = {decode(port.name): _item(ids, port.tensorIndex, "tensor") for port in table.inputs or ()}
        outputs = {decode(port.name): _item(ids, port.tensorIndex, "tensor") for port in table.outputs or ()}
        if len(inputs) + len(outputs) < len(table.inputs or ()) + len(table.outputs or ()):
            raise Damage(f'the signature "{decode(table.signatureKey)}" gives two tensors one name')
        return Signature(decode(table.signatureKey), table.subgraphIndex, inputs, outputs)


def _qparams(table: Any, ids: range) -> QParams | None:
    scale = np.asarray(() if table.scale is None else table.scale, np.float32)
    details = copy.copy(table.details)
    if not len(scale) and details is None:
        return None
    if hasattr(details, "scales"):
        details.scales, details.zeroPoints = _operands([details.scales, details.zeroPoints], ids)
    zero_point = np.asarray(() if table.zeroPoint is None else table.zeroPoint, np.int64)
    return QParams(scale, zero_point, table.quantizedDimension, details)


def _unique_labels(names: Sequence[str], first: Iterable[int]) -> dict[int, str]:
    """Return a label for each tensor. Of those that repeat a name, the tensors in `first` have first claim to it."""
    labels: dict[int, str] = {}
    owners: dict[str, int] = {}
    for index in (*first, *range(len(names))):
        owners.setdefault(names[index], index)
    for index, name in enumerate(names):
        label = name
        if not name or owners[name] != index:
            label = f"{name}#{index}"
            while owners.setdefault(label, index) != index:
                label += "#"
        labels[index] = label
    return labels


def _integers(vector: Any) -> tuple[int, ...]:
    if vector is None:
        return ()
    return tuple(vector.tolist()) if isinstance(vector, np.ndarray) else tuple(map(int, vector))


def _bytes(data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray):
        return data.reshape(-1).view(np.uint8)
    return np.frombuffer(bytes(data or b""), np.uint8)


def _operands(indices: Any, ids: range) -> tuple[int, ...]:
    return tuple(ABSENT if index == ABSENT else _item(ids, index, "tensor") for index in _integers(indices))


def _item(items: Sequence[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise Damage(f"it refers to {what} {index} of {len(items)}")
    return items[index]
