"""Lower a Plan to ops that compute on integers."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Subgraph
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.roles import Slot
from ai_quant.pipeline.lowering.conversions import Converter, collapse_conversions
from ai_quant.pipeline.lowering.kernels import for_kernel
from ai_quant.pipeline.lowering.rewrites import rewritten
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.recipes.config import Mode


def lower_fused(plan: Plan) -> Graph:
    """Return the graph in which each op reads and writes the types that its plan gives."""
    edit = Edit(plan.graph)
    for subgraph in plan.graph.subgraphs:
        SubgraphLowering(plan, edit, subgraph).run()
    return collapse_conversions(edit.finish())


class SubgraphLowering:
    """Lowers one subgraph. A tensor is stored as its producer writes it, and converted for other readers."""

    def __init__(self, plan: Plan, edit: Edit, subgraph: Subgraph) -> None:
        self._plan = plan
        self._edit = edit
        self._subgraph = subgraph
        self._ops: list[Op] = []
        self._converter = Converter(edit, self._ops)
        self._constants: dict[Hashable, int] = {}
        # A constant is encoded in place unless some op reads it as it is, or another encoding came first.
        self._taken: set[int] = set()
        for op in subgraph.all_ops:
            encodings = plan.ops[op.id].encodings
            for position, tensor in enumerate(op.inputs):
                encoding = encodings.get(Slot(op.id, False, position))
                if encoding is None or encoding.data is None:
                    self._taken.add(tensor)

    def run(self) -> None:
        outputs = self._subgraph.outputs
        for op in self._subgraph.all_ops:
            plan = self._plan.ops[op.id]
            inputs = tuple(self._read(plan, position, tensor) for position, tensor in enumerate(op.inputs))
            self._write(plan, replace(op, inputs=inputs))
            if op is self._subgraph.output_op:
                outputs = inputs
        self._edit.set_subgraph(replace(self._subgraph, ops=tuple(self._ops), outputs=outputs))
        self._hand_over_names(dict(zip(self._subgraph.outputs, outputs, strict=True)))

    def _write(self, plan: OpPlan, op: Op) -> None:
        """Give the op's outputs their types, and append the op or the ops that stand for it."""
        for position, tensor in enumerate(op.outputs):
            if encoding := plan.encodings.get(Slot(op.id, True, position)):
                self._edit.change_tensor(tensor, **self._fields(encoding))
        if not op.is_boundary:
            lowered = self._with_intermediates(plan, for_kernel(plan, op))
            self._ops.extend(rewritten(self._edit, lowered, plan.rewrite) if plan.rewrite else [lowered])

    def _read(self, plan: OpPlan, position: int, tensor: int) -> int:
        """Return the tensor that the op is to read in place of this input."""
        if tensor == ABSENT:
            return tensor
        slot = Slot(plan.op.id, False, position)
        original = self._plan.graph.tensors[tensor]
        encoding = plan.encodings.get(slot)
        if encoding is None:
            return self._converter.convert(plan.op, tensor, original.dtype, original.qparams)
        if original.is_variable:
            self._edit.change_tensor(tensor, **self._fields(encoding))
            return tensor
        if encoding.data is None:
            return self._converter.convert(plan.op, tensor, encoding.dtype, encoding.qparams)
        # XNNPACK gives the weights of a static FULLY_CONNECTED a type of their own, which its other ops refuse.
        is_apart = plan.op.kind == "FULLY_CONNECTED" and slot in plan.formats and plan.mode is Mode.STATIC
        stored = self._constant(tensor, encoding, is_apart)
        return self._converter.to_float(plan.op, stored) if slot in plan.dequantized else stored

    def _constant(self, tensor: int, encoding: Encoding, is_apart: bool = False) -> int:
        """Return the tensor that stores a constant in this encoding. Equal encodings share one, or its buffer."""
        assert encoding.data
        key = (tensor, encoding.data.key, encoding.qparams, is_apart)
        if key not in self._constants:
            if tensor in self._taken:
                original = self._plan.graph.tensors[tensor]
                self._constants[key] = self._edit.copy_tensor(original, "split", **self._fields(encoding))
            else:
                self._edit.change_tensor(tensor, **self._fields(encoding))
                self._constants[key] = tensor
                self._taken.add(tensor)
        return self._constants[key]

    def _fields(self, encoding: Encoding) -> dict[str, Any]:
        qparams = encoding.qparams
        if encoding.block_scales:
            scales = self._edit.add_constant("scales", encoding.block_scales)
            details = schema.BlockwiseQuantizationT(scales=scales, zeroPoints=ABSENT, blockSize=encoding.block)
            qparams = QParams(np.zeros(0, np.float32), np.zeros(0, np.int64), details=details)
        return {"dtype": encoding.dtype, "qparams": qparams, "data": encoding.data, "recorded_range": (None, None)}

    def _with_intermediates(self, plan: OpPlan, op: Op) -> Op:
        """Add the intermediate tensors that a static LSTM kernel expects."""
        if plan.mode is not Mode.STATIC or not (plan.spec and plan.spec.intermediates):
            return op
        result = plan.encodings[Slot(op.id, True, 0)]
        unused = [self._edit.add_tensor("gate", "float32", (0,)) for _ in range(plan.spec.intermediates - 1)]
        hidden = self._edit.add_tensor("hidden", result.dtype, (0,), qparams=result.qparams)
        return replace(op, intermediates=(*unused, hidden))

    def _hand_over_names(self, moved: dict[int, int]) -> None:
        """Give each converted output the name, and the place in signatures, of the tensor that it replaces."""
        edit = self._edit
        for old, new in moved.items():
            if new != old and old not in self._subgraph.inputs:
                first, second = edit.tensors[old], edit.tensors[new]
                edit.change_tensor(new, name=first.name, label=first.label)
                edit.change_tensor(old, name=second.name, label=second.label)
        for index, signature in enumerate(edit.signatures):
            if signature.subgraph == self._subgraph.index:
                outputs = {name: moved.get(i, i) for name, i in signature.outputs.items()}
                edit.signatures[index] = replace(signature, outputs=outputs)
