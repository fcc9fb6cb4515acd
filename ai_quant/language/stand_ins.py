"""Give a decoder what LiteRT-LM has and LiteRT's interpreter lacks, so that its own layers can be run and measured."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.litert.model.constants import InMemory, Shape
from ai_quant.litert.model.edit import Edit, Emitter
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Signature, Tensor
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.composites import inline_composites

DELTA_RULE = "gated_delta_update"  # the linear attention of Qwen3.5


def with_cache_updates(graph: Graph, auxiliary: Graph) -> Graph:
    """Append to each signature of a split-cache decoder the ops of another model that write its new keys and values.

    The signature then takes and gives whole caches, as any other does.
    """
    auxiliary = inline_composites(auxiliary)
    edit = Edit(graph)
    for number, signature in enumerate(graph.signatures):
        if not (update := next((u for u in auxiliary.signatures if _continues(graph, signature, auxiliary, u)), None)):
            continue
        body, subgraph = auxiliary.subgraphs[update.subgraph], graph.subgraphs[signature.subgraph]
        known = {**signature.inputs, **signature.outputs}
        ids = {ABSENT: ABSENT} | {i: known[name] for name, i in update.inputs.items() if name in known}
        ids |= {i: edit.copy_tensor(auxiliary.tensors[i], "update") for i in body.tensors if i not in ids}
        ops = tuple(
            replace(
                op,
                id=edit.emit(subgraph.ops[-1], op.kind, (), ()).id,
                inputs=tuple(ids[i] for i in op.inputs),
                outputs=tuple(ids[i] for i in op.outputs),
            )
            for op in body.ops
        )
        inputs = {**signature.inputs, **{name: ids[i] for name, i in update.inputs.items() if name not in known}}
        outputs = {name: i for name, i in signature.outputs.items() if name not in update.inputs}
        outputs |= {name: ids[i] for name, i in update.outputs.items()}
        ports = {"inputs": tuple(inputs.values()), "outputs": tuple(outputs.values())}
        edit.set_subgraph(replace(subgraph, ops=subgraph.ops + ops, **ports))  # type: ignore[arg-type]
        edit.signatures[number] = replace(signature, inputs=inputs, outputs=outputs)
    return edit.finish()


def _continues(graph: Graph, signature: Signature, auxiliary: Graph, update: Signature) -> bool:
    """Tell whether `update` takes outputs of the signature, and gives its caches."""
    slices = (signature.outputs.keys() - signature.inputs.keys()) & update.inputs.keys()
    shapes = (
        graph.tensors[signature.outputs[name]].shape == auxiliary.tensors[update.inputs[name]].shape for name in slices
    )
    return bool(slices) and all(shapes) and update.outputs.keys() <= signature.inputs.keys()


def widened(graph: Graph) -> Graph:
    """Return the graph with float32 activations for float16 ones. No kernel takes those beside float weights."""
    halves = [tensor for tensor in graph.tensors.values() if tensor.dtype == "float16"]
    if all(tensor.is_constant for tensor in halves):
        return graph
    edit = Edit(graph)
    for tensor in halves:
        if not any(op.kind == "DEQUANTIZE" for op in graph.consumers(tensor.id)):
            data = tensor.data and InMemory(tensor.data.values().astype(np.float32))
            edit.change_tensor(tensor.id, dtype="float32", data=data)
    return edit.finish()


def is_delta_rule(op: Op) -> bool:
    return op.title == DELTA_RULE and (len(op.inputs), len(op.outputs)) == (6, 2)


def with_builtin_delta_rule(graph: Graph) -> Graph:
    """Return the graph with built-in ops for the gated delta rule, whose kernel only LiteRT-LM has."""
    edit = Edit(graph)
    for op in filter(is_delta_rule, graph.ops("CUSTOM")):
        formula = _Formula(edit, op)
        _delta_rule(formula, *(edit.tensors[i] for i in op.operands))
        edit.replace_op(op, formula.ops)
    return edit.finish_if_changed()


class _Formula(Emitter):
    """Emits float32 ops, and works out the shapes of their results."""

    def apply(self, kind: str, shape: Shape, *inputs: Tensor | np.ndarray, **fields: Any) -> Tensor:
        operands = [own.id if isinstance(own, Tensor) else own for own in inputs]
        return self.emit(kind, operands, self.edit.add_tensor("stand_in", "float32", shape), **fields)

    def each(self, kind: str, *inputs: Tensor | np.ndarray) -> Tensor:
        table = getattr(schema, f"{kind.capitalize()}OptionsT")()
        return self.apply(kind, np.broadcast_shapes(*(own.shape for own in inputs)), *inputs, options=table)

    def product(self, left: Tensor, right: Tensor, turned: str = "") -> Tensor:
        """Multiply matrices. `turned` names the side that is transposed first."""
        rows, columns = left.shape[-1 if turned == "left" else -2], right.shape[-2 if turned == "right" else -1]
        shape = *np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), rows, columns
        table = schema.BatchMatMulOptionsT(adjX=turned == "left", adjY=turned == "right")
        return self.apply("BATCH_MATMUL", shape, left, right, options=table)

    def total(self, x: Tensor, axis: int) -> Tensor:
        shape = tuple(1 if own == axis else size for own, size in enumerate(x.shape))
        return self.apply("SUM", shape, x, np.array([axis], np.int32), options=schema.ReducerOptionsT(keepDims=True))

    def shaped(self, x: Tensor, *shape: int) -> Tensor:
        if not x.is_float:
            x = self.apply("CAST", x.shape, x)
        return self.apply("RESHAPE", shape, x, np.array(shape, np.int32))

    def store(self, x: Tensor, result: Tensor) -> None:
        self.emit("CAST", [self.shaped(x, *result.shape).id], result.id)


def _delta_rule(formula: _Formula, *operands: Tensor) -> None:
    """Emit the rule for all tokens of a call at once.

    For each token the state decays by exp(g), and gains the key times `beta * (value - key @ state)`. Those last
    factors depend on the earlier ones through a triangular matrix, whose inverse is built up from blocks.
    """
    queries, keys, values, betas, log_decays, state, result, new_state = operands
    each, product, shaped = formula.each, formula.product, formula.shaped
    heads, (length, depth), width = math.prod(keys.shape[:2]), keys.shape[2:], values.shape[-1]
    group = values.shape[1] // keys.shape[1]  # heads of the values, for each one of the keys
    queries, keys = (shaped(own, heads, 1, length, depth) for own in (queries, keys))
    values, state = shaped(values, heads, group, length, width), shaped(state, heads, group, depth, width)
    betas, log_decays = shaped(betas, heads, group, length, 1), shaped(log_decays, heads, group, 1, length)

    causal = np.tri(length, dtype=np.float32)
    so_far = formula.total(each("MUL", log_decays, causal), 3)
    between = each("MUL", each("SUB", so_far, shaped(so_far, heads, group, 1, length)), causal)
    decays, kept = each("MUL", each("EXP", between), causal), each("EXP", so_far)
    changes = each("MUL", betas, each("SUB", values, each("MUL", kept, product(keys, state))))
    if length > 1:
        overlaps = each("MUL", each("MUL", product(keys, keys, "right"), decays), betas)
        rows, columns = np.indices(causal.shape)
        # At level n, the entries that join two neighbouring blocks of 2^n tokens.
        levels = [causal * ((rows ^ columns) >> level == 1) for level in range((length - 1).bit_length())]
        inverse = each("SUB", np.eye(length, dtype=np.float32), each("MUL", overlaps, levels[0]))
        for level in levels[1:]:
            inverse = each("SUB", inverse, product(product(inverse, each("MUL", overlaps, level)), inverse))
        changes = product(inverse, changes)
    attended = product(each("MUL", product(queries, keys, "right"), decays), changes)
    formula.store(each("ADD", each("MUL", kept, product(queries, state)), attended), result)
    whole = formula.total(log_decays, 3)
    gained = product(keys, each("MUL", changes, each("EXP", each("SUB", whole, so_far))), "left")
    formula.store(each("ADD", each("MUL", state, each("EXP", whole)), gained), new_state)
