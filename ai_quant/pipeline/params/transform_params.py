"""Rotations and scalings as litert-quantizer's parameters, and back."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.algorithms.transforms import Chain, ColumnScaling, Rotation, Shrinking, Step, steps_of
from ai_quant.litert.model.graph import Op
from ai_quant.litert.ops.roles import Slot
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.qtyping import OpToTensorParams, QuantTransformation, TensorTransformationParams, UniformQuantParams

_ROTATE = QuantTransformation.INSERT_HADAMARD_ROTATION
_ROTATE_DECOMPOSED = QuantTransformation.INSERT_DECOMPOSED_HADAMARD_ROTATION
_MULTIPLY = QuantTransformation.INSERT_MULTIPLY
FLOAT_STEPS = (QuantTransformation.NO_QUANTIZE, _ROTATE, _ROTATE_DECOMPOSED, _MULTIPLY)  # the tensor stays float


def described(plan: OpPlan, entries: list[TensorTransformationParams]) -> list[TensorTransformationParams]:
    """Return an op's entries, with its transform on the weights and on the tensor that undoes it."""
    weights = plan.encodings.get(Slot(plan.op.id, False, 1))
    if not (weights and weights.transform and entries[1].consumers):
        return entries
    transform = weights.transform
    (use,) = entries[1].consumers
    assert isinstance(use.parameters, UniformQuantParams)
    parameters = use.parameters
    steps = []
    custom = {}
    for step in steps_of(transform):
        if isinstance(step, Rotation):
            steps.append(_ROTATE_DECOMPOSED if step.is_decomposed else _ROTATE)
            rotation = UniformQuantParams.HadamardRotationParams(np.ones(step.size, np.int8), step.size)
            parameters = replace(parameters, hadamard=rotation)
        elif isinstance(step, ColumnScaling):
            steps.append(_MULTIPLY)
            custom["multiplier"] = step.multiplier
        elif isinstance(
            step, Shrinking
        ):  # litert-quantizer has no such transformation, so it goes with the scaling that follows it
            custom |= {"directions": step.directions, "factors": step.factors}
    if custom:
        parameters = replace(parameters, custom_algorithm_param=custom)
    entries[1].consumers = [replace(use, parameters=parameters)]
    inserted = OpToTensorParams(use.subgraph_op_id, steps, parameters)
    if plan.op.kind == "EMBEDDING_LOOKUP":
        entries[-1].producer = inserted
    else:
        entries[0].consumers = [inserted]
    return entries


def attached(
    op: Op, entries: list[TensorTransformationParams], encodings: Mapping[Slot, Encoding]
) -> Mapping[Slot, Encoding]:
    """Return the encodings of a registered function, with the transform that its entries ask for."""
    slot = Slot(op.id, False, 1)
    uses = [use for entry in entries for use in (entry.producer, *(entry.consumers or ())) if use]
    for use in uses:
        if slot in encodings and isinstance(use.parameters, UniformQuantParams):
            steps = _steps(set(use.transformations), use.parameters)
            if steps:
                transform = steps[0] if len(steps) == 1 else Chain(tuple(steps))
                return {**encodings, slot: replace(encodings[slot], transform=transform)}
    return encodings


def _steps(asked: set[QuantTransformation], parameters: UniformQuantParams) -> list[Step]:
    steps: list[Step] = []
    custom = parameters.custom_algorithm_param
    if _MULTIPLY in asked and custom:
        if "directions" in custom:
            steps.append(Shrinking(custom["directions"], custom["factors"]))
        steps.append(ColumnScaling(np.asarray(custom["multiplier"], np.float32).ravel()))
    if asked & {_ROTATE, _ROTATE_DECOMPOSED} and parameters.hadamard:
        steps.append(Rotation(int(parameters.hadamard.hadamard_size), _ROTATE_DECOMPOSED in asked))
    return steps
