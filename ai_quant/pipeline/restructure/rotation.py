"""QuaRot: rotate a transformer's residual stream, so that its few huge channels spread over all the others.

A row keeps its length under a rotation R, so norm(x @ R) = norm(x) @ R. The layers that write the stream take R into
their weights, and those that read its norms take the inverse (Ashkboos et al., 2024). The writers also take a layer
norm's centring, as in SliceGPT (Ashkboos et al., 2024), which leaves an RMS norm.

A stream gets one more FULLY_CONNECTED where something other than a layer or a table enters it, or reads a norm's
result. It stays as it is if anything but norms reads it, as in BERT, whose norms lie on the stream itself.
"""

import functools
from collections.abc import Mapping

import numpy as np

from ai_quant.litert.model.constants import Constant, InMemory, Mapped
from ai_quant.litert.model.edit import Operand
from ai_quant.litert.model.graph import ABSENT, Op
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.ops.rewriter import Rewriter
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.pipeline.restructure import row_norms
from ai_quant.pipeline.restructure.streams import Reader, Stream, Writer, data_operands, find_streams
from ai_quant.recipes.config import Mode

# Fewer leave a huge channel too little to spread over, and a rotated row might have no positive value to divide it by.
_FEWEST_CHANNELS = 64
_HOW = "rotated"
_KEEPS_DIMENSIONS = 5  # the version of FULLY_CONNECTED that can


def rotate_streams(calibrated: CalibratedGraph) -> CalibratedGraph:
    """Rotate each stream whose layers are mostly static, and which has several norms, more than it needs new layers."""
    edit = CalibratedEdit(calibrated)
    ops: dict[int, Op] = {}  # a layer may read one stream and write another
    for stream in find_streams(calibrated):
        if _is_worthwhile(calibrated, stream):
            _Rotator(edit, ops, stream).rotate()
    return edit.finish_calibrated()


def rotated(rows: np.ndarray, centres: bool = False) -> np.ndarray:
    """Return rows after fixed random signs and a Hartley transform, which is orthogonal at any width.

    With `centres`, each row first loses its mean.
    """
    width = rows.shape[-1]
    if centres:
        rows = rows - rows.mean(-1, keepdims=True)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), width)
    spectrum = np.fft.fft(rows * signs, norm="ortho")
    return np.ascontiguousarray(spectrum.real - spectrum.imag, np.float32)


def _is_worthwhile(calibrated: CalibratedGraph, stream: Stream) -> bool:
    graph = calibrated.graph
    hosts = [reader.norm.last for reader in stream.readers if not reader.layers]
    hosts += [op for op in stream.carriers for i in op.inputs if i in stream.entries]
    is_wide = graph.tensors[stream.tensors[0]].shape[-1] >= _FEWEST_CHANNELS
    layers = [writer.layer for writer in stream.writers] + [
        layer for reader in stream.readers for layer in reader.layers
    ]
    is_static = 2 * sum(calibrated.is_open(layer.op) for layer in layers) > len(layers)
    has_hosts = all(calibrated.may_become_layer(op) or calibrated.rules[op.origin].mode is Mode.FLOAT for op in hosts)
    return is_wide and is_static and has_hosts and len(stream.readers) > max(len(hosts), 1)


