"""Carry out, on a plan's graph, the rotations and scalings that its algorithms chose."""

from dataclasses import replace

from ai_quant.pipeline.params.basis_changes import transform_weights
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.recipes.config import Mode


def apply_transforms(plan: Plan) -> Plan:
    """Store weights in the bases that their algorithms chose, and add float ops that undo the change."""
    transforms = {i: e.transform for i, op in plan.ops.items() for e in op.encodings.values() if e.transform}
    if not transforms:
        return plan
    float_ops = {i for i, op in plan.ops.items() if op.mode is Mode.FLOAT and not op.encodings}
    graph = transform_weights(plan.graph, transforms, float_ops)
    ops = {}
    for op in graph.ops(virtual=True):
        old = plan.ops.get(op.id) or OpPlan(op, reasons=("it undoes a change of basis",))
        encodings = {slot: replace(e, transform=None) if e.transform else e for slot, e in old.encodings.items()}
        ops[op.id] = replace(old, op=op, encodings=encodings)
    return replace(plan, graph=graph, ops=ops)
