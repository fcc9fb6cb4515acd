"""Whether each op of a lowered graph is one that the target takes."""

from collections.abc import Iterator

from ai_quant.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.ops.roles import Weight
from ai_quant.ops.table import OPS
from ai_quant.params.plan import Plan
from ai_quant.targets.target import Limits, Target


def violations(plan: Plan, lowered: Graph, target: Target) -> Iterator[tuple[Op, str]]:
    """Each op that the target cannot take, and why."""
    for op in () if target.is_open else lowered.ops(virtual=True):
        tensors = [lowered.tensors[i] for i in op.operands]
        if target.integer_only and any(tensor.dtype.startswith("float") for tensor in tensors):
            planned = plan.ops.get(op.id)
            if op.is_boundary:
                yield op, "it is float, so pass --io int8"
            elif planned and (op.kind not in ("QUANTIZE", "DEQUANTIZE") or planned.op.kind == op.kind):
                yield op, _missing(op, target) or f"it computes in float: {_why_float(planned.reasons)}"
            continue  # a conversion is there for the sake of an op that is named itself
        limits = target.limits(op.title)
        if not op.is_boundary and (why := _missing(op, target) or (limits and _breach(lowered, op, limits, target))):
            yield op, why


def _missing(op: Op, target: Target) -> str | None:
    return None if target.limits(op.title) else "the target does not have this op"


def _why_float(reasons: tuple[str, ...]) -> str:
    return reasons[0] if reasons else "its rule is not static"


def _breach(graph: Graph, op: Op, limits: Limits, target: Target) -> str | None:
    weights = list(_weights(graph, op))
    activations = [graph.tensors[i] for i in op.operands if not graph.tensors[i].is_constant]
    types = {t.dtype for t in activations if (t.is_float or t.is_quantized) and not t.is_variable}
    if weights and types == {"float32"} and op.kind != "DEQUANTIZE":
        types = {"dynamic"}
    if lacking := sorted(types - set(limits.types)):
        return f"the target has no {lacking[0]} kernel for it"
    for tensor in weights:
        qparams = tensor.qparams
        granularity = (
            "block" if qparams and qparams.details else "channel" if qparams and qparams.per_channel else "tensor"
        )
        if tensor.dtype not in limits.weights:
            return f"the target has no {tensor.dtype} weights for it"
        if granularity not in limits.granularities:
            return f"the target has no scales per {granularity} for it"
    if limits.max_version is not None and op.version > limits.max_version:
        return f"it needs version {op.version}, and the target has {limits.max_version}"
    if limits.max_rank is not None and any(len(tensor.shape) > limits.max_rank for tensor in activations):
        return f"it has a tensor of more than {limits.max_rank} axes"
    if target.static_shapes and any(-1 in (tensor.shape_signature or ())[1:] for tensor in activations):
        return "its shape is only known at run time"
    if limits.resize_factors and not _resizes_by(op, activations[0], activations[-1], limits.resize_factors):
        return f"it resizes by a factor other than {str(limits.resize_factors)[1:-1]}"
    too_large = (name for name, most in limits.max_options.items() if _number(op.option(name)) > most)
    return next((f"its {name} is over {limits.max_options[name]:g}" for name in too_large), None)


def _resizes_by(op: Op, source: Tensor, result: Tensor, factors: tuple[int, ...]) -> bool:
    before, after = ([size - bool(op.option("alignCorners")) for size in t.shape[1:3]] for t in (source, result))
    return source.shape[1:3] == (1, 1) or any([factor * size for size in before] == after for factor in factors)


def _number(value: object) -> float:
    return value if isinstance(value, int | float) else 0


def _weights(graph: Graph, op: Op) -> Iterator[Tensor]:
    """The compressed constants that the op reads as weights."""
    roles = OPS[op.kind].inputs if op.kind in OPS else ()
    for position, tensor in enumerate(op.inputs):
        role = roles[position] if position < len(roles) else None
        is_weight = op.kind == "DEQUANTIZE" or (isinstance(role, Weight) and not role.if_static)
        if tensor != ABSENT and is_weight and graph.tensors[tensor].is_constant and not graph.tensors[tensor].is_float:
            yield graph.tensors[tensor]
