"""Build the flatbuffer tables of a Graph, with a placeholder wherever bulk data will be linked in."""

import copy
import enum
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ai_quant.litert.model.constants import Constant, Reshaped
from ai_quant.litert.model.flat.builder import FlatBuilder
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Signature, Subgraph, Tensor
from ai_quant.litert.model.schema import DTYPE_CODES, FILE_IDENTIFIER, op_code, schema, table_name

_PLACEHOLDER = 1  # not zero, or the builder would leave the field out
_LARGE_OPTIONS_BYTES = 1 << 20  # in a file over 2 GB, larger custom options lie behind a file offset

Indices = Mapping[int, int]  # from a tensor's id to its index within a subgraph


class Reference(enum.Enum):
    """How a field points to its bulk data."""

    BYTES = enum.auto()  # a flatbuffer offset to a vector of bytes
    VALUES = enum.auto()  # the same, where the vector's length counts values
    FILE_OFFSET = enum.auto()  # a 64-bit position in the file


@dataclass(frozen=True)
class Payload:
    """Bulk data that the writer puts after the tables."""

    data: Constant
    reference: Reference
    fields: list[int] = field(default_factory=list)  # those that point to the data, counted from the tables' end


def build_tables(graph: Graph, use_offsets: bool) -> tuple[bytearray, list[Payload]]:
    """Return the tables, and the data to link in. With `use_offsets`, tensors' buffers may lie past 2 GB."""
    tables = _Tables(graph, use_offsets)
    return tables.finish(), list(tables.payloads.values())


