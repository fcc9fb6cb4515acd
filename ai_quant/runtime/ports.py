"""How a model is called, as plain values that a child process can take without reading the model."""

import math
from collections.abc import Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any

import numpy as np

from ai_quant.base.frozen import frozen
from ai_quant.errors import InterpreterError, ModelError
from ai_quant.numerics import affine

if TYPE_CHECKING:
    from ai_quant.model.graph import Graph, Signature


MAX_SYNTHETIC_VALUES = 1 << 26


@frozen
class Port:
    """An input or output. An integer one with a scale stands for `scale * (value - zero_point)`."""

    index: int
    dtype: str
    shape: tuple[int, ...]
    scale: float = 0.0
    zero_point: int = 0

    def to_stored(self, value: np.ndarray) -> np.ndarray:
        if self.scale and value.dtype.kind == "f":
            return affine.quantize(value, self.scale, self.zero_point, self.dtype)
        return value

    def to_real(self, value: np.ndarray) -> np.ndarray:
        return affine.dequantize(value, self.scale, self.zero_point) if self.scale else value

    def zeros(self) -> np.ndarray:
        if min(self.shape, default=0) < 0 or math.prod(size or 1 for size in self.shape) > MAX_SYNTHETIC_VALUES:
            raise InterpreterError(f"no input of shape {list(self.shape)} can be made up; pass samples")
        try:
            return np.zeros(self.shape, "float32" if self.scale else {"string": "S1"}.get(self.dtype, self.dtype))
        except TypeError:
            raise InterpreterError(f"no input of type {self.dtype} can be fed from Python; export another") from None


@frozen
class SignatureSpec:
    """A signature, or the whole model under the key "" if it has none."""

    key: str
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    state: Mapping[str, str] = field(default_factory=dict)  # from an input to the output that feeds it
    key_in_file: str | None = None  # where the model is called by the names of another

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "SignatureSpec":
        inputs, outputs = (
            {name: Port(**port | {"shape": tuple(port["shape"])}) for name, port in values[side].items()}
            for side in ("inputs", "outputs")
        )
        return cls(values["key"], inputs, outputs, values["state"], values["key_in_file"])


def signature_specs(graph: "Graph", state: Mapping[str, Mapping[str, str]] | None = None) -> list[SignatureSpec]:
    entries = []
    for signature in graph.entries:
        indices = {tensor: index for index, tensor in enumerate(graph.subgraphs[signature.subgraph].tensors)}
        inputs, outputs = (
            {name: _port(graph, tensor, indices[tensor]) for name, tensor in side.items()}
            for side in (signature.inputs, signature.outputs)
        )
        entries.append(SignatureSpec(signature.key, inputs, outputs, (state or {}).get(signature.key, {})))
    return entries


def aligned_signatures(
    graph: "Graph", reference: "Graph", state: Mapping[str, Mapping[str, str]]
) -> list[SignatureSpec]:
    """The entries of `graph` under the keys and names of `reference`: by name where they agree, else by order."""
    own = {
        signature.key: (signature, entry)
        for signature, entry in zip(graph.entries, signature_specs(graph), strict=True)
    }
    aligned = []
    for wanted in reference.entries:
        signature, entry = own.get(wanted.key) or next(iter(own.values()))
        sides = []
        for side in ("inputs", "outputs"):
            ports, names = getattr(entry, side), list(getattr(wanted, side))
            if len(ports) != len(names) or (wanted.key not in own and len(own) > 1):
                raise ModelError(
                    f"{graph.source}: its {side} are not those of {reference.source}; pass two forms of one model"
                )
            if ports.keys() != set(names):
                order = zip(_in_order(reference, wanted, side), _in_order(graph, signature, side), strict=True)
                ports = {name: ports[own_name] for name, own_name in order}
            sides.append({name: ports[name] for name in names})
        aligned.append(SignatureSpec(wanted.key, sides[0], sides[1], state.get(wanted.key, {}), signature.key))
    return aligned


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
