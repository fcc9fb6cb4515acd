"""How much RAM a model takes as it runs: what its ops hold for good, and the most activations that live at once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ai_quant.litert.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.litert.ops.table import LAYERS
from ai_quant.litert.ops.window import Window
from ai_quant.litert.targets import latency
from ai_quant.numerics import dtypes

_POINTER_BYTES = 8
_OP_BYTES = 2500  # of the interpreter's and XNNPACK's records of one op and its tensors


class RamModel(Protocol):
    """What counts as RAM on a target. A search adds `held_bytes` up, and corrects the sum by `model_bytes`."""

    title: str

    def held_bytes(self, graph: Graph, op: Op) -> float:
        """Estimate what an op holds for as long as the model is loaded, beside the activations."""

    def scratch_bytes(self, graph: Graph, op: Op) -> float:
        """Estimate what an op takes only while it runs."""

    def model_bytes(self, graph: Graph) -> int:
        """Return the figure of a whole model, which a budget bounds."""


class PrivateRam:
    """What LiteRT with XNNPACK holds that the system cannot drop, as it can the pages of the mapped file."""

    title = "private RAM"

    def held_bytes(self, graph: Graph, op: Op) -> float:
        if _unpacks(graph, op):
            # XNNPACK packs float16 weights as it reads them. All others stay unpacked beside their packed copy.
            is_half = graph.tensors[op.inputs[0]].dtype == "float16"
            is_packed = all(reader.kind in LAYERS for reader in graph.consumers(op.outputs[0]))
            return _OP_BYTES + (0 if is_half and is_packed else bytes_of(graph.tensors[op.outputs[0]]))
        if op.kind not in LAYERS or op.input(1) == ABSENT or not _is_delegated(graph, op):
            return _OP_BYTES
        weights = graph.tensors[op.inputs[1]]
        is_packed = weights.is_constant or _unpacks(graph, graph.producers.get(weights.id))
        return _OP_BYTES + is_packed * bytes_of(weights) + _POINTER_BYTES * _window_pointers(graph, op)

    def scratch_bytes(self, graph: Graph, op: Op) -> float:
        return 0

    def model_bytes(self, graph: Graph) -> int:
        peaks = (peak_bytes(lifetimes(graph, subgraph.all_ops)) for subgraph in graph.subgraphs)
        return int(sum(self.held_bytes(graph, op) for op in graph.ops()) + sum(peaks))


class Lifetime(NamedTuple):
    """An activation's size, and the places in running order of the first and the last op that need it."""

    tensor: int
    bytes: int
    first: int
    last: int


def lifetimes(graph: Graph, ops: Sequence[Op]) -> Iterator[Lifetime]:
    """Yield the lifetime of each activation that these ops make. One that others read too lives to their end."""
    places = {op: place for place, op in enumerate(ops)}
    for first, op in enumerate(ops):
        if not _unpacks(graph, op):
            for tensor in (i for i in op.outputs if i != ABSENT):
                last = max((places.get(reader, len(ops) - 1) for reader in graph.consumers(tensor)), default=first)
                yield Lifetime(tensor, bytes_of(graph.tensors[tensor]), first, last)


def peak_bytes(lives: Iterable[Lifetime]) -> int:
    """Return the most bytes that live at once."""
    changes = np.array([change for own in lives for change in ((own.first, own.bytes), (own.last + 1, -own.bytes))])
    return int(np.bincount(changes[:, 0], changes[:, 1]).cumsum().max()) if changes.size else 0


def bytes_of(tensor: Tensor) -> int:
    return dtypes.byte_size(tensor.dtype, tensor.size) if dtypes.is_numeric(tensor.dtype) else 0


def _unpacks(graph: Graph, op: Op | None) -> bool:
    return op is not None and latency.runs_once(graph, op)


def _is_delegated(graph: Graph, op: Op) -> bool:
    """Tell whether XNNPACK takes a layer. LiteRT's own kernels read their weights from the file."""
    kernel = latency.kernel_of(graph, op)
    if kernel.endswith(latency.NARROW):
        return op.kind == "FULLY_CONNECTED" and not kernel.startswith(latency.FLOAT)
    return kernel != "int16" and (op.kind, kernel) != ("DEPTHWISE_CONV_2D", latency.DYNAMIC)


def _window_pointers(graph: Graph, op: Op) -> float:
    """Count XNNPACK's pointers to the inputs under each position of a window. Depthwise neighbours share most."""
    window = Window.of(graph, op)
    result = graph.tensors[op.outputs[0]]
    if window is None or len(result.shape) != 4 or window.size == window.strides == (1, 1):
        return 0
    height, width = window.size
    if op.kind == "TRANSPOSE_CONV":
        taps = max(height * width / math.prod(window.strides), 1)
    else:
        taps = height * (min(window.strides[1], width) if op.kind == "DEPTHWISE_CONV_2D" else width)
    return result.shape[1] * result.shape[2] * taps
