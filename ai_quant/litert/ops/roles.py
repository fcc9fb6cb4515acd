"""The vocabulary of the op table: what an operand is to its kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ai_quant.litert.model.graph import ABSENT, Graph, Op


@dataclass(frozen=True)
class Act:
    """An activation, or a constant used as one, with a scale of its own."""

    dtype: str | None = None  # where the kernel takes one type whatever the recipe says
    symmetric: bool = False


@dataclass(frozen=True)
class Shared(Act):
    """The kernel moves or compares quantized values, so all Shared operands of an op need one scale."""

    group: int = 0  # a custom op may have several such sets of operands


@dataclass(frozen=True)
class Fixed(Act):
    """An output whose scale and zero point, per type, are built into the kernel."""

    qparams_by_type: Mapping[str, tuple[float, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class CellState(Act):
    """An LSTM's cell state, which has a power-of-two scale."""

    dtype: str | None = "int16"
    symmetric: bool = True


@dataclass(frozen=True)
class Weight:
    """A constant that weight recipes apply to. The tuples list the bit widths with a correct kernel."""

    axis: int | Callable[[Graph, Op], int] | None  # of the output channels; None if only per tensor
    dynamic: tuple[int, ...] = (8,)
    int8: tuple[int, ...] = (8,)
    int16: tuple[int, ...] = (8,)
    blockwise: tuple[int, ...] = ()
    static_per_channel: bool = True
    repeats_scale: Callable[[Graph, Op], bool] | None = None  # its dynamic kernel reads only per-channel scales
    whole_byte_rows: bool = False
    narrow_if_named: bool = False  # a `*` rule of under 8 bits passes this op by, as litert-quantizer's does
    if_computed: Act | None = None  # its role under a static recipe if it is not constant
    if_static: Act | None = None  # its role under a static recipe in any case

    def channel_axis(self, graph: Graph, op: Op) -> int | None:
        return self.axis(graph, op) if callable(self.axis) else self.axis


@dataclass(frozen=True)
class Bias:
    """Its scale is the product of the scales of two inputs."""

    input: int = 0
    weight: int = 1


Role = Act | Weight | Bias | None  # None leaves the operand alone


class Slot(NamedTuple):
    """One operand of one op."""

    op: int
    is_output: bool
    position: int


@dataclass(frozen=True)
class OpSpec:
    """One row of the op table."""

    name: str
    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    # The op version that each kernel needs. "int8" and "int16" are the static kernels, and an op has no
    # kernel for a type that is missing. Others: "dynamic", "dynamic_per_channel", and "w4" and "w2" for
    # narrow weights, "int16_w4" for both.
    versions: Mapping[str, int]
    variadic: bool = False  # the last role of each side repeats
    # The smallest output scale that the kernels take, from the scales of the activation inputs.
    min_output_scale: Callable[[Sequence[float], str], float] | None = None
    # Why this op, with these operands and options, has no static kernel.
    obstacle: Callable[[Graph, Op], str | None] | None = None
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # to set, per kernel
    keeps_values: bool = False  # each output value is one of the input values, or zero
    is_reshape: bool = False  # its result holds the values of its first input, in their order
    # It has nothing to round if the scales of so many first inputs are multiples of its result's.
    exact_inputs: int = 0
    is_leaky: bool = False  # it multiplies negative values by a slope, so only the others can be exact
    broadcasts: bool = False  # it works value by value, on inputs that broadcast as in NumPy
    folds_at_load: bool = False  # LiteRT computes it while it sizes tensors, if its inputs are known by then
    intermediates: int = 0  # how many the static kernel expects; the last has the output's scale
    is_layer: bool = False  # it sums the products of an activation and its second input
    weight_rank: int | None = None  # of a convolution or a fully connected op, whose last input is a bias

    @property
    def bias_position(self) -> int:
        """The position of a layer's bias among its inputs."""
        return next(position for position, role in enumerate(self.inputs) if isinstance(role, Bias))

    @property
    def data_position(self) -> int:
        """The position of the activation that a layer applies its weights to."""
        return next(position for position, role in enumerate(self.inputs) if isinstance(role, Act))

    @property
    def weight(self) -> Weight | None:
        return next((role for role in self.inputs if isinstance(role, Weight)), None)

    def roles(self, op: Op) -> Iterator[tuple[Slot, int, Role]]:
        """Yield the slot, tensor and role of each operand that is present and has a role."""
        for is_output, tensors, roles in ((False, op.inputs, self.inputs), (True, op.outputs, self.outputs)):
            repeated = roles[-1] if self.variadic and roles else None
            for position, tensor in enumerate(tensors):
                role = roles[position] if position < len(roles) else repeated
                if role is not None and tensor != ABSENT:
                    yield Slot(op.id, is_output, position), tensor, role

    def shared_inputs(self, op: Op) -> list[int]:
        """Return the input tensors whose quantized values the kernel moves or compares as they are."""
        return [tensor for slot, tensor, role in self.roles(op) if isinstance(role, Shared) and not slot.is_output]
