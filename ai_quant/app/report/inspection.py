"""What a model file holds: its signatures, its ops, and where its bytes are."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from ai_quant.app.report.deployment import ALL_DEVICES, Deployment, deployment_of
from ai_quant.app.report.page import Bars, Panel, Table, sentence
from ai_quant.app.report.weight_groups import (
    WeightGroup,
    group_lines,
    group_table,
    op_title,
    role_names,
    roles_if_layered,
    stored_forms,
    weight_groups,
)
from ai_quant.base import text
from ai_quant.litert.model.graph import Graph, Tensor
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.ops.composites import COMPOSITE
from ai_quant.litert.runtime.ports import signature_specs

_LARGEST_SHOWN = 10
_LARGEST_IN_HTML = 5
_UNPACKING_OPS = ("DENSIFY", "DEQUANTIZE")


@dataclass(frozen=True)
class PortInfo:
    """One input or output of a signature."""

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
        add, subtract = ("+", "-") if self.zero_point >= 0 else ("-", "+")
        if self.side == "input":
            return f"feed clip(round(real / {self.scale:.9g}) {add} {abs(self.zero_point)})"
        return f"real = {self.scale:.9g} * (value {subtract} {abs(self.zero_point)})"


@dataclass(frozen=True)
class ConstantInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`."""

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
    deployment: Deployment | None = None  # a container has one for each of its models instead
    weight_groups: tuple[WeightGroup, ...] = ()  # of a language model
    composites: dict[str, int] = dataclasses.field(default_factory=dict)  # how many there are of each name

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "arena_bytes": self.deployment and self.deployment.arena_bytes}

    def constants_table(self, title: str) -> Table:
        rows = self._constant_rows(name_length=80)[:_LARGEST_IN_HTML]
        return Table(title, ("size", "type", "shape", "name"), rows, wrapped=[3])

    def _repr_html_(self) -> str:
        return Panel(
            PurePath(self.model).name,
            [sentence(line) for line in (self._headline(), *self._extras())],
            tables=[
                ports_table(self.ports),
                *([self.deployment.table()] if self.deployment else []),
                self.constants_table("The largest constants"),
                group_table(self.weight_groups),
            ],
            bars=[
                Bars("Where the bytes are", list(self.bytes_by_kind.items())),
                Bars("Ops", list(self.ops.items()), str),
            ],
            warnings=self.warnings,
        ).fragment()

    def __str__(self) -> str:
        lines = [f"{self.model}: {self._headline()}"]
        for key in self.signatures or ("",):
            ports = [(p.side, p.name, p.dtype, list(p.shape), p.conversion) for p in self.ports if p.signature == key]
            lines += ["", f"signature {key}" if key else "no signature", *text.table(ports, "  ")]
        op_sizes = {kind: text.size(count) for kind, count in self.bytes_by_op.items()}
        tables: dict[str, Sequence[Sequence[object]]] = {
            "ops, and their constants": [(kind, count, op_sizes.get(kind, "")) for kind, count in self.ops.items()],
            "bytes": [(kind, text.size(n), f"{n / self.bytes:.0%}") for kind, n in self.bytes_by_kind.items()],
            "largest constants": self._constant_rows(name_length=60),
            "where it runs, by the rules of each target": self.deployment.rows() if self.deployment else (),
        }
        for title, rows in tables.items():
            if rows:
                lines += ["", title, *text.table(rows, "  ")]
        if self.weight_groups:
            lines += ["", *group_lines(self.weight_groups)]
        for extra in self._extras():
            lines += ["", extra]
        return text.paragraph(lines)

    def _headline(self) -> str:
        ops = text.counted(sum(self.ops.values()), "op")
        return f"{text.size(self.bytes)}, {ops} in {text.counted(self.subgraphs, 'subgraph')}"

    def _extras(self) -> list[str]:
        composites = tuple(f"{count} {name}" for name, count in self.composites.items())
        extras = {"composites": composites, "metadata": self.metadata, "appended files": self.appended_files}
        return [f"{title}: {', '.join(names)}" for title, names in extras.items() if names]

    def _constant_rows(self, name_length: int) -> list[tuple[object, ...]]:
        return [
            (text.size(info.bytes), info.dtype, list(info.shape), text.shortened(info.name, name_length))
            for info in self.largest_constants
        ]


def inspection_of(source: ModelSource, graph: Graph) -> Inspection:
    """Count the ops and the bytes of one model. A constant that tensors share counts once."""
    constants: dict[Hashable, ConstantInfo] = {}
    by_kind: Counter[str] = Counter()
    by_op: Counter[str] = Counter()
    roles = roles_if_layered(graph)
    names = role_names(graph, roles)
    for tensor in graph.tensors.values():
        if tensor.data and tensor.data.key not in constants:
            name = names.get(tensor.data.key, tensor.label)
            constants[tensor.data.key] = ConstantInfo(name, tensor.dtype, tensor.shape, tensor.data.nbytes)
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
        deployment=deployment_of(graph, ALL_DEVICES),
        weight_groups=weight_groups(graph, roles, stored_forms(graph, roles)),
        composites=dict(Counter(map(op_title, graph.ops(COMPOSITE))).most_common()),
    )


def port_infos(graph: Graph) -> tuple[PortInfo, ...]:
    """Describe the inputs and outputs of every signature."""
    infos = []
    for signature, spec in zip(graph.entry_points, signature_specs(graph), strict=True):
        sides = (("input", signature.inputs, spec.inputs), ("output", signature.outputs, spec.outputs))
        for side, tensors, ports in sides:
            for name, port in ports.items():
                shape = graph.tensors[tensors[name]].stated_shape
                qparams = (port.scale, port.zero_point) if port.scale else (None, None)
                infos.append(PortInfo(spec.key, side, name, port.dtype, shape, *qparams))
    return tuple(infos)


def port_names(ports: Sequence[PortInfo]) -> list[str]:
    """Return each port's name, after its signature's if the model has several."""
    if len({port.signature for port in ports}) > 1:
        return [f"{port.signature}/{port.name}" for port in ports]
    return [port.name for port in ports]


def ports_table(ports: Sequence[PortInfo]) -> Table:
    header = ["", "name", "type", "shape"]
    if any(port.conversion for port in ports):
        header.append("conversion")
    rows = [
        (port.side, name, port.dtype, list(port.shape), port.conversion)[: len(header)]
        for port, name in zip(ports, port_names(ports), strict=True)
    ]
    return Table("Inputs and outputs", header, rows, wrapped=[1, 4])


def _first_reader(graph: Graph, tensor: Tensor) -> str:
    """Return the kind of op that uses a constant, seen through the ops that only unpack it."""
    readers = graph.consumers(tensor.id)
    for _ in _UNPACKING_OPS:  # a sparse float16 constant passes both
        if readers and readers[0].kind in _UNPACKING_OPS and readers[0].outputs:
            readers = graph.consumers(readers[0].outputs[0])
    return readers[0].title if readers else "unread"
