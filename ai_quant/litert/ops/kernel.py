"""`Kernel`: an op as a runtime sees it, by which a target accepts or refuses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import ABSENT, Op, Tensor
from ai_quant.litert.ops.roles import Weight
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.ops.window import Window

DYNAMIC = "dynamic"  # the type of a kernel with float32 activations and integer weights
LANES = 4  # a GPU holds channels in groups of so many, and fills the last group with zeros
_WEIGHT_POSITIONS = {
    kind: [at for at, role in enumerate(spec.inputs) if isinstance(role, Weight) and not role.if_static]
    for kind, spec in OPS.items()
} | {"DEQUANTIZE": [0]}


class Tensors(Protocol):
    """A graph, or one that is being edited."""

    @property
    def tensors(self) -> Mapping[int, Tensor]: ...

    @property
    def producers(self) -> Mapping[int, Op]: ...

    def consumers(self, tensor: int) -> list[Op]: ...


@dataclass(frozen=True)
class Kernel:
    """An op as a device would run it. A field that is left out is not checked, so a planner can ask in part."""

    kind: str  # the schema's name, or the name of a custom op
    types: tuple[str, ...] = ()  # of the activations, or DYNAMIC
    weight_types: tuple[str, ...] = ()  # of the compressed constants that the op itself reads
    granularities: tuple[str, ...] = ()  # of their scales: "tensor", "channel" or "block"
    version: int | None = None
    shapes: tuple[Shape, ...] = ()  # of the activations, inputs first
    has_dynamic_shape: bool = False  # on an axis other than the batch
    options: Any = None  # an object of the schema
    inputs: tuple[Tensor | None, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    stored: tuple[Tensor | None, ...] = ()  # the inputs, with its constant for each that a DEQUANTIZE unpacks
    after: str | None = None  # the kind of the op that makes its first input
    starts_partition: bool = False  # its input may reach the device from the CPU
    late_inputs: tuple[int, ...] = ()  # the positions of the integer inputs that are not known when it is loaded
    unread_outputs: tuple[int, ...] = ()  # the positions of those of several outputs that nothing reads
    reads_pole: bool = False  # it is a layer, whose input would hold an infinity in an added channel of zeros

    @classmethod
    def of(cls, graph: Tensors, op: Op, starts_partition: bool = False) -> "Kernel":
        """Describe an op of a lowered graph in full."""
        tensors = graph.tensors
        inputs = tuple([None if i == ABSENT else tensors[i] for i in op.inputs])
        outputs = tuple([tensors[i] for i in op.outputs if i != ABSENT])
        weights = [inputs[at] for at in _WEIGHT_POSITIONS.get(op.kind, ()) if at < len(inputs)]
        compressed = [tensor for tensor in weights if tensor and tensor.is_constant and not tensor.is_float]
        activations = [tensor for tensor in inputs + outputs if tensor and not tensor.is_constant]
        types = {t.dtype for t in activations if (t.is_float or t.is_quantized) and not t.is_variable}
        if compressed and types == {"float32"} and op.kind != "DEQUANTIZE":
            types = {DYNAMIC}
        producer = graph.producers.get(op.input(0))
        return cls(
            op.title,
            tuple(sorted(types)),
            tuple([tensor.dtype for tensor in compressed]),
            tuple([granularity_of(tensor) for tensor in compressed]),
            op.version,
            tuple([tensor.shape for tensor in activations]),
            any(-1 in tensor.shape_signature[1:] for tensor in activations if tensor.shape_signature),
            op.options,
            inputs,
            outputs,
            tuple([tensor and _stored(graph, tensor) for tensor in inputs]),
            producer.kind if producer else None,
            starts_partition,
            *wiring(graph, op),
        )

    @property
    def source(self) -> Tensor | None:
        """The activation that the op works on."""
        spec = OPS.get(self.kind)
        return _at(self.inputs, spec.data_position if spec and spec.is_layer else 0)

    @property
    def second(self) -> Tensor | None:
        """The op's second input."""
        return _at(self.inputs, 1)

    @property
    def weights(self) -> Tensor | None:
        """The op's first weights as the file stores them, if they are constant."""
        found = (_at(self.stored, at) for at in _WEIGHT_POSITIONS.get(self.kind, ()))
        return next((tensor for tensor in found if tensor and tensor.is_constant), None)

    @property
    def bias(self) -> Tensor | None:
        """The bias of a convolution or a fully connected op, as the file stores it."""
        spec = OPS.get(self.kind)
        return _at(self.stored, spec.bias_position) if spec and spec.weight_rank else None

    @property
    def window(self) -> Window | None:
        return Window.from_options(self.options, self.second)

    def plain_integers(self, constant: bool) -> list[str]:
        """Return the types of the operands, either constant or computed, that are integers without a scale."""
        operands = (tensor for tensor in self.inputs + self.outputs if tensor and tensor.is_constant == constant)
        return [t.dtype for t in operands if ("int" in t.dtype or t.dtype == "bool") and not t.is_quantized]

    def integers(self, position: int) -> list[int] | None:
        """Return the values of an input that is a constant of integers."""
        tensor = _at(self.inputs, position)
        if tensor is None or not tensor.dense or tensor.dtype not in ("int32", "int64"):
            return None
        return tensor.dense.values().reshape(-1).tolist()

    def option(self, name: str) -> float:
        """Return a numeric option, or 0 if the op has none of that name."""
        value = getattr(self.options, name, 0)
        return value if isinstance(value, int | float) else 0

    def resizes_by(self, factor: int) -> bool:
        """Tell whether the output's height and width are `factor` times the input's. One pixel fits any factor."""
        source, result = self.shapes[0][1:3], self.shapes[-1][1:3]
        corner = 1 if self.option("alignCorners") else 0
        return source == (1, 1) or [factor * (size - corner) for size in source] == [size - corner for size in result]


