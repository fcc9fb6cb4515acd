"""What a model file holds: its signatures, its ops, and where its bytes are."""

import dataclasses
from collections import Counter
from collections.abc import Hashable
from typing import Any

from ai_quant.base import text
from ai_quant.base.frozen import frozen
from ai_quant.data.coercion import accepted_shape
from ai_quant.model.graph import Graph, Tensor
from ai_quant.model.reader import read_model
from ai_quant.model.source import ModelLike, ModelSource
from ai_quant.runtime.ports import signature_specs

_LARGEST_SHOWN = 10


@frozen
class PortInfo:
    signature: str
    side: str  # "input" or "output"
    name: str
    dtype: str
    shape: tuple[int, ...]  # -1 for an axis of any size
    scale: float | None
    zero_point: int | None

    @property
    def conversion(self) -> str:
        """How the caller gets between real values and this port's integers."""
        if self.scale is None or self.zero_point is None:
            return ""
        if self.side == "input":
            return f"feed clip(round(real / {self.scale:.9g}) {'-+'[self.zero_point >= 0]} {abs(self.zero_point)})"
        return f"real = {self.scale:.9g} * (value {'+-'[self.zero_point >= 0]} {abs(self.zero_point)})"


@frozen
class ConstantInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@frozen
class Inspection:
    model: str
    bytes: int
    subgraphs: int
    signatures: tuple[str, ...]
    ports: tuple[PortInfo, ...]
    ops: dict[str, int]
    bytes_by_kind: dict[str, int]
    bytes_by_op: dict[str, int]  # of the constants that each kind of op is first to read
    largest_constants: tuple[ConstantInfo, ...]
    metadata: tuple[str, ...]
    appended_files: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _repr_html_(self) -> str:
        from ai_quant.report.views import inspection_html

        return inspection_html(self)

    def __str__(self) -> str:
        counts = f"{text.counted(sum(self.ops.values()), 'op')} in {text.counted(self.subgraphs, 'subgraph')}"
        lines = [f"{self.model}: {text.size(self.bytes)}, {counts}"]
        for key in self.signatures or ("",):
            ports = [(p.side, p.name, p.dtype, list(p.shape), p.conversion) for p in self.ports if p.signature == key]
            lines += ["", f"signature {key}" if key else "no signature", *text.table(ports, "  ")]
        ops = [
            (kind, count, text.size(self.bytes_by_op[kind]) if kind in self.bytes_by_op else "")
            for kind, count in self.ops.items()
        ]
        kinds = [(kind, text.size(count), f"{count / self.bytes:.0%}") for kind, count in self.bytes_by_kind.items()]
        largest = [
            (text.size(c.bytes), c.dtype, list(c.shape), text.shortened(c.name, 60)) for c in self.largest_constants
        ]
        for title, rows in (("ops, and their constants", ops), ("bytes", kinds), ("largest constants", largest)):
            lines += ["", title, *text.table(rows, "  ")] if rows else []
        for title, names in (("metadata", self.metadata), ("appended files", self.appended_files)):
            lines += ["", f"{title}: {', '.join(names)}"] if names else []
        return text.paragraph(lines)


def inspect(model: ModelLike | ModelSource) -> Inspection:
    source = ModelSource.open_whole(model)
    if source.is_container:
        from ai_quant.report.sections import inspect_sections

        return inspect_sections(source, inspect)
    return inspection_of(source, read_model(source))


def inspection_of(source: ModelSource, graph: Graph) -> Inspection:
    constants: dict[Hashable, ConstantInfo] = {}
    by_kind: Counter[str] = Counter()
    by_op: Counter[str] = Counter()
    for tensor in graph.tensors.values():
        if tensor.data and tensor.data.key not in constants:
            constants[tensor.data.key] = ConstantInfo(tensor.label, tensor.dtype, tensor.shape, tensor.data.nbytes)
            by_kind[f"{tensor.dtype} constants"] += tensor.data.nbytes
            by_op[_first_reader(graph, tensor)] += tensor.data.nbytes
    by_kind["metadata"] = sum(data.nbytes for _, data in graph.metadata if data)
    by_kind["names, scales and structure"] = source.size - by_kind.total()
    return Inspection(
        source.name,
        source.size,
        len(graph.subgraphs),
        tuple(signature.key for signature in graph.signatures),
        port_infos(graph),
        dict(Counter(op.title for op in graph.ops()).most_common()),
        dict((+by_kind).most_common()),
        dict(by_op.most_common()),
        tuple(sorted(constants.values(), key=lambda info: -info.bytes)[:_LARGEST_SHOWN]),
        tuple(name for name, _ in graph.metadata),
        graph.archive.names if graph.archive else (),
    )


def port_infos(graph: Graph) -> tuple[PortInfo, ...]:
    infos = []
    for signature, entry in zip(graph.entries, signature_specs(graph), strict=True):
        for side, tensors, ports in (
            ("input", signature.inputs, entry.inputs),
            ("output", signature.outputs, entry.outputs),
        ):
            for name, port in ports.items():
                scaling = (port.scale, port.zero_point) if port.scale else (None, None)
                infos.append(
                    PortInfo(entry.key, side, name, port.dtype, accepted_shape(graph.tensors[tensors[name]]), *scaling)
                )
    return tuple(infos)


def _first_reader(graph: Graph, tensor: Tensor) -> str:
    """The kind of op that uses a constant, seen through the ops that only unpack it."""
    readers = graph.consumers(tensor.id)
    for _ in ("DENSIFY", "DEQUANTIZE"):
        if readers and readers[0].kind in ("DENSIFY", "DEQUANTIZE") and readers[0].outputs:
            readers = graph.consumers(readers[0].outputs[0])
    return readers[0].title if readers else "unread"
