"""QUANTIZE and DEQUANTIZE ops: add those that are needed, and remove those that are not."""

from collections.abc import Hashable
from dataclasses import replace

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.ops.versions import conversion_version
from ai_quant.pipeline.passes.dead_ops import drop_dead_ops

# The pairs of integer types that one QUANTIZE converts between.
_DIRECT = {
    *((source, target) for source in ("int8", "uint8") for target in ("int8", "uint8")),
    *(("int16", "int8"), ("int16", "int16"), ("int8", "int16")),
}


class Converter:
    """Appends conversions to a subgraph's ops, each at most once."""

    def __init__(self, edit: Edit, ops: list[Op]) -> None:
        self._edit = edit
        self._ops = ops
        self._done: dict[Hashable, int] = {}

    def convert(self, reader: Op, tensor: int, dtype: str, qparams: QParams | None) -> int:
        """Return a tensor that holds the values of `tensor` in the type and the qparams that `reader` wants."""
        source = self._edit.tensors[tensor]
        if source.dtype == dtype and source.qparams == qparams:
            return tensor
        key = (tensor, dtype, qparams)
        if key not in self._done:
            if qparams and not source.is_float and not _is_direct(source, dtype, qparams):
                source = self._edit.tensors[self.to_float(reader, tensor)]
            kind = "QUANTIZE" if qparams else "DEQUANTIZE"
            fields = {"dtype": dtype, "qparams": qparams, "data": None, "recorded_range": (None, None)}
            result = self._edit.copy_tensor(source, f"{kind.lower()}d", **fields)
            version = conversion_version(source, self._edit.tensors[result])
            self._ops.append(self._edit.emit(reader, kind, [source.id], [result], version=version))
            self._done[key] = result
        return self._done[key]

    def to_float(self, reader: Op, tensor: int) -> int:
        return self.convert(reader, tensor, "float32", None)


def _is_direct(source: Tensor, dtype: str, qparams: QParams | None) -> bool:
    """Tell whether one QUANTIZE converts the integer tensor `source` to this type and these qparams."""
    return (source.dtype, dtype) in _DIRECT and all(side and not side.per_channel for side in (source.qparams, qparams))


def collapse_conversions(graph: Graph) -> Graph:
    """Join a DEQUANTIZE and the QUANTIZE after it, as meet at the border of parts that were already integer."""
    pairs = []
    for op in graph.ops("QUANTIZE"):
        before = graph.producers.get(op.inputs[0])
        if before and before.kind == "DEQUANTIZE":
            pairs.append((before, op))
    if not pairs:
        return graph
    edit = Edit(graph)
    for before, op in pairs:
        source, result = graph.tensors[before.inputs[0]], graph.tensors[op.outputs[0]]
        is_output = any(reader.is_boundary for reader in graph.consumers(result.id))
        if (source.dtype, source.qparams) == (result.dtype, result.qparams) and not is_output:
            edit.remove_op(op)
            edit.redirect(result.id, source.id)
        elif _is_direct(source, result.dtype, result.qparams):
            edit.replace_op(op, [replace(op, inputs=(source.id,))])
    return drop_dead_ops(edit.finish())
