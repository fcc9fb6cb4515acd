"""A model as plain immutable values. Tensors and ops keep their ids through every step."""

import copy
import math
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ai_quant.base.text import shortened
from ai_quant.litert.model.constants import Constant, Shape
from ai_quant.litert.model.qparams import QParams

ABSENT = -1  # an optional operand that is left out
INPUT, OUTPUT = "INPUT", "OUTPUT"
EQUALIZED = "~equalized"  # ends the name of a tensor whose channels were rescaled
REWRITTEN = "~rewritten"  # ends the name of a tensor whose values are unlike any of the float model
PART = ":part"  # with a number, it ends the name of one of the outputs that stand for one of the float model
_MAX_SHOWN_LABEL = 80

# Fields of option tables that name subgraphs. A WHILE's condition comes before its body.
_SUBGRAPH_FIELDS = (
    *("condSubgraphIndex", "bodySubgraphIndex", "thenSubgraphIndex", "elseSubgraphIndex"),
    *("decompositionSubgraphIndex", "initSubgraphIndex", "comparatorSubgraphIndex", "subgraph"),
    *("updateComputationSubgraphIndex", "branchSubgraphIndices", "calledComputations"),
)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor of the model. Its id is unique across all subgraphs."""

    id: int
    name: str  # as in the file: perhaps empty or repeated
    label: str  # unique in the model: the name where possible, else with "#" and a number
    dtype: str
    shape: Shape
    data: Constant | None = None
    qparams: QParams | None = None
    shape_signature: Shape | None = None
    is_variable: bool = False
    has_rank: bool = False
    sparsity: Any = None
    variant_types: Any = None
    external_buffer: int = 0
    recorded_range: tuple[Any, Any] = (None, None)  # the schema's optional min and max vectors

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stated_shape(self) -> Shape:
        """The shape, with -1 for each axis that may change its size."""
        return self.shape_signature or self.shape

    @property
    def open_axes(self) -> int:
        """How many of its axes may change their size."""
        return self.stated_shape.count(-1)

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    @property
    def is_quantized(self) -> bool:
        return self.qparams is not None and ("int" in self.dtype or "float8" in self.dtype)

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.external_buffer != 0

    @property
    def dense(self) -> Constant | None:
        """The data, if it can be read as an array."""
        return self.data if self.sparsity is None and self.size else None


@dataclass(frozen=True, eq=False)
class Op:
    """An operator. Its inputs and outputs are tensor ids, and its own id is unique across all subgraphs."""

    id: int
    kind: str  # the schema's name, or INPUT or OUTPUT
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Any = None  # an object of the schema, never changed in place
    version: int = 1
    custom_code: str | None = None
    custom_options: Constant | None = None
    custom_options_format: int = 0
    intermediates: tuple[int, ...] = ()
    mutating_inputs: tuple[bool, ...] = ()
    debug_index: int = -1
    made_from: int | None = None  # for an op that a pass added: the op of the file that it stands for

    @property
    def origin(self) -> int:
        """The id of the op of the file that this one stands for, and whose rule governs it."""
        return self.id if self.made_from is None else self.made_from

    @property
    def title(self) -> str:
        """The op's kind, or the name of a custom op."""
        return self.custom_code if self.kind == "CUSTOM" and self.custom_code else self.kind

    @property
    def is_boundary(self) -> bool:
        return self.kind in (INPUT, OUTPUT)

    @property
    def fused_activation(self) -> int:
        """The schema's code for the activation that follows within the op, which is 0 for none."""
        return int(self.option("fusedActivationFunction"))

    @property
    def operands(self) -> tuple[int, ...]:
        return tuple(i for i in self.inputs + self.outputs if i != ABSENT)

    @cached_property
    def called_subgraphs(self) -> tuple[int, ...]:
        """The indices of the subgraphs that the op's options name."""
        if self.options is None:
            return ()
        fields = vars(self.options)
        indices: list[int] = []
        for name in _SUBGRAPH_FIELDS:
            value = fields.get(name)
            if isinstance(value, int):
                indices.append(value)
            elif value is not None:
                indices.extend(int(index) for index in value)
        return tuple(indices)

    def input(self, index: int) -> int:
        return self.inputs[index] if index < len(self.inputs) else ABSENT

    def option(self, name: str, default: Any = 0) -> Any:
        return getattr(self.options, name, default)

    def with_inputs(self, inputs: Mapping[int, int]) -> "Op":
        """Return the op with other inputs at these positions, which may lie past its last."""
        count = max(len(self.inputs), max(inputs, default=-1) + 1)
        return replace(self, inputs=tuple(inputs.get(position, self.input(position)) for position in range(count)))

    def with_options(self, **fields: Any) -> "Op":
        options = copy.copy(self.options)
        vars(options).update(fields)
        return replace(self, options=options)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A list of ops in running order, with the tensors that they use."""

    index: int
    tensors: tuple[int, ...]
    ops: tuple[Op, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str | None = None
    debug_index: int = -1

    @cached_property
    def input_op(self) -> Op:
        """The virtual op that produces the inputs. Virtual ops have negative ids."""
        return Op(-2 * self.index - 1, INPUT, (), self.inputs)

    @cached_property
    def output_op(self) -> Op:
        return Op(-2 * self.index - 2, OUTPUT, self.outputs, ())

    @property
    def all_ops(self) -> tuple[Op, ...]:
        """The ops in running order, between the two virtual ones."""
        return (self.input_op, *self.ops, self.output_op)


@dataclass(frozen=True)
class Signature:
    """A named way to call a subgraph, with the tensor behind each input and output name."""

    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    def parts_of(self, name: str) -> list[str]:
        """Return the outputs that stand for one of the float model: itself, or those that it was split into."""
        parts = (f"{name}{PART}{number}" for number in range(len(self.outputs)))
        return [name] if name in self.outputs else [part for part in parts if part in self.outputs]


@dataclass(frozen=True)
class Note:
    """What a pass did to an op of the file, and why."""

    op: Op
    why: str
    into: int | None = None  # the op that now does its work


@dataclass(frozen=True, eq=False)
class Graph:
    """A whole model. `Edit` makes changed copies of it."""

    tensors: Mapping[int, Tensor]
    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[Signature, ...] = ()
    metadata: tuple[tuple[str, Constant | None], ...] = ()
    unnamed_metadata: tuple[Constant | None, ...] = ()
    description: str | None = None
    version: int = 3
    external_buffers: tuple[Any, Any] = (None, None)  # the schema's groups and buffers
    archive: Any = None  # an appended ZIP of label files
    source: str = "the model"  # names the model in messages
    notes: tuple[Note, ...] = field(default=(), repr=False)

    def ops(self, *kinds: str, virtual: bool = False) -> Iterator[Op]:
        """Yield the ops of all subgraphs, or only those of `kinds`. `virtual` adds each INPUT and OUTPUT op."""
        for subgraph in self.subgraphs:
            ops = subgraph.all_ops if virtual else subgraph.ops
            if kinds:
                yield from (op for op in ops if op.kind in kinds)
            else:
                yield from ops

    @cached_property
    def producers(self) -> Mapping[int, Op]:
        return {tensor: op for op in self.ops(virtual=True) for tensor in op.outputs}

    @cached_property
    def _consumers(self) -> Mapping[int, list[Op]]:
        readers: dict[int, list[Op]] = {}
        for op in self.ops(virtual=True):
            for tensor in op.inputs:
                readers.setdefault(tensor, []).append(op)
        return readers

    def consumers(self, tensor: int) -> list[Op]:
        """Return the ops that read a tensor, once per use, the virtual OUTPUT op included."""
        return self._consumers.get(tensor, [])

    def sole_consumer(self, tensor: int, *kinds: str) -> Op | None:
        """Return the op that reads a tensor, if that is its only use and the op is of one of any given `kinds`."""
        readers = self.consumers(tensor)
        return readers[0] if len(readers) == 1 and (not kinds or readers[0].kind in kinds) else None

    def upstream(
        self, tensors: Iterable[int], through: Callable[[Op], object] | None = None, borders: Container[int] = ()
    ) -> Iterator[Op]:
        """Yield the ops that `tensors` depend on, nearest first and each once, the virtual INPUT op included.

        An op for which `through` is false is yielded, but the walk does not go past it. Nor does the walk go on to
        a tensor in `borders`. It stays in its subgraph.
        """
        seen: set[int] = set()
        pending = deque(tensors)
        while pending:
            op = self.producers.get(pending.popleft())
            if op is None or op.id in seen:
                continue
            seen.add(op.id)
            yield op
            if through is None or through(op):
                pending.extend(i for i in op.inputs if i != ABSENT and i not in borders)

    def downstream(self, tensors: Iterable[int], through: Callable[[Op], object] | None = None) -> Iterator[Op]:
        """Yield the ops that depend on `tensors`, nearest first and each once, the virtual OUTPUT op included.

        An op for which `through` is false is yielded, but the walk does not go past it. It stays in its subgraph.
        """
        seen: set[int] = set()
        pending = deque(tensors)
        while pending:
            for op in self.consumers(pending.popleft()):
                if op.id in seen:
                    continue
                seen.add(op.id)
                yield op
                if through is None or through(op):
                    pending.extend(i for i in op.outputs if i != ABSENT)

    def subgraphs_called(self, ops: Iterable[Op]) -> set[int]:
        """Return the indices of the subgraphs that these ops call, at any depth."""
        found: set[int] = set()
        pending = [index for op in ops for index in op.called_subgraphs]
        while pending:
            index = pending.pop()
            if index not in found:
                found.add(index)
                pending += [inner for op in self.subgraphs[index].ops for inner in op.called_subgraphs]
        return found

    def buffer_uses(self) -> Counter[Hashable]:
        """Count the operands that read each dense constant, by the constant's key."""
        constants = (self.constant(i) for op in self.ops() for i in op.inputs)
        return Counter(data.key for data in constants if data)

    def constant(self, tensor: int) -> Constant | None:
        """Return the data of an operand, if it is present, constant and dense."""
        return None if tensor == ABSENT else self.tensors[tensor].dense

    @cached_property
    def entry_points(self) -> tuple[Signature, ...]:
        """The ways to call the model. Without signatures it is the first subgraph, keyed by "" and labels."""
        if self.signatures:
            return self.signatures
        main = self.subgraphs[0]
        inputs = {self.tensors[i].label: i for i in main.inputs}
        outputs = {self.tensors[i].label: i for i in main.outputs}
        return (Signature("", 0, inputs, outputs),)

    @cached_property
    def by_name(self) -> Mapping[str, Tensor]:
        """Tensors as users name them: by label, or else by the name of a signature's input or output."""
        ports = (side for signature in self.entry_points for side in (signature.inputs, signature.outputs))
        aliases = {name: self.tensors[tensor] for side in ports for name, tensor in side.items()}
        return aliases | {tensor.label: tensor for tensor in self.tensors.values()}

    def label_of(self, op: Op) -> str:
        """Return the label of the op's first output, or else of its first input."""
        return next((self.tensors[i].label for i in op.outputs + op.inputs if i != ABSENT), "")

    def describe(self, op: Op) -> str:
        """Name an op for a message. Converters join the names of fused layers, so long labels are cut."""
        return f'{op.title} "{shortened(self.label_of(op), _MAX_SHOWN_LABEL)}"'
