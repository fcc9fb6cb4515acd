"""Find the residual streams of transformers that put a norm before each block.

A stream is the sums that carry a model's state from block to block. Layers write into it, and only norms read it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.table import RESHAPES
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.equalization.channels import routes
from ai_quant.pipeline.restructure.norm_matching import Norm, centring_ops, find_norms
from ai_quant.recipes.config import Mode

_CARRIERS = ("ADD", "SUB", "CONCATENATION")
_MOVERS = (*RESHAPES, "SLICE", "TRANSPOSE")
_LOOKUPS = ("GATHER", "EMBEDDING_LOOKUP")


@dataclass(frozen=True)
class Reader:
    """A norm that reads a stream."""

    norm: Norm
    source: int  # before any centring
    is_centred: bool
    ops: frozenset[Op]  # with those that centre
    # The tensors that only carry its result to `layers`. Both are empty if anything else reads that result.
    carried: tuple[int, ...]
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class Writer:
    """A layer that writes into a stream, perhaps through a MUL by one gain for each channel."""

    layer: Layer
    product: Op | None = None


@dataclass
class Stream:
    """The tensors of one stream, and all that touches them."""

    tensors: list[int] = field(default_factory=list)
    carriers: list[Op] = field(default_factory=list)  # sums, moves and lookups, whose constants belong to it
    writers: list[Writer] = field(default_factory=list)
    entries: list[int] = field(default_factory=list)  # from any other kind of op; they stay as they are
    readers: list[Reader] = field(default_factory=list)


def find_streams(calibrated: CalibratedGraph) -> Iterator[Stream]:
    """Yield each stream that only norms of one kind read."""
    finder = _Finder(calibrated)
    seen: set[int] = set()
    for source in finder.readers:
        if source not in seen:
            stream, is_closed = finder.grow(source)
            seen.update(stream.tensors)
            if is_closed and len({reader.is_centred for reader in stream.readers}) == 1:
                yield stream


class _Finder:
    def __init__(self, calibrated: CalibratedGraph) -> None:
        self._calibrated = calibrated
        self._graph = calibrated.graph
        self._uses = calibrated.buffer_uses
        self.readers: dict[int, list[Reader]] = {}  # by source
        norms = list(find_norms(calibrated))
        self._in_norms = {op for norm in norms for op in norm.ops}
        for norm in norms:
            if reader := self._reader(norm):
                self.readers.setdefault(reader.source, []).append(reader)

    def grow(self, start: int) -> tuple[Stream, bool]:
        """Return the stream that holds a tensor, and whether nothing else reads it."""
        stream = Stream()
        is_closed = True
        pending = [start]
        seen = {start}
        carriers: dict[Op, None] = {}
        while pending:
            tensor = pending.pop()
            producer = self._graph.producers[tensor]
            touching = []
            if self._is_carrier(producer):
                touching.append(producer)
            elif writer := self._writer(producer):
                stream.writers.append(writer)
            else:
                stream.entries.append(tensor)
                continue
            stream.tensors.append(tensor)
            stream.readers += self.readers.get(tensor, ())
            inside = {op for reader in self.readers.get(tensor, ()) for op in reader.ops}
            others = [op for op in self._graph.consumers(tensor) if op not in inside]
            touching += filter(self._is_carrier, others)
            is_closed &= all(map(self._is_carrier, others))
            for op in touching:
                carriers[op] = None
                new = [i for i in (*data_operands(self._graph, op), *op.outputs) if i not in seen]
                seen.update(new)
                pending += (i for i in new if not self._graph.constant(i))
        stream.carriers += carriers
        return stream, is_closed

    def _is_linear(self, op: Op) -> bool:
        return self._may_change(op) and not op.fused_activation

    def _may_change(self, op: Op) -> bool:
        return self._calibrated.is_builtin(op) and not any(map(self._calibrated.is_given, op.operands))

    def _is_carrier(self, op: Op) -> bool:
        """Tell whether the op treats all channels alike, is linear, and has no constant that is stored for others."""
        operands = data_operands(self._graph, op)
        if not (operands and self._is_linear(op)) or op in self._in_norms:
            return False
        constants = [data for data in map(self._graph.constant, operands) if data]
        is_own = all(len(data.shape) < 2 or self._uses[data.key] == 1 for data in constants)
        return is_own and all(self._graph.constant(i) or i in self._graph.producers for i in operands)

    def _writer(self, op: Op) -> Writer | None:
        product = op if self._is_gain(op) else None
        if product:
            op = next(self._graph.producers[i] for i in op.inputs if i in self._graph.producers)
        layer = self._own_layer(op)
        is_linear = layer and layer.groups == 1 and not layer.is_depthwise and not op.fused_activation
        return Writer(layer, product) if layer and is_linear else None

    def _is_gain(self, op: Op) -> bool:
        """Tell whether the op multiplies each channel of a tensor by a constant, and nothing else reads that tensor."""
        graph = self._graph
        if op.kind != "MUL" or not self._is_linear(op):
            return False
        gains = [data for data in map(graph.constant, op.inputs) if data]
        sources = [graph.tensors[i] for i in op.inputs if i in graph.producers]
        if not (gains and sources and gains[0].shape[-1:] == sources[0].shape[-1:] == (gains[0].size,)):
            return False
        return graph.sole_consumer(sources[0].id) is op and graph.tensors[op.outputs[0]].open_axes <= 1

    def _own_layer(self, op: Op) -> Layer | None:
        layer = Layer.of(self._graph, op)
        is_quantized = self._calibrated.rules[op.origin].mode not in (Mode.FLOAT, Mode.FLOAT16)
        return layer if layer and is_quantized and self._uses[layer.weights.key] == 1 and self._may_change(op) else None

    def _reader(self, norm: Norm) -> Reader | None:
        graph = self._graph
        result = graph.tensors[norm.last.outputs[0]]
        centring = [] if norm.mean else centring_ops(graph, norm.source)
        source = centring[0].inputs[0] if centring else norm.source
        ops = frozenset((*norm.ops, *centring))
        inner = (i for op in ops if op is not norm.last for i in op.outputs)
        is_apart = all(ops.issuperset(graph.consumers(i)) for i in inner)
        is_open = self._is_linear(norm.root) and self._is_linear(norm.last) and not norm.has_flat_rows
        if not (is_apart and is_open and graph.tensors[source].shape == result.shape):
            return None
        if any(self._calibrated.is_given(i) for op in ops for i in op.operands):
            return None
        return Reader(norm, source, bool(norm.mean or centring), ops, *self._dense_readers(result.id))

    def _dense_readers(self, tensor: int) -> tuple[tuple[int, ...], tuple[Layer, ...]]:
        """Return a tensor with those that move it on, and the FULLY_CONNECTED layers that alone read all of them."""
        graph = self._graph
        carried = [tensor]
        layers = []
        for source in carried:  # which grows meanwhile
            for op in graph.consumers(source):
                layer = self._own_layer(op) if op.kind == "FULLY_CONNECTED" else None
                if layer and layer.channels == graph.tensors[source].shape[-1]:
                    layers.append(layer)
                elif op.kind in _MOVERS and self._is_carrier(op):
                    carried.append(op.outputs[0])
                else:
                    return (), ()
        return tuple(carried), tuple(layers)


def data_operands(graph: Graph, op: Op) -> list[int]:
    """Return the operands whose rows an op adds up or moves whole, or none if it does anything else."""
    if len(op.outputs) != 1 or not graph.tensors[op.outputs[0]].is_float:
        return []
    channels = graph.tensors[op.outputs[0]].shape[-1:]
    operands: list[int] = []
    if op.kind in _CARRIERS:
        operands = list(op.inputs)
    elif op.kind in _LOOKUPS:
        operands = [tensor for tensor, _ in routes(graph, op)]
    elif op.kind in _MOVERS and _keeps_last_axis(graph, op):
        operands = [op.inputs[0]]
    return operands if channels and all(graph.tensors[i].shape[-1:] == channels for i in operands) else []


def _keeps_last_axis(graph: Graph, op: Op) -> bool:
    if op.kind != "TRANSPOSE":
        return True  # as the widths before and after it are compared too
    order = graph.constant(op.input(1))
    return order is not None and order.values()[-1] % order.size == order.size - 1
