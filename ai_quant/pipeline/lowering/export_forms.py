"""Forms that the schema can state, but that LiteRT does not run, or runs wrongly."""

from collections.abc import Iterator

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.ops.roles import Act, Bias, Fixed, Weight
from ai_quant.numerics import dtypes
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.recipes.config import Mode
from ai_quant.recipes.settings import Settings
from ai_quant.recipes.support import kernel_bits

# The types that each conversion takes per tensor, and per channel.
_CONVERSIONS = {
    "QUANTIZE": (("int4", "uint4", "int8", "uint8", "int16"), ("int8", "uint8", "int16")),
    "DEQUANTIZE": (
        ("float16", "int2", "int4", "uint4", "int8", "uint8", "int16"),
        ("int2", "int4", "uint4", "int8", "uint8"),
    ),
}


def export_forms(plan: Plan, lowered: Graph, settings: Settings) -> Iterator[tuple[Op, str]]:
    """Yield each op of the lowered graph that is for export only, with what LiteRT lacks for it."""
    for op in lowered.ops():
        planned = plan.ops.get(op.id)
        if planned is None and op.kind in _CONVERSIONS:
            quantized = op.outputs[0] if op.kind == "QUANTIZE" else op.inputs[0]
            lack = _conversion_lack(op.kind, lowered.tensors[quantized])
        elif planned and planned.kernel and planned.plugin_result is None and op.kind != "CUSTOM":
            lack = _planned_lack(plan.graph, planned, settings)
        else:
            continue
        if lack:
            yield op, lack


def _planned_lack(graph: Graph, plan: OpPlan, settings: Settings) -> str | None:
    if settings.bias_scale_factor != 1 and any(e.dtype in ("int32", "int64") for e in plan.encodings.values()):
        return "a factor on the bias scale"
    if settings.format == "fused" and not plan.config.skip_checks:
        return next(_kernel_lacks(graph, plan), None)
    return None


def _conversion_lack(kind: str, quantized: Tensor) -> str | None:
    qparams = quantized.qparams
    per_tensor_types, per_channel_types = _CONVERSIONS[kind]
    if quantized.dtype not in per_tensor_types:
        return f"{kind} of {quantized.dtype}"
    if qparams and qparams.per_channel and quantized.dtype not in per_channel_types:
        return f"{kind} of {quantized.dtype} per channel"
    return "int16 with a zero point" if qparams and quantized.dtype == "int16" and qparams.zero_point.any() else None


def _kernel_lacks(graph: Graph, plan: OpPlan) -> Iterator[str]:
    """Yield what the op's fused kernel would need, beyond what LiteRT has, to carry out the plan."""
    op = plan.op
    spec = plan.spec
    kernel = plan.kernel
    assert spec and kernel
    if kernel not in spec.versions:
        yield f"a fused {kernel} kernel"
    is_plain = not plan.quant_specs and (
        plan.mode is not Mode.STATIC or plan.config.activations.symmetric or kernel == "int8"
    )
    for slot, tensor, role in spec.roles(op):
        encoding = plan.encodings.get(slot)
        if encoding is None:
            continue
        if isinstance(role, Weight):
            if plan.mode is Mode.STATIC and role.if_static:
                role = role.if_static
            elif not encoding.data:
                role = role.if_computed
        if isinstance(role, Weight):
            yield from _weight_lacks(graph, plan, role, encoding)
        elif isinstance(role, Act) and not is_plain:
            yield from _activation_lacks(role, encoding, kernel)
        elif isinstance(role, Bias) and slot in plan.quant_specs and encoding.qparams:
            factors = (plan.encodings[slot._replace(position=at)].qparams for at in (role.input, role.weight))
            product = np.prod(np.broadcast_arrays(*(qparams.scale for qparams in factors if qparams)), 0)
            if not np.allclose(encoding.qparams.scale, product, 1e-5, 0) or dtypes.bits(encoding.dtype) < 32:
                yield f'a bias "{graph.tensors[tensor].label}" whose scale is not that of input times weights'


def _activation_lacks(role: Act, encoding: Encoding, kernel: str) -> Iterator[str]:
    qparams = encoding.qparams
    assert qparams
    if encoding.dtype != (role.dtype or kernel):
        yield f"a fused kernel that mixes {kernel} and {encoding.dtype}"
    elif qparams.per_channel:
        yield "fused activations per channel"
    elif qparams.zero_point.any() and (role.symmetric or encoding.dtype == "int16"):
        yield f"a zero point on that {encoding.dtype} operand"
    elif (
        isinstance(role, Fixed)
        and (float(qparams.scale[0]), int(qparams.zero_point[0])) != role.qparams_by_type[kernel]
    ):
        yield "an output range other than the fixed one, of scale {:g} and zero point {}".format(
            *role.qparams_by_type[kernel]
        )


def _weight_lacks(graph: Graph, plan: OpPlan, role: Weight, encoding: Encoding) -> Iterator[str]:
    qparams = encoding.qparams
    widths = role.blockwise if encoding.block else kernel_bits(role, plan.kernel or "")
    if encoding.dtype not in [f"int{bits}" for bits in widths] or (encoding.block and plan.mode is Mode.STATIC):
        yield f"a {plan.kernel} kernel for {encoding.dtype} weights" + (" in blocks" if encoding.block else "")
    elif qparams and plan.quant_specs and qparams.per_channel:
        is_allowed = role.static_per_channel or plan.mode is not Mode.STATIC
        if not is_allowed or qparams.axis != role.channel_axis(graph, plan.op):
            yield f"fused weights with scales along axis {qparams.axis}"
    if qparams and not encoding.symmetric:
        yield "fused weights with a zero point"