class _Tables:
    """Writes each part of a Graph as a table, and returns its offset."""

    def __init__(self, graph: Graph, use_offsets: bool) -> None:
        self.payloads: dict[Hashable, Payload] = {}
        self._graph = graph
        self._use_offsets = use_offsets
        self._builder = FlatBuilder()
        self._table = self._builder.table
        self._string = self._builder.string
        self._list = self._builder.tables
        self._shared_options: dict[Hashable, int] = {}
        self._buffers = [self._table("Buffer")]
        self._buffer_indices: dict[Hashable, int] = {}
        self._op_codes: dict[tuple[str, str | None, int], int] = {}

    def finish(self) -> bytearray:
        graph = self._graph
        indices = [{ABSENT: ABSENT} | {t: i for i, t in enumerate(s.tensors)} for s in graph.subgraphs]
        subgraphs = [self._subgraph(s, indices[s.index]) for s in graph.subgraphs]
        # MediaPipe crashes on metadata behind a file offset.
        metadata = [
            self._table("Metadata", name=self._string(name), buffer=self._buffer(data, inline=True))
            for name, data in graph.metadata
        ]
        unnamed = [self._buffer(data, inline=True) for data in graph.unnamed_metadata]
        groups, external = graph.external_buffers
        model = self._table(
            "Model",
            version=graph.version,
            operatorCodes=self._list([self._operator_code(*code) for code in self._op_codes]),
            subgraphs=self._list(subgraphs),
            description=self._string(graph.description),
            buffers=self._list(self._buffers),
            metadataBuffer=self._integers(unnamed or None),
            metadata=self._list(metadata or None),
            signatureDefs=self._list([self._signature(s, indices[s.subgraph]) for s in graph.signatures] or None),
            externalBufferGroups=self._builder.pack_all(groups),
            externalBuffers=self._builder.pack_all(external),
        )
        return self._builder.finish(model, FILE_IDENTIFIER)

    def _subgraph(self, subgraph: Subgraph, indices: Indices) -> int:
        return self._table(
            "SubGraph",
            tensors=self._list([self._tensor(self._graph.tensors[i], indices) for i in subgraph.tensors]),
            inputs=self._operands(subgraph.inputs, indices),
            outputs=self._operands(subgraph.outputs, indices),
            operators=self._list([self._op(op, indices) for op in subgraph.ops]),
            name=self._string(subgraph.name),
            debugMetadataIndex=subgraph.debug_index,
        )

    def _tensor(self, tensor: Tensor, indices: Indices) -> int:
        return self._table(
            "Tensor",
            shape=self._integers(tensor.shape),
            buffer=self._buffer(tensor.data, inline=not self._use_offsets),
            name=self._string(tensor.name or None),
            quantization=self._quantization(tensor, indices),
            sparsity=tensor.sparsity and self._builder.pack(tensor.sparsity),
            shapeSignature=self._integers(tensor.shape_signature),
            variantTensors=self._builder.pack_all(tensor.variant_types),
            externalBuffer=tensor.external_buffer,
            type=DTYPE_CODES[tensor.dtype],
            isVariable=tensor.is_variable,
            hasRank=tensor.has_rank,
        )

    def _quantization(self, tensor: Tensor, indices: Indices) -> int | None:
        qparams = tensor.qparams
        low, high = tensor.recorded_range
        if qparams is None and low is None and high is None:
            return None
        fields: dict[str, Any] = {"min": self._vector(low, "<f4"), "max": self._vector(high, "<f4")}
        if qparams is None:
            return self._table("QuantizationParameters", **fields)
        if qparams.scale_count:
            fields["scale"] = _PLACEHOLDER if qparams.pending else self._vector(qparams.scale, "<f4")
            fields["zeroPoint"] = self._vector(qparams.zero_point, "<i8")
        if qparams.details is not None:
            details = copy.copy(qparams.details)
            if hasattr(details, "scales"):
                details.scales, details.zeroPoints = indices[details.scales], indices[details.zeroPoints]
            fields["details"] = self._builder.pack(details)
            fields["detailsType"] = getattr(schema.QuantizationDetails, table_name(details))
        table = self._table("QuantizationParameters", quantizedDimension=qparams.axis, **fields)
        if qparams.pending:
            self._link("scale", qparams.pending, Reference.VALUES)
        return table

    def _op(self, op: Op, indices: Indices) -> int:
        fields = {
            "opcodeIndex": self._op_codes.setdefault((op.kind, op.custom_code, op.version), len(self._op_codes)),
            "inputs": self._operands(op.inputs, indices),
            "outputs": self._operands(op.outputs, indices),
            "intermediates": self._operands(op.intermediates, indices) if op.intermediates else None,
            "mutatingVariableInputs": self._vector(op.mutating_inputs or None, "u1"),
            "debugMetadataIndex": op.debug_index,
            "customOptionsFormat": op.custom_options_format,
        }
        if op.options is not None:
            name = table_name(op.options)
            union = "Options" if hasattr(schema.BuiltinOptions, name) else "Options2"
            fields[f"builtin{union}"] = self._options(op.options)
            fields[f"builtin{union}Type"] = getattr(getattr(schema, f"Builtin{union}"), name)
        custom = op.custom_options
        if custom is None:
            return self._table("Operator", **fields)
        link, reference = "customOptions", Reference.BYTES
        if self._use_offsets and custom.nbytes >= _LARGE_OPTIONS_BYTES:
            link, reference = "largeCustomOptionsOffset", Reference.FILE_OFFSET
            fields["largeCustomOptionsSize"] = custom.nbytes
        table = self._table("Operator", **fields, **{link: _PLACEHOLDER})
        self._link(link, custom, reference)
        return table

    def _options(self, options: Any) -> int:
        """Write an op's options. Equal ones share a table."""
        key: Any = type(options), *vars(options).values()
        try:
            offset = self._shared_options.get(key)
        except TypeError:  # it holds a vector
            return self._builder.pack(options)
        return offset or self._shared_options.setdefault(key, self._builder.pack(options))

    def _operator_code(self, kind: str, custom_code: str | None, version: int) -> int:
        code = op_code(kind)
        return self._table(
            "OperatorCode",
            customCode=self._string(custom_code),
            version=version,
            builtinCode=code,
            deprecatedBuiltinCode=min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
        )

    def _signature(self, signature: Signature, indices: Indices) -> int:
        return self._table(
            "SignatureDef",
            inputs=self._tensor_maps(signature.inputs, indices),
            outputs=self._tensor_maps(signature.outputs, indices),
            signatureKey=self._string(signature.key),
            subgraphIndex=signature.subgraph,
        )

    def _tensor_maps(self, ports: Mapping[str, int], indices: Indices) -> int | None:
        maps = [self._table("TensorMap", name=self._string(name), tensorIndex=indices[i]) for name, i in ports.items()]
        return self._list(maps)

    def _buffer(self, data: Constant | None, inline: bool) -> int:
        """Return the index of the buffer for `data`. Constants with equal keys share one."""
        if data is None:
            return 0
        while isinstance(data, Reshaped):  # its source has the same bytes, and may have a faster way to give them
            data = data.source
        index = self._buffer_indices.setdefault((data.key, inline), len(self._buffers))
        if index < len(self._buffers):
            return index
        if inline:
            self._buffers.append(self._table("Buffer", data=_PLACEHOLDER))
            self._link("data", data, Reference.BYTES)
        else:
            self._buffers.append(self._table("Buffer", offset=_PLACEHOLDER, size=data.nbytes))
            self._link("offset", data, Reference.FILE_OFFSET)
        return index

    def _link(self, name: str, data: Constant, reference: Reference) -> None:
        """Note that a field of the table just written is to point to `data`."""
        payload = self.payloads.setdefault((data.key, reference), Payload(data, reference))
        payload.fields.append(self._builder.offset_of(name))

    def _vector(self, values: Any, dtype: str) -> int | None:
        if values is None:
            return None
        array = np.asarray(values, dtype)
        return self._builder.vector(array.tobytes(), array.itemsize)

    def _integers(self, values: Sequence[int] | None) -> int | None:
        return None if values is None else self._builder.vector(struct.pack(f"<{len(values)}i", *values), 4)

    def _operands(self, tensors: Sequence[int], indices: Indices) -> int | None:
        return self._integers([indices[tensor] for tensor in tensors])