class _Rotator:
    """Rewrites all that touches one stream. `ops` holds the latest form of each layer that has changed."""

    def __init__(self, edit: CalibratedEdit, ops: dict[int, Op], stream: Stream) -> None:
        self._edit = edit
        self._graph = edit.graph
        self._ops = ops
        self._stream = stream
        self._centres = stream.readers[0].is_centred
        self._identity = np.eye(self._graph.tensors[stream.tensors[0]].shape[-1], dtype=np.float32)

    def rotate(self) -> None:
        for tensor in self._stream.tensors:
            self._edit.mark(tensor, _HOW)
        for op in self._stream.carriers:
            self._rotate_carrier(op)
        for writer in self._stream.writers:
            self._rotate_writer(writer)
        for reader in self._stream.readers:
            self._rotate_reader(reader)

    def _rotate_carrier(self, op: Op) -> None:
        """Rotate the op's constants, and put a layer before each operand that comes from outside."""
        new = Rewriter(self._edit, op)
        changes = {}
        for tensor in dict.fromkeys(data_operands(self._graph, op)):
            if data := self._graph.constant(tensor):
                changes[tensor] = self._edit.add_constant(_HOW, self._rotated_constant(data))
            elif tensor in self._stream.entries:
                changes[tensor] = _dense(new, tensor, rotated(self._identity, self._centres).T.copy(), ABSENT)
        if changes:
            inputs = [changes.get(i, i) for i in op.inputs]
            new.add(op.kind, inputs, new.like(new.result), op.options, op.version)
            self._edit.commit(new, "entry", "it is part of a residual stream that is rotated")

    def _rotated_constant(self, data: Constant) -> Constant:
        centres = self._centres
        if len(data.shape) < 2:
            return InMemory(rotated(data.values(), centres))
        return Mapped(data, "float32", (_HOW, centres), lambda rows, _: rotated(rows, centres), is_pure=True)

    def _rotate_writer(self, writer: Writer) -> None:
        layer = writer.layer
        gains = np.ones(layer.outputs, np.float32)
        if product := writer.product:
            gains = next(data for data in map(self._graph.constant, product.inputs) if data).values().reshape(-1)
            new = Rewriter(self._edit, product)
            new.reshape(layer.result, new.like(new.result))
            self._edit.commit(new, _HOW, "its gains are in the weights before it")
            self._edit.mark(layer.result, _HOW)
        weights, bias = self._constants(layer)
        changes: dict[int, Constant] = {1: _RotatedOutputs(weights, gains, self._centres)}
        if bias is not None:
            changes[layer.bias_at] = InMemory(rotated(bias * gains, self._centres))
        self._change(layer, changes, "its results are rotated, to spread the huge channels of the residual stream")

    def _rotate_reader(self, reader: Reader) -> None:
        norm = reader.norm
        new = Rewriter(self._edit, norm.last)
        unit = row_norms.normalize(new, norm, reader.source, is_rotated=True)
        if not reader.layers:
            _dense(new, unit, rotated(self._identity * norm.gamma), norm.beta)
        self._edit.commit(new, _HOW, row_norms.WHY)
        for tensor in reader.carried:
            self._edit.mark(tensor, _HOW)
        for layer in reader.layers:
            weights, bias = self._constants(layer)
            tag = _HOW, norm.gamma.tobytes()
            changes: dict[int, Constant] = {
                1: Mapped(weights, "float32", tag, lambda rows, _: rotated(rows * norm.gamma), is_pure=True)
            }
            if norm.beta.any():
                shift = np.einsum("oi,i->o", weights.values(), norm.beta)
                changes[layer.bias_at] = InMemory(shift if bias is None else shift + bias)
            self._change(layer, changes, "it undoes the rotation of its input")

    def _constants(self, layer: Layer) -> tuple[Constant, np.ndarray | None]:
        """Return a layer's weights and bias as they are now."""
        op = self._ops.get(layer.op.id, layer.op)
        weights = self._edit.tensors[op.inputs[1]].dense
        assert weights
        bias = None if op.input(layer.bias_at) == ABSENT else self._edit.tensors[op.inputs[layer.bias_at]].dense
        return weights, bias.values().reshape(-1) if bias else None

    def _change(self, layer: Layer, constants: Mapping[int, Constant], why: str) -> None:
        inputs = {position: self._edit.add_constant(_HOW, data) for position, data in constants.items()}
        op = self._ops[layer.op.id] = self._ops.get(layer.op.id, layer.op).with_inputs(inputs)
        self._edit.replace_op(layer.op, [op], why)


def _dense(new: Rewriter[CalibratedEdit], source: int, square: np.ndarray, bias: Operand) -> int:
    options = schema.FullyConnectedOptionsT(keepNumDims=True)
    return new.add("FULLY_CONNECTED", [source, square, bias], options=options, version=_KEEPS_DIMENSIONS)


class _RotatedOutputs(Constant):
    """A layer's weights, for results that are multiplied by `gains` and then rotated."""

    def __init__(self, source: Constant, gains: np.ndarray, centres: bool) -> None:
        super().__init__("float32", source.shape, (source.key, _HOW, gains.tobytes(), centres))
        self._source = source
        self._gains = gains
        self._centres = centres

    def rows(self, start: int, stop: int) -> np.ndarray:
        return _whole(self)[start:stop]

    def compute(self) -> np.ndarray:
        columns = self._source.values().reshape(self.row_count, -1).T * self._gains
        self._source.release(0, self.row_count)
        return np.ascontiguousarray(rotated(columns, self._centres).T).reshape(self.shape)


@functools.lru_cache(maxsize=1)
def _whole(weights: _RotatedOutputs) -> np.ndarray:
    """Return all rows, as each depends on all of the source's. Only the matrix that is being read stays in memory."""
    return weights.compute()
