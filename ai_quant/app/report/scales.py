"""Every scale of a Plan, as JSON that loads again as overrides."""

from typing import Any

from ai_quant.algorithms.base import Encoding
from ai_quant.litert.model.graph import ABSENT, EQUALIZED
from ai_quant.pipeline.params.plan import Plan
from ai_quant.pipeline.params.quant_specs import consumer_name
from ai_quant.recipes.overrides import SCALES_FORMAT, SCALES_VERSION


def scales_json(plan: Plan) -> dict[str, Any]:
    """List each tensor with the qparams of its producer or first reader. Readers with others are conversions."""
    graph = plan.graph
    tensors: dict[str, dict[str, Any]] = {}
    for planned in plan.ops.values():
        for slot, encoding in planned.encodings.items():
            tensor = (planned.op.outputs if slot.is_output else planned.op.inputs)[slot.position]
            spec = _quant_spec(encoding)
            if tensor == ABSENT or not spec:
                continue
            entry = tensors.setdefault(graph.tensors[tensor].label, spec)
            if spec != {key: value for key, value in entry.items() if key != "convert"}:
                conversion = {**spec, "consumers": [consumer_name(graph, planned.op)]}
                if conversion not in entry.setdefault("convert", []):
                    entry["convert"].append(conversion)
    mark = {"equalized": True} if any(label.endswith(EQUALIZED) for label in tensors) else {}
    return {"format": SCALES_FORMAT, "version": SCALES_VERSION, **mark, "tensors": tensors}


def _quant_spec(encoding: Encoding) -> dict[str, Any] | None:
    """Return an encoding as the keys of an override, or None if it has no scale."""
    qparams = encoding.qparams
    if encoding.block_scales:
        scales = encoding.block_scales.values().reshape(-1).tolist()
        return {"type": encoding.dtype, "scale": scales, "block_size": encoding.block}
    if qparams is None:
        return None
    if not qparams.per_channel:
        return {"type": encoding.dtype, "scale": float(qparams.scale[0]), "zero_point": int(qparams.zero_point[0])}
    zero_point = qparams.zero_point.tolist() if qparams.zero_point.any() else 0
    return {"type": encoding.dtype, "scale": qparams.scale.tolist(), "zero_point": zero_point, "axis": qparams.axis}
