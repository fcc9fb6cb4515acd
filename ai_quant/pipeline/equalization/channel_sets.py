"""Find the channels that can be dropped or repeated, and write the graph with so many copies of each.

A channel starts in a row of a layer's weights, passes through ops that treat each channel by itself, and ends in a
column of the next layers' weights. All its places form one set, and a sum joins the sets of its operands.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.litert.model.qparams import Decoded
from ai_quant.litert.ops.layer import Layer
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.pipeline.equalization.channels import FRESH, Routes, routes

FIXED = 0  # the set of all channels that must stay as they are
_ELEMENTWISE = ("MUL", "PRELU", "HARD_SWISH", "LOGISTIC", "TANH", "GELU", "ELU")  # beside those that keep a factor


class ChannelSets:
    """Puts each channel of each activation in a set. Only the ops that `may_change` are touched."""

    def __init__(
        self, calibrated: CalibratedGraph, may_change: Callable[[Op], bool], fixed: Iterable[int] = ()
    ) -> None:
        graph = self._graph = calibrated.graph
        self._calibrated = calibrated
        self.of: dict[int, np.ndarray] = {}  # by tensor, the set of each channel
        self.layers: dict[Op, Layer] = {}  # the depthwise ones too, through which channels pass
        self._routes: dict[Op, Routes] = {}
        self.count = 1
        self._links: list[np.ndarray] = [np.zeros((2, 0), np.intp)]
        for op in graph.ops(virtual=True):
            for tensor in (graph.tensors[i] for i in op.outputs if i != ABSENT and graph.tensors[i].shape):
                self.of[tensor.id] = np.arange(self.count, self.count + tensor.shape[-1])
                self.count += tensor.shape[-1]
                # A single channel may be one that broadcasts.
                if tensor.stated_shape[-1] < 2 or not tensor.is_float:
                    self._fix(tensor.id)
            free = self._trace(op) if not op.is_boundary and may_change(op) else ()
            self._fix(*(i for i in op.operands if i not in free))
        self._fix(*fixed)
        roots = _components(self.count, np.concatenate(self._links, 1))
        self.of = {tensor: roots[own] for tensor, own in self.of.items()}

    def _fix(self, *tensors: int) -> None:
        self._links += [np.stack([self.of[i], 0 * self.of[i]]) for i in tensors if i in self.of]

    def _trace(self, op: Op) -> list[int]:
        """Link the channels that pass through the op, and return the operands whose channels may change."""
        graph = self._graph
        if layer := Layer.of(graph, op):
            return self._trace_layer(layer)
        found = routes(graph, op)
        if op.kind in _ELEMENTWISE and graph.tensors[op.outputs[0]].shape:
            width = graph.tensors[op.outputs[0]].shape[-1]
            found = [(i, np.arange(width)) for i in op.inputs if graph.tensors[i].shape[-1:] == (width,)]
        has_shape = op.kind != "RESHAPE" or graph.constant(op.input(1))
        if not (found and has_shape and all(i in self.of or graph.constant(i) for i, _ in found)):
            return []
        self._routes[op] = found
        for source, channels in (route for route in found if route[0] in self.of):
            is_routed = channels != FRESH
            self._links.append(np.stack([self.of[source][channels[is_routed]], self.of[op.outputs[0]][is_routed]]))
        return [op.outputs[0], *(source for source, _ in found)]

    def _trace_layer(self, layer: Layer) -> list[int]:
        source, result = self.of.get(layer.source, ()), self.of.get(layer.result, ())
        is_own = self._calibrated.buffer_uses[layer.weights.key] == 1 and not isinstance(layer.weights, Decoded)
        is_plain = layer.channels == layer.outputs if layer.is_depthwise else layer.groups == 1
        if not (is_own and is_plain and len(source) and layer.channels % len(source) == 0):
            return []
        if len(result) != layer.outputs:
            return []
        self.layers[layer.op] = layer
        if layer.is_depthwise:
            self._links.append(np.stack([source, result]))
        # A TRANSPOSE_CONV has its result's shape as an operand.
        return [layer.source] if layer.op.kind == "TRANSPOSE_CONV" else [layer.source, layer.result]

    def columns(self, layer: Layer) -> np.ndarray:
        """Return the set of each input channel of a layer, which may read several rows of its source as one."""
        return np.resize(self.of[layer.source], layer.channels)

    def with_copies(self, copies: np.ndarray, offsets: Mapping[Op, np.ndarray], why: str) -> CalibratedGraph:
        """Return the graph with `copies` of each set, whose readers take their mean. `offsets` add to biases."""
        graph = self._graph
        edit = CalibratedEdit(self._calibrated)
        changed = {i: copies[own] for i, own in self.of.items() if (copies[own] != 1).any()}
        for tensor, counts in changed.items():
            old = graph.tensors[tensor]
            signature = old.shape_signature and (*old.shape_signature[:-1], int(counts.sum()))
            edit.change_tensor(tensor, shape=(*old.shape[:-1], int(counts.sum())), shape_signature=signature)
            if stats := self._calibrated.statistics_of(tensor):
                edit.set_statistics(tensor, self._calibrated.ranges[old.label], stats.picked(_indices(counts)))
        for op in (op for op in graph.ops() if not changed.keys().isdisjoint(op.operands)):
            counts = copies[self.of[op.outputs[0]]]
            if layer := self.layers.get(op):
                constants = _layer_constants(graph, layer, copies[self.columns(layer)], counts, offsets.get(op))
            else:
                constants = self._op_constants(op, counts, edit.tensors[op.outputs[0]])
            inputs = {at: _stored(edit, op.input(at), values) for at, values in constants.items()}
            new = op.with_inputs(inputs)
            if op.kind == "RESHAPE" and op.options is not None:
                new = new.with_options(newShape=None)
            is_noted = layer and op.outputs[0] in changed
            edit.replace_op(op, [new], f"it has {counts.sum()} channels for {len(counts)}, {why}" if is_noted else None)
        return edit.finish_calibrated()

    def _op_constants(self, op: Op, counts: np.ndarray, result: Tensor) -> dict[int, np.ndarray]:
        """Return, by position, the new constants of an op that channels pass through."""
        routed = dict(self._routes[op])
        constants = {}
        for at, data in enumerate(map(self._graph.constant, op.inputs)):
            if data and op.inputs[at] in routed and data.shape[-1:] == ((routed[op.inputs[at]] != FRESH).sum(),):
                constants[at] = data.values().reshape(data.shape)[..., _indices(counts[routed[op.inputs[at]] != FRESH])]
            elif data and op.kind == "RESHAPE":
                constants[at] = np.array(data.values())
                constants[at][-1] = -1 if constants[at][-1] < 0 else result.shape[-1]
            elif data and op.kind == "PAD":
                constants[at] = np.array(data.values())
                before, after = constants[at][-1]
                constants[at][-1] = counts[:before].sum(), counts[len(counts) - after :].sum()
        return constants


def _components(count: int, links: np.ndarray) -> np.ndarray:
    """Return, for each of so many items, the lowest one that a chain of links joins it with."""
    roots = np.arange(count)
    while ((ends := roots[links])[0] != ends[1]).any():
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


def _indices(counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts)


def _layer_constants(
    graph: Graph, layer: Layer, columns: np.ndarray, rows: np.ndarray, offset: np.ndarray | None
) -> dict[int, np.ndarray]:
    """Return a layer's weights and bias for so many copies of each input and output. `offset` is by new output."""
    weights = layer.weights.values()
    if layer.is_depthwise:
        constants = {1: weights[..., _indices(rows)]}
    else:
        shares = (1 / np.maximum(columns, 1)).astype(np.float32)
        constants = {1: (weights * shares)[_indices(rows)][..., _indices(columns)]}
    if layer.bias != ABSENT or (offset is not None and offset.any()):
        constants[layer.bias_at] = bias_of(graph, layer)[_indices(rows)] + np.float32(0 if offset is None else offset)
    return constants


def bias_of(graph: Graph, layer: Layer) -> np.ndarray:
    bias = graph.constant(layer.bias)
    return bias.values().reshape(-1) if bias else np.zeros(layer.outputs, np.float32)


def _stored(edit: CalibratedEdit, old: int, values: np.ndarray) -> int:
    """Return a constant with these values. It keeps the name of the old one, unless other ops read that too."""
    values = np.ascontiguousarray(values)
    if old == ABSENT or not edit.graph.sole_consumer(old):
        return edit.add_constant("part", values)
    edit.make_constant(old, InMemory(values))
    return old
