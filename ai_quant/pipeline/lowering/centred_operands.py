"""Requantize the second operand of a BATCH_MATMUL to the zero point 0, where no range could give it that.

Such an operand has qparams that are fixed, as those of a SOFTMAX are, or trained, or shared with a wider tensor.
"""

from collections.abc import Mapping
from dataclasses import replace

from ai_quant.algorithms.base import Encoding
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.ops.roles import Slot
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.params.plan import Plan

_WHY = "its second operand is requantized to the zero point 0, which XNNPACK needs"


def with_centred_operands(plan: Plan, ranges: Mapping[str, Range]) -> Plan:
    """Return the plan with a symmetric encoding for each such operand, unless an override has set its own."""
    ops = dict(plan.ops)
    for product in plan.graph.ops("BATCH_MATMUL"):
        op_plan = ops[product.id]
        slot = Slot(product.id, False, 1)
        encoding = op_plan.encodings.get(slot)
        qparams = encoding.qparams if encoding and encoding.dtype == "int8" and not encoding.data else None
        if (
            not (qparams and qparams.zero_point.any())
            or slot in op_plan.quant_specs
            or op_plan.plugin_result is not None
        ):
            continue
        step, zero_point = float(qparams.scale[0]), int(qparams.zero_point[0])
        whole = (-128 - zero_point) * step, (127 - zero_point) * step
        low, high = ranges.get(plan.graph.tensors[product.inputs[1]].label, whole)
        # The same step rounds nothing, so it stays if the values fit, as small probabilities do.
        scale = max(step, min(-low, -whole[0]) / 128, min(high, whole[1]) / 127)
        encodings = {**op_plan.encodings, slot: Encoding("int8", QParams.single(scale), symmetric=True)}
        ops[product.id] = replace(op_plan.because(_WHY), encodings=encodings)
    return replace(plan, ops=ops)
