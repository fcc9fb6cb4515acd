"""A `Rewrite` puts other ops in the place of one, and writes them with a `Rewriter`.

Three lists use them: `pipeline.restructure` for accuracy, `ops.rewrites` for speed, and `targets.workarounds` for
devices.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from absl import logging

from ai_quant.litert.model.constants import InMemory, Reshaped, Shape
from ai_quant.litert.model.edit import Edit, Emitter, Operand
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.ops.versions import conversion_version

if TYPE_CHECKING:
    import typing_extensions

    E = typing_extensions.TypeVar("E", bound=Edit, default=Edit)
else:
    E = TypeVar("E")  # which takes a default only from Python 3.13 on

ARITHMETIC_OPTIONS = {"ADD": schema.AddOptionsT, "SUB": schema.SubOptionsT, "MUL": schema.MulOptionsT}


class Declined(NamedTuple):
    """Why a rewrite leaves an op as it is. `-vv` logs it."""

    why: str


class Rewriter(Emitter, Generic[E]):
    """Collects the ops that are to replace `op`. A method that adds an op or a tensor returns a tensor's id."""

    edit: E

    def __init__(self, edit: E, op: Op, kernel: Kernel | None = None) -> None:
        super().__init__(edit, op)
        self.graph = edit.graph
        self.main = -1  # the position of the new op that has the row of the old one in `explain`
        self.move_to(op, kernel)

    def move_to(self, op: Op, kernel: Kernel | None = None) -> None:
        """Replace this op, and not the one at which the pattern was found."""
        self.op = self.origin = op
        self.kernel = kernel or Kernel.of(self.edit, op)
        self.result = self.kernel.outputs[0]
        self.source = self.kernel.source or self.result

    @contextmanager
    def under_rule_of(self, op: Op) -> Iterator[None]:
        """Put the ops of this block under the rule of another op."""
        self.origin = op
        yield
        self.origin = self.op

    def finish(self) -> list[Op]:
        """Return the new ops. If none writes a result of the old op, the last one does."""
        if set(self.op.outputs).isdisjoint(i for op in self.ops for i in op.outputs):
            self.ops[-1] = replace(self.ops[-1], outputs=self.op.outputs)
        return self.ops

    def add(
        self, kind: str, inputs: Sequence[Operand], output: int | None = None, options: Any = None, version: int = 1
    ) -> int:
        """Append an op, in the version that its type needs if that is higher. Its result is like its first input."""
        if output is None:
            assert isinstance(inputs[0], int)
            output = self.like(self.edit.tensors[inputs[0]])
        if options is None and kind in ARITHMETIC_OPTIONS:
            options = ARITHMETIC_OPTIONS[kind]()
        if kind in OPS:
            version = max(version, OPS[kind].versions.get(self.edit.tensors[output].dtype, 1))
        return self.emit(kind, inputs, output, options=options, version=version).id

    def keep(self, op: Op, inputs: Mapping[int, int], **changes: Any) -> None:
        """Append the op itself, with other inputs at these positions."""
        self.ops.append(replace(op.with_inputs(inputs), **changes))

    def dequantize(self, constant: int) -> int:
        stored = self.edit.tensors[constant]
        result = self.edit.add_tensor("dequantized", "float32", stored.shape)
        return self.add("DEQUANTIZE", [constant], result, version=conversion_version(stored, self.edit.tensors[result]))

    def depthwise(self, inputs: Sequence[Operand], output: int, strides: Shape = (1, 1), activation: int = 0) -> int:
        """Append a VALID DEPTHWISE_CONV_2D without a multiplier."""
        options = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, strides[1], strides[0], 1, activation)
        return self.add("DEPTHWISE_CONV_2D", inputs, output, options)

    def reduce(self, kind: str, tensor: int, axes: Sequence[int], output: int | None = None) -> int:
        """Append a reduction that keeps its axes."""
        if output is None:
            output = self.resized(self.edit.tensors[tensor], dict.fromkeys(axes, 1))
        return self.add(kind, [tensor, np.array(axes, np.int32)], output, schema.ReducerOptionsT(keepDims=True))

    def reshape(self, tensor: int, output: int, free_axis: int | None = None) -> int:
        """Append a RESHAPE. If the file calls no axis open, `free_axis` is, as users resize a batch all the same."""
        result = self.edit.tensors[output]
        shape = np.array(result.stated_shape, np.int32)
        if free_axis is not None and shape.size and not result.open_axes:
            shape[free_axis] = -1
        return self.add("RESHAPE", [tensor, shape], output)

    def cut(self, source: int, output: int, parts: Mapping[int, tuple[int, int]]) -> int:
        """Append the op that takes a start and a size along some axes, and all of the others.

        It is a STRIDED_SLICE, as LiteRT sizes a SLICE with an open axis only at run time, which delegates refuse.
        """
        rank = len(self.edit.tensors[source].shape)
        begin, size = np.array([parts.get(axis, (0, 0)) for axis in range(rank)], np.int32).T
        whole = sum(1 << axis for axis in range(rank) if axis not in parts)
        options = schema.StridedSliceOptionsT(beginMask=whole, endMask=whole)
        return self.add("STRIDED_SLICE", [source, begin.copy(), begin + size, np.ones_like(size)], output, options)

    def like(self, tensor: Tensor, shape: Shape | None = None, **changes: Any) -> int:
        """Add an activation like `tensor`. Under another shape, only a batch size stays unknown."""
        if shape is not None:
            signature = (-1, *shape[1:]) if tensor.stated_shape[:1] == (-1,) else None
            changes = {"shape": shape, "shape_signature": signature, "data": None, **changes}
        return self.edit.copy_tensor(tensor, "part", **changes)

    def widened(self, tensor: Tensor, rank: int) -> int:
        """Add an activation like `tensor`, with leading axes of size 1 up to this rank."""
        ones = (1,) * (rank - len(tensor.shape))
        signature = tensor.shape_signature and ones + tensor.shape_signature
        return self.like(tensor, ones + tensor.shape, shape_signature=signature)

    def resized(self, tensor: Tensor, sizes: Mapping[int, int]) -> int:
        """Add an activation like `tensor`, with these sizes by axis. An axis whose size changes is fixed."""
        shape = list(tensor.shape)
        stated = list(tensor.stated_shape)
        for axis, size in sizes.items():
            if size != shape[axis]:
                shape[axis] = stated[axis] = size
        return self.like(tensor, tuple(shape), shape_signature=tensor.shape_signature and tuple(stated))

    def rows(self, tensor: Tensor, *row: int) -> int:
        """Add an activation with the values of `tensor`, as any number of rows of this shape."""
        shape = (max(tensor.size // math.prod(row), 1), *row)  # an open axis counts as 1
        return self.like(tensor, shape, shape_signature=(-1, *row) if tensor.open_axes else None)

    def constant(self, values: np.ndarray, qparams: QParams | None = None) -> int:
        return self.edit.add_tensor("part", values.dtype.name, values.shape, data=InMemory(values), qparams=qparams)

    def with_unit_axes(self, constant: Tensor, at: int, count: int) -> int:
        """Return a constant with so many axes of size 1 before its axis `at`."""
        assert constant.dense
        shape = (*constant.shape[:at], *(1,) * count, *constant.shape[at:])
        qparams = constant.qparams
        if qparams and qparams.per_channel and qparams.axis >= at:
            qparams = QParams(qparams.scale, qparams.zero_point, qparams.axis + count)
        data = Reshaped(constant.dense, shape)
        return self.edit.variant(constant, str(shape), shape=shape, shape_signature=None, data=data, qparams=qparams)


@dataclass(frozen=True)
class Rewrite(Generic[E]):
    """One way to replace an op by others that compute the same. `apply` writes them, or says why it does not."""

    name: str
    apply: Callable[[Op, Rewriter[E]], Declined | None]
    result: str  # for `explain`
    kinds: tuple[str, ...] = ()  # of the ops that it is tried on, or none for all
    needs: tuple[str, ...] = ()  # for accuracy: the int8 ops that the target must have
    # For speed, where planning must know beforehand: this declines from the float op, and `apply` never does.
    check: Callable[[Graph, Op], Declined | None] = lambda graph, op: None

    def write(self, edit: E, op: Op, kernel: Kernel | None = None) -> Rewriter[E] | None:
        """Return the rewriter that holds the new ops, or None if the op stays. The caller puts them in its place."""
        if self.kinds and op.kind not in self.kinds:
            return None
        new = Rewriter(edit, op, kernel)
        return new if self._goes_on(new.result, self.apply(op, new)) else None

    def passes_check(self, graph: Graph, op: Op) -> bool:
        return self._goes_on(graph.tensors[op.outputs[0]], self.check(graph, op))

    def _goes_on(self, result: Tensor, declined: Declined | None) -> bool:
        if declined:
            logging.debug('the rewrite %s declines "%s": %s', self.name, result.label, declined.why)
        return declined is None