def granularity_of(weights: Tensor) -> str:
    if weights.qparams and weights.qparams.details:
        return "block"
    return "channel" if weights.qparams and weights.qparams.per_channel else "tensor"


def has_known_rank(tensor: Tensor) -> bool:
    """Tell whether the tensor's shape is stated. Without one it would pass for a scalar."""
    return bool(tensor.shape) or tensor.has_rank or tensor.is_constant


def unpacking_op(graph: Tensors, tensor: int) -> Op | None:
    """Return the DEQUANTIZE that makes this tensor from a constant, if there is one."""
    op = graph.producers.get(tensor)
    if op is None or op.kind != "DEQUANTIZE" or op.input(0) == ABSENT:
        return None
    return op if graph.tensors[op.inputs[0]].is_constant else None


def wiring(graph: Tensors, op: Op) -> tuple[tuple[int, ...], tuple[int, ...], bool]:
    """Return the fields of an op's kernel that depend on the ops further before it, or after it."""
    unread = [at for at, tensor in enumerate(op.outputs) if len(op.outputs) > 1 and not graph.consumers(tensor)]
    return _late_inputs(graph, op), tuple(unread), _reads_pole(graph, op)


def _reads_pole(graph: Tensors, op: Op) -> bool:
    """Tell whether a float layer's channels come from a DIV, a LOG or an RSQRT, by ops that keep them in place."""
    spec = OPS.get(op.kind)
    source = graph.tensors.get(op.input(spec.data_position)) if spec and spec.is_layer else None
    if source is None or not source.shape or source.shape[-1] % LANES == 0:
        return False

    def keeps_channels(tensor: int) -> bool:
        return (
            tensor != ABSENT
            and graph.tensors[tensor].is_float
            and graph.tensors[tensor].shape[-1:] == source.shape[-1:]
        )

    pending = [source.id]
    seen = set(pending)
    while pending:
        tensor = pending.pop()
        maker = graph.producers.get(tensor) if keeps_channels(tensor) else None
        if maker is None or (maker.kind in OPS and OPS[maker.kind].is_layer):
            continue
        if maker.kind in ("LOG", "RSQRT"):
            return True
        if maker.kind == "DIV" and keeps_channels(maker.input(1)) and graph.tensors[maker.inputs[1]].size > 1:
            return True
        pending += set(maker.inputs) - seen
        seen.update(maker.inputs)
    return False


def _late_inputs(graph: Tensors, op: Op) -> tuple[int, ...]:
    """Return the positions of an op's plain integer inputs whose values LiteRT does not know until it runs."""
    computed = ((at, graph.tensors[i]) for at, i in enumerate(op.inputs) if i in graph.producers)
    return tuple([at for at, t in computed if t.dtype in ("int32", "int64") and not _is_known_at_load(graph, t.id)])


def _is_known_at_load(graph: Tensors, tensor: int) -> bool:
    pending = [tensor]
    seen = {ABSENT, tensor}
    while pending:
        op = graph.producers.get(pending.pop())
        if op is None or op.kind in ("SHAPE", "RANK"):
            continue
        if not (op.kind in OPS and OPS[op.kind].folds_at_load):
            return False
        pending += set(op.inputs) - seen
        seen.update(op.inputs)
    return True


def _stored(graph: Tensors, tensor: Tensor) -> Tensor:
    op = unpacking_op(graph, tensor.id)
    return graph.tensors[op.inputs[0]] if op else tensor


def _at(tensors: tuple[Tensor | None, ...], position: int) -> Tensor | None:
    return tensors[position] if position < len(tensors) else None
