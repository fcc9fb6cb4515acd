"""Refuse ops whose operands no kernel could take, before a later step relies on them."""

from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.model.unpacking import damaged
from ai_quant.litert.ops.links import CALLS
from ai_quant.litert.ops.roles import Act, OpSpec, Weight
from ai_quant.litert.ops.table import CONVERSIONS, OPS


def _needed_inputs(spec: OpSpec) -> int:
    """Count the inputs up to the last activation or filter. Recurrent ops may leave out some of theirs."""
    is_recurrent = any(isinstance(role, Weight) and role.axis is None for role in spec.inputs)
    last = max((position for position, role in enumerate(spec.inputs) if isinstance(role, Act | Weight)), default=0)
    return 1 if is_recurrent else last + 1


# The least numbers of inputs and of outputs.
_OPERANDS = {
    **{kind: (_needed_inputs(spec), 1) for kind, spec in OPS.items()},
    **dict.fromkeys((*CONVERSIONS, "FAKE_QUANT", "CAST", "DENSIFY"), (1, 1)),
    **dict.fromkeys(CALLS, (0, 0)),
    "PAD": (2, 1),
    "VAR_HANDLE": (0, 1),
    "ASSIGN_VARIABLE": (2, 0),
}


def refuse_unsound_ops(graph: Graph) -> None:
    """Raise if an op lacks an operand, or a layer's weights or bias have a shape that no kernel takes."""
    for op in graph.ops():
        if op.kind not in _OPERANDS:
            continue
        fault = _missing_operand(op) or _misshapen_weights(graph, op)
        if fault:
            raise damaged(graph.source, f"{graph.describe(op)} {fault}")


def _missing_operand(op: Op) -> str | None:
    inputs, outputs = _OPERANDS[op.kind]
    if op.kind == "WHILE":
        inputs = outputs = max(len(op.inputs), len(op.outputs))
    required = op.inputs if op.kind in (*CALLS, "CONCATENATION", "PACK") else op.inputs[:inputs]
    if len(op.inputs) < inputs or ABSENT in required:
        return "lacks an input"
    return "lacks an output" if len(op.outputs) < outputs or ABSENT in op.outputs else None


def _misshapen_weights(graph: Graph, op: Op) -> str | None:
    spec = OPS.get(op.kind)
    if not (spec and spec.weight_rank and spec.weight):
        return None
    weights = graph.constant(op.inputs[1])
    if not weights:
        return None
    if len(weights.shape) != spec.weight_rank:
        return f"has weights of shape {list(weights.shape)}, and not of {spec.weight_rank} axes"
    channels = weights.shape[spec.weight.channel_axis(graph, op) or 0]
    bias = graph.constant(op.input(spec.bias_position))
    return f"has {bias.size} biases for {channels} channels" if bias and bias.size != channels else None
