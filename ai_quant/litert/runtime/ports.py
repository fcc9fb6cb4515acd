"""How a model is called, as plain values that a child process can take without reading the model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ai_quant.errors import InterpreterError, ModelError
from ai_quant.numerics import affine

if TYPE_CHECKING:
    from ai_quant.litert.model.graph import Graph, Signature


MAX_SYNTHETIC_VALUES = 1 << 26


@dataclass(frozen=True)
class Port:
    """An input or output. An integer one with a scale stands for `scale * (value - zero_point)`."""

    index: int
    dtype: str
    shape: tuple[int, ...]
    scale: float = 0.0
    zero_point: int = 0
    is_turned: bool = False  # it is channels-last, and is fed the channels-first samples of another form
    # An output that the file has in parts is read as their real values, joined along this axis.
    parts: tuple["Port", ...] = ()
    axis: int = 0

    def read(self, tensor_at: Callable[[int], np.ndarray]) -> np.ndarray:
        """Return an output's stored values, from those of the tensor at each index."""
        if not self.parts:
            return tensor_at(self.index)
        return np.concatenate([part.to_real(tensor_at(part.index)) for part in self.parts], self.axis)

    def to_stored(self, value: np.ndarray) -> np.ndarray:
        if self.is_turned and value.ndim == 4 and value.shape != self.shape:
            value = np.ascontiguousarray(value.transpose(0, 2, 3, 1))
        if self.scale and value.dtype.kind == "f":
            return affine.quantize(value, self.scale, self.zero_point, self.dtype)
        return value

    def to_real(self, value: np.ndarray) -> np.ndarray:
        return affine.dequantize(value, self.scale, self.zero_point) if self.scale else value

    def zeros(self) -> np.ndarray:
        """Return real values of zero for this port, unless its shape or type allows none."""
        if min(self.shape, default=0) < 0 or math.prod(size or 1 for size in self.shape) > MAX_SYNTHETIC_VALUES:
            raise InterpreterError(f"no input of shape {list(self.shape)} can be synthesized; pass samples")
        if self.scale:
            return np.zeros(self.shape, np.float32)
        try:
            return np.zeros(self.shape, "S1" if self.dtype == "string" else self.dtype)
        except TypeError:
            raise InterpreterError(f"no input of type {self.dtype} can be fed from Python; export another") from None


@dataclass(frozen=True)
class SignatureSpec:
    """A signature, or the whole model under the key "" if it has none."""

    key: str
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    state: Mapping[str, str] = field(default_factory=dict)  # from an input to the output that feeds it
    key_in_file: str | None = None  # where the model is called by the names of another


def signature_specs(graph: "Graph", state: Mapping[str, Mapping[str, str]] | None = None) -> list[SignatureSpec]:
    """Return the ways to call a model. `state` pairs inputs with the outputs that feed them, by signature."""
    specs = []
    for signature in graph.entry_points:
        indices = {tensor: index for index, tensor in enumerate(graph.subgraphs[signature.subgraph].tensors)}
        inputs = {name: _port(graph, tensor, indices[tensor]) for name, tensor in signature.inputs.items()}
        outputs = {name: _port(graph, tensor, indices[tensor]) for name, tensor in signature.outputs.items()}
        specs.append(SignatureSpec(signature.key, inputs, outputs, (state or {}).get(signature.key, {})))
    return specs


def aligned_signatures(
    graph: "Graph", reference: "Graph", state: Mapping[str, Mapping[str, str]]
) -> list[SignatureSpec]:
    """Return the signatures of `graph` under the names of `reference`, paired by name or else by order."""
    own = {
        spec.key: (signature, spec) for signature, spec in zip(graph.entry_points, signature_specs(graph), strict=True)
    }
    aligned = []
    for wanted in reference.entry_points:
        signature, spec = own.get(wanted.key) or next(iter(own.values()))
        is_ambiguous = wanted.key not in own and len(own) > 1
        sides = {}
        for side in ("inputs", "outputs"):
            ports = spec.inputs if side == "inputs" else _rejoined(spec, signature, reference, wanted)
            names = list(getattr(wanted, side))
            if is_ambiguous or len(ports) != len(names):
                raise ModelError(
                    f"{graph.source}: its {side} are not those of {reference.source}; pass two forms of one model"
                )
            if ports.keys() != set(names):
                order = zip(_in_order(reference, wanted, side), _in_order(graph, signature, side), strict=True)
                ports = {name: ports[own_name] for name, own_name in order}
            sides[side] = {name: ports[name] for name in names}
        for name, tensor in wanted.inputs.items():
            shape = reference.tensors[tensor].shape
            port = sides["inputs"][name]
            if len(shape) == 4 and shape != port.shape == (shape[0], *shape[2:], shape[1]):
                sides["inputs"][name] = replace(port, is_turned=True)
        own_state = state.get(wanted.key, {})
        aligned.append(SignatureSpec(wanted.key, sides["inputs"], sides["outputs"], own_state, signature.key))
    return aligned


def _rejoined(spec: SignatureSpec, signature: "Signature", reference: "Graph", wanted: "Signature") -> dict[str, Port]:
    """Return the outputs of `spec`, with one port for each output of the reference that is split there."""
    ports = dict(spec.outputs)
    for name, tensor in wanted.outputs.items():
        if name not in ports and (parts := tuple(map(ports.pop, signature.parts_of(name)))):
            shape = reference.tensors[tensor].shape
            axis = int(np.argmax([whole != own for whole, own in zip(shape, parts[0].shape, strict=False)]))
            ports[name] = Port(parts[0].index, "float32", shape, parts=parts, axis=axis)
    return ports


def _in_order(graph: "Graph", signature: "Signature", side: str) -> list[str]:
    tensors = getattr(signature, side)
    positions = {tensor: p for p, tensor in enumerate(getattr(graph.subgraphs[signature.subgraph], side))}
    return sorted(tensors, key=lambda name: positions.get(tensors[name], 0))


def _port(graph: "Graph", tensor_id: int, index: int) -> Port:
    tensor = graph.tensors[tensor_id]
    qparams = tensor.qparams
    if qparams is None or not tensor.is_quantized or len(qparams.scale) != 1 or not 0 < qparams.scale[0] < math.inf:
        return Port(index, tensor.dtype, tensor.shape)
    return Port(index, tensor.dtype, tensor.shape, float(qparams.scale[0]), int(qparams.zero_point[0]))
