"""Store a layer's weights in another basis, and add the ops that keep its result the same."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from ai_quant.algorithms.transforms import (
    Centring,
    ColumnScaling,
    Rotation,
    Shrinking,
    Step,
    Transform,
    Widening,
    hadamard_matrix,
    steps_of,
    transformed,
)
from ai_quant.litert.model.constants import InMemory, Shape
from ai_quant.litert.model.edit import Edit, Emitter
from ai_quant.litert.model.graph import ABSENT, EQUALIZED, Graph, Op, Tensor
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.composites import RMS_NORM, composite_name

HADAMARD_OP = "aeq.hadamard_rotation"


def transform_weights(graph: Graph, transforms: Mapping[int, Transform], float_ops: Container[int] = ()) -> Graph:
    """Apply `transforms`, which is by op id. A FULLY_CONNECTED's input is adapted, and a lookup's result.

    A scaling is folded into the gain of the norm before the layer, if that is among `float_ops`.
    """
    edit = Edit(graph)
    weights: dict[tuple[int, Transform], int] = {}
    inputs = _Inputs(transforms, float_ops)
    for op in (op for op in graph.ops() if op.id in transforms):
        transform = transforms[op.id]
        old = graph.tensors[op.inputs[1]]
        assert old.data
        if (old.id, transform) not in weights:
            data = transformed(old.data, transform)
            fields = {"data": data, **_with_width(old, data.shape[-1])}
            if all(transforms.get(reader.id) == transform for reader in graph.consumers(old.id)):
                edit.change_tensor(old.id, **fields)
                weights[old.id, transform] = old.id
            else:
                weights[old.id, transform] = edit.copy_tensor(old, "transformed", **fields)
        chain = _InverseEmitter(edit, op)
        source = op.inputs[0]
        width = old.shape[-1]
        operands = weights[old.id, transform], *op.inputs[2:]
        if op.kind == "EMBEDDING_LOOKUP":
            result = graph.tensors[op.outputs[0]]
            rows = edit.copy_tensor(result, "transformed", **_with_width(result, edit.tensors[operands[0]].shape[-1]))
            value = edit.tensors[rows]
            for step in reversed(steps_of(transform)):
                value = (
                    chain.narrowed(step, value, result)
                    if isinstance(step, Widening)
                    else chain.undo(step, value, width)
                )
            chain.ops[-1] = replace(chain.ops[-1], outputs=op.outputs)
            edit.replace_op(op, [replace(op, inputs=(source, *operands), outputs=(rows,)), *chain.ops])
        else:
            adapted = inputs.adapted(chain, graph.tensors[source], width, steps_of(transform))
            edit.replace_op(op, [*chain.ops, replace(op, inputs=(adapted, *operands))])
    return edit.finish()


class _Inputs:
    """The inputs of layers in their new bases. Layers share the ops of the first steps that they have in common."""

    def __init__(self, transforms: Mapping[int, Transform], float_ops: Container[int]) -> None:
        self._transforms = transforms
        self._float_ops = float_ops
        self._floats: dict[tuple[int, int, tuple[Step, ...]], Tensor] = {}
        self._in_own_type: dict[int, int] = {}

    def adapted(self, chain: "_InverseEmitter", source: Tensor, width: int, steps: tuple[Step, ...]) -> int:
        value = self._after(chain, source, width, steps)
        if value.id not in self._in_own_type:
            self._in_own_type[value.id] = chain.cast(value, source.dtype).id
        return self._in_own_type[value.id]

    def _after(self, chain: "_InverseEmitter", source: Tensor, width: int, steps: tuple[Step, ...]) -> Tensor:
        key = source.id, width, steps
        if key not in self._floats:
            if not steps:
                self._floats[key] = chain.cast(source, "float32")  # an export may compute in float16
            else:
                value = self._after(chain, source, width, steps[:-1])
                is_folded = len(steps) == 1 and self._folded(chain.edit, source.id, steps[0])
                self._floats[key] = value if is_folded else chain.undo(steps[-1], value, width)
        return self._floats[key]

    def _folded(self, edit: Edit, source: int, step: Step) -> bool:
        norm = edit.graph.producers.get(source)
        transforms = (self._transforms.get(reader.id) for reader in edit.graph.consumers(source))
        is_shared = all(own and steps_of(own)[:1] == (step,) for own in transforms)
        return bool(norm and norm.id in self._float_ops and is_shared and _fold(edit, norm, step))


def _with_width(tensor: Tensor, width: int) -> dict[str, Any]:
    """Return the fields that give a tensor's last axis this size."""
    stated = tensor.shape_signature and (*tensor.shape_signature[:-1], width)
    return {"shape": (*tensor.shape[:-1], width), "shape_signature": stated}


