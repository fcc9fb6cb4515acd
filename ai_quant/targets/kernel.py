"""`Kernel`: the facts about an op by which a target accepts or refuses it."""

from typing import Any

from ai_quant.base.frozen import frozen
from ai_quant.model.constants import Shape
from ai_quant.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.ops.roles import Weight
from ai_quant.ops.table import OPS

DYNAMIC = "dynamic"  # the type of a kernel with float32 activations and integer weights


@frozen
class Kernel:
    """An op as a device would run it. A field that is left out is not checked, so a planner can ask in part."""

    kind: str  # the schema's name, or the name of a custom op
    types: tuple[str, ...] = ()  # of the activations, or DYNAMIC
    weight_types: tuple[str, ...] = ()
    granularities: tuple[str, ...] = ()  # of the weights' scales: "tensor", "channel" or "block"
    version: int | None = None
    shapes: tuple[Shape, ...] = ()  # of the activations, inputs first
    has_dynamic_shape: bool = False  # on an axis other than the batch
    options: Any = None  # an object of the schema

    @classmethod
    def of(cls, graph: Graph, op: Op) -> "Kernel":
        """Describe an op of a lowered graph in full."""
        weights = _compressed_weights(graph, op)
        activations = [graph.tensors[i] for i in op.operands if not graph.tensors[i].is_constant]
        types = {t.dtype for t in activations if (t.is_float or t.is_quantized) and not t.is_variable}
        if weights and types == {"float32"} and op.kind != "DEQUANTIZE":
            types = {DYNAMIC}
        return cls(
            kind=op.title,
            types=tuple(sorted(types)),
            weight_types=tuple(tensor.dtype for tensor in weights),
            granularities=tuple(_granularity(tensor) for tensor in weights),
            version=op.version,
            shapes=tuple(tensor.shape for tensor in activations),
            has_dynamic_shape=any(-1 in (tensor.shape_signature or ())[1:] for tensor in activations),
            options=op.options,
        )

    def option(self, name: str) -> float:
        """Return a numeric option, or 0 if the op has none of that name."""
        value = getattr(self.options, name, 0)
        return value if isinstance(value, int | float) else 0

    def resizes_by(self, factor: int) -> bool:
        """Tell whether the output's height and width are `factor` times the input's. One pixel fits any factor."""
        source, result = self.shapes[0][1:3], self.shapes[-1][1:3]
        corner = 1 if self.option("alignCorners") else 0
        return source == (1, 1) or [factor * (size - corner) for size in source] == [size - corner for size in result]


def _granularity(weights: Tensor) -> str:
    if weights.qparams and weights.qparams.details:
        return "block"
    return "channel" if weights.qparams and weights.qparams.per_channel else "tensor"


def _compressed_weights(graph: Graph, op: Op) -> list[Tensor]:
    """Return the constants other than float32 that the op reads as weights."""
    if op.kind == "DEQUANTIZE":
        operands = list(op.inputs)
    else:
        roles = OPS[op.kind].inputs if op.kind in OPS else ()
        pairs = zip(op.inputs, roles, strict=False)
        operands = [tensor for tensor, role in pairs if isinstance(role, Weight) and not role.if_static]
    tensors = [graph.tensors[i] for i in operands if i != ABSENT]
    return [tensor for tensor in tensors if tensor.is_constant and not tensor.is_float]
