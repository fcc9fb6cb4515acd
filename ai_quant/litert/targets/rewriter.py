"""`Rewriter`: what a workaround writes its ops with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.litert.model.constants import InMemory, Reshaped, Shape
from ai_quant.litert.model.edit import Edit, Emitter, Operand
from ai_quant.litert.model.graph import Op, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.ops.versions import conversion_version
from ai_quant.litert.targets.kernel import Kernel

FUSED = "fusedActivationFunction"
Variants = dict[tuple[int, str], int]  # from the id of a constant and what differs, to the id of its copy


class Rewriter(Emitter):
    """Collects the ops that stand for one op of a lowered graph."""

    def __init__(self, edit: Edit, origin: Op, kernel: Kernel, variants: Variants) -> None:
        super().__init__(edit, origin)
        self._variants = variants
        self.kernel = kernel
        self.source = kernel.source or kernel.outputs[0]
        self.result = kernel.outputs[0]

    def like(self, tensor: Tensor, shape: Shape | None = None) -> int:
        """Add an activation like `tensor`. Under another shape, only a batch size stays unknown."""
        if shape is None:
            return self.edit.copy_tensor(tensor, "part")
        has_open_batch = tensor.shape_signature and tensor.shape_signature[0] == -1
        signature = (-1, *shape[1:]) if has_open_batch else None
        return self.edit.copy_tensor(tensor, "part", shape=shape, shape_signature=signature, data=None)

    def constant(self, values: np.ndarray, qparams: QParams | None = None) -> int:
        return self.edit.add_tensor("part", values.dtype.name, values.shape, data=InMemory(values), qparams=qparams)

    def add(self, kind: str, inputs: Sequence[Operand], output: int, options: Any = None) -> Tensor:
        """Append an op, in the version that its type needs."""
        version = OPS[kind].versions.get(self.edit.tensors[output].dtype, 1)
        return self.emit(kind, inputs, output, options=options, version=version)

    def keep(self, op: Op, inputs: dict[int, int], **changes: Any) -> None:
        """Append the op itself, with other inputs at these positions."""
        operands = tuple(inputs.get(position, tensor) for position, tensor in enumerate(op.inputs))
        self.ops.append(replace(op, inputs=operands, **changes))

    def dequantize(self, constant: int) -> int:
        """Append the DEQUANTIZE of a constant, and return its result."""
        stored = self.edit.tensors[constant]
        result = self.edit.add_tensor("dequantized", "float32", stored.shape)
        version = conversion_version(stored, self.edit.tensors[result])
        return self.emit("DEQUANTIZE", [constant], result, version=version).id

    def reshape(self, tensor: int, output: int, free_axis: int | None = None) -> Tensor:
        """Append a RESHAPE. If the file calls no axis open, `free_axis` is, as users resize a batch all the same."""
        result = self.edit.tensors[output]
        shape = np.array(result.shape_signature or result.shape, np.int32)
        if free_axis is not None and shape.size and not open_axes(result):
            shape[free_axis] = -1
        return self.add("RESHAPE", [tensor, shape], output)

    def cut(self, source: int, output: int, spans: Mapping[int, tuple[int, int]]) -> Tensor:
        """Append the op that takes a start and a size along some axes, and all of the others.

        It is a STRIDED_SLICE, as LiteRT sizes a SLICE with an open axis only at run time, which delegates refuse.
        """
        rank = len(self.edit.tensors[source].shape)
        begin, size = np.array([spans.get(axis, (0, 0)) for axis in range(rank)], np.int32).T
        whole = sum(1 << axis for axis in range(rank) if axis not in spans)
        options = schema.StridedSliceOptionsT(beginMask=whole, endMask=whole)
        return self.add("STRIDED_SLICE", [source, begin.copy(), begin + size, np.ones_like(size)], output, options)

    def widened(self, tensor: Tensor, rank: int) -> int:
        """Add an activation like `tensor`, with leading axes of size 1 up to this rank."""
        ones = (1,) * (rank - len(tensor.shape))
        signature = tensor.shape_signature and ones + tensor.shape_signature
        return self.edit.copy_tensor(tensor, "part", shape=ones + tensor.shape, shape_signature=signature)

    def resized(self, tensor: Tensor, axis: int, size: int) -> int:
        """Add an activation like `tensor`, with this size along one axis."""

        def changed(shape: Shape) -> Shape:
            return (*shape[:axis], size, *shape[axis + 1 :])

        signature = tensor.shape_signature and changed(tensor.shape_signature)
        return self.edit.copy_tensor(tensor, "part", shape=changed(tensor.shape), shape_signature=signature, data=None)

    def rows(self, tensor: Tensor, *row: int) -> int:
        """Add an activation with the values of `tensor`, as any number of rows of this shape."""
        shape = (max(tensor.size // math.prod(row), 1), *row)  # an open axis counts as 1
        signature = (-1, *row) if open_axes(tensor) else None
        return self.edit.copy_tensor(tensor, "part", shape=shape, shape_signature=signature, data=None)

    def variant(self, constant: Tensor, what: str, **changes: Any) -> int:
        """Return a copy of a constant with these changes, which all ops that ask for the same `what` share."""
        if (constant.id, what) not in self._variants:
            self._variants[constant.id, what] = self.edit.copy_tensor(constant, "part", **changes)
        return self._variants[constant.id, what]

    def with_unit_axes(self, constant: Tensor, at: int, count: int) -> int:
        """Return a constant with so many axes of size 1 before its axis `at`."""
        assert constant.dense
        shape = (*constant.shape[:at], *(1,) * count, *constant.shape[at:])
        qparams = constant.qparams
        if qparams and qparams.per_channel and qparams.axis >= at:
            qparams = QParams(qparams.scale, qparams.zero_point, qparams.axis + count)
        data = Reshaped(constant.dense, shape)
        return self.variant(constant, str(shape), shape=shape, shape_signature=None, data=data, qparams=qparams)


def open_axes(tensor: Tensor) -> int:
    """Return how many of a tensor's axes may change their size."""
    return (tensor.shape_signature or ()).count(-1)