def _fold(edit: Edit, norm: Op, step: Step) -> bool:
    """Multiply the gain of a norm by a scaling, and return whether that could be done."""
    graph = edit.graph
    if not isinstance(step, ColumnScaling) or not _ends_with_gain(graph, norm):
        return False
    gain = graph.constant(norm.inputs[1])
    if gain is None or gain.size != len(step.multiplier) or gain.shape[-1:] != (gain.size,):
        return False
    folded = InMemory(step.undo(gain.values()), key=(gain.key, step))
    if graph.sole_consumer(norm.inputs[1]):
        edit.change_tensor(norm.inputs[1], data=folded)
    else:
        edit.replace_op(norm, [replace(norm, inputs=(norm.inputs[0], edit.add_constant("basis", folded)))])
    result = graph.tensors[norm.outputs[0]]
    edit.change_tensor(result.id, name=result.name + EQUALIZED)
    return True


def _ends_with_gain(graph: Graph, op: Op) -> bool:
    """Tell whether an op's last act is to multiply by its second input, of which it makes no other use."""
    if composite_name(op) != RMS_NORM or len(op.inputs) != 2:
        return op.kind == "MUL" and not op.fused_activation
    body = graph.subgraphs[op.called_subgraphs[0]]
    last = graph.producers[body.outputs[0]]
    return graph.sole_consumer(body.inputs[1]) is last and _ends_with_gain(graph, last)


