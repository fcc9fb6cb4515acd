"""Lower a Plan to float ops between QUANTIZE and DEQUANTIZE pairs."""

from collections.abc import Hashable

from ai_quant.algorithms.base import Encoding
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Subgraph
from ai_quant.litert.model.qparams import Decoded
from ai_quant.litert.ops.activations import CLAMPS, fused_clamp
from ai_quant.litert.ops.roles import Bias, Slot
from ai_quant.numerics import quantized_types
from ai_quant.pipeline.lowering.conversions import Converter
from ai_quant.pipeline.lowering.fused import SubgraphLowering
from ai_quant.pipeline.lowering.kernels import for_kernel
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.recipes.qdq import QdqOptions


def lower_qdq(plan: Plan, options: QdqOptions) -> Graph:
    """Return the graph in which ops stay float, and pairs round their operands as the plan says."""
    edit = Edit(plan.graph)
    for subgraph in plan.graph.subgraphs:
        _QdqLowering(plan, edit, subgraph, options).run()
    return edit.finish()


class _QdqLowering(SubgraphLowering):
    """Each op writes floats under the tensor's own name. The pair is added when the tensor is first read."""

    def __init__(self, plan: Plan, edit: Edit, subgraph: Subgraph, options: QdqOptions) -> None:
        super().__init__(plan, edit, subgraph)
        self._options = options
        self._is_entry = any(signature.subgraph == subgraph.index for signature in plan.graph.entry_points)
        self._written: dict[int, Encoding] = {}  # the encoding that each tensor's producer asks for
        self._bare: set[int] = set()  # tensors that the options leave without a pair
        self._folded: dict[int, int] = {}  # from the output of a dropped RELU to its input
        self._converters: dict[Hashable, Converter] = {}

    def _write(self, plan: OpPlan, op: Op) -> None:
        if plan.op.kind in self._options.no_output_pair:
            self._bare.update(op.outputs)
        for position, tensor in enumerate(op.outputs):
            encoding = plan.encodings.get(Slot(op.id, True, position))
            if encoding is None:
                continue
            if op.is_boundary and self._is_entry:
                self._edit.change_tensor(tensor, **self._fields(encoding))
            elif tensor not in self._bare and not self._is_paired(tensor, encoding):
                self._written[tensor] = encoding
        if op.is_boundary:
            return
        if any(encoding.block for encoding in plan.encodings.values()):
            op = for_kernel(plan, op)  # DEQUANTIZE takes no blocks, so the op stays dynamic
        elif self._options.activations == "fold" and op.outputs and op.outputs[0] in self._written:
            result = self._written[op.outputs[0]]
            if _clips_as(result, op.kind) and not any(r.is_boundary for r in self._plan.graph.consumers(op.outputs[0])):
                self._folded[op.outputs[0]] = op.inputs[0]
                return
            if _clips_as(result, fused_clamp(op)):
                op = op.with_options(fusedActivationFunction=0)
        self._ops.append(op)

    def _is_paired(self, tensor: int, encoding: Encoding) -> bool:
        """Tell whether the model's own QUANTIZE or DEQUANTIZE ops already give the tensor these qparams."""
        graph = self._plan.graph
        producer = graph.producers.get(tensor)
        readers = graph.consumers(tensor)
        if producer and producer.kind == "DEQUANTIZE":
            quantized = [producer.inputs[0]]
        else:
            quantized = [reader.outputs[0] if reader.kind == "QUANTIZE" else tensor for reader in readers]
        return all(graph.tensors[other].qparams == encoding.qparams for other in quantized)

    def _read(self, plan: OpPlan, position: int, tensor: int) -> int:
        if tensor == ABSENT or self._plan.graph.tensors[tensor].is_variable:
            return tensor
        slot = Slot(plan.op.id, False, position)
        encoding = plan.encodings.get(slot)
        if encoding and encoding.data:
            return self._read_constant(plan, slot, tensor, encoding)
        if not self._plan.graph.tensors[tensor].is_float:
            return tensor
        is_port = plan.op.is_boundary and self._is_entry and encoding is not None
        if not is_port and (tensor in self._bare or (encoding and self._is_paired(tensor, encoding))):
            encoding = None
        converter = self._converter_for(plan.op)
        value = self._folded.get(tensor, tensor)
        # The value is rounded as its producer asks, and then again if this reader asks for other qparams.
        for wanted in (self._written.get(tensor), encoding):
            current = self._edit.tensors[value]
            if wanted and (current.dtype, current.qparams) != (wanted.dtype, wanted.qparams):
                value = converter.to_float(plan.op, value)
                value = converter.convert(plan.op, value, wanted.dtype, wanted.qparams)
        return value if is_port else converter.to_float(plan.op, value)

    def _read_constant(self, plan: OpPlan, slot: Slot, tensor: int, encoding: Encoding) -> int:
        assert encoding.data
        options = self._options
        converter = self._converter_for(plan.op)
        if encoding.block:
            return self._constant(tensor, encoding)
        is_bias = plan.spec is not None and any(
            s == slot and isinstance(r, Bias) for s, _, r in plan.spec.roles(plan.op)
        )
        if is_bias and options.biases != "int32":
            if options.biases == "float" or encoding.qparams is None:
                return self._as_it_is(tensor)
            return self._constant(tensor, Encoding("float32", data=Decoded(encoding.data, encoding.qparams)))
        if not is_bias and options.weights == "float" and encoding.qparams:
            quantized = converter.convert(plan.op, self._as_it_is(tensor), encoding.dtype, encoding.qparams)
        else:
            quantized = self._constant(tensor, encoding)
        return converter.to_float(plan.op, quantized)

    def _as_it_is(self, tensor: int) -> int:
        return self._constant(tensor, Encoding("float32", data=self._plan.graph.tensors[tensor].data))

    def _converter_for(self, op: Op) -> Converter:
        if self._options.pairs == "shared":
            return self._converter
        return self._converters.setdefault(op.id, Converter(self._edit, self._ops))


def _clips_as(encoding: Encoding, kind: str | None) -> bool:
    """Tell whether saturation in this encoding already clips as an op of that kind would."""
    qparams = encoding.qparams
    if kind not in CLAMPS or qparams is None or qparams.per_channel:
        return False
    scale = float(qparams.scale[0])
    low, high = CLAMPS[kind]
    bottom, top = (
        (limit - int(qparams.zero_point[0])) * scale for limit in quantized_types.quantized_range(encoding.dtype)
    )
    return bottom > low - scale / 2 and top < high + scale / 2