class _InverseEmitter(Emitter):
    """Emits the float ops that undo a change of basis."""

    def undo(self, transform: Step, source: Tensor, width: int) -> Tensor:
        """Emit the ops that apply `transform` to rows of `width` values, and return their result."""
        is_rows = source.shape[-1:] == (width,)  # a FULLY_CONNECTED also takes an input that it must flatten
        if isinstance(transform, ColumnScaling):
            rows = source if is_rows else self._reshape(source, width)
            factors = self._constant(InMemory(transform.multiplier, key=transform))
            return self._add("MUL", [rows.id, factors], rows, options=schema.MulOptionsT())
        if isinstance(transform, Centring):
            offsets = self._constant(InMemory(-transform.mean, key=transform))
            return self._add("ADD", [source.id, offsets], source, options=schema.AddOptionsT())
        if isinstance(transform, Shrinking):
            return self._restored(transform, source if is_rows else self._reshape(source, width))
        if isinstance(transform, Widening):
            rows = source if is_rows else _with_rows(source, width)
            wider = replace(rows, **_with_width(rows, transform.width_of(width)))
            return self._by_runs(source, InMemory(transform.matrix, key=transform), wider)
        # The custom op never resizes its result, and is wrong at ranks other than 2 and 3.
        if transform.is_decomposed or source.open_axes:
            return self._shape_like(self._decomposed(transform, source), source)
        if is_rows and len(source.shape) in (2, 3):
            return self._custom(transform, source)
        return self._shape_like(self._custom(transform, self._reshape(source, width)), source)

    def cast(self, source: Tensor, dtype: str) -> Tensor:
        return source if source.dtype == dtype else self._add("CAST", [source.id], replace(source, dtype=dtype))

    def narrowed(self, widening: Widening, rows: Tensor, like: Tensor) -> Tensor:
        """Emit the ops that turn the rows of a widened table into weights, and return their result."""
        return self._by_runs(rows, InMemory(np.ascontiguousarray(widening.matrix.T), key=(widening, "rows")), like)

    def _by_runs(self, source: Tensor, matrix: InMemory, like: Tensor) -> Tensor:
        """Multiply each run of values by a matrix that changes its length."""
        runs = self._reshape(source, matrix.shape[1])
        result = self._product(runs, matrix, replace(runs, **_with_width(runs, matrix.shape[0])))
        if like.open_axes <= 1:
            return self._shape_like(result, like)
        rank = len(like.shape)
        options = schema.ShapeOptionsT(schema.TensorType.INT32)
        sizes = self._add("SHAPE", [source.id], Tensor(ABSENT, "", "", "int32", (rank,)), options=options)
        growth = self._integers(*(0,) * (rank - 1), like.shape[-1] - source.shape[-1])
        target = self._add("ADD", [sizes.id, growth], sizes, options=schema.AddOptionsT())
        return self._add("RESHAPE", [result.id, target.id], like)

    def _restored(self, shrinking: Shrinking, rows: Tensor) -> Tensor:
        count, width = shrinking.directions.shape
        flat = _with_rows(rows, width)
        parts = replace(flat, shape=(flat.shape[0], count), shape_signature=flat.shape_signature and (-1, count))
        parts = self._product(rows, InMemory(shrinking.directions, key=(shrinking, "directions")), parts)
        added = self._product(parts, InMemory(shrinking.restoring, key=(shrinking, "restoring")), flat)
        return self._add("ADD", [rows.id, self._shape_like(added, rows).id], rows, options=schema.AddOptionsT())

    def _product(self, rows: Tensor, matrix: InMemory, like: Tensor) -> Tensor:
        options = schema.FullyConnectedOptionsT()
        return self._add("FULLY_CONNECTED", [rows.id, self._constant(matrix), ABSENT], like, options=options, version=6)

    def _custom(self, rotation: Rotation, source: Tensor) -> Tensor:
        values = flexbuffers.Dumps({"hadamard_size": rotation.size, "random_binary_vector": [1] * rotation.size})
        options = InMemory(np.frombuffer(values, np.uint8))
        return self._add("CUSTOM", [source.id], source, custom_code=HADAMARD_OP, custom_options=options)

    def _decomposed(self, rotation: Rotation, value: Tensor) -> Tensor:
        """Rotate with built-in ops: one FULLY_CONNECTED for each factor of the Hadamard matrix."""
        for size in rotation.factors:
            value = self._reshape(value, size)
            value = self._product(value, InMemory(hadamard_matrix(size), key=("hadamard", size)), value)
            if size < rotation.size:
                # Each factor swaps the two axes of a run, so that the second puts them back.
                value = self._reshape(value, rotation.size // size, size)
                swapped = _with_rows(value, size, rotation.size // size)
                value = self._add("TRANSPOSE", [value.id, self._integers(0, 2, 1)], swapped)
        return value

    def _reshape(self, source: Tensor, *row: int) -> Tensor:
        return self._add("RESHAPE", [source.id, self._integers(-1, *row)], _with_rows(source, *row))

    def _shape_like(self, value: Tensor, model: Tensor) -> Tensor:
        shape = model.stated_shape
        if model.open_axes > 1:
            sizes = Tensor(ABSENT, "", "", "int32", (len(shape),))
            target = self._add("SHAPE", [model.id], sizes, options=schema.ShapeOptionsT(schema.TensorType.INT32)).id
        else:
            target = self._integers(*shape)
        return self._add("RESHAPE", [value.id, target], model)

    def _integers(self, *values: int) -> int:
        return self._constant(InMemory(np.array(values, np.int32), key=("integers", values)))

    def _constant(self, data: InMemory) -> int:
        return self.edit.add_constant("basis", data)

    def _add(self, kind: str, inputs: list[int], like: Tensor, **fields: object) -> Tensor:
        result = self.edit.add_tensor("basis", like.dtype, like.shape, shape_signature=like.shape_signature)
        return self.emit(kind, inputs, result, **fields)


def _with_rows(tensor: Tensor, *row: int) -> Tensor:
    shape: Shape = (tensor.size // int(np.prod(row)), *row)
    return replace(tensor, shape=shape, shape_signature=(-1, *row) if tensor.open_axes else None)
